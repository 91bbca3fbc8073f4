import jax
import numpy as np
import pytest
from scipy.special import softmax

from laminax import layers as tl
from laminax import shapes
from laminax.errors import ConfigError
from laminax.layers.base import side_outputs
from laminax.supervised.flops import count_flops

X = np.random.default_rng(0).normal(size=(3, 11, 6)).astype(np.float32)


def by_plain_loop(layer, k, capacity):
    """Position by position, and row by row within one, until an expert is full."""
    router, hidden, hidden_bias, output, output_bias = map(np.asarray, layer.named_weights().values())
    y, taken, probabilities = np.zeros_like(X), np.zeros(len(hidden), int), softmax(X @ router, axis=-1)
    for position, row in np.ndindex(X.shape[1], X.shape[0]):
        p = probabilities[row, position]
        for expert in (chosen := np.argsort(-p)[:k]):
            taken[expert] += 1
            if taken[expert] <= capacity:
                inner = np.maximum(X[row, position] @ hidden[expert] + hidden_bias[expert], 0)
                gate = p[expert] / (p[chosen].sum() if k > 1 else 1)
                y[row, position] += gate * (inner @ output[expert] + output_bias[expert])
    return y, len(taken) * (taken / taken.sum()) @ probabilities.mean(axis=(0, 1)), taken


@pytest.mark.parametrize(
    ("n_experts", "k", "factor", "mode", "capacity"),
    [(4, 2, 0.8, "train", 14), (5, 1, 1.0, "train", 7), (4, 2, 0.8, "eval", 99), (40, 3, None, "train", 99)],
)
def test_it_equals_a_plain_loop_over_the_experts(n_experts, k, factor, mode, capacity):
    layer = tl.MixtureOfExperts(6, 5, n_experts, k, capacity_factor=factor, balance=0.5)
    layer.init(shapes.signature(X), jax.random.PRNGKey(0))
    tl.set_named_weights(
        layer,
        {
            path: it + 0.1 * X.flat[: it.size].reshape(it.shape) if it.size < X.size else it
            for path, it in layer.named_weights().items()
        },
    )

    @jax.jit
    def run(x):
        with side_outputs.collecting() as found:
            return layer(x, mode=mode), side_outputs.total_loss(found)

    (y, loss), (expected, evenness, taken) = run(X), by_plain_loop(layer, k, capacity)
    assert (taken.max() > capacity) == (capacity < 99), "the case should fill an expert"
    np.testing.assert_allclose(y, expected, atol=1e-5)
    np.testing.assert_allclose(loss, 0.5 * evenness * (mode == "train"), rtol=1e-5)


@pytest.mark.parametrize("mode", ["train", "eval"])
def test_its_cost_follows_k_and_not_the_number_of_experts(mode):
    def flops_and_memory(n_experts, k):
        layer, x = tl.MixtureOfExperts(128, 256, n_experts, k), shapes.ShapeDtype((8, 512, 128))
        x, (weights, state) = shapes.as_abstract((x, layer.weights_and_state_signature(x)))
        run = jax.jit(lambda x, weights: layer.pure_fn(x, weights, state, None, mode=mode)[0])
        memory = run.lower(x, weights).compile().memory_analysis().temp_size_in_bytes
        return np.array([count_flops(run, x, weights), memory])

    assert np.all(flops_and_memory(32, 2) < 1.1 * flops_and_memory(4, 2))
    assert 1.9 < flops_and_memory(8, 4)[0] / flops_and_memory(8, 2)[0] < 2.1


def test_more_choices_than_experts_are_refused():
    with pytest.raises(ConfigError, match="k=3 of 2"):
        tl.MixtureOfExperts(4, 4, n_experts=2, k=3)
