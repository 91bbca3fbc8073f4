"""Opening a run, in the same way for every job."""

import logging
from pathlib import Path

from laminax.arguments import PathLike
from laminax.checkpoints import CheckpointStore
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
