"""Trains and evaluates other people's envs, with the very commands that the manual shows for them."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAGE = Path(__file__).parent.parent / "docs/ecosystem.md"
# No display is needed, and dm_control would otherwise look for one.
ENVIRONMENT = {"MUJOCO_GL": "disable", "SDL_VIDEODRIVER": "dummy"} | os.environ


def reinforge(*words):
    """The last line that it printed. Some packages greet on being imported."""
    done = subprocess.run([sys.executable, "-m", "reinforge", *words], capture_output=True, text=True, env=ENVIRONMENT)
    if done.returncode:
        raise RuntimeError(done.stderr)
    return done.stdout.splitlines()[-1]


def main():
    commands = [shlex.split(it) for it in re.findall(r"^reinforge (train .*)$", PAGE.read_text("utf-8"), re.MULTILINE)]
    chosen = [it for it in commands if any(word in it[1] for word in sys.argv[1:] or [""])]
    if not chosen:
        sys.exit(f"no env in {PAGE.name} has {' or '.join(sys.argv[1:])} in its name")
    failures = 0
    print("| Env | Mean return | Seconds |\n|---|---|---|")
    for words in chosen:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            try:
                reinforge(*words, "--run-dir", folder)
                outcome = f"{json.loads(reinforge('evaluate', folder, '--json'))['mean_return']:.3g}"
            except RuntimeError as error:
                print(error, file=sys.stderr)
                failures, outcome = failures + 1, "failed"
        print(f"| {words[1]} | {outcome} | {time.monotonic() - began:.0f} |", flush=True)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
