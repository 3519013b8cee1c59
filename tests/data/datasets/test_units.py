"""Numbers that are written with a unit."""

from pathlib import Path

import pytest
from gymnasium import spaces

import reinforge as rf
from reinforge.spaces import AgentSpec
from reinforge.spaces.named import observation_in_space
from tests.data.datasets.test_logs import read


def table_of(*cells):
    return "\n".join(["obs;action;reward", *(f"{cell};0;1" for cell in cells)])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["84%", "-7%"], [84, -7]),
        (["84,5\u00a0%", "7\u00a0%"], [84.5, 7]),
        (["$1,250.50", "-$5.00"], [1250.5, -5]),
        (["1.250,50 \u20ac", "3,00 \u20ac"], [1250.5, 3]),
        (["12 kg", "13 kg"], [12, 13]),
        (["$5", "$6"], [5, 6]),
    ],
)
def test_numbers_with_one_unit_are_read_as_written(cells, values):
    assert read(table_of(*cells), one_step=True)[1]["observation"][:2, 0].tolist() == values


@pytest.mark.parametrize("cells", [["$5", "\u20ac5"], ["84%", "0.5"], ["0.5", "84%"], ["1 kg", "900 g"]])
def test_mixed_units_are_refused(cells):
    with pytest.raises(rf.DatasetError, match=r"row 3: 'obs' holds .*Write all of them"):
        read(table_of(*cells), one_step=True)


def test_a_policy_keeps_the_unit_for_its_actor_and_for_other_files():
    agent = read(table_of("84%", "7%"), one_step=True)[0]
    assert [observation_in_space(agent, {"obs": cell}).tolist() for cell in ("73%", 73)] == [[73], [73]]
    Path("other.csv").write_text(table_of("0.84"))
    with pytest.raises(rf.DatasetError, match="its other numbers are in '%'"):
        read(None, agent, "other.csv", one_step=True)


def test_rewards_may_be_money_and_probabilities_percentages():
    table = read("obs,action,reward,p\n1,0,$2.50,25%\n", one_step=True, probability="p")[1]
    assert (table["reward"][1], table["probability"][0]) == (2.5, 0.25)


def test_percentages_are_not_guessed_into_an_envs_numbers():
    env = AgentSpec(observation_space=spaces.Box(0, 1, (1,)), action_space=spaces.Discrete(2))
    with pytest.raises(rf.DatasetError, match="Write the env's numbers"):
        read(table_of("84%"), env, one_step=True)
