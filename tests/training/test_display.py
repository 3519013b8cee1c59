import logging

import pytest

from reinforge.training.display import Display, _progress_of_learning, comparisons


def test_the_progress_line_keeps_the_latest_result_against_random(caplog):
    row = {"steps": 10, "steps_per_second": 5, "episode_return": 0.0}
    with caplog.at_level(logging.INFO, "reinforge"), Display(0, 20) as display:
        display.show(row | {"evaluation_return": 0.0, "evaluation_vs_random": 0.75})
        display.show(row | {"steps": 20})
    assert caplog.messages == ["20/20 steps, 5 steps/s, 0:00:00 left, return 0.000, score against random 0.750"]


def test_a_loss_of_zero_is_shown():
    assert _progress_of_learning({"episode_return": None, "updates": 3, "loss": 0.0}) == "loss 0"


@pytest.mark.parametrize(
    ("gain", "low", "high", "phrase"),
    [
        (12.3, 8.1, 16.5, "beats rule by 12.3 (8.1 to 16.5)"),
        (1.2, -3.0, 5.4, "level with rule: +1.2 (-3.0 to 5.4)"),
        (-12.3, -16.5, -8.1, "behind rule by 12.3 (8.1 to 16.5)"),
        (0.04, 0.01, 0.07, "beats rule by 0.040 (0.010 to 0.070)"),
        (12.3, None, None, "+12.3 against rule"),
    ],
)
def test_a_lead_is_claimed_only_beyond_its_interval(gain, low, high, phrase):
    row = {"evaluation_gain/rule": gain, "evaluation_gain_low/rule": low, "evaluation_gain_high/rule": high}
    assert comparisons(row) == [phrase]


@pytest.mark.parametrize(("cost", "standing"), [(31.0, "over"), (24.0, "not surely within"), (20.0, "within")])
def test_a_cost_is_set_against_its_limit(cost, standing):
    row = {"evaluation_cost/cost": cost, "evaluation_cost_high/cost": cost + 2, "evaluation_limit/cost": 25.0}
    assert comparisons(row) == [f"cost {cost}, {standing} its limit of 25"]


def test_a_terminal_shows_the_whole_line_with_names_as_they_are(monkeypatch, capsys, caplog):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    row = {"steps": 10, "steps_per_second": 5, "episode_return": 0.0}
    game = {"evaluation_vs_random": 0.9, "evaluation_vs_baseline": 0.6, "evaluation_gain/[/bot]": 0.1}
    with caplog.at_level(logging.INFO, "reinforge"), Display(0, 20) as display:
        display.show(row | game)
        display.show(row)
    assert "baseline 0.600, +0.100 against [/bot]" in " ".join(capsys.readouterr().err.split())
