"""The errors that reach users."""


class ReinforgeError(Exception):
    """Base of all library errors."""


class SettingsError(ReinforgeError):
    """A setting, an experiment file or an argument is wrong. The command exits with 2."""


class EnvError(ReinforgeError):
    """An environment raised or broke its contract."""


class BrokenContract(EnvError):
    """Wrong data, such as a NaN. Restarting the env would only hide it."""


class InputError(ReinforgeError):
    """An actor was given something that it cannot act on."""


class DatasetError(ReinforgeError):
    """A dataset is missing or cannot be read, or holds something that it should not."""


class CheckpointError(ReinforgeError):
    """A run folder or checkpoint is missing, damaged or does not fit."""


class CaptureError(ReinforgeError):
    """`engine: captured` was asked for, and a step cannot be captured."""


class TrainingError(ReinforgeError):
    """An update went wrong, as when a loss is not finite."""
