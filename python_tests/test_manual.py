"""The README's and the manual's own code and links. Pages that need a model or files are run beside those tests."""

import re
from functools import partial

import pytest
import torch

from .backbones import chat
from .conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def run(page, **names):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    torch.manual_seed(0)
    exec("\n".join(blocks), names)
    return names


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def test_the_readmes_two_lines_train_the_critic(tmp_path, monkeypatch):
    trl = pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    for part in chat.smolvlm():
        part.save_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")  # a folder goes before the hub
    monkeypatch.setattr(trl, "SFTConfig", partial(trl.SFTConfig, use_cpu=True, logging_steps=1))
    names = run("README.md", dataset=chat.dataset())
    trainer = names["trainer"]
    assert trainer.state.log_history[0]["cib/loss"] > 0
    assert all(trainer.optimizer.state[weight]["exp_avg"].any() for weight in trainer.model.cib.parameters())
    assert names["visual"].grad.any()


@pytest.mark.parametrize("page", ["maths.md", "estimators.md", "ops.md", "dvqa.md"])
def test_the_code_on_the_page_runs(page):
    run(f"docs/{page}")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings], link
