"""Trackers, which send a run's metrics to external services."""

import json
import logging
import math
import os
import re
import secrets
import sys
import time
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.core.extras import need
from reinforge.core.files import replace_text
from reinforge.core.registry import register
from reinforge.core.settings import dotted

logger = logging.getLogger("reinforge")

# MLflow takes names of 250 characters, which here include a checksum.
_LONGEST_NAME = 240
_LONGEST_VALUE = 6000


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


def _mlflow_name(name: str) -> str:
    """Returns a name that MLflow takes. One that had to change gets a checksum, so that it stays distinct."""
    # Some stores use names as paths, so no part may be empty, or end in a dot or a space.
    parts = [re.sub(r"[^\w.\- ]|[. ]$|^$", "_", part) for part in name.split("/")]
    allowed = "/".join(parts)[:_LONGEST_NAME]
    if allowed == name:
        return name
    return f"{allowed}_{zlib.crc32(name.encode()):08x}"


@register("tracker", "mlflow")
class MLflow:
    """Sends settings and metrics to MLflow, at `uri`, or else at `MLFLOW_TRACKING_URI`, or else in `mlflow.db`.

    A run folder stays one MLflow run when it is resumed.
    """

    def __init__(
        self, experiment: str = "reinforge", uri: str | None = None, tags: dict[str, str] | None = None
    ) -> None:
        # MLflow reads this as it is imported, and would otherwise report its use to its makers.
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        self._mlflow = need("mlflow", "mlflow", "the tracker mlflow")
        self._experiment = experiment
        self._uri = uri
        self._tags = tags
        self._has_warned = False

    def start(self, folder: Path, config: Mapping[str, Any]) -> None:
        try:
            self._open(folder)
            self._log_settings(config)
        except Exception as error:  # Each store has errors of its own.
            raise SettingsError(f"trackers: mlflow could not start: {error}") from None

    def _open(self, folder: Path) -> None:
        marker = folder / "mlflow-run.json"
        if marker.exists():
            stored = json.loads(marker.read_bytes())
            self._client = self._mlflow.MlflowClient(stored["store"] or self._uri)
            self._run = stored["id"]
            self._client.update_run(self._run, "RUNNING")
            return
        self._client = self._mlflow.MlflowClient(self._uri)
        self._run = self._client.create_run(self._experiment_id(), tags=self._tags, run_name=folder.name).info.run_id
        # A local store depends on the working folder, which may change. A server's address may hold a secret.
        uri = self._client.tracking_uri
        is_local = uri.startswith(("sqlite:", "file:"))
        replace_text(marker, json.dumps({"id": self._run, "store": uri if is_local else None}))

    def _experiment_id(self) -> str:
        try:
            return str(self._client.create_experiment(self._experiment))
        except self._mlflow.MlflowException:
            # Looking first would let two runs of a sweep both find none.
            existing = self._client.get_experiment_by_name(self._experiment)
            if existing is None:
                raise
            return str(existing.experiment_id)

    def _log_settings(self, config: Mapping[str, Any]) -> None:
        """MLflow's params cannot change, so a resumed run's new values, such as its `steps`, become tags."""
        entities = self._mlflow.entities
        logged = self._client.get_run(self._run).data.params
        settings = {_mlflow_name(name): str(value)[:_LONGEST_VALUE] for name, value in dotted(config).items()}
        params = [entities.Param(name, value) for name, value in settings.items() if name not in logged]
        tags = [entities.RunTag(name, value) for name, value in settings.items() if logged.get(name, value) != value]
        self._client.log_batch(self._run, params=params, tags=tags)

    def write(self, metrics: Mapping[str, Any]) -> None:
        now = round(1000 * time.time())
        batch = [
            self._mlflow.entities.Metric(_mlflow_name(name), float(value), now, int(metrics["steps"]))
            for name, value in metrics.items()
            if isinstance(value, int | float) and math.isfinite(value)
        ]
        with self._surviving():
            self._client.log_batch(self._run, metrics=batch)

    def close(self) -> None:
        failure = sys.exception()
        if failure is None:
            status = "FINISHED"
        else:
            status = "FAILED" if isinstance(failure, Exception) else "KILLED"
        with self._surviving():
            self._client.set_terminated(self._run, status)

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        """A store that fails for a while must not end the training, whose metrics are in its folder anyway."""
        try:
            yield
        except self._mlflow.MlflowException as error:
            if not self._has_warned:
                logger.warning(f"MLflow is missing some of the metrics in metrics.jsonl: {error}")
            self._has_warned = True
