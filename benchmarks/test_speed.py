"""The measurements. They fail if the contenders disagree, never on speed: `targets.py` compares with the targets."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pytest
import torch

import cibext
from benchmarks.suite import CASES, HOST_CASES, MEMORY_BOUND, RECIPE, RECIPE_TOKENS
from benchmarks.targets import device_time
from cibext._bench import machine
from cibext._bench.cases import Case
from cibext._bench.race import Race, make_step


def test_host_cost(benchmark: Any, results: dict[str, Any], device: torch.device) -> None:
    """Forward plus backward on tiny tensors, which times only the host, beside plain PyTorch and one built-in op."""
    ours = {"torch.sum": make_step(lambda x: x.sum(), {"x": torch.ones(2, device=device, requires_grad=True)})}
    baselines: dict[str, dict[str, Any]] = {"eager": {}, "compile": {}}
    for name, case in HOST_CASES.items():
        steps = Race(case, device, ["eager", "compile"] if case.fitted else ["eager"]).steps
        ours[name] = steps.pop("cibext")
        for kind in baselines.keys() & steps.keys():
            baselines[kind][name] = steps[kind]
    benchmark(ours["club"])
    groups = {"host_seconds": ours} | {f"{kind}_host_seconds": steps for kind, steps in baselines.items()}
    rounds = [
        [machine.seconds(step, device, 50) for each in groups.values() for step in each.values()] for _ in range(60)
    ]
    medians = iter(np.median(rounds, 0).round(7).tolist())
    results |= {key: {name: next(medians) for name in steps} for key, steps in groups.items()}


def test_attach_against_its_token_kernels(benchmark: Any, results: dict[str, Any], device: torch.device) -> None:
    results["attach_over_tokens"] = _in_turn(
        benchmark, results, Race(RECIPE, device, []), Race(RECIPE_TOKENS, device, [])
    )


def _in_turn(benchmark: Any, results: dict[str, Any], first: Race, second: Race) -> float:
    """Their ratio, in alternating bursts. Two rows of the table are timed minutes apart, under different loads."""
    benchmark.pedantic(first.round, setup=second.round, rounds=9 if first.device.type == "cuda" else 30)
    return round(device_time(first.report(results["machine"])) / device_time(second.report(results["machine"])), 3)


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
    half, single = (Race(replace(case, dtype=dtype), device, []) for dtype in ("bfloat16", "float32"))
    ratio = _in_turn(benchmark, results, half, single)
    results.setdefault("bfloat16_over_float32", {})[f"{case.op} {case.shape}"] = ratio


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
