"""Whole jobs on files: what the commands call."""

from laminax.pipelines.bert.embedding import embed
from laminax.pipelines.bert.finetuning import finetune
from laminax.pipelines.bert.predicting import predict
from laminax.pipelines.bert.scores import Scores
from laminax.pipelines.converting import convert
from laminax.pipelines.evaluation import evaluate
from laminax.pipelines.exporting import export
from laminax.pipelines.generation import TextModel, generate
from laminax.pipelines.plotting import plot
from laminax.pipelines.translation import bleu, translate, translate_file

__all__ = [
    "Scores",
    "TextModel",
    "bleu",
    "convert",
    "embed",
    "evaluate",
    "export",
    "finetune",
    "generate",
    "plot",
    "predict",
    "translate",
    "translate_file",
]
