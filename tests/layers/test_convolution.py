"""Convolutions and pools against sums over windows, written out in NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from laminax import layers as tl
from laminax.errors import ConfigError, LayerError
from laminax.shapes import ShapeDtype
from tests.layers.contract_cases import floats
from tests.layers.running import KEY, after_ragged_prompts, initialised, run

NONE = (0, 0), (0, 0)


def windows(x, shape, strides, widths, fill=0):
    """[batch, row, column, channel, window's row, window's column]"""
    padded = np.pad(x, [(0, 0), *widths, (0, 0)], constant_values=fill)
    return sliding_window_view(padded, shape, axis=(1, 2))[:, :: strides[0], :: strides[1]]


def convolved(x, kernel, strides=(1, 1), widths=NONE):
    return np.einsum("brciyx,yxio->brco", windows(x, kernel.shape[:2], strides, widths), kernel)


@pytest.mark.parametrize(
    ("size", "strides", "padding", "widths"),
    [
        ((3, 2), (2, 1), "VALID", NONE),
        ((3, 2), (2, 3), "SAME", ((0, 1), (0, 1))),
        ((3, 2), (1, 1), [(2, 0), (1, 1)], ((2, 0), (1, 1))),
        ((1, 1), (2, 3), "SAME", NONE),
    ],
)
@pytest.mark.parametrize("n_channels", [3, 8], ids=["as a product", "as a convolution"])
def test_a_convolution_sums_over_each_window(size, strides, padding, widths, n_channels):
    x, layer = floats(2, 6, 7, n_channels), tl.Conv(4, size, strides, padding, use_bias=False)
    np.testing.assert_allclose(run(layer, x), convolved(x, layer.weights, strides, widths), atol=1e-5)


def test_channels_may_come_first():
    x, axes = floats(2, 5, 6, 3), ("NCHW", "OIHW", "NCHW")
    layer = tl.Conv(4, (3, 2), dimension_numbers=axes, bias_initializer=tl.RandomNormalInitializer(1))
    y = run(layer, x.transpose(0, 3, 1, 2))
    kernel, bias = jax.device_get(layer.weights)
    assert bias.shape == (4, 1, 1)
    expected = convolved(x, kernel.transpose(2, 3, 1, 0)) + bias.ravel()
    np.testing.assert_allclose(y.transpose(0, 2, 3, 1), expected, atol=1e-5)


def test_the_bfloat16_policy_rounds_operands_forward_and_backward():
    def rounded(array):
        return np.asarray(array).astype(jnp.bfloat16).astype(np.float32)

    x, grad = floats(2, 5, 5, 6), floats(2, 3, 3, 4)
    layer = initialised(tl.Conv(4, (3, 3), use_bias=False), x)

    @jax.jit
    def both_ways(kernel):
        y, pull_back = jax.vjp(lambda it: layer.pure_fn(x, it, (), KEY, precision="bfloat16")[0], kernel)
        return y, *pull_back(grad)

    y, kernel_grad = both_ways(layer.weights)
    assert y.dtype == kernel_grad.dtype == np.float32
    np.testing.assert_allclose(y, convolved(rounded(x), rounded(layer.weights)), atol=1e-5)
    assert np.abs(y - convolved(x, layer.weights)).max() > 1e-4
    expected = np.einsum("brciyx,brco->yxio", windows(rounded(x), (3, 3), (1, 1), NONE), rounded(grad))
    np.testing.assert_allclose(kernel_grad, expected, rtol=2**-8, atol=1e-5)


@pytest.mark.parametrize(
    ("layer", "shape", "n_cells"),
    [(tl.Conv(30, (3, 3)), (1, 3, 3, 50), 9), (tl.LocallyConnected1d(30, 3), (1, 7, 50), 3)],
    ids=["Conv", "LocallyConnected1d"],
)
def test_glorot_fans_count_the_window_unlike_traxs_and_never_the_length(layer, shape, n_cells):
    (kernel, _), _ = layer.init(ShapeDtype(shape), KEY)
    assert np.std(np.asarray(kernel)) == pytest.approx(np.sqrt(2 / (n_cells * (50 + 30))), rel=0.03)


@pytest.mark.parametrize("layer", [tl.CausalConv(3, 4), tl.CausalDepthwiseConv(4)], ids=repr)
def test_a_causal_convolution_goes_on_from_the_end_of_each_prompt(layer):
    x, lengths = floats(3, 6, 2), [5, 1, 3]
    expected = run(layer, x)[range(3), lengths]
    np.testing.assert_allclose(after_ragged_prompts(layer, x, lengths), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "strides", "padding", "widths"),
    [
        ((2, 3), (2, 3), "VALID", NONE),
        ((2, 3), (2, 3), "SAME", ((0, 1), (0, 1))),
        ((3, 2), (2, 1), "SAME", ((1, 1), (0, 1))),
        ((6, 5), (1, 2), "SAME", ((2, 3), (1, 2))),
        ((7, 8), (1, 1), "VALID", NONE),
    ],
    ids=["tiles with a remainder", "padded tiles", "overlapping", "large", "whole image"],
)
def test_pools_reduce_the_real_cells_of_each_window(shape, strides, padding, widths):
    x = floats(2, 7, 8, 3) - 5  # All negative, so that a zero from the padding would show.
    pools = tl.Branch(*(pool(shape, strides, padding) for pool in (tl.MaxPool, tl.SumPool, tl.AvgPool)))
    cells = windows(x, shape, strides, widths, np.nan)
    for actual, reduce in zip(run(pools, x), (np.nanmax, np.nansum, np.nanmean), strict=True):
        np.testing.assert_allclose(actual, reduce(cells, axis=(-2, -1)), rtol=1e-5)


@pytest.mark.parametrize("shape", [(2, 2), (3, 3), (6, 5)])
def test_tied_maxima_share_one_gradient(shape):
    pool, x = tl.MaxPool(shape, (2, 2)), np.ones((1, 6, 6, 1), np.float32)
    total, grad = jax.jit(jax.value_and_grad(lambda x: pool(x).sum()))(x)
    assert np.sum(np.asarray(grad)) == pytest.approx(float(total))


def test_bytes_do_not_overflow():
    white = np.full((1, 2, 3, 1), 255, np.uint8)
    assert [it.max() for it in run(tl.Branch(tl.MaxPool(), tl.SumPool(), tl.AvgPool()), white)] == [
        255,
        1020,
        255,
    ]


@pytest.mark.parametrize(
    ("build", "complaint"),
    [
        (lambda: tl.Conv(4, (3,)), "window size of at least 1 for each of its 2 axes"),
        (lambda: tl.Conv(4, (3, 3), (0, 1)), "stride"),
        (lambda: tl.Conv(4, (3, 3), padding="FULL"), "got 'FULL'"),
        (lambda: tl.Conv(4, (3, 3), dimension_numbers=("NHWC", "HWIO")), "three strings"),
        (lambda: tl.MaxPool(2), r"such as \(2, 2\)"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(build, complaint):
    with pytest.raises(ConfigError, match=complaint):
        build()


@pytest.mark.parametrize(
    ("layer", "shape", "complaint"),
    [
        (tl.Conv(4, (3, 3)), (8, 28, 28), "needs an axis of size 1"),
        (tl.Conv(4, (3, 3)), (8, 2, 5, 1), r"window of \[3, 3\], which does not fit in an input of \[2, 5\]"),
        (tl.AvgPool((7, 7)), (8, 1, 1, 4), "does not fit"),
        (initialised(tl.Conv1d(4, 2), floats(1, 5, 3)), (1, 5, 6), "weights for 3 channels, got 6"),
        (initialised(tl.CausalDepthwiseConv(), floats(1, 5, 3)), (1, 5, 1), "weights for 3 channels, got 1"),
        (initialised(tl.LocallyConnected1d(2, 3), floats(1, 5, 3)), (2, 10, 3), "weights for 5 positions"),
    ],
)
def test_an_input_that_does_not_fit_is_refused(layer, shape, complaint):
    with pytest.raises(LayerError, match=complaint):
        layer.output_signature(ShapeDtype(shape))
