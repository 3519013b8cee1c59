"""Trackers, which send a run's metrics to external services."""

import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.core.extras import need
from reinforge.core.registry import register
from reinforge.storage.files import replace_text


@register("tracker", "wandb")
class WeightsAndBiases:
    """Sends metrics to Weights & Biases.

    A run folder stays one W&B run when it is resumed. `WANDB_MODE=offline` keeps the data on disk.
    """

    def __init__(
        self,
        project: str = "reinforge",
        entity: str | None = None,
        group: str | None = None,
        tags: tuple[str, ...] = (),
    ) -> None:
        self._wandb = need("wandb", "wandb", "the tracker wandb")
        self._place = {"project": project, "entity": entity, "group": group, "tags": list(tags)}

    def start(self, folder: Path, config: Mapping[str, Any]) -> None:
        marker = folder / "wandb-id"
        if not marker.exists():
            replace_text(marker, secrets.token_hex(8))
        try:
            self._run = self._wandb.init(
                id=marker.read_text(),
                name=folder.name,
                dir=folder,
                config=config,
                resume="allow",
                reinit="create_new",
                **self._place,
            )
        except self._wandb.Error as error:
            raise SettingsError(f"trackers: wandb could not start: {error}") from None
        # W&B's own step counter cannot go back, but the steps of a resumed run can.
        self._run.define_metric("*", step_metric="steps")

    def write(self, metrics: Mapping[str, Any]) -> None:
        self._run.log({name: value for name, value in metrics.items() if isinstance(value, int | float)})

    def close(self) -> None:
        self._run.finish()
