"""Saving a model to a file, and loading it from ours or from Trax's."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from laminax import checkpoints, shapes
from laminax.arguments import PathLike
from laminax.checkpoints.locate import read_any
from laminax.checkpoints.trax_files import TraxCheckpoint
from laminax.errors import CheckpointError
from laminax.layers.base import loading, tree
from laminax.layers.base.loading import Arrays
from laminax.trees import Tree

if TYPE_CHECKING:
    from laminax.layers.base.interface import Layer


def stored_signature(input_signature: Tree) -> Tree:
    """A signature as a checkpoint keeps it: `{"shape": [8, 64], "dtype": "int32"}` for each array."""
    return jax.tree.map(
        lambda leaf: {"shape": list(leaf.shape), "dtype": leaf.dtype.name}, shapes.signature(input_signature)
    )


def signature_in(checkpoint: checkpoints.Checkpoint) -> Tree:
    return jax.tree.map(
        lambda leaf: shapes.ShapeDtype(**leaf),
        checkpoint.extras.get("input_signature"),
        is_leaf=lambda part: isinstance(part, dict) and isinstance(part.get("dtype"), str),
    )


def save(model: Layer, path: PathLike, weights_only: bool, input_signature: Tree) -> None:
    weights, state = jax.device_get((model.named_weights(), {} if weights_only else model.named_state()))
    if not weights and any(layer._is_pending and layer.weight_names for layer, _ in tree.walk(model)):
        raise CheckpointError(f"{model.name} has no weights to save to {path}. Call its init first.")
    signature = model._input_signature if input_signature is None else input_signature
    state = {f"model/{name}": array for name, array in state.items()}
    checkpoints.save_file(
        path, checkpoints.Checkpoint(0, weights, state, {"input_signature": stored_signature(signature)})
    )


def load_into(model: Layer, path: PathLike, weights_only: bool, input_signature: Tree, partial: bool) -> None:
    load_checkpoint(model, read_any(path), str(path), weights_only, input_signature, partial)


def load_checkpoint(
    model: Layer,
    saved: checkpoints.Checkpoint | TraxCheckpoint,
    source: str,
    weights_only: bool = False,
    input_signature: Tree = None,
    partial: bool = False,
) -> None:
    def arrays(kind: tree.Kind, wanted: Arrays) -> Arrays | None:
        if kind == "state" and weights_only:
            return None
        if isinstance(saved, TraxCheckpoint):
            return (
                _trax_weights(saved.weights, wanted)
                if kind == "weights"
                else _trax_state(saved.state, wanted)
            )
        return saved.weights if kind == "weights" else under("model", saved.state)

    if input_signature is None:
        input_signature = _trax_signature(saved) if isinstance(saved, TraxCheckpoint) else signature_in(saved)
    loading.load_arrays(model, arrays, model_inputs(model, input_signature), source, partial)


def under(prefix: str, named: Arrays) -> dict[str, Any]:
    """The arrays whose names start with this segment, without it."""
    return {
        name.removeprefix(f"{prefix}/"): it for name, it in named.items() if name.startswith(f"{prefix}/")
    }


def model_inputs(model: Layer, batch: Tree) -> Tree:
    """What a model takes from the top of a batch."""
    if not isinstance(batch, tuple | list):
        return batch
    return batch[0] if model.n_in == 1 and batch else tuple(batch[: model.n_in])


def _trax_signature(saved: TraxCheckpoint) -> Tree:
    return jax.tree.map(
        lambda leaf: shapes.ShapeDtype([size or 1 for size in leaf.shape], leaf.dtype), saved.input_signature
    )


def _trax_weights(leaves: list[np.ndarray], wanted: Arrays) -> Arrays:
    """Trax's weights have no names, but come in the order of ours."""
    paths = [*wanted, *(f"array {index} of the file" for index in range(len(wanted), len(leaves)))]
    named = dict(zip(paths, leaves, strict=False))
    for path in named.keys() & wanted.keys():
        if named[path].shape == (1, *wanted[path].shape) and path.endswith("table"):  # Older position tables.
            named[path] = named[path][0]
    return named


def _trax_state(leaves: list[np.ndarray], wanted: Arrays) -> Arrays:
    """Trax also stored dropout rates, positions and caches, so each of ours is the next one like it."""
    named, rest = {}, iter(leaves)
    for path, leaf in wanted.items():
        like = (
            it for it in rest if it.shape == leaf.shape and (it.dtype.kind == "f") == (leaf.dtype.kind == "f")
        )
        if (found := next(like, None)) is not None:
            named[path] = found
    return named
