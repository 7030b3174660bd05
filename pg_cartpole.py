# %% [markdown]
"""
# Lesson 1. REINFORCE: do more of what worked

A pole stands on a cart. Fifty times a second we must push the cart left or right, and if the pole
tips too far, the game is over. Nobody tells us which push is correct. All we get is one point for
each moment that the pole stays up.

Learning from a score, with no right answers to copy, is **reinforcement learning**. This lesson
builds its simplest method, REINFORCE, from nothing: play a few games, then make the choices that
were followed by a good score more likely. You need to know Python and what a neural network is.
(For a gentler start, with tables in place of networks, `basics/` has three short lessons.)

Paper: Williams, "Simple statistical gradient-following algorithms for connectionist reinforcement
learning" (1992).

    python pg_cartpole.py                 # train, then plot
    python pg_cartpole.py --gamma 0.9     # every constant is also a flag; --help lists them

You should see the score climb from about 20 to the maximum of 500 in well under a minute.

The file is also a notebook: run its cells from the top. Those under `if IN_NOTEBOOK:` show each
idea at work, and a script skips them. Names that start with `_` are plumbing, which you need not
read at all. Lessons repeat each other on purpose: in the file, such cells are marked `shared`.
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
TOTAL_STEPS: int = 80_000  # train for at least this many environment steps

GAMMA: float = 0.99  # the discount; raise it to look further ahead, at the price of more noise
HIDDEN_UNITS: int = 32  # the width of the networks; wider can learn more, and runs slower
LEARNING_RATE: float = 0.01  # the policy's step size; too high, and a good policy falls apart
EPISODES_PER_UPDATE: int = 8  # more gives a steadier gradient, but fewer updates
N_ENVS: int = 100  # the most of those episodes that are played side by side; more is quicker
USE_BASELINE: bool = True  # compare each return with what was expected; false is noisier
BASELINE_LEARNING_RATE: float = 0.01  # the baseline's step size; higher adapts sooner
BASELINE_UPDATES: int = 10  # the baseline's updates on each batch; more keeps it current

# Bookkeeping, which is the same in every lesson:
EVAL_EVERY: int = 30_000  # steps between evaluations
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
# The learner is the **agent** and the game is the **environment**. They take turns:
#
# 1. The environment shows its **state** s. In CartPole that is four numbers: the cart's position
#    and speed, and the pole's angle and rate of turn. What the agent sees of the state is called
#    the **observation**. Here it sees everything, so the two words mean the same.
# 2. The agent picks an **action** a: 0 pushes left, 1 pushes right.
# 3. The environment moves on to the next state s′ and pays a **reward** r. Here r is always 1.
#
# One turn is a **step** and one game is an **episode**. An episode can end in two ways, and
# Gymnasium, the library that supplies the game, reports them apart:
#
# - `terminated`: the game itself is over. The pole fell, or the cart left the track.
# - `truncated`: we stopped watching. CartPole's time limit is 500 steps.

# %% [markdown]
# Here is the game, with an agent that always pushes right. Watch the four numbers: the cart speeds
# up to the right, so the pole tips to the left, and past 0.21 radians (12°) the episode is over.

# %%
if IN_NOTEBOOK:
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # draw on the page, not in a window
    with gym.make("CartPole-v1", render_mode="rgb_array") as game:
        state, info = game.reset(seed=0)
        print(f"start:  state {state.round(2)}")
        for moment in range(1, 501):
            state, paid, fallen, timed_out, info = game.step(1)
            print(f"step {moment}: state {state.round(2)}, reward {paid}, terminated {fallen}")
            if fallen or timed_out:
                break
        plt.imshow(np.asarray(game.render())[150:320])
    plt.title("position {:.2f}, speed {:.2f}, angle {:.2f}, turn {:.2f}".format(*state))
    plt.axis("off")
    plt.show()

# %% [markdown]
# ## The plan
#
# The whole method is one loop, around the network that chooses the actions, which is called the
# policy. The sections below build it, box by box.
#
#     ┌────────┐   action a    ┌─────────────┐
#     │ policy │ ────────────▶ │ environment │
#     │        │ ◀──────────── │             │
#     └────────┘    state s    └─────────────┘
#          ▲                          │ rewards
#          │ make the better          ▼
#          │ actions likelier   ┌──────────────────────────────┐
#          │                    │ how well did things go       │
#     ┌──────────────────┐      │ after each action?           │
#     │ was that better  │ ◀─── │ (the reward-to-go)           │
#     │ than usual?      │      └──────────────────────────────┘
#     │ (the baseline)   │
#     └──────────────────┘

# %% [markdown]
# ## The policy
#
# The agent's way of choosing is its **policy**, written π. Ours is a neural network that reads
# a state and gives one score, a **logit**, to each action. Softmax turns the logits into
# probabilities:
#
#     π(a | s) = exp(logit of a) / Σ exp(logit of each action)
#
# Read π(a | s) as "the probability of action a in state s", and Σ as "the sum of". In training
# we draw actions at random with these probabilities. That is how the agent **explores**: it can
# only find out that an action is good by trying it now and then.
#
# Feel free to change the layers. Only dropout and batch normalisation would do nothing. We leave
# them switched off, since a policy must be the same function in play and in learning.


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
# A new policy has no opinions. Whichever way the pole leans, it is close to a coin toss. Each row
# is one state, and its two columns are π(left | s) and π(right | s).

# %%
if IN_NOTEBOOK:
    keras.utils.set_random_seed(0)
    leaning = np.array([[0, 0, -0.2, 0], [0, 0, 0, 0], [0, 0, 0.2, 0]], np.float32)
    print(tf.nn.softmax(build_network(inputs=4, outputs=2)(leaning)).numpy().round(2))

# %% [markdown]
# ## How good was an action?
#
# The sum of an episode's rewards is its **return**: the score that we plot, and want to raise.
# But it is a poor way to judge a single action, which cannot have caused the rewards that came
# before it. So we credit the action at step t only with what followed, its **reward-to-go**:
#
#     Gₜ = rₜ + γ·rₜ₊₁ + γ²·rₜ₊₂ + …  =  rₜ + γ·Gₜ₊₁
#
# The **discount** γ (`GAMMA`) is a little below 1, so distant rewards, which owe less to this
# action, count for less. The agent looks about 1 / (1 − γ) steps ahead: 100, for γ = 0.99.
#
# The sum stops where the episode does. If the episode `terminated`, that is right: no reward was
# left to earn. If it was `truncated`, the sum is too small, since the pole would have stayed up,
# and the last actions of a perfect game look like the ones before a fall. REINFORCE cannot mend
# this, because it counts only rewards that it saw. The next lesson estimates the missing part.


# %% exercise="rewards_to_go"
def rewards_to_go(rewards: list[float]) -> np.ndarray:
    """Return G for each step of one episode."""
    to_go = np.zeros(len(rewards), np.float32)
    following = 0.0
    for t in reversed(range(len(rewards))):  # backwards, so that Gₜ₊₁ is ready when Gₜ needs it
        following = rewards[t] + GAMMA * following
        to_go[t] = following
    return to_go


# %% [markdown]
# Here is G along an episode in which the pole falls after 300 steps. Every reward is 1, and yet G
# tells the steps apart. It is high and nearly level while the fall is far off, and sinks as the
# fall comes into view. So the last hundred actions or so take most of the blame.

# %%
if IN_NOTEBOOK:
    plt.figure(figsize=(6, 3))
    plt.plot(rewards_to_go([1.0] * 300))
    plt.gca().set(xlabel="step t", ylabel="reward-to-go G", title=f"γ = {GAMMA}")
    plt.show()

# %% [markdown]
# ## Which way should the weights move?
#
# We want the gradient ∇ of the average G: the direction in which the policy's weights should
# move to raise it. We cannot backpropagate through the game, which is not a network. But look at
# one choice in one state, and hold all later choices fixed; they will get their own turn. Then each
# action a has a number of its own, G(a), and the average is π(left)·G(left) + π(right)·G(right).
# The weights change only π, and we can differentiate π. The slope of log x is 1/x, so
# ∇ log π = ∇π / π, or ∇π = π · ∇ log π. Therefore
#
#     ∇ Σ π(a | s)·G(a)  =  Σ ∇π(a | s)·G(a)  =  Σ π(a | s) · ∇ log π(a | s)·G(a)
#
# The right-hand side is an average again, over actions drawn from π, and playing draws just
# those. So play, and average ∇ log π(a | s)·G over the steps. This is the **log-probability
# trick**, and the result is the **policy gradient**. In words: make each action that you took
# more likely, in proportion to how well things went afterwards.
#
# Optimizers go downhill, so we write that as a loss with a minus sign:
#
#     policy loss = −mean(log π(a | s) · A)
#
# A is the credit that the action gets, called its **advantage**. For now it is simply G; the next
# section improves on that. Unlike the losses that you know, this one's size means nothing, and it
# need not fall. It is there only for its gradient.
#
# TensorFlow finds a gradient by recording a calculation on a `GradientTape`, and playing it back.
# So a loss is written with its operations, which are much like NumPy's. The one oddity is picking
# an entry from each row: NumPy's `x[np.arange(len(x)), i]` is `tf.gather(x, i, batch_dims=1)`.


# %% exercise="policy_loss" shared="policy_loss"
def policy_loss(logits: tf.Tensor, actions: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """`logits` is (batch, actions); the rest are (batch,)."""
    log_probabilities = tf.nn.log_softmax(logits)
    taken = tf.gather(log_probabilities, actions, batch_dims=1)  # from each row, its own action
    return -tf.reduce_mean(taken * advantages)


# %% shared="descend"
def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


# %% [markdown]
# Try it on a single state, in which we pushed left once and right once. First the push to the right
# gets the credit, and it becomes likelier. Then both get 100 more, as they might in CartPole, and
# the same lead of 1 gets nowhere: the two pulls balance once the odds are 101 to 100. In real play,
# one extra push to the left, by chance, would outweigh that lead a hundredfold.

# %%
if IN_NOTEBOOK:
    for credits in [0.0, 1.0], [100.0, 101.0]:
        keras.utils.set_random_seed(0)
        pupil, adam, twice = build_network(4, 2), keras.optimizers.Adam(0.01), tf.ones((2, 4))
        for _ in range(30):
            with tf.GradientTape() as recording:
                trial_loss = policy_loss(pupil(twice), tf.constant([0, 1]), tf.constant(credits))
            descend(adam, pupil, recording, trial_loss)
        print(f"A = {credits}: π(right) = {tf.nn.softmax(pupil(twice))[0, 1]:.2f} after 30 updates")

# %% [markdown]
# ## Better than expected?
#
# In CartPole every G is positive, so every action is made more likely, the good ones only a
# little more so. That small difference drowns in noise. It helps to subtract a **baseline**:
# the G that we usually get from this state. That is called the state's **value**, V(s), and what
# remains is a better advantage:
#
#     A = G − V(s)
#
# An action that did worse than usual now becomes less likely. And on average the gradient is
# unchanged, because what we took away is Σ ∇π(a | s)·V(s) = V(s)·∇ Σ π(a | s), and probabilities
# always sum to 1, whose gradient is 0. (That is also why REINFORCE gets by when a time limit cuts G
# short: the shortfall is the same whichever way it pushed.)
#
# What is usual depends on the state: a G of 10 is good for a falling pole, and poor for an upright
# one. So a second network learns V by plain regression, with G as its target:
#
#     value loss = mean((V(s) − G)²)


# %% exercise="value_loss" shared="value_loss"
def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


# %% [markdown]
# ## Acting quickly
#
# That is all of REINFORCE's ideas. Now one speed trick. For a network this small, a call into
# TensorFlow costs some twenty times as much as the arithmetic. So the agent plays with a copy of
# the weights in NumPy, and only learns in TensorFlow. If you edit `build_network` so that the two
# disagree, `fast_forward` notices and lets TensorFlow play instead.


# %% exercise="softmax"
def softmax(logits: np.ndarray) -> np.ndarray:
    """Return π(a | s), as (batch, actions) like the logits."""
    powers = np.exp(logits - logits.max(axis=1, keepdims=True))  # the same ratios, and no overflow
    return powers / powers.sum(axis=1, keepdims=True)


# %% [markdown]
# We play several games side by side, so we draw all of their actions at once. Say that π is 0.3
# for left and 0.7 for right. Put a border at 0.3 on the line from 0 to 1, and throw a dart at the
# line: 3 times in 10 it lands before the border, and we push left.


# %%
def draw_actions(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return one action for each row of `probabilities`, which is (batch, actions)."""
    borders, darts = probabilities.cumsum(axis=1)[:, :-1], rng.random((len(probabilities), 1))
    return (darts >= borders).sum(axis=1)  # past no border is action 0, past one is action 1...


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
# The agent holds the two networks, each with an Adam optimizer. Read `update` first: it is the
# whole of REINFORCE.
#
# `tf.function` records a Python function once and replays it as a graph, which is several times
# faster than running its operations one by one. So `learn` is just a quicker `update`, and a
# `TensorSpec` tells it what shapes to expect. (`flatdim` counts the numbers in an observation, or
# the actions to choose from.)


# %%
class Agent:
    """A policy, a baseline, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        self.policy = build_network(inputs, gym.spaces.flatdim(env.action_space))
        self.baseline = build_network(inputs, 1)
        self.policy_optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.policy_optimizer.build(self.policy.trainable_variables)
        self.baseline_optimizer = keras.optimizers.Adam(BASELINE_LEARNING_RATE)
        self.baseline_optimizer.build(self.baseline.trainable_variables)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "policy": self.policy,
            "baseline": self.baseline,
            "policy_optimizer": self.policy_optimizer,
            "baseline_optimizer": self.baseline_optimizer,
        }
        states = tf.TensorSpec((None, inputs))  # None: a batch of any length
        indices, numbers = tf.TensorSpec((None,), tf.int32), tf.TensorSpec((None,))
        self.probabilities = tf.function(lambda s: tf.nn.softmax(self.policy(s)), [states])
        self.forward = fast_forward(self.policy)
        self.learn = tf.function(self.update, [states, indices, numbers])

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) for each observation, as (batch,)."""
        return self.baseline(observations)[:, 0]

    def update(
        self, observations: tf.Tensor, actions: tf.Tensor, to_go: tf.Tensor
    ) -> dict[str, tf.Tensor]:
        """Learn from one batch of steps, and return the losses."""
        # Outside the tape, so that the advantages are plain numbers with no gradient.
        advantages = to_go - self.values(observations) if USE_BASELINE else to_go
        with tf.GradientTape() as tape:
            loss = policy_loss(self.policy(observations), actions, advantages)
        descend(self.policy_optimizer, self.policy, tape, loss)

        # The policy gets one update only: after it, these actions are no longer draws from π.
        # Regression has no such rule, so the baseline may take several.
        error = tf.constant(0.0)
        for _ in tf.range(BASELINE_UPDATES):
            with tf.GradientTape() as tape:
                error = value_loss(self.values(observations), to_go)
            descend(self.baseline_optimizer, self.baseline, tape, error)
        return {"policy_loss": loss, "value_loss": error}


# %% [markdown]
# Give an agent 200 episodes of random play, and let it fit its baseline to them. Then see what it
# makes of one more. V rises when the pole is steady and sinks when it tips, which is all that the
# state can tell. The gap from the line to a dot is that step's advantage. Much of it is luck in the
# later pushes, but luck averages out over many episodes, and the action's own effect does not.

# %%
if IN_NOTEBOOK:
    game, dice, samples = gym.make("CartPole-v1"), np.random.default_rng(0), []
    for number in range(201):
        visited, fallen = [game.reset(seed=number)[0]], False
        while not fallen:
            state, paid, fallen, timed_out, info = game.step(dice.integers(2))
            visited.append(state)
        samples.append((np.array(visited[:-1]), rewards_to_go([1.0] * (len(visited) - 1))))
    *known, (new_states, new_to_go) = samples
    all_states, all_to_go = (np.concatenate(part) for part in zip(*known, strict=True))
    novice = Agent(game)
    for _ in range(30):  # the actions do not matter to V
        novice.learn(all_states, np.zeros(len(all_states), np.int32), all_to_go)
    plt.figure(figsize=(6, 3))
    plt.plot(new_to_go, "k.", label="G: what followed")
    plt.plot(novice.values(new_states), label="V: what usually follows")
    plt.gca().set(xlabel="step t", ylabel="reward to come")
    plt.legend(loc="lower left")
    plt.show()

# %% [markdown]
# ## Any game, in one plain form (safe to skip)
#
# The next cells hold no learning. `make_env` wraps the game so that the rest of the file can count
# on three things, whichever game you choose in `ENV_ID`: an observation is a flat float32 vector,
# actions are numbered from 0, and every episode ends.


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
# Play a few episodes, learn from them once, throw them away, and repeat. They must go because
# the trick needs actions drawn from the *current* policy. Methods with that need are called
# **on-policy**. The episodes run side by side, so that one call to the network serves them all.
#
# `run` is the bookkeeper, which the housekeeping at the end will supply. It counts steps, keeps the
# curves and hands out random numbers. `run.keep_going()` evaluates and saves the agent when that is
# due, and says whether there is more to do.


# %%
def play(agent: Agent, envs: list[gym.Env[Any, Any]], run: Run) -> list[list[Any]]:
    """Play one episode in each environment. Return each as (observation, action, reward) steps."""
    observations = [env.reset(seed=run.new_seed())[0] for env in envs]
    episodes: list[list[Any]] = [[] for _ in envs]
    weights = [w.numpy() for w in agent.policy.trainable_variables]
    playing = set(range(len(envs)))
    while playing and not run.interrupted:
        probabilities = softmax(agent.forward(weights, np.array(observations)))
        actions = draw_actions(probabilities, run.rng)
        for i in sorted(playing):
            run.step += 1
            next_observation, reward, terminated, truncated, _ = envs[i].step(actions[i])
            episodes[i].append((observations[i], actions[i], reward))
            observations[i] = next_observation
            if terminated or truncated:
                playing.remove(i)
                run.record_episode(sum(r for _, _, r in episodes[i]), len(episodes[i]))
    return episodes


def train(agent: Agent, run: Run) -> None:
    """Alternate between playing and learning."""
    envs = [run.closing(make_env()) for _ in range(min(N_ENVS, EPISODES_PER_UPDATE))]
    while run.keep_going():
        episodes: list[list[Any]] = []
        while len(episodes) < EPISODES_PER_UPDATE:
            episodes += play(agent, envs[: EPISODES_PER_UPDATE - len(episodes)], run)
        if run.interrupted:
            break  # Ctrl-C has cut these episodes short, so their G would be wrong
        observations = np.array([s for episode in episodes for s, _, _ in episode])
        actions = np.array([a for episode in episodes for _, a, _ in episode], np.int32)
        to_go = np.concatenate([rewards_to_go([r for _, _, r in episode]) for episode in episodes])
        run.log(**agent.learn(observations, actions, to_go))


# %% [markdown]
# ## Evaluation
#
# Training scores include the random tries. To see what the agent can do at its best, we let it
# play **greedily**, always taking its top-scoring action, from starting points that training
# never uses. Learning has ups and downs, so the policy that we keep is the one that evaluated
# best, which may not be the last. It then gets a **final test**, on starting points that are newer
# still, since the best of several evaluations is partly the luckiest.
#
# That is all you need to know of `evaluate`. You may skip its code.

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
# Come back here after the run, which ends by drawing the map that this section explains.
#
# A curve says that the agent got better, but not how. To see that, we ask the policy about a whole
# grid of states: every angle of the pole against every rate of turn, with the cart at rest in the
# middle of the track. Positive numbers are to the right. The map is saved as `learned.png`.
#
# Red means "push right", blue "push left", and white a coin toss. Expect red above and blue below,
# with a border that slants only a little. So the agent cares less where the pole is than where it
# is going: one that leans right, but is swinging back fast, gets a push to the *left*, which stops
# it from overshooting. Nobody told the agent to look ahead like that.
#
# The map is drawn for CartPole only. For a game of your own, pick two of its numbers to vary, and
# change the `if` in `lesson`, at the end of the file.


# %%
def draw_learned(policy: keras.Model, path: Path) -> None:
    """Draw π(right | s) over the pole's angle and rate of turn."""
    angles, turns = np.meshgrid(np.linspace(-0.21, 0.21, 101), np.linspace(-2, 2, 101))
    states = np.stack([0 * angles, 0 * angles, angles, turns], axis=-1, dtype=np.float32)
    right = tf.nn.softmax(policy(states.reshape(-1, 4)))[:, 1].numpy().reshape(angles.shape)
    figure, axes = plt.subplots(figsize=(5.5, 4), layout="constrained")
    figure.colorbar(axes.pcolormesh(angles, turns, right, cmap="RdBu_r", vmin=0, vmax=1))
    axes.set_title("π(right | s)")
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
    require_between(1e-9, 1, "LEARNING_RATE", "BASELINE_LEARNING_RATE")
    require_between(1, 10_000, "HIDDEN_UNITS", "EPISODES_PER_UPDATE", "BASELINE_UPDATES", "N_ENVS")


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
LESSON = "pg_cartpole"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR", "N_ENVS"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME)
        super().__init__(policy, saved, env_spec, about)


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# In the plot, `reward.png`, each grey dot is one training episode's return. The line is their
# moving average, which by custom is called the reward curve. Large dots are greedy evaluations,
# and the dashed line is the score at which the game's makers call it solved.
#
# In a notebook the curve grows as you watch, and the agent then plays on the page. After a script,
# `python tools/watch.py RUN_DIR --render` shows it at play.
#
# To experiment in a notebook, change a constant, run its cell, and run the `main()` cell again.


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
# Here are the three leaning poles that the new policy had no opinion about.

# %%
if IN_NOTEBOOK and ENV_ID == "CartPole-v1":
    print("π(left), π(right):", agent.probabilities(leaning).numpy().round(2), sep="\n")
    print(f"{len(run.episodes)} episodes and {run.step:,} steps, saved in {run.folder}")

# %% [markdown]
# ## Try this
#
# Change the constant, or pass the flag. One run proves little in reinforcement learning, so try
# each with a few values of `--seed`, and draw them together with `tools/compare.py`.
#
# 1. `--use-baseline false`. The gradient is the same on average, but noisier. The agent usually
#    gets there in the end, but its curve is lower on the way.
# 2. `--gamma 0.5`. The agent now looks about two steps ahead, so it hears of a fall only when it is
#    nearly too late. It learns more slowly, and its curve ends near 300.
# 3. `--learning-rate 0.1`. One big step can wreck a good policy, and the wrecked policy then
#    collects the next batch. On some seeds the curve ends below 100, or even at 10, which is
#    worse than random play.
