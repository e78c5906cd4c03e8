"""`cibext audit`."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cibext.vqa._audit.function import check_report_name
from cibext.vqa._commands.outputs import check_outputs
from cibext.vqa._commands.reading import named, one_process, read_split, read_training
from cibext.vqa._config import Answering, Data, Probing, Seed, required, setting
from cibext.vqa._data.records import check_texts
from cibext.vqa._data.writing import check_format, write_rows
from cibext.vqa._files import scratch_folder
from cibext.vqa._messages import say
from cibext.vqa._scoring.accuracy import choose_metric


class Audit(Probing, Answering, Data):
    """Measure whether a model uses the image, and what accuracy it loses to typos, rewording and degraded images."""

    model: Sequence[Path] = required("one or several models: runs, checkpoints, folders or hub names")
    report: Path | None = setting(None, "write an HTML page with tables, a chart and answers that turned wrong")
    samples: Path | None = setting(
        None, "write every answer under every probe to this .json, .jsonl, .csv, .tsv or .parquet file"
    )
    train_annotations: Sequence[Path] = setting(
        (), "the training set, which says what answers are common (default: the train split of --annotations)"
    )
    seed: Seed = setting(0, "the seed of the probes' random changes")

    def run(self) -> None:
        from cibext.vqa._audit import intervals, measures, probes, wording
        from cibext.vqa._audit.report import write_report
        from cibext.vqa._features.image_files import ImageFiles
        from cibext.vqa._training.answering import Model

        one_process()
        for path, check in (self.report, check_report_name), (self.samples, check_format):
            if path:
                check(path)
        check_outputs(self, self.report, self.samples)
        (questions, everything), given = read_split(self, "test"), read_training(self, self.train_annotations)
        check_texts(questions := probes.sample(questions, self.limit, self.seed))
        outcomes = {}
        with scratch_folder() as scratch:
            if self.report and self.images:
                ImageFiles(self.images, (), scratch)  # a mistyped folder fails now
            settings = replace(self, shared=scratch if len(self.model) > 1 else None)
            models = {name: Model(source, settings, given) for name, source in named(self.model).items()}
            # A setting may be for one of the models only. The report shows images.
            used = {name for model in models.values() for name in self.given - set(model.settings.unused())}
            used |= {"images"} if self.report else set()
            for model in models.values():
                replace(model.settings, given=self.given - used).check()
            metric = choose_metric(questions, self.metric, generated=any(m.generative for m in models.values()))
            options = {"names": self.probes, "seed": self.seed}
            plans = {name: probes.make(questions, pixels=m.reads_pixels, **options) for name, m in models.items()}  # type: ignore[arg-type]
            for name, model in models.items():
                say(f"{name}: {len(asked := measures.flatten(plans[name])):,} answers to {len(plans[name])} probes")
                outcomes[name] = measures.Outcome(plans[name], model.answers(asked, scratch / "answers"), metric)

        first, results = next(iter(outcomes.values())), {}
        training = given or [question for question in everything if question.split == "train"]
        for name, outcome in outcomes.items():
            results[name] = result = {"model": str(models[name].source)} | measures.measure(outcome, training)
            if outcome is not first:
                keys = "clean", *["perturbed"] * (bool(first.perturbed) and first.perturbed == outcome.perturbed)
                gaps = (intervals.difference(first.scores(key), outcome.scores(key), first.images) for key in keys)
                result["against_first"] = dict(zip(keys, gaps, strict=True))
        whole = {"models": list(results.values())} if len(results) > 1 else result
        print(json.dumps(whole) if self.json else wording.text(results), flush=True)
        if self.samples:
            write_rows(self.samples, [{"model": n} | row for n, own in outcomes.items() for row in own.samples()])
            say(f"every answer is in {self.samples}")
        if self.report:
            write_report(self.report, results, outcomes, self.images)
            say(f"the report is in {self.report}")
