"""`cibext demo`, and the tables that the manual makes from its task."""

import re

import pytest

from benchmarks import demo as benchmark
from cibext.vqa._commands import demo_task as task

from ..conftest import ROOT


def test_the_manual_shows_the_committed_results(monkeypatch):
    monkeypatch.delattr(task, "accuracies")  # every run must be in the file
    page = (ROOT / "docs/evidence.md").read_text(encoding="utf-8")
    for table in benchmark.tables(ROOT / "benchmarks/results/demo.json"):
        assert table in page


def test_the_interval_is_students():
    assert task.summary([[1, -4], [2, -4], [3, -4]], "+") == ["+2.0 ± 2.5", "-4.0 ± 0.0"]


def test_a_seed_fixes_all_but_the_regulariser():
    plain = task.accuracies(0, lambda _: None, width=32, epochs=1)
    assert task.accuracies(0, lambda trainer: benchmark.cib(0, trainer), width=32, epochs=1) == plain
    for prepare, strengths in list(benchmark.METHODS.values())[1:]:
        assert task.accuracies(0, lambda trainer: prepare(strengths[-1], trainer), width=32, epochs=1) != plain  # noqa: B023


@pytest.mark.slow
def test_cib_with_no_options_beats_plain_training(cli):
    said = cli("demo")
    assert "synthetic and favours a bottleneck" in said and "warning" not in said
    plain, cib, plain_perturbed, cib_perturbed = map(float, re.search("^mean(.*)", said, re.MULTILINE)[1].split())
    assert cib > plain + 3 > 75 and cib_perturbed > plain_perturbed + 3
