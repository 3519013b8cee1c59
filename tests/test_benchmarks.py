"""The benchmarks run outside CI, so this shows that they still fit the library's internals."""

import pytest

import reinforge as rf
from benchmarks import studies


@pytest.mark.slow
def test_a_self_play_study_counts_its_games_from_each_seat(tmp_path, monkeypatch):
    brief = rf.preset("self-play-tictactoe", steps=64, num_envs=8, algorithm={"rollout_length": 8})
    monkeypatch.setattr(rf, "preset", lambda name: brief)
    figures, _ = studies.against("self-play-tictactoe", "minimax:1", "wins")(tmp_path, 0)
    assert [0 < value < 100 for name, value in figures.items() if name.startswith("% wins")] == [True] * 4
