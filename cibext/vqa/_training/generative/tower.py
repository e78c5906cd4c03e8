"""Finding a model's vision tower and connector by running it, and encoding each image with that tower only once.

A tower's cost is in its stack of blocks. What they output for an image is stored, and in later passes the blocks are
skipped and hand that on. All around them runs as usual, so nothing depends on how a family wires it.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from cibext._layers import evaluating
from cibext.vqa._families import Inputs
from cibext.vqa._files import saving

_FREE_BYTES = 2 << 30  # of the disk, that storing images leaves alone
_IN_MEMORY = 4  # images, where there is no folder


class Tower(NamedTuple):
    blocks: Sequence[nn.Module]  # empty if they cannot be skipped
    used: Sequence[int]  # the blocks whose output anything but the next block reads
    extras: int | None  # how many more items a block returns beside its output; None if it returns no tuple
    connectors: list[str]  # the modules between the tower and the language model


@contextmanager
def _replaced(blocks: Sequence[nn.Module], forward: Callable[..., Any]) -> Iterator[None]:
    """Each block calls `forward(its index, its own forward, its input, *rest)` instead."""

    def call(index: int, own: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.is_floating_point())
        return forward(index, partial(own, *args, **kwargs), given)

    for index, block in enumerate(blocks):
        block.forward = partial(call, index, block.forward)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def _first(output: Any) -> Any:
    if isinstance(output, Tensor):
        return output
    return next(iter(output.values() if hasattr(output, "values") else output))


def _inside(name: str, parents: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def find_tower(model: Any, language: Sequence[str], batch: Inputs) -> Tower:
    """From one pass over a labelled batch, in which each block's output is cut off from what made it."""
    others = {
        name: module
        for name, module in model.named_modules()
        if name and not _inside(name, language) and not any(_inside(part, [name]) for part in language)
    }
    lists = [module for module in others.values() if isinstance(module, nn.ModuleList) and len(module)]
    stacks = [each for each in lists if type(each[0]).__name__.endswith(("Layer", "Block"))]
    everyone = [block for stack in stacks for block in stack]
    calls: list[tuple[nn.Module, Tensor, Any, bool]] = []  # of the first stack that runs
    outputs: dict[str, Tensor] = {}

    def cut(index: int, run: Callable[[], Any], given: Tensor) -> Any:
        output, block = run(), everyone[index]
        if calls and not any(block in stack and calls[0][0] in stack for stack in stacks):
            return output
        leaf = _first(output).detach().requires_grad_()
        calls.append((block, leaf, output, leaf.shape == given.shape))
        return leaf.clone() if isinstance(output, Tensor) else (leaf.clone(), *output[1:])

    def note(name: str, module: nn.Module, args: tuple, output: Any) -> None:
        if args and isinstance(_first(output), Tensor):  # PEFT can train a copy only of a module with an argument
            outputs[name] = _first(output)

    # Without a stack of blocks, what follows the pixels is the connector.
    pixels = {k: v.clone().requires_grad_() for k, v in batch.items() if v.is_floating_point()}
    with ExitStack() as undo, evaluating(model), _replaced(everyone, cut), torch.enable_grad():
        for name, module in others.items():
            if any(p.dim() > 1 for p in module.parameters()):
                undo.enter_context(module.register_forward_hook(partial(note, name)))
        for parameter in model.parameters():
            undo.callback(parameter.requires_grad_, parameter.requires_grad)
        loss = model.requires_grad_(False)(**batch | pixels).loss

    blocks = [block for block, *_ in calls]
    apart = {
        name: x for name, x in outputs.items() if x.requires_grad and not set(others[name].modules()) & set(blocks)
    }
    asked = [*(leaf for _, leaf, *_ in calls), *apart.values()]
    gradients = torch.autograd.grad(loss, asked, allow_unused=True) if loss.requires_grad and asked else ()
    reached = [gradient is not None for gradient in gradients]
    within = [name for name, module in others.items() if module in blocks]
    if not calls and hasattr(model, "get_encoder"):  # a tower of convolutions is frozen too
        within = [
            name for name, module in others.items() if module is model.get_encoder(modality="image") and "tower" in name
        ]
    after = [name for name, on in zip(apart, reached[len(calls) :], strict=False) if on and not _inside(name, within)]
    connectors = [name for name in after if not _inside(name.rpartition(".")[0], after)]
    used = [index for index, on in enumerate(reached[: len(calls)]) if on]
    if not used or len(set(blocks)) < len(blocks) or not all(same_shape for *_, same_shape in calls):
        return Tower((), (), None, connectors)
    return Tower(blocks, used, None if isinstance(calls[0][2], Tensor) else len(calls[0][2]) - 1, connectors)


class _Encoded(Exception):
    """Ends a pass once the tower is through."""


class TowerCache:
    """Holds each image's encoding in the file that `path_of` names, or else the last few in memory.

    `inputs_of` gives a batch of the images with those numbers. Each is encoded alone, so that its encoding does not
    depend on its batch.
    """

    def __init__(self, model: nn.Module, tower: Tower, inputs_of: Callable, path_of: Callable[[int], Path] | None):
        self._model, self._tower, self._inputs_of, self._path_of = model, tower, inputs_of, path_of
        self._recent = lru_cache(_IN_MEMORY)(lambda image: self._encode([image]))

    def works_on(self, images: list[int]) -> bool:
        """Whether their encodings, joined, are what the tower makes of them in one batch."""
        if not self._tower.blocks:
            return False
        together = self._encode(images)
        joined = self._join([self._of(image) for image in images], together["shape"].tolist())
        return joined is not None and all(
            value.shape == together[key].shape and (value - together[key]).norm() <= 0.05 * together[key].norm()
            for key, value in joined.items()
        )

    @contextmanager
    def serving(self, images: list[int]) -> Iterator[None]:
        """The tower's next pass, which must be over these images, is skipped."""
        found = {image: self._of(image) for image in dict.fromkeys(images)}
        state: dict[str, Any] = {"waiting": [found[image] for image in images], "joined": None}
        extras = self._tower.extras

        def skip(index: int, run: Callable[[], Any], given: Tensor) -> Any:
            if index == 0:
                waiting = state.pop("waiting", None)
                state["joined"] = waiting and self._join(waiting, list(given.shape))
            if not state["joined"]:  # a later pass, or images that the processor padded to one size
                return run()
            output = state["joined"][str(index)].to(given) if index in self._tower.used else given
            return output if extras is None else (output, *[None] * extras)

        with _replaced(self._tower.blocks, skip):
            yield

    def _join(self, parts: list[dict[str, Tensor]], shape: list[int]) -> dict[str, Tensor] | None:
        shapes = torch.stack([part["shape"] for part in parts])
        for axis in (0, 1):  # tiles or patches in a stack, or patches in one row
            expected = shapes.clone()
            expected[:, axis] = shapes[:, axis].sum()
            if (expected == torch.tensor(shape)).all():
                return {str(i): torch.cat([part[str(i)] for part in parts], axis) for i in self._tower.used}
        return None

    def _of(self, image: int) -> dict[str, Tensor]:
        if self._path_of is None:
            return self._recent(image)
        path = self._path_of(image)
        with suppress(OSError, SafetensorError):  # not there yet, or cut short by a kill
            return load_file(path)
        encoded = self._encode([image])
        path.parent.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(path.parent).free > _FREE_BYTES:
            with saving(path):
                save_file(encoded, path)  # which renames a whole file into place
        return encoded

    @torch.no_grad()
    def _encode(self, images: list[int]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}

        def keep(index: int, run: Callable[[], Any], given: Tensor) -> Any:
            found.setdefault("shape", torch.tensor(given.shape))
            output = run()
            if index in self._tower.used:
                found[str(index)] = _first(output).cpu().clone(memory_format=torch.contiguous_format)
            if index == self._tower.used[-1]:
                raise _Encoded
            return output

        with suppress(_Encoded), evaluating(self._model), _replaced(self._tower.blocks, keep):
            self._model(**self._inputs_of(images))
        return found
