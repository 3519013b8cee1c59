"""Trains each entry on its seeds, prints the table of greedy returns, and draws the learning curves.

Results are kept in --out, by default a new folder. Name it again to go on after an interruption.
"""

import argparse
import json
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean

import beating
import matplotlib
import searching
import studies
from matplotlib.figure import Figure

from reinforge.tools.report.charts import COLOURS, STYLE, draw_curve
from reinforge.tools.report.groups import Group

TARGETS = {
    "ppo-cartpole": 495,
    "ppo-acrobot": -82,
    "ppo-pendulum": -200,
    "ppo-lunarlander": 240,
    "ppo-halfcheetah": 3000,
    "ppo-hopper": 2300,
    "ppo-walker2d": 2800,
    "ppo-lstm-cartpole": 475,
    "a2c-cartpole": 475,
    "dqn-cartpole": 475,
    "dqn-acrobot": -85,
    "dqn-mountaincar": -115,
    "sac-pendulum": -170,
    "td3-pendulum": -170,
    "tqc-pendulum": -170,
    "sac-halfcheetah": 9000,
    "appo-cartpole": 450,
    "impala-cartpole": 450,
    "mappo-spread": -40,
    "ddpg-pendulum": -170,
    "crossq-halfcheetah": 7000,
    "ppo-pong": 15,
    "pqn-breakout": 20,
    "pqn-freeway": 50,
    "ppo-tours": -4.05,
    "mat-spread": -38,
    "jrpo-spread": -38,
    "vdn-spread": -50,
    "qmix-spread": -50,
}
ENTRIES = {name: studies.plain(name) for name in TARGETS} | {
    "bc-cartpole": studies.cloning,
    "gail-cartpole": studies.gail,
    "marwil-pendulum": studies.marwil,
    "dqn-her-bits": studies.successes,
    "sac-her-parking": studies.parking,
    "ppo-minigrid-door": studies.doors,
    "self-play-kuhn": studies.poker,
    "ppo-plant": beating.plant,
    "ppo-halfcheetah-speed-limit": beating.speed_limit("ppo-halfcheetah-speed-limit"),
    "ppo-hopper-speed-limit": beating.speed_limit("ppo-hopper-speed-limit"),
    "dagger-hopper": beating.student,
    "sac-demos-mountaincar": beating.demonstrations,
    "rainbow-breakout": studies.rainbow_and_dqn,
    "offline-pendulum": studies.mixed_pendulum,
    "self-play-tictactoe": studies.against("self-play-tictactoe", "minimax:9", "losses"),
    "self-play-connect-four": studies.against("self-play-connect-four", "minimax:2", "wins"),
    "alphazero-connect-four": searching.connect_four,
    "alphazero-othello": searching.othello,
    "alphazero-dots-and-boxes": searching.dots_and_boxes,
    "dreamer-cartpole-swingup": studies.dreaming("dreamer-cartpole-swingup"),
    "dreamer-walker-walk": studies.dreaming("dreamer-walker-walk"),
    "dreamer-breakout": studies.dreaming("dreamer-breakout"),
    "rainbow-breakout-briefly": studies.rainbow_briefly,
    "search-tours": searching.tours,
    "ppo-defaults-halfcheetah": studies.plain("HalfCheetah-v5", steps=1_000_000),
    "sac-defaults-pendulum": studies.plain("Pendulum-v1", algorithm="sac", steps=20_000),
}
TARGETS |= {"marwil-pendulum": -500, "dqn-her-bits": 90, "sac-her-parking": -8}
TARGETS |= {"ppo-minigrid-door": 90, "self-play-kuhn": 0.06}
TARGETS |= {"bc-cartpole": 475, "gail-cartpole": 450, "ppo-defaults-halfcheetah": 1400, "sac-defaults-pendulum": -200}
TARGETS |= {"ppo-halfcheetah-speed-limit": 2600, "ppo-hopper-speed-limit": 1600}
TARGETS |= {"dagger-hopper": 2300, "sac-demos-mountaincar": 90}
TARGETS |= {"alphazero-connect-four": 0.85, "alphazero-othello": 0.85}
TARGETS |= {"alphazero-dots-and-boxes": 50, "search-tours": -3.9}
ONE_SEED = "-othello", "ppo-pong", "-tictactoe", "-connect-four", "-defaults-"
OTHER_SEEDS = {"ppo-cartpole": 5, "ppo-plant": 5, "sac-halfcheetah": 2}
# Presets are tuned on lower seeds.
FIRST_SEED = 100


def result_files(out, name):
    seeds = 1 if any(part in name for part in ONE_SEED) else OTHER_SEEDS.get(name, 3)
    return [out / f"{name}.{seed}.json" for seed in range(FIRST_SEED, FIRST_SEED + seeds)]


def measure(file):
    name, seed = file.stem.split(".")
    started = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        figures, run = ENTRIES[name](Path(folder), int(seed))
        curve = [{key: row[key] for key in ("steps", "episode_return")} for row in run.metrics] if run else []
    file.write_text(json.dumps({"figures": figures, "curve": curve}))
    print(name, seed, figures, f"{time.process_time() - started:.0f} s", flush=True)


def print_table(results):
    print("| Entry | Steps | Mean | By seed | Target |\n|---|---|---|---|---|")
    for name, seeds in results.items():
        steps = f"{seeds[0]['curve'][-1]['steps']:,}" if seeds[0]["curve"] else ""
        for figure in seeds[0]["figures"]:
            values = [seed["figures"][figure] for seed in seeds]
            digits = 2 if 0 < abs(fmean(values)) < 10 else 0
            by_seed = ", ".join(f"{it:.{digits}f}" for it in values) if len(values) > 1 else ""
            title, target = (f"`{name}`, {figure}", "") if figure else (f"`{name}`", TARGETS[name])
            print(f"| {title} | {steps} | {fmean(values):.{digits + 1}f} | {by_seed} | {target} |")


@matplotlib.rc_context(STYLE)
def draw(results, file, columns=4):
    drawn = {name: [seed["curve"] for seed in seeds] for name, seeds in results.items() if seeds[0]["curve"]}
    columns = min(columns, len(drawn))
    rows = -(-len(drawn) // columns)
    figure = Figure((3 * columns + 1, 2.1 * rows + 0.5), layout="constrained")
    for index, (name, curves) in enumerate(drawn.items(), 1):
        axes = figure.add_subplot(rows, columns, index, title=name)
        axes.axhline(TARGETS[name], color="grey", linestyle="--", linewidth=1)
        draw_curve(axes, *Group({}, metrics=curves).curves("episode_return"), COLOURS[0])
    figure.supxlabel("env steps")
    figure.supylabel("training return")
    figure.savefig(file, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entries", nargs="*", help=f"default: {' '.join(ENTRIES)}")
    parser.add_argument("--out", type=Path, default=Path("runs", time.strftime("scores-%Y%m%d-%H%M%S")))
    parser.add_argument("--picture", type=Path, help="default: curves.png in --out")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="runs at once, on one thread each")
    options = parser.parse_args()
    if unknown := set(options.entries) - set(ENTRIES):
        parser.error(f"no such entry: {', '.join(unknown)}")
    options.out.mkdir(parents=True, exist_ok=True)
    files = {name: result_files(options.out, name) for name in options.entries or ENTRIES}
    os.environ["OMP_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
        list(pool.map(measure, [file for own in files.values() for file in own if not file.exists()]))
    results = {name: [json.loads(file.read_text()) for file in own] for name, own in files.items()}
    print_table(results)
    if any(seeds[0]["curve"] for seeds in results.values()):
        draw(results, options.picture or options.out / "curves.png")


if __name__ == "__main__":
    main()
