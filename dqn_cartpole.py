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

You should see the return climb from about 20 to 500 in about half a minute, often with a fall or
two on the way.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.22,<2.23", "gymnasium[classic-control]>=1.4,<1.5", "numpy>=2.4,<3",
#     "matplotlib>=3.11,<4", "tqdm>=4.70,<5", "tensorboard>=2.22,<2.23",
# ]
# ///
from __future__ import annotations

import os
from typing import Any

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # hide TensorFlow's start-up messages
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # or some CPUs print a notice all the same
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # small networks are fastest on one thread
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from matplotlib.colors import CenteredNorm

# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "CartPole-v1"  # any Gymnasium id with discrete actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 100_000  # train for at least this many environment steps

GAMMA: float = 0.99  # the discount; raise it to look further ahead, and values settle later
HIDDEN_UNITS: int = 64  # the width of the network; wider can learn more, and runs slower
LEARNING_RATE: float = 0.002  # the step size; too high, and the values never settle
N_ENVS: int = 8  # environments played side by side; more makes each step cheaper
BUFFER_SIZE: int = 100_000  # transitions remembered; more keeps old mistakes in mind for longer
WARMUP_STEPS: int = 1_000  # steps before learning starts; more gives the first batches variety
BATCH_SIZE: int = 64  # transitions in one update; more is steadier and slower
STEPS_PER_BURST: int = 128  # steps played between bursts; more means less learning per step
UPDATES_PER_BURST: int = 64  # updates in one burst; more gets more out of each step
TARGET_UPDATE_EVERY: int = 32  # updates between copies to the target network; more is slower
DOUBLE_DQN: bool = True  # one network picks the next action and the other rates it
FINAL_EPSILON: float = 0.02  # the share of random actions in the end; more lowers the curve
EPSILON_DECAY_STEPS: int = 6_000  # steps over which epsilon falls; more explores for longer

EVAL_EVERY: int = 10_000  # steps between evaluations
EVAL_EPISODES: int = 20  # episodes in an evaluation; more picks the best policy more surely
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


def check_settings() -> None:
    """Refuse values that make no sense. The `require` helpers are in the housekeeping cell."""
    require_between(0, 1, "GAMMA")
    require_between(0, 10**9, "SEED", "CHECKPOINT_SECONDS")
    require_between(1, 10**12, "TOTAL_STEPS", "MAX_EPISODE_STEPS", "EVAL_EVERY")
    require_between(1, 10_000, "EVAL_EPISODES", "MOVING_AVERAGE_EPISODES")
    require_between(1e-9, 1, "LEARNING_RATE")
    require_between(0, 1, "FINAL_EPSILON")
    require_between(0, 10**12, "WARMUP_STEPS")
    require_between(1, 10**12, "BUFFER_SIZE", "TARGET_UPDATE_EVERY", "EPSILON_DECAY_STEPS")
    require_between(1, 10_000, "HIDDEN_UNITS", "N_ENVS", "BATCH_SIZE")
    require_between(1, 10_000, "STEPS_PER_BURST", "UPDATES_PER_BURST")


# %% [markdown]
# ## The environment
#
# The same as in lesson 1: flat observations, actions counted from 0, and a time limit.


# %%
def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, actions counted from 0 and a time limit."""
    try:
        env = gym.make(ENV_ID, **ENV_KWARGS | options)
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
            raise  # a bug in the environment, so its author needs the traceback
        cure = "\nCheck --env-kwargs, and --env-id: one from your own file is my_module:Name-v0."
        cure = "" if "pip install" in str(error) else cure
        raise Stop(f"Cannot make {ENV_ID}: {error}{cure}") from None
    actions, seen = env.action_space, env.observation_space
    if not isinstance(actions, gym.spaces.Discrete):
        raise Stop(f"This lesson needs Discrete actions, not {actions}. For a Box, use DDPG.")
    require(seen.is_np_flattenable, f"Observations must have a fixed size, unlike {seen}.")
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS)

    def flatten(observation: Any) -> np.ndarray:
        # np.array copies: some environments hand out one array and keep changing it.
        return finite("an observation", np.array(gym.spaces.flatten(seen, observation), np.float32))

    flat = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(seen),))
    from_zero = gym.spaces.Discrete(int(actions.n))
    env = gym.wrappers.TransformObservation(env, flatten, flat)
    env = gym.wrappers.TransformAction(env, lambda action: int(actions.start + action), from_zero)
    return gym.wrappers.TransformReward(env, lambda reward: finite("a reward", float(reward)))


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


# %%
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
# ## Acting quickly
#
# For a network this small, a call into TensorFlow costs some twenty times as much as the
# arithmetic. So the agent plays with a copy of the weights in NumPy, and only learns in
# TensorFlow. If you edit `build_network` so that the two disagree, `fast_forward` notices and
# lets TensorFlow play instead.


# %%
def numpy_forward(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    """Do what `build_network` does. `weights` is matrix, bias, matrix, bias, and so on."""
    for i in range(0, len(weights) - 2, 2):
        x = np.maximum(x @ weights[i] + weights[i + 1], 0)
    return x @ weights[-2] + weights[-1]


def fast_forward(network: keras.Model) -> Callable[[list[np.ndarray], np.ndarray], np.ndarray]:
    """Return a function (weights, batch) -> outputs that is checked to agree with the network."""

    def keras_forward(weights: list[np.ndarray], x: np.ndarray) -> tf.Tensor:
        return network.stateless_call(weights, network.non_trainable_variables, x)[0]

    noise = np.random.default_rng(0).standard_normal
    weights = [noise(w.shape, np.float32) / w.shape[0] ** 0.5 for w in network.trainable_variables]
    sizes = np.geomspace(0.1, 30, 16, dtype=np.float32)  # small inputs and large ones
    x = sizes[:, None] * noise((16, network.input_shape[1]), np.float32)
    try:
        if np.allclose(numpy_forward(weights, x), keras_forward(weights, x), 0.005, 0.005):
            return numpy_forward
    except (ValueError, IndexError):  # the weights are not matrices and biases in turn
        pass
    print("numpy_forward no longer matches the network, so TensorFlow will play, more slowly.")
    compiled = tf.function(keras_forward, reduce_retracing=True)
    return lambda weights, x: compiled(weights, x).numpy()


# %% [markdown]
# ## Exploring
#
# An agent that always takes its best-rated action never finds out that it has rated another too
# low. So with probability ε (epsilon) it acts at random instead. This is an **ε-greedy** policy.
# At first the ratings mean nothing and ε is 1. It then falls in a straight line to a small floor.


# %%
def epsilon_at(step: int) -> float:
    """Return ε after this many environment steps."""
    progress = min(step / EPSILON_DECAY_STEPS, 1.0)
    return 1.0 + progress * (FINAL_EPSILON - 1.0)


def epsilon_greedy(q_values: np.ndarray, epsilon: float, rng: np.random.Generator) -> list[int]:
    """Pick one action for each row of `q_values`, which is (environments, actions)."""
    choices, greedy = q_values.shape[1], q_values.argmax(axis=1)
    return [int(rng.integers(choices) if rng.random() < epsilon else best) for best in greedy]


# %% [markdown]
# ## The replay buffer
#
# One step leaves a **transition**: (s, a, r, s′, terminated). It is a fact about the game, and
# stays true however the policy changes. So, unlike REINFORCE, we may learn from old experience,
# and from random moves. Methods that can are called **off-policy**.
#
# We keep transitions in a **replay buffer** and learn from random batches of them. That uses
# each many times. It also mixes them: consecutive steps are nearly alike, and a network fed only
# those would fit the last second of play and forget the rest. When the buffer is full, each new
# transition replaces the oldest.


# %%
def require_memory(size: int) -> None:
    """Refuse now: NumPy takes memory only as it is written, so we would fail hours from now."""
    known = os.name == "posix"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 128e9
    require(size < 0.8 * memory, f"That needs {size / 1e9:,.0f} GB of memory. Lower --buffer-size.")


class ReplayBuffer:
    """The latest BUFFER_SIZE transitions, as one array for each part."""

    def __init__(self, inputs: int) -> None:
        shapes = [(inputs,), (), (), (inputs,), ()]  # s, a, r, s′, terminated
        require_memory(4 * BUFFER_SIZE * (2 * inputs + 3))
        self.columns = [np.zeros((BUFFER_SIZE, *shape), np.float32) for shape in shapes]
        self.added = np.array(0)  # an array, so that a checkpoint can restore it in place
        self.variables = [self.added, *self.columns]

    def add(self, *transition: Any) -> None:
        row = int(self.added) % BUFFER_SIZE  # wraps around to the oldest
        for column, value in zip(self.columns, transition, strict=True):
            column[row] = value
        self.added += 1

    def sample(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Draw the batches for one burst. Each array is (UPDATES_PER_BURST, BATCH_SIZE, ...)."""
        filled = min(int(self.added), BUFFER_SIZE)  # the other rows are still zeros
        rows = rng.integers(filled, size=(UPDATES_PER_BURST, BATCH_SIZE))
        return [column.take(rows, axis=0) for column in self.columns]


# %% [markdown]
# ## Learning a guess from a guess
#
# Nobody gives us the true Q to fit. But Q must agree with itself. An action is worth the reward
# that it brings, plus the discounted worth of the state that it leads to. This is the **Bellman
# equation**, and each transition gives one sample of its right-hand side, the **target** y:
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
#
# Bootstrapping has two weak spots, each with a standard cure.
#
# **The target moves.** Raising Q(s, a) also raises Q in the similar state s′, which raises y, so
# the network can chase its own tail. We therefore read V(s′) from a **target network**, Q_target:
# a frozen copy that we refresh every `TARGET_UPDATE_EVERY` updates.
#
# **The maximum flatters.** Every Q is a little off, and `max` tends to pick one that is off on
# the high side. **Double DQN** lets the learning network choose and the target network rate, so
# an action that was picked for a lucky error is not rated with that same error:
#
#     plain:   V(s′) = max Q_target(s′, ·)
#     double:  V(s′) = Q_target(s′, a′),  where a′ = argmax Q(s′, ·)
#
# The 2015 paper also clips rewards, so that one learning rate suits dozens of Atari games, and
# errors, for stability. With a single small game we need neither.


# %%
def next_state_values(next_q: tf.Tensor, next_target_q: tf.Tensor) -> tf.Tensor:
    """Return V(s′) as (batch,), from both networks' (batch, actions) ratings of s′."""
    chosen = tf.argmax(next_q if DOUBLE_DQN else next_target_q, axis=1)
    return tf.gather(next_target_q, chosen, batch_dims=1)


def td_targets(rewards: tf.Tensor, next_values: tf.Tensor, terminated: tf.Tensor) -> tf.Tensor:
    """Return y. Everything is (batch,), and `terminated` is 0 or 1."""
    return rewards + GAMMA * (1.0 - terminated) * next_values


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


# %% [markdown]
# ## The agent
#
# One update is so little arithmetic that calling TensorFlow would again be most of the cost. So
# we learn in **bursts**: a whole loop of updates in one call, which `jit_compile` hands to the
# XLA compiler to turn into machine code. That takes a second or two at the start, and makes each
# update far cheaper.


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
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE)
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

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Take one gradient step on a batch of transitions."""
        observations, actions, rewards, next_observations, terminated = batch
        if self.optimizer.iterations % TARGET_UPDATE_EVERY == 0:  # the first update included
            for old, new in zip(self.target_network.weights, self.network.weights, strict=True):
                old.assign(new)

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
# ## Evaluation
#
# As in lesson 1, with Q-values in place of logits, and so with ε = 0. Keeping the best policy
# matters more here: DQN can play perfectly and then, a few bursts later, badly.


# %%
def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one greedy episode from each seed."""
    envs = [make_env() for _ in seeds]
    observations = np.stack([env.reset(seed=s)[0] for env, s in zip(envs, seeds, strict=True)])
    returns = np.zeros(len(envs))
    playing = set(range(len(envs)))
    while playing:
        actions = policy.predict_on_batch(observations).argmax(axis=1)
        for i in sorted(playing):
            observations[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            returns[i] += float(reward)
            if terminated or truncated:
                playing.remove(i)
                envs[i].close()
    return {"mean_return": returns.mean(), "std_return": returns.std()}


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
    envs = [make_env() for _ in range(N_ENVS)]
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
            new_weights, signals = agent.learn(agent.buffer.sample(run.rng))
            weights = [w.numpy() for w in new_weights]
            run.log(epsilon=epsilon, **signals)


# %% [markdown]
# ## What did it learn?
#
# `learned.png` has two maps like lesson 1's. On the left is how much better it is to push right
# than left, and the black line is where the agent changes its mind. Most of the map is nearly
# white: a safe pole survives either push, so the line wanders. The choice matters only in two
# stripes, red and blue, which are the last chance to prevent a fall.
#
# On the right is V, a plateau with a cliff at each of those stripes. In the dark corners the pole
# has not fallen yet, but the agent knows that it will. Read the plateau's height from the colour
# bar. A pole that never falls is worth 1 + γ + γ² + … = 1 / (1 − γ) = 100, so anything above that
# is flattery. There is usually some, even with double DQN. The agent plays well all the same, since
# it needs only to rank the actions rightly.


# %%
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


# %% [markdown]
# ## Housekeeping (safe to skip)
#
# Flags, the run folder and the plot. This cell holds no reinforcement learning, and is the same
# in every lesson.

# %%
import argparse, contextlib, json, re, shlex, signal, sqlite3, sys, time  # noqa: E401, I001
from collections.abc import Callable, Iterator
from pathlib import Path

import matplotlib.pyplot as plt
from tqdm import tqdm

IN_NOTEBOOK = "get_ipython" in vars(sys.modules["__main__"])
if IN_NOTEBOOK:
    # TensorFlow knows built-ins by their addresses. Jupyter frees one, and a method of ours that
    # lands there would fail to compile. So keep only the classes, which are never freed.
    from tensorflow.python.autograph.pyct import inspect_utils

    classes = [item for item in vars(sys.modules["builtins"]).values() if isinstance(item, type)]
    inspect_utils._BUILTIN_FUNCTION_IDS = frozenset(map(id, classes))


class Stop(Exception):
    """Stop(message) or Stop(message, exit_code): a problem that needs no traceback."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Stop(message)


def require_between(low: float, high: float, *names: str) -> None:
    for name in names:
        require(low <= globals()[name] <= high, f"{flag(name)} must be from {low:,} to {high:,}.")


def finite(name: str, value: Any) -> Any:
    if not (abs(value) < np.inf if isinstance(value, float) else np.isfinite(value).all()):
        raise FloatingPointError(f"{name} is NaN or infinite")
    return value


def flag(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def constants() -> dict[str, Any]:
    kinds = "int", "float", "float | None", "bool", "str", "dict[str, Any]"
    return {n: globals()[n] for n, kind in __annotations__.items() if n.isupper() and kind in kinds}


def convert(name: str, value: Any) -> Any:
    """Give a flag's text, or an edited constant, the type in its annotation."""
    kind, word = __annotations__[name], str(value).lower()
    if kind == "str":
        return str(value or "")
    if (kind, word) in [("bool", "true"), ("bool", "false"), ("float | None", "none")]:
        return {"true": True, "false": False, "none": None}[word]
    with contextlib.suppress(TypeError, ValueError):
        if kind.startswith("dict"):
            return {**json.loads(value if isinstance(value, str) else json.dumps(value))}
        if kind.startswith("float") and np.isfinite(float(value)):
            return float(value)
        if kind == "int" and float(value).is_integer():
            return int(float(value))
    raise Stop(f"{flag(name)} must be a valid {kind.replace('dict', 'JSON dict')}, not {value!r}.")


def launch(lesson: Callable[[], None], argv: list[str] | None) -> None:
    """Let flags override the constants, check them, and run the lesson."""
    source = "" if IN_NOTEBOOK else Path(__file__).read_text("utf-8")
    comments = dict(re.findall(r"^([A-Z_0-9]+): .*?  # (.*)", source, re.MULTILINE))
    parser = argparse.ArgumentParser(usage="%(prog)s [--help] [--FLAG X]", allow_abbrev=False)
    for name, value in (defaults := constants()).items():
        about = f"{comments.get(name, '')} [{value!r}]".replace("%", "%%")
        bare: dict[str, Any] = {"nargs": "?", "const": True} if isinstance(value, bool) else {}
        parser.add_argument(flag(name), dest=name, default=value, help=about, metavar="X", **bare)
    sys.path.append(os.getcwd())  # so that my_module:Name-v0 is found in the current folder
    try:
        given = vars(parser.parse_args((argv or []) if IN_NOTEBOOK else argv))
        globals().update({name: convert(name, value) for name, value in given.items()})
        check_settings()
        lesson()
    except Stop as stop:
        if IN_NOTEBOOK:
            raise stop from None
        parser.exit(stop.args[1] if len(stop.args) > 1 else 2, f"{stop.args[0]}\n")
    finally:
        globals().update(defaults if IN_NOTEBOOK else {})  # there, flags must not outlast a run


class Run:
    """One run's folder, clock and curves. Each item of `saved` has a list of `variables`."""

    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        self.policy, self.best_policy = policy, keras.models.clone_model(policy)
        self.saved = saved | {"best_policy": self.best_policy}
        self.goal, self.keep_best = getattr(env_spec, "reward_threshold", None), True
        self.task = constants().get("ENV_ID")
        self.words = "environment steps", "return", "training episode"  # the plot's x, y and dots
        self.step, self.seconds, self.interrupted = 0, 0.0, 0
        self.episodes: list[Any] = []
        self.evaluations: list[Any] = []
        self.signals: dict[str, list[float]] = {}
        new = f"runs/{LESSON}_{time.strftime('%Y%m%d-%H%M%S')}_{os.urandom(2).hex()}"
        self.folder = Path(RUN_DIR or new).expanduser()
        self.settings: dict[str, Any] = {"format": 1, "lesson": LESSON, "constants": constants()}
        self.settings["versions"] = {m.__name__: m.__version__ for m in (tf, keras, gym, np)}
        kinds = re.compile(r'(?:"keras.layers", "class_name"|"activation"): "(\w+)"')
        self.settings["networks"] = {
            name: kinds.findall(item.to_json()) + [list(weight.shape) for weight in item.weights]
            for name, item in saved.items()
            if isinstance(item, keras.Model)
        }

    @contextlib.contextmanager
    def training(self) -> Iterator[None]:
        """Open the folder before the training loop, and save everything after it."""
        with contextlib.ExitStack() as cleanup:
            try:
                self.open(cleanup)
            except Exception as error:
                why = error if isinstance(error, Stop) else f"it is damaged or unusable ({error})"
                why = "another run is using it" if "database is locked" in str(error) else why
                raise Stop(f"Cannot use {self.folder}: {why}\nOr use a new --run-dir.") from None
            for number in signal.SIGINT, signal.SIGTERM:
                cleanup.callback(signal.signal, number, signal.signal(number, self.interrupt))
            self.save()
            self.writer = tf.summary.create_file_writer(str(self.folder), flush_millis=5_000)
            cleanup.callback(self.writer.close)
            self.bar = cleanup.enter_context(tqdm(total=TOTAL_STEPS, ascii=True, mininterval=0.25))
            self.rng = np.random.default_rng([SEED, self.step])
            self.started = time.perf_counter() - self.seconds
            try:
                yield
                self.save()
            except FloatingPointError as error:
                kept = f"The last good checkpoint is in {self.folder}."
                raise Stop(f"Stopped at step {self.step}: {error}. {kept}", 1) from None
            self.write("reward.png", self.plot)
        if self.interrupted:
            again = f"the same command with --run-dir {shlex.quote(str(self.folder))}"
            raise Stop(f"Saved at step {self.step}. To go on, run {again}", 128 + self.interrupted)

    def interrupt(self, number: int, frame: object) -> None:
        self.interrupted = number  # the loop stops at its next safe point...
        signal.signal(signal.SIGINT, signal.default_int_handler)  # ...or on a second Ctrl-C

    def open(self, cleanup: contextlib.ExitStack[Any]) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        settings = self.folder / "settings.json"
        require(not any(self.folder.glob("[!.]*")) or settings.exists(), "it holds other files")
        lock = sqlite3.connect(self.folder / ".lock", timeout=0)  # a lock that dies with us
        cleanup.callback(lock.close)
        lock.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
        if not settings.exists():
            return
        old = json.loads(settings.read_text("utf-8"))
        require(old["format"] == 1 and old["lesson"] == LESSON, "another lesson or format made it")
        changed = [
            f"{flag(name)} {shlex.quote(value if isinstance(value, str) else json.dumps(value))}"
            for name, value in old["constants"].items()
            if name not in MAY_CHANGE_ON_RESUME and constants().get(name, value) != value
        ]
        require(not changed, f"to go on with its run, add {' '.join(changed)}")
        for name, layers in self.settings["networks"].items():
            require(old["networks"][name] == layers, f"its {name} network differs from this one")
        if list(self.folder.glob("[!.]*")) != [settings]:  # else it died before its first save
            with np.load(self.folder / "checkpoint.npz") as file:
                for key, v in self.variables().items():
                    np.copyto(v, file[key]) if isinstance(v, np.ndarray) else v.assign(file[key])
                progress = json.loads(file["progress"].item())
            self.step, self.seconds, self.episodes, self.evaluations = progress

    def variables(self) -> dict[str, Any]:
        return {f"{n}/{i}": v for n, x in self.saved.items() for i, v in enumerate(x.variables)}

    def write(self, name: str, save: Callable[[Path], object]) -> None:
        """Write beside the file, then rename, so that a crash leaves the old one or the new."""
        partial = self.folder / f".partial.{name}"
        try:
            save(partial)
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(self.folder / name)
        except OSError as error:
            partial.unlink(missing_ok=True)
            raise Stop(f"Cannot write {self.folder / name}: {error}", 1) from None

    def save(self) -> None:
        if not (self.evaluations and self.keep_best):
            self.best_policy.set_weights(self.policy.get_weights())
        arrays: Any = {k: finite(k, np.asarray(v)) for k, v in self.variables().items()}
        progress = json.dumps([self.step, self.seconds, self.episodes, self.evaluations]).encode()
        self.write("settings.json", lambda p: p.write_text(json.dumps(self.settings, indent=1)))
        self.write("checkpoint.npz", lambda p: np.savez(p, progress=progress, **arrays))
        self.write("policy.keras", self.best_policy.save)
        self.write_csv("episodes.csv", "episode,step,return,length,seconds", self.episodes)
        self.write_csv("evaluations.csv", "step,seconds,mean_return,std_return", self.evaluations)
        self.next_save = time.monotonic() + CHECKPOINT_SECONDS

    def write_csv(self, name: str, header: str, rows: list[Any]) -> None:
        self.write(name, lambda p: np.savetxt(p, rows, "%.12g", ",", header=header, comments=""))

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
        if self.bar.update(min(self.step, TOTAL_STEPS) - self.bar.n) or now:
            with self.writer.as_default(self.step):
                for name in list(self.signals):
                    tf.summary.scalar(name, np.mean(self.signals.pop(name)))

    def evaluation_due(self) -> bool:
        last = self.evaluations[-1][0] if self.evaluations else 0
        return self.step // EVAL_EVERY > last // EVAL_EVERY or last < TOTAL_STEPS <= self.step

    def keep_going(self) -> bool:
        if self.evaluation_due() and not self.interrupted:
            seconds = round(time.perf_counter() - self.started, 3)
            scores = evaluate(self.policy, range(EVAL_EPISODES))
            self.started = time.perf_counter() - seconds  # evaluating is off the clock
            self.log(True, **{f"evaluation/{name}": score for name, score in scores.items()})
            if all(scores["mean_return"] >= row[2] for row in self.evaluations):
                self.best_policy.set_weights(self.policy.get_weights())
            self.evaluations += [[self.step, seconds, scores["mean_return"], scores["std_return"]]]
            self.bar.set_postfix(evaluation=f"{scores['mean_return']:.1f}")
        if time.monotonic() >= self.next_save:
            self.save()
        solved = STOP_AT_RETURN is not None and any(
            e[2] >= STOP_AT_RETURN for e in self.evaluations
        )
        return not (self.interrupted or solved or self.step >= TOTAL_STEPS)

    def plot(self, path: Path) -> None:
        _, steps, returns, _, _ = np.reshape(self.episodes, (-1, 5)).T
        window = MOVING_AVERAGE_EPISODES
        moving = [returns[max(0, i + 1 - window) : i + 1].mean() for i in range(len(returns))]
        axes = plt.figure(figsize=(8, 4.5), layout="constrained").gca()
        axes.plot(steps, returns, ".", color="0.75", markersize=3, label=self.words[2])
        last = np.diff(steps, append=np.inf) > 0  # of the episodes that share a step
        axes.plot(steps[last], np.array(moving)[last], lw=2, label=f"moving average of {window}")
        axes.plot(*np.reshape(self.evaluations, (-1, 4)).T[[0, 2]], "o", label="evaluation")
        if self.goal is not None:
            axes.axhline(self.goal, color="green", linestyle="--", linewidth=1, label="goal")
        axes.set_title(f"{LESSON} on {self.task}", parse_math=False)
        axes.set(xlabel=self.words[0], ylabel=self.words[1])
        axes.figure.legend(loc="outside lower center", ncols=4, frameon=False)
        plt.savefig(path, dpi=120)

    def finish(self, scores: dict[str, float]) -> None:
        report = ", ".join(f"{name.replace('_', ' ')} {x:.2f}" for name, x in scores.items())
        text = f"Best policy on fresh episodes: {report}\nThe plot and the run are in {self.folder}"
        print(text.encode("ascii", "backslashreplace").decode())
        if IN_NOTEBOOK or (sys.stdout.isatty() and plt.get_backend().lower() != "agg"):
            plt.show()


# %% [markdown]
# ## Run it
#
# The evaluations often sit above the moving average, since training still takes random actions.
# The command `tensorboard --logdir runs` serves a page that plots all that we pass to `run.log`.
# There, `mean_q` is a batch's average Q. Watch it climb towards 100, and often past it.

# %%
LESSON = "dqn_cartpole"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


def lesson() -> None:
    """Train, then test the best policy on 100 episodes that it has never seen."""
    env = make_env()
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    if ENV_ID == "CartPole-v1":
        run.write("learned.png", lambda path: draw_learned(run.best_policy, path))
    run.finish(evaluate(run.best_policy, range(1_000_000, 1_000_100)))


def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()

# %% [markdown]
# ## Try this
#
# 1. `--target-update-every 2000`. Each copy to the target network carries the truth one step
#    further back, and the run now makes only 25 copies. That is too few to see a distant fall
#    coming, and the curve stays low.
# 2. `--buffer-size 200`. It can still reach 500, but it does not stay. While it plays well, the
#    buffer holds no fall at all, so the network forgets what leads to one.
# 3. `--double-dqn false`. Expect no clear change in the curve. With only two actions, the maximum
#    has little room to flatter. Not every good idea shows on every task.
