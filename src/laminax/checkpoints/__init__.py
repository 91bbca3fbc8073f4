"""Named arrays on disk: our own checkpoints, and readers for the files of other frameworks."""

from laminax.checkpoints.content import Checkpoint
from laminax.checkpoints.failures import DamagedCheckpointError
from laminax.checkpoints.files import load_file, read_checkpoint, save_file, write_checkpoint
from laminax.checkpoints.store import CheckpointStore

__all__ = [
    "Checkpoint",
    "CheckpointStore",
    "DamagedCheckpointError",
    "load_file",
    "read_checkpoint",
    "save_file",
    "write_checkpoint",
]
