import functools
import sys

import gymnasium
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from laminax import layers as tl
from laminax import rl
from laminax.errors import ConfigError, DataError, MissingExtraError
from laminax.rl.rollouts import EpisodeReturns
from laminax.shapes import ShapeDtype
from tests.rl.toys import NOUNS, Counter, JaxCounter

spaces = gymnasium.spaces
both_kinds = pytest.mark.parametrize("task", [Counter, JaxCounter])


def scripted(envs, actions):
    def take(position, actions):
        return envs.rollout(position, lambda observations, noise: noise, actions)[1]

    return jax.device_get((jax.jit(take) if envs.is_pure else take)(envs.reset(0), np.array(actions)))


@both_kinds
def test_no_step_crosses_an_episodes_end(task):
    steps = scripted(rl.make_env(task, 2), [[0, 0, 0, 0, 0], [0, 1, 1, 0, 0]])
    assert steps.observations[..., 0].tolist() == [[0, 1, 2, 0, 1], [0, 1, 0, 0, 1]]
    assert (
        steps.next_observations[..., 0].tolist()
        == steps.rewards.tolist()
        == [[1, 2, 3, 1, 2], [1, 2, 1, 1, 2]]
    )
    assert steps.terminated.tolist() == [[0, 0, 0, 0, 0], [0, 1, 1, 0, 0]]
    assert steps.truncated.tolist() == [[0, 0, 1, 0, 0], [0, 0, 0, 0, 0]]


def test_copies_go_as_in_gymnasiums_vector_environment_with_same_step_autoreset():
    actions, limit = np.random.default_rng(0).integers(2, size=(3, 40)), {"max_episode_steps": 15}
    steps = scripted(rl.make_env("CartPole-v1", 3, options=limit), actions)
    theirs = gymnasium.vector.SyncVectorEnv(
        [lambda: gymnasium.make("CartPole-v1", **limit)] * 3, autoreset_mode="SameStep"
    )
    seen, _ = theirs.reset(seed=0)
    for time, now in enumerate(actions.T):
        before, (seen, *outcome, infos) = seen, theirs.step(now)
        reached = [
            a if b is None else b for a, b in zip(seen, infos.get("final_obs", [None] * 3), strict=True)
        ]
        for ours, expected in zip(steps, (before, now, outcome[0], reached, *outcome[1:]), strict=True):
            assert_array_equal(ours[:, time], expected)
    assert steps.terminated.any() and steps.truncated.any()


def test_an_environment_may_reuse_its_observations_array_and_give_any_infos():
    class Thrifty(Counter):
        def reset(self, seed=None, options=None):
            self.shown[:] = super().reset()[0]
            return self.shown, {}

        def step(self, action):
            self.shown[:], *outcome, _ = super().step(action)
            return self.shown, *outcome, {"trail": np.zeros(2 + action)}

    steps = scripted(rl.make_env(lambda: Thrifty(shown=np.zeros(1)), 2), [[0, 0, 0], [0, 1, 0]])
    assert steps.next_observations[..., 0].tolist() == [[1, 2, 3], [1, 2, 1]]


@pytest.mark.parametrize("task", ["CartPole-v1", rl.JaxCartPole])
def test_a_seed_may_be_large_or_numpys(task):
    envs = rl.make_env(task)
    first, same, other = (jax.tree.leaves(envs.reset(it))[0] for it in (1, np.int64(1), 2**32 + 1))
    assert first.tolist() == same.tolist() != other.tolist()


def test_an_observation_of_another_shape_than_its_space_is_named():
    with pytest.raises(DataError, match=r"shape \(1,\), but its observation_space has \(2,\)"):
        rl.make_env(Counter, options={"observation_space": spaces.Box(0, 9, (2,))}).reset(0)


def test_the_jax_cartpole_follows_gymnasiums_step_for_step():
    # A controller keeps one copy up until the time limit, and the others fall or run off the track.
    def policy(observations, noise):
        return (observations @ np.array([0.3, 1, 10, 2]) + noise > 0).astype(int)

    noise = np.random.default_rng(0).normal(size=(3, 600)) * [[0], [9], [0]] + [[0], [0], [0.9]]
    theirs, ours = rl.make_env("CartPole-v1", 3), rl.JaxCartPole()
    _, steps = theirs.rollout(theirs.reset(0), policy, noise)
    reached, rewards, terminated = jax.jit(jax.vmap(jax.vmap(ours.step)))(
        steps.observations, steps.actions, None
    )
    assert_allclose(reached, steps.next_observations, atol=1e-6)
    assert_array_equal(rewards, steps.rewards)
    assert_array_equal(terminated, steps.terminated)
    assert np.flatnonzero(steps.truncated[0]).tolist() == [ours.max_episode_steps - 1]
    last_places = np.abs(steps.next_observations[steps.terminated][:, 0])
    assert last_places.min() < 2.4 < last_places.max(), "both ways of failing were seen"

    starts = np.asarray(rl.make_env(ours, 500).reset(0).states)
    assert_allclose([starts.min(axis=0), starts.max(axis=0)], [[-0.05] * 4, [0.05] * 4], atol=0.002)


@pytest.mark.parametrize(
    ("space", "action"),
    [
        (spaces.Discrete(2, start=5), 1),
        (spaces.Box(-1, 1, (2,)), [9.0, -9.0]),
        (spaces.MultiDiscrete([3, 3], np.int8), [2, 0]),
    ],
)
def test_an_action_is_fitted_to_its_space_but_remembered_as_chosen(space, action):
    assert scripted(rl.make_env(Counter, options={"action_space": space}), [[action]]).actions.tolist() == [
        [action]
    ]


def test_observations_that_are_not_arrays_become_one_hot():
    assert rl.make_env("FrozenLake-v1").reset(0).tolist() == [[1] + [0] * 15]
    assert rl.make_env("Blackjack-v1").observation_signature == ShapeDtype((32 + 11 + 2,), np.float32)


@both_kinds
def test_an_evaluation_counts_one_whole_episode_of_each_copy(task, caplog):
    second_stops = tl.Fn("Logits", lambda x: np.array([[1.0, 0], [0, 1]]))
    actor, envs = rl.Actor(second_stops, rl.Categorical(2)), rl.make_env(task, 2)
    assert [it.tolist() for it in actor.play(envs)] == [[6, 1], [3, 1]]
    assert not caplog.text
    assert [it.tolist() for it in actor.play(envs, max_length=2)] == [[3, 1], [2, 1]]
    assert "Cut short 1 episodes" in caplog.text


def test_training_returns_are_of_whole_episodes_across_rollouts():
    returns = EpisodeReturns(2)
    assert returns.of_ended(np.array([[1.0, 2, 4], [1, 1, 1]]), np.array([[1, 1, 0], [0, 0, 0]], bool)) == (
        1 + 2,
        2,
    )
    assert returns.of_ended(np.array([[8.0, 1, 1], [1, 1, 1]]), np.array([[1, 0, 0], [0, 0, 1]], bool)) == (
        12 + 6,
        2,
    )
    assert returns.unfinished.tolist() == [2, 0]


@pytest.mark.parametrize("noun", NOUNS)
def test_a_value_that_is_not_finite_is_named_even_on_an_episodes_last_step(noun):
    with pytest.raises(DataError, match=f"Counter gave an? {noun} that is not finite: nan, in copy 1"):
        scripted(rl.make_env(Counter, 2, options={"spoils": noun}), [[1, 1, 1], [0, 0, 0]])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPol-v1"], r'"CartPol-v1".*Did you mean.*CartPole'),
        (["CartPole-v7"], '"CartPole-v7".*version'),
        (["CartPole-v1", 1, {"gravty": 1}], "gravty"),
        (["CartPole-v1", 0], "n_envs"),
        ([Counter, 1, {"observation_space": spaces.Text(3)}], "Counter has the observation space Text"),
        ([Counter()], "a function that makes one environment"),
        ([lambda: gymnasium.make_vec("CartPole-v1", 2)], "a function that makes one environment"),
        ([functools.cache(Counter), 2], "must make a new one each time"),
        ([rl.JaxCartPole(0)], "JaxCartPole needs max_episode_steps"),
    ],
)
def test_an_environment_that_cannot_be_made_is_named(arguments, message):
    with pytest.raises(ConfigError, match=message):
        rl.make_env(**dict(zip(("name", "n_envs", "options"), arguments, strict=False)))


def test_a_missing_package_is_named_and_jax_environments_need_none(monkeypatch):
    with pytest.raises(MissingExtraError, match="absent_package"):
        rl.make_env("absent_package:Task-v0")
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    with pytest.raises(MissingExtraError, match=r'"CartPole-v1" needs gymnasium.*laminax\[rl\]'):
        rl.make_env("CartPole-v1")
    assert rl.make_env(JaxCounter).n_envs == 1
