"""Damaged files give rows or a DataError, never another exception."""

import gzip
import io
import random
import zipfile
from collections import Counter

import pytest

from laminax.data.tables import open_table, read_conll, read_labels, read_tags, table_format, write_table
from laminax.errors import DataError

SAMPLES = {
    "a.csv": 'sep=;\nTitle\n\nid;text;label\n1;"café; ""a""\nb";4,5\n2;=A1;1.234\n',
    "a.tsv": 'text\tlabel\n"Hi," he said\tpos\n"a\tb"\tneg\n',
    "a.jsonl": '{"text": "caf\\u00e9", "label": 1, "x": [{"y": null}]}\n{"text": "b", "label": 2.5e0}\n',
    "a.conll": "-DOCSTART-\tO\n\n# id = 1\n#\tO\nOslo\tB-LOC\n\t\nwon\tO\n",
    "a.txt": "text\tlabel\ncafé\t0\nthé\t1\n",
}
PIECES = [
    *(bytes([byte]) for byte in b"\0\t\n\r \"',;#[]{}<>\\-.e9\xff\xc3\x81"),
    b"\xff\xfe",
    b"\\ud83d",
    b"9" * 5000,
]


def mutate(data, rng):
    for _ in range(rng.randint(1, 3)):
        at, length = rng.randint(0, len(data)), rng.randint(0, 8)
        insert = rng.choice(
            [b"", rng.choice(PIECES), rng.choice(PIECES), rng.randbytes(1), data[at : at + 20] * 2]
        )
        data = data[:at] + insert + data[at + length * rng.randint(0, 1) :]
    return data


def damaged_text(name, rng):
    data = mutate(SAMPLES[name].encode(rng.choice(["utf-8"] * 4 + ["utf-16", "utf-16-be", "cp1252"])), rng)
    return rng.choice([data] * 8 + [gzip.compress(data, mtime=0), mutate(gzip.compress(data, mtime=0), rng)])


def damaged_workbook(rng):
    book, clean, damaged = pytest.importorskip("openpyxl").Workbook(), io.BytesIO(), io.BytesIO()
    for row in [["text", "label"], ["a", 1], ["b", 2]]:
        book.active.append(row)
    book.save(clean)
    with zipfile.ZipFile(clean) as source, zipfile.ZipFile(damaged, "w") as target:
        victim = rng.choice([*source.namelist(), None, *["xl/worksheets/sheet1.xml"] * 8])
        for name in source.namelist():
            target.writestr(name, mutate(source.read(name), rng) if name == victim else source.read(name))
    return damaged.getvalue() if victim else mutate(damaged.getvalue(), rng)


def use(path, output):
    with open_table(path, {"--text": "text"}) as table, write_table(output, table.columns) as writer:
        for row in (rows := list(table)):
            row.text("text").encode()
            writer.write(row.cells)
    return read_tags(read_conll(path)) if table_format(path) == "conll" else read_labels(rows, "label")


@pytest.mark.parametrize("name", [*SAMPLES, "a.xlsx"])
@pytest.mark.parametrize("n_files", [150, pytest.param(4000, marks=pytest.mark.slow)])
def test_a_damaged_file_is_read_or_refused(save, tmp_path, name, n_files):
    rng, outcomes = random.Random(n_files), Counter()
    for _ in range(n_files if name in SAMPLES else n_files // 5):
        path = save(name, damaged_text(name, rng) if name in SAMPLES else damaged_workbook(rng))
        try:
            use(path, tmp_path / "out.csv")
            outcomes["read"] += 1
        except DataError:
            outcomes["refused"] += 1
    assert outcomes["read"] and outcomes["refused"]
