"""The names that a training program needs."""

from laminax.supervised.evaluation import Evaluator
from laminax.supervised.loop import Loop
from laminax.supervised.state import TrainState
from laminax.supervised.tasks import EvalTask, TrainTask

__all__ = ["EvalTask", "Evaluator", "Loop", "TrainState", "TrainTask"]
