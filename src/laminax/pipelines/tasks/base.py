"""What `finetune`, `eval` and `predict` ask of a task."""

import abc
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from laminax.config import configurable
from laminax.data.tables import Row
from laminax.data.tables.frames import Source
from laminax.data.tables.reading import table_format
from laminax.data.tables.rows import listed
from laminax.errors import ConfigError, did_you_mean
from laminax.layers import Layer, Metric, Totals, WeightedCategoryAccuracy, WeightedCategoryCrossEntropy
from laminax.models import Encoding, Pretrained
from laminax.models.pretrained.description import HEADS, Head
from laminax.pipelines.rows import Columns, LabelledRows, read_labelled_table
from laminax.pipelines.scores import Scores


class Task(abc.ABC):
    """A way to fine-tune an encoder. The defaults suit a task with one class for each text.

    Attributes:
        name: As `--task` takes it.
        head: What goes on the encoder, unless `from_pretrained` already has a head of this name.
        is_per_token: Targets and outputs have an entry for each token. It then reads one text, not a pair.
        learning_rate_factor: Scales the usual learning rate.
    """

    name: str
    head: Head | None = None
    is_per_token = False
    learning_rate_factor = 1.0

    @abc.abstractmethod
    def read(self, path: Source, columns: Columns, labels: Sequence[Any]) -> LabelledRows:
        """A file's rows and targets. The file decides the labels, unless some are given."""

    def describe(self, data: LabelledRows) -> str:
        """Ends the line "Task: NAME, with ..."."""
        return f"{len(data.labels)} labels ({listed(data.names)})"

    def target(self, data: LabelledRows, index: int, encoding: Encoding) -> tuple[Any, Any]:
        """One row's target and its weight in the loss, given its tokens."""
        return data.targets[index], 1.0

    def statistics(self, data: LabelledRows) -> dict[str, Any]:
        """What `loss` needs to know of the training rows, as JSON values. The run records them."""
        return {}

    def loss(self, statistics: dict[str, Any]) -> Layer:
        """A layer from the model's outputs, the targets and the weights to one number."""
        return WeightedCategoryCrossEntropy()

    def metrics(self, labels: Sequence[str]) -> dict[str, Layer]:
        """Layers like the loss. The best checkpoint has the highest "merit", or else the lowest loss."""
        return {}

    def prepare(self, model: Pretrained, data: LabelledRows, is_new: bool) -> dict[str, float]:
        """May adapt a new head to the data. Gives factors on the learning rate, by path pattern."""
        return {}

    @abc.abstractmethod
    def score(
        self, data: LabelledRows, encodings: Sequence[Encoding], outputs: Sequence[np.ndarray]
    ) -> Scores:
        """The report on the evaluation rows, from the model's output for each."""

    @abc.abstractmethod
    def predict(
        self, row: Row, text: str, encoding: Encoding, output: np.ndarray, labels: Sequence[Any]
    ) -> tuple[Any, float | None]:
        """The `prediction` and the `score` to write beside a row."""


TASKS: dict[str, Task] = {}
TaskClass = TypeVar("TaskClass", bound=type[Task])


def register_task(task: TaskClass) -> TaskClass:
    """A class decorator that makes a task known to the pipelines and the commands."""
    TASKS[task.name] = task()
    if task.head:
        HEADS[task.name] = task.head
    return task


def get_task(name: str) -> Task:
    if name not in TASKS:
        advice = did_you_mean(name, TASKS) or " Bring your own with --import FILE."
        raise ConfigError(f'--task is one of {", ".join(TASKS)}; got "{name}".{advice}')
    return TASKS[name]


def read_labelled(
    path: Source, columns: Columns, task: str | None = None, labels: Sequence[Any] = ()
) -> LabelledRows:
    """A file's rows for a task. With no `task`, the file's format and its labels decide."""
    if task is None and table_format(path, encoding=columns.encoding) != "conll":
        return read_labelled_table(path, columns, None, labels)
    return get_task(task or "tagging").read(path, columns, labels)


def confidence(logits: np.ndarray) -> np.ndarray:
    """The largest probability. Beyond six digits it would depend on which texts were computed together."""
    return (1 / np.exp(logits - logits.max(axis=-1, keepdims=True)).sum(axis=-1)).astype(float).round(6)


@configurable
def Merit(metric: Callable[[], Layer] = WeightedCategoryAccuracy) -> Layer:
    """A metric less a ten-thousandth of the cross-entropy, which so breaks its ties.

    On a few texts, a model that has barely begun to learn is often as accurate as a finished one.

    >>> round(float(Merit()((np.array([[0.1, 0.0]]), np.array([0]), np.ones(1)))), 6)
    0.999936
    """
    parts: list[Any] = [metric(), WeightedCategoryCrossEntropy()]

    def count(*inputs: jax.Array) -> Totals:
        return Totals(*(part.count(*inputs) for part in parts))

    def finish(totals: Totals) -> Any:
        score, loss = parts[0].finish(totals.sum), parts[1].finish(totals.weight)
        if not isinstance(totals.weight.sum, jax.Array):
            # An evaluation's totals are NumPy's. Near 1, float32 would tie losses that are 0.0006 apart.
            score, loss = float(score), float(loss)
        return score - 1e-4 * loss

    return Metric("Merit", count, 3, finish=finish)
