from typing import Annotated

import typer

from laminax.cli import options


def command(
    config: options.Config,
    output_dir: options.OutputDir,
    data: options.Data = None,
    bindings: options.Bindings = None,
    imports: options.Imports = None,
    coordinator: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where process 0 listens.")
    ] = None,
    num_processes: Annotated[
        int | None, typer.Option(metavar="N", help="How many processes train together.")
    ] = None,
    process_id: Annotated[
        int | None, typer.Option(metavar="I", help="Which of them this is, from 0.")
    ] = None,
) -> None:
    """Train a model as a config says, or resume its run."""
    from laminax.pipelines import training

    training.configure(config, data or (), bindings or (), imports or ())
    training.train(output_dir, coordinator, num_processes, process_id)
