"""The names that a training program needs."""

from laminax.supervised.loop import Loop
from laminax.supervised.tasks import EvalTask, TrainTask

__all__ = ["EvalTask", "Loop", "TrainTask"]
