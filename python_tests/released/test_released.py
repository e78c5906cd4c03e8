"""Whole pickled modules, state dicts and Trainer checkpoints of earlier releases. `make.py` wrote them."""

import math
import os
import pickle
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import cibext
from cibext._regulariser import _adam

from ..backbones.families import build
from ..trainer.setups import Call
from . import subjects

RELEASES = list(subjects.RUNS_OF)


def unpack(release, folder):
    shutil.unpack_archive(Path(__file__).with_name(f"{release}.zip"), folder)
    return folder


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *((release, name) for release in RELEASES for name in ("updn", "attached", "dvqa", "loss")),
        ("2b3906f", "prepared"),
    ],
)
def test_a_pickled_module_gives_the_same_values_and_is_a_whole_one_of_today(release, name, tmp_path):
    recorded = torch.load(unpack(release, tmp_path) / f"{name}.pt", weights_only=True)
    old, new = (
        torch.load(tmp_path / f"{name}.pickle", weights_only=False),
        subjects.modules()[name.replace("prepared", "attached")][0],
    )
    expected = {key: value for key, value in recorded["values"].items() if "cib." not in key}  # the critic fits itself
    again = pickle.loads(pickle.dumps(old))
    for module in (old, again):
        assert not any("cib" in key for key, _ in module.named_parameters())
        assert_close(subjects.values(module, recorded["batch"]), expected, rtol=1e-3, atol=1e-5)
    new.load_state_dict(old.state_dict())
    old.load_state_dict(new.state_dict())
    handles = [cibext.backbones.find_handle(each) for each in (old, new)]
    for loaded, built in [*zip(old.modules(), new.modules(), strict=True), *[handles] * bool(handles[0])]:
        if type(built).__module__.startswith("cibext"):
            assert type(loaded) is type(built)
            assert vars(built).keys() <= vars(loaded).keys()
    if name == "loss":
        assert (old.hidden_dim, old.score_cap, old.logvar_range) == (5, 2.0, (-4.0, 4.0))
    if handles[0]:
        assert handles[0].cib.fitter.critic_step == 1 and handles[0].cib.queue == 0
        handles[0].remove()
        assert not any("cib" in key for key in old.state_dict())


@pytest.mark.parametrize("release", RELEASES)
def test_a_pickled_adapter_reads_its_model_as_a_new_one_does(release, tmp_path):
    for family, adapter in torch.load(unpack(release, tmp_path) / "adapters.pickle", weights_only=False).items():
        found = []
        for each in (adapter, None):
            model, batch = build(family)
            cibext.attach(model, adapter=each)
            if not adapter.generative:
                batch["labels"] = torch.eye(4, adapter.num_answers)
            found.append(cibext.dvqa.DVQA(model, tau=0, adapter=each)(**batch).terms)
        assert_close(*found)


def resumed(name, folder):
    """How far each weight has moved after the last two steps, and how far it moved in the release's whole run."""
    recorded = torch.load(folder / name / "weights.pt", weights_only=True)
    trainer, handle = subjects.trainer_for(folder / "new" / name, **subjects.RUNS[name])
    with torch.no_grad():
        for weight in handle.cib.parameters():
            weight.normal_()  # what is not restored will show

    def follow_schedule(step):  # as the critic's rate did then. Equal moves show that its moments were restored too.
        given = {True: 3e-3 * (1 - step / 4), "and scheduler": 3e-3 * 0.5**step}
        handle.cib.fitter.lr = given.get(subjects.RUNS[name].get("own"), 1e-2 * (1 - step / 4))

    trainer.add_callback(Call(on_step_begin=follow_schedule))
    with mock.patch.object(_adam, "_LEAST_LIMIT", math.inf):  # nor was its gradient clipped
        trainer.train(str(folder / name / "checkpoint-2"))
    ends = subjects.trained_weights(trainer, handle), recorded["end"]
    return [{key: value - recorded["start"][key] for key, value in end.items()} for end in ends]


def assert_same_moves(actual, expected, tolerance=1e-3):
    assert actual.keys() == expected.keys()
    for critic in (True, False):
        moves = [
            torch.cat([each[key].flatten() for key in expected if key.startswith("cib.") == critic])
            for each in (actual, expected)
        ]
        assert (moves[0] - moves[1]).norm() < tolerance * moves[1].norm()


@pytest.mark.filterwarnings("error::UserWarning:cibext", "error:.*holds no critic")
@pytest.mark.parametrize(
    ("release", "name"),
    [
        (release, name)
        for release, names in subjects.RUNS_OF.items()
        for name in names
        if not re.match("fsdp|deep", name)
    ],
)
def test_a_checkpoint_resumes_with_its_critic(release, name, tmp_path):
    # That release went on rounding the critic's moments to 8 bits. Starting them anew would be 0.27 off.
    assert_same_moves(*resumed(name, unpack(release, tmp_path)), tolerance=0.02 if name == "8-bit" else 1e-3)
    assert (tmp_path / "new" / name / "checkpoint-4" / "cib_state.pt").is_file()


def test_a_migrated_run_can_be_resumed_again(tmp_path):
    resumed(name := "another estimator", unpack("2b3906f", tmp_path))
    trainer, handle = subjects.trainer_for(tmp_path / "new" / name, **subjects.RUNS[name] | {"max_steps": 5})
    trainer.train(True)
    assert handle.cib.fitter.critic_step == 5 and len(trainer.optimizer.param_groups) == 3


@pytest.mark.parametrize("name", subjects.LOOPS)
@pytest.mark.parametrize("source", ["state dict", "save_state", "both"])
def test_a_plain_loop_resumes_with_its_critic_and_the_defaults_of_its_time(name, source, tmp_path):
    folder = unpack("2b3906f", tmp_path) / name
    saved = torch.load(folder / "states.pt", weights_only=True)
    model, handle, optimizer, step = subjects.loop_for(name)
    for weight in handle.cib.parameters():
        weight.data.normal_()
    os.utime(folder / "both" / "cib.safetensors", (0, 0))  # it was saved a step before the model
    if source == "state dict":
        model.load_state_dict(saved["model"])
    else:
        model.load_state_dict({key: value for key, value in saved["model"].items() if "cib" not in key})
        handle.load_state(folder / source)
    optimizer.load_state_dict(saved["optimizer"])
    expected = {"beta": 1e-4, "normalize": False, "detach_text": False, "queue": 0} | subjects.LOOPS[name]
    assert {key: getattr(handle.cib, key) for key in expected} == expected and handle.tap == "embedding"
    assert_close(step(), saved["terms"][0])
    assert_close(step()[[1, 2, 4]], saved["terms"][1][[1, 2, 4]])  # the model took the same step; the critic its own
    handle.save_state(folder / "both")
    assert not (folder / "both" / "cib.safetensors").exists()
