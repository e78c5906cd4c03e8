"""The step of the critic's queue of negatives, by its kernel or in plain PyTorch.

An encoder in training drifts, and a critic can score well by telling today's rows from older ones. So each row is moved
to today along the drift. A line through the queue alone is too noisy for that: at real widths, a critic recognises the
noise that it adds. `drift` therefore averages that line's slope over several lengths of the queue, and the line itself
counts only as far as it departs from `drift` by more than the rows' scatter explains.
"""

import torch
from torch import Tensor

from cibext import _torch
from cibext.ops._native import is_native, run
from cibext.ops.fitting import MOST_ELEMENTS, is_trusted

_OUTLIER = 100  # a row whose squared norm is so many times the geometric mean is not used
# The variance of the line's prediction, in units of a row's, above which no line is fitted. Ages can tie with a half.
_MOST_LEVERAGE = 0.4999
_SIGNIFICANT = 2  # an F statistic
_MEMORY = 4  # lengths of the queue


def exchange(new: Tensor, real: Tensor, queue: Tensor, calls: Tensor, drift: Tensor) -> list[Tensor]:
    """The negatives for the rows `new`, and the mask of both. The real and finite new rows then join the queue."""
    suits = _torch.is_plain(new) and is_native(new) and new.dtype is torch.float32 and queue.numel() <= MOST_ELEMENTS
    if not (suits and is_trusted(new.device, 1, None)):
        return plain_exchange(new, real, queue, calls, drift)
    rows, mask = new.new_empty(len(new) + len(queue), new.shape[1]), real.new_empty(len(new) + len(queue))
    given = {"mean_v": None, "mean_l": new.contiguous(), "paired": real, "queue": queue, "calls": calls, "drift": drift}
    run("critic_rows", new.device, **given, rows_v=None, rows_l=rows, mask=mask)
    return [rows[len(new) :], mask]


def plain_exchange(new: Tensor, real: Tensor, queue: Tensor, calls: Tensor, drift: Tensor) -> list[Tensor]:
    rows = torch.cat([queue, new])
    sizes, latest = rows.square().sum(1), calls.max()
    joined = torch.cat([calls, real * (latest + 1)]) * sizes.isfinite()
    sized = (joined > 0) & (sizes > 0)
    typical = (sizes.where(sized, 1).log().sum() / sized.sum().clamp(min=1)).exp()
    used = (calls > 0) & (sizes[: len(calls)] <= _OUTLIER * typical)

    count, ages = used.sum().clamp(min=1), ((latest + 1 - calls) * used).to(new)
    kept = rows[: len(calls)].where(used[:, None], 0)  # compiled by torch 2.11, `queue` would be read after its update
    centre = ages.sum() / count
    offsets = ((ages - centre) * used)[:, None]
    spread = offsets.square().sum()
    fits = centre.square() < (_MOST_LEVERAGE - 1 / count) * spread
    slope = (offsets * kept).sum(0) / spread
    news = (slope - drift).where(fits, 0)
    scatter = (kept - used[:, None] * kept.sum(0) / count - offsets * slope).square().sum()
    surprise = news.square().sum() * spread * (count - 2)
    trust = (1 - _SIGNIFICANT * scatter / surprise).where(surprise > _SIGNIFICANT * scatter, 0)
    negatives = kept - ages[:, None] * (drift + trust * news)

    if not _torch.in_transform():  # torch.func takes pure functions
        newest = joined.argsort(stable=True)[-len(calls) :]
        drift += news * (joined.max() > latest) / (_MEMORY * ages.max().clamp(min=1))
        queue.copy_(rows.where(joined[:, None] > 0, 0).index_select(0, newest))
        calls.copy_(joined.index_select(0, newest))
    return [negatives, torch.cat([real, used])]
