"""A file in another format is refused by that format's name, whatever its extension says."""

import gzip
import io
import pickle
import sqlite3
import tarfile
from contextlib import closing

import numpy as np
import pytest

from laminax.errors import DataError
from tests.fuzzing import zip_of

HTML_TABLE = "<table>\n<tr><td>text</td></tr>\n<tr><td>fine</td></tr>\n</table>\n"


def tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.csv"))
    return file.getvalue()


def database():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table reviews (text)")
        return connection.serialize()


def array():
    np.save(file := io.BytesIO(), np.zeros(3))
    return file.getvalue()


OTHER_FORMATS = [
    ("web page", HTML_TABLE),
    ("web page", f"<div class='report'>\n<h1>May</h1>\n{HTML_TABLE}</div>"),
    ("web page", "\n<!DOCTYPE html>\n<title>Sign in</title>\n".encode("utf-16")),
    ("web page", '<?xml version="1.0"?>\n<html xmlns="x"><body>404</body></html>'),
    ("XML file", '<?xml version="1.0"?>\n<?mso-application progid="Excel.Sheet"?>\n<Workbook/>'),
    ("MHTML", "MIME-Version: 1.0\nContent-Type: multipart/related; boundary=x\n"),
    ("SYLK", 'ID;PWXL;N;E\nC;Y1;X1;K"text"\nE\n'),
    ("DIF", 'TABLE\n0,1\n""\nVECTORS\n'),
    ("RTF", r"{\rtf1\ansi text,label\par}"),
    ("ARFF", "% Reviews\n@RELATION reviews\n@ATTRIBUTE text string\n@DATA\n'fine'\n"),
    ("Markdown table", "| text | label |\n| --- | --- |\n| fine | pos |\n"),
    ("Markdown code block", "```csv\ntext,label\nfine,pos\n```\n"),
    ("JSON array", '[\n  {\n    "text": "fine"\n  }\n]\n'),
    ("Git LFS pointer", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
    ("OpenDocument.*xlsx or CSV", zip_of({"mimetype": "x", "content.xml": "<a/>"})),
    ("xlsb", zip_of({"[Content_Types].xml": "", "xl/workbook.bin": ""})),
    ("Word document", zip_of({"[Content_Types].xml": "", "word/document.xml": ""})),
    ("Apple Numbers", zip_of({"Index/Document.iwa": ""})),
    ("zip archive, which holds: train.csv. Unpack", zip_of({"train.csv": "text\nfine\n"})),
    ("Office file.*xlsx or CSV", b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"),
    ("tar archive", gzip.compress(tar())),
    ("gzip file inside", gzip.compress(gzip.compress(b"text\nfine\n"))),
    ("SQLite", database()),
    ("NumPy", array()),
    ("pickle", pickle.dumps([{"text": "fine"}])),
]


@pytest.mark.parametrize("message, content", OTHER_FORMATS, ids=[name for name, _ in OTHER_FORMATS])
def test_another_format_is_named_under_any_extension(save, read, message, content):
    for name in ["a.csv", "a.tsv", "a.xls", "a.xlsx", "a.jsonl", "a.txt"]:
        with pytest.raises(DataError, match=message):
            read(save(name, content), "text")


@pytest.mark.parametrize("text", ["<s> hello </s>", "<table> is a tag", "<3 it", "[1] a note", "a | b"])
def test_a_text_may_start_like_markup(save, read, text):
    assert read(save("a.txt", f"{text}\nmore\n"), "text") == [(text,), ("more",)]


def test_text_under_excels_extension_is_a_table_and_not_lines(save, read):
    path = save("a.xls", "id,review\n1,fine\n")
    assert read(path, "review") == [("fine",)]
    with pytest.raises(DataError, match="Its columns are: id, review"):
        read(path, "text")
