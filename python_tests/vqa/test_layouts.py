"""Made-up records in the layouts of published sets, scored with predictions keyed as each one's submissions are."""

import io
import json

import datasets
import pytest
from PIL import Image

from cibext.vqa import open_features, read_predictions, read_questions, score
from cibext.vqa._data.records import image_name
from cibext.vqa._features.image_files import ImageFiles

from .conftest import CONFIGS, save_network
from .files import answered, asked, write

PROMPT = "\nAnswer the question using a single word or phrase."


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def turns(*texts):
    return [{"from": "gpt" if i % 2 else "human", "value": text} for i, text in enumerate(texts)]


# Each has two questions, of which the first is "One?", is answered "a" and is predicted right.
SETS = {
    "slake": (
        [
            {
                "img_id": 3,
                "img_name": "xmlab3/source.jpg",
                "question": text,
                "answer": "a",
                "qid": i,
                "content_type": "Organ",
            }
            for i, text in enumerate(["One?", "Two?"], 7)
        ],
        [{"qid": 8, "img_id": 3, "answer": "b"}, {"qid": 7, "img_id": 3, "answer": "a"}],
        {"question_id": 7, "image_id": "xmlab3/source.jpg", "question_type": "Organ"},
    ),
    "vizwiz": (
        [
            {"image": f"VizWiz_val_{i:08}.jpg", "question": "One?", "answers": [{"answer": "a"}] * 10, "answerable": 1}
            for i in (0, 1)
        ],
        [{"image": "VizWiz_val_00000001.jpg", "answer": "b"}, {"image": "VizWiz_val_00000000.jpg", "answer": "a"}],
        {"image_id": "VizWiz_val_00000000.jpg"},
    ),
    "textvqa": (
        {
            "data": [
                asked(i, "0a3f", text, answers=["a"] * 10, set_name="val") for i, text in enumerate(["One?", "Two?"])
            ]
        },
        lines(
            *({"question_id": "0a3f", "prompt": text + PROMPT, "text": a} for text, a in (("two?", "b"), ("one?", "a")))
        ),
        {"image_id": "0a3f", "split": "val"},
    ),
    "vqa-v2": (
        {"questions": [asked(1, 5, "One?"), asked(2, 5)], "annotations": [answered(1, 5, "a"), answered(2, 5, "a")]},
        {"2": "b", "1": "a"},
        {"question_id": 1, "answer_type": "other"},
    ),
    "gqa": (
        {
            id_: {
                "imageId": "n1",
                "question": "One?",
                "answer": "a",
                "types": {"structural": "verify", "detailed": "exist"},
            }
            for id_ in ("0012", "12")
        },
        [{"questionId": "12", "prediction": "b"}, {"questionId": "0012", "prediction": "a"}],
        {"question_id": "0012", "image_id": "n1", "question_type": "exist", "answer_type": "verify"},
    ),
    "pope": (
        lines(*({"question_id": i, "image": f"{i}.jpg", "text": "One?", "label": "yes"} for i in (1, 2))),
        lines(
            {"question": "one?", "answer": "Yes, there is. No doubt."}, {"question": "one?", "answer": "There is not"}
        ),
        {"question_id": 1, "answers": ("yes",)},
    ),
    "vqa-med": (
        "synpic1|organ|One?|b#c#d#(mild) a\r\nsynpic2|plane|Two?|a\r\n",
        "synpic2|b\nsynpic1|a\n",
        {"image_id": "synpic1", "question_type": "organ", "answers": ("b", "c", "d", "(mild) a", "a", "mild a")},
    ),
    "llava": (
        [{"id": "09", "image": "coco/09.jpg", "conversations": turns("<image>\nOne?", "a", "Two?", "a")}],
        lines({"question_id": "09#2", "text": "b"}, {"question_id": "09#1", "prompt": "<image>\nOne?", "text": "a"}),
        {"question_id": "09#1", "image_id": "coco/09.jpg"},
    ),
}


@pytest.mark.parametrize("name", SETS)
def test_a_published_layout_and_its_submissions(tmp_path, name):
    *contents, expected = SETS[name]
    for file, content in zip(("a.txt", "p.txt"), contents, strict=True):
        (tmp_path / file).write_text(content if isinstance(content, str) else json.dumps(content))
    questions = read_questions(tmp_path / "a.txt")
    expected = expected | {"text": "One?", "benchmark": name}
    assert {field: getattr(questions[0], field) for field in expected} == expected
    result = score(questions, read_predictions(tmp_path / "p.txt"), per_question=True)
    assert [row["accuracy"] for row in result["per_question"]] == [100, 0] and "reworded" not in result


def test_conversations_that_share_an_id_or_lack_an_image(tmp_path):
    rows = [{"id": 1, "image": "a.jpg", "conversations": turns(text, "a")} for text in ("One?", "Two?", "Two?")]
    with pytest.warns(UserWarning, match="1 conversations have no image"):
        found = read_questions(write(tmp_path / "a.json", [*rows, {"id": 2, "conversations": turns("Hi", "Hello")}]))
    answers = [{"question_id": 1, "prompt": text, "text": "a"} for text in ("Two?", "One?", "Two?")]
    assert score(found, read_predictions(write(tmp_path / "p.json", answers)))["questions"] == 3


def test_a_results_file_that_also_holds_the_truth(tmp_path):
    path = write(tmp_path / "p.json", [{"id": 1, "answer": "true", "prediction": "guess", "other": "mine"}])
    assert read_predictions(path)[0].answer == "guess"
    assert read_predictions(path, columns={"prediction": "Other"})[0].answer == "mine"
    with pytest.raises(ValueError, match="is this a results file"):
        read_predictions(write(path, [{"question_id": 1, "image": "a.jpg", "text": "One?", "label": "yes"}]))


@pytest.mark.parametrize("name", ["response", "output", "text", "model_output", "unheard_of"])
def test_no_field_is_both_the_truth_and_the_prediction(tmp_path, cli, name):
    rows = [{"id": i, "question": "Which?", "answer": truth, name: "A"} for i, truth in enumerate("ABCD")]
    path = write(tmp_path / "run.json", rows)
    words = "score", "--annotations", path, "--predictions", path
    assert "--prediction-column" in cli(*words, status=2)
    assert cli(*words, "--prediction-column", name).endswith("accuracy   25.00\n")
    said = cli(*words, "--prediction-column", "answer", status=2)
    assert "both the true answer and the prediction" in said and "--prediction-column" not in said
    assert "--prediction-column" not in cli(*words, "--prediction-column", "absent", status=2)
    with pytest.raises(ValueError, match="both the true answer"):
        score(read_questions(path, require_images=False), read_predictions(path, columns={"prediction": "answer"}))
    if name != "unheard_of":  # in a copy too
        assert "--prediction-column" in cli(*words[:-1], write(tmp_path / "copy.json", rows), status=2)


def test_rows_without_an_image_are_scored_and_not_trained_on(tmp_path, cli):
    rows = [(0, None, "yes"), (1, None, "yes"), (0, "a.png", "yes"), (0, "b.png", "no")]
    rows = [
        {"id": id_, "image": image, "question": f"Is {i}?", "answer": "yes", "prediction": said}
        for i, (id_, image, said) in enumerate(rows)
    ]
    for table, flags in (rows, ()), (rows[::-1], ()), ([row | {"id": 0} for row in rows], ("--id-column", "")):
        path = write(tmp_path / "run.json", table)
        assert cli("score", "--annotations", path, "--predictions", path, *flags).endswith("accuracy   75.00\n")
    said = cli("split", "--annotations", path, "--output", tmp_path / "parts.csv", status=2)
    assert said.endswith("record 1: no image is named: its image is empty\n")


def test_equal_questions_without_images_are_not_matched_by_guessing(tmp_path, cli):
    rows = [{"index": i, "question": "Which?" if i else "Why?", "answer": truth} for i, truth in enumerate("ABC")]
    said = [{"index": row["index"], "question": row["question"], "prediction": row["answer"]} for row in rows[::-1]]
    words = (
        "score",
        "--annotations",
        write(tmp_path / "q.json", rows),
        "--predictions",
        write(tmp_path / "p.json", said),
    )
    assert "--id-column" in cli(*words, status=2)
    assert cli(*words, "--id-column", "index").endswith("accuracy  100.00\n")


def test_questions_held_as_lists(tmp_path):
    rows = [
        {"id": 1, "image": "a", "question": ["One?"], "answer": ["x"], "prediction": ["x"]},
        {
            "id": 2,
            "image": "b",
            "question": ["Two?", "Three?"],
            "answer": ["y", ["z", "zz"]],
            "prediction": ["x", "zz"],
        },
        {"id": 3, "image": "c", "question": ["Four?"], "answer": ["v", "w"], "prediction": "w"},
    ]
    found = read_questions(path := write(tmp_path / "a.json", rows))
    assert [(q.question_id, q.text, q.answers) for q in found] == [
        (1, "One?", ("x",)),
        ("2#1", "Two?", ("y",)),
        ("2#2", "Three?", ("z", "zz")),
        (3, "Four?", ("v", "w")),
    ]
    assert score(found, read_predictions(path))["accuracy"] == 75
    with pytest.raises(ValueError, match="record 2: a list of 2 questions needs a list of as many answers"):
        read_questions(write(path, [rows[0], rows[1] | {"answer": ["y"]}]))


def test_datasets_decodes_its_own_json_columns(tmp_path):
    features = {"image": datasets.Value("string"), "question": datasets.Value("string"), "answer": datasets.Json()}
    features["answers"] = datasets.List({"answer": datasets.Json()})
    rows = [{"answer": "yes", "answers": []}, {"answer": 2, "answers": []}]
    rows.append({"answer": None, "answers": [{"answer": "red"}, {"answer": 3}]})
    data = datasets.Dataset.from_list(
        [{"image": "a", "question": "?"} | row for row in rows], datasets.Features(features)
    )
    data.save_to_disk(tmp_path / "saved"), data.to_parquet(tmp_path / "a.parquet")
    for name in "saved", "a.parquet":
        assert [q.answers for q in read_questions(tmp_path / name)] == [("yes",), ("2",), ("red", "3")]


def test_a_hubs_image_folder_brings_its_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split, color in ("train", "red"), ("test", "blue"):
        (folder := tmp_path / "repository" / split).mkdir(parents=True)
        Image.new("RGB", (2, 2), color).save(folder / "0.png")
        (folder / "metadata.csv").write_text(f"file_name,question,answer\n0.png,What?,{color}\n")
    downloaded = datasets.load_dataset("imagefolder", data_dir="repository", cache_dir="cache")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_: downloaded)
    found = read_questions("someone/colors")
    files = ImageFiles([], found, tmp_path)
    assert [files.read(at).getpixel((0, 0)) for at in files._index.of(found)] == [(255, 0, 0), (0, 0, 255)]


def test_real_vqa_med(shared_data):
    found = read_questions(shared_data / "vqa_med_2019" / "questions.csv")
    assert len(found) == 15_292 and not any("#" in answer for q in found for answer in q.answers)
    assert {q.split for q in found if q.any_answer} == {"test"}


def data_set(*colors):
    def picture(color):
        Image.new("RGB", (16, 16), color).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": "0.png"}  # one name for all, as when each came from its own folder

    features = {"image": datasets.Image(), "question": datasets.Value("string")}
    features["answer"] = datasets.ClassLabel(names=["blue", "red", "lime"])
    columns = {"image": list(map(picture, colors)), "question": ["Color?"] * len(colors), "answer": list(colors)}
    return datasets.Dataset.from_dict(columns, features=datasets.Features(features))


@pytest.mark.parametrize("kind", ["saved", "hub", "files"])
def test_data_sets_with_their_images_inside(tmp_path, kind):
    parts = datasets.DatasetDict(train=data_set("red", "lime", "red"), test=data_set("blue"))
    if kind == "saved":
        parts.save_to_disk(tmp_path / "set")
    else:
        for split, part in parts.items():
            part.to_parquet(tmp_path / "set" / "data" / f"{split}-00000-of-00001.parquet")
    found = read_questions(sorted(tmp_path.rglob("*.parquet"))[::-1] if kind == "files" else tmp_path / "set")
    assert [(q.split, *q.answers) for q in found] == [
        ("train", "red"),
        ("train", "lime"),
        ("train", "red"),
        ("test", "blue"),
    ]
    pictures = ImageFiles([], found, tmp_path)
    colors = [pictures.read(p).getpixel((0, 0)) for p in pictures._index.locate(list(map(image_name, found)))]
    assert colors == [(255, 0, 0), (0, 255, 0), (255, 0, 0), (0, 0, 255)] and found[0].image_id == found[2].image_id


def test_training_on_embedded_images(tmp_path, cli):
    data_set("red", "blue").to_parquet(tmp_path / "a.parquet")
    data, run, results = ["--annotations", tmp_path / "a.parquet"], tmp_path / "run", tmp_path / "p.parquet"
    model = ["--backbone", "vilt", "--config", write(tmp_path / "c.json", CONFIGS["vilt"] | {"initializer_range": 0.2})]
    cli("train", *data, *model, "--epochs", 20, "--lr", 0.02, "--warmup-steps", 1, "--output", run)
    cli("predict", *data, "--model", run, "--output", results)
    assert "accuracy  100.00" in cli("score", *data, "--predictions", results)


def test_features_of_embedded_images_serve_no_others_of_the_same_name(toy, tmp_path, cli):
    for color in "red", "blue":
        data_set(color).to_parquet(tmp_path / f"{color}.parquet")
    red, blue = (["--annotations", tmp_path / f"{color}.parquet"] for color in ("red", "blue"))
    cli("extract", *red, "--network", save_network(tmp_path / "net"), "--output", tmp_path / "store")
    train = ["train", "--features", tmp_path / "store", "--backbone", "updn", "--config", toy.folder / "updn.json"]
    assert "lacks 1 of the 1 images" in cli(*train, *blue, "--output", tmp_path / "run", status=2)
    assert len(open_features(tmp_path / "store")["0.png"].boxes) == 36


def test_an_image_folder_names_its_images_from_its_root(tmp_path):
    for split in "train", "test":
        (tmp_path / split).mkdir()
        Image.new("RGB", (2, 2)).save(tmp_path / split / "0.png")
        (tmp_path / split / "metadata.csv").write_text("file_name,question,answer\n0.png,What?,a\n")
    assert [(q.image_id, q.split) for q in read_questions(tmp_path)] == [
        ("train/0.png", "train"),
        ("test/0.png", "test"),
    ]


def test_a_hub_name_loads_through_datasets(tmp_path, monkeypatch):
    """Offline, `datasets` serves a name from its cache, which is filled here from a folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    for split, colors in ("train", ["red", "lime"]), ("test", ["blue"]):
        data_set(*colors).to_parquet(f"colors/{split}.parquet")
    datasets.load_dataset(str(tmp_path / "colors"))
    (tmp_path / "cache" / "colors").rename(tmp_path / "cache" / "someone___colors")
    for name in "someone/colors", "someone/colors:default":
        found = read_questions(name)
        assert sorted((q.split, *q.answers) for q in found) == [("test", "blue"), ("train", "lime"), ("train", "red")]
        assert ImageFiles([], found, tmp_path).read(0).mode == "RGB"
    with pytest.raises(ValueError, match="someone/other is no data set that loads from disk or from the hub"):
        read_questions("someone/other")
