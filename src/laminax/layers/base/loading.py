"""Putting named arrays into a model: all of them or none."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from laminax.errors import CheckpointError
from laminax.layers.base import caches, initialization, tree
from laminax.shapes import ShapeDtype
from laminax.trees import Tree

if TYPE_CHECKING:
    from laminax.layers.base.interface import Layer

Arrays = Mapping[str, Any]
_MOST_LISTED = 40


def misfits(wanted: Arrays, given: Arrays) -> list[str]:
    """A line for each array that is missing, extra or of another shape."""
    lines = [f"missing: {path}" for path in wanted if path not in given]
    lines += [f"extra: {path}" for path in given if path not in wanted]
    return lines + [
        f"misshapen: {path} is {list(given[path].shape)}, but the model needs {list(leaf.shape)}"
        for path, leaf in wanted.items()
        if path in given and tuple(given[path].shape) != tuple(leaf.shape)
    ]


def listed(lines: list[str], most: int = _MOST_LISTED) -> str:
    rest = [f"and {len(lines) - most} more"] if len(lines) > most else []
    return "".join(f"\n  {line}" for line in lines[:most] + rest)


def load_arrays(
    model: Layer,
    arrays: Callable[[tree.Kind, Arrays], Arrays | None],
    input_signature: Tree,
    source: str,
    partial: bool = False,
) -> None:
    """Sets a model's weights and state by path, and on any error leaves it as it was.

    `arrays(kind, wanted)` gets the shapes that the model wants, and gives the arrays, or None to leave that
    kind as `init` makes it. A model that has not been initialised needs the `input_signature`.
    """
    with initialization.rolled_back_on_error(model):
        _lay_out(model, input_signature, source, shapes_only=not partial)
        for kind, wanted in zip(tree.KINDS, (model.named_weights(), model.named_state()), strict=True):
            given = arrays(kind, wanted)
            if given is None:
                continue
            if (problems := misfits(wanted, given)) and not partial:
                raise CheckpointError(
                    f"{source} does not fit the model's {kind}, so nothing was loaded:{listed(problems)}\n"
                    "To load what fits, ask for a partial load."
                )
            fitting = {
                path: jax.device_put(np.asarray(given[path], leaf.dtype), may_alias=False)
                for path, leaf in wanted.items()
                if path in given and tuple(given[path].shape) == tuple(leaf.shape)
            }
            if problems and not fitting and kind == "weights":
                raise CheckpointError(f"No weight in {source} fits the model:{listed(problems)}")
            if problems:
                logging.getLogger("laminax").warning("Loaded part of %s:%s", source, listed(problems))
            tree.assign(model, kind, fitting)
        _make_the_rest(model, input_signature)


def _lay_out(model: Layer, input_signature: Tree, source: str, shapes_only: bool) -> None:
    for layer, _ in tree.walk(model):
        layer._stored = layer._stored | {"state": caches.without_caches(layer._stored["state"])}
    if not any(layer._is_pending for layer, _ in tree.walk(model)):
        return
    if input_signature is None:
        if model.named_weights():
            return
        raise CheckpointError(f"{source} does not say what inputs its model took. Give input_signature.")
    if not shapes_only:
        model.init(input_signature)
        return
    # Drawing weights only to replace them is slow. Users' layers may set more than weights, so those run.
    is_ours = lambda layer: type(layer).init_weights_and_state.__module__.startswith("laminax.")  # noqa: E731
    initialization.Initializer(model, shapes_only=is_ours).trace(model, input_signature)
    model._input_signature = input_signature


def _make_the_rest(model: Layer, input_signature: Tree) -> None:
    """Initialises whatever was laid out as shapes and then not loaded."""
    for layer, _ in tree.walk(model):
        for kind, own in layer._stored.items():
            if any(isinstance(leaf, ShapeDtype) for leaf in jax.tree.leaves(own)):
                layer._stored, layer._is_initialized = layer._stored | {kind: tree.EMPTY}, False
    if input_signature is not None and any(layer._is_pending for layer, _ in tree.walk(model)):
        model.init(input_signature)
