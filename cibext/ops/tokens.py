"""The private op behind the default loss: everything that it needs from the tokens, in one pass each way."""

from typing import Any

import torch
from torch import Tensor

from cibext import _checks, reference
from cibext.ops._registry import Layout, Spec, define, is_native


def _layout(dtype: torch.dtype, t_v: Tensor, t_l: Tensor, *masks: Any) -> Layout:
    batch, visual, text = t_v.shape[0], t_v.shape[2], t_l.shape[2]
    results: Layout = [(shape, dtype) for shape in ((), (), (), (batch, visual), (batch, text))]
    return [*results, ((batch,), torch.bool), *[((batch, 2, width), dtype) for width in (3, visual, text)]]


_token_terms = define(
    Spec(
        name="_token_terms",
        kernel="token_terms",
        inputs=("t_v", "t_l"),
        masks=("mask_v", "mask_l"),
        option=None,
        check=_checks.token_terms,
        layout=_layout,
        state=("scale", "stats_v", "stats_l"),
        results=6,
        differentiable=5,
    )
)


def token_terms(
    t_v: Tensor, t_l: Tensor, mask_v: Tensor | None = None, mask_l: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """(upper_v, upper_l, skl, mean_v, mean_l, paired) for tokens [B, K, dv] and [B, L, dl].

    The scalars are `club` of each side and `gaussian_skl_pairs` of both at unit variance (0 if the widths differ).
    The means are over real tokens. `paired`, [B], says which samples have a real token on both sides.
    """
    _checks.token_terms(t_v, t_l, mask_v, mask_l)
    if not is_native(t_v):
        return reference._token_terms(t_v, t_l, mask_v, mask_l)
    return _token_terms(t_v, t_l, mask_v, mask_l)[:6]
