"""The episodes that a policy learned from are found by their content."""

from pathlib import Path

import numpy as np
import pytest

import reinforge as rf
from reinforge.data.datasets import recognising
from reinforge.data.datasets.disk import Dataset
from tests.data.datasets.test_logs import read

JANUARY = [f"{at},{at % 2},1" for at in range(100)]
FEBRUARY = [f"{at},{at % 2},3" for at in range(100, 200)]


def text_of(rows):
    return "\n".join(["obs,action,reward", *rows])


def unseen(learned, rows):
    """Returns the observations that count as unseen, where the first ten of `learned` were held out."""
    earlier, later = (Dataset(*read(text_of(own), one_step=True)) for own in (learned, rows))
    found = recognising.not_learned(later, recognising.fingerprints(earlier, earlier.table["stream"] < 10))
    return None if found is None else sorted(later.table["observation"][found & later.table.trainable, 0].tolist())


@pytest.mark.parametrize(
    "rows",
    [
        FEBRUARY + JANUARY,
        (JANUARY + FEBRUARY)[::-1],
        np.random.default_rng(0).permutation(JANUARY + FEBRUARY).tolist(),
        JANUARY[:50] + FEBRUARY,
    ],
)
def test_learned_episodes_are_left_out_in_any_order(rows):
    assert unseen(JANUARY, rows) == [*range(10), *range(100, 200)]


def test_a_window_that_has_moved_on_keeps_its_new_episodes():
    assert unseen(JANUARY, JANUARY[50:] + FEBRUARY[:50]) == list(range(100, 150))


def test_corrected_rewards_do_not_make_episodes_new():
    assert unseen(JANUARY, FEBRUARY + [f"{row}0" for row in JANUARY]) == [*range(10), *range(100, 200)]


def customers(days):
    """A table in which each customer has stayed this many days so far. They leave after four."""
    rows = [f"{at},{at + day / 8},0,1,{day == 3}" for at, count in enumerate(days) for day in range(count)]
    return "\n".join(["episode,obs,action,reward,terminated", *rows])


def unseen_customers(days, later_days):
    """Returns those that count as unseen, where the first two were held out."""
    earlier, later = (Dataset(*read(customers(own), end=False)) for own in (days, later_days))
    found = recognising.not_learned(later, recognising.fingerprints(earlier, earlier.table["stream"] < 2))
    return set(later.table["stream"][found])


@pytest.mark.parametrize("days", [[4, 2] * 5, [1, 2] * 5], ids=["half of them", "all"])
def test_an_episode_that_has_gone_on_since_it_was_learned_from_is_not_new(days):
    assert unseen_customers(days, [4] * 12) == {0, 1, 10, 11}


def test_nor_is_the_only_one_that_an_export_shares_with_the_one_before():
    assert unseen_customers([4] * 9 + [2], [0] * 9 + [4] * 5) == {1, 2, 3, 4}


@pytest.mark.parametrize("days", [[4, 2] * 50, [2] * 100], ids=["half of them", "all"])
def test_nor_is_one_that_the_sample_lacks(days, monkeypatch):
    monkeypatch.setattr(recognising, "_MOST_KEPT", 60)
    assert set(range(110, 150)) <= unseen_customers(days, [4] * 150) <= set(range(100, 150))


def test_nor_is_one_that_the_sample_lacks_and_whose_reward_was_corrected(monkeypatch):
    monkeypatch.setattr(recognising, "_MOST_KEPT", 60)
    for remainder in range(10, 15):
        corrected = [row + "0" * (at % 20 == remainder) for at, row in enumerate(JANUARY)]
        for rows in (corrected + FEBRUARY, corrected[1:] + FEBRUARY):
            assert not set(unseen(JANUARY, rows)) & set(range(10, 100))


def test_an_estimate_leaves_out_the_customers_of_an_earlier_export_who_have_all_stayed_on():
    Path("jan.csv").write_text(customers([2] * 20))
    Path("feb.csv").write_text(customers([4] * 20))
    dataset = {"path": "jan.csv", "end": False, "validation": 0.05}
    run = rf.train(dataset=dataset, algorithm="bc", steps=1, network={"hidden": [4]}, engine="eager")
    with pytest.raises(rf.SettingsError, match="has not learned from, and this has 1"):
        rf.estimate(run.path, "feb.csv")


@pytest.mark.parametrize("open_share", [0.02, 0.2, 1])
@pytest.mark.parametrize("states", [2, 10])
def test_new_episodes_that_begin_like_open_ones_by_chance_all_count(states, open_share):
    random = np.random.default_rng(0)

    def month(lengths):
        rows = [f"{at},{random.integers(states)},{random.integers(2)},1" for at in np.repeat(range(500), lengths)]
        return Dataset(*read("\n".join(["episode,obs,action,reward", *rows]), end=False))

    earlier = month(np.where(random.random(500) < open_share, random.integers(1, 20, 500), 20))
    assert recognising.not_learned(month(20), recognising.fingerprints(earlier, earlier.table["stream"] < 2)) is None


def test_the_stored_size_is_bounded_and_no_learned_episode_gets_through(monkeypatch):
    monkeypatch.setattr(recognising, "_MOST_KEPT", 30)
    dataset = Dataset(*read(text_of(JANUARY), one_step=True))
    assert len(recognising.fingerprints(dataset, dataset.table["stream"] < 10).sample) == 640
    assert set(unseen(JANUARY, FEBRUARY + JANUARY)) - set(range(10)) == set(range(100, 200))
    mixed = set(unseen(JANUARY, JANUARY[:50] + FEBRUARY + JANUARY[50:]))
    assert len(mixed) > 20 and not mixed & set(range(10, 100))


@pytest.mark.parametrize("states", [3, 100, None])
def test_new_episodes_that_look_like_learned_ones_by_chance_all_count(states):
    random = np.random.default_rng(0)

    def month():
        seen = random.integers(states, size=400) if states else range(400)
        return [f"{state},{random.integers(2)},{random.integers(2)}" for state in seen]

    assert unseen(month(), month()) is None


def test_an_estimate_is_the_same_for_files_in_any_order_or_merged():
    for name, rows in {"jan": JANUARY, "feb": FEBRUARY, "all": FEBRUARY + JANUARY}.items():
        Path(f"{name}.csv").write_text(text_of(rows))
    dataset = {"path": "jan.csv", "one_step": True}
    run = rf.train(dataset=dataset, algorithm="bc", steps=1, network={"hidden": [4]}, engine="eager")
    for path in (["feb.csv", "jan.csv"], "all.csv"):
        assert rf.estimate(run.path, path, explore=True).logged == pytest.approx(310 / 110)


def test_new_logs_that_were_appended_twice_count_once():
    february = [f"{at},{at % 2},{at % 7}" for at in range(100, 200)]
    for name, rows in {"jan": JANUARY, "once": february, "twice": february * 2}.items():
        Path(f"{name}.csv").write_text(text_of(rows))
    dataset = {"path": "jan.csv", "one_step": True}
    run = rf.train(dataset=dataset, algorithm="bc", steps=1, network={"hidden": [4]}, engine="eager")
    once, twice = (rf.estimate(run.path, path, explore=True) for path in ("once.csv", "twice.csv"))
    assert twice.interval == pytest.approx(once.interval)
