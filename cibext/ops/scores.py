"""The lower bounds from any critic's scores: a given matrix, or the products of two sides' rows.

A kernel reduces each row of scores to two numbers. A second makes the bound of those, by the formulas of `_bounds.py`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from cibext import _bounds, _checks, reference
from cibext.ops._native import kernel, launch
from cibext.ops._registry import define
from cibext.ops._spec import Arguments, Layout, Slot, Spec, Values, kept

_PANEL_BYTES = {"cpu": 32 * 2**20, "cuda": 128 * 2**20}
_RESULTS = ("matched", "others")
_NO_GRADIENTS = dict.fromkeys(("grad_value", "grad_matched", "grad_others"))
_SHARED = {"masks": ("mask",), "options": ("bool softplus", "float? score_cap"), "results": _RESULTS}


def _layout(rows: Tensor, given: Arguments) -> Layout:
    return dict.fromkeys((*_RESULTS, "sums"), Slot((rows.shape[0],), given.dtype))


def _constants(given: Arguments) -> Values:
    return {"first": 0, "cap": float(given.score_cap or 0)}


def _panels(values: Values, device: torch.device, *, score: bool) -> Iterator[tuple[slice, Values]]:
    """The rows of each panel, and the row kernels' values for it. `grad_scores` is scratch of the panel's size."""
    a, b, scores = values["a"], values["b"], values["scores"]
    each = max(1, _PANEL_BYTES[device.type] // max(1, len(b) * b.element_size()))
    scratch = None if score and scores is not None else a.new_empty(min(each, len(a)), len(b))
    for first in range(0, len(a), each):
        rows = slice(first, min(first + each, len(a)))
        spare = None if scratch is None else scratch[: rows.stop - first]
        panel = spare if scores is None else scores[rows]
        if score or scores is None:
            torch.mm(a[rows], b.T, out=panel)
        by_row = (*_RESULTS, "sums", "grad_matched", "grad_others")
        own = {name: values[name][rows] for name in by_row if values.get(name) is not None}
        yield rows, values | own | {"scores": panel, "grad_scores": spare, "first": first, "layouts": {}}


def _dot_forward(values: Values, device: torch.device) -> None:
    for _, panel in _panels(values, device, score=True):
        launch("row_terms_forward", panel, device)


def _dot_backward(values: Values, device: torch.device) -> None:
    a, b, grad_a, grad_b = (values[name] for name in ("a", "b", "grad_a", "grad_b"))
    if grad_b is not None:
        grad_b.zero_()
    for rows, panel in _panels(values, device, score=False):
        launch("row_terms_backward", panel, device)
        if grad_a is not None:
            torch.mm(panel["grad_scores"], b, out=grad_a[rows])
        if grad_b is not None:
            grad_b.addmm_(panel["grad_scores"].T, a[rows])


_row_terms = define(
    Spec(
        name="_row_terms",
        inputs=("scores",),
        state=("sums",),
        check=_checks.row_terms,
        reference=reference._row_terms,
        layout=lambda given: _layout(given.scores, given),
        forward=kernel("row_terms_forward"),
        backward=kernel("row_terms_backward"),
        constants=_constants,
        **_SHARED,  # type: ignore[arg-type]
    )
)
_dot_row_terms = define(
    Spec(
        name="_dot_row_terms",
        inputs=("a", "b"),
        state=("sums", "scores"),
        check=_checks.dot_row_terms,
        reference=reference._dot_row_terms,
        layout=lambda given: (
            _layout(given.a, given) | {"scores": kept((given.a.shape[0], given.b.shape[0]), given.dtype)}
        ),
        forward=_dot_forward,
        backward=_dot_backward,
        constants=_constants,
        **_SHARED,  # type: ignore[arg-type]
    )
)
_from_rows = define(
    Spec(
        name="_row_bound",
        inputs=_RESULTS,
        masks=("mask",),
        options=("SymInt columns", "str name", "str reduction"),
        check=_checks.row_bound,
        reference=_bounds.from_rows,
        layout=lambda given: {"value": Slot(() if given.reduction == "mean" else given.matched.shape, given.dtype)},
        forward=lambda values, device: launch("row_bound", values | _NO_GRADIENTS, device),
        backward=lambda values, device: launch("row_bound", values | {"value": None}, device),
        constants=lambda given: {"bound": _bounds.BOUNDS[given.name].fused, "mean": given.reduction == "mean"},
    )
)


def _finish(terms: tuple[Tensor, Tensor], mask: Tensor | None, columns: int, bound: str, reduction: str) -> Tensor:
    finish = _bounds.from_rows if _bounds.BOUNDS[bound].fused is None else _from_rows
    return finish(*terms, mask, columns, bound, reduction)


def score_bound(
    scores: Tensor,
    bound: str = "nwj",
    mask: Tensor | None = None,
    *,
    score_cap: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """A lower bound on mutual information, in nats, from the scores of any critic.

    The result is 0 if the mask leaves no row, or fewer than two columns.

    Args:
        scores: `[N, M]` with M ≥ N. The diagonal holds the true pairs, and a row's other entries are its negatives.
            Columns beyond the first N are therefore extra negatives.
        bound: `"nwj"`, `"infonce"`, `"mine"` or `"jsd"`, with the formula of the function of that name. `"infonce"` is
            log M minus the cross-entropy over the rows, as used in CLIP.
        mask: `[N]`, or `[M]` to mask the extra columns too. Entry i applies to both row i and column i, and is 0 for
            padding.
        score_cap: As in `nwj`.
        reduction: As in `nwj`.

    Examples:
        >>> scores = torch.tensor([[2.0, 0.0, 0.0], [0.0, 2.0, 0.0]])
        >>> score_bound(scores, "infonce")
        tensor(0.8591)
    """
    _checks.score_bound(scores, bound, mask, score_cap, reduction)
    scores, mask = scores.to(_checks.result_dtype(scores)), _bounds.over_columns(mask, scores.shape[1])
    terms = _row_terms(scores, mask, _bounds.BOUNDS[bound].softplus, score_cap)
    return _finish(terms, mask, scores.shape[1], bound, reduction)


def dot_bound(a: Tensor, b: Tensor, bound: str, mask: Tensor | None, score_cap: float | None, reduction: str) -> Tensor:
    """`score_bound(a @ b.T, ...)` for a mask [M], with only a panel of a large matrix in memory. Padding is finite."""
    dtype = _checks.result_dtype(a, b)
    terms = _dot_row_terms(a.to(dtype), b.to(dtype), mask, _bounds.BOUNDS[bound].softplus, score_cap)
    return _finish(terms, mask, b.shape[0], bound, reduction)
