import json
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import reinforge as rf
from reinforge.storage.folder import RunFolder
from reinforge.storage.metrics import METRICS
from reinforge.tools.report.charts import panels
from reinforge.tools.report.groups import half_interval, read_groups
from reinforge.tools.report.notebook import run_html
from tests.support import command, quick
from tests.toys import Counter

HOSTILE = "<script>alert($1$)"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = [], "", []
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name.endswith(("src", "href")) and value[0] != "#"]

    def handle_data(self, data):
        self.text += data


class Chatty(Counter):
    def __init__(self, note):
        super().__init__()
        self.note = note

    def step(self, action):
        return *super().step(action)[:4], {self.note: self.clock}


def test_an_interval_is_students():
    assert half_interval(np.array([1.0, 2.0, 3.0])) == pytest.approx(4.3027 / 3**0.5, abs=1e-4)


def test_a_seed_that_was_run_again_does_not_narrow_an_interval():
    for seed in range(2):
        rf.train(quick(seed=seed, steps=64, run_dir=f"all/first-{seed}"))
    shutil.copytree("all/first-0", "all/second-0")
    assert [(it.label, it.seeds) for it in read_groups(["all"])] == [("first-0", [0, 1]), ("second-0", [0])]


@pytest.mark.slow
def test_seeds_are_grouped_and_differences_listed():
    for rate in (0.01, 0.001):
        for seed in range(2):
            rf.train(quick(algorithm={"learning_rate": rate}, seed=seed, steps=64, run_dir=f"all/{rate}-{seed}"))
    groups = read_groups(["all", "all/0.01-0"])
    assert [(it.label, it.seeds) for it in groups] == [("learning_rate=0.001", [0, 1]), ("learning_rate=0.01", [0, 1])]
    assert groups[0].curves("entropy")[1].shape == (2, 2)

    assert command("report", "all", "--png", "curves.png").stdout == "report.html\n"
    page = Page("report.html")
    assert (page.tags.count("svg"), page.sources) == (3, [])
    assert all(it in page.text for it in ("episode_return", "value_loss", "collecting", "algorithm.learning_rate", "±"))
    assert Image.open("curves.png").width > 1000


@pytest.mark.slow
def test_users_text_stays_text():
    for name, note in ((HOSTILE, HOSTILE * 5), ("plain", "</svg><img src=x>")):
        rf.train(quick(Chatty, env_args={"note": note}, steps=64, run_dir=name))
    rf.report([HOSTILE, "plain"], Path("page.html"))
    page = Page("page.html")
    assert not {"script", "img"} & set(page.tags)
    assert all(it in page.text for it in (HOSTILE, f"info/{HOSTILE * 5}", "</svg><img src=x>"))


def test_conversations_and_warnings_stay_text():
    rf.Trainer(quick(run_dir="run")).close()
    row = {"steps": 1, "evaluation_estimate": 1.0, "evaluation_warnings": ["<img src=doubt>"]}
    row["conversations"] = [{"return": 1.0, "texts": ["<img src=prompt>", "</b><img src=answer>"]}]
    Path("run", METRICS).write_text(json.dumps(row) + "\n")
    rf.report(["run"], Path("page.html"))
    page = Page("page.html")
    assert (page.tags.count("b"), page.tags.count("img")) == (1, 0)
    assert "<img src=doubt>" in page.text
    assert "<img src=prompt></b><img src=answer>" in page.text


def test_a_run_without_rows_and_a_folder_without_runs():
    rf.Trainer(quick(run_dir="empty")).close()
    rf.report(["empty"], "page.html", png="page.png")
    assert "empty" in Page("page.html").text
    with pytest.raises(rf.SettingsError, match="holds no run"):
        read_groups(["empty/checkpoints"])


def compared_run(name, metric=None):
    """A run with made-up rows, as one with a baseline and a constraint has."""
    rows = [
        {"steps": steps, "evaluation_steps": steps, "kl": 50, "evaluation_return": 10.0 * steps}
        | {"evaluation_baseline/rule": 15.0, "evaluation_gain/rule": 10.0 * steps - 15}
        | {"evaluation_gain_low/rule": 10.0 * steps - 19, "evaluation_gain_high/rule": 10.0 * steps - 11}
        | {"evaluation_cost/heat": 0.0, "evaluation_cost_high/heat": 1.0, "evaluation_limit/heat": 25.0}
        | ({"evaluation_score": 0.25 * steps} if metric else {})
        for steps in (1, 2, 3)
    ]
    RunFolder.create(Path(name), "").write_config(quick(evaluation={"metric": metric}).as_config())
    Path(name, METRICS).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    Path(name, "verdict.json").write_text(json.dumps({"sentences": [f"It beats {HOSTILE}."]}))
    return name


def test_baselines_and_limits_are_lines_in_the_charts_that_they_belong_to():
    def lines(run, name):
        (axes,) = panels(read_groups([run]), [name], 1, 3).axes
        return [(line.get_linestyle(), line.get_ydata()[-1]) for line in axes.lines]

    run = compared_run("run")
    assert lines(run, "evaluation_return") == [("-", 30), ("--", 15)]
    assert lines(run, "evaluation_gain/rule") == [("--", 0), ("-", 15), (":", 11), (":", 19)]
    assert lines(run, "evaluation_cost/heat") == [("-", 0), (":", 1), ("--", 25)]
    scored = compared_run("scored", "is_success")
    assert lines(scored, "evaluation_return") == [("-", 30)]
    assert lines(scored, "evaluation_score") == [("-", 0.75), ("--", 15)]


@pytest.mark.slow
def test_the_verdict_leads_the_page_and_the_findings_follow():
    text = Page(rf.report(compared_run("run"), "page.html").path).text
    places = [text.index(it) for it in (f"It beats {HOSTILE}.", "Seeds", "kl is 50", "evaluation_cost/heat")]
    assert places == sorted(places)
    assert "evaluation_limit" not in text
    Path("run/verdict.json").write_text("[")
    with pytest.raises(rf.CheckpointError, match=r"verdict\.json is damaged"):
        rf.report("run")


@pytest.mark.slow
def test_a_run_displays_with_its_verdict_and_curves_or_without_the_extra_as_a_table(monkeypatch):
    Path("cell.html").write_text(run_html(compared_run(HOSTILE)), encoding="utf-8")
    page = Page("cell.html")
    assert (page.tags.count("img"), "script" in page.tags, page.sources[0][:14]) == (1, False, "data:image/png")
    assert all(it in page.text for it in (f"It beats {HOSTILE}.", "beats rule by 15.0 (11.0 to 19.0)", "kl is 50"))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "`report` extra" in run_html(HOSTILE)


@pytest.mark.parametrize("runs", [[], 3])
def test_a_report_needs_runs(runs):
    with pytest.raises(rf.SettingsError, match="one or more runs or folders"):
        rf.report(runs)
