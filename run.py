"""Installs Reinforge into .venv and runs it from there, on any system: `python run.py demo`, or `test`."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
REQUIREMENTS = ROOT / "pyproject.toml", ROOT / "constraints.txt"
# Compiling only the modules that get imported is a minute faster than having pip compile them all.
INSTALL = "install", "--quiet", "--no-compile", "--constraint", "constraints.txt"
CPU_BUILDS = "https://download.pytorch.org/whl/cpu"


def python(*words, **options):
    """Runs the virtual environment's Python, and exits if that fails."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    done = subprocess.run([PYTHON, *words], cwd=ROOT, env=environment, check=False, **options)
    if done.returncode:
        sys.exit(done.returncode)
    return done


def is_current(marker):
    return marker.exists() and all(marker.stat().st_mtime >= file.stat().st_mtime for file in REQUIREMENTS)


def install_core():
    marker = VENV / ".core"
    if is_current(marker):
        return
    print("Installing Reinforge into .venv.", flush=True)
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    if sys.platform == "linux" and not shutil.which("nvidia-smi"):
        # PyPI's build for Linux comes with gigabytes of CUDA. Those for Windows and macOS do not.
        python("-m", "pip", *INSTALL, "--no-deps", "--retries", "1", "--extra-index-url", CPU_BUILDS, "torch")
    python("-m", "pip", *INSTALL, "--editable", ".")
    marker.touch()


def install():
    """Installs every extra, and the tools for development."""
    install_core()
    marker = VENV / ".installed"
    if is_current(marker):
        return
    print("Installing the extras and the tests' packages.", flush=True)
    # uv installs these many packages a minute sooner than pip.
    python("-m", "pip", *INSTALL, "uv")
    python("-m", "uv", "pip", *INSTALL, "--editable", ".[dev]", "--python", PYTHON, "--no-cache")
    marker.touch()


def demo():
    install_core()
    trained = python("-m", "reinforge", "train", "CartPole-v1", "--steps", "1e5", stdout=subprocess.PIPE, text=True)
    python("-m", "reinforge", "evaluate", trained.stdout.strip())


def test(*options):
    install()
    python("-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "4", *options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Further options of `test` go to pytest.")
    parser.add_argument("command", choices=["demo", "test", "install"])
    arguments, options = parser.parse_known_args()
    if sys.version_info < (3, 11):  # noqa: UP036
        parser.error(f"Reinforge needs Python 3.11 or later, and this is {sys.version.split()[0]}.")
    if options and arguments.command != "test":
        parser.error(f"unrecognized arguments: {' '.join(options)}")
    # Ctrl-C reaches the child too, which must not be killed while it saves.
    signal.signal(signal.SIGINT, lambda *_: None)
    {"demo": demo, "test": test, "install": install}[arguments.command](*options)


if __name__ == "__main__":
    main()
