"""Teaches a small network to imitate a trained agent, by DAgger (Ross et al. 2011).

python examples/dagger.py --expert-steps 20000 --rounds 5

A student that only watches never sees the states that its own mistakes lead to. So here the student
drives, the expert says what it would have done at each step, and the student learns from all such advice.
"""

import argparse

import jax
import numpy as np

from laminax import layers as tl
from laminax import models, optimizers, rl, shapes
from laminax.supervised import Loop, TrainTask

N_ENVS, ROLLOUT_LENGTH, BATCH_SIZE, UPDATES_A_ROUND = 8, 128, 128, 300


def dagger(expert, env, n_rounds):
    """Yields the student's mean return before the first round, and after each."""
    envs, distribution = rl.make_env(env, N_ENVS), expert.distribution
    model = models.MLP((32, distribution.n_inputs), tl.Tanh)
    student, generator = rl.Actor(model, distribution), np.random.default_rng(0)
    seen = envs.observation_signature
    observations, advice = np.zeros((0, *seen.shape), seen.dtype), np.zeros(0, np.int32)

    def batches():
        while True:
            rows = generator.integers(len(advice), size=BATCH_SIZE)
            yield observations[rows], advice[rows]

    model.init(shapes.ShapeDtype((N_ENVS, *seen.shape), seen.dtype), jax.random.PRNGKey(0))
    yield student.play(envs)[0].mean()

    loop = None
    for number in range(1, n_rounds + 1):
        noise = generator.gumbel(size=(N_ENVS, ROLLOUT_LENGTH, distribution.n_inputs)).astype(np.float32)
        _, rollout = student.rollout(envs, envs.reset(number * N_ENVS), noise)
        visited = np.reshape(np.asarray(rollout.observations), (-1, *seen.shape))
        observations = np.concatenate([observations, visited])
        advice = np.concatenate([advice, expert.best_actions(visited)])

        if loop is None:  # A task looks at its first batch, so it waits for the first advice.
            task = TrainTask(batches(), tl.CategoryCrossEntropy(), optimizers.Adam(0.01))
            loop = Loop(model, task, progress=False)
        loop.run(UPDATES_A_ROUND)
        yield student.play(envs)[0].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--env", default="CartPole-v1", help="a Gymnasium task with discrete actions")
    parser.add_argument("--expert-steps", type=int, default=20_000)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    expert = rl.PPO(arguments.env, reward_scale=0.1, progress=False)
    expert.run(arguments.expert_steps)
    print(f"expert's return: {expert.evaluate()['return']:.1f}")
    for number, value in enumerate(dagger(expert.actor, arguments.env, arguments.rounds)):
        print(f"student's return after round {number}: {value:.1f}")


if __name__ == "__main__":
    main()
