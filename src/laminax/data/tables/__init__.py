"""Users' tables: one streaming reader for every format, and a writer for results."""

from laminax.data.tables.conll import Sentence, read_conll
from laminax.data.tables.reading import open_table
from laminax.data.tables.rows import Row, Table
from laminax.data.tables.writing import TableWriter, write_table

__all__ = ["Row", "Sentence", "Table", "TableWriter", "open_table", "read_conll", "write_table"]
