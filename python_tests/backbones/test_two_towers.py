"""Models with two encoders: pooled and channels-first outputs, one encoder for both sides, CLIP and SigLIP."""

import pytest
import torch
import transformers as hf
from torch import nn
from torch.testing import assert_close

import cibext
from cibext.backbones import ModuleAdapter, Site

from . import families as f
from .families import attach, gradients, received


class Towers(nn.Module):
    def __init__(self, left, right):
        super().__init__()
        self.left, self.right = left, right

    def forward(self, x, y, x_mask=None, y_mask=None):
        right = self.left if self.right is None else self.right
        return {"loss": self.left(x).square().mean() + right(y).square().mean()}


def attached(left, right, x, y, masks=None, options=None, **adapter):
    torch.manual_seed(0)
    model = Towers(left, right)
    names = {"visual": "left", "text": "left" if right is None else "right", "visual_dim": 6}
    adapter = ModuleAdapter(**names | adapter, visual_mask="x_mask", text_mask="y_mask")
    handle = attach(model, adapter=adapter, **options or {})
    return model, handle, {"x": x, "y": y, **(masks or {})}


def test_pooled_outputs_keep_both_upper_bounds_also_when_compiled():
    for wrap in (lambda model: model, lambda model: torch.compile(model, backend="eager", fullgraph=True)):
        masks = {"y_mask": f.mask([2, 0, 1, 3])}  # of the tokens that were pooled
        model, handle, batch = attached(nn.Linear(3, 6), nn.Linear(2, 6), torch.randn(4, 3), torch.randn(4, 2), masks)
        wrap(model)(**batch)["loss"].backward()
        assert_close(handle.output.upper_v, cibext.club(model.left(batch["x"])))
        assert_close(handle.output.upper_l, cibext.club(model.right(batch["y"])[[0, 2, 3]]))
    model, _, batch = attached(model.left, model.right, batch["x"], batch["y"], options={"scope": "sample"})
    with pytest.warns(UserWarning, match='scope="batch"'):
        model(**batch)


def test_a_convolutions_positions_are_its_tokens():
    masks = {"x_mask": torch.rand(4, 3, 2) < 0.8, "y_mask": f.mask([5, 2, 3, 4])}
    inputs = torch.randn(4, 2, 5, 4), torch.randn(4, 2, 5)
    model, handle, batch = attached(nn.Conv2d(2, 6, 3), nn.Conv1d(2, 6, 1), *inputs, masks)
    tokens = model.left(inputs[0]).flatten(2).mT, model.right(inputs[1]).mT
    expected = handle.cib(*tokens, masks["x_mask"].flatten(1), masks["y_mask"])
    model(**batch)
    assert_close(handle.output, expected)
    assert_close(gradients(model, handle.output.loss), gradients(model, expected.loss))


def test_a_square_output_raises_unless_its_layout_is_known():
    parts = nn.Conv1d(2, 6, 1), nn.Linear(2, 6), torch.randn(4, 2, 6), torch.randn(4, 5, 2)
    model, handle, batch = attached(*parts)
    with pytest.raises(ValueError, match=r"last axis of 'left'.*visual_channels_first"):
        model(**batch)
    model(**batch | {"x": torch.randn(4, 2, 7)})
    assert_close(received(handle, model, batch)[0][0], model.left(parts[2]).mT)
    handle.remove()
    model, handle, batch = attached(*parts, visual_channels_first=True)
    assert_close(received(handle, model, batch)[0][0], model.left(parts[2]).mT)


@pytest.mark.parametrize("swapped", [False, True])
def test_one_encoder_that_runs_once_for_each_side(swapped):
    calls = {"visual": Site("left", call=1), "text": Site("left", call=0)} if swapped else {}
    options = {"noise_std": (0, 1e-9)} if swapped else {}
    model, handle, batch = attached(
        nn.Linear(3, 6), None, torch.randn(4, 5, 3), torch.randn(4, 2, 3), None, options, **calls
    )
    sides = [model.left(batch[key]) for key in ("yx" if swapped else "xy")]
    expected = handle.cib(*sides)
    model(**batch)
    assert_close(handle.output, expected)
    assert_close(gradients(model, handle.output.loss), gradients(model, expected.loss))


class Cross(nn.Linear):
    def forward(self, x, y):
        return super().forward(x), 3 * super().forward(y)


class TwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.cross = Cross(3, 6)

    def forward(self, x, y, x_mask=None, y_mask=None):
        return sum(side.square().mean() for side in self.cross(x, y))


def test_one_tensor_is_never_read_as_both_sides():
    model, x, y, first = TwoStreams(), torch.randn(4, 5, 3), torch.randn(4, 5, 3), f.mask([2, 2, 3, 5])
    adapter = ModuleAdapter(visual="cross", text="cross", visual_dim=6, visual_mask="x_mask", text_mask="y_mask")
    handle = attach(model, adapter=adapter)
    for masks in ((), (first,), (first, first)):
        with pytest.raises(ValueError, match=r"one tensor for both sides.*Site\(name, 0\)"):
            model(x, y, *masks)
    model(x, y, first, 1 - first)  # one sequence, with a mask for each side
    assert_close(handle.output.upper_l, cibext.club(model.cross(x, y)[0], mask=1 - first))
    handle.remove()
    handle = attach(model, adapter=ModuleAdapter(visual=Site("cross", 0), text=Site("cross", 1), visual_dim=6))
    model(x, y)
    assert_close(handle.output.upper_l, cibext.club(model.cross(x, y)[1]))


def test_towers_that_train_outside_forward_are_reported_once():
    model, _, batch = attached(nn.Linear(3, 6), nn.Linear(3, 6), torch.randn(4, 5, 3), torch.randn(4, 2, 3))

    def steps(count):
        for _ in range(count):
            (model.left(batch["x"]).mean() * model.right(batch["y"]).mean()).backward()

    with cibext.backbones.paused(model):
        steps(2)
    with pytest.warns(UserWarning, match="CIB did not run") as caught:
        steps(3)
    assert len(caught) == 1
    cibext.backbones.find_handle(model).remove()
    model, _, batch = attached(model.left, model.right, batch["x"], batch["y"])
    model(**batch)["loss"].backward()
    steps(50)  # beside passes with CIB, as in a second task
    with pytest.warns(UserWarning, match="CIB did not run"):
        steps(1)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"visual_dim": 7, "text_dim": 6}, ValueError, r"'left' gave \[4, 5, 6\], but visual_dim is 7"),
        ({"text_channels_first": True}, ValueError, r"'right' gave \[4, 2, 6\].* on axis 1"),
        ({"masks": {"y_mask": torch.ones(4, 3)}}, ValueError, r"'right' gave .* text_mask must be \[4, 2\]"),
        ({"y": torch.randn(3, 2, 3)}, ValueError, "'left' gave 4 samples and 'right' gave 3"),
        ({"visual": Site("left", call=1)}, RuntimeError, "'left' has no call 1"),
        ({"right": None, "text": "left", "visual": Site("left", 0, True)}, RuntimeError, r"fired 2 times.*call=0"),
        ({"right": None, "options": {"noise_std": 1.0}}, ValueError, "each side's call of a shared module"),
    ],
)
def test_errors_name_the_users_module(changes, error, message):
    parts = {"left": nn.Linear(3, 6), "right": nn.Linear(3, 6), "x": torch.randn(4, 5, 3), "y": torch.randn(4, 2, 3)}
    with pytest.raises(error, match=message):
        model, _, batch = attached(**parts | changes)
        model(**batch)


@pytest.mark.parametrize("family", ["CLIP", "Siglip", "Siglip2"])
@pytest.mark.parametrize("tap", ["embedding", "final"])
def test_clip_and_siglip_attach_with_no_arguments(family, tap):
    torch.manual_seed(0)
    text = f.SIZES | {
        "vocab_size": f.VOCAB,
        "num_hidden_layers": 1,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "pad_token_id": 0,
    }
    config = getattr(hf, f"{family}Config")(text_config=text, vision_config=f.VISION | {"num_patches": 4})
    model, batch = getattr(hf, f"{family}Model")(config).train(), f.text() | {"pixel_values": torch.randn(4, 3, 8, 8)}
    if family == "Siglip2":
        batch |= {"pixel_values": torch.randn(4, 4, 48), "pixel_attention_mask": f.mask([4, 2, 4, 4])}
        batch["spatial_shapes"] = torch.tensor([[2, 2], [1, 2], [2, 2], [2, 2]])
    first = {}  # each tower's first hidden state
    for tower in (model.vision_model, model.text_model):
        tower.encoder.layers[0].register_forward_pre_hook(lambda layer, args: first.update({layer: args[0]}))
    plain = model(**batch, return_loss=True)
    towers = plain.vision_model_output, plain.text_model_output
    embedded = [first[tower.encoder.layers[0]] for tower in (model.vision_model, model.text_model)]
    handle = attach(model) if tap == "embedding" else attach(model, tap=tap)
    loss = model(**batch, return_loss=True).loss
    tokens = [tower.last_hidden_state for tower in towers] if tap == "final" else embedded
    if (family, tap) == ("CLIP", "embedding"):  # its first hidden state is already normalised
        tokens[0] = model.vision_model.embeddings(batch["pixel_values"])
    assert_close(handle.output, handle.cib(*tokens, batch.get("pixel_attention_mask"), batch["attention_mask"]))
    assert_close(loss, plain.loss + handle.output.loss)
    loss.backward()
