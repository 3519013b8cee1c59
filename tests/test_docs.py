"""The manual's examples run as they stand, its reference is current, and it explains every metric."""

import ast
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import reinforge as rf
from reinforge.storage.yaml_form import parse_yaml
from scripts import reference
from tests.language_toys import stand_ins_for_the_hub, talking, tiny_model
from tests.support import ROOT, command

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# A new process takes seconds to import PyTorch. The README must work in one, and the other page registers a part.
IN_A_NEW_PROCESS = {"README.md", "extending.md"}
WITH_MODELS = {"language", "grpo", "migrating"}
PUBLIC_ENVS = tuple(f"reinforge.presets.{name}." for name in ("plant", "restocking", "scheduling"))
LANGUAGE = pytest.mark.xdist_group("language")


def name_of(page):
    return page.relative_to(ROOT).as_posix().removeprefix("docs/")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def pages_with(language):
    # Transformers takes seconds to import, so all tests that need it share one process.
    pages = [pytest.param(it, marks=[LANGUAGE] * (it.stem in WITH_MODELS)) for it in PAGES if blocks(it, language)]
    return pytest.mark.parametrize("page", pages, ids=name_of)


@pytest.fixture
def _models(page):
    if page.stem in WITH_MODELS:
        stand_ins_for_the_hub()


@pages_with("python")
@pytest.mark.usefixtures("_models")
@pytest.mark.slow
def test_python_examples(page):
    Path("example.py").write_text("\n".join(blocks(page, "python")), encoding="utf-8")
    if name_of(page) in IN_A_NEW_PROCESS:
        done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
    else:
        runpy.run_path("example.py", run_name="__main__")


@pytest.fixture
def _tutorials_env(monkeypatch):
    Path("room.py").write_text(blocks(ROOT / "docs/tutorial.md", "python")[0], encoding="utf-8")
    monkeypatch.syspath_prepend(Path.cwd())


@pages_with("yaml")
@pytest.mark.usefixtures("_tutorials_env", "_models")
@pytest.mark.slow
def test_experiment_files(page):
    for text in blocks(page, "yaml"):
        with rf.Trainer(parse_yaml(text, page.name)) as trainer:
            assert trainer.iterate()["steps"] > 0


@pages_with("console")
@pytest.mark.usefixtures("_tutorials_env", "_models")
@pytest.mark.slow
def test_commands(page):
    Path("experiment.yaml").write_text("".join(blocks(page, "yaml")[:1]), encoding="utf-8")
    for line in "".join(blocks(page, "console")).splitlines():
        if line.startswith("$ "):
            program, *words = shlex.split(line[2:], comments=True)
            done = command(*words)
            assert (program, done.returncode) == ("reinforge", 0), done.stderr


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def internal_imports(code):
    imported = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import):
            imported += [it.name for it in node.names]
        elif isinstance(node, ast.ImportFrom):
            imported += [f"{node.module}.{it.name}" for it in node.names]
    public = {f"reinforge.{name}" for name in rf.__all__}
    # The envs in `presets` are public under their import paths.
    imported = [name for name in imported if not name.startswith(PUBLIC_ENVS)]
    return [name for name in imported if name.startswith(("reinforge.", "examples.")) and name not in public]


def test_no_example_imports_an_internal_module():
    assert internal_imports("from reinforge import PPO, capture") == ["reinforge.capture"]
    examples = [code for page in PAGES for code in blocks(page, "python")]
    examples += [path.read_text(encoding="utf-8") for path in (ROOT / "examples").glob("*.py")]
    assert [name for code in examples for name in internal_imports(code)] == []


def test_the_reference_is_current():
    stored = {path: path.read_text(encoding="utf-8") for path in reference.FOLDER.iterdir()}
    assert stored == reference.pages(), "Run `make reference`."


def test_the_reference_has_every_public_name():
    text = (reference.FOLDER / "python.md").read_text(encoding="utf-8")
    assert [name for name in rf.__all__ if not re.search(rf"`(rf\.)?{name}\b|### {name}\n", text)] == []


# For each algorithm: its env, and the pages that explain its metrics, which its own page links to.
FAMILIES = {
    "ppo a2c": ("CartPole-v1", "algorithms/ppo"),
    "appo impala": ("CartPole-v1", "algorithms/ppo"),
    "dqn rainbow": ("CartPole-v1", "algorithms/dqn algorithms"),
    "pqn": ("CartPole-v1", "algorithms/dqn"),
    "sac crossq tqc td3 ddpg": ("Pendulum-v1", "algorithms/sac algorithms"),
    "vdn qmix": ("mpe/simple_spread-v4", "algorithms/qmix algorithms/dqn algorithms"),
    "mat": ("mpe/simple_spread-v4", "algorithms/ppo"),
    "bc marwil iql": (None, "algorithms/offline"),
    "cql": (None, "algorithms/offline algorithms/sac"),
    "alphazero": ("CartPole-v1", "algorithms/alphazero"),
    "dreamer": ("CartPole-v1", "algorithms/dreamer"),
    "dagger": ("CartPole-v1", "baselines algorithms"),
    "gail": ("CartPole-v1", "algorithms/offline algorithms/ppo"),
}


def explained_metrics(pages):
    """The names in the first column of the pages' tables of metrics."""
    text = "".join((ROOT / f"docs/{page}.md").read_text(encoding="utf-8") for page in ["runs", *pages.split()])
    tables = "".join(re.findall(r"^\| Metric \|.*?(?:\n\n|\Z)", text, re.DOTALL | re.MULTILINE))
    return {name for cell in re.findall(r"^\|(.*?)\|", tables, re.MULTILINE) for name in re.findall("`(.*?)`", cell)}


def logged_metrics(env, name, **settings):
    """The metrics of one tiny update."""
    model = reference.built_in("algorithm")[name]
    small = {"rollout_length": 4, "minibatch_size": 8, "epochs": 1, "warmup_steps": 0, "steps_per_update": 2}
    algorithm = model(**{key: value for key, value in small.items() if key in model.model_fields}, **settings)
    experiment = {"env": env, "algorithm": algorithm, "engine": "eager"}
    if name != "dreamer":
        experiment["network"] = {"hidden": [8]}
    if name == "dagger":
        experiment["teacher"] = "random"
    if model.reads_dataset:
        rows = [f"{row // 3},{row},{row % 5},{row % 7},{row % 3},{row % 2},1,{row % 3 == 2}" for row in range(30)]
        Path("log.csv").write_text("\n".join(["episode,obs0,obs1,obs2,obs3,action,reward,terminated", *rows]))
        experiment["dataset"] = "log.csv"
    with rf.Trainer(experiment | ({"num_envs": 2} if env else {})) as trainer:
        metrics = trainer.iterate()
    assert {"grad_norm", "actor_grad_norm", "imitation_grad_norm"} & metrics.keys()
    return {re.sub(".*/", "NAME/", it) for it in metrics}


@pytest.mark.parametrize("name", [it for it in reference.built_in("algorithm") if it not in ("auto", "grpo")])
@pytest.mark.slow
def test_each_metric_of_an_algorithm_is_explained(name):
    families = {it: family for names, family in FAMILIES.items() for it in names.split()}
    assert name in families, f"Add {name} to FAMILIES in this file, with the pages that explain its metrics."
    env, pages = families[name]
    assert logged_metrics(env, name) - explained_metrics(pages) == set()


@LANGUAGE
@pytest.mark.parametrize("name", ["grpo", "ppo"])
@pytest.mark.slow
def test_each_metric_of_a_language_model_is_explained(name):
    with rf.Trainer(talking(tiny_model("model"), algorithm=name)) as trainer:
        logged = set(trainer.iterate())
    assert logged - explained_metrics("algorithms/grpo algorithms/ppo") == set()


@pytest.mark.slow
def test_each_metric_of_curiosity_is_explained():
    explained = explained_metrics("exploration algorithms/ppo")
    assert logged_metrics("CartPole-v1", "ppo", curiosity="rnd", value_clip_range=1) - explained == set()
