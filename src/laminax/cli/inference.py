"""The commands that use a trained model. They import the library on use, so that `--help` is quick."""

from pathlib import Path
from typing import Annotated, Any

import typer

from laminax.cli import options
from laminax.errors import ConfigError


def eval_command(
    run: options.Run,
    data: options.Data = None,
    whole: Annotated[
        bool, typer.Option("--whole", help="Evaluate all of the data, not the part held out.")
    ] = False,
    episodes: Annotated[int | None, typer.Option(metavar="N", help="For an agent: how many to play.")] = None,
    gif: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For an agent: film the first episode.")
    ] = None,
    bindings: options.Bindings = None,
    imports: options.Imports = None,
    encoding: options.Encoding = None,
) -> None:
    """Measure a run on held-out data, or replay an agent."""
    from laminax.pipelines import evaluate, training

    training.configure(None, imports=imports or ())
    values = evaluate(
        run,
        data or (),
        overrides=bindings or (),
        whole=whole,
        n_episodes=episodes,
        gif=gif,
        encoding=encoding,
    )
    print(values.table())


def generate_command(
    run_or_model: Annotated[
        str,
        typer.Argument(
            metavar="RUN_OR_MODEL", help="A run's folder, or a pretrained model's name or folder."
        ),
    ],
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text to continue or translate.")
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(metavar="N", help="The most new tokens; 200 by default for a language model."),
    ] = None,
    temperature: Annotated[float | None, typer.Option(metavar="T", help="0 is greedy; 1 by default.")] = None,
    top_k: Annotated[int | None, typer.Option(metavar="K", help="Draw from the K likeliest tokens.")] = None,
    top_p: Annotated[
        float | None,
        typer.Option(metavar="P", help="Draw from the fewest tokens that hold this probability."),
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Makes the text repeatable.")] = None,
    input_path: Annotated[
        Path | None, typer.Option("--input", metavar="FILE", help="Lines to translate.")
    ] = None,
    output_path: Annotated[
        Path | None,
        typer.Option("--output", metavar="FILE", help="Where to write them; else they are printed."),
    ] = None,
    beams: Annotated[
        int | None, typer.Option(metavar="N", help="Beams to translate with; 4 by default.")
    ] = None,
    imports: options.Imports = None,
    encoding: options.Encoding = None,
) -> None:
    """Continue a text with a language model, or translate lines."""
    from laminax.pipelines import generation, training, translation

    if output_path and not input_path:
        raise ConfigError("--output needs --input, the file to translate.")
    if input_path and prompt is not None:
        raise ConfigError("Give either --prompt or --input, not both.")
    training.configure(None, imports=imports or ())
    model = generation.TextModel.open(run_or_model)
    sampling = options.given(temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)

    if not model.translates:
        _refuse(options.given(input=input_path, beams=beams), f"{run_or_model} is a language model")
        text = prompt or ""
        for piece in generation.generate(model, text, **options.given(max_tokens=max_tokens), **sampling):
            print(text + piece, end="", flush=True)
            text = ""
        print(text)
        return

    _refuse(sampling, f"{run_or_model} translates by beam search")
    search = options.given(n_beams=beams, max_tokens=max_tokens)
    if input_path and output_path:
        translation.translate_file(model, input_path, output_path, **search, encoding=encoding)
    elif input_path or prompt is not None:
        lines = translation.read_lines(input_path, encoding) if input_path else (prompt or "").split("\n")
        for line in translation.translate(model, lines, **search):
            print(line)
    else:
        raise ConfigError(f"{run_or_model} translates. Give it --prompt TEXT or --input FILE.")


def _refuse(settings: dict[str, Any], reason: str) -> None:
    if flags := [f"--{name.replace('_', '-')}" for name in settings]:
        raise ConfigError(f"{reason}, so it cannot use {' or '.join(flags)}.")


def predict_command(
    run_or_model: Annotated[
        str,
        typer.Argument(
            metavar="RUN_OR_MODEL", help="A fine-tuned run, a run on images, or a BERT with a head."
        ),
    ],
    input_path: Annotated[
        Path,
        typer.Argument(metavar="INPUT", help="A table, a CoNLL file, lines of text or a folder of images."),
    ],
    output_path: Annotated[
        Path, typer.Option("--output", metavar="FILE", help="Ends in .csv, .tsv, .jsonl or .xlsx.")
    ],
    text: options.Text = None,
    text_pair: options.TextPair = None,
    imports: options.Imports = None,
    encoding: options.Encoding = None,
) -> None:
    """Write a prediction and its score for each row of a file, or each image."""
    from laminax.pipelines import predict, training

    training.configure(None, imports=imports or ())
    n_rows = predict(run_or_model, input_path, output_path, text=text, text_pair=text_pair, encoding=encoding)
    print(f"Wrote {n_rows:,} rows to {output_path}.")


def embed_command(
    run_or_model: Annotated[
        str, typer.Argument(metavar="RUN_OR_MODEL", help="A fine-tuned run, or a BERT's name or folder.")
    ],
    input_path: Annotated[Path, typer.Argument(metavar="FILE", help="A table, or lines of text.")],
    output_path: Annotated[
        Path, typer.Option("--output", metavar="FILE.npy", help="Gets a vector for each row.")
    ],
    text: options.Text = None,
    text_pair: options.TextPair = None,
    imports: options.Imports = None,
    encoding: options.Encoding = None,
) -> None:
    """Write a vector for each text of a file."""
    from laminax.pipelines import embed, training

    training.configure(None, imports=imports or ())
    n_rows, width = embed(
        run_or_model, input_path, output_path, text=text, text_pair=text_pair, encoding=encoding
    )
    print(f"Wrote {n_rows:,} vectors of {width} numbers to {output_path}.")


def export_command(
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
