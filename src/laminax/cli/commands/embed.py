from pathlib import Path
from typing import Annotated

import typer

from laminax.cli import options


def command(
    run_or_model: Annotated[
        str, typer.Argument(metavar="RUN_OR_MODEL", help="A fine-tuned run, or a BERT's name or folder.")
    ],
    input_path: Annotated[Path, typer.Argument(metavar="FILE", help="A table, or lines of text.")],
    output_path: Annotated[
        Path, typer.Option("--output", metavar="FILE.npy", help="Gets a vector for each row.")
    ],
    text: options.Text = None,
    text_pair: options.TextPair = None,
) -> None:
    """Write a vector for each text of a file."""
    from laminax.pipelines import embed

    n_rows, width = embed(run_or_model, input_path, output_path, text=text, text_pair=text_pair)
    print(f"Wrote {n_rows:,} vectors of {width} numbers to {output_path}.")
