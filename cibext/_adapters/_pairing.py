"""A batch whose images and questions can be paired anew."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._hashing import fingerprint


class Pairs(NamedTuple):
    """A way to mismatch a batch: row i gets the image of row `image[i]` and the question of row `question[i]`.

    Every row keeps its own answer. Where a field is None, every row keeps its own image or question too.
    """

    image: Tensor | None = None
    question: Tensor | None = None

    def gradient_mode(self) -> torch.set_grad_enabled:
        """Return a context that disables gradients if these are the original pairs.

        Those are scored a second time only to give the hinge loss its constant threshold.
        """
        return torch.set_grad_enabled(torch.is_grad_enabled() and not (self.image is None and self.question is None))


class Scored(NamedTuple):
    scores: Tensor  # [B, A]; token logits [B, S, vocabulary] for a generative model
    labels: Tensor | None = None  # for a generative model [B, S]: the token that each step should predict, or -100


class Pairing:
    """A batch whose images and questions D-VQA can compare, mismatch and score. `Adapter.pairing` returns it.

    This base class is for batches in which each input tensor belongs either to the image or to the question, and has
    one row per sample.
    """

    def __init__(self, adapter: Any, batch: Mapping[str, Any]) -> None:
        self.adapter = adapter
        self.batch = adapter.recombine(batch)  # moves nothing, but gives each side of a packed batch its own mask

    def image_hashes(self) -> Tensor:
        """Return one integer per row, `[B]`. Rows with equal images get equal integers."""
        return self._hashes("image", self.adapter.image_keys)

    def question_hashes(self) -> Tensor:
        """Return one integer per row, `[B]`. Rows with equal questions get equal integers."""
        return self._hashes("question", self.adapter.question_keys)

    def answer_hashes(self) -> Tensor:
        """For a generative model, return one integer per row, `[B]`. Rows with equal answers get equal integers."""
        labels = self.adapter.answer_labels(self.batch)
        return fingerprint(labels, labels >= 0)

    def recombine(self, pairs: Pairs) -> dict[str, Any]:
        """Return the model's inputs for these pairs."""
        return self.adapter.recombine(self.batch, **pairs._asdict())

    def score(self, model: nn.Module, encoded: Mapping[str, Any], wanted: Sequence[Pairs], noisy: bool) -> list[Scored]:
        """Return the model's logits for each set of pairs.

        Args:
            model: The model to run.
            encoded: The tensors read at the adapter's `encodings` during the pass over the original batch.
            wanted: The sets of pairs to score.
            noisy: Whether CIB's `noise_std` is set. The noise must reach these passes too, and it is only added in the
                model's own `forward`, so `fuse` is then not used.
        """
        adapter, found = self.adapter, []
        split = adapter.encodings and adapter.encodings.keys() <= encoded.keys() and not noisy
        for pairs in wanted:
            with pairs.gradient_mode():
                if split:
                    rows = next(iter(encoded.values()))
                    own = torch.arange(len(rows), device=rows.device)
                    image, question = (own if index is None else index.to(own.device) for index in pairs)
                    found.append(adapter.fuse(model, encoded, self.batch, image, question))
                else:
                    found.append(adapter.run(model, self.recombine(pairs)).scores)
        if not adapter.generative:
            return [Scored(scores) for scores in found]
        return [Scored(logits[:, :-1], adapter.answer_labels(self.batch)[:, 1:]) for logits in found]

    def _hashes(self, side: str, keys: tuple[str, ...]) -> Tensor:
        values = {key: self.batch[key] for key in keys if self.batch.get(key) is not None}
        if not values:
            raise ValueError(f"The batch has no {side}: expected some of {keys}, got {tuple(self.batch)}.")
        rows = max(map(len, values.values()))
        values = {key: value for key, value in values.items() if len(value) == rows}  # a single row is shared by all
        real = next((value != 0 for key, value in values.items() if "mask" in key and value.dim() == 2), None)
        hashes = [
            fingerprint(value, real if real is not None and value.shape[:2] == real.shape else None)
            for value in values.values()
        ]
        return fingerprint(torch.stack(hashes, dim=1))
