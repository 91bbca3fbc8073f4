"""A model that is larger than one host is made, imported, saved and resumed by shard."""

import contextlib
import json
import sys

import jax
import numpy as np
import pytest

import laminax
from laminax.checkpoints import CheckpointStore, load_file
from laminax.errors import ConfigError, MissingExtraError
from laminax.supervised import state_sync
from tests.pipelines.tiny_chat_model import write_chat_model
from tests.processes import free_address, output_of, started
from tests.supervised import in_shards, small_runs

SCRIPT = in_shards.__name__


def seen_by(process):
    return json.loads(output_of(process).splitlines()[-1])


def alone(*arguments, n_devices=1):
    with started(SCRIPT, *arguments, n_devices=n_devices) as process:
        return seen_by(process)


def on_hosts(n_hosts, job, folder, before=(), after=()):
    address = free_address()
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(started(SCRIPT, job, folder, *before, address, index, *after))
            for index in range(n_hosts)
        ]
        return [seen_by(process) for process in processes]


def is_sharded(run):
    store = CheckpointStore(run)
    return (store.folder(store.newest_step()) / "shards").exists()


def assert_close(state, expected):
    assert state.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(state[name], values, rtol=1e-3, atol=1e-5, err_msg=name)


def test_a_run_may_change_its_format_and_goes_on_exactly(tmp_path):
    (left_alone := in_shards.small_run()).run(6)
    for step, checkpoint_format in [(2, None), (4, "sharded"), (6, "safetensors")]:
        (run := in_shards.small_run(tmp_path, checkpoint_format=checkpoint_format)).run(2)
        assert run.step == step and is_sharded(tmp_path) == (checkpoint_format == "sharded")
    assert in_shards.final_state(run) == in_shards.final_state(left_alone)


def test_a_format_that_cannot_be_written_is_refused_before_the_first_step(tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match='"safetensors", "sharded" or None, got \'orbax\''):
        small_runs.loop(tmp_path, checkpoint_format="orbax")
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    with pytest.raises(MissingExtraError, match=r"laminax\[sharded\]"):
        small_runs.loop(tmp_path, checkpoint_format="sharded")


def test_without_orbax_weights_that_are_split_over_hosts_are_gathered(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "orbax.checkpoint", None)
    monkeypatch.setattr(state_sync.StateSync, "is_split_over_hosts", True)
    small_runs.loop(tmp_path).run(1)
    assert "laminax[sharded]" in caplog.text and not is_sharded(tmp_path)


def test_a_state_that_is_saved_with_no_copy_is_written_before_the_next_step(tmp_path, monkeypatch):
    monkeypatch.setattr(state_sync, "_MAX_BYTES_TO_COPY", 0)
    run, store, on_disk = small_runs.loop(tmp_path, checkpoint_at=2), CheckpointStore(tmp_path), []
    run._which_task = lambda step: on_disk.append(store.newest_step()) or 0
    run.run(5)
    assert on_disk == [None, 1, 2, 2, 4]
    (shorter := small_runs.loop()).run(4)
    saved = laminax.load(tmp_path, small_runs.model(), step=4).named_weights()
    np.testing.assert_equal(*map(jax.device_get, (saved, shorter.model.named_weights())))


@pytest.mark.slow
def test_a_run_saved_on_four_devices_resumes_on_two_and_on_one_and_ends_as_an_unsharded_one(tmp_path):
    seen = alone("four_devices", tmp_path, n_devices=4)
    assert [is_sharded(tmp_path / name) for name in "421"] == [True, True, False]
    assert_close(seen["on 2"], seen["unsharded"])
    assert_close(seen["on 1"], seen["unsharded"])


@pytest.mark.slow
def test_train_imports_a_model_by_shard_before_its_loop_is_made(tmp_path):
    assert alone("imported_by_train", write_chat_model(tmp_path / "model"), n_devices=4) == 0.25


@pytest.mark.slow
def test_two_hosts_save_shards_by_default_and_both_hear_that_one_cannot_write(tmp_path):
    on_hosts(2, "two_hosts", tmp_path, after=[3])
    first, second = on_hosts(2, "two_hosts", tmp_path, after=[5, 1])
    assert "Process 1: Cannot write" in first and "too large" in first and "too large" in second
    assert is_sharded(tmp_path) and CheckpointStore(tmp_path).latest().step == 3
    assert not list((tmp_path / "checkpoints").glob(".*"))

    (unsharded := in_shards.small_run()).run(8)
    for state in on_hosts(2, "two_hosts", tmp_path, after=[8]):
        assert_close(state, in_shards.final_state(unsharded))
    whole = load_file(tmp_path / "whole.pkl.gz").weights
    assert whole["dense_0/kernel"].ravel().tolist() == state["dense_0/kernel"]


@pytest.mark.slow
def test_two_hosts_import_half_of_a_model_each_and_store_its_frozen_shards_once(tmp_path):
    for seen in on_hosts(2, "imported", write_chat_model(tmp_path / "model")):
        for name in ("floats", "int8"):
            assert seen[name]["is_equal"] and seen[name]["share"] < 0.55
            assert [it.suffix for it in (tmp_path / name / "checkpoints/frozen").iterdir()] == [".shards"]
            assert CheckpointStore(tmp_path / name).latest().step == 3


reads_proc = pytest.mark.skipif(sys.platform != "linux", reason="It reads the peak size from /proc.")


@pytest.mark.slow
@reads_proc
def test_none_of_four_processes_ever_holds_the_whole_state(tmp_path):
    """With Adam's two slots the state is three times the weights, so each one's own part is 0.75."""
    for n_steps, first_step in [(2, 0), (1, 2)]:
        for seen in on_hosts(4, "peaks", tmp_path, before=[n_steps]):
            print(seen)
            assert seen["first_step"] == first_step
            assert 0.5 < seen["starting"] < 1.6 and seen["training"] < 3


@pytest.mark.slow
@reads_proc
def test_on_one_host_resuming_peaks_no_higher_than_training(tmp_path):
    trained, resumed = alone("peaks", tmp_path, 3), alone("peaks", tmp_path, 0)
    print(trained, resumed)
    assert resumed["first_step"] == 3
    assert 3 < resumed["starting"] <= trained["training"] < 6.4
