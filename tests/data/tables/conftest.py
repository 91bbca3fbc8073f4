import pytest

from laminax.data.tables import open_table


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture
def read():
    def read(path, *columns):
        """The named columns as tuples of text or, with none named, each row's cells."""
        with open_table(path, dict(zip(["--text", "--label"], columns, strict=False))) as table:
            return [tuple(map(row.text, columns)) if columns else row.cells for row in table]

    return read
