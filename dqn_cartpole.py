# %% [markdown]
"""
# Lesson 2. DQN: learn what each action is worth

REINFORCE waits for an episode to end, learns from it once and throws it away. This lesson drops
both habits. It learns how much reward each action leads to, from single steps, and it reuses
every step many times. There is no policy network at all: the agent takes the action that it
rates highest. The method is Q-learning, and with a neural network it is a deep Q-network, DQN.

Papers: Mnih et al., "Human-level control through deep reinforcement learning" (2015), and
van Hasselt, Guez and Silver, "Deep reinforcement learning with double Q-learning" (2016).

    python dqn_cartpole.py                # train, then plot
    python dqn_cartpole.py --n-envs 1     # every constant is also a flag; --help lists them

You should see the return climb from about 20 to 500 in under a minute, often with a fall or
two on the way.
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


# %% [markdown]
# ## Constants
#
# Skim these now and come back to play with them. Each is explained where it is first used.

# %%
ENV_ID: str = "CartPole-v1"  # any Gymnasium id with discrete actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 50_000  # train for at least this many environment steps

GAMMA: float = 0.99  # the discount; raise it to look further ahead, and values settle later
HIDDEN_UNITS: int = 64  # the width of the network; wider can learn more, and runs slower
LEARNING_RATE: float = 0.016  # the rate at the start; higher learns sooner, and less steadily
FINAL_LEARNING_RATE: float = 0.0005  # the rate in the end; too high, and good play does not last
LEARNING_RATE_DECAY_STEPS: int = 20_000  # steps over which the rate falls; more settles later
N_ENVS: int = 8  # environments played side by side; more makes each step cheaper
BUFFER_SIZE: int = 100_000  # transitions remembered; more keeps old mistakes in mind for longer
WARMUP_STEPS: int = 1_000  # steps before learning starts; more gives the first batches variety
BATCH_SIZE: int = 64  # transitions in one update; more is steadier and slower
STEPS_PER_BURST: int = 128  # steps played between bursts; more means less learning per step
UPDATES_PER_BURST: int = 64  # updates in one burst; more gets more out of each step
TARGET_UPDATE_EVERY: int = 32  # updates between copies to the target network; more is slower
DOUBLE_DQN: bool = True  # one network picks the next action and the other rates it
FINAL_EPSILON: float = 0.01  # the share of random actions in the end; more lowers the curve
EPSILON_DECAY_STEPS: int = 6_000  # steps over which epsilon falls; more explores for longer

# Bookkeeping, which is the same in every lesson:
EVAL_EVERY: int = 10_000  # steps between evaluations
EVAL_EPISODES: int = 20  # episodes in an evaluation; more picks more surely, 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 100  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## The plan
#
# The game is lesson 1's. A network rates each action a in each state s, and we call its rating
# Q(s, a). Playing and learning are now two loops, which meet only in a store of past steps and in
# the network itself:
#
#     ┌───────────┐  its best action,   ┌─────────────┐
#     │ Q-network │ ──────────────────▶ │ environment │
#     └───────────┘  or a random one    └─────────────┘
#       ▲       │                              │ each step: s, a, r, s′
#       │       │ a copy, now and then         ▼
#       │       ▼                       ┌───────────────┐
#       │   ┌────────────────┐   s′     │ replay buffer │
#       │   │ target network │ ◀─────── │               │
#       │   └────────────────┘          └───────────────┘
#       │       │ what s′ is worth             │ a random batch of s, a, r
#       │       ▼                              ▼
#     ┌─────────────────────────────────────────────────┐
#     │ move Q(s, a) towards r + γ · what s′ is worth   │
#     └─────────────────────────────────────────────────┘

# %% [markdown]
# ## The Q-network
#
# Lesson 1's value V(s) was the discounted reward that our policy could expect from state s on.
# Here we ask instead what the *best possible* play would earn. The **action value** Q(s, a) is
# what you get by taking action a first, and playing perfectly after that. Whoever knows Q needs no
# other policy. The best action is the one with the highest Q, and the state is worth that much:
#
#     V(s) = max Q(s, ·)
#
# The dot stands for "each action". Our network reads a state and gives all of its Q-values at
# once, one for each action.


# %% shared="relu network"
def build_network(inputs: int, outputs: int) -> keras.Model:
    """Return a network that maps (batch, inputs) to (batch, outputs)."""
    return keras.Sequential(
        [
            keras.Input((inputs,)),
            keras.layers.Dense(HIDDEN_UNITS, activation="relu"),
            keras.layers.Dense(HIDDEN_UNITS, activation="relu"),
            keras.layers.Dense(outputs),
        ]
    )


# %% [markdown]
# Two states go in, and for each come two Q-values: push left, push right. They are not
# probabilities, but amounts of reward. A new network's are small and mean nothing. In truth, the
# safe pole is worth 100 to a perfect player, and the falling one about 1.

# %%
if IN_NOTEBOOK:
    keras.utils.set_random_seed(0)
    two_states = np.array([[0, 0, 0.02, 0], [0, 0, 0.2, 2]], np.float32)  # safe, and falling
    first_guesses = build_network(inputs=4, outputs=2)(two_states).numpy()
    print("Q:", first_guesses.round(2), sep="\n")
    print("best actions:", first_guesses.argmax(axis=1), " V:", first_guesses.max(axis=1).round(2))

# %% [markdown]
# ## Learning a guess from a guess
#
# Nobody gives us the true Q to fit. But Q must agree with itself. An action is worth the reward
# that it brings, plus the discounted worth of the state that it leads to. This is the **Bellman
# equation**. One step of play leaves a **transition**, (s, a, r, s′, terminated), which gives one
# sample of the equation's right-hand side, the **target** y:
#
#     y = r + γ · (1 − terminated) · V(s′)          loss = mean((Q(s, a) − y)²)
#
# V(s′) is only the network's own guess. Still, y holds one real reward more than Q(s, a) did,
# so each round of fitting carries the truth one step further back. Leaning on your own later
# estimate is called **bootstrapping**, and y is a **temporal-difference (TD)** target.
#
# Here the two ways of ending part company. After `terminated` nothing more can be earned, so the
# second term goes. After `truncated` it stays, and supplies the rewards that REINFORCE had to
# leave out. Mix the two up, and you teach the agent that a perfectly upright pole is now and
# then worth nothing, for a reason that it cannot see.


# %% exercise="td_targets" shared="td_targets"
def td_targets(rewards: tf.Tensor, next_values: tf.Tensor, terminated: tf.Tensor) -> tf.Tensor:
    """Return y. Everything is (batch,), and `terminated` is 0 or 1."""
    return rewards + GAMMA * (1.0 - terminated) * next_values


# %% exercise="value_loss" shared="value_loss"
def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


# %% shared="descend"
def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


# %% [markdown]
# Watch the truth travel back. Take a row of 30 states, each of which pays 1 and leads to the next,
# with a fall at the end. A table of guesses stands in for the network: it starts at 0, and in each
# round every guess becomes its own target. After 5 rounds, only the last 5 states are right. The
# others have heard of 5 rewards, and not yet of the fall.

# %%
if IN_NOTEBOOK:
    guesses, falls = np.zeros(30), np.arange(30) == 29
    plt.figure(figsize=(6, 3))
    for rounds in range(1, 31):
        guesses = td_targets(np.ones(30), next_values=np.append(guesses[1:], 0), terminated=falls)
        if rounds in (1, 5, 15, 30):
            plt.plot(guesses, ".-", label=f"after round {rounds}")
    plt.gca().set(xlabel="state (the last one ends in a fall)", ylabel="guessed value")
    plt.legend()
    plt.show()

# %% [markdown]
# ## Two weak spots
#
# A network is less well behaved than that table, in two ways. Each has a standard cure.
#
# ### The target network
#
# **The target moves.** Raising Q(s, a) also raises Q in the similar state s′, which raises y, so
# the network can chase its own tail. We therefore read V(s′) from a **target network**, Q_target:
# a frozen copy that we refresh every `TARGET_UPDATE_EVERY` updates. Each refresh starts one of the
# rounds above.
#
# ### Double DQN
#
# **The maximum flatters.** Every Q is a little off, and `max` tends to pick one that is off on
# the high side. **Double DQN** lets the learning network choose and the target network rate, so
# an action that was picked for a lucky error is not rated with that same error:
#
#     plain:   V(s′) = max Q_target(s′, ·)
#     double:  V(s′) = Q_target(s′, a′),  where a′ = argmax Q(s′, ·)
#
# (argmax is the action that has the maximum.) The 2015 paper also limits the size of rewards and of
# errors, so that one learning rate suits dozens of Atari games. With one small game we need not.


# %% exercise="next_state_values"
def next_state_values(next_q: tf.Tensor, next_target_q: tf.Tensor) -> tf.Tensor:
    """Return V(s′) as (batch,), from both networks' (batch, actions) ratings of s′."""
    chosen = tf.argmax(next_q if DOUBLE_DQN else next_target_q, axis=1)
    return tf.gather(next_target_q, chosen, batch_dims=1)


# %% [markdown]
# Suppose that both actions are truly worth 0, and each network is off by a random amount of about
# 1. A network that rates its own choice finds value where there is none. A second opinion does not.
# (The real target network is an old copy, whose errors are partly the same, so it helps less.)

# %%
if IN_NOTEBOOK:
    one, other = np.random.default_rng(0).standard_normal((2, 10_000, 2))
    print(f"one network chooses and rates: mean V = {np.mean(next_state_values(one, one)):.2f}")
    print(f"one chooses, the other rates:  mean V = {np.mean(next_state_values(one, other)):.2f}")

# %% [markdown]
# ## Exploring
#
# An agent that always takes its best-rated action never finds out that it has rated another too
# low. So with probability ε (epsilon) it acts at random instead. This is an **ε-greedy** policy.
# At first the ratings mean nothing and ε is 1. It then falls in a straight line, reaches a small
# floor after `EPSILON_DECAY_STEPS` steps, and stays there:
#
#     ε = 1 + progress · (FINAL_EPSILON − 1),   where progress = min(step / EPSILON_DECAY_STEPS, 1)


# %% exercise="epsilon_at epsilon_greedy" shared="epsilon"
def epsilon_at(step: int) -> float:
    """Return ε after this many environment steps."""
    progress = min(step / EPSILON_DECAY_STEPS, 1.0)
    return 1.0 + progress * (FINAL_EPSILON - 1.0)


def epsilon_greedy(q_values: np.ndarray, epsilon: float, rng: np.random.Generator) -> list[int]:
    """Pick one action for each row of `q_values`, which is (environments, actions)."""
    choices, greedy = q_values.shape[1], q_values.argmax(axis=1)
    return [int(rng.integers(choices) if rng.random() < epsilon else best) for best in greedy]


# %% [markdown]
# The random phase is only a short opening. The floor stays, so the agent never quite stops trying
# the action that it rates lower.

# %%
if IN_NOTEBOOK:
    moments = range(0, 3 * EPSILON_DECAY_STEPS, 1 + EPSILON_DECAY_STEPS // 100)
    plt.figure(figsize=(6, 2.5))
    plt.plot(moments, [epsilon_at(moment) for moment in moments])
    plt.gca().set(xlabel="environment steps", ylabel="ε", ylim=(0, 1.05))
    plt.show()

# %% [markdown]
# ## Bold at first, careful later
#
# This is no part of DQN, but a habit from all of deep learning. Here it halves the steps that the
# agent needs. A new network's values are far from the truth, and a high learning rate closes the
# gap sooner. Later it does harm. While the pole is safe, one wrong push can be undone, so the two
# Q-values are close. A big update can swap them in many states at once, and a run of wrong pushes
# drops the pole.
#
# So the learning rate α (alpha) falls in a straight line, as ε does: from `LEARNING_RATE` to
# `FINAL_LEARNING_RATE`, over `LEARNING_RATE_DECAY_STEPS` environment steps.


# %%
def learning_rate_at(step: int) -> float:
    """Return α after this many environment steps. It never rises above LEARNING_RATE."""
    progress = min(step / LEARNING_RATE_DECAY_STEPS, 1.0)
    return LEARNING_RATE - progress * max(LEARNING_RATE - FINAL_LEARNING_RATE, 0.0)


# %% [markdown]
# Each target y is a single sample, and so is noisy. In place of a network, let one number chase
# targets whose mean is 100, by moving a share α of the way to each. With a low α it is slow to
# arrive, and with a high one it never stands still. Let α fall over the first 500 updates, and it
# has neither fault.

# %%
if IN_NOTEBOOK:
    noisy_targets = np.random.default_rng(0).normal(100, 100, 2_000)
    rates = [learning_rate_at(i * LEARNING_RATE_DECAY_STEPS // 500) for i in range(2_000)]
    schedules = {"high": [rates[0]] * 2_000, "low": [rates[-1]] * 2_000, "high, then low": rates}
    plt.figure(figsize=(6, 3))
    for label, alphas in schedules.items():
        trail = [0.0]
        for alpha, y in zip(alphas, noisy_targets, strict=True):
            trail.append(trail[-1] + alpha * (y - trail[-1]))
        plt.plot(trail, label=label)
    plt.axhline(100, color="0.6", linestyle="--")
    plt.gca().set(xlabel="updates", ylabel="the guess")
    plt.legend(title="α")
    plt.show()

# %% [markdown]
# ## The replay buffer
#
# A transition is a fact about the game, and stays true however the policy changes. So, unlike
# REINFORCE, we may learn from old experience, and from random moves. Methods that can are called
# **off-policy**.
#
# We keep transitions in a **replay buffer** and learn from random batches of them. That uses
# each many times. It also mixes them: consecutive steps are nearly alike, and a network fed only
# those would fit the last second of play and forget the rest. When the buffer is full, each new
# transition replaces the oldest.
#
# We will play for a while, and then make several updates in a row, which we call a **burst**. So
# `sample` draws a whole burst's batches at once. Read `add` and `sample`: the rest only makes room.


# %% shared="require_memory"
def require_memory(size: int, cure: str = "Lower --buffer-size.") -> None:
    """Refuse now: NumPy takes memory only as it is written, so we would fail hours from now."""
    known = os.name == "posix"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 128e9
    require(size < 0.8 * memory, f"That needs {size / 1e9:,.0f} GB of memory. {cure}")


# %% shared="burst shape"
def _burst_shape() -> tuple[int, ...]:
    return UPDATES_PER_BURST, BATCH_SIZE


# %% shared="replay buffer"
class ReplayBuffer:
    """The latest BUFFER_SIZE transitions, as one array for each part."""

    def __init__(self, inputs: int, outputs: int = 0) -> None:
        """An action is one whole number, or else a vector of `outputs` numbers."""
        shapes = [(inputs,), (outputs,) if outputs else (), (), (inputs,), ()]  # s, a, r, s′, end
        row = 4 * (2 * inputs + outputs + 3)  # bytes
        require_memory(row * BUFFER_SIZE)
        cure = "Lower --batch-size or --updates-per-burst."  # a burst is copied several times over
        require_memory(8 * (row + 8) * int(np.prod(_burst_shape())), cure)
        self.columns = [np.zeros((BUFFER_SIZE, *shape), np.float32) for shape in shapes]
        self.added = np.array(0)  # an array, so that a checkpoint can restore it in place

    def add(self, *transition: Any) -> None:
        row = int(self.added) % BUFFER_SIZE  # wraps around to the oldest
        for column, value in zip(self.columns, transition, strict=True):
            column[row] = value
        self.added += 1

    def sample(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Draw all the batches of one burst: s, a, r, s′ and terminated."""
        filled = min(int(self.added), BUFFER_SIZE)  # the other rows are still zeros
        rows = rng.integers(filled, size=_burst_shape())
        return [column.take(rows, axis=0) for column in self.columns]

    @property
    def variables(self) -> list[np.ndarray]:
        """What a checkpoint keeps: the count, and the rows that are filled."""
        return [self.added, *(column[: int(self.added)] for column in self.columns)]


# %% [markdown]
# Fill a buffer with 1,000 steps of random play, and draw from it. The first axis counts the
# updates in a burst, and the second the transitions in a batch. Few of them are falls, yet those
# few are the only anchor that the values have.

# %%
if IN_NOTEBOOK:
    memory, dice = ReplayBuffer(inputs=4), np.random.default_rng(0)
    with gym.make("CartPole-v1") as game:
        state, info = game.reset(seed=0)
        for push in dice.integers(2, size=1_000):
            next_state, paid, fallen, timed_out, info = game.step(push)
            memory.add(state, push, paid, next_state, fallen)
            state = game.reset()[0] if fallen or timed_out else next_state
    drawn = memory.sample(dice)
    for symbol, part in zip(["s", "a", "r", "s′", "terminated"], drawn, strict=True):
        print(f"{symbol:10} {part.shape}")
    print(f"falls: {drawn[-1].mean():.0%}")

# %% [markdown]
# ## Acting quickly
#
# That is all of DQN's ideas. This section and the next add one speed trick each.
#
# The first is lesson 1's: the agent plays with a copy of its weights in NumPy.


# %% shared="relu in NumPy"
def numpy_forward(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    """Do what `build_network` does. `weights` is matrix, bias, matrix, bias, and so on."""
    for i in range(0, len(weights) - 2, 2):
        x = np.maximum(x @ weights[i] + weights[i + 1], 0)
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
# Read `update` first: it puts the equations above together.
#
# One update is so little arithmetic that calling TensorFlow would again be most of the cost. So a
# whole burst is one call, which `jit_compile` hands to XLA, TensorFlow's compiler, to turn into
# machine code. That takes a second or two at the start, and makes each update far cheaper.
#
# Two lines in `update` only help the compiler. `switch_case` is an `if`, in the form that XLA runs
# fastest. `do_not_convert` spares TensorFlow a search of the code for `if`s and loops on tensors.


# %%
class Agent:
    """A Q-network, its frozen copy, a replay buffer, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        self.buffer = ReplayBuffer(inputs)
        self.network = build_network(inputs, gym.spaces.flatdim(env.action_space))
        self.target_network = keras.models.clone_model(self.network)
        self.policy = self.network  # playing greedily needs nothing but Q
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE)  # `train` lowers it as we go
        self.optimizer.build(self.network.trainable_variables)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "network": self.network,
            "target_network": self.target_network,
            "optimizer": self.optimizer,
            "buffer": self.buffer,
        }
        self.forward = fast_forward(self.network)
        self.learn = tf.function(self.burst, jit_compile=True)

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) for each observation, as (batch,)."""
        return tf.reduce_max(self.network(observations), axis=1)

    def refresh_target(self) -> None:
        """Copy the network's weights into the target network."""
        for old, new in zip(self.target_network.weights, self.network.weights, strict=True):
            old.assign(new)

    @tf.autograph.experimental.do_not_convert  # remove this if you add an `if` on a tensor
    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Take one gradient step on a batch of transitions."""
        observations, actions, rewards, next_observations, terminated = batch
        # The target's age, in updates, wraps round to 0 when a refresh is due. It starts at 0 too.
        age = tf.cast(self.optimizer.iterations % TARGET_UPDATE_EVERY, tf.int32)
        tf.switch_case(age, {0: self.refresh_target}, default=lambda: None)

        # Outside the tape: Q(s, a) should move towards y, and not y towards Q(s, a).
        next_q = self.network(next_observations)
        next_values = next_state_values(next_q, self.target_network(next_observations))
        targets = td_targets(rewards, next_values, terminated)
        with tf.GradientTape() as tape:
            q = tf.gather(self.network(observations), tf.cast(actions, tf.int32), batch_dims=1)
            loss = value_loss(q, targets)
        descend(self.optimizer, self.network, tape, loss)
        return {"value_loss": loss, "mean_q": tf.reduce_mean(q)}

    def burst(self, batches: list[tf.Tensor]) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """Run one update on each batch. Return the new weights and the last update's signals."""
        signals = {"value_loss": 0.0, "mean_q": 0.0}
        for i in tf.range(UPDATES_PER_BURST):
            signals = self.update([column[i] for column in batches])
        return [tf.identity(w) for w in self.network.trainable_variables], signals


# %% [markdown]
# Now let an agent learn from that buffer of random play, without playing at all. Its Q-values
# climb as rewards are handed back, round by round, and it learns to tell the safe pole from the
# falling one. It has never seen a good game: this is what off-policy means.

# %%
if IN_NOTEBOOK:
    novice, history = Agent(gym.make("CartPole-v1")), []
    for _ in range(30):
        novice.learn(memory.sample(dice))
        history.append(novice.values(two_states))
    plt.figure(figsize=(6, 3))
    plt.plot(range(1, 31), history, label=["a safe pole", "a falling pole"])
    plt.gca().set(xlabel="bursts", ylabel="V(s) = max Q(s, ·)")
    plt.legend()
    plt.show()

# %% [markdown]
# ## Any game, in one plain form (safe to skip)
#
# As in lesson 1, `make_env` gives flat observations, actions counted from 0, and a time limit.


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


# %% shared="make_env for discrete actions"
def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, actions counted from 0 and a time limit."""
    return _Plain(_count_from_zero(_make(ENV_ID, **ENV_KWARGS | options)))


# %% [markdown]
# ## The training loop
#
# Play some steps into the buffer, learn a burst from it, and repeat. Episodes simply carry on
# across bursts. `N_ENVS` environments take their steps together, so that one pass through the
# network serves them all. Learning waits out a **warm-up**, because a buffer of a few
# transitions would only be learned by heart.


# %%
def train(agent: Agent, run: Run) -> None:
    """Alternate between playing and learning."""
    envs = [run.closing(make_env()) for _ in range(N_ENVS)]
    observations = np.stack([env.reset(seed=run.new_seed())[0] for env in envs])
    returns, lengths = [0.0] * N_ENVS, [0] * N_ENVS
    weights = [w.numpy() for w in agent.network.trainable_variables]
    while run.keep_going():
        epsilon = epsilon_at(run.step)
        for _ in range(0, STEPS_PER_BURST, N_ENVS):
            actions = epsilon_greedy(agent.forward(weights, observations), epsilon, run.rng)
            for i, env in enumerate(envs):
                run.step += 1
                next_observation, reward, terminated, truncated, _ = env.step(actions[i])
                # Store s′ before any reset, and `terminated` alone: a time-out is no ending.
                agent.buffer.add(observations[i], actions[i], reward, next_observation, terminated)
                observations[i] = next_observation
                returns[i] += float(reward)
                lengths[i] += 1
                if terminated or truncated:
                    run.record_episode(returns[i], lengths[i])
                    observations[i], returns[i], lengths[i] = env.reset()[0], 0.0, 0

        if run.step >= WARMUP_STEPS:
            agent.optimizer.learning_rate = learning_rate_at(run.step)
            new_weights, signals = agent.learn(agent.buffer.sample(run.rng))
            weights = [w.numpy() for w in new_weights]
            run.log(epsilon=epsilon, **signals)


# %% [markdown]
# ## Evaluation
#
# As in lesson 1, with Q-values in place of logits, and so with ε = 0. Keeping the best policy
# matters more here: DQN can play perfectly and then, a few bursts later, badly. The code is
# lesson 1's, so skip it.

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


# %% shared="greedy in NumPy"
def _greedy(policy: keras.Model, env: gym.Env[Any, Any]) -> Callable[[np.ndarray], Any]:
    """Return a function from a batch of observations to the policy's favourite actions."""
    weights = [w.numpy() for w in policy.trainable_variables]
    if _agrees(policy, numpy_forward):
        return lambda observations: numpy_forward(weights, observations).argmax(axis=1)
    return lambda observations: policy.predict_on_batch(observations).argmax(axis=1)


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
# ## What did it learn?
#
# Come back here after the run, which draws these maps.
#
# `learned.png` has two maps like lesson 1's. On the left is how much better it is to push right
# than left, and the black line is where the agent changes its mind. Most of the map is nearly
# white: a safe pole survives either push, so the line wanders. The choice matters only in two
# stripes, red and blue, which are the last chance to prevent a fall. Beyond them the agent has
# hardly been, so the corners may hold anything: a second line, or values below 0.
#
# On the right is V, a plateau with a cliff at each of those stripes. In the dark corners the pole
# has not fallen yet, but the agent knows that it will. Read the plateau's height from the colour
# bar. A pole that never falls is worth 1 + γ + γ² + … = 1 / (1 − γ) = 100, so anything above that
# is error. It is often about 120, and now and then twice that. Double DQN mends one source of
# error, but any that is left is handed back as if it were reward, and piles up. The agent plays
# well all the same, since it needs only to rank the actions rightly.

# %%
from matplotlib.colors import CenteredNorm


def draw_learned(network: keras.Model, path: Path) -> None:
    """Draw what Q says over the pole's angle and rate of turn, with the cart at rest."""
    angles, turns = np.meshgrid(np.linspace(-0.21, 0.21, 101), np.linspace(-2, 2, 101))
    states = np.stack([0 * angles, 0 * angles, angles, turns], axis=-1, dtype=np.float32)
    q = network(states.reshape(-1, 4)).numpy().reshape(*angles.shape, 2)
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    lead, white_at_0 = q[..., 1] - q[..., 0], CenteredNorm()
    figure.colorbar(panels[0].pcolormesh(angles, turns, lead, cmap="RdBu_r", norm=white_at_0))
    panels[0].contour(angles, turns, lead, levels=[0], colors="black")
    panels[0].set_title("Q(s, right) − Q(s, left)")
    figure.colorbar(panels[1].pcolormesh(angles, turns, q.max(axis=-1)))
    panels[1].set_title("V(s) = max Q(s, ·)")
    figure.supxlabel("the pole's angle (radians)")
    figure.supylabel("its rate of turn (radians a second)")
    figure.savefig(path, dpi=120)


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
    require_between(1e-9, 1, "LEARNING_RATE", "FINAL_LEARNING_RATE")
    require_between(0, 1, "FINAL_EPSILON")
    require_between(0, 10**12, "WARMUP_STEPS")
    require_between(1, 10**12, "BUFFER_SIZE", "TARGET_UPDATE_EVERY")
    require_between(1, 10**12, "EPSILON_DECAY_STEPS", "LEARNING_RATE_DECAY_STEPS")
    require_between(1, 10_000, "HIDDEN_UNITS", "N_ENVS", "BATCH_SIZE")
    require_between(1, 10_000, "STEPS_PER_BURST", "UPDATES_PER_BURST")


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
LESSON = "dqn_cartpole"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
_DEFAULTS = constants()


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME)
        super().__init__(policy, saved, env_spec, about)

    def _compare(self, old: dict[str, Any]) -> None:
        """A run that began at a steady learning rate keeps it, and the defaults of its day."""
        if old["lesson"] == LESSON and "FINAL_LEARNING_RATE" not in old["constants"]:
            for name in "LEARNING_RATE", "FINAL_EPSILON":
                if self.given[name] == _DEFAULTS[name]:
                    self.given[name] = globals()[name] = old["constants"][name]
            globals()["FINAL_LEARNING_RATE"] = LEARNING_RATE
            del self.given["FINAL_LEARNING_RATE"]  # so that the next resume comes here too
            self.settings["constants"] = self.given
        super()._compare(old)


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# The evaluations often sit above the moving average, since training still takes random actions.
# The command `tensorboard --logdir runs` serves a page that plots all that we pass to `run.log`.
# There, `mean_q` is a batch's average Q. Watch it climb towards 100, and often past it.


# %% shared="lesson with maps"
def lesson() -> None:
    """Train, then test the best policy on episodes that it has never seen."""
    global agent, run  # in a notebook they remain, for you to question
    env = _try_out(make_env, ENV_ID)
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    if ENV_ID == "CartPole-v1":
        run.write("learned.png", lambda path: draw_learned(run.best_policy, path))
    run.finish(evaluate(run.best_policy, range(_TEST_SEED, _TEST_SEED + FINAL_EPISODES)))
    if IN_NOTEBOOK:
        _show_play(run.best_policy, make_env)


# %% shared="main"
def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()


# %% [markdown]
# In a notebook, `agent` and `run` are still there after training, so you can question them.
# Here are the safe pole and the falling one again.

# %%
if IN_NOTEBOOK and ENV_ID == "CartPole-v1":
    print("Q(s, left), Q(s, right):", agent.network(two_states).numpy().round(1), sep="\n")

# %% [markdown]
# ## Try this
#
# 1. `--target-update-every 2000`. Each copy to the target network carries the truth one step
#    further back, and the run now makes only 13 copies. That is too few to see a distant fall
#    coming, and the curve stays low.
# 2. `--final-learning-rate 0.016`. The rate now stays high. An evaluation will still catch a
#    perfect moment on most seeds, but the next bursts undo it, and the curve stays far lower.
# 3. `--double-dqn false`. Expect no clear change in the curve. Values that are too high do
#    little harm while both actions are too high together. Not every good idea shows on every task.
