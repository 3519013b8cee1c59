"""Finds the classes and functions of a run's training script, which the run stores only as `__main__:name`."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType

from reinforge.core.errors import SettingsError

_script: Path | None = None


def running_script() -> Path | None:
    """Returns the path of the running script, or None in a notebook or at a prompt."""
    file = getattr(sys.modules["__main__"], "__file__", None)
    return Path(file).resolve() if file else None


def use_script(script: Path | None) -> None:
    """Sets the training script of the run that is being opened."""
    global _script
    _script = script


@contextmanager
def keeping_script() -> Iterator[None]:
    """Lets the block open another run, after which names are looked up in this run's script again."""
    script = _script
    try:
        yield
    finally:
        use_script(script)


def _is_guarded(script: Path) -> bool:
    tests = (ast.unparse(node.test) for node in ast.parse(script.read_bytes()).body if isinstance(node, ast.If))
    return any("__name__" in test and "__main__" in test for test in tests)


@cache
def _load(script: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("training_script", script)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    sys.path.append(str(script.parent))
    try:
        spec.loader.exec_module(module)
    except SystemExit:
        raise SettingsError(
            f"the run needs what {script} defines, but that script exits when it is imported. If it parses its "
            'arguments, do that under `if __name__ == "__main__":`.'
        ) from None
    finally:
        # Workers cannot import the script by this name. Without the entry, its classes are pickled by value.
        del sys.modules[spec.name]
    return module


def main_module(name: str) -> ModuleType:
    """Returns the module that defines `__main__:name`: this program, or else the run's training script."""
    if hasattr(sys.modules["__main__"], name.partition(".")[0]):
        return sys.modules["__main__"]
    if _script is not None and _script.suffix == ".py" and _script.is_file():
        if _is_guarded(_script):
            return _load(_script)
        raise SettingsError(
            f"{name} is defined in {_script}, and importing that script would train again. Put its training under "
            f'`if __name__ == "__main__":`. It is then found, and can also be named as --env {_script.stem}:{name}'
        )
    raise SettingsError(
        f"{name} was defined in the script or notebook that trained the run, which cannot be found. Put it in a "
        f"module, and name it as module:{name}, with --env or env= for an env, or else in the run's config.yaml."
    )
