import csv
import json
from collections import Counter

import numpy as np
import openpyxl
import pytest

from cibext.vqa import read_predictions, read_questions
from cibext.vqa._data import rows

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
ROWS = [{"image": image, "question": text, "answer": answer} for _, image, text, (answer,) in CLEAN]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("d.csv", 'image,question,answer\na.jpg,"Red, or blue?",red\nb.jpg,How many?,2\n'),
        (
            "d.CSV",
            "\ufeffMy data\r\n\r\nAnswer; Question ;IMAGE;\r\nred;Red, or blue?;a.jpg;\r\n;;;\r\n2;How many?;b.jpg;",
        ),
        (
            "title.csv",
            'Question,Answer v2\nimage,question,answer,notes\na.jpg,"Red, or blue?",red,\nb.jpg,How many?,2,'
            + "y" * 140_000,
        ),
        ("lines.json", "\n".join(map(json.dumps, ROWS))),
        ("list.jsonl", json.dumps(ROWS, indent=1)),
        ("wrapped.txt", json.dumps({"version": 1, "Data": ROWS})),
        ("pandas.json", json.dumps({name: {"0": ROWS[0][name], "1": ROWS[1][name]} for name in ROWS[0]})),
        ("columns.json", json.dumps({name: [row[name] for row in ROWS] for name in ROWS[0]})),
        ("nan.json", json.dumps([row | {"id": float("nan"), "answers": []} for row in ROWS])),
        ("d.txt", "image\tquestion\tanswer\na.jpg\tRed, or blue?\tred\nb.jpg\tHow many?\t2\n"),
        (
            "d.jsonl",
            '{"image": "a.jpg", "question": "Red, or blue?", "answers": ["red"]}\r\n\r\n'
            '{"Answer": 2, "Question": "How many?", "Image": "b.jpg"}',
        ),
    ],
    ids=lambda value: value[:12],
)
def test_own_data_as_people_save_it(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert [(q.question_id, q.image_id, q.text, q.answers) for q in read_questions(tmp_path / name)] == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.csv", b"image,question,answer\na.jpg,Red, or blue?,red\n", r"d.csv, line 2: 4 cells under 3"),
        ("d.csv", b'image,question,answer\na.jpg,"Red?,red\nb.jpg,Blue?,no\n', "line 2: .*unmatched quote"),
        ("d.csv", b"image,question,answer\n,Red?,red\n", "line 2: no image"),
        ("d.csv", b"image,question,answer\na.jpg,Caf\xe9?,red\n", "not UTF-8"),
        ("d.csv", b"a.jpg,Red?,red\n", "no header row"),
        ("d.csv", b"image,question,answer,Answer\n", "two columns are named 'answer'"),
        ("d.csv", b"id,image,question\n1,a.jpg,Red?\n,a.jpg,Blue?\n", "line 3: some records have a question_id"),
        ("d.jsonl", b'{"image": "a", "question": "b"}\n{"image": ', r"d.jsonl, line 2, column 11: not valid JSON"),
        ("d.json", b" \n", "is empty"),
        ("d.json", b"[]", "holds no questions"),
        ("d.json", b"[1, 2]", "record 1: expected an object"),
        ("d.json", b'{"train": [], "test": []}', "expected a list of records.*train, test"),
        ("d.json", b'{"1": {"image": "a", "question": "b"}, "1": {}}', "a question id occurs twice"),
        ("d.json", json.dumps([asked(1, 2, Question="b")]).encode(), "two fields are named 'question'"),
        ("d.csv", b'image,question,answers\na.jpg,Red?,"[red, blue]"\n', "line 2: .* not a readable list"),
        ("d.xlsx", b"PK cut short", "not a readable workbook"),
        ("d.parquet", b"PAR1 cut short", "not a whole Parquet"),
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


@pytest.mark.parametrize("ids", [{}, {"question_id": 1}, {"qid": 1, "phrase_type": "freeform", "qid_linked_id": "x"}])
@pytest.mark.parametrize("image", ["image", "image_id", "img_id"])
@pytest.mark.parametrize("answer", [{}, {"answer": "a"}, {"answers": ["a"] * 10}, {"label": {"a": 1}}])
def test_every_documented_column_is_kept_whatever_the_others_are_called(tmp_path, ids, image, answer):
    row = {image: 2, "question": "q", "split": "Test", "group": 0, "question_type": "T", "answer_type": "A"}
    (q,) = read_questions(write(tmp_path / "a.json", [row | ids | answer]))
    assert (q.split, q.group, q.question_type, q.answer_type) == ("test", "0", "T", "A")


@pytest.mark.parametrize(
    ("column", "cell", "answers"),
    [
        ("answers", '["red", "it\'s"]', ("red", "it's")),
        ("answer", str(["red", "it's"]), ("red", "it's")),
        ("answers", str(np.array(["red", "dark' 'red"] * 9)), ("red", "dark' 'red") * 9),
        ("answers", str(np.array([{"answer": "a", "id": 1}, {"answer": 2}])), ("a", "2")),
        ("answers", str(np.array([1.0, 2.5])), ("1", "2.5")),
        ("answers", "red, blue", ("red, blue",)),
        ("answer", "[0.1, 0.2]", ("[0.1, 0.2]",)),
    ],
    ids=range(7),
)
def test_lists_saved_into_a_cell_are_lists(tmp_path, column, cell, answers):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["image", "question", column], ["a.jpg", "What?", cell]])
    assert read_questions(tmp_path / "a.csv")[0].answers == answers


def test_quote_marks_never_join_rows_unsaid(tmp_path):
    text = 'image\tquestion\tanswer\na\tIt says?\t"stop\nb\tSize?\t12"\nc\t"Stop" is where?\t"a ""b"""\n'
    (tmp_path / "a.tsv").write_text(text)
    found = [(q.text, *q.answers) for q in read_questions(tmp_path / "a.tsv")]
    assert found == [("It says?", '"stop'), ("Size?", '12"'), ('"Stop" is where?', 'a "b"')]
    (tmp_path / "a.tsv").write_text('image\tquestion\tanswer\na\tWhat?\t"two\nlines"\n')
    assert read_questions(tmp_path / "a.tsv")[0].answers == ("two\nlines",)
    (tmp_path / "a.csv").write_text('image,question,answer\na,It says?,"stop\nb,Size?,12"\n')
    with pytest.raises(ValueError, match="line 2: a quote mark joins the lines up to 3"):
        read_questions(tmp_path / "a.csv")
    with (tmp_path / "a.csv").open("a") as file:  # which shows that the file's writer quotes
        file.write('c,"Red, or blue?",red\n')
    assert [q.answers for q in read_questions(tmp_path / "a.csv")] == [("stop\nb,Size?,12",), ("red",)]


def workbook(path, *sheets):
    book = openpyxl.Workbook()
    for table in sheets:
        sheet = book.create_sheet()
        for row in table:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_is_read_as_its_table_would_be(tmp_path):
    table = [["My data"], [], ["Image", "question", "answer", "prediction"], ["a.jpg", "Red, or blue?", "red"], []]
    table.append(["b.jpg", "How many?", 2.0, 2])
    path = workbook(tmp_path / "a.XLSX", [["Some notes"]], table)
    assert [(q.question_id, q.image_id, q.text, q.answers) for q in read_questions(path)] == CLEAN
    assert [prediction.answer for prediction in read_predictions(path)] == ["", "2"]
    for sheets, message in (
        ([table, table], "a table on each of the sheets"),
        ([[["a", "b"]]], "no sheet has a header"),
        ([[*table, [None, "Why?", "so"]]], "row 7: no image"),
    ):
        with pytest.raises(ValueError, match=message):
            read_questions(workbook(path, *sheets))


@pytest.mark.parametrize("delimiter", ",\t")
@pytest.mark.parametrize("column", [0, 1, 2])
def test_a_huge_cell_is_refused_where_it_would_be_used(tmp_path, delimiter, column):
    row = ["a.jpg", "What?", "red"]
    row[column] = f"\"['{'x/' * 600_000}']\""
    (path := tmp_path / "a.csv").write_text("\n".join(map(delimiter.join, [["image", "question", "answers"], row])))
    with pytest.raises(ValueError, match="line 2: a cell holds 1,200,004 characters, and the limit is 1,000,000"):
        read_questions(path)


def test_an_image_in_base64_is_no_obstacle_to_scoring(tmp_path):
    (path := tmp_path / "a.tsv").write_text(f"image\tquestion\tanswer\n{'/9j/' * 400_000}\tWhat?\tB\n")
    assert read_questions(path, require_images=False)[0].image_id == ""
    with pytest.raises(ValueError, match="no image's name"):
        read_questions(path)


def test_columns_of_any_name(tmp_path):
    (path := tmp_path / "a.csv").write_text("id,Photo,We asked,answer,Truth,Fold\n1,a,One?,x,y,A\n1,a,Two?,x,z,B\n")
    columns = {"image": "photo", "question": "We asked", "answer": "Truth", "split": "Fold", "id": ""}
    found = read_questions(path, columns=columns)
    assert [(q.question_id, q.text, q.answers, q.split) for q in found] == [
        (0, "One?", ("y",), "a"),
        (1, "Two?", ("z",), "b"),
    ]
    with pytest.raises(ValueError, match="no column is named truht; there are id, photo"):
        read_questions(path, columns=columns | {"answer": "Truht"})
    with pytest.raises(ValueError, match=r"line 2: no image is named .* with image_column$"):
        read_questions(path)


def test_real_vqa_rad(shared_data):
    found = read_questions(shared_data / "vqa_rad" / "VQA_RAD_Dataset_Public.json")
    assert Counter(q.split for q in found) == {"train": 1797, "test": 451}
    assert {q.answer_type for q in found} == {"OPEN", "CLOSED"}
    assert all(type(q.question_id) is int and type(q.answers[0]) is str for q in found)


def test_ids_written_with_a_decimal_point_are_whole_numbers(tmp_path):
    (path := tmp_path / "q.csv").write_text("question_id,image,question,answer\n7.0,42.00,How tall?,2.0\n")
    (question,) = read_questions(path)
    assert (question.question_id, question.image_id, question.answers) == (7, 42, ("2.0",))
