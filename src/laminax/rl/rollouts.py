"""What every kind of environment gives an agent: many copies, stepped together under a policy."""

import abc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from laminax.errors import DataError
from laminax.shapes import ShapeDtype

# From each copy's observation and noise to its action.
PolicyFn: TypeAlias = Callable[[Any, Any], Any]


class Rollout(NamedTuple):
    """Arrays `[copy, time, ...]`. No step crosses an episode's end."""

    observations: Any
    actions: Any  # As the policy chose them, before any clipping.
    rewards: Any
    next_observations: Any  # At an episode's end, its last observation, and not the next one's first.
    terminated: Any  # The task itself ended, so nothing more can be earned.
    truncated: Any  # A time limit ended the episode, so more could have been.

    @property
    def ends(self) -> Any:
        return self.terminated | self.truncated


def as_rows(steps: Any) -> Any:
    """Arrays `[copy, time, ...]` as `[copy * time, ...]`."""
    return jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), steps)


class Environments(abc.ABC):
    """`n_envs` copies of a task. Each starts a new episode as soon as it ends one."""

    name: str
    n_envs: int
    observation_signature: ShapeDtype  # Of one copy.
    action_space: Any
    frames_per_second: float = 30
    make_more: Callable[..., "Environments"]  # `make_env` for this task, whatever gin binds by then.
    is_pure: bool  # Whether `rollout` can be compiled, and the position holds all there is to a copy.

    @abc.abstractmethod
    def reset(self, seed: int) -> Any:
        """Starts an episode in every copy, and returns the position to go on from."""

    @abc.abstractmethod
    def rollout(self, position: Any, policy: PolicyFn, noise: Any) -> tuple[Any, Rollout]:
        """Takes a step for each time in `noise`, `[copy, time, ...]`. Also gives the new position."""

    @abc.abstractmethod
    def render(self, position: Any) -> np.ndarray:
        """A picture of the first copy: bytes `[height, width, 3]`."""

    def close(self) -> None:  # noqa: B027
        """Frees what the copies hold."""

    def require_finite(self, noun: str, values: Any) -> None:
        if not (is_finite := np.isfinite(values)).all():
            place = tuple(np.argwhere(~is_finite)[0].tolist())
            raise DataError(
                f"{self.name} gave {noun} that is not finite: {np.asarray(values)[place]}, in copy "
                f"{place[0]}. Nothing was learnt from it. Mend the environment, or clip it with a wrapper."
            )

    def check(self, rollout: Rollout) -> None:
        """Raises a `DataError` if an observation or a reward is not finite."""
        self.require_finite("an observation", rollout.observations)
        self.require_finite("an observation", rollout.next_observations)
        self.require_finite("a reward", rollout.rewards)
