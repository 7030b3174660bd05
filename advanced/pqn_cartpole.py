# %% [markdown]
"""
# Lesson 17. PQN: drop the buffer, and compile the game

Lesson 2 kept Q-learning steady with two crutches, a replay buffer and a target network. This
lesson throws both away. Many copies of the game, played side by side, supply the variety that the
buffer did, and one kind of layer keeps the values from running away. The result is the
parallelised Q-network, PQN.

What is left is so simple that the slowest part is Python, stepping the game. So we write the game
in TensorFlow too, and compile playing and learning together. It needs lessons 2 and 3.

Paper: Gallici et al., "Simplifying deep temporal difference learning" (2024).

    python advanced/pqn_cartpole.py
    python advanced/pqn_cartpole.py --env-id Acrobot-v1 --eval-every 100000

You should see the return climb from about 20, with dips, to a last evaluation of 500. That takes
more steps than lesson 2 does, but once compiled, 100,000 of them take under a second.
Acrobot ends near -87, where -100 counts as solved.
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

# %%
ENV_ID: str = "CartPole-v1"  # any id with discrete actions; CartPole-v1 and Acrobot-v1 are quick
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make, in JSON; with any, Python steps the game
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 500_000  # train for at least this many environment steps

GAMMA: float = 0.99  # the discount; raise it to look further ahead, and values settle later
Q_LAMBDA: float = 0.95  # 0 trusts the network after one step; 1 waits for the rollout's end
HIDDEN_UNITS: int = 32  # the width of the network; wider can learn more, and runs slower
LAYER_NORM: bool = True  # normalise each hidden layer; false leaves lesson 2's network
VALUE_SCALE: float = 10.0  # multiplies the network's outputs; about a tenth of the largest value
LEARNING_RATE: float = 0.002  # the first step size, which falls to 0; too high, and values swing
N_ENVS: int = 64  # copies of the game played side by side; more gives each batch more variety
ROLLOUT_STEPS: int = 32  # steps that each copy plays between updates; more lets targets see further
EPOCHS: int = 1  # passes over each rollout; more gets more out of each step, and takes longer
BATCH_SIZE: int = 128  # steps in one update; more is steadier, and makes fewer updates
FINAL_EPSILON: float = 0.3  # the share of random actions in the end; more lowers the curve
EPSILON_DECAY_STEPS: int = 100_000  # steps over which epsilon falls; more explores for longer
COMPILE_GAME: bool = True  # use our TensorFlow version of the game, if there is one

# Bookkeeping, which is the same in every lesson:
EVAL_EVERY: int = 250_000  # steps between evaluations, which are slow beside training
EVAL_EPISODES: int = 10  # episodes in an evaluation; more picks more surely, 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 100  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 100  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## The plan
#
# Lesson 2 had two loops, which met in a buffer. PQN has one, and keeps nothing from one turn of it
# to the next but the network and the games in progress:
#
#     ┌─ one call from Python ──────────────────────────────────────────────┐
#     │  ┌────────────────┐   ε-greedy actions   ┌───────────────────────┐  │
#     │  │ Q-network,     │ ───────────────────▶ │ N_ENVS copies of the  │  │
#     │  │ with LayerNorm │ ◀─────────────────── │ game, in TensorFlow   │  │
#     │  └────────────────┘     observations     └───────────────────────┘  │
#     │     ▲         │ what each s′ is worth        │ a rollout:           │
#     │     │         ▼                              │ ROLLOUT_STEPS steps  │
#     │     │      ┌──────────────┐                  │ of every copy        │
#     │     │      │ Q(λ) targets │ ◀────────────────┘                      │
#     │     │      └──────────────┘                                         │
#     │     │         │ in shuffled batches                                 │
#     │  ┌───────────────────────────────────────────────────┐              │
#     │  │ move Q(s, a) towards y, then discard the rollout  │              │
#     │  └───────────────────────────────────────────────────┘              │
#     └─────────────────────────────────────────────────────────────────────┘
#
# The first half of the lesson is the algorithm, which works with any game. The second half is the
# outer box.

# %% [markdown]
# ## In place of the buffer: many games at once
#
# The buffer's main job was to mix. Consecutive steps of one game are nearly alike, and a network
# that is fed only those forgets the rest. But `N_ENVS` copies of the game soon drift apart: one
# has just begun, one is near the edge of the track, one is about to fall. A few steps from each
# make a varied sample, and all of it is fresh.
#
# We call those steps a **rollout**. Each part of it is a table, with a row for each moment and a
# column for each copy. A copy whose episode ends starts another at once, so a column can hold the
# end of one episode and the start of the next.


# %%
class Rollout(NamedTuple):
    """Each part is (ROLLOUT_STEPS, N_ENVS). Observations have one more axis, for their numbers."""

    observations: tf.Tensor
    actions: tf.Tensor
    rewards: tf.Tensor
    next_observations: tf.Tensor  # where the step led, before any reset
    terminated: tf.Tensor  # 1 if nothing more can be earned, or else 0
    ended: tf.Tensor  # 1 if the episode ended in either way: terminated, or out of time


# %% [markdown]
# ## In place of the target network: LayerNorm
#
# The target network was there because a network can chase its own tail. Raising Q(s, a) also
# raises Q(s′, ·), and so the target. That is worst when s′ lies a little beyond the states that we
# have trained on, because a ReLU network carries on in a straight line out there: Q(s′, ·) can
# rise by *more* than Q(s, a) did, and each update then widens the gap that it meant to close.
#
# **Layer normalisation** takes the numbers h that a hidden layer gives for one state, and shifts
# and scales them to a mean of 0 and a variance of 1:
#
#     LayerNorm(h) = gain · (h − mean(h)) / √variance(h) + shift
#
# Gain and shift are learned, one of each for every unit. (Batch normalisation, which you may know,
# averages over the batch instead, so that one state's value would depend on its neighbours'.)
# However strange the state, the next layer now gets numbers of the usual size, and Q cannot grow
# just because the input does. The paper proves that this, with a wide network and a little weight
# decay, makes TD learning stable. We use the layer alone. "Try this" measures what it buys.
#
# The price is that large outputs come slowly, as only gains and the last layer can make them, and
# CartPole's values reach 100. The paper's code multiplies rewards by 0.1. We multiply the
# network's outputs by 10 instead, which comes to the same, and leaves Q in the game's own units.


# %%
def build_network(inputs: int, outputs: int) -> keras.Model:
    """Return a network that maps (batch, inputs) to (batch, outputs)."""
    layers = [keras.Input((inputs,))]
    for _ in range(2):
        layers.append(keras.layers.Dense(HIDDEN_UNITS))
        if LAYER_NORM:
            layers.append(keras.layers.LayerNormalization())
        layers.append(keras.layers.ReLU())
    small = keras.initializers.RandomNormal(stddev=0.01)  # so that the first guesses are near 0
    layers.append(keras.layers.Dense(outputs, kernel_initializer=small))
    return keras.Sequential([*layers, keras.layers.Rescaling(VALUE_SCALE)])


# %% [markdown]
# Take a new network, and ask it about a pole that spins faster and faster. Then ask the same
# weights with the LayerNorm layers left out. Without them, the answer grows in step with the
# input, for ever. With them, it levels off.

# %%
if IN_NOTEBOOK:
    keras.utils.set_random_seed(0)
    normalised = build_network(inputs=4, outputs=2)
    others = [x for x in normalised.layers if not isinstance(x, keras.layers.LayerNormalization)]
    spins = np.geomspace(0.1, 1_000, 50)
    spinning = np.array([[0.5, 0, 0.1, spin] for spin in spins], np.float32)
    plt.figure(figsize=(6, 3), layout="constrained")
    plt.loglog(spins, np.abs(keras.Sequential(others)(spinning)).max(axis=1), label="without")
    plt.loglog(spins, np.abs(normalised(spinning)).max(axis=1), label="with LayerNorm")
    plt.gca().set(xlabel="the pole's rate of turn", ylabel="the size of Q")
    plt.legend()
    plt.show()

# %% [markdown]
# ## Looking further ahead: Q(λ)
#
# Lesson 2's target carried the truth back one step in each round. It could do no better, since a
# transition in a buffer has lost its neighbours. A rollout keeps them. For the worth of s′ we now
# have two estimates: the network's guess V(s′) = max Q(s′, ·), and the next step's own target,
# which holds at least one real reward more. **Q(λ)** mixes the two, working backwards in time:
#
#     yₜ = rₜ + γ · (1 − terminated) · [(1 − λ) · V(s′ₜ) + λ · yₜ₊₁]
#
# With λ = 0 this is lesson 2's target, and with λ = 1 it is the discounted reward up to the end of
# the rollout. It is the dial that lesson 3's GAE had. A high λ also leans less on the network's own
# guesses, which is one more reason why we can do without a frozen copy.
#
# There are two places where no yₜ₊₁ belongs to the episode, and V(s′) must stand alone. One is the
# rollout's last row. The other is a time-out: the next row is then a *new* episode, whose rewards
# must not leak back into this one. As ever, a time-out is no ending, so V(s′) itself stays.
#
# The later rewards were earned with some random actions among the best ones, so y is somewhat
# lower than perfect play deserves. This version, Peng and Williams's, accepts that. Watkins's cuts
# the sum at every random action, and so seldom sees far.


# %% exercise="td_targets" shared="td_targets"
def td_targets(rewards: tf.Tensor, next_values: tf.Tensor, terminated: tf.Tensor) -> tf.Tensor:
    """Return y. Everything is (batch,), and `terminated` is 0 or 1."""
    return rewards + GAMMA * (1.0 - terminated) * next_values


# %% exercise="blend lambda_targets"
def blend(next_values: tf.Tensor, next_targets: tf.Tensor, ended: tf.Tensor) -> tf.Tensor:
    """Return the square bracket, or V(s′) alone where the episode ended. All are (copies,)."""
    weight = Q_LAMBDA * (1.0 - ended)
    return (1.0 - weight) * next_values + weight * next_targets


def lambda_targets(
    rewards: tf.Tensor, next_values: tf.Tensor, terminated: tf.Tensor, ended: tf.Tensor
) -> tf.Tensor:
    """Return y. Everything is (time, copies)."""

    def step_back(next_targets: tf.Tensor, row: tuple[tf.Tensor, ...]) -> tf.Tensor:
        reward, next_value, was_terminated, was_ended = row
        return td_targets(reward, blend(next_value, next_targets, was_ended), was_terminated)

    # `tf.scan` is a loop that hands each answer on to the next round, and returns them all. The
    # last row is handed V(s′), and V(s′) blended with itself is V(s′).
    rows = rewards, next_values, terminated, ended
    return tf.scan(step_back, rows, initializer=next_values[-1], reverse=True)


# %% [markdown]
# Two copies play six steps. Every step pays 1, and the network guesses 50 for every state. In the
# third step, the first copy's pole falls, and the second copy runs out of time. News of the fall
# reaches the first step at once, where lesson 2's target would still say 50.5. The time-out does
# no harm. And the last three targets are alike in both, since they belong to new episodes.

# %%
if IN_NOTEBOOK:
    fell, over = np.zeros((2, 6, 2), np.float32)
    fell[2, 0], over[2] = 1, 1
    looked_ahead = lambda_targets(tf.ones((6, 2)), tf.fill((6, 2), 50.0), fell, over).numpy()
    print("a fall:    ", looked_ahead[:, 0].round(1))
    print("a time-out:", looked_ahead[:, 1].round(1))

# %% [markdown]
# ## Learning from a rollout
#
# We work out all the targets first, and hold them still while we learn. That is as much of a
# target network as remains. Then we shuffle the rollout's steps, cut them into batches, and take
# lesson 2's gradient step on each. By default every step is used once: when a new step costs less
# than learning from an old one, there is little reason to reuse it.
#
# With no buffer to remind it of old mistakes, a network that plays well soon forgets why. So the
# step size falls in a straight line, to 0 at `TOTAL_STEPS`, and lets it settle. (If you go on with
# a run and a larger budget, the step size rises again to match.) The paper's code also clips
# gradients, and has a far wider network. We need neither.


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


# %% shared="shuffled_batches"
def shuffled_batches(rng: np.random.Generator) -> np.ndarray:
    """Return step numbers as (updates, BATCH_SIZE): EPOCHS passes, each in a new order."""
    steps = N_ENVS * ROLLOUT_STEPS
    size = min(BATCH_SIZE, steps)
    whole = steps - steps % size  # the batches are rows of one array, so all have one size
    return np.reshape([rng.permutation(steps)[:whole] for _ in range(EPOCHS)], (-1, size))


# %% exercise="learning_rate_at"
def learning_rate_at(step: int) -> float:
    """Return the step size after this many environment steps."""
    return LEARNING_RATE * max(1.0 - step / TOTAL_STEPS, 0.0)


# %% [markdown]
# ## Rolling the dice beforehand
#
# Exploring is lesson 2's ε-greedy play, with a higher floor, since only random actions keep falls
# in the data. But we are about to compile it, and there lies a trap: under XLA, `tf.random.uniform`
# and its kin ignore the seed, and no run could be repeated.
#
# So compiled code gets its luck as an argument. Whether a step will be random, and which action it
# will then take, does not depend on the state. NumPy can draw all that before the rollout begins.


# %% exercise="epsilon_at choose"
GREEDY = -1  # in place of a random action: "take your best"


def epsilon_at(step: int) -> float:
    """Return ε after this many environment steps."""
    return float(np.interp(step, [0, EPSILON_DECAY_STEPS], [1.0, FINAL_EPSILON]))


def draw_whims(epsilon: float, choices: int, rng: np.random.Generator) -> np.ndarray:
    """Return (ROLLOUT_STEPS, N_ENVS): a random action with probability ε, or else GREEDY."""
    shape = ROLLOUT_STEPS, N_ENVS
    return np.where(rng.random(shape) < epsilon, rng.integers(choices, size=shape), GREEDY)


def choose(q_values: tf.Tensor, whims: tf.Tensor) -> tf.Tensor:
    """Return one action for each copy. `q_values` is (copies, actions) and `whims` (copies,)."""
    return tf.where(whims == GREEDY, tf.argmax(q_values, axis=1), whims)


# %% [markdown]
# ## A game as arithmetic
#
# That is all of PQN. Now for speed. One step of CartPole is some twenty sums and products, which
# are a tiny part of the time that Gymnasium takes over it. The rest is Python:
# calls, checks, wrappers and little arrays, for each copy in turn. No faster network can cure that.
#
# So we write the rules again, as a function from tensors to tensors. It keeps nothing, and it steps
# all the copies at once: each name below stands for a whole column, with one number for each copy.
# There is no `if`, because the copies would disagree about it. The equations are Newton's laws for
# a pole on a cart, with Gymnasium's masses and lengths, and you need not follow them.


# %%
class CartPole:
    """A state is the cart's place and speed, and the pole's angle and rate of turn."""

    start_range = 0.05  # each number of a first state is drawn from within this of 0

    def observe(self, states: tf.Tensor) -> tf.Tensor:
        return states

    def step(self, states: tf.Tensor, actions: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Return the next states, as (copies, 4), and the rewards and `terminated` as (copies,)."""
        gravity, mass, pole_mass, half_length, seconds = 9.8, 1.1, 0.1, 0.5, 0.02
        _, speed, angle, turn = tf.unstack(states, axis=1)
        force = tf.where(actions == 1, 10.0, -10.0)
        sin, cos, share = tf.sin(angle), tf.cos(angle), pole_mass / mass

        push = force / mass + share * half_length * turn**2 * sin
        turn_change = (gravity * sin - push * cos) / (half_length * (4 / 3 - share * cos**2))
        speed_change = push - share * half_length * turn_change * cos
        states += seconds * tf.stack([speed, speed_change, turn, turn_change], axis=1)

        off_track, fallen = tf.abs(states[:, 0]) > 2.4, tf.abs(states[:, 2]) > np.radians(12)
        return states, tf.ones_like(angle), off_track | fallen


# %% [markdown]
# Acrobot is harder. Two rods hang one below the other, with a weak motor at the joint between them,
# which pushes one way, the other, or not at all. Every step costs 1 until the tip swings a rod's
# length above the pivot. Its steps are a long 0.2 seconds, too long to assume that the rates of
# change hold still. The **Runge-Kutta** method measures them at four points, and takes a weighted
# mean. Here the observation is not the state: it gives each angle as a cosine and a sine.


# %%
def runge_kutta(rates: Callable[[tf.Tensor], tf.Tensor], x: tf.Tensor, seconds: float) -> tf.Tensor:
    """Return x after `seconds`, where `rates(x)` says how fast it is changing."""
    at_start = rates(x)
    halfway = rates(x + seconds / 2 * at_start)
    halfway_again = rates(x + seconds / 2 * halfway)
    at_end = rates(x + seconds * halfway_again)
    return x + seconds * (at_start + 2 * halfway + 2 * halfway_again + at_end) / 6


class Acrobot:
    """A state is the upper rod's angle, the joint's angle, and the rate of turn of each."""

    start_range = 0.1

    def observe(self, states: tf.Tensor) -> tf.Tensor:
        upper, joint, upper_turn, joint_turn = tf.unstack(states, axis=1)
        angles = [tf.cos(upper), tf.sin(upper), tf.cos(joint), tf.sin(joint)]
        return tf.stack([*angles, upper_turn, joint_turn], axis=1)

    def rates(self, states: tf.Tensor, torque: tf.Tensor) -> tf.Tensor:
        """Newton's laws for two rods, each with a mass, a length and a moment of inertia of 1."""
        upper, joint, upper_turn, joint_turn = tf.unstack(states, axis=1)
        sin, cos = tf.sin(joint), tf.cos(joint)
        whole, coupling, lower = 3.5 + cos, 1.25 + cos / 2, 1.25  # how hard each is to turn
        lower_weight = 0.5 * 9.8 * tf.sin(upper + joint)
        whirl = sin * joint_turn * (upper_turn + joint_turn / 2)
        on_upper = whirl - 1.5 * 9.8 * tf.sin(upper) - lower_weight
        on_joint = torque - sin * upper_turn**2 / 2 - lower_weight

        joint_change = (on_joint - on_upper * coupling / whole) / (lower - coupling**2 / whole)
        upper_change = (on_upper - coupling * joint_change) / whole
        return tf.stack([upper_turn, joint_turn, upper_change, joint_change], axis=1)

    def step(self, states: tf.Tensor, actions: tf.Tensor) -> tuple[tf.Tensor, ...]:
        torque = tf.cast(actions, tf.float32) - 1.0
        states = runge_kutta(lambda x: self.rates(x, torque), states, seconds=0.2)
        angles = (states[:, :2] + np.pi) % (2 * np.pi) - np.pi
        top_speeds = tf.constant([4 * np.pi, 9 * np.pi])
        turns = tf.clip_by_value(states[:, 2:], -top_speeds, top_speeds)
        high_enough = -tf.cos(angles[:, 0]) - tf.cos(angles[:, 0] + angles[:, 1]) > 1.0
        return tf.concat([angles, turns], axis=1), tf.where(high_enough, 0.0, -1.0), high_enough


GAMES = {"CartPole-v1": CartPole(), "Acrobot-v1": Acrobot()}  # add your own here

# %% [markdown]
# ## Is it the same game?
#
# A slip in those equations would raise no error. The agent would master a game that does not
# exist. So we never let our version mark its own work: evaluations, the final test and
# `tools/watch.py` all play Gymnasium's.
#
# We also compare the two before each run. Gymnasium plays some random steps, and our version takes
# the same actions from the same states. If they differ, perhaps because you have added a wrapper to
# `make_env`, the lesson says so and trains on Gymnasium's.


# %%
def largest_gap(game: Any, env: Any) -> float:
    """Return the most by which `game` and `env` differ in an observation, reward or ending."""
    states, theirs = [], []
    actions = np.random.default_rng(0).integers(env.action_space.n, size=200)
    env.reset(seed=0)
    for action in actions:
        states.append(np.array(env.unwrapped.state, np.float32))
        observation, reward, terminated, truncated, _ = env.step(action)
        theirs.append([*observation, reward, terminated])
        if terminated or truncated:
            env.reset()
    next_states, rewards, endings = game.step(tf.constant(np.stack(states)), tf.constant(actions))
    ours = np.column_stack([game.observe(next_states), rewards, endings])
    return float(np.abs(ours - theirs).max()) if ours.shape == np.shape(theirs) else np.inf


# %% [markdown]
# They differ only by rounding: we keep about 7 digits, and Gymnasium keeps 16.

# %%
if IN_NOTEBOOK:
    for game_id, our_version in GAMES.items():
        print(f"{game_id}: {largest_gap(our_version, gym.make(game_id)):.7f}")

# %% [markdown]
# ## A rollout without Python
#
# Gymnasium also counted each episode's steps, and started a new one when we asked. Now that is our
# job. With no `if` to be had, *every* copy is offered a fresh state at every step, drawn beforehand
# like the whims, and `tf.where` gives it to those whose episode has ended. Most are wasted, which
# is far cheaper than asking Python.
#
# The loop below is over a `tf.range`, so TensorFlow turns it into a loop inside the compiled
# program. A Python list cannot grow in there. A `TensorArray` is its stand-in.


# %%
class CompiledGames:
    """N_ENVS copies of one of the GAMES, which carry on from one rollout to the next."""

    def __init__(self, game: Any, time_limit: int, rng: np.random.Generator) -> None:
        self.game, self.time_limit = game, time_limit
        self.states = tf.Variable(self.draw_starts(rng)[0])
        self.ages = tf.Variable(tf.zeros(N_ENVS, tf.int64))  # steps since each episode began

    def draw_starts(self, rng: np.random.Generator) -> np.ndarray:
        """Return a fresh state for each step of a rollout, and each copy."""
        reach = self.game.start_range
        return rng.uniform(-reach, reach, (ROLLOUT_STEPS, N_ENVS, 4)).astype(np.float32)

    def play(self, network: keras.Model, whims: tf.Tensor, starts: tf.Tensor) -> Rollout:
        """Play ROLLOUT_STEPS steps of every copy."""
        kinds = Rollout(tf.float32, tf.int64, tf.float32, tf.float32, tf.float32, tf.float32)
        parts = [tf.TensorArray(kind, size=ROLLOUT_STEPS) for kind in kinds]
        states, ages = self.states.value(), self.ages.value()
        for t in tf.range(ROLLOUT_STEPS):
            observations = self.game.observe(states)
            actions = choose(network(observations), whims[t])
            states, rewards, terminated = self.game.step(states, actions)
            ended = terminated | (ages + 1 >= self.time_limit)

            # Note s′ before the reset: after a time-out, the target needs the state that we left.
            row = observations, actions, rewards, self.game.observe(states), terminated, ended
            parts = [p.write(t, tf.cast(x, p.dtype)) for p, x in zip(parts, row, strict=True)]
            states = tf.where(ended[:, None], starts[t], states)
            ages = tf.where(ended, tf.zeros_like(ages), ages + 1)
        self.states.assign(states)
        self.ages.assign(ages)
        return Rollout(*[part.stack() for part in parts])


# %% [markdown]
# Here is one rollout of random play, with a line for each copy and a dot for each fall. The copies
# start together, and are out of step after a dozen steps. From then on, each moment holds a
# mixture of safe poles and falling ones, which is what the buffer was for.

# %%
if IN_NOTEBOOK:
    dice = np.random.default_rng(0)
    carts = CompiledGames(CartPole(), time_limit=500, rng=dice)
    played = carts.play(normalised, tf.constant(draw_whims(1.0, 2, dice)), carts.draw_starts(dice))
    print({name: tuple(part.shape) for name, part in played._asdict().items()})
    leaning, fallen_at = played.next_observations[..., 2].numpy(), played.terminated.numpy() == 1
    plt.figure(figsize=(6, 3), layout="constrained")
    plt.plot(leaning, color="C0", linewidth=0.5, alpha=0.5)
    plt.plot(fallen_at.nonzero()[0], leaning[fallen_at], "k.")
    plt.gca().set(xlabel="step of the rollout", ylabel="the pole's angle (radians)")
    plt.show()

# %% [markdown]
# ## The agent
#
# Beside lesson 2's agent, note what is missing: `saved` has no buffer and no second network.


# %% shared="require_memory"
def require_memory(size: int, cure: str = "Lower --buffer-size.") -> None:
    """Refuse now: NumPy takes memory only as it is written, so we would fail hours from now."""
    known = os.name == "posix"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 128e9
    require(size < 0.8 * memory, f"That needs {size / 1e9:,.0f} GB of memory. {cure}")


# %%
class Agent:
    """A Q-network, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs, self.choices = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
        cure = "Lower --n-envs or --rollout-steps."  # a rollout's observations are copied about
        require_memory(32 * inputs * ROLLOUT_STEPS * N_ENVS, cure)
        self.network = build_network(inputs, self.choices)
        self.policy = self.network  # playing greedily needs nothing but Q
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.optimizer.build(self.network.trainable_variables)
        self.saved = {"network": self.network, "optimizer": self.optimizer}

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) for each observation, as (batch,)."""
        return tf.reduce_max(self.network(observations), axis=1)

    def update(self, observations: tf.Tensor, actions: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Take one gradient step on a batch, and return its loss."""
        with tf.GradientTape() as tape:
            q = tf.gather(self.network(observations), actions, batch_dims=1)
            loss = value_loss(q, targets)
        descend(self.optimizer, self.network, tape, loss)
        return loss

    def learn(self, rollout: Rollout, batches: tf.Tensor, rate: tf.Tensor) -> dict[str, tf.Tensor]:
        """Make one update for each row of `batches`, which holds step numbers. Return signals."""
        next_values = tf.map_fn(self.values, rollout.next_observations)  # a row at a time
        targets = lambda_targets(rollout.rewards, next_values, rollout.terminated, rollout.ended)

        # Time has done its job. From here on, the rollout is one long list of steps.
        steps = ROLLOUT_STEPS * N_ENVS
        observations = tf.reshape(rollout.observations, (steps, -1))
        actions, targets = tf.reshape(rollout.actions, [steps]), tf.reshape(targets, [steps])
        self.optimizer.learning_rate.assign(rate)
        loss = 0.0
        for rows in batches:
            loss = self.update(*[tf.gather(x, rows) for x in (observations, actions, targets)])
        return {"value_loss": loss, "mean_value": tf.reduce_mean(next_values)}


# %% [markdown]
# ## Any game, in one plain form (safe to skip)
#
# As in lesson 2, `make_env` gives flat observations, actions counted from 0, and a time limit.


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
# Here is the outer box of the plan. `play_and_learn` is two lines, and `jit_compile` turns them,
# with all that they call, into one program of machine code. Python is left to roll the dice and to
# keep the score, once for every 2,048 steps.
#
# Anything that changes from call to call goes in as an array. A Python number would be taken for a
# constant of the program, which would then be compiled afresh for each new value.


# %%
class Scorekeeper:
    """Counts steps, and adds rewards up into episodes, which may span many rollouts."""

    def __init__(self, run: Run) -> None:
        self.run, self.returns, self.lengths = run, np.zeros(N_ENVS), np.zeros(N_ENVS, int)

    def count(self, rewards: np.ndarray, ended: np.ndarray) -> None:
        """Take note of one step of every copy. Both are (N_ENVS,)."""
        self.run.step += N_ENVS
        self.returns += rewards
        self.lengths += 1
        for i in ended.nonzero()[0]:
            self.run.record_episode(float(self.returns[i]), int(self.lengths[i]))
            self.returns[i], self.lengths[i] = 0.0, 0


def train_compiled(agent: Agent, run: Run, game: Any) -> None:
    """Play and learn in one call."""
    games = CompiledGames(game, gym.spec(ENV_ID).max_episode_steps or MAX_EPISODE_STEPS, run.rng)
    scores = Scorekeeper(run)

    @tf.function(jit_compile=True)
    def play_and_learn(whims: Any, starts: Any, batches: Any, rate: Any) -> tuple[Any, ...]:
        rollout = games.play(agent.network, whims, starts)
        return rollout.rewards, rollout.ended, agent.learn(rollout, batches, rate)

    while run.keep_going():
        epsilon, rate = epsilon_at(run.step), np.array(learning_rate_at(run.step), np.float32)
        whims, starts = draw_whims(epsilon, agent.choices, run.rng), games.draw_starts(run.rng)
        rewards, ended, signals = play_and_learn(whims, starts, shuffled_batches(run.rng), rate)
        for row in zip(rewards.numpy(), ended.numpy(), strict=True):
            scores.count(*row)
        run.log(epsilon=epsilon, **signals)


# %% [markdown]
# ## Every other game
#
# Most games are not twenty lines of arithmetic. Any other `--env-id` is stepped in Python, and so
# are these two if you give `--env-kwargs`, since our versions know no options. The algorithm is the
# same, and learning is still one compiled call.
#
# The cost is nearly all of the speed. Try `--compile-game false`: CartPole is learned as before,
# but each step takes over ten times as long, and the whole run about five times. PQN spends steps
# freely because they were cheap. If your game is slow, lesson 2's buffer is the better bargain.


# %%
def train_in_python(agent: Agent, run: Run) -> None:
    """Play with Gymnasium's environments, one copy after another, and then learn in one call."""
    envs, scores = [run.closing(make_env()) for _ in range(N_ENVS)], Scorekeeper(run)
    observations = np.stack([env.reset(seed=run.new_seed())[0] for env in envs])
    learn = tf.function(agent.learn, jit_compile=True)

    @tf.function(jit_compile=True)
    def act(observations: tf.Tensor, whims: tf.Tensor) -> tf.Tensor:
        return choose(agent.network(observations), whims)

    while run.keep_going():
        epsilon, rate = epsilon_at(run.step), np.array(learning_rate_at(run.step), np.float32)
        rows = []
        for whims in draw_whims(epsilon, agent.choices, run.rng):
            actions = act(observations, whims).numpy()
            steps = [env.step(action)[:4] for env, action in zip(envs, actions, strict=True)]
            parts = [np.array(part, np.float32) for part in zip(*steps, strict=True)]
            next_observations, rewards, terminated, truncated = parts
            ended = np.maximum(terminated, truncated)
            rows.append((observations, actions, rewards, next_observations, terminated, ended))
            scores.count(rewards, ended)
            observations = next_observations.copy()  # the rollout keeps s′ from before the reset
            for i in ended.nonzero()[0]:
                observations[i] = envs[i].reset()[0]
        rollout = Rollout(*map(np.stack, zip(*rows, strict=True)))
        run.log(epsilon=epsilon, **learn(rollout, shuffled_batches(run.rng), rate))


def why_not_compiled() -> str:
    """Return the reason why Python must step the game, or "" if there is none."""
    if not COMPILE_GAME:
        return "--compile-game is false"
    if ENV_ID not in GAMES:
        return f"only {' and '.join(GAMES)} are written in TensorFlow"
    if ENV_KWARGS:
        return "our TensorFlow version takes no --env-kwargs"
    with make_env() as env:
        same_limit = env.spec and env.spec.max_episode_steps == gym.spec(ENV_ID).max_episode_steps
        same = same_limit and largest_gap(GAMES[ENV_ID], env) < 0.001
    return "" if same else "our TensorFlow version does not match make_env()"


def train(agent: Agent, run: Run) -> None:
    """Take the quick way if we can."""
    if reason := why_not_compiled():
        tqdm.write(f"Python will step the game, more slowly: {reason}.")
        train_in_python(agent, run)
    else:
        train_compiled(agent, run, GAMES[ENV_ID])


# %% [markdown]
# ## Evaluation
#
# Lesson 2's, on Gymnasium's own game. It goes one step at a time, so it plays with a copy of the
# network in NumPy, which here must include LayerNorm. If you edit `build_network` so that the two
# disagree, Keras plays instead.
#
# Note the price of Python. Ten perfect episodes are only 5,000 steps, yet they take about half
# as long as 100,000 steps of training. That is why we evaluate so seldom.


# %%
def layer_norm(h: np.ndarray, gain: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """`h` is (batch, units). Keras adds 0.001 to the variance, so as never to divide by 0."""
    centred = h - h.mean(axis=1, keepdims=True)
    return gain * centred / np.sqrt((centred**2).mean(axis=1, keepdims=True) + 0.001) + shift


def numpy_forward(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    """Do what `build_network` does. A hidden layer has a matrix, a bias, a gain and a shift."""
    for i in range(0, len(weights) - 2, 4 if LAYER_NORM else 2):
        x = x @ weights[i] + weights[i + 1]
        x = np.maximum(layer_norm(x, weights[i + 2], weights[i + 3]) if LAYER_NORM else x, 0)
    return VALUE_SCALE * (x @ weights[-2] + weights[-1])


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
    require_between(1e-6, 1e6, "VALUE_SCALE")
    require_between(0, 1, "Q_LAMBDA", "FINAL_EPSILON")
    require_between(1, 10**12, "EPSILON_DECAY_STEPS")
    require_between(2, 10_000, "HIDDEN_UNITS")  # LayerNorm would turn a lone unit into a constant
    require_between(1, 100_000, "N_ENVS", "ROLLOUT_STEPS", "BATCH_SIZE")
    require_between(1, 1_000, "EPOCHS")
    steps = N_ENVS * ROLLOUT_STEPS
    size = steps * (200 + 24 * EPOCHS) + 64 * HIDDEN_UNITS * max(N_ENVS, BATCH_SIZE)  # bytes
    require_memory(size, "Lower --n-envs, --rollout-steps, --epochs or --hidden-units.")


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
LESSON = "pqn_cartpole"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
MAY_CHANGE_ON_RESUME |= {"COMPILE_GAME"}  # it is the same game either way


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME)
        super().__init__(policy, saved, env_spec, about)


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# The bar stands still for a few seconds while XLA compiles, and then moves in leaps, pausing at
# each evaluation. The moving average stays below the evaluations, since training never stops taking
# random actions. In TensorBoard, `mean_value` is a rollout's average V(s′). Compare it with lesson
# 2's `mean_q`, which often climbs past the 100 that a perfect pole is worth.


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
# Start from this command, which evaluates more often:
#
#     python advanced/pqn_cartpole.py --eval-every 100000
#
# Each score is the mean of a run's five evaluations, averaged over five seeds. The defaults score
# 440, and ± gives the 95% interval of a difference.
#
# 1. `--q-lambda 0`. Lesson 2's one-step target, without the buffer that let it use each step many
#    times. The score falls by 244 ± 73, and only two seeds of the five solve the game.
# 2. `--layer-norm false`. Expect no clear change (24 ± 82 higher): CartPole is too tame to run
#    away. With `--q-lambda 0` in both runs, it is even 201 ± 81 better without the layer. Now try
#    it on Acrobot. There the score falls by 95 ± 86, as good policies collapse again and again.
# 3. `--n-envs 1 --rollout-steps 128`. Each batch is now 128 consecutive steps of one game. CartPole
#    forgives even that (29 ± 40 higher), but the run takes three times as long. On a game this
#    small, what the copies buy is speed.
