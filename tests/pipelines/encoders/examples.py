"""Small labelled files in the words of the tiny BERT."""

import csv
import itertools
import json

from tests.models.pretrained import samples
from tests.processes import sets

FILLERS = [" ".join(it) for it in itertools.product(["all", "and", "no", "a"], repeat=2)]
MOODS = [
    (f"{filler} {word}", mood) for filler in FILLERS for word, mood in [("work", "Sad"), ("play", "Glad")]
]
QUICKLY = (
    "--epochs",
    3,
    *sets("finetune.learning_rate=0.03", "finetune.dropout=0.0", "finetune.batch_size=2"),
)


def write_csv(path, header, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def read_csv(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_json_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_trainable_bert(folder):
    """Its weights start as a new model's do, so that a few steps teach it."""
    arrays = {name: it if "word_" in name else it / 4 for name, it in samples.bert_arrays().items()}
    arrays |= {name: it * 0 + 1 for name, it in arrays.items() if name.endswith("LayerNorm.weight")}
    return samples.write_bert(folder, arrays)


def write_with_head(folder, kind, labels, **config):
    arrays = samples.bert_arrays(len(labels))
    samples.write_bert(folder, arrays, architectures=[kind], id2label=dict(enumerate(labels)), **config)
    return arrays


def ids_of(text):
    return [2, *(samples.PIECES.index(word) for word in text.split()), 3]
