"""The outputs are compared with Trax's in `trax_parity`."""

import math

import jax
import numpy as np
import pytest

from laminax import layers as tl
from laminax import models
from laminax.errors import ConfigError
from laminax.shapes import ShapeDtype


def test_resnet50_has_the_published_number_of_weights():
    weights, _ = models.Resnet50(n_output_classes=1000).weights_and_state_signature(
        ShapeDtype((1, 224, 224, 3))
    )
    n_convolution_biases = 64 + sum(
        (6 * n_blocks + 4) * 64 * 2**stage for stage, n_blocks in enumerate((3, 4, 6, 3))
    )
    assert sum(math.prod(it.shape) for it in jax.tree.leaves(weights)) == 25_557_032 + n_convolution_biases


@pytest.mark.parametrize("shape", [(1, 1, 1), (28, 28, 1), (5, 131, 3), (224, 224, 3)])
def test_resnet_fits_any_image_size(shape):
    assert models.ResNet(7, stem_stride=2).output_signature(ShapeDtype((2, *shape))).shape == (2, 7)


def test_resnet_has_the_weights_of_its_blocks_and_state_only_with_batch_norm():
    def sizes(**options):
        model = models.ResNet(3, widths=(4, 8), n_blocks=1, **options)
        found = model.weights_and_state_signature(ShapeDtype((1, 9, 9, 2)))
        return [sum(math.prod(it.shape) for it in jax.tree.leaves(part)) for part in found]

    convolutions = [(3, 2, 4), (3, 4, 4), (3, 4, 4), (3, 4, 8), (3, 8, 8), (1, 4, 8)]
    n_normalised = 4 + 4 + 4 + 8 + 8
    n_weights = sum((side**2 * n_in + 1) * n_out for side, n_in, n_out in convolutions)
    n_weights += 2 * n_normalised + (8 + 1) * 3
    assert sizes() == [n_weights, 0]
    assert sizes(norm=tl.BatchNorm) == [n_weights, 2 * n_normalised + 5]


def test_a_new_resnet_evaluates_an_image_alone_as_it_trains_on_it_in_a_batch():
    model = models.ResNet(3, widths=(4,), n_blocks=1)
    images = np.random.default_rng(0).uniform(size=(3, 6, 6, 1)).astype(np.float32)
    model.init(ShapeDtype(images.shape))
    outputs = jax.jit(lambda: [model(images, mode="train")[:1], model(images[:1], mode="eval")])()
    np.testing.assert_allclose(*outputs, atol=1e-5)


@pytest.mark.parametrize("options", [{"widths": ()}, {"widths": 16}, {"n_blocks": 0}, {"stem_stride": 0}])
def test_resnet_names_a_size_that_cannot_work(options):
    with pytest.raises(ConfigError, match=f"ResNet needs {next(iter(options))}"):
        models.ResNet(**options)
