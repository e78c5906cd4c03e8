"""The audit of any function. Its imports wait for the call, so that scoring needs none of them."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

from cibext.vqa._config import Loading
from cibext.vqa._data.questions import Paths, as_paths
from cibext.vqa._data.records import Question, check_texts
from cibext.vqa._files import scratch_folder
from cibext.vqa._messages import progress, some
from cibext.vqa._scoring.accuracy import choose_metric


def audit(
    model: Callable[[Any, str], str],
    questions: Sequence[Question],
    *,
    images: Paths = (),
    features: Paths = (),
    training: Sequence[Question] = (),
    probes: Collection[str] | None = None,
    metric: str | None = None,
    seed: int = 0,
    report: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Measures whether a model uses the image, and how much accuracy it loses when its inputs are perturbed.

    This is `cibext audit` for any Python function. The model is asked every question under each probe, which is one way
    of changing the question or its image, such as `"typos"` or `"no_image"`.

    Args:
        model: A function from an image and a question's text to an answer. The image is an RGB `PIL.Image`, or with
            `features`, that image's `(features, boxes)` as `open_features` gives them.
        questions: The questions with their true answers, as from `read_questions`.
        images: Folders of images. They are not needed if the questions' file embeds its images.
        features: Region features to give the model in place of images.
        training: The training questions, which say what answers are common. By default the answers of `questions` are
            counted.
        probes: The names of the probes to run; by default all that apply.
        metric: As in `score`. The default is the one for generated text.
        seed: The seed of the probes' random changes.
        report: An HTML file to write the report to.

    Returns:
        What `cibext audit` prints as JSON. Its `findings` are the conclusions as sentences, and its `probes`
            have each probe's `accuracy` in percent, with a 95% `interval`.

    Example:
        >>> result = audit(lambda image, text: "yes", read_questions("test.csv"), images="images")  # doctest: +SKIP
        >>> result["findings"], result["probes"]["no_image"]["accuracy"]  # doctest: +SKIP
    """
    from cibext.vqa._audit import measures
    from cibext.vqa._audit.probes import make
    from cibext.vqa._audit.report import write_report
    from cibext.vqa._features.image_files import ImageFiles
    from cibext.vqa._training.images import Images

    if not questions:
        raise ValueError("there are no questions to audit")
    if report is not None:
        check_report_name(Path(report))
        Path(report).parent.mkdir(parents=True, exist_ok=True)
    check_texts(questions)
    metric = choose_metric(questions, metric, generated=True)
    loading = Loading(images=as_paths(images), features=as_paths(features))
    asked, answers = make(questions, pixels=not loading.features, names=probes, seed=seed), []
    with scratch_folder() as scratch:
        shown = Images(measures.flatten(asked), loading, scratch, regions=True)
        source = shown.source
        for question, position in zip(progress(shown.questions, "answering"), shown.positions, strict=True):
            image = source.read(position).convert("RGB") if isinstance(source, ImageFiles) else source._read(position)
            if not isinstance(answer := model(image, question.text or ""), str):
                kind, which = type(answer).__name__, some([question.question_id])
                raise TypeError(f"the model must return text, and gave {kind} for question {which}")
            answers.append(answer)
    outcome = measures.Outcome(asked, answers, metric)
    result = measures.measure(outcome, training)
    if report is not None:
        name = getattr(model, "__name__", type(model).__name__)
        write_report(Path(report), {name: result}, {name: outcome}, loading.images)
    return result


def check_report_name(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"{path}: a report is a web page, so end its name in .html")
