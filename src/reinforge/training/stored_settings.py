"""Reads the settings of a run back from its folder."""

from typing import Any

from reinforge.core.errors import SettingsError
from reinforge.core.settings import InvalidSettings
from reinforge.envs.external import EXTERNAL
from reinforge.language.envs.prompts import with_prompts_named
from reinforge.storage.folder import RunFolder
from reinforge.training.experiment import Experiment


def stored_experiment(folder: RunFolder, **changes: Any) -> Experiment:
    given = with_prompts_named({name: value for name, value in changes.items() if value is not None})
    stored = folder.read_experiment()
    settings = stored | {"run_dir": folder.path} | given
    if stored.get("env") == EXTERNAL != settings["env"]:
        # These describe the server, and mean nothing to an env.
        settings["env_args"] = {}
    try:
        return Experiment(**settings)
    except SettingsError as error:
        if isinstance(error, InvalidSettings) and all(path and path[0] in given for path, _ in error.problems):
            raise
        raise SettingsError(f"{folder.config}: {error}") from error.__cause__
