"""`--encoding` reaches every command that reads a file. No detector is offered EBCDIC."""

import pytest

from tests.pipelines.encoders import examples
from tests.processes import TINY_LM, sets

NAMED = "--encoding", "cp500"


def test_an_encoder_reads_its_files_in_the_named_encoding(laminax, tiny_bert, tmp_path):
    table, run = tmp_path / "moods.csv", tmp_path / "run"
    table.write_text("text,label\n" + "".join(f"{text},{mood}\n" for text, mood in examples.MOODS), "cp500")
    assert "2 labels (Glad, Sad)" in laminax(
        "finetune", tiny_bert, "--train", table, "--output-dir", run, "--epochs", 1, *NAMED
    )
    assert "accuracy" in laminax("eval", run), "the run remembers it"
    laminax("predict", run, table, "--output", tmp_path / "out.csv", *NAMED)
    assert [row["text"] for row in examples.read_csv(tmp_path / "out.csv")] == [
        it for it, _ in examples.MOODS
    ]
    assert "32 vectors" in laminax("embed", run, table, "--output", tmp_path / "out.npy", *NAMED)


def test_a_language_model_reads_the_same_text_in_either_encoding(laminax, tmp_path):
    for name, encoding in (("old.txt", "cp500"), ("new.txt", "utf-8")):
        (tmp_path / name).write_text("all work and no play\n" * 40, encoding)
    laminax(
        "train",
        "lm_small",
        *sets(*TINY_LM),
        "--data",
        tmp_path / "old.txt",
        "--output-dir",
        tmp_path / "run",
        *NAMED,
    )
    own, other = (
        laminax("eval", tmp_path / "run", "--whole", *it).split()[1]
        for it in ([], ["--data", tmp_path / "new.txt"])
    )
    assert float(own) == pytest.approx(float(other))
