import logging

from reinforge.training.display import Display, _progress_of_learning


def test_the_progress_line_keeps_the_latest_result_against_random(caplog):
    row = {"steps": 10, "steps_per_second": 5, "episode_return": 0.0}
    with caplog.at_level(logging.INFO, "reinforge"), Display(0, 20) as display:
        display.show(row | {"evaluation_return": 0.0, "evaluation_vs_random": 0.75})
        display.show(row | {"steps": 20})
    assert caplog.messages == ["20/20 steps, 5 steps/s, 0:00:00 left, return 0.000, score against random 0.750"]


def test_a_loss_of_zero_is_shown():
    assert _progress_of_learning({"episode_return": None, "updates": 3, "loss": 0.0}) == "loss 0"
