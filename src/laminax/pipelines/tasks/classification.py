"""One class for each text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from laminax.data.tables import Row
from laminax.data.tables.frames import Source
from laminax.layers import Layer, WeightedCategoryAccuracy
from laminax.models import Encoding
from laminax.pipelines.rows import Columns, LabelledRows, read_labelled_table
from laminax.pipelines.scores import Scores, score_classes
from laminax.pipelines.tasks.base import Merit, Task, confidence, register_task


@register_task
class Classification(Task):
    name = "classification"

    def read(self, path: Source, columns: Columns, labels: Sequence[Any]) -> LabelledRows:
        return read_labelled_table(path, columns, self.name, labels)

    def metrics(self, labels: Sequence[str]) -> dict[str, Layer]:
        return {"accuracy": WeightedCategoryAccuracy(), "merit": Merit(WeightedCategoryAccuracy)}

    def score(
        self, data: LabelledRows, encodings: Sequence[Encoding], outputs: Sequence[np.ndarray]
    ) -> Scores:
        return score_classes(data.targets, np.argmax(outputs, axis=-1), data.names)

    def predict(
        self, row: Row, text: str, encoding: Encoding, output: np.ndarray, labels: Sequence[Any]
    ) -> tuple[Any, float | None]:
        return labels[int(output.argmax())], float(confidence(output))
