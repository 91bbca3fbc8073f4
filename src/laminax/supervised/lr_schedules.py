"""Learning-rate schedules: plain functions from a step, counted from 1, to a float."""

import bisect
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from laminax.arguments import require_numbers
from laminax.config import configurable
from laminax.errors import ConfigError, did_you_mean

_NAMEABLE_FOR = "building"  # By the config of a run that is opened; see `config.trust`.

__all__ = [
    "ReduceOnPlateau",
    "Schedule",
    "constant",
    "exponential_decay",
    "multifactor",
    "piecewise",
    "warmup",
    "warmup_and_cosine_decay",
    "warmup_and_linear_decay",
    "warmup_and_rsqrt_decay",
]

Schedule: TypeAlias = Callable[[int], float]


@configurable
def constant(value: float) -> Schedule:
    """The same value at every step.

    >>> constant(0.5)(1000)
    0.5
    """
    require_numbers("constant", least=0, value=value)
    return lambda step: float(value)


@configurable
def warmup(n_warmup_steps: int, max_value: float) -> Schedule:
    """Rises in a line, reaches `max_value` on the step after the warm-up, and stays there.

    >>> [warmup(3, 1.0)(step) for step in range(1, 6)]
    [0.25, 0.5, 0.75, 1.0, 1.0]
    """
    require_numbers("warmup", least=0, n_warmup_steps=n_warmup_steps, max_value=max_value)
    return _after_warmup(n_warmup_steps, max_value, lambda step: max_value)


@configurable
def warmup_and_rsqrt_decay(n_warmup_steps: int, max_value: float) -> Schedule:
    """Warms up, then falls as `1 / sqrt(step)` (Vaswani et al., 2017).

    >>> [warmup_and_rsqrt_decay(3, 1.0)(step) for step in (1, 4, 16)]
    [0.25, 1.0, 0.5]
    """
    require_numbers("warmup_and_rsqrt_decay", least=0, n_warmup_steps=n_warmup_steps, max_value=max_value)
    return _after_warmup(
        n_warmup_steps, max_value, lambda step: max_value * math.sqrt((n_warmup_steps + 1) / step)
    )


@configurable
def warmup_and_cosine_decay(
    n_warmup_steps: int, max_value: float, n_steps: int, *, min_value: float = 0.0
) -> Schedule:
    """Warms up, then falls along half a cosine. Stays at `min_value` once all `n_steps` are done.

    >>> [warmup_and_cosine_decay(3, 1.0, n_steps=13)(step) for step in (1, 4, 9, 14)]
    [0.25, 1.0, 0.5, 0.0]
    """
    return _warmup_and_fall("warmup_and_cosine_decay", _cosine, n_warmup_steps, max_value, n_steps, min_value)


@configurable
def warmup_and_linear_decay(
    n_warmup_steps: int, max_value: float, n_steps: int, *, min_value: float = 0.0
) -> Schedule:
    """Warms up, then falls in a line. Stays at `min_value` once all `n_steps` are done.

    >>> [warmup_and_linear_decay(0, 1.0, n_steps=4)(step) for step in range(1, 6)]
    [1.0, 0.75, 0.5, 0.25, 0.0]
    """
    return _warmup_and_fall(
        "warmup_and_linear_decay", lambda done: 1 - done, n_warmup_steps, max_value, n_steps, min_value
    )


@configurable
def piecewise(boundaries: Sequence[int], values: Sequence[float]) -> Schedule:
    """`values[i]` up to and including step `boundaries[i]`, and the last value from then on.

    >>> [piecewise([2, 3], [1.0, 0.1, 0.01])(step) for step in range(1, 5)]
    [1.0, 1.0, 0.1, 0.01]
    """
    try:
        boundaries, values = list(boundaries), list(values)
    except TypeError:
        raise ConfigError(f"piecewise takes two lists, got {boundaries!r} and {values!r}.") from None
    require_numbers("piecewise", least=1, **{f"boundaries[{i}]": step for i, step in enumerate(boundaries)})
    require_numbers("piecewise", least=0, **{f"values[{i}]": value for i, value in enumerate(values)})
    if len(values) != len(boundaries) + 1:
        raise ConfigError(f"piecewise needs one more value than boundaries, got {values} for {boundaries}.")
    if any(before >= after for before, after in itertools.pairwise(boundaries)):
        raise ConfigError(f"piecewise.boundaries must rise, got {boundaries}.")
    return lambda step: float(values[bisect.bisect_left(boundaries, step)])


@configurable
def exponential_decay(
    initial_value: float,
    decay_factor: float,
    steps_per_decay: int,
    *,
    staircase: bool = False,
    min_value: float = 0.0,
) -> Schedule:
    """Shrinks by `decay_factor` over every `steps_per_decay` steps: smoothly, or at once if `staircase`.

    >>> [exponential_decay(1.0, 0.25, steps_per_decay=2)(step) for step in (1, 2, 3)]
    [1.0, 0.5, 0.25]
    """
    require_numbers("exponential_decay", least=0, initial_value=initial_value)
    require_numbers("exponential_decay", least=0, most=1, decay_factor=decay_factor)
    require_numbers("exponential_decay", least=1, steps_per_decay=steps_per_decay)
    require_numbers("exponential_decay", least=0, most=initial_value, min_value=min_value)

    def schedule(step: int) -> float:
        n_decays = max(step - 1, 0) / steps_per_decay
        return float(
            max(min_value, initial_value * decay_factor ** (int(n_decays) if staircase else n_decays))
        )

    return schedule


@configurable
def multifactor(
    factors: str = "constant * linear_warmup * rsqrt_decay",
    constant: float = 0.1,
    warmup_steps: int = 400,
    decay_factor: float = 0.5,
    steps_per_decay: int = 20000,
    steps_per_cycle: int = 100000,
    second_constant: float = 0.01,
    second_constant_step: int = 10000,
    minimum: float = 0,
) -> Schedule:
    """The product of the named factors, and at least `minimum`. The table in the body defines each.

    >>> multifactor("constant * linear_warmup", constant=2.0, warmup_steps=4)(1)
    0.5
    """
    require_numbers(
        "multifactor", least=0, constant=constant, second_constant=second_constant, minimum=minimum
    )
    require_numbers(
        "multifactor", least=0, warmup_steps=warmup_steps, second_constant_step=second_constant_step
    )
    require_numbers("multifactor", least=0, decay_factor=decay_factor)
    require_numbers("multifactor", least=1, steps_per_decay=steps_per_decay, steps_per_cycle=steps_per_cycle)
    peak = max(warmup_steps, 1)
    known: dict[str, Schedule] = {
        "constant": lambda step: constant,
        "two_constants": lambda step: constant if step < second_constant_step else second_constant,
        "linear_warmup": lambda step: min(1, step / peak),
        "rsqrt_decay": lambda step: 1 / math.sqrt(max(step, peak)),
        "rsqrt_normalized_decay": lambda step: math.sqrt(peak / max(step, peak)),
        "decay_every": lambda step: decay_factor ** (step // steps_per_decay),
        "cosine_decay": lambda step: _cosine(max(0, step - warmup_steps) / steps_per_cycle % 1),
    }
    names = [name.strip() for name in str(factors).split("*")]
    for name in names:
        if name not in known:
            raise ConfigError(
                f'multifactor has no factor "{name}".{did_you_mean(name, known)} It has: {", ".join(known)}.'
            )
    return lambda step: float(max(minimum, math.prod(known[name](step) for name in names)))


@configurable
class ReduceOnPlateau:
    """Multiplies the rate by `factor` when more than `patience` evaluations in a row set no record.

    A record beats the best value of `metric` so far by more than `min_delta`: downwards, or upwards if
    `higher_is_better`. The loop calls `observe` after each evaluation, and saves `get_state()`.

    >>> schedule = ReduceOnPlateau(1.0, factor=0.5, patience=1)
    >>> for step, loss in [(100, 2.0), (200, 2.1), (300, 2.0)]:
    ...     schedule.observe(step, {"loss": loss})
    >>> schedule(301)
    0.5
    """

    def __init__(
        self,
        initial_value: float,
        metric: str = "loss",
        *,
        higher_is_better: bool = False,
        factor: float = 0.1,
        patience: int = 10,
        min_delta: float = 0.0,
        min_value: float = 0.0,
    ) -> None:
        require_numbers(self, least=0, initial_value=initial_value, patience=patience, min_delta=min_delta)
        require_numbers(self, above=0, below=1, factor=factor)
        require_numbers(self, least=0, most=initial_value, min_value=min_value)
        self.initial_value, self.factor, self.min_value = initial_value, factor, min_value
        self.metric, self.higher_is_better = metric.removeprefix("metrics/"), higher_is_better
        self.patience, self.min_delta = patience, min_delta
        self._state: dict[str, Any] = {"best": None, "n_stalled": 0, "n_reductions": 0, "last_step": None}

    def __call__(self, step: int) -> float:
        return float(max(self.min_value, self.initial_value * self.factor ** self._state["n_reductions"]))

    def observe(self, step: int, metrics: Mapping[str, float]) -> None:
        """Takes one evaluation. A step counts once, so evaluating again on resuming changes nothing."""
        if self.metric not in metrics:
            raise ConfigError(
                f'ReduceOnPlateau watches "{self.metric}", which the evaluation does not report.'
                f"{did_you_mean(self.metric, metrics)} It reports: {', '.join(metrics) or 'nothing'}."
            )
        state, value = self._state, float(metrics[self.metric])
        if step == state["last_step"]:
            return
        state["last_step"] = int(step)
        if self._is_record(value):
            state.update(best=value, n_stalled=0)
        elif state["n_stalled"] < self.patience:
            state["n_stalled"] += 1
        elif self(step) > self.min_value:
            state.update(n_stalled=0, n_reductions=state["n_reductions"] + 1)
            logging.getLogger("laminax").info(
                "Step %d: %s has stopped improving. The learning rate is now %g.",
                step,
                self.metric,
                self(step),
            )

    def get_state(self) -> dict[str, Any]:
        """What has been observed so far, as JSON values."""
        return dict(self._state)

    def set_state(self, state: Mapping[str, Any]) -> None:
        """Continues from what `get_state` returned."""
        if not isinstance(state, Mapping) or state.keys() != self._state.keys():
            raise ConfigError(f"ReduceOnPlateau's state holds {', '.join(self._state)}, got {state!r}.")
        self._state = dict(state)

    def _is_record(self, value: float) -> bool:
        best, sign = self._state["best"], 1 if self.higher_is_better else -1
        return math.isfinite(value) and (best is None or sign * (value - best) > self.min_delta)


def _after_warmup(n_warmup_steps: int, max_value: float, later: Schedule) -> Schedule:
    return lambda step: float(
        max_value * step / (n_warmup_steps + 1) if step <= n_warmup_steps else later(step)
    )


def _warmup_and_fall(
    owner: str,
    height: Callable[[float], float],
    n_warmup_steps: int,
    max_value: float,
    n_steps: int,
    min_value: float,
) -> Schedule:
    """`height` goes from 1 to 0 as the share done of the steps after the warm-up goes from 0 to 1."""
    require_numbers(owner, least=0, n_warmup_steps=n_warmup_steps, max_value=max_value)
    require_numbers(owner, least=1, n_steps=n_steps)
    require_numbers(owner, least=0, most=max_value, min_value=min_value)

    def falling(step: int) -> float:
        done = 1 if step > n_steps else (step - 1 - n_warmup_steps) / (n_steps - n_warmup_steps)
        return min_value + (max_value - min_value) * height(done)

    # A run shorter than its warm-up is allowed: people cut `n_steps` to try a config out.
    return _after_warmup(n_warmup_steps, max_value, falling)


def _cosine(done: float) -> float:
    return (1 + math.cos(math.pi * done)) / 2
