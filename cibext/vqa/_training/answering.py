"""Asking any model: a run, one of its checkpoints, a folder or a hub name."""

from collections.abc import Sequence
from pathlib import Path

from cibext.vqa._config import Answering
from cibext.vqa._data.records import Question
from cibext.vqa._files import scratch_folder
from cibext.vqa._training import kinds
from cibext.vqa._training.classifier.predict import Predictor
from cibext.vqa._training.generative import generate


class Model:
    """The prior that it corrects is that of `training`, or else its own."""

    def __init__(self, source: Path, settings: Answering, training: Sequence[Question] = ()) -> None:
        self.source, self.settings, self.training = source, settings.for_model(kinds.kind_of(str(source))), training
        self.generative = self.settings.kind == "generative"
        self.reads_pixels = self.settings.kind != "regions" or not settings.features

    def answers(self, questions: Sequence[Question], journal: Path) -> list[str]:
        """A generative model that is stopped goes on from what it left beside `journal`, until `generate.forget`."""
        with scratch_folder() as scratch:
            if self.generative:
                return generate.generate(self.source, questions, self.settings, journal, scratch, self.training)
            predictor = Predictor(self.source, questions, self.settings, scratch)
            return predictor.answers(self.settings.prior_correction, self.training)
