"""One tiny task, written for Gymnasium and in JAX, whose every step can be foretold."""

import gymnasium
import jax.numpy as jnp
import numpy as np

from laminax import rl


class Counter(gymnasium.Env):
    """Shows how many steps it has taken, and pays the new count. Action 1 ends it, and so do three steps."""

    observation_space = gymnasium.spaces.Box(0, np.inf, (1,))
    action_space = gymnasium.spaces.Discrete(2)
    spoils = None  # "reward" or "observation", on the third step.

    def __init__(self, **changes):
        vars(self).update(changes)

    def reset(self, seed=None, options=None):
        self.count = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.count += 1
        seen, paid = (np.nan if (self.spoils, self.count) == (it, 3) else self.count for it in NOUNS)
        return np.array([seen], np.float32), paid, np.array_equal(action, 1), self.count == 3, {}


NOUNS = ("observation", "reward")


class JaxCounter:
    action_space, max_episode_steps = rl.Discrete(2), 3

    def __init__(self, spoils=None):
        self.spoils = spoils

    def reset(self, key):
        return jnp.zeros(1)

    def observe(self, count):
        return self._spoilt("observation", count)

    def step(self, count, action, key):
        return count + 1, self._spoilt("reward", count[0] + 1), action == 1

    def _spoilt(self, noun, count):
        return jnp.where(count == 3, jnp.nan, count) if self.spoils == noun else count
