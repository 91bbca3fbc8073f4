"""Checks that the tests of long-sequence layers and models share."""

import jax
import numpy as np

from laminax import shapes
from laminax.layers.base import caches

KEY = np.array([0, 7], np.uint32)


def assert_decodes(layer, inputs, expected, tolerance=1e-5):
    """Feeds two rows prompts of five positions and two, then one position at a time."""
    lengths, rows, capacity = np.array([5, 2], np.int32), np.arange(2), inputs.shape[1]
    prompts = inputs[:, :5].copy()
    prompts[1, 2:] = prompts[0, 2:]  # Padding may hold anything.

    @jax.jit
    def start(prompts):
        with caches.prefilling(lengths, capacity):
            return layer.forward_with_state(prompts, mode="predict")

    step = jax.jit(lambda chunk, state: layer.forward_with_state(chunk, state=state, mode="predict"))
    outputs, state = start(prompts)
    for row, length in enumerate(lengths):
        np.testing.assert_allclose(np.asarray(outputs)[row, :length], expected[row, :length], atol=tolerance)
    for at in lengths + np.arange(capacity - 5)[:, None]:
        outputs, state = step(inputs[rows, at][:, None], state)
        np.testing.assert_allclose(np.asarray(outputs)[:, 0], expected[rows, at], atol=tolerance)


def training_memory(layer, signature):
    """Bytes of scratch space in the compiled gradient, which leaves out the weights and their gradients."""
    weights, state = layer.init(signature, KEY)

    def loss(weights, inputs, key):
        return (layer.pure_fn(inputs, weights, state, key)[0] ** 2).mean()

    compiled = jax.jit(jax.value_and_grad(loss)).lower(weights, shapes.as_abstract(signature), KEY).compile()
    return compiled.memory_analysis().temp_size_in_bytes
