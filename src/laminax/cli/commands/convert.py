from pathlib import Path
from typing import Annotated

import typer

from laminax.cli import options


def command(
    checkpoint: Annotated[
        Path, typer.Argument(metavar="CHECKPOINT", help="Trax's model.pkl.gz, or the folder that holds it.")
    ],
    output_dir: Annotated[
        Path, typer.Option("--output-dir", metavar="RUN", help="A new folder for the run.")
    ],
    config: Annotated[
        str | None, typer.Option("--config", metavar="CONFIG", help="A gin file that binds train.model.")
    ] = None,
    bindings: options.Bindings = None,
    imports: options.Imports = None,
) -> None:
    """Turn a Trax checkpoint into a run folder."""
    from laminax.pipelines import convert, training

    training.configure(None, imports=imports or ())
    weights = convert(checkpoint, output_dir, config, overrides=bindings or ()).named_weights()
    print(
        f"Wrote {sum(it.size for it in weights.values()):,} weights in {len(weights)} arrays to {output_dir}."
    )
