"""How the runs and sweeps of earlier formats differ from today's. Each goes on by the rules that it began with.

No other code compares format versions. To change what a stored run or sweep would do, raise its `FORMAT`'s version, add
a field here, and keep the old behaviour where that field is set.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, TypeVar

from cibext.vqa._config import Kind, Settings, with_betas
from cibext.vqa._data.records import Question

S = TypeVar("S", bound=Settings)
# A classifier's log up to version 3, which a resumed run continues under the new names.
RENAMED_TERMS = {"cib": "cib/loss"} | {term: f"cib/{term}" for term in ("upper_v", "upper_l", "lower_vl", "skl")}


def _until(run: int = 0, sweep: int = 0) -> Any:
    """A rule that holds up to these versions."""
    return field(default=False, metadata={"run": run, "sweep": sweep})


@dataclass(frozen=True)
class Legacy:
    raw_images: bool = _until(run=1)  # transparency is ignored, and each deep scan is stretched to its own range
    all_boxes: bool = _until(run=1)  # of UNITER's features, whatever their confidence
    cache_by_size: bool = _until(run=1)  # grid features are known by their files' sizes, not their content
    answers_as_written: bool = _until(run=1)  # neither Unicode's forms nor the evaluator's are matched
    lists_are_votes: bool = _until(run=2, sweep=1)  # any four or more answers, in training
    share_by_name: bool = _until(run=2, sweep=1)  # a validation share does not keep related images together
    default_rank: bool = _until(run=2)  # is recorded for a model that brings its own adapter
    sample_weight_3: bool = _until(run=2)  # on a generative model too
    fixed_cib: bool = _until(run=3, sweep=3)  # CIB's options are not chosen for the model
    silent_limits: bool = _until(run=4, sweep=4)  # the default warm-up may outlast a run, and questions may be cut
    many_candidates: bool = _until(sweep=4)
    no_split_words: bool = _until(sweep=2)  # among those, nor a generative model's prior correction

    @classmethod
    def of(cls, what: Literal["run", "sweep"], version: int) -> "Legacy":
        return cls(**{item.name: version <= item.metadata[what] for item in fields(cls)})

    def settings(self, settings: S) -> S:
        """As if the defaults of the time had been given."""
        old: dict[str, Any] = {}
        if self.silent_limits:
            old |= {"warmup_steps": settings.warmup_steps, "max_tokens": settings.max_tokens}
        if self.fixed_cib and settings.cib:
            old |= _cib_defaults(settings.kind == "generative") | {"estimator_lr": 10 * settings.lr}
        return settings.changed(**{name: value for name, value in old.items() if name not in settings.given})

    def recorded(self, stored: Mapping[str, Any], *, generative: bool) -> dict[str, Any]:
        """The settings in a `run.json`, completed in the same way."""
        if not (self.fixed_cib and stored["cib"]):
            return dict(stored)
        rate = 10 * stored["lr"] if stored["estimator_lr"] is None else stored["estimator_lr"]
        return {**stored, "cib": _cib_defaults(generative) | stored["cib"], "estimator_lr": rate}

    def training(self, questions: list[Question]) -> list[Question]:
        if not self.lists_are_votes:
            return questions
        return [replace(q, any_answer=False) if q.any_answer and q.benchmark != "vqa-med" else q for q in questions]

    def candidates(self, settings: Settings, kind: Kind, betas: Sequence[float], everything: bool) -> dict[str, dict]:
        """Those of a sweep with `many_candidates`, in their order, beside plain and blind."""
        generative = kind == "generative"
        found: dict[str, dict] = {}
        if everything:
            noise = 0.5 if kind == "regions" else 0.05
            found["augmentation"] = {"drop_words": 0.1, "typos": 0.1, "image_noise": noise}
        if not generative and (everything or settings.dvqa):
            found["prior-correction"] = {"prior_correction": 1.0}
        if everything or settings.cib or betas:
            usual = (1e-4 if self.fixed_cib else None, 1e-2) if settings.beta is None else (settings.beta,)
            found |= (own := with_betas(betas or usual))
            recipes = list(own.values())
            if not betas:
                found["cib-noise"] = recipes[0] | {"noise_std": [0.1 if generative else 1.0]}
            if not betas and (self.fixed_cib or not generative):
                found["cib-visual-only"] = recipes[-1] | {"text_weight": 0.0}
        if everything or settings.dvqa:
            found |= {"dvqa": {"dvqa": True}, "dvqa-weight-1": {"dvqa": True, "sample_weight": 1.0}}
            variants = "answer_aware", "hinge", *["type_candidates"] * (not generative)
            found |= {f"dvqa-{name.replace('_', '-')}": {"dvqa": True, name: True} for name in variants}
        if everything and generative and not self.no_split_words:
            found |= {"split-words": {"split_words": 0.25}, "consistency": {"split_words": 0.25, "consistency": 3.0}}
            found["prior-correction"] = {"prior_correction": 0.7}
        return found


TODAY = Legacy()


def _cib_defaults(generative: bool) -> dict[str, Any]:
    return {"beta": 1e-4, "normalize": generative, "detach_text": False, "queue": 0}
