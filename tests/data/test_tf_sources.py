import itertools
import shutil

import pytest

from laminax import data
from laminax.errors import DataError


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """A data set in the prepared layout, written with no builder, since builders look for a bucket."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    root = tmp_path_factory.mktemp("tfds")
    folder = root / "numbers" / "1.0.0"
    folder.mkdir(parents=True)
    features = tfds.features.FeaturesDict({"text": tfds.features.Text(), "label": tf.int64})
    splits = {"train": range(20), "test": range(100, 103)}
    for split, labels in splits.items():
        with tf.io.TFRecordWriter(str(folder / f"numbers-{split}.tfrecord-00000-of-00001")) as writer:
            for label in labels:
                writer.write(features.serialize_example({"text": f"n{label}", "label": label}))
    infos = [tfds.core.SplitInfo(name, [len(labels)], 0) for name, labels in splits.items()]
    tfds.folder_dataset.write_metadata(
        data_dir=folder, features=features, split_infos=infos, check_data=False
    )
    return root


def labels(data_dir, **options):
    return [label for (label,) in data.TFDS("numbers", data_dir, keys=["label"], repeat=False, **options)()]


@pytest.mark.peers
def test_tfds_chooses_and_divides_splits(data_dir):
    assert sorted(labels(data_dir)) == list(range(20)) != labels(data_dir)
    assert labels(data_dir, train=False) == [100, 101, 102]
    assert sorted(labels(data_dir, eval_holdout_size=0.1)) == list(range(18))
    assert labels(data_dir, train=False, eval_holdout_size=0.1) == [18, 19]
    assert sorted(labels(data_dir, host_id=1, n_hosts=2)) == list(range(10, 20))
    assert labels(data_dir, shuffle_train=False, tfds_preprocess_fn=lambda rows: rows.take(2)) == [0, 1]
    with pytest.raises(DataError, match="no split validation_mismatched"):
        labels(data_dir, train=False, use_alt_eval=True)


@pytest.mark.peers
def test_tfds_resumes_in_a_later_epoch(data_dir):
    source = data.TFDS("numbers:1.0.0", data_dir, keys=("text", "label"))
    stream, fresh = source(), source()
    assert all(text == b"n%d" % label for text, label in itertools.islice(stream, 27))
    fresh.set_state(stream.get_state())
    assert list(itertools.islice(fresh, 30)) == list(itertools.islice(stream, 30))


@pytest.mark.peers
@pytest.mark.parametrize("name", ["dataset_info.json", "numbers-train.tfrecord-00000-of-00001"])
def test_a_damaged_data_set_is_refused(data_dir, tmp_path, name):
    shutil.copytree(data_dir, tmp_path / "copy")
    (tmp_path / "copy/numbers/1.0.0" / name).write_bytes(b"not what it was, but long enough")
    with pytest.raises(DataError, match=r"Cannot read|cannot give example 0"):
        labels(tmp_path / "copy")


@pytest.mark.peers
def test_a_tf_data_set_feeds_a_pipeline():
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensor_slices({"x": [1, 2, 3], "y": [4, 5, 6]})
    batches = data.Serial(data.TFData(dataset, keys=["y", "x"]), data.Batch(2))()
    assert [(y.tolist(), x.tolist()) for y, x in batches] == [([4, 5], [1, 2]), ([6], [3])]


def test_a_data_set_that_is_not_prepared_is_named(tmp_path):
    for name in [".config/metadata.json", "1.0.0.incompleteA1B2/dataset_info.json"]:
        (tmp_path / "absent" / name).parent.mkdir(parents=True)
        (tmp_path / "absent" / name).write_text("{}")
    with pytest.raises(DataError, match="holds no prepared data set absent"):
        data.TFDS("absent", tmp_path)
