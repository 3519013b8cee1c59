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
from concurrent.futures import ThreadPoolExecutor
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


Stage = list[Step]
"""Steps that run side by side."""


def installing(wheels: Path) -> list[Stage]:
    """The extras come apart, so that all else is checked without them."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    pip = ["-m", "pip", "install", "--no-index", "--no-compile", "--find-links", str(wheels.resolve())]
    return [
        [Step("install", 40, [*pip, "pytest", *project["dependencies"]])],
        [Step("install-extras", 40, [*pip, *extras["language"], *extras["offline"]])],
    ]


def checks(device: str) -> list[Stage]:
    # These options leave out pytest-xdist, which the project's own ask for.
    pytest = ["-m", "pytest", "-v", "--tb=short", "--durations=5", "-o", "addopts=--import-mode=importlib"]
    tests = [Step("capture", 240, [*pytest, "-m", "not slow", "tests/capture/test_gpu.py"])]
    for file in sorted(ROOT.glob("tests/gpu/test_*.py")):
        tests.append(Step(file.stem.removeprefix("test_"), 240, [*pytest, file.relative_to(ROOT).as_posix()]))
    return [
        [Step("device", 20, ["-c", DESCRIBE, device])],
        tests,
        [Step("benchmark", 240, ["-m", "benchmarks.gpu", "--device", device])],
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


def report(step: Step, python: str, device: str, logs: Path) -> bool:
    """Runs a step, prints how that went, and returns whether it passed."""
    log = logs / f"{step.name}.log"
    began = time.monotonic()
    outcome = run(step, python, device, log)
    lines = [f"{step.name}: {outcome} after {time.monotonic() - began:.0f} of {step.seconds:g} s"]
    # The last line of pytest's tells how many tests were skipped, as those on Ray are without it.
    shown = SHOWN_LINES if outcome != "passed" or step.name in ("device", "benchmark") else 1
    lines += log.read_text(encoding="utf-8", errors="replace").splitlines()[-shown:]
    print("\n    ".join(lines), flush=True)
    return outcome == "passed"


def run_all(stages: list[Stage], python: str, device: str, logs: Path) -> list[str]:
    """Returns the names of the steps that did not pass."""
    logs.mkdir(parents=True, exist_ok=True)
    failed = []
    for steps in stages:
        with ThreadPoolExecutor(len(steps)) as threads:
            passed = threads.map(lambda step: report(step, python, device, logs), steps)
        failed += [step.name for step, has_passed in zip(steps, passed, strict=True) if not has_passed]
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheels", type=Path, metavar="FOLDER", help="install what is missing from here, offline")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", default=ROOT / "runs" / "gpu-check")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu rehearses without a GPU")
    options = parser.parse_args()
    if options.wheels and not options.wheels.is_dir():
        parser.error(f"--wheels: {options.wheels} is no folder")
    stages = checks(options.device)
    python = sys.executable
    with tempfile.TemporaryDirectory() as folder:
        if options.wheels:
            stages = installing(options.wheels) + stages
            python = python_in(folder)
        failed = run_all(stages, python, options.device, options.logs)
    print(f"The logs are in {options.logs}.")
    if failed:
        sys.exit(f"These did not pass: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
