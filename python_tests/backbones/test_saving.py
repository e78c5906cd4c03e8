"""The regulariser's state: in the model's state dict, in a folder, and never in a file that a server reads."""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import cibext

from .families import build
from .test_attach import Toy, toy_adapter
from .test_fitting import pairs, towers
from .test_stacks import lora


def train(model, optimizer, steps):
    for step in steps:
        torch.manual_seed(step)
        model(*pairs(step)).backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {}),
        (
            {"queue": 0, "normalize": True, "tap": "final", "upper": "l1out", "score_cap": None, "estimator_lr": 3e-3},
            {},
        ),
        ({"queue": 5, "lower": "mine"}, {"lower": "mine"}),
        ({"density": "learned"}, {"density": "learned"}),
        ({"critic_embed": False, "critic_dim": 5}, {}),
    ],
    ids=str,
)
def test_a_state_dict_resumes_exactly_and_brings_its_options(first, second, tmp_path):
    (model, handle), (again, resumed) = towers(**first), towers(**second)
    optimizer, other = (torch.optim.AdamW(each.parameters()) for each in (model, again))
    train(model, optimizer, range(3))
    save_file(model.state_dict(), tmp_path / "state")  # tensors only, and none shared
    again.load_state_dict(load_file(tmp_path / "state"))
    other.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert repr(resumed) == repr(handle)
    train(model, optimizer, range(3, 6))
    train(again, other, range(3, 6))
    assert_close(*([list(each.parameters()), each.cib.state_dict()] for each in (again, model)), rtol=0, atol=0)


def test_a_state_of_version_2_brings_back_the_papers_critic_and_its_optimiser_loads():
    (model, batch), (again, _) = build("llava"), build("llava")
    handle, resumed = cibext.attach(model, critic_embed=True, critic_dim=None), cibext.attach(again)
    optimizer, other = (torch.optim.AdamW(cibext.param_groups(each, lr=1e-3)) for each in (model, again))
    model(**batch)
    state = {key: x for key, x in model.state_dict().items() if not key.endswith("drift")}
    versions = {"cib.format_version": torch.tensor(2), "cib.fitter.queue.format_version": torch.tensor(1)}
    again.load_state_dict(state | versions | {"cib.options": state["cib.options"][:15]})
    other.load_state_dict(optimizer.state_dict())
    assert repr(resumed) == repr(handle) and set(other.param_groups[1]["params"]) == set(resumed.cib.parameters())
    for _ in range(2):
        assert_close(again(**batch).loss, model(**batch).loss, rtol=0, atol=0)


def test_a_given_option_goes_before_a_saved_one_and_a_state_dict_without_cib_loads():
    (model, _), (again, handle) = towers(beta=0.3), towers(beta=0.7)
    again.load_state_dict(model.state_dict())
    again.load_state_dict({key: value for key, value in model.state_dict().items() if "cib" not in key})
    assert handle.cib.beta == 0.7


@pytest.mark.parametrize("rows", [4, 32])
def test_an_ema_that_starts_before_training_needs_no_thought(rows):
    model, handle = towers()
    with torch.inference_mode():
        model.state_dict()
    copied, shadow, averaged = copy.deepcopy(model).eval(), copy.deepcopy(model.state_dict()), AveragedModel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        model(*pairs(step, rows)).backward()
        optimizer.step()
        averaged.update_parameters(model)
        for mine, theirs in zip(copied.state_dict().values(), model.state_dict().values(), strict=True):
            mine.copy_(0.9 * mine + 0.1 * theirs)
        shadow = {key: 0.9 * shadow[key] + 0.1 * value for key, value in model.state_dict().items()}
    model.load_state_dict(shadow)
    assert_close(list(model.parameters()), list(copied.parameters()))
    assert model(*pairs(9, rows)).isfinite() and handle.cib.queue == (64 if rows < 16 else 0)


@pytest.mark.parametrize(("family", "shard"), [("blip", "1GB"), ("llava", "20KB"), ("idefics3", None)])
def test_a_saved_model_is_a_plain_one_with_the_state_beside_it(family, shard, tmp_path):
    model, batch = build(family)
    model, options = (model, {"max_shard_size": shard}) if shard else (lora(model, bias="all"), {})
    model.save_pretrained(tmp_path / "plain", **options)
    handle = cibext.attach(model, beta=0.1)
    handle.save_state(tmp_path / "cib")
    model(**batch)
    for state in ({}, {"state_dict": model.state_dict()}):
        model.save_pretrained(tmp_path / "cib", **options, **state)
        ours, theirs = (
            {path.name: path.read_bytes() for path in (tmp_path / run).iterdir()} for run in ("cib", "plain")
        )
        assert ours.pop("cib_state.pt") and ours == theirs
    torch.manual_seed(5)
    (again := cibext.attach(build(family)[0])).load_state(tmp_path / "cib")
    assert_close(again.cib.state_dict(), handle.cib.state_dict(), rtol=0, atol=0)
    assert repr(again) == repr(handle)


def test_the_state_has_a_pinned_layout():
    model, _ = towers(critic="bilinear", queue=2, beta=0.5, tap="final", lower="jsd", normalize=True)
    state = {key[4:]: value for key, value in model.state_dict().items() if key.startswith("cib.")}
    weights = [f"critic.scorer.map.{name}" for name in ("weight", "bias")]
    moments = [f"fitter.{name.replace('.', '_')}_{moment}" for name in weights for moment in ("exp_avg", "exp_avg_sq")]
    queue = [f"fitter.queue.{name}" for name in ("format_version", "rows", "calls", "drift")]
    assert state.keys() == {"format_version", "options", "fitter.critic_step", *weights, *moments, *queue}
    assert state["format_version"] == 3
    assert state["options"].tolist() == [1, 0.5, 1, 0, 2, 1e-3, 0, 0, 3, 0, 0, 1, 1, 10, 0.01, 1, 0, 16]


def test_a_bad_file_is_named_and_changes_nothing(tmp_path):
    handle, path = cibext.attach(model := Toy(), adapter=toy_adapter(), queue=8), tmp_path / "cib_state.pt"
    with pytest.raises(FileNotFoundError, match="not a folder"):
        handle.load_state(tmp_path / "nowhere")
    handle.save_state(tmp_path)
    saved, state, whole = torch.load(path, weights_only=True), copy.deepcopy(model.state_dict()), path.read_bytes()
    assert (saved["version"], saved["cibext"], set(saved)) == (3, cibext.__version__, {"version", "cibext", "weights"})

    def other(**options):
        return lambda: cibext.attach(Toy(), adapter=toy_adapter(), beta=0.5, **options).save_state(tmp_path)

    for write, message in (
        (lambda: torch.save(saved | {"version": 4}, path), "upgrade cibext"),
        (lambda: torch.save([1], path), "damaged"),
        (lambda: path.write_bytes(whole[: len(whole) // 2]), "damaged"),
        (other(critic="dot", queue=8), "does not fit"),
        (other(terms="compression"), "does not fit"),
        (other(queue=4), "does not fit"),
        (path.unlink, "holds no CIB state"),
        (lambda: (tmp_path / "model.safetensors").write_bytes(b"short"), "damaged"),
    ):
        write()
        with pytest.raises(ValueError, match=message):
            handle.load_state(tmp_path)
    with pytest.raises(ValueError, match="upgrade cibext"):
        model.load_state_dict(state | {"cib.format_version": torch.tensor(4)})
    assert_close(model.state_dict(), state, rtol=0, atol=0)
