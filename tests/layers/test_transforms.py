"""Layers under JAX's own transforms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from laminax import layers as tl
from laminax import ops, trees
from laminax.errors import ConfigError, LayerError
from laminax.ops import blockwise
from laminax.shapes import signature

KEY = np.array([0, 7], np.uint32)
X = np.random.default_rng(0).normal(size=(2, 6, 4)).astype(np.float32)


def total_of(layer, **options):
    """A function of the input and the weights, a point, and a direction there."""
    weights, state = layer.init(signature(X), KEY)
    draw = np.random.default_rng(1).normal
    direction = jax.tree.map(lambda it: np.float32(draw(size=it.shape)), (X, weights))
    return lambda at: jnp.sin(layer.pure_fn(*at, state, KEY, **options)[0]).sum(), (X, weights), direction


def slope(function, at, direction, step=1e-3):
    ahead, behind = (
        function(jax.tree.map(lambda x, d, by=by: x + by * d, at, direction)) for by in (step, -step)
    )
    return (ahead - behind) / (2 * step)


@pytest.mark.parametrize("kind", [tl.LSTM, tl.GRU, tl.SRU])
def test_recurrent_layers_have_forward_and_second_derivatives(kind):
    total, at, direction = total_of(kind(4))
    forward = jax.jit(lambda at: jax.jvp(total, (at,), (direction,))[1])
    assert_allclose(forward(at), slope(jax.jit(total), at, direction), rtol=1e-2)
    curvature = jax.jit(lambda at: jax.jvp(jax.grad(total), (at,), (direction,))[1])(at)
    assert_allclose(trees.inner_product(curvature, direction), slope(forward, at, direction), rtol=1e-2)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (lambda: tl.CausalAttention(4), {}),
        (
            lambda: tl.Serial(
                tl.Dup(), tl.ReversibleSerial(tl.ReversibleHalfResidual(tl.Dense(4))), tl.Add()
            ),
            {},
        ),
        (
            lambda: tl.Serial(tl.Conv1d(2, 5, padding="SAME"), tl.Dense(16), tl.Conv1d(2, 3), tl.GRU(2)),
            {"precision": "bfloat16"},
        ),
    ],
    ids=["long attention", "reversible", "bfloat16"],
)
def test_forward_mode_through_a_kernel_says_what_to_do_and_then_works(build, options, monkeypatch):
    monkeypatch.setattr(blockwise, "TILE", 4)
    total, at, direction = total_of(build(), **options)
    with pytest.raises(LayerError, match="plain_formulas"):
        jax.jvp(total, (at,), (direction,))
    with ops.plain_formulas():
        forward = jax.jit(lambda at: jax.jvp(total, (at,), (direction,))[1])(at)
    assert_allclose(forward, trees.inner_product(jax.jit(jax.grad(total))(at), direction), rtol=3e-2)


def network():
    return tl.Serial(tl.Dense(4), tl.BatchNorm((0, 1)), tl.LSTM(3), tl.Dense(2, tl.OrthogonalInitializer()))


def test_init_under_vmap_gives_each_key_the_weights_of_a_plain_init():
    model, keys = network(), np.uint32([[0, 1], [0, 2]])
    ensemble = jax.vmap(lambda key: model.init(signature(X), key))(keys)
    assert model.named_weights() == {}
    for index, key in enumerate(keys):
        member = jax.tree.map(lambda it, index=index: it[index], ensemble)
        jax.tree.map(lambda a, b: assert_allclose(a, b, atol=1e-6), member, network().init(signature(X), key))
    assert jax.vmap(lambda *values: model.pure_fn(X, *values, KEY)[0])(*ensemble).shape == (2, 2, 6, 2)


def test_init_under_eval_shape_allocates_nothing():
    weights, _ = jax.eval_shape(lambda key: tl.Dense(2**40).init(signature(X), key), KEY)
    assert [it.shape for it in weights] == [(4, 2**40), (2**40,)]


def test_a_traced_init_of_a_model_with_weights_asks_for_reset():
    model = tl.Dense(2)
    model.init(signature(X), KEY)
    with pytest.raises(ConfigError, match="reset=True"):
        jax.jit(lambda key: model.init(signature(X), key))(KEY)
    (kernels, _), _ = jax.vmap(lambda key: model.init(signature(X), key, reset=True))(
        np.uint32([KEY, KEY + 1])
    )
    assert (kernels[0] == model.kernel).all() and (kernels[1] != model.kernel).all()
