from pathlib import Path
from typing import Annotated

import typer


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN", help="The folders of the runs.")],
    output_path: Annotated[
        Path | None, typer.Option("--output", metavar="FILE", help="By default, curves.png in the first run.")
    ] = None,
    metrics: Annotated[
        list[str] | None,
        typer.Option("--metric", metavar="NAME", help="By default, the loss and all eval metrics."),
    ] = None,
) -> None:
    """Draw the curves of one run or several as a PNG."""
    from laminax.pipelines import plot

    output_path = output_path or runs[0] / "curves.png"
    names = plot(runs, output_path, metrics=metrics or ())
    print(f"Drew {', '.join(names)} in {output_path}.")
