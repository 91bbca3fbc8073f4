"""BERT on users' files: fine-tuning, predicting and embedding."""

from laminax.pipelines.bert.embedding import embed
from laminax.pipelines.bert.finetuning import finetune
from laminax.pipelines.bert.predicting import predict
from laminax.pipelines.bert.scores import Scores

__all__ = ["Scores", "embed", "finetune", "predict"]
