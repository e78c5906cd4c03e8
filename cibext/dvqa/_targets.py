"""Taking the answers out of a batch."""

from typing import Any

import torch
from torch import Tensor

from .. import _deferred_reads
from .._adapters import Adapter


def take_targets(adapter: Adapter, labels: Tensor | None, batch: dict[str, Any]) -> Tensor | None:
    """The answers, which stay in `batch` only if the model needs them: classifiers' own losses are not Eq. 9's."""
    if adapter.generative:
        batch["labels"] = labels
        return labels
    others = [batch.pop(key, None) for key in ("targets", *adapter.label_keys)]
    given = [value for value in (labels, *others) if value is not None]
    if len(given) > 1:
        raise ValueError("The batch holds the answers twice. Pass either labels or targets.")
    if not given:
        return None
    targets, count = given[0], adapter.num_answers
    if targets.dim() == 1 and not targets.is_floating_point():
        _deferred_reads.require(
            ((targets >= 0) & (targets < count)).all(), f"Integer labels must be from 0 to {count - 1}."
        )
        return (targets[:, None] == torch.arange(count, device=targets.device)).long()
    if targets.dim() != 2 or targets.shape[1] != count:
        raise ValueError(
            f"labels must be soft targets [B, {count}] or integer answers [B], "
            f"got {targets.dtype} {list(targets.shape)}."
        )
    return targets
