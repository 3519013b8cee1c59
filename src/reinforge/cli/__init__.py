"""The `reinforge` command. Each subcommand imports the library only when it runs, so that `--help` is quick."""

import gc
import io
import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any

import typer

from reinforge.cli import comparing, training, using
from reinforge.cli.tracebacks import is_full_disk, is_out_of_memory, show_users_traceback
from reinforge.core.errors import ReinforgeError, SettingsError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


@cache
def _import_library() -> None:
    """Keeps the library's objects from the garbage collector, which would spend a second on them, mostly at exit."""
    gc.disable()
    import_module("reinforge._public")
    gc.freeze()
    gc.enable()


def _with_library(command: Callable[..., None]) -> Callable[..., None]:
    @wraps(command)
    def run(**arguments: Any) -> None:
        _import_library()
        command(**arguments)

    return run


for _command in (
    *(training.train, training.resume, training.fork, training.sweep),
    *(training.check, training.options, training.presets),
    *(using.evaluate, comparing.compare, using.estimate, using.play, using.report, using.arena),
    *(using.record, using.export, using.serve),
):
    app.command()(_with_library(_command))


def _print_version(wanted: bool) -> None:
    if wanted:
        print(version("reinforge"))
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """Train reinforcement-learning policies on Gymnasium and PettingZoo environments."""
    # This lets module:name find files in the working folder, as `python -m` does.
    sys.path.insert(0, str(Path.cwd()))


def main() -> None:
    """Runs the command. An error that the user can mend is printed as one message, and sets the exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A console or a pipe on Windows may lack the letters in a name. That must not fail a finished run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="reinforge")
    except OSError as error:
        if not is_full_disk(error):
            raise
        print(f"error: cannot write {error.filename or 'a file'}: {error.strerror}.", file=sys.stderr)
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        sizes = "num_envs, network.hidden, network.window, rollout_length, minibatch_size or replay_capacity"
        print(f"error: out of memory ({error}). Lower a size such as {sizes}.", file=sys.stderr)
        sys.exit(1)
    except ReinforgeError as error:
        show_users_traceback(error.__cause__)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, SettingsError) else 1)
