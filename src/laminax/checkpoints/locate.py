"""Finding the checkpoint that a path means."""

from pathlib import Path

from laminax.arguments import PathLike
from laminax.checkpoints.content import Checkpoint
from laminax.checkpoints.files import MANIFEST, load_file, read_checkpoint
from laminax.checkpoints.store import CheckpointStore
from laminax.checkpoints.trax_files import TraxCheckpoint, is_trax_checkpoint, read_trax_checkpoint
from laminax.errors import CheckpointError

TRAX_FILE = "model.pkl.gz"


def read_any(path: PathLike) -> Checkpoint | TraxCheckpoint:
    """Reads one of our files or checkpoint folders, a run's newest checkpoint, or a checkpoint of Trax's."""
    path = Path(path).expanduser()
    if path.name == TRAX_FILE and not path.exists() and (path.parent / "checkpoints").is_dir():
        path = path.parent  # Where a program written for Trax looks for its run's weights.
    if (path / MANIFEST).exists():
        return read_checkpoint(path)
    if (path.parent / MANIFEST).exists() and path.exists():
        return read_checkpoint(path.parent)
    if path.is_dir():
        if newest := CheckpointStore(path).latest():
            return newest
        if not (path / TRAX_FILE).exists():
            raise CheckpointError(f"{path} holds no checkpoint.")
        path = path / TRAX_FILE
    if not path.exists():
        raise CheckpointError(f"There is no checkpoint at {path}.")
    return read_trax_checkpoint(path) if is_trax_checkpoint(path) else load_file(path)
