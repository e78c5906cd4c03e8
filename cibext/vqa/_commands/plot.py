"""`cibext plot`."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from cibext.vqa._commands import flags
from cibext.vqa._commands.outputs import check_outputs
from cibext.vqa._data.predictions import read_predictions
from cibext.vqa._data.questions import read_questions, select_split
from cibext.vqa._data.records import Question, fold, picture_name, type_of
from cibext.vqa._data.rows import read_json
from cibext.vqa._files import scratch_folder, whole
from cibext.vqa._messages import some
from cibext.vqa._scoring.matching import match
from cibext.vqa._training.runs import RunFolder
from cibext.vqa._training.settings import Loading
from cibext.vqa._training.targets import best_answer, soft_targets


def register(subparsers: Any) -> None:
    summary = "Draw the papers' pictures."
    kinds = subparsers.add_parser("plot", help=summary, description=summary).add_subparsers(
        required=True, metavar="kind"
    )

    def kind(name: str, draw: Callable[[Namespace], Any], text: str, *, runs: bool = True) -> ArgumentParser:
        parser = flags.command(kinds, name, partial(_save, draw), text)
        if runs:
            flags.paths(parser, "--model", "the --output of cibext train, one or more", required=True, metavar="RUN")
        parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="a .png, .pdf or .svg to write")
        return parser

    kind("losses", _losses, "The curve of each loss term.")

    parser = kind("beta", _beta, "Score against beta.")
    flags.paths(parser, "--scores", "the output of cibext score --json for each run, in the same order", required=True)
    parser.add_argument("--measure", default="accuracy", help="a key, such as perturbed_accuracy or consensus.2")

    parser = kind("attention", _attention, "The regions of an image that the answer depends on most.")
    flags.image_flags(flags.question_flags(parser, "test", need_annotations=False))
    parser.add_argument("--ids", nargs="+", metavar="ID", help="up to 12 question ids (default: the first four)")
    parser.add_argument(
        "--weights",
        choices=("removal", "paper"),
        default="removal",
        help="removal: how far the answer moves without a region (default); "
        "paper: the CIB paper's attention score, or UpDn's own attention",
    )
    flags.loader_flags(parser)

    parser = kind("tsne", _tsne, "t-SNE of the joint feature, coloured by the true answer.")
    flags.image_flags(flags.question_flags(parser, "test"))
    parser.add_argument("--frequent", type=flags.WHOLE, default=30, help="how many of the commonest answers (30)")
    parser.add_argument("--rare", type=flags.WHOLE, default=100, help="how many of the rarest answers (100)")
    parser.add_argument("--points", type=flags.number(int, 4, 50_000), default=3000, help="at most, in a panel (3000)")
    flags.loader_flags(parser)

    parser = kind("answers", _answers, "True and predicted answers for each question type.", runs=False)
    group = flags.question_flags(parser, "test")
    flags.paths(group, "--predictions", "a results file for each model")
    flags.paths(group, "--train-annotations", "to draw the training answers too")
    parser.add_argument("--types", nargs="+", metavar="TYPE", help="question types (default: the four commonest)")


def _save(draw: Callable[[Namespace], Any], args: Namespace) -> str:
    if args.output.suffix.lower() not in (".png", ".pdf", ".svg"):
        raise ValueError(f"--output must end in .png, .pdf or .svg, not {args.output}")
    check_outputs(args, args.output)
    figure = draw(args)
    with whole(args.output) as partial:
        figure.savefig(partial, dpi=100, bbox_inches="tight")  # the layout can overflow with pictures in it
    return f"wrote {args.output}"


def _best_answers(questions: Sequence[Question]) -> list[str]:
    return [best_answer(question) or "" for question in questions]


def _true_answers(question: Question) -> list[str]:
    """All that tie for the best."""
    targets = soft_targets(question)
    return [answer for answer, value in targets.items() if value == max(targets.values())]


def _losses(args: Namespace) -> Any:
    from cibext.vqa._audit import plots

    for run in args.model:
        RunFolder(run).description()
    return plots.loss_curves({name: read_json(run / "log.json") for name, run in flags.named(args.model).items()})


def _beta(args: Namespace) -> Any:
    from cibext.vqa._audit import plots

    if len(args.model) != len(args.scores):
        raise ValueError(f"{len(args.model)} runs and {len(args.scores)} score files: give one for each")
    points = []
    for run, path in zip(args.model, args.scores, strict=True):
        value = read_json(path)
        for key in args.measure.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        if not isinstance(value, int | float):
            raise ValueError(f"{path} has no number under {args.measure!r}; is it the output of cibext score --json?")
        points.append(((RunFolder(run).description()["settings"]["cib"] or {}).get("beta"), value))
    return plots.score_against_beta(points, args.measure.replace("_", " "))


def _attention(args: Namespace) -> Any:
    from cibext.vqa._audit import plots
    from cibext.vqa._features.pictures import Pictures
    from cibext.vqa._training.predict import Predictor

    if len(args.ids or ()) > 12:
        raise ValueError(f"--ids names {len(args.ids)} questions; a picture holds 12")
    questions = flags.load_questions(args, "all" if args.ids else "test")
    if absent := set(args.ids or ()) - {str(question.question_id) for question in questions}:
        raise ValueError(f"no question has the id {some(sorted(absent))}")
    questions = [q for id_ in args.ids for q in questions if str(q.question_id) == id_] if args.ids else questions[:4]
    if len(questions) > 12:
        raise ValueError(f"--ids names {len(questions)} questions; a picture holds 12")
    with scratch_folder() as scratch:
        folder = Pictures(args.images, questions, scratch)
        pictures = [folder.read(position) for position in folder._index.locate(list(map(picture_name, questions)))]
    rows, removal = {}, args.weights == "removal"
    for name, run in flags.named(args.model).items():
        with Predictor(run, questions, flags.typed(Loading, args)) as predictor:
            weights, answers = predictor.dependence() if removal else predictor.attention(), predictor.answers()
            boxes = [predictor.images[picture_name(question)].boxes for question in questions]
        rows[name] = [
            plots.Attended(pictures[i], question.text or "", answers[i], boxes[i], weights[i], _true_answers(question))
            for i, question in enumerate(questions)
        ]
    if removal:
        return plots.attended_regions(rows, "answer probability that moves when the region is left out", least=0.1)
    return plots.attended_regions(rows, "attention score")


def _tsne(args: Namespace) -> Any:
    from cibext.vqa._audit import tsne
    from cibext.vqa._training.predict import Predictor

    questions = flags.load_questions(args, "test")
    answers = _best_answers(questions)
    groups = {}
    for title, positions in tsne.choose(answers, args.frequent, args.rare, args.points).items():
        points = {}
        for name, run in flags.named(args.model).items():
            with Predictor(run, [questions[i] for i in positions], flags.typed(Loading, args)) as predictor:
                points[name] = tsne.embed(predictor.joint_features().numpy())
        groups[title] = tsne.Group([answers[i] for i in positions], points)
    return tsne.draw(groups)


def _answers(args: Namespace) -> Any:
    from cibext.vqa._audit import plots

    questions = flags.load_questions(args, "test")
    sources = {}
    if args.train_annotations:
        everything = read_questions(args.train_annotations, columns=flags.own_columns(args))
        training = flags.keep(everything, select_split(everything, None, "train"))
        sources["training (true)"] = training, _best_answers(training)
    sources["test (true)"] = questions, _best_answers(questions)
    for name, path in flags.named(args.predictions).items():
        sources[name] = questions, [fold(answer or "") for answer in match(questions, read_predictions(path)).answers]

    counts = Counter(fold(name) for name in map(type_of, questions) if name)
    if not counts:
        raise ValueError("these annotations have neither question types nor the questions' words")
    types = [fold(name) for name in args.types] if args.types else [name for name, _ in counts.most_common(4)]
    if absent := [name for name in types if name not in counts]:
        raise ValueError(f"no question has the type {some(map(repr, absent))}; there are {some(counts, 10)}")
    return plots.answer_distributions(
        {
            name: {
                source: [a for q, a in zip(asked, answers, strict=True) if fold(type_of(q) or "") == name]
                for source, (asked, answers) in sources.items()
            }
            for name in types
        }
    )
