"""Compiled calls, for tests that compare a layer with a formula."""

import functools

import jax
import numpy as np

from laminax import shapes
from laminax.layers.base import caches

KEY = np.array([0, 3], np.uint32)


def initialised(layer, inputs):
    layer.init(shapes.signature(inputs), KEY)
    return layer


def run(layer, inputs, **options):
    """The layer's outputs, after `init` if it needs one."""
    initialised(layer, inputs)
    return jax.device_get(jax.jit(functools.partial(layer.forward_with_state, **options))(inputs)[0])


def after_ragged_prompts(layer, x, lengths):
    """Each row's output at position `lengths[row]`, after a first call that had padding from there on."""

    @jax.jit
    def decode(prompts, following):
        with caches.prefilling(jax.numpy.array(lengths), x.shape[1]):
            _, state = layer.forward_with_state(prompts, mode="predict")
        return layer.forward_with_state(following, state=state, mode="predict")[0][:, 0]

    return decode(x[:, :-1], x[np.arange(len(x)), lengths, None])
