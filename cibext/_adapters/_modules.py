"""`ModuleAdapter`: any two modules' outputs as the two sides, in the shapes that such modules give."""

from collections.abc import Callable

from torch import Tensor

from .. import _deferred_reads
from ._adapter import Adapter, Batch, Seen, Tokens
from ._hooks import SECOND_OR_ONLY, Site

MaskSource = str | Callable[[Batch], Tensor | None] | None


class ModuleAdapter(Adapter):
    """An adapter for any model, given the names of the two modules that output its visual and its text features.

    Their outputs serve as the `"embedding"` tap. Each may be tokens `[B, K, dim]`, one pooled vector per sample
    `[B, dim]`, or a channels-first convolutional feature map such as `[B, dim, T]` or `[B, dim, H, W]`, whose positions
    are read as tokens. With a pooled vector there is nothing to compare within a sample, so `attach` then uses
    `scope="batch"` unless you pass a scope yourself.

    Each of the two modules must run once per forward pass, with gradients enabled, and its output must not be
    overwritten in place. Otherwise the forward pass raises an error that names the module. To tap a shared encoder that
    runs once for the image and once for the text, name it twice: its first call is taken as the visual one. To choose
    the call yourself, pass a `Site`, such as `Site("encoder", call=1)`. For a layer that returns both sides in a tuple,
    pass `Site("layer", 0)` and `Site("layer", 1)`.

    Args:
        visual: The name of the visual module in `model.named_modules()`. Pass a `Site` to read another of its outputs,
            or one of its inputs.
        text: The same for the text module.
        visual_dim: The width of the visual features.
        text_dim: The width of the text features. The default is `visual_dim`.
        visual_mask: Where to find the visual padding mask, which has an entry for each position and is 0 for padding.
            Pass the name of an argument of the model's `forward`, a function that takes the dict of those arguments, or
            None if there is no padding.
        text_mask: The same for the text mask.
        visual_channels_first: Whether the visual features are on axis 1 rather than the last. By default, it is the
            axis of size `visual_dim`. If both have that size and no earlier batch settled it, you get an error.
        text_channels_first: The same for the text features.

    Examples:
        ```python
        adapter = ModuleAdapter(visual="regions", text="words", visual_dim=256, text_mask=lambda b: b["ids"] != 0)
        cibext.attach(model, adapter=adapter)
        ```
    """

    def __init__(
        self,
        *,
        visual: str | Site,
        text: str | Site,
        visual_dim: int,
        text_dim: int | None = None,
        visual_mask: MaskSource = None,
        text_mask: MaskSource = None,
        visual_channels_first: bool | None = None,
        text_channels_first: bool | None = None,
    ) -> None:
        first, second = (Site(site) if isinstance(site, str) else site for site in (visual, text))
        if first == second and first.call is None:
            first, second = first._replace(call=0), second._replace(call=SECOND_OR_ONLY)
        self.taps = {"embedding": {"visual": first, "text": second}}
        self.visual_dim = visual_dim
        self.text_dim = visual_dim if text_dim is None else text_dim
        self._masks = (visual_mask, text_mask)
        self._channels_first = {"visual": visual_channels_first, "text": text_channels_first}
        self._found_first: dict[str, bool] = {}  # for a batch whose length happens to equal the width

    def tokens(self, seen: Seen, batch: Batch) -> Tokens:
        masks = [_mask(source, batch) for source in self._masks]
        if seen["visual"] is seen["text"]:
            self._check_apart(*masks)
        t_v, mask_v = self._side("visual", seen["visual"], self.visual_dim, masks[0])
        t_l, mask_l = self._side("text", seen["text"], self.text_dim, masks[1])
        if t_v.shape[0] != t_l.shape[0]:
            raise ValueError(
                f"{self._name('visual')} gave {t_v.shape[0]} samples and {self._name('text')} gave {t_l.shape[0]}. "
                "CIB needs them in pairs: sample i of one with sample i of the other."
            )
        return Tokens(t_v, t_l, mask_v, mask_l)

    def is_pooled(self, seen: Seen) -> bool:
        return seen["visual"].dim() == 2 or seen["text"].dim() == 2

    def _check_apart(self, mask_v: Tensor | None, mask_l: Tensor | None) -> None:
        message = (
            f"{self._name('visual')} gave one tensor for both sides, and CIB would read the same tokens twice. If it "
            "returns each side as an item of a tuple, pass Site(name, 0) and Site(name, 1). If one sequence holds "
            "both, pass a visual_mask and a text_mask that do not overlap."
        )
        if mask_v is None or mask_l is None or mask_v.shape != mask_l.shape:
            raise ValueError(message)
        _deferred_reads.require(self, ~((mask_v != 0) & (mask_l != 0)).any(), message)

    def _name(self, side: str) -> str:
        return f"'{self.taps['embedding'][side].module}'"

    def _side(self, side: str, x: Tensor, dim: int, mask: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """As `[B, K, dim]` and `[B, K]`."""
        name, shape, first = self._name(side), list(x.shape), self._channels_first[side]
        if not x.is_floating_point():
            raise TypeError(f"{name} gave {x.dtype}, not floating-point features.")
        if first is None and x.dim() > 2:
            if not shape[1] == dim == shape[-1]:
                self._found_first[side] = bool(shape[1] == dim)
            elif side not in self._found_first:
                raise ValueError(
                    f"Both axis 1 and the last axis of {name} have {dim} entries, so either could hold its features. "
                    f"Say which with ModuleAdapter({side}_channels_first=...): True for axis 1, False for the last."
                )
            first = self._found_first[side]
        if x.dim() < 2 or shape[1 if first else -1] != dim:
            where = "axis 1 or the last" if self._channels_first[side] is None else "axis 1" if first else "the last"
            raise ValueError(
                f"{name} gave {shape}, but {side}_dim is {dim}. It must be [B, ...] with that width on {where}."
            )
        x = x.movedim(1, -1) if first else x
        if mask is not None:
            if x.dim() == 2 and mask.dim() > 1:  # the mask of the tokens that were pooled
                mask = (mask != 0).flatten(1).any(1)
            if mask.shape not in (x.shape[:-1], (x.shape[0], x.shape[1:-1].numel())):
                raise ValueError(
                    f"{name} gave {shape}, so {side}_mask must be {list(x.shape[:-1])}, not {list(mask.shape)}. If the "
                    "module shortens its input, pass a function that shortens the mask."
                )
            mask = mask[:, None] if mask.dim() == 1 else mask.flatten(1)
        return x[:, None] if x.dim() == 2 else x.flatten(1, -2), mask


def _mask(source: MaskSource, batch: Batch) -> Tensor | None:
    if not isinstance(source, str):
        return None if source is None else source(batch)
    if source not in batch:
        raise ValueError(f"The mask '{source}' is not among the model's arguments: {', '.join(batch)}.")
    return batch[source]
