import pytest

from tests import fuzzing


@pytest.mark.parametrize("rounds", [150, pytest.param(4000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("readers", "extra", "files"),
    [
        ("tables images", None, "a.csv a.tsv a.jsonl a.conll a.txt idx"),
        ("workbooks", "openpyxl", "a.xlsx"),
        ("vocabularies", None, "subword bert bert-lowercase" + " tokenizer.json" * 3),
        ("sentence_pieces", "sentencepiece", "spm"),
    ],
    ids=["tables", "workbooks", "vocabularies", "sentencepiece"],
)
def test_a_damaged_file_is_read_or_refused(tmp_path, rounds, readers, extra, files):
    if extra:
        pytest.importorskip(extra)
    assert fuzzing.run("tests.data.fuzz", tmp_path, rounds, *readers.split()).split() == files.split()
