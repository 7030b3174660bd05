# %% [markdown]
"""
# Lesson 19. Rainbow: get more out of every step

Lesson 2's DQN is the plainest of its family. In the years after it came one improvement after
another, each for a different weakness. Rainbow is six of them in one agent. They cost arithmetic
and save experience, which is the right trade when a simulator is slow.

Here each of the six is a switch, so you can ask what it is worth. Like lesson 16, this one is meant
for your own problem too: it takes raw units, and obeys a mask of forbidden actions.

Paper: Hessel et al., "Rainbow: combining improvements in deep reinforcement learning" (2018).

    pip install box2d                                   # the physics engine
    python rainbow_lander.py                            # train, then plot; --help lists the flags
    python rainbow_lander.py --env-id my_env:Mine-v0    # your own problem, in its own units

You should see the return rise from about -200 to 0, linger there while the lander learns to hover,
and then pass 200, with dips on the way. That takes about two and a half minutes.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.21,<2.23", "gymnasium>=1.4,<1.5", "numpy>=2.1,<3",
#     "matplotlib>=3.10,<4", "tqdm>=4.67,<5", "tensorboard>=2.21,<2.23", "ml_dtypes!=0.7.0",
#     "pygame>=2.6,<3; python_version < '3.14'", "pygame-ce; python_version >= '3.14'",
#     "box2d==2.3.10; python_version < '3.14'", "gymnasium[box2d]; python_version >= '3.14'",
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
ENV_ID: str = "LunarLander-v3"  # any Gymnasium id with discrete actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
USE_MASKS: bool = True  # never send an action that the environment's mask forbids
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 200_000  # train for at least this many environment steps

# The six switches:
DOUBLE_DQN: bool = True  # one network picks the next action and the other rates it
N_STEP: int = 5  # real rewards in each target; 1 turns this off, and more trusts old actions
PRIORITISED: bool = True  # replay surprising transitions more often
DISTRIBUTIONAL: bool = True  # learn the chance of each return, and not only their mean
DUELING: bool = True  # learn what a state is worth apart from what each action adds
NOISY: bool = True  # explore by noise in the weights, in place of random actions

PRIORITY_POWER: float = 0.5  # 0 replays all alike; 1 replays in proportion to the surprise
FIRST_CORRECTION: float = 0.4  # how much of the priorities' bias is undone at first; it rises to 1
ATOMS: int = 51  # the returns that a distribution can name; more is finer and slower
FIRST_NOISE: float = 0.5  # the size of the weights' noise at first; more explores more wildly
FINAL_EPSILON: float = 0.02  # without NOISY, the share of random actions in the end
EPSILON_DECAY_STEPS: int = 10_000  # without NOISY, steps over which epsilon falls

GAMMA: float = 0.995  # the discount; lower, and a landing is too far off to be worth the risk
HIDDEN_UNITS: int = 64  # the width of the network; wider can learn more, and runs slower
LEARNING_RATE: float = 0.002  # the first step size; too high, and the values never settle
N_ENVS: int = 8  # environments played side by side; more makes each step cheaper
BUFFER_SIZE: int = 100_000  # transitions remembered; more keeps old mistakes in mind for longer
WARMUP_STEPS: int = 1_000  # random steps before learning starts; more gives batches variety
BATCH_SIZE: int = 64  # transitions in one update; more is steadier and slower
STEPS_PER_BURST: int = 128  # steps played between bursts; more means less learning per step
UPDATES_PER_BURST: int = 32  # updates in one burst; more gets more out of each step
TARGET_UPDATE_EVERY: int = 64  # updates between copies to the target network; more is slower

EVAL_EVERY: int = 20_000  # steps between evaluations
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
# A lander falls towards the moon. It sees eight numbers: its position, speed, tilt and spin, and
# whether each leg touches. It may fire one of three engines, or none. It is paid for getting nearer
# to the pad, slower and more upright, and pays for fuel. At the end comes +100 for coming to rest,
# or −100 for a crash. A return of 200 counts as a good landing.
#
# The loop is lesson 2's, and each of the six changes one part of it:
#
#     ┌────────────────────────┐   6. noisy weights    ┌─────────────┐
#     │ Q-network              │ ────────────────────▶ │ environment │
#     │   4. a distribution    │                       └─────────────┘
#     │   5. dueling           │                              │ 2. n steps at a time
#     └────────────────────────┘                              ▼
#       ▲       │ 1. double: it picks a′              ┌───────────────┐
#       │       ▼                                     │ replay buffer │
#       │   ┌────────────────┐                        └───────────────┘
#       │   │ target network │                3. by priority │   ▲
#       │   └────────────────┘                               │   │ how wrong we were
#       │       │ what a′ is worth                           ▼   │
#     ┌───────────────────────────────────────────────────────────────┐
#     │ move the network's answer for (s, a) towards the target       │
#     └───────────────────────────────────────────────────────────────┘
#
# ## 1. Double: a second opinion
#
# You know this one. The highest of several rough guesses is likely to be too high. So the learning
# network picks the action a′ in the later state s′, and the target network says what it is worth:
#
#     a′ = argmax Q(s′, ·),  over the actions that are allowed in s′
#
# Only "allowed" is new. Some games forbid some actions, and a **mask** gives 1 for each allowed
# action and 0 for the rest, as in lesson 16. Plainly we must obey it while playing. The trap is to
# forget it here. A forbidden action is never tried, so nothing ever corrects its Q. If that happens
# to be high, the argmax finds it, and hands a reward that nobody can collect to earlier states.


# %% exercise="next_actions"
def next_actions(next_q: tf.Tensor, next_target_q: tf.Tensor, allowed: tf.Tensor) -> tf.Tensor:
    """Return a′ as (batch,). All three are (batch, actions), and `allowed` is 0 or 1."""
    q = next_q if DOUBLE_DQN else next_target_q
    return tf.argmax(tf.where(allowed > 0, q, -np.inf), axis=1)


# %% [markdown]
# ## 2. n steps: faster news
#
# The crash comes long after the mistake, and a one-step target carries the news back by one step
# for each copy to the target network. With n real rewards before the guess, it travels n times as
# fast. From here on, s′ is the state n steps after s:
#
#     y = R + d · Q_target(s′, a′)
#     R = r₀ + γ·r₁ + … + γⁿ⁻¹·rₙ₋₁          d = γⁿ · (1 − terminated)
#
# The buffer keeps (s, a, R, s′, d). Near an episode's end, n shrinks to the steps that are left.
#
# There is a price. The actions after the first were chosen by an older, worse policy, and a is
# blamed for them. So n stays small: 3 in the paper, and `N_STEP` here.


# %% exercise="n_step_return"
def n_step_return(rewards: list[float], terminated: bool) -> tuple[float, float]:
    """Return R and d, for these n rewards. `terminated` speaks of the last step."""
    total = sum(GAMMA**k * reward for k, reward in enumerate(rewards))
    return total, GAMMA ** len(rewards) * (1.0 - terminated)


# %% [markdown]
# The last steps before a crash. With n = 3, three transitions hear of it at first hand.

# %%
if IN_NOTEBOOK:
    last_rewards = [1.0, 1.0, 1.0, 1.0, -100.0]
    for t in range(5):
        summed, weight = n_step_return(last_rewards[t : t + 3], terminated=t + 3 >= 5)
        print(f"step {t}:  R = {summed:7.2f}   d = {weight:.2f}")

# %% [markdown]
# ## 3. Priorities: study what you got wrong
#
# Most of the buffer is quiet flight, which the network already predicts. The few landings are where
# it has most to learn. **Prioritised replay** (Schaul et al., 2016) remembers each transition's
# latest error δ = y − Q(s, a), and draws it with a chance P that grows with that error:
#
#     priority = (|δ| + 0.01)^α          P = priority / Σ priority
#
# α is `PRIORITY_POWER`, and the 0.01 leaves every transition some chance. A new one has no δ yet,
# so it gets the highest priority in the buffer. (Rainbow's paper ranks by its loss, not by δ.)
#
# But now the batches lie. If an action crashes one time in ten, and crashes are replayed three
# times as often, it looks far more dangerous than it is. So each loss is multiplied by an
# **importance weight**, which counts a transition for less if it is drawn more:
#
#     w = P^−β,  scaled so that the drawn weights average 1
#
# β = 1 undoes the lie entirely, and with it some of the gain. Early on all values are wrong anyway,
# so β starts at `FIRST_CORRECTION`, and rises in a straight line to 1 at the end of the run.
# (The paper scales the largest w to 1, which also shrinks every step.)


# %% exercise="priorities_of importance_weights"
def priorities_of(td_errors: np.ndarray) -> np.ndarray:
    return (np.abs(td_errors) + 0.01) ** PRIORITY_POWER


def importance_weights(chances: np.ndarray, beta: float) -> np.ndarray:
    """Return w, from the P of each transition that was drawn."""
    weights = chances**-beta
    return weights / np.mean(weights)


# %% [markdown]
# Here is that action: it pays 0 nine times and −100 once, so it is worth −10. Draw by priority, and
# take the weighted mean of what comes. Only β = 1 gives the truth.

# %%
if IN_NOTEBOOK:
    outcomes, dice = np.array([0.0] * 9 + [-100.0]), np.random.default_rng(0)
    odds = priorities_of(outcomes + 10) / priorities_of(outcomes + 10).sum()
    picks = dice.choice(10, size=100_000, p=odds)
    for beta in 0, 0.4, 1:
        seeming = np.mean(importance_weights(odds[picks], beta) * outcomes[picks])
        print(f"β = {beta:3}: it seems to be worth {seeming:.1f}")

# %% [markdown]
# The buffer is lesson 2's, with one more column. The paper keeps the priorities in a tree of sums,
# so as not to add them all up for every batch. We draw a whole burst's batches at once, so plain
# adding is cheap enough, and the priorities are at most one burst behind.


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


# %%
class PrioritisedBuffer(ReplayBuffer):
    """Holds (s, a, R, s′, d), and a priority for each."""

    def __init__(self, inputs: int) -> None:
        super().__init__(inputs)
        self.priorities = np.zeros(BUFFER_SIZE)  # 0 means that it has not been replayed yet

    def add(self, *transition: Any) -> None:
        self.priorities[int(self.added) % BUFFER_SIZE] = 0
        super().add(*transition)

    def draw(self, beta: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return one burst's row numbers and their weights w, both as (updates, batch)."""
        known = self.priorities[: int(self.added)]
        priorities = np.where(known > 0, known, known.max() or 1.0)
        chances = priorities / priorities.sum()
        rows = rng.choice(len(chances), _burst_shape(), p=chances)
        return rows, importance_weights(chances[rows], beta).astype(np.float32)

    @property
    def variables(self) -> list[np.ndarray]:
        return [*super().variables, self.priorities[: int(self.added)]]


# %% [markdown]
# ## 4. A distribution: more than the mean
#
# A lander that comes in fast will either just make it or crash: +100 or −100. Its Q is 0, a return
# that never happens. A **distributional** network (Bellemare, Dabney and Munos, 2017) tells the
# whole story. Lay `ATOMS` possible returns z, the **atoms**, evenly along a ruler. For each action
# the network gives a logit for each atom, and a softmax makes them chances p. Then
#
#     Q(s, a) = Σ pᵢ(s, a) · zᵢ
#
# We still act on this mean alone. The hope is that a network that must tell "surely 0" from "all or
# nothing" learns more about the state, from the same steps.
#
# **Where does the ruler lie?** The paper clips Atari's rewards to ±1, and fixes it from −10 to 10.
# Your rewards may be millions of dollars. So ours stretches to hold 0 and every discounted return G
# that play has yet produced. The network thinks only in the ruler's **marks**, which are numbered
# −25 to 25 if there are 51, and so it never meets your units:
#
#     z = middle + gap · mark
#
# Here `middle` is the return at the ruler's centre, and `gap` the distance from atom to atom.
#
# A stretch changes what the network's answers mean, though not which action it prefers, and it
# must learn its values afresh. That is frequent at first, and then rare. The ruler never shrinks,
# so one freak reward, thousands of times the usual, leaves it too coarse for the rest of the run.


# %%
def all_marks() -> np.ndarray:
    return np.arange(ATOMS, dtype=np.float32) - (ATOMS - 1) / 2


class Ruler:
    """The lowest and the highest return so far, with ATOMS marks from one to the other."""

    def __init__(self) -> None:
        self.ends = np.zeros(2)
        self.variables = [self.ends]  # always changed in place

    def stretch(self, rewards: list[float], last_value: float) -> None:
        """Take in each G of an episode. `last_value` stands for whatever follows these rewards."""
        low, high = self.ends.tolist()
        to_go = min(max(last_value, low), high)  # a guess alone must not stretch it
        for reward in reversed(rewards):
            to_go = reward + GAMMA * to_go
            low, high = min(low, to_go), max(high, to_go)
        self.ends[:] = low, high

    def middle_and_gap(self) -> tuple[float, float]:
        low, high = self.ends.tolist()
        return (low + high) / 2, max((high - low) / (ATOMS - 1), 1e-30)  # we will divide by it


# %% [markdown]
# **The target** is a distribution too. Take the target network's chances for (s′, a′), and move
# each atom as we moved the mean, from z to R + d · z. The moved atoms land between the marks, so we
# **project** them: each shares its chance between the two marks beside it, and the nearer gets
# more. That keeps the mean, unless an atom lands beyond an end of the ruler, and goes to that end.
#
#     placeⱼ = (R + d · zⱼ − middle) / gap,  clipped to the end marks
#     mᵢ = Σⱼ pⱼ(s′, a′) · max(0, 1 − |placeⱼ − markᵢ|)
#
# **The loss** is a classifier's: the cross-entropy between m and the network's chances.
#
#     loss = −Σ mᵢ · log pᵢ(s, a)
#
# For the priorities, δ is the mean of m less Q. Both are in marks, so the 0.01 suits any units.
# Without `DISTRIBUTIONAL`, the network gives Q itself, in marks, and the loss is lesson 2's δ².


# %% exercise="project cross_entropy"
def project(chances: tf.Tensor, places: tf.Tensor, marks: tf.Tensor) -> tf.Tensor:
    """Return m. It, `chances` and `places` are (batch, atoms). `marks` is (atoms,), 1 apart."""
    places = tf.clip_by_value(places, marks[0], marks[-1])
    shares = tf.maximum(0.0, 1.0 - tf.abs(places[:, :, None] - marks))  # (batch, from j, to i)
    return tf.reduce_sum(chances[:, :, None] * shares, axis=1)


def cross_entropy(logits: tf.Tensor, chances: tf.Tensor) -> tf.Tensor:
    """Return each transition's loss as (batch,). Both are (batch, atoms), and `chances` is m."""
    return -tf.reduce_sum(chances * tf.nn.log_softmax(logits), axis=1)


# %% [markdown]
# One target, on a ruler of 11 marks. The later state is a gamble between −4 and 3. With R = 1 and
# d = 0.6, the two move to −1.4 and 2.8, and each is then shared between its neighbours.

# %%
if IN_NOTEBOOK:
    few = tf.range(-5.0, 6.0)
    gamble = tf.constant([[0, 0.3, 0, 0, 0, 0, 0, 0, 0.7, 0, 0]])
    moved = 1 + 0.6 * few[None]
    _, panels = plt.subplots(1, 3, figsize=(9, 2.5), sharex=True, sharey=True, layout="constrained")
    stages = [(few, gamble), (moved[0], gamble), (few, project(gamble, moved, few))]
    for panel, title, (x, p) in zip(panels, ["at s′", "moved", "projected"], stages, strict=True):
        panel.bar(x, p[0], width=0.4)
        panel.set(title=f"{title}: mean {np.dot(x, p[0]):.2f}", xlabel="mark", xticks=range(-5, 6))
    plt.show()

# %% [markdown]
# ## 5. Dueling: the state, and then the action
#
# High above the moon, it hardly matters which engine fires for one step. Nearly all of Q is the
# worth of the state, and yet a transition teaches it only to the one action that was taken. A
# **dueling** network (Wang et al., 2016) gives that common part an output of its own, V, and each
# action an **advantage** A, which is what it adds:
#
#     Q(s, a) = V(s) + A(s, a) − mean A(s, ·)
#
# Now every transition trains V, and so moves all the actions together. Taking away the mean leaves
# only one way to split Q. Otherwise V could drift up and every A down, and no loss would notice.
#
# With a distribution, the same sum is done on each atom's logit, before the softmax. In the paper V
# and A each have a hidden layer to themselves. Here they share lesson 2's network.
#
# These functions serve in play, in learning and in the saved policy. So they are told which library
# to use: `ops` is `np` or `keras.ops`, which have the same names for the same things.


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


# %% exercise="dueling"
def dueling(streams: Any, ops: Any) -> Any:
    """Return (batch, actions, atoms). `streams` is (batch, 1 + actions, atoms): V, then each A."""
    value, advantages = streams[:, :1], streams[:, 1:]
    return value + advantages - ops.mean(advantages, axis=1, keepdims=True)


# %%
def answers_in(outputs: Any, ops: Any) -> Any:
    """Return (batch, actions, atoms) of logits, or (batch, actions, 1) of Q, from the network."""
    atoms = ATOMS if DISTRIBUTIONAL else 1
    streams = ops.reshape(outputs, (-1, outputs.shape[1] // atoms, atoms))
    return dueling(streams, ops) if DUELING else streams


def q_of(answers: Any, ops: Any) -> Any:
    """Return Q, in marks. The last axis goes."""
    if not DISTRIBUTIONAL:
        return ops.sum(answers, axis=-1)
    odds = ops.exp(answers - ops.max(answers, axis=-1, keepdims=True))  # a softmax, once divided
    return ops.sum(odds * all_marks(), axis=-1) / ops.sum(odds, axis=-1)


# %% [markdown]
# ## 6. Noisy weights: explore with a plan
#
# ε-greedy twitches: one random action, which the next step undoes. It also twitches as much where
# the agent knows the way as where it is lost. A **noisy network** (Fortunato et al., 2018) shakes
# its weights instead, and then acts greedily. That is a slightly different pilot, whose quirks last
# until we shake again. Each weight has a mean μ and a spread σ:
#
#     weight = μ + σ · ε
#
# Here ε is noise. Since the loss is computed with the shaken weights, it has a gradient for σ as
# well as for μ, and so the agent learns how much noise each weight can bear. σ starts at
# `FIRST_NOISE` / √(the layer's inputs).
#
# A new number for every weight in every update would take longer than the update. So we draw one
# standard normal e for each row of a matrix and one for each column, and multiply:
#
#     εᵢⱼ = f(eᵢ) · f(eⱼ)          f(e) = sign(e) · √|e|
#
# The root keeps the product's size near 1. A bias draws its own e for each entry, and gets f(e).
#
# We shake once for each update, and once for every `STEPS_PER_BURST` steps of play, where the paper
# does so at every step. Our targets use μ alone, where the paper's are noisy too. So does the saved
# policy.


# %% exercise="shaken"
def shaken(mean: tf.Tensor, spread: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    """Return a noisy matrix or bias. `noise` is flat: an e for each row, then for each column."""
    f = tf.sign(noise) * tf.sqrt(tf.abs(noise))
    if len(mean.shape) == 1:
        return mean + spread * f
    rows = mean.shape[0]
    return mean + spread * f[:rows, None] * f[rows:]


# %%
class Noise:
    """A σ for each of a network's weights. Without NOISY there are none."""

    def __init__(self, network: keras.Model) -> None:
        self.means, self.variables, inputs = network.trainable_variables, [], 1
        for mean in self.means if NOISY else []:
            inputs = mean.shape[0] if len(mean.shape) == 2 else inputs  # a bias follows its matrix
            first = np.full(mean.shape, FIRST_NOISE / inputs**0.5, np.float32)
            self.variables.append(keras.Variable(first))
        self.sizes = [sum(spread.shape) for spread in self.variables]  # how many e each one needs

    def draw(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        return rng.standard_normal((*shape, sum(self.sizes)), np.float32)

    def weights(self, noise: tf.Tensor) -> list[tf.Tensor]:
        """Return all of the network's weights, shaken by one row from `draw`."""
        if not NOISY:
            return [tf.identity(mean) for mean in self.means]
        parts = zip(self.means, self.variables, tf.split(noise, self.sizes), strict=True)
        return [shaken(mean.value, spread.value, e) for mean, spread, e in parts]


# %% [markdown]
# Sweep one number of the state from low to high, and see which of four actions a new network picks.
# Each row is another try. Random actions are speckle. Each shake is a whole policy, with opinions.

# %%
if IN_NOTEBOOK:
    keras.utils.set_random_seed(0)
    pilot, sweep = build_network(inputs=8, outputs=4), np.full((60, 8), 0.3, np.float32)
    sweep[:, 0], jolts = np.linspace(-2, 2, 60), Noise(pilot)
    pilots = [pilot.stateless_call(jolts.weights(e), [], sweep)[0] for e in jolts.draw(dice, 12)]
    twitches = np.where(
        dice.random((12, 60)) < 0.3, dice.integers(4, size=(12, 60)), np.argmax(pilot(sweep), 1)
    )
    _, panels = plt.subplots(1, 2, figsize=(9, 2.5), sharey=True, layout="constrained")
    tries = {"3 actions in 10 are random": twitches, "noisy weights": np.argmax(pilots, axis=2)}
    for panel, (title, picked) in zip(panels, tries.items(), strict=True):
        panel.imshow(picked, "tab10", vmin=0, vmax=9, aspect="auto", extent=(-2, 2, 12, 0))
        panel.set(title=title, xlabel="the state's first number", ylabel="try")
    plt.show()

# %% [markdown]
# Without `NOISY` we fall back on lesson 2's ε-greedy, and the warm-up is random in either case. A
# random action must obey the mask too, so it is the best allowed one by random scores.


# %%
def epsilon_at(step: int) -> float:
    """Return the share of random actions after this many environment steps."""
    if step < WARMUP_STEPS:
        return 1.0
    return 0.0 if NOISY else float(np.interp(step, [0, EPSILON_DECAY_STEPS], [1, FINAL_EPSILON]))


def choose(q: np.ndarray, allowed: np.ndarray, epsilon: float, rng: np.random.Generator) -> Any:
    """Pick an allowed action for each row. `q` and `allowed` are (environments, actions)."""
    scores = np.where(rng.random((len(q), 1)) < epsilon, rng.random(q.shape), q)
    return np.where(allowed > 0, scores, -np.inf).argmax(axis=1).tolist()


# %% [markdown]
# ## Your units and your rules (safe to skip)
#
# The ruler has dealt with the rewards. The rest is lesson 16's. A `Scaler` brings each number of
# the observation to a size of about 1. Its statistics keep changing, so the buffer holds raw
# observations, and we scale each batch as it is drawn.
#
# The mask comes from `info["action_mask"]` or a method `action_masks()`, and rides at the end of
# the observation. We call the two together a **row**. One thing is new: after a time-out the target
# still looks for a′, so we need the mask of that last state too.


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


# %% shared="masked"
class BadMask(Stop):
    """The environment's mask cannot be obeyed."""


class Masked(gym.Wrapper[Any, Any, Any, Any]):
    """Put the mask, if there is one, after the observation."""

    def __init__(self, env: gym.Env[Any, Any], sizes: list[int]) -> None:
        """`sizes` counts the choices in each part of an action. A Box has none."""
        super().__init__(env)
        found = env.has_wrapper_attr("action_masks") and env.get_wrapper_attr("action_masks")
        self.method: Any = found if callable(found) else None
        offered = self.method or "action_mask" in env.reset(seed=0)[1]
        cure = "Make the action a MultiDiscrete, or add --use-masks false."
        require(not offered or sizes, f"A Box cannot be masked. {cure}")
        self.mask_size, self.starts = sum(sizes) if offered else 0, np.cumsum([0, *sizes[:-1]])
        size = gym.spaces.flatdim(env.observation_space) + self.mask_size
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))

    def observe(self, seen: np.ndarray, info: dict[str, Any], ended: bool) -> np.ndarray:
        if ended or not (self.mask_size or "action_mask" in info):  # there is nothing to forbid
            return np.concatenate([seen, np.ones(self.mask_size, np.float32)])
        if not (self.mask_size and (self.method or "action_mask" in info)):
            raise BadMask('Give info["action_mask"] from reset and from every step, or never.')
        given = info["action_mask"] if "action_mask" in info else self.method()
        mask = np.array(np.hstack(given) if isinstance(given, tuple) else given, bool).ravel()
        if len(mask) != self.mask_size:
            cure = "Give one for each choice, with the parts joined end to end."
            raise BadMask(f"The mask has {len(mask)} entries, for {self.mask_size} choices. {cure}")
        possible = np.logical_or.reduceat(mask, self.starts).tolist()  # for each part
        if False in possible:
            cure = "Always allow one, such as doing nothing, or end the episode."
            raise BadMask(f"The mask forbids every choice in part {possible.index(False)}. {cure}")
        return np.concatenate([seen, mask])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        seen, info = self.env.reset(seed=seed, options=options)
        return self.observe(seen, info, False), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        seen, reward, terminated, truncated, info = self.env.step(action)
        row = self.observe(seen, info, terminated or truncated)
        return row, reward, terminated, truncated, info


# %%
class MaskedToTheEnd(Masked):
    """Keep the mask after a time-out. If the environment gives none then, all is allowed."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        seen, reward, terminated, truncated, info = self.env.step(action)
        try:
            row = self.observe(seen, info, terminated)
        except BadMask:
            if not truncated:
                raise
            row = self.observe(seen, info, True)
        return row, reward, terminated, truncated, info


def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game. It shows one flat row, and takes actions counted from 0."""
    try:
        env = _Plain(_count_from_zero(_make(ENV_ID, **ENV_KWARGS | options)))
    except Stop as stop:
        # Gymnasium's own advice would install a second pygame over the first.
        package = "box2d" if sys.version_info < (3, 14) else 'swig "gymnasium[box2d]"'
        cure = f"{ENV_ID} needs a physics engine: pip install {package}"
        require("Box2D is not installed" not in stop.args[0], cure)
        raise
    return MaskedToTheEnd(env, [gym.spaces.flatdim(env.action_space)]) if USE_MASKS else env


# %% [markdown]
# ## The agent
#
# Read `target` and `update`, which put the six together. The speed tricks are lesson 2's: we play
# in NumPy, and a burst of updates is one compiled call. The saved policy holds the scaler. It takes
# raw observations, and masks if there are any, and gives each action's Q in marks.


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


# %%
class Batch(NamedTuple):
    observations: Any  # s, scaled
    actions: Any
    rewards: Any  # R
    next_observations: Any  # s′, scaled
    next_allowed: Any  # its mask
    discounts: Any  # d
    weights: Any  # w
    noise: Any  # e


class Learner:
    """A Q-network, its noise, its frozen copy, and the update rule."""

    def __init__(self, inputs: int, choices: int) -> None:
        outputs = (choices + DUELING) * (ATOMS if DISTRIBUTIONAL else 1)
        floats = outputs * 12 * (HIDDEN_UNITS + BATCH_SIZE) + 4 * BATCH_SIZE * ATOMS**2  # roughly
        require_memory(4 * floats, "Lower --atoms, --hidden-units or --batch-size.")
        self.network = build_network(inputs, outputs)
        self.target_network = keras.models.clone_model(self.network)
        self.noise = Noise(self.network)
        self.trained = self.network.trainable_variables + self.noise.variables  # each μ and σ
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.optimizer.build(self.trained)

    def target(self, batch: Batch, middle: tf.Tensor, gap: tf.Tensor) -> tuple[Any, tf.Tensor]:
        """Return m as (batch, atoms), if we learn distributions, and its mean y in marks."""
        ours = answers_in(self.network(batch.next_observations), keras.ops)
        theirs = answers_in(self.target_network(batch.next_observations), keras.ops)
        best = next_actions(q_of(ours, keras.ops), q_of(theirs, keras.ops), batch.next_allowed)
        answer, marks = tf.gather(theirs, best, batch_dims=1), tf.constant(all_marks())

        z = middle + gap * (marks if DISTRIBUTIONAL else answer)  # in the environment's units
        places = (batch.rewards[:, None] + batch.discounts[:, None] * z - middle) / gap
        if not DISTRIBUTIONAL:
            return None, tf.clip_by_value(places[:, 0], marks[0], marks[-1])
        m = project(tf.nn.softmax(answer), places, marks)
        return m, tf.reduce_sum(m * marks, axis=1)

    def update(self, batch: Batch, middle: tf.Tensor, gap: tf.Tensor) -> tf.Tensor:
        """Take one gradient step. Return each transition's δ, in marks."""
        if self.optimizer.iterations % TARGET_UPDATE_EVERY == 0:  # the first update included
            for old, new in zip(self.target_network.weights, self.network.weights, strict=True):
                old.assign(new)

        m, y = self.target(batch, middle, gap)
        with tf.GradientTape() as tape:
            weights, others = self.noise.weights(batch.noise), self.network.non_trainable_variables
            outputs, _ = self.network.stateless_call(weights, others, batch.observations)
            answer = tf.gather(answers_in(outputs, keras.ops), batch.actions, batch_dims=1)
            td_errors = y - q_of(answer, keras.ops)
            losses = cross_entropy(answer, m) if DISTRIBUTIONAL else tf.square(td_errors)
            loss = tf.reduce_mean(batch.weights * losses)
        self.optimizer.apply(tape.gradient(loss, self.trained), self.trained)
        return td_errors

    def burst(self, batches: Batch, middle: tf.Tensor, gap: tf.Tensor) -> tf.Tensor:
        """Run one update on each batch. Return every δ, as (updates, batch)."""
        td_errors = tf.TensorArray(tf.float32, UPDATES_PER_BURST, element_shape=[BATCH_SIZE])
        for i in tf.range(UPDATES_PER_BURST):
            batch = Batch(*[column[i] for column in batches])
            td_errors = td_errors.write(i, self.update(batch, middle, gap))
        return td_errors.stack()


class Agent(Learner):
    """The learner, and all that stands between it and the environment's raw rows."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        width, self.choices = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
        self.mask_size = env.get_wrapper_attr("mask_size") if USE_MASKS else 0
        self.inputs = width - self.mask_size
        self.buffer, self.ruler = PrioritisedBuffer(width), Ruler()
        super().__init__(self.inputs, self.choices)
        self.scaler = Scaler(self.inputs)
        self.policy = self.build_policy()
        names = "network", "target_network", "noise", "optimizer", "buffer", "ruler", "scaler"
        self.saved = {name: getattr(self, name) for name in names}  # what a checkpoint must hold
        self.saved["scaler_layer"] = self.scaler.layer
        self.forward = fast_forward(self.network)
        self.compiled_burst = tf.function(self.burst, jit_compile=True)
        self.compiled_shake = tf.function(self.noise.weights)

    def build_policy(self) -> keras.Model:
        x, mask = keras.Input((self.inputs,)), keras.Input((self.choices,))
        outputs = self.network(keras.ops.clip(self.scaler.layer(x), -10, 10))
        q = q_of(answers_in(outputs, keras.ops), keras.ops)
        if self.mask_size:
            return keras.Model([x, mask], keras.ops.where(mask > 0, q, -1e9))
        return keras.Model(x, q)

    def split(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scaled observations and the masks. Without any, everything is allowed."""
        everything = np.ones((*rows.shape[:-1], self.choices), np.float32)
        allowed = rows[..., self.inputs :] if self.mask_size else everything
        return self.scaler(rows[..., : self.inputs]), allowed

    def rate(self, weights: list[np.ndarray], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return Q in marks by these weights, and the masks. Both are (batch, actions)."""
        observations, allowed = self.split(rows)
        return q_of(answers_in(self.forward(weights, observations), np), np), allowed

    def values(self, rows: np.ndarray, weights: list[np.ndarray] | None = None) -> np.ndarray:
        """Return V(s) as (batch,), in the environment's own units. The weights default to μ."""
        q, allowed = self.rate(weights or [mean.numpy() for mean in self.noise.means], rows)
        middle, gap = self.ruler.middle_and_gap()
        return middle + gap * np.where(allowed > 0, q, -np.inf).max(axis=1)

    def learn(self, beta: float, rng: np.random.Generator) -> dict[str, Any]:
        """Draw a burst, learn from it, and give its transitions their new priorities."""
        drawn, w = self.buffer.draw(beta, rng)
        rows, a, rewards, next_rows, d = (part.take(drawn, axis=0) for part in self.buffer.columns)
        s, noise = self.split(rows)[0], self.noise.draw(rng, UPDATES_PER_BURST)
        batches = Batch(s, a.astype(np.int32), rewards, *self.split(next_rows), d, w, noise)
        middle, gap = map(tf.constant, self.ruler.middle_and_gap())
        td_errors = self.compiled_burst(batches, middle, gap)
        value_loss = finite("the value_loss", float(tf.reduce_mean(tf.square(gap * td_errors))))
        if PRIORITISED:  # or else they all stay equal, and every w is 1
            self.buffer.priorities[drawn] = priorities_of(td_errors.numpy())
        return {"value_loss": value_loss, "gap": gap}


# %% [markdown]
# ## The training loop
#
# It is lesson 2's, but a step must now wait until n rewards have followed it, or its episode has
# ended, before it goes into the buffer. The ruler sees each episode when it ends, and every 100
# steps meanwhile, in case that is a long wait.
#
# The learning rate falls in a straight line, to a twentieth. That is not in the paper. It is there
# to let the policy settle, at the end of so short a run.


# %%
class Player:
    """One environment, and where its episode has got to."""

    def __init__(self, run: Run) -> None:
        self.env = run.closing(make_env())
        self.row = self.env.reset(seed=run.new_seed())[0]
        self.rewards: list[float] = []  # of the whole episode
        self.waiting: list[tuple[np.ndarray, int]] = []  # the latest (s, a), oldest first

    def step(self, action: int, agent: Agent, weights: list[np.ndarray], run: Run) -> None:
        run.step += 1
        self.waiting.append((self.row, action))
        self.row, reward, terminated, truncated, _ = self.env.step(action)
        self.rewards.append(float(reward))
        ended = terminated or truncated
        while len(self.waiting) == N_STEP or (ended and self.waiting):
            total, discount = n_step_return(self.rewards[-len(self.waiting) :], terminated)
            agent.buffer.add(*self.waiting.pop(0), total, self.row, discount)
        if ended or len(self.rewards) % 100 == 0:
            last_value = 0.0 if terminated else float(agent.values(self.row[None], weights)[0])
            agent.ruler.stretch(self.rewards, last_value)
        if ended:
            run.record_episode(sum(self.rewards), len(self.rewards))
            self.row, self.rewards = self.env.reset()[0], []


def train(agent: Agent, run: Run) -> None:
    """Alternate between playing with one shake of the weights, and learning."""
    players = [Player(run) for _ in range(N_ENVS)]
    while run.keep_going():
        weights = [w.numpy() for w in agent.compiled_shake(agent.noise.draw(run.rng))]
        epsilon, seen = epsilon_at(run.step), []
        for _ in range(0, STEPS_PER_BURST, N_ENVS):
            seen.append(np.array([player.row for player in players]))
            actions = choose(*agent.rate(weights, seen[-1]), epsilon, run.rng)
            for player, action in zip(players, actions, strict=True):
                player.step(action, agent, weights, run)
        agent.scaler.update(np.concatenate(seen)[:, : agent.inputs])

        if run.step >= WARMUP_STEPS and agent.buffer.added:
            progress = min(run.step / TOTAL_STEPS, 1.0)
            agent.optimizer.learning_rate.assign(LEARNING_RATE * (1 - 0.95 * progress))
            beta = FIRST_CORRECTION + progress * (1 - FIRST_CORRECTION)
            run.log(**agent.learn(beta, run.rng))


# %% [markdown]
# ## Evaluation (safe to skip)
#
# The saved policy plays greedily, with no noise, and we keep the best.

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


# %% shared="policy on rows"
def _on_rows(policy: keras.Model, env: gym.Env[Any, Any]) -> Callable[[np.ndarray], Any]:
    """Return a function from a batch of what `make_env` shows to the policy's outputs."""
    seen, masked = policy.inputs[0].shape[1], len(policy.inputs) == 2
    graph = tf.function(lambda x: policy([x[:, :seen], x[:, seen:]] if masked else x))
    width = sum(entry.shape[1] for entry in policy.inputs)
    changed = "The environment's observations or masks have changed since this run. Train again."
    require(env.observation_space.shape == (width,), changed)
    graph = graph.get_concrete_function(tf.TensorSpec((None, width)))
    return lambda rows: graph(tf.constant(rows, "float32")).numpy()


# %%
def _greedy(policy: keras.Model, env: gym.Env[Any, Any]) -> Callable[[np.ndarray], Any]:
    q = _on_rows(policy, env)
    return lambda rows: q(rows).argmax(axis=1)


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
    require_between(0, 1, "PRIORITY_POWER", "FIRST_CORRECTION", "FINAL_EPSILON")
    require_between(0, 10, "FIRST_NOISE")
    require_between(2, 1_000, "ATOMS")
    require_between(1, 1_000, "N_STEP")
    require_between(0, 10**12, "WARMUP_STEPS")
    require_between(1, 10**12, "BUFFER_SIZE", "TARGET_UPDATE_EVERY", "EPSILON_DECAY_STEPS")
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
LESSON = "rainbow_lander"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        scales = "observations", "rewards"
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME, scales)
        super().__init__(policy, saved, env_spec, about)


class _Careful(gym.Wrapper[Any, Any, Any, Any]):
    """For the try-out, whose random step might be forbidden. It takes the first that is not."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.row, info = self.env.reset(seed=seed, options=options)
        return self.row, info

    def step(self, action: Any) -> Any:
        size = USE_MASKS and self.get_wrapper_attr("mask_size")
        return self.env.step(self.row[-size:].argmax() if size else action)


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# The lander learns in stages, and the grey dots show them. It crashes, at −100 or worse. Then it
# learns that hovering until the time limit beats crashing, and scores about 0. Only a lander that
# dares to touch down finds the band above 200. `python tools/watch.py RUN_DIR --render` shows which
# stage yours has reached.
#
# In TensorBoard, `gap` is the ruler's. It should settle early. If it leaps late in a run on your
# own problem, look for one freak reward.


# %%
def lesson() -> None:
    """Train, then test the best policy on episodes that it has never seen."""
    global agent, run  # in a notebook they remain, for you to question
    env = _try_out(lambda: _Careful(make_env()), ENV_ID)
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        try:
            train(agent, run)
        except BadMask:
            run.save()  # mend the mask, and the run can go on
            raise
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
# A short run shows which agent learns sooner, if you watch its evaluations. docs/benchmarks.md
# has a chart of all six over several seeds. Start with:
#
#     python rainbow_lander.py --total-steps 80000 --eval-every 8000 --eval-episodes 10 \
#         --final-episodes 20
#
# 1. `--n-step 1`. The largest loss of the six, and about as bad as losing them all. A landing pays
#    hundreds of steps after the start, and the news now travels back one step at a time.
# 2. `--distributional false`. The evaluations stay low for the first half of the run, and average
#    135 less. The agent only ever acts on the mean, and yet learns it sooner with the rest.
# 3. `--dueling false`. No clear change. The paper, too, found this among the least of the six.
