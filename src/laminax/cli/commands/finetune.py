from pathlib import Path
from typing import Annotated

import typer

from laminax.cli import options


def command(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A BERT's Hugging Face name, or its folder.")],
    train_path: Annotated[Path, typer.Option("--train", metavar="FILE", help="A table, or a CoNLL file.")],
    output_dir: options.OutputDir,
    eval_path: Annotated[
        Path | None,
        typer.Option("--eval", metavar="FILE", help="By default, a tenth of --train is held out."),
    ] = None,
    text: Annotated[str | None, typer.Option(metavar="COLUMN", help='The texts; "text" by default.')] = None,
    text_pair: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="A second text for each row.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help='The labels; "label" by default.')
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            "--task", metavar="TASK", help="classification, regression or tagging; else the labels decide."
        ),
    ] = None,
    epochs: Annotated[
        int | None, typer.Option(metavar="N", help="3 by default; more for a small file.")
    ] = None,
    bindings: options.Bindings = None,
    imports: options.Imports = None,
) -> None:
    """Train a pretrained BERT on labelled texts, or resume its run.

    Beside any binding of train, --set takes finetune.learning_rate, .batch_size, .max_length, .warmup,
    .dropout, .held_out and .seed.
    """
    from laminax.pipelines import finetune, training

    training.configure(None, (), bindings or (), imports or ())
    flags = options.given(
        eval_path=eval_path, text=text, text_pair=text_pair, label=label, task=task, epochs=epochs
    )
    print(finetune(model, train_path, output_dir, **flags))
