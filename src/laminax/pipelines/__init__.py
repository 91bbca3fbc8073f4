"""Whole jobs on files: what the commands call."""

from laminax.pipelines.bert import embed, finetune, predict
from laminax.pipelines.exporting import export

__all__ = ["embed", "export", "finetune", "predict"]
