import pytest

import reinforge as rf
from reinforge.storage.yaml_form import parse_yaml


@pytest.mark.parametrize(
    ("text", "cause"),
    [("network:\n\thidden: [8]\n", "Line 2 has a tab"), ("env:\u00a0Pong\nsteps: 5\n", "Line 1 has a no-break space")],
)
def test_a_blank_that_yaml_does_not_take_is_named(text, cause):
    with pytest.raises(rf.SettingsError, match=cause):
        parse_yaml(text.encode(), "experiment.yaml")


def test_a_date_is_text_however_it_is_spelled():
    assert parse_yaml("[2024-01-31, 31.01.2024]", "experiment.yaml") == ["2024-01-31", "31.01.2024"]
