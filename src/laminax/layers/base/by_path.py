"""Calling a model on flat dicts of weights and state, as training keeps them."""

from collections.abc import Mapping
from typing import Any

import jax

from laminax.layers.base import caches, frames, policy, tree
from laminax.layers.base.interface import Layer
from laminax.trees import Tree

Named = dict[str, jax.Array]


def call_by_path(
    model: Layer,
    inputs: Any,
    weights: Named,
    state: Named,
    rng: jax.Array,
    *,
    mode: str | None = None,
    precision: str | None = None,
    own_state: Mapping[int, Tree] | None = None,
) -> tuple[Any, Named]:
    """`model.pure_fn`, with weights and state as `named_weights` and `named_state` give them.

    `own_state` lends state, by `id(layer)`, to layers that otherwise have none; it is not returned.
    """
    lent = own_state or {}
    nested = [_nested(model, "weights", weights, {}), _nested(model, "state", state, lent)]
    with policy.using(mode, precision), frames.opened(model, nested[0], nested[1], rng):
        outputs = model._run(frames.on_device(inputs), rng)
        for layer, _ in tree.walk(model):
            if id(layer) in lent:
                frames.write(layer, "state", tree.EMPTY)
        return outputs, model.named_state()


def _nested(model: Layer, kind: tree.Kind, named: Named, lent: Mapping[int, Tree]) -> Tree:
    own = {
        id(node.layer): tree.from_paths(node, caches.without_caches(node.layer._stored[kind]), kind, named)
        for node in tree.walk(model)
    }
    return tree.nest(model, kind, lambda layer: lent.get(id(layer), own[id(layer)]))
