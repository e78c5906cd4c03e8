"""`cibext audit`."""

import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from cibext.vqa._audit.function import check_report_name
from cibext.vqa._commands import flags
from cibext.vqa._commands.outputs import check_outputs
from cibext.vqa._data.questions import select_split
from cibext.vqa._files import scratch_folder
from cibext.vqa._scoring.accuracy import choose_metric
from cibext.vqa._training.settings import GENERATIVE_BATCH, Loading


def register(subparsers: Any) -> None:
    summary = "Find out whether a model uses the image, and what typos, rewording and damaged pictures cost it."
    parser = flags.command(subparsers, "audit", _audit, summary)
    flags.paths(parser, "--model", "one or several of what predict takes", required=True, metavar="MODEL")
    parser.add_argument(
        "--report", type=Path, metavar="FILE.html", help="write a page with a chart and the worst flips"
    )
    parser.add_argument("--json", action="store_true", help="print an object with every figure")
    parser.add_argument("--seed", type=flags.SEED, default=0, help="of the probes (%(default)s)")
    flags.probe_flags(parser)
    group = flags.question_flags(parser, "test")
    flags.image_flags(group)
    group.add_argument("--network", help="the run's image model, if it has moved")
    flags.loader_flags(parser)
    flags.asking_flags(parser.add_argument_group("generative models (default: as the run was trained)"))
    flags.prior_flags(parser, group)


def _audit(args: Namespace) -> None:
    from cibext.vqa._audit import intervals, measures, probes, wording
    from cibext.vqa._audit.models import Model
    from cibext.vqa._audit.report import write_report
    from cibext.vqa._features.pictures import Pictures
    from cibext.vqa._training.batches import check_texts

    flags.one_process()
    if args.report:
        check_report_name(args.report)
        check_outputs(args, args.report)
    everything, given = flags.read_all(args), flags.training_questions(args)
    questions = flags.keep(everything, select_split(everything, args.split, "test"))
    questions = probes.sample(questions, args.limit, args.seed)
    check_texts(questions)
    training = given or [question for question in everything if question.split == "train"]
    asking, outcomes = {name: getattr(args, name) for name in flags.ASKING}, {}
    with scratch_folder() as scratch:
        if args.report and args.images:
            Pictures(args.images, (), scratch)  # a mistyped folder fails now
        models = {}
        for name, source in flags.named(args.model).items():
            loading = flags.typed(Loading, args, shared=scratch if len(args.model) > 1 else None)
            models[name] = model = Model(source, loading, asking, args.prior_correction, given)
            if model.generator is not None:
                flags.refuse(args, ["prior_correction"], "a generative model")
                model.loading = replace(loading, batch_size=args.batch_size or GENERATIVE_BATCH)
        if not any(model.generator for model in models.values()):
            flags.refuse(args, flags.ASKING, "an answer classifier")
        elif all(model.generator for model in models.values()):
            flags.refuse(args, ("features", "network"), "a generative model")
        metric = choose_metric(questions, args.metric, generated=any(model.generator for model in models.values()))
        plans = {
            name: probes.make(questions, pixels=model.reads_pixels(), names=args.probes, seed=args.seed)
            for name, model in models.items()
        }
        for name, model in models.items():
            flags.note(f"{name}: {len(asked := measures.flatten(plans[name])):,} answers to {len(plans[name])} probes")
            outcomes[name] = measures.Outcome(plans[name], model.answers(asked, scratch / "answers"), metric)

    first, results = next(iter(outcomes.values())), {}
    for name, outcome in outcomes.items():
        results[name] = result = {"model": str(models[name].source)} | measures.measure(outcome, training)
        result["findings"] = wording.findings(result)
        if outcome is not first:
            result["against_first"] = {
                key: intervals.difference(first.scores(key), outcome.scores(key), first.images)
                for key in ("clean", *["perturbed"] * (bool(first.perturbed) and first.perturbed == outcome.perturbed))
            }
    if args.json:
        print(json.dumps({"models": list(results.values())} if len(results) > 1 else result), flush=True)
    else:
        print(wording.text(results), flush=True)
    if args.report:
        write_report(args.report, results, outcomes, args.images)
        flags.note(f"the report is in {args.report}")
