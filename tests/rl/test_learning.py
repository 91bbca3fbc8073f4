"""The shipped configs solve Gymnasium's own tasks. Run with `-s` to see each seed's figure."""

import pytest

from laminax import config
from laminax.supervised import runs, train

pytestmark = pytest.mark.slow


def final_return(folder, name, seed, most_steps, bindings=()):
    """That of the policy that a run leaves, its best if it ranks them, over episodes that it never played."""
    with config.isolated():
        config.parse(name, [f"train.random_seed = {seed}", "Agent.progress = False", *bindings])
        agent = train(folder / str(seed))
        if config.bindings.value("train.checkpoint_highest"):
            print(f"{name} evaluated {[it for _, it in agent.history.get('eval', 'metrics/return')]}")
            runs.load(agent.output_dir, agent.model, step="best")
        value = agent.evaluate(n_episodes=20, seed=1000)["return"]
    print(f"{name} {' '.join(bindings)} seed {seed}: {value:.4g} within {agent.step} steps", flush=True)
    assert agent.step <= most_steps
    return value


@pytest.mark.parametrize(
    ("name", "goal", "most_steps"),
    [
        ("ppo_cartpole", 475, 100_000),
        ("ppo_pendulum", -250, 200_000),
        ("a2c_cartpole", 400, 200_000),
        ("dqn_cartpole", 400, 100_000),
    ],
)
def test_a_config_reaches_its_goal_on_four_seeds_of_five(tmp_path, name, goal, most_steps):
    assert sum(final_return(tmp_path, name, seed, most_steps) >= goal for seed in range(5)) >= 4


# A random policy gets about -500 and 0.01. The goals are Gymnasium's threshold, and most of the best 0.74.
@pytest.mark.parametrize(("task", "goal"), [("Acrobot-v1", -100), ("FrozenLake-v1", 0.5)])
def test_the_ppo_config_learns_another_task_unchanged(tmp_path, task, goal):
    assert final_return(tmp_path, "ppo_cartpole", 0, 100_000, [f'make_env.name = "{task}"']) >= goal


def test_ppo_solves_the_jax_cartpole(tmp_path):
    assert final_return(tmp_path, "ppo_cartpole_jax", 0, 100_000) >= 475
