"""Reinforge's training speed as a ratio to its fastest peer, for each workload.

A short trial finds the peers' best library and setting. The two sides then run in turns, since a machine's speed
drifts, and the median of the ratios is reported.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import median

from workloads import WORKLOADS

HERE = Path(__file__).parent
SETTINGS = {
    "sb3": [["--threads=1"], ["--threads=2"], ["--threads=1", "--workers=2"]],
    "rejax": [[]],
    "rltools": [["--threads=1"], ["--threads=2"]],
    "sbx": [[], ["--workers=2"]],
    "rllib": [["--threads=1"], ["--threads=2"], ["--threads=1", "--workers=2"]],
}


def measure(options, workload, candidate, seconds):
    library, *flags = candidate
    python = sys.executable if library in ("reinforge", "env") else options.peer_python
    command = [python, HERE / "measure.py", library, workload, f"--seconds={seconds}", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(candidate)} failed on {workload}:\n{done.stderr}")
    result = json.loads(done.stdout.splitlines()[-1])
    print(
        f"  {workload}, {' '.join(candidate)}: {result['steps_per_second']:,.0f} steps/s, "
        f"first update after {result['first_update']:.1f} s, {result['megabytes']:.0f} MB",
        file=sys.stderr,
    )
    return result["steps_per_second"]


def fastest(options, workload, libraries):
    work = WORKLOADS[workload]
    candidates = [[library, *flags] for library in libraries for flags in SETTINGS[library]]
    if work.steps_per_update:
        # Reinforge takes its gradient steps in groups, so the peers do too where they can.
        candidates = [it if it[0] == "rltools" else [*it, "--grouped"] for it in candidates]
    # A process for each env is of no use with one env, and too many with hundreds.
    candidates = [it for it in candidates if "--workers=2" not in it or 1 < work.envs <= 16]
    if len(candidates) == 1:
        return candidates[0]
    return max(candidates, key=lambda candidate: measure(options, workload, candidate, options.seconds / 3))


def compare(options, workload):
    peers = [peer for peer in WORKLOADS[workload].peers if not options.peers or peer in options.peers]
    if not peers:
        sys.exit(f"{workload} has the peers {', '.join(WORKLOADS[workload].peers)}")
    peer = options.against or (WORKLOADS[workload].fastest if options.no_trial else None)
    sides = ["reinforge", *options.ours.split()], peer.split() if peer else fastest(options, workload, peers)
    rounds = [[measure(options, workload, side, options.seconds) for side in sides] for _ in range(options.rounds)]
    ratios = [ours / theirs for ours, theirs in rounds]
    ours, theirs = (median(speeds) for speeds in zip(*rounds, strict=True))
    # A tensor env is captured together with the policy, so it has no speed of its own.
    alone = "" if WORKLOADS[workload].tensor_env else f"{measure(options, workload, ['env'], options.seconds / 5):,.0f}"
    return (
        f"| {workload} | {ours:,.0f} | {' '.join(sides[1])} | {theirs:,.0f} | {alone} "
        f"| {median(ratios):.1f}x ({min(ratios):.1f} to {max(ratios):.1f}) |"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: {' '.join(WORKLOADS)}")
    parser.add_argument("--seconds", type=float, default=10)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", nargs="+", help="try only these")
    parser.add_argument("--no-trial", action="store_true", help="take the peer that workloads.py names as fastest")
    parser.add_argument("--against", help="take this peer, as in 'rllib --workers=2'")
    parser.add_argument("--ours", default="--workers=auto", help="flags of measure.py for Reinforge")
    parser.add_argument("--peer-python", default=HERE.parent / ".venv-peers/bin/python")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(unknown)}")
    if not Path(options.peer_python).exists():
        parser.error(f"{options.peer_python} does not exist. `make benchmark` installs the peers")
    print("| Workload | Reinforge, steps/s | Fastest peer | Its steps/s | Env alone | Ratio (range) |")
    print("|---|---|---|---|---|---|")
    for workload in options.workloads or WORKLOADS:
        print(compare(options, workload), flush=True)


if __name__ == "__main__":
    main()
