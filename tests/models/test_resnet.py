"""The outputs are compared with Trax's in `trax_parity`."""

import math

import jax

from laminax import models
from laminax.shapes import ShapeDtype


def test_resnet50_has_the_published_number_of_weights():
    weights, _ = models.Resnet50(n_output_classes=1000).weights_and_state_signature(
        ShapeDtype((1, 224, 224, 3))
    )
    n_convolution_biases = 64 + sum(
        (6 * n_blocks + 4) * 64 * 2**stage for stage, n_blocks in enumerate((3, 4, 6, 3))
    )
    assert sum(math.prod(it.shape) for it in jax.tree.leaves(weights)) == 25_557_032 + n_convolution_biases
