"""Writing a vector for each row of a file."""

import numpy as np

from laminax.arguments import PathLike
from laminax.data.output_files import output_name, replacing, writing
from laminax.data.tables import open_table
from laminax.data.tables.reading import table_format
from laminax.errors import DataError
from laminax.pipelines.bert.packing import PackedRunner
from laminax.pipelines.bert.readers import TextReader
from laminax.pipelines.bert.texts import RowEncoder, require_pairs, windows


def embed(
    run_or_model: PathLike,
    input_path: PathLike,
    output_path: PathLike,
    *,
    text: str | None = None,
    text_pair: str | None = None,
) -> tuple[int, int]:
    """Streams a float32 array `[rows, width]` to a `.npy` file, whole or not at all. Returns its shape.

    A sentence-transformers model pools and normalises as its files ask; any other averages its tokens.
    """
    name = output_name(output_path, input_path)
    if not name.lower().endswith(".npy"):
        raise DataError(f"Vectors are written in NumPy's format, so {name} must end in .npy.")
    table_format(input_path)  # A missing file is told before a model is downloaded.
    reader = TextReader.open(run_or_model, embeds=True)
    settings, columns = reader.model.description.settings, reader.chosen(text, text_pair)
    require_pairs(columns, settings["type_vocab_size"], "embedding")
    encode, run, n_rows = RowEncoder(reader.tokenizer, columns), PackedRunner(reader.model), 0
    with open_table(input_path, columns.wanted) as table, replacing(name) as file, writing(name):

        def write_header() -> None:
            # NumPy leaves room in it for the first axis to grow.
            header = {"descr": "<f4", "fortran_order": False, "shape": (n_rows, settings["d_model"])}
            file.seek(0)
            np.lib.format.write_array_header_1_0(file, header)

        write_header()
        for rows in windows(table):
            file.write(np.array(run(encode(rows)), "<f4").tobytes())
            n_rows += len(rows)
        write_header()
    encode.report()
    return n_rows, settings["d_model"]
