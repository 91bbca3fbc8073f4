import csv
import gzip
import io
import os
import random

import pytest

from laminax.data.tables import open_table, read_conll
from laminax.data.tables.rows import MAX_CELL_CHARS
from laminax.errors import DataError

ROWS = [
    ("Café, really", "pos"),
    ("NA", "neg"),
    ('"No," she said', "neg"),
    ("007", "null"),
    ("a\nb\tc;", "pos"),
]


def spreadsheet(separator=",", header=("text", "label"), rows=ROWS, **options):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n", **options).writerows([header, *rows])
    return file.getvalue()


CLEAN = spreadsheet()
SAME_TABLE = {
    "clean.csv": CLEAN,
    "gzipped.CSV.gz": gzip.compress(CLEAN.encode()),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("cp1252"),
    "unicode.txt": spreadsheet("\t").encode("utf-16"),
    "semicolons.csv": spreadsheet(";"),
    "tabs.csv": spreadsheet("\t"),
    "commas.tsv": CLEAN,
    "quoted.tsv": spreadsheet("\t"),
    "all_quoted.tsv": spreadsheet("\t", quoting=csv.QUOTE_ALL),
    "padded.csv": spreadsheet(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "sep.csv": "sep=^\n" + spreadsheet("^"),
    "title.csv": "Reviews, May\n\n" + spreadsheet(";"),
    "padded_title.csv": "Text,\n,\nExported,today\n" + CLEAN,
    "empty_rows.csv": "\n" + CLEAN.replace("NA,", ",\n  \n\nNA,") + ",,,\n",
    "header.csv": spreadsheet(header=(" TEXT ", "La bel")),
    "trailing.csv": spreadsheet(header=("text", "label", ""), rows=[(*row, "") for row in ROWS]),
    "trailing_rows.csv": spreadsheet(rows=[(*row, "") for row in ROWS]),
}


@pytest.mark.parametrize("name", SAME_TABLE)
def test_a_messy_file_reads_as_the_clean_one(save, read, name):
    path = save(name, SAME_TABLE[name])
    assert read(path, "text", "label") == ROWS
    assert read(path, "text") == [(text,) for text, _ in ROWS]


def test_rows_carry_the_line_on_which_they_start(save):
    with open_table(save("a.csv", 'sep=,\nTitle\n\nid,text\n1,"a\nb"\n\n2,c\n')) as table:
        assert table.columns == ("id", "text")
        assert [row.line for row in table] == [5, 8]


@pytest.mark.parametrize(
    "texts",
    [
        ['"Open', "plain", 'shut"', 'a "b"'],
        ['"Whole quote"', "plain"],
        ['"Hi," he said', '"a, b"'],
        ['"', "x"],
    ],
)
def test_bare_quotes_in_tsv_are_text(save, read, texts):
    last = save("a.tsv", "id\ttext\n" + "".join(f"1\t{text}\n" for text in [*texts, 'a "b"']))
    first = save("b.tsv", "text\tid\n" + "".join(f"{text}\t1\n" for text in [*texts, 'a "b"']))
    assert read(last, "text")[:-1] == read(first, "text")[:-1] == [(text,) for text in texts]


def test_tsv_quoting_is_noticed_however_late_it_starts(save, read):
    rows = [("plain", "x")] * 3000 + ROWS
    assert read(save("a.tsv", spreadsheet("\t", rows=rows)), "text", "label") == rows


def test_a_single_column_keeps_its_commas(save, read):
    path = save("a.csv", 'text\nGood, really\n"Bad, ""truly"""\nfine; ok\n')
    assert read(path, "text") == [("Good, really",), ('Bad, "truly"',), ("fine; ok",)]


def test_unnamed_and_repeated_columns_keep_their_cells(save, read):
    path = save("a.csv", ",note,note,text,\n0,a,b,c,d\n")
    assert read(path) == [{"column_1": "0", "note": "a", "note_3": "b", "text": "c", "column_5": "d"}]


def test_a_missing_column_names_the_flag_and_the_columns(save, read):
    path = save("reviews.csv", "Reviews\n\nid;text;label\n1;sentence;pos\n2;b;neg\n")
    with pytest.raises(DataError) as error:
        read(path, "sentence")
    expected = 'has no column "sentence". Its columns are: id, text, label. Choose one with --text.'
    assert str(error.value) == f"{path} {expected}"


REFUSED = {
    "a.csv, line 3: the header has 2 columns but this row has 3": "text,label\na,x\nb, c,x\n",
    "a.csv, line 2: the header has 2 columns but this row has 3": "text,label\nb, c,\na,x\n",
    "a.csv, line 3: the header has 2 columns but this row has 1": "text,label\na,x\nb\n",
    "a.csv, line 2: a quote does not close": 'text,label\n"a,x\n"b, c",y\n',
    "a.csv, line 3: a quote does not close": 'text,label\na,x\n"b,y\nc,z\n',
    "a.csv, line 3: the header appears again": "text,label\na,x\n\ufeffText,label\nb,y\n",
    'a.csv has 2 columns named "text"': "text,text,label\na,b,c\n",
    "a.csv is empty": "\n",
    "a.txt is empty": "",
    "a.csv has a header but no rows": "text,label\n",
    "a.tsv, line 2: a quote opens here": 'label\ttext\nx\t"a\ny\tb"\n',
    "a.csv, line 2: a cell is over the limit": "text,label\n" + "a" * (MAX_CELL_CHARS + 1) + ",x\n",
    "a.csv, line 2: the row is over the limit": "text,label\n" + "a," * 20_000,
    "a.csv, line 2: the line is over the limit": gzip.compress(b"text,label\n")
    + gzip.compress(b"a" * 10**6) * 5000,
    "a.csv, line 2: a quote is still open": gzip.compress(b'text,label\n"')
    + gzip.compress((b"a" * 999 + b"\n") * 1000) * 5000,
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_ambiguous_or_too_large_is_refused(save, read, message):
    with pytest.raises(DataError, match=message):
        read(save(message[:5], REFUSED[message]), "text", "label")


@pytest.mark.parametrize("blank", [b"\n" * 10**6, b" " * 10**6 + b"\n"], ids=["many", "long"])
def test_endless_empty_lines_are_refused(save, blank):
    with pytest.raises(DataError, match="line 3: the empty lines from here on are over the limit"):
        list(read_conll(save("a.gz", gzip.compress(b"a O\n" * 2) + gzip.compress(blank) * 5000)))


def test_a_cell_at_the_limit_is_read(save, read):
    assert read(save("a.csv", "id,text\n1," + "a" * MAX_CELL_CHARS), "text") == [("a" * MAX_CELL_CHARS,)]


def test_columns_are_wanted_by_name_alone_and_a_tilde_is_home(save, monkeypatch):
    monkeypatch.setenv("HOME", str(save("a.csv", "Title\nid,text\n1,a\n").parent))
    with open_table("~/a.csv", ["text"]) as table:
        assert [row.cells for row in table] == [{"id": "1", "text": "a"}]
    with pytest.raises(DataError, match=r'no column "label". Its columns are: id, text.$'):
        open_table("~/a.csv", ["text", "label"]).__enter__()


def test_plain_text_is_one_text_a_line(save, read):
    path = save("a.txt", '"Good", really\n\nreview\nBad, "truly"\n')
    assert read(path, "review") == [('"Good", really',), ("review",), ('Bad, "truly"',)]
    with pytest.raises(DataError, match=r'plain text.*"label" \(--label\)'):
        read(path, "text", "label")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_rather_than_read_in_part(tmp_path, read):
    os.mkfifo(tmp_path / "a.csv")
    with pytest.raises(DataError, match="is a pipe"):
        read(tmp_path / "a.csv")


@pytest.mark.parametrize(
    "name, n_rows", [("mrpc/train", 3668), ("mrpc/dev", 408), ("sst2/dev", 872), ("sst2/train", 67349)]
)
def test_glue_files_read_exactly(shared_data, read, name, n_rows):
    path = shared_data / f"{name}.tsv"
    header, *lines = path.read_text("utf-8-sig").removesuffix("\n").split("\n")
    assert len(lines) == n_rows
    assert read(path) == [dict(zip(header.split("\t"), line.split("\t"), strict=True)) for line in lines]


@pytest.mark.parametrize(("name", "header", "line"), [("a.txt", "", 2), ("a.csv", "text\n", 3)])
def test_an_empty_line_among_lone_texts_is_told(name, header, line, tmp_path, caplog):
    (tmp_path / name).write_text(f"{header}one\n\nthree\n\n")
    with open_table(tmp_path / name, {"--text": "text"}) as table:
        assert [row.text("text") for row in table] == ["one", "three"]
    assert caplog.text.count(f"skipped, the first at line {line}") == 1


@pytest.mark.parametrize("separator", ",;\t|")
def test_the_separator_is_found_whatever_the_texts_hold(save, separator):
    rng = random.Random(separator)
    words = ["fine", "it's", "1,5", "a;b", "x|y", '"so"', "C:\\", "'tis", "~", "well,", "\n"]
    for _ in range(50):
        rows = [
            ("a " + " ".join(rng.choices(words, k=rng.randint(0, 5))), rng.choice(["pos", "2,5"]))
            for _ in range(rng.randint(1, 8))
        ]
        title = rng.choice(["", "Reviews, May\n\n"])
        path = save("a.csv", title + spreadsheet(separator, ("text", "stars, 1 to 5"), rows))
        with open_table(path, ["text"]) as table:
            assert [tuple(row.cells.values()) for row in table] == rows


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", "id,text\n1,Ærø\n"),
        ("a.txt", "id\ttext\n1\tÆrø\n"),
        ("b.txt", "Ærø\n"),
        ("a.jsonl", '{"text": "Ærø"}\n'),
        ("a.conll", "Ærø B-LOC\n"),
    ],
)
def test_every_text_format_takes_an_encoding(save, name, content):
    path = save(name, content.encode("cp500"))
    with open_table(path, ["text"], encoding="cp500") as table:
        assert [row.text("text") for row in table] == ["Ærø"]
    if name == "a.conll":
        assert next(read_conll(path, encoding="cp500")).words == ("Ærø",)


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.csv", "a fine film,pos\nfar too long,neg\n"),
        ("a.csv", "1;fine\n2;dull\n"),
        ("a.csv", "fine,pos\ndull,neg\ngood,pos\nfun,pos\n"),
        ("a.csv", "a fine film\nfar too long\n"),
        ("a.txt", "pos\ta fine film\nneg\tfar too long\n"),
    ],
)
def test_a_missing_header_is_named_as_the_cause(save, read, name, content):
    with pytest.raises(DataError, match=r"header seems to be missing: line 1 .* Add a first line"):
        read(save(name, content), "text")


def test_a_header_of_several_words_is_still_a_header(save, read):
    path = save("a.csv", "Review text,Star rating\nOne of the best films of the year,5\n")
    with pytest.raises(DataError, match="Its columns are: Review text, Star rating"):
        read(path, "text")


@pytest.mark.parametrize(
    "written, text",
    [
        ("'@ann don't' he said", "'@ann don't' he said"),
        ("'+1 to that'", "'+1 to that'"),
        ("'- no' and 'yes'", "'- no' and 'yes'"),
        ("'=' is a sign", "'=' is a sign"),
        ("'@ann don't", "@ann don't"),
        ("'='Sheet 1'!A1", "='Sheet 1'!A1"),
    ],
)
def test_a_leading_apostrophe_stays_if_it_opens_a_quotation(save, read, written, text):
    assert read(save("a.csv", f"text,label\n{written},1\n"), "text") == [(text,)]
