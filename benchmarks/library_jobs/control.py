"""Reinforcement learning with Stable-Baselines3.

Each agent plays in the set-up and only learns in the steps, since in play one other action changes all that follows.
"""

from collections.abc import Callable
from typing import Any

import torch
from stable_baselines3 import PPO, SAC

from library_jobs.training import Job, Training


def learning(agent: Any, update: Callable[[], None], loss: str) -> Training:
    def step() -> float:
        update()
        return float(agent.logger.name_to_value[loss])

    return Training(list(agent.policy.parameters()), step)


def ppo(dtype: torch.dtype) -> Training:
    agent = PPO("MlpPolicy", "CartPole-v1", n_steps=256, n_epochs=1, ent_coef=0.01, seed=0, device="cpu")
    agent.learn(256)
    return learning(agent, agent.train, "train/loss")


def sac(dtype: torch.dtype) -> Training:
    agent = SAC("MlpPolicy", "Pendulum-v1", buffer_size=1000, learning_starts=1000, seed=0, device="cpu")
    agent.learn(1000)
    return learning(agent, lambda: agent.train(gradient_steps=1, batch_size=256), "train/actor_loss")


JOBS = [Job("Stable-Baselines3: PPO", ppo, has_truth=False), Job("Stable-Baselines3: SAC", sac, has_truth=False)]
