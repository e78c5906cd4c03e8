"""Algorithm 1 of the D-VQA supplement: whole, as a module around the base model, or its sample loss in a Trainer."""

import warnings
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _checks, _torch
from .._adapters import Adapter, adapter_for
from .._formats import version_state
from .._layers import evaluating
from .._regulariser import find_handle
from .._torch import unwrap
from ._branches import BiasBranches
from ._known import KnownAnswers, take_targets
from ._losses import answer_loss
from ._sample import BATCH_KEYS, SampleLoss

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
    """Wrap `model` to train it with D-VQA. The model stays unchanged, as `.model`, and is all that inference needs.

    D-VQA adds two things to the task loss. The *bias branches* (see `BiasBranches`) learn what can be answered from the
    question alone or the image alone. The *sample loss* penalises the probability of the right answer on *negatives*,
    which are pairs whose image or question was swapped for that of another sample in the batch.

    In training mode the output has `logits`, `terms` (each part of the loss, by name) and `loss`:

    ```text
    loss   = vqa + question + vision + debiased + contrastive_weight·contrastive + sample_weight·sample + cib
    sample = negative_image + question_negative_weight·negative_question
    ```

    `vqa` is the task loss, and the next four terms come from the branches. `sample` is 0 until the epoch given to
    `set_epoch` reaches `tau`. `cib` is present after `cibext.attach`, unless `add_to_loss=False`. In evaluation mode
    only the base model runs, and `loss` is the `vqa` term.

    A generative model has no branches. Its sample loss is the likelihood of the whole answer, which goes beyond the
    paper. To train one under a Trainer, use `add_sample_loss` instead of this class.

    Before `tau`, only the first batch is checked for whether negatives can be built from it. After `tau`, D-VQA adds
    one host synchronisation to each step of a decoder VLM, and none for other models.

    Args:
        model: A question-answering model that `cibext.attach` supports, or any other if you pass `adapter`.
        tau: The number of epochs before the sample loss starts. The paper uses 12 of 25 for UpDn, and 6 of 10 for
            LXMERT.
        image_negatives: Whether the sample loss includes pairs with a swapped image. This and the next three arguments
            are the four components in Table 1 of the paper's supplement.
        question_negatives: Whether the sample loss includes pairs with a swapped question.
        question_branch: Whether to use the branch that reads only the question. It is on by default for a classifier.
        vision_branch: Whether to use the branch that reads only the image. It is on by default for a classifier.
        sample_weight: The weight of the sample loss. For a classifier, the default is the paper's 3. For a generative
            model it is 1/T, where T is the mean number of supervised tokens per sample, and a sample without a negative
            counts as 0. A larger weight w can hold a right answer's likelihood down to 1/(w·T), and you get a warning
            if that is below ½.
        question_negative_weight: The weight of the swapped-question term within the sample loss.
        contrastive_weight: The weight of the branches' contrastive loss.
        temperature: The temperature of the contrastive loss.
        generator: The random generator that draws the negatives. The default is torch's global one, which a Trainer
            restores when it resumes.
        adapter: Says where the model's features and inputs are. The default is `adapter_for(model)`.
        detach_joint: If True, the contrastive loss trains only the branches, as in the authors' code for LXMERT.
        known_answers: If given, a sample is never paired with an image or a question that has the same answer somewhere
            in the training set.
        hinge: If True, a negative is penalised only by how far its probability exceeds that of the original pair, which
            gets no gradient from this. For a generative model it takes one more pass over the original pairs.

    Examples:
        >>> from cibext.dvqa import UpDn
        >>> dvqa = DVQA(UpDn(vocab_size=50, num_answers=7, visual_dim=20, hidden_dim=16), tau=12)
        >>> dvqa.set_epoch(12)
        >>> ids, regions = torch.randint(49, (4, 14)), torch.randn(4, 36, 20)
        >>> out = dvqa(input_ids=ids, visual_feats=regions, labels=torch.rand(4, 7))
        >>> out.loss.backward()
        >>> list(out.terms)
        ['vqa', 'question', 'vision', 'debiased', 'contrastive', 'negative_image', 'negative_question', 'sample']
    """

    accepts_loss_kwargs = False  # tells Trainer to divide the loss by the accumulation steps itself

    wraps_model = True  # `attach` goes to the model inside

    def __init__(
        self,
        model: nn.Module,
        *,
        tau: float,
        image_negatives: bool = True,
        question_negatives: bool = True,
        question_branch: bool | None = None,
        vision_branch: bool | None = None,
        sample_weight: float | None = None,
        question_negative_weight: float = 0.7,
        contrastive_weight: float = 1.0,
        temperature: float = 1.0,
        generator: torch.Generator | None = None,
        adapter: Adapter | None = None,
        detach_joint: bool = False,
        known_answers: KnownAnswers | None = None,
        hinge: bool = False,
    ) -> None:
        super().__init__()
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
        self.branches = None
        if question_branch or vision_branch:
            question_dim, vision_dim = adapter.branch_dims or (adapter.text_dim, adapter.visual_dim)
            weight = next(p for p in model.parameters() if p.is_floating_point())
            with torch.random.fork_rng(devices=[]):  # runs with and without branches then shuffle alike under one seed
                self.branches = BiasBranches(
                    question_dim=question_dim if question_branch else None,
                    vision_dim=vision_dim if vision_branch else None,
                    joint_dim=adapter.joint_dim,
                    num_answers=adapter.num_answers,
                    temperature=temperature,
                    detach_joint=detach_joint,
                ).to(weight.device, _checks.result_dtype(weight))
        self._adapter = adapter
        self._sample = SampleLoss(
            adapter,
            tau=tau,
            image_negatives=image_negatives,
            question_negatives=question_negatives,
            sample_weight=sample_weight,
            question_negative_weight=question_negative_weight,
            known_answers=known_answers,
            hinge=hinge,
            generator=generator,
        )
        self._weights = {"contrastive": _checks.number("contrastive_weight", contrastive_weight, allow_zero=True)}
        version_state(self)
        self.register_state_dict_post_hook(_copy_tied_weights)

    def __getattr__(self, name: str) -> Any:
        if name == "config":
            raise AttributeError(
                "DVQA has no config, which TRL's trainers need. Give them the model itself, and then call "
                "cibext.dvqa.add_sample_loss(trainer, tau=...)."
            )
        return super().__getattr__(name)

    def set_epoch(self, epoch: float) -> None:
        """Set the number of completed epochs, 0 during the first. Call it as each epoch starts, also after resuming."""
        self._sample.set_epoch(epoch)

    def trainer_callback(self) -> "TrainerCallback":
        """Return a callback for transformers' `Trainer` that calls `set_epoch` and logs each term as `dvqa/<name>`.

        Examples:
            ```python
            args = TrainingArguments(remove_unused_columns=False)
            trainer = Trainer(dvqa, args, train_dataset=data, callbacks=[dvqa.trainer_callback()])
            ```
        """
        from ._term import DVQACallback  # transformers is slow to load

        return DVQACallback(self)

    def forward(self, *, labels: Tensor | None = None, image_ids: Tensor | None = None, **batch: Any) -> DVQAOutput:
        """Run one batch. The output has `logits`, plus `loss` if there are labels, and `terms` in training mode.

        Args:
            labels: For a classifier over A answers, soft targets `[B, A]` or answer indices `[B]`, which you may also
                pass as `targets`. Its `logits` are `[B, A]`. For a generative model, the usual token labels.
            image_ids: Optional integers, `[B]`, that are equal for samples with the same image. Without them, images
                are compared by content.
            **batch: The model's own keyword arguments. It may also hold `question_ids`, `[B]`, which identify questions
                in the same way, and for a classifier `candidates`, `[B, A]`, whose nonzero entries are the answers to
                which the sample loss restricts its softmax.
        """
        if _torch.is_replica(self):
            raise RuntimeError("nn.DataParallel's threads would share D-VQA's hooks. Use DDP (torchrun) instead.")
        given = {key: batch.pop(key, None) for key in BATCH_KEYS} | {"image_ids": image_ids}
        batch["labels"] = labels
        targets, sample = take_targets(self._adapter, batch), self._sample
        training = self.model.training  # the base model's flag is right whichever of the two train() was called on
        if training and targets is None:
            raise ValueError("Training needs labels. For inference, call eval() first.")
        if training and sample.started is None and sample.sides:
            raise RuntimeError(
                f"The sample loss starts after {sample.tau:g} epochs, but the epoch is unknown. Call set_epoch(epoch) "
                "at the start of each, or give Trainer callbacks=[dvqa.trainer_callback()]."
            )

        handle = find_handle(self.model)
        before = None if handle is None else handle.output
        with sample.true_pass(self.model, training) as encoded:
            features = self._adapter.run(self.model, batch)
        if targets is None:
            return DVQAOutput(logits=features.scores)
        # CIB's loss counts if this very pass computed one that its user does not add.
        cib = handle.output.loss if handle is not None and handle.output is not before and handle.add_to_loss else None
        task = features.output["loss"] if self._adapter.generative else answer_loss(features.scores, targets)
        if self._adapter.generative and cib is not None:  # the model's own loss holds it
            task = task - cib.to(task.device)
        if not training:
            if task.requires_grad and not torch.compiler.is_compiling():
                task.register_hook(_warn_of_eval_mode)
            return DVQAOutput(loss=task, logits=features.scores)

        terms = {"vqa": task}
        if self.branches is not None:
            terms.update(self.branches(features.question, features.vision, features.joint, targets).losses)
        parts = [self._weights.get(name, 1) * term for name, term in terms.items()]
        if sample.sides:
            weighted, unweighted = sample(self.model, batch, given, targets, encoded, features.scores)
            terms.update(unweighted)
            parts.append(weighted)
        if cib is not None:
            terms["cib"] = cib
            parts.append(cib)
        parts = [part.to(task.device) for part in parts]  # the model may be spread over devices
        return DVQAOutput(loss=sum(parts[1:], parts[0]), logits=features.scores, terms=terms)

    @torch.no_grad()
    def detection_weights(self, **batch: Any) -> DetectionWeights:
        """Return how much bias the branches detect in each question and each image, computed in evaluation mode.

        The result has the fields `question` and `vision`, which are the paper's `b_q` and `b_v`. Each is `[B]`, with
        values from 0 to 1, or None if that branch is off.

        Examples:
            ```python
            by_type = mean_by_group(dvqa.detection_weights(**batch).question, question_types)
            ```
        """
        if self.branches is None:
            raise ValueError("Detection weights come from the bias branches, and both are off.")
        ignored = ("labels", "targets", *BATCH_KEYS, *self._adapter.label_keys)
        with evaluating(self):
            features = self._adapter.run(self.model, {key: batch[key] for key in batch if key not in ignored})
            out = self.branches(features.question, features.vision, features.joint)
        return DetectionWeights(out.question_weight, out.vision_weight)


def add_sample_loss(
    trainer: Any, *, tau: float, answer_aware: bool = False, adapter: Adapter | None = None, **options: Any
) -> None:
    """Make a `transformers.Trainer`, or a subclass such as TRL's `SFTTrainer`, add D-VQA's sample loss to its loss.

    The sample loss penalises the right answer's likelihood when a sample's image or question is swapped for another's
    from its batch, which must hold at least two.

    The model must be generative: BLIP or a decoder VLM. It is not wrapped or changed, so saving and LoRA work as usual,
    with or without CIB. Each optimiser step adds the weighted sample loss, averaged over that step's batches. Each
    training log gains `dvqa/negative_image`, `dvqa/negative_question` and `dvqa/sample`, none of them multiplied by
    `sample_weight`.

    Args:
        trainer: The Trainer.
        tau: The number of epochs before the sample loss starts.
        answer_aware: If True, a sample is never paired with an image or a question that has the same answer somewhere
            in the training set. This collates the whole training set once, before the first step.
        adapter: As in `DVQA`. If CIB is attached, the default is its adapter.
        **options: `hinge`, `image_negatives`, `question_negatives`, `question_negative_weight`, `known_answers`,
            `generator` and `sample_weight`, as in `DVQA`. Keep the last at its default: a much larger one does harm.

    Examples:
        ```python
        cibext.dvqa.add_sample_loss(trainer, tau=1, answer_aware=True)
        ```
    """
    from .._trainer import link_of  # transformers is slow to load
    from ._term import SampleTerm

    if adapter is None:
        handle = find_handle(trainer.model)
        adapter = adapter_for(trainer.model) if handle is None else handle.adapter
    if not (adapter.generative and adapter.head):
        raise ValueError("add_sample_loss is for generative models. Give the Trainer DVQA(model) for a classifier.")
    loss = SampleLoss(adapter, tau=tau, **options)
    if not loss.sides:
        raise ValueError("With neither kind of negative there is no sample loss.")
    if trainer.args.per_device_train_batch_size < 2:
        raise ValueError("Negatives come from a row's own batch: per_device_train_batch_size must be at least 2.")
    link = link_of(trainer)
    if link.find(SampleTerm) is not None:
        raise RuntimeError("This Trainer already adds the sample loss.")
    if not adapter.counts_tokens:  # or the Trainer would sum the task's loss over the batches, and average ours
        trainer.model_accepts_loss_kwargs = False
    adapter.use_processor(trainer.processing_class)
    link.keep_columns(BATCH_KEYS)
    link.add(SampleTerm(trainer, link, loss, answer_aware))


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
