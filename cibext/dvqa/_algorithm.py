"""Algorithm 1 of the D-VQA supplement, as a module around the base model."""

import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _checks, _torch
from .._formats import version_state
from .._torch import unwrap
from ..backbones import Adapter, Features, adapter_for, find_handle, paused
from ._branches import BiasBranches
from ._losses import answer_loss, sample_loss, sequence_sample_loss
from ._negatives import Mixer, Negative

if TYPE_CHECKING:
    from transformers import TrainerCallback


class DVQAOutput(dict):
    """`loss`, `logits` and `terms`, by key or by attribute. It is a dict because Trainer and DDP look inside those."""

    loss: Tensor
    logits: Tensor
    terms: dict[str, Tensor]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The output has no '{name}'. 'loss' needs labels, and 'terms' training mode.")
        return self[name]


class DetectionWeights(NamedTuple):
    question: Tensor | None  # b_q, [B]
    vision: Tensor | None  # b_v, [B]


class DVQA(nn.Module):
    """Train `model` with D-VQA. The base model stays unchanged, as `.model`, and is all that inference needs.

    Call it with the model's keyword arguments, plus `labels` (soft targets [B, A] or answer indices [B]; `targets` is
    another name for them) and optionally `image_ids` [B]. In training mode the result has `logits` [B, A], `terms`
    (each loss by name) and

        loss = vqa + question + vision + debiased + contrastive_weight·contrastive + sample_weight·sample + cib
        sample = negative_image + question_negative_weight·negative_question

    `sample` is 0 until `set_epoch` reaches `tau`. `cib` is there if `cibext.attach(model)` was called. In evaluation
    mode only the base model runs, and `loss` is the `vqa` term.

    A generative model takes its usual token `labels` and has no branches. Its sample loss is the likelihood of the
    whole answer, which goes beyond the paper.

    Args:
        model: a model that `cibext.attach` knows, or any other with `adapter`.
        tau: the number of epochs before the sample loss starts. The paper uses 12 of 25 (UpDn) and 6 of 10 (LXMERT).
        image_negatives, question_negatives, question_branch, vision_branch: the four components of the supplement's
            Table 1. The branches are on by default wherever the model classifies answers.
        temperature: of the contrastive loss.
        generator: draws the negatives; by default torch's global one, which Trainer restores on resuming.

    >>> from cibext.dvqa import UpDn
    >>> dvqa = DVQA(UpDn(vocab_size=50, num_answers=7, visual_dim=20, hidden_dim=16), tau=12)
    >>> dvqa.set_epoch(12)
    >>> out = dvqa(input_ids=torch.randint(49, (4, 14)), visual_feats=torch.randn(4, 36, 20), labels=torch.rand(4, 7))
    >>> out.loss.backward()
    >>> list(out.terms)
    ['vqa', 'question', 'vision', 'debiased', 'contrastive', 'negative_image', 'negative_question', 'sample']
    """

    accepts_loss_kwargs = False  # tells Trainer to divide the loss by the accumulation steps itself

    def __init__(
        self,
        model: nn.Module,
        *,
        tau: float,
        image_negatives: bool = True,
        question_negatives: bool = True,
        question_branch: bool | None = None,
        vision_branch: bool | None = None,
        sample_weight: float = 3.0,
        question_negative_weight: float = 0.7,
        contrastive_weight: float = 1.0,
        temperature: float = 1.0,
        generator: torch.Generator | None = None,
        adapter: Adapter | None = None,
    ) -> None:
        super().__init__()
        weights = {"sample": sample_weight, "question_negative": question_negative_weight}
        for name, weight in (weights | {"contrastive": contrastive_weight}).items():
            _checks.number(f"{name}_weight", weight, allow_zero=True)
        _checks.number("tau", tau, allow_zero=True)
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            raise ValueError("Put DDP around DVQA, not inside it, or the ranks' bias branches would drift apart.")
        adapter = adapter_for(model) if adapter is None else adapter
        if not adapter.head:
            raise ValueError(
                f"D-VQA needs answer scores, but {type(adapter).__name__} finds no answer head in "
                f"{type(unwrap(model)).__name__}. Use a question-answering class, or an adapter that sets `head`."
            )
        question_branch, vision_branch = (
            not adapter.generative if on is None else on for on in (question_branch, vision_branch)
        )
        if adapter.generative and (question_branch or vision_branch):
            raise ValueError("The bias branches classify answers, so a generative model can only have the sample loss.")

        self.model = model
        self.training = model.training
        self.branches = _branches(model, adapter, question_branch, vision_branch, temperature)
        self._adapter = adapter
        self._tau = tau
        self._past_tau: bool | None = True if tau == 0 else None  # not the epoch, or compiled code would follow it
        self._negatives = {"negative_image": image_negatives, "negative_question": question_negatives}
        self._weights = {"contrastive": contrastive_weight, "sample": sample_weight}
        self._question_negative_weight = question_negative_weight
        self._generator = generator
        version_state(self)
        self.register_state_dict_post_hook(_copy_tied_weights)

    def set_epoch(self, epoch: float) -> None:
        """Say how many epochs are complete, so 0 during the first. Call it as each starts, also after resuming."""
        _checks.number("epoch", float(epoch), allow_zero=True)
        self._past_tau = bool(epoch >= self._tau)

    def trainer_callback(self) -> "TrainerCallback":
        """A callback for transformers' `Trainer` that calls `set_epoch` and logs each term as `dvqa/<name>`.

        Example: `Trainer(dvqa, TrainingArguments(remove_unused_columns=False), callbacks=[dvqa.trainer_callback()])`.
        """
        from ._trainer import DVQACallback

        return DVQACallback(self)

    def forward(self, *, labels: Tensor | None = None, image_ids: Tensor | None = None, **batch: Any) -> DVQAOutput:
        if _torch.is_replica(self):
            raise RuntimeError("nn.DataParallel's threads would share D-VQA's hooks. Use DDP (torchrun) instead.")
        targets = self._take_targets(labels, batch)
        training = self.model.training  # the base model's flag is right whichever of the two train() was called on
        if training and targets is None:
            raise ValueError("Training needs labels. For inference, call eval() first.")
        if training and self._past_tau is None and any(self._negatives.values()):
            raise RuntimeError(
                f"The sample loss starts after {self._tau} epochs, but the epoch is unknown. Call set_epoch(epoch) at "
                "the start of each, or give Trainer callbacks=[dvqa.trainer_callback()]."
            )

        features, cib = self._positive_pass(batch)
        if targets is None:
            return DVQAOutput(logits=features.scores)
        if self._adapter.generative:
            task = features.output["loss"] if cib is None else features.output["loss"] - cib
        else:
            task = answer_loss(features.scores, targets)
        if not training:
            if task.requires_grad and not torch.compiler.is_compiling():
                task.register_hook(_warn_of_eval_mode)
            return DVQAOutput(loss=task, logits=features.scores)

        terms = {"vqa": task}
        if self.branches is not None:
            terms.update(self.branches(features.question, features.vision, features.joint, targets).losses)
        if any(self._negatives.values()):
            terms.update(self._sample_terms(batch, targets, image_ids, task.new_zeros(())))
        if cib is not None:
            terms["cib"] = cib
        parts = [self._weights.get(name, 1) * term for name, term in terms.items() if name not in self._negatives]
        return DVQAOutput(loss=sum(parts[1:], parts[0]), logits=features.scores, terms=terms)

    @torch.no_grad()
    def detection_weights(self, **batch: Any) -> DetectionWeights:
        """The detection weights `question` (b_q) and `vision` (b_v) of a batch, each [B], computed in evaluation mode.

        Example: `mean_by_group(dvqa.detection_weights(**batch).question, question_types)`.
        """
        if self.branches is None:
            raise ValueError("Detection weights come from the bias branches, and both are off.")
        ignored = ("labels", "targets", "image_ids", *self._adapter.label_keys)
        modes = {module: module.training for module in self.modules()}
        try:
            self.eval()
            features = self._adapter.run(self.model, {key: batch[key] for key in batch if key not in ignored})
            out = self.branches(features.question, features.vision, features.joint)
        finally:
            for module, mode in modes.items():
                module.training = mode
        return DetectionWeights(out.question_weight, out.vision_weight)

    def _take_targets(self, labels: Tensor | None, batch: dict[str, Any]) -> Tensor | None:
        """The answers, which stay in `batch` only if the model needs them: classifiers' own losses are not Eq. 9's."""
        if self._adapter.generative:
            batch["labels"] = labels
            return labels
        others = [batch.pop(key, None) for key in ("targets", *self._adapter.label_keys)]
        given = [value for value in (labels, *others) if value is not None]
        if len(given) > 1:
            raise ValueError("The batch holds the answers twice. Pass either labels or targets.")
        if not given:
            return None
        targets, count = given[0], self._adapter.num_answers
        if targets.dim() == 1 and not targets.is_floating_point():
            return F.one_hot(targets.long(), count)
        if targets.dim() != 2 or targets.shape[1] != count:
            raise ValueError(
                f"labels must be soft targets [B, {count}] or integer answers [B], "
                f"got {targets.dtype} {list(targets.shape)}."
            )
        return targets

    def _positive_pass(self, batch: dict[str, Any]) -> tuple[Features, Tensor | None]:
        """The model's features, and CIB's loss if this very pass computed one that its user does not add."""
        handle = find_handle(self.model)
        before = None if handle is None else handle.output
        features = self._adapter.run(self.model, batch)
        if handle is None or handle.output is before or not handle._add_to_loss:
            return features, None
        return features, handle.output.loss

    def _sample_terms(
        self, batch: dict[str, Any], targets: Tensor, image_ids: Tensor | None, zero: Tensor
    ) -> dict[str, Tensor]:
        # Built before tau too, so that a batch that cannot be re-paired fails on the first step and not hours later.
        mixer = Mixer(self._adapter, batch, image_ids)
        draws = {"negative_image": mixer.image_negative, "negative_question": mixer.question_negative}
        terms = {
            name: self._negative_loss(draws[name](self._generator), targets) if self._past_tau else zero
            for name, on in self._negatives.items()
            if on
        }
        image, question = (terms.get(name, zero) for name in draws)
        return {**terms, "sample": image + self._question_negative_weight * question}

    def _negative_loss(self, negative: Negative, targets: Tensor) -> Tensor:
        # The pass runs even if no row is valid: asking would synchronise, and ranks must make the same calls.
        with paused(self.model, keep_noise=True):  # or the lack of noise would give a negative away
            scores = self._adapter.run(self.model, negative.batch).scores
        if not self._adapter.generative:
            return sample_loss(scores, targets, negative.valid)
        return sequence_sample_loss(scores, self._adapter.answer_labels(negative.batch), negative.valid)


def _branches(
    model: nn.Module, adapter: Adapter, question: bool, vision: bool, temperature: float
) -> BiasBranches | None:
    if not (question or vision):
        return None
    question_dim, vision_dim = adapter.branch_dims or (adapter.text_dim, adapter.visual_dim)
    with torch.random.fork_rng(devices=[]):  # runs with and without branches then shuffle alike under one seed
        branches = BiasBranches(
            question_dim=question_dim if question else None,
            vision_dim=vision_dim if vision else None,
            joint_dim=adapter.joint_dim,
            num_answers=adapter.num_answers,
            temperature=temperature,
        )
    weight = next(p for p in model.parameters() if p.is_floating_point())
    return branches.to(weight.device, torch.promote_types(weight.dtype, torch.float32))


def _copy_tied_weights(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    """safetensors refuses two names for one tensor, and transformers unties only its own classes before saving."""
    once = {name for name, _ in module.named_parameters()}
    for name, _ in module.named_parameters(remove_duplicate=False):
        if name not in once and prefix + name in state:
            state[prefix + name] = state[prefix + name].clone()


def _warn_of_eval_mode(grad: Tensor) -> None:
    warnings.warn(
        "backward() ran in evaluation mode, where D-VQA is off. from_pretrained leaves a model in that mode: "
        "call train().",
        stacklevel=2,
    )
