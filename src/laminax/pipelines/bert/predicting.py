"""Adding a model's predictions to the rows of a file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from laminax.arguments import PathLike
from laminax.data.tables import open_table, write_table
from laminax.data.tables.reading import table_format
from laminax.errors import ConfigError
from laminax.pipelines.bert.entities import Scheme, Word, words_in
from laminax.pipelines.bert.labelled import TASKS
from laminax.pipelines.bert.packing import PackedRunner
from laminax.pipelines.bert.readers import TextReader
from laminax.pipelines.bert.texts import RowEncoder, require_pairs, windows

_DIGITS = 6  # Beyond these a probability depends on which texts were computed together.


def predict(
    run_or_model: PathLike,
    input_path: PathLike,
    output_path: PathLike,
    *,
    text: str | None = None,
    text_pair: str | None = None,
) -> int:
    """Writes the input's rows, in order, with a `prediction` and a `score`, and counts them.

    A class comes with its probability, and a number with no score. A tagger gives a list of entities, and
    the probability of its least certain word. The output appears whole or not at all.
    """
    is_conll = table_format(input_path) == "conll"
    reader = TextReader.open(run_or_model)
    description, columns = reader.model.description, reader.chosen(text, text_pair)
    if (task := description.task) not in TASKS:
        raise ConfigError(
            f"{run_or_model} has no head that predicts labels. Train one with laminax finetune, or get its "
            "vectors with laminax embed."
        )
    require_pairs(columns, description.settings["type_vocab_size"], task)
    encode, run = RowEncoder(reader.tokenizer, columns, align=task == "tagging"), PackedRunner(reader.model)
    scheme = Scheme(description.labels if task == "tagging" else ())
    with (
        open_table(input_path, columns.wanted) as table,
        write_table(output_path, table.columns, ["prediction", "score"], source=input_path) as writer,
    ):
        for rows in windows(table):
            encodings = encode(rows)
            for row, encoding, output in zip(rows, encodings, run(encodings), strict=True):
                if task == "regression":
                    writer.write(row.cells, output, None)
                elif task == "classification":
                    writer.write(
                        row.cells, reader.labels[int(output.argmax())], _rounded(_confidence(output))
                    )
                else:
                    words = words_in(encoding, row.cells[table.columns[1]] if is_conll else None)
                    writer.write(row.cells, *_entities(row.text(columns.text), words, output, scheme))
    encode.report()
    return writer.n_rows


def tags_of(words: Sequence[Word], logits: np.ndarray, scheme: Scheme) -> list[int]:
    """The tag of each word's first token."""
    tags = logits.argmax(axis=-1).tolist()
    return [tags[word.tokens[0]] if word.tokens else scheme.outside for word in words]


def _entities(
    text: str, words: Sequence[Word], logits: np.ndarray, scheme: Scheme
) -> tuple[list[dict[str, Any]], float | None]:
    confidences, found = _confidence(logits), []
    for kind, first, last in scheme.entities(tags_of(words, logits, scheme)):
        start, end = words[first].span[0], words[last].span[1]
        score = _rounded(confidences[[word.tokens[0] for word in words[first : last + 1]]].mean())
        found.append({"text": text[start:end], "label": kind, "start": start, "end": end, "score": score})
    return found, min((_rounded(confidences[word.tokens[0]]) for word in words if word.tokens), default=None)


def _confidence(logits: np.ndarray) -> np.ndarray:
    """The largest probability."""
    return 1 / np.exp(logits - logits.max(axis=-1, keepdims=True)).sum(axis=-1)


def _rounded(probability: np.ndarray) -> float:
    return round(float(probability), _DIGITS)
