"""Small environments for the lessons. Use one as `--env-id lesson_envs:Comet-v0`."""

import gymnasium as gym

gym.register("Comet-v0", "lesson_envs.comet:Comet", max_episode_steps=10)
