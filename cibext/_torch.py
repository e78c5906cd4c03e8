"""Every private name of torch that the package uses. `python_tests/test_torch_internals.py` checks each.

Each is looked up when it is used, so that one which torch renames cannot break `import cibext`.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.nn.modules import module as _module

_C: Any = torch._C

_FUNCTIONS = {
    "below_autograd": "_C._AutoDispatchBelowAutograd",  # a context in which an op skips its autograd kernel
    "any_requires_grad": "_C._any_requires_grad",
    "in_transform": "_C._are_functorch_transforms_active",  # of torch.func
    "any_autocast": "_C._is_any_autocast_enabled",
    "without_autocast": "_C._DisableAutocast",  # a context, cheaper than torch.autocast(enabled=False)
    "assert_async": "_assert_async",
}

IGNORED = -100  # cross_entropy's ignore_index: the label of a position that is not supervised
CHILDREN, BUFFERS, UNSAVED_BUFFERS = "_modules", "_buffers", "_non_persistent_buffers_set"  # in a pickled module
LAST_RATES = "_last_lr"  # in a scheduler's state dict

version = attrgetter("_version")  # of a tensor: it rises with each change in place


def __getattr__(name: str) -> Any:
    if name not in _FUNCTIONS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = found = attrgetter(_FUNCTIONS[name])(torch)
    return found


class AuxiliaryModule(nn.Module):
    """Casting a model around it to half precision leaves it as it is, since its small updates would round away."""

    _may_narrow = False

    def complete_state(self, state: dict[str, Tensor], prefix: str) -> None:
        """Add what a state dict may lack, before it is loaded. A hook would be missing from older pickles."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.complete_state(state_dict, prefix)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def keep_precision(old: Tensor) -> Tensor:
            new = fn(old)
            return old.to(new.device) if new.element_size() < 4 <= old.element_size() else new

        return super()._apply(fn if self._may_narrow else keep_precision, recurse)


def holds(flag: Tensor) -> bool:
    """`bool(flag)` for a tensor on the host. One without a value, as in a tracer, holds."""
    try:
        torch._assert_async(flag)
    except RuntimeError:
        return False
    return True


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def in_whole_backward() -> bool:
    """In a hook: false under `autograd.grad` and `backward(inputs=...)`, which run only a part of the graph."""
    return torch.autograd._is_checkpoint_valid()


def after_backward(action: Callable[[], None]) -> None:
    """In a hook: call `action` as the running backward pass ends."""
    torch.autograd.Variable._execution_engine.queue_callback(action)


def age(node: Any) -> int:
    """Rises with each autograd node that a thread makes."""
    return node._sequence_nr()


def only_vmapping() -> bool:
    """Inside `torch.vmap`, and no other transform of torch.func."""
    return all(each.key() == _C._functorch.TransformType.Vmap for each in _C._functorch.get_interpreter_stack() or ())


def is_batched(x: Any) -> bool:
    """Whether `x` stands for several gradients, as under `autograd.grad(is_grads_batched=True)`."""
    return isinstance(x, Tensor) and not is_compiling() and _C._functorch.is_legacy_batchedtensor(x)


def also_while_tracing(function: Callable[..., None]) -> Callable[..., None]:
    """The compiler calls it as it traces, and leaves it out of the graph. Unlike torch's, this loads no compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Under torch.func or forward-mode differentiation, whose functions must be pure."""
    return _C._are_functorch_transforms_active() or in_forward_mode()


def is_unobserved() -> bool:
    """Whether no compiler, tracer, mode or transform is waiting to see the next op."""
    return not (
        is_compiling()
        or _C._len_torch_dispatch_stack()
        or _C._is_torch_function_mode_enabled()
        or _C._are_functorch_transforms_active()
        or _C._is_tracing()
        or forward_ad._current_level >= 0
    )


def is_compiled() -> bool:
    """While `torch.compile` traces. Export must see what the compiler may leave opaque."""
    return is_compiling() and not torch.compiler._is_exporting_flag  # torch 2.11 traces `is_exporting()` as True


def is_plain(x: Tensor) -> bool:
    """Whether `x` holds its values, and nothing is recording or transforming the ops on it."""
    if is_compiling() or type(x) is not Tensor or x.is_meta or is_transformed() or _C._is_tracing():
        return False
    keys = _C._TorchDispatchModeKey
    return not (
        _C._len_torch_dispatch_stack() and (_C._get_dispatch_mode(keys.PROXY) or _C._get_dispatch_mode(keys.FAKE))
    )


@contextmanager
def own_graph() -> Iterator[None]:
    """Autograd, also inside an op or a backward pass, unseen by autocast and by activation checkpointing."""
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.inference_mode(False), torch.enable_grad(), _C._DisableAutocast(), hooks:
        yield


@contextmanager
def exact_products() -> Iterator[None]:
    """Switches TF32 off. NVIDIA's images switch it on, and it puts the critic's layers 4e-4 out."""
    # torch has an overall setting and one for each back end, and refuses to read the first if they disagree.
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    own = [backend.fp32_precision for backend in backends]
    try:
        overall = torch.get_float32_matmul_precision()
    except RuntimeError:
        overall = "highest"
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, own, strict=True):
            backend.fp32_precision = precision


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its preparations for torch.func, which cost as much as a small kernel."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def cuda_stream(device_index: int) -> int:
    """The address of torch's current stream, without the making of a Stream object."""
    return _C._cuda_getCurrentRawStream(device_index)


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, without a derivative."""
    return torch.ops.mkldnn._linear_pointwise.default(rows, weight, bias, "none", [], "")


def children(module: nn.Module) -> dict[str, Any]:
    """Looking one up here is cheaper than as an attribute."""
    return module._modules


def parameters(module: nn.Module) -> dict[str, Any]:
    """The module's own parameters, likewise."""
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def has_global_hooks() -> bool:
    return bool(
        _module._global_forward_pre_hooks
        or _module._global_forward_hooks
        or _module._global_backward_pre_hooks
        or _module._global_backward_hooks
    )


def is_untouched(module: nn.Module, kind: type) -> bool:
    """Whether `module` is a `kind` with no hook or replaced forward of its own."""
    return type(module) is kind and not (
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
        or "forward" in module.__dict__
    )


def is_plain_linear(module: nn.Module) -> bool:
    """Whether calling it is `F.linear` with its `weight` and `bias`, which a parametrisation may compute."""
    return type(module).forward is nn.Linear.forward and is_untouched(module, type(module))


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside a wrapper that `torch.compile` made, or else `module`."""
    return children(module).get("_orig_mod", module)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside any `torch.compile`, data-parallel and PEFT wrappers."""
    while True:
        if (inner := uncompiled(model)) is not model:
            model = inner
        elif isinstance(model, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
            model = model.module
        elif hasattr(type(model), "get_base_model"):
            model = model.get_base_model()  # type: ignore[operator]
        else:
            return model


def virtual_tokens(model: nn.Module) -> int:
    """How many rows PEFT's prompt tuning or P-tuning puts before each sequence. Prefix tuning adds none."""
    config = getattr(uncompiled(model), "active_peft_config", None)
    if config is None or not config.is_prompt_learning or config.peft_type in ("PREFIX_TUNING", "CARTRIDGE"):
        return 0
    return config.num_virtual_tokens


def is_replica(module: nn.Module) -> bool:
    """Whether nn.DataParallel made it."""
    return getattr(module, "_is_replica", False)


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules
