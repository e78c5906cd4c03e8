"""A run goes on only with the inputs that it began with, and what earlier releases stored still works."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cibext._regulariser import _adam
from cibext.vqa import open_features
from cibext.vqa._audit import plots
from cibext.vqa._training import runs

from . import make_version_1, make_version_2, make_version_3
from .conftest import save_network
from .files import write


def load(path):
    return json.loads(Path(path).read_text())


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Works in a folder of the files that commit efec92a wrote."""
    with zipfile.ZipFile(Path(__file__).with_name("version_1.zip")) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def second_release(tmp_path, monkeypatch):
    """Works in a folder of the files that commit 03054e4 wrote."""
    shutil.unpack_archive(Path(__file__).with_name("version_2.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


def assert_same_losses(run, expected):
    assert [entry["loss"] for entry in load(f"{run}/log.json")] == pytest.approx(
        [e["loss"] for e in expected], rel=1e-4
    )


@pytest.fixture
def third_release(tmp_path, monkeypatch):
    """Works in a folder of the files that commit 2b3906f wrote."""
    shutil.unpack_archive(Path(__file__).with_name("version_3.zip"), tmp_path)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def scheduled_critic(monkeypatch, without_clipping):
    """In the stored sweeps the critic's rate followed the schedule: 2/3 of its peak in the first step to be resumed."""
    adam = _adam.adam
    monkeypatch.setattr(_adam, "adam", lambda *state, lr, **more: adam(*state, lr=lr * 2 / 3, **more))


def options_of(run):
    used = load(f"{run}/run.json")["cib"]
    return tuple(used[name] for name in ("tap", "beta", "normalize", "detach_text", "queue", "estimator_lr"))


@pytest.mark.parametrize("has_checkpoint", [True, False])
@pytest.mark.parametrize(("name", "tap"), [("decoder", "embedding"), ("blip", "final")])
def test_the_third_releases_runs_predict_and_resume_with_their_own_defaults(
    third_release, cli, name, tap, has_checkpoint
):
    cli(*make_version_3.predicting(name, "now.json"))
    assert load("now.json") == load(f"{name}.json")
    train, run = make_version_3.RUNS[name].split(), f"{name}-stopped"
    if not has_checkpoint:
        shutil.rmtree(f"{run}/checkpoint-2")
    said = cli(*train, run)
    assert ("resuming from checkpoint-2" in said) == has_checkpoint and "by the defaults of an older cibext" in said
    assert options_of(run) == (tap, 1e-4, True, False, 0, 0.02) and load(f"{run}/run.json")["version"] == 3
    assert_same_losses(run, load(f"{name}/log.json"))


def test_the_third_releases_run_is_not_taken_for_one_with_todays_defaults(third_release, cli):
    train = make_version_3.RUNS["decoder"].split()
    old = "--beta 1e-4 --normalize --no-detach-text --queue 0 --estimator-lr 0.02"
    assert "already trained" in cli(*train, "decoder", *old.split())
    for flags in "--beta 1e-3", "--detach-text", "--queue 64", "--no-normalize", "--estimator-lr 1e-3":
        assert "holds another run" in cli(*train, "decoder", *flags.split(), status=2)
    assert "older cibext" not in cli(*train, "new")
    assert options_of("new") == ("embedding", 3e-4, True, True, 64, 1e-3)


def test_the_third_releases_sweep_trains_what_it_lacks_with_its_own_defaults(third_release, scheduled_critic, cli):
    before, run, unstarted = load("sweep/sweep.json"), "sweep/runs/cib-0.01-0", "sweep/runs/cib-0.0001-0"
    log = load(f"{run}/log.json")
    shutil.rmtree(unstarted), shutil.rmtree(run), shutil.move("cib-0.01-0-stopped", run)
    said = cli(*make_version_3.SWEEP.split(), "sweep")
    assert said.count("already trained") == 4 and "resuming from checkpoint-2" in said
    assert options_of(run) == ("embedding", 0.01, False, False, 0, 0.02)
    assert options_of(unstarted) == ("embedding", 1e-4, False, False, 0, 0.02)
    assert_same_losses(run, log)
    after = load("sweep/sweep.json")
    assert (after["version"], after["tested"]) == (3, before["tested"])
    assert list(after["result"]["validation"]) == list(before["result"]["validation"])
    assert cli(*make_version_3.SWEEP.split(), "sweep").count("already trained") == 6

    # This log has the old names up to its checkpoint, and the new ones after it.
    panels = {panel.get_title(): panel for panel in plots.loss_curves({"resumed": load(f"{run}/log.json")}).axes}
    assert not {"cib", "upper_v"} & set(panels)
    assert [len(panels[term].lines[0].get_xdata()) for term in ("cib/loss", "cib/upper_v")] == [4, 4]


def test_the_second_releases_generative_run_predicts_resumes_and_notices_another_base(second_release, cli):
    predict = [*make_version_2.PREDICT.split(), "now.json"]
    assert "no longer" not in cli(*predict) and load("now.json") == load("answers.json")
    assert "resuming from checkpoint-2" in cli(*make_version_2.RUN.split(), "run-stopped")
    assert_same_losses("run-stopped", load("run/log.json"))
    weights = Path("base/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    assert "warning: base no longer has the weights that run was trained on" in cli(*predict)


def test_the_second_releases_sweep_resumes_to_its_result(second_release, scheduled_critic, cli):
    before, run = load("sweep/sweep.json"), "sweep/runs/cib-0.01-0"
    log = load(f"{run}/log.json")
    shutil.rmtree(run), shutil.move("cib-0.01-0-stopped", run)
    said = cli(*make_version_2.SWEEP.split(), "sweep")
    assert said.count("already trained") == 2 and "resuming from checkpoint-2" in said
    assert_same_losses(run, log)
    after = load("sweep/sweep.json")
    assert (after["version"], after["tested"]) == (1, before["tested"])
    assert after["result"]["test"]["plain"]["clean"]["runs"] == before["result"]["test"]["plain"]["clean"]["runs"]


def test_the_first_releases_stores_open(released, cli):
    for i in range(4):
        with np.load(f"npz/{i}.npz") as arrays:
            np.testing.assert_array_equal(open_features("converted")[i].features, arrays["features"].astype("f2"))
            np.testing.assert_array_equal(open_features("converted")[i].boxes, arrays["norm_bb"])
    predict = ["predict", "--annotations", "questions.json", "--model", "pictures", "--output", "p.json", "--features"]
    cli(*predict, "extracted")
    assert load("p.json") == load("pictures.json")
    assert "2 x 2 grid of net, and these are of regions that are no grid" in cli(*predict, "npz", status=2)


@pytest.mark.parametrize("name", make_version_1.RUNS)
def test_the_first_releases_runs_predict_and_resume(released, cli, name):
    answers = load(f"{name}.json")
    cli(*make_version_1.predicting(name, name, "now.json"))
    assert load(f"{name}.json") == answers
    assert load("now.json")["vision"] == pytest.approx(load(f"{name}-weights.json")["vision"], rel=1e-5)
    assert "already trained" in cli(*make_version_1.training(name, name))

    said = cli(*make_version_1.training(name, f"{name}-stopped"))
    assert "resuming from checkpoint-2" in said and "no critic" not in said
    for ours, theirs in zip(load(f"{name}-stopped/log.json"), load(f"{name}/log.json"), strict=True):
        assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
    assert load(f"{name}-stopped/run.json")["version"] == 1 and "inputs" in load(f"{name}-stopped/run.json")


def test_a_first_release_run_notices_other_images_and_a_newer_run_is_refused(released, cli):
    Image.new("RGB", (8, 8)).save("images/0.png")
    assert "the images differ" in cli(*make_version_1.training("pictures", "pictures-stopped"), status=2)
    write(Path("boxes/run.json"), load("boxes/run.json") | {"version": runs.FORMAT.version + 1})
    assert "newer cibext" in cli(*make_version_1.training("boxes", "boxes"), status=2)


def test_a_setting_added_later_resumes_old_runs_at_its_default_only(released, cli):
    assert "typos" not in load("boxes/run.json")["settings"]
    assert "already trained" in cli(*make_version_1.training("boxes", "boxes"), "--typos", 0)
    assert "typos was 0.0, now 0.5" in cli(*make_version_1.training("boxes", "boxes"), "--typos", 0.5, status=2)


def test_images_and_their_network_are_known_by_content(toy, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    for i in range(12):
        Image.open(toy.folder / "images" / f"{i}.png").save(f"images/{i}.bmp")
    save_network(Path("net")), save_network(Path("other"), seed=1)
    data = ["--annotations", toy.questions]
    model = [*data, "--backbone", "uniter", "--config", toy.folder / "uniter.json", "--epochs", 1, "--output", "run"]
    train = ["train", *model, "--images", "images", "--network", "net", "--grid", 2]
    assert "grid features" in cli(*train)
    shutil.copytree("net", "moved")
    said = cli(*train, "--network", "moved")
    assert "already trained" in said and "grid features" not in said
    assert "the network's weights differ" in cli(*train, "--network", "other", status=2)

    predict = ["predict", *data, "--model", "run", "--output", "p.json"]
    cli(*predict, "--images", "images")
    answers = load("p.json")
    for store, network, grid in ("same", "moved", 2), ("finer", "net", 3), ("foreign", "other", 2):
        cli("extract", "--images", "images", "--network", network, "--grid", grid, "--output", store)
    cli("convert", "foreign", "--dtype", "float16", "--output", "halved")
    cli(*predict, "--features", "same")
    assert load("p.json") == answers
    for store in "finer", "foreign", "halved":
        assert "trained on features of a 2 x 2 grid of net" in cli(*predict, "--features", store, status=2)
    assert "mix features" in cli("convert", "same", "finer", "--output", "mixed", status=2)
    assert "not of a 2 x 2 grid" in cli("train", *model, "--features", "finer", "--grid", 2, status=2)

    Image.new("RGB", (16, 16), "white").save("images/0.bmp")  # as large as before
    assert "the images differ" in cli(*train, status=2)
    assert len(list(Path("run").glob("grid-features-*"))) == 1
    save_network(Path("net"), seed=1)
    assert "trained on features of" in cli(*predict, "--images", "images", status=2)


def test_a_damaged_image_stops_a_run_before_it_begins(toy, tmp_path, cli):
    shutil.copytree(toy.folder / "images", tmp_path / "images")
    (tmp_path / "images" / "8.png").write_text("cut short")
    words = toy.train_arguments(tmp_path / "run", backbone="vilt")
    words[words.index("--images") + 1] = tmp_path / "images"
    assert "8.png is not a readable image" in cli(*words, status=2)
    assert not (tmp_path / "run").exists()


def test_features_first_weights_and_word_vectors_are_known_by_content(toy, tmp_path, monkeypatch, cli):
    def train(*options, status=2):
        words = toy.train_arguments("run", "--model", "first", "--word-vectors", "glove.txt", *options, backbone="updn")
        words[words.index("--features") + 1] = "features"
        return cli(*words, status=status)

    monkeypatch.chdir(tmp_path)
    shutil.copytree(toy.folder / "features", "features")
    Path("glove.txt").write_text("red 1 2 3 4\n")
    toy.train(Path("first"), "--epochs", 1, backbone="updn")
    train(status=0)
    assert "epochs was 2, now 4" in train("--epochs", 4)
    assert "the data differs" in train("--min-answer-count", 4)
    for path, what in (
        ("features/regions.bin", "images"),
        ("first/model.safetensors", "initial weights"),
        ("glove.txt", "word vectors"),
    ):
        before = Path(path).read_bytes()
        at = {"images": 40, "initial weights": -4, "word vectors": -2}[what]
        Path(path).write_bytes(before[:at] + bytes([before[at] ^ 1]) + before[at + 1 :])
        assert f"another run (the {what} differ)" in train()
        Path(path).write_bytes(before)
    assert "already trained" in train(status=0)
