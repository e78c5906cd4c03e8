"""The commands: the only code that knows of flags.

Each is a dataclass of settings with a `run` method, which may return a last line to print. Its docstring is its
summary. Optional packages, such as transformers, are imported only inside `run`.
"""

from cibext.vqa._commands import audit, demo, features, plot, predict, score, split, sweep, train
from cibext.vqa._config import Config

COMMANDS: dict[str, type[Config]] = {
    "demo": demo.Demo,
    "split": split.Split,
    "train": train.Train,
    "predict": predict.Predict,
    "score": score.Score,
    "audit": audit.Audit,
    "compare": score.Compare,
    "sweep": sweep.Sweep,
    "convert": features.Convert,
    "extract": features.Extract,
    "plot losses": plot.Losses,
    "plot beta": plot.Beta,
    "plot attention": plot.Attention,
    "plot tsne": plot.Tsne,
    "plot answers": plot.Answers,
}
