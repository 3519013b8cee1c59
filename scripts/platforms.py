"""Runs the tests that depend on the platform under Wine, and under qemu for ARM.

The first run installs each platform into .platforms. Further options go to pytest, in place of those tests.
"""

import argparse
import subprocess
import sys

import emulators

PLATFORMS = {"windows": emulators.windows, "arm": emulators.arm}
TESTS = [
    "tests/capture/test_operations.py",
    "tests/capture/test_loops.py",
    "tests/envs/process/test_channel.py",
    "tests/test_platforms.py",
]
# Workers are the same on ARM as on any Linux, and starting each takes a minute there.
ONLY_ON = {"windows": ["tests/envs/process/test_workers.py"], "arm": []}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(PLATFORMS))
    arguments, options = parser.parse_known_args()
    failed = []
    for name in [arguments.only] if arguments.only else PLATFORMS:
        print(f"== {name}", flush=True)
        python, environment = PLATFORMS[name]()
        command = [*python, "-m", "pytest", "-q", "-p", "no:cacheprovider", *(options or TESTS + ONLY_ON[name])]
        # Python under Wine starts only if its standard streams are pipes or a terminal.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "bufsize": 0}
        with subprocess.Popen(command, cwd=emulators.ROOT, env=environment, **pipes) as tests:
            while output := tests.stdout.read(4096):
                sys.stdout.buffer.write(output)
                sys.stdout.flush()
        if tests.returncode:
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
