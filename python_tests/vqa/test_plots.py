from itertools import combinations

import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PathCollection
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from cibext.backbones import adapter_for
from cibext.cli import main
from cibext.vqa import read_questions, shapes
from cibext.vqa._audit import drawing, plots, tsne
from cibext.vqa._commands import demo
from cibext.vqa._config import Loading
from cibext.vqa._families import CLASSIFIERS, Classifier, Padded
from cibext.vqa._training.classifier.predict import Predictor

from .files import write

AWKWARD = r"_cost $\nonsense{$"
MAGENTA, GREEN = "#ff00ff", "#32cd32"
BOXES = np.array([[0, 0, 0.1, 0.1], [0.2, 0.2, 0.5, 0.6], [0.6, 0.1, 0.9, 0.3]])


@pytest.fixture
def plot(cli, monkeypatch, tmp_path):
    """Runs `cibext plot`, and returns the figure that it saved."""
    saved, save = [], Figure.savefig

    def spy(figure, *args, **options):
        saved.append(figure)
        save(figure, *args, **options)

    def run(*words):
        cli("plot", *words, "--output", tmp_path / "plot.png")
        return saved[-1]

    monkeypatch.setattr(Figure, "savefig", spy)
    return run


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    """The demo's data with an UpDn in `run`, which learns it far sooner than LXMERT, and each question's object."""
    folder = tmp_path_factory.mktemp("scenes")
    demo._write_data(folder)
    config = write(folder / "updn.json", {"hidden_dim": 64, "word_dim": 32, "dropout_scale": 0.0})
    data = ["--annotations", folder / "questions.jsonl", "--features", folder / "features"]
    options = ["--backbone", "updn", "--epochs", 2, "--lr", 5e-3, "--warmup-steps", 50, "--max-tokens", 8, "--seed", 0]
    assert main(list(map(str, ["train", *data, *options, "--config", config, "--output", folder / "run"]))) == 0
    test = shapes.generate(demo._SCENES["test"], part="test")
    subjects = [
        next(
            k for k, (color, shape, *_) in enumerate(test.objects[q.scene]) if {color, shape} & set(q.text[:-1].split())
        )
        for q in test.questions
    ]
    return folder, test, np.array(subjects)


def marked(panel):
    return {to_hex(patch.get_edgecolor()): patch.get_bbox().extents.tolist() for patch in panel.patches}


def texts(artist):
    return [text.get_text() for text in artist.texts]


def attended(weights, truth=(), **options):
    item = plots.Attended(Image.new("RGB", (8, 4)), AWKWARD, AWKWARD, BOXES, weights, truth)
    figure = plots.attended_regions({"run": [item]}, "a score", **options)
    figure.draw_without_rendering()
    return figure


def test_removal_finds_the_object_asked_about_and_the_papers_score_does_not(scenes):
    folder, _, subjects = scenes
    questions = read_questions(folder / "questions.jsonl", split="test")
    predictor = Predictor(folder / "run", questions, Loading(features=[folder / "features"], batch_size=500), folder)
    parts = predictor._family, predictor._model, predictor._adapter
    paper = predictor._each(lambda batch: Classifier.attention(*parts, batch))
    weights = predictor.dependence(), predictor.attention(), paper
    removal, own, paper = (np.mean(np.argmax(rows, 1) == subjects) for rows in weights)
    assert removal > 0.8 and own > 0.8 and paper < 0.45  # chance is 0.25


@pytest.mark.parametrize(("flags", "meaning"), [([], "left out"), (["--weights", "paper"], "attention score")])
def test_the_command_marks_the_object_asked_about(scenes, plot, flags, meaning):
    folder, test, subjects = scenes
    asked = {i: test.questions[i] for i in (8, 0, 4)}
    data = ["--questions", folder / "questions.jsonl", "--features", folder / "features", "--images", folder / "images"]
    figure = plot(
        "attention", "--model", folder / "run", *data, *flags, "--ids", *(q.question_id for q in asked.values())
    )
    for panel, (i, question) in zip(figure.axes, asked.items(), strict=True):
        assert marked(panel)[MAGENTA] == pytest.approx(test.boxes[question.scene, subjects[i]].tolist(), abs=1e-3)
        assert panel.get_xlabel() == f"predicted: {question.answer}\ntrue: {question.answer}"
    assert meaning in figure.legends[0].get_title().get_text()


def test_questions_without_answers_show_only_the_prediction(toy, trained, plot, tmp_path):
    questions = write(tmp_path / "asked.json", [{"id": 1, "image": "9.png", "question": "Color?"}])
    figure = plot("attention", "--model", trained, "--questions", questions, *toy.data[2:])
    assert figure.axes[0].get_xlabel() == "predicted: red"


@pytest.mark.parametrize("backbone", [name for name, family in CLASSIFIERS.items() if family.feature_field])
@torch.no_grad()
def test_dependence_is_the_change_from_deleting_a_region(toy, tmp_path, backbone):
    with torch.enable_grad():
        toy.train(tmp_path, "--epochs", 1, backbone=backbone)
    questions = read_questions(toy.questions, split="test")
    predictor = Predictor(tmp_path, questions, Loading(features=[toy.folder / "features"]), tmp_path)
    torch.manual_seed(0)
    for parameter in predictor._model.parameters():  # VL-BERT starts by ignoring its regions
        parameter.add_(0.3 * torch.randn_like(parameter))
    weights, regions = predictor.dependence()[0], predictor.images["9.png"]  # 3 regions, padded to 5
    family, model, text = CLASSIFIERS[backbone], predictor._model.cpu(), predictor._batcher._encode([questions[0].text])

    def image(kept):
        features, boxes = (torch.tensor(values[kept])[None] for values in (regions.features, regions.boxes))
        return Padded(*text, features, boxes, torch.ones(1, len(kept), dtype=torch.long))

    kept = [0, 1, 2], [1, 2], [0, 2], [0, 1]
    whole, *others = (adapter_for(model).run(model, family.inputs(image(k))).scores.softmax(1) for k in kept)
    expected = [(whole - other).abs().sum().item() / 2 for other in others]
    assert max(expected) > 1e-4 and weights == pytest.approx([*expected, 0, 0], rel=1e-2, abs=1e-6)
    predictor._batcher.padded = lambda samples: image([0])._asdict()
    ((alone,),) = predictor.dependence()
    assert 0 < alone <= 1


@pytest.mark.parametrize("weights", ["removal", "paper"])
def test_vilt_has_no_regions(toy, cli, tmp_path, weights):
    toy.train(tmp_path / "run", "--epochs", 1, backbone="vilt")
    options = ["--model", tmp_path / "run", "--weights", weights, "--output", tmp_path / "a.png"]
    assert "no regions" in cli("plot", "attention", *toy.data, *options, status=2)


def test_the_two_best_regions_have_their_weights_a_legend_and_both_answers():
    figure = attended([0.001, 0.003, 0.6, 0.9], truth=["cat", AWKWARD])  # the fourth is padding
    (panel,), (legend,) = figure.axes, figure.legends
    assert marked(panel) == {MAGENTA: pytest.approx(BOXES[2]), GREEN: pytest.approx(BOXES[1])}
    labels = {to_hex(text.get_bbox_patch().get_edgecolor()): text.get_text() for text in panel.texts}
    assert labels == {MAGENTA: "0.60", GREEN: "3e-03"}
    assert [to_hex(handle.get_edgecolor()) for handle in legend.legend_handles] == [MAGENTA, GREEN]
    assert (texts(legend), legend.get_title().get_text()) == (["largest", "second largest"], "weight: a score")
    assert panel.get_xlabel().startswith("predicted: _cost") and "\ntrue: cat | _cost" in panel.get_xlabel()


@pytest.mark.parametrize(("weights", "colors"), [([0, 0.2, 0.9], 2), ([0, 0.05, 0.9], 1), ([0, 0, 0], 0)])
def test_regions_of_little_weight_are_not_marked(weights, colors):
    assert set(marked(attended(weights, least=0.1).axes[0])) == set([MAGENTA, GREEN][:colors])


def test_seeds_give_a_mean_and_error_bars_with_and_without_cib():
    figure = plots.score_against_beta([(None, 1), (0, 2), (None, 3), (0.1, 4), (0.1, 6), (0.1, 8), (0.01, 4)], "x")
    figure.draw_without_rendering()
    (panel,) = figure.axes
    baseline, with_cib = panel.containers
    assert (list(panel.lines[0].get_ydata()), with_cib[0].get_xydata().tolist()) == ([2, 2], [[0.01, 4], [0.1, 6]])
    assert [bars[2][0].get_segments()[-1][:, 1].tolist() for bars in (baseline, with_cib)] == [[1, 3], [4, 8]]
    assert panel.patches[0].get_bbox().intervaly.tolist() == [1, 3]
    assert panel.get_ylim()[0] < 1 and 0.005 < panel.get_xlim()[0] < 0.01 and 0.1 < panel.get_xlim()[1] < 0.2
    single = plots.score_against_beta([(None, 1), (0.1, 4)], "x").axes[0]
    assert not single.patches and not single.collections


@pytest.mark.parametrize("entries", [1, 40])
@pytest.mark.parametrize("runs", [2, 4])
def test_equal_loss_curves_all_show(runs, entries):
    log = [{"epoch": i, "loss": 1 / (i + 5)} for i in range(entries)]
    figure = plots.loss_curves({f"{AWKWARD}{i}": log for i in range(runs)})
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    x1, y1, x2, y2 = figure.axes[0].bbox.extents.astype(int)
    pixels = np.asarray(canvas.buffer_rgba())[::-1][y1:y2, x1:x2, :3] / 255
    for color in drawing.palette(runs):
        assert (abs(pixels - to_rgb(color)).max(2) < 0.15).sum() >= min(entries * 4, 60)
    assert len({line.get_linewidth() for line in figure.legends[0].legend_handles}) == runs


def test_tsne_names_every_colour_and_no_name_covers_another():
    rng = np.random.default_rng(0)
    common = [f"common {i % 30}" for i in range(90)]
    rare = [AWKWARD] * 3 + [f"a long and rare answer {i % 99}" for i in range(120)]
    groups = {
        title: tsne.Group(answers, {run: rng.normal(size=(len(answers), 2)) for run in ("a", AWKWARD)})
        for title, answers in {"common": common, "rare": rare}.items()
    }
    figure = tsne.draw(groups)
    figure.draw_without_rendering()
    first, second = figure.subfigs
    assert texts(first.legends[0]) == common[:30] and not second.legends
    for panel, points in zip(second.axes, groups["rare"].points.values(), strict=True):
        grey, *colored = (item for item in panel.collections if isinstance(item, PathCollection))
        assert len(grey.get_offsets()) == len(rare) and len(panel.collections) - len(colored) - 1 == 22  # joined
        assert len({to_hex(dots.get_facecolor()) for dots in colored}) == len(colored) >= 15
        for name, dots in zip(panel.texts, colored, strict=True):
            answer = rare[(points == name.xy).all(1).argmax()]
            assert name.get_text() == drawing.literal(answer, 18, 2)
            assert dots.get_offsets().tolist() == points[np.array(rare) == answer].tolist()
        boxes = [Text.get_window_extent(name) for name in panel.texts]
        assert not any(one.overlaps(other) for one, other in combinations(boxes, 2))
        assert all(panel.bbox.count_contains(box.get_points()) == 2 for box in boxes)


def test_answer_shares_add_up_and_answers_stay_text():
    figure = plots.answer_distributions({"how": {"true": [AWKWARD] * 3 + ["b"], "model": ["c", AWKWARD]}}, shown=1)
    assert [patch.get_width() for patch in figure.axes[0].patches] == [75, 50, 25, 50]
    assert figure.axes[0].get_legend().get_texts()[0].get_text().split() == ["_cost", r"\$\nonsense{\$"]
    figure.draw_without_rendering()
