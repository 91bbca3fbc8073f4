"""Gymnasium's environments, stepped on the host."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from laminax.errors import ConfigError, MissingExtraError
from laminax.extras import import_extra
from laminax.rl.rollouts import Environments, PolicyFn, Rollout
from laminax.rl.spaces import for_environment, is_a
from laminax.shapes import ShapeDtype


class GymnasiumEnvironments(Environments):
    """The position is the copies' observations; the rest of their state is inside Gymnasium."""

    is_pure = False

    def __init__(self, name: str, make_one: Callable[[], Any], n_envs: int) -> None:
        gymnasium = _gymnasium(name)

        def with_array_observations() -> Any:
            space = (env := make_one()).observation_space
            if not _is_numeric(space):
                raise ConfigError(
                    f"{name} has the observation space {space}, which is not numbers of a fixed size. "
                    "An observation wrapper can turn it into a Box."
                )
            is_array = is_a(space, "Box") and space.shape
            return env if is_array else gymnasium.wrappers.FlattenObservation(env)

        # By default a copy resets on the step after its episode's last, which is then no transition at all.
        self._envs = gymnasium.vector.SyncVectorEnv(
            [with_array_observations] * n_envs, autoreset_mode=gymnasium.vector.AutoresetMode.SAME_STEP
        )
        self.name, self.n_envs, self.action_space = name, n_envs, self._envs.single_action_space
        self.frames_per_second = self._envs.metadata.get("render_fps") or self.frames_per_second
        space = self._envs.single_observation_space
        self.observation_signature = ShapeDtype(
            space.shape, np.uint8 if space.dtype == np.uint8 else np.float32
        )

    def reset(self, seed: int) -> np.ndarray:
        return self._checked(self._envs.reset(seed=seed)[0])

    def rollout(self, position: np.ndarray, policy: PolicyFn, noise: Any) -> tuple[np.ndarray, Rollout]:
        steps = []
        for noise_now in np.asarray(noise).swapaxes(0, 1).copy():
            observations = position
            actions = np.asarray(policy(observations, noise_now))
            position, rewards, terminated, truncated, infos = self._envs.step(
                for_environment(actions, self.action_space)
            )
            reached = position = self._checked(position)
            if "final_obs" in infos:
                reached, has_ended = position.copy(), infos["_final_obs"]
                reached[has_ended] = np.stack(infos["final_obs"][has_ended])
                self.require_finite("an observation", reached)
            self.require_finite("a reward", rewards := rewards.astype(np.float32))
            steps.append((observations, actions, rewards, reached, terminated, truncated))
        return position, Rollout(*(np.stack(field, axis=1) for field in zip(*steps, strict=True)))

    def render(self, position: np.ndarray) -> np.ndarray:
        with _naming_missing_packages(self.name):
            picture = self._envs.envs[0].render()
        if not isinstance(picture, np.ndarray):
            raise ConfigError(f'{self.name} draws no pictures. It needs the render mode "rgb_array".')
        return picture

    def close(self) -> None:
        self._envs.close()

    def _checked(self, observations: np.ndarray) -> np.ndarray:
        observations = observations.astype(self.observation_signature.dtype, copy=False)
        self.require_finite("an observation", observations)
        return observations


def registered(name: str, options: Mapping[str, Any]) -> Any:
    """One copy of the environment that Gymnasium knows by this name."""
    gymnasium = _gymnasium(name)
    try:
        with _naming_missing_packages(name):
            return gymnasium.make(name, **{"disable_env_checker": True, **options})
    except (gymnasium.error.Error, TypeError) as error:
        raise ConfigError(f'Gymnasium cannot make the environment "{name}". {error}') from error


def _gymnasium(name: str) -> Any:
    return import_extra("gymnasium", "rl", f'The environment "{name}"')


@contextlib.contextmanager
def _naming_missing_packages(name: str) -> Iterator[None]:
    gymnasium = _gymnasium(name)
    try:
        yield
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise MissingExtraError(f'The environment "{name}" needs another package: {error}') from None


def _is_numeric(space: Any) -> bool:
    if is_a(space, "Dict", "Tuple"):
        return all(map(_is_numeric, space.values() if is_a(space, "Dict") else space))
    return is_a(space, "Box", "Discrete", "MultiDiscrete", "MultiBinary")
