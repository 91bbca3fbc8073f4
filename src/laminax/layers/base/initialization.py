"""Giving layers their weights.

The model is traced once, on shapes alone. When the trace reaches a layer that has not been set up, it
steps outside the trace to run that layer's `init_weights_and_state`, then carries on. So no combinator
has to work out what its sublayers will receive.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import types
import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from laminax import shapes
from laminax.errors import ConfigError, LayerError
from laminax.fastmath import random
from laminax.layers.base import caches, frames, tree
from laminax.shapes import ShapeDtype
from laminax.trees import Tree

if TYPE_CHECKING:
    from laminax.layers.base.interface import Layer

_ANY_KEY = np.zeros(2, np.uint32)


class Initializer:
    """One pass of `init` over the layers under `root`.

    Layers for which `shapes_only` holds get a `ShapeDtype` in place of each array.
    """

    def __init__(
        self, root: Layer, key: Any = _ANY_KEY, shapes_only: Callable[[Layer], bool] | None = None
    ) -> None:
        self.root, self._key, self._shapes_only = root, random.raw_key(key), shapes_only
        self._paths: dict[int, str] = {}
        self._stand_ins: dict[int, tuple[jax.Array, ShapeDtype]] = {}

    def trace(self, layer: Layer, input_signature: Tree) -> Tree:
        """Sets up `layer` and whatever it calls, and returns its output signature."""

        def run(inputs: Tree, key: jax.Array) -> Tree:
            with frames.opened(layer, tree.EMPTY, tree.EMPTY, key):
                return layer._run(inputs)

        with frames.setting(frames.initializer, self), frames.setting(frames.frame, None):
            return shapes.signature(jax.eval_shape(run, *shapes.as_abstract((input_signature, _ANY_KEY))))

    def watching(self, layer: Layer, inputs: Tree, run: Callable[[], Tree]) -> Tree:
        """Wraps each call that the trace makes."""
        if layer._is_pending and self.path_of(layer) is not None:
            self._set_up(layer, shapes.signature(inputs))
        return run()

    def path_of(self, layer: Layer) -> str | None:
        if id(layer) not in self._paths:  # Setting up a layer may have given it new sublayers.
            self._paths = {id(node.layer): node.path for node in tree.walk(self.root)}
        return self._paths.get(id(layer))

    def usable(self, values: Tree) -> Tree:
        """Stored values as the trace can compute with them."""

        def stand_in(leaf: Any) -> Any:
            if not isinstance(leaf, ShapeDtype):
                return leaf
            zeros = jnp.zeros(leaf.shape, leaf.dtype)
            self._stand_ins[id(zeros)] = zeros, leaf
            return zeros

        return jax.tree.map(stand_in, values) if self._shapes_only else values

    def take(self, layer: Layer, kind: tree.Kind, value: Tree) -> None:
        """Stores what a layer's set-up assigns, unless that only gathers what its sublayers already hold.

        A layer written for Trax gathers them in a tuple, or takes those of its one sublayer as its own.
        """
        held = tuple(tree.nest(child, kind, lambda it: it._stored[kind]) for child in layer.sublayers)
        given = (self._stand_ins.get(id(leaf), (leaf,))[-1] for leaf in jax.tree.leaves(value))
        gathers = held and set(map(id, given)) == set(map(id, jax.tree.leaves(held)))
        if gathers and len({jax.tree.structure(it) for it in (value, *held)}) == len(held) == 1:
            layer._unwrapped = (*layer._unwrapped, kind)
        elif gathers and isinstance(value, tuple | list) and len(value) == len(held):
            layer._sublayers = layer.sublayers  # So that each keeps its entry, even an empty one.
        else:
            frames.write(layer, kind, value)

    def _set_up(self, layer: Layer, input_signature: Tree) -> None:
        given = {kind: own for kind, own in layer._stored.items() if not tree.is_empty(own)}
        key = random.derive(self._key, zlib.crc32(f"{self.path_of(layer)}".encode()))

        def set_up(key: Any) -> dict[tree.Kind, Tree]:
            with frames.setting(frames.call, frames.Call(layer, key)):
                layer.init_weights_and_state(input_signature)
            return layer._stored

        before, layer._is_initialized = layer._stored, True
        try:
            with jax.core.eval_context(), frames.setting(frames.frame, None):
                if self._shapes_only and self._shapes_only(layer):
                    made = shapes.signature(_abstractly_if_possible(set_up, key))
                else:
                    made = set_up(jax.device_put(key))
        except BaseException:
            layer._stored, layer._is_initialized = before, False
            raise
        layer._stored = made | given
        if holder := frames.frame.get():
            for node in tree.walk(layer):
                for values in holder.values.values():
                    values.setdefault(id(node.layer), tree.EMPTY)


def _abstractly_if_possible(set_up: Callable[[Any], Tree], key: Any) -> Tree:
    with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return jax.eval_shape(set_up, key)
    return set_up(jax.device_put(key))  # It calls NumPy on its key.


def initialize(layer: Layer, input_signature: Tree, key: Callable[[], jax.Array], reset: bool) -> None:
    """Fills whatever is empty under `layer`, or everything if `reset`, and empties the decoding caches."""
    if layer.n_in == 1 and isinstance(input_signature, tuple) and set(map(type, input_signature)) == {int}:
        raise ConfigError(f"init takes a signature, not a shape. Write ShapeDtype({input_signature}).")
    filling = frames.initializer.get()
    if filling and filling.path_of(layer) is not None:
        filling.trace(layer, input_signature)
        return
    with rolled_back_on_error(layer):
        for node in tree.walk(layer):
            node.layer._stored = {
                kind: tree.EMPTY if reset else caches.without_caches(own)
                for kind, own in node.layer._stored.items()
            }
            node.layer._is_initialized &= not reset
        try:
            with jax.core.eval_context():
                Initializer(layer, key()).trace(layer, input_signature)
        except LayerError as error:
            # A lone layer may be set up with no signature, or compute with NumPy, which cannot be traced.
            is_untraceable = input_signature is None or isinstance(error.__cause__, jax.errors.JAXTypeError)
            if layer.sublayers or layer._is_pending or not is_untraceable:
                raise
        layer.named_weights()  # Finds a duplicate path now, not at the first checkpoint.
    layer._input_signature = shapes.signature(input_signature)


@contextlib.contextmanager
def rolled_back_on_error(root: Layer) -> Iterator[None]:
    """Puts every layer's stored values back if the block fails."""
    before = [(layer, layer._stored, layer._is_initialized) for layer, _ in tree.walk(root)]
    try:
        yield
    except BaseException:
        for layer, stored, is_initialized in before:
            layer._stored, layer._is_initialized = stored, is_initialized
        raise


def scratch_copy(root: Layer) -> Layer:
    """Layers that a check may set up without touching the user's, whose other objects it shares."""
    layers = [node.layer for node in tree.walk(root)]
    if not any(layer._is_pending for layer in layers):
        return root
    copied = (*map(type, layers), list, tuple, dict, set, types.MethodType, functools.partial)
    shared = [
        it
        for layer in layers
        for it in vars(layer).values()
        if it is layer._stored or not isinstance(it, copied)
    ]
    return copy.deepcopy(root, {id(it): it for it in shared})


def infer(layer: Layer, input_signature: Tree) -> tuple[Layer, Tree]:
    """A copy that holds the shapes of its weights, and its output signature. No weight is allocated."""
    scratch = scratch_copy(layer)
    return scratch, Initializer(scratch, shapes_only=lambda _: True).trace(scratch, input_signature)
