"""Make an environment, and give it the plain form that the algorithms count on."""

from __future__ import annotations

from typing import Any

import gymnasium as gym
import numpy as np

from tools.cells.opening import Stop, finite

ENV_ID: str = "CartPole-v1"
ENV_KWARGS: dict[str, Any] = {}
MAX_EPISODE_STEPS: int = 1_000


# %% shared="plain environment"
def _make(task: Any, **options: Any) -> gym.Env[Any, Any]:
    try:
        return gym.make(task, **options)
    except (gym.error.Error, ImportError, TypeError) as error:
        misuse = "unexpected keyword", "__init__() missing", "gymnasium.Env"
        if isinstance(error, TypeError) and not any(words in str(error) for words in misuse):
            raise  # a bug in the environment, so its author needs the traceback
        raise Stop(f"Cannot make {ENV_ID}: {error}") from error


def _numbers(space: gym.Space[Any], seen: Any) -> Any:
    """Lay an observation out as one new row. Gymnasium would round it to the declared type."""
    if isinstance(space, (gym.spaces.Box, gym.spaces.MultiBinary)):
        return np.array(seen, np.float32).ravel()
    if isinstance(space, (gym.spaces.Dict, gym.spaces.Tuple)):
        keys: Any = space.keys() if isinstance(space, gym.spaces.Dict) else range(len(space))
        return np.concatenate([_numbers(space[key], seen[key]) for key in keys])
    return np.array(gym.spaces.flatten(space, seen), np.float32)


class _Plain(gym.Wrapper[Any, Any, Any, Any]):
    """Flat observations (or else pictures), one number as a reward, and an end to each episode."""

    def __init__(self, env: gym.Env[Any, Any], pictures: bool = False) -> None:
        super().__init__(env)
        self.seen, self.pictures, self.steps = env.observation_space, pictures, 0
        self.limit = np.inf if env.spec and env.spec.max_episode_steps else MAX_EPISODE_STEPS
        parts = self.seen if isinstance(self.seen, gym.spaces.Dict) else {"this one": self.seen}
        size, cure = 0, "Drop it with gym.wrappers.FilterObservation or TransformObservation."
        for name, part in parts.items():
            try:
                size += gym.spaces.flatdim(part)
            except (ValueError, NotImplementedError):
                env.close()
                raise Stop(f"Observations need a fixed size, not {name}: {part}. {cure}") from None
        self.observation_space = self.seen if pictures else gym.spaces.Box(-np.inf, np.inf, (size,))

    def observe(self, seen: Any) -> Any:
        return seen if self.pictures else finite("an observation", _numbers(self.seen, seen))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        seen, info = self.env.reset(seed=seed, options=options)
        self.steps = 0
        return self.observe(seen), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        seen, reward, terminated, truncated, info = self.env.step(action)
        self.steps += 1
        if self.steps >= self.limit:
            if not (terminated or truncated):
                info = {**info, "cut_by_the_lesson": True}
            truncated = True
        if not (isinstance(reward, float) and abs(reward) < np.inf):
            reward = finite("a reward", float(np.asarray(reward).item()))
        return self.observe(seen), float(reward), bool(terminated), bool(truncated), info


# %% shared="discrete actions"
def _count_from_zero(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """Number the actions 0, 1, 2 and so on, wherever the environment starts them."""
    actions = env.action_space
    if not isinstance(actions, gym.spaces.Discrete):
        real = isinstance(actions, gym.spaces.Box) and np.issubdtype(actions.dtype, np.floating)
        other = "ddpg_pendulum.py" if real else "advanced/ppo_inventory.py"
        env.close()
        raise Stop(f"This lesson needs Discrete actions, not {actions}. Use {other}.")
    first, from_zero = int(actions.start), gym.spaces.Discrete(int(actions.n))
    return gym.wrappers.TransformAction(env, lambda action: first + int(action), from_zero)


# %% shared="box actions"
def _take_flat_actions(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """Take each action as a flat vector, and give it the environment's own shape."""
    actions = env.action_space
    if not isinstance(actions, gym.spaces.Box) or not np.issubdtype(actions.dtype, np.floating):
        discrete = isinstance(actions, gym.spaces.Discrete)
        other = "dqn_cartpole.py" if discrete else "advanced/ppo_inventory.py"
        env.close()
        raise Stop(f"This lesson needs a Box of real actions, not {actions}. Use {other}.")
    if not float(np.abs([actions.low, actions.high]).max()) < 1e30:  # float32's limit is no bound
        env.close()
        raise Stop(f"Actions need real bounds, unlike {actions}. Set low and high.")

    def unflatten(action: np.ndarray) -> np.ndarray:
        # Clip last, since rounding can carry an action a hair past its bound.
        return action.reshape(actions.shape).astype(actions.dtype).clip(actions.low, actions.high)

    return gym.wrappers.TransformAction(env, unflatten, gym.spaces.flatten_space(actions))


# %% shared="action range"
def action_range(env: gym.Env[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the radius of each action's range."""
    assert isinstance(env.action_space, gym.spaces.Box)
    low, high = env.action_space.low.astype(float), env.action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


# %% shared="make_env for discrete actions"
def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, actions counted from 0 and a time limit."""
    return _Plain(_count_from_zero(_make(ENV_ID, **ENV_KWARGS | options)))
