"""A quick check for a new layer."""

import jax
import numpy as np

from laminax import shapes
from laminax.errors import LayerError
from laminax.layers.base.interface import Layer
from laminax.trees import Tree


def check_shape_agreement(layer: Layer, input_signature: Tree) -> Tree:
    """Runs the layer on random input, checks it against the inferred signature, and returns the shapes.

    >>> from laminax.layers import Dense
    >>> check_shape_agreement(Dense(5), shapes.ShapeDtype((2, 3)))
    (2, 5)
    """
    generator = np.random.default_rng(0)

    def draw(leaf: shapes.ShapeDtype) -> np.ndarray:
        is_whole = leaf.dtype.kind in "biu"  # 0 and 1 are valid as tokens, labels and masks.
        values = generator.integers(0, 2, leaf.shape) if is_whole else generator.uniform(-1, 1, leaf.shape)
        return np.asarray(values).astype(leaf.dtype)

    inferred = layer.output_signature(input_signature)
    layer.init(input_signature)
    outputs, _ = layer.forward_with_state(jax.tree.map(draw, input_signature))
    real = jax.tree.map(lambda leaf: leaf.shape, shapes.signature(outputs))
    if real != jax.tree.map(lambda leaf: leaf.shape, inferred):
        raise LayerError(
            f"{layer.name} gave {shapes.describe(outputs)}, but its signature is {shapes.describe(inferred)}."
        )
    return real
