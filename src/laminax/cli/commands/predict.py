from pathlib import Path
from typing import Annotated

import typer

from laminax.cli import options


def command(
    run_or_model: Annotated[
        str,
        typer.Argument(
            metavar="RUN_OR_MODEL", help="A fine-tuned run, or the name or folder of a BERT with a head."
        ),
    ],
    input_path: Annotated[
        Path, typer.Argument(metavar="FILE", help="A table, a CoNLL file or lines of text.")
    ],
    output_path: Annotated[
        Path, typer.Option("--output", metavar="FILE", help="Ends in .csv, .tsv, .jsonl or .xlsx.")
    ],
    text: options.Text = None,
    text_pair: options.TextPair = None,
) -> None:
    """Copy a file's rows, adding a prediction and its score to each."""
    from laminax.pipelines import predict

    n_rows = predict(run_or_model, input_path, output_path, text=text, text_pair=text_pair)
    print(f"Wrote {n_rows:,} rows to {output_path}.")
