"""`cibext train`: a backbone, CIB and D-VQA put together and handed to transformers' Trainer."""

import hashlib
import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from transformers import ProgressCallback, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_callback import PrinterCallback

from cibext._trainers import MeanLog
from cibext.backbones import attach, find_handle
from cibext.backbones.families import CLASSIFIERS
from cibext.dvqa import DVQA
from cibext.nn import param_groups
from cibext.vqa import models
from cibext.vqa.batches import Batcher, answer_vocabulary, read_answers, sparse_targets
from cibext.vqa.images import open_images
from cibext.vqa.records import Question, some
from cibext.vqa.rows import read_json
from cibext.vqa.runs import RunFolder

# What decides the weights, besides the data and the model's config.
_SETTINGS = (
    *("model", "cib", "dvqa", "epochs", "batch_size", "accumulate", "lr", "estimator_lr", "warmup_steps", "schedule"),
    *("weight_decay", "max_grad_norm", "max_tokens", "precision", "seed", "network", "grid"),
)
_DVQA_PARTS = ("image_negatives", "question_negatives", "question_branch", "vision_branch")


def train(questions: Sequence[Question], args: Namespace) -> None:
    """Trains into `args.output`, or resumes there. `args.cib` and `args.dvqa` are each None or a dict of options."""
    if bare := [q.question_id for q in questions if not q.answers and q.soft_scores is None]:
        raise ValueError(f"{len(bare):,} questions have no answer to learn from ({some(bare)})")
    run = RunFolder(args.output)
    arguments = _training_arguments(args)
    is_main = arguments.process_index == 0
    base = models.pretrained_config(args.model)
    backbone = models.choose_family(args.backbone, base)
    overrides = read_json(args.config) if args.config else {}
    if not isinstance(overrides, dict):
        raise ValueError(f"{args.config}: expected a JSON object of the model's settings")
    family = CLASSIFIERS[backbone]
    if args.word_vectors and family.word_table is None:
        takers = ", ".join(name for name, other in CLASSIFIERS.items() if other.word_table)
        raise ValueError(f"--word-vectors is for --backbone {takers}")

    with arguments.main_process_first(local=False):
        run.check_usable()
        images = open_images(args, questions, backbone, (args.network, args.grid), cache=run.path)
    dim = None if family.feature_field is None else images[questions[0].image_id].features.shape[1]
    answers = read_answers(args.answers) if args.answers else answer_vocabulary(questions, args.min_answer_count)
    targets = sparse_targets(questions, answers, args.soft_scores == "dvqa")
    if not any(targets):
        raise ValueError("none of the training answers is in the list of --answers")
    tokenizer = models.load_tokenizer(args.tokenizer, args.model, backbone, (q.text or "" for q in questions))
    config = models.make_config(backbone, base, overrides, tokenizer, len(answers), dim)
    batcher = Batcher(
        questions, images, tokenizer, backbone=backbone, config=config, max_tokens=args.max_tokens, targets=targets
    )

    set_seed(args.seed)
    model = models.initial_model(backbone, config, args.model)
    if args.word_vectors:
        found = models.load_word_vectors(model.get_parameter(family.word_table or ""), tokenizer, args.word_vectors)
        _say(arguments, f"vectors for {found:,} of {len(tokenizer):,} words")
    if args.cib is not None:
        attach(model, **args.cib)
    # With its four parts off, DVQA is the soft-target BCE plus whatever CIB adds.
    objective = DVQA(model, **args.dvqa or {"tau": 0, **dict.fromkeys(_DVQA_PARTS, False)})
    _start_at_prior(objective, targets, len(answers))

    settings = {name: getattr(args, name) for name in _SETTINGS}
    settings |= {"processes": arguments.world_size, "from_images": not args.features}
    description = {"backbone": backbone, "config": config, "answers": answers, "settings": settings}
    with arguments.main_process_first(local=False):
        run.claim(description | {"data": _digest(batcher)})
        checkpoint, finished = run.last_checkpoint(), run.weights.exists()
        if is_main:
            run.keep_only(None if finished else checkpoint)
    if finished:
        _say(arguments, f"{run.path} is already trained")
        return
    _say(
        arguments,
        f"{backbone}, {sum(p.numel() for p in model.parameters()):,} parameters, {len(questions):,} questions, "
        f"{len(answers):,} answers ({sum(not row for row in targets):,} questions have none of them)"
        + (f"; resuming from {checkpoint.name}" if checkpoint else ""),
    )

    optimizer = torch.optim.AdamW(
        param_groups(objective.to(arguments.device), lr=args.lr, estimator_lr=args.estimator_lr),
        weight_decay=args.weight_decay,
        fused=arguments.device.type in ("cpu", "cuda"),
    )
    trainer = _Trainer(
        objective,
        arguments,
        data_collator=batcher,
        train_dataset=range(len(questions)),  # type: ignore[arg-type]
        optimizers=(optimizer, None),
        callbacks=[_Checkpoints(run, objective), _Progress()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train(resume_from_checkpoint=str(checkpoint) if checkpoint else None)
    if is_main:
        _finish(run, objective, tokenizer, {"model_type": family.model_type, **config})
    trainer.accelerator.wait_for_everyone()


class _OneDeviceArguments(TrainingArguments):
    @property
    def n_gpu(self) -> int:
        return min(1, super().n_gpu)  # never nn.DataParallel: several GPUs are for torchrun

    @property
    def device(self) -> torch.device:
        """Under torchrun a CPU is "cpu:0", to which transformers 5.17 fails to load a checkpoint's optimiser."""
        device = super().device
        return torch.device("cpu") if device.type == "cpu" else device


def _training_arguments(args: Namespace) -> TrainingArguments:
    arguments = _OneDeviceArguments(
        output_dir=str(args.output),
        num_train_epochs=args.epochs,
        gradient_accumulation_steps=args.accumulate,
        learning_rate=args.lr,
        lr_scheduler_type={"constant": "constant_with_warmup"}.get(args.schedule, args.schedule),
        warmup_steps=args.warmup_steps,
        max_grad_norm=args.max_grad_norm,
        bf16=args.precision == "bf16",
        fp16=args.precision == "fp16",
        seed=args.seed,
        use_cpu=not torch.accelerator.is_available(),
        logging_steps=args.log_steps,
        logging_nan_inf_filter=False,
        save_steps=args.save_steps,
        report_to=args.report_to or "none",
        disable_tqdm=True,  # _Progress takes its place
        dataloader_num_workers=args.workers,
        dataloader_pin_memory=torch.cuda.is_available(),
        remove_unused_columns=False,
        ddp_find_unused_parameters=True,  # most backbones have weights that the answer never reaches
    )
    if args.precision == "fp16" and arguments.device.type == "cpu":
        raise ValueError("--precision fp16 needs a GPU; bf16 works on a CPU")
    parts = arguments.world_size * args.accumulate
    if args.batch_size % parts:
        raise ValueError(f"--batch-size {args.batch_size} is not a multiple of processes times --accumulate, {parts}")
    arguments.per_device_train_batch_size = args.batch_size // parts
    return arguments


def _say(arguments: TrainingArguments, message: str) -> None:
    if arguments.process_index == 0:
        print(message, file=sys.stderr)


@torch.no_grad()
def _start_at_prior(objective: DVQA, targets: Sequence[dict[int, float]], answers: int) -> None:
    """A new head gives every answer probability 1/2. Unlearning that would bend the pretrained encoder and, in
    D-VQA's branches, take up all of the clipped gradient."""
    backbone = (module for name, module in objective.model.named_modules() if not name.startswith("cib."))
    last = [module for module in backbone if isinstance(module, nn.Linear)][-1:]
    biases = [head.bias for head in last if head.out_features == answers and not head.bias.any()]
    if objective.branches is not None:
        biases += [bias for name, bias in objective.branches.named_parameters() if name.endswith("head.bias")]
    totals = [0.5] * answers  # half a vote keeps an unseen answer's log-odds finite
    for row in targets:
        for answer, value in row.items():
            totals[answer] += value
    for bias in biases:
        bias.copy_((torch.tensor(totals) / (len(targets) + 1)).logit())


def _digest(batcher: Batcher) -> str:
    names = batcher.images._index.names
    images = [names[position] for position in batcher.image_positions.tolist()]
    digest = hashlib.sha256(repr((images, batcher.targets)).encode())
    digest.update(batcher.ids[batcher.text_rows].numpy().tobytes())
    return digest.hexdigest()


def _finish(run: RunFolder, objective: DVQA, tokenizer: Any, config: dict[str, Any]) -> None:
    if (handle := find_handle(objective)) is not None:
        handle.remove()
    tokenizer.save_pretrained(run.path)
    run.write_json("config.json", config)
    if objective.branches is not None:
        run.write_weights(run.branches, objective.branches.state_dict())
    run.write_weights(run.weights, objective.model.state_dict())
    run.keep_only(None)


class _Trainer(Trainer):
    """Adds to each log the mean of every loss term since the last one, over all processes."""

    def __init__(self, objective: DVQA, *args: Any, **kwargs: Any) -> None:
        super().__init__(objective, *args, **kwargs)
        self._handle = find_handle(objective)
        self._terms = MeanLog(reduce=lambda means: self.accelerator.reduce(means, "mean"))
        self.callback_handler.callbacks.insert(0, self._terms)

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        output = model(**inputs)
        terms = dict(output["terms"])
        if self._handle is not None:
            terms |= {name: value for name, value in self._handle.output._asdict().items() if name != "loss"}
        self._terms.add(terms)
        return output["loss"]


class _Checkpoints(TrainerCallback):
    """Trainer writes a checkpoint in place, file by file. This marks it whole, and only then deletes the one before."""

    def __init__(self, run: RunFolder, objective: DVQA) -> None:
        self._run, self._objective = run, objective

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._objective.set_epoch(state.epoch or 0)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        control.should_log |= control.should_save  # so that a resumed run's log has no gap
        if control.should_log and not all(p.isfinite().all() for p in self._objective.parameters()):
            raise ValueError(f"the weights became NaN or infinite by step {state.global_step}: lower --lr or --beta")

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.is_world_process_zero:
            self._run.write_json("log.json", [entry for entry in state.log_history if "loss" in entry])

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if torch.distributed.is_initialized():
            torch.distributed.barrier()  # each process writes its own random state
        if state.is_world_process_zero:
            checkpoint = self._run.path / f"checkpoint-{state.global_step}"
            (checkpoint / "whole").touch()
            self._run.keep_only(checkpoint)


class _Progress(ProgressCallback):
    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self.training_bar is not None and "loss" in logs:
            self.training_bar.set_postfix({name: logs[name] for name in ("epoch", "loss")}, refresh=False)
