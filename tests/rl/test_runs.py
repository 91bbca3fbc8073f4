"""Agents as runs: trained from a config, killed, resumed, replayed, and spread over devices."""

import shutil

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import laminax
from laminax import config, rl, trees
from laminax.checkpoints import CheckpointStore
from laminax.errors import CheckpointError, ConfigError
from laminax.pipelines import agents, training
from laminax.runs.folder import RunFolder
from laminax.runs.run import Run
from laminax.supervised import train
from tests.processes import output_of, sets, started, wait_until

SMALL_DQN = [
    "DQN.hidden_sizes = (4,)",
    "DQN.n_updates = 2",
    "DQN.replay_size = 600",
    "DQN.n_steps_before_learning = 1",
    "DQN.n_eval_episodes = 2",
    "train.eval_frequency = 512",
]


def assert_resumes_from_its_checkpoint(run):
    saved = Run.open(run).read()
    with config.isolated():
        config.parse(run / "config.gin")
        agent = rl.DQN(output_dir=run, progress=False)
    held = agent.state.non_weight_arrays() | trees.named_leaves({"memory": agent.memory})
    jax.tree.map(assert_array_equal, (agent.state.weights, held), (saved.weights, saved.state))
    assert agent.step == saved.step == held["model/observations/count"]
    assert (
        held["memory/replay/size"]
        == held["memory/replay/rows/rewards"].astype(bool).sum()
        == min(saved.step, 600)
    )
    assert all(np.any(array) for name, array in held.items() if "/slots/" in name)
    return agent


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first_home")
    with config.isolated():
        training.configure("dqn_cartpole", overrides=[*SMALL_DQN, "train.steps = 512"])
        train(folder)
    return folder


def test_a_run_resumes_with_its_weights_slots_normaliser_and_replay(run):
    assert assert_resumes_from_its_checkpoint(run).step == 512


def test_a_replay_gives_the_last_eval_line_and_a_film_of_an_episode(run, tmp_path):
    logged = RunFolder(run).lines()[-1]
    assert Run.open(run).record.is_agent
    values = agents.evaluate(run, gif=tmp_path / "films" / "cart.gif")
    assert values == {"return": logged["return"], "episode_length": logged["return"]}
    with Image.open(tmp_path / "films" / "cart.gif") as film:
        assert film.size == (600, 400)
        assert 1 < film.n_frames <= 2 * values["episode_length"]


def test_a_moved_run_opens_plays_and_resumes_with_no_false_warning(run, tmp_path, caplog):
    moved = shutil.copytree(run, tmp_path / "moved")
    assert not [it for it in moved.rglob("*") if it.is_file() and run.name.encode() in it.read_bytes()]
    hidden = run.rename(tmp_path / "hidden")
    try:
        jax.tree.map(assert_array_equal, laminax.load(moved).named_weights(), Run.open(hidden).read().weights)
        assert agents.evaluate(moved)["return"] == RunFolder(hidden).lines()[-1]["return"]
        training.configure(moved / "config.gin", overrides=["train.steps = 640"])
        train(moved)
        assert not run.exists()
    finally:
        hidden.rename(run)
    assert Run.open(moved).read().state["memory/replay/cursor"] == 640 - 600
    assert caplog.messages == [f"Resuming {moved} from step 512."]


def test_a_learning_rate_that_the_schedule_overrides_is_reported(caplog):
    config.parse("dqn_cartpole", [*SMALL_DQN, "Adam.learning_rate = 0.5"])
    rl.DQN()
    assert "learning_rate has no effect, because DQN.lr_schedule_fn" in caplog.text


def test_a_checkpoint_holds_the_names_of_format_1(run):
    saved = Run.open(run).read()
    fields = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"
    assert {name for name in saved.state if name.startswith(("memory/", "model/"))} == {
        *(f"memory/replay/rows/{it}" for it in fields),
        *(f"memory/replay/{it}" for it in ("size", "cursor")),
        *(f"memory/target_weights/{it}" for it in saved.weights),
        *(f"model/observations/{it}" for it in ("mean", "variance", "count")),
    }
    assert saved.extras.keys() >= {"input_signature", "tasks", "open_returns"}
    assert list(trees.named_leaves(rl.make_env(rl.JaxCartPole).reset(0))) == ["states", "ages", "keys"]


def test_a_loaded_model_normalises_raw_observations(run):
    saved, x = Run.open(run).read(), np.array([[0.0, 0.5, 0.1, -0.5]], np.float32)
    hidden = (x - saved.state["model/observations/mean"]) / saved.state["model/observations/variance"] ** 0.5
    hidden = np.maximum(hidden @ saved.weights["body/dense_0/kernel"] + saved.weights["body/dense_0/bias"], 0)
    expected = hidden @ saved.weights["head/kernel"] + saved.weights["head/bias"]
    assert_allclose(jax.jit(laminax.load(run))(x), expected, atol=1e-5)


def test_a_folder_with_no_agent_is_refused(run, tmp_path):
    with pytest.raises(CheckpointError, match="has no checkpoint"):
        agents.evaluate(tmp_path)
    with pytest.raises(ConfigError, match="did not train an agent"):
        agents.evaluate(run, overrides=["train.agent = None"])


@pytest.mark.parametrize(
    ("name", "task", "n_inputs", "n_outputs"),
    [("ppo_cartpole", '"Acrobot-v1"', 6, 3), ("ppo_pendulum", None, 3, 2), ("ppo_cartpole_jax", None, 4, 2)],
)
def test_a_config_takes_its_sizes_from_the_task(name, task, n_inputs, n_outputs):
    config.parse(name, ["PPO.hidden_sizes = ()", *([f"make_env.name = {task}"] if task else [])])
    assert rl.PPO().model.named_weights()["policy/head/kernel"].shape == (n_inputs, n_outputs)


@pytest.mark.slow
def test_a_killed_run_resumes_and_goes_on(tmp_path):
    command = "train", "dqn_cartpole", "--output-dir", tmp_path, *sets(*SMALL_DQN, "train.steps = 10000000")
    with started("laminax", *command) as process:
        wait_until(lambda: max(CheckpointStore(tmp_path).steps(), default=0) >= 1024, process)
        process.kill()
        process.wait()
    agent = assert_resumes_from_its_checkpoint(tmp_path)
    killed_at = agent.step
    agent.run(512)
    assert Run.open(tmp_path).read().state["tasks/0/n_updates"] == 2 * (killed_at + 512) / (8 * 16)


@pytest.mark.slow
def test_a_jax_environment_trains_alike_on_one_device_and_on_four(tmp_path):
    small = sets(
        "PPO.hidden_sizes = (4,)", "PPO.n_epochs = 1", "PPO.n_eval_episodes = 1", "train.steps = 2048"
    )
    for n_devices in (1, 4):
        command = "train", "ppo_cartpole_jax", "--output-dir", tmp_path / str(n_devices), *small
        with started(
            "laminax", *command, "--set", f"PPO.n_devices = {n_devices}", n_devices=n_devices
        ) as process:
            output_of(process)
    one, four = (Run.open(tmp_path / name).read() for name in "14")
    assert one.state["tasks/0/n_updates"] == 8
    jax.tree.map(
        lambda a, b: assert_allclose(a, b, atol=1e-4), (one.weights, one.state), (four.weights, four.state)
    )


def test_an_agent_is_evaluated_on_its_own_task_after_the_bindings_have_gone():
    with config.isolated():
        config.bind("make_env.options", {"max_episode_steps": 2})
        agent = rl.A2C(hidden_sizes=(), n_envs=1)
    assert agent.evaluate(n_episodes=33) == {"return": 2, "episode_length": 2}
