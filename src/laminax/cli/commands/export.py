from pathlib import Path
from typing import Annotated

import typer

from laminax.cli import options


def command(
    run: options.Run,
    to: Annotated[Path, typer.Option("--to", metavar="PATH", help="A new folder; for --format jax, a file.")],
    format: Annotated[
        str, typer.Option("--format", metavar="FORMAT", help="huggingface, or jax for a jax.export file.")
    ] = "huggingface",
    imports: options.Imports = None,
) -> None:
    """Write a run's model for transformers, or for plain JAX."""
    from laminax.pipelines import export, training

    training.configure(None, imports=imports or ())
    export(run, to, format=format)
    print(f"Wrote {to}.")
