"""Installs the lowest version that pyproject.toml allows of each core dependency, and trains with those.

They go into .venv-floors, which takes several gigabytes, since PyTorch comes with CUDA.
"""

import shlex
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
COMMANDS = [
    "--help",
    "options ppo",
    "check CartPole-v1",
    "train CartPole-v1 --steps 2e4 --run-dir ppo engine=captured evaluation.episodes=2",
    "resume ppo --steps 3e4",
    "evaluate ppo --checkpoint best",
    "train dqn-cartpole --steps 3e3 engine=captured algorithm.prioritized=true",
    "train sac-pendulum --steps 1500 engine=captured",
    "train ppo-lstm-cartpole --steps 2e3 engine=captured workers=2",
    "train FrozenLake-v1 --steps 2e3 --run-dir lake",
    "resume lake --steps 4e3",
    "train tests.games:Turns --steps 4e3 self_play=true evaluation.episodes=2",
]


def main() -> None:
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    lowest = [it.replace(">=", "==") for it in dependencies]
    print(*lowest, flush=True)
    programs = ROOT / ".venv-floors" / "bin"
    subprocess.run([sys.executable, "-m", "venv", programs.parent], check=True)
    subprocess.run([programs / "pip", "install", "--quiet", "--no-compile", "--editable", ROOT, *lowest], check=True)
    with tempfile.TemporaryDirectory() as folder:
        # The games of the tests need no extra, unlike PettingZoo's own.
        Path(folder, "tests").symlink_to(ROOT / "tests")
        for command in COMMANDS:
            print(f"$ reinforge {command}", flush=True)
            words = [programs / "reinforge", *shlex.split(command)]
            subprocess.run(words, cwd=folder, stdout=subprocess.DEVNULL, check=True)
    print("The lowest allowed versions work.")


if __name__ == "__main__":
    main()
