"""The modules and Trainer runs whose files, as earlier releases wrote them, must keep working. Public names only."""

import os
from unittest import mock

import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

import cibext
from cibext.backbones import adapter_for
from cibext.dvqa import DVQA, UpDn
from python_tests.backbones.families import build


def modules():
    """Each with a batch. Two rows and no dropout, so that no value depends on a random draw."""
    torch.manual_seed(0)
    batch = {"input_ids": torch.randint(8, (2, 4)), "visual_feats": torch.randn(2, 3, 4)}

    def updn(**options):
        model = UpDn(vocab_size=9, num_answers=3, visual_dim=4, hidden_dim=4, word_dim=4, dropout_scale=0)
        if options:
            cibext.attach(model, beta=0.1, hidden_dim=4, **options)
        return model

    dvqa = DVQA(updn(normalize=True), tau=2, sample_weight=2, question_negative_weight=0.5)
    dvqa.set_epoch(2)
    tokens = {"t_v": torch.randn(3, 4, 4), "t_l": torch.randn(3, 2, 4)}
    inputs = {"x_v": torch.randn(3, 4, 4), "x_l": torch.randn(3, 2, 4)}
    return {
        "updn": (updn(), batch),
        "attached": (updn(lower="mine"), batch),
        "dvqa": (dvqa, batch | {"labels": torch.rand(2, 3)}),
        "loss": (cibext.CIBLoss(4, hidden_dim=5, score_cap=2.0, density="learned"), tokens | inputs),
    }


def values(module, batch):
    """Its outputs and gradients."""
    output = module(**batch)
    found = dict(output["terms"], loss=output["loss"]) if isinstance(module, DVQA) else output._asdict()
    if isinstance(module, UpDn) and (handle := cibext.backbones.find_handle(module)):
        found |= handle.output._asdict()
    sum(value.square().sum() for value in found.values()).backward()
    found |= {name: weight.grad for name, weight in module.named_parameters() if weight.grad is not None}
    return {name: value.detach() for name, value in found.items()}


def prepared(folder):
    """A model whose loss a Trainer has taken over, with its batch."""
    model, batch = modules()["attached"]
    args = TrainingArguments(str(folder), report_to=[], use_cpu=True)
    cibext.backbones.prepare_trainer(Trainer(model, args))
    return model, batch


def adapters():
    """Apart from their models, whose pickles would tie the test to one version of transformers."""
    families = ("lxmert", "visualbert", "vilt", "blip", "uniter", "vilbert", "vlbert", "llava")
    return {family: adapter_for(build(family)[0]) for family in families}


AUTO = dict.fromkeys(["train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"], "auto")
RUNS = {
    "whole": {"lora": False},
    "lora": {},
    "8-bit": {"optim": "adamw_8bit", "width": 257},  # a weight of under 4,096 entries keeps 32-bit moments
    "param_groups": {"lora": False, "own": True},
    "own scheduler": {"own": "and scheduler"},
    "another estimator": {"lora": False, "estimator": True},
    "fsdp whole": {"lora": False, "fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}},
    "fsdp whole file": {"lora": False, "fsdp": True, "fsdp_config": {"state_dict_type": "FULL_STATE_DICT"}},
    "fsdp lora": {"fsdp": True, "fsdp_config": {"state_dict_type": "FULL_STATE_DICT"}},
    "fsdp lora shards": {"fsdp": True, "fsdp_config": {"state_dict_type": "SHARDED_STATE_DICT"}},
    "deepspeed": {"lora": False, "deepspeed": AUTO | {"zero_optimization": {"stage": 2}}},
}
RUNS_OF = {
    "efec92a": ["lora"],
    "03054e4": list(RUNS),
    "2b3906f": ["lora", "param_groups", "own scheduler", "another estimator"],
}


def trainer_for(folder, lora=True, own=False, estimator=False, width=4, **options):
    """Four steps with a checkpoint after the second. Every process gets the same batch in every step."""
    model, batch = build("visualbert")
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):  # whatever transformers draws for it
        weight.data = 0.2 * torch.randn(weight.shape, generator=generator) + (weight.dim() == 1)
    for name, weight in model.named_parameters():  # few, so that the files are small
        weight.requires_grad_("visual_projection" in name or "layer.0.attention.self.query" in name)
    if estimator:
        model.other = cibext.nn.CLUB(2, 2, 2)
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["query"], modules_to_save=["visual_projection"]))
    handle = cibext.attach(model, beta=0.1, hidden_dim=width, lower="mine", normalize=True)
    optimizer = scheduler = None
    if own:
        optimizer = torch.optim.AdamW(cibext.param_groups(model, lr=1e-3, estimator_lr=3e-3))
    if own == "and scheduler":
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda step: 1 / (1 + step), lambda step: 0.5**step])
    defaults = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-3, "max_grad_norm": 0.0, "optim": "adamw_torch"}
    defaults |= {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential", "use_cpu": True}
    args = TrainingArguments(str(folder), report_to=[], disable_tqdm=True, **defaults | options)
    rows = [{key: value[i] for key, value in batch.items()} for i in range(4)] * args.world_size
    trainer = Trainer(model, args, train_dataset=rows, optimizers=(optimizer, scheduler))
    trainer.args.remove_unused_columns = False
    cibext.backbones.prepare_trainer(trainer)
    return trainer, handle


LOOPS = {
    "defaults": {"beta": 0.1, "hidden_dim": 4, "critic_embed": False},
    "recipe": {"hidden_dim": 4, "normalize": True, "queue": 4},
}


def decoder():
    model, batch = build("llava")
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.named_parameters()):
        weight.data = 0.2 * torch.randn(weight.shape, generator=generator) + (weight.dim() == 1)
        weight.requires_grad_("projector" in name or "embed_tokens" in name)
    return model, batch


def loop_for(name):
    """A plain loop on a decoder VLM, where the defaults have changed. `step()` returns the terms."""
    model, batch = decoder()
    handle = cibext.attach(model, **LOOPS[name])
    optimizer = torch.optim.AdamW(cibext.param_groups(model, lr=1e-4))

    def step():
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(list(handle.output)).detach()

    return model, handle, optimizer, step


def trained_weights(trainer, handle):
    """The model's and the critic's, whole."""
    found = dict(trainer.model.named_parameters()) | dict(handle.cib.named_parameters("cib"))
    found = {name: weight for name, weight in found.items() if weight.requires_grad}
    return {name: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().clone() for name, p in found.items()}


def as_gpus():
    """accelerate shards only what it takes for GPUs."""
    from accelerate import PartialState
    from accelerate.utils import DistributedType

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    return mock.patch.object(PartialState, "_prepare_backend", lambda *_, **__: ("gloo", DistributedType.MULTI_GPU))
