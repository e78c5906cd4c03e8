"""Audits of functions whose faults are known, of trained models, and their reports."""

import base64
import html
import io
import json
import re
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pyarrow.parquet
import pytest
from PIL import Image

from cibext.vqa import Question, audit, open_features, read_questions
from cibext.vqa._audit import intervals, probes, wording
from cibext.vqa._audit.rephrasing import rephrasings
from cibext.vqa._features.changed import CORRUPTIONS

from .files import write

TEXT = "What color is this image?"
COLORS = {"red": (200, 0, 0), "green": (0, 200, 0), "blue": (0, 0, 200)}
SHARES = ["red"] * 6 + ["green"] * 3 + ["blue"]
HOSTILE = '</bdi></title><script>document.title="x"</script><img src=x onerror=alert(1)> {{ 7*7 }} &amp;'


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    for i in range(40):
        picture = Image.new("RGB", (320, 300), COLORS[SHARES[i % 10]])
        picture.paste("white", (i, 3, i + 9, 12))
        picture.save(folder / f"{i}.png")
    return folder


def questions(count=40, text=TEXT):
    return [Question(question_id=i, image_id=f"{i}.png", text=text, answers=(SHARES[i % 10],)) for i in range(count)]


def seeing(image, text):
    return list(COLORS)[np.asarray(image)[100:120, 100:120].mean((0, 1)).argmax()].capitalize() + "."


def accuracies(result):
    return {name: found["accuracy"] for name, found in result["probes"].items()}


def test_a_model_that_looks(folder):
    result = json.loads(json.dumps(audit(seeing, questions(), images=folder)))
    found = accuracies(result)
    assert list(found) == [*probes.NAMES[:-1], "common_answers", "rare_answers"]
    assert found.pop("no_image") == 60 and 25 < found.pop("wrong_image") < 65 and set(found.values()) == {100}
    assert result["probes"]["no_image"]["flips"] == 40 and result["perturbed"]["flips"] == 0
    assert result["probes"]["clean"]["interval"] == pytest.approx([100 * 0.025 ** (1 / 40), 100])
    assert result["findings"][0].startswith("This model uses the image") and "It beats" in result["findings"][1]


def test_a_model_that_guesses(folder):
    result = audit(lambda image, text: "red", questions(), images=folder, probes=["no_image", "wrong_image"])
    assert accuracies(result) == {"clean": 60, "no_image": 60, "wrong_image": 60} | {
        "common_answers": 100,
        "rare_answers": 0,
    }
    assert (result["commonest_answer"]["accuracy"], result["commonest_answer"]["from"]) == (60, "audited")
    for words, sentence in zip(("barely uses", "not clearly better", "worse on rare"), result["findings"], strict=True):
        assert words in sentence
    training = [replace(question, answers=("Blue",)) for question in questions(3)]
    result = audit(lambda image, text: "red", questions(), images=folder, probes=[], training=training)
    assert result["commonest_answer"]["accuracy"] == 10 and result["probes"]["common_answers"]["questions"] == 4


def test_the_findings_claim_no_more_than_was_measured(folder):
    def finding(model, asked):
        return audit(model, asked, images=folder, probes=["wrong_image"])["findings"][0]

    def naming(image, text):  # every answer changes with the image, and none is right
        return str(np.asarray(image)[5, :, 1].argmax()) + seeing(image, text)

    assert "too few images" in finding(naming, questions(4)) and "too few images" in finding(
        lambda *_: "", questions(9)
    )
    assert "100.0% of its answers change with the image, but the right image gains this model at most 8.8" in finding(
        naming, questions()
    )

    result = audit(seeing, questions(), images=folder, probes=["no_image"])
    assert result["probes"]["rare_answers"]["flips"] is None  # nothing was perturbed
    rows = [re.split("  +", line) for line in wording.text({"model": result}).splitlines()]
    assert ["unchanged", "100.0", "91.2 to 100.0", "60.0"] in rows and [
        "no image",
        "60.0",
        "43.1 to 75.3",
        "40.0",
    ] in rows


def test_an_audit_reads_replies_as_score_does_and_has_its_notes(folder):
    def result(form, **options):
        return audit(lambda *x: form.format(seeing(*x)), questions(), images=folder, probes=["no_image"], **options)

    assert result("<think>So.</think>{}")["probes"]["clean"]["accuracy"] == 100
    assert "metric normalized gives 100.00" in result("{}.", metric="exact")["findings"][-1]
    assert result("<think>{}")["unfinished"] == len(questions())


def test_the_table_by_question_type_and_the_reports_axis(folder, tmp_path):
    asked = [
        replace(q, question_type=("Red", "red ")[q.question_id % 2] if q.answers == ("red",) else "other")
        for q in questions()
    ]
    training = [replace(q, answers=("blue",)) for q in asked]
    result = audit(seeing, asked, images=folder, probes=["no_image"], training=training)
    assert result["question_types"] == {
        "red": {"questions": 24, "clean": 100, "no_image": 100, "guessing": 0},
        "other": {"questions": 16, "clean": 100, "no_image": 0, "guessing": 25},
    }
    audit(seeing, questions(), images=folder, probes=["jpeg"], report=tmp_path / "report.html")
    ticks = [text for text in Page(tmp_path / "report.html").texts if re.fullmatch(r"\d+%", text)]
    assert (ticks[0], ticks[-1]) == ("60%", "100%")  # from guessing's score
    asked = [replace(q, answers=("red",)) for q in questions()]
    audit(lambda *_: "red", asked, images=folder, probes=["jpeg"], report=tmp_path / "report.html")
    assert "90%" in (texts := Page(tmp_path / "report.html").texts) and "80%" not in texts


def test_fewer_right_answers_never_raise_the_upper_limit():
    images = np.repeat(np.arange(18), 8)
    limits = [
        intervals.accuracy((np.arange(144) % 8 == 0) & (images < right), images)["interval"][1] for right in range(18)
    ]
    assert limits == sorted(limits)


def test_a_model_that_needs_its_words(folder):
    def fussy(image, text):
        return seeing(image, text) if TEXT[1:] in text else "pardon"

    result = audit(fussy, questions(), images=folder, probes=["typos", "dropped_words", "rephrased"])
    assert result["probes"]["typos"]["flips"] > 85 and result["probes"]["dropped_words"]["accuracy"] == 0
    # Of the four wordings, the one with synonyms fails.
    assert result["probes"]["rephrased"]["consensus"] == {"1": 75, "2": 50, "3": 25, "4": 0}
    assert "loses most points on: " in result["findings"][1] and "dropped words (100.0)" in result["findings"][1]


def test_users_own_groups(folder):
    first = [replace(question, group=str(question.image_id)) for question in questions(10)]
    second = [replace(q, question_id=q.question_id + 10, text="Hue?" if q.question_id < 3 else TEXT) for q in first]
    result = audit(lambda i, text: seeing(i, text) * (text == TEXT), first + second, images=folder, probes=[])
    own = result["probes"]["own_groups"]
    assert (own["accuracy"], own["flips"], own["consensus"]["2"]) == (85, 30, 70)


def test_every_probe_changes_what_it_names_and_nothing_else(folder):
    seen, asked = [], questions(3, TEXT + "\nA. red  B. green")
    audit(lambda image, text: seen.append((image.tobytes(), text)) or "", asked, images=folder)
    names = [name for name in probes.NAMES[:-1] for _ in range(9 if name == "rephrased" else 3)]
    for i, (name, (image, text)) in enumerate(zip(names, seen, strict=True)):
        assert (image != seen[i % 3][0]) == (name in ("no_image", "wrong_image", *CORRUPTIONS)), name
        assert (text != asked[0].text) == (name in ("typos", "dropped_words", "rephrased")), name
        assert text.endswith("\nA. red  B. green")


def test_probes_follow_the_seed_and_not_the_order():
    def made(asked, seed=0):
        found = probes.make(probes.sample(asked, 20, seed), pixels=False, seed=seed)
        return {(name, q.question_id, q.text, q.image_id) for name, probe in found.items() for q in probe}

    assert made(questions()) == made(questions()[::-1]) != made(questions(), 1)
    assert len({row[1] for row in made(questions())}) == 20
    assert list(probes.make(questions(1, "颜色"), pixels=False)) == ["clean", "no_image", "feature_noise"]


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("What is shown in this image?", ["What's visible in this picture?", "In this image, what is shown?"]),
        ("is there a dog", ["do you see a dog", "looking at the picture, is there a dog"]),
        (
            "How much tea is there?",
            ["How much tea is there, do you think?", "Looking at the picture, how much tea is there?"],
        ),
        (
            "Is the person's large intestine seen?",
            [
                "Is the person's large intestine seen, do you think?",
                "Looking at the picture, is the person's large intestine seen?",
            ],
        ),
        (
            "What is on the picture frame?",
            ["What's on the picture frame?", "Looking at the picture, what is on the picture frame?"],
        ),
        ("Wo ist der Hund?", ["Wo ist der Hund?"] * 2),
    ],
)
def test_rephrasings(question, expected):
    assert rephrasings(question)[::2] == expected


def test_a_function_of_features(toy):
    store, asked, seen = toy.folder / "features", read_questions(toy.questions, split="test")[:1], []
    audit(
        lambda image, text: seen.append(image.features) or "",
        asked,
        features=store,
        probes=["no_image", "feature_noise"],
    )
    clean, blank, noisy = seen
    assert (clean == open_features(store)["9.png"].features).all() and not blank.any()
    assert 0.5 < (noisy - clean).std() / clean.std() < 1.5


def test_bad_input_is_named(folder):
    for options, words in ({"probes": ["typo"]}, "no probe typo"), ({"probes": ["feature_noise"]}, "to images"):
        with pytest.raises(ValueError, match=words):
            audit(seeing, questions(), images=folder, **options)
    with pytest.raises(ValueError, match=r"lacks 1 of the 41"):
        audit(seeing, questions(41), images=folder)
    with pytest.raises(TypeError, match="gave NoneType for question 0"):
        audit(lambda image, text: None, questions(), images=folder)


def test_the_command_agrees_with_predict_and_shows_models_side_by_side(toy, trained, cli, tmp_path):
    toy.train(tmp_path / "blind", "--blind")
    toy.train(tmp_path / "pixels", backbone="vilt")
    models = [trained, tmp_path / "blind", tmp_path / "pixels"]
    seeing, blind, pixels = json.loads(cli("audit", *toy.data, "--model", *models, "--json").splitlines()[0])["models"]
    toy.predict(trained)
    scored = cli("score", *toy.data[:2], "--predictions", trained / "predictions.json", "--json").splitlines()[0]
    assert seeing["probes"]["clean"]["accuracy"] == json.loads(scored)["accuracy"] == 100
    assert seeing["probes"]["wrong_image"]["accuracy"] == pytest.approx(100 / 6)  # red and one other swap "no"
    assert [blind["probes"][name]["flips"] for name in ("no_image", "wrong_image", "feature_noise")] == [0, 0, 0]
    assert "blur" in pixels["probes"] and list(pixels["against_first"]) == ["clean"]
    assert blind["against_first"]["clean"]["difference"] == pytest.approx(blind["probes"]["clean"]["accuracy"] - 100)
    assert seeing["commonest_answer"]["from"] == "training"

    outputs = ["--report", tmp_path / "new" / "report.html", "--samples", tmp_path / "samples.json"]
    said = cli("audit", *toy.data, "--model", *models[1:], *outputs)
    assert said.startswith("blind: There are too few images") and re.search(r"\nblur +- +\d", said)
    assert len(re.findall(r"\ncolor +3 +\d", said)) == 2
    samples = json.loads((tmp_path / "samples.json").read_text())
    for name, result in ("blind", blind), ("pixels", pixels):
        for probe in set(probes.NAMES) & set(result["probes"]):
            scores = [row["accuracy"] for row in samples if (row["model"], row["probe"]) == (name, probe)]
            assert len(scores) == (18 if probe == "rephrased" else 6)
            assert np.mean(scores) == pytest.approx(result["probes"][probe]["accuracy"])
    assert len(Page(tmp_path / "new" / "report.html").having("circle")) > 20
    said = cli("audit", *toy.data[:4], "--model", trained, "--json", "--report", tmp_path / "bare.html")
    assert "probes" in json.loads(said.splitlines()[0]) and not Page(tmp_path / "bare.html").having("img")


def test_images_inside_a_table_survive_a_split_and_reach_the_audit(folder, cli, tmp_path):
    rows = [
        {"image": {"bytes": (folder / q.image_id).read_bytes(), "path": None}, "question": TEXT, "answer": q.answers[0]}
        for q in questions()
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), table := tmp_path / "q.parquet")
    assert ".parquet" in cli("split", "--annotations", table, "--output", tmp_path / "parts.csv", status=2)
    cli("split", "--annotations", table, "--test", 0.5, "--output", tmp_path / "parts.parquet")
    asked, report = read_questions(tmp_path / "parts.parquet", split="test"), tmp_path / "report.html"
    result = audit(lambda i, t: seeing(i, t) * (t == TEXT), asked, probes=["wrong_image", "typos"], report=report)
    assert accuracies(result)["clean"] == 100 > accuracies(result)["wrong_image"] and Page(report).having("img")


def test_the_command_refuses_before_it_works(toy, trained, cli, tmp_path, monkeypatch):
    words = ["audit", *toy.data, "--model", trained]
    assert "end its name in .html" in cli(*words, "--report", toy.questions, status=2)
    assert "--prompt would do nothing" in cli(*words, "--prompt", "{question}", status=2)
    assert "--probes takes clean," in cli(*words, "--probes", "nope", status=2)
    bare = write(tmp_path / "bare.json", [{"id": 1, "image": "9.png", "question": "Color?"}])
    assert "no answer to score" in cli("audit", "--annotations", bare, *words[3:], status=2)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "without torchrun" in cli(*words, status=2)


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(source if isinstance(source, str) else source.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def having(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


@pytest.fixture(scope="module")
def report(folder, tmp_path_factory):
    def model(image, text):
        return seeing(image, text) if np.asarray(image)[100, 100].max() == 200 else HOSTILE

    model.__name__, path = HOSTILE, tmp_path_factory.mktemp("report") / "report.html"
    audit(model, questions(10, HOSTILE), images=folder, probes=["low_contrast"], report=path)
    return path


def check_report(page):
    assert not page.having("script") and not page.having("link") and page.texts.count(HOSTILE) >= 16
    assert len(page.having("img")) == 16 and len(page.having("circle")) == 5
    assert all(set(image) == {"src", "alt"} and image["src"].startswith("data:") for image in page.having("img"))


def test_the_report_holds_its_images_and_text_stays_text(report):
    check_report(page := Page(report))
    clean, dull = (Image.open(io.BytesIO(base64.b64decode(i["src"].partition(",")[2]))) for i in page.having("img")[:2])
    assert clean.getpixel((99, 99))[0] > 190 and dull.getpixel((99, 99))[0] < 130


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_report_in_a_browser(report, tmp_path):
    """The page allows no script, so another one frames it and measures it, at a phone's width."""
    measure = (
        "const d = this.contentDocument, e = d.documentElement; document.body.textContent = JSON.stringify("
        "[e.outerHTML, [...d.images].map(i => i.naturalWidth), e.scrollWidth <= e.clientWidth, d.title])"
    )
    (tmp_path / "frame.html").write_text(f'<iframe width=380 src="{report.as_uri()}" onload="{measure}"></iframe>')
    flags = ["--headless", "--no-sandbox", "--allow-file-access-from-files", "--disable-background-networking"]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}/user", "--dump-dom", (tmp_path / "frame.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    page, widths, fits, title = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))
    check_report(Page(page))
    assert widths == [224] * 16 and fits and title == f"Audit of {HOSTILE}"
