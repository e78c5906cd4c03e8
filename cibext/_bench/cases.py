"""One op at one shape: its random inputs, the least work that it needs, and what the baselines would allocate."""

import functools
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch

from cibext._adapters.families.decoder import chosen_options
from cibext._bounds import BOUNDS
from cibext._regulariser._fitting import QUEUE, SMALL_BATCH, Fitter
from cibext.nn import CIBLoss

_GAUSSIAN_INPUTS = {
    "club": ("t", "mu", "logvar"),
    "l1out": ("t", "mu", "logvar"),
    "gaussian_skl": ("mu_p", "logvar_p", "mu_q", "logvar_q"),
    "gaussian_skl_pairs": ("mu_p", "logvar_p", "mu_q", "logvar_q"),
    "loss": ("t_v", "t_l"),
}
CRITICS = ("critic_scores", *[name for name, bound in BOUNDS.items() if bound.fused is not None])
LOSSES = ("loss", "decoder")  # CIBLoss, and that with normalize=True on one sequence for both sides
OPS = (*_GAUSSIAN_INPUTS, "decoder", *CRITICS, "score_bound")
LOSS_OPTIONS = (
    *("upper", "lower", "terms", "scope", "pairing", "density"),
    *("normalize", "critic", "critic_embed", "critic_dim", "queue", "detach_text"),
)
USUAL_DECODER: dict[str, Any] = {"batch": 1, "tokens": 729, "words": 46, "dtype": "bfloat16", "varying": True}
_LENGTH_CHANGES = (0, 3, -2, 1, -3, 2, -1)


@dataclass(frozen=True)
class Case:
    """The critics score `batch` rows of width `hidden`, and `score_bound` takes `batch` by `batch` scores.

    The other ops take `batch` groups of `tokens` rows, and only the losses have `words` rows on their other side. A
    decoder's sequence ends with `answer` rows that are on neither. `ragged` masks up to half of each group (for a
    decoder, of its words), or a quarter of the critic's rows. With `varying`, `tokens` changes a little at every call.
    """

    op: str
    batch: int = 64
    tokens: int = 36
    words: int = 20
    dim: int = 768
    hidden: int = 384
    dtype: str = "float32"
    ragged: bool = False
    answer: int = 25
    varying: bool = False
    fitted: bool = False  # whether each call also updates the critic, as under `attach`
    # The rest are CIBLoss's. `score_bound` reads `lower` too.
    text_dim: int | None = None
    upper: str = "club"
    lower: str = "nwj"
    terms: str = "full"
    scope: str = "sample"
    pairing: str = "pooled"
    density: str = "unit"
    normalize: bool = False
    critic: str = "concat"
    critic_embed: bool = True
    critic_dim: int | None = None
    queue: int = 0
    detach_text: bool = False

    def attached(self, given: Collection[str] = ()) -> "Case":
        """As `attach` runs it, with its choice of the options that are not `given`."""
        kept = {name: getattr(self, name) for name in given}
        chosen = chosen_options(self.dim, kept) if self.op == "decoder" else {}
        chosen.pop("normalize", None)  # as a decoder's case always does
        chosen.pop("beta", None)  # which costs no time
        if "hidden_dim" in chosen:
            chosen["hidden"] = chosen.pop("hidden_dim")
        if self.terms in ("full", "alignment") and self.pairing == "pooled" and self.batch < SMALL_BATCH:
            chosen["queue"] = QUEUE
        return replace(self, fitted=True, **chosen | kept)

    @staticmethod
    def fields_of(op: str) -> set[str]:
        """Those that make a difference to this op."""
        read = {"op", "batch", "dtype"} | ({"ragged"} if op != "critic_scores" else set())
        if op in CRITICS or op == "score_bound":
            return read | {"hidden" if op in CRITICS else "lower"}
        read |= {"tokens", "dim", "varying"}
        if op in LOSSES:
            read |= {"words", "hidden", "fitted", *LOSS_OPTIONS, "text_dim" if op == "loss" else "answer"}
        return read

    @property
    def options(self) -> dict[str, Any]:
        """CIBLoss's that are not at their defaults."""
        return {name: getattr(self, name) for name in LOSS_OPTIONS if getattr(self, name) != getattr(Case, name)}

    @property
    def as_published(self) -> bool:
        """Whether the literal baseline covers it."""
        usual = self._text_dim == self.dim and self.options.keys() <= {"critic_embed"}
        return self.op not in LOSSES or (usual and not self.fitted)

    @property
    def shape(self) -> str:
        if self.op in CRITICS:
            return f"{self.batch} rows, H={self.hidden}"
        if self.op == "score_bound":
            return f"{self.batch}x{self.batch}"
        rows = {"loss": f"({self.tokens}+{self.words})", "decoder": self._sequence}.get(self.op, self.tokens)
        return f"{self.batch}x{rows}x{self.dim if self._text_dim == self.dim else f'({self.dim},{self.text_dim})'}"

    @property
    def variant(self) -> str:
        usual = Case(self.op, self.batch).attached() if self.fitted else Case(self.op)
        fields = (*LOSS_OPTIONS, "hidden") if self.op in LOSSES else LOSS_OPTIONS
        names = [name for name in fields if getattr(self, name) != getattr(usual, name)]
        settings = ["attach"] * self.fitted + [f"{name}={getattr(self, name)}" for name in names]
        return ", ".join([self.dtype, *["ragged"] * self.ragged, *["varying length"] * self.varying, *settings])

    def __str__(self) -> str:
        return f"{self.op} {self.shape} {self.variant.replace(',', '')}"

    def module(self) -> CIBLoss:
        options = self.options | {"normalize": True} if self.op == "decoder" else self.options
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            module = CIBLoss(self.dim, self.text_dim, hidden_dim=self.hidden, **options)
        if self.fitted:
            Fitter(module, None, chooses_queue=False)
        return module

    def arguments(self, device: torch.device, seed: int = 0) -> dict[str, Any]:
        """Seeded, and the same on every device."""
        return self._tensors(device, seed) | ({"module": self.module().to(device)} if self.op in LOSSES else {})

    def batches(self, device: torch.device, seed: int = 0) -> list[dict[str, Any]]:
        """The arguments of successive calls. They lie in the same memory, as a training step's activations would."""
        if not self.varying:
            return [self.arguments(device, seed)]
        cases = [replace(self, tokens=max(self.tokens + change, 2)) for change in _LENGTH_CHANGES]
        longest = max(cases, key=lambda case: case.tokens).arguments(device, seed)

        def inside(name: str, x: Any) -> Any:
            if x is None or not x.is_floating_point():
                return x
            return longest[name].detach().flatten()[: x.numel()].view(x.shape).requires_grad_()

        return [longest | {name: inside(name, x) for name, x in case._tensors(device, seed).items()} for case in cases]

    def _tensors(self, device: torch.device, seed: int) -> dict[str, Any]:
        generator = torch.Generator().manual_seed(seed)

        def normal(*shape: int, scale: float = 1.0) -> torch.Tensor:
            values = torch.randn(shape, generator=generator) * scale
            return values.to(device, getattr(torch, self.dtype)).requires_grad_()

        def lengths(rows: int) -> torch.Tensor | None:
            real = torch.randint(max(rows // 2, min(rows, 2)), rows + 1, (self.batch, 1), generator=generator)
            return (torch.arange(rows) < real).to(device) if self.ragged else None

        mask = torch.arange(self.batch, device=device) % 4 != 3 if self.ragged else None
        if self.op == "score_bound":
            return {"scores": normal(self.batch, self.batch), "bound": self.lower, "mask": mask}
        if self.op in CRITICS:
            critic: dict[str, Any] = {side: normal(self.batch, self.hidden) for side in "ab"}
            critic |= {"weight": normal(self.hidden, scale=self.hidden**-0.5), "bias": normal(1, scale=0.1)}
            return critic if self.op == "critic_scores" else critic | {"mask": mask}
        if self.op == "decoder":
            position = torch.arange(self._sequence, device=device).repeat(self.batch, 1)
            image, question = position < self.tokens, (position >= self.tokens) & (position < self.tokens + self.words)
            if (words := lengths(self.words)) is not None:
                question[:, self.tokens : self.tokens + self.words] = words
            return {"sequence": normal(*position.shape, self.dim), "mask_v": image, "mask_l": question}
        arguments: dict[str, Any] = {}
        for name in _GAUSSIAN_INPUTS[self.op]:
            size = (self.words, self._text_dim) if name == "t_l" else (self.tokens, self.dim)
            arguments[name] = normal(self.batch, *size, scale=0.5 if "logvar" in name else 1.0)
        if self.op == "loss":
            return arguments | {"mask_v": lengths(self.tokens), "mask_l": lengths(self.words)}
        masks = ("mask_p", "mask_q") if self.op == "gaussian_skl_pairs" else ("mask",)
        return arguments | {name: lengths(self.tokens) for name in masks}

    @property
    def _text_dim(self) -> int:
        return self.text_dim or self.dim

    @property
    def _sequence(self) -> int:
        return self.tokens + self.words + self.answer

    @property
    def _side_rows(self) -> tuple[int, int]:
        """Of a loss's two tensors, with their padding."""
        return (self._sequence,) * 2 if self.op == "decoder" else (self.tokens, self.words)

    @property
    def _elements(self) -> int:
        if self.op in CRITICS or self.op == "score_bound":
            return self.batch * (2 * self.hidden if self.op in CRITICS else self.batch)
        if self.op == "loss":
            return self.batch * (self.tokens * self.dim + self.words * self._text_dim)
        rows = self._sequence if self.op == "decoder" else len(_GAUSSIAN_INPUTS[self.op]) * self.tokens
        return self.batch * rows * self.dim

    @functools.cached_property
    def weights(self) -> int:
        if self.op not in LOSSES:
            return 0
        with torch.device("meta"):
            return sum(weight.numel() for weight in self.module().parameters() if weight.dim() > 1)

    @property
    def _scores(self) -> int:
        if self.op not in (*CRITICS, *LOSSES) or self.terms in ("compression", "no_lower"):
            return 0
        rows = self.batch * (sum(self._side_rows) if self.pairing == "matched" else 1)
        return rows * (rows + self.queue)

    @property
    def _l1out_pairs(self) -> int:
        sides = (self.tokens,) if self.op == "l1out" else self._side_rows if self.upper == "l1out" else ()
        return self.batch ** (2 if self.scope == "batch" else 1) * sum(rows**2 for rows in sides)

    @property
    def input_bytes(self) -> int:
        return self._elements * getattr(torch, self.dtype).itemsize

    @property
    def bytes_moved(self) -> int:
        """Every input and weight is read each way, and its gradient written. Adam reads and writes three arrays."""
        return 3 * self.input_bytes + 4 * self.weights * (7 if self.fitted else 3)

    @property
    def operations(self) -> int:
        """Arithmetic instructions per lane, a multiply-add counting as one, where they outweigh the bytes."""
        scoring = self._scores * self.hidden * (5 if self.critic == "concat" else 3)
        return scoring + (3 * self.batch + self.queue) * self.weights + 8 * self._l1out_pairs * self.dim

    def memory_needed(self, contender: str) -> int:
        """A generous estimate in bytes, so that running out of memory can be reported without provoking it."""
        compares_tokens = self.op in _GAUSSIAN_INPUTS and self.op != "gaussian_skl"
        token_pairs = self.batch * self.tokens**2 * self.dim * compares_tokens
        joined = 2 * self.batch**2 * self.dim * (self.op in LOSSES)
        pair_elements = self._scores * (self.hidden if self.critic == "concat" else 1)  # in the critic's plain form
        floats = {
            "literal": 4 * pair_elements + 7 * token_pairs + 3 * joined,
            "eager": 3.5 * pair_elements + 4 * (self._scores + self._l1out_pairs),
            "compile": 1.1 * pair_elements + 4 * (self._scores + self._l1out_pairs),
        }.get(contender.removesuffix("+graph"), 0)
        copies = 3 if contender.startswith("cibext") else 8
        copies += 16 * (self.pairing == "matched" or self.density == "learned")
        return int(4 * (floats + copies * self._elements + 2 * self.weights))
