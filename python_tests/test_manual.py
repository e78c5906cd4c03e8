"""The code in the README and the manual, and the site's generated pages. `make docs` checks the links.

Pages that need a model or files are run beside those tests.
"""

import html
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from functools import cached_property, partial

import pytest
import torch
from PIL import Image

import cibext
from cibext.vqa._commands import COMMANDS
from cibext.vqa._families import GENERATORS

from .backbones import chat
from .conftest import ROOT


def run(page, **names):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    torch.manual_seed(0)
    exec("\n".join(blocks), names)
    return names


def test_the_readmes_one_line_trains_the_critic(tmp_path, monkeypatch):
    trl = pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    for part in chat.smolvlm():
        part.save_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")  # a folder goes before the hub
    monkeypatch.setattr(trl, "SFTConfig", partial(trl.SFTConfig, use_cpu=True, logging_steps=1))
    names = run("README.md", dataset=chat.dataset())
    trainer = names["trainer"]
    assert trainer.state.log_history[0]["cib/loss"] > 0
    (saved,) = (torch.load(path, weights_only=True) for path in tmp_path.rglob("cib_state.pt"))
    assert saved["weights"]["fitter.critic_step"] == trainer.state.global_step > 0
    assert names["visual"].grad.any()


@pytest.mark.parametrize("page", ["maths.md", "ops.md", "dvqa.md", "migrating.md"])
def test_the_code_on_the_page_runs(page):
    run(f"docs/{page}")


def test_the_consistency_step_trains_on_both_views():
    model, processor = chat.smolvlm()
    images, decoder = [Image.new("RGB", (8, 8), colour) for colour in ("red", "blue")], GENERATORS[1]
    clean, changed = (
        decoder.batch(processor, model.config, images, questions, ["Yes", "It is blue."])
        for questions in (["Is it red?", "Colour?"], ["Is it all red?", "What colour is it?"])
    )
    names = run("docs/robustness.md", model=model, clean=clean, changed=changed)
    assert names["loss"] > (names["a"].loss + names["b"].loss) / 2 and model.lm_head.weight.grad.any()


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("mkdocstrings")
    folder = tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--quiet", "--site-dir", folder], cwd=ROOT, check=True)
    return lambda page: (folder / "docs" / page).read_text(encoding="utf-8")


def public_objects():
    """Each name in a public module's `__all__`, and its object."""
    names = ["cibext", *(module.name for module in pkgutil.walk_packages(cibext.__path__, "cibext."))]
    for name in names:
        if "._" not in name:
            module = importlib.import_module(name)
            yield from ((f"{name}.{each}", getattr(module, each)) for each in getattr(module, "__all__", ()))


def methods(cls):
    """Those that cibext adds to a class, properties included, each with the classes that define it."""
    found = {}
    for base in (base for base in cls.__mro__ if base.__module__.startswith("cibext.")):
        for name, member in vars(base).items():
            is_method = inspect.isfunction(member) or isinstance(member, property | cached_property | classmethod)
            if is_method and not name.startswith("_") and (name == "forward" or not hasattr(torch.nn.Module, name)):
                found.setdefault(name, []).append(base)
    return found


def missing_from(page):
    """The site leaves out what has no docstring. One entry is enough for an object with several names."""
    entries, objects = set(re.findall(r'<h\d id="([\w.]+)"', page)), dict(public_objects())

    def has(item, suffix=""):
        return any(name + suffix in entries for name, other in objects.items() if other is item)

    missing = [name for name, item in objects.items() if not has(item)]
    for name, cls in objects.items():
        for method, bases in methods(cls).items() if inspect.isclass(cls) else ():
            if not any(has(each, f".{method}") for each in (cls, *bases)):
                missing.append(f"{name}.{method}")
    return missing


@pytest.mark.slow
def test_the_reference_describes_every_public_name(site):
    page = site("reference.html")
    assert missing_from(page) == []
    for name in "cibext.vqa.audit", "cibext.backbones.Handle.remove":
        assert missing_from(page.replace(f'id="{name}"', "")) == [name]


@pytest.mark.slow
def test_the_page_of_commands_has_every_help_text(site):
    text = html.unescape(re.sub(r"<[^>]+>", "", site("commands.html")))
    source = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    for command in "bench", "doctor", *COMMANDS:
        assert f"usage: cibext {command} " in text
        assert f"`{command.split()[0]}`" in source
