"""Sweeps, the table of runs, and learning rates that a schedule would ignore."""

import json

import numpy as np
import pytest

from laminax import config, data, lr, optimizers, pipelines
from laminax import layers as tl
from laminax.checkpoints import Checkpoint, CheckpointStore
from laminax.runs.folder import RunFolder
from laminax.runs.run import Run
from laminax.supervised import train
from laminax.supervised.training import TrainTask
from tests.processes import sets

BATCH = np.ones((2, 1), np.float32), np.full((2, 1), 3, np.float32), np.ones((2, 1), np.float32)
LINE = """
train.model = @Dense
Dense.n_units = 1
train.inputs = @line_inputs
train.loss_fn = @L2Loss
train.optimizer = @SGD
train.steps = 3
train.eval_steps = 1
"""
CONSTANT = "train.lr_schedule_fn=None"
SCHEDULED = "train.lr_schedule_fn=@warmup", "warmup.n_warmup_steps=1", "warmup.max_value=0.1"


@config.configurable
def line_inputs():
    return data.Inputs(lambda _: [BATCH] * 100)


@pytest.fixture
def sweep(tmp_path, laminax):
    (tmp_path / "line.gin").write_text(LINE)

    def run(choices, *bindings, status=0):
        flags = [word for choice in choices for word in ("--sweep", choice)]
        arguments = tmp_path / "line.gin", "--output-dir", tmp_path / "out", *sets(*bindings), *flags
        return laminax("train", *arguments, status=status)

    return run


def rates(folder):
    return [line["learning_rate"] for line in Run(folder).folder.lines() if line["split"] == "train"]


def test_each_combination_has_its_own_folder_and_resumes_there(sweep, tmp_path):
    choices = ["train.random_seed=[1, 2]", "SGD.learning_rate = [1e-1, 2e-1]"]
    table = sweep(choices, CONSTANT).partition("\nrun ")[2].partition("Run 1")[0]
    names = [f"SGD.learning_rate={rate},train.random_seed={seed}" for rate in (0.1, 0.2) for seed in (1, 2)]
    assert sorted(it.name for it in (tmp_path / "out").iterdir()) == [*names, "comparison.csv"]
    assert [rates(tmp_path / "out" / name)[0] for name in names] == [0.1, 0.1, 0.2, 0.2]

    again = sweep(choices[::-1], CONSTANT)
    assert again.count("already at step 3") == 4
    assert table in again
    sweep(["SGD.learning_rate=[0.1, 0.3]", "train.random_seed=[1]"], CONSTANT, "train.steps=5")
    assert [row["step"] for row in pipelines.compare([tmp_path / "out"]).rows] == [5, 3, 3, 3, 5]


def test_references_macros_and_steps_can_be_swept(sweep, tmp_path):
    (tmp_path / "line.gin").write_text(f"{LINE}N = 5\ntrain.eval_steps = %N\n")
    sweep(["train.optimizer=[@SGD, @Adam]", "N=[1]", "train.steps=[2]"])
    rows = pipelines.compare([tmp_path / "out"]).rows
    assert [(row["train.optimizer"], row["step"]) for row in rows] == [("@Adam", 2), ("@SGD", 2)]
    assert list(rows[0]) == ["run", "train.optimizer", "step", "best_loss", "last_loss"]


def test_values_that_are_no_file_names_get_folders_of_their_own(sweep, tmp_path):
    sweep(["Dense.name=['a:b', 'a?b', '%s']" % ("x" * 300)], "train.steps=1")
    assert {row["Dense.name"] for row in pipelines.compare([tmp_path / "out"]).rows} == {
        "a:b",
        "a?b",
        "x" * 300,
    }


@pytest.mark.parametrize(
    ("choices", "bindings", "message"),
    [
        (["SGD.learning_rate=[0.1, 0.2]"], [], "because train.lr_schedule_fn (by default @multifactor) sets"),
        (["SGD.learning_rate=[0.1, 0.2]"], SCHEDULED, "Set warmup.max_value instead"),
        (["RATE=[0.1, 0.2]"], ["RATE=1", "SGD.learning_rate=%RATE"], "RATE is both swept and given again"),
        (["Adam.learning_rate=[0.1, 0.2]"], [CONSTANT], "Sweeping Adam.learning_rate would give identical"),
        (["warmup.max_value=[0.1, 0.2]"], [], "Nothing that the run calls takes it"),
        (["EPOCHS=[1, 2]"], [], "Sweeping EPOCHS would give identical runs"),
        (["train.optimizer=[@Adam, @SGD]", "Adam.b1=[0.5, 0.6]"], [], "Sweeping Adam.b1 would"),
        (["SGD.learning_rate=[0.1, -1]"], [CONSTANT], "With SGD.learning_rate=-1: SGD needs"),
        (["train.steps=[1, 2.5]"], [], "With train.steps=2.5"),
        (["SGD.learning_rate=[0.1, 1e-1]"], [CONSTANT], "has a value twice"),
        (["SGD.learning_rate=0.1"], [], "one binding to a list of values"),
        (["SGD.learning_rate=[]"], [], "one binding to a list of values"),
        (["SGD.learning_rat=[1, 2]"], [], 'Did you mean "learning_rate"?'),
        (["Dense.n_units=[1]", "layers.Dense.n_units=[2]"], [], "Give it once"),
    ],
)
def test_a_sweep_that_cannot_work_is_refused_before_any_run(choices, bindings, message, sweep, tmp_path):
    assert message in sweep(choices, *bindings, status=1)
    assert not (tmp_path / "out").exists()


def test_a_macro_for_the_rate_is_swept_only_if_the_schedule_reads_it_too(sweep, tmp_path):
    (tmp_path / "line.gin").write_text(f"{LINE}RATE = 0.5\nSGD.learning_rate = %RATE\n")
    assert "Sweeping RATE would give identical runs" in sweep(["RATE=[0.1, 0.2]"], status=1)
    sweep(["RATE=[0.2]"], *SCHEDULED, "warmup.max_value=%RATE")
    assert rates(tmp_path / "out/RATE=0.2") == [0.1, 0.2]


def test_a_sweep_of_an_agents_overridden_rate_is_refused(tmp_path, laminax):
    arguments = "--sweep", "Adam.learning_rate=[0.1, 0.2]", "--output-dir", tmp_path / "out"
    printed = laminax("train", "ppo_cartpole_jax", *arguments, status=1)
    assert "PPO.lr_schedule_fn sets the rate. Set warmup_and_linear_decay.max_value instead" in printed


def test_a_run_that_diverges_stops_no_other_and_fails_the_command(sweep, tmp_path):
    printed = sweep(["SGD.learning_rate=[1e30, 0.1]"], CONSTANT, "train.steps=20", status=1)
    assert "These runs did not finish: SGD.learning_rate=1e+30." in printed
    header, diverged, finished = (tmp_path / "out/comparison.csv").read_text().splitlines()
    assert header.endswith(",error")
    assert "the loss is inf" in diverged
    assert finished.startswith("SGD.learning_rate=0.1,0.1,20,")


def test_runs_that_turn_out_identical_are_named(sweep):
    printed = sweep(["multifactor.decay_factor=[0.1, 0.2]"])  # Its default factors do not read this one.
    assert "decay_factor=0.1 and multifactor.decay_factor=0.2 logged the same losses" in printed


def test_a_runs_folder_is_not_a_sweeps(sweep):
    sweep([])
    assert "holds a run. Give the sweep a folder" in sweep(["Dense.n_units=[1]"], status=1)


def write_run(folder, config_text, *evaluations):
    (store := CheckpointStore(folder)).save(Checkpoint(len(evaluations), {}))
    store.wait()
    if config_text:
        RunFolder(folder).write_text(RunFolder.CONFIG, config_text)
    for step, values in enumerate(evaluations, start=1):
        RunFolder(folder).log(step, "eval", values)


def test_compare_shows_the_bindings_that_differ_and_the_best_and_last_metrics(tmp_path, laminax):
    same = "N = 4\nlaminax.supervised.trainer_lib.train.checkpoint_highest = 'wins'\n"
    scores = [
        {"loss": loss, "accuracy": accuracy, "wins": wins, "other": 1}
        for loss, accuracy, wins in [(0.5, 0.25, 7), (0.125, 0.75, 9), (np.nan, 0.5, 8)]
    ]
    write_run(tmp_path / "a", same + "laminax.optimizers.Adam.b1 = 0.9\nmine.f.text = '=1+1'\n", *scores)
    write_run(tmp_path / "b", same + "laminax.optimizers.Adam.b1 = 0.8\nmine.f.text = 'x'\n", scores[0])
    write_run(tmp_path / "from_python", None, {"CrossEntropyLoss": 2.0})
    printed = laminax("compare", *sorted(tmp_path.iterdir()), "--output", tmp_path / "table.jsonl")
    first, second, third = map(json.loads, (tmp_path / "table.jsonl").read_text().splitlines())
    assert first == {
        **{"run": "a", "Adam.b1": 0.9, "mine.f.text": "=1+1", "step": 3},
        **{"best_loss": 0.125, "last_loss": None, "best_accuracy": 0.75, "last_accuracy": 0.5},
        **{"best_wins": 9, "last_wins": 8, "last_other": 1},
    }
    assert (second["Adam.b1"], third["Adam.b1"], third["best_CrossEntropyLoss"]) == (0.8, None, 2.0)
    assert " ".join(printed.splitlines()[2].split()) == "b 0.8 x 1 0.5 0.5 0.25 0.25 7 7 1"

    laminax("compare", tmp_path, "--output", tmp_path / "table.csv")
    assert "\na,0.9,'=1+1,3," in (tmp_path / "table.csv").read_text()
    assert "absent does not exist" in laminax("compare", tmp_path / "absent", status=1)


@pytest.mark.parametrize(
    ("bindings", "n_warnings", "expected"),
    [
        (SCHEDULED, 0, [0.05, 0.1]),
        ((*SCHEDULED, "SGD.learning_rate=0.2"), 2, [0.05, 0.1]),
        ((*SCHEDULED, "SGD.learning_rate=0.01"), 2, [0.05, 0.1]),  # Its default, but the user gave it.
        ((*SCHEDULED[:2], "SGD.learning_rate=0.2"), 0, [0.1, 0.2]),
        (
            (
                "train.lr_schedule_fn=@a/ReduceOnPlateau",
                "a/ReduceOnPlateau.initial_value=0.1",
                "SGD.learning_rate=0.2",
            ),
            2,
            [0.1, 0.1],
        ),
        (("train.lr_schedule_fn=@ReduceOnPlateau", "SGD.learning_rate=0.2"), 0, [0.2, 0.2]),
        ((CONSTANT, "SGD.learning_rate=0.2"), 0, [0.2, 0.2]),
    ],
)
def test_a_rate_is_used_or_is_said_to_be_ignored_before_and_after_training(
    bindings, n_warnings, expected, sweep, tmp_path
):
    assert sweep([], *bindings).count("WARNING: SGD.learning_rate has no effect") == n_warnings
    assert rates(tmp_path / "out") == pytest.approx(expected)


def test_a_default_rate_in_a_config_is_not_taken_for_an_earlier_override(tmp_path, caplog):
    (tmp_path / "line.gin").write_text(f"{LINE}SGD.learning_rate = 0.01\n")
    config.parse(None, "SGD.learning_rate = 0.5")
    config.parse(tmp_path / "line.gin", "train.steps = 0")
    train(tmp_path / "run")
    assert not caplog.text


def test_a_rate_given_in_python_that_a_schedule_overrides_is_reported(tmp_path, caplog):
    TrainTask([BATCH], tl.L2Loss(), optimizers.Adam(0.5))
    TrainTask([BATCH], tl.L2Loss(), optimizers.Adam(), lr.constant(0.1))
    assert not caplog.text
    TrainTask([BATCH], tl.L2Loss(), optimizers.Adam(0.5), lr.constant(0.1))
    assert "Adam's learning_rate has no effect, because the task's lr_schedule" in caplog.text
    train(tmp_path, tl.Dense(1), tl.L2Loss(), line_inputs(), optimizers.SGD(0.5), steps=0)
    assert "SGD.learning_rate has no effect, because train.lr_schedule_fn" in caplog.text


def test_a_run_that_diverges_just_before_its_end_fails_too(sweep):
    assert "did not finish" in sweep(["SGD.learning_rate=[1e30]"], CONSTANT, "train.steps=3", status=1)
