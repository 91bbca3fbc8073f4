"""Models whose checkpoints Trax 1.4.1 wrote, and the recorder of what Trax computes from those files.

From the repository's root, in a throwaway environment that has Trax:

    python -m tests.trax_parity.saved_models ../shared/data
"""

import itertools
import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.trax_parity import cases, observe

SAVED = Path(__file__).with_name("saved")
SENTENCES = np.array([[12, 4690, 7, 301, 1, 0], [2044, 5, 5, 88, 1999, 3]], np.int32)


def tagger(tl, n_units=50):
    return tl.Serial(tl.Embedding(4691, 50), tl.LSTM(n_units), tl.Dense(6), tl.LogSoftmax())


def normalised(tl, mode):
    """Trax's state for it has a scalar for each `Dropout` before, between and after the statistics."""
    return tl.Serial(
        [tl.Dropout(0.1, mode=mode), tl.Conv(4, (2, 2)), tl.BatchNorm(momentum=0.5, mode=mode), tl.Relu()],
        [tl.Dropout(0.2, mode=mode), tl.Conv(4, (2, 2)), tl.BatchNorm(momentum=0.5, mode=mode), tl.Flatten()],
        [tl.Dropout(0.3, mode=mode), tl.Dense(2)],
    )


def record(trax, shared_data):
    tl, training = trax.layers, trax.supervised.training
    model = tagger(tl)
    model.init_from_file(f"{shared_data}/trax_checkpoints/lstm_tagger/model.pkl.gz")
    recording = {"tagger": observe.encode(model(SENTENCES))}

    batches = itertools.repeat((cases.IMAGES, np.array([0, 1], np.int32)))
    task = training.TrainTask(batches, tl.CategoryCrossEntropy(), trax.optimizers.SGD(), None, 3)
    with tempfile.TemporaryDirectory() as folder:
        training.Loop(normalised(tl, "train"), task, output_dir=folder, random_seed=0).run(3)
        for name in ("model.pkl.gz", "model.weights.npy.gz"):
            shutil.copy(f"{folder}/{name}", SAVED)
    model = normalised(tl, "eval")
    model.init_from_file(f"{SAVED}/model.pkl.gz")
    return recording | {"normalised": observe.encode(model(cases.IMAGES))}


if __name__ == "__main__":
    import trax

    SAVED.mkdir(exist_ok=True)
    (SAVED / "outputs.json").write_text(json.dumps(record(trax, sys.argv[1])) + "\n", encoding="utf-8")
