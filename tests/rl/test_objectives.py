"""Objectives and loss layers against hand calculations."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from laminax import rl
from laminax.errors import LayerError
from laminax.rl import dqn, rl_layers

CHOICE = rl.Categorical(3)
PROBS = np.array([[[0.2, 0.3, 0.5], [0.6, 0.3, 0.1], [0.1, 0.1, 0.8]]])
LOGITS, ACTIONS = np.log(PROBS), np.array([[2, 1, 0]])
OLD = np.log([[0.25, 0.6, 0.1]])  # So the ratios are 2, 1/2 and 1.
VALUES, RETURNS = np.array([[[1.0], [2], [4]]]), np.array([[[3.0], [1], [9]]])  # Advantages 2, -1 and 5.
REWARDS, NEVER, LAST = 10 * VALUES, VALUES < 0, VALUES == 4
ENTROPY = stats.entropy(PROBS, axis=-1).mean()


def assert_gives(expected, compute):
    for got, wanted in zip(jax.jit(compute)(), expected, strict=True):
        assert_allclose(got, wanted, atol=1e-5)


def test_the_diagnostics_agree_with_hand_calculations():
    taken = LOGITS, ACTIONS, OLD, CHOICE.log_prob
    assert_gives(
        [[[2, 0.5, 1]], np.log(2) ** 2 / 3, 0.1 * ENTROPY, 0.1 * 30 / 3, 1 - 6 / (104 / 9), np.nan],
        lambda: [
            rl_layers.ProbsRatio(*taken),
            rl_layers.ApproximateKLDivergence(*taken),
            rl_layers.EntropyLoss(LOGITS, CHOICE, 0.1),
            rl_layers.ValueLoss(VALUES, RETURNS[..., 0], 0.1),
            rl_layers.ExplainedVariance(VALUES, RETURNS),
            rl_layers.ExplainedVariance(VALUES, 0 * RETURNS),
        ],
    )


@pytest.mark.parametrize(
    ("dones", "normalize", "ppo", "a2c"),
    [
        (NEVER, False, [1.2 * 2, 0.8 * -1, 5], (2 * np.log(2) + 5 * np.log(10)) / 2),
        (LAST, False, [1.2 * 2, 0.8 * -1, 40], (2 * np.log(2) + 40 * np.log(10)) / 2),
        (NEVER, True, [0, -0.8 * 1.5**0.5, 1.5**0.5], 1.5**0.5 * np.log(10) / 2),
    ],
)
def test_the_objectives_agree_with_hand_calculations(dones, normalize, ppo, a2c):
    steps = LOGITS, VALUES, RETURNS, dones, REWARDS, ACTIONS
    assert_gives(
        [[ppo], a2c],
        lambda: [
            rl_layers.PPOObjective(*steps, OLD, CHOICE.log_prob, 0.2, normalize),
            rl_layers.A2CObjective(*steps, np.array([[1.0, 0, 1]]), CHOICE.log_prob, normalize),
        ],
    )


def test_the_joint_losses_agree_with_hand_calculations():
    settings = {"value_loss_coeff": 0.1, "entropy_coeff": 0.5, "normalize_advantages": False}
    gains, rest = (RETURNS - VALUES)[..., 0], 1 - 0.5 * ENTROPY
    assert_gives(
        [rest - (2.4 - 0.8 + 5) / 3, rest - np.log([0.5, 0.3, 0.1]) @ [2, -1, 5] / 3],
        lambda: [
            rl.PPOJointLoss(CHOICE, epsilon=0.2, **settings)((LOGITS, VALUES, ACTIONS, OLD, gains, RETURNS)),
            rl.A2CJointLoss(CHOICE, **settings)((LOGITS, VALUES, ACTIONS, gains, RETURNS)),
        ],
    )


def test_only_a_ratio_that_is_not_clipped_moves_the_policy_and_none_moves_the_values():
    def objective(logits, values):
        steps = logits, values, RETURNS, NEVER, REWARDS, ACTIONS
        return rl_layers.PPOObjective(*steps, OLD, CHOICE.log_prob, 0.2, False).sum()

    of_logits = [[[0, 0, 0], [0, 0, 0], 5 * (np.eye(3)[0] - PROBS[0, 2])]]
    assert_gives([of_logits, 0 * VALUES], lambda: jax.grad(objective, (0, 1))(LOGITS, VALUES))


def test_returns_that_would_broadcast_against_the_values_are_refused():
    with pytest.raises(LayerError, match=r"returns of shape \[1, 3, 1\]"):
        rl_layers.ValueLoss(VALUES, np.zeros((2, 3)), 1.0)


def test_one_network_chooses_the_next_action_and_the_other_judges_it():
    rewards, terminated = np.array([1.0, 1.0]), np.array([False, True])
    trained, target = np.array([[0.0, 5], [0, 5]]), np.array([[8.0, 2], [8, 2]])
    assert_gives(
        [[1 + 2 / 2, 1], [1 + 8 / 2, 1]],
        lambda: [dqn.q_targets(rewards, terminated, choosing, target, 0.5) for choosing in (trained, target)],
    )
