"""The manual's examples run as they stand."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import reinforge as rf
from reinforge.storage.files import parse_yaml
from tests.support import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def pages_with(language):
    return pytest.mark.parametrize("page", [it for it in PAGES if blocks(it, language)], ids=lambda page: page.name)


@pages_with("python")
def test_python_examples(page):
    Path("example.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def _tutorials_env(monkeypatch):
    Path("room.py").write_text(blocks(ROOT / "docs/tutorial.md", "python")[0], encoding="utf-8")
    monkeypatch.syspath_prepend(Path.cwd())


@pages_with("yaml")
@pytest.mark.usefixtures("_tutorials_env")
def test_experiment_files(page):
    for text in blocks(page, "yaml"):
        with rf.Trainer(parse_yaml(text, page.name)) as trainer:
            assert trainer.iterate()["steps"] > 0


@pages_with("console")
@pytest.mark.usefixtures("_tutorials_env")
def test_commands(page):
    Path("experiment.yaml").write_text("".join(blocks(page, "yaml")[:1]), encoding="utf-8")
    for line in "".join(blocks(page, "console")).splitlines():
        if line.startswith("$ "):
            program, *words = shlex.split(line[2:], comments=True)
            done = command(*words)
            assert (program, done.returncode) == ("reinforge", 0), done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_everything_public_is_documented():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    assert [name for name in rf.__all__ if not re.search(rf"\b{name}\b", manual)] == []
