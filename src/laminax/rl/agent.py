"""What all agents share: act for a while in many copies of a task, learn from that, and repeat."""

import abc
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from laminax import trees
from laminax.arguments import require_counts, require_numbers
from laminax.checkpoints import Checkpoint
from laminax.config import bindings, configurable, registry
from laminax.errors import ConfigError, TrainingError
from laminax.fastmath import random
from laminax.layers import Layer, Serial, ToFloat
from laminax.layers.base import files
from laminax.layers.base.by_path import call_by_path
from laminax.optimizers.optax_wrapper import as_optimizer
from laminax.rl import saving
from laminax.rl.actor import Actor
from laminax.rl.distributions import Distribution
from laminax.rl.environments import make_env
from laminax.rl.learner import Figures, Learner, Turn
from laminax.rl.normalization import RunningNorm
from laminax.rl.rollouts import Rollout, as_rows
from laminax.rl.tally import Tally
from laminax.shapes import ShapeDtype
from laminax.supervised.base_loop import BaseLoop
from laminax.supervised.keeper import StateKeeper
from laminax.supervised.loop import seed_everything
from laminax.supervised.sharding import Placement, to_host
from laminax.supervised.state import TrainState
from laminax.supervised.trainer_lib import made
from laminax.trees import Tree

_MOST_EVAL_COPIES = 32


@configurable
class Agent(BaseLoop):
    """What `PPO`, `A2C` and `DQN` share: a loop whose steps are the environment's.

    Args:
        env: What `make_env` takes as a name; None for the one that gin binds there.
        n_envs, rollout_length: One iteration takes `rollout_length` steps in each of `n_envs` copies.
        lr_schedule_fn: Makes a schedule over environment steps; None keeps the optimizer's own rate.
        normalize_observations: Starts the model with a `RunningNorm`, updated after each iteration.
        reward_scale: A factor on the rewards that it learns from. Logged returns are never scaled.
        n_eval_episodes, max_eval_length: How many episodes an evaluation plays, and where it cuts one short.
        n_devices: By default one, or for a `JaxEnv` as many as can share the copies evenly.
        **settings: `output_dir`, `eval_at`, `callbacks` and the rest of `BaseLoop`'s.
    """

    def __init__(
        self,
        env: Any,
        n_envs: int,
        rollout_length: int,
        *,
        lr_schedule_fn: Callable[[], Callable[[int], float]] | None = None,
        normalize_observations: bool = True,
        reward_scale: float = 1.0,
        n_eval_episodes: int = 10,
        max_eval_length: int = 10_000,
        n_devices: int | None = None,
        random_seed: int | None = None,
        **settings: Any,
    ) -> None:
        require_counts(self, n_envs=n_envs, rollout_length=rollout_length)
        require_counts(self, n_eval_episodes=n_eval_episodes, max_eval_length=max_eval_length)
        require_numbers(self, reward_scale=reward_scale)
        if jax.process_count() > 1:
            raise ConfigError(f"{type(self).__name__} trains in one process. Leave --coordinator out.")
        self.stride, self._steps_shape = n_envs * rollout_length, (n_envs, rollout_length)
        super().__init__(**settings)
        self.envs = make_env(n_envs=n_envs) if env is None else make_env(env, n_envs)
        self._eval_envs = functools.cache(self.envs.make_more)
        self._n_eval_episodes, self._max_eval_length = n_eval_episodes, max_eval_length
        self._lr_schedule = lr_schedule_fn and lr_schedule_fn()
        self._intake = RunningNorm(mode="eval", name="observations") if normalize_observations else ToFloat()
        self._reward_scale, self._seed = reward_scale, seed_everything(random_seed)

        usual = math.gcd(n_envs, jax.device_count()) if self.envs.is_pure else 1
        self._placement = Placement(usual if n_devices is None else n_devices)
        self.n_devices = self._placement.n_devices
        if n_envs % self.n_devices:
            raise ConfigError(
                f"n_devices must divide the {n_envs} copies of the environment, got {n_devices}."
            )
        self._position, self._tally = None, Tally(n_envs)

    def _build(self, network: Layer, distribution: Distribution, loss: Layer, optimizer: Any) -> None:
        """Readies a network whose first output is for `distribution`, then resumes from any checkpoint."""
        self._model, self.distribution = Serial(self._intake, network), distribution
        one = self.envs.observation_signature
        self._input_signature = ShapeDtype((self.envs.n_envs, *one.shape), one.dtype)
        self._model.init(self._input_signature, self._seed)
        self.optimizer = as_optimizer(made(optimizer))
        if self._lr_schedule and "learning_rate" not in self.optimizer.opt_params:
            raise ConfigError("A schedule reaches an Optax transformation only through inject_hyperparams.")
        gin_name = registry.selector_of(type(self.optimizer))
        if self._lr_schedule and gin_name and bindings.is_changed(f"{gin_name}.learning_rate"):
            logging.getLogger("laminax").warning(
                "The optimizer's learning_rate has no effect, because %s.lr_schedule_fn sets the rate. "
                "Change the schedule, or bind it to None.",
                type(self).__name__,
            )

        self._actor = Actor(self._model, distribution)
        self._learner = Learner(self._model, loss, self.optimizer, self._placement)
        key = random.derive(self._seed, 1)
        self._keeper = StateKeeper(self._model, None, [self._learner.step], self._placement, key)
        self.memory = self._placement.put(self._initial_memory())
        if self.envs.is_pure:  # Nothing is donated, so a bad rollout leaves all as it was.
            self._iterate = jax.jit(self._iterate)  # type: ignore[method-assign]
        else:
            self._noise = jax.jit(self._noise)  # type: ignore[method-assign]
            self._digest = jax.jit(self._digest, donate_argnums=1)  # type: ignore[method-assign]
        self._resume()

    # What a subclass defines. Its constructor ends with `_build`.

    @abc.abstractmethod
    def _learn(
        self, state: TrainState, memory: Tree, rollout: Rollout, turn: Turn
    ) -> tuple[TrainState, Tree, Figures]:
        """A pure function, whose figures include those of `Learner.descend`."""

    def _initial_memory(self) -> Tree:
        """What it keeps between iterations, beside the training state."""
        return ()

    def _noise(self, turn: Turn) -> jax.Array:
        """The exploration of a whole rollout."""
        return self.distribution.noise(turn.key, self._steps_shape)

    # What a user calls.

    @property
    def model(self) -> Layer:
        """Raw observations to the network's outputs, with the current weights. Changes to it are kept."""
        self._publish()
        return self._model

    @property
    def state(self) -> TrainState:
        return self._keeper.state

    @property
    def actor(self) -> Actor:
        """The model as a player."""
        self._publish()
        return self._actor

    def evaluate(
        self,
        n_episodes: int | None = None,
        *,
        seed: int = 0,
        on_frame: Callable[[np.ndarray], Any] | None = None,
    ) -> dict[str, float]:
        """Plays whole episodes with the likeliest actions. `on_frame` gets pictures of the first."""
        n_episodes = self._n_eval_episodes if n_episodes is None else n_episodes
        require_counts(self, n_episodes=n_episodes)
        require_counts(self, least=0, seed=seed)
        played = []
        for start in range(0, n_episodes, _MOST_EVAL_COPIES):
            watch = None if start else on_frame
            envs = self._eval_envs(n_envs=min(n_episodes - start, _MOST_EVAL_COPIES), render=bool(watch))
            played.append(
                self.actor.play(envs, seed=seed + start, max_length=self._max_eval_length, on_frame=watch)
            )
        returns, lengths = np.concatenate(played, axis=1)
        return {"return": float(returns.mean()), "episode_length": float(lengths.mean())}

    # One iteration. For a `JaxEnv` it is one program; otherwise its parts are compiled apart.

    def _iterate(self, state: TrainState, memory: Tree, position: Tree, turn: Turn) -> tuple[Any, ...]:
        noise = self._noise(turn._replace(key=random.derive(turn.key, 0)))
        if self.envs.is_pure:
            position, noise = self._learner.split((position, noise))
        variables = state.weights, state.layer_state
        position, rollout = self._actor.rollout(self.envs, position, noise, variables)
        return *self._digest(state, memory, rollout, turn), position, rollout

    def _digest(self, state: TrainState, memory: Tree, rollout: Rollout, turn: Turn) -> tuple[Any, ...]:
        given = rollout.observations, rollout.next_observations, rollout.rewards
        is_finite = jnp.stack([jnp.isfinite(array).all() for array in given]).all()
        scaled = rollout._replace(rewards=self._reward_scale * rollout.rewards)
        state, memory, figures = self._learn(state, memory, scaled, turn)
        # Only now do the statistics move, so that it learns from the inputs that it acted on.
        rows, moments = as_rows(rollout.observations), state.layer_state
        _, moved = call_by_path(self._intake, rows, {}, moments, turn.key, mode="train")
        state = state.replace(layer_state=moments | moved)
        state, memory = jax.lax.with_sharding_constraint((state, memory), self._placement.replicated)
        return state, memory, figures | {"is_finite": is_finite}

    def _take_step(self) -> None:
        started_at = time.perf_counter()
        self._keeper.take_back()
        key = random.derive(random.derive(self._seed, 2), self.step)
        position, self._position = self._position, None  # After an error, the episodes start again.
        if position is None:
            position = self._placed(self.envs.reset(int(random.derive(key, 1)[0] >> 1)))
            self._tally.open_returns[:] = 0
        params = {name: it for name, it in self.optimizer.opt_params.items() if isinstance(it, float)}
        params |= {"learning_rate": float(self._lr_schedule(self.step + 1))} if self._lr_schedule else {}

        turn = Turn(np.uint32(self.step % 2**32), key, params)
        state, memory, figures, position, rollout = self._iterate(self.state, self.memory, position, turn)
        figures = jax.device_get(figures)
        if not figures.pop("is_finite"):
            self.envs.check(rollout)
        self._keeper.state, self.memory, self._position = state, memory, position
        self._report_skips(figures.pop("skipped"), figures.pop("updates"))
        self._tally.add(figures | {"learning_rate": params.get("learning_rate", math.nan)})
        rewards, terminated, truncated = map(
            np.asarray, (rollout.rewards, rollout.terminated, rollout.truncated)
        )
        self._tally.add_episodes(rewards, terminated | truncated)
        seconds = time.perf_counter() - started_at
        self._tally.add({"transitions_per_second": self.stride / seconds}, weight=seconds)

    def _placed(self, position: Tree) -> Tree:
        return jax.device_put(position, self._placement.by_rows) if self.envs.is_pure else position

    def _report_skips(self, n_skipped: int, n_updates: int) -> None:
        if not n_skipped:
            return
        cause = f"After step {self.step}, {n_skipped} of {n_updates} updates had no finite loss or gradient"
        if n_skipped == n_updates:
            raise TrainingError(
                f"{cause}. None changed the weights. Lower the learning rate or reward_scale."
            )
        logging.getLogger("laminax").warning("%s, and were skipped.", cause)

    # Serving `BaseLoop`.

    def status(self) -> Mapping[str, float]:
        recent = {**self._logged.get("train", (0, {}))[1], **self._tally.means()}
        return {name: recent[name] for name in ("return", "transitions_per_second") if name in recent}

    def _training_values(self) -> Mapping[str, float]:
        means, self._tally.totals = self._tally.means(), {}
        return means

    def _evaluate(self) -> Mapping[str, float]:
        return self.evaluate()

    def _publish(self) -> None:
        self._keeper.publish()

    def _snapshot(self) -> Checkpoint:
        weights, arrays = self._keeper.snapshot()
        own = {"memory": self.memory, "position": self._position if self.envs.is_pure else None}
        extras = {
            "input_signature": files.stored_signature(self._input_signature),
            "optimizer": type(self.optimizer).__name__,
            "tally": dict(self._tally.totals),
            "open_returns": self._tally.open_returns.copy(),
        }
        return Checkpoint(self.step, weights, arrays | to_host(trees.named_leaves(own)), extras)

    def _restore(self, checkpoint: Checkpoint) -> None:
        is_same_optimizer = checkpoint.extras.get("optimizer") == type(self.optimizer).__name__
        self._keeper.restore(checkpoint, with_new_optimizer=() if is_same_optimizer else (0,))
        self.memory = self._placement.put(saving.restored_memory(self.memory, checkpoint))
        self._tally.totals, self._position = dict(checkpoint.extras["tally"]), None
        if self.envs.is_pure and (position := saving.restored_position(self.envs.reset(0), checkpoint)):
            self._position = self._placed(position)
            self._tally.open_returns = checkpoint.extras["open_returns"].copy()
