from typing import Annotated

import typer

from laminax.cli import options


def command(
    run: options.Run,
    data: options.Data = None,
    whole: Annotated[
        bool, typer.Option("--whole", help="Evaluate all of a text, not its last tenth.")
    ] = False,
    bindings: options.Bindings = None,
    imports: options.Imports = None,
) -> None:
    """Measure a run on its held-out data, or on another file's."""
    from laminax.pipelines import training

    training.configure(None, imports=imports or ())
    for name, value in training.evaluate(run, data or (), bindings or (), whole).items():
        print(f"{name} {value:.4f}")
