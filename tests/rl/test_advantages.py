"""Estimators against hand calculations, and against numbers that Trax 1.4.1 gave."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from laminax.rl import advantages

REWARDS = np.array([[1.0, 2, 4, 8, 16]])
VALUES = np.array([[100.0, 300, 700, 1100, 1900]])
RETURNS = np.array([[-10.0, -20, -30, -40, -50]])
NEVER, AT_2 = np.zeros((1, 5), bool), np.arange(5)[None] == 2
SKIPS_1 = np.array([[1.0, 0, 1, 1, 1]])


def test_each_gamma_discounts_what_follows_its_step():
    returns = advantages.discounted_returns(np.array([[1, 2, 4], [1, 2, 4]]), [[0.5, 0.1, 0.9], [1, 0, 1]])
    assert_allclose(returns, [[2.2, 2.4, 4], [3, 2, 4]])


def test_a_time_limit_is_bootstrapped_a_termination_is_not_and_neither_is_crossed():
    # Steps 1 and 3 end episodes. With gamma 1/2 the errors are 1+10-10, 2-20, 3+20-30, 4+40-40 and 5+30-50.
    rewards, values = np.array([[1.0, 2, 3, 4, 5]]), np.array([[10.0, 20, 30, 40, 50]])
    next_values = np.array([[20.0, 999, 40, 80, 60]])
    terminated, truncated = np.arange(5)[None] == 1, np.arange(5)[None] == 3
    estimate = jax.jit(advantages.generalized_advantages)
    expected = [[1 - 18 / 4, -18, -7 + 4 / 4, 4, -15]]
    assert_allclose(estimate(rewards, values, next_values, terminated, truncated, 0.5, 0.5), expected)
    # A task that ends just as its time does has still ended.
    both = truncated | terminated
    assert_allclose(estimate(rewards, values, next_values, terminated, both, 0.5, 0.5), expected)


@pytest.mark.parametrize(
    ("estimator", "terminated", "truncated"),
    [
        # Step 2 ends the episode. The time limit leaves a state worth 40, which adds 20 there.
        (advantages.td_k(0.5, 1), [51, 52, 4 - 700, -142], [51, 52, 24 - 700, -142]),
        (advantages.td_k(0.5, 2), [77, 2 + 2 - 300, 4 - 700], [77, 2 + 12 - 300, 24 - 700]),
        (advantages.gae(0.5, 1, 1), [3 - 100, 4 - 300, 4 - 700, -142], [8 - 100, 14 - 300, 24 - 700, -142]),
        (advantages.td_lambda(0.5, 2, 0.5), [51 - 122 / 4, 52 - 174, -696], [51 - 117 / 4, 52 - 169, -676]),
        (advantages.monte_carlo(0.5, 1), [-110, -320, 4, -1140], [-110 + 5, -320 + 10, 24, -1140]),
    ],
    ids=["td_1", "td_2", "gae", "td_lambda", "monte_carlo"],
)
def test_an_estimator_agrees_with_a_hand_calculation_at_both_kinds_of_end(estimator, terminated, truncated):
    estimate = jax.jit(lambda finals: estimator(REWARDS, RETURNS, VALUES, AT_2, final_values=finals))
    assert_allclose(estimate(0.0 * AT_2), [terminated])
    assert_allclose(estimate(40.0 * AT_2), [truncated])


@pytest.mark.parametrize(
    ("estimator", "dones", "recorded"),
    [
        (advantages.monte_carlo(0.5, 0), AT_2, [-110, -320, 4, -1140, -1950]),
        (advantages.td_k(0.5, 2), NEVER, [252, 256, -217]),
        (advantages.td_lambda(0.5, 0, 0.1), NEVER, [63.445, 248.9, -153.1, -142, 0]),
        (advantages.gae(0.5, 1, 0.1), AT_2, [36.3, -294, -696, -142]),
    ],
    ids=["monte_carlo", "td_k", "td_lambda", "gae"],
)
def test_an_estimator_gives_traxs_numbers_under_a_discount_mask(estimator, dones, recorded):
    assert_allclose(jax.jit(estimator)(REWARDS, RETURNS, VALUES, dones, SKIPS_1), [recorded], rtol=1e-5)
