"""Exports a run's policy in the form that the file's name asks for."""

import logging
from collections.abc import Sequence
from pathlib import Path

from reinforge.core.errors import SettingsError
from reinforge.language.export import export_language_model
from reinforge.language.policy import LanguagePolicy
from reinforge.policy import NetworkPolicy
from reinforge.storage.loading import load, refuse_beyond_limits
from reinforge.tools.deploy.c.files import write_c
from reinforge.tools.deploy.episodes import trial_episode
from reinforge.tools.deploy.onnx_file import write_onnx
from reinforge.tools.deploy.reasons import PROBABILITIES, VALUE
from reinforge.tools.deploy.run_env import RunEnv
from reinforge.tools.deploy.step import OneStep
from reinforge.tools.deploy.trial import Trial

logger = logging.getLogger("reinforge")

_NEAR_C = (".h", ".hpp", ".cc", ".cpp", ".cxx", ".ino", ".C")


def _refuse_bad_request(file: Path, batch: int | None, outputs: Sequence[str]) -> None:
    for output in outputs:
        if output not in (PROBABILITIES, VALUE):
            raise SettingsError(f"outputs: may name `{PROBABILITIES}` and `{VALUE}`, but not {output!r:.80}")
    if file.suffix in _NEAR_C:
        raise SettingsError(f"{file}: name the file {file.stem}.c. Its header is written beside it, and suits C++ too.")
    if batch is None:
        return
    if type(batch) is not int or batch < 1:
        raise SettingsError(f"batch: should be a whole number of at least 1, but is {batch!r}")
    if file.suffix == ".c":
        raise SettingsError("batch: applies only to ONNX files. Call the C function once for each agent.")


def export(
    path: str | Path,
    file: str | Path,
    name: str | None = None,
    *,
    checkpoint: str | int | None = None,
    trust_code: bool = False,
    batch: int | None = None,
    float32: bool = False,
    outputs: Sequence[str] = (),
) -> None:
    """Writes a run's greedy actor as an ONNX file or as C, after checking over an episode that the two act alike.

    A `file` that ends in `.c` is C source, and gets a header beside it. For an ONNX file, `batch` fixes the batch size,
    and `float32` makes every input and output float32 and leaves out float64. `outputs` may add `probabilities` and
    `value` to either kind of file. A language model is written as a folder that Transformers loads.
    """
    file = Path(file)
    is_c = file.suffix == ".c"
    outputs = [outputs] if isinstance(outputs, str) else outputs
    _refuse_bad_request(file, batch, outputs)
    refuse_beyond_limits(path, checkpoint)
    policy = load(path, name, checkpoint=checkpoint, trust_code=trust_code)
    if isinstance(policy, LanguagePolicy):
        if is_c or batch or float32 or outputs:
            raise SettingsError(
                "a language model is exported as a folder, so C, `batch`, `float32` and `outputs` do not apply"
            )
        export_language_model(policy, file)
        return
    assert isinstance(policy, NetworkPolicy)
    if file.is_dir():
        raise SettingsError(f"{file} is a folder. Name the .onnx or .c file to write.")
    env = RunEnv.of(Path(path), trust_code)
    wrappers = env.wrappers()
    # The actor goes first, since a step in float32 changes the policy.
    trial = Trial(policy, *trial_episode(env, policy), with_reasons=bool(outputs))
    if is_c:
        rows = policy.team.members if policy.team else 1
        write_c(OneStep(policy, rows, True, wrappers, outputs), trial, file)
    else:
        write_onnx(OneStep(policy, batch, float32, wrappers, outputs), trial, file)
    if wrappers:
        logger.warning(
            f"{file} does not contain the env's wrappers, so your code must do what they do to observations and "
            f"actions: {', '.join(wrappers)}."
        )
