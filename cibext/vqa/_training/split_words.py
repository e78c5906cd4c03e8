"""Cutting a question's tokens into shorter ones that spell the same, for the commands and for any collator."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cibext._torch import IGNORED


class Cutting(NamedTuple):
    """What may be done to one row."""

    question: str  # only tokens whose letters occur in it are cut
    rng: np.random.Generator | None  # None for a row that stays as it is
    room: float  # the most tokens to add


class Splitter:
    def __init__(self, tokenizer: Any, rate: float) -> None:
        self._tokenizer, self._vocabulary, self._rate = tokenizer, tokenizer.get_vocab(), rate
        self._known: dict[int, tuple[str, list[list[int]]]] = {}

    def can_cut(self, text: str) -> bool:
        return any(self._cuts(token)[1] for token in self._tokenizer(text, add_special_tokens=False)["input_ids"])

    def pieces(self, tokens: list[int], cutting: Cutting, kept: Sequence[bool] = ()) -> list[list[int]]:
        """What each token becomes: itself, or two shorter ones. Those marked as `kept` stay."""
        found, question, rng, room = [[token] for token in tokens], cutting.question.lower(), cutting.rng, cutting.room
        for place, (letters, cuts) in enumerate(map(self._cuts, tokens)):
            may_cut = room > 0 and cuts and letters in question and not (kept and kept[place])
            if may_cut and rng is not None and rng.random() < self._rate:
                found[place], room = cuts[rng.integers(len(cuts))], room - 1
        return found

    def batch(self, batch: Mapping[str, Any], cuttings: Sequence[Cutting], multiple: int = 1) -> dict[str, Tensor]:
        """The tensors that have an entry for each token, after the cuts, padded on the right. Labelled tokens stay."""
        pads = {"input_ids": self._tokenizer.pad_token_id or 0, "attention_mask": 0}
        pads |= {name: 0 for name in batch if name.endswith(("token_type_ids", "cross_attention_mask"))}
        pads |= {} if "decoder_input_ids" in batch else {"labels": IGNORED}  # the answer follows in the same row
        rows: dict[str, list[Tensor]] = {name: [] for name in pads}
        for row, cutting in enumerate(cuttings):
            (real,) = batch["attention_mask"][row].nonzero(as_tuple=True)
            kept = (batch["labels"][row, real] != IGNORED).tolist() if "labels" in pads else ()
            pieces = self.pieces(batch["input_ids"][row, real].tolist(), cutting, kept)
            places = real.repeat_interleave(torch.tensor(list(map(len, pieces))))
            for name, found in rows.items():
                found.append(torch.tensor(list(chain(*pieces))) if name == "input_ids" else batch[name][row, places])
        length = -(-max(map(len, rows["input_ids"])) // multiple) * multiple
        for found in rows.values():  # a last row, which only sets the length
            found.append(found[0].new_zeros(length, *found[0].shape[1:]))
        return {name: pad_sequence(rows[name], batch_first=True, padding_value=pad)[:-1] for name, pad in pads.items()}

    def _cuts(self, token: int) -> tuple[str, list[list[int]]]:
        """A token's letters, and if there are four or more, the pairs of tokens that spell the same."""
        if token not in self._known:
            decode, ids = self._tokenizer.decode, self._vocabulary
            text, name = decode([token]), self._tokenizer.convert_ids_to_tokens(token) or ""
            letters = text.strip().removeprefix("##").lower()  # WordPiece marks the later pieces of a word
            places = range(1, len(name)) if len(letters) >= 4 and letters.isalpha() else ()
            pairs: Any = [[ids.get(name[:i]), ids.get(mark + name[i:])] for i in places for mark in ("", "##")]
            self._known[token] = letters, [pair for pair in pairs if None not in pair and decode(pair) == text]
        return self._known[token]


class SplitWords:
    """Wraps a collator, and splits some of each question's tokens into two shorter ones, against typos.

    The text stays as it is, and so do the tokens of the answer and the image. The model learns to read words from
    unusual pieces, as it must after a typo. The cuts are drawn from torch's random numbers, so they follow the
    trainer's seed. `cibext train` splits words in the same way.

    Args:
        collator: A function from rows to a padded batch with `input_ids`, `attention_mask` and `labels`, such as an
            `SFTTrainer`'s `data_collator`. The labels must mask the question. If it has a `max_length` or a
            `pad_to_multiple_of`, these still hold.
        processor: The model's processor, or its tokenizer.
        rate: The chance that a token of four or more letters is cut.
        question: A function from a row to the text of its question. By default that is the row's `prompt`, the user's
            turns in its `messages`, or its `question`.

    Example:
        >>> trainer.data_collator = SplitWords(trainer.data_collator, processor)  # doctest: +SKIP
    """

    def __init__(
        self,
        collator: Callable[[list[Any]], Any],
        processor: Any,
        rate: float = 0.25,
        *,
        question: Callable[[Any], str] | None = None,
    ) -> None:
        if not 0 <= rate <= 1:
            raise ValueError(f"rate must be from 0 to 1, got {rate}")
        self.collator, self._question = collator, question or _question_of
        self._splitter = Splitter(getattr(processor, "tokenizer", processor), rate)

    def __call__(self, rows: list[Any]) -> dict[str, Any]:
        questions = list(map(self._question, rows))  # first, as a collator may rewrite its rows
        batch = dict(self.collator(rows))
        if "position_ids" in batch or not {"input_ids", "attention_mask", "labels"} <= set(batch):
            raise ValueError("SplitWords needs padded batches with attention_mask and labels, and no position_ids")
        real = batch["attention_mask"] != 0
        if "decoder_input_ids" not in batch and not (real & (batch["labels"] == IGNORED))[:, 1:].any():
            raise ValueError(
                "the labels cover the questions, so SplitWords cannot tell those from the answers: in TRL, use rows "
                "with a prompt and a completion, or set assistant_only_loss"
            )
        rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
        longest = getattr(self.collator, "max_length", None) or np.inf
        cuttings = [Cutting(text, rng, longest - n) for text, n in zip(questions, real.sum(1).tolist(), strict=True)]
        return batch | self._splitter.batch(batch, cuttings, getattr(self.collator, "pad_to_multiple_of", None) or 1)


def _question_of(row: Mapping[str, Any]) -> str:
    asked = next(filter(None, map(row.get, ("prompt", "messages", "question"))), None)
    if asked is None:
        raise ValueError(f"a row has no prompt, messages or question, only {', '.join(row)}: give SplitWords question=")
    if isinstance(asked, str):
        return asked
    contents = (turn["content"] for turn in asked if turn["role"] == "user")
    return "\n".join(c if isinstance(c, str) else "\n".join(part.get("text") or "" for part in c) for c in contents)
