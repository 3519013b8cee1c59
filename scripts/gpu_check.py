"""Tests and times Reinforge on this machine's GPU, in under ten minutes. It goes on after a failure.

It uses the packages of the Python that runs it, since the build of PyTorch must fit the machine's CUDA.
"""

import argparse
import os
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
import time
import tomllib
import venv
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
SECONDS_TO_STOP = 3
SHOWN_LINES = 25
DESCRIBE = """
import sys, torch
print("Python", sys.version.split()[0], "PyTorch", torch.__version__, "CUDA", torch.version.cuda)
print(torch.cuda.get_device_name() if sys.argv[1] == "cuda" else "A rehearsal on the CPU")
"""


class Step(NamedTuple):
    """Each has a process of its own, since a fault can leave CUDA unusable."""

    name: str
    seconds: float
    arguments: list[str]
    """What follows `python`."""


def installing(wheels: Path) -> list[Step]:
    """The language packages come apart, so that all else is checked without them."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    pip = ["-m", "pip", "install", "--no-index", "--no-compile", "--find-links", str(wheels.resolve())]
    return [
        Step("install", 40, [*pip, "pytest", *project["dependencies"]]),
        Step("install-language", 25, [*pip, *project["optional-dependencies"]["language"]]),
    ]


def checks(device: str) -> list[Step]:
    # These options leave out pytest-xdist, which the project's own ask for.
    pytest = ["-m", "pytest", "-v", "--tb=short", "--durations=5", "-o", "addopts=--import-mode=importlib"]
    return [
        Step("device", 20, ["-c", DESCRIBE, device]),
        Step("graphs", 70, [*pytest, "-m", "not slow", "tests/capture/test_gpu.py", "tests/gpu/test_graphs.py"]),
        Step("learning", 110, [*pytest, "tests/gpu/test_learning.py"]),
        Step("language", 65, [*pytest, "tests/gpu/test_language.py"]),
        Step("search", 50, [*pytest, "tests/gpu/test_search.py"]),
        Step("dreamer", 60, [*pytest, "tests/gpu/test_dreamer.py"]),
        Step("benchmark", 130, ["-m", "benchmarks.gpu", "--device", device]),
    ]


def python_in(folder: str) -> str:
    """Makes an environment that sees this Python's packages, so that installing leaves those as they are."""
    venv.create(folder, symlinks=os.name == "posix")
    paths = sysconfig.get_paths("venv", {"base": folder, "platbase": folder})
    outer = [path for path in sys.path if path in (*site.getsitepackages(), site.getusersitepackages())]
    Path(paths["purelib"], "outer.pth").write_text("\n".join(outer), encoding="utf-8")
    return str(Path(paths["scripts"], "python"))


def run(step: Step, python: str, device: str, log: Path) -> str:
    """Returns how the step ended."""
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "GPU_CHECK_DEVICE": device}
    with log.open("wb") as output:
        process = subprocess.Popen([python, *step.arguments], cwd=ROOT, env=environment, stdout=output, stderr=output)
    try:
        return "FAILED" if process.wait(step.seconds) else "passed"
    except subprocess.TimeoutExpired:
        # Once interrupted, pytest still shows the failures so far, and where it was.
        process.send_signal(signal.SIGINT if os.name == "posix" else signal.SIGTERM)
        with suppress(subprocess.TimeoutExpired):
            process.wait(SECONDS_TO_STOP)
        return "TIMED OUT"
    finally:
        process.kill()
        process.wait()


def run_all(steps: list[Step], python: str, device: str, logs: Path) -> list[str]:
    """Returns the names of the steps that did not pass."""
    logs.mkdir(parents=True, exist_ok=True)
    failed = []
    for step in steps:
        log = logs / f"{step.name}.log"
        began = time.monotonic()
        outcome = run(step, python, device, log)
        print(f"{step.name}: {outcome} after {time.monotonic() - began:.0f} of {step.seconds:g} s", flush=True)
        if outcome != "passed":
            failed.append(step.name)
        if outcome != "passed" or step.name in ("device", "benchmark"):
            for line in log.read_text(encoding="utf-8", errors="replace").splitlines()[-SHOWN_LINES:]:
                print(f"    {line}", flush=True)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="install what is missing from here, offline")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", default=ROOT / "runs" / "gpu-check")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses without a GPU")
    options = parser.parse_args()
    if options.wheels and not options.wheels.is_dir():
        parser.error(f"--wheels: {options.wheels} is no folder")
    steps = checks(options.device)
    python = sys.executable
    with tempfile.TemporaryDirectory() as folder:
        if options.wheels:
            steps = installing(options.wheels) + steps
            python = python_in(folder)
        failed = run_all(steps, python, options.device, options.logs)
    print(f"The logs are in {options.logs}.")
    if failed:
        sys.exit(f"These did not pass: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
