"""The package's imports point one way, and importing it stays light and harmless."""

import ast
import graphlib
import importlib.util
import os
import re
import subprocess
import sys
from functools import cache
from importlib import metadata
from itertools import accumulate
from pathlib import PurePosixPath

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from .conftest import ROOT

PACKAGE = ROOT / "cibext"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}


def layers():
    """The paths in the manual's table, in its order."""
    section = (ROOT / "docs/architecture.md").read_text(encoding="utf-8").split("### The layers")[1].split("\n## ")[0]
    return [path for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE) for path in cell.split("`")[1::2]]


def covers(layer, file):
    return file.startswith(layer) if layer.endswith("/") else PurePosixPath("/", file).match(f"/{layer}")


def layer_of(file, order):
    """A file's own name counts before a pattern or a folder, and a deeper folder before the one around it."""
    return max((layer for layer in order if covers(layer, file)), key=lambda x: (x == file, len(x)), default=None)


def named_modules(source, package):
    """All that a source may import: at any depth of its code, and by `import_module` or `__import__` of a literal."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{each.name}" for each in node.names if each.name != "_C")
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            first, *rest = [*node.args, *(each.value for each in node.keywords)]
            anchor = rest[0].value if rest and isinstance(rest[0], ast.Constant) else package
            names = [first.body, first.orelse] if isinstance(first, ast.IfExp) else [first]
            literals = (each.value for each in names if isinstance(each, ast.Constant) and each.value != "cibext._C")
            yield from (importlib.util.resolve_name(name, anchor) for name in literals)


@cache  # the planted faults share all sources but one
def named_once(source, package):
    return list(named_modules(source, package))


def imports(sources):
    """For each file, the files that its imports run: each module named, and the packages on the way to it."""
    files = {f"cibext/{file[:-3]}".removesuffix("/__init__").replace("/", "."): file for file in sources}
    found = {}
    for module, file in files.items():
        package = module if file.endswith("__init__.py") else module.rpartition(".")[0]
        found[file] = set()
        for name in named_once(sources[file], package):
            chain = [each for each in accumulate(name.split("."), "{}.{}".format) if each in files]
            entered = [each for each in chain if not f"{package}.".startswith(f"{each}.")]  # its own are running
            found[file] |= {files[each] for each in entered + chain[-1:]}
    return found


def faults(sources):
    graph, order = imports(sources), layers()
    if unplaced := [file for file in graph if layer_of(file, order) is None]:
        return [f"{file} is in no layer" for file in unplaced]
    rank = {file: order.index(layer_of(file, order)) for file in graph}
    found = [f"{file} imports the later {used}" for file in graph for used in graph[file] if rank[used] > rank[file]]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        found.append(f"a cycle: {' < '.join(error.args[1])}")
    return found


def test_imports_form_no_cycle_and_follow_the_manuals_layers():
    assert faults(SOURCES) == []
    order = layers()
    assert {layer_of(file, order) for file in SOURCES} == set(order)


@pytest.mark.parametrize(
    ("file", "planted", "fault"),
    [
        ("_stored/states.py", "from ..dvqa import DVQA", "later dvqa/__init__.py"),
        ("_version.py", "def f():\n import cibext.reference", "later reference.py"),
        ("_version.py", "if TYPE_CHECKING:\n from . import reference", "later reference.py"),
        ("_version.py", "importlib.import_module('cibext.nn' if x else 'torch')", "later nn/__init__.py"),
        ("_version.py", "import_module('.nn', __package__)", "later nn/__init__.py"),
        ("_version.py", "import_module('._data.rows', package='cibext.vqa')", "later vqa/_data/rows.py"),
        ("_version.py", "__import__('cibext')", "later __init__.py"),
        ("vqa/_messages.py", "from cibext.vqa._data import rows", "later vqa/_data/rows.py"),
        ("vqa/_training/runs.py", "from . import driver", "later vqa/_training/driver.py"),
        ("ops/_spec.py", "def f():\n from ._plans import Plan", "a cycle"),
        ("nn/_base.py", "from . import CIBLoss", "a cycle"),
        ("_bench/table.py", "from cibext._bench.commands import tell", "a cycle"),
        ("new/module.py", "", "in no layer"),
    ],
)
def test_a_planted_import_is_found(file, planted, fault):
    assert fault in "\n".join(faults(SOURCES | {file: f"{SOURCES.get(file, '')}\n{planted}"}))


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
