"""Opening what a command was pointed at: a fine-tuned run, or a pretrained model."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from laminax.arguments import PathLike
from laminax.errors import ConfigError
from laminax.layers.base import loading
from laminax.models import BERTTokenizer, Pretrained, from_pretrained
from laminax.pipelines.bert.record import Record
from laminax.pipelines.bert.texts import Columns
from laminax.pipelines.opening import best_step, is_run
from laminax.supervised import runs


@dataclasses.dataclass(frozen=True)
class TextReader:
    """A BERT with its weights, its tokenizer, the columns that it reads and its labels."""

    model: Pretrained
    tokenizer: BERTTokenizer
    columns: Columns
    labels: Sequence[Any]

    @classmethod
    def open(cls, run_or_model: PathLike, embeds: bool = False) -> Self:
        """A run at its best checkpoint, or whatever `from_pretrained` takes. `embeds` swaps the head."""
        name = os.fspath(run_or_model)
        if not is_run(name):
            model, tokenizer = import_bert(name, "embedding" if embeds else None)
            return cls(model, tokenizer, Columns(), model.description.labels)
        record, folder = Record.of(name), Path(name).expanduser()
        model = Pretrained(record.description)
        runs.load(folder, model, step=best_step(name))
        model = _for_embedding(model, name) if embeds else model
        return cls(model, BERTTokenizer.from_folder(folder), record.columns, record.labels)

    def chosen(self, text: str | None, text_pair: str | None) -> Columns:
        """The columns to read: those given, or else those that it was trained on."""
        return Columns(
            self.columns.text if text is None else text,
            self.columns.text_pair if text_pair is None else text_pair,
        )


def import_bert(name: str, head: str | None, **settings: Any) -> tuple[Pretrained, BERTTokenizer]:
    model, tokenizer = from_pretrained(name, head, **settings)
    if model.description.family != "bert":
        raise ConfigError(f"{name} is a {model.description.family} model, and this command needs a BERT.")
    return model, tokenizer


def _for_embedding(tuned: Pretrained, name: str) -> Pretrained:
    model = Pretrained(dataclasses.replace(tuned.description, task="embedding", labels=()))
    weights = {path: it for path, it in tuned.named_weights().items() if not path.startswith("head/")}
    signature = model.description.input_signature
    loading.load_arrays(model, lambda kind, _: weights if kind == "weights" else None, signature, name)
    return model
