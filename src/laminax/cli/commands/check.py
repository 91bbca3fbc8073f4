from laminax.cli import options


def command(
    config: options.Config,
    data: options.Data = None,
    bindings: options.Bindings = None,
    imports: options.Imports = None,
) -> None:
    """Show each layer's shapes and weight count, without training."""
    from rich import box, console, table

    from laminax.pipelines import training

    training.configure(config, data or (), bindings or (), imports or ())
    summary, terminal = training.check(), console.Console(markup=False)
    if not terminal.is_terminal:
        print(summary)
        return
    *texts, count = summary.HEADINGS
    columns = [
        *(table.Column(it, overflow="fold") for it in texts),
        table.Column(count, justify="right", no_wrap=True),
    ]
    shown = table.Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for row in summary.cells():
        shown.add_row(*row)
    terminal.print(shown)
