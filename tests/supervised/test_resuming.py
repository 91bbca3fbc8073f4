import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
import safetensors.numpy

import laminax
from laminax import lr, optimizers
from laminax.checkpoints import CheckpointStore
from laminax.errors import CheckpointError
from laminax.runs.folder import RunFolder
from laminax.supervised import callbacks
from tests.supervised import small_runs
from tests.supervised.small_runs import arrays, without_speeds


class Anneal(callbacks.TrainingStepCallback):
    """Has state of its own, and changes a dropout rate and a hyperparameter."""

    n_calls = 0

    def call_at(self, step):
        return step % 3 == 0

    def on_step_end(self, step):
        self.n_calls += 1
        self.loop.model.sublayers[2].rate = 0.1 * self.n_calls
        self.loop.tasks[0].optimizer.opt_params["b1"] = 0.9 - 0.1 * self.n_calls

    def get_state(self):
        return self.n_calls

    def set_state(self, state):
        self.n_calls = state


class SendSignal(callbacks.TrainingStepCallback):
    def __init__(self, number):
        self.number = number

    def on_step_begin(self, step):
        if step == 7:
            os.kill(os.getpid(), self.number)


def full_loop(folder, extra=(), plain_generator=False):
    stream = (batch for batch in small_runs.batches()) if plain_generator else None
    schedule = lr.ReduceOnPlateau(0.02, patience=1, min_delta=10)
    return small_runs.loop(
        folder, stream=stream, schedule=schedule, callbacks=[Anneal, *extra], ema_decay=0.9
    )


@pytest.fixture(scope="module")
def left_alone(tmp_path_factory):
    loop = full_loop(tmp_path_factory.mktemp("left_alone"))
    loop.run(15)
    return loop


def assert_ends_as(left_alone, loop):
    loop.run(15 - loop.step)
    np.testing.assert_equal(arrays(loop), arrays(left_alone))
    assert without_speeds(loop.folder.lines()) == without_speeds(left_alone.folder.lines())
    assert loop.history.get("eval", "metrics/loss") == left_alone.history.get("eval", "metrics/loss")


@pytest.mark.parametrize(
    ("number", "ending", "plain_generator"),
    [(signal.SIGTERM, SystemExit, False), (signal.SIGINT, KeyboardInterrupt, True)],
)
def test_a_signal_saves_that_step_and_the_run_resumes_exactly(
    number, ending, plain_generator, left_alone, tmp_path
):
    with pytest.raises(ending):
        full_loop(tmp_path, [SendSignal(number)], plain_generator).run(15)
    resumed = full_loop(tmp_path, plain_generator=plain_generator)
    assert resumed.step == 7
    assert_ends_as(left_alone, resumed)


def test_a_damaged_checkpoint_is_set_aside_and_the_log_has_no_gap_or_repeat(left_alone, tmp_path, caplog):
    full_loop(tmp_path).run(10)
    weights = tmp_path / "checkpoints/step_00000010/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 15, "spl')
    resumed = full_loop(tmp_path)
    assert resumed.step == 5
    assert "step_00000010.damaged-1" in caplog.text
    assert_ends_as(left_alone, resumed)
    assert (tmp_path / "checkpoints/step_00000010.damaged-1/weights.safetensors").exists()
    assert all(json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines())


def test_replayed_data_that_differs_is_reported(left_alone, tmp_path, caplog):
    small_runs.loop(tmp_path, stream=(it for it in small_runs.batches())).run(2)
    small_runs.loop(tmp_path, stream=(it for it in small_runs.batches(seed=5)))
    assert "replayed to batch 2, which differs" in caplog.text


def test_the_last_the_best_and_the_permanent_checkpoints_are_kept(tmp_path):
    schedule = lr.piecewise([10], [0.05, 3.0])  # It learns, then falls apart.
    settings = {"checkpoint_low_metric": "loss", "permanent_checkpoint_at": 15, "n_checkpoints_to_keep": 1}
    loop = small_runs.loop(tmp_path, schedule=schedule, **settings)
    loop.run(25)
    best_step, best_loss = min(loop.history.get("eval", "metrics/loss"), key=lambda point: point[1])
    assert best_step < 25
    assert CheckpointStore(tmp_path).steps() == sorted({best_step, 15, 25})
    best = laminax.load(tmp_path, model=small_runs.model(), step="best")
    assert small_runs.loop(layer=best).run_evals() == {"loss": pytest.approx(best_loss)}


def test_a_run_loads_where_trax_programs_look_and_with_safetensors_alone(left_alone):
    model = small_runs.model()
    model.init_from_file(left_alone.output_dir + "/model.pkl.gz")
    np.testing.assert_equal(*jax.device_get((model.named_state(), left_alone.model.named_state())))
    stored = safetensors.numpy.load_file(
        f"{left_alone.output_dir}/checkpoints/step_00000015/weights.safetensors"
    )
    np.testing.assert_array_equal(stored["dense_0/kernel"], model.named_weights()["dense_0/kernel"])
    np.testing.assert_array_equal(stored["dense_0/kernel"], arrays(left_alone)["dense_0/kernel"])
    with pytest.raises(CheckpointError, match=r"built in Python.*model=\.\.\."):
        laminax.load(left_alone.output_dir)


def test_a_model_that_does_not_fit_is_refused_by_weight(left_alone):
    with pytest.raises(
        CheckpointError, match=r"misshapen: dense_0/kernel is \[16, 8\], but the model needs \[4, 8\]"
    ):
        small_runs.loop(left_alone.output_dir, layer=small_runs.model(width=4))


def test_another_optimizer_keeps_the_weights_and_says_so(left_alone, caplog):
    loop = small_runs.loop(left_alone.output_dir, optimizer=optimizers.Lion())
    np.testing.assert_equal(arrays(loop), arrays(left_alone))
    assert "slots start afresh" in caplog.text
    assert int(loop.state.tasks[0].n_updates) == 0


def test_a_full_disk_is_reported_and_leaves_the_last_checkpoint(tmp_path, monkeypatch):
    loop = small_runs.loop(tmp_path)
    loop.run(2)

    def full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "sync_log", lambda self: None)
        patch.setattr(os, "fsync", full)
        with pytest.raises(CheckpointError, match="No space left"):
            loop.run(2)
    assert CheckpointStore(tmp_path).latest().step == 2
    loop.run(0)  # With room again, the steps that are still in memory are saved.
    assert CheckpointStore(tmp_path).latest().step == 4


def test_a_newer_format_is_refused_by_name(tmp_path):
    small_runs.loop(tmp_path, eval_tasks=None).run(1)
    manifest = tmp_path / "checkpoints/step_00000001/checkpoint.json"
    # With the old checksum, another version would be damage.
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99, "checksum": 0}))
    with pytest.raises(CheckpointError, match="format version 99"):
        small_runs.loop(tmp_path)
    assert manifest.exists()


def test_a_second_process_is_refused(tmp_path):
    hold = "import filelock, sys\nwith filelock.FileLock(sys.argv[1]): print(flush=True); input()"
    command = [sys.executable, "-c", hold, str(tmp_path / ".lock")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(CheckpointError, match="Another process is training"):
            small_runs.loop(tmp_path)
        other.communicate(b"\n")


def test_a_loop_that_has_been_overtaken_does_not_overwrite_the_run(tmp_path):
    stale = small_runs.loop(tmp_path, stream=itertools.islice(small_runs.batches(), 9))
    small_runs.loop(tmp_path, eval_tasks=None).run(2)
    with pytest.raises(CheckpointError, match="has moved on to step 2"):
        stale.run(1)
    assert [line["step"] for line in stale.folder.lines()] == [1]


def test_a_step_that_fails_gives_its_batch_back(tmp_path):
    def failing(step):
        return 0.02 / (step != 5)

    (whole := small_runs.loop(None, schedule=lambda step: 0.02)).run(8)
    with pytest.raises(ZeroDivisionError):
        (stopped := small_runs.loop(tmp_path, schedule=failing)).run(8)
    resumed = small_runs.loop(shutil.copytree(tmp_path, tmp_path / "copy"), schedule=lambda step: 0.02)
    stopped.tasks[0].lr_schedule = resumed.tasks[0].lr_schedule
    for loop in (stopped, resumed):
        loop.run(4)
        np.testing.assert_equal(arrays(loop), arrays(whole))


def test_an_evaluation_that_an_error_came_before_is_made_up_for(left_alone, tmp_path):
    class Offline(callbacks.TrainingStepCallback):
        def on_log(self, step, split, values):
            if step == 10:
                raise ConnectionError

    with pytest.raises(ConnectionError):
        full_loop(tmp_path, [Offline]).run(15)
    assert_ends_as(left_alone, full_loop(tmp_path))


def test_the_users_notes_in_the_log_and_in_a_checkpoint_stay(tmp_path):
    small_runs.loop(tmp_path).run(5)
    (note := tmp_path / "checkpoints/step_00000005/notes.txt").write_text("good")
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write("# lowered the rate\n")
    small_runs.loop(tmp_path, n_checkpoints_to_keep=1).run(10)
    assert note.exists() and "# lowered the rate\n" in (tmp_path / "metrics.jsonl").read_text()


def test_an_empty_folder_in_a_renamed_runs_place_is_not_its_own(tmp_path):
    (loop := small_runs.loop(tmp_path / "run")).run(2)
    (tmp_path / "run").rename(tmp_path / "moved")
    (tmp_path / "run").mkdir()
    with pytest.raises(CheckpointError, match="was moved or deleted"):
        loop.run(2)
