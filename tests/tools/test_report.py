import json
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import reinforge as rf
from reinforge.storage.metrics import METRICS
from reinforge.tools.report import writer
from reinforge.tools.report.charts import half_interval
from reinforge.tools.report.groups import read_groups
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
    writer()([HOSTILE, "plain"], Path("page.html"))
    page = Page("page.html")
    assert not {"script", "img"} & set(page.tags)
    assert all(it in page.text for it in (HOSTILE, f"info/{HOSTILE * 5}", "</svg><img src=x>"))


def test_conversations_and_warnings_stay_text():
    rf.Trainer(quick(run_dir="run")).close()
    row = {"steps": 1, "evaluation_estimate": 1.0, "evaluation_warnings": ["<img src=doubt>"]}
    row["conversations"] = [{"return": 1.0, "texts": ["<img src=prompt>", "</b><img src=answer>"]}]
    Path("run", METRICS).write_text(json.dumps(row) + "\n")
    writer()(["run"], Path("page.html"))
    page = Page("page.html")
    assert (page.tags.count("b"), page.tags.count("img")) == (1, 0)
    assert "<img src=doubt>" in page.text
    assert "<img src=prompt></b><img src=answer>" in page.text


def test_a_run_without_rows_and_a_folder_without_runs():
    rf.Trainer(quick(run_dir="empty")).close()
    writer()(["empty"], Path("page.html"), Path("page.png"))
    assert "empty" in Page("page.html").text
    with pytest.raises(rf.SettingsError, match="holds no run"):
        read_groups(["empty/checkpoints"])
