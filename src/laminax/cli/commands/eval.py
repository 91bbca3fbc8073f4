from pathlib import Path
from typing import Annotated

import typer

from laminax.cli import options


def command(
    run: options.Run,
    data: options.Data = None,
    whole: Annotated[
        bool, typer.Option("--whole", help="Evaluate all of a text, not its last tenth.")
    ] = False,
    episodes: Annotated[int | None, typer.Option(metavar="N", help="For an agent: how many to play.")] = None,
    gif: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For an agent: film the first episode.")
    ] = None,
    bindings: options.Bindings = None,
    imports: options.Imports = None,
) -> None:
    """Measure a run on held-out data, or replay an agent."""
    from laminax.pipelines import evaluate, training

    training.configure(None, imports=imports or ())
    values = evaluate(run, data or (), overrides=bindings or (), whole=whole, n_episodes=episodes, gif=gif)
    for name, value in values.items():
        print(f"{name} {value:.4f}")
