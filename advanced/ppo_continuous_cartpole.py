# %% [markdown]
"""
# Lesson 5. PPO: reuse your experience, but do not stray

A3C (lesson 3) takes one gradient step on a rollout and must then throw it away, because the
policy that played it is gone. Proximal policy optimisation, PPO, takes dozens. It gets away with
this by keeping the new policy *proximal*: close to the one that played.

The lesson also brings policy gradients to continuous actions. The pole is the same, but the agent
now chooses how hard to push. Discrete actions work too.

Paper: Schulman et al., "Proximal policy optimization algorithms" (2017).

    python ppo_continuous_cartpole.py                  # train, then plot; --help lists the flags
    python ppo_continuous_cartpole.py --objective kl   # the paper's other way of staying close

You should see the return climb from about 25 to 500 in under a minute.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.21,<2.23", "gymnasium>=1.4,<1.5", "numpy>=2.1,<3",
#     "matplotlib>=3.10,<4", "tqdm>=4.67,<5", "tensorboard>=2.21,<2.23", "ml_dtypes!=0.7.0",
#     "pygame>=2.6,<3; python_version < '3.14'", "pygame-ce; python_version >= '3.14'",
# ]
# ///

# %% shared="imports"
# Setting up (safe to skip).
from __future__ import annotations

import atexit
import contextlib
import gc
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # hide TensorFlow's start-up messages
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # or some CPUs print a notice all the same
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # small networks are fastest on one thread
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
_passes = "new_fusion_emitters", "loop_unrolling", "slp_vectorizer"  # these slow down compiling
_without = ",".join(f"xla_cpu_disable_{name}" for name in _passes)
os.environ.setdefault("XLA_FLAGS", f"--xla_backend_extra_options={_without}")
gc.disable()  # the imports leave no garbage, and looking for it takes seconds
# Hide these for a moment, or Keras loads them for nothing.
_spared = [name for name in ("IPython", "jax", "scipy", "sklearn") if not sys.modules.get(name)]
sys.modules.update(dict[str, Any].fromkeys(_spared))  # type: ignore[arg-type]

import gymnasium as gym
import keras
import matplotlib.pyplot as plt
import numpy as np
import tensorflow as tf
from tqdm import tqdm

for _name in _spared:
    del sys.modules[_name]
gc.freeze()
gc.enable()
_kept = atexit.register(id, input)  # TensorFlow has noted its address, so Jupyter must not free it

# %% shared="helpers"
IN_NOTEBOOK = "get_ipython" in globals()  # a cell under `if IN_NOTEBOOK:` is something to look at


class Stop(Exception):
    """Stop(message) or Stop(message, exit_code): a problem that needs no traceback."""

    def _render_traceback_(self) -> list[str]:  # what a notebook shows
        return [self.args[0]]


def require(condition: object, message: str) -> None:
    if not condition:
        raise Stop(message)


def finite(name: str, value: Any) -> Any:
    if False in np.isfinite(value).tobytes():  # one byte for each number; quicker than `.all()`
        raise FloatingPointError(f"{name} is NaN or infinite")
    return value


# %%
import math

from gymnasium.envs.classic_control import CartPoleEnv

# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "ContinuousCartPole-v0"  # or any id with Discrete or bounded Box actions
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 60_000  # train for at least this many environment steps

GAMMA: float = 0.99  # the discount; raise it to look further ahead, at the price of more noise
GAE_LAMBDA: float = 0.95  # 0 trusts the critic after one step; 1 gives plain n-step targets
HIDDEN_UNITS: int = 64  # the width of the networks; wider can learn more, and runs slower
LEARNING_RATE: float = 0.001  # the step size of both networks; higher strays further
N_ENVS: int = 8  # environments played side by side; more gives a more varied rollout
ROLLOUT_STEPS: int = 128  # steps of each environment in one rollout; more is steadier
EPOCHS: int = 10  # passes over each rollout; more gets more out of it, and strays further
BATCH_SIZE: int = 128  # steps in one update; more is steadier, and means fewer updates
OBJECTIVE: str = "clip"  # how to stay close to the policy that played: clip or kl
CLIP_RANGE: float = 0.2  # clip: how far a probability ratio may usefully move from 1
KL_TARGET: float = 0.01  # kl: how far each rollout should move the policy; higher is bolder
ENTROPY_BETA: float = 0.0  # the bonus for staying undecided; more explores for longer

EVAL_EVERY: int = 10_000  # steps between evaluations
EVAL_EPISODES: int = 10  # episodes in an evaluation; more picks more surely, 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 100  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## The environment
#
# CartPole pushes with a fixed force of 10 newtons. A small wrapper lets the agent choose any
# force from −10 to 10 instead, as a number from −1 to 1. `make_env` joins those of lessons 1 and
# 4, since this lesson takes both kinds of action.


# %%
class ContinuousCartPole(gym.ActionWrapper[Any, Any, Any]):
    """CartPole, where the action's sign is the direction of the push and its size the force."""

    def __init__(self, **options: Any) -> None:
        self.cart = CartPoleEnv(**options)
        super().__init__(self.cart)
        self.action_space = gym.spaces.Box(-1.0, 1.0, (1,))

    def action(self, action: np.ndarray) -> int:
        self.cart.force_mag = 10.0 * abs(float(action[0]))
        return int(action[0] > 0)


OWN_ENV = gym.envs.registration.EnvSpec(
    "ContinuousCartPole-v0",
    lambda **options: ContinuousCartPole(**options),  # gym.make takes no bare wrapper class
    reward_threshold=475,
    max_episode_steps=500,
)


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


# %%
def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, plain actions and a time limit."""
    env = _make(OWN_ENV if OWN_ENV.id == ENV_ID else ENV_ID, **ENV_KWARGS | options)
    discrete = isinstance(env.action_space, gym.spaces.Discrete)
    return _Plain(_count_from_zero(env) if discrete else _take_flat_actions(env))


# %% [markdown]
# ## Putting observations on one scale
#
# The pole's angle stays within ±0.2, while a speed may reach 3. A network learns best when all
# its inputs are about 1 in size, so we keep a running mean and variance of all that we have seen:
#
#     scaled = (observation − mean) / √variance,  clipped to ±10
#
# Those statistics are part of the policy. Lose them, and the weights mean nothing; let an
# evaluation update them, and the test changes what it tests. So they change only between
# rollouts, and a frozen copy is the first layer of the policy that we evaluate and save.


# %% shared="scaler"
class Scaler:
    """A running mean and variance, and a Keras layer that holds a frozen copy."""

    def __init__(self, inputs: int) -> None:
        self.count, self.mean, self.variance = np.array(0), np.zeros(inputs), np.ones(inputs)
        self.variables = [self.count, self.mean, self.variance]  # always changed in place
        # Batch normalisation that is never trained is just this formula with stored statistics.
        self.layer = keras.layers.BatchNormalization(
            epsilon=1e-8, center=False, scale=False, trainable=False
        )
        self.layer.build((None, inputs))

    def update(self, observations: np.ndarray) -> None:
        """Pool the statistics so far with those of a new batch."""
        self.count += len(observations)
        share = len(observations) / self.count
        shift = observations.mean(axis=0, dtype=float) - self.mean
        self.variance += share * (observations.var(axis=0, dtype=float) - self.variance)
        self.variance += share * (1 - share) * shift**2  # the spread between the two means
        self.mean += share * shift
        # A large number that never changes must not have its rounding errors blown up.
        np.maximum(self.variance, (1e-4 * self.mean) ** 2, out=self.variance)
        self.layer.set_weights([self.mean, self.variance])

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        scaled = (observations - self.mean) / np.sqrt(self.variance + 1e-8)
        return scaled.clip(-10, 10).astype(np.float32)


# %% [markdown]
# Push at random for 1,000 steps, and measure how widely each of the four numbers varies. Raw, the
# angle is drowned out by the speeds, though it is what decides the game. Scaled, all are equal.

# %%
if IN_NOTEBOOK:
    game, dice = gym.make(OWN_ENV), np.random.default_rng(0)
    states = [game.reset(seed=0)[0]]
    for push in dice.uniform(-1, 1, (1_000, 1)):
        state, paid, fallen, timed_out, info = game.step(push)
        states.append(game.reset()[0] if fallen or timed_out else state)
    ruler, raw = Scaler(inputs=4), np.array(states)
    ruler.update(raw)
    print("        position   speed   angle    spin")
    for label, numbers in ("raw", raw), ("scaled", ruler(raw)):
        print(f"{label:8}" + "".join(f"{spread:8.2f}" for spread in numbers.std(axis=0)))

# %% [markdown]
# ## The actor and the critic
#
# Two plain networks, as in A3C: the actor gives π(a | s) and the critic V(s). Both read scaled
# observations. Like the paper, we use tanh in place of ReLU. An average observation is scaled to
# all zeros, and a new ReLU network passes no gradient there.


# %% shared="tanh network"
def build_network(inputs: int, outputs: int) -> keras.Model:
    """Return a network that maps (batch, inputs) to (batch, outputs)."""
    return keras.Sequential(
        [
            keras.Input((inputs,)),
            keras.layers.Dense(HIDDEN_UNITS, activation="tanh"),
            keras.layers.Dense(HIDDEN_UNITS, activation="tanh"),
            keras.layers.Dense(outputs),
        ]
    )


# %% [markdown]
# ## Two kinds of policy
#
# For discrete actions the actor gives logits, as before. For continuous ones it gives the mean m
# of a Gaussian, whose spread σ is a learned weight that is the same in every state. The agent
# draws a from it, and π(a | s) is now a **density**: the height of the bell curve at a. A narrow
# curve is tall, so unlike a probability it can exceed 1.
#
#     log π(a | s) = −((a − m) / σ)² / 2 − log σ − a constant,  summed over the action's parts
#
# As in lesson 4, the agent thinks in actions from −1 to 1. A draw may fall outside, so the
# environment gets it clipped. We learn from the unclipped one, since that is what π drew.
#
# PPO also needs to say how far the policy has moved from π_old, the one that played. The **KL
# divergence** says how much more likely π_old finds its own actions than π does, measured in logs:
#
#     KL = mean of (log π_old(a | s) − log π(a | s)),  for a drawn from π_old
#
# It is 0 for equal policies and positive otherwise. Both kinds have an exact formula for it. Each
# class below works on a batch of `parameters`, one row for each state, and returns (batch,).


# %% shared="distributions"
class Categorical:
    """A choice among a few actions. Its parameters are logits."""

    def sample(self, logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)  # lesson 3's way to draw

    def log_probability(self, logits: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.nn.log_softmax(logits), tf.cast(actions, tf.int32), batch_dims=1)

    def entropy(self, logits: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(tf.nn.softmax(logits) * tf.nn.log_softmax(logits), axis=1)

    def kl(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        gaps = tf.nn.log_softmax(old) - tf.nn.log_softmax(new)
        return tf.reduce_sum(tf.nn.softmax(old) * gaps, axis=1)


class Gaussian:
    """A bell curve for each part of the action. Its parameters are all m, then all log σ."""

    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, log_spread = np.hsplit(parameters, 2)
        return mean + np.exp(log_spread) * rng.standard_normal(mean.shape)

    def log_probability(self, parameters: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        mean, log_spread = tf.split(parameters, 2, axis=1)
        z = (actions - mean) / tf.exp(log_spread)
        return tf.reduce_sum(-0.5 * z**2 - log_spread - 0.5 * math.log(2 * math.pi), axis=1)

    def entropy(self, parameters: tf.Tensor) -> tf.Tensor:
        _, log_spread = tf.split(parameters, 2, axis=1)
        return tf.reduce_sum(log_spread + 0.5 * math.log(2 * math.pi * math.e), axis=1)

    def kl(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        old_mean, old_log_spread = tf.split(old, 2, axis=1)
        mean, log_spread = tf.split(new, 2, axis=1)
        misfit = (tf.exp(2 * old_log_spread) + (old_mean - mean) ** 2) / tf.exp(2 * log_spread)
        return tf.reduce_sum(log_spread - old_log_spread + (misfit - 1) / 2, axis=1)


# %% [markdown]
# Two policies, one unsure and one sure, each move their mean by the same 0.2. The wide curve hardly
# changes. The narrow one now draws quite different actions, and its KL is 25 times as large. That
# is why we measure a step by what it does to the policy, and not by how far the numbers moved.

# %%
if IN_NOTEBOOK:
    pushes, bell = np.linspace(-1, 1, 201)[:, None], Gaussian()
    panels = plt.subplots(1, 2, figsize=(7, 2.8), sharey=True, layout="constrained")[1]
    for panel, spread in zip(panels, [0.5, 0.1], strict=True):
        before, after = (tf.constant([[mean, math.log(spread)]]) for mean in (0.0, 0.2))
        for label, curve in ("π_old", before), ("π", after):
            panel.plot(pushes, np.exp(bell.log_probability(curve, pushes)), label=label)
        panel.set(title=f"σ = {spread}: KL = {bell.kl(before, after)[0]:.2f}", xlabel="action")
    panels[0].set_ylabel("density")
    panels[0].legend()
    plt.show()

# %% [markdown]
# The policy that we evaluate and save draws nothing. It joins the frozen scaler to the actor, and
# stretches the mean from ±1 to the environment's own range.


# %% shared="action range"
def action_range(env: gym.Env[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the radius of each action's range."""
    assert isinstance(env.action_space, gym.spaces.Box)
    low, high = env.action_space.low.astype(float), env.action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


# %%
def build_policy(scaler: Scaler, actor: keras.Model, env: gym.Env[Any, Any]) -> keras.Model:
    """Return the greedy policy: from raw observations to logits, or to real actions."""
    x = keras.Input(actor.input_shape[1:])
    outputs = actor(keras.ops.clip(scaler.layer(x), -10, 10))
    if isinstance(env.action_space, gym.spaces.Box):
        centre, radius = action_range(env)
        stretch = keras.layers.Rescaling(radius.tolist(), offset=centre.tolist())
        outputs = stretch(keras.ops.clip(outputs, -1, 1))
    return keras.Model(x, outputs)


# %% [markdown]
# ## Advantages
#
# GAE, from lesson 3. The one difference is that a rollout now has a fixed length, so episodes may
# end in the middle of it. Each kind of ending has its own effect:
#
#     δₜ = rₜ + γ·(1 − terminated)·V(s′ₜ) − V(sₜ)          Aₜ = δₜ + γλ·(1 − ended)·Aₜ₊₁
#
# Only `terminated` removes the value of the next state. But `ended`, which is either kind, cuts
# the chain of surprises, since the step that follows belongs to another episode.


# %% exercise="advantages_and_targets" shared="advantages"
def advantages_and_targets(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    ended: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return A and the critic's target y = A + V(s). All have one shape, with time first."""
    td_errors = rewards + GAMMA * (1.0 - terminated) * next_values - values
    advantages = np.zeros_like(td_errors)
    following = 0.0
    for t in reversed(range(len(rewards))):
        following = td_errors[t] + GAMMA * GAE_LAMBDA * (1.0 - ended[t]) * following
        advantages[t] = following
    return advantages, advantages + values


# %% [markdown]
# Six steps that each pay 1, with a critic that says 10 everywhere. An episode ends at the third.
# If the pole fell, the 10 that was promised never comes, and the steps before share the blame. If
# time ran out, nobody is blamed. Either way, the last three steps hear nothing of it.

# %%
if IN_NOTEBOOK:
    pay, tens, third = np.ones(6), np.full(6, 10.0), np.arange(6) == 2
    for label, fell in ("the pole fell", third), ("time ran out", np.zeros(6)):
        surprises, _ = advantages_and_targets(pay, tens, tens, terminated=fell, ended=third)
        print(f"{label:14} A = {surprises.round(1)}")

# %% [markdown]
# ## Learning from a policy that is gone
#
# After one update, the rollout's actions are no longer draws from π. We can make up for that by
# weighting each with how much more, or less, likely it has become. This is the **ratio** ρ (rho):
#
#     ρ = π(a | s) / π_old(a | s)          gain = mean(ρ · A)
#
# While the policy is unchanged ρ is 1, and the gain's gradient is the policy gradient of lesson 1.
# (Updating the scaler is a change too, and ρ allows for it.) But climb the gain for long, and the
# actor stakes everything on a few lucky actions, and ends up in states about which the rollout
# says nothing. The paper offers two brakes.
#
# **Clipping** stops paying once the ratio has moved by more than ε (`CLIP_RANGE`; no relation to
# DQN's ε). The `min` makes that one-sided: a move in the wrong direction is always charged in full.
# This takes away the reason to go further; it does not forbid it.
#
#     actor loss = −mean(min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A))
#
# **The KL penalty** charges for distance itself. No fixed weight w suits a whole run, so after
# each rollout we double it if the policy moved too far, and halve it if it hardly moved.
#
#     actor loss = −mean(ρ·A) + w · mean(KL)
#
# Either way, we add A3C's entropy bonus, now as a term of its own, and the critic's loss:
#
#     total = actor loss − β · mean(H) + mean((V(s) − y)²)


# %% exercise="clipped_loss" shared="clipped_loss"
def clipped_loss(ratios: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """Both are (batch,)."""
    clipped = tf.clip_by_value(ratios, 1.0 - CLIP_RANGE, 1.0 + CLIP_RANGE)
    return -tf.reduce_mean(tf.minimum(ratios * advantages, clipped * advantages))


# %% exercise="penalised_loss adapted_weight"
def penalised_loss(
    ratios: tf.Tensor, advantages: tf.Tensor, kl: tf.Tensor, weight: tf.Tensor
) -> tf.Tensor:
    """`weight` is one number; the rest are (batch,)."""
    return -tf.reduce_mean(ratios * advantages) + weight * tf.reduce_mean(kl)


def adapted_weight(weight: float, kl: float) -> float:
    """Return w for the next rollout. The bounds keep it within reach of a few doublings."""
    if kl > 1.5 * KL_TARGET:
        return min(2 * weight, 1e3)
    if kl < KL_TARGET / 1.5:
        return max(weight / 2, 1e-3)
    return weight


# %% exercise="value_loss" shared="value_loss"
def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


# %% [markdown]
# Here is the clipped gain of one step, against its ratio. For a good action (A > 0) it rises until
# ρ = 1 + ε and is then flat, and where it is flat there is no gradient. A bad action is the mirror
# image. On the side where things got worse, neither line ever levels off.

# %%
if IN_NOTEBOOK:
    some_ratios = np.linspace(0.5, 1.5, 41)
    plt.figure(figsize=(6, 3))
    for worth, label in (1.0, "a good action, A = 1"), (-1.0, "a bad action, A = −1"):
        plt.plot(some_ratios, [-clipped_loss(ratio, worth) for ratio in some_ratios], label=label)
        plt.plot(some_ratios, worth * some_ratios, ":", color="0.6")  # without the clip
    plt.axvspan(1 - CLIP_RANGE, 1 + CLIP_RANGE, color="0.93")
    plt.gca().set(xlabel="ratio ρ", ylabel="gain", xlim=(0.5, 1.5))
    plt.legend()
    plt.show()

# %% [markdown]
# ## Acting quickly
#
# That is all of PPO's ideas. As in lesson 2, the agent plays with a copy of its weights in NumPy,
# since a call into TensorFlow would cost far more than the arithmetic. If you edit the network so
# that the two disagree, `fast_forward` notices and lets TensorFlow play instead.


# %% shared="tanh in NumPy"
def numpy_forward(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    """Do what `build_network` does. `weights` is matrix, bias, matrix, bias, and so on."""
    for i in range(0, len(weights) - 2, 2):
        x = np.tanh(x @ weights[i] + weights[i + 1])
    return x @ weights[-2] + weights[-1]


# %% shared="agreement"
def _agrees(network: keras.Model, forward: Callable[[list[np.ndarray], np.ndarray], Any]) -> bool:
    """Say whether `forward` matches the network, on random weights and inputs of many sizes."""
    noise = np.random.default_rng(0).standard_normal
    shapes = [tuple(w.shape) for w in network.trainable_variables]
    weights = [noise(shape, np.float32) / shape[-2:][0] ** 0.5 for shape in shapes]
    sizes = [0.1, 1, 30] * 16
    x = np.stack([size * noise(network.input_shape[1:], np.float32) for size in sizes])
    expected = network.stateless_call(weights, network.non_trainable_variables, x)[0]
    allowance = 0.005 * np.add(1, sizes)  # for each row: a GPU multiplies with only three digits
    try:
        return np.allclose(forward(weights, x).T, np.transpose(expected), 0.005, allowance)
    except (ValueError, IndexError):  # the weights are not matrices and biases in turn
        return False


# %% shared="fast_forward"
def fast_forward(network: keras.Model) -> Callable[[list[np.ndarray], np.ndarray], np.ndarray]:
    """Return a function (weights, batch) -> outputs that is checked to agree with the network."""
    if _agrees(network, numpy_forward):
        return numpy_forward
    print("numpy_forward no longer matches the network, so TensorFlow will play, more slowly.")

    @tf.function(reduce_retracing=True)
    def keras_forward(weights: list[np.ndarray], x: np.ndarray) -> tf.Tensor:
        return network.stateless_call(weights, network.non_trainable_variables, x)[0]

    return lambda weights, x: keras_forward(weights, x).numpy()


# %% [markdown]
# ## The agent
#
# All the updates on one rollout form one burst, recorded as a graph. The actor's last layer
# starts a hundred times smaller than usual, so that the first policy has no opinions.


# %%
class Agent:
    """A scaler, an actor, a critic, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        outputs = gym.spaces.flatdim(env.action_space)
        self.continuous = isinstance(env.action_space, gym.spaces.Box)
        self.distribution = Gaussian() if self.continuous else Categorical()
        self.scaler = Scaler(inputs)
        self.actor = build_network(inputs, outputs)
        self.actor.layers[-1].set_weights([0.01 * w for w in self.actor.layers[-1].get_weights()])
        self.critic = build_network(inputs, 1)
        self.policy = build_policy(self.scaler, self.actor, env)
        self.extras = keras.layers.Layer()  # a layer that holds two weights and does nothing
        self.log_spread = self.extras.add_weight((outputs,), "zeros", trainable=self.continuous)
        self.kl_weight = self.extras.add_weight((), "ones", trainable=False)
        parts = self.actor, self.critic, self.extras
        self.trained = [w for part in parts for w in part.trainable_variables]
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE)  # Adam treats each weight apart
        self.optimizer.build(self.trained)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "actor": self.actor,
            "critic": self.critic,
            "scaler": self.scaler,
            "scaler_layer": self.scaler.layer,
            "extras": self.extras,
            "optimizer": self.optimizer,
        }
        self.actor_forward = fast_forward(self.actor)
        self.critic_forward = fast_forward(self.critic)
        self.learn = tf.function(self.burst)  # in a short run, XLA would cost more than it saves

    def values(self, observations: np.ndarray) -> np.ndarray:
        """Return V(s) for each raw observation, as (batch,)."""
        weights = [w.numpy() for w in self.critic.trainable_variables]
        return self.critic_forward(weights, self.scaler(observations))[:, 0]

    def parameters(self, scaled: tf.Tensor) -> tf.Tensor:
        """Return the policy's distribution in each state."""
        outputs = self.actor(scaled)
        if not self.continuous:
            return outputs
        return tf.concat([outputs, tf.zeros_like(outputs) + self.log_spread], axis=1)

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Take one gradient step on a batch of steps."""
        scaled, actions, old, advantages, targets = batch
        with tf.GradientTape() as tape:
            new, log_pi = self.parameters(scaled), self.distribution.log_probability
            ratios = tf.exp(log_pi(new, actions) - log_pi(old, actions))
            if OBJECTIVE == "clip":
                actor_loss = clipped_loss(ratios, advantages)
            else:
                kl = self.distribution.kl(old, new)
                actor_loss = penalised_loss(ratios, advantages, kl, self.kl_weight)
            entropy = tf.reduce_mean(self.distribution.entropy(new))
            critic_loss = value_loss(self.critic(scaled)[:, 0], targets)
            total = actor_loss - ENTROPY_BETA * entropy + critic_loss
        self.optimizer.apply(tape.gradient(total, self.trained), self.trained)
        return {"policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy}

    def burst(self, rollout: list[tf.Tensor], batches: tf.Tensor) -> dict[str, tf.Tensor]:
        """Run one update for each row of step numbers in `batches`. Return the last signals."""
        signals = {"policy_loss": 0.0, "value_loss": 0.0, "entropy": 0.0}
        for rows in batches:
            signals = self.update([tf.gather(column, rows) for column in rollout])
        scaled, _, old, _, _ = rollout
        return signals | {"kl": tf.reduce_mean(self.distribution.kl(old, self.parameters(scaled)))}


# %% [markdown]
# ## Evaluation
#
# Greedy play takes the top logit, or the Gaussian's mean.


# %% shared="scores"
_TEST_SEED = 1_000_000  # the final test starts from here, and evaluations from 0


class _Episode(NamedTuple):
    seed: int
    rewards: list[float]
    last_observation: np.ndarray
    truncated: bool
    last_info: dict[str, Any]


class _Scores(dict[str, float]):
    """The mean and the spread of some episodes' returns, and the episodes themselves."""

    def __init__(self, episodes: list[_Episode]) -> None:
        self.episodes = sorted(episodes, key=lambda episode: episode.seed)
        returns = [sum(episode.rewards) for episode in self.episodes]
        super().__init__(mean_return=float(np.mean(returns)), std_return=float(np.std(returns)))


# %% shared="greedy"
def _greedy(policy: keras.Model, env: gym.Env[Any, Any]) -> Callable[[np.ndarray], Any]:
    """Return a function from a batch of observations to the policy's favourite actions."""
    graph = tf.function(lambda x: policy(x), [tf.TensorSpec(policy.input_shape)], autograph=False)
    graph = graph.get_concrete_function()  # a third of the cost of asking Keras at each step
    if isinstance(env.action_space, gym.spaces.Discrete):
        return lambda observations: graph(tf.constant(observations, "float32")).numpy().argmax(1)
    return lambda observations: graph(tf.constant(observations, "float32")).numpy()


# %% shared="greedy episodes"
def _side_by_side(policy: keras.Model, envs: list[Any], seeds: range) -> Iterator[_Episode]:
    """Play one greedy episode from each seed, with one call to the network for each step of all."""
    act, rewards = _greedy(policy, envs[0]), [list[float]() for _ in seeds]
    observations = np.stack([envs[i].reset(seed=seed)[0] for i, seed in enumerate(seeds)])
    playing = set(range(len(seeds)))
    while playing:
        actions = act(observations)
        for i in sorted(playing):
            observations[i], reward, terminated, truncated, info = envs[i].step(actions[i])
            rewards[i].append(reward)
            if terminated or truncated:
                playing.remove(i)
                yield _Episode(seeds[i], rewards[i], observations[i], truncated, info)


def _play_greedily(policy: keras.Model, seeds: range) -> _Scores:
    """Share the seeds out among at most EVAL_ENVS copies of the game."""
    delay = 0 if seeds[0] >= _TEST_SEED else 5  # an evaluation shows its bar only if it is slow
    with contextlib.ExitStack() as cleanup:
        envs = [cleanup.enter_context(make_env()) for _ in seeds[:EVAL_ENVS]]
        rounds = [seeds[i : i + EVAL_ENVS] for i in range(0, len(seeds), EVAL_ENVS)]
        episodes = (episode for these in rounds for episode in _side_by_side(policy, envs, these))
        return _Scores(list(tqdm(episodes, "Testing", len(seeds), ascii=True, delay=delay)))


# %% shared="evaluate"
def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one greedy episode from each seed. Return the mean return, and its spread."""
    return _play_greedily(policy, seeds)


# %% [markdown]
# ## The training loop
#
# There are no threads: `N_ENVS` environments step together, which gives A3C's variety without its
# stale gradients. For each step we also record the distribution that the action came from: π_old.
#
# Each environment plays `ROLLOUT_STEPS` steps, which is lesson 3's `UPDATE_GLOBAL_ITER`. We then go
# over the rollout `EPOCHS` times. Each such pass, an **epoch**, shuffles its steps into batches of
# `BATCH_SIZE`. First, though, we **standardise** the rollout's advantages to mean 0 and spread 1.
# Then the same w and β work whether the rewards are large or small.


# %%
class Player:
    """The environments, and where each one's episode has got to."""

    def __init__(self, run: Run) -> None:
        self.envs = [run.closing(make_env()) for _ in range(N_ENVS)]
        self.observations = np.stack([env.reset(seed=run.new_seed())[0] for env in self.envs])
        self.returns, self.lengths = [0.0] * N_ENVS, [0] * N_ENVS

    def step(self, i: int, action: Any, run: Run) -> tuple[Any, ...]:
        """Step one environment, and reset it if need be. Return r, s′, terminated and ended."""
        run.step += 1
        next_observation, reward, terminated, truncated, _ = self.envs[i].step(action)
        self.observations[i] = next_observation
        self.returns[i] += float(reward)
        self.lengths[i] += 1
        if terminated or truncated:
            run.record_episode(self.returns[i], self.lengths[i])
            self.observations[i], self.returns[i], self.lengths[i] = self.envs[i].reset()[0], 0.0, 0
        return reward, next_observation, terminated, terminated or truncated

    def play(self, agent: Agent, run: Run) -> list[np.ndarray]:
        """Return s, a, π_old, r, s′, terminated and ended, with one row for each step played."""
        weights = [w.numpy() for w in agent.actor.trainable_variables]
        if agent.continuous:
            centre, radius = action_range(self.envs[0])
            log_spreads = np.tile(agent.log_spread.numpy(), (N_ENVS, 1))
        steps = []
        for _ in range(ROLLOUT_STEPS):
            observations = self.observations.copy()
            old = agent.actor_forward(weights, agent.scaler(observations))
            old = np.hstack([old, log_spreads]) if agent.continuous else old
            actions = agent.distribution.sample(old, run.rng)
            sent = centre + radius * actions if agent.continuous else actions  # make_env clips
            for i in range(N_ENVS):
                steps.append((observations[i], actions[i], old[i], *self.step(i, sent[i], run)))
        return [np.array(column, np.float32) for column in zip(*steps, strict=True)]


# %% shared="shuffled_batches"
def shuffled_batches(rng: np.random.Generator) -> np.ndarray:
    """Return step numbers as (updates, BATCH_SIZE): EPOCHS passes, each in a new order."""
    steps = N_ENVS * ROLLOUT_STEPS
    size = min(BATCH_SIZE, steps)
    whole = steps - steps % size  # the batches are rows of one array, so all have one size
    return np.reshape([rng.permutation(steps)[:whole] for _ in range(EPOCHS)], (-1, size))


# %%
def train(agent: Agent, run: Run) -> None:
    """Alternate between playing a rollout and learning from it."""
    player = Player(run)
    while run.keep_going():
        played = player.play(agent, run)
        observations, actions, old, rewards, next_observations, terminated, ended = played
        values, next_values = agent.values(observations), agent.values(next_observations)
        columns = rewards, values, next_values, terminated, ended
        advantages, targets = advantages_and_targets(*(c.reshape(-1, N_ENVS) for c in columns))
        advantages = (advantages - advantages.mean()) / (advantages.std(dtype=float).item() + 1e-8)

        agent.scaler.update(observations)  # before learning, so that the networks adapt to it
        rollout = [agent.scaler(observations), actions, old, advantages.ravel(), targets.ravel()]
        signals = agent.learn(rollout, shuffled_batches(run.rng))
        if OBJECTIVE == "kl":
            signals["kl_weight"] = adapted_weight(float(agent.kl_weight), float(signals["kl"]))
            agent.kl_weight.assign(signals["kl_weight"])
        run.log(**signals)


# %% [markdown] shared="housekeeping"
# ## Housekeeping (safe to skip)
#
# Flags, range checks, the run folder and the plot. There is no reinforcement learning from here to
# "Run it". In a notebook, run these cells and move on.


# %% shared="housekeeping imports"
import argparse
import json
import re
import shlex
import signal
import sqlite3
import sys
import time
import traceback


# %% shared="constants"
def constants() -> dict[str, Any]:
    """Return every constant that can be a flag."""
    kinds = "int", "float", "float | None", "bool", "str", "dict[str, Any]"
    return {n: globals()[n] for n, kind in __annotations__.items() if n.isupper() and kind in kinds}


# %% shared="console"
class _Console:
    """Stands before stdout or stderr, so that a closed terminal or pipe cannot end the run."""

    def __init__(self, stream: Any) -> None:
        self.stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> int:
        try:
            print(text, end="", file=self.stream, flush=True)
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.stream.fileno())
        return len(text)


# %% shared="flag values"
# Read a flag's value, and check its range.
def flag(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def convert(name: str, value: Any) -> Any:
    """Give a flag's text, or an edited constant, the type in its annotation."""
    kind, word = __annotations__[name], str(value).lower()
    if kind == "str":
        return str(value or "")
    if kind == "bool" and word in ("true", "false"):
        return word == "true"
    if kind == "float | None" and word == "none":
        return None
    with contextlib.suppress(TypeError, ValueError):
        if kind.startswith("dict"):
            return {**json.loads(value if isinstance(value, str) else json.dumps(value))}
        if kind.startswith("float") and np.isfinite(float(value)):
            return float(value)
        if kind == "int" and float(value).is_integer():
            return int(float(value))
    raise Stop(f"{flag(name)} must be a valid {kind.replace('dict', 'JSON dict')}, not {value!r}.")


def require_between(low: float, high: float, *names: str) -> None:
    for name in names:
        require(low <= globals()[name] <= high, f"{flag(name)} must be from {low:,} to {high:,}.")


def _check_common_settings(given: dict[str, Any]) -> None:
    require_between(0, 1, "GAMMA")
    require_between(0, 10**9, "SEED", "CHECKPOINT_SECONDS")
    require_between(1, 10**12, "TOTAL_STEPS", "MAX_EPISODE_STEPS", "EVAL_EVERY")
    require_between(0, 10_000, "EVAL_EPISODES")
    counts = "MOVING_AVERAGE_EPISODES", "EVAL_ENVS", "FINAL_EPISODES"
    require_between(1, 10_000, *(name for name in counts if name in given))
    can_stop = given["EVAL_EPISODES"] or given["STOP_AT_RETURN"] is None
    require(can_stop, "--stop-at-return needs evaluations. Raise --eval-episodes.")


# %%
def check_settings() -> None:
    """Refuse values that make no sense."""
    _check_common_settings(constants())
    require_between(1e-9, 1, "LEARNING_RATE")
    require_between(0, 1, "GAE_LAMBDA")
    require_between(0, 1_000, "CLIP_RANGE", "KL_TARGET", "ENTROPY_BETA")
    require_between(1, 10_000, "HIDDEN_UNITS", "N_ENVS", "ROLLOUT_STEPS", "EPOCHS")
    require_between(2, 10**6, "BATCH_SIZE")
    require(N_ENVS * ROLLOUT_STEPS > 1, "One step cannot be standardised. Raise --rollout-steps.")
    require(OBJECTIVE in ("clip", "kl"), "--objective must be clip or kl.")


# %% shared="launch"
# Let flags override the constants, and start the lesson.
def _in_kernel() -> bool:
    """Say whether this is a notebook, or a module that a notebook has imported."""
    return IN_NOTEBOOK or "get_ipython" in vars(sys.modules["__main__"])


def _source() -> str:
    """Return the lesson's code: its file, or those of a notebook's cells that define something."""
    if "In" not in globals():
        return Path(__file__).read_text("utf-8")
    cells = [cell for cell in globals()["In"] if re.search(r"(?m)^(def|class|[A-Z_]+:) ", cell)]
    return "".join(f"# %%\n{cell}\n" for cell in cells)


def launch(
    lesson: Callable[[], None], argv: list[str] | None, check: Callable[[], None] = check_settings
) -> None:
    comments = dict(re.findall(r"(?m)^([A-Z_0-9]+): .*?  # (.*)", _source()))
    parser = argparse.ArgumentParser(usage="%(prog)s [--help] [--FLAG X]", allow_abbrev=False)
    defaults = constants()
    for name, value in defaults.items():
        about = f"{comments.get(name, '')} [{value!r}]".replace("%", "%%")
        bare: dict[str, Any] = {"nargs": "?", "const": True} if isinstance(value, bool) else {}
        parser.add_argument(flag(name), dest=name, default=value, help=about, metavar="X", **bare)
    sys.path.insert(0, os.getcwd())  # so that my_module:Name-v0 is found in the current folder
    streams = sys.stdout, sys.stderr
    try:
        sys.stdout, sys.stderr = map(_Console, streams)
        given = vars(parser.parse_args((argv or []) if _in_kernel() else argv))
        globals().update({name: convert(name, value) for name, value in given.items()})
        check()
        lesson()
    except (Stop, KeyboardInterrupt) as problem:
        if _in_kernel():
            raise
        stop = problem if isinstance(problem, Stop) else Stop("\nStopped. Nothing is undone.", 130)
        parser.exit(stop.args[1] if len(stop.args) > 1 else 2, f"{stop.args[0]}\n")
    finally:
        sys.stdout, sys.stderr = streams
        if _in_kernel():  # there, flags must not outlast a run
            globals().update(defaults)


# %% shared="try out"
# Play one step before a folder is made. The environment comes back closed, for its spaces' sake.
def _try_out(make: Callable[[], gym.Env[Any, Any]], env_id: str) -> gym.Env[Any, Any]:
    try:
        with make() as env:
            env.action_space.seed(0)
            for seen in env.reset(seed=0)[0], env.step(env.action_space.sample())[0]:
                fits = seen.shape == env.observation_space.shape
                require(fits, f"Observations of shape {seen.shape} do not fit their space.")
        return env
    except (Stop, FloatingPointError) as error:
        problem, (module, _, name) = error.args[0], env_id.rpartition(":")
        if isinstance(error.__cause__, gym.error.UnregisteredEnv):
            problem = f"{problem}\n" if "Did you mean" in problem or "version" in problem else ""
            problem += f"{module or 'Gymnasium'} registers no such id as {name}. Pass --env-id "
            problem += "my_module:Name-v0, where my_module is the package or file that calls "
            problem += 'gym.register("Name-v0", YourClass).'
        elif error.__cause__ and "pip install" not in problem:
            problem += "\nCheck --env-id (my_module:Name-v0), and the JSON in --env-kwargs."
    except (TypeError, ValueError, AssertionError, LookupError) as error:
        first = error.__context__ or error  # gym.make raises a constructor's error anew
        passed = [f.f_globals["__name__"] for f, _ in traceback.walk_tb(first.__traceback__)]
        if not all(name == __name__ or name.startswith(("gymnasium", "numpy")) for name in passed):
            raise  # a bug in the environment, so its author needs the traceback
        problem = f"{env_id} follows the old gym API, or breaks Gymnasium's: {error!r}\n"
        problem += "Make reset(self, *, seed=None, options=None) return (observation, info), and "
        problem += "step return (observation, one reward, terminated, truncated, info)."
    installed = "site-packages" in globals().get("__file__", "")
    tool = "annotated-rl-check" if installed else "python tools/check.py"
    options = constants().get("ENV_KWARGS")
    words = [env_id, "--env-kwargs", json.dumps(options)] if options else [env_id]
    raise Stop(f"{problem}\nFor a full examination: {tool} {shlex.join(words)}")


# %% shared="records"
# What a run knows, and what it has recorded.
class _Lesson(NamedTuple):
    """All that differs between lessons."""

    name: str
    constants: Callable[[], dict[str, Any]]
    evaluate: Callable[[keras.Model, range], dict[str, float]]
    may_change: set[str]  # the constants that may differ when a run goes on
    scales: tuple[str, ...] = ()  # "observations" or "rewards", if it can learn from any size
    keep_best: bool = True  # false saves the last policy, and draws the evaluations' episodes
    words: tuple[str, str, str] = ("environment steps", "return", "training episode")  # x, y, dots
    task: str = "ENV_ID"  # the constant that names it
    on_change: str = ""  # more to say, when a run cannot go on because a constant has changed


class _Evaluation(NamedTuple):
    step: int
    seconds: float
    mean_return: float
    std_return: float


class _Records:
    """Each item of `saved` is a list, or has a list of `variables`."""

    def __init__(self, policy: keras.Model, saved: Any, env_spec: Any, about: _Lesson) -> None:
        self.about, self.given = about, about.constants()
        self.keep_best, self.words, self.task = about.keep_best, about.words, self.given[about.task]
        self.policy, self.best_policy = policy, keras.models.clone_model(policy)
        self.saved = saved | {"best_policy": self.best_policy}
        self.goal = getattr(env_spec, "reward_threshold", None)
        self.step, self.seconds, self.interrupted, self.evaluating = 0, 0.0, 0, False
        self.episodes: list[Any] = []  # each one's number, step, return, length and seconds
        self.evaluations: list[_Evaluation] = []
        self.signals, self.refused = dict[str, list[float]](), set[str]()
        new = f"runs/{about.name}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(2).hex()}"
        self.folder = Path(self.given["RUN_DIR"] or new).expanduser()
        self.settings: dict[str, Any] = {"format": 1, "lesson": about.name, "constants": self.given}
        self.settings["versions"] = {m.__name__: m.__version__ for m in (tf, keras, gym, np)}
        self.settings["networks"] = {
            name: _layer_names(item) + [list(weight.shape) for weight in item.weights]
            for name, item in saved.items()
            if isinstance(item, keras.Model)
        }


def _layer_names(layer: keras.Layer) -> list[Any]:
    if isinstance(layer, keras.Model):
        return [name for inner in layer.layers for name in _layer_names(inner)]
    names = type(layer).__name__, getattr(getattr(layer, "activation", None), "__name__", None)
    return [name for name in names if name not in (None, "InputLayer")]


# %% shared="saving"
# Write the run folder.
class _Saving(_Records):
    def variables(self) -> dict[str, Any]:
        found = {}
        for name, item in self.saved.items():
            if isinstance(item, list):
                found[f"{name}/0"] = np.frombuffer(json.dumps(item).encode(), np.uint8)
            else:
                found |= {f"{name}/{i}": variable for i, variable in enumerate(item.variables)}
        return found

    def write(self, name: str, save: Callable[[Path], object]) -> None:
        """Write beside the file, then rename, so that a crash leaves the old one or the new."""
        partial, path = self.folder / f".partial.{name}", self.folder / name
        try:
            save(partial)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise Stop(f"Cannot write {path}: {error}", 1) from None
        try:
            os.replace(partial, path)
            self.refused.discard(name)
        except OSError:  # Windows will not replace a file that is open
            if name not in self.refused:
                note = f"Cannot replace {path}. Close it in any other program. Meanwhile, see"
                print(f"\n{note} {partial.name}.", file=sys.stderr)
            self.refused.add(name)

    def write_csv(self, name: str, header: str, rows: list[Any]) -> None:
        self.write(name, lambda p: np.savetxt(p, rows, "%.12g", ",", header=header, comments=""))

    def save(self) -> None:
        if not (self.evaluations and self.keep_best):
            self.best_policy.set_weights(self.policy.get_weights())
        arrays: Any = {key: finite(key, np.asarray(v)) for key, v in self.variables().items()}
        progress = json.dumps([self.step, self.seconds, self.episodes, self.evaluations]).encode()
        self.write("settings.json", lambda p: p.write_text(json.dumps(self.settings, indent=1)))
        self.write("checkpoint.npz", lambda p: np.savez(p, progress=progress, **arrays))
        self.write("policy.keras", self.best_policy.save)
        self.write_csv("episodes.csv", "episode,step,return,length,seconds", self.episodes)
        self.write_csv("evaluations.csv", ",".join(_Evaluation._fields), self.evaluations)
        self.next_save = time.monotonic() + self.given["CHECKPOINT_SECONDS"]


# %% shared="resuming"
# Claim the run folder, and go on with the run that it holds.
class _Resuming(_Saving):
    def open(self, cleanup: contextlib.ExitStack[Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        settings, files = self.folder / "settings.json", list(self.folder.glob("[!.]*"))
        require(not files or settings in files, "it holds other files")
        lock = sqlite3.connect(self.folder / ".lock", timeout=0)  # a lock that dies with us
        cleanup.callback(lock.close)
        lock.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
        if settings.exists():
            self._compare(json.loads(settings.read_text("utf-8")))
        if len(files) > 1:  # else it is new, or died before its first checkpoint
            with np.load(self.folder / "checkpoint.npz") as file:
                self._restore(file)

    def _compare(self, old: dict[str, Any]) -> None:
        ours = old["format"] == 1 and old["lesson"] == self.about.name
        require(ours, "another lesson or format made it")
        free = self.about.may_change | {"EVAL_EVERY", "EVAL_ENVS", "FINAL_EPISODES"}
        changed = [
            f"{flag(name)} {shlex.quote(value if isinstance(value, str) else json.dumps(value))}"
            for name, value in old["constants"].items()
            if name not in free and self.given.get(name, value) != value
        ]
        require(not changed, f"to go on, add {' '.join(changed)}{self.about.on_change}")
        for name, layers in self.settings["networks"].items():
            theirs = [layer for layer in old["networks"][name] if layer != "InputLayer"]
            require(theirs == layers, f"its {name} network differs from this one")

    def _restore(self, file: Any) -> None:
        for name, item in self.saved.items():
            if isinstance(item, list):
                item[:] = json.loads(file[f"{name}/0"].tobytes())
                continue
            for i in range(len(item.variables)):
                variable, stored = item.variables[i], file[f"{name}/{i}"]
                if isinstance(variable, np.ndarray):  # of a buffer, only the rows that are filled
                    np.copyto(variable, stored[: len(variable)] if stored.ndim else stored)
                else:
                    variable.assign(stored)
        self.step, self.seconds, self.episodes, evaluations = json.loads(file["progress"].item())
        self.evaluations = [_Evaluation(*row) for row in evaluations]


# %% shared="curve"
# Draw the moving reward curve. In a notebook, it grows as training goes.
class _Curve(_Resuming):
    page: Any = None
    next_drawing = 0.0

    def plot(self, path: Path) -> None:
        _, steps, returns, _, _ = np.reshape(self.episodes, (-1, 5)).T
        tested_at, _, scores, _ = np.reshape(self.evaluations, (-1, 4)).T
        window = self.given["MOVING_AVERAGE_EPISODES"]
        moving = [returns[max(0, i + 1 - window) : i + 1].mean() for i in range(len(returns))]
        last = np.diff(steps, append=np.inf) > 0  # of the episodes that share a step
        across, up, dots = self.words
        axes = plt.figure(figsize=(8, 4.5), layout="constrained").gca()
        axes.plot(steps, returns, ".", color="0.75", markersize=3, label=dots)
        axes.plot(steps[last], np.array(moving)[last], lw=2, label=f"moving average of {window}")
        axes.plot(tested_at, scores, "o", label="evaluation")
        if self.goal is not None:
            axes.axhline(self.goal, color="green", linestyle="--", linewidth=1, label="goal")
        axes.set_title(f"{self.about.name} on {self.task}", parse_math=False)
        axes.set(xlabel=across, ylabel=up)
        axes.figure.legend(loc="outside lower center", ncols=4, frameon=False)
        plt.gcf().savefig(path, dpi=120)  # `plt.savefig` would draw it a second time

    def _draw(self) -> None:
        began = time.monotonic()
        self.write("reward.png", self.plot)
        if _in_kernel():
            from IPython import display

            plt.close()
            self.page = self.page or display.display("", display_id=True)
            self.page.update(display.Image((self.folder / "reward.png").read_bytes(), width=720))
        self.next_drawing = time.monotonic() + 10 * (time.monotonic() - began)


# %% shared="progress"
# Keep the books, and evaluate and save when they are due.
class _Progress(_Curve):
    bar: Any
    writer: Any
    rng: np.random.Generator
    started: float
    best_score: float | None = None

    def new_seed(self) -> int:
        return int(self.rng.integers(2**31, 2**32))  # evaluation uses the small numbers

    def record_episode(self, total: float, length: int) -> None:
        self.log(episode_return=total)
        self.episodes.append([len(self.episodes) + 1, self.step, total, length, self.seconds])

    def log(self, now: bool = False, **signals: Any) -> None:
        """Gather signals, and send their means to TensorBoard whenever the bar moves."""
        self.seconds = round(time.perf_counter() - self.started, 3)
        for name, value in signals.items():
            self.signals.setdefault(name, []).append(finite(f"the {name}", float(value)))
        if self.bar.update(min(self.step, self.bar.total) - self.bar.n) or now:
            with self.writer.as_default(self.step):
                for name in list(self.signals):
                    tf.summary.scalar(name, np.mean(self.signals.pop(name)))

    def evaluation_due(self) -> bool:
        last, every = self.evaluations[-1].step if self.evaluations else 0, self.given["EVAL_EVERY"]
        due = self.step // every > last // every or last < self.given["TOTAL_STEPS"] <= self.step
        return bool(due and self.given["EVAL_EPISODES"])

    def _score(self, policy: keras.Model) -> dict[str, float]:
        paused, self.evaluating = time.perf_counter(), True
        try:
            return self.about.evaluate(policy, range(self.given["EVAL_EPISODES"]))
        finally:
            self.evaluating = False
            self.started += time.perf_counter() - paused  # evaluating is off the clock

    def _evaluate(self) -> None:
        scores = self._score(self.policy)
        mean = scores["mean_return"]
        if not self.about.keep_best:
            for episode in getattr(scores, "episodes", []):
                self.record_episode(sum(episode.rewards), len(episode.rewards))
        self.log(True, **{f"evaluation/{name}": score for name, score in scores.items()})
        if self.best_score is None or mean >= self.best_score:
            self.best_score = mean
            self.best_policy.set_weights(self.policy.get_weights())
        self.evaluations.append(_Evaluation(self.step, self.seconds, mean, scores["std_return"]))
        self.bar.set_postfix(evaluation=f"{mean:.1f}")

    def keep_going(self, refresh: Callable[[], object] = lambda: None) -> bool:
        """`refresh` brings the networks up to date, if they are kept somewhere else."""
        more, aim = self.step < self.given["TOTAL_STEPS"], self.given["STOP_AT_RETURN"]
        with contextlib.suppress(_Leave):
            due = self.evaluation_due() and not self.interrupted
            if self.keep_best and self.evaluations and self.best_score is None and (more or due):
                # The run has been resumed, and the environment may have been edited since.
                self.best_score = self._score(self.best_policy)["mean_return"]
            if due:
                refresh()
                self._evaluate()
        if time.monotonic() >= self.next_save:
            refresh()
            self.save()
        if _in_kernel() and self.episodes and time.monotonic() >= self.next_drawing:
            self._draw()
        solved = aim is not None and self.best_score is not None and self.best_score >= aim
        return bool(more and not (solved or self.interrupted))


class _Leave(KeyboardInterrupt):
    """A signal has come while nothing that we save is half changed, so we need not wait."""


# %% shared="advice"
# Say so, in one line, if the result is of no use.
def _beats(a: Any, b: Any) -> bool:
    """Say whether one sample's mean is above another's by more than luck would explain."""
    return bool(np.mean(a) - np.mean(b) > 3 * np.sqrt(np.var(a) / len(a) + np.var(b) / len(b)))


def _advice(run: _Progress, tests: list[_Episode]) -> str:
    _, _, returns, _, _ = np.reshape(run.episodes, (-1, 5)).T
    n = min(50, len(returns) // 3) if run.keep_best else 0  # else they are not training's own
    first, last, final = returns[:n], returns[-n:], [sum(test.rewards) for test in tests]
    stuck = n > 1 and not _beats(final, first) and not _beats(last, first)
    if len(run.evaluations) > 1 and run.goal is not None:
        start, best = run.evaluations[0], max(run.evaluations, key=lambda e: e.mean_return)
        luck = 3 * np.hypot(start.std_return, best.std_return) / run.given["EVAL_EPISODES"] ** 0.5
        stuck = stuck or best.mean_return <= start.mean_return + luck < run.goal
    limit = 200 if stuck else 1_000
    seen, paid = [test.last_observation for test in tests], [np.abs(t.rewards).max() for t in tests]
    for name, size in ("observations", np.abs(seen).max()), ("rewards", max(paid)):
        if name not in run.about.scales and size and not 1 / limit <= size <= limit:
            cure = "Scale them to about 1, or use advanced/ppo_inventory.py, which does."
            return f"This lesson learns badly from {name} on a scale of {size:.3g}. {cure}"
    if any("cut_by_the_lesson" in test.last_info for test in tests):
        cure = "If they should be longer, raise --max-episode-steps."
        return f"Episodes were cut at our limit of {run.given['MAX_EPISODE_STEPS']:,} steps. {cure}"
    if n > 1 and _beats(last, final) and last.mean() - np.mean(final) > abs(last.mean()) / 4:
        cure = "Train longer, or let the observation show what the agent must remember."
        return f"Greedy play is far worse than sampled play ({last.mean():.3g}). {cure}"
    cure = "Raise --total-steps, or read docs/debugging.md."
    return f"Nothing improved, or only at the very start. {cure}" if stuck else ""


# %% shared="training"
# Start and end a run. Ctrl-C saves it, and a second Ctrl-C ends it whatever it is doing.
class _Training(_Progress):
    echo_until = 0.0

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Open the folder before the training loop, and save everything after it."""
        self.given = self.about.constants()
        with contextlib.ExitStack() as self.cleanup:
            self._begin(self.cleanup)
            try:
                with contextlib.suppress(_Leave):
                    yield
                self.save()
            except FloatingPointError as error:
                kept = f"The last good checkpoint is in {self.folder}."
                raise Stop(f"Stopped at step {self.step}: {error}. {kept}", 1) from None
            except Exception as error:
                if not isinstance(error, Stop):  # most likely a bug in the environment
                    self.save()
                    error.add_note(f"Saved in {self.folder}. tools/check.py examines environments.")
                raise
            self._draw()
        if self.interrupted:
            again = f"the same command with --run-dir {shlex.quote(str(self.folder))}"
            raise Stop(f"Saved at step {self.step}. To go on, run {again}", 128 + self.interrupted)

    def _begin(self, cleanup: contextlib.ExitStack[Any]) -> None:
        try:
            self.open(cleanup)
        except Exception as error:
            why = error if isinstance(error, Stop) else f"it is damaged or unusable ({error})"
            why = "another run is using it" if "database is locked" in str(error) else why
            raise Stop(f"Cannot use {self.folder}: {why}\nOr use a new --run-dir.") from None
        numbers = [signal.SIGINT, signal.SIGTERM]
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            numbers.append(signal.SIGHUP)  # a closed terminal, unless `nohup` started us
        for number in numbers:
            cleanup.callback(signal.signal, number, signal.signal(number, self.interrupt))
        self.save()
        self.write(f"code_from_step_{self.step}.py", lambda p: p.write_bytes(_source().encode()))
        self.writer = tf.summary.create_file_writer(str(self.folder), flush_millis=5_000)
        cleanup.callback(self.writer.close)
        bar = tqdm(total=self.given["TOTAL_STEPS"], ascii=True, mininterval=0.25)
        self.bar = cleanup.enter_context(bar)
        self.rng = np.random.default_rng([self.given["SEED"], self.step])
        self.started = time.perf_counter() - self.seconds

    def closing(self, env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
        """Return the environment, which will be closed when training ends."""
        self.cleanup.callback(env.close)
        return env

    def interrupt(self, number: int, frame: Any) -> None:
        if self.interrupted:
            # One event can send two signals: a closed terminal does, and so does `timeout`.
            if number in (signal.SIGINT, signal.SIGTERM) and time.monotonic() > self.echo_until:
                if _in_kernel():
                    raise KeyboardInterrupt
                os._exit(128 + number)  # any workers are watching us, and will follow
            return
        self.interrupted, self.echo_until = number, time.monotonic() + 0.1
        with contextlib.suppress(OSError):
            os.write(2, b"\nStopping to save. Press Ctrl-C again to end at once, without saving.\n")
        callers = [caller.f_locals.get("self") for caller, _ in traceback.walk_stack(frame)]
        playing = any(isinstance(caller, gym.Env) for caller in callers)
        if self.evaluating or (playing and not any(caller is self.cleanup for caller in callers)):
            raise _Leave  # or else the loop stops at its next `keep_going`

    def finish(self, scores: dict[str, float]) -> None:
        """Save and report the final test's scores, and show the plot."""
        tests = getattr(scores, "episodes", [])
        final = {"step": self.step, **scores, "returns": [sum(test.rewards) for test in tests]}
        self.write("final.json", lambda path: path.write_text(json.dumps(final, default=float)))
        report = ", ".join(f"{name.replace('_', ' ')} {x:.2f}" for name, x in scores.items())
        text = f"Best policy on fresh episodes: {report}\nThe plot and the run are in {self.folder}"
        text += f"\n{_advice(self, tests)}" if tests else ""
        print(text.strip().encode("ascii", "backslashreplace").decode())
        if _in_kernel() or (sys.stdout.isatty() and plt.get_backend().lower() != "agg"):
            plt.show()


# %% shared="play on the page"
# Show the agent at play, in a notebook.
def _show_play(policy: keras.Model, make: Callable[..., gym.Env[Any, Any]]) -> None:
    from io import BytesIO

    from IPython import display
    from PIL import Image

    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # draw on the page, not in a window
    frames, gif, ended = list[Any](), BytesIO(), False
    try:
        with make(render_mode="rgb_array") as env:
            act, seen = _greedy(policy, env), env.reset(seed=_TEST_SEED)[0]
            while len(frames) < 250 and not ended:
                frames.append(Image.fromarray(np.asarray(env.render())))
                frames[-1].thumbnail((360, 360))
                seen, _, terminated, truncated, _ = env.step(act(seen[None])[0])
                ended = terminated or truncated
    except Exception as error:  # no render mode, no graphics library, no screen...
        return print(f"The agent cannot be shown, as the game cannot draw itself here: {error}")
    pause = max(20, 1000 / env.metadata.get("render_fps", 25))  # milliseconds
    frames[0].save(gif, "GIF", save_all=True, append_images=frames[1:], duration=pause, loop=0)
    display.display(display.Image(gif.getvalue(), format="gif"))


# %%
# Tell the housekeeping what is particular to this lesson.
LESSON = "ppo_continuous_cartpole"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME, scales=("observations",))
        super().__init__(policy, saved, env_spec, about)


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# In TensorBoard, `kl` shows how far each rollout moved the policy. With `--objective kl`, watch
# `kl_weight` step up and down to hold it near its target.


# %% shared="lesson"
def lesson() -> None:
    """Train, then test the best policy on episodes that it has never seen."""
    global agent, run  # in a notebook they remain, for you to question
    env = _try_out(make_env, ENV_ID)
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    run.finish(evaluate(run.best_policy, range(_TEST_SEED, _TEST_SEED + FINAL_EPISODES)))
    if IN_NOTEBOOK:
        _show_play(run.best_policy, make_env)


# %% shared="main"
def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()


# %% [markdown]
# ## Try this
#
# 1. `--epochs 1`. Each step is now used once, as in A3C. Learning is slower, and on most seeds the
#    run ends well short of 500.
# 2. `--clip-range 1000`. This takes the brake off. Ten passes over each rollout now carry the
#    policy too far. The curve is lower on average, and on some seeds it collapses.
# 3. `--objective kl --kl-target 0.0005`. A very short leash: a twentieth of the usual KL for each
#    rollout. The curve rises more slowly, and still gets to 500.
