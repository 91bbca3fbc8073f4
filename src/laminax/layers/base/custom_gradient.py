"""Differentiating a layer by its own `backward`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp

from laminax import shapes
from laminax.errors import LayerError
from laminax.layers.base import blame, frames, policy, tree
from laminax.trees import Tree

if TYPE_CHECKING:
    from laminax.layers.base.interface import Layer


def forward_with_custom_gradient(layer: Layer, inputs: Tree) -> Tree:
    """`layer.forward(inputs)`, with `layer.backward` as its gradient."""
    call_policy = policy.current()  # JAX may trace both passes after the call has returned.

    def run(inputs: Tree, weights: Tree, state: Tree, key: jax.Array) -> tuple[Tree, Tree]:
        with policy.using(*call_policy), frames.opened(layer, weights, state, key):
            with frames.setting(frames.call, frames.Call(layer, key)):
                outputs = layer.forward(inputs)
            return outputs, layer._nested("state")

    def forward_pass(*arguments: Tree) -> tuple[Tree, Tree]:
        results = run(*arguments)
        return results, (arguments, results)

    def backward_pass(saved: Tree, grads: Tree) -> Tree:
        (inputs, weights, state, key), (outputs, new_state) = saved
        with (
            policy.using(*call_policy),
            frames.opened(layer, weights, state, key),
            frames.setting(frames.call, frames.Call(layer, key)),
            blame.blaming(layer, inputs),
        ):
            input_grads, weight_grads = layer.backward(
                inputs, outputs, grads[0], weights, state, new_state, key
            )
            return (
                _fitted(input_grads, inputs, "inputs"),
                _fitted(weight_grads, weights, "weights"),
                None,
                None,
            )

    differentiable = jax.custom_vjp(run)
    differentiable.defvjp(forward_pass, backward_pass)
    outputs, new_state = differentiable(inputs, layer._nested("weights"), layer._nested("state"), layer.rng)
    for owner, own in tree.unnest(layer, new_state, "state"):
        frames.write(owner, "state", own)
    return outputs


def _fitted(grads: Tree, values: Tree, noun: str) -> Tree:
    """The gradients in the containers of `values`, with None for integers, as JAX wants them."""
    leaves, structure = jax.tree.flatten(values)
    given = jax.tree.leaves(grads)
    if len(given) != len(leaves):  # None may stand for the gradient of a value that has none.
        given = jax.tree.leaves(grads, is_leaf=lambda grad: grad is None)
    if len(given) != len(leaves):
        raise LayerError(
            f"must return from backward a gradient for each of its {noun}, {shapes.describe(values)}; "
            f"got {shapes.describe(grads)}."
        )
    return jax.tree.unflatten(
        structure,
        [
            grad if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) else None
            for grad, leaf in zip(given, leaves, strict=True)
        ],
    )
