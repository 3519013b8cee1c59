"""Installs a Python for Windows and one for ARM, with Reinforge's dependencies, to be run on x86-64 Debian."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".platforms"
EXTRAS = ("onnx", "report", "serve")
TEST_PACKAGES = ("httpx", "hypothesis", "pygame-ce", "pytest", "pytest-xdist")
# Later releases for ARM on PyPI need gigabytes of CUDA.
ARM_TORCH = "torch==2.10.0"

# Rust's standard library asks for this function, which Wine 8 lacks.
PROCESS_PRNG = """
#include <windows.h>
BOOLEAN NTAPI SystemFunction036(PVOID buffer, ULONG size);
__declspec(dllexport) BOOL WINAPI ProcessPrng(PBYTE buffer, SIZE_T size) { return SystemFunction036(buffer, size); }
"""


class Emulated(NamedTuple):
    """The command that starts another platform's Python, and its environment."""

    python: list[str]
    environment: dict[str, str]


def run(*command, **options):
    subprocess.run([str(word) for word in command], check=True, **options)


def require(programs, advice):
    missing = [program for program in programs if not shutil.which(program)]
    if missing:
        sys.exit(f"{', '.join(missing)} is missing. {advice}")


def is_installed(folder):
    marker = folder / "installed"
    changed = max((ROOT / name).stat().st_mtime for name in ("pyproject.toml", "constraints.txt"))
    return marker.exists() and marker.stat().st_mtime >= changed


def install_packages(target, wheel_platform, torch=None):
    """Unpacks the other platform's wheels into `target`, in the tested versions."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    packages = [*project["dependencies"], *TEST_PACKAGES]
    for extra in EXTRAS:
        packages += project["optional-dependencies"][extra]
    pins = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    if torch:
        packages = [torch if package.startswith("torch") else package for package in packages]
        pins = [pin for pin in pins if not pin.startswith("torch")]
    constraints = target.with_name("constraints.txt")
    constraints.write_text("\n".join(pins), encoding="utf-8")
    options = ["--python-platform", wheel_platform, "--python-version", "3.11", "--constraint", constraints]
    run(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", target, *options, *packages)
    run(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--target", target, "--no-deps", "--editable", ROOT)
    # The path in it is for this platform. PYTHONPATH leads to the source.
    for link in target.glob("*reinforge*.pth"):
        link.unlink()
    # An emulated compiler would take many minutes. Some packages hold files that do not compile.
    if platform.python_version_tuple()[:2] == ("3", "11"):
        subprocess.run([sys.executable, "-m", "compileall", "-qq", target], check=False, capture_output=True)


def windows():
    """Returns conda-forge's Python for Windows, under Wine."""
    advice = "Install Debian's wine, wine64 and gcc-mingw-w64-x86-64-win32, and micromamba."
    require(["wine", "x86_64-w64-mingw32-gcc", "micromamba"], advice)
    folder = FOLDER / "windows"
    home = folder / "python"
    environment = os.environ | {
        "WINEPREFIX": str(folder / "prefix"),
        "WINEDEBUG": "-all",
        # Wine's own C library lacks functions that NumPy calls, and its processor groups confuse OpenMP.
        "WINEDLLOVERRIDES": "ucrtbase=n,b;mscoree=;mshtml=",
        "KMP_AFFINITY": "disabled",
        "WINEPATH": f"Z:{home};Z:{home}/Library/bin",
        "PYTHONPATH": f"Z:{ROOT}/src",
    }
    if not is_installed(folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        conda = ["--platform", "win-64", "--override-channels", "--channel", "conda-forge", "--prefix", home]
        run("micromamba", "create", "--yes", "--quiet", *conda, "python=3.11", "vc14_runtime", "ucrt")
        compiler = ["x86_64-w64-mingw32-gcc", "-shared", "-o", home / "bcryptprimitives.dll"]
        run(*compiler, "-x", "c", "-", "-ladvapi32", input=PROCESS_PRNG, text=True)
        install_packages(home / "Lib/site-packages", "x86_64-pc-windows-msvc")
        run("wine", "winecfg", "-v", "win10", env=environment)
        (folder / "installed").touch()
    return Emulated(["wine", str(home / "python.exe")], environment)


def unpack_debian(folder, root, packages):
    """Unpacks Debian's arm64 packages with all that they need. The lists of this machine's apt stay as they are."""
    for part in ("lists", "archives"):
        (folder / part / "partial").mkdir(parents=True)
    (folder / "status").touch()
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Dir::State::lists": folder / "lists",
        "Dir::State::status": folder / "status",
        "Dir::Cache": folder,
        "Debug::NoLocking": "true",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    run(*apt, "update")
    run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *packages)
    for package in (folder / "archives").glob("*.deb"):
        run("dpkg", "--extract", package, root)


def describe_processor(root):
    """qemu looks for files in `root` first. ONNX Runtime crashes on the description of an x86 processor."""
    lines = [
        "Features\t: fp asimd atomics fphp asimdhp asimdrdm lrcpc asimddp",
        "CPU implementer\t: 0x41",
        "CPU architecture: 8",
        "CPU variant\t: 0x4",
        "CPU part\t: 0xd0c",
        "CPU revision\t: 1",
    ]
    cores = ["\n".join([f"processor\t: {core}", *lines, "", ""]) for core in range(os.cpu_count())]
    (root / "proc").mkdir(exist_ok=True)
    (root / "proc/cpuinfo").write_text("".join(cores), encoding="utf-8")


def arm():
    """Returns Debian's Python for arm64, under qemu."""
    require(["qemu-aarch64", "apt-get"], "Install Debian's qemu-user.")
    folder = FOLDER / "arm"
    root = folder / "root"
    python = folder / "python"
    if not is_installed(folder):
        shutil.rmtree(folder, ignore_errors=True)
        unpack_debian(folder / "apt", root, ["python3.11", "libstdc++6", "libgomp1"])
        install_packages(root / "usr/lib/python3/dist-packages", "aarch64-manylinux_2_28", ARM_TORCH)
        describe_processor(root)
        # Python takes this script for `sys.executable`, so the processes that it starts are emulated too.
        words = ["qemu-aarch64", "-cpu", "neoverse-n1", "-L", root, "-0", python, root / "usr/bin/python3.11"]
        python.write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n', encoding="utf-8")
        python.chmod(0o755)
        (folder / "installed").touch()
    paths = {"PYTHONHOME": str(root / "usr"), "PYTHONPATH": str(ROOT / "src")}
    return Emulated([str(python)], os.environ | paths)
