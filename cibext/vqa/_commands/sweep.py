"""`cibext sweep`."""

import json
import shlex
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cibext.vqa._commands import flags, train
from cibext.vqa._commands.candidates import candidates, training_words
from cibext.vqa._commands.outputs import check_unowned
from cibext.vqa._data.names import scene_of
from cibext.vqa._data.records import Question, fold
from cibext.vqa._messages import printable, some

_TESTS = ("test", "test_shifted")


def register(subparsers: Any) -> None:
    summary = "Train plain, blind and other candidates over seeds, and recommend one. The same command resumes."
    parser = flags.command(subparsers, "sweep", _sweep, summary)
    parser.add_argument("--output", type=Path, required=True, metavar="FOLDER", help="for the runs and the result")
    parser.add_argument("--json", action="store_true", help="print an object with every figure")
    group = parser.add_argument_group(
        "the sweep", "By default it tries augmentation, prior correction, CIB and D-VQA; --cib or --dvqa only that."
    )
    group.add_argument(
        "--seeds", type=flags.SEED, nargs="+", default=[3], metavar="N", help="how many, from --seed on (3); or a list"
    )
    group.add_argument("--betas", type=flags.AMOUNT, nargs="+", metavar="BETA", help="try CIB with each of these")
    group.add_argument(
        "--candidate", action="append", default=[], metavar="NAME=FLAGS", help='such as "noisy=--cib --noise-std 1"'
    )
    group.add_argument("--max-cost", type=flags.AMOUNT, default=1.0, help="points of clean accuracy to give up (1)")
    group.add_argument("--no-test", action="store_true", help="leave the test part for later, and go on searching")
    group.add_argument("--test-also", nargs="+", default=[], metavar="NAME", help="more candidates to test, or all")
    flags.probe_flags(group)
    train.training_flags(parser)


def _sweep(args: Namespace) -> None:
    import accelerate  # noqa: F401  (Trainer's own complaint would not name the extra)

    from cibext.vqa._audit import choice, probes, sweep
    from cibext.vqa._audit.splits import SHIFTED
    from cibext.vqa._training import models, vlm

    flags.one_process()
    check_unowned(args.output)
    flags.refuse(args, ["blind"], "a sweep, which trains a blind model anyway")
    probes.check_names(args.probes)
    seeds, everything = _seeds(args), flags.read_all(args)
    splits = {question.split for question in everything}
    args.validation = args.validation or next((name for name in train.VALIDATION_SPLITS if name in splits), "0.1")
    args.keep_last = args.keep_last or (None if args.patience else True)  # the best clean epoch may precede tau
    training, held_out = train.questions_of(args, everything, also=[fold(args.validation) + SHIFTED, *_TESTS])

    def part(name: str) -> list[Question]:
        return probes.sample([question for question in everything if question.split == name], args.limit)

    validation = sweep.Part(probes.sample(held_out, args.limit), part(fold(args.validation) + SHIFTED))
    test = sweep.Part(*map(part, _TESTS))
    _check_apart(training, held_out, validation.shifted, [*test.questions, *test.shifted])
    if args.no_test or not test.questions:
        flags.refuse(args, ["test_also"], "a sweep without a test")
        flags.note("the test part is left for later" if test.questions else "there is no split named test to end on")

    generator = vlm.generator_for(args.model)
    family = generator or models.choose_family(args.backbone, models.pretrained_config(args.model))
    recipes, planned = candidates(args, generator is not None, pixels=family.feature_field is None), {}
    for name, own in recipes.items():
        try:
            generative = vlm.generator_for(own.model) is not None
            flags.refuse(own, ["prior_correction"] * generative, "a generative model")
            planned[name] = sweep.Candidate(*train.settings_of(own, generative), own.prior_correction)
        except ValueError as error:
            raise ValueError(str(error) if name == "plain" else f"candidate {name}: {error}") from None
    if unknown := set(args.test_also) - {"all", *recipes}:
        raise ValueError(f"--test-also: there is no candidate {some(sorted(unknown))}")
    job = sweep.Sweep(
        folder=args.output,
        candidates=planned,
        seeds=seeds,
        training=training,
        held_out=held_out,
        validation=validation,
        test=test if test.questions and not args.no_test else None,
        test_also=list(recipes) if "all" in args.test_also else args.test_also,
        probes=args.probes,
        metric=args.metric,
        max_cost=args.max_cost,
    )
    result = job.run()

    chosen = Namespace(**vars(recipes[result["choice"]]) | {"seed": seeds[0]})
    command = shlex.join(["cibext", "train", *training_words(chosen), "--output", f"{args.output.resolve()}-choice"])
    model, correction = job.run_of(result["choice"], seeds[0]), chosen.prior_correction
    if args.json:
        print(json.dumps(result | {"command": command, "model": str(model), "prior_correction": correction}))
        return
    then = f" (predict with --prior-correction {correction:g})" if correction else ""
    print(choice.text(result), printable(f"The choice{then} is in {model}. This trains it again:"), sep="\n\n")
    print(printable(command), flush=True)


def _seeds(args: Namespace) -> list[int]:
    if len(args.seeds) > 1:
        flags.refuse(args, ["seed"], "a list of --seeds")
    first = args.seed or 0
    seeds = args.seeds if len(args.seeds) > 1 else range(first, min(first + args.seeds[0], 2**32))
    if not 0 < len(seeds) <= 100 or len(set(seeds)) < len(seeds):
        raise ValueError("--seeds takes a number of seeds from 1 to 100, or a list of different seeds")
    return list(seeds)


def _check_apart(
    training: list[Question], held_out: list[Question], shifted: Sequence[Question], test: list[Question]
) -> None:
    used = [*training, *held_out]
    if splits := {question.split for question in used} & {question.split for question in test}:
        raise ValueError(f"split {some(splits)} is kept for the final test: choose another --split or --validation")
    if {question.split for question in training} & {question.split for question in shifted}:
        raise ValueError("the shifted validation part would be trained on: choose another --split")
    if shared := set(map(scene_of, used)) & set(map(scene_of, test)):
        flags.note(f"warning: {len(shared):,} test images occur in training or validation; `cibext split` avoids that")
