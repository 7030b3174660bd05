# %% [markdown]
"""
# Lesson 7. TD3: three cures for DDPG, and a hard look at a market

Twin delayed DDPG, TD3, is the other heir of lesson 4. Where SAC made the actor random, TD3 keeps it
deterministic and mends the critic: twin critics, blurred targets, and an actor that waits.

Its task is to trade one company's stock on real daily prices. That brings a new problem. A
simulator has endless fresh episodes, but there is only one history, and an agent can learn it by
heart. So half of this lesson is about not fooling yourself.

Paper: Fujimoto, van Hoof and Meger, "Addressing function approximation error in actor-critic
methods" (2018).

    pip install pandas charset-normalizer        # to read prices
    python td3_stocks.py                         # Google, 2004 to 2008; --help lists the flags
    python td3_stocks.py --prices my_stock.csv   # your own daily prices

You should see the training return rise within half a minute, and nothing of the kind on the dates
that the agent has never seen. With the sample prices, it loses money on the test dates. If it loses
less than simply buying and holding, that is because they are the crash of 2008, when any time in
cash helps. This is a lesson in method, and no way to make money.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.21,<2.23", "gymnasium>=1.4,<1.5", "numpy>=2.1,<3",
#     "matplotlib>=3.10,<4", "tqdm>=4.67,<5", "tensorboard>=2.21,<2.23", "ml_dtypes!=0.7.0",
#     "pandas>=2.2,<4", "charset-normalizer>=3.4,<4",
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
from matplotlib.cbook import get_sample_data  # it comes with four years of Google's prices

# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "Market-v0"  # or any Gymnasium id with bounded Box actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 20_000  # train for at least this many environment steps

PRICES: str = ""  # a CSV file of daily prices, up to 5 MB (default: Matplotlib's sample)
DATE_ORDER: str = ""  # dmy or mdy, for a file whose dates could be read either way
SHOW_PRICES: bool = False  # print the prices as they were read, and stop
FEE: float = 0.001  # the share of each trade's value that it costs; higher rewards patience
WINDOW: int = 10  # past days that the agent sees; more gives it more to learn by heart
EPISODE_DAYS: int = 100  # the length of a training episode

GAMMA: float = 0.9  # the discount; raise it to look further ahead, and values settle later
HIDDEN_UNITS: int = 64  # the width of the networks; wider can learn more, and runs slower
LEARNING_RATE: float = 0.001  # the step size of all networks; too high, and values never settle
BUFFER_SIZE: int = 100_000  # transitions remembered; more keeps old mistakes in mind for longer
WARMUP_STEPS: int = 1_000  # random steps before learning starts; more sees more of the world
BATCH_SIZE: int = 128  # transitions in one update; more is steadier and slower
STEPS_PER_BURST: int = 50  # steps played between bursts; more means less learning per step
UPDATES_PER_BURST: int = 50  # critic updates in one burst; more gets more out of each step
TAU: float = 0.01  # how far target networks move at a time; higher is quicker and less steady
NOISE: float = 0.2  # the spread of exploration noise, where actions run from -1 to 1
TARGET_NOISE: float = 0.2  # the spread of the noise that smooths targets; more blurs them
TARGET_NOISE_CLIP: float = 0.5  # the most that this noise may move an action
POLICY_DELAY: int = 2  # critic updates for each actor update; more is calmer and slower

EVAL_EVERY: int = 1_000  # steps between evaluations
EVAL_EPISODES: int = 10  # episodes in an evaluation (on the market, one); 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 100  # episodes in the final test (on the market, one); more is surer
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## What goes wrong in DDPG
#
# A critic is never exactly right. It rates some actions too high and some too low, and you might
# hope that the errors cancel. They do not, because the actor's whole job is to find the highest
# rating, and a rating that is high by mistake will do. The target y is then built from that very
# action, so the mistake is taught to the state before, and from there to the one before that.
#
#     ┌─► the critic rates some action too high
#     │        │   cure 3: the actor waits, while the critic corrects itself
#     │        ▼
#     │   the actor moves to that action
#     │        │   cure 2: ask about the actions around it too
#     │        ▼   cure 1: ask a second critic
#     └── y is too high, and the critic is fitted to y
#
# This is **overestimation**. Values drift upwards, and the actor chases profits that exist only in
# the critic. TD3 is DDPG with that loop weakened in three places, which we take in turn.
#
# ## Cure 1: twin critics
#
# Train two critics, Q₁ and Q₂, on the same data but from different random weights, so that they
# make different mistakes. The actor follows Q₁ alone. To value the next state s′, we ask both about
# the next action a′ and believe the smaller answer. (SAC, in lesson 6, took this idea from here.)
#
#     V(s′) = min(Q₁(s′, a′), Q₂(s′, a′))
#
# An action that has fooled Q₁ has probably not fooled Q₂ as well. The minimum does err on the low
# side, but that is the safer side: the actor moves away from an action that is rated too low, so
# the mistake is not passed on.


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


# %% shared="twin critics"
def build_critics(inputs: int) -> keras.Model:
    """Return two separate networks as one model, which maps (batch, inputs) to (batch, 2)."""
    x = keras.Input((inputs,))
    twins = [build_network(inputs, 1)(x) for _ in range(2)]
    return keras.Model(x, keras.layers.Concatenate()(twins))


def rate(critics: keras.Model, observations: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """Return Q₁(s, a) and Q₂(s, a) as (batch, 2)."""
    return critics(tf.concat([observations, actions], axis=1))


# %% exercise="next_state_values"
def next_state_values(twin_q: tf.Tensor) -> tf.Tensor:
    """Return V(s′) as (batch,), from `twin_q`, which is (batch, 2)."""
    return tf.reduce_min(twin_q, axis=1)


# %% [markdown]
# Here are 5,000 states with ten actions each. Every action is truly worth 0, and each critic's
# rating is pure error, with a spread of 1. The actor picks Q₁'s favourite, for which Q₁ promises
# about 1.5 out of nothing. The smaller of the two ratings is close to the truth again. (Real twins
# share some of their mistakes, so the cure is less complete than this.)

# %%
if IN_NOTEBOOK:
    ratings = np.random.default_rng(0).standard_normal((5_000, 10, 2))  # states, actions, critics
    favourites = ratings[:, :, 0].argmax(axis=1)
    chosen = ratings[np.arange(5_000), favourites]  # (states, critics)
    beliefs = {"Q₁ alone": chosen[:, 0], "the smaller twin": next_state_values(chosen).numpy()}
    plt.figure(figsize=(7, 3))
    for label, belief in beliefs.items():
        plt.hist(belief, bins=50, alpha=0.6, label=f"{label}: mean {belief.mean():+.2f}")
    plt.axvline(0, color="black", label="the truth")
    plt.gca().set(xlabel="value of the actor's choice", ylabel="states")
    plt.legend()
    plt.show()

# %% [markdown]
# ## Cure 2: target smoothing
#
# A critic can grow a narrow spike at some action, and a deterministic actor will sit right on top
# of it. Real values are seldom like that: almost the same action has almost the same result. So we
# blur the next action with a little noise before the critics rate it. With μ_target the target
# actor, and z a draw of standard Gaussian noise (mean 0, spread 1),
#
#     a′ = μ_target(s′) + clip(TARGET_NOISE · z, ±TARGET_NOISE_CLIP),  kept within ±1
#
# Each update draws a new z, so over many updates the critics learn the average value around the
# actor's choice. The clip keeps a rare large draw from asking about a quite different action.
#
# This is not exploration. No environment ever sees this noise: it exists only inside the target.


# %% exercise="smoothed" shared="smoothed"
def smoothed(actions: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    """Blur the target actor's actions. `noise` is standard Gaussian, in the same shape."""
    blur = tf.clip_by_value(TARGET_NOISE * noise, -TARGET_NOISE_CLIP, TARGET_NOISE_CLIP)
    return tf.clip_by_value(actions + blur, -1.0, 1.0)


# %% [markdown]
# A made-up critic has a broad hill on the left, which is real, and a taller spike on the right,
# which is an error. Averaged over the noise, the hill keeps most of its height and the spike all
# but vanishes. An actor that sits on the spike no longer earns the earlier states a high target.

# %%
if IN_NOTEBOOK:
    grid = np.linspace(-1, 1, 401, dtype=np.float32)
    spiky = np.exp(-(((grid + 0.4) / 0.5) ** 2)) + 2 * np.exp(-(((grid - 0.6) / 0.02) ** 2))
    draws = np.random.default_rng(0).standard_normal((5_000, 1), np.float32)
    blurred = smoothed(grid, draws).numpy()  # (draws, actions)
    plt.figure(figsize=(7, 3))
    plt.plot(grid, spiky, label="the critic's rating")
    plt.plot(grid, np.interp(blurred, grid, spiky).mean(axis=0), label="what y sees, on average")
    plt.gca().set(xlabel="the target actor's action", ylabel="value")
    plt.legend()
    plt.show()

# %% [markdown]
# ## Cure 3: an actor that waits
#
# With the first two cures, the update is DDPG's. The reward is r and the discount is γ (`GAMMA`).
# Both critics are fitted to the same y, which comes from the target networks:
#
#     y = r + γ · (1 − terminated) · min(Q₁_target(s′, a′), Q₂_target(s′, a′))
#     critic loss = mean((Q₁(s, a) − y)²) + mean((Q₂(s, a) − y)²)
#     actor loss = −mean(Q₁(s, μ(s)))
#
# The third cure is in the timing. Each move of the actor μ changes what the critics ought to say,
# and until they catch up, their advice is poor. So the actor and the target networks move only
# once in `POLICY_DELAY` updates of the critics. In between, what they aim at holds still, and
# they have time to correct an error before the actor acts on it. It also saves work.
#
# The three cures give the name: **t**win **d**elayed **DD**PG. These steps are all lesson 4's.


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


# %% exercise="soft_update" shared="soft_update"
def soft_update(target_network: keras.Model, network: keras.Model) -> None:
    """Move each of the target's weights a share TAU of the way to the network's."""
    pairs = zip(target_network.trainable_variables, network.trainable_variables, strict=True)
    for old, new in pairs:
        old.assign(old + TAU * (new - old))


# %% [markdown]
# ## Acting, exploring and remembering
#
# Nothing here is new. The agent works with actions from −1 to 1, which are stretched to the
# environment's range on their way out. It explores by adding noise of spread `NOISE` to them. This
# noise, unlike the smoothing, is really played, and so the buffer records it.


# %% shared="action range"
def action_range(env: gym.Env[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the radius of each action's range."""
    assert isinstance(env.action_space, gym.spaces.Box)
    low, high = env.action_space.low.astype(float), env.action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


# %% shared="squashed policy"
def build_policy(actor: keras.Model, env: gym.Env[Any, Any]) -> keras.Model:
    """Return a model that shares the actor's weights, and answers in the environment's units."""
    centre, radius = action_range(env)
    stretch = keras.layers.Rescaling(radius.tolist(), offset=centre.tolist())
    squash = keras.layers.Activation("tanh")
    return keras.Sequential([keras.Input(actor.input_shape[1:]), actor, squash, stretch])


# %% exercise="noisy_action" shared="noisy_action"
def noisy_action(action: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add noise, and clip, so that the buffer records the action that was really taken."""
    return np.clip(action + rng.normal(0.0, NOISE, action.shape), -1.0, 1.0)


# %% [markdown]
# TD3 is off-policy, so each step goes into a replay buffer, to be learned from many times. One call
# to `sample` draws the batches for a whole burst of updates: each part has the shape
# (updates, batch, ...).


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
# The speed trick is lesson 2's. Asking TensorFlow for one action costs far more than the
# arithmetic, so the actor plays in NumPy, after a check that the two give the same answers.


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
# Six networks: an actor, two critics, and a target copy of each. Set `update` beside DDPG's: the
# three lines that are marked as cures hold all that is new.


# %%
class Agent:
    """An actor, twin critics, their targets, a replay buffer, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        outputs = gym.spaces.flatdim(env.action_space)
        self.buffer = ReplayBuffer(inputs, outputs)
        self.actor = build_network(inputs, outputs)
        self.critics = build_critics(inputs + outputs)
        self.target_actor = keras.models.clone_model(self.actor)
        self.target_actor.set_weights(self.actor.get_weights())  # a clone starts out random
        self.target_critics = keras.models.clone_model(self.critics)
        self.target_critics.set_weights(self.critics.get_weights())
        self.policy = build_policy(self.actor, env)
        self.actor_optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.actor_optimizer.build(self.actor.trainable_variables)
        self.critic_optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.critic_optimizer.build(self.critics.trainable_variables)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "actor": self.actor,
            "critics": self.critics,
            "target_actor": self.target_actor,
            "target_critics": self.target_critics,
            "actor_optimizer": self.actor_optimizer,
            "critic_optimizer": self.critic_optimizer,
            "buffer": self.buffer,
        }
        self.forward = fast_forward(self.actor)
        self.learn = tf.function(self.burst, jit_compile=True)  # one call for a whole burst

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) = Q₁(s, μ(s)) for each observation, as (batch,)."""
        return rate(self.critics, observations, tf.tanh(self.actor(observations)))[:, 0]

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Take one gradient step for the critics and, when it is due, one for the actor."""
        observations, actions, rewards, next_observations, terminated, noise = batch
        next_actions = smoothed(tf.tanh(self.target_actor(next_observations)), noise)  # cure 2
        next_q = rate(self.target_critics, next_observations, next_actions)  # (batch, 2)
        targets = td_targets(rewards, next_state_values(next_q), terminated)  # cure 1
        with tf.GradientTape() as tape:  # y was made outside the tape: no gradient may move it
            q = rate(self.critics, observations, actions)
            critic_loss = value_loss(q[:, 0], targets) + value_loss(q[:, 1], targets)
        descend(self.critic_optimizer, self.critics, tape, critic_loss)

        # The optimizer counts its own steps, and a checkpoint keeps the count.
        if self.critic_optimizer.iterations % POLICY_DELAY == 0:  # cure 3
            with tf.GradientTape() as tape:
                actor_loss = -tf.reduce_mean(self.values(observations))
            descend(self.actor_optimizer, self.actor, tape, actor_loss)
            soft_update(self.target_actor, self.actor)
            soft_update(self.target_critics, self.critics)
        return {"value_loss": critic_loss, "mean_q": tf.reduce_mean(q)}

    def burst(self, batches: list[tf.Tensor]) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """Run one update on each batch. Return the actor's weights and the last signals."""
        signals = {"value_loss": 0.0, "mean_q": 0.0}
        for i in tf.range(UPDATES_PER_BURST):
            signals = self.update([column[i] for column in batches])
        return [tf.identity(w) for w in self.actor.trainable_variables], signals


# %% [markdown]
# Four updates of a new agent, on one made-up step of lesson 4's pendulum. The critics move every
# time. With `POLICY_DELAY` at 2, the actor and the targets move every second time.

# %%
if IN_NOTEBOOK:
    with gym.make("Pendulum-v1") as pendulum:
        novice = Agent(pendulum)
    state, push = tf.ones((1, 3)), tf.zeros((1, 1))
    one_step = [state, push, tf.ones(1), state, tf.zeros(1), tf.zeros((1, 1))]  # s a r s′ end z
    watched = ["critics", "actor", "target_critics", "target_actor"]
    for number in range(1, 5):
        before = {name: getattr(novice, name).get_weights()[-1] for name in watched}
        novice.update(one_step)
        after = {name: getattr(novice, name).get_weights()[-1] for name in watched}
        print(f"update {number} moved", [name for name in watched if after[name] != before[name]])

# %% [markdown]
# ## The training loop
#
# DDPG's: play some steps, learn a burst, repeat. The smoothing noise z is drawn here, in NumPy, and
# travels with the batches, so that the run's one generator decides it. `run` is the housekeeping:
# it counts steps, and `keep_going` evaluates and saves when those are due.


# %%
def train_in(env: gym.Env[Any, Any], agent: Agent, run: Run) -> None:
    """Alternate between playing and learning."""
    centre, radius = action_range(env)
    observation = env.reset(seed=run.new_seed())[0]
    episode_return, episode_length = 0.0, 0
    weights = [w.numpy() for w in agent.actor.trainable_variables]
    while run.keep_going():
        for _ in range(STEPS_PER_BURST):
            if run.step < WARMUP_STEPS:
                action = run.rng.uniform(-1.0, 1.0, centre.shape)
            else:
                action = np.tanh(agent.forward(weights, observation[None])[0])
                action = noisy_action(action, run.rng)
            run.step += 1
            next_observation, reward, terminated, truncated, _ = env.step(centre + radius * action)
            # Store s′ before any reset, and `terminated` alone: a time-out is no ending.
            agent.buffer.add(observation, action, reward, next_observation, terminated)
            observation = next_observation
            episode_return += float(reward)
            episode_length += 1
            if terminated or truncated:
                run.record_episode(episode_return, episode_length)
                observation, episode_return, episode_length = env.reset()[0], 0.0, 0

        if run.step >= WARMUP_STEPS:
            batches = agent.buffer.sample(run.rng)
            noise = run.rng.standard_normal(batches[1].shape, np.float32)  # like the actions
            new_weights, signals = agent.learn([*batches, noise])
            weights = [w.numpy() for w in new_weights]
            run.log(**signals)


# %% [markdown]
# That is all of TD3, and `--env-id Pendulum-v1` runs it on a simulator. The rest of the lesson is
# about a task that has none.
#
# ## The market
#
# A stock trades from the morning's **open** to the evening's **close**, and its price moves
# overnight too. Each evening the agent sees the last `WINDOW` daily changes of the close, in per
# cent, and its **holding**: the share of its wealth that is in the stock. Its action is the holding
# that it wants, from 0, all cash, to 1, all in. Cash earns nothing.
#
# Why changes, and not prices? A price of 400 may never come again, and says little but the date,
# while a fall of 2% means the same in any year. And why the holding? Trades cost money, so the best
# action depends on what we already have. Even so, the observation is far less than the state: most
# of what moves a price is hidden from the agent.
#
# The order **fills at the next morning's open**. Trading at the close that it has just seen would
# be trading in the past. So a step has three parts, each of which multiplies our wealth:
#
#     last night's close ───────────► the open ───────────► tonight's close
#     observe, and order   1. ride    2. trade,   3. ride   reward, and observe
#                          the old    and pay     the new
#                          holding    the fee     holding
#
# The fee is the share `FEE` of the amount that changes hands. The reward is
#
#     r = 100 · log(wealth tonight / wealth last night)
#
# which is about the day's gain in per cent. Plain per cents would mislead: +50 and then −50 add up
# to nothing, yet lose a quarter of the money. Logs do add up, so an episode's return says exactly
# what became of it. A market never ends, so episodes are only ever `truncated`.
#
# Our trades do not move the price. So an action reaches the future only through the holding, which
# one fee can undo, and that is why `GAMMA` can be as low as 0.9.


# %%
class Market(gym.Env[np.ndarray, np.ndarray]):
    """Trade from the close of row `first` to the last row, or on a random stretch of `days`."""

    def __init__(self, opens: np.ndarray, closes: np.ndarray, first: int, days: int | None) -> None:
        self.opens, self.closes, self.first = opens, closes, first
        available = len(closes) - 1 - first
        self.days = min(days or available, available)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (WINDOW + 1,))
        self.action_space = gym.spaces.Box(0.0, 1.0, (1,))

    def observe(self) -> np.ndarray:
        # The slice ends with today. One row more, and the agent would see tomorrow.
        changes = 100 * np.diff(np.log(self.closes[self.today - WINDOW : self.today + 1]))
        return np.append(changes, self.holding).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.today = int(self.np_random.integers(self.first, len(self.closes) - self.days))
        self.last_day, self.holding = self.today + self.days, 0.0
        return self.observe(), {}

    def ride(self, old_price: float, new_price: float) -> float:
        """Return what a move in the price multiplies our wealth by. The holding drifts too."""
        in_stock = self.holding * new_price / old_price
        growth = in_stock + (1.0 - self.holding)
        self.holding = in_stock / growth  # a stock that rises becomes more of our wealth
        return growth

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Any]:
        self.today += 1
        growth = self.ride(self.closes[self.today - 1], self.opens[self.today])
        growth *= 1.0 - FEE * abs(float(action[0]) - self.holding)  # to buy or to sell
        self.holding = float(action[0])
        growth *= self.ride(self.opens[self.today], self.closes[self.today])
        return self.observe(), 100 * float(np.log(growth)), False, self.today == self.last_day, {}


# %% [markdown]
# A price closes at 100, opens at 110 and closes at 121. We start in cash, so even going all in
# earns only the day's 10%, less the fee, and not 21%: the jump came before our order could fill.
# A holding of a half ends the day as a little more than a half.

# %%
if IN_NOTEBOOK:
    quiet_days = [100.0] * (WINDOW + 1)
    jump = Market(np.array([*quiet_days, 110]), np.array([*quiet_days, 121]), WINDOW, None)
    for order in 0.0, 0.5, 1.0:
        jump.reset()
        paid = jump.step(np.array([order]))[1]
        outcome = f"wealth × {np.exp(paid / 100):.4f}, holding {jump.holding:.3f}"
        print(f"order {order}: reward {paid:.2f}, {outcome}")

# %% [markdown]
# ## Three stretches of history
#
# A simulator tests an agent on episodes that it has never met. Here, training replays the same few
# hundred days dozens of times, and ten daily changes identify a day as surely as a fingerprint. The
# critics can simply remember what came next. That earns a fine return and is worth nothing. The
# only way to find out is to keep some dates back.
#
# | Dates | Period | Used to |
# |---|---|---|
# | the first 60% | train | learn, from episodes that start on random days |
# | the next 20% | validation | pick the best policy, in place of the usual evaluation |
# | the last 20% | test | report, once |
#
# The periods are in order of time, and not shuffled as a set of photographs would be. Neighbouring
# days share most of their window, and a real trader only ever has the past to learn from.
#
# A **leak** is any path by which the future reaches the agent, such as scaling prices by the whole
# file's average. So each market gets no row past its own period, and reads no row past today.
# Looking back is no leak: a period's first observation is made of the days before it.

# %%
PERIODS = {"train": (0.0, 0.6), "validation": (0.6, 0.8), "test": (0.8, 1.0)}


def period_rows(period: str, days: int) -> tuple[int, int]:
    """Return the row on whose evening a period begins, and the first row that it may not see."""
    start, end = (round(share * days) for share in PERIODS[period])
    return max(start - 1, WINDOW), end  # the first observation needs WINDOW days behind it


# %% [markdown]
# These are the sample prices. The agent learns from years in which the price quadruples, and is
# tested on a crash: nothing says that the future must resemble the past. (We draw the sample even
# if you have set `PRICES`. To look at your own test dates would be a leak, through you.)

# %%
if IN_NOTEBOOK:
    google = np.load(str(get_sample_data("goog.npz", asfileobj=False)))["price_data"]
    plt.figure(figsize=(8, 3))
    for label in PERIODS:
        stretch = google[slice(*period_rows(label, len(google)))]
        plt.plot(stretch["date"], stretch["close"], label=label)
    plt.ylabel("Google's close, in dollars")
    plt.legend()
    plt.show()

# %% [markdown]
# ## Keeping score
#
# A gain means little alone, since in a rising market every fool gains. So the test sets the agent
# beside the rival that any trading idea must beat: **buy and hold**, which goes all in on the first
# morning and pays one fee. For each we follow the **equity**, which is the wealth day by day. We
# report its gain, and its **drawdown**: the deepest fall from an earlier peak, which is what an
# investor would have had to sit through.


# %%
def equity_in(env: gym.Env[Any, Any], act: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return what 1 has become on each evening of an episode, as (days + 1,)."""
    observation, rewards, truncated = env.reset()[0], [0.0], False
    while not truncated:
        observation, reward, _, truncated, _ = env.step(act(observation))
        rewards.append(float(reward))
    return np.exp(np.cumsum(rewards) / 100)  # this undoes the reward's 100 · log


def drawdown(equity: np.ndarray) -> float:
    """Return the largest share of its peak so far that the wealth ever lost."""
    return float(np.max(1.0 - equity / np.maximum.accumulate(equity)))


# %% [markdown]
# ## Why validation is not enough
#
# The agent never learns from the validation dates, so why keep a third period? Because we pick the
# best of many policies there, and so pick partly for luck. It is the actor's overestimation over
# again, with the same cure: let one judge choose, and ask another what the choice is worth.
#
# Below, prices move by pure chance, so there is nothing to find. A hundred random rules trade on
# them. The best on the validation dates looks like a discovery, and on the test dates it is just
# one of the crowd. The same goes for you: each time you change a constant because of the test
# result, the test is worth less.

# %%
if IN_NOTEBOOK:
    chance = np.random.default_rng(0)
    walk = 100 * np.exp(np.cumsum(chance.normal(0, 0.02, WINDOW + 201)))
    mornings = np.append(walk[0], walk[:-1])  # each day opens at the last close
    validation = Market(mornings[:-100], walk[:-100], WINDOW, None)
    testing = Market(mornings, walk, WINDOW + 100, None)

    def gains_of(rule: np.ndarray) -> list[float]:
        """Go all in whenever a weighted sum of the observation is positive."""
        curves = [equity_in(env, lambda s: rule @ s > 0) for env in (validation, testing)]
        return [100 * (curve[-1] - 1) for curve in curves]

    gains = np.array([gains_of(rule) for rule in chance.normal(size=(100, 1, WINDOW + 1))])
    winner = gains[gains[:, 0].argmax()]
    plt.figure(figsize=(7, 3.5))
    plt.scatter(gains[:, 0], gains[:, 1], color="0.7", label="a random rule")
    plt.scatter(winner[0], winner[1], color="red", label="the one that we would pick")
    plt.gca().set(xlabel="gain on the validation dates, %", ylabel="gain on the test dates, %")
    plt.legend()
    plt.show()

# %% [markdown] shared="housekeeping"
# ## Housekeeping (safe to skip)
#
# Flags, range checks, the run folder and the plot. There is no reinforcement learning from here to
# "Run it". In a notebook, run these cells and move on.
# %% [markdown]
# ### Reading your own prices
#
# `--prices FILE` takes one stock's daily prices as a CSV of up to 5 MB and 50,000 lines, from
# Yahoo, Nasdaq, Investing.com, Stooq, Tushare or a spreadsheet. Only a date and a close are needed.
# An adjusted close rescales the other prices, or a split would look like a crash. What could be
# read two ways (01/02/2023, 1.234) is refused unless the rest of the file settles it, because an
# agent trains on wrong numbers without complaint. `--show-prices` prints what was read.

# %%
# Report on a price file. Its tables are indexed by line number, so that a message can name one.
import csv
import io
import re
import sys
import unicodedata

try:
    import charset_normalizer
    import pandas as pd

    HAVE_PANDAS = True
except ImportError:
    HAVE_PANDAS = False  # only prices need it, so other environments still run


def note(condition: object, message: str) -> None:
    if condition:
        print(f"prices: {message}", file=sys.stderr)


def require_cells(good: pd.Series, cells: pd.Series, problem: str) -> None:
    """Stop at the first cell that is not good."""
    bad = cells[~good]
    if len(bad):
        raise Stop(f"Prices, line {bad.index[0]}: {cells.name} {bad.iloc[0][:40]!a} {problem}.")


# %%
# Turn the file into lower-case text.
def read_text(path: str) -> str:
    try:
        # A pipe or a device might never end, so it is not even opened.
        require(Path(path).is_file(), f"{path!r} is missing or not a plain file: name a CSV file.")
        with open(path, "rb") as file:
            data = file.read(5_000_001)
    except OSError as error:
        raise Stop(f"Cannot read {path!r}: {error.strerror}. Check the file.") from None
    require(len(data) <= 5_000_000, f"{path!r} is over 5 MB: keep one stock, one row a day.")
    # Digits give a detector few clues, so it gets few choices and no limit on "messy" text.
    encodings = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
    match = charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=9).best()
    text = "\0" if match is None else str(match)
    require(text.strip(), f"{path!r} is empty: download it again.")
    require("\0" not in text, f"{path!r} is not readable text (xlsx? zip?): save it as UTF-8 CSV.")
    return unicodedata.normalize("NFKC", text).lower()  # NFKC: full-width digits, odd spaces


# %%
# Recognise the headings.
HEADINGS = {  # letters only, best first: "Price" is the close only where nothing else is
    "date": "date tradedate datetime timestamp time day datum data fecha 日期 交易日期 时间",
    "open": "open openprice otwarcie eröffnung eröffnungskurs erster 开盘 开盘价",
    "high": "high highprice najwyzszy hoch 最高 最高价",
    "low": "low lowprice najnizszy tief 最低 最低价",
    "close": "close closelast closeprice closingprice last lastprice price zamkniecie "
    "schluss schlusskurs zuletzt 收盘 收盘价",
    "adjusted": "adjclose adjustedclose closeadj closeadjusted",
    "volume": "volume vol sharestraded noofshares wolumen volumen 成交量 交易量",
    "ticker": "ticker symbol tscode code 代码 股票代码",
}
# Exchanges count volume both in what is bought and in what pays for it. Later is more like money.
_MONEY = "eth btc usdt usdc busd usd eur gbp jpy cny krw inr currency quote value volumeto"


def _volume_places(headings: list[str]) -> list[int]:
    """Return the columns with a heading such as "Volume BTC" or "Total Traded Quantity"."""
    volume = r"volume|quantity|qty|qnty"
    derived = r"%|avg|average|change|ratio|relative|weighted|deliv|buy|sell|bid|ask|\bs?ma\b"
    return [
        place
        for place, heading in enumerate(headings)
        if re.search(volume, heading) and not re.search(derived, heading)
    ]


def _likeness_to_money(heading: str) -> int:
    words = re.findall(r"[a-z]+", heading.replace("$", " usd "))
    return max((rank for rank, unit in enumerate(_MONEY.split(), 1) if unit in words), default=0)


def find_columns(headings: list[str]) -> dict[str, list[int]]:
    """Return where each known column is. Units in brackets, as in "Close ($)", are ignored."""
    without_units = [re.sub(r"\((?!adj).*\)", "", heading[:80]) for heading in headings]
    names = ["".join(filter(str.isalpha, heading)) for heading in without_units]
    columns = {}
    for column, spellings in HEADINGS.items():
        for spelling in spellings.split():
            if spelling in names:
                columns[column] = [place for place, name in enumerate(names) if name == spelling]
                break
    volumes = columns.get("volume") or _volume_places(headings)
    if volumes:
        columns["volume"] = [min(volumes, key=lambda place: _likeness_to_money(headings[place]))]
    return columns


# %%
# Cut the text into a table.
_TOTALS = r"(grand |sub)?totals?\b|sum(me)?\b|average|mean\b|gesamt|razem|合计|总计"


def _find_header(lines: list[str]) -> tuple[int, str]:
    """Return the line and the separator that give the most known headings."""
    most, best = 0, (0, ",")
    for separator in ",;\t| ":
        for top, line in enumerate(lines[:100]):
            known = find_columns(line[:999].split(separator)).keys() - {"ticker"}
            if len(known) > most:
                most, best = len(known), (top, separator)
    return best


def _split_rows(lines: list[str], top: int, separator: str) -> dict[int, list[str]]:
    """Return the cells of each row from the header down, by line number."""
    reader = csv.reader(lines[top:], delimiter=separator, skipinitialspace=True, strict=True)
    rows = {}
    try:
        for row in reader:
            rows[top + reader.line_num] = [cell.strip() for cell in row]
    except csv.Error:
        line = top + reader.line_num
        raise Stop(f"Prices, line {line}: cut off, or a stray quote. Save it again.") from None
    return rows


def _fit_row(row: list[str], width: int, line: int) -> list[str]:
    """Pad a line of words to the header's width. In a line of numbers, a misfit shifts prices."""
    fits = len(row) >= width and not any(row[width:])
    has_numbers = any(re.match(r"\W?\d", cell) for cell in row)
    problem = "The row is cut off or has a stray separator: mend or delete it."
    count = f"{len(row)} cells under {width} headings"
    require(fits or not has_numbers, f"Prices, line {line}: {count}. {problem}")
    return row + [""] * (width - len(row))


def _unnamed_dates(header: list[str], rows: list[list[str]]) -> int:
    """Return where the dates are. yfinance names them under the header, and pandas not at all."""
    for row in rows[:3]:
        if "date" in row[: len(header)]:
            return row.index("date")
    taken = header[0] != "price" and find_columns(header[:1])
    require(not taken, "Prices: no date column. Head one 'Date'.")
    return 0


def read_table(text: str) -> tuple[pd.DataFrame, str]:
    """Return the known columns as text, and the separator."""
    lines = io.StringIO(text, newline=None).readlines()
    require(len(lines) <= 50_000, "Prices: over 50,000 lines. Keep one stock, one row a day.")
    top, separator = _find_header(lines)
    rows = _split_rows(lines, top, separator)
    header = rows.pop(min(rows))
    columns = find_columns(header)
    require(columns, f"Prices: no header like Date,Close in {text[:40]!a}. Is it a price CSV?")
    if "date" not in columns:
        header[_unnamed_dates(header, list(rows.values()))] = "date"
        columns = find_columns(header)
    width = max(place for place, heading in enumerate(header, 1) if heading)
    rows = {line: _fit_row(row, width, line) for line, row in rows.items() if any(row)}
    for row in rows.values():  # a row of totals may have its label in any column
        if not row[columns["date"][0]] and any(re.match(_TOTALS, cell) for cell in row):
            row[columns["date"][0]] = "total"
    table = {}
    for column, places in columns.items():
        require(len(places) == 1, f"Prices, line {top + 1}: several {column}s. Keep one ticker.")
        table[column] = [row[places[0]] for row in rows.values()]
    if "volume" in columns and len(_volume_places(header)) > 1:
        note(True, f"of several volumes, took {header[columns['volume'][0]][:40]!a}")
    note(not lines[-1].endswith("\n"), f"line {len(lines)} has no line end; is it complete?")
    return pd.DataFrame(table, index=list(rows), dtype=str), separator


# %%
# Read the dates.
def _dates_in_order(cells: pd.Series, order: str) -> pd.Series:
    """Read every cell that can be read in this order, "dmy" or "mdy". The rest are left missing."""
    # The clock and its zone are dropped, not converted: the day as written is the trading day.
    words = cells.str.replace(r"[t\s]\d\d?:\d\d.*", "", regex=True)
    words = words.str.replace(r"\b(mon|tue|wed|thu|fri|sat|sun)\w*", "", regex=True)
    # Keep the numbers, and three letters of a month: "31st january, 2023" is "31 jan 2023".
    words = words.str.replace(r"(?<=\d)(st|nd|rd|th)\b", "", regex=True)
    words = words.str.findall(r"\d+|(?<![a-z])[a-z]{3}").str.join(" ")
    words = words.str.replace(r"^(\d{4})(\d\d)(\d\d)( 0)?$", r"\1 \2 \3", regex=True)  # 20230131
    serials = pd.to_numeric(cells.str.extract(r"^(\d{5})(?:[.,]\d+)?$")[0])  # a spreadsheet's
    whole = serials.fillna(0).astype("int64")  # given NaN, pandas 2.2 overflows at random
    days = pd.to_datetime(whole, unit="D", origin="1899-12-30").dt.as_unit("us")
    days = days.mask(serials.isna())
    start = "%d %m" if order == "dmy" else "%m %d"
    for form in "%Y %m %d", f"{start} %Y", f"{start} %y", "%d %b %Y", "%d %b %y", "%b %d %Y":
        days = days.fillna(pd.to_datetime(words, format=form, errors="coerce"))
    return days


def read_dates(cells: pd.Series, date_order: str) -> pd.Series:
    """Read the whole column in one order: guessing row by row would swap days and months."""
    orders = [date_order] if date_order else ["dmy", "mdy"]
    readings = [_dates_in_order(cells, order) for order in orders]
    days = max(readings, key=pd.Series.count)
    require_cells(days.notna(), cells, "fits no date, or not --date-order: write it as 2023-01-31")
    for other in readings:
        if other.notna().all():
            problem = "could be day or month first: add --date-order dmy or --date-order mdy"
            require_cells(other == days, cells, problem)
    # Read wrongly, a two-digit year lands in the future (62) or makes the rows leap (23/01/31).
    leaping = days.diff().abs().dt.days.median() > 7
    doubtful = (days > pd.Timestamp.now()) | leaping
    require_cells(~doubtful | cells.str.contains(r"\d{4}"), cells, "needs a four-digit year")
    # Midnight, written in a zone that lacks the market's summer time, is 23:00 on the day before.
    clocks = cells.str.extract(r"[t\s]0?(\d\d?:\d\d)")[0]
    if set(clocks) == {"0:00", "23:00"}:
        note(True, "dates are at 00:00 and 23:00, so 23:00 was taken for the next day's midnight")
        return days.mask(clocks == "23:00", days + pd.Timedelta(days=1))
    return days


# %%
# Read the numbers.
SUFFIXES = {"k$": "e3", "m$": "e6", "b$": "e9", "万$": "e4", "亿$": "e8"}
_CURRENCY = r"(us|hk|r)?[$€£¥₹₩元]|usd|eur|gbp|chf|cny"
_THOUSANDS_GAP = r"(?<=\d)[ '’](?=\d{3}(?!\d))"  # 1 234 or 1'234
_GROUPED = r"[1-9]\d{0,2}(,\d\d\d?)*,\d{3}"  # 1,234,567, or India's 12,34,567
NUMBER = rf"[+-]?((\d+|{_GROUPED})(\.\d*)?|\.\d+)(e[+-]?\d{{1,3}})?"


def _with_decimal_point(cell: str) -> float:
    return float(cell.replace(",", "")) if re.fullmatch(NUMBER, cell) else np.nan


def _with_decimal_comma(cell: str) -> float:
    return _with_decimal_point(cell.translate(str.maketrans(".,", ",.")))


def _cells_read(reading: pd.DataFrame) -> tuple[int, int]:
    """Count the prices, and then, to break a tie, the volumes too."""
    counts = reading.count()
    return int(counts.drop("volume", errors="ignore").sum()), int(counts.sum())


def read_numbers(table: pd.DataFrame, point_is_decimal: bool) -> pd.DataFrame:
    """Read every price with one decimal mark: a single 969,47 settles what 1.234 means."""
    bare = table.replace(f"{_CURRENCY}|{_THOUSANDS_GAP}", "", regex=True).map(str.strip)
    if "volume" in table:
        bare["volume"] = bare["volume"].replace(SUFFIXES, regex=True)
    best, other = bare.map(_with_decimal_point), bare.map(_with_decimal_comma)
    if _cells_read(other) > _cells_read(best):
        best, other = other, best
    settled = point_is_decimal or _cells_read(best) > _cells_read(other)
    if "volume" in table and other["volume"].count() > best["volume"].count():
        best["volume"] = other["volume"]  # a spreadsheet rewrites 1.560.000, and leaves $969.47
    for column, cells in table.items():
        values, blank = best[column], cells == ""
        require_cells(blank | values.notna(), cells, "is not a number like the rest: correct it")
        if not settled:
            problem = "could have a decimal or a thousands mark: save as 1234.00 or 1.2340"
            require_cells(other[column].isna() | (values == other[column]), cells, problem)
        usable = values.between(0, 1e30, inclusive="left" if column == "volume" else "neither")
        require_cells(blank | usable, cells, "must be positive and finite: correct it")
    return best


# %%
# Keep the columns and the rows that hold one stock's daily prices.
BLANKS = ["", "-", "--", "—", ".", "null", "none", "nan", "na", "n/a", "#n/a"]


def _price_columns(table: pd.DataFrame) -> pd.DataFrame:
    require({"close", "adjusted"} & set(table), "Prices: no close column. Head one 'Close'.")
    if "close" not in table:  # there is no factor to bring open, high and low to its scale
        table = table.filter(["date", "adjusted", "volume", "ticker"])
        table = table.assign(close=table["adjusted"])
    return table[[name for name in table if name in ("date", "close") or table[name].any()]]


def _price_rows(table: pd.DataFrame) -> pd.DataFrame:
    # Totals, units and footers have a word for a date, or no digit in either date or close.
    worded = table["date"].str.fullmatch(r"[^\W\d]\D*(:.*)?")
    digitless = ~(table["date"] + table["close"]).str.contains(r"\d")
    closeless = (table.filter(["close", "adjusted"]) == "").any(axis=1)
    skipped = table.index[worded | digitless | closeless]
    table = table.drop(skipped)
    # At either end, a time of day with no date is a quote from a day that has not closed.
    ends = table["date"][table.index.isin([*table.index[:1], *table.index[-1:]])]
    live = ends.index[ends.str.fullmatch(r"\D*\d\d?:\d\d(:\d\d)?\D*")]
    table = table.drop(live)
    require(len(table), "Prices: no row has both a date and a close. Download it again.")
    if len(skipped):
        note(True, f"skipped {len(skipped)} row(s) without prices, from line {skipped[0]}")
    for line in live:
        note(True, f"skipped line {line}, a live quote with a time and no date")
    return table


def _one_ticker(table: pd.DataFrame) -> pd.DataFrame:
    if "ticker" not in table:
        return table
    tickers = table["ticker"][table["ticker"] != ""]
    require_cells(tickers.isin(tickers.head(1)), tickers, "is a second ticker: keep one")
    return table.drop(columns="ticker")


def _one_row_a_day(prices: pd.DataFrame, written_dates: pd.Series) -> pd.DataFrame:
    repeats = prices.duplicated()
    note(repeats.any(), f"skipped {repeats.sum()} repeated row(s)")
    prices = prices[~repeats]
    problem = "repeats a day with other prices (intraday? several tickers?): keep one row a day"
    require_cells(~prices["date"].duplicated(), written_dates[~repeats], problem)
    prices = prices.set_index("date").sort_index()
    note(prices.index.to_series().diff().dt.days.median() > 4, "the rows do not look daily")
    return prices


# %%
# Allow for splits, and fill the gaps.
def _note_splits(closes: pd.Series) -> None:
    """A split of three for two, the smallest that is common, divides the price by 1.5."""
    ratios = closes / closes.shift()
    leaps = ratios[(ratios > 1.4) | (ratios < 1 / 1.4)]
    if len(leaps):
        leap = f"the close moves {leaps.iloc[0] - 1:+.0%} on {leaps.index[0]:%Y-%m-%d}"
        more = f" (the first of {len(leaps)} such days)" if len(leaps) > 1 else ""
        note(True, f"{leap}{more}. It may be a split: if so, use a file with an Adj Close column")


def _adjust_and_fill(prices: pd.DataFrame) -> pd.DataFrame:
    if "adjusted" not in prices:
        _note_splits(prices["close"])
    closes = prices["close"]
    factor = prices.get("adjusted", closes) / closes
    prices = prices.reindex(columns=["open", "high", "low", "close", "volume"])
    for column, gaps in prices.isna().sum().items():
        source = "0" if column == "volume" else "the close"
        note(gaps, f"no {column} on {gaps} day(s): filled in with {source}")
    for name in "open", "high", "low", "close":
        prices[name] = prices[name].fillna(closes) * factor
    return prices.fillna({"volume": 0.0})


# %%
# Put those steps together.
import functools


def read_prices(path: str, date_order: str = "") -> pd.DataFrame:
    """Return open, high, low, close and volume by day, oldest first, or stop and say why."""
    require(date_order in ("", "dmy", "mdy"), "--date-order must be dmy or mdy.")
    text = read_text(path)
    table, separator = read_table(text)
    table = _price_columns(table.replace(BLANKS, ""))
    table = _one_ticker(_price_rows(table))
    # Between commas and without quotes, no number can have a decimal comma.
    point_is_decimal = separator == "," and '"' not in text
    prices = read_numbers(table.drop(columns="date"), point_is_decimal)
    prices["date"] = read_dates(table["date"], date_order)
    return _adjust_and_fill(_one_row_a_day(prices, table["date"]))


def show_prices(prices: pd.DataFrame) -> None:
    # Significant digits, not decimals: a penny stock keeps its price.
    print(prices.to_csv(float_format="%.15g", lineterminator="\n"), end="")


def sample_prices() -> pd.DataFrame:
    """Return Google's share price from 2004 to 2008, which comes with Matplotlib."""
    with np.load(str(get_sample_data("goog.npz", asfileobj=False))) as file:
        rows = pd.DataFrame(file["price_data"])
    return rows.set_index("date")[["open", "high", "low", "close", "volume"]].astype(float)


@functools.cache  # every Market asks, and the notes should be printed once
def load_prices(path: str, date_order: str) -> pd.DataFrame:
    require(HAVE_PANDAS, "Prices need two more packages: pip install pandas charset-normalizer")
    return read_prices(os.path.expanduser(path), date_order) if path else sample_prices()


# %% [markdown]
# ### From prices to an environment
#
# `make_env(period)` gives the market on one of the three periods, or any other `ENV_ID` as it is.
# On the market, an evaluation is one pass over the validation dates.

# %%
MARKET_ID = "Market-v0"


def period_prices(period: str) -> tuple[pd.DataFrame, int]:
    """Return the prices up to a period's end, and the row on whose evening it begins."""
    prices = load_prices(PRICES, DATE_ORDER)
    needed = 2 * WINDOW + 20
    require(len(prices) >= needed, f"{len(prices)} days of prices are too few: give {needed}.")
    first, end = period_rows(period, len(prices))
    return prices.iloc[:end], first


def market(period: str) -> gym.envs.registration.EnvSpec:
    """Return a recipe for `gym.make`. Its time limit is too long to cut a period short."""
    prices, first = period_prices(period)
    opens, closes = prices["open"].to_numpy(), prices["close"].to_numpy()
    days = EPISODE_DAYS if period == "train" else None
    return gym.envs.registration.EnvSpec(
        MARKET_ID,
        functools.partial(Market, opens, closes, first, days),
        max_episode_steps=len(prices),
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
def make_env(period: str = "validation", **options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, flat actions and a time limit."""
    task = market(period) if ENV_ID == MARKET_ID else ENV_ID
    return _Plain(_take_flat_actions(_make(task, **ENV_KWARGS | options)))


def train(agent: Agent, run: Run) -> None:
    train_in(run.closing(make_env("train")), agent, run)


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


# %%
def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one greedy episode from each seed. On the market they would all be the same."""
    return _play_greedily(policy, seeds[:1] if ENV_ID == MARKET_ID else seeds)


# %%
# Test the best policy beside buy and hold.
def equity_curve(act: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return what 1 has become on each evening of the test period."""
    with make_env("test") as env:
        equity = equity_in(env, act)
    return equity


def test_once(run: Run) -> dict[str, float]:
    """Draw both equity curves into equity.png. Return the return, and the figures in per cent."""
    curves = {
        "agent": equity_curve(lambda s: run.best_policy.predict_on_batch(s[None])[0]),
        "buy and hold": equity_curve(lambda _: np.ones(1)),
    }
    prices, first = period_prices("test")
    axes = plt.figure(figsize=(8, 4.5), layout="constrained").gca()
    scores = {"mean_return": 100 * float(np.log(curves["agent"][-1]))}  # of the one episode
    for name, equity in curves.items():
        gain, fall = 100 * (equity[-1] - 1), 100 * drawdown(equity)
        dates = prices.index[first : first + len(equity)]
        axes.plot(dates, equity, label=f"{name}: {gain:+.1f}%, drawdown {fall:.1f}%")
        scores |= {f"{name} gain %": gain, f"{name} drawdown %": fall}
    axes.set(title="On dates that were never seen", xlabel="date", ylabel="wealth")
    axes.tick_params(axis="x", rotation=30)
    axes.legend()
    run.write("equity.png", plt.savefig)
    return scores


# %%
# New rows would move the periods under a run's feet, so a checkpoint keeps a checksum of them.
import zlib


class _PriceCheck:
    def __init__(self, prices: pd.DataFrame | None) -> None:
        self.allowed = [0]
        if prices is not None:
            # The agent never sees volumes, so a run that was made without them may go on.
            tables = prices, prices.assign(volume=0.0)
            self.allowed = [zlib.crc32(table.to_numpy().tobytes()) for table in tables]
        self.variables = [np.array(self.allowed[0], np.int64)]  # resuming overwrites this

    def require_unchanged(self) -> None:
        require(self.variables[0] in self.allowed, "The prices have changed. Use a new --run-dir.")


# %% [markdown]
# ### Flags and the run folder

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
    require_between(1e-9, 1, "LEARNING_RATE", "TAU")
    require_between(0, 10, "NOISE", "TARGET_NOISE", "TARGET_NOISE_CLIP")
    require_between(0, 0.5, "FEE")
    require_between(1, 10_000, "WINDOW", "EPISODE_DAYS")
    require_between(0, 10**12, "WARMUP_STEPS")
    require_between(1, 10**12, "BUFFER_SIZE", "POLICY_DELAY")
    require_between(1, 10_000, "HIDDEN_UNITS", "BATCH_SIZE", "STEPS_PER_BURST", "UPDATES_PER_BURST")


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
LESSON = "td3_stocks"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME)
        super().__init__(policy, saved, env_spec, about)


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# Two pictures come out. In `reward.png` the training curve rises as the agent memorises its years,
# while the evaluations, on the validation dates, wander. They cover other dates, and more of them,
# so compare trends and not heights. Training that improves while validation does not is called
# **overfitting**.
#
# `equity.png` is the test, of the policy that did best on the validation dates. Where the agent's
# line is flat, it is in cash. The figures are printed, and kept in `final.json`. Before you believe
# a win over buy and hold, try other seeds, and remember that they all share this one history.


# %%
def lesson() -> None:
    """Train, then test the best policy on dates, or on episodes, that it has never seen."""
    global agent, run  # in a notebook they remain, for you to question
    load_prices.cache_clear()  # in a notebook, the file may have changed since the last run
    if SHOW_PRICES:
        show_prices(load_prices(PRICES, DATE_ORDER))
        return
    on_market = ENV_ID == MARKET_ID
    # Read the prices first, so that a fault in the file is not blamed on the environment.
    check = _PriceCheck(period_prices("test")[0] if on_market else None)
    env = _try_out(make_env, ENV_ID)
    agent = Agent(env)
    run = Run(agent.policy, agent.saved | {"prices": check}, env.spec)
    with run.training():
        check.require_unchanged()
        train(agent, run)
    if on_market:
        run.finish(test_once(run))
        return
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
# 1. `--fee 0.02`. Most of the training profit vanishes. The patterns that it had found were worth
#    less than the cost of trading on them.
# 2. `--window 60`. With more numbers to recognise each day by, the training return is higher, and
#    the validation and the test are no better. That is overfitting in one picture.
# 3. `--policy-delay 100`. The actor hardly gets a turn, and the training curve rises later and
#    less. A short delay protects the actor, and a long one only starves it.
