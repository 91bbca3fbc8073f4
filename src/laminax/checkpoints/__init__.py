"""Named arrays on disk: our own checkpoints, and readers for the files of other frameworks."""

from laminax.checkpoints.content import Checkpoint
from laminax.checkpoints.failures import DamagedCheckpointError
from laminax.checkpoints.files import load_file, read_checkpoint, save_file, write_checkpoint
from laminax.checkpoints.hub_files import read_hub_weights
from laminax.checkpoints.store import CheckpointStore
from laminax.checkpoints.tensorflow_files import list_tensorflow_variables, read_tensorflow_checkpoint
from laminax.checkpoints.torch_files import read_torch_checkpoint
from laminax.checkpoints.trax_files import TraxCheckpoint, read_trax_checkpoint

__all__ = [
    "Checkpoint",
    "CheckpointStore",
    "DamagedCheckpointError",
    "TraxCheckpoint",
    "list_tensorflow_variables",
    "load_file",
    "read_checkpoint",
    "read_hub_weights",
    "read_tensorflow_checkpoint",
    "read_torch_checkpoint",
    "read_trax_checkpoint",
    "save_file",
    "write_checkpoint",
]
