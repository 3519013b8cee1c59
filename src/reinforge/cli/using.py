"""Commands that use a finished run."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from reinforge.cli.options import (
    AnyPlayer,
    AsJson,
    Device,
    EnvArgs,
    Episodes,
    Explore,
    MaxSteps,
    OtherEnv,
    PolicyName,
    RunDir,
    RunSeed,
    Simulations,
    TrustCode,
    Which,
    Wrappers,
)
from reinforge.core.errors import SettingsError


def _in_json(columns: Mapping[str, Any]) -> dict[str, list[float | None]]:
    """JSON has no NaN, so an episode without a value gets null."""
    return {name: [None if math.isnan(value) else value for value in own.tolist()] for name, own in columns.items()}


def env_settings(env_args: str, wrappers: str | None) -> dict[str, Any]:
    from reinforge.storage.yaml_form import parse_yaml

    settings = {"env_args": parse_yaml(env_args, "--env-args")}
    if wrappers is not None:
        settings["wrappers"] = parse_yaml(wrappers, "--wrappers")
    return settings


def evaluate(
    player: AnyPlayer,
    episodes: Annotated[
        int | None, typer.Option(metavar="N", help="The number of episodes to play. Default: 10, or each prompt once.")
    ] = None,
    explore: Explore = False,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", help="The seed of the episodes. Default: the run's evaluation.seed, or 0."),
    ] = None,
    checkpoint: Which = None,
    env: OtherEnv = None,
    env_args: EnvArgs = "{}",
    wrappers: Wrappers = None,
    max_steps: MaxSteps = None,
    simulations: Simulations = 0,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Play episodes with a run's policy or any other player, and print the returns."""
    from reinforge.envs.infos import COST, means
    from reinforge.tools import playing

    given: dict[str, Any] = env_settings(env_args, wrappers) | {"simulations": simulations, "device": device}
    result = playing.evaluate(
        player, env, episodes, explore=explore, seed=seed, checkpoint=checkpoint, max_steps=max_steps, **given
    )
    if as_json:
        data = {name: getattr(result, name) for name in ("mean_return", "std_return", "mean_length")} | asdict(result)
        by_episode = "finals", "totals", "own_finals", "own_totals", "agent_returns"
        data |= {name: _in_json(getattr(result, name)) for name in by_episode}
        data["baselines"] = {name: own.returns for name, own in result.baselines.items()}
        print(json.dumps(data))
        return
    print(
        f"Mean return {result.mean_return:.2f} (deviation {result.std_return:.2f}) "
        f"over {len(result.returns)} episodes of {result.mean_length:.1f} steps on average"
    )
    run = playing.as_run(player)
    own = run.experiment.evaluation if run else None
    if own and own.explore and not explore:
        print("The policy acted greedily. To sample its actions, as this run's own evaluation did, pass --explore.")
    if len(result.by_agent) > 1 and not result.versus:
        print("By agent:", ", ".join(f"{agent} {earned:.2f}" for agent, earned in result.by_agent.items()))
    finals = {name: column for name, column in result.finals.items() if name != COST}
    for title, columns in (("at an episode's end", finals), ("summed over an episode", result.totals)):
        if columns:
            shown = ", ".join(f"{name} {mean:.4g}" for name, mean in means(columns).items())
            print(f"Info {title}, on average: {shown}")
    for opponent, records in result.versus.items():
        for seat, record in records.items():
            print(f"As {seat} against {opponent}: {record}")
    if result.gains or result.costs:
        print(f"Verdict: {'; '.join(result.verdict())}.")


def record(
    player: AnyPlayer,
    out: Annotated[Path, typer.Option(metavar="PATH", help="An empty folder, or for conversations a .jsonl file.")],
    episodes: Episodes = 10,
    explore: Explore = False,
    seed: RunSeed = None,
    checkpoint: Which = None,
    env: OtherEnv = None,
    env_args: EnvArgs = "{}",
    wrappers: Wrappers = None,
    data_format: Annotated[
        Literal["hdf5", "arrow"], typer.Option("--format", help="Minari's storage format.")
    ] = "hdf5",
    max_steps: MaxSteps = None,
) -> None:
    """Play episodes with any player, write them as a Minari dataset or conversations, and print the path."""
    from reinforge.tools import playing

    given: dict[str, Any] = env_settings(env_args, wrappers) | {"format": data_format, "max_steps": max_steps}
    folders = playing.record(player, out, env, episodes, explore=explore, seed=seed, checkpoint=checkpoint, **given)
    print(*folders, sep="\n")


def arena(
    env: Annotated[str, typer.Argument(metavar="ENV", help="A multi-agent env: an id or module:callable.")],
    contestants: Annotated[
        list[str],
        typer.Argument(
            metavar="CONTESTANT...", help="Runs, checkpoint folders, module:name, `random`, `mcts` or `minimax`."
        ),
    ],
    games: Annotated[
        int, typer.Option(metavar="N", min=1, help="The number of games for each pair, from each seat.")
    ] = 100,
    explore: Explore = False,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="The random seed.")] = 0,
    env_args: EnvArgs = "{}",
    wrappers: Wrappers = None,
    simulations: Simulations = 0,
    as_json: AsJson = False,
) -> None:
    """Play a round-robin tournament between players, and print the results by seat and the ratings."""
    from reinforge.tools.tournament import round_robin
    from reinforge.training.experiment import Experiment

    given = Experiment(env=env, **env_settings(env_args, wrappers))
    standings = round_robin(given.source(), contestants, games, explore, seed, simulations)
    print(json.dumps(asdict(standings)) if as_json else standings)


def estimate(
    path: RunDir,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SETTING=VALUE]...", help="The logs, as dataset=logs.csv dataset.probability=p."),
    ] = None,
    gamma: Annotated[float, typer.Option(metavar="X", help="The discount of the return that is estimated.")] = 1.0,
    explore: Explore = False,
    policy: PolicyName = None,
    checkpoint: Which = None,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="The random seed.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Estimate a policy's return from the logs of another, without an env."""
    from reinforge.cli.arguments import with_words
    from reinforge.tools import estimate as tool

    words = with_words({}, overrides or [], {})
    if words.keys() - {"dataset"}:
        raise SettingsError("an estimate takes only the settings of `dataset`")
    logs = words.get("dataset")
    found = tool.estimate(path, logs, gamma=gamma, explore=explore, name=policy, checkpoint=checkpoint, seed=seed)
    if as_json:
        methods = {name: estimated._asdict() for name, estimated in found.methods.items()}
        print(json.dumps({"value": found.value, "interval": found.interval} | asdict(found) | {"methods": methods}))
    else:
        print(found)


def play(
    player: AnyPlayer,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write an .mp4 or .gif instead of opening a window.")
    ] = None,
    episodes: Episodes = 1,
    max_steps: Annotated[int, typer.Option(metavar="N", min=1, help="Stop after N steps in total.")] = 10_000,
    explore: Explore = False,
    seed: RunSeed = None,
    checkpoint: Which = None,
    env: OtherEnv = None,
    env_args: EnvArgs = "{}",
    wrappers: Wrappers = None,
    simulations: Simulations = 0,
    human: Annotated[bool, typer.Option("--human", help="Play against the run yourself, in the terminal.")] = False,
    seat: Annotated[
        str | None, typer.Option(metavar="AGENT", help="With --human, the agent that you are. Default: the first.")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(metavar="X", min=0, help="With --human, how loosely the run plays. 0 is its best.")
    ] = None,
) -> None:
    """Watch a run's policy or any other player, and print each episode's return. Or play or chat with a run."""
    from reinforge.tools import playing

    given: dict[str, Any] = env_settings(env_args, wrappers)
    run = playing.as_run(player)
    chats = run is not None and run.experiment.network.language_model is not None
    if human or chats:
        from reinforge.tools.chat import chat
        from reinforge.tools.human import play_against

        if video:
            raise SettingsError("--video: does not apply with --human, or to a language model")
        lineup = playing.lineup_of(player, env, checkpoint, wrappers=given.get("wrappers"))
        style = {"explore": explore, "temperature": temperature, "simulations": simulations}
        if chats:
            chat(lineup, given["env_args"], seed, style)
        else:
            play_against(lineup, given["env_args"], seat, episodes, seed, style)
        return
    if seat is not None or temperature is not None:
        raise SettingsError("--seat and --temperature apply only with --human")
    given |= {"video": video, "max_steps": max_steps, "simulations": simulations}
    for episode in playing.play(player, env, episodes, explore=explore, seed=seed, checkpoint=checkpoint, **given):
        returns = ", ".join(f"{agent} {earned:.2f}" for agent, earned in episode.returns.items())
        print(f"{episode.length} steps, return of {returns}")


def report(
    paths: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Runs, or folders that hold runs.", exists=True)
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The HTML file to write.")] = Path("report.html"),
    png: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also draw the learning curves to this PNG file.")
    ] = None,
) -> None:
    """Write an HTML page that compares runs, and print its path."""
    from reinforge.tools.report import command

    command.report(paths, out, png=png)
    print(out)


def export(
    path: RunDir,
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="The .onnx or .c file to write, or for a language model the folder.")
    ],
    policy: PolicyName = None,
    checkpoint: Which = None,
    trust_code: TrustCode = False,
    batch: Annotated[int | None, typer.Option(metavar="N", min=1, help="A fixed batch size for the ONNX file.")] = None,
    float32: Annotated[
        bool, typer.Option("--float32", help="Give the ONNX file only float32 inputs and outputs, and no float64.")
    ] = False,
    outputs: Annotated[
        list[str] | None,
        typer.Option("--output", metavar="NAME", help="A further output: `probabilities` or `value`. May be repeated."),
    ] = None,
) -> None:
    """Export the greedy policy, with its preprocessing, as ONNX or as C, once it is checked over an episode.

    A language model becomes a folder that Transformers loads.
    """
    from reinforge.tools.deploy import export as exporter
    from reinforge.training.display import show_messages

    show_messages("info")
    form: dict[str, Any] = {"batch": batch, "float32": float32, "outputs": outputs or ()}
    exporter.export(path, file, policy, checkpoint=checkpoint, trust_code=trust_code, **form)


def serve(
    path: RunDir,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", help="The address to listen on. Any but loopback needs --token.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(metavar="N", min=0, max=65535, help="The port to listen on. 0 picks a free one.")
    ] = 8000,
    token: Annotated[
        str | None,
        typer.Option(
            metavar="TEXT", envvar="REINFORGE_TOKEN", help="The token that clients must send as Authorization: Bearer."
        ),
    ] = None,
    policy: PolicyName = None,
    checkpoint: Which = None,
    explore: Explore = False,
    device: Device = "cpu",
    trust_code: TrustCode = False,
    max_body_bytes: Annotated[int, typer.Option(metavar="N", min=1, help="The largest request body, in bytes.")] = 4
    * 2**20,
    max_episodes: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most episodes that may be open at once.")
    ] = 1000,
    idle_seconds: Annotated[
        float, typer.Option(metavar="S", min=0.001, help="Close an episode after it is idle for this many seconds.")
    ] = 600,
    log: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Log each decision to this .sqlite file, which is a dataset.")
    ] = None,
    origins: Annotated[
        list[str] | None,
        typer.Option("--allow-origin", metavar="URL", help="A site whose pages may call the server. May be repeated."),
    ] = None,
) -> None:
    """Serve a policy over HTTP, and print its address."""
    from reinforge.storage.loading import load_named
    from reinforge.tools.deploy import serving
    from reinforge.training.devices import move

    def load() -> tuple[Any, str]:
        loaded, version = load_named(path, policy, checkpoint, trust_code)
        move([loaded], device)
        return loaded, version

    loaded, version = load()
    limits = max_body_bytes, max_episodes, idle_seconds
    serving.serve(loaded, host, port, token, explore, *limits, log, version, load, origins or ())
