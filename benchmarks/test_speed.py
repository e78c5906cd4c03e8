"""The measurements. They fail if the contenders disagree, never on speed: `targets.py` compares with the targets."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pytest
import torch

import cibext
from benchmarks.suite import CASES, HOST_CASES, MEMORY_BOUND
from benchmarks.targets import device_time
from cibext._bench import machine
from cibext._bench.cases import Case
from cibext._bench.race import Race, make_step


def test_host_cost(benchmark: Any, results: dict[str, Any], device: torch.device) -> None:
    """Forward plus backward on tiny tensors, which times only the host, beside eager PyTorch and one built-in op."""
    ours = {"torch.sum": make_step(lambda x: x.sum(), {"x": torch.ones(2, device=device, requires_grad=True)})}
    eager = {}
    for case in HOST_CASES:
        steps = Race(case, device, ["eager"]).steps
        ours[case.op], eager[case.op] = steps["cibext"], steps["eager"]
    benchmark(ours["club"])
    rounds = [[machine.seconds(step, device, 50) for step in (*ours.values(), *eager.values())] for _ in range(60)]
    medians = iter(np.median(rounds, 0).round(7).tolist())
    results["host_seconds"] = {name: next(medians) for name in ours}
    results["eager_host_seconds"] = {name: next(medians) for name in eager}


@pytest.mark.parametrize("case", CASES, ids=str)
def test_warm_up(device: torch.device, case: Case) -> None:
    """Fills the compiler's cache. It times nothing, so several processes can share the cases."""
    Race(case, device, ["compile"])


@pytest.mark.parametrize("case", CASES, ids=str)
def test_op(benchmark: Any, results: dict[str, Any], device: torch.device, case: Case) -> None:
    race = Race(case, device)
    slow = machine.seconds(race.round, device) > 1
    # pytest-benchmark times cibext; between its rounds, every contender has a turn.
    timed = partial(machine.seconds, race.steps["cibext"], device)
    benchmark.pedantic(timed, setup=race.round, rounds=5 if slow else 9 if device.type == "cuda" else 20)
    benchmark.extra_info.update(race.report(results["machine"]))
    results["results"].append(race.report(results["machine"]))


@pytest.mark.parametrize("case", MEMORY_BOUND, ids=str)
def test_bfloat16_against_float32(benchmark: Any, results: dict[str, Any], device: torch.device, case: Case) -> None:
    """In alternating bursts. Two rows of the table are timed minutes apart, so their ratio shows the machine's load."""
    half, single = (Race(replace(case, dtype=dtype), device, []) for dtype in ("bfloat16", "float32"))
    benchmark.pedantic(half.round, setup=single.round, rounds=9 if device.type == "cuda" else 30)
    ratio = device_time(half.report(results["machine"])) / device_time(single.report(results["machine"]))
    results.setdefault("bfloat16_over_float32", {})[f"{case.op} {case.shape}"] = round(ratio, 3)


def test_share_of_an_lxmert_step(benchmark: Any, results: dict[str, Any], device: torch.device) -> None:
    """A full-size LXMERT at the paper's shape. A difference of two step times would be all noise, so the regulariser
    is timed alone, with its own optimiser step, straight after each plain step, while the caches are cold."""
    from transformers import LxmertConfig, LxmertForQuestionAnswering

    case = Case("loss")
    model = LxmertForQuestionAnswering(LxmertConfig(num_qa_labels=3129)).to(device).train()  # type: ignore[arg-type]
    batch = {
        "input_ids": torch.randint(1000, (case.batch, case.words), device=device),
        "visual_feats": torch.rand(case.batch, case.tokens, 2048, device=device),
        "visual_pos": torch.rand(case.batch, case.tokens, 4, device=device),
        "labels": torch.randint(3129, (case.batch,), device=device),
    }
    tokens = case.arguments(device)
    cib = tokens.pop("module")

    def training_step(module: torch.nn.Module, inputs: dict[str, Any]) -> Any:
        optimiser = torch.optim.AdamW(cibext.param_groups(module, lr=2e-5))

        def step() -> None:
            module(**inputs).loss.backward()
            optimiser.step()
            optimiser.zero_grad()

        step()
        return step

    plain, regulariser = training_step(model, batch), training_step(cib, tokens)
    steps: list[float] = []
    extra: list[float] = []
    benchmark.pedantic(
        lambda: extra.append(machine.seconds(regulariser, device)),
        setup=lambda: steps.append(machine.seconds(plain, device)),
        rounds=3,
    )
    results["lxmert_step_seconds"] = {"plain": round(np.median(steps), 4), "regulariser": round(np.median(extra), 6)}
