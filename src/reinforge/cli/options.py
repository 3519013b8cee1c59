"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

RunDir = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder.", exists=True, file_okay=False)]
Steps = Annotated[str | None, typer.Option(metavar="N", help="Env steps in all, such as 1e6.")]
Source = Annotated[
    str, typer.Argument(metavar="ENV", help="An env id, module:callable, an experiment file, a preset or a table.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[SETTING=VALUE]...", help="Such as algorithm.learning_rate=1e-3.")
]
AlgorithmName = Annotated[str | None, typer.Option(metavar="NAME", help="See `reinforge options`. Default: ppo.")]
Episodes = Annotated[int, typer.Option(metavar="N", help="Whole episodes to play.")]
RunSeed = Annotated[int | None, typer.Option(metavar="N", help="Default: the run's.")]
Which = Annotated[str, typer.Option(metavar="WHICH", help="latest, best or its steps.")]
Explore = Annotated[bool, typer.Option("--explore", help="Sample actions, instead of taking the best.")]
MaxSteps = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, help="Truncate episodes here. Default: the run's evaluation.max_steps."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
OtherEnv = Annotated[str | None, typer.Option("--env", metavar="ENV", help="In place of the run's own env.")]
PolicyName = Annotated[str | None, typer.Option("--policy", metavar="NAME", help="Of a run that has several.")]
TrustCode = Annotated[bool, typer.Option("--trust-code", help="Import the code that the run names.")]
