import jax
import jax.numpy as jnp
import numpy as np
import pytest

from laminax import layers as tl
from laminax import pipelines, rl
from laminax.errors import ConfigError

GENERATOR = np.random.default_rng(0)
REWARDS, GOES_ON = GENERATOR.normal(size=(5, 3)), GENERATOR.uniform(0.5, 1, (5, 3))


class Draw(tl.Layer):
    def forward(self, probabilities):
        return jax.nn.one_hot(jax.random.categorical(self.rng, jnp.log(probabilities)), 5)


def table(values):
    return tl.Fn("Table", lambda states, actions: jnp.einsum("bs,ba,sa...->b...", states, actions, values))


@pytest.mark.parametrize(("is_stochastic", "tolerance"), [(False, 1e-4), (True, 0.03)])
def test_with_true_models_it_is_value_iteration(is_stochastic, tolerance):
    moves = (
        GENERATOR.dirichlet(np.ones(5), (5, 3))
        if is_stochastic
        else np.eye(5)[GENERATOR.integers(5, size=(5, 3))]
    )
    expected = np.zeros((5, 3))
    for _ in range(60):
        expected = REWARDS + 0.9 * GOES_ON * (moves @ expected.max(axis=1))

    transition, value = tl.Serial(table(moves), Draw()), tl.Dense(1, use_bias=False)
    options = {"gamma": 0.9, "continuation": table(GOES_ON), "n_samples": 4000 if is_stochastic else 1}
    model, states = (
        rl.ModelBasedQ(transition, table(REWARDS), value, 3, **options),
        np.eye(5, dtype=np.float32),
    )
    weights, _ = model.init(states)
    backup = jax.jit(
        lambda q, key: model(states, jax.tree.map(lambda _: q.max(axis=1)[:, None], weights), rng=key)
    )
    q_values = np.zeros((5, 3), np.float32)
    for key in jax.random.split(jax.random.PRNGKey(0), 60):
        q_values = backup(q_values, key)
    np.testing.assert_allclose(q_values, expected, atol=tolerance)


class Ledge:
    """Standing near 0 pays. Action 0 stays there, and action 1 pays a little more but slips at random."""

    action_space, max_episode_steps = rl.Discrete(2), 2

    def reset(self, key):
        return jnp.zeros(1)

    def observe(self, state):
        return state

    def step(self, state, action, key):
        return action * jax.random.normal(key, (1,)), 0.1 * action - jnp.abs(state[0]), False


@pytest.mark.parametrize(("n_samples", "action"), [pytest.param(1, 1, marks=pytest.mark.slow), (16, 0)])
def test_only_a_stochastic_model_sees_a_risk_that_the_mean_hides(n_samples, action):
    options = {
        "n_updates": 32,
        "n_steps_before_learning": 256,
        "replay_size": 5000,
        "hidden_sizes": (32,),
        "gamma": 0.8,
    }
    agent = rl.ModelBasedAgent(Ledge, n_samples=n_samples, progress=False, **options)
    agent.run(256 * 40)
    assert agent.actor.best_actions(np.zeros((9, 1), np.float32)).tolist() == [action] * 9


def test_a_setting_that_it_could_only_ignore_is_refused():
    with pytest.raises(ConfigError, match="double_q"):
        rl.ModelBasedAgent(Ledge, double_q=True)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_shipped_config_solves_cartpole(laminax, tmp_path, seed):
    laminax("train", "model_based_cartpole", "--output-dir", tmp_path, "--set", f"train.random_seed={seed}")
    assert pipelines.evaluate(tmp_path, n_episodes=100)["return"] >= 475
