"""A loop's own routine: logging, evaluating and saving."""

from collections.abc import Callable
from typing import Any

from laminax.supervised.callbacks.base import TrainingStepCallback


class Routine(TrainingStepCallback):
    """Does something at the end of each step at which it is due."""

    uses_model = False

    def __init__(self, is_due: Callable[[int], bool], act: Callable[[], Any]) -> None:
        super().__init__()
        self._is_due, self._act = is_due, act

    def call_at(self, step: int) -> bool:
        return self._is_due(step)

    def on_step_end(self, step: int) -> None:
        self._act()
