"""The private op behind the default loss: everything that it needs from the tokens, in one pass each way."""

import torch
from torch import Tensor

from cibext import _checks, reference
from cibext.ops._native import kernel
from cibext.ops._registry import define
from cibext.ops._spec import Arguments, Layout, Slot, Spec
from cibext.ops.gaussian import MEAN_ROWS

_SIDES, _ROW_WEIGHTS = 2, 3  # of csrc/common/tokens.h
MASKS = ("mask_v", "mask_l", "cu_seqlens")
ANY_LENGTH = ("t_v", "t_l", "mask_v", "mask_l")
TERMS = ("upper_v", "upper_l", "skl")
STATE = ("scale", "stats_v", "stats_l")

normalised = reference._normalised  # by torch, for what the kernels cannot take


def widest_normalised(*dtypes: torch.dtype) -> int:
    """A CUDA block must hold a whole row in its registers to normalise it."""
    return 2048 if torch.float64 in dtypes else 8192


def sample_count(given: Arguments) -> int:
    return given.t_v.shape[0] if given.cu_seqlens is None else given.cu_seqlens.shape[0] - 1


def layout(given: Arguments) -> Layout:
    samples = sample_count(given)
    visual, text = given.t_v.shape[2], (given.t_v if given.t_l is None else given.t_l).shape[2]
    shapes = dict.fromkeys(TERMS, ()) | {
        "mean_v": (samples, visual),
        "mean_l": (samples, text),
        "scale": (samples, _SIDES, _ROW_WEIGHTS),
        "stats_v": (samples, MEAN_ROWS, visual),
        "stats_l": (samples, MEAN_ROWS, text),
    }
    sums: Layout = {name: Slot(shape, given.dtype) for name, shape in shapes.items()}
    return sums | {"paired": Slot((samples,), torch.bool)}


_token_terms = define(
    Spec(
        name="_token_terms",
        inputs=("t_v", "t_l?"),
        masks=MASKS,
        options=("bool normalize",),
        defaults={"cu_seqlens": None, "normalize": False},
        results=(*TERMS, "mean_v", "mean_l"),
        flags=("paired",),
        state=STATE,
        any_length=ANY_LENGTH,
        check=_checks.token_terms,
        reference=reference._token_terms,
        layout=layout,
        forward=kernel("token_terms_forward"),
        backward=kernel("token_terms_backward"),
        constants=lambda given: {"grad_loss": None, "beta": 0.0},
    )
)


def token_terms(
    t_v: Tensor,
    t_l: Tensor | None,
    mask_v: Tensor | None = None,
    mask_l: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    normalize: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """(upper_v, upper_l, skl, mean_v, mean_l, paired) for tokens [B, K, dv] and [B, L, dl].

    The scalars are `club` of each side and `gaussian_skl_pairs` of both at unit variance (0 if the widths differ).
    The means are over real tokens. `paired`, [B], says which samples have a real token on both sides.

    Without `t_l`, both masks pick rows of `t_v`. With `cu_seqlens`, [B + 1], the tokens are [1, S, d], and sample i is
    their rows from cu_seqlens[i] to cu_seqlens[i + 1]. With `normalize`, each token is layer-normalised first.
    """
    text = t_v if t_l is None else t_l
    if normalize and max(t_v.shape[-1], text.shape[-1]) > widest_normalised(t_v.dtype, text.dtype):
        _checks.token_terms(t_v, t_l, mask_v, mask_l, cu_seqlens, normalize)  # here torch reads them before the op does
        t_v, t_l = normalised(t_v, t_l, mask_v, mask_l, cu_seqlens)
        normalize = False
    return _token_terms(t_v, t_l, mask_v, mask_l, cu_seqlens, normalize)
