"""Q values from learned models of the world: `Q(s, a) = r(s, a) + gamma * v(s')`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from laminax import layers as tl
from laminax.arguments import require_counts, require_numbers
from laminax.config import configurable
from laminax.errors import ConfigError
from laminax.layers import Layer, Serial
from laminax.rl.dqn import DQN
from laminax.rl.rollouts import Rollout
from laminax.supervised.feeds import Batch
from laminax.supervised.state import TrainState


@configurable
class ModelBasedQ(Layer):
    """States `[batch, ...]` to the value of each action, `[batch, n_actions]`, by looking one step ahead.

    >>> walk = tl.Fn("Walk", lambda place, action: place + action[:, 1:])
    >>> cost = tl.Fn("Cost", lambda place, action: -action[:, 1])
    >>> ModelBasedQ(walk, cost, tl.Sum(-1), n_actions=2, gamma=0.5)(jnp.array([[4.0]])).tolist()
    [[2.0, 1.5]]

    Args:
        transition: A layer from states and one-hot actions to next states. It may draw on its `rng`.
        reward: From the same to one number for each row.
        value: From states to one number for each row.
        continuation: From states and actions to the probability that the episode goes on; by default 1.
        n_samples: How many next states to average the value over, if `transition` is stochastic.
    """

    def __init__(
        self,
        transition: Layer,
        reward: Layer,
        value: Layer,
        n_actions: int,
        *,
        gamma: float = 0.99,
        continuation: Layer | None = None,
        n_samples: int = 1,
        name: str | None = None,
    ) -> None:
        require_counts(self, n_actions=n_actions, n_samples=n_samples)
        require_numbers(self, least=0, most=1, gamma=gamma)
        super().__init__(name=name)
        self.transition, self.reward, self.value, self.continuation = transition, reward, value, continuation
        self._n_actions, self._gamma, self._n_samples = n_actions, gamma, n_samples

    def forward(self, states: jax.Array) -> jax.Array:
        shape = len(states), self._n_actions
        pairs = states.repeat(self._n_actions, axis=0), jnp.tile(jnp.eye(self._n_actions), (len(states), 1))
        reached = self.transition(tuple(it.repeat(self._n_samples, axis=0) for it in pairs))
        later = self.value(reached).reshape(*shape, self._n_samples).mean(axis=-1)
        goes_on = 1 if self.continuation is None else self.continuation(pairs).reshape(shape)
        return self.reward(pairs).reshape(shape) + self._gamma * goes_on * later


class _NextState(Layer):
    """Predicted changes and states to next states: either their means, or samples."""

    def __init__(self, is_stochastic: bool) -> None:
        super().__init__(n_in=2)
        self._is_stochastic = is_stochastic

    def forward(self, inputs: tuple[jax.Array, jax.Array]) -> jax.Array:
        (mean, log_deviation), states = _split(inputs[0]), inputs[1]
        noise = jax.random.normal(self.rng, states.shape) if self._is_stochastic else 0
        return states + mean + jnp.exp(log_deviation) * noise


def _split(changes: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Means and log deviations. The deviation has a floor, so that the loss is bounded below."""
    mean, raw = jnp.split(changes, 2, axis=-1)
    return mean, jax.nn.softplus(raw + 3) - 3


@configurable
class ModelBasedAgent(DQN):
    """Learns models of the transitions, the rewards and the episodes' ends, and acts by `ModelBasedQ`.

    The models are fitted to replayed steps. Each replayed state's value is fitted to its highest Q value, so
    the value learns only through the models. Observations are flattened.

    Args:
        n_samples: With 1, it plans with the mean next state. With more, it averages the value over that many
            draws from a Gaussian, whose deviation it learns too.
        **settings: `DQN`'s, but for `double_q`. Each of the three networks has its own `body`.
    """

    def __init__(self, env: Any = None, *, n_samples: int = 1, **settings: Any) -> None:
        require_counts(self, n_samples=n_samples)
        if "double_q" in settings:
            raise ConfigError("ModelBasedAgent takes no double_q: its targets are the highest Q values.")
        self._n_samples = n_samples
        super().__init__(env, **settings)

    def _network(self, body: Callable[..., Layer], n_actions: int) -> Layer:
        """Observations to Q values, values, each action's change and outcome, and the states.

        An outcome is the reward, and the log of the odds that the episode goes on.
        """

        def network(name: str, n_outputs: int) -> Layer:
            return Serial(
                body(mode="train"), tl.Dense(n_outputs, tl.RandomNormalInitializer(0.01)), name=name
            )

        def of_action(index: int) -> Layer:
            pick = tl.Fn("OfAction", lambda outcomes, actions: (outcomes[..., index] * actions).sum(axis=1))
            return Serial(outcomes, pick)

        def by_action(name: str, width: int) -> Layer:
            return Serial(
                network(name, n_actions * width), tl.Fn("ByAction", lambda x: x.reshape(-1, n_actions, width))
            )

        width = math.prod(self.envs.observation_signature.shape)
        changes, outcomes = by_action("transition", 2 * width), by_action("outcome", 2)
        value = network("value", 1)
        transition = Serial(
            tl.Select([0, 1, 0]),
            changes,  # changes, actions, states
            tl.Fn("OfAction", lambda changes, actions: (changes * actions[..., None]).sum(axis=1)),
            _NextState(is_stochastic=self._n_samples > 1),
        )
        options = {
            "gamma": self._gamma,
            "continuation": Serial(of_action(1), tl.Sigmoid()),
            "n_samples": self._n_samples,
        }
        q_values = ModelBasedQ(transition, of_action(0), value, n_actions, name="q", **options)  # type: ignore[arg-type]
        return Serial(tl.Flatten(), tl.Branch(q_values, value, changes, outcomes, None))

    def _loss(self) -> Layer:
        def loss(
            _: Any, values: Any, changes: Any, outcomes: Any, states: Any, steps: Rollout, targets: Any
        ) -> Any:
            rows = jnp.arange(len(states)), steps.actions
            (mean, log_deviation), (reward, odds) = _split(changes[rows]), outcomes[rows].T
            errors = (states + mean - steps.next_observations) ** 2
            surprise = jax.lax.stop_gradient(errors) * jnp.exp(-2 * log_deviation) / 2 + log_deviation
            parts = {
                "value_loss": (values[:, 0] - targets) ** 2,
                "transition_loss": errors,
                "reward_loss": (reward - steps.rewards) ** 2,
                "continuation_loss": jax.nn.softplus(jnp.where(steps.terminated, odds, -odds)),
            }
            for name, part in parts.items():
                tl.log_value(name, part)
            return sum(it.mean() for it in parts.values()) + (self._n_samples > 1) * 0.01 * surprise.mean()

        return tl.Fn("ModelBasedLoss", loss)

    def _batch(self, steps: Rollout, state: TrainState, target: TrainState) -> Batch:
        q_values = self.outputs(target, steps.observations)[0]
        reached = self.outputs(state, steps.next_observations)[-1]  # As the models see them: normalised.
        return steps.observations, steps._replace(next_observations=reached), q_values.max(axis=1)
