"""The commands on published models and public data."""

import re

import numpy as np
import pytest

from tests.pipelines.encoders.examples import MOODS, read_csv, read_json_lines, write_csv

pytestmark = pytest.mark.peers

TINY, NER = "google/bert_uncased_L-2_H-128_A-2", "dslim/bert-base-NER"
MINI = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = [
    "Wolfgang Schäuble joined Siemens in Berlin.",
    "The French team met Ōtani at Fenway Park, in the U.S. state of Massachusetts.",
    "Nothing happened.",
    "Jean-Claude  Juncker flew to 北京 for the United Nations.",
    "Sarah works at Hugging Face in New York City. " * 9,
]
PAIRS = ["--text", "#1 String", "--text-pair", "#2 String", "--label", "Quality"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "flags", "metric", "least"),
    [
        ("sst2/{}.tsv", ["--text", "sentence", "--epochs", 1], "accuracy", 0.80),
        ("mrpc/{}.tsv", [*PAIRS, "--epochs", 4], "accuracy", 0.71),
        ("wnut17/{}.conll", ["--epochs", 4], "f1", 0.28),
    ],
    ids=["sst2", "mrpc", "wnut17"],
)
def test_the_defaults_reach_the_stated_figure(laminax, shared_data, tmp_path, file, flags, metric, least):
    train, dev = (shared_data / file.format(split) for split in ("train", "dev"))
    printed = laminax("finetune", TINY, "--train", train, "--eval", dev, *flags, "--output-dir", tmp_path)
    assert float(re.search(rf"^{metric} (.+)$", printed, re.MULTILINE)[1]) >= least


def test_the_entities_are_those_of_transformers(laminax, tmp_path):
    import transformers

    (tmp_path / "in.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    laminax("predict", NER, tmp_path / "in.txt", "--output", tmp_path / "out.jsonl")
    expected = transformers.pipeline("token-classification", NER, aggregation_strategy="first")(TEXTS)
    assert sum(map(len, expected)) > 30
    for row, entities in zip(read_json_lines(tmp_path / "out.jsonl"), expected, strict=True):
        assert [(it["label"], it["start"], it["end"], it["score"]) for it in row["prediction"]] == [
            (it["entity_group"], it["start"], it["end"], pytest.approx(it["score"], abs=1e-4))
            for it in entities
        ]


def test_the_vectors_are_those_of_transformers(laminax, tmp_path):
    import transformers

    (tmp_path / "in.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    laminax("embed", MINI, tmp_path / "in.txt", "--output", tmp_path / "out.npy")
    means = np.array(
        [np.mean(it[0], axis=0) for it in transformers.pipeline("feature-extraction", MINI)(TEXTS)]
    )
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(np.load(tmp_path / "out.npy"), expected, atol=1e-5)


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_transformers_predicts_the_same_from_an_exported_run(laminax, tmp_path, task):
    import transformers

    rows = [(text, {"Sad": 100, "Glad": 900}[mood]) for text, mood in MOODS]
    train, run = write_csv(tmp_path / "train.csv", ["text", "label"], rows), tmp_path / "run"
    flags = "--task", task, "--epochs", 3, "--set", "finetune.max_length=20"
    laminax("finetune", TINY, "--train", train, "--output-dir", run, *flags)
    laminax("export", run, "--to", tmp_path / "exported")
    laminax(
        "predict", run, write_csv(tmp_path / "in.csv", ["text"], zip(TEXTS)), "--output", tmp_path / "out.csv"
    )
    expected = transformers.pipeline("text-classification", str(tmp_path / "exported"))(
        TEXTS, truncation=True
    )
    for row, theirs in zip(read_csv(tmp_path / "out.csv"), expected, strict=True):
        assert float(row["score"] or row["prediction"]) == pytest.approx(theirs["score"], rel=1e-4)
        assert task == "regression" or row["prediction"] == theirs["label"]
