# %% [markdown]
"""
# Lesson 13. Hogwild A3C: no locks, and a memory

Lesson 3 made two compromises. Its workers were threads, which Python lets run only one at a time,
and they queued at a lock. Here A3C runs free of locks, as its authors ran it. In Python that takes
processes: each has a core to itself, and all write into the same weights whenever they please.

The game is lesson 12's Pong. But where DQN saw motion in a stack of frames, this agent sees one
frame at a time, and must learn what is worth remembering.

Papers: Mnih et al., "Asynchronous methods for deep reinforcement learning" (2016), and Niu et al.,
"Hogwild!: a lock-free approach to parallelizing stochastic gradient descent" (2011).

    pip install ale-py                  # the Atari emulator and its games
    python a3c_pong.py                  # train, then plot; Ctrl-C saves, and says how to go on
    python a3c_pong.py --n-workers 8    # one for each core, at about 1 GB of memory apiece

You should see the return lie near -21 at first, and climb to about -5 in 10 to 25 minutes on
two cores. By then its best policy, which no longer explores, is about the opponent's match.

In a notebook the workers are threads, since a new process cannot read a notebook's cells. The
algorithm is the same there, but more workers add little speed.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.21,<2.23", "gymnasium>=1.4,<1.5", "numpy>=2.1,<3",
#     "matplotlib>=3.10,<4", "tqdm>=4.67,<5", "tensorboard>=2.21,<2.23", "ml_dtypes!=0.7.0",
#     "ale-py>=0.12,<0.13", "pillow",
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
import functools
import math
import multiprocessing
import time
import traceback

# Each process that we start inherits these. Otherwise its NumPy would take a thread for every core.
for _library in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "VECLIB_MAXIMUM_THREADS":
    os.environ.setdefault(_library, "1")

# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "ALE/Pong-v5"  # any Gymnasium id with uint8 pictures and discrete actions
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 10_000  # the time limit for an environment that has none
SEED: int = 0  # sets the first weights and the games; the processes still make each run differ
TOTAL_STEPS: int = 600_000  # train for at least this many steps, of FRAME_SKIP pictures each

FRAME_SKIP: int = 4  # pictures for which each action is held; more is quicker and clumsier
FRAME_SIZE: int = 42  # the side of a shrunken frame; the paper's 84 is sharper and far slower
ERASE_BACKGROUND: bool = True  # make the commonest shade black, so that objects stand out

N_WORKERS: int = 2  # processes that play and learn; more is faster, up to one for each core
ROLLOUT_STEPS: int = 20  # steps in one update, and how far back the memory is trained
GAMMA: float = 0.99  # the discount; raise it to look further ahead, at the price of more noise
GAE_LAMBDA: float = 0.95  # 0 trusts the critic after one step; 1 gives plain n-step targets
HIDDEN_UNITS: int = 128  # the size of the LSTM's memory; more holds more, and runs slower
LEARNING_RATE: float = 0.0003  # the step size; too high, and a good policy falls apart
ENTROPY_BETA: float = 0.01  # the bonus for staying undecided; more explores for longer
VALUE_WEIGHT: float = 0.25  # the critic's share of the loss; more bends the network its way
MAX_GRADIENT_NORM: float = 40.0  # longer gradients are cut to this; higher trusts them more
MONITOR_SLEEP_SECONDS: float = 60.0  # the monitor's rest before each game; less costs more time

EVAL_EVERY: int = 200_000  # steps between evaluations
EVAL_EPISODES: int = 3  # episodes in an evaluation; more picks more surely, 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 20  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## A network that remembers
#
# Four small convolutions boil a frame down to a few hundred numbers, x. These go to a **long
# short-term memory**, an LSTM, which carries two vectors from step to step: its store c, and its
# output h. At each step a dense layer turns x and the old h into a candidate for the store, and
# three **gates**: vectors of numbers from 0 to 1, which say how much to let through.
#
#     c ← keep · c + write · candidate          h ← read · tanh(c)
#
# The store is only scaled and added to, so while `keep` is near 1 a fact lasts, and so does the
# gradient that flows back to it. The memory is wiped when an episode ends. The actor's logits and
# the critic's V both come from h, so the two share all but their last layer.
#
#     frame ──► convolutions ──► x ──► LSTM ──► h ──┬──► the actor's logits
#                                      ▲  │         └──► the critic's V
#                                      └──┘ h and c, for the next step
#
# Keras has a ready-made LSTM. We spell it out. Each gate adds up a share from x and a share from h,
# and so we can work out x's share, the costly one, for a whole rollout at once.
#
# The saved policy takes [frames, memory] and returns [logits, memory]. Frames are float32,
# (batch, FRAME_SIZE, FRAME_SIZE), from 0 to 255. The memory is h and c side by side,
# (batch, 2 · HIDDEN_UNITS), and starts as zeros.


# %%
class Network:
    """Convolutions, an LSTM, and one last layer each for the actor and the critic."""

    def __init__(self, choices: int) -> None:
        small = {"activation": "elu", "padding": "same", "kernel_initializer": "he_normal"}
        self.eyes = keras.Sequential(
            [
                keras.Input((FRAME_SIZE, FRAME_SIZE)),
                keras.layers.Reshape((FRAME_SIZE, FRAME_SIZE, 1)),
                keras.layers.Rescaling(1 / 32),  # not 1/255: the few lit dots are dim
                *[keras.layers.Conv2D(n, 3, strides=2, **small) for n in (16, 16, 32, 32)],
                keras.layers.Flatten(),
                keras.layers.Dense(4 * HIDDEN_UNITS),  # x's share of the gates and the candidate
            ]
        )
        self.recall = keras.layers.Dense(4 * HIDDEN_UNITS, use_bias=False)  # and h's share
        self.actor = keras.layers.Dense(choices, kernel_initializer="zeros")  # starts undecided
        self.critic = keras.layers.Dense(1)
        # Two models on the same layers: `policy` is the one to save, and `model` adds the critic.
        frames = keras.Input((FRAME_SIZE, FRAME_SIZE))
        memory = keras.Input((2 * HIDDEN_UNITS,))
        output, new_memory = self.remember(self.eyes(frames), memory)
        logits, values = self.actor(output), self.critic(output)
        self.policy = keras.Model([frames, memory], [logits, new_memory])
        self.model = keras.Model([frames, memory], [logits, values, new_memory])
        self.weights = self.model.trainable_variables

    def remember(self, seen: tf.Tensor, memory: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Take one LSTM step. Return h, and the new memory."""
        ops = keras.ops
        output, store = ops.split(memory, 2, axis=1)
        write, keep, candidate, read = ops.split(seen + self.recall(output), 4, axis=1)
        store = ops.sigmoid(keep) * store + ops.sigmoid(write) * ops.tanh(candidate)
        output = ops.sigmoid(read) * ops.tanh(store)
        return output, ops.concatenate([output, store], axis=1)

    def replay(
        self, frames: tf.Tensor, memory: tf.Tensor, ended: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Go through a rollout again, from the memory that it began with. Return logits and V."""
        outputs = []
        for seen, wipe in zip(tf.unstack(self.eyes(frames)), tf.unstack(ended), strict=True):
            output, memory = self.remember(seen[None], memory)
            outputs.append(output)
            memory *= 1.0 - wipe  # as in play; no gradient crosses an episode's end either
        together = tf.concat(outputs, axis=0)  # (steps, HIDDEN_UNITS)
        return self.actor(together), self.critic(together)[:, 0]

    def unflatten(self, flat: np.ndarray) -> list[np.ndarray]:
        """Cut one long vector into arrays that are shaped like the weights."""
        ends = np.cumsum([math.prod(w.shape) for w in self.weights])
        pieces = np.split(flat, ends[:-1])
        return [piece.reshape(w.shape) for piece, w in zip(pieces, self.weights, strict=True)]

    def load(self, arrays: list[np.ndarray]) -> None:
        for weight, array in zip(self.weights, arrays, strict=True):
            weight.assign(array)


def blank_memory(batch: int) -> np.ndarray:
    """Return the memory with which an episode starts."""
    return np.zeros((batch, 2 * HIDDEN_UNITS), np.float32)


# %% [markdown]
# Two copies of an untrained network watch the same blank frames, except that at step 2 one of them
# sees a dot. Their outputs h differ from then on, though the dot has gone. The trace soon fades,
# since `keep` starts near 1/2. Training must open that gate for what matters.

# %%
if IN_NOTEBOOK:
    untrained, memories, traces = Network(choices=2), blank_memory(2), []
    for moment in range(10):
        pair = np.zeros((2, FRAME_SIZE, FRAME_SIZE), np.float32)
        pair[0, 5, 5] = 255 if moment == 2 else 0
        both, memories = untrained.remember(untrained.eyes(pair), memories)
        traces.append(np.abs(both[0] - both[1]).mean())
    plt.figure(figsize=(6, 2.5), layout="constrained")
    plt.bar(range(10), traces)
    plt.gca().set(xlabel="step", ylabel="mean difference in h", xticks=range(10))
    plt.show()


# %% [markdown]
# ## The loss
#
# Advantages come from GAE, in lesson 5's form, since an episode may end inside a rollout. The loss
# is lesson 3's, summed over the rollout's steps. Since the actor and the critic now share layers,
# `VALUE_WEIGHT` sets how hard the critic pulls on them:
#
#     loss = Σ (−log π(a | s) · A − β · H + VALUE_WEIGHT · (V(s) − y)²)
#
# A is a step's advantage and y the critic's target. H is the policy's entropy, and β its weight,
# `ENTROPY_BETA`.
#
# The gradient flows back through the LSTM from each step to the ones before, as far as the start
# of the rollout. That is **backpropagation through time**. Twenty steps are twenty multiplications
# by the same weights, which now and then blow a gradient up. So we **clip** it: one that is longer
# than `MAX_GRADIENT_NORM` keeps its direction, and is cut to that length.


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


# %% exercise="policy_loss" shared="policy_loss"
def policy_loss(logits: tf.Tensor, actions: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """`logits` is (batch, actions); the rest are (batch,)."""
    log_probabilities = tf.nn.log_softmax(logits)
    taken = tf.gather(log_probabilities, actions, batch_dims=1)  # from each row, its own action
    return -tf.reduce_mean(taken * advantages)


# %% exercise="mean_entropy" shared="mean_entropy"
def mean_entropy(logits: tf.Tensor) -> tf.Tensor:
    """Return the mean of H over a batch. `logits` is (batch, actions)."""
    log_probabilities = tf.nn.log_softmax(logits)  # log(softmax(x)) could hit log(0)
    return -tf.reduce_mean(tf.reduce_sum(tf.exp(log_probabilities) * log_probabilities, axis=1))


# %% exercise="value_loss" shared="value_loss"
def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


# %% shared="flatten"
def flatten(tensors: list[tf.Tensor]) -> tf.Tensor:
    """Lay weights, or their gradients, end to end."""
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)


# %%
def gradient(
    network: Network, weights: list[tf.Tensor], rollout: list[tf.Tensor]
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """Return the clipped gradient of one rollout's loss, as one long vector, and the signals."""
    frames, memory, ended, actions, advantages, targets = rollout
    network.load(weights)  # the ones that played the rollout, however stale they are by now
    with tf.GradientTape() as tape:
        logits, values = network.replay(frames, memory, ended)
        actor_loss, entropy = policy_loss(logits, actions, advantages), mean_entropy(logits)
        critic_loss = value_loss(values, targets)
        total = ROLLOUT_STEPS * (actor_loss - ENTROPY_BETA * entropy + VALUE_WEIGHT * critic_loss)
    flat = flatten(tape.gradient(total, network.weights))
    signals = {"policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy}
    return tf.clip_by_norm(flat, MAX_GRADIENT_NORM), signals


# %% [markdown]
# ## Hogwild
#
# Processes normally share nothing. But the operating system can show one block of the computer's
# memory (not the LSTM's) to several of them, and NumPy can treat that block as an array. We keep
# the global weights there, as one long vector, and every worker updates them in place, with no
# lock.
#
#     worker 1 ──┐    pull weights    ┌────────────────────────┐
#     worker 2 ──┼──◄──────────────►──┤ t │ weights │  m  │  v │ ──► the main process, which
#     worker 3 ──┘    apply a step    └────────────────────────┘     only evaluates and saves
#
# Things do go wrong. A worker may copy the weights while another is halfway through changing them,
# and two may write one number at once, so that one change is lost. But a half-applied step is just
# a point between two good ones, and a lost change is a little more noise in a noisy gradient.
# Putting up with that, so that nobody ever waits, is called **Hogwild**.
#
# The optimizer must live there too. Adam keeps running means of the gradient g and of its square,
# and steps by their ratio. Both start at 0, so they are too small after only a few updates t, and
# are scaled up to make amends:
#
#     m ← 0.9·m + 0.1·g          v ← 0.999·v + 0.001·g²
#     weights ← weights − LEARNING_RATE · m̂ / (√v̂ + 10⁻⁸)
#     where m̂ = m / (1 − 0.9ᵗ) and v̂ = v / (1 − 0.999ᵗ)
#
# The paper found it more robust to share such statistics than to give each worker its own (it used
# RMSprop). Whoever shares m and v must share t as well, or the amends are wrong.


# %%
class SharedAdam:
    """The global weights and Adam's state, as views of one block of shared memory."""

    def __init__(self, block: Any) -> None:
        self.block = block
        # `frombuffer` copies nothing. The first 8 bytes are t, and three equal parts follow.
        self.updates = np.frombuffer(block, np.int64, count=1)
        self.weights, self.m, self.v = np.frombuffer(block, np.float32, offset=8).reshape(3, -1)
        self.variables = [self.updates, self.weights, self.m, self.v]

    def apply(self, g: np.ndarray) -> None:
        """Take one step. Every change is made in place: `x = x + 1` would make a private copy."""
        self.updates += 1
        t = int(self.updates[0])
        self.m += 0.1 * (g - self.m)
        self.v *= 0.999  # in two moves, so that no clash of workers can leave it below 0
        self.v += 0.001 * g * g
        ratio = self.m / (1 - 0.9**t) / (np.sqrt(self.v / (1 - 0.999**t)) + 1e-8)
        # Undisturbed, the ratio stays below 8. It is huge if m has had a gradient that v has not.
        self.weights -= LEARNING_RATE * ratio.clip(-8, 8)


# %% [markdown]
# Two optimizers on one block, with three weights. Only the first takes a step, yet the second holds
# the new weights and the new t. Notice too that Adam's first step is the learning rate itself,
# however large or small the gradient: m̂ / √v̂ is then just its sign.

# %%
if IN_NOTEBOOK:
    one_block = multiprocessing.RawArray("b", 8 + 3 * 3 * 4)
    mine, yours = SharedAdam(one_block), SharedAdam(one_block)
    mine.apply(np.array([100.0, 0.01, -1.0]))
    print(f"The other optimizer sees t = {yours.updates[0]} and the weights {yours.weights}")


# %% [markdown]
# The main process makes the block and puts the first weights in it. It never learns. Its own
# network is only a place to copy the shared weights to, when it is time to evaluate or to save.


# %%
class Agent:
    """The shared memory, and the main process's own copy of the network."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        self.network = Network(gym.spaces.flatdim(env.action_space))
        self.policy = self.network.policy
        first = flatten(self.network.weights).numpy()
        # A RawArray has no lock and no name, and vanishes with the last process that holds it.
        self.shared = SharedAdam(multiprocessing.RawArray("b", 8 + 3 * first.nbytes))
        self.shared.weights[:] = first
        self.saved = {"network": self.network.model, "shared": self.shared}

    def pull(self) -> None:
        """Bring the main process's copy up to date, to evaluate it or to save it."""
        self.network.load(self.network.unflatten(self.shared.weights.copy()))

    def values(self, frames: np.ndarray) -> tf.Tensor:
        """Return V for each frame at the start of an episode, as (batch,)."""
        _, values, _ = self.network.model([frames, blank_memory(len(frames))])
        return values[:, 0]


# %% [markdown]
# ## The environment
#
# Lesson 12's screen, without the stack: frame skip, a small grey frame, an erased background and
# no sticky actions. The time limit matters here, as two good players can keep one rally going for
# ever. Nothing else in these cells is new, so you may go straight on to "Acting quickly".


# %% shared="screen"
from gymnasium.spaces import flatdim
from PIL import Image

PLAYING_FIELDS = {"ALE/Pong-v5": slice(34, 194)}  # the rows to keep, in games where we know them
ATARI_OPTIONS = {"frameskip": 1, "obs_type": "grayscale", "repeat_action_probability": 0.0}


def _usual_id() -> str:
    """An Atari game has many ids. For ale_py:Pong-v4 and its kind, return ALE/Pong-v5."""
    spec = gym.registry.get(ENV_ID.rpartition(":")[2])
    if spec and str(spec.entry_point).startswith("ale_py.") and "game" in spec.kwargs:
        return f"ALE/{spec.kwargs['game'].title().replace('_', '')}-v5"
    return ENV_ID


def shrink(picture: np.ndarray) -> np.ndarray:
    """Return a small grey frame, as uint8."""
    if rows := PLAYING_FIELDS.get(ENV_ID) or PLAYING_FIELDS.get(_usual_id()):
        picture = picture[rows]
    if picture.shape[2:] == (1,):  # Pillow wants no axis for a single colour
        picture = picture[..., 0]
    grey = Image.fromarray(picture).convert("L")
    frame = np.array(grey.resize((FRAME_SIZE, FRAME_SIZE), Image.Resampling.BOX))
    if not ERASE_BACKGROUND:
        return frame
    background = np.bincount(frame.ravel()).argmax()  # an int64, so frame − it cannot wrap around
    return np.abs(frame - background).astype(np.uint8)


class Screen(gym.Wrapper[Any, Any, Any, Any]):
    """Holds each action for a few pictures, and shows one small frame for them."""

    def __init__(self, env: gym.Env[Any, Any], atari: bool) -> None:
        super().__init__(env)
        self.atari = atari
        self.observation_space = gym.spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        picture, info = self.env.reset(seed=seed, options=options)
        if self.atari:
            for _ in range(self.np_random.integers(31)):  # the random opening
                picture = self.env.step(self.np_random.integers(flatdim(self.action_space)))[0]
        return shrink(picture), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        pictures, total = [], 0.0
        for _ in range(FRAME_SKIP):
            picture, reward, terminated, truncated, info = self.env.step(action)
            pictures.append(picture)
            total += finite("a reward", float(np.asarray(reward).item()))
            if terminated or truncated:  # a game that is over must not be stepped again
                break
        if self.atari:
            picture = np.max(pictures[-2:], axis=0)  # the brighter of the last two, dot by dot
        return shrink(picture), total, terminated, truncated, info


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


# %% shared="make_screen"
import importlib


def _is_atari() -> bool:
    """Say whether ENV_ID is an Atari game. A game's id exists once its module is imported."""
    module, _, name = ENV_ID.rpartition(":")
    if module or name not in gym.registry:
        with contextlib.suppress(ImportError):  # making the game will report it
            importlib.import_module(module or "ale_py")
    return module == "ale_py" or name.startswith("ALE/") or _usual_id() != ENV_ID


def _make_game(**options: Any) -> tuple[gym.Env[Any, Any], bool]:
    """Return the game as it comes, and whether it is Atari's."""
    if atari := _is_atari():
        try:
            import ale_py
        except ImportError:
            raise Stop("Atari games need an emulator: pip install ale-py") from None
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    # Left to itself, the emulator skips pictures too, and the two skips would multiply.
    given: dict[str, Any] = (ATARI_OPTIONS if atari else {}) | ENV_KWARGS | options
    return _make(ENV_ID, **given), atari


def _is_picture(seen: gym.Space[Any]) -> bool:
    shape = seen.shape or ()
    return seen.dtype == np.uint8 and len(shape) > 1 and shape[2:] in [(), (1,), (3,)]


def _colours_last(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """Some games put a picture's colours first, as (1 or 3, rows, columns). Move them."""
    seen, shape = env.observation_space, env.observation_space.shape or ()
    colours_first = seen.dtype == np.uint8 and len(shape) == 3 and shape[0] in (1, 3)
    if _is_picture(seen) or not colours_first:
        return env
    moved = gym.spaces.Box(0, 255, (*shape[1:], shape[0]), np.uint8)
    return gym.wrappers.TransformObservation(env, lambda x: np.moveaxis(x, 0, -1), moved)


def make_screen(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with small grey frames, actions counted from 0 and a time limit."""
    env, atari = _make_game(**options)
    env = _colours_last(_count_from_zero(env))
    if not _is_picture(env.observation_space):
        env.close()
        needs = "uint8 pictures: (rows, columns), with or without 1 or 3 colours first or last"
        cure = "Convert yours with gym.wrappers.TransformObservation."
        raise Stop(f"This lesson needs {needs}. These are {env.observation_space}. {cure}")
    return _Plain(Screen(env, atari), pictures=True)


# %%
def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with small grey frames, actions counted from 0 and a time limit."""
    return make_screen(**options)


# %% [markdown]
# ## Acting quickly
#
# A worker looks at one frame at a time, so the call into TensorFlow again costs more than the
# arithmetic, and it plays in NumPy as in lesson 2. A convolution is just a dense layer applied to
# every 3 × 3 patch of the picture.
#
# Two versions of one network can drift apart, and a worker would then play one policy and train
# another. So each worker first compares them, and if you have edited the network, TensorFlow plays.


# %%
@functools.cache
def patches(side: int) -> np.ndarray:
    """Number a picture's dots from 1, and list those in each patch. 0 is "beyond the edge"."""
    numbers = np.arange(1, side**2 + 1).reshape(side, side)
    padded = np.pad(numbers, (side % 2, 1))  # the border that Keras adds for padding="same"
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3))
    return windows[::2, ::2].reshape(-1, 9)  # every other one, for a stride of 2


def numpy_forward(weights: list[np.ndarray], frame: np.ndarray, memory: np.ndarray) -> list[Any]:
    """Do what `Network.model` does, for one frame."""
    x = frame.reshape(-1, 1).astype(np.float32) / 32  # a row for each dot
    for kernel, bias in zip(weights[0:8:2], weights[1:8:2], strict=True):
        rows = patches(math.isqrt(len(x)))
        x = np.concatenate([np.zeros_like(x[:1]), x])  # row 0 is the blank beyond the edge
        x = x.take(rows, axis=0).reshape(len(rows), -1)  # a row for each patch
        x = x @ kernel.reshape(-1, len(bias)) + bias
        x = np.maximum(x, np.exp(np.minimum(x, 0)) - 1)  # ELU: a ReLU with a rounded corner
    seen, bias, recall, actor, actor_bias, critic, critic_bias = weights[8:]
    output, store = memory.reshape(2, -1)
    gates = (x.ravel() @ seen + bias + output @ recall).reshape(4, -1)
    write, keep, _, read = 0.5 + 0.5 * np.tanh(gates / 2)  # the sigmoid, which cannot overflow
    candidate = np.tanh(gates[2])
    store = keep * store + write * candidate
    output = read * np.tanh(store)
    return [output @ actor + actor_bias, output @ critic + critic_bias, np.append(output, store)]


def _matches(network: Network, keras_forward: Callable[..., list[Any]]) -> bool:
    """Say whether `numpy_forward` gives the network's answers, on random weights and frames."""
    noise = np.random.default_rng(0).standard_normal
    # A GPU multiplies with only three digits. These sizes keep every layer's numbers near 1, so
    # that rounding stays well inside the allowance, and a change to any layer stands out.
    shapes = [tuple(w.shape) for w in network.weights]
    for _ in range(3):
        weights = [noise(s, np.float32) / math.sqrt(math.prod(s[:-1])) for s in shapes]
        test = weights, 50 * noise((FRAME_SIZE, FRAME_SIZE)), noise(2 * HIDDEN_UNITS, np.float32)
        try:
            ours, theirs = np.hstack(numpy_forward(*test)), np.hstack(keras_forward(*test))
            if not np.allclose(ours, theirs, rtol=0, atol=0.01):
                return False
        except (ValueError, IndexError):  # the weights are not the ones that it expects
            return False
    return True


def fast_forward(network: Network) -> Callable[..., list[Any]]:
    """Return a function (weights, frame, memory) that is checked to agree with the network."""

    def keras_forward(weights: list[np.ndarray], frame: Any, memory: Any) -> list[Any]:
        inputs, model = [tf.cast(x[None], tf.float32) for x in (frame, memory)], network.model
        outputs, _ = model.stateless_call(weights, model.non_trainable_variables, inputs)
        return [x[0] for x in outputs]

    if _matches(network, keras_forward):
        return numpy_forward
    print("numpy_forward no longer matches the network, so TensorFlow will play, more slowly.")
    compiled = tf.function(keras_forward)
    return lambda *arguments: [x.numpy() for x in compiled(*arguments)]


# %% [markdown]
# ## A worker
#
# Pull, play, differentiate and push, as in lesson 3. The memory runs on from one rollout to the
# next, so the agent can recall more than twenty steps, though it is never trained to. Rewards are
# clipped to ±1 for learning, and reported whole.
#
# A rollout keeps the memory that it began with, so that `replay` can retrace it. We also log its
# **staleness**: how many updates the other workers made between our pull and our push.


# %%
Report = tuple[int, list[tuple[float, int]], dict[str, Any]]  # steps, episodes, signals


class Worker:
    """One process's game, memory and local copy of the network."""

    def __init__(self, block: Any, seed: int, env: gym.Env[Any, Any] | None = None) -> None:
        self.shared, self.env = SharedAdam(block), make_env() if env is None else env
        self.rng = np.random.default_rng([seed, 1])  # not the environment's own stream
        self.frame, self.memory = self.env.reset(seed=seed)[0], blank_memory(1)[0]
        self.episode_return, self.episode_length = 0.0, 0
        self.network = Network(flatdim(self.env.action_space))
        self.forward = fast_forward(self.network)
        self.gradient = tf.function(functools.partial(gradient, self.network))

    def pull(self) -> None:
        """Take a copy, or the other workers would change our policy in mid-rollout."""
        self.weights = self.network.unflatten(self.shared.weights.copy())

    def look(self, frame: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """Return the logits, V, and what the memory would become."""
        logits, value, memory = self.forward(self.weights, frame, self.memory)
        return logits, value.item(), memory

    def play(self) -> tuple[list[np.ndarray], list[tuple[float, int]]]:
        """Return one rollout, and the return and length of each episode that ended in it."""
        first_memory, steps, episodes = self.memory[None], [], []
        for t in range(ROLLOUT_STEPS):
            frame = self.frame
            logits, value, self.memory = self.look(frame)
            action = (logits + self.rng.gumbel(size=len(logits))).argmax()  # as in lesson 3
            self.frame, reward, terminated, truncated, _ = self.env.step(action)
            self.episode_return += float(reward)
            self.episode_length += 1
            ended = terminated or truncated
            # Mostly V(s′) is the next step's V(s), and is filled in below. At an end we must ask.
            next_value = 0.0
            if ended or t == ROLLOUT_STEPS - 1:
                _, next_value, _ = self.look(self.frame)
            steps.append((frame, action, reward, value, next_value, terminated, ended))
            if ended:
                episodes.append((self.episode_return, self.episode_length))
                self.frame, self.memory = self.env.reset()[0], blank_memory(1)[0]
                self.episode_return, self.episode_length = 0.0, 0

        columns = [np.array(column, np.float32) for column in zip(*steps, strict=True)]
        frames, actions, rewards, values, next_values, terminals, ends = columns
        next_values[:-1] = np.where(ends[:-1], next_values[:-1], values[1:])
        goals = advantages_and_targets(rewards.clip(-1, 1), values, next_values, terminals, ends)
        return [frames, first_memory, ends, actions.astype(np.int32), *goals], episodes

    def work(self) -> Report:
        """Learn from one rollout."""
        pulled_at = int(self.shared.updates[0])
        self.pull()
        rollout, episodes = self.play()
        g, tensors = self.gradient(self.weights, rollout)
        signals = {name: finite(f"the {name}", float(x)) for name, x in tensors.items()}
        signals["staleness"] = int(self.shared.updates[0]) - pulled_at
        self.shared.apply(finite("the gradient", g.numpy()))  # one NaN would poison every worker
        return ROLLOUT_STEPS, episodes, signals


# %% [markdown]
# One rollout, played here and now. Every part has a row for each step, except the memory: we keep
# only the first, and `replay` works out the rest. The frames are single ones, and not stacks.

# %%
if IN_NOTEBOOK:
    with make_env() as game:
        volunteer = Worker(Agent(game).shared.block, SEED, game)
        volunteer.pull()
        played = volunteer.play()[0]
    labels = "frames", "first memory", "ended", "actions", "advantages", "targets"
    for label, part in zip(labels, played, strict=True):
        print(f"{label:>12}: {part.shape}")


# %% [markdown]
# ## The monitor, and evaluation
#
# One more process only watches. The **monitor** sleeps, copies the weights, plays a greedy game and
# reports its score, so you get news without holding up a single worker. Its scores jump about,
# since a greedy player that loses a point may lose it again in just the same way, 21 times. The
# occasional evaluation is a different thing: it stops them all, to choose the policy that we save.
# `--eval-episodes 0` turns both off, so that only the workers hold copies of the game.


# %%
class Monitor(Worker):
    """A worker that plays greedily, and never learns."""

    def work(self, called_away: Callable[[float], Any] = time.sleep) -> Report:
        """Rest, then play one game. `called_away(seconds)` waits, and says if the run has ended."""
        if called_away(min(MONITOR_SLEEP_SECONDS, 1e6)):  # a pipe can wait for no longer
            return 0, [], {}
        self.pull()
        frame, self.memory, total = self.env.reset()[0], blank_memory(1)[0], 0.0
        while not called_away(0):
            logits, _, self.memory = self.look(frame)
            frame, reward, terminated, truncated, _ = self.env.step(logits.argmax())
            total += float(reward)
            if terminated or truncated:
                return 0, [], {"monitor_return": total}
        return 0, [], {}


# %% [markdown]
# An evaluation is like any other lesson's, except that the policy's answer now depends on the past.
# So each round of games gets a new player, who starts with a blank memory and carries it along.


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


# %%
def _greedy(policy: keras.Model, env: gym.Env[Any, Any]) -> Callable[[np.ndarray], Any]:
    """Return a function from a batch of frames to actions, which remembers as it goes."""
    shapes = [tf.TensorSpec(shape) for shape in policy.input_shape]
    graph = tf.function(lambda frames, memory: policy([frames, memory]), shapes)
    graph = graph.get_concrete_function()  # far cheaper than asking Keras at each step
    memory = None

    def act(frames: np.ndarray) -> Any:
        nonlocal memory
        if memory is None:
            memory = tf.zeros((len(frames), shapes[1].shape[1]))
        logits, memory = graph(tf.constant(frames, "float32"), memory)
        return logits.numpy().argmax(axis=1)

    return act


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
# ## Starting and stopping
#
# As in lesson 9, a new process reads this file afresh, is sent the constants, and watches its
# parent, so that it cannot outlive the run. The weights need no sending. All that crosses a
# worker's pipe is a **ticket** for one rollout, and a short report in return. Each worker holds two
# tickets, so it never waits for the next, unless the main process is busy evaluating.
#
# To end the run, we hang up. A worker finds its pipe closed, closes its game and leaves. One that
# is stuck gets five seconds, and is then killed.
#
# A notebook has no file for a new process to read, so there `start` makes threads. They use the
# same pipes and the same block, still with no lock, but Python runs only one of them at a time.
#
# There is no reinforcement learning in the next four cells. If you read one, read `serve`.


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


# %% shared="child process"
import ctypes
import multiprocessing.connection
import signal
import sys
import threading


def _settle_as_child() -> None:
    """Leave Ctrl-C, a closed terminal and the GPU to the parent, and end when it does."""
    for name in {"SIGINT", "SIGHUP"} & set(dir(signal)):  # on Windows, a child inherits no handler
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    sys.stdout, sys.stderr = _Console(sys.stdout), _Console(sys.stderr)
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # or TensorFlow takes the whole card
    parent: Any = multiprocessing.parent_process()

    def die_with_parent() -> None:
        multiprocessing.connection.wait([parent.sentinel])  # returns on `kill -9` too
        os._exit(0)

    threading.Thread(target=die_with_parent, daemon=True).start()
    if sys.platform == "linux":  # a hang in C code can stop that thread, so ask the kernel as well
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # 1 is PR_SET_PDEATHSIG


# %%
def become_worker(settings: dict[str, Any]) -> None:
    """Prepare a new process."""
    _settle_as_child()
    globals().update(settings)
    tf.config.set_visible_devices([], "GPU")  # one frame at a time is too little work for a GPU


def serve(role: type[Worker], pipe: Any, block: Any, seed: int, settings: dict[str, Any]) -> None:
    """Be one worker: work for each ticket, and pass on any error. A thread needs no settings."""
    if settings:
        become_worker(settings)
    try:
        with make_env() as env:
            worker = role(block, seed, env)
            while pipe.recv():
                if isinstance(worker, Monitor):  # it holds one ticket, so more news means "stop"
                    pipe.send(worker.work(called_away=pipe.poll))
                else:
                    pipe.send(worker.work())
    except Exception as error:
        story = RuntimeError(f"A worker failed.\n\n{traceback.format_exc().rstrip()}")
        with contextlib.suppress(EOFError, OSError):  # the main process may have hung up
            pipe.send(error if isinstance(error, FloatingPointError) else story)
            while pipe.recv():  # stay until we are stopped, so that the error is read
                pass


def _serve_and_leave(*arguments: Any) -> None:
    serve(*arguments)
    os._exit(0)  # the game is closed, and TensorFlow would take a second more to tidy up


def start(role: type[Worker], agent: Agent, run: Run, cleanup: contextlib.ExitStack[Any]) -> Any:
    """Start a process or a thread, and arrange for its end. Return our end of its pipe, and it."""
    spawn = multiprocessing.get_context("spawn")  # a forked copy of TensorFlow would hang
    ours, theirs = spawn.Pipe()
    arguments = role, theirs, agent.shared.block, run.new_seed()
    helper: Any
    if IN_NOTEBOOK:
        helper = threading.Thread(target=serve, args=[*arguments, {}], daemon=True)
        helper.start()
    else:
        helper = spawn.Process(target=_serve_and_leave, args=[*arguments, constants()], daemon=True)
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # so that it is born deaf to Ctrl-C
        helper.start()
        signal.signal(signal.SIGINT, handler)
        cleanup.callback(helper.join)  # these run last to first
        cleanup.callback(helper.kill)
    cleanup.callback(theirs.close)
    cleanup.callback(helper.join, 5)
    cleanup.callback(ours.close)
    for _ in range(1 if issubclass(role, Monitor) else 2):
        ours.send("ticket")
    return ours, helper


# %% [markdown]
# ## The training loop
#
# There is no learning in it. The main process answers each report with a new ticket, and writes
# down the steps and episodes. Its own network goes out of date meanwhile, so `keep_going` is given
# `agent.pull`, to call before each evaluation and each checkpoint.


# %%
def _record(run: Run, report: Report | Exception) -> None:
    if isinstance(report, Exception):
        raise report
    steps, episodes, signals = report
    run.step += steps
    run.log(**signals)
    for total, length in episodes:
        run.record_episode(total, length)
    if "monitor_return" in signals:
        run.bar.write(f"Step {run.step}: the monitor scored {signals['monitor_return']}")


def train(agent: Agent, run: Run) -> None:
    """Hand out tickets and keep the books, until the run is over."""
    agent.pull()
    if not run.keep_going(agent.pull):  # a finished run needs no workers
        return
    roles = [Worker] * N_WORKERS
    if EVAL_EPISODES:
        roles.append(Monitor)
    with contextlib.ExitStack() as cleanup:
        helpers = dict(start(role, agent, run, cleanup) for role in roles)  # found by their pipes
        dead: list[Any] = []
        while not dead and run.keep_going(agent.pull):
            ready: list[Any] = multiprocessing.connection.wait(list(helpers), timeout=0.2)
            for pipe in ready:
                _record(run, pipe.recv())
                pipe.send("ticket")
            dead = [helper for helper in helpers.values() if not helper.is_alive()]
        agent.pull()
        if dead or run.interrupted:
            run.save()  # now, as a stuck worker may keep us waiting
        if dead and not run.interrupted:
            why = f"A worker died, with exit code {getattr(dead[0], 'exitcode', 1)}."
            raise Stop(f"{why} Is the machine out of memory? Saved in {run.folder}.", 1)
    agent.pull()  # the workers finished their last rollouts as they stopped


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


# %% shared="require_memory"
def require_memory(size: int, cure: str = "Lower --buffer-size.") -> None:
    """Refuse now: NumPy takes memory only as it is written, so we would fail hours from now."""
    known = os.name == "posix"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 128e9
    require(size < 0.8 * memory, f"That needs {size / 1e9:,.0f} GB of memory. {cure}")


# %% shared="note on frame skip"
def _note_frame_skip() -> None:
    """A game that needs a choice at every step would otherwise score badly without a word."""
    if FRAME_SKIP > 1 and not _is_atari():
        cure = "If each step needs a choice of its own, pass --frame-skip 1."
        print(f"Each action will be held for {FRAME_SKIP} steps, as suits Atari. {cure}")


# %%
def check_settings() -> None:
    """Refuse values that make no sense."""
    _check_common_settings(constants())
    require_between(1e-9, 1, "LEARNING_RATE")
    require_between(0, 1, "GAE_LAMBDA")
    require_between(0, 10**9, "ENTROPY_BETA", "VALUE_WEIGHT", "MONITOR_SLEEP_SECONDS")
    require_between(1e-9, 10**9, "MAX_GRADIENT_NORM")
    require_between(12, 256, "FRAME_SIZE")
    require_between(1, 256, "FRAME_SKIP", "ROLLOUT_STEPS", "N_WORKERS")
    require_between(1, 10_000, "HIDDEN_UNITS")
    dots = FRAME_SIZE**2  # the sizes below are rough counts of bytes
    weights = 16 * HIDDEN_UNITS * (HIDDEN_UNITS + dots // 8)
    worker = 8 * weights + 100 * ROLLOUT_STEPS * dots + (0 if IN_NOTEBOOK else 300_000_000)
    cure = "Lower --n-workers, --hidden-units or --frame-size."
    require_memory((N_WORKERS + 1) * worker, cure)
    _note_frame_skip()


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
LESSON = "a3c_pong"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
MAY_CHANGE_ON_RESUME |= {"N_WORKERS", "MONITOR_SLEEP_SECONDS"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        any_size = "observations", "rewards"  # pixels are divided by 255, and rewards are clipped
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME, scales=any_size)
        super().__init__(policy, saved, env_spec, about)


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# A3C uses each step once, so it needs two or three times as many as DQN did. In return, each is
# cheap, and every core that you add plays more of them.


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
# As in lesson 12, use the Comet game, where perfect play scores 9.5. From the top of a checkout,
# start with:
#
#     python advanced/a3c_pong.py --env-id lesson_envs:Comet-v0 --frame-skip 1 --frame-size 18 \
#         --gamma 0.5 --hidden-units 32 --learning-rate 0.002 --n-workers 1 --total-steps 6000
#
# 1. `--rollout-steps 1`. The memory still runs on, but no gradient goes back through it, so nothing
#    teaches it what to keep. The score hardly gets past the 5 of a guess.
# 2. `--entropy-beta 1`. The bonus for staying undecided is now as large as the reward. The agent
#    learns a leaning, and goes on playing largely at random.
# 3. `--learning-rate 0.1`. Adam's first few steps wreck the network, and the score is no better
#    than a guess.
