"""Users' tables: one streaming reader for every format, their labels, and a writer for results."""

from laminax.data.tables.conll import Sentence, read_conll
from laminax.data.tables.labels import Labels, read_labels, read_tags
from laminax.data.tables.reading import open_table, table_format
from laminax.data.tables.rows import MAX_CELL_CHARS, Row, Table
from laminax.data.tables.writing import TableWriter, write_table

__all__ = [
    "MAX_CELL_CHARS",
    "Labels",
    "Row",
    "Sentence",
    "Table",
    "TableWriter",
    "open_table",
    "read_conll",
    "read_labels",
    "read_tags",
    "table_format",
    "write_table",
]
