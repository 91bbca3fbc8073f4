"""Reading back what an agent keeps beside its training state."""

from typing import Any

import jax

from laminax import trees
from laminax.checkpoints import Checkpoint
from laminax.errors import CheckpointError
from laminax.layers.base import files, loading
from laminax.trees import Tree


def restored_memory(memory: Tree, checkpoint: Checkpoint) -> Tree:
    saved = files.under("memory", checkpoint.state)
    if problems := loading.misfits(trees.named_leaves(memory), saved):
        raise CheckpointError(
            f"The checkpoint of step {checkpoint.step} does not fit this agent's memory:"
            f"{loading.listed(problems)}\nGo back to the settings that made it, or choose another output_dir."
        )
    return _filled(memory, saved)


def restored_position(position: Tree, checkpoint: Checkpoint) -> Tree:
    """Where the episodes had got to; None if the copies have changed, and must start new ones."""
    saved = files.under("position", checkpoint.state)
    return None if loading.misfits(trees.named_leaves(position), saved) else _filled(position, saved)


def _filled(like: Tree, named: dict[str, Any]) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(like), [named[name] for name in trees.named_leaves(like)])
