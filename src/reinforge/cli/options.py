"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

RunDir = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", exists=True, file_okay=False)]
NewRunDir = Annotated[
    str | None, typer.Option(metavar="DIR", help="The run folder. Default: a new folder under runs/.")
]
Steps = Annotated[
    str | None,
    typer.Option(metavar="N", help="The total number of env steps, such as 1e6. Offline, these are gradient steps."),
]
Source = Annotated[
    str, typer.Argument(metavar="ENV", help="An env id, module:callable, an experiment file, a preset or a data table.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[SETTING=VALUE]...", help="Settings to override, such as algorithm.learning_rate=1e-3."),
]
AlgorithmName = Annotated[
    str | None, typer.Option(metavar="NAME", help="The algorithm, as listed by `reinforge options`. Default: ppo.")
]
Episodes = Annotated[int, typer.Option(metavar="N", help="The number of episodes to play.")]
RunSeed = Annotated[int | None, typer.Option(metavar="N", help="The random seed. Default: the run's seed.")]
Which = Annotated[
    str | None,
    typer.Option(
        metavar="WHICH",
        help="The checkpoint to use: latest, best, a number of steps or snapshot-STEPS. Default: latest, or with "
        "constraints best.",
    ),
]
AnyPlayer = Annotated[
    str,
    typer.Argument(
        metavar="PLAYER",
        help="A run folder. With --env, any player: module:name, a zip, `random`, `mcts` or `minimax`.",
    ),
]
EnvArgs = Annotated[str, typer.Option(metavar="YAML", help="The env's arguments, such as '{max_cycles: 50}'.")]
Wrappers = Annotated[str | None, typer.Option(metavar="YAML", help="A list of env wrappers, as in an experiment.")]
Explore = Annotated[bool, typer.Option("--explore", help="Sample actions instead of acting greedily.")]
MaxSteps = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Truncate episodes after N steps. Default: the run's evaluation.max_steps."),
]
Simulations = Annotated[
    int, typer.Option(metavar="N", min=0, max=100_000, help="Let a run's policy search N positions before each action.")
]
Device = Annotated[
    str, typer.Option(metavar="NAME", help="Where the policy runs: cpu, cuda, or auto to choose as training does.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
OtherEnv = Annotated[str | None, typer.Option("--env", metavar="ENV", help="An env to use in place of the run's own.")]
PolicyName = Annotated[
    str | None, typer.Option("--policy", metavar="NAME", help="The policy to use, if the run has several.")
]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Allow importing the Python code that the run names.")]
