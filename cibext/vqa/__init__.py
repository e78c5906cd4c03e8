"""Read VQA benchmarks, score predictions and open region features. Training is on the command line."""

from cibext.vqa.answers import normalize_answer
from cibext.vqa.features import open_features
from cibext.vqa.metrics import score
from cibext.vqa.readers import read_predictions, read_questions
from cibext.vqa.records import Prediction, Question

__all__ = ["Prediction", "Question", "normalize_answer", "open_features", "read_predictions", "read_questions", "score"]
