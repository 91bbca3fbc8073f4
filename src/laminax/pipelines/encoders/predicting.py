"""Running an encoder over the rows of a file, for its predictions or for its vectors."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Self, TypeAlias

import numpy as np

from laminax.arguments import PathLike, require_counts
from laminax.data.output_files import output_name, replacing, writing
from laminax.data.tables import open_table, write_table
from laminax.data.tables.frames import TableLike
from laminax.data.tables.reading import table_format
from laminax.errors import CheckpointError, ConfigError, DataError
from laminax.layers.base import loading
from laminax.models import BERTTokenizer, Pretrained, from_pretrained
from laminax.pipelines import images
from laminax.pipelines.encoders.packing import EncoderRunner
from laminax.pipelines.rows import Columns, RowEncoder, in_chunks, with_max_length
from laminax.pipelines.tasks.base import TASKS
from laminax.runs.record import FineTuning
from laminax.runs.run import Run
from laminax.supervised import runs

# A run's folder, what `from_pretrained` takes, or the model and tokenizer that it gives.
RunOrModel: TypeAlias = PathLike | tuple[Pretrained, BERTTokenizer]


def predict(
    run_or_model: RunOrModel,
    input_path: TableLike,
    output_path: PathLike,
    *,
    text: str | None = None,
    text_pair: str | None = None,
    encoding: str | None = None,
    max_length: int | None = None,
) -> int:
    """Writes the input's rows, in order, with a `prediction` and a `score`, and counts them.

    A class comes with its probability, and a number with no score. A tagger gives a list of entities, and
    the probability of its least certain word. The output appears whole or not at all.

    A run that classifies images reads a folder of them, or one, and names each in the column `file`.
    """
    opened = (
        Run.open(run_or_model) if not isinstance(run_or_model, tuple) and Run.is_at(run_or_model) else None
    )
    if opened and (classes := opened.record.images):
        if (text, text_pair, encoding) != (None, None, None):
            raise ConfigError(f"{opened.name} reads images, so leave out --text, --text-pair and --encoding.")
        if max_length is not None or not isinstance(input_path, str | os.PathLike):
            raise ConfigError(f"{opened.name} reads images, so give it a path, and no --max-length.")
        return images.predict(opened, classes, input_path, output_path)
    table_format(input_path, encoding=encoding)  # A missing file is told before a model is downloaded.
    encoder = _Encoder.open(run_or_model).cutting_at(max_length)
    if (task := TASKS.get(encoder.model.description.task)) is None:
        raise ConfigError(
            f"{encoder.name} has no head that predicts labels. Train one with laminax finetune, or get its "
            "vectors with laminax embed."
        )
    columns = encoder.chosen(text, text_pair)
    encode = RowEncoder(encoder.tokenizer, columns, align=task.is_per_token)
    run = EncoderRunner(encoder.model, encoder.tokenizer, task.is_per_token)
    with (
        open_table(input_path, columns.wanted, encoding=encoding) as table,
        write_table(output_path, table.columns, ["prediction", "score"], source=input_path) as writer,
    ):
        for rows in in_chunks(table):
            encodings = encode(rows)
            for row, tokens, output in zip(rows, encodings, run(encodings), strict=True):
                writer.write(
                    row.cells, *task.predict(row, row.text(columns.text), tokens, output, encoder.labels)
                )
    encode.report()
    return writer.n_rows


def embed(
    run_or_model: RunOrModel,
    input_path: TableLike,
    output_path: PathLike,
    *,
    text: str | None = None,
    text_pair: str | None = None,
    encoding: str | None = None,
    max_length: int | None = None,
) -> tuple[int, int]:
    """Streams a float32 array `[rows, width]` to a `.npy` file, whole or not at all. Returns its shape.

    A sentence-transformers model pools and normalises as its files ask; any other averages its tokens.
    """
    name = output_name(output_path, input_path)
    if not name.lower().endswith(".npy"):
        raise DataError(f"Vectors are written in NumPy's format, so {name} must end in .npy.")
    table_format(input_path, encoding=encoding)  # A missing file is told before a model is downloaded.
    encoder = _Encoder.open(run_or_model, embeds=True).cutting_at(max_length)
    width, columns = encoder.model.description.embedding_width, encoder.chosen(text, text_pair)
    encode, run, n_rows = (
        RowEncoder(encoder.tokenizer, columns),
        EncoderRunner(encoder.model, encoder.tokenizer),
        0,
    )
    with (
        open_table(input_path, columns.wanted, encoding=encoding) as table,
        replacing(name) as file,
        writing(name),
    ):

        def write_header() -> None:
            # NumPy leaves room in it for the first axis to grow.
            header = {"descr": "<f4", "fortran_order": False, "shape": (n_rows, width)}
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header)

        write_header()
        for rows in in_chunks(table):
            file.write((vectors := np.array(run(encode(rows)), "<f4")).tobytes())
            n_rows, width = n_rows + len(rows), vectors.shape[-1]  # An edited head may have changed it.
        write_header()
    encode.report()
    return n_rows, width


@dataclasses.dataclass(frozen=True)
class _Encoder:
    """A model with its weights, its tokenizer, the columns that it reads and its labels."""

    name: str
    model: Pretrained
    tokenizer: BERTTokenizer
    columns: Columns
    labels: Sequence[Any]

    @classmethod
    def open(cls, given: RunOrModel, embeds: bool = False) -> Self:
        """A run is opened at its best checkpoint. `embeds` swaps the head of a run or a checkpoint."""
        if isinstance(given, tuple):
            if embeds and given[0].description.task != "embedding":
                raise ConfigError('embed needs a model that from_pretrained gave for the head "embedding".')
            return cls("The model", *given, Columns(), given[0].description.labels)
        if not Run.is_at(name := os.fspath(given)):
            model, tokenizer = import_encoder(name, "embedding" if embeds else None)
            return cls(name, model, tokenizer, Columns(), model.description.labels)
        tuning = fine_tuning_of(run := Run.open(name))
        checkpoint, description = run.read(run.best_step()), tuning.description
        runs.load_checkpoint(run, checkpoint, model := Pretrained(description))
        if embeds:
            body = {path: it for path, it in model.named_weights().items() if not path.startswith("head/")}
            model = Pretrained(dataclasses.replace(description, task="embedding", labels=()))
            loading.load_arrays(
                model, lambda kind, _: body if kind == "weights" else None, description.input_signature, name
            )
        return cls(
            name,
            model,
            run.tokenizer(description.family),
            Columns(tuning.text, tuning.text_pair),
            tuning.labels,
        )

    def cutting_at(self, max_length: int | None) -> Self:
        if max_length is not None:
            require_counts(self.name, max_length=max_length)
        tokenizer = with_max_length(self.tokenizer, max_length, self.model.description.max_len)
        return dataclasses.replace(self, tokenizer=tokenizer)

    def chosen(self, text: str | None, text_pair: str | None) -> Columns:
        """The columns to read: those given, or else those that it was trained on."""
        columns = Columns(
            self.columns.text if text is None else text,
            self.columns.text_pair if text_pair is None else text_pair,
        )
        require_pairs(columns, self.model.description.task, self.model)
        return columns


def fine_tuning_of(run: Run) -> FineTuning:
    if run.record.fine_tuning is None:
        raise CheckpointError(
            f"{run.name} holds a run that laminax finetune did not make. Give another folder."
        )
    return run.record.fine_tuning


def import_encoder(name: str, head: str | None, **settings: Any) -> tuple[Pretrained, BERTTokenizer]:
    model, tokenizer = from_pretrained(name, head, **settings)
    if not model.family.is_encoder:
        raise ConfigError(
            f"{name} is a {model.family.name} model, and this command needs a BERT or another encoder."
        )
    return model, tokenizer


def require_pairs(columns: Columns, task: str, model: Pretrained | None = None) -> None:
    """Refuses a second text, where the task or the model has no place for one."""
    if columns.text_pair is not None and task in TASKS and TASKS[task].is_per_token:
        raise ConfigError(f"{task.capitalize()} reads one text, so it cannot use --text-pair.")
    if columns.text_pair is not None and model and model.description.settings.get("type_vocab_size", 2) < 2:
        raise ConfigError("This model has one token type, so it cannot use --text-pair.")
