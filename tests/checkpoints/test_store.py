import errno
import math
import os
import random
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import safetensors.numpy

from laminax.checkpoints import Checkpoint, CheckpointStore, DamagedCheckpointError, files, read_checkpoint
from laminax.errors import CheckpointError, ConfigError

PREAMBLE = """
import itertools, os, resource, signal, sys
import numpy as np
from laminax.checkpoints import Checkpoint, CheckpointStore
def save(store, step, value, size=1, **options):
    store.save(Checkpoint(step, {"w": np.full(size, value)}, {"s": np.full(size, value)}), **options)
    store.wait()
"""


def at(step, **metrics):
    return Checkpoint(step, {"w": np.full(3, step)}, metrics=metrics)


def filled(run, steps, **options):
    store = CheckpointStore(run, **options)
    for step in steps:
        store.save(at(step) if isinstance(step, int) else step)
    store.wait()
    return store


def damage(store, step, name="weights.safetensors"):
    path = store.folder(step) / name
    path.write_bytes(path.read_bytes()[:-1])


def listing(store):
    return sorted(os.listdir(store.directory))


def child(script, *args):
    return [sys.executable, "-c", PREAMBLE + script, *map(str, args)]


@pytest.fixture
def full_disk(monkeypatch):
    def fail(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    return lambda: monkeypatch.setattr(safetensors.numpy, "save_file", fail)


def test_a_new_store_is_empty_and_creates_nothing(tmp_path):
    store = CheckpointStore(tmp_path / "run")
    assert (store.steps(), store.best_step(), store.latest(), store.latest(repair=True)) == (
        [],
        None,
        None,
        None,
    )
    assert store.folder(100) == tmp_path / "run" / "checkpoints" / "step_00000100"
    assert os.listdir(tmp_path) == []


def test_keeping_nothing_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="got 0"):
        CheckpointStore(tmp_path, keep=0)


def test_the_last_the_best_and_the_permanent_survive_restarts(tmp_path):
    history = [(math.nan, math.nan), (5, 5), (1, 5), (1, 9), (3, 9), (4, 4), (4, 4), (4, 4)]
    for step, (loss, f1) in enumerate(history):
        store = CheckpointStore(tmp_path, keep=2, lowest="loss", highest="f1")
        store.save(at(step, loss=loss, f1=f1), permanent=step == 1)
        store.wait()
    assert store.steps() == [1, 2, 3, 6, 7]
    unaware = filled(tmp_path, [10**8], keep=1)
    assert (unaware.steps(), unaware.best_step()) == ([1, 2, 3, 10**8], 2)
    assert CheckpointStore(tmp_path, highest="f1").best_step() == 3


def test_nan_and_absent_metrics_never_win(tmp_path):
    store = filled(tmp_path, [at(1, loss=math.nan), 2, 3], keep=1, lowest="loss")
    assert (store.steps(), store.best_step()) == ([3], None)


def test_saving_a_step_again_replaces_it_and_keeps_its_permanence(tmp_path):
    store = CheckpointStore(tmp_path)
    store.save(at(1), permanent=True)
    store.wait()
    store = filled(tmp_path, [at(1, loss=2.0), 2, 3], keep=1)
    assert listing(store) == ["step_00000001", "step_00000003"]
    assert read_checkpoint(store.folder(1)).metrics == {"loss": 2.0}


def test_an_earlier_step_is_not_pruned_by_its_own_save(tmp_path):
    assert filled(tmp_path, [9, 2], keep=1).steps() == [2, 9]


def test_save_returns_before_the_write_and_sees_no_later_change(tmp_path, monkeypatch):
    release, write = threading.Event(), safetensors.numpy.save_file
    monkeypatch.setattr(safetensors.numpy, "save_file", lambda *args: release.wait(30) and write(*args))
    store, seen = CheckpointStore(tmp_path), [1]
    store.save(Checkpoint(1, {}, extras={"seen": seen}))
    seen.append(2)
    store.check()
    assert store.steps() == []
    release.set()
    assert store.latest(repair=True).extras == {"seen": [1]}


@pytest.mark.parametrize("call", ["save", "wait", "check"])
def test_a_failed_write_is_raised_once_and_harms_nothing(tmp_path, full_disk, call):
    store = filled(tmp_path, [1], keep=1)
    full_disk()
    store.save(at(2))
    store._writer.join()
    with pytest.raises(CheckpointError, match="step_00000002: No space left"):
        store.save(at(3)) if call == "save" else getattr(store, call)()
    store.wait()
    assert (listing(store), store.latest().step) == (["step_00000001"], 1)


def test_a_real_limit_on_file_size_is_reported_at_exit_and_leaves_the_last_good_one(tmp_path):
    store = filled(tmp_path, [1], keep=1)
    script = """
resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
CheckpointStore(sys.argv[1], keep=1).save(Checkpoint(2, {"w": np.zeros(10_000)}))
"""
    errors = subprocess.run(child(script, tmp_path), capture_output=True, text=True, timeout=60).stderr
    assert errors.startswith("Cannot write") and "File too large" in errors
    assert (listing(store), store.latest().step) == (["step_00000001"], 1)


def test_a_reader_skips_damage_and_changes_nothing(tmp_path, caplog):
    store = filled(tmp_path, [1, 2])
    damage(store, 2)
    (store.directory / ".step_00000003.0a.tmp").mkdir()
    before = listing(store)
    assert (store.latest().step, listing(store)) == (1, before)
    assert "step_00000002/weights.safetensors is damaged" in caplog.text


def test_repair_sets_damage_aside_for_good(tmp_path):
    for _ in range(2):
        store = filled(tmp_path, [1, 2])
        damage(store, 2)
        (store.directory / ".step_00000003.0a.tmp").mkdir()
        assert store.latest(repair=True).step == 1
    filled(tmp_path, [3], keep=1)
    assert listing(store) == ["step_00000002.damaged-1", "step_00000002.damaged-2", "step_00000003"]


def test_known_damage_is_not_best_and_is_neither_pruned_nor_overwritten(tmp_path):
    store = filled(tmp_path, [1, at(2, loss=2), at(3, loss=1)], lowest="loss")
    damage(store, 1, "checkpoint.json")
    damage(store, 3)
    store = CheckpointStore(tmp_path, keep=1)
    assert (store.latest().step, store.best_step()) == (2, 2)
    store.save(at(3))
    store.wait()
    assert listing(store) == ["step_00000001", "step_00000002", "step_00000003", "step_00000003.damaged-1"]


def test_a_run_with_only_damage_fails_every_time(tmp_path):
    store = filled(tmp_path, [1])
    damage(store, 1)
    for repair in (False, True, True):
        with pytest.raises(DamagedCheckpointError, match="Every checkpoint"):
            CheckpointStore(tmp_path).latest(repair=repair)


def test_a_newer_format_is_not_skipped_moved_or_replaced(tmp_path):
    store = filled(tmp_path, [1, 2])
    (store.folder(2) / "checkpoint.json").write_text('{"format_version": 3}')
    store = CheckpointStore(tmp_path)
    for attempt in (lambda: store.latest(repair=True), store.best_step, lambda: filled(tmp_path, [2])):
        with pytest.raises(CheckpointError, match="version 3"):
            attempt()
    assert listing(store) == ["step_00000001", "step_00000002"]


@pytest.mark.parametrize("saved_meanwhile", [1, 2], ids=["replaced", "pruned"])
def test_a_reader_follows_a_live_run(tmp_path, monkeypatch, caplog, saved_meanwhile):
    writer, read_manifest = filled(tmp_path, [1], keep=1), files.read_manifest

    def save_after_reading(folder):
        manifest = read_manifest(folder)
        monkeypatch.undo()
        writer.save(Checkpoint(saved_meanwhile, {"w": np.array(42)}))
        writer.wait()
        return manifest

    monkeypatch.setattr(files, "read_manifest", save_after_reading)
    assert CheckpointStore(tmp_path).latest().weights["w"] == 42
    assert not caplog.records


def test_sigkill_before_every_file_operation_loses_nothing(tmp_path, caplog):
    script = """
for moment in itertools.count():
    if not os.fork():
        store = CheckpointStore(f"{sys.argv[1]}/{moment}", keep=1)
        save(store, 1, 10)
        operations = itertools.count()
        def kill(event, args):
            if event.startswith(("open", "os.r", "os.mkdir")) and next(operations) == moment:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(kill)
        save(store, 1, 11)
        save(store, 2, 12)
        os._exit(0)
    if os.wait()[1] != signal.SIGKILL:
        break
"""
    subprocess.run(child(script, tmp_path), check=True, timeout=120)
    values, interrupted_swaps = [], 0
    for run in sorted(tmp_path.iterdir(), key=lambda run: int(run.name)):
        store = CheckpointStore(run)
        interrupted_swaps += store.steps() == [1] and not store.folder(1).exists()
        assert all(read_checkpoint(store.folder(step)).step == step for step in store.steps())
        values.append(store.latest().weights["w"].item())
        assert store.latest(repair=True).state["s"] == values[-1]
        assert listing(store) == [store.folder(step).name for step in store.steps()]
    assert values == sorted(values) and set(values) == {10, 11, 12}
    assert interrupted_swaps and not caplog.records


@pytest.mark.parametrize("kills", [2, pytest.param(60, marks=pytest.mark.slow)])
def test_a_run_that_is_read_and_killed_at_random_shows_no_damage(tmp_path, caplog, kills):
    script = """
store = CheckpointStore(sys.argv[1], keep=1)
start = 2 * max(store.steps(), default=0)
for n in itertools.count(start):
    save(store, n // 2, n, size=20_000)
    if n == start:
        print(flush=True)
"""
    rng, store, last_step = random.Random(0), CheckpointStore(tmp_path), 0
    for _ in range(kills):
        with subprocess.Popen(child(script, tmp_path), stdout=subprocess.PIPE) as process:
            try:
                assert process.stdout.readline()
                end = time.monotonic() + rng.uniform(0.05, 0.2)
                while time.monotonic() < end:
                    seen = store.latest()
                    assert seen.weights["w"][0] == seen.state["s"][-1] and seen.step >= last_step
                    last_step = seen.step
            finally:
                process.kill()
        assert store.latest(repair=True).step >= last_step
    assert not caplog.records


def test_a_damaged_checkpoint_that_may_be_the_best_is_named_once(tmp_path, caplog):
    damage(filled(tmp_path, [at(1, loss=1), at(2, loss=2)], lowest="loss"), 1, "checkpoint.json")
    store = CheckpointStore(tmp_path)
    assert (store.best_step(), store.best_step()) == (2, 2)
    assert caplog.text.count("step_00000001/checkpoint.json is damaged") == 1


def test_what_is_kept_follows_the_rule_through_random_saves_and_restarts(tmp_path):
    rng, saved = random.Random(0), {}
    for step in range(60):
        if step % 25 == 0:
            store = CheckpointStore(tmp_path, keep=2, lowest="loss")
        saved[step] = loss, permanent, healthy = rng.random(), rng.random() < 0.3, rng.random() < 0.4
        store.save(at(step, loss=loss), permanent=permanent, healthy=healthy)
        store.wait()
        sound = [it for it in saved if saved[it][2]]
        kept = {
            *list(saved)[-2:],
            *sound[-2:],
            min(saved, key=saved.get),
            *(it for it in saved if saved[it][1]),
        }
        assert (store.steps(), store.newest_step()) == (sorted(kept), step)
        assert store.healthy_step() == max(sound, default=None)


def test_a_store_whose_run_has_moved_makes_no_second_folder(tmp_path):
    store = filled(tmp_path / "run", [1])
    (tmp_path / "run").rename(tmp_path / "moved")
    store.save(at(2))
    with pytest.raises(CheckpointError, match="step_00000002: No such file"):
        store.wait()
    assert os.listdir(tmp_path) == ["moved"]
