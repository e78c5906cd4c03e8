"""The package's imports point one way, and importing it stays light and harmless."""

import ast
import graphlib
import importlib.util
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .conftest import ROOT

ORDER = ["reference", "ops", "nn", "_adapters", "_trainer", "_stored", "_regulariser", "backbones", "dvqa", "_pickles"]


def imports():
    """For each module of the core, the modules of cibext that it imports anywhere, inside functions too."""
    paths = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in (ROOT / "cibext").rglob("*.py")}
    modules = {name.removesuffix(".__init__"): (name.rpartition(".")[0], path) for name, path in paths.items()}
    found = {}
    for module, (package, path) in modules.items():
        found[module] = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                found[module] |= {each.name for each in node.names} & modules.keys()
            elif isinstance(node, ast.ImportFrom):
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                names = (f"{base}.{each.name}" for each in node.names if each.name != "_C")
                found[module] |= {name if name in modules else base for name in names} & modules.keys()
    return {module: used for module, used in found.items() if not module.startswith(("cibext.vqa", "cibext._bench"))}


def test_no_imports_form_a_cycle_and_each_part_uses_only_those_before_it():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()

    def rank(module):
        part = module.split(".")[1] if "." in module else "cli"
        return ORDER.index(part) if part in ORDER else 99 if part in ("cli", "__main__", "vqa", "_bench") else -1

    assert not [(module, each) for module, used in graph.items() for each in used if rank(each) > rank(module)]


def python(code, **environment):
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr


@pytest.mark.slow
def test_the_import_loads_only_torch_hooks_nothing_and_needs_no_private_name_of_torch():
    python("""
import re, sys, pathlib, importlib.util, torch
source = (pathlib.Path(importlib.util.find_spec("cibext").origin).parent / "_torch.py").read_text(encoding="utf-8")
finders, names = list(sys.meta_path), set(re.findall(r"\\b_C\\.(_\\w+)", source))
assert len(names) > 5
for name in names & vars(torch._C).keys() - {"_functorch"}:
    delattr(torch._C, name)
del torch._assert_async
import cibext
assert sys.meta_path == finders and not {"transformers", "torch._dynamo"} & sys.modules.keys()
""")


@pytest.mark.slow
def test_a_failed_import_leaves_torch_alone():
    python(
        "import pytest\nwith pytest.raises(Exception, match='nonesuch'):\n import cibext\nimport torch",
        CIBEXT_CPU_ISA="nonesuch",
    )


def with_requirements(names):
    found, todo = set(), set(names)
    while todo:
        found.add(name := canonicalize_name(todo.pop()))
        needs = map(Requirement, metadata.requires(name) or ())
        todo |= {canonicalize_name(x.name) for x in needs if not x.marker or x.marker.evaluate({"extra": ""})} - found
    return found


@pytest.mark.slow
def test_gpu_check_imports_only_the_packages_that_the_manual_lists():
    listed = re.search(r"these packages:\s(.*?)\.", (ROOT / "docs/cuda.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    allowed = with_requirements(set(re.split(r", | and ", listed)) - {"pybind11"}) | {"cibext"}  # that one is for CMake
    owners = metadata.packages_distributions()
    others = [module for module, names in owners.items() if not allowed & set(map(canonicalize_name, names))]
    assert {"matplotlib", "jsonargparse"} <= set(others)
    files = set(re.findall(r"python_tests/[\w/]+\.py", (ROOT / "benchmarks/gpu_check.sh").read_text(encoding="utf-8")))
    python(
        f"""
import os, sys
os.chdir({str(ROOT)!r})
sys.modules.update(dict.fromkeys(set({others!r}) - sys.modules.keys() - sys.stdlib_module_names))
import pytest, cibext._bench.doctor, benchmarks.report
run = lambda *args: pytest.main(["-q", "-pno:cacheprovider", "-ppytest_benchmark.plugin", *args])
assert run("--collect-only", "benchmarks", "python_tests/ops", *{sorted(files)!r}) == 0
assert run("python_tests/test_training_steps.py", "-k", "cpu and fp32") == 0
""",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )
