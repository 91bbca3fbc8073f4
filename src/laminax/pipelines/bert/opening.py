"""Opening what a command was pointed at: a fine-tuned run, or a pretrained model."""

import dataclasses
import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from laminax.arguments import PathLike
from laminax.checkpoints import CheckpointStore
from laminax.config import bindings, configurable
from laminax.errors import CheckpointError, ConfigError
from laminax.layers.base import loading
from laminax.models.pretrained import BERTTokenizer, Description, Pretrained, from_pretrained
from laminax.pipelines.bert.texts import Columns
from laminax.supervised import runs
from laminax.supervised.run_folder import RunFolder

MODEL_KEY, INPUTS_KEY = f"{__name__}.fine_tuned_model", "laminax.pipelines.bert.batches.labelled_inputs"


@configurable
def fine_tuned_model(source: str, description: dict[str, Any], mode: str = "eval") -> Pretrained:
    """A fine-tuning run's model, without weights. It needs nothing from `source`, where the run began."""
    return Pretrained(Description.from_json(json.dumps(description)), mode)


def is_run(name: PathLike) -> bool:
    folder = Path(name).expanduser()
    return folder.is_dir() and ((folder / RunFolder.CONFIG).exists() or bool(CheckpointStore(folder).steps()))


def best_step(run: PathLike) -> int | None:
    """The step to use, which is logged: the best if the run ranks its checkpoints; None for the newest."""
    store = CheckpointStore(RunFolder(run).path)
    if (step := store.best_step()) is not None:
        logging.getLogger("laminax").info("Using step %d of %s, which evaluated best.", step, run)
    return step


@dataclasses.dataclass(frozen=True)
class Record:
    """What `finetune` left in a run's config."""

    source: str
    description: Description
    columns: Columns
    labels: tuple[Any, ...]

    @classmethod
    def of(cls, run: PathLike) -> Self:
        if RunFolder(run).read_text(RunFolder.CONFIG) is not None:
            with runs.configured(run):
                if description := bindings.value(f"{MODEL_KEY}.description"):
                    text, pair, labels = (
                        bindings.value(f"{INPUTS_KEY}.{it}") for it in ("text", "text_pair", "labels")
                    )
                    described = Description.from_json(json.dumps(description))
                    source = bindings.value(f"{MODEL_KEY}.source")
                    return cls(source, described, Columns(text, pair), tuple(labels or ()))
        raise CheckpointError(f"{run} holds a run that laminax finetune did not make. Give another folder.")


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
