"""Running a model over many samples, in order. Under torchrun each process takes a share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import gather_object
from torch.utils.data import DataLoader
from tqdm import tqdm

from cibext.backbones.families import Inputs
from cibext.vqa._training.settings import Loading


def processes() -> PartialState:
    return PartialState(cpu=not torch.accelerator.is_available())


class Numbering:
    """A collator that adds the numbers of its `samples` to each batch."""

    def __init__(self, collate: Callable[[Sequence[int]], Inputs]) -> None:
        self._collate = collate

    def __call__(self, samples: Sequence[int]) -> Inputs:
        return self._collate(samples) | {"samples": torch.tensor(samples)}


@torch.no_grad()
def each(samples: Sequence[int], collate: Callable, compute: Callable[[Inputs], Any], loading: Loading) -> list:
    """`compute` gives a list or a tensor with a row for each sample of its batch. Every process gets all rows."""
    state = processes()
    rows: list[Any] = []
    start, end = (len(samples) * rank // state.num_processes for rank in (state.process_index, state.process_index + 1))
    loader: DataLoader = DataLoader(
        samples[start:end],  # type: ignore[arg-type]
        loading.batch_size,
        collate_fn=collate,
        num_workers=loading.workers,
    )
    for batch in tqdm(loader, unit="batch", disable=not state.is_main_process, leave=False):
        found = compute({key: value.to(state.device) for key, value in batch.items()})
        rows += found if isinstance(found, list) else found.tolist()
    return gather_object(rows)
