"""One sequence for both sides, and packed rows, against two padded tensors."""

import copy
import math

import pytest
import torch
from torch.testing import assert_close

import cibext

from ..backbones import families
from ..ops.cases import Dispatched
from . import literal
from .cases import OPTIONS, make_batch, make_loss, name, run

LENGTH = 6
# The matched pairs' noise depends on where each row lies, unless there is no critic.
PACKABLE = [options for options in OPTIONS if "pairing" not in options or "terms" in options]


@pytest.mark.parametrize("options", [options for options in OPTIONS if "text_dim" not in options], ids=name)
def test_one_sequence_equals_two_copies(options):
    cib = make_loss(options).double()
    batch = make_batch(cib, k=LENGTH, length=LENGTH, dtype=torch.float64)
    batch["t_v"].data[~batch["mask_v"] & (batch["mask_l"] == 0)] = math.nan
    expected, grads = run(copy.deepcopy(cib), batch | {"t_l": batch["t_v"].detach().clone().requires_grad_()})
    grads["t_v"] = grads["t_l"] = grads["t_v"] + grads["t_l"]
    assert_close(run(cib, batch | {"t_l": batch["t_v"]}), (expected, grads))


@pytest.mark.parametrize("options", PACKABLE, ids=name)
@pytest.mark.parametrize("rows", [1, 2])
def test_packed_rows_equal_the_padded_batch(options, rows):
    cib = make_loss(options).double()
    batch = make_batch(cib, k=LENGTH, length=LENGTH, dtype=torch.float64, padding=math.nan)
    lengths = torch.tensor([6, 3, 4, 0, 6, 5])
    own = torch.arange(LENGTH) < lengths[:, None]
    batch |= {key: batch[key] * own for key in ("mask_v", "mask_l")}
    cu_seqlens = torch.tensor([0, *lengths.cumsum(0)], dtype=torch.int32)
    packed = lambda **padded: cib(  # noqa: E731
        **{key: x[own].unflatten(0, (rows, -1)) for key, x in padded.items()}, cu_seqlens=cu_seqlens
    )
    assert_close(run(copy.deepcopy(cib), batch), run(cib, batch, packed))


@pytest.mark.parametrize("options", [{}, {"upper": "l1out"}], ids=name)
@pytest.mark.parametrize("rows", [1, 2])
def test_bad_boundaries_are_named(options, rows):
    cib, tokens = make_loss(options), torch.randn(rows, 10 // rows, 8)
    faults = [[0, 4, 10], torch.tensor([0.0, 10.0]), torch.tensor([0]), torch.tensor([[0, 10]]), torch.tensor([4, 10])]
    faults += [torch.tensor([0, 6, 4]), torch.tensor([0, 11]), torch.tensor([0, 10], device="meta")]
    for cu_seqlens in faults:
        with pytest.raises((TypeError, ValueError), match=r"^cu_seqlens"):
            cib(tokens, tokens, cu_seqlens=cu_seqlens)
    with pytest.raises(ValueError, match=r"^cu_seqlens needs t_v and t_l"):
        cib(tokens, tokens[:, 1:], cu_seqlens=torch.tensor([0, 4]))
    with pytest.raises(ValueError, match=r"^mask_l"):
        cib(tokens, tokens, None, torch.ones(5, 2).bool(), cu_seqlens=torch.tensor([0, 4]))


def test_rows_too_wide_for_the_kernels_are_normalised_first():
    cib = make_loss({"visual_dim": 2049, "normalize": True, "critic_embed": False}).double()
    batch = make_batch(cib, dtype=torch.float64, padding=math.nan)
    with Dispatched() as mode:
        assert_close(tuple(cib(**batch)), literal.cib_loss(cib, batch, 10.0))
    assert torch.ops.aten.native_layer_norm.default in [op for op, _ in mode.calls]


def test_packed_rows_compile_to_one_graph_for_any_boundaries():
    torch.compiler.reset()
    cib = make_loss({"normalize": True})
    compiled = torch.compile(cib, fullgraph=True, backend="aot_eager")
    batch = make_batch(cib, 2, k=9, length=9)
    for boundaries in ([0, 4, 9, 18], [0, 2, 9, 12, 17]):
        batch |= {"t_l": batch["t_v"], "cu_seqlens": torch.tensor(boundaries)}
        assert_close(run(cib, batch, compiled), run(cib, batch), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"lower": "mine"}, {"gather": True}, {"terms": "no_lower"}], ids=name)
def test_attach_hands_a_decoders_sequence_to_the_kernels_once_and_untouched(options):
    model, batch = families.build("llava")
    handle = cibext.attach(model.bfloat16(), normalize=True, **options)
    (sequence, *rest), _ = families.received(handle, model, batch | {"pixel_values": batch["pixel_values"].bfloat16()})
    assert rest[0] is sequence
    sequence = sequence.detach().requires_grad_()
    with Dispatched() as mode:
        torch.autograd.grad(handle.cib(sequence, sequence, *rest[1:]).loss, sequence)
    readers = [op for op, args in mode.calls if any(getattr(x, "shape", None) == sequence.shape for x in args)]
    assert [op.namespace for op in readers if not op.is_view] == ["cibext", "cibext"]
