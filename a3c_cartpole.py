# %% [markdown]
"""
# Lesson 3. A3C: many players, one brain

Lesson 1 learned a policy from whole episodes. Lesson 2 learned values from single steps. This
lesson joins them: a policy, the **actor**, improves on the word of a value network, the
**critic**, and so need not wait for an episode to end.

It also plays several games at once. Each **worker** is a thread with a game of its own. It copies
the shared networks, plays a little, and sends back a gradient, without waiting for the others.
That gives the name: asynchronous advantage actor-critic, A3C.

Papers: Mnih et al., "Asynchronous methods for deep reinforcement learning" (2016), and Schulman et
al., "High-dimensional continuous control using generalized advantage estimation" (2016).

    python a3c_cartpole.py                  # train, then plot
    python a3c_cartpole.py --n-workers 8    # every constant is also a flag; --help lists them
    tensorboard --logdir runs               # the losses, and the networks under "Graphs"

You should see the return climb from about 20 to 500 in under a minute. No two runs are quite
alike, even with the same seed, because the threads take turns as the system sees fit.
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
ENV_ID: str = "CartPole-v1"  # any Gymnasium id with discrete actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # fixes the first weights and each worker's luck, but not the order of threads
TOTAL_STEPS: int = 100_000  # train for at least this many environment steps, over all workers

GAMMA: float = 0.99  # the discount; raise it to look further ahead, at the price of more noise
ACTOR_UNITS: int = 200  # the width of the actor; wider can learn more, and runs slower
CRITIC_UNITS: int = 100  # the width of the critic; wider can learn more, and runs slower
ACTOR_LEARNING_RATE: float = 0.002  # the actor's step size; too high, and the policy falls apart
CRITIC_LEARNING_RATE: float = 0.005  # the critic's step size; higher keeps up with the actor
N_WORKERS: int = 3  # threads, each with its own environment; more makes gradients staler
UPDATE_GLOBAL_ITER: int = 100  # the most steps between a pull and a push; more means fewer updates
GAE_LAMBDA: float = 0.98  # 0 trusts the critic after one step; 1 gives plain n-step targets
ENTROPY_BETA: float = 0.05  # the bonus for staying undecided; more explores for longer

# Bookkeeping, which is the same in every lesson:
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
# First we build what one worker does: play a little, let the critic judge it, and work out a
# gradient. Then we let several do that at once, around one shared pair of networks.
#
#               ┌─────────────────────────────────┐
#               │ global actor and global critic  │
#               └─────────────────────────────────┘
#          pull:    │   ▲ push:        │   ▲      │   ▲
#          weights  ▼   │ gradients    ▼   │      ▼   │
#     ┌─────────────────────────┐   ┌────────┐ ┌────────┐
#     │ worker                  │   │ worker │ │ worker │
#     │   actor ──▶ its game    │   └────────┘ └────────┘
#     │     ▲          │ s, r   │
#     │     │ A        ▼        │
#     │     └─────── critic     │
#     └─────────────────────────┘

# %% [markdown]
# ## The actor and the critic
#
# The actor gives one logit for each action, like the policy π(a | s) of lesson 1. The critic
# gives one number, V(s): the discounted reward that *this actor* can expect from state s. It is
# lesson 1's baseline with a larger job. Each network has one hidden layer of ReLU6, a ReLU that is
# capped at 6, so that no unit can grow without bound. The paper lets the two share their lower
# layers, which saves work on images. Kept apart, each can have its own learning rate.


# %%
def build_network(inputs: int, hidden_units: int, outputs: int, name: str) -> keras.Model:
    """Return a network that maps (batch, inputs) to (batch, outputs)."""
    return keras.Sequential(
        [
            keras.Input((inputs,)),
            keras.layers.Dense(hidden_units, activation="relu6"),
            keras.layers.Dense(outputs),
        ],
        name=name,
    )


# %% [markdown]
# The same state goes to both. The actor answers "what shall I do?", and the critic "how are things
# going?". Neither knows anything yet.

# %%
if IN_NOTEBOOK:
    keras.utils.set_random_seed(0)
    leaning = np.array([[0, 0, 0.1, 0]], np.float32)
    new_actor = build_network(4, ACTOR_UNITS, 2, "actor")
    new_critic = build_network(4, CRITIC_UNITS, 1, "critic")
    print("π(left), π(right):", tf.nn.softmax(new_actor(leaning)).numpy().round(2))
    print("V:", new_critic(leaning).numpy().round(2))

# %% [markdown]
# ## Between one step and a whole episode
#
# A worker plays a short stretch, a **rollout**, of at most `UPDATE_GLOBAL_ITER` steps. What was
# each state in it worth? REINFORCE would add up real rewards to the end of the episode, which is
# right on average, but noisy. DQN would take one real reward and then trust its network, which
# is steady, but only as right as the network. An **n-step target** lies between: use the n real
# rewards that are left in the rollout, and let the critic vouch for the state where it stopped.
#
#     yₜ = rₜ + γ·rₜ₊₁ + … + γⁿ⁻¹·rₜ₊ₙ₋₁ + γⁿ·V(sₜ₊ₙ)
#
# If the rollout stopped because the episode `terminated`, that last value is 0. If it was
# `truncated`, or the rollout was merely full, the game could have gone on, and the critic's
# estimate stands. The advantage, as in lesson 1, is how much better that was than expected:
#
#     Aₜ = yₜ − V(sₜ)
#
# ## A dial for n
#
# There is another way to write the same advantage. Call the surprise of a single step its **TD
# error**, δ (delta). Add two in a row, with the discount, and the value between them cancels:
#
#     δₜ = rₜ + γ·V(sₜ₊₁) − V(sₜ)          δₜ + γ·δₜ₊₁ = rₜ + γ·rₜ₊₁ + γ²·V(sₜ₊₂) − V(sₜ)
#
# Carry on to the rollout's end, and you have the n-step advantage: Aₜ = δₜ + γ·δₜ₊₁ + γ²·δₜ₊₂ + …
#
# Late surprises are mostly luck, and owe little to the action at t. **Generalised advantage
# estimation** (GAE) fades them out faster, by a second factor λ (`GAE_LAMBDA`):
#
#     Aₜ = δₜ + γλ·δₜ₊₁ + (γλ)²·δₜ₊₂ + …  =  δₜ + γλ·Aₜ₊₁              yₜ = Aₜ + V(sₜ)
#
# With λ = 1 we have the n-step targets back, which is A3C as published. With λ = 0 we have the
# one-step target of lesson 2. A value a little below 1 usually beats both.


# %% exercise="advantages_and_targets"
def advantages_and_targets(
    rewards: list[float], values: np.ndarray, terminated: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return A and y for one rollout. `values` has one more entry: the state where it stopped."""
    next_values = np.append(values[1:-1], 0.0 if terminated else values[-1])
    td_errors = np.array(rewards) + GAMMA * next_values - values[:-1]
    advantages = np.zeros(len(rewards), np.float32)
    following = 0.0
    for t in reversed(range(len(rewards))):
        following = td_errors[t] + GAMMA * GAE_LAMBDA * following
        advantages[t] = following
    return advantages, advantages + values[:-1]


# %% [markdown]
# Two steps that each pay 1, and a critic that rates every state at 50. If the game could have gone
# on, the targets stay near 50. If the pole fell, they collapse, and both actions get the blame.

# %%
if IN_NOTEBOOK:
    for fell in False, True:
        credit, goals = advantages_and_targets([1, 1], np.full(3, 50, np.float32), terminated=fell)
        print(f"terminated {fell!s:5}:  y = {goals.round(1)},  A = {credit.round(1)}")

# %% [markdown]
# Now the dial. In this rollout nothing happens until a surprise reward at step 50. With λ = 0 only
# the last action gets any credit for it. The higher λ is, the further back the credit reaches.

# %%
if IN_NOTEBOOK:
    chosen_lambda = GAE_LAMBDA
    plt.figure(figsize=(6, 3))
    for GAE_LAMBDA in 1.0, 0.98, 0.8, 0.0:
        credit, _ = advantages_and_targets([0.0] * 50 + [1.0], np.zeros(52, np.float32), True)
        plt.plot(credit, label=f"λ = {GAE_LAMBDA}")
    GAE_LAMBDA = chosen_lambda
    plt.gca().set(xlabel="step t", ylabel="advantage A")
    plt.legend(loc="upper left", ncols=2)
    plt.show()

# %% [markdown]
# ## The losses
#
# The critic is fitted to y, and the actor follows the policy gradient of lesson 1. One thing is
# new. An actor that makes up its mind too early stops trying the other action, and never learns
# that it was wrong. **Entropy**, H, measures how undecided it is: 0 when it is certain, and
# largest when all actions are equally likely. We pay it a bonus β (`ENTROPY_BETA`) for that.
#
#     H = −Σ π(a | s) · log π(a | s)
#     actor loss = −mean(log π(a | s) · A) − β · mean(H)          critic loss = mean((V(s) − y)²)
#
# A and y are made from the critic's outputs, but no gradient may flow through them. Otherwise
# the critic could lower its loss by moving the target, or bend its values to please the actor.
# We compute them in NumPy, where TensorFlow cannot follow.
#
# Rollouts differ in length, so before differentiating we multiply both means by the number of
# steps. Every step then counts the same, as in the paper. Without that, a rollout of only three
# steps would shove the networks as hard as a hundred steps of good play.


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


# %% [markdown]
# Entropy with two actions. The hill is flat on top and steep at its edges, so the bonus hardly
# minds a mild preference, and resists certainty.

# %%
if IN_NOTEBOOK:
    chances = np.linspace(0.001, 0.999, 100)
    plt.figure(figsize=(6, 2.5))
    plt.plot(chances, [mean_entropy(np.log([[1 - p, p]])) for p in chances])
    plt.gca().set(xlabel="π(right | s)", ylabel="entropy H")
    plt.show()

# %% [markdown]
# ## Acting quickly
#
# As before, workers play in NumPy, with a check that it matches the Keras network. They also
# use a short cut to draw an action. Add to each logit a random number of a kind called **Gumbel
# noise**, and take the largest: that picks each action with exactly its softmax probability,
# without our working out any.


# %% exercise="sample_action"
def sample_action(logits: np.ndarray, rng: np.random.Generator) -> int:
    """Draw an action from softmax(logits)."""
    return int((logits + rng.gumbel(size=len(logits))).argmax())


# %% [markdown]
# You need not take that on trust.

# %%
if IN_NOTEBOOK:
    some_logits, dice = np.array([2.0, 1.0, 0.0]), np.random.default_rng(0)
    draws = [sample_action(some_logits, dice) for _ in range(20_000)]
    print("softmax:", tf.nn.softmax(some_logits).numpy().round(2))
    print("drawn:  ", (np.bincount(draws) / len(draws)).round(2))


# %%
def numpy_forward(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    """Do what `build_network` does. `weights` is matrix, bias, matrix, bias, and so on."""
    for i in range(0, len(weights) - 2, 2):
        x = np.minimum(np.maximum(x @ weights[i] + weights[i + 1], 0), 6)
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
# ## The global networks
#
# There is one **global** actor and one global critic, and they never play. Each worker repeats:
#
# 1. **Pull:** take the global weights as its **local** copy.
# 2. Play a rollout with the local copy.
# 3. Work out the gradients, also at the local copy.
# 4. **Push:** apply those gradients to the global networks. (Not the push that a cart gets.)
#
# Other workers push between its steps 1 and 4, so its gradient is **stale**: it was right for
# weights that have since moved on. A3C accepts this. With small steps and few workers, the old
# direction is still downhill. The log shows how many pushes came between, as `staleness`.
#
# **What does asynchrony buy?** Variety. The log-probability trick needs fresh actions, so we cannot
# mix our experience in a replay buffer. Workers that are each in a different part of a different
# game give the mix instead. And no worker waits for the slowest.
#
# **What does the lock guard?** Everything that workers share. A push changes several arrays and
# the optimizers' running averages, and two at once could undo parts of each other. Even
# `run.step += 1` is a read and then a write, between which another thread may cut in. The paper
# does without a lock and puts up with the lost changes. Ours is held only briefly, never while a
# worker plays or differentiates.
#
# **Will three threads be three times as fast?** No. Python's global interpreter lock, the
# **GIL**, lets one thread at a time run Python code, and CartPole is Python code. Threads overlap
# only while one is inside TensorFlow or waiting, for a simulator or a server, say. With such an
# environment more workers do mean more speed. To fill many cores with Python you need processes.
#
# The optimizer is the paper's RMSprop. It divides each gradient by its typical size over the last
# hundred or so updates (`rho=0.99`).
#
# Read `gradients` first, then `pull` and `push`; `prepare` is only for speed. A local copy is no
# second network, but a plain list of weights, which `call_with` runs through the global network's
# layers. A tape ignores such a list unless told to `watch` it. `tf.identity` takes a snapshot of a
# weight, and a snapshot never changes, so handing it to a worker is as good as copying it.

# %%
import threading

Weights = tuple[list[tf.Tensor], ...]  # the actor's, then the critic's; gradients look the same


def call_with(network: keras.Model, weights: list[tf.Tensor], x: tf.Tensor) -> tf.Tensor:
    """Run a network's layers with these weights in place of its own."""
    with tf.name_scope(network.name):  # draws it as one box in TensorBoard
        return network.stateless_call(weights, network.non_trainable_variables, x)[0]


class Agent:
    """The global actor and critic, and all that workers share."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        choices = gym.spaces.flatdim(env.action_space)
        self.actor = self.policy = build_network(inputs, ACTOR_UNITS, choices, "actor")
        self.critic = build_network(inputs, CRITIC_UNITS, 1, "critic")
        self.actor_optimizer = keras.optimizers.RMSprop(ACTOR_LEARNING_RATE, rho=0.99)
        self.actor_optimizer.build(self.actor.trainable_variables)
        self.critic_optimizer = keras.optimizers.RMSprop(CRITIC_LEARNING_RATE, rho=0.99)
        self.critic_optimizer.build(self.critic.trainable_variables)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "actor": self.actor,
            "critic": self.critic,
            "actor_optimizer": self.actor_optimizer,
            "critic_optimizer": self.critic_optimizer,
        }
        self.actor_forward = fast_forward(self.actor)
        self.critic_forward = fast_forward(self.critic)
        self.lock = threading.Lock()
        self.pushes = 0

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) for each observation, as (batch,)."""
        return self.critic(observations)[:, 0]

    def global_weights(self) -> Weights:
        """Return the actor's and the critic's weights as they are now."""
        networks = self.actor, self.critic
        return tuple([tf.identity(w) for w in network.trainable_variables] for network in networks)

    def gradients(self, local: Weights, rollout: list[tf.Tensor]) -> tuple[Weights, dict[str, Any]]:
        """Differentiate the losses at a worker's `local` weights, not at the global ones."""
        observations, actions, advantages, targets = rollout
        with tf.GradientTape() as tape:
            tape.watch(local)
            logits = call_with(self.actor, local[0], observations)
            values = call_with(self.critic, local[1], observations)[:, 0]
            entropy = mean_entropy(logits)
            actor_loss = policy_loss(logits, actions, advantages) - ENTROPY_BETA * entropy
            critic_loss = value_loss(values, targets)
            # The networks share no weights, so each gets the gradient of its own loss alone.
            total = (actor_loss + critic_loss) * tf.cast(tf.size(actions), tf.float32)
        signals = {"policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy}
        return tape.gradient(total, local), signals

    def apply(self, gradients: Weights) -> Weights:
        """Apply a worker's gradients to the global networks, and return their new weights."""
        self.actor_optimizer.apply(gradients[0], self.actor.trainable_variables)
        self.critic_optimizer.apply(gradients[1], self.critic.trainable_variables)
        return self.global_weights()

    def prepare(self) -> None:
        """Record both steps as graphs, once for all workers, before any thread starts."""
        weights = self.global_weights()
        like_weights = tf.nest.map_structure(tf.TensorSpec.from_tensor, weights)
        states = tf.TensorSpec(self.actor.input_shape)
        indices, numbers = tf.TensorSpec((None,), tf.int32), tf.TensorSpec((None,))
        like_rollout = [states, indices, numbers, numbers]
        record = tf.function(autograph=False)  # which is quicker, as they have no `if` or `for`
        self.compiled_gradients = record(self.gradients).get_concrete_function(
            like_weights, like_rollout
        )
        self.compiled_apply = record(self.apply).get_concrete_function(like_weights)
        self.latest = weights

    def pull(self) -> tuple[Weights, int]:
        """Return the global weights, and how many pushes made them."""
        with self.lock:
            return self.latest, self.pushes

    def push(self, gradients: Weights, pulled_at: int) -> int:
        """Update the global networks, and return how stale the gradients were."""
        with self.lock:
            self.latest = self.compiled_apply(gradients)
            self.pushes += 1
            return self.pushes - 1 - pulled_at


# %% [markdown]
# Here is staleness, without any threads. Three workers pull the same weights, and then push in
# turn. The last one's gradient is two updates out of date by the time it is used.

# %%
if IN_NOTEBOOK:
    novice = Agent(gym.make("CartPole-v1"))
    novice.prepare()
    one_step = [leaning, np.array([1], np.int32), np.ones(1, np.float32), np.ones(1, np.float32)]
    for number, (copy, when) in enumerate([novice.pull() for _ in range(3)], start=1):
        slopes, _ = novice.compiled_gradients(copy, one_step)  # s, a, A and y: "right was good"
        late = novice.push(slopes, when)
        right = tf.nn.softmax(novice.actor(leaning))[0, 1]
        print(f"worker {number} pushes, with staleness {late}: π(right) = {right:.2f}")

# %% [markdown]
# ## Any game, in one plain form (safe to skip)
#
# `make_env` is the same as before. It is tempting to help the agent by lifting the time limit, or
# by fining it for a fall. We do neither, because our curve would then be the score of a different
# game.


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
# ## A worker
#
# A worker keeps its place in its own game from one rollout to the next. It pulls *before* every
# rollout, the first included, so it never plays with weights that were not once the global ones.


# %%
class Worker:
    """One thread's environment, random numbers and local copy of the weights."""

    def __init__(self, agent: Agent, run: Run, pause: threading.Event) -> None:
        self.agent, self.run, self.pause = agent, run, pause
        self.env = make_env()
        self.rng = np.random.default_rng(run.new_seed())
        self.observation = self.env.reset(seed=run.new_seed())[0]
        self.episode_return, self.episode_length = 0.0, 0

    def play(self, local: Weights) -> list[np.ndarray]:
        """Play one rollout. Return its observations, actions, advantages and targets."""
        actor_weights, critic_weights = ([w.numpy() for w in part] for part in local)
        observations, actions, rewards = [self.observation], [], []
        for _ in range(UPDATE_GLOBAL_ITER):
            logits = self.agent.actor_forward(actor_weights, self.observation[None])[0]
            actions.append(sample_action(logits, self.rng))
            with self.agent.lock:
                self.run.step += 1
            self.observation, reward, terminated, truncated, _ = self.env.step(actions[-1])
            observations.append(self.observation)
            rewards.append(float(reward))
            if terminated or truncated or self.pause.is_set():
                break

        self.episode_return += sum(rewards)
        self.episode_length += len(rewards)
        if terminated or truncated:
            with self.agent.lock:
                self.run.record_episode(self.episode_return, self.episode_length)
            self.observation, self.episode_return, self.episode_length = self.env.reset()[0], 0.0, 0

        states = np.stack(observations)  # ends with the state before the reset, as it must
        values = self.agent.critic_forward(critic_weights, states)[:, 0]
        advantages, targets = advantages_and_targets(rewards, values, terminated)
        return [states[:-1], np.array(actions, np.int32), advantages, targets]

    def work(self) -> None:
        """Pull, play, differentiate and push, until it is time to pause."""
        try:
            while not self.pause.is_set():
                local, pulled_at = self.agent.pull()
                gradients, signals = self.agent.compiled_gradients(local, self.play(local))
                staleness = self.agent.push(gradients, pulled_at)
                with self.agent.lock:
                    self.run.log(staleness=staleness, **signals)
                    if self.run.evaluation_due():
                        break
        finally:
            self.pause.set()  # also after an error, so that the others do not play on alone


# %% [markdown]
# ## The training loop
#
# The workers do the training. The main thread only starts them, and pauses them once a second,
# or when an evaluation is due, so that `run` can look at networks that are holding still.
#
# An exception in a bare thread is printed and forgotten, and the program goes on to report
# success. A thread pool keeps it, and `result()` raises it here.

# %%
from concurrent.futures import ThreadPoolExecutor


def train(agent: Agent, run: Run) -> None:
    """Let the workers loose until the run is over."""
    agent.prepare()
    with run.writer.as_default():
        tf.summary.graph(agent.compiled_gradients.graph)  # both networks and their losses

    pause = threading.Event()
    workers = [Worker(agent, run, pause) for _ in range(N_WORKERS)]
    for worker in workers:
        run.closing(worker.env)
    with ThreadPoolExecutor(N_WORKERS) as pool:
        while run.keep_going():
            pause.clear()
            jobs = [pool.submit(worker.work) for worker in workers]
            pause.wait(timeout=1.0)
            pause.set()
            for job in jobs:
                job.result()


# %% [markdown]
# ## Evaluation
#
# As in lesson 1: the global actor plays greedily. The code is the same, so skip it.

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
# `learned.png` maps the global networks as training left them. The actor's map reads like lesson
# 1's: red pushes right, and blue left.
#
# For the critic's, read the colour bar first. In lesson 2 the top right and bottom left corners,
# where a fall is certain, were worth next to nothing. This critic usually rates them almost as
# highly as the middle, and is simply wrong. A good actor never goes there, and with no buffer to
# remind it, the critic has forgotten what a fall is. Trust a network only where it has had data
# lately. That is also why an on-policy agent can stumble after a long spell of perfect play.


# %%
def draw_learned(agent: Agent, path: Path) -> None:
    """Draw both networks over the pole's angle and rate of turn, with the cart at rest."""
    angles, turns = np.meshgrid(np.linspace(-0.21, 0.21, 101), np.linspace(-2, 2, 101))
    states = np.stack([0 * angles, 0 * angles, angles, turns], axis=-1, dtype=np.float32)
    right = tf.nn.softmax(agent.actor(states.reshape(-1, 4)))[:, 1].numpy().reshape(angles.shape)
    values = agent.values(states.reshape(-1, 4)).numpy().reshape(angles.shape)
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    figure.colorbar(panels[0].pcolormesh(angles, turns, right, cmap="RdBu_r", vmin=0, vmax=1))
    panels[0].set_title("the actor: π(right | s)")
    figure.colorbar(panels[1].pcolormesh(angles, turns, values))
    panels[1].set_title("the critic: V(s)")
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
    require_between(1e-9, 1, "ACTOR_LEARNING_RATE", "CRITIC_LEARNING_RATE")
    require_between(0, 1, "GAE_LAMBDA")
    require_between(0, 1_000, "ENTROPY_BETA")
    require_between(1, 256, "N_WORKERS")
    require_between(1, 10_000, "ACTOR_UNITS", "CRITIC_UNITS", "UPDATE_GLOBAL_ITER")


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
LESSON = "a3c_cartpole"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
MAY_CHANGE_ON_RESUME |= {"N_WORKERS"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME)
        super().__init__(policy, saved, env_spec, about)


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# The curve mixes the episodes of all workers, in the order in which they ended. In TensorBoard,
# `entropy` starts near log 2 ≈ 0.69, a coin toss, and sinks as the actor makes up its mind. The
# actor's and the critic's losses keep lesson 1's names, `policy_loss` and `value_loss`.


# %%
def lesson() -> None:
    """Train, then test the best policy on episodes that it has never seen."""
    global agent, run  # in a notebook they remain, for you to question
    env = _try_out(make_env, ENV_ID)
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    if ENV_ID == "CartPole-v1":
        run.write("learned.png", lambda path: draw_learned(agent, path))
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
# Here is the leaning pole from the start of the lesson.

# %%
if IN_NOTEBOOK and ENV_ID == "CartPole-v1":
    print("π(left), π(right):", tf.nn.softmax(agent.actor(leaning)).numpy().round(2))
    print("V:", agent.values(leaning).numpy().round(1), "after", agent.pushes, "pushes")

# %% [markdown]
# ## Try this
#
# 1. `--n-workers 32`. The run is no quicker, because of the GIL. It also learns less steadily from
#    the same number of steps: each gradient is staler by the time it is pushed.
# 2. `--gae-lambda 0`. Advantages now rest on one reward and the critic's word, and at first the
#    critic knows nothing. It nearly always gets there in the end, but much later.
# 3. `--entropy-beta 5`. The actor is paid so well for dithering that the training curve stalls
#    about halfway up. Yet the greedy evaluations still reach 500: it knows the better action, and
#    only leans towards it.
