import gc
import http
import itertools
import json
import threading

import numpy as np
import pytest

from laminax import config, data
from laminax.errors import DataError


def frozen(value):
    """A plain copy of a state or an item; fails on anything that a checkpoint could not hold."""
    if isinstance(value, np.ndarray | np.generic):
        assert value.dtype.kind in "biuf"
        return [str(value.dtype), value.shape, value.tolist()]
    if isinstance(value, dict):
        assert all(isinstance(key, str) for key in value)
        return {key: frozen(part) for key, part in value.items()}
    return [frozen(part) for part in value] if isinstance(value, list | tuple) else json.dumps(value)


def random_pipeline(seed):
    rng = np.random.default_rng(seed)

    def pick(low, high):
        return int(rng.integers(low, high + 1))

    def source():
        pairs = [(np.arange(pick(1, 9)), rng.integers(1, 99, pick(1, 9))) for _ in range(pick(1, 14))]
        pairs.append((np.arange(1), np.arange(1)))
        return data.Examples(pairs, shuffle=pick(0, 1), repeat=pick(0, 2) == 0, seed=seed)

    def batching():
        return [data.Batch(pick(1, 4)), data.BucketByLength([3, 6], [pick(1, 4), 2, 3])][pick(0, 1)]

    def parallel():
        return data.Parallel([source(), source()], [pick(1, 2), pick(1, 5)], False, pick(0, 1), pick(0, 1))

    stages = [
        lambda: data.Shuffle(pick(1, 6), seed=seed),
        lambda: data.Prefetch(pick(1, 3)),
        lambda: [data.TruncateToLength({0: 7}), data.AppendValue({1: [1]})],
        lambda: data.Serial(batching(), data.UnBatch()),
        lambda: data.Log(3),
    ]
    return data.Serial(
        [source, parallel][pick(0, 1)](),
        data.FilterByLength(pick(5, 9)),
        [stages[pick(0, len(stages) - 1)]() for _ in range(pick(0, 4))],
        [batching(), data.AddLossWeights(0), data.Prefetch()][: pick(0, 3)],
    )


@pytest.mark.parametrize("seed", range(40))
def test_a_fresh_copy_resumes_at_every_position(seed):
    stream = random_pipeline(seed)()
    items, states = [], [stream.get_state()]
    snapshots = [frozen(states[0])]
    for item in itertools.islice(stream, 14):
        items.append(frozen(item))
        states.append(stream.get_state())
        snapshots.append(frozen(states[-1]))
    assert items
    for position, state in enumerate(states):
        for resumed in (random_pipeline(seed)(), stream):
            resumed.set_state(state)
            assert list(map(frozen, itertools.islice(resumed, 14 - position))) == items[position:]
    assert list(map(frozen, states)) == snapshots


def test_a_plain_generator_upstream_gives_no_state():
    stream = data.Serial(data.Examples([1, 2]), lambda xs: (x for x in xs), data.Batch(1), data.Prefetch())()
    assert stream.get_state() is None
    assert next(stream) == [1]
    assert stream.get_state() is None


@pytest.mark.parametrize("example", [b"a", http.HTTPStatus.OK, np.ma.array([1])])
def test_a_queue_that_no_checkpoint_could_hold_gives_no_state(example):
    stream = data.Serial(data.Examples([example] * 2), data.Shuffle())()
    next(stream)
    assert stream.get_state() is None


def test_a_position_of_format_1_resumes():
    def stage(name, *upstreams, **saved):
        return {"stage": name, "upstreams": list(upstreams), **saved}

    rows = data.Examples([([n],) for n in range(1, 9)])
    stream = data.Serial(
        data.Parallel([rows]),
        data.FilterByLength(1),
        data.Log(100),
        data.Shuffle(1),
        data.BucketByLength([1], [2]),
        data.UnBatch(),
        data.Batch(4),
    )()
    state = stage("Interleaved", stage("Indexed", position=6), left=[[1], [0], [False]], next=0)
    state = stage("Mapped", stage("Zipped", stage("Indexed", position=6), stage("Filtered", state)))
    state = stage("Shuffled", state, queue=[([30],)], rng=np.random.default_rng(0).bit_generator.state)
    state = stage("Unbatched", stage("Bucketed", state, buckets=[[([20],)]]), rows=[([10],)])
    stream.set_state(stage("Batched", state))
    assert next(stream)[0].tolist() == [[10], [20], [30], [7]]


def test_the_state_of_another_pipeline_is_refused():
    source = data.Examples([1, 2])
    with pytest.raises(DataError, match="has the stage Batched where this one has Shuffled"):
        data.Shuffle()(source()).set_state(data.Batch(1)(source()).get_state())
    with pytest.raises(DataError, match="list_iterator, which has no set_state"):
        data.Prefetch()([1, 2]).set_state(source().get_state())


def test_the_state_of_examples_does_not_grow_with_them():
    stream = data.Examples(np.arange(100_000), shuffle=True)()
    next(stream)
    assert len(json.dumps(stream.get_state())) < 100


def test_prefetch_raises_an_error_where_its_item_would_have_come():
    stream = data.Prefetch(3)(1 // x for x in (1, 1, 0, 1))
    assert [next(stream), next(stream)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(stream)


def test_prefetch_reads_ahead():
    reached = threading.Event()
    stream = data.Prefetch(2)(x == 2 and reached.set() for x in range(9))
    next(stream)
    assert reached.wait(30)


@pytest.mark.parametrize("ending", ["exhausted", "closed", "dropped", "failed"])
def test_prefetch_leaves_no_thread(ending):
    before = set(threading.enumerate())
    stream = data.Batch(1)(data.Prefetch()(1 // (x - 20 * (ending == "failed")) for x in range(1, 50)))
    next(stream)
    (thread,) = set(threading.enumerate()) - before
    if ending == "exhausted":
        list(stream)
    elif ending == "closed":
        stream.close()
    elif ending == "failed":
        with pytest.raises(ZeroDivisionError):
            list(stream)
    else:
        del stream
        gc.collect()
        thread.join(30)
    assert not thread.is_alive()


def test_a_seeded_map_draws_by_position_and_resumes_exactly():
    pipeline = data.Serial(
        data.Examples([10, 20], repeat=True),
        data.Map(lambda x, rng: x + rng.random(), seed=3),
        data.Prefetch(),
    )
    expected = [x + np.random.default_rng([3, at]).random() for at, x in enumerate([10, 20] * 3)]
    stream = pipeline()
    for at in range(5):
        assert next(stream) == expected[at]
        resumed = pipeline()
        resumed.set_state(stream.get_state())
        assert next(resumed) == expected[at + 1]


def test_a_bound_seed_of_map_does_not_reach_the_built_in_stages():
    config.bind("laminax.data.Map.seed", 1)
    pipeline = data.Serial(data.Tokenize(vocab_type="char"), data.Map(lambda x, rng: x), data.PadToLength(2))
    assert next(pipeline(["a"])).tolist() == [97, 0]
