import gc
import json
import re
import subprocess
import sys
import warnings
import weakref
from contextlib import nullcontext
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
import torch

import cibext
from benchmarks import critics, report
from cibext import ops
from cibext._bench import commands, machine, race, table
from cibext._bench.cases import LOSSES, OPS, Case
from cibext._bounds import BOUNDS
from cibext.cli import main
from cibext.ops import _trial

from .backbones.families import build

CPU = torch.device("cpu")
TINY = ["--batch", "4", "--tokens", "3", "--dim", "8", "--hidden", "8", "--device", "cpu", "--no-compile"]


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(race, "_BURST_SECONDS", 0)
    monkeypatch.setattr(machine, "keep_freed_memory", lambda: None)
    monkeypatch.setattr(machine, "ceilings", lambda _: {"bytes_per_second": 1e10, "operations_per_second": 1e10})


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("ragged", [False, True])
def test_the_baselines_compute_what_the_ops_do(op, ragged):
    entrants = race.Race(Case(op, 8, 6, 4, 12, 10, ragged=ragged), CPU, ["literal", "eager"]).steps
    for name in ("literal", "eager"):
        assert race.difference(entrants[name](), entrants["cibext"]()) < 2e-5


OPTIONS = [
    {"batch": 1},
    {"fitted": True, "critic_dim": 5, "detach_text": True},
    {"batch": 1, "queue": 5, "varying": True},
    {"queue": 20, "lower": "mine", "critic_embed": False},
    {"critic": "dot", "lower": "infonce", "queue": 3},
    {"critic": "bilinear", "lower": "jsd", "normalize": True},
    {"upper": "l1out", "scope": "batch"},
    {"terms": "compression", "upper": "l1out"},
    {"terms": "alignment", "lower": "mine"},
    {"terms": "no_lower", "scope": "batch"},
    {"pairing": "matched"},
    {"pairing": "matched", "terms": "no_lower", "normalize": True},
    {"density": "learned", "normalize": True},
]
TWO_WIDTHS = [{"op": "loss", "text_dim": 5}, {"op": "loss", "text_dim": 30, "density": "learned", "upper": "l1out"}]


@pytest.mark.parametrize("options", [{"op": op} | each for op in LOSSES for each in OPTIONS] + TWO_WIDTHS, ids=str)
@pytest.mark.parametrize("ragged", [False, True])
def test_the_eager_baseline_follows_each_option_of_the_loss(options, ragged, without_clipping):
    case = replace(Case("loss", 8, 6, 4, 12, 10, ragged=ragged), **options)
    entrants = race.Race(case, CPU, ["eager"]).steps
    ours, theirs = (race._second_call(entrants[name], CPU) for name in ("cibext", "eager"))
    assert race.difference(theirs, ours) < 1e-4


def test_a_varying_case_has_a_new_length_at_every_call():
    step = race.Race(Case("club", 2, 9, 2, 4, varying=True), CPU, []).steps["cibext"]
    assert sorted(step()[1].shape[1] for _ in range(7)) == list(range(6, 13))


def test_a_wrong_gradient_stops_the_race(monkeypatch):
    club = ops.club
    monkeypatch.setattr(ops, "club", lambda t, **rest: club(t + (t - t.detach()) / 100, **rest))
    with pytest.raises(ArithmeticError, match="eager and cibext differ"):
        race.Race(Case("club", 4, 6, 4, 12), CPU, ["eager"])


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_loss_may_disagree_on_one_draw_but_not_on_all(monkeypatch, everywhere):
    case, loss = Case("loss", 4, 6, 4, 12, 10), race.ours("loss")
    unlucky = case.arguments(CPU)["t_v"]

    def spoilt(t_v, **rest):
        return loss(t_v=t_v + (t_v - t_v.detach()) / 100 * (everywhere or torch.equal(t_v, unlucky)), **rest)

    monkeypatch.setattr(race, "ours", lambda op: spoilt)
    with pytest.raises(ArithmeticError) if everywhere else nullcontext():
        assert list(race.Race(case, CPU, ["eager"]).steps) == ["cibext", "eager"]


def test_the_ceilings_are_measured(monkeypatch):
    monkeypatch.undo()
    assert all(1e8 < rate < 1e15 for rate in machine.ceilings(CPU).values())


def test_doctor_passes_and_says_what_was_built(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert all(word in printed for word in ["cuda_archs", "cpu_isa", *OPS])


def test_tf32_is_off_in_a_trial_and_the_race_and_back_on_afterwards(monkeypatch):
    seen, errors = set(), _trial.errors
    monkeypatch.setattr(_trial, "errors", lambda *x: seen.add(torch.backends.cuda.matmul.allow_tf32) or errors(*x))
    torch.set_float32_matmul_precision("high")
    try:
        race.Race(Case("club", 4, 6, 4, 12), CPU, ["eager"]).round()
        with _trial.watching() as found:
            ops.club(torch.ones(3, 4))
        assert found and torch.backends.cuda.matmul.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {False}


def test_a_captured_step_keeps_its_inputs_alive(monkeypatch):
    for name in ("CUDAGraph", "graph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    arguments = Case("club", 2, 3, 2, 4).arguments(CPU)
    captured = weakref.ref(arguments["t"])
    replay = race._graphed(race.make_step(ops.club, arguments))
    del arguments
    gc.collect()
    assert captured() is not None
    assert len(replay()) == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("options", [{}, {"batch": 1, "queue": 5}, {"lower": "mine"}, {"varying": True}], ids=str)
def test_on_cuda_every_case_of_one_length_is_captured_too(options):
    entered = race.Race(replace(Case("decoder", 4, 6, 4, 16, 8), **options), torch.device("cuda"), ["eager"])
    entered.round()
    assert list(entered.steps) == ["cibext", "eager", *["cibext+graph", "eager+graph"] * ("varying" not in options)]


def test_where_the_compiler_refuses_bfloat16_as_on_a_t4_its_row_is_not_run(monkeypatch):
    def refuse(graph):
        raise torch._dynamo.exc.SkipFrame("BF16 is not supported")

    monkeypatch.setattr("torch._inductor.compile_fx._check_triton_bf16_support", refuse)
    entered = race.Race(Case("club", 2, 4, 2, 8, dtype="bfloat16"), CPU, ["eager", "compile"])
    entered.round()
    assert re.search(r"compile .* not run", table.table([entered.report(machine.ceilings(CPU))]))


def test_a_report_on_a_named_folder_only_prints(monkeypatch):
    monkeypatch.setattr(report, "pages", None)
    monkeypatch.setattr(report, "plot", None)
    report.main(report.RESULTS)


def test_the_readme_and_the_manual_show_the_committed_results():
    for page, text in report.pages(report.load(report.RESULTS)).items():
        assert "<!-- generated -->" in text
        assert text == page.read_text(encoding="utf-8"), "run: python -m benchmarks.report"
    assert critics.page(report.RESULTS) == critics.MANUAL.read_text(encoding="utf-8")


@pytest.mark.parametrize(("critic", "bound"), [("dot", "NWJ"), ("bilinear", "InfoNCE")])
def test_the_critics_baselines_compute_what_cibext_does(critic, bound, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(critics.machine, "settled_seconds", lambda *_: 1.0)
    assert len(critics.race(critic, bound, 8, CPU)["contenders"]) == 3  # it raises if they differ


def test_results_of_the_first_release_open_and_newer_ones_are_refused(tmp_path, capsys):
    case = {"op": "loss", "batch": 64, "tokens": 36, "words": 20, "dim": 768, "hidden": 384}
    times = {"cibext": {"peak_bytes": 1, "median": 0.01}, "eager": {"peak_bytes": 1, "median": 0.03}}
    results = [{"case": case | {"dtype": "float32", "ragged": False}, "floor": 0.003, "contenders": times}]
    about = machine.describe(CPU) | {"bytes_per_second": 1e9, "operations_per_second": 1e9}
    document = {"format_version": 1, "machine": about, "results": results, "host_seconds": {"club": 1.48e-4}}
    (tmp_path / "cpu-old.json").write_text(json.dumps(document))
    report.main(tmp_path)
    assert re.search(r"(?s)`club` \| 148 .* 3×.*met +loss .* over eager: 3\.00", capsys.readouterr().out)
    (tmp_path / "cpu-old.json").write_text(json.dumps(document | {"format_version": 4}))
    with pytest.raises(ValueError, match="format version 4"):
        report.main(tmp_path)


def test_a_baseline_that_would_not_fit_is_reported_and_not_run(monkeypatch):
    case = Case("nwj", batch=32, hidden=8)
    monkeypatch.setattr(machine, "free_memory", lambda device: case.memory_needed("eager"))
    assert race.Race(case, CPU, ["eager"]).results["eager"] == "out of memory"
    with pytest.raises(ValueError, match="does not fit"):
        race.Race(replace(case, batch=10**9), CPU)


def test_bench_prints_a_table_or_json(capsys):
    assert main(["bench", *TINY]) == 0
    assert "| club | 4x3x8" in capsys.readouterr().out
    assert main(["bench", *TINY, "--ops", "jsd", "--json"]) == 0
    (result,) = json.loads(capsys.readouterr().out)["results"]
    assert list(result["contenders"]) == ["cibext", "literal", "eager"]
    assert all(0 < row["q1"] <= row["median"] <= row["q3"] for row in result["contenders"].values())


def timed(capsys, *flags):
    assert main(["bench", "--device", "cpu", "--no-compile", "--json", *flags]) == 0
    return [str(Case(**result["case"])) for result in json.loads(capsys.readouterr().out)["results"]]


def test_the_legend_explains_every_column_and_contender(capsys):
    assert main(["bench", *TINY]) == 0
    lines = capsys.readouterr().out.splitlines()
    header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("|"))
    explained = {line[2:].partition(":")[0] for line in lines if line.startswith("- ")}
    assert {*header[4:], *[row[3] for row in rows], *[f"Shape of {row[0]}" for row in rows if row[0]]} == explained
    assert all(re.fullmatch(r"[\d.,]+ to [\d.,]+", row[5]) for row in rows if row[3] != "floor")


def test_memory_is_in_a_fitting_unit():
    sizes = [None, 0, 12 * 2**10, 2**20 - 2**10, 3 * 2**19, 4627 * 2**20]
    assert list(map(table.memory, sizes)) == ["–", "0 KiB", "12 KiB", "1,023 KiB", "1.5 MiB", "4.52 GiB"]


def test_one_call_times_each_combination_that_an_op_can_tell_apart(capsys, tmp_path):
    flags = "--ops loss nwj --batch 3 --tokens 4 2 --dim 8 --text-dim 6 --hidden 8 --critic dot"
    assert timed(capsys, *flags.split(), "--plot", str(tmp_path / "speed.svg")) == [
        "loss 3x(4+20)x(8,6) float32 critic=dot hidden=8",
        "loss 3x(2+20)x(8,6) float32 critic=dot hidden=8",
        "nwj 3 rows, H=8 float32",
    ]
    drawn = (tmp_path / "speed.svg").read_text()
    assert all(word in drawn for word in ("visual tokens per sample", "peak memory, MiB", "backward, ms", "eager"))


@pytest.mark.parametrize("peaks", [(0, 0), (None, None), (None, 2**20), (0, 2**25), (2**20, 2**25)], ids=str)
def test_the_plot_holds_every_peak_that_was_measured_even_zero(monkeypatch, tmp_path, peaks):
    from cibext._bench import plot  # gpu-check runs this file without matplotlib

    figures, save = [], plot.Figure.savefig
    monkeypatch.setattr(plot.Figure, "savefig", lambda *given, **rest: figures.append(given[0]) or save(*given, **rest))
    times = {"median": 0.002, "q1": 0.001, "q3": 0.003}
    reports = [
        {"case": {"op": "club", "tokens": tokens}, "contenders": {"cibext": times | {"peak_bytes": peak}}}
        for tokens, peak in zip((2, 4), peaks, strict=True)
    ]
    plot.draw(tmp_path / "speed.svg", reports, "tokens", "tokens", "title")
    memory = figures[0].axes[1]
    measured = [peak / 2**20 for peak in peaks if peak is not None]
    assert list(memory.lines[0].get_ydata()) == measured
    low, high = memory.get_ylim()
    assert all(low <= peak < high for peak in measured)


@pytest.mark.parametrize(
    ("kind", "sizes", "case"),
    [
        (
            "llava",
            {"text_config": {"hidden_size": 64}, "vision_config": {"hidden_size": 24}},
            "decoder 1x73x64 bfloat16 varying length attach",
        ),
        (
            "clip",
            {"text_config": {"hidden_size": 16}, "vision_config": {"hidden_size": 24}},
            "loss 1x(2+20)x(24,16) float32 attach",
        ),
        (
            "blip",
            {"text_config": {"hidden_size": 16}, "vision_config": {"hidden_size": 24}},
            "loss 1x(2+20)x(24,16) float32 attach",
        ),
        ("vilt", {"hidden_size": 12}, "loss 1x(2+20)x12 float32 attach"),
    ],
)
def test_a_models_config_gives_the_widths(capsys, tmp_path, kind, sizes, case):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | sizes))
    assert timed(capsys, "--model", str(tmp_path), "--batch", "1", "--tokens", "2") == [case]


@pytest.mark.parametrize(
    "given", [{}, {"critic": "dot"}, {"terms": "no_lower"}, {"queue": 3, "critic_dim": 4}], ids=str
)
def test_an_attached_case_has_the_options_that_attach_chooses(given):
    model, batch = build("llava")
    handle = cibext.attach(model, **given)
    model(**batch)
    module = Case("decoder", batch=4, dim=handle.cib.visual_dim, **given).attached(given).module()
    module.beta = handle.cib.beta
    assert module.extra_repr() == handle.cib.extra_repr() and module.fitter.rate == handle.cib.fitter.rate


@pytest.mark.parametrize("options", [{}, {"lower": "mine"}], ids=str)
def test_the_compiled_baseline_is_plain_pytorch_throughout(options):
    graphs, case = [], Case("decoder", 1, 6, 4, 12, 10, critic_dim=5, **options).attached(["critic_dim"])
    torch.compiler.reset()
    backend = lambda graph, _: graphs.append(graph.code) or graph  # noqa: E731
    torch.compile(race.Eager().decoder, fullgraph=True, backend=backend)(**case.arguments(CPU))
    assert len(graphs) == 1 and "cibext" not in graphs[0]


def test_torchs_deprecation_warnings_are_kept_out(capsys, monkeypatch):
    monkeypatch.setattr(
        machine,
        "describe",
        lambda device, describe=machine.describe: (
            warnings.warn("old", DeprecationWarning, stacklevel=1) or describe(device)
        ),
    )
    assert main(["bench", *TINY, "--ops", "nwj"]) == 0
    assert "warning: old" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device cuda:99", "--device cuda:99 is not here"),
        ("--ops clubs", "--ops clubs is no op; choose from club,"),
        ("--ops club --queue 4", "--queue has no effect on club"),
        ("--ops decoder --text-dim 4", "--text-dim has no effect on decoder"),
        ("--batch 1", "nwj compares samples"),
        ("--critic cosine", "critic must be one of"),
        ("--ops score_bound --lower dv", "--lower dv is no lower bound"),
        ("--terms no_lower --queue 8", "queue=8 has no effect"),
        ("--model ./no/such/folder", "--model ./no/such/folder: "),
        ("--model m --dim 8", "--model sets the widths"),
        ("--batch 2 3 4 5 6 7 --dim 2 3 4 5 6 7 --tokens 2 3 4 5 6 7", "more than 200 cases"),
        ("--batch 2 2000000000", "does not fit"),
        ("--plot a.png", "--plot needs several values"),
        ("--batch 2 3 --plot a.txt", "must end in an image format"),
        ("--batch 2 3 --plot no/folder/a.png", "there is no folder"),
    ],
)
def test_bench_refuses_bad_options_before_it_times_anything(capsys, flags, message):
    assert main(["bench", *flags.split()]) == 2
    said = capsys.readouterr().err
    assert message in said
    assert "timing" not in said


def test_the_help_has_the_real_defaults_and_ops(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "--help"])
    assert set(OPS) - set(re.findall(r"\w+", capsys.readouterr().out)) <= set(BOUNDS)
    for size, meaning in commands.SIZES.items():
        assert size == "text_dim" or f"(default: {getattr(Case, size)})" in meaning
    assert all(f"{getattr(Case, name)} (default)" in meaning for name, meaning in commands._OPTIONS.items())
    with pytest.raises(SystemExit):
        main(["bench", "--tokens", "1"])
    assert "at least 2" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "status"), [(["doctor"], 0), (["bench", *TINY, "--ops", "nwj"], 0), (["bench", "--ops", "clubs"], 2)]
)
def test_doctor_and_bench_need_no_toolkit(words, status):
    blocked = ["cibext.vqa", "jsonargparse", "matplotlib", "numpy", "transformers", "yaml"]
    code = f"import sys; sys.modules |= dict.fromkeys({blocked}); from cibext.cli import main; sys.exit(main({words}))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == status
