"""Loading transformers' models without its report of every head that a checkpoint has or lacks."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils import logging

from cibext.vqa._config import Weights
from cibext.vqa._messages import SettingError, some


@contextmanager
def quiet_loading() -> Iterator[None]:
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def load_quietly(kind: Any, source: str, weights: Weights, **options: Any) -> tuple[Any, Collection[str]]:
    """A model and the names of the weights that `source` lacks."""
    with quiet_loading():
        model, report = kind.from_pretrained(source, output_loading_info=True, **options)
    check_present(source, report["missing_keys"], weights)
    return model, report["missing_keys"]


def check_present(source: str, missing: Iterable[str], weights: Weights) -> None:
    """Only a pooler may be absent unasked: checkpoints for other tasks have none."""
    absent = sorted(key for key in missing if "pooler" not in key.split("."))
    if absent and not weights.allow_random_weights:
        raise SettingError(f"{source} has no weights for {some(absent, 3)}", "{allow_random_weights} makes them random")
