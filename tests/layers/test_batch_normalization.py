import numpy as np
import pytest

from laminax import layers as tl
from laminax.errors import LayerError
from laminax.shapes import ShapeDtype
from tests.layers.contract_cases import floats
from tests.layers.running import initialised, run


@pytest.mark.parametrize(
    ("center", "scale", "factor", "offset"), [(False, True, 3, 0), (True, False, 1, 3), (False, False, 1, 0)]
)
def test_the_bias_and_the_scale_can_be_left_out(center, scale, factor, offset):
    x = floats(6, 2)
    layer = initialised(tl.BatchNorm(0, 0, center, scale), x)
    layer.weights = (np.full(2, 3, np.float32),) * (center + scale)
    np.testing.assert_allclose(run(layer, x), (x - x.mean(0)) / x.std(0) * factor + offset, atol=1e-5)


def test_evaluation_uses_the_running_averages_and_leaves_them_alone():
    x = np.array([[2], [6]], np.float32)
    layer = initialised(tl.Accelerate(tl.BatchNorm(axis=(0,), epsilon=0, momentum=0.75)), x)
    layer(x)
    np.testing.assert_allclose(layer(x, mode="eval"), (x - 1) / np.sqrt(1.75), rtol=1e-6)
    assert [np.asarray(it).item() for it in layer.state] == [0.25 * 4, 0.75 + 0.25 * 4, 1]


def test_channels_may_come_first_and_lie_far_from_zero():
    x = floats(4, 3, 5) + 1000
    layer = initialised(tl.BatchNorm(axis=(0, -1)), x)
    layer.weights = np.float32([1, 2, 3]), np.float32([4, 5, 6])
    y = run(layer, x)
    np.testing.assert_allclose([y.mean((0, 2)), y.std((0, 2))], layer.weights, atol=2e-3)


def test_inputs_that_do_not_fit_are_refused():
    with pytest.raises(LayerError, match=r"use axis=\(0,\)"):
        tl.BatchNorm().init(ShapeDtype((8, 4)))
    with pytest.raises(LayerError, match="do not fit"):
        run(initialised(tl.BatchNorm(0), floats(8, 4)), floats(8, 1))
