"""`cibext plot`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from cibext.vqa._commands.outputs import check_outputs
from cibext.vqa._commands.reading import named, read_split, read_training
from cibext.vqa._config import Config, Data, Loading, Whole, required, setting
from cibext.vqa._data.predictions import read_predictions
from cibext.vqa._data.records import Question, fold, image_name, type_key
from cibext.vqa._data.rows import read_json
from cibext.vqa._files import scratch_folder, whole
from cibext.vqa._messages import some
from cibext.vqa._scoring.matching import match
from cibext.vqa._training.runs import RunFolder
from cibext.vqa._training.targets import best_answer, soft_targets


class _Plot(Config):
    """Output"""

    output: Path = required("the .png, .pdf or .svg file to write")

    def draw(self, plots: Any, scratch: Path) -> Any:
        raise NotImplementedError

    def run(self) -> str:
        from cibext.vqa._audit import plots

        if self.output.suffix.lower() not in (".png", ".pdf", ".svg"):
            raise ValueError(f"--output must end in .png, .pdf or .svg, not {self.output}")
        check_outputs(self, self.output)
        with scratch_folder() as scratch:
            figure = self.draw(plots, scratch)
        with whole(self.output) as partial:
            figure.savefig(partial, dpi=100, bbox_inches="tight")  # the layout can overflow with images in it
        return f"wrote {self.output}"


class _OfRuns(_Plot):
    """Runs"""

    model: Sequence[Path] = required("one or more folders that cibext train wrote")


class Losses(_OfRuns):
    """Plot each loss term over the course of training."""

    def draw(self, plots: Any, scratch: Path) -> Any:
        for run in self.model:
            RunFolder(run).description()
        return plots.loss_curves({name: read_json(run / "log.json") for name, run in named(self.model).items()})


class Beta(_OfRuns):
    """Plot a score against beta, the weight of the CIB regulariser."""

    scores: Sequence[Path] = required("the output of cibext score --json for each run, in the same order")
    measure: str = setting("accuracy", "the key in those files to plot, such as perturbed_accuracy or consensus.2")

    def draw(self, plots: Any, scratch: Path) -> Any:
        if len(self.model) != len(self.scores):
            raise ValueError(f"{len(self.model)} runs and {len(self.scores)} score files: give one for each")
        points = []
        for run, path in zip(self.model, self.scores, strict=True):
            value = read_json(path)
            for key in self.measure.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if not isinstance(value, int | float):
                raise ValueError(f"{path} has no number under {self.measure!r}; is it from cibext score --json?")
            described = RunFolder(run).description()
            points.append(((described.get("cib") or described["settings"]["cib"] or {}).get("beta"), value))
        return plots.score_against_beta(points, self.measure.replace("_", " "))


class Attention(Loading, Data, _OfRuns):
    """Mark the regions of an image that a classifier's answer depends on most."""

    ids: Sequence[str] = setting((), "the ids of up to 12 questions to show (default: the first four)")
    weights: Literal["removal", "paper"] = setting(
        "removal",
        "removal: how much the answer probabilities change when a region is removed; paper: the CIB paper's attention "
        "score, or for UpDn its own attention",
    )

    def draw(self, plots: Any, scratch: Path) -> Any:
        from cibext.vqa._features.image_files import ImageFiles
        from cibext.vqa._training.classifier.predict import Predictor
        from cibext.vqa._training.kinds import kind_of

        questions = read_split(self, "all" if self.ids else "test")[0]
        if absent := set(self.ids) - {str(question.question_id) for question in questions}:
            raise ValueError(f"no question has the id {some(sorted(absent))}")
        questions = [q for id_ in self.ids[:13] for q in questions if str(q.question_id) == id_] or questions[:4]
        if len(questions) > 12:
            raise ValueError(f"--ids names {max(len(questions), len(self.ids))} questions; a plot holds 12")
        folder, rows, removal = ImageFiles(self.images, questions, scratch), {}, self.weights == "removal"
        images = list(map(folder.read, folder._index.of(questions)))
        for name, run in named(self.model).items():
            if kind_of(str(run)) == "pixels":
                raise ValueError(f"{run} reads pixels, so it has no regions to draw")
            predictor = Predictor(run, questions, self, scratch)
            weights, answers = predictor.dependence() if removal else predictor.attention(), predictor.answers()
            boxes = [predictor.images[image_name(question)].boxes for question in questions]
            texts, truths = [question.text for question in questions], map(_true_answers, questions)
            rows[name] = list(map(plots.Attended, images, texts, answers, boxes, weights, truths))
        if removal:
            return plots.attended_regions(rows, "answer probability that moves when the region is left out", least=0.1)
        return plots.attended_regions(rows, "attention score")


class Tsne(Loading, Data, _OfRuns):
    """Plot a t-SNE of the joint feature, the input of a classifier's answer head, coloured by the true answer."""

    frequent: Whole = setting(30, "how many of the commonest answers to show")
    rare: Whole = setting(100, "how many of the rarest answers to show")
    points: Annotated[int, 4, 50_000] = setting(3000, "the most questions to show in a panel")

    def draw(self, plots: Any, scratch: Path) -> Any:
        from cibext.vqa._audit import tsne
        from cibext.vqa._training import kinds
        from cibext.vqa._training.classifier.predict import Predictor

        questions, groups = read_split(self, "test")[0], {}
        answers = _best_answers(questions)
        for title, positions in tsne.choose(answers, self.frequent, self.rare, self.points).items():
            points = {}
            for name, run in named(self.model).items():
                self.for_model(kinds.kind_of(str(run))).check()
                predictor = Predictor(run, [questions[i] for i in positions], self, scratch)
                points[name] = tsne.embed(predictor.joint_features().numpy())
            groups[title] = tsne.Group([answers[i] for i in positions], points)
        return tsne.draw(groups)


class Answers(Data, _Plot):
    """Plot the distributions of true and predicted answers for each question type."""

    predictions: Sequence[Path] = setting((), "a file of predictions for each model")
    train_annotations: Sequence[Path] = setting((), "the training set, to plot its answers too")
    types: Sequence[str] = setting((), "the question types to show (default: the four commonest)")

    def draw(self, plots: Any, scratch: Path) -> Any:
        questions, training = read_split(self, "test")[0], read_training(self, self.train_annotations)
        sources = {"training (true)": (training, _best_answers(training))} if training else {}
        sources["test (true)"] = questions, _best_answers(questions)
        for name, path in named(self.predictions).items():
            sources[name] = questions, [fold(a or "") for a in match(questions, read_predictions(path)).answers]
        if not (counts := Counter(filter(None, map(type_key, questions)))):
            raise ValueError("these annotations have neither question types nor the questions' words")
        types = list(map(fold, self.types)) or [name for name, _ in counts.most_common(4)]
        if absent := [name for name in types if name not in counts]:
            raise ValueError(f"no question has the type {some(map(repr, absent))}; there are {some(counts, 10)}")

        def of_type(name: str) -> dict[str, list[str]]:
            return {s: [a for q, a in zip(*own, strict=True) if type_key(q) == name] for s, own in sources.items()}

        return plots.answer_distributions({name: of_type(name) for name in types})


def _best_answers(questions: Sequence[Question]) -> list[str]:
    return [best_answer(question) or "" for question in questions]


def _true_answers(question: Question) -> list[str]:
    """All that tie for the best."""
    targets = soft_targets(question)
    return [answer for answer, value in targets.items() if value == max(targets.values())]
