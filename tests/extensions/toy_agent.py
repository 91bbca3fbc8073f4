"""An agent from outside the package: REINFORCE, with the mean return as its baseline (Williams 1992)."""

import jax.numpy as jnp

import laminax
from laminax import layers as tl
from laminax import models, optimizers, rl


@laminax.configurable
class Reinforce(rl.Agent):
    def __init__(self, gamma=0.99, **settings):
        super().__init__(rl.JaxCartPole, 32, 200, **settings)
        self.gamma, distribution = gamma, rl.create_distribution(self.envs.action_space)
        loss = tl.Fn(
            "Loss", lambda logits, actions, gains: -(distribution.log_prob(logits, actions) * gains).mean()
        )
        self.build(
            models.Policy(distribution, head_init_range=0.01), distribution, loss, optimizers.Adam(0.1)
        )

    def learn(self, state, memory, rollout, iteration):
        returns = rl.advantages.discounted_returns(rollout.rewards, jnp.where(rollout.ends, 0, self.gamma))
        tl.log_value("baseline", returns)
        gains = returns - returns.mean(axis=0)
        batch = rollout.observations.reshape(-1, 4), rollout.actions.ravel(), gains.ravel()
        return self.update(state, iteration, 1, lambda index, state: batch), memory
