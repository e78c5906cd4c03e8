"""What the Trainer tests share."""

import torch
from transformers import TrainerCallback

import cibext

from ..backbones.families import build
from ..backbones.test_stacks import lora
from ..backbones.test_trainer import trainer_for


def with_lora(connector=True):
    model, batch = build("idefics3")
    return lora(model, modules_to_save=["connector"] if connector else None), batch


def prepared(model, batch, folder, attach=None, **options):
    trainer = trainer_for(model, batch, folder, **options)
    return trainer, cibext.attach(trainer, **{"beta": 1e-2, "hidden_dim": 8} | (attach or {}))


def snapshot(module):
    return {name: value.clone() for name, value in module.state_dict().items()}


class Call(TrainerCallback):
    """`Call(on_step_end=function)` calls it with the number of steps taken."""

    def __init__(self, **events):
        for event, function in events.items():
            setattr(
                self, event, lambda args, state, control, function=function, **_: function(state.global_step) and None
            )


class _Offloaded(torch.autograd.Function):
    """Checkpointing of the kind that Unsloth has: no weight is in the graph, and backward starts a pass of its own."""

    @staticmethod
    def forward(ctx, layer, states, *rest):
        ctx.layer, ctx.states, ctx.rest = layer, states.cpu(), rest
        ctx.autocast = torch.autocast("cpu", enabled=torch.is_autocast_enabled("cpu"))
        return layer(states, *rest)

    @staticmethod
    def backward(ctx, grad):
        states = ctx.states.detach().requires_grad_()
        with torch.enable_grad(), ctx.autocast:
            output = ctx.layer(states, *ctx.rest)
        torch.autograd.backward(output, grad)
        return None, states.grad, *[None] * len(ctx.rest)


def enable_checkpointing(model, kind):
    """`kind` is "none", "non-reentrant", "reentrant" or "offloaded"."""
    if kind == "none":
        return
    enable = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
    enable({"use_reentrant": kind != "non-reentrant"})
    model.enable_input_require_grads()
    if kind == "offloaded":
        holders = [(m, name) for m in model.modules() for name in vars(m) if name.endswith("checkpointing_func")]
        assert holders
        for module, name in holders:
            setattr(module, name, _Offloaded.apply)
