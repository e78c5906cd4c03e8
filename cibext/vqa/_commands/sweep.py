"""`cibext sweep`."""

import json
import shlex
from collections.abc import Sequence
from pathlib import Path

from cibext.vqa._commands import candidates, flags
from cibext.vqa._commands.outputs import check_unowned
from cibext.vqa._commands.reading import one_process, read_all
from cibext.vqa._commands.train import VALIDATION_SPLITS, questions_of
from cibext.vqa._config import Amount, Candidate, Choosing, Seed, Settings, required, setting
from cibext.vqa._data.names import scene_of
from cibext.vqa._data.records import Question, fold
from cibext.vqa._messages import printable, say, some, warn

_TESTS = ("test", "test_shifted")


class Sweep(Choosing, Settings):
    """Train and audit several methods with several seeds, and recommend one. Repeat the command to resume."""

    output: Path = required("a folder for the runs and the result")
    seeds: Sequence[Seed] = setting(
        (3,), "one number: how many seeds, counting up from --seed; several numbers: the seeds themselves"
    )
    betas: Sequence[Amount] = setting((), "add a CIB candidate for each of these values of beta")
    candidate: Sequence[str] = setting(
        (),
        'a set of training flags to compare with plain training, as NAME=FLAGS, such as "noisy=--cib --noise-std '
        '1". Without --candidate, --betas, --cib and --dvqa, the sweep tries prior correction, CIB and D-VQA, '
        "and for a generative model also split words",
        adds_up=True,
    )

    def candidates(self) -> dict[str, Candidate]:
        from cibext.vqa._audit.sweep import legacy_of
        from cibext.vqa._training.kinds import kind_of

        if self.blind or (self.betas and "beta" in self.given):
            raise ValueError(
                "a sweep trains a blind model anyway" if self.blind else "give --beta or --betas, not both"
            )
        everything = not (self.cib or self.betas or self.dvqa or self.candidate)
        kind, legacy = kind_of(self.model, self.backbone), legacy_of(self.output)
        usual = candidates.usual(self, kind, self.betas, legacy, everything=everything)
        recipes = candidates.with_own(usual, self.candidate)
        kinds = {n: kind_of(r.get("model", self.model), r.get("backbone", self.backbone)) for n, r in recipes.items()}
        found = candidates.candidates(self, recipes, kinds)
        return {name: legacy.settings(own) for name, own in found.items()}

    def run(self) -> None:
        from cibext.vqa._audit import choice, probes, sweep
        from cibext.vqa._audit.splits import SHIFTED

        one_process()
        check_unowned(self.output)
        probes.check_names(self.probes)
        seeds, everything = self._seeds(), read_all(self)
        splits = {question.split for question in everything}
        held = self.validation or next((name for name in VALIDATION_SPLITS if name in splits), "0.1")
        # The best clean epoch often precedes D-VQA's tau.
        settings = self.changed(**{"validation": held, "keep_last": not self.patience} | self.chosen(Settings))
        planned, legacy = settings.candidates(), sweep.legacy_of(self.output)
        training, held_out = questions_of(settings, everything, legacy, also=[fold(held) + SHIFTED, *_TESTS])

        def part(name: str) -> list[Question]:
            return probes.sample([question for question in everything if question.split == name], self.limit)

        validation = sweep.Part(probes.sample(held_out, self.limit), part(fold(held) + SHIFTED))
        test = sweep.Part(*map(part, _TESTS))
        _check_apart(training, held_out, validation.shifted, [*test.questions, *test.shifted])
        if not (tests := self.test and test.questions):
            if self.test_also:
                raise ValueError("--test-also would do nothing for a sweep without a test")
            say("the test part is left for later" if test.questions else "there is no split named test to end on")
        if unknown := set(self.test_also) - {"all", *planned}:
            raise ValueError(f"--test-also: there is no candidate {some(sorted(unknown))}")
        rules = self.changed(test_also=list(planned)) if "all" in self.test_also else self
        job = sweep.Sweep(self.output, planned, seeds, training, held_out, validation, test if tests else None, rules)
        result = job.run()

        chosen, model = planned[result["choice"]], job.run_of(result["choice"], seeds[0])
        words = flags.words(chosen.chosen(Settings) | {"seed": seeds[0], "output": f"{self.output.resolve()}-choice"})
        command, correction = shlex.join(["cibext", "train", *words]), chosen.prior_correction
        if self.json:
            print(json.dumps(result | {"command": command, "model": str(model), "prior_correction": correction}))
            return
        then = f" (predict with --prior-correction {correction:g})" if correction else ""
        print(choice.text(result), printable(f"The choice{then} is in {model}. This trains it again:"), sep="\n\n")
        print(printable(command), flush=True)

    def _seeds(self) -> list[int]:
        if len(self.seeds) > 1 and "seed" in self.given:
            raise ValueError("--seed would do nothing for a list of --seeds")
        seeds = self.seeds if len(self.seeds) > 1 else range(self.seed, min(self.seed + self.seeds[0], 2**32))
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
        warn(f"{len(shared):,} test images occur in training or validation; `cibext split` avoids that")
