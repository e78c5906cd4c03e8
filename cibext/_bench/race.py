"""Times forward plus backward of one case for every contender, interleaved, after checking that they agree."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from cibext import ops
from cibext._bench import machine
from cibext._bench.baselines import Eager, Literal
from cibext._bench.cases import CRITICS, LOSSES, Case
from cibext.ops import _trial

BASELINES = ("literal", "eager", "compile")
OUT_OF_MEMORY = "out of memory"
_BURST_SECONDS, _MOST_GPU_CALLS = 0.03, 15
Step = Callable[[], Sequence[Tensor]]


class _NotCompiledError(Exception):
    """The compiler has skipped a function, as it does with bfloat16 before Ampere."""


def leaves(arguments: dict[str, Any]) -> list[Tensor]:
    tensors = [x for x in arguments.values() if isinstance(x, Tensor) and x.requires_grad]
    module = arguments.get("module")
    has_own_weights = module is not None and getattr(module, "fitter", None) is None
    return tensors + (list(arguments["module"].parameters()) if has_own_weights else [])


def make_step(function: Callable[..., Tensor], arguments: dict[str, Any], optimiser: Any = None) -> Step:
    """A call that returns the value and every gradient, except those that it hands to `optimiser`."""
    inputs = leaves(arguments)
    upstream: list[Tensor] = []
    some_unused = "module" in arguments and (len(inputs[0]) == 1 or getattr(arguments["module"], "detach_text", False))
    weights = [] if optimiser is None else optimiser.param_groups[0]["params"]

    def step() -> Sequence[Tensor]:
        value = function(**arguments)
        if not upstream:
            upstream.append(torch.linspace(1, 2, value.numel()).view(value.shape).to(value))
        grads = torch.autograd.grad(value, inputs + weights, upstream, materialize_grads=some_unused)
        if weights:
            for weight, grad in zip(weights, grads[len(inputs) :], strict=True):
                weight.grad = grad
            optimiser.step()
        return value.detach(), *grads[: len(inputs)]

    return step


def _steps(name: str, function: Callable[..., Tensor], batches: list[dict[str, Any]]) -> Step:
    """A baseline fits the critic with torch's fused Adam, on a gradient that has the factor beta."""
    module, optimiser = batches[0].get("module"), None
    if name != "cibext" and module is not None and module.fitter is not None and (weights := [*module.parameters()]):
        options = {"eps": 1e-8 * module.beta, "fused": True, "capturable": weights[0].is_cuda}
        optimiser = torch.optim.Adam(weights, module.fitter.rate, **options)
    steps = [make_step(function, batch, optimiser) for batch in batches]
    turns = itertools.cycle(steps)
    return steps[0] if len(steps) == 1 else lambda: next(turns)()


def difference(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest relative error of any tensor; NaN if any is."""
    return _trial.errors(results, expected, len(expected) - 1).max().item()


def ours(op: str) -> Callable[..., Tensor]:
    def loss(module: Any, t_v: Tensor, t_l: Tensor, mask_v: Any, mask_l: Any) -> Tensor:
        if module.density == "learned":
            return module(t_v, t_l, mask_v, mask_l, x_v=t_v, x_l=t_l).loss
        return module(t_v, t_l, mask_v, mask_l).loss

    if op == "decoder":
        return lambda module, sequence, mask_v, mask_l: loss(module, sequence, sequence, mask_v, mask_l)
    return loss if op == "loss" else getattr(ops, op)


def _function(contender: str, case: Case) -> Callable[..., Tensor]:
    op = case.op
    if contender == "cibext":
        return ours(op)
    method = getattr(Literal() if contender == "literal" else Eager(), op)

    def widened(**arguments: Any) -> Tensor:
        if contender == "compile" and not torch.compiler.is_compiling():
            raise _NotCompiledError
        floats = {name: x.float() for name, x in arguments.items() if isinstance(x, Tensor) and x.is_floating_point()}
        return method(**arguments | floats)

    if contender != "compile":
        return method if case.dtype == "float32" else widened
    torch.compiler.reset()
    # At its default of 4, the compiler stores an [N, N, H] tensor in the critic's backward pass, and loses most speed.
    options: Any = {"realize_reads_threshold": 32} if op in (*CRITICS, *LOSSES) else {}
    options["fallback_random"] = case.pairing == "matched"  # the same draws as cibext's
    # By default, the second call compiles again with only the length left open, as in a user's training.
    return torch.compile(widened, fullgraph=True, dynamic=None if case.varying else False, options=options)


def _second_call(step: Step, device: torch.device) -> Sequence[Tensor]:
    """By then a queue has rows, a moving average has moved and the length has changed. Random draws are seeded."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(0)
        step()
        return step()


def _graphed(step: Step) -> Step:
    step()  # the first call copies from the host, which a capture cannot
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    # The graph holds only the addresses of its inputs, and `step` is what keeps them alive.
    def replay(owner: Step = step) -> Sequence[Tensor]:
        graph.replay()
        return results

    return replay


def require_room(case: Case, device: torch.device) -> None:
    if case.memory_needed("cibext") > machine.free_memory(device):
        raise ValueError(f"{case} does not fit in the memory of {device}")


class Race:
    """On a GPU, cibext and the last baseline that runs are also captured as CUDA graphs. TF32 is off for all."""

    @machine.exact_products()
    def __init__(self, case: Case, device: torch.device, baselines: Sequence[str] = BASELINES) -> None:
        self.case, self.device = case, device
        require_room(case, device)
        # In a loss, rounding can flip a ReLU whose input is within 1e-7 of 0, and one flip on a true pair moves the
        # critic's gradients by 1e-3 or more. That is a matter of the draw, so only a fault shows on all three.
        draws = 3 if case.op in LOSSES else 1
        for seed in range(draws):
            try:
                self._enter_all(baselines, seed)
                break
            except ArithmeticError:
                if seed == draws - 1:
                    raise
        self._samples: dict[str, list[float]] = {name: [] for name in self.steps}
        self._calls = {name: int(_BURST_SECONDS / machine.seconds(x, device)) or 1 for name, x in self.steps.items()}

    def _enter_all(self, baselines: Sequence[str], seed: int) -> None:
        case, device = self.case, self.device
        self.steps: dict[str, Step] = {}
        self.results: dict[str, Any] = {}
        batches, expected = case.batches(device, seed), None
        has_state, functions = case.op in LOSSES and (case.queue or case.fitted or case.lower == "mine"), {}

        def enter(name: str, step: Step, called: bool = False) -> None:
            nonlocal expected
            results = step() if called else _second_call(step, device)
            expected = expected or results
            # The baselines cancel in float32; half-precision gradients round differently.
            if not (error := difference(results, expected)) <= (1e-3 if case.dtype == "float32" else 1e-2):
                raise ArithmeticError(f"{case}: {name} and cibext differ by {error:.2g}")
            del results
            for _ in batches[1:]:
                step()
            self.steps[name] = step
            self.results[name] = {"peak_bytes": None if "+" in name else machine.peak_memory(step, device)}

        for name in ("cibext", *baselines):
            if name == "literal" and not case.as_published:
                continue
            if name != "cibext" and case.memory_needed(name) > 0.8 * machine.free_memory(device):
                self.results[name] = OUT_OF_MEMORY
                continue
            function, own = _function(name, case), {"module": case.module().to(device)} if has_state else {}
            try:
                enter(name, _steps(name, function, [batch | own for batch in batches]))
                functions[name] = function
            except _NotCompiledError:
                self.results[name] = "not run"
        if device.type != "cuda" or case.varying or case.pairing == "matched":
            return  # a graph has one length, and draws other random numbers
        for name in dict.fromkeys(["cibext", list(functions)[-1]]):
            if 2 * case.memory_needed(name) < machine.free_memory(device):  # a graph keeps its memory
                arguments = case.arguments(device, seed)
                enter(f"{name}+graph", _graphed(_steps(name, functions[name], [arguments])), called=True)

    @machine.exact_products()
    def round(self) -> None:
        """A short burst of calls by each contender, cibext last. Untimed calls first restore a CPU's caches."""
        for name, step in reversed(self.steps.items()):
            calls, samples = self._calls[name], self._samples[name]
            if self.device.type == "cuda":
                samples.append(machine.cold_seconds(step, self.device, min(calls, _MOST_GPU_CALLS), "+" in name))
                continue
            if calls > 1:
                machine.seconds(step, self.device, 1 + calls // 8)
            samples.append(machine.settled_seconds(step, self.device, calls))

    def report(self, ceilings: dict[str, float]) -> dict[str, Any]:
        """Seconds per call: the median and quartiles over the rounds so far, and the floor that `ceilings` set."""
        for name, samples in self._samples.items():
            quartiles = (float(f"{torch.tensor(samples).quantile(share):.4g}") for share in (0.25, 0.5, 0.75))
            self.results[name] |= dict(zip(("q1", "median", "q3"), quartiles, strict=True))
        moving = self.case.bytes_moved / ceilings["bytes_per_second"]
        floor = max(moving, self.case.operations / ceilings["operations_per_second"])
        return {"case": asdict(self.case), "floor": float(f"{floor:.4g}"), "contenders": self.results}
