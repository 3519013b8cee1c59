"""The collecting half of an iteration in offline training, which has nothing to collect."""

from collections.abc import Mapping
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.training.stages.collector import CollectRequest, CollectResult


class OfflineCollector:
    """Stands in for the collector in offline training, where an iteration is a number of gradient steps."""

    def __init__(self, total_steps: int, steps_per_iteration: int) -> None:
        self._total = total_steps
        self._length = steps_per_iteration

    def collect(self, request: CollectRequest) -> CollectResult:
        left = self._total - request.steps
        steps = self._length
        if left > 0:
            steps = min(left, steps)
        return CollectResult({}, [], steps, {"engine": "captured"})

    def configure(self, attributes: Mapping[str, Any]) -> None:
        raise SettingsError("set_env: learning from a dataset steps no env")

    def state_dict(self, episodes: bool = True) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        pass
