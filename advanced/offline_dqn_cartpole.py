# %% [markdown]
"""
# Lesson 14. Offline DQN: learning from a file

Every agent so far could try out its ideas. A hospital or a power station will not let you. What
they may have is a log of what other people did, and how it went. **Offline** reinforcement learning
learns from such a log alone, and hopes to do better than the people in it.

DQN is off-policy, so it looks ready for the job: fill the replay buffer from a file, and never add
to it. This lesson shows why that goes wrong, and mends it with one more term in the loss.

Paper: Kumar et al., "Conservative Q-learning for offline reinforcement learning" (2020).

    python offline_dqn_cartpole.py                      # collect a data set, then learn from it
    python offline_dqn_cartpole.py --cql-weight 0       # plain DQN: watch its values run away
    python offline_dqn_cartpole.py --dataset mine.npz --env-id Mine-v0   # see docs/datasets.md

The players in the data average about 55. You should see the agent reach 500 in under a minute.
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


# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "CartPole-v1"  # any Gymnasium id with discrete actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same data and the same run
TOTAL_STEPS: int = 20_000  # train for at least this many updates

DATASET: str = ""  # an .npz file to learn from (default: collect one, into the run folder)
MAX_DATASET_GB: float = 4.0  # refuse data that would take more memory than this
COLLECT_STEPS: int = 50_000  # steps to collect; more covers more of the game
COLLECT_EPSILON: float = 0.1  # the players' share of random actions; more tries more

GAMMA: float = 0.99  # the discount; raise it to look further ahead, and values settle later
CQL_WEIGHT: float = 8.0  # the charge for favouring untried actions; 0 is plain DQN
BELLMAN_WEIGHT: float = 1.0  # the weight of DQN's own loss; 0 only copies the data's actions
HIDDEN_UNITS: int = 64  # the width of the network; wider can learn more, and runs slower
LEARNING_RATE: float = 0.002  # the first step size; too high, and the values never settle
HALF_LIFE: int = 5_000  # updates in which the step size halves, so that the last policy is calm
BATCH_SIZE: int = 128  # transitions in one update, over all GPUs; more is steadier and slower
UPDATES_PER_BURST: int = 50  # updates between copies to the target network; more is slower

FRAME_SKIP: int = 4  # for pixel games: pictures for which each action is held
FRAME_SIZE: int = 42  # for pixel games: the side of a shrunken frame
FRAME_STACK: int = 4  # for pixel games: frames in one observation
ERASE_BACKGROUND: bool = True  # for pixel games: make the commonest shade black

EVAL_EVERY: int = 2_000  # updates between evaluations, and between held-out scores
EVAL_EPISODES: int = 10  # episodes in an evaluation; more draws a surer curve, 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 100  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## All that we have
#
# A **data set** is a table with one row for each step that somebody once took: the state s, their
# action a, the reward r, the next state s′, and how the episode ended, if it did. That is a replay
# buffer's row. The difference from lesson 2 is one missing arrow:
#
#     online:    game ──► buffer ──► network ──┐       offline:    players ──► file ──► network
#                  ▲                           │
#                  └───── tries its ideas ─────┘
#
# The rows stand in the order in which they happened, so the two flags also mark where one episode
# stops and the next begins. As ever, only `terminated` means that there was no future. A log that
# calls every time-out an end teaches the network that good states sometimes lead nowhere.


# %%
Dataset = dict[str, np.ndarray]  # each array has one row for each step
COLUMNS = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"


def episode_numbers(data: Dataset) -> np.ndarray:
    """Say which episode each step belongs to, counted from 0."""
    ended = np.logical_or(data["terminated"], data["truncated"])
    return np.cumsum(ended) - ended  # the step that ends an episode still belongs to it


def _episode_returns(data: Dataset) -> np.ndarray:
    """Add up each episode's rewards."""
    return np.bincount(episode_numbers(data), weights=data["rewards"])


def take_rows(data: Dataset, rows: np.ndarray) -> list[np.ndarray]:
    """Return s, a, r, s′ and terminated for these rows. No loss needs `truncated`."""
    return [data[name].take(rows, axis=0) for name in COLUMNS if name != "truncated"]


# %% [markdown]
# ## Why plain DQN goes wrong
#
# Recall DQN's target y, and its loss. We call that the **Bellman error**: it is the mean square of
# lesson 3's TD error. As in lesson 12, y uses the plain max, and not double DQN.
#
#     y = r + γ · (1 − terminated) · max Q_target(s′, ·)
#     Bellman error = mean((Q(s, a) − y)²)
#
# The two lines treat actions differently. The loss corrects only the action a that is in the row.
# But the target takes the best of *all* actions in s′, including those that nobody in the data ever
# tried there. The network's value for such an action is a guess that no loss has checked.
#
# Guesses that are too low do no harm, since the max passes them over. One that is too high gets
# picked. It goes into the targets of earlier states and lifts their values. A network answers alike
# for states that look alike, so that lifts the guess again, and round it goes.
#
# Online, this cures itself: the agent tries the action that it overrates, and is disappointed.
# Offline, nothing ever contradicts it, and more rows from the same players will not help. The root
# of the trouble is called **distribution shift**: we train on the actions that the players chose,
# and then ask about the ones that we would choose.


# %% exercise="td_targets" shared="td_targets"
def td_targets(rewards: tf.Tensor, next_values: tf.Tensor, terminated: tf.Tensor) -> tf.Tensor:
    """Return y. Everything is (batch,), and `terminated` is 0 or 1."""
    return rewards + GAMMA * (1.0 - terminated) * next_values


# %% exercise="value_loss" shared="value_loss"
def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


# %% [markdown]
# ## The cure: doubt what you have not seen
#
# **Conservative Q-learning** (CQL) presses down on the values that stand highest, and lifts the one
# that the data took:
#
#     conservative loss = mean(log Σ exp Q(s, ·) − Q(s, a))
#     total = BELLMAN_WEIGHT · Bellman error + CQL_WEIGHT · conservative loss
#
# "log Σ exp" is a smooth kind of max: for the values 0 and 5 it is 5.007. So the conservative loss
# is about how far the best-rated action stands above the one in the row. Its slope for each action
# is that action's share of softmax(Q), less 1 for the action that was taken. So a row pushes each
# value down by its share, and pushes Q(s, a) up by 1.
#
# Where the data tried every action, the pushes roughly cancel over many rows. Where it did not, the
# untried action only ever gets pushed down. So an action now needs evidence to come out on top.
#
# The push fades as an action's share does. An untried action is therefore not driven down without
# end, but only until it is well out of the running.


# %% exercise="conservative_loss"
def conservative_loss(q_values: tf.Tensor, taken: tf.Tensor) -> tf.Tensor:
    """`q_values` is (batch, actions), and `taken` holds each row's Q(s, a)."""
    return tf.reduce_mean(tf.reduce_logsumexp(q_values, axis=1) - taken)


# %% [markdown]
# Take the smallest case: one state, two actions, and two numbers in place of a network. The data
# only ever took the first action. It pays nothing, and half the time it ends the game. The other's
# value starts as a wild guess, 5. Plain DQN never corrects the guess, lets it leak into the tried
# action's value, and would play the untried one. CQL presses it down until the tried action wins.

# %%
if IN_NOTEBOOK:
    figure, panels = plt.subplots(1, 2, figsize=(8, 3), sharey=True, layout="constrained")
    for panel, weight, title in zip(panels, [0.0, 1.0], ["Plain DQN", "CQL"], strict=True):
        two_values, course = tf.Variable([0.0, 5.0]), []
        for _ in range(60):
            course.append(two_values.numpy())
            y = td_targets(tf.zeros(2), tf.reduce_max(two_values), tf.constant([0.0, 1.0]))
            with tf.GradientTape() as tape:
                tried = two_values[:1]
                loss = value_loss(tried, y) + weight * conservative_loss(two_values[None], tried)
            two_values.assign_sub(0.3 * tape.gradient(loss, two_values))
        panel.plot(course, label=["the tried action", "the untried action"])
        panel.set(title=title, xlabel="updates", ylabel="Q")
    panels[1].legend()
    plt.show()


# %% [markdown]
# ## Between copying and planning
#
# Look again, and the conservative loss is −log softmax(Q)(a): the loss of a classifier that
# predicts the data's action. With `BELLMAN_WEIGHT` at 0, that is all we have. Copying the players
# like this is called **behaviour cloning**. It never strays from the data, but it ignores rewards,
# so it copies the players' faults too.
#
# CQL lies between the two. The conservative loss says which actions are on offer in a state, and
# the Bellman error picks the best of those. That is how it can beat the players. Suppose that one
# of them was good at catching a pole that leans left, and another at one that leans right. Values
# flow from row to row, whoever made them, so the agent can take the best part of each. This is
# called **stitching**, and no amount of copying does it.
#
# `CQL_WEIGHT` sets the balance. Too low, and the guesses run away. Too high, and we only copy. The
# Bellman error is in units of reward squared, so a task with other rewards needs another weight.


# %%
def both_losses(
    network: keras.Model, rater: keras.Model, batch: list[tf.Tensor]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the Bellman error and the conservative loss. The network `rater` gives V(s′)."""
    columns = [tf.cast(column, tf.float32) for column in batch]  # pictures are kept as uint8
    observations, actions, rewards, next_observations, terminated = columns
    # y is a goal to move towards, so no gradient may pull it towards Q(s, a) instead.
    next_values = tf.stop_gradient(tf.reduce_max(rater(next_observations), axis=1))
    q_values = network(observations)  # (batch, actions)
    taken = tf.gather(q_values, tf.cast(actions, tf.int32), batch_dims=1)  # (batch,)
    error = value_loss(taken, td_targets(rewards, next_values, terminated))
    return error, conservative_loss(q_values, taken)


# %% [markdown]
# ## The network
#
# Numbers get lesson 2's network, and pictures get lesson 12's. The only addition is a scaling
# layer, like lesson 5's. A log comes in whatever units its makers liked, and a network learns
# slowly from a number that is a hundred times smaller than its neighbours.
#
# Lesson 5 had to revise its scales as new states turned up. Here we have every state from the
# start, so we set them once: each number in an observation is divided by its typical size in the
# data, its root mean square. The layer is part of the network, so the saved policy takes raw units.


# %%
def build_network(shape: tuple[int, ...], outputs: int) -> keras.Model:
    """Return a network that maps a batch of observations to (batch, outputs)."""
    if len(shape) == 1:
        lower = [
            # Frozen, this layer only subtracts one stored vector and divides by another's root.
            keras.layers.BatchNormalization(
                epsilon=1e-8, center=False, scale=False, trainable=False
            ),
            keras.layers.Dense(HIDDEN_UNITS, activation="relu"),
        ]
    else:
        lower = [
            keras.layers.Permute((2, 3, 1)),  # Keras wants the frames last, like colours
            keras.layers.Rescaling(1 / 32),  # not 1/255: the few lit dots are dim
            keras.layers.Conv2D(16, 6, strides=3, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
        ]
    upper = [keras.layers.Dense(HIDDEN_UNITS, activation="relu"), keras.layers.Dense(outputs)]
    return keras.Sequential([keras.Input(shape), *lower, *upper])


def fit_scaling(network: keras.Model, observations: np.ndarray) -> None:
    """Set the first layer from the data's observations, which are (steps, inputs)."""
    squares = np.mean(np.square(observations, dtype=float), axis=0)
    squares = np.where(squares > 0, squares, 1)  # a number that is always 0 is left as it is
    network.layers[0].set_weights([np.zeros_like(squares), squares])


# %% [markdown]
# ## The learner, on every GPU
#
# The update is lesson 2's, with the new loss. As there, updates come in **bursts**: one call into
# TensorFlow refreshes the target network, and then takes `UPDATES_PER_BURST` steps. The learning
# rate halves every `HALF_LIFE` updates. We shall have to keep the last policy, whatever it is, so
# it had better not be caught in mid-swing.
#
# With no playing to wait for, offline learning is all arithmetic, and more GPUs help. TensorFlow's
# `MirroredStrategy` keeps a copy of the network, a **replica**, on each. They each take a share of
# the batch, and their gradients are added up before a step that all of them take:
#
#                 ┌──► replica 0: its half's gradient ──┐
#     a batch ────┤                                     ├──► their sum ──► the same step on both
#                 └──► replica 1: its half's gradient ──┘
#
# Dividing each loss by the number of replicas makes that the same step as one device would have
# taken. With one device, `replicas` is 1 and the strategy does nothing, so on a first reading you
# can pass over every line that mentions either.


# %% shared="descend"
def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


# %%
class Learner:
    """A Q-network, its frozen copy, and the update rule. Of `env` it reads only the spaces."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        self.replicas = len(devices)
        require(BATCH_SIZE % self.replicas == 0, f"--batch-size must divide by {self.replicas}.")
        alone = tf.distribute.get_strategy()  # this one does nothing
        self.strategy = tf.distribute.MirroredStrategy(devices) if self.replicas > 1 else alone
        shape, choices = env.observation_space.shape or (), gym.spaces.flatdim(env.action_space)
        with self.strategy.scope():  # a variable that is made in here gets a copy on each device
            self.policy = self.network = build_network(shape, choices)
            self.target_network = keras.models.clone_model(self.network)
            fading = keras.optimizers.schedules.ExponentialDecay(LEARNING_RATE, HALF_LIFE, 0.5)
            self.optimizer = keras.optimizers.Adam(fading)
            self.optimizer.build(self.network.trainable_variables)
        self.scores: list[Any] = []  # now and then: the step, held-out error and promised value
        # What a checkpoint must hold. Each burst makes the target network afresh.
        self.saved = {"network": self.network, "optimizer": self.optimizer, "history": self.scores}
        # XLA cannot span devices, and does nothing for convolutions on a CPU.
        self.learn = tf.function(self.burst, jit_compile=self.replicas == 1 and len(shape) == 1)

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) for each observation, as (batch,)."""
        return tf.reduce_max(self.network(tf.cast(observations, tf.float32)), axis=1)

    def losses(self, batch: list[tf.Tensor], rater: keras.Model) -> tuple[tf.Tensor, tf.Tensor]:
        return both_losses(self.network, rater, batch)

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Run on each replica: take one gradient step on its share of the batch."""
        me = tf.distribute.get_replica_context().replica_id_in_sync_group
        # Cut each column from (batch, ...) to (replicas, batch / replicas, ...), and keep our part.
        share = [tf.reshape(c, (self.replicas, -1, *c.shape[1:]))[me] for c in batch]
        with tf.GradientTape() as tape:
            error, caution = self.losses(share, self.target_network)
            total = (BELLMAN_WEIGHT * error + CQL_WEIGHT * caution) / self.replicas
        descend(self.optimizer, self.network, tape, total)  # this adds up the replicas' gradients
        return {"value_loss": error, "conservative_loss": caution}

    def burst(self, batches: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Refresh the target network, then update. Each column is (updates, batch, ...)."""
        for old, new in zip(self.target_network.weights, self.network.weights, strict=True):
            old.assign(new)
        signals = {"value_loss": 0.0, "conservative_loss": 0.0}  # will be the last update's
        for i in tf.range(UPDATES_PER_BURST):
            shares = self.strategy.run(self.update, [[column[i] for column in batches]])
            signals = {name: self.strategy.reduce("mean", x, None) for name, x in shares.items()}
        return signals


# %% [markdown]
# ## The environment
#
# We have come this far without one, and the learner will never play in it. We need it only to make
# a data set, to know its shapes, and to find out afterwards how well the learning went. Numbers get
# lesson 2's wrappers, and pictures get lesson 12's. Nothing in these cells is new, so you may go
# straight on to "Collecting a data set".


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
    """Return the game, with flat vectors or stacks of frames as its observations."""
    env, atari = _make_game(**options)
    env = _count_from_zero(env)
    if not _is_picture(env.observation_space):
        return _Plain(env)
    return gym.wrappers.FrameStackObservation(_Plain(Screen(env, atari), True), FRAME_STACK)


# %% [markdown]
# ## Collecting a data set
#
# Real logs come from people with habits, some good and most not. To imitate that, each episode gets
# a new player who follows a rule of thumb drawn at random: it scores each action by a random
# weighted sum of the observation, and takes the top one, apart from an occasional slip. Most such
# rules drop the pole at once. A few hold it up for a while, by luck.
#
# The variety matters more than the skill. From one flawless player we could learn only to copy, as
# there would be nothing to compare. Many players, and their slips, show different actions in
# similar states, and what came of each.


# %%
def collect(run: Run | None = None, count: int | None = None) -> Dataset:
    """Play `count` steps, or else COLLECT_STEPS, with a new rule of thumb for each episode."""
    rng, steps, over = np.random.default_rng([SEED, 1, 0]), [], True
    count = count or COLLECT_STEPS
    with make_env() as env:
        choices, inputs = flatdim(env.action_space), flatdim(env.observation_space)
        for step in range(1, count + 1):
            if run and run.interrupted:  # Ctrl-C; half a data set is not worth keeping
                raise InterruptedError
            if over:
                observation = env.reset(seed=int(rng.integers(2**31, 2**32)))[0]  # not a test's
                rule = rng.standard_normal((inputs, choices))
            slip = rng.random() < COLLECT_EPSILON
            action = rng.integers(choices) if slip else (observation.ravel() @ rule).argmax()
            next_observation, reward, terminated, truncated, _ = env.step(action)
            truncated = truncated or step == count  # the end of the log is a time-out too
            steps.append((observation, action, reward, next_observation, terminated, truncated))
            observation, over = next_observation, terminated or truncated
    columns = [np.array(column) for column in zip(*steps, strict=True)]
    return dict(zip(COLUMNS, columns, strict=True))


# %% [markdown]
# Here is a small data set, and the returns of its players. On CartPole most drop the pole within a
# few dozen steps, and very few come near the 500 that we hope to learn from them.

# %%
if IN_NOTEBOOK:
    sample = collect(count=min(COLLECT_STEPS, 3_000))
    for heading, array in sample.items():
        print(f"{heading:>17}: {array.shape}")
    plt.figure(figsize=(6, 2.5), layout="constrained")
    plt.hist(_episode_returns(sample), bins=40)
    plt.gca().set(xlabel="return", ylabel="players")
    plt.show()


# %% [markdown]
# ## How would you know that it worked?
#
# In a simulator we can simply play, and we do, to draw the curve. Somebody with only a log could
# not. So we do not pick the best of the evaluations, which would be cheating: the saved policy is
# the last one. To see it as they would, pass `--eval-episodes 0`.
#
# What such a person can do is to **hold out** a fifth of the episodes, and see how the network does
# on data that it has not been fitted to. It has to be whole episodes. Neighbouring steps are so
# alike that a held-out step between two training steps would be no test at all.
#
# On those episodes we measure two things. One is the Bellman error. Expect it to grow at first, as
# the values do; one that never levels off means trouble. The other is the value that the network
# promises, V(s) = max Q(s, ·). If no reward is above r, no return can be above
#
#     r + γ·r + γ²·r + … = r / (1 − γ)
#
# which on CartPole is 100. A promise of more is a guess that has run away. A small error, alas, is
# no proof of a good policy: it is measured on the players' actions, and not on ours. How to judge a
# policy from a log alone is still an open problem.


# %%
def split(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to train on, and the rows that are held out."""
    episodes = episode_numbers(data)
    # The seed alone decides, so a run that goes on never trains on what it held out before.
    shuffled = np.random.default_rng(SEED).permutation(episodes[-1] + 1)
    held_out = np.isin(episodes, shuffled[: max(1, round(len(shuffled) / 5))])
    return np.flatnonzero(~held_out), np.flatnonzero(held_out)


def held_out_scores(agent: Learner, data: Dataset, rows: np.ndarray) -> tuple[float, float]:
    """Return the mean Bellman error and the mean V(s) over these rows."""
    parts = np.array_split(rows, 1 + len(rows) // 2_000)  # pictures would not fit all at once
    scores = []
    for part in parts:
        batch = take_rows(data, part)
        error, _ = agent.losses(batch, agent.network)  # does the network agree with itself?
        scores.append([error, np.mean(agent.values(data["observations"][part]))])
    error, value = np.average(scores, axis=0, weights=[len(part) for part in parts])
    return float(error), float(value)


# %% [markdown]
# An untrained network promises about nothing. On CartPole its error is then about 1, the square of
# the reward that it did not expect. Training will end with a far better policy, and a larger error.

# %%
if IN_NOTEBOOK:
    with make_env() as game:
        novice = Learner(game)
    fitted, kept_back = split(sample)
    print(f"{len(fitted):,} rows to train on, and {len(kept_back):,} held out")
    surprise, promise = held_out_scores(novice, sample, kept_back)
    print(f"Held-out Bellman error {surprise:.2f}, promised value {promise:.2f}")


# %% [markdown]
# The real return, which we are lucky to have, is measured as in lesson 2: greedy play, from fixed
# seeds. At the end of a run, `held_out.png` draws it beside the two held-out scores.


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
# No environment, no exploration, no buffer: draw rows, and update. It is the loop of supervised
# learning, except that the targets move. A "step" is now one update, so a run's length no longer
# says how much experience it used. The default run draws each training row about 60 times.


# %%
def _held_out_due(agent: Learner, step: int) -> bool:
    """Held-out scores are due when an evaluation would be, even if evaluations are off."""
    last, _, _ = agent.scores[-1] if agent.scores else (0, 0, 0)
    return step // EVAL_EVERY > last // EVAL_EVERY or last < TOTAL_STEPS <= step


def learn_from(data: Dataset, agent: Learner, run: Run) -> None:
    """Learn from the data until the budget is spent."""
    training, held_out = split(data)
    if data["observations"].ndim == 2:  # numbers, and not pictures
        fit_scaling(agent.network, data["observations"][training])  # held-out rows teach nothing
    while run.keep_going():
        rows = run.rng.choice(training, (UPDATES_PER_BURST, BATCH_SIZE))  # a row for each batch
        run.step += UPDATES_PER_BURST
        run.log(**agent.learn(take_rows(data, rows)))
        if _held_out_due(agent, run.step):
            error, value = held_out_scores(agent, data, held_out)
            agent.scores.append([run.step, error, value])
            run.log(now=True, held_out_error=error, promised_value=value)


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


# %% shared="require_memory"
def require_memory(size: int, cure: str = "Lower --buffer-size.") -> None:
    """Refuse now: NumPy takes memory only as it is written, so we would fail hours from now."""
    known = os.name == "posix"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 128e9
    require(size < 0.8 * memory, f"That needs {size / 1e9:,.0f} GB of memory. {cure}")


# %%
def check_settings() -> None:
    """Refuse values that make no sense."""
    _check_common_settings(constants())
    require_between(1e-9, 1, "LEARNING_RATE")
    require_between(0, 1, "COLLECT_EPSILON")
    require_between(0, 10**6, "CQL_WEIGHT", "BELLMAN_WEIGHT", "MAX_DATASET_GB")
    require_between(1, 10**9, "COLLECT_STEPS", "HALF_LIFE")
    require_between(12, 256, "FRAME_SIZE")
    require_between(1, 100, "FRAME_SKIP", "FRAME_STACK")
    require_between(1, 10_000, "HIDDEN_UNITS", "BATCH_SIZE", "UPDATES_PER_BURST")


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
# Read a data set. A file from elsewhere can be wrong in ways that would train without complaint.
import zipfile

_OTHER_NAMES = {
    "terminated": ["terminals", "terminations"],
    "truncated": ["timeouts", "truncations"],
}


def read_dataset(path: Path, env: gym.Env[Any, Any]) -> Dataset:
    """Return the file's arrays, or say what is wrong with it."""
    try:
        with zipfile.ZipFile(path) as archive:  # a small file can unpack into an enormous one
            sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
        stored: dict[str, str] = {}  # what the file calls each of our columns
        for name in COLUMNS:
            for theirs in name, *_OTHER_NAMES.get(name, []):
                if f"{theirs}.npy" in sizes:
                    stored.setdefault(name, theirs)
        missing = [name for name in COLUMNS if name not in stored]
        require(not missing, f"it lacks the arrays {', '.join(missing)}")
        size = sum(sizes[f"{theirs}.npy"] for theirs in stored.values())
        too_much = f"it holds {size / 1e9:.3g} GB. Raise --max-dataset-gb"
        require(size <= 1e9 * MAX_DATASET_GB, too_much)
        require_memory(size, "Keep fewer steps")
        with np.load(path) as file:  # this refuses pickles, which could run code
            return checked({name: file[theirs] for name, theirs in stored.items()}, env)
    except Stop as problem:
        raise Stop(f"Cannot use {path}: {problem}. See docs/datasets.md.") from None
    except Exception as error:
        raise Stop(f"Cannot read {path}. Is it a whole .npz file of numbers? ({error})") from None


def checked(data: Dataset, env: gym.Env[Any, Any]) -> Dataset:
    """Compare the arrays with the environment, and give them their proper shapes and types."""
    lengths = {name: len(np.atleast_1d(array)) for name, array in data.items()}
    require(len(set(lengths.values())) == 1, f"its arrays differ in length: {lengths}")
    space = env.observation_space
    highest = {"actions": flatdim(env.action_space) - 1, "terminated": 1, "truncated": 1}
    for name, array in data.items():
        seen = name.endswith("observations")
        shape = (lengths[name], *(space.shape or ())) if seen else (lengths[name],)
        one_number_a_step = [(lengths[name],), (lengths[name], 1)]
        if shape in one_number_a_step and array.shape in one_number_a_step:
            array = array.reshape(shape)
        require(array.shape == shape, f"{name} should have the shape {shape}, not {array.shape}")
        require(array.dtype.kind in "biuf", f"{name} should hold numbers, not {array.dtype}")
        if seen and space.dtype == np.uint8:
            require(array.dtype == np.uint8, f"{name} should be uint8, not {array.dtype}")
            continue
        require((np.abs(array) < np.float32(3e38)).all(), f"{name} holds a NaN or an infinity")
        if name in highest:
            whole = np.isin(array, range(highest[name] + 1)).all()
            require(whole, f"{name} must be whole, from 0 to {highest[name]}")
        data[name] = array.astype(np.float32, copy=False)
    require(episode_numbers(data).max(initial=0) > 0, "it needs at least two episodes")
    return data


def obtain_data(run: Run) -> Dataset:
    """Collect this run's data set, unless that has been done, and read it back."""
    path = run.folder / "dataset.npz"
    env = make_env()
    env.close()  # we need only its spaces, and `collect` makes a copy of its own
    if not path.exists():
        arrays: Any = collect(run)
        run.write(path.name, lambda partial: np.savez_compressed(partial, **arrays))
        if not path.exists():  # the renaming was refused
            return checked(arrays, env)
    return read_dataset(path, env)


# %%
# Draw held_out.png.
def draw_held_out(agent: Learner, run: Run, best_reward: float, path: Path) -> None:
    steps, errors, values = np.reshape(agent.scores, (-1, 3)).T
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    tests = run.evaluations
    left.plot([test.step for test in tests], [test.mean_return for test in tests], "o-")
    left.set(title="Real return" if tests else "Real return: not measured", xlabel="updates")
    middle.semilogy(steps, errors + 1e-12, "o-")
    middle.set(title="Held-out Bellman error", xlabel="updates")
    right.plot(steps, values, "o-")
    right.set(title="Promised value, V(s)", xlabel="updates")
    if GAMMA < 1:
        ceiling = max(best_reward, best_reward / (1 - GAMMA))
        right.axhline(ceiling, color="red", linestyle="--", label="the most that is possible")
        right.legend()
    figure.savefig(path, dpi=110)


# %% shared="notes"
# For programs that import this lesson. The lesson itself puts plain lists in `saved`.
class Notes:
    """A list, as `items`, that can stand in `saved` like anything else that has `variables`."""

    def __init__(self, items: list[Any] | None = None) -> None:
        self.items = [] if items is None else items
        self.variables = [self]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.frombuffer(json.dumps(self.items).encode(), np.uint8)

    def assign(self, saved: np.ndarray) -> None:
        self.items[:] = json.loads(saved.tobytes())


# %%
# Give the learner its data. A wrong file or size is refused before a run folder is made.
def _check_sizes(env: gym.Env[Any, Any]) -> None:
    row = 2 * env.observation_space.sample().nbytes + 12  # bytes; a burst is copied several times
    cure = "Lower --batch-size or --updates-per-burst."
    require_memory(4 * row * BATCH_SIZE * max(UPDATES_PER_BURST, 10), cure)
    require_memory(30 * HIDDEN_UNITS * (HIDDEN_UNITS + row // 8), "Lower --hidden-units.")
    if not DATASET:
        size = COLLECT_STEPS * (row + 488)  # Python's own objects take that much, until the end
        cure = "Lower --collect-steps, or raise --max-dataset-gb."
        require(size <= 1e9 * MAX_DATASET_GB, f"That needs {size / 1e9:.3g} GB. {cure}")
        require_memory(2 * size, "Lower --collect-steps.")


class Agent(Learner):
    """A learner, and the data set that DATASET names, if it names one."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        _check_sizes(env)
        self.data = read_dataset(Path(DATASET).expanduser(), env) if DATASET else None
        super().__init__(env)
        self.players_returns = np.zeros(0)  # known once training has its data
        self.history = Notes(self.scores)  # the same list, for programs that import this lesson


def train(agent: Agent, run: Run) -> None:
    """Get the data, learn from it, and draw the held-out scores."""
    try:
        data = agent.data or obtain_data(run)
    except InterruptedError:
        return
    returns = agent.players_returns = _episode_returns(data)
    about = f"mean return {returns.mean():.1f}, best {returns.max():.1f}"
    run.bar.write(f"The data has {len(returns):,} episodes: {about}")
    learn_from(data, agent, run)
    run.write("held_out.png", lambda path: draw_held_out(agent, run, data["rewards"].max(), path))


# %%
# Tell the housekeeping what is particular to this lesson.
LESSON = "offline_dqn_cartpole"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
MAY_CHANGE_ON_RESUME |= {"MAX_DATASET_GB"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        about = _Lesson(
            LESSON,
            constants,
            evaluate,
            MAY_CHANGE_ON_RESUME,
            scales=("observations",),
            keep_best=False,
            words=("updates", "return", "test episode"),
        )
        super().__init__(policy, saved, env_spec, about)


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# There are no training episodes, so the grey dots are the evaluations' own. The "best policy" is
# here the last. The run folder also gets `dataset.npz` and `held_out.png`. To learn from a file of
# your own, set `DATASET`: `read_dataset`, in the housekeeping, checks it and says what is wrong.


# %%
def lesson() -> None:
    """Train, then test the last policy, and compare it with the players in the data."""
    global agent, run  # in a notebook they remain, for you to question
    env = _try_out(make_env, ENV_ID)
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    scores = evaluate(run.best_policy, range(_TEST_SEED, _TEST_SEED + FINAL_EPISODES))
    ours = [sum(test.rewards) for test in getattr(scores, "episodes", [])]
    if ours and not _beats(ours, agent.players_returns):
        cure = "If they can be beaten, see held_out.png, and try another --cql-weight."
        print(f"It is not clearly better than the players in the data. {cure}")
    run.finish(scores)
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
# 1. `--cql-weight 0`. Plain DQN. Open `held_out.png`: it promises values of 200 or more, where 100
#    is the most that is possible. Its return jumps between 100 and 500, so whether the last policy
#    is any good is a matter of luck.
# 2. `--bellman-weight 0`. Behaviour cloning. It does better than the average player, since those
#    who last longer leave more steps to copy. But it gets only to 100 or 200.
# 3. `--collect-steps 2000`. A twenty-fifth of the data, which is forty seconds of play. The agent
#    still far outdoes the average player, though on most seeds it ends short of 500.
