import json
from collections import Counter

import pytest

from cibext.vqa import read_predictions, read_questions, rows
from cibext.vqa.records import ImageIndex, image_key

from .files import answered, asked, write

EDITED = "000000000042_000000000007"


def test_questions_join_annotations_by_id_with_or_without_a_wrapper(tmp_path):
    questions = write(tmp_path / "q.json", [asked(2, 9, "two?", coco_split="val2014"), asked(1, 8, "one?")])
    annotations = write(tmp_path / "a.json", {"annotations": [answered(1, 8, "a"), answered(2, 9, "b")]})
    found = read_questions(annotations, questions=questions, benchmark="vqa-cp")
    assert [(q.question_id, q.text, q.answers) for q in found] == [(2, "two?", ("b",) * 10), (1, "one?", ("a",) * 10)]
    assert found[0].question_type is None  # AdVQA has none either


def test_a_question_without_its_annotation_is_not_dropped(tmp_path):
    questions = write(tmp_path / "q.json", [asked(1, 8), asked(2, 9)])
    annotations = write(tmp_path / "a.json", [answered(1, 8, "a")])
    with pytest.raises(ValueError, match=r"1 questions of .*q.json are not in .*a.json: 2 \(image 9\)"):
        read_questions(annotations, questions=questions)


def test_rephrasings_keep_large_and_colliding_ids(tmp_path):
    records = [asked(5819290001, 7, rephrasing_of=581929000), asked(581929000, 7), asked(5819290001, 8, "")]
    found = read_questions(questions=write(tmp_path / "q.json", {"questions": records}))
    assert [(q.question_id, q.original_id) for q in found] == [
        (5819290001, 581929000),
        (581929000, None),
        (5819290001, None),
    ]
    assert found[0].benchmark == "vqa-rephrasings"


def test_edited_images_keep_their_string_id_and_ignore_the_stale_majority_answer(tmp_path):
    records = [answered(1, EDITED, "2", multiple_choice_answer="3"), answered(1, EDITED[:-1] + "8", "2")]
    first, _ = read_questions(write(tmp_path / "a.json", {"annotations": records}), benchmark="cv-vqa")
    assert (first.image_id, first.original_id, first.perturbation, set(first.answers)) == (EDITED, 1, "edit", {"2"})


def test_lxmert_targets_and_the_cib_variants(tmp_path):
    records = [
        {"question_id": 1, "img_id": "COCO_val2014_000000000042", "sent": "a?", "label": {"cat": 0.9}},
        {"question_id": f"1-{EDITED}", "image_id": EDITED, "question": "a?", "label": {}},
    ]
    first, second = read_questions(write(tmp_path / "t.json", records))
    assert (first.text, first.soft_scores, first.benchmark) == ("a?", {"cat": 0.9}, "lxmert")
    assert (second.question_id, second.original_id, second.soft_scores) == (1, 1, {})


CLEAN = [(0, "a.jpg", "Red, or blue?", ("red",)), (1, "b.jpg", "How many?", ("2",))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.csv", 'image,question,answer\na.jpg,"Red, or blue?",red\nb.jpg,How many?,2\n'),
        (
            "d.CSV",
            "\ufeffMy data\r\n\r\nAnswer; Question ;IMAGE;\r\nred;Red, or blue?;a.jpg;\r\n;;;\r\n2;How many?;b.jpg;",
        ),
        ("d.tsv", "image\tquestion\tanswer\na.jpg\tRed, or blue?\tred\nb.jpg\tHow many?\t2\n"),
        (
            "d.jsonl",
            '{"image": "a.jpg", "question": "Red, or blue?", "answers": ["red"]}\r\n\r\n'
            '{"Answer": 2, "Question": "How many?", "Image": "b.jpg"}',
        ),
    ],
)
def test_own_data_as_people_save_it(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [(q.question_id, q.image_id, q.text, q.answers) for q in read_questions(tmp_path / name)] == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", b"image,question,answer\na.jpg,Red, or blue?,red\n", r"d.csv, line 2: 4 cells under 3"),
        ("d.csv", b'image,question,answer\na.jpg,"Red?,red\nb.jpg,Blue?,no\n', "unmatched quote"),
        ("d.csv", b"image,question,answer\n,Red?,red\n", "line 2: no image"),
        ("d.csv", b"image,question,answer\na.jpg,Caf\xe9?,red\n", "not UTF-8"),
        ("d.csv", b"a.jpg,Red?,red\n", "no header row"),
        ("d.csv", b"image,question,answer,Answer\n", "two columns are named 'answer'"),
        ("d.csv", b"id,image,question\n1,a.jpg,Red?\n,a.jpg,Blue?\n", "line 3: some records have a question_id"),
        ("d.jsonl", b'{"image": "a", "question": "b"}\n{"image": ', r"d.jsonl, line 2, column 11: not valid JSON"),
        ("d.json", b" \n", "is empty"),
        ("d.json", b"[]", "holds no questions"),
        ("d.json", b"[1, 2]", "record 1: expected an object"),
        ("d.json", b'{"images": []}', "expected a list of records"),
        ("d.json", b"[" * 200_000, "nested too deeply"),
        ("d.json", json.dumps([asked(1, 2), asked("1", 2)]).encode(), "record 2: question 1 on image 2 occurs twice"),
        ("d.json", json.dumps([asked(1.5, 2)]).encode(), "record 1: question_id must be a whole number"),
        ("d.json", json.dumps([asked(1, 2, answers=[{"text": "a"}])]).encode(), "an answer must be text"),
        ("d.json", json.dumps([asked(1, 2, label={"a": 4})]).encode(), "scores from 0 to 1"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_files_name_the_place_and_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_questions(tmp_path / name)


def test_oversized_and_mistaken_files_are_refused(tmp_path, monkeypatch):
    path = write(tmp_path / "a.json", [answered(1, 2, "a")])
    for benchmark, message in (
        ("vqa-rad", "phrase_type"),
        ("vqa-rephrasings", "rephrasing_of"),
        ("vqa-p2", "original_id"),
    ):
        with pytest.raises(ValueError, match=message):
            read_questions(path, benchmark=benchmark)
    with pytest.raises(ValueError, match="is this a results file"):
        read_predictions(path)
    monkeypatch.setattr(rows, "MAX_BYTES", 10)
    with pytest.raises(ValueError, match="too large"):
        read_questions(path)


def test_image_names_match_across_spellings_but_never_across_folders():
    assert {image_key(n) for n in (42, "000042", "COCO_val2014_000000000042.jpg", "coco_train2014_42.jpg.npz")} == {
        "42"
    }
    assert image_key(f"COCO_val2014_{EDITED}.jpg") == EDITED
    index = ImageIndex(["train/1.jpg", "val/1.jpg", "a.jpg", "a.png", "train/b.jpg"], "here")
    assert index.locate(["val\\1.jpg", "/data/train/1.jpg", "a.png", "b"]) == [1, 0, 3, 4]
    with pytest.raises(ValueError, match="is there 2 times"):
        index.find("1.jpg")
    with pytest.raises(ValueError, match=r"lacks 1 of the 1 images asked for: val/b\.jpg"):
        index.locate(["val/b.jpg"])


def test_real_vqa_rad(shared_data):
    found = read_questions(shared_data / "vqa_rad" / "VQA_RAD_Dataset_Public.json")
    assert Counter(q.split for q in found) == {"train": 1797, "test": 451}
    assert {q.answer_type for q in found} == {"OPEN", "CLOSED"}
    assert all(type(q.question_id) is int and type(q.answers[0]) is str for q in found)


def test_ids_written_with_a_decimal_point_are_whole_numbers(tmp_path):
    (path := tmp_path / "q.csv").write_text("question_id,image,question,answer\n7.0,42.00,How tall?,2.0\n")
    (question,) = read_questions(path)
    assert (question.question_id, question.image_id, question.answers) == (7, 42, ("2.0",))
