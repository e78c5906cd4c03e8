"""Asking any model that `predict` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from cibext.backbones.families import Generator
from cibext.vqa._data.records import Question
from cibext.vqa._training import generate, predict, vlm
from cibext.vqa._training.settings import Loading


@dataclass
class Model:
    source: Path
    loading: Loading
    asking: Mapping[str, Any] = field(default_factory=dict)  # of a generative model
    correction: float | None = None  # of a classifier's prior, which is that of `training` or else its own
    training: Sequence[Question] = ()

    @cached_property
    def generator(self) -> Generator | None:
        return vlm.generator_for(str(self.source))

    def reads_pixels(self) -> bool:
        return self.generator is not None or not self.loading.features or not predict.takes_regions(self.source)

    def answers(self, questions: Sequence[Question], journal: Path) -> list[str]:
        """A generative model that is stopped goes on from what it left beside `journal`."""
        if self.generator is None:
            with predict.Predictor(self.source, questions, self.loading) as predictor:
                if self.correction:
                    return predictor.corrected_answers(self.correction, self.training)
                return predictor.answers()
        loading = replace(self.loading, features=())
        texts = generate.generate(self.generator, str(self.source), questions, loading, journal, **self.asking)
        generate.forget(journal)
        return texts or []
