"""Reading tensors out of a forward pass with module hooks."""

from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _outputs, _torch


class Site(NamedTuple):
    """A place in a model where a tensor can be read: an output or an input of one module.

    Attributes:
        module: The module's name in `model.named_modules()`.
        item: Which of several outputs to read, by position or by key. The default is the first.
        input: Whether to read an argument of the module instead. `item` is then its position or its keyword.
        call: For a module that runs several times in a forward pass, which call to read, counting from 0.
        optional: Whether the site may hold no tensor, as a mask may. The adapter then does not receive it.

    Examples:
        ```python
        Site("encoder.layer.3")
        Site("language_model", "inputs_embeds", input=True)
        ```
    """

    module: str
    item: int | str = 0
    input: bool = False
    call: int | None = None
    optional: bool = False


SECOND_OR_ONLY = -1  # as a `Site.call`: a module may run once for each side, or once for both
Stray = Callable[[Tensor], None]  # gets a site's tensor from a training call that no one was recording


class _Hook:
    """The hook at one site.

    It is an object rather than a closure, so that a deep copy or a pickle of the model gets its own. Checkpointing
    replays it and `generate` may reach it without the root's hooks, so it does nothing unless it is active.
    """

    def __init__(self, site: Site, on_stray: Stray | None) -> None:
        self.site, self.on_stray = site, on_stray
        self.change: Callable[[], Tensor] | None = None  # makes the tensor that the model goes on with
        self.reset(active=False)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "value": None, "active": False}  # a pass that failed leaves a tensor inside its graph

    def reset(self, active: bool) -> None:
        self.active = active
        self.value: Any = None
        self.calls = 0
        self.version: int | None = None
        self.grad_enabled = True

    def on_input(self, module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        by_name = isinstance(self.site.item, str)
        return (args, self._pass(module, kwargs)) if by_name else (self._pass(module, args), kwargs)

    def on_output(self, module: nn.Module, args: tuple, output: Any) -> Any:
        return self._pass(module, output)

    def _pass(self, module: nn.Module, value: Any) -> Any:
        if self.active:
            self.calls += 1
            if self.site.call not in (None, SECOND_OR_ONLY, self.calls - 1):
                return value
            self._keep(value)
            if self.change is not None and isinstance(self.value, Tensor):
                return _outputs.swap(value, self.value, self.change())
        elif torch.compiler.is_compiling() or self.site.optional:
            return value
        elif not _torch.in_backward():
            tensor = _pick(value, self.site.item)
            if self.on_stray is not None and module.training and isinstance(tensor, Tensor) and torch.is_grad_enabled():
                self.on_stray(tensor)
        elif self.change is not None:
            raise RuntimeError(
                f"The tap at '{self.site.module}' lies inside a checkpointed layer, which backward would run again "
                "without its noise. With noise_std, tap a module outside that layer."
            )
        return value

    def _keep(self, value: Any) -> None:
        self.value = value = _pick(value, self.site.item)
        self.grad_enabled = torch.is_grad_enabled()
        if not torch.compiler.is_compiling() and isinstance(value, Tensor) and not value.is_inference():
            self.version = _torch.version(value)

    @property
    def is_absent(self) -> bool:
        return self.site.optional and not isinstance(self.value, Tensor)

    def read(self, need_grad: bool) -> Tensor:
        where = f"The tap at '{self.site.module}'"
        if self.calls == 0:
            raise RuntimeError(
                f"{where} did not fire in this forward pass. Either the model does not call that module, or it was "
                "replaced after attach(): attach last, after get_peft_model and any other change to the modules."
            )
        if self.calls > {None: 1, SECOND_OR_ONLY: 2}.get(self.site.call, self.calls):
            raise RuntimeError(
                f"{where} fired {self.calls} times in one forward pass. Name a module that runs once, or pick a call "
                f"with Site({self.site.module!r}, call=0)."
            )
        if self.calls <= (self.site.call or 0):
            raise RuntimeError(f"{where} has no call {self.site.call}: it fired {self.calls} times, counted from 0.")
        if not isinstance(self.value, Tensor):
            raise TypeError(f"{where} gave {type(self.value).__name__} for item {self.site.item!r}, not a tensor.")
        if need_grad and not self.grad_enabled:
            raise RuntimeError(
                f"{where} is detached: it ran under torch.no_grad() or inside a re-entrant checkpoint, so its gradient "
                "would be lost. Use use_reentrant=False, or tap a module outside that region."
            )
        version = None if torch.compiler.is_compiling() else self.version
        if version is not None and version != _torch.version(self.value):
            raise RuntimeError(f"{where} was overwritten by an in-place operation. Tap the module after it.")
        return self.value


class Hooks:
    """Hooks on named sites, which record only between `start` and `stop`."""

    def __init__(
        self,
        model: nn.Module,
        sites: Mapping[str, Site],
        changes: Mapping[str, Callable[[], Tensor]] | None = None,
        on_stray: Stray | None = None,
    ) -> None:
        changes = changes or {}
        # A site that changes its tensor goes last, so that it can read the others on its module.
        hooks = {sites[name]: _Hook(sites[name], on_stray) for name in sorted(sites, key=changes.__contains__)}
        for name, change in changes.items():
            hooks[sites[name]].change = change
        modules = {site: submodule(model, site.module) for site in hooks}  # fail before any hook is placed
        self._hooks = {name: hooks[site] for name, site in sites.items()}
        self._placed = [
            modules[site].register_forward_pre_hook(hook.on_input, with_kwargs=True)
            if site.input
            else modules[site].register_forward_hook(hook.on_output)
            for site, hook in hooks.items()
        ]

    def start(self) -> None:
        for hook in self._hooks.values():
            hook.reset(active=True)

    def read(self, need_grad: bool, optional: Container[str] = ()) -> dict[str, Tensor]:
        hooks = {name: hook for name, hook in self._hooks.items() if hook.calls or name not in optional}
        return {name: hook.read(need_grad) for name, hook in hooks.items() if not hook.is_absent}

    def so_far(self) -> dict[str, Tensor]:
        return {name: hook.value for name, hook in self._hooks.items() if hook.calls and not hook.is_absent}

    def stop(self) -> None:
        for hook in self._hooks.values():
            hook.reset(active=False)

    def remove(self) -> None:
        self.stop()
        for hook in self._placed:
            hook.remove()


@contextmanager
def watching(model: nn.Module, sites: Mapping[str, Site]) -> Iterator[Hooks]:
    """Hooks that record, and exist, only in this context."""
    hooks = Hooks(_torch.unwrap(model), sites)
    try:
        hooks.start()
        yield hooks
    finally:
        hooks.remove()


@contextmanager
def recording(model: nn.Module, sites: Mapping[str, Site]) -> Iterator[dict[str, Any]]:
    """A dict that gains what each site first has with gradients on. A site that never has anything stays out of it."""
    found: dict[str, Any] = {}

    def keep(name: str, value: Any) -> None:
        value = _pick(value, sites[name].item)
        if value is not None and torch.is_grad_enabled():
            found.setdefault(name, value)

    def hook(name: str, site: Site) -> Any:
        module = submodule(_torch.unwrap(model), site.module)
        if not site.input:
            return module.register_forward_hook(lambda _, args, output: keep(name, output))
        by_name = isinstance(site.item, str)
        return module.register_forward_pre_hook(lambda _, a, k: keep(name, k if by_name else a), with_kwargs=True)

    hooks = [hook(name, site) for name, site in sites.items()]
    try:
        yield found
    finally:
        for each in hooks:
            each.remove()


def _pick(value: Any, item: int | str) -> Any:
    if isinstance(value, Mapping):
        if isinstance(item, str):
            return value.get(item)
        value = tuple(value.values())
    if not isinstance(value, (tuple, list)):
        return value
    if isinstance(item, str):
        return getattr(value, item, None)
    return value[item] if -len(value) <= item < len(value) else None


def submodule(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError as error:
        raise ValueError(f"{type(model).__name__} has no module '{name}' ({error}); see named_modules().") from None
