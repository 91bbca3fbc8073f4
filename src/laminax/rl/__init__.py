"""Reinforcement learning: environments, distributions, estimators, objectives and agents."""

from laminax.rl import advantages, distributions, rl_layers
from laminax.rl.a2c import A2C, A2CJointLoss
from laminax.rl.actor import Actor
from laminax.rl.agent import Agent
from laminax.rl.cartpole import JaxCartPole
from laminax.rl.distributions import Categorical, Distribution, Gaussian, LogLoss, create_distribution
from laminax.rl.dqn import DQN, QLoss
from laminax.rl.environments import make_env
from laminax.rl.jax_envs import JaxEnv
from laminax.rl.normalization import RunningNorm
from laminax.rl.ppo import PPO, PPOJointLoss
from laminax.rl.rollouts import Environments, Rollout
from laminax.rl.spaces import Box, Discrete

__all__ = [
    "A2C",
    "DQN",
    "PPO",
    "A2CJointLoss",
    "Actor",
    "Agent",
    "Box",
    "Categorical",
    "Discrete",
    "Distribution",
    "Environments",
    "Gaussian",
    "JaxCartPole",
    "JaxEnv",
    "LogLoss",
    "PPOJointLoss",
    "QLoss",
    "Rollout",
    "RunningNorm",
    "advantages",
    "create_distribution",
    "distributions",
    "make_env",
    "rl_layers",
]
