"""The Python interface of the optional VQA toolkit: read data sets and features, score predictions and audit a model.

It also has two of the toolkit's methods in the forms that your own training code takes: `SplitWords`, a collator, and
`PriorCorrection`, for `generate`. Neither needs the toolkit's optional packages.
"""

from typing import TYPE_CHECKING, Any

from cibext.vqa._audit.function import audit
from cibext.vqa._data.predictions import read_predictions
from cibext.vqa._data.questions import read_questions
from cibext.vqa._data.records import Prediction, Question
from cibext.vqa._features.sources import open_features
from cibext.vqa._scoring.answers import normalize_answer
from cibext.vqa._scoring.metrics import score
from cibext.vqa._training.split_words import SplitWords

if TYPE_CHECKING:
    from cibext.vqa._training.generative.correction import AnswerPrior, PriorCorrection

__all__ = [
    "AnswerPrior",
    "Prediction",
    "PriorCorrection",
    "Question",
    "SplitWords",
    "audit",
    "normalize_answer",
    "open_features",
    "read_predictions",
    "read_questions",
    "score",
]


def __getattr__(name: str) -> Any:
    """Scoring does without transformers, which takes seconds to import."""
    if name not in ("AnswerPrior", "PriorCorrection"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cibext.vqa._training.generative import correction

    return getattr(correction, name)
