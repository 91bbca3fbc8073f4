"""Distributions against SciPy, and against numbers that Trax 1.4.1 gave."""

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from laminax import rl
from laminax.errors import ConfigError

RANDOM = np.random.default_rng(0)
KEY = np.array([0, 1], np.uint32)
spaces = gymnasium.spaces


def scores(distribution, inputs, points):
    return jax.jit(lambda x, at: (distribution.log_prob(x, at), distribution.entropy(x)))(inputs, points)


@pytest.mark.parametrize("shape", [(), (2,)])
def test_a_categoricals_log_probs_and_entropy_are_scipys(shape):
    logits, points = 3 * RANDOM.normal(size=(4, 5, *shape, 3)), RANDOM.integers(3, size=(4, 5, *shape))
    probs = special.softmax(logits, axis=-1)
    log_probs, entropy = scores(rl.Categorical(3, shape), logits.reshape(4, 5, -1), points)
    expected = stats.multinomial.logpmf(np.eye(3)[points], 1, probs)
    assert_allclose(log_probs, expected.reshape(4, 5, -1).sum(-1), atol=1e-5)
    assert_allclose(entropy, stats.entropy(probs, axis=-1).reshape(4, 5, -1).sum(-1), atol=1e-5)


@pytest.mark.parametrize(("learn_std", "n_inputs"), [(None, 4), ("shared", 5), ("separate", 8)])
def test_a_gaussians_log_probs_and_entropy_are_scipys(learn_std, n_inputs):
    gaussian = rl.Gaussian((2, 2), std=0.5, learn_std=learn_std)
    inputs, points = RANDOM.normal(size=(3, gaussian.n_inputs)), RANDOM.normal(size=(3, 4))
    std = np.broadcast_to(np.log1p(np.exp(inputs[:, 4:] + 0.5)) if learn_std else 0.5, (3, 4))
    log_probs, entropy = scores(gaussian, inputs, points.reshape(3, 2, 2))
    assert gaussian.n_inputs == n_inputs
    assert_allclose(log_probs, stats.norm.logpdf(points, inputs[:, :4], std).sum(-1), rtol=1e-5)
    assert_allclose(entropy, stats.norm.entropy(inputs[:, :4], std).sum(-1), rtol=1e-5)


def test_a_learnt_deviation_and_the_log_loss_are_traxs():
    inputs = np.array([[-0.5, -0.2, 0.1], [0.4, 0.7, -0.5]], np.float32)
    log_probs, _ = scores(rl.Gaussian((2,), 0.5, "shared"), inputs, np.ones((2, 2)))
    assert_allclose(log_probs, [-3.62556, -1.57316], atol=1e-5)
    batch = np.log([[[0.2, 0.3, 0.5], [0.6, 0.3, 0.1]]]), np.array([[2, 1]]), np.array([[1.0, 3.0]])
    assert_allclose(jax.jit(rl.LogLoss(rl.Categorical(3)))(batch), 4.30507, atol=1e-5)


def test_a_masked_or_unknown_action_is_impossible_and_adds_no_entropy():
    logits = np.array([[0, 0, -np.inf]] * 3, np.float32)
    log_probs, entropy = scores(rl.Categorical(3), logits, np.array([0, 2, 3]))
    assert_allclose(log_probs, [np.log(0.5), -np.inf, -np.inf])
    assert_allclose(entropy, np.log(2))


def test_samples_follow_the_distribution_at_each_temperature():
    logits, means = np.tile(np.log([0.2, 0.8]), (4000, 1)), np.full((4000, 1), 3.0)

    @jax.jit
    def draw(temperature):
        return rl.Categorical(2).sample(logits, temperature, key=KEY), rl.Gaussian(std=2).sample(
            means, temperature, key=KEY
        )

    for temperature, share in [(1.0, 0.8), (0.5, 0.64 / 0.68), (0.0, 1)]:
        choices, points = jax.device_get(draw(temperature))
        assert choices.mean() == pytest.approx(share, abs=0.02)
        assert (points.mean(), points.std()) == pytest.approx((3, 2 * temperature), abs=0.1)


@pytest.mark.parametrize(
    ("space", "kind", "n_inputs"),
    [
        (spaces.Discrete(3), rl.Categorical, 3),
        (spaces.MultiDiscrete([3, 3]), rl.Categorical, 6),
        (spaces.MultiBinary(4), rl.Categorical, 8),
        (spaces.Box(-1, 1, (2,)), rl.Gaussian, 2),
        (rl.Box(-1, 1, (2, 3)), rl.Gaussian, 6),
    ],
)
def test_a_space_gets_a_distribution_of_its_shape(space, kind, n_inputs):
    made = rl.create_distribution(space)
    assert (type(made), made.shape, made.n_inputs) == (kind, space.shape, n_inputs)


@pytest.mark.parametrize("space", [spaces.MultiDiscrete([3, 2]), spaces.Box(0, 9, (2,), int), spaces.Text(3)])
def test_a_space_with_no_distribution_is_named(space):
    with pytest.raises(ConfigError, match=f"action space {type(space).__name__}"):
        rl.create_distribution(space)
