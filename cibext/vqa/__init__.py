"""The Python interface of the optional VQA toolkit: read data sets and features, score predictions and audit a model.

The toolkit trains models from the command line only, with `cibext train`.
"""

from cibext.vqa._audit.function import audit
from cibext.vqa._data.predictions import read_predictions
from cibext.vqa._data.questions import read_questions
from cibext.vqa._data.records import Prediction, Question
from cibext.vqa._features.sources import open_features
from cibext.vqa._scoring.answers import normalize_answer
from cibext.vqa._scoring.metrics import score

__all__ = [
    "Prediction",
    "Question",
    "audit",
    "normalize_answer",
    "open_features",
    "read_predictions",
    "read_questions",
    "score",
]
