"""Opening a run, in the same way for every job."""

import logging
from collections.abc import Sequence
from pathlib import Path

from laminax.arguments import PathLike
from laminax.checkpoints import CheckpointStore
from laminax.layers import Layer
from laminax.models.pretrained.remembering import recalling
from laminax.supervised import runs
from laminax.supervised.run_folder import RunFolder


def is_run(name: PathLike) -> bool:
    folder = Path(name).expanduser()
    return folder.is_dir() and ((folder / RunFolder.CONFIG).exists() or bool(CheckpointStore(folder).steps()))


def best_step(run: PathLike) -> int | None:
    """The step to use, which is logged: the best if the run ranks its checkpoints; None for the newest."""
    if (step := runs.require_checkpoints(run).best_step()) is not None:
        logging.getLogger("laminax").info("Using step %d of %s, which evaluated best.", step, run)
    return step


def load_model(run: PathLike, step: int | str | None, overrides: Sequence[str] = ()) -> Layer:
    """The run's model, built without any pretrained one that it began with."""
    with recalling(RunFolder(run).path, models=True):
        return runs.load(run, step=step, overrides=overrides)
