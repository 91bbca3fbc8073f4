"""PPO on CartPole against Stable-Baselines3, with equal networks, batch sizes and epochs.

python -m benchmarks.rl speed     environment steps a second, once compiled
python -m benchmarks.rl solve     seconds from starting Python to a solved task
"""

import argparse
import statistics
from collections.abc import Callable
from typing import Any

from benchmarks.harness import Contender, machine, race, report

TASK, GOAL, N_EPISODES = "CartPole-v1", 475, 10
N_ENVS, ROLLOUT_LENGTH = 8, 128
STRIDE = N_ENVS * ROLLOUT_LENGTH
LEARNING_RATE, MOST_GRADIENT = 1e-3, 0.5
STEPS_BETWEEN_EVALS, MOST_STEPS = 4 * STRIDE, 200_000

Learn = Callable[[int], Any]  # Takes so many more steps.
Evaluate = Callable[[], float]


def laminax_ppo(n_epochs: int, batch_size: int, seed: int, in_jax: bool = False) -> tuple[Learn, Evaluate]:
    import laminax

    laminax.tune_cpu()
    agent = laminax.rl.PPO(
        laminax.rl.JaxCartPole if in_jax else TASK,
        n_envs=N_ENVS,
        rollout_length=ROLLOUT_LENGTH,
        n_epochs=n_epochs,
        batch_size=batch_size,
        hidden_sizes=(64, 64),
        optimizer=laminax.optimizers.Adam(LEARNING_RATE, weight_decay_rate=0, clip_grad_norm=MOST_GRADIENT),
        random_seed=seed,
        progress=False,
    )
    return agent.run, lambda: agent.evaluate(N_EPISODES)["return"]


def baselines_ppo(
    n_epochs: int, batch_size: int, seed: int, n_threads: int, normalizes: bool
) -> tuple[Learn, Evaluate]:
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize, sync_envs_normalization

    def copies(n_envs: int, training: bool) -> Any:
        envs = make_vec_env(TASK, n_envs, seed)
        return VecNormalize(envs, training=training, norm_reward=False) if normalizes else envs

    torch.set_num_threads(n_threads)
    envs, eval_envs = copies(N_ENVS, training=True), copies(N_EPISODES, training=False)
    agent = PPO(
        "MlpPolicy",
        envs,
        learning_rate=LEARNING_RATE,
        n_steps=ROLLOUT_LENGTH,
        batch_size=batch_size,
        n_epochs=n_epochs,
        max_grad_norm=MOST_GRADIENT,
        policy_kwargs={"net_arch": {"pi": [64, 64], "vf": [64, 64]}},
        seed=seed,
        device="cpu",
    )

    def evaluate() -> float:
        if normalizes:
            sync_envs_normalization(envs, eval_envs)
        return evaluate_policy(agent, eval_envs, N_EPISODES)[0]

    return lambda n_steps: agent.learn(n_steps, reset_num_timesteps=False), evaluate


def job(library: str, solves: bool, **settings: Any) -> Callable[[], Any]:
    learn, evaluate = {"laminax": laminax_ppo, "baselines": baselines_ppo}[library](**settings)

    def iterate() -> int:
        n_iterations = 16 if library == "laminax" else 2  # About as long a call for each.
        learn(n_iterations * STRIDE)
        return n_iterations

    def solve() -> None:
        for _ in range(MOST_STEPS // STEPS_BETWEEN_EVALS):
            learn(STEPS_BETWEEN_EVALS)
            if evaluate() >= GOAL:
                return
        raise SystemExit(f"{library} did not reach {GOAL} in {MOST_STEPS} steps.")

    return solve if solves else iterate


def bare_environments() -> Callable[[], None]:
    import gymnasium
    import numpy as np

    envs = gymnasium.make_vec(TASK, N_ENVS, vectorization_mode="sync")
    envs.reset(seed=0)
    actions = np.random.default_rng(0).integers(0, 2, (ROLLOUT_LENGTH, N_ENVS))

    def step_through() -> None:
        for row in actions:
            envs.step(row)

    return step_through


def ours(**settings: Any) -> list[Contender]:
    return [
        Contender(name, job, {"library": "laminax", "in_jax": in_jax, **settings})
        for name, in_jax in (("laminax, Gymnasium", False), ("laminax, JAX", True))
    ]


def theirs(name: str, **settings: Any) -> Contender:
    return Contender(name, job, {"library": "baselines", **settings}, needs_torch=True)


def speed(n_epochs: int, batch_size: int) -> None:
    """laminax normalises its observations. The peer is spared that, and gets its best number of threads."""
    settings = {"solves": False, "n_epochs": n_epochs, "batch_size": batch_size, "seed": 0}
    peers = [theirs(f"SB3, {n} thread(s)", n_threads=n, normalizes=False, **settings) for n in (1, 2)]
    results = race([*ours(**settings), *peers, Contender("environments alone", bare_environments)], 5)
    for result in results[:2]:
        report(
            f"One iteration: {STRIDE} steps, {n_epochs} epochs, minibatches of {batch_size}",
            [result, *results[2:4]],
        )
    print()
    for result in results:
        print(f"  {result.name:26}{STRIDE / result.median:10,.0f} steps/s")


def solve(n_epochs: int, batch_size: int, n_seeds: int) -> None:
    seconds: dict[str, list[float]] = {}
    for seed in range(n_seeds):
        settings = {"solves": True, "n_epochs": n_epochs, "batch_size": batch_size, "seed": seed}
        for contender in (*ours(**settings), theirs("SB3", n_threads=1, normalizes=True, **settings)):
            (result,) = race([contender], n_rounds=-1)  # No rounds, not even one to warm up.
            seconds.setdefault(result.name, []).append(result.first_seconds)
    print(f"\nSeconds to a mean return of {GOAL}, with imports, compiling and evaluations")
    for name, times in seconds.items():
        print(f"  {name:26}{statistics.median(times):6.1f}  ({', '.join(f'{it:.1f}' for it in times)})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", nargs="?", choices=["speed", "solve"], help="by default, both")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print(machine())
    if arguments.what != "solve":
        speed(arguments.epochs, arguments.batch_size)
    if arguments.what != "speed":
        solve(arguments.epochs, arguments.batch_size, arguments.seeds)


if __name__ == "__main__":
    main()
