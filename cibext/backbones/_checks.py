"""First-step checks for set-ups in which the regulariser would silently do nothing."""

import warnings
from collections.abc import Container, Iterable

import torch
from torch import Tensor, nn

from .. import _later
from ._adapter import Tokens

_REMEDY = (
    "Unfreeze the modules before the tap (with LoRA, list the embeddings or the connector in modules_to_save), "
    'or, if the tap is an early one, attach with tap="final".'
)


def _trains_something(tensor: Tensor, but: Container[Tensor] = frozenset()) -> bool:
    """Whether a gradient on `tensor` reaches a parameter.

    `requires_grad` does not tell: transformers sets it on the output of frozen embeddings for checkpointing.
    """
    if torch.compiler.is_compiling():  # there is no autograd graph to walk while tracing
        return tensor.requires_grad
    stack, visited = [tensor.grad_fn], set()
    while stack:
        node = stack.pop()
        if node is None or node in visited:
            continue
        visited.add(node)
        # A re-entrant checkpoint hides its parameters until backward, so it gets the benefit of the doubt.
        leaf = getattr(node, "variable", None)
        if (isinstance(leaf, nn.Parameter) and leaf not in but) or node.name() == "CheckpointFunctionBackward":
            return True
        stack.extend(parent for parent, _ in node.next_functions)
    return isinstance(tensor, nn.Parameter) and tensor.requires_grad


def trained_sides(sequence: Tensor, words: nn.Module) -> tuple[bool, bool]:
    """Whether the image rows and the word rows of a decoder's input reach a parameter."""
    table = set(words.parameters())
    return _trains_something(sequence, but=table), any(p.requires_grad for p in table)


def check_trainable(tokens: Tokens, tap: str, cib: nn.Module) -> tuple[bool, bool]:
    trainable = [p.requires_grad for name, p in cib.named_parameters() if "lora_" not in name]
    if trainable and not any(trainable):
        raise RuntimeError(
            "CIB's critic is frozen, so its bound would never be fitted. Call attach() after get_peft_model() and "
            "after freezing the backbone."
        )
    visual, text = _trains_something(tokens.t_v), _trains_something(tokens.t_l)
    if not (visual or text):
        raise RuntimeError(
            f"The '{tap}' tap reaches no trainable backbone parameter (it is detached, or all before it is frozen), "
            f"so CIB cannot change the model. {_REMEDY}"
        )
    if not (visual and text) and not torch.compiler.is_compiling():
        warnings.warn(
            f"The {'text' if visual else 'visual'} side of the '{tap}' tap reaches no trainable backbone parameter, "
            f"so CIB changes only the other side. {_REMEDY}",
            stacklevel=2,
        )
    return visual, text


@torch.no_grad()
def warn_of_unequal_scales(tokens: Tokens) -> None:
    def rms(t: Tensor, mask: Tensor | None) -> Tensor:
        squares = t.float().square().mean(-1)
        return (squares.mean() if mask is None else squares.where(mask != 0, 0).sum() / (mask != 0).sum()).sqrt()

    def warn() -> None:
        warnings.warn(
            f"The visual tokens have scale {float(visual):.3g} and the text tokens {float(text):.3g}, so the larger "
            "side decides every term of CIB. Attach with normalize=True.",
            stacklevel=2,
        )

    visual, text = rms(tokens.t_v, tokens.mask_v), rms(tokens.t_l, tokens.mask_l)
    _later.unless(~((visual > 10 * text) | (text > 10 * visual)), warn)  # an empty side is NaN, and passes
    _later.settle(wait=True)


def check_attached(tensor: Tensor, module: nn.Module, name: str) -> None:
    if not tensor.requires_grad and any(p.requires_grad for p in module.parameters()):
        raise RuntimeError(f"The tap at '{name}' is detached: the module is trainable, but its output has no gradient.")


def warn_if_left_out(loss: Tensor, tapped: Iterable[Tensor]) -> None:
    """Warn if a backward pass reaches the tapped tensors without having passed through `loss`."""
    state = {"settled": False}

    def on_loss(grad: Tensor) -> None:
        state["settled"] = True

    def on_tap(grad: Tensor) -> None:
        if not state["settled"]:
            state["settled"] = True
            warnings.warn(
                "backward() ran on a loss without CIB's regulariser. Under a Trainer, call "
                "cibext.backbones.prepare_trainer(trainer). Where your own code computes the task loss, add "
                "handle.output.loss to it.",
                stacklevel=2,
            )

    if loss.requires_grad:
        loss.register_hook(on_loss)
        for tensor in tapped:
            if tensor.grad_fn is not None:
                tensor.register_hook(on_tap)


def warn_if_trained_in_eval(loss: Tensor) -> None:
    def on_loss(grad: Tensor) -> None:
        warnings.warn(
            "backward() ran on a model in evaluation mode, where CIB is off. from_pretrained leaves a model in that "
            "mode: call model.train().",
            stacklevel=2,
        )

    if loss.requires_grad:
        loss.register_hook(on_loss)
