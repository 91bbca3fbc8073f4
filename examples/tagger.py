"""Tags each word of a sentence with a bidirectional LSTM.

python examples/tagger.py train.conll dev.conll --steps 1000
"""

import argparse
import collections

import numpy as np

from laminax import data, optimizers
from laminax import layers as tl
from laminax.data.tables import read_conll
from laminax.supervised import Loop, TrainTask

PADDING, UNKNOWN, LENGTH = 0, 1, 24


def Tagger(vocab_size, n_tags):
    return tl.Serial(tl.Embedding(vocab_size, 32), tl.Bidirectional(tl.LSTM(32)), tl.Dense(n_tags))


def as_arrays(sentences, word_ids, tags):
    """Words, tags, and weights that are zero on the padding. A long sentence takes several rows."""
    rows = []
    for sentence in sentences:
        pairs = zip(sentence.words, sentence.tags, strict=True)
        cells = [(word_ids.get(word, UNKNOWN), tags.index(tag), 1) for word, tag in pairs]
        rows += cells + [(PADDING, 0, 0)] * (-len(cells) % LENGTH)
    return tuple(np.array(rows, np.int32).T.reshape(3, -1, LENGTH))


def main(train_file, dev_file, steps):
    train, dev = list(read_conll(train_file)), list(read_conll(dev_file))
    # Words that occur once count as unknown, so that the model learns what to do with new ones.
    counts = collections.Counter(word for sentence in train for word in sentence.words)
    known = [word for word, count in counts.items() if count > 1]
    word_ids = {word: index for index, word in enumerate(known, start=UNKNOWN + 1)}
    tags = sorted({tag for sentence in train + dev for tag in sentence.tags})

    examples = data.Examples(as_arrays(train, word_ids, tags), shuffle=True, repeat=True)
    task = TrainTask(data.Serial(examples, data.Batch(32))(), tl.CrossEntropyLoss(), optimizers.Adam(0.01))
    loop = Loop(Tagger(len(word_ids) + 2, len(tags)), task)
    loop.run(steps)

    words, targets, weights = as_arrays(dev, word_ids, tags)
    scores = tl.Accelerate(loop.model)(words, mode="eval")
    print(f"share of the commonest tag: {np.bincount(targets[weights > 0]).max() / weights.sum():.3f}")
    print(f"accuracy: {tl.Accuracy()((scores, targets, weights)):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train_file")
    parser.add_argument("dev_file")
    parser.add_argument("--steps", type=int, default=60)
    main(**vars(parser.parse_args()))
