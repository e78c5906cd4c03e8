"""The settings of training and predicting, each declared once: name, type, default, help and when it applies.

Flags and YAML keys are made from these fields, and each class is a group in the help. To add a setting, add its field
and read it where it acts. A run records it, and one from before the field existed counts as having had its default,
so choose the default that trains as before. The help must answer at once: import nothing heavy here.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from functools import partial
from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from typing_extensions import dataclass_transform

from cibext.vqa._data.layouts import BENCHMARKS
from cibext.vqa._messages import SettingError, warn
from cibext.vqa._scoring.answers import METRICS

C = TypeVar("C", bound="Config")
Kind = Literal["generative", "pixels", "regions"]  # of a model. The last two are answer classifiers

# Numbers, with their least and greatest value.
Count = Annotated[int, 1, inf]
Whole = Annotated[int, 0, inf]
Seed = Annotated[int, 0, 2**32 - 1]
Amount = Annotated[float, 0, inf]
Share = Annotated[float, 0, 1]
NETWORK, GRID = "microsoft/resnet-18", 6


class Need(NamedTuple):
    """What must hold for a setting to have an effect. Otherwise it is refused, or if not `strict` draws a warning."""

    holds: Callable[[Any], object]
    otherwise: str
    strict: bool = True


def setting(default: Any, help: str, *needs: Need, **more: Any) -> Any:
    """A field. `generative=` is its default for generative models, or a function of the settings that gives it.

    `recorded=False` is for a setting that may change when a run is resumed.
    """
    return field(default=default, metadata={"help": help, "needs": needs, **more})


def switched_on(name: str, *, strict: bool = True) -> Need:
    return Need(lambda s: getattr(s, name) is not None and getattr(s, name) is not False, f"without {{{name}}}", strict)


GENERATIVE = Need(lambda s: s.kind in ("generative", None), "for an answer classifier")
CLASSIFIER = Need(lambda s: s.kind != "generative", "for a generative model")
_REGIONS = Need(lambda s: s.kind != "pixels", "for a model that reads pixels", False)
_PIXELS = Need(lambda s: s.kind != "regions" or not s.features, "beside {features}", False)
_LORA = Need(lambda s: s.lora, "for a run without LoRA")
_CRITIC = Need(lambda s: s.terms in ("full", "alignment"), "without a critic", False)
_ESTIMATOR = Need(lambda s: _CRITIC.holds(s) or s.density == "learned", "without a critic or a learned density", False)
_MATCHED = Need(lambda s: s.pairing == "matched", "unless {pairing} is matched", False)
_LEARNED = Need(lambda s: s.density == "learned", "unless {density} is learned", False)
_NEGATIVES = Need(lambda s: s.image_negatives or s.question_negatives, "without negatives", False)
_QUESTION_NEGATIVES = switched_on("question_negatives", strict=False)
_BRANCHES = Need(lambda s: s.question_branch or s.vision_branch, "without the bias branches", False)


@dataclass_transform(frozen_default=True, kw_only_default=True)
class _Frozen:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, kw_only=True)(cls)


class Config(_Frozen):
    """Each subclass is a frozen dataclass."""

    given: frozenset[str] = field(default=frozenset(), compare=False)  # the settings that the user chose
    kind: Kind | None = None  # of the model, once it is known

    def chosen(self, *groups: type["Config"]) -> dict[str, Any]:
        """The given settings of these groups."""
        return {name: getattr(self, name) for group in groups for name in names(group) if name in self.given}

    def changed(self: C, **values: Any) -> C:
        """As if the user had given `values` too."""
        return replace(self, **values, given=self.given | set(values))

    def for_model(self: C, kind: Kind) -> C:
        """With the defaults of that kind of model."""
        own = (item for item in fields(self) if kind == "generative" and item.name not in self.given)
        defaults = {item.name: item.metadata["generative"] for item in own if "generative" in item.metadata}
        return replace(self, kind=kind, **{k: v(self) if callable(v) else v for k, v in defaults.items()})

    def unused(self) -> dict[str, Need]:
        """The given settings that would do nothing, each with the reason."""
        return {
            item.name: need
            for item in fields(self)
            if item.name in self.given and not (item.default is False and getattr(self, item.name) is False)
            for need in reversed(item.metadata["needs"])
            if not need.holds(self)
        }

    def check(self, used_elsewhere: Collection[str] = ()) -> None:
        """No setting is ignored in silence."""
        for name, need in self.unused().items():
            message = f"{{{'no_' * (getattr(self, name) is False)}{name}}} would do nothing {need.otherwise}"
            if need.strict:
                raise SettingError("", message)
            if name not in used_elsewhere:
                warn(SettingError("", message))


def names(*groups: type[Config]) -> list[str]:
    return [item.name for group in groups for item in fields(group) if "help" in item.metadata]


def required(help: str, **more: Any) -> Any:
    return setting(MISSING, help, **more)


def best_precision() -> str:
    """Emulated bfloat16 is slower than float32."""
    import torch

    from cibext._torch import cpu_has_bfloat16

    if torch.cuda.is_available():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if not torch.accelerator.is_available() and cpu_has_bfloat16() else "fp32"


class Columns(Config):
    """Column names, where yours are not recognised ("" says that there is no such column)"""

    id_column: str | None = setting(None, "the question's id")
    image_column: str | None = setting(None, "the image's file name or id")
    question_column: str | None = setting(None, "the question")
    answer_column: str | None = setting(None, "the true answer, or a list of them")
    split_column: str | None = setting(None, "the split, such as train")
    group_column: str | None = setting(None, "a value that the rephrasings of one question share")
    question_type_column: str | None = setting(None, "the question type")
    answer_type_column: str | None = setting(None, "the answer type")

    def columns(self) -> dict[str, str]:
        return {name.removesuffix("_column"): value for name, value in self.chosen(Columns).items()}


class Data(Columns):
    """Data"""

    annotations: Sequence[Path] = setting((), "files with the answers; or a data set's file, folder or hub name")
    questions: Sequence[Path] = setting((), "files with the questions, where the benchmark keeps them apart")
    benchmark: Literal[BENCHMARKS] | None = setting(None, "the files' layout, if their fields do not tell")  # type: ignore[valid-type]
    split: str | None = setting(None, "the split to use, or all (default: train to train, and test to ask a model)")


class Grid(Config):
    """Grid features, which are extracted from images for a classifier that reads regions"""

    network: str | None = setting(None, f"the image model (default: the run's own, or {NETWORK})", CLASSIFIER, _REGIONS)
    grid: Annotated[int, 1, 32] | None = setting(
        None, f"cells along a side (likewise, or {GRID})", CLASSIFIER, _REGIONS
    )


class Loading(Grid):
    """Images and batches"""

    images: Sequence[Path] = setting((), "folders of images, unless the data holds its own", _PIXELS)
    features: Sequence[Path] = setting((), "region features: stores, h5 files or npz folders", CLASSIFIER, _REGIONS)
    batch_size: Count = setting(64, "questions at a time; in training, a whole step's on all devices", generative=16)
    workers: Whole = setting(0, "processes that load batches")
    shared: Path | None = None  # a folder in which several models keep grid features and image encodings


class Asking(Config):
    """Generative models (a run answers with the values that it was trained with, unless others are given)"""

    prompt: str | None = setting(None, "text with {question} in it (default: asks for a short answer)", GENERATIVE)
    image_size: Annotated[int, 8, 8192] | None = setting(None, "the most pixels along an image's side", GENERATIVE)
    max_new_tokens: Annotated[int, 1, 4096] = setting(32, "the most tokens of a generated answer", GENERATIVE)
    load_in_4bit: bool = setting(False, "quantise the language model to 4 bits, as in QLoRA", GENERATIVE)
    predict_precision: Literal["fp32", "bf16"] | None = setting(
        None, "the number format in which a saved model answers (default: fp32 on a CPU, bf16 on a GPU)", GENERATIVE
    )


class Answering(Asking, Loading):
    """Prior correction"""

    prior_correction: Annotated[float, 0, 100] | None = setting(
        None,
        "favour answers that were rare in training: subtract X times log p(answer | question type) from a classifier's "
        "scores, or the same for each next token of a generated answer; 1 removes the training prior",
    )


class Scoring(Config):
    """Scoring"""

    metric: Literal[tuple(METRICS)] | None = setting(  # type: ignore[valid-type]
        None,
        "official: VQA's, the default for annotators' votes; normalized: also ignores spelling where all agree, the "
        "default for generated text; exact: the default for one answer a question; dvqa: min(1, matches / 3); "
        "soft: LXMERT's targets; yes-no: POPE's; anls: DocVQA's; relaxed: ChartQA's; set: a list in any order",
    )
    json: bool = setting(False, "print every figure, unrounded, as a JSON object")


class Probing(Scoring):
    """Probes, the changed questions and images that a model is asked about"""

    probes: Sequence[str] | None = setting(None, "only these probes, such as no_image typos blur (default: all)")
    limit: Count | None = setting(None, "audit about this many questions, of images drawn at random")


class Choosing(Probing):
    """The choice among a sweep's candidates"""

    max_cost: Amount = setting(1.0, "points of clean accuracy that the choice may give up")
    test: bool = setting(True, "end on the test split, after which the folder takes no other candidates")
    test_also: Sequence[str] = setting((), "candidates to test beside plain, blind and the choice; or all")


class Start(Config):
    """The model to start from"""

    # A run knows these by their content or their effect, not by their values.
    model: str | None = setting(None, "pretrained weights: a hub name, a folder, a finished run or the authors' file")
    backbone: Literal["lxmert", "visualbert", "vilt", "uniter", "vilbert", "vlbert", "updn"] | None = setting(
        None, "the classifier's architecture, unless the model's config names it", CLASSIFIER
    )
    config: Path | None = setting(None, "a JSON object of changes to the classifier's config", CLASSIFIER)
    tokenizer: str | None = setting(None, "a hub name, a folder or 'words' (default: the model's own)", CLASSIFIER)
    word_vectors: Path | None = setting(None, "a GloVe text file, for UpDn", CLASSIFIER)
    answers: Path | None = setting(None, "a JSON list of the answers to choose from (default: the data's)", CLASSIFIER)
    min_answer_count: Count | None = setting(
        None,
        "keep the answers that occur this often (default: 1, or 9 from 100,000 questions up)",
        CLASSIFIER,
        Need(lambda s: not s.answers, "beside {answers}", False),
    )
    soft_scores: Literal["official", "dvqa"] = setting("official", "a vote's target: 0.3, or for dvqa 1/3", CLASSIFIER)


class Lora(Config):
    """LoRA and memory, for generative models"""

    lora: bool = setting(True, "train LoRA weights, not the language model's own", GENERATIVE)
    lora_rank: Annotated[int, 1, 4096] = setting(16, "the rank of the LoRA matrices", GENERATIVE, _LORA)
    lora_alpha: Count | None = setting(None, "scale by alpha / rank (default: twice the rank)", GENERATIVE, _LORA)
    lora_targets: Sequence[str] = setting((), "layers to adapt, such as q_proj (default: all)", GENERATIVE, _LORA)
    gradient_checkpointing: bool = setting(False, "recompute activations to save memory", GENERATIVE, recorded=False)


class Training(Config):
    """Training"""

    epochs: Count = setting(10, "passes over the training questions", generative=3)
    accumulate: Count = setting(1, "split each batch into this many forward passes, to save memory")
    lr: Amount = setting(2e-5, "the peak learning rate; 2e-4 with LoRA", generative=lambda s: 2e-4 if s.lora else 2e-5)
    estimator_lr: Amount | None = setting(
        None, "the learning rate of CIB's critic (default: ten times lr)", switched_on("cib", strict=False), _ESTIMATOR
    )
    warmup_steps: Amount = setting(1000, "steps of warm-up; below 1, a share of the run", generative=0.05)
    schedule: Literal["linear", "cosine", "constant"] = setting("linear", "how the learning rate falls after warm-up")
    halve_after: Sequence[Count] = setting(
        (),
        "halve the learning rate after each of these epochs",
        Need(lambda s: min(s.halve_after) < s.epochs, "in so few {epochs}", False),
    )
    weight_decay: Amount = setting(0.01, "AdamW's weight decay")
    max_grad_norm: Amount = setting(5.0, "clip the gradient to this norm; 0 for no clipping", generative=1.0)
    max_tokens: Annotated[int, 3, 512] = setting(20, "cut questions to this many tokens", generative=256)
    precision: Literal["fp32", "bf16", "fp16"] = setting(
        "fp32", "the number format; generative models use bf16 where they can", generative=lambda s: best_precision()
    )
    blind: bool = setting(False, "hide the images, in prediction too: the baseline that a model has to beat")
    seed: Seed = setting(0, "the seed of new weights, shuffling, dropout and augmentation")
    log_steps: Count = setting(50, "steps between two entries of the log", recorded=False)
    save_steps: Count = setting(1000, "steps between two checkpoints", recorded=False)
    report_to: Sequence[str] = setting((), "transformers' loggers, such as tensorboard or wandb", recorded=False)


class Validation(Config):
    """Validation"""

    validation: str | None = setting(None, "a file, a split, or a share of the images such as 0.1", recorded=False)
    validation_questions: Sequence[Path] = setting(
        (),
        "that file's questions, where the benchmark keeps them apart",
        switched_on("validation"),
        Need(lambda s: Path(s.validation or "").exists(), "unless {validation} is a file", False),
        recorded=False,
    )
    validate_steps: Count | None = setting(
        None, "steps between validations (default: an epoch)", switched_on("validation")
    )
    patience: Count | None = setting(None, "stop after this many validations with no gain", switched_on("validation"))
    keep_last: bool = setting(False, "end with the last weights, not the best", switched_on("validation"))


class Augmentation(Config):
    """Augmentation and consistency"""

    drop_words: Share = setting(0.0, "the chance that a word of the question is dropped")
    typos: Share = setting(0.0, "the chance that a word of the question gets a typo")
    image_noise: Amount = setting(0.0, "Gaussian noise: on pixels, where white is 1; on features, times their spread")
    split_words: Share = setting(
        0.0, "the chance that a question's token of four or more letters is cut into shorter tokens that spell the same"
    )
    consistency: Amount | None = setting(
        None,
        "train on each question both clean and augmented, and add X times the symmetric KL divergence between the two "
        "answer distributions; 0 trains on both without that term",
        Need(
            lambda s: s.split_words or s.typos or s.image_noise or s.drop_words,
            "without an augmentation, such as {split_words}",
        ),
    )


def _option(switch: str, default: Any, help: str, *needs: Need) -> Any:
    return setting(default, help, switched_on(switch), *needs)


# These are the keyword arguments of `attach` and `DVQA`. Only the given ones are passed on and recorded.
_cib, _dvqa = partial(_option, "cib"), partial(_option, "dvqa")


class Cib(Config):
    """CIB, the Correlation Information Bottleneck"""

    cib: bool = setting(False, "add beta * (upper_v + upper_l - lower_vl + skl) to the loss")
    beta: Amount = _cib(1e-4, "the regulariser's weight")
    visual_weight: Amount = _cib(1.0, "the weight of upper_v, the upper bound on the visual tokens")
    text_weight: Amount = _cib(1.0, "the weight of upper_l, the upper bound on the text tokens")
    noise_std: Sequence[Amount] = _cib((), "Gaussian noise on the tapped tokens: one spread, or visual and text")
    tap: Literal["embedding", "unimodal", "final"] = _cib("embedding", "where the tokens are read; for BLIP, final")
    upper: Literal["club", "l1out"] = _cib("club", "the upper bound on mutual information")
    lower: Literal["nwj", "infonce", "mine", "jsd"] = _cib("nwj", "the lower bound on mutual information")
    terms: Literal["full", "compression", "alignment", "no_lower"] = _cib("full", "the terms, as in the CIB paper")
    scope: Literal["sample", "batch"] = _cib("sample", "the tokens that an upper bound compares with each other")
    pairing: Literal["pooled", "matched"] = _cib("pooled", "pair each sample's mean tokens, or its nearest tokens")
    density: Literal["unit", "learned"] = _cib("unit", "p(t | x): a unit Gaussian, or a small network's")
    normalize: bool = _cib(False, "layer-normalise the tokens first; on by default for generative models")
    gather: bool = _cib(False, "take the critic's negatives from all processes")
    queue: Whole = _cib(0, "keep this many earlier samples as the critic's negatives, for small batches")
    critic: Literal["concat", "dot", "bilinear"] = _cib("concat", "how the critic scores an image and a question")
    hidden_dim: Count = _cib(384, "the critic's width", _ESTIMATOR)
    critic_embed: bool = _cib(True, "put a linear layer on each side before the critic")
    score_cap: Amount = _cib(10.0, "the limit of the critic's scores; 0 for none", _CRITIC)
    min_std: Amount = _cib(0.01, "the least standard deviation, under matched pairing", _MATCHED)
    logvar_range: tuple[float, float] = _cib((-4.0, 4.0), "the limits of a learned density's log-variance", _LEARNED)

    def cib_options(self) -> dict[str, Any] | None:
        options = {"beta": self.beta} | self.chosen(Cib)
        if self.score_cap == 0:
            options["score_cap"] = None
        if len(self.noise_std) == 1:
            (options["noise_std"],) = self.noise_std
        return options if options.pop("cib", False) else None


class Dvqa(Config):
    """D-VQA debiasing"""

    dvqa: bool = setting(False, "penalise right answers to mismatched pairs, and give a classifier bias branches")
    tau: Amount | None = _dvqa(None, "epochs before that sample loss starts (default: 0.6 of them)", _NEGATIVES)
    sample_weight: Amount | None = _dvqa(None, "its weight (default: 3; generative: 1 / answer length)", _NEGATIVES)
    image_negatives: bool = _dvqa(True, "pair each question with another sample's image")
    question_negatives: bool = _dvqa(True, "pair each image with another sample's question")
    question_negative_weight: Amount = _dvqa(0.7, "the weight of those, within the sample loss", _QUESTION_NEGATIVES)
    answer_aware: bool = _dvqa(False, "skip a partner that has the same answer in the training set", _NEGATIVES)
    type_candidates: bool = _dvqa(False, "take the softmax over the question type's answers", CLASSIFIER, _NEGATIVES)
    hinge: bool = _dvqa(False, "penalise only the probability that exceeds the true pair's", _NEGATIVES)
    question_branch: bool = _dvqa(True, "the bias branch that reads the question alone", CLASSIFIER)
    vision_branch: bool = _dvqa(True, "the bias branch that reads the image alone", CLASSIFIER)
    contrastive_weight: Amount = _dvqa(1.0, "the weight of the branches' contrastive loss", CLASSIFIER, _BRANCHES)
    temperature: Amount = _dvqa(1.0, "the temperature of that loss", CLASSIFIER, _BRANCHES)
    detach_joint: bool = _dvqa(False, "let that loss train the branches only", CLASSIFIER, _BRANCHES)


class Settings(Dvqa, Cib, Augmentation, Validation, Training, Lora, Asking, Start, Loading, Data):
    """All that describes a training run."""

    def dvqa_options(self) -> dict[str, Any] | None:
        options = {"tau": self.epochs * 6 / 10} | self.chosen(Dvqa)
        return options if options.pop("dvqa", False) else None

    def recorded(self) -> dict[str, Any]:
        """What a run stores, and resumes only with."""
        items = (item for group in (Training, Validation, Augmentation, Lora, Asking) for item in fields(group))
        own = {i.name: getattr(self, i.name) for i in items if i.metadata and i.metadata.get("recorded", True)}
        own |= {"lora": self.lora and self.kind == "generative", "batch_size": self.batch_size}
        return {"cib": self.cib_options(), "dvqa": self.dvqa_options(), **own}


class Candidate(Settings, Answering):
    """One way to train and then to answer, in a sweep."""
