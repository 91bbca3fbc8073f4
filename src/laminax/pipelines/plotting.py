"""Drawing runs' logs as curves."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from laminax import atomic
from laminax.arguments import PathLike
from laminax.checkpoints.failures import writing
from laminax.errors import ConfigError, DataError, did_you_mean, import_extra
from laminax.runs.folder import RunFolder

_STYLES = {"train": {"linestyle": "--", "alpha": 0.6}, "eval": {"marker": "o", "markersize": 3}}


def plot(runs: Sequence[PathLike], output_path: PathLike, *, metrics: Sequence[str] = ()) -> list[str]:
    """Draws a panel for each metric and a colour for each run, and returns the metrics' names.

    By default they are the loss and whatever the runs evaluated.
    """
    logs = {str(run): RunFolder(run).lines() for run in runs}
    for run, lines in logs.items():
        if not lines:
            raise DataError(f"{run} has no {RunFolder.METRICS} with lines to draw.")
    lines = [line for log in logs.values() for line in log]
    logged = [
        name for name in dict.fromkeys(key for line in lines for key in line) if name not in ("step", "split")
    ]
    for name in metrics:
        if name not in logged:
            raise ConfigError(
                f'No run logged "{name}".{did_you_mean(name, logged)} They logged: {", ".join(logged)}.'
            )
    evaluated = {key for line in lines if line["split"] == "eval" for key in line}
    names = list(metrics) or [name for name in logged if name in evaluated | {"loss"}] or logged

    n_columns = min(len(names), 3)
    n_rows = math.ceil(len(names) / n_columns)
    library = import_extra("matplotlib.figure", "plot", "Plotting")
    figure = library.Figure(figsize=(5 * n_columns, 3.6 * n_rows), layout="constrained")
    for panel, name in enumerate(names, start=1):
        axes = figure.add_subplot(n_rows, n_columns, panel, xlabel="step", title=name)
        for colour, (run, log) in enumerate(logs.items()):
            for split, style in _STYLES.items():
                points = [
                    (it["step"], it[name]) for it in log if it["split"] == split and it.get(name) is not None
                ]
                if points:
                    axes.plot(
                        *zip(*points, strict=True),
                        color=f"C{colour}",
                        label=f"{_label(run, logs)} {split}",
                        **style,
                    )
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    output = atomic.destination(output_path)
    if not any(output.parent.resolve() == RunFolder(run).path.resolve() for run in runs):
        output = output.resolve()  # A link of the user's is followed, and one in a run is replaced.
    with writing(output), atomic.replacing(output) as file:
        figure.savefig(file, format=Path(output_path).suffix[1:] or "png", dpi=120)
    return names


def _label(run: str, runs: Iterable[str]) -> str:
    name = Path(run).resolve().name
    return name if sum(Path(other).resolve().name == name for other in runs) == 1 else run
