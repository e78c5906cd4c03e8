"""The settings of training and predicting, each declared once: name, type, default, help and when it applies.

Flags and YAML keys are made from these fields, and each class is a group in the help. To add a setting, add its field
and read it where it acts. A run records it, and one from before the field existed counts as having had its default,
so choose the default that trains as before.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import MISSING, dataclass, field, fields, replace
from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

import torch
from typing_extensions import dataclass_transform

from cibext._torch import cpu_has_bfloat16
from cibext.nn import CHOICES, DEFAULTS, CIBLoss
from cibext.vqa._data.layouts import BENCHMARKS
from cibext.vqa._messages import SettingError, located, warn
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
_CIB = switched_on("cib")
_LORA = Need(lambda s: s.lora, "for a run without LoRA")
_CRITIC = Need(lambda s: s.terms in ("full", "alignment"), "without a critic", False)
_ESTIMATOR = Need(lambda s: _CRITIC.holds(s) or s.density == "learned", "without a critic or a learned density", False)
_MATCHED = Need(lambda s: s.pairing in ("matched", "cib-vqa"), "unless {pairing} is matched", False)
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
    if torch.cuda.is_available():
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp32"
    return "bf16" if not torch.accelerator.is_available() and cpu_has_bfloat16() else "fp32"


class Columns(Config):
    """Column names, if yours are not recognised (pass "" to say that there is no such column)"""

    id_column: str | None = setting(None, "the column with the question's id")
    image_column: str | None = setting(None, "the column with the image's file name or id")
    question_column: str | None = setting(None, "the column with the question")
    answer_column: str | None = setting(None, "the column with the true answer, or a list of them")
    split_column: str | None = setting(None, "the column with the split, such as train")
    group_column: str | None = setting(None, "the column whose value a question shares with its rephrasings")
    question_type_column: str | None = setting(None, "the column with the question type")
    answer_type_column: str | None = setting(None, "the column with the answer type")

    def columns(self) -> dict[str, str]:
        return {name.removesuffix("_column"): value for name, value in self.chosen(Columns).items()}


class Data(Columns):
    """Data"""

    annotations: Sequence[Path] = setting((), "the data set with its true answers: files, a folder or a hub name")
    questions: Sequence[Path] = setting((), "question files, if the benchmark keeps them apart from the answers")
    benchmark: Literal[BENCHMARKS] | None = setting(None, "the files' benchmark, if their fields do not identify it")  # type: ignore[valid-type]
    split: str | None = setting(None, "the split to use, or 'all' (default: train to train on, test to predict on)")


class Weights(Config):
    """Pretrained weights"""

    allow_random_weights: bool = setting(False, "go on if a pretrained model or network lacks some of its weights")


class Grid(Weights):
    """Grid features, which are computed from the images for a classifier that reads region features"""

    network: str | None = setting(
        None, f"the ResNet or ViT that computes them (default: the run's own, or {NETWORK})", CLASSIFIER, _REGIONS
    )
    grid: Annotated[int, 1, 32] | None = setting(
        None, f"cells along each side of the image (default: the run's own, or {GRID})", CLASSIFIER, _REGIONS
    )


class Loading(Grid):
    """Images and batches"""

    images: Sequence[Path] = setting((), "folders of images, unless the data set embeds them", _PIXELS)
    features: Sequence[Path] = setting((), "region features: stores, h5 files or npz folders", CLASSIFIER, _REGIONS)
    batch_size: Count = setting(
        64, "questions in a batch; in training, the total for one optimiser step on all devices", generative=16
    )
    max_tokens: Annotated[int, 3, 8192] = setting(
        20,
        "cut questions to this many tokens. Without this flag, a trained run keeps its own limit, and a generative "
        "model refuses longer questions instead of cutting them",
        generative=256,
    )
    workers: Whole = setting(0, "worker processes that load batches; 0 loads them in the main process")
    shared: Path | None = None  # a folder in which several models keep grid features and image encodings


class Asking(Config):
    """Generative models (a trained run keeps the values that it was trained with, unless you give others)"""

    prompt: str | None = setting(
        None, "a template with {question} in it (default: asks for a short answer)", GENERATIVE
    )
    image_size: Annotated[int, 8, 8192] | None = setting(None, "the longest side of an image, in pixels", GENERATIVE)
    max_new_tokens: Annotated[int, 1, 4096] = setting(32, "the longest answer to generate, in tokens", GENERATIVE)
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
        "how an answer is scored. official: the VQA evaluator, the default for annotators' votes; normalized: the "
        "same, but always ignoring case, punctuation and articles, the default for generated text and TextVQA; exact: "
        "any match, the default for one answer per question; dvqa: min(1, matches / 3); soft: the scores in LXMERT's "
        "files; yes-no: for POPE; anls: DocVQA's edit similarity; relaxed: ChartQA's tolerance for numbers; set: a "
        "comma-separated list in any order",
    )
    json: bool = setting(False, "print every figure, unrounded, as a JSON object")


class Probing(Scoring):
    """Probes: the ways in which an audit changes a question or its image"""

    probes: Sequence[str] | None = setting(None, "run only these probes, such as no_image typos blur (default: all)")
    limit: Count | None = setting(None, "audit only about this many questions, by sampling images")


class Choosing(Probing):
    """Choosing among a sweep's candidates"""

    max_cost: Amount = setting(1.0, "the most points of clean accuracy that the chosen candidate may lose")
    test: bool = setting(True, "end by scoring the test split, after which the sweep takes no new candidates")
    test_also: Sequence[str] = setting((), "candidates to test besides plain, blind and the chosen one, or 'all'")


class Start(Config):
    """The model to start from"""

    # A run knows these by their content or their effect, not by their values.
    model: str | None = setting(None, "pretrained weights: a hub name, a folder, a finished run or a weights file")
    backbone: Literal["lxmert", "visualbert", "vilt", "uniter", "vilbert", "vlbert", "updn"] | None = setting(
        None, "the classifier's architecture, unless the model's config names it", CLASSIFIER
    )
    config: Path | None = setting(None, "a JSON file of overrides for the classifier's config", CLASSIFIER)
    tokenizer: str | None = setting(
        None, "a hub name, a folder, or 'words' to make one of the data's words (default: the model's own)", CLASSIFIER
    )
    word_vectors: Path | None = setting(None, "a GloVe text file, for UpDn's word embeddings", CLASSIFIER)
    answers: Path | None = setting(
        None, "a JSON list of the classifier's possible answers (default: built from the training data)", CLASSIFIER
    )
    min_answer_count: Count | None = setting(
        None,
        "keep only answers that at least N training questions have (default: 1, or 9 from 100,000 questions on)",
        CLASSIFIER,
        Need(lambda s: not s.answers, "beside {answers}", False),
    )
    soft_scores: Literal["official", "dvqa"] = setting(
        "official", "what each annotator's vote adds to an answer's target: 0.3 for official, 1/3 for dvqa", CLASSIFIER
    )


class Lora(Config):
    """LoRA and memory, for generative models"""

    lora: bool = setting(True, "train LoRA adapters instead of the whole language model", GENERATIVE)
    lora_rank: Annotated[int, 1, 4096] = setting(16, "the rank of the LoRA matrices", GENERATIVE, _LORA)
    lora_alpha: Count | None = setting(None, "scale LoRA by alpha / rank (default: twice the rank)", GENERATIVE, _LORA)
    lora_targets: Sequence[str] = setting(
        (), "the layers to adapt, such as q_proj (default: every linear layer of the language model)", GENERATIVE, _LORA
    )
    gradient_checkpointing: bool = setting(False, "recompute activations to save memory", GENERATIVE, recorded=False)


class Training(Config):
    """Training"""

    epochs: Count = setting(10, "passes over the training questions", generative=3)
    accumulate: Count = setting(1, "split each batch into this many forward passes, to save memory")
    lr: Amount = setting(
        2e-5, "the peak learning rate; LoRA runs default to 2e-4 instead", generative=lambda s: 2e-4 if s.lora else 2e-5
    )
    estimator_lr: Amount | None = setting(
        None,
        "the constant learning rate of CIB's critic (default: 1e-3, times 128 / width if its input is wider than 128)",
        switched_on("cib", strict=False),
        _ESTIMATOR,
    )
    warmup_steps: Amount = setting(
        1000,
        "the number of warm-up steps or, if below 1, their fraction of all steps. Without this flag, a classifier's "
        "run of 1,000 steps or fewer uses 0.1",
        generative=0.05,
    )
    schedule: Literal["linear", "cosine", "constant"] = setting("linear", "how the learning rate falls after warm-up")
    halve_after: Sequence[Count] = setting(
        (),
        "halve the learning rate after each of these epochs",
        Need(lambda s: min(s.halve_after) < s.epochs, "in so few {epochs}", False),
    )
    weight_decay: Amount = setting(0.01, "AdamW's weight decay")
    max_grad_norm: Amount = setting(5.0, "clip the gradient to this norm; 0 for no clipping", generative=1.0)
    precision: Literal["fp32", "bf16", "fp16"] = setting(
        "fp32", "the number format; generative models use bf16 if supported", generative=lambda s: best_precision()
    )
    blind: bool = setting(False, "train and predict with blank images, as a baseline that sees only questions")
    seed: Seed = setting(0, "the seed of new weights, shuffling, dropout and augmentation")
    log_steps: Count = setting(50, "steps between two entries of the log", recorded=False)
    save_steps: Count = setting(1000, "steps between two checkpoints", recorded=False)
    report_to: Sequence[str] = setting((), "transformers' loggers, such as tensorboard or wandb", recorded=False)


class Validation(Config):
    """Validation"""

    validation: str | None = setting(
        None, "validate on this file, split, or fraction of the training images, such as 0.1", recorded=False
    )
    validation_questions: Sequence[Path] = setting(
        (),
        "the validation file's questions, if the benchmark keeps them apart from the answers",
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

    drop_words: Share = setting(0.0, "the probability of dropping each word of the question")
    typos: Share = setting(0.0, "the probability of a typo in each word of the question")
    image_noise: Amount = setting(
        0.0, "the standard deviation of added Gaussian noise, where 1 is white or the features' own deviation"
    )
    split_words: Share = setting(
        0.0, "the probability of splitting each question token of four or more letters into two shorter tokens"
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


# CIB's and D-VQA's settings are keyword arguments of `attach` and `DVQA`. Only the given ones are passed on.
def _cib(name: str, help: str, *needs: Need) -> Any:
    """With the default and the choices of that argument of `CIBLoss`."""
    return setting(DEFAULTS[name], help, _CIB, *needs, choices=CHOICES.get(name))


def _dvqa(default: Any, help: str, *needs: Need) -> Any:
    return setting(default, help, switched_on("dvqa"), *needs)


class Cib(Config):
    """CIB, the Correlation Information Bottleneck"""

    cib: bool = setting(False, "add the regulariser, beta * (upper_v + upper_l - lower_vl + skl), to the loss")
    # `attach` chooses these five for the model, unless they are given.
    beta: Amount | None = setting(
        None, "the regulariser's weight (default: 1e-4; for a decoder VLM 3e-4, or less above width 768)", _CIB
    )
    tap: Literal["embedding", "unimodal", "final"] | None = setting(
        None,
        "where CIB reads the model's tokens: at the embeddings, after each modality's own layers, or after the last "
        "layer (default: the first of these that comes after a trained weight)",
        _CIB,
    )
    normalize: bool = setting(
        False, "layer-normalise the tokens (default: on for decoder VLMs; for BLIP, the first batch decides)", _CIB
    )
    detach_text: bool = setting(
        False,
        "give the text tokens no gradient from CIB (default: on for decoder VLMs, unless the text weight is given or "
        "CIB cannot compress the visual tokens)",
        _CIB,
    )
    queue: Whole | None = setting(
        None, "earlier samples kept as the critic's negatives (default: 64 if a pass has under 16, else 0)", _CIB
    )
    noise_std: Sequence[Amount] = setting(
        (), "add Gaussian noise to the tokens at the tap: one standard deviation, or two for visual and text", _CIB
    )
    visual_weight: Amount = _cib("visual_weight", "the weight of upper_v, the term that compresses the visual tokens")
    text_weight: Amount = _cib("text_weight", "the weight of upper_l, the term that compresses the text tokens")
    upper: str = _cib("upper", "the upper bound on mutual information, for upper_v and upper_l")
    lower: str = _cib("lower", "the lower bound on mutual information, for lower_vl")
    terms: str = _cib(
        "terms", "full: all; compression: upper_v and upper_l; alignment: lower_vl and skl; no_lower: all but lower_vl"
    )
    scope: str = _cib("scope", "whether the upper bounds compare tokens within each sample or the whole batch")
    pairing: str = _cib(
        "pairing",
        "what lower_vl and skl compare. pooled: a sample's mean visual and text tokens; matched: each token and its "
        "nearest in the other modality; cib-vqa: matched, exactly as the CIB authors' code computes it",
    )
    density: str = _cib("density", "the Gaussian assumed around each token: of unit variance, or learned")
    gather: bool = _cib("gather", "take the critic's negatives (mismatched pairs) from all processes")
    critic: Literal["concat", "dot", "bilinear"] = setting("concat", "the network that scores pairs for lower_vl", _CIB)
    hidden_dim: Count = _cib(
        "hidden_dim",
        "the hidden width of the critic and of a learned density; decoder VLMs default to 192 instead",
        _ESTIMATOR,
    )
    critic_embed: bool = _cib("critic_embed", "add a linear layer before the critic; decoder VLMs default to off")
    critic_dim: Count | None = _cib(
        "critic_dim", "the most features that the critic reads (default: 768 for decoder VLMs, else all)", _CRITIC
    )
    score_cap: Amount = _cib("score_cap", "a smooth limit on the size of the critic's scores; 0 for none", _CRITIC)
    min_std: Amount = _cib("min_std", "the smallest standard deviation of a token, under matched pairing", _MATCHED)
    logvar_range: tuple[float, float] = _cib("logvar_range", "the limits of a learned density's log-variance", _LEARNED)

    def check(self, used_elsewhere: Collection[str] = ()) -> None:
        """Options that exclude each other are found by building a small loss."""
        super().check(used_elsewhere)
        if (options := self.cib_options()) is not None:
            if len(self.noise_std) > 2:
                raise SettingError("", "{noise_std} takes one standard deviation, or two")
            with located("CIB's options"):
                CIBLoss(2, **{name: value for name, value in options.items() if name not in ("tap", "noise_std")})

    def cib_options(self) -> dict[str, Any] | None:
        """None without CIB, and empty if all is left to `attach`."""
        options = self.chosen(Cib)
        if self.score_cap == 0:
            options["score_cap"] = None
        if len(self.noise_std) == 1:
            (options["noise_std"],) = self.noise_std
        return options if options.pop("cib", False) else None


class Dvqa(Config):
    """D-VQA debiasing"""

    dvqa: bool = setting(
        False,
        "add the sample loss, which penalises the true answer when the image or the question is swapped for another "
        "sample's; a classifier also gets bias branches",
    )
    tau: Amount | None = _dvqa(None, "epochs before the sample loss starts (default: 60% of the epochs)", _NEGATIVES)
    sample_weight: Amount | None = _dvqa(
        None, "the sample loss's weight (default: 3; for generative models 1 / mean answer tokens)", _NEGATIVES
    )
    image_negatives: bool = _dvqa(True, "in the sample loss, pair each question with another sample's image")
    question_negatives: bool = _dvqa(True, "in the sample loss, pair each image with another sample's question")
    question_negative_weight: Amount = _dvqa(0.7, "the weight of swapped questions in that loss", _QUESTION_NEGATIVES)
    answer_aware: bool = _dvqa(False, "never swap in an image or question that has the same answer", _NEGATIVES)
    type_candidates: bool = _dvqa(
        False, "in the sample loss, take the softmax over the question type's answers only", CLASSIFIER, _NEGATIVES
    )
    hinge: bool = _dvqa(False, "penalise a swapped pair only as far as it outscores the true pair", _NEGATIVES)
    question_branch: bool = _dvqa(True, "use the bias branch that answers from the question alone", CLASSIFIER)
    vision_branch: bool = _dvqa(True, "use the bias branch that answers from the image alone", CLASSIFIER)
    contrastive_weight: Amount = _dvqa(1.0, "the weight of the branches' contrastive loss", CLASSIFIER, _BRANCHES)
    temperature: Amount = _dvqa(1.0, "the temperature of the contrastive loss", CLASSIFIER, _BRANCHES)
    detach_joint: bool = _dvqa(False, "let the contrastive loss train only the branches", CLASSIFIER, _BRANCHES)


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
        own["max_tokens"] = self.max_tokens
        return {"cib": self.cib_options(), "dvqa": self.dvqa_options(), **own}


class Candidate(Settings, Answering):
    """One way to train and then to answer, in a sweep."""


def with_betas(betas: Sequence[float | None]) -> dict[str, dict[str, Any]]:
    """The name and the settings of a candidate with CIB for each beta. None is the one that `attach` chooses."""
    named = {"default" if beta is None else f"{beta:g}".replace("+", ""): beta for beta in betas}
    return {f"cib-{name}": {"cib": True} | ({} if beta is None else {"beta": beta}) for name, beta in named.items()}
