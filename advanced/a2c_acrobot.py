# %% [markdown]
"""
# Lesson 10. A2C: everybody waits, and nothing is stale

An acrobot is two links hanging from a bar, with a motor at the knee and none at the top. The agent
must pump, like a child on a swing, until the foot rises a link's length above the bar. Each step
until then costs a point.

The method is lesson 3's A3C without its first A, "asynchronous". The pattern for using many
machines is **remote actors**: the learner broadcasts its weights, every worker plays a short
rollout in several environments, and one update follows. Unlike lesson 9's workers, these have
something to lose, since their episodes are still going on when the rollout ends. (Papers call them
actors. We say "worker", and keep "actor" for the network.)

Paper: Mnih et al., "Asynchronous methods for deep reinforcement learning" (2016). The synchronous
form is in Clemente et al., "Efficient parallel methods for deep reinforcement learning" (2017).

    python a2c_acrobot.py                                   # workers are local processes
    python a2c_acrobot.py --scheduler tcp://127.0.0.1:8786  # or a cluster: see docs/cluster.md

You should see the return climb from -500 to about -85 within a minute, and stay there. In a
notebook the local workers are threads, since a new process cannot read a notebook's cells. The
result is the same, but threads take turns on one core. `SCHEDULER` works there too.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.21,<2.23", "gymnasium>=1.4,<1.5", "numpy>=2.1,<3",
#     "matplotlib>=3.10,<4", "tqdm>=4.67,<5", "tensorboard>=2.21,<2.23", "ml_dtypes!=0.7.0",
#     "distributed>=2026.11,<2027", "cloudpickle",
#     "pygame>=2.6,<3; python_version < '3.14'", "pygame-ce; python_version >= '3.14'",
# ]
# ///

# %% shared="imports for workers"
# Setting up (safe to skip).
from __future__ import annotations

import atexit
import contextlib
import gc
import multiprocessing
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
os.environ.setdefault("OMP_NUM_THREADS", "1")  # NumPy too: the other cores are for the workers
gc.disable()  # the imports leave no garbage, and looking for it takes seconds
# Hide these for a moment, or Keras loads them for nothing.
_spared = [name for name in ("IPython", "jax", "scipy", "sklearn") if not sys.modules.get(name)]
sys.modules.update(dict[str, Any].fromkeys(_spared))  # type: ignore[arg-type]

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from tqdm import tqdm

if multiprocessing.current_process().name == "MainProcess":  # workers need only NumPy
    import keras
    import tensorflow as tf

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
from concurrent import futures

# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "Acrobot-v1"  # any Gymnasium id with discrete actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed and the same workers give the same run
TOTAL_STEPS: int = 100_000  # train for at least this many environment steps

GAMMA: float = 0.99  # the discount; raise it to look further ahead, at the price of more noise
GAE_LAMBDA: float = 0.95  # 0 trusts the critic after one step; 1 gives plain n-step targets
HIDDEN_UNITS: int = 64  # the width of the networks; wider can learn more, and runs slower
ACTOR_LEARNING_RATE: float = 0.001  # the policy's step size; too high, and it falls apart
CRITIC_LEARNING_RATE: float = 0.003  # the critic's step size; too high, and values never settle
SCALE_REWARDS: bool = True  # let the critic learn values of about 1, whatever the rewards' size
ENTROPY_BETA: float = 0.01  # the bonus for staying undecided; more explores for longer
N_ENVS: int = 8  # environments on each worker; more gives a more varied batch
ROLLOUT_STEPS: int = 16  # steps of each environment in one rollout; more means fewer messages

N_WORKERS: int = 2  # local worker processes; more gives larger batches, and so fewer updates
SCHEDULER: str = ""  # a Dask scheduler's address; all its workers then play, and no local ones
PATIENCE_SECONDS: float = 60.0  # how long to wait with no scheduler or no workers before stopping

EVAL_EVERY: int = 10_000  # steps between evaluations
EVAL_EPISODES: int = 20  # episodes in an evaluation; more picks more surely, 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 100  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## What was the asynchrony for?
#
# A policy gradient must learn from actions that the present policy chose, so it cannot use a replay
# buffer. Yet the steps of one game are all much alike, and a network that is fed only those fits
# the last second of play and forgets the rest. A3C's cure was to have several games going at once.
# That its workers never waited for each other was a convenience, and had a price: a gradient was
# stale by the time it was applied.
#
# A2C keeps the cure and drops the price. Many games each play a few steps with the same weights.
# Their steps make one batch, and the batch makes one update. Only then does anybody play on.
#
#     time ──▶        ROLLOUT_STEPS                     ROLLOUT_STEPS
#     worker 1, game 1  · · · · · · · · │            │ · · · ■ · · · · │
#               game 2  · · ■ · · · · · │    one     │ · · · · · · · · │    one
#     worker 2, game 1  · · · · · · · · │   update   │ · · · · · · ■ · │   update
#               game 2  · · · · · ■ · · │            │ · · · · · · · · │
#
# Each dot is a step, and at ■ an episode ends and that game starts afresh. One block of dots is a
# **rollout**. On the defaults it is 16 steps of 8 games on each of 2 workers, or 256 steps in all.
# Its arrays are (time, games, ...): the diagram turned on its side.
#
# ## Advantages from a slice of an episode
#
# A rollout is far shorter than an episode, and most hold no ending at all. So how can we tell a
# good action from a bad one? We ask the critic, whose V(s) is the discounted reward to expect from
# state s on. With r for the reward and s′ for the next state, δ (delta) is how much better one step
# went than the critic expected. The advantage A adds up the surprises that follow, each counting γλ
# times as much as the one before. This is GAE, from lessons 3 and 5:
#
#     δₜ = rₜ + γ·(1 − terminated)·V(s′ₜ) − V(sₜ)          Aₜ = δₜ + γλ·(1 − ended)·Aₜ₊₁
#
# The sum can stop in three ways.
#
# - The game is won or lost: `terminated`. Nothing follows, so V(s′) is dropped.
# - Its time is up. V(s′) stays, since the game could have gone on. Here and above, `ended` cuts the
#   chain, because the next row belongs to another episode.
# - The rollout is full. The later surprises have not happened yet, so we count them as 0, which is
#   to take the critic's word for the rest.
#
# The critic's own target is y = A + V(s). On Acrobot every step short of the goal pays −1, so the
# only real news is that an episode has terminated. One update carries that news at most
# `ROLLOUT_STEPS` steps back. It takes the critic, and many updates, to pass it on to the first
# swing.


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
# Three games play five steps, at −1 each, and the critic says −100 everywhere. With γ = 0.99 that
# is just right for a game that never ends, so the first game holds no surprises. The second reaches
# its goal at the third step. That is far better than expected, and the two steps before share the
# credit. The steps after it get none. The last game runs out of time at the same moment, which is
# no news at all.


# %%
if IN_NOTEBOOK:
    won, over, guess = np.zeros((5, 3)), np.zeros((5, 3)), np.full((5, 3), -100.0)
    won[2, 1] = over[2, 1] = over[2, 2] = 1
    credit, _ = advantages_and_targets(-np.ones((5, 3)), guess, guess, won, over)
    for label, row in zip(["plays on", "terminated", "time up"], credit.T, strict=True):
        print(f"{label:>10}:  A =", *(f"{advantage:6.1f}" for advantage in row))


# %% [markdown]
# ## The update rule
#
# The losses are lesson 3's. The actor makes each action a more likely in proportion to its
# advantage, and the critic moves towards its targets. H is the policy's entropy, which is largest
# when all actions are equally likely, and β (`ENTROPY_BETA`) is the bonus that we pay for it:
#
#     actor loss = −mean(log π(a | s) · A) − β · mean(H)          critic loss = mean((V(s) − y)²)
#
# Exploring matters here. Until some episode reaches the goal by luck, all actions look equally bad,
# and the advantages are only the critic's errors. An actor that settled on those would never swing.
#
# Next to PPO, there is no ratio and no clipping. Each batch gets one step, taken by the very
# weights that played it, so the ratio would be exactly 1. This is the plain policy gradient. It
# also means that each step of play is used once and thrown away, so A2C suits games that are cheap
# to play.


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


# %% shared="descend"
def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


# %% [markdown]
# ## The networks
#
# The actor gives one logit for each action, and the critic one value. They use tanh, as in lesson
# 5. The joints can spin at up to 28 radians a second, and tanh tames such inputs where ReLU passes
# them on. With ReLU, some seeds never learn to swing at all.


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
# As in lesson 9, workers play the actor in NumPy, and never load TensorFlow. If you edit
# `build_network`, edit `numpy_forward` to match: the lesson checks. The critic chooses no actions,
# so it never leaves the learner, which values a whole rollout in one call afterwards.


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


# %% shared="check_numpy_forward"
def check_numpy_forward(network: keras.Model) -> None:
    """Stop, if the workers would play another policy than the one that we train."""
    cure = "The workers play with numpy_forward. Edit it to match the network."
    require(_agrees(network, numpy_forward), cure)


# %% [markdown]
# ## A critic that cannot reach
#
# Left at that, A2C learns to swing, and then often forgets how. The cause is the size of the
# values. At −1 a step they go down to −100, while a new critic's answers are below 1. Adam moves
# each weight by about one learning rate in an update, so the last layer takes hundreds of updates
# to grow that large. The quickest way down is to drive every tanh unit to −1 or 1, and that is what
# happens. Such a unit is **saturated**: it gives the same answer in every state, and has no slope
# by which to learn better. The critic goes blind, and the actor follows its noise.
#
# So we keep a running mean and spread of the targets, with lesson 5's `Scaler`. The network learns
# numbers of about 1, and we translate its answers back:
#
#     the critic learns (y − mean) / spread          V(s) = mean + spread · critic(s)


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


# %% shared="value scaler"
class ValueScaler(Scaler):
    """The same statistics, of the critic's targets. Until it is shown some, it changes nothing."""

    def __init__(self) -> None:
        super().__init__(inputs=1)

    @property
    def spread(self) -> float:
        return float(self.variance[0]) ** 0.5 or 1.0  # it is 0 if nothing has been paid yet

    def shrink(self, values: np.ndarray) -> np.ndarray:
        return (values - float(self.mean[0])) / self.spread

    def restore(self, outputs: np.ndarray) -> np.ndarray:
        return float(self.mean[0]) + self.spread * outputs


# %% [markdown]
# Two new critics learn the same values, from −100 to −20, for as many updates as a run has. Count
# the saturated answers in each one's last hidden layer, and see what they do to its error.

# %%
if IN_NOTEBOOK:
    places = np.random.default_rng(0).standard_normal((256, 6), np.float32)
    worth, ruler = -60 + 40 * np.sin(2 * places[:, 0]), ValueScaler()
    for label in "raw", "scaled":
        keras.utils.set_random_seed(0)
        pupil = build_network(inputs=6, outputs=1)
        pupil.compile(keras.optimizers.Adam(CRITIC_LEARNING_RATE), "mse", steps_per_execution=100)
        lessons = tf.data.Dataset.from_tensors((places, ruler.shrink(worth))).repeat(400)
        pupil.fit(lessons, verbose=0, shuffle=False)
        hidden = keras.Sequential(pupil.layers[:-1])(places)
        error = np.mean(np.abs(ruler.restore(pupil(places)[:, 0]) - worth))
        print(f"{label:6}  saturated: {np.mean(np.abs(hidden) > 0.99):4.0%}   error: {error:.1f}")
        ruler.update(worth[:, None])  # only the second critic has the benefit of this

# %% [markdown]
# ## The learner
#
# Compare this with lesson 3's agent. There are no local copies, no pushing and pulling, and no
# lock, because only one process ever changes a weight. The two networks have an optimizer each, so
# that the critic can learn faster than the actor that depends on it. A3C's paper used RMSprop. We
# use Adam, as the other lessons do.
#
# `update` hands back the actor's new weights, since the next thing that happens to them is that
# they are sent to every worker.


# %%
class Agent:
    """The learner: an actor network, a critic, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        self.actor = self.policy = build_network(inputs, gym.spaces.flatdim(env.action_space))
        check_numpy_forward(self.actor)
        # A small last layer gives a first policy with no opinions.
        self.actor.layers[-1].set_weights([0.01 * w for w in self.actor.layers[-1].get_weights()])
        self.critic, self.value_scaler = build_network(inputs, 1), ValueScaler()
        self.actor_optimizer = keras.optimizers.Adam(ACTOR_LEARNING_RATE)
        self.actor_optimizer.build(self.actor.trainable_variables)
        self.critic_optimizer = keras.optimizers.Adam(CRITIC_LEARNING_RATE)
        self.critic_optimizer.build(self.critic.trainable_variables)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "actor": self.actor,
            "critic": self.critic,
            "actor_optimizer": self.actor_optimizer,
            "critic_optimizer": self.critic_optimizer,
            "value_scaler": self.value_scaler,
        }
        states = tf.TensorSpec((None, inputs))  # the batch grows and shrinks with the crew
        indices, numbers = tf.TensorSpec((None,), tf.int32), tf.TensorSpec((None,))
        self.ask_critic = tf.function(lambda s: self.critic(s)[:, 0], [states])
        self.learn = tf.function(self.update, [states, indices, numbers, numbers])

    def values(self, observations: Any) -> tf.Tensor:
        """Return V(s) as (batch,), in the environment's own units."""
        return self.value_scaler.restore(self.ask_critic(observations))

    def update(
        self, observations: tf.Tensor, actions: tf.Tensor, advantages: tf.Tensor, targets: tf.Tensor
    ) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """Take one step with each network. Return the actor's new weights, and the signals.

        `observations` is (batch, inputs), and the rest are (batch,). A and y come in as plain
        numbers, so no gradient can flow through them into the critic.
        """
        with tf.GradientTape() as tape:
            logits = self.actor(observations)
            entropy = mean_entropy(logits)
            actor_loss = policy_loss(logits, actions, advantages) - ENTROPY_BETA * entropy
        descend(self.actor_optimizer, self.actor, tape, actor_loss)
        with tf.GradientTape() as tape:
            critic_loss = value_loss(self.critic(observations)[:, 0], targets)
        descend(self.critic_optimizer, self.critic, tape, critic_loss)
        signals = {"policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy}
        return [tf.identity(w) for w in self.actor.trainable_variables], signals


# %% [markdown]
# ## The environment
#
# The agent sees the cosine and sine of both joints' angles and their rates of turn, and twists the
# knee one way, the other way, or not at all. The motor is too weak to lift the legs, so the only
# way up is to twist in time with the swing. The time limit is 500 steps. Random play seldom
# finishes within it, so at first nearly every episode scores −500.
#
# The wrappers are lesson 1's, so you may skip to the next heading.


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
# A rollout is 16 steps and an episode up to 500, so the environments must outlast the job. Sending
# them to and fro would be slow, and many simulators cannot be copied at all. So each `Player` stays
# on one worker, with its environments, and only weights and steps travel. Such a worker is
# **stateful**, and three things follow.
#
# - Each worker needs an executor to itself. A shared pool would hand a job to whoever was free, and
#   not to the holder of its episodes.
# - The worker must keep the scores. The learner sees only slices, so it is told each episode's
#   return and length when that episode ends.
# - If the worker dies, its unfinished episodes die with it. They never reach the curve, though
#   their earlier steps have been learned from. A replacement starts new episodes, from a new seed.
#
# One episode is thus played by up to thirty or so policies, a slice each. That does no harm:
# each update learns only from the slice that its own weights played.


# %%
class Player:
    """What lives on a worker: N_ENVS environments, and where each one's episode has got to."""

    envs: Any = None
    dismissed = False  # set from outside when the run ends, to cut short a job that is under way

    def begin(self, seed: int) -> None:
        """Start the games. Only a worker's first job does this, so later seeds go unused."""
        self.rng = np.random.default_rng(seed)
        self.envs = []
        for _ in range(N_ENVS):  # one at a time, so that if one fails, the others are still closed
            self.envs.append(make_env())
        seeds = self.rng.integers(2**31, 2**32, N_ENVS).tolist()  # evaluation has the small ones
        starts = [env.reset(seed=s)[0] for env, s in zip(self.envs, seeds, strict=True)]
        self.observations = np.stack(starts)
        self.returns, self.lengths = [0.0] * N_ENVS, [0] * N_ENVS

    def play(self, weights: list[np.ndarray], seed: int) -> tuple[list[np.ndarray], list[Any]]:
        """Return a rollout, and the return and length of each episode that ended in it.

        The rollout is s, a, r, s′, terminated and ended, each (ROLLOUT_STEPS, N_ENVS, ...).
        """
        if not self.envs:
            self.begin(seed)
        steps, episodes = [], []
        for _ in range(ROLLOUT_STEPS):
            observations = self.observations.copy()  # or the steps that we keep would change too
            logits = numpy_forward(weights, observations)  # one call serves all the games
            actions = (logits + self.rng.gumbel(size=logits.shape)).argmax(axis=1)  # as in lesson 3
            for i, env in enumerate(self.envs):
                require(not self.dismissed, "The run is over.")
                next_observation, reward, terminated, truncated, _ = env.step(actions[i])
                ended = terminated or truncated
                step = observations[i], actions[i], reward, next_observation, terminated, ended
                steps.append(step)
                # The step keeps the true s′. The new episode's first state is no outcome of it.
                self.observations[i] = env.reset()[0] if ended else next_observation
                self.returns[i] += float(reward)
                self.lengths[i] += 1
                if ended:
                    episodes.append((self.returns[i], self.lengths[i]))
                    self.returns[i], self.lengths[i] = 0.0, 0
        columns = [np.array(column, np.float32) for column in zip(*steps, strict=True)]
        return [c.reshape(ROLLOUT_STEPS, N_ENVS, *c.shape[1:]) for c in columns], episodes

    def close(self) -> None:
        for env in self.envs or []:
            env.close()


# %% [markdown]
# Here one player does three jobs, with an untrained actor. The line is one number of its first
# game's observation, with a colour for each job. Each rollout takes up exactly where the last left
# off.


# %%
if IN_NOTEBOOK:
    with make_env() as game:
        novice = Agent(game)
    with contextlib.closing(Player()) as player:
        jobs = [player.play(novice.actor.get_weights(), SEED) for _ in range(3)]
    plt.figure(figsize=(7, 2.5), layout="constrained")
    for number, job in enumerate(jobs):
        seen, landed = job[0][0], job[0][3]  # s and s′
        clock = number * ROLLOUT_STEPS + np.arange(ROLLOUT_STEPS + 1)
        plt.plot(clock, [*seen[:, 0, -1], landed[-1, 0, -1]], ".-", label=f"job {number + 1}")
    plt.gca().set(xlabel="step", ylabel="last number of s")
    plt.legend(loc="upper left", bbox_to_anchor=(1, 1))
    plt.show()


# %% [markdown]
# ## From rollouts to a batch
#
# The learner lays the workers' rollouts side by side, as if one worker had played all the games.
# Time must stay the first axis until the advantages are known, since they run backwards along it.
# After that, order means nothing, and we flatten time and games into one axis.
#
# We also standardise the advantages to mean 0 and spread 1, as in lesson 5. Here a young critic is
# too hopeful about every state, and would otherwise scold every action alike. It also lets one β
# suit rewards of any size.


# %%
def _batch_from(agent: Agent, rollouts: list[list[np.ndarray]]) -> list[np.ndarray]:
    """Return s, a, A and the scaled y, each with one row for every step of every game."""
    columns = [np.concatenate(column, axis=1) for column in zip(*rollouts, strict=True)]
    observations, actions, rewards, next_observations, terminated, ended = columns
    states = np.stack([observations, next_observations]).reshape(2 * rewards.size, -1)
    values, next_values = agent.values(states).numpy().reshape(2, *rewards.shape)  # in one call
    advantages, y = advantages_and_targets(rewards, values, next_values, terminated, ended)
    spread = advantages.std(dtype=float).item() + 1e-8  # all of them may be equal
    advantages = (advantages - advantages.mean()) / spread
    if SCALE_REWARDS:
        agent.value_scaler.update(y.reshape(-1, 1))
    y = agent.value_scaler.shrink(y)
    return [states[: rewards.size], actions.astype(np.int32).ravel(), advantages.ravel(), y.ravel()]


# %% [markdown]
# Take two of those rollouts as if they had come from two workers, and follow the shapes. Then make
# one update. The entropy is still at its largest: for three actions, log 3 = 1.099.


# %%
if IN_NOTEBOOK:
    pair = [rollout for rollout, _ in jobs[:2]]
    trial = _batch_from(novice, pair)
    print("From each worker, s is", pair[0][0].shape, "and r is", pair[0][2].shape)
    print("In the batch, s, a, A and y are", *(part.shape for part in trial))
    print({name: round(float(value), 3) for name, value in novice.learn(*trial)[1].items()})


# %% [markdown]
# ## The training loop
#
# Broadcast, wait for all, update. The `Crew` is lesson 9's: `idle` names the free workers, `submit`
# has one of them call `Player.play`, and `results` waits. Set that against A3C:
#
# |                        | A3C                             | A2C                            |
# |------------------------|---------------------------------|--------------------------------|
# | A worker sends         | gradients                       | steps                          |
# | A worker needs         | both networks, and TensorFlow   | the actor network, and NumPy   |
# | More workers give      | more updates, and staler ones   | larger batches, never stale    |
# | A slow worker          | holds up nobody                 | holds up everybody             |
# | The same seed repeats  | no                              | yes                            |
#
# A2C pays for a round trip of messages at every update, so a rollout should take much longer to
# play than to send. And since `TOTAL_STEPS` counts all workers' steps, twice the workers make half
# the updates. On a large cluster, raise `TOTAL_STEPS` or lower `N_ENVS`.
#
# If a worker is lost, we do not play its share again, as lesson 9 did: its games are gone. That
# update just has a smaller batch.


# %%
def train(agent: Agent, run: Run) -> None:
    """Alternate between one rollout from every worker and one update."""
    weights = [w.numpy() for w in agent.actor.trainable_variables]
    crew = run.crew()
    while run.keep_going():
        for name in crew.idle():
            crew.submit(name, weights, run.new_seed())
        results = crew.results(futures.ALL_COMPLETED)
        if not results:
            continue  # every one of them was lost
        for _, episodes in results:
            run.step += ROLLOUT_STEPS * N_ENVS
            for total, length in episodes:
                run.record_episode(total, length)

        new_weights, signals = agent.learn(*_batch_from(agent, [rollout for rollout, _ in results]))
        weights = [w.numpy() for w in new_weights]
        run.log(workers=len(results), **signals)


# %% [markdown]
# ## Evaluation
#
# As in lesson 1, greedy play takes the top logit. It happens on the learner's own machine, in fresh
# copies of the game, so the workers' episodes are not disturbed.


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


# %% shared="crew settings"
import importlib.util


def _check_crew_settings() -> None:
    require_between(1, 256, "N_WORKERS")
    require_between(1, 10**6, "PATIENCE_SECONDS")
    has_dask = importlib.util.find_spec("distributed")
    require(has_dask or not SCHEDULER, "A cluster needs Dask: pip install distributed")
    layer, processes = 4 * HIDDEN_UNITS**2, 0 if SCHEDULER or IN_NOTEBOOK else N_WORKERS
    size = 20 * layer + processes * (3 * layer + 50_000_000)  # copies of the weights, and a Python
    require_memory(size, "Lower --n-workers or --hidden-units.")


# %%
# What is particular to this lesson.
LESSON = "a2c_acrobot"
agent: Agent
run: Run


def check_settings() -> None:
    """Refuse values that make no sense."""
    _check_common_settings(constants())
    require_between(0, 1, "GAE_LAMBDA")
    require_between(1e-9, 1, "ACTOR_LEARNING_RATE", "CRITIC_LEARNING_RATE")
    require_between(0, 1_000, "ENTROPY_BETA")
    require_between(1, 10_000, "HIDDEN_UNITS", "N_ENVS", "ROLLOUT_STEPS")
    _check_crew_settings()


def _check_memory(inputs: int, env_spec: Any) -> None:
    """Refuse a batch that cannot fit. Each number takes 4 bytes, and we allow for 8 copies."""
    steps = ROLLOUT_STEPS * N_ENVS * (1 if SCHEDULER else N_WORKERS)
    cure = "Lower --rollout-steps, --n-envs or --hidden-units."
    require_memory(32 * (inputs + HIDDEN_UNITS) * steps, cure)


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


# %% [markdown] shared="about the crew"
# ### The crew
#
# The rest of the housekeeping is the same in lessons 9 to 11. It finds a home for each `Player`: a
# thread, a local process, or a Dask worker. Each kind can list its workers' `names`, `hire` one,
# which gives a function that submits jobs to it, and `dismiss` one, which closes its environments.


# %% shared="thread workers"
# Workers in a notebook. A new process would have to read the lesson, and cells are not a file.
class _Desk:
    """A `Player` with a thread of its own. Some simulators obey only the thread that made them."""

    def __init__(self, player: Player) -> None:
        self.player, self.thread = player, futures.ThreadPoolExecutor(1)

    def submit(self, *job: Any) -> futures.Future[Any]:
        return self.thread.submit(self.player.play, *job)

    def dismiss(self) -> futures.Future[Any]:
        self.player.dismissed = True  # a job that is under way gives up at its next step
        return self.thread.submit(self.player.close)


class _ThreadWorkers:
    """N_WORKERS threads of this process."""

    def __init__(self, cleanup: contextlib.ExitStack[Any]) -> None:
        self.desks: dict[str, _Desk] = {}

    def names(self) -> list[str]:
        return [f"{i:03}" for i in range(N_WORKERS)]

    def hire(self, name: str) -> Callable[..., futures.Future[Any]]:
        self.desks[name] = _Desk(Player())
        return self.desks[name].submit

    def dismiss(self, name: str) -> futures.Future[Any]:
        return self.desks.pop(name).dismiss()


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


# %% shared="local workers"
# Workers for a script. Each is a new Python that reads this file afresh, without our flags.
def become_worker(settings: dict[str, Any], lifeline: Any) -> None:
    """Prepare a new local process. The learner closes `lifeline` when the run is over."""
    _settle_as_child()
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "-1")  # no GPU, unless you have named one
    globals().update(settings, player=Player())
    player = globals()["player"]

    def await_dismissal() -> None:
        multiprocessing.connection.wait([lifeline])
        player.dismissed = True

    def leave(*_: Any) -> None:
        try:
            player.close()
        finally:
            os._exit(0)

    threading.Thread(target=await_dismissal, daemon=True).start()
    signal.signal(signal.SIGTERM, leave)


def play_here(*job: Any) -> Any:
    return globals()["player"].play(*job)


def _close_here() -> None:
    globals()["player"].close()


class LocalWorkers:
    """N_WORKERS processes on this machine. One that dies is replaced."""

    def __init__(self, cleanup: contextlib.ExitStack[Any]) -> None:
        self.spawn = multiprocessing.get_context("spawn")  # a forked TensorFlow would hang
        self.lifeline, self.our_end = self.spawn.Pipe(duplex=False)
        self.cleanup, self.executors = cleanup, dict[str, futures.Executor]()
        cleanup.callback(self.our_end.close)
        # After a second Ctrl-C Python tidies up our queues, and need not warn that it has.
        os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")

    def names(self) -> list[str]:
        return [f"{i:03}" for i in range(N_WORKERS)]

    def hire(self, name: str) -> Callable[..., futures.Future[Any]]:
        others, setup = set(multiprocessing.active_children()), (constants(), self.lifeline)
        with contextlib.ExitStack() as restore:  # so that it is deaf to these while it starts up
            for word in {"SIGINT", "SIGHUP"} & set(dir(signal)):
                number = getattr(signal, word)
                restore.callback(signal.signal, number, signal.signal(number, signal.SIG_IGN))
            executor = futures.ProcessPoolExecutor(1, self.spawn, become_worker, setup)
            self.cleanup.enter_context(executor).submit(int)  # any job starts the process
        for process in set(multiprocessing.active_children()) - others:
            self.cleanup.callback(process.kill)  # by then it has closed its environments, or hung
        self.executors[name] = executor
        return lambda *job: executor.submit(play_here, *job)

    def dismiss(self, name: str) -> futures.Future[Any]:
        self.our_end.close()
        return self.executors[name].submit(_close_here)


# %% shared="on a dask worker"
# A Dask worker has never seen this file. It is sent the code that it needs, and your own modules.
import tempfile


def own_modules() -> dict[str, bytes]:
    """Return the source of each module or package that came from the current folder."""
    here, files = Path.cwd(), []
    for name, module in list(sys.modules.items()):
        origin = Path(vars(module).get("__file__") or "") if module else None
        if origin == here / f"{name}.py":
            files.append(here / f"{name}.py")
        elif origin == here / name / "__init__.py":
            files += (here / name).rglob("*.py")
    return {file.relative_to(here).as_posix(): file.read_bytes() for file in files}


def settle_in(modules: dict[str, bytes], player: Player) -> Player:
    """Run on a Dask worker: put the reader's modules in place of any from an earlier run."""
    from distributed import get_worker

    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # in case the environment uses it
    folder = Path(tempfile.mkdtemp(dir=get_worker().local_directory))
    for path, source in modules.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(source)
    sys.path.insert(0, str(folder))
    tops = {path.split("/")[0].removesuffix(".py") for path in modules}
    for name in [name for name in sys.modules if name.split(".")[0] in tops]:
        del sys.modules[name]
    return player


class _Ticket:
    """Stands for a `Player` in Dask's store of results.

    Short of memory, Dask pickles what it stores to disk, and many simulators do not survive that.
    So the player is kept beside the store, for as long as the result `lifeline-TOKEN` is in it.
    Dask drops that when we release it, hang up or die.
    """

    def __init__(self, modules: dict[str, bytes], player: Player, token: str) -> None:
        from distributed import get_worker

        self.token, store, desks = token, get_worker().data, self.desks()
        desks[token] = _Desk(settle_in(modules, player))

        def await_dismissal() -> None:
            while f"lifeline-{token}" in store:
                time.sleep(0.1)
            futures.wait([desks[token].dismiss()])
            del desks[token]

        threading.Thread(target=await_dismissal, daemon=True).start()

    def desks(self) -> dict[str, _Desk]:
        from distributed import get_worker

        return vars(get_worker()).setdefault("annotated_rl_desks", {})

    def play(self, *job: Any) -> Any:
        return self.desks()[self.token].submit(*job).result()

    def await_closing(self) -> None:
        while self.token in self.desks():
            time.sleep(0.02)


# %% shared="dask workers"
import functools
import logging
import operator
import pickle


class DaskWorkers:
    """Whichever workers a Dask scheduler has."""

    def __init__(self, cleanup: contextlib.ExitStack[Any]) -> None:
        import cloudpickle
        from distributed import Client

        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # we report its errors
        cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the code, not just its name
        self.parcel = cloudpickle.dumps(functools.partial(_Ticket, own_modules(), Player()))
        self.hired: dict[str, tuple[Any, Any, Any]] = {}  # each one's lifeline, ticket and executor
        self.client = Client(SCHEDULER, timeout=PATIENCE_SECONDS, set_as_default=False)
        cleanup.enter_context(contextlib.suppress(TimeoutError))  # it may be past hearing us go
        cleanup.callback(self.client.close, timeout=5)

    def names(self) -> list[str]:
        scheduler = self.client.scheduler
        return sorted(self.client.sync(scheduler.ncores, callback_timeout=PATIENCE_SECONDS))

    def hire(self, name: str) -> Callable[..., futures.Future[Any]]:
        there: dict[str, Any] = {"workers": [name], "pure": False}  # equal calls are not one job
        token = os.urandom(16).hex()
        lifeline = self.client.submit(str, token, key=f"lifeline-{token}", **there)
        unpacked = self.client.submit(pickle.loads, self.parcel, **there)
        ticket = self.client.submit(operator.call, unpacked, lifeline, **there)
        executor = self.client.get_executor(**there)
        self.hired[name] = lifeline, ticket, executor
        return lambda *job: executor.submit(operator.methodcaller("play", *job), ticket)

    def dismiss(self, name: str) -> futures.Future[Any]:
        lifeline, ticket, executor = self.hired.pop(name)
        lifeline.release()
        return executor.submit(operator.methodcaller("await_closing"), ticket)


# %% shared="crew"
# Keep a crew of whichever kind at work, while its members come and go.
class _Roll:
    """Who the workers are."""

    def __init__(self, run: _Training, cleanup: contextlib.ExitStack[Any]) -> None:
        self.run, self.cleanup = run, cleanup.enter_context(contextlib.ExitStack())
        self.source: Any = None
        self.workers: dict[str, Callable[..., futures.Future[Any]]] = {}
        self.jobs: dict[str, futures.Future[Any]] = {}
        self.next_roll_call, self.losses, self.given_up = 0.0, 0, False
        cleanup.callback(self._dismiss)

    def give_up(self, why: str) -> None:
        self.given_up = True
        self.run.save()
        again = f"To go on, add --run-dir {shlex.quote(str(self.run.folder))}"
        raise Stop(f"{why}\nSaved at step {self.run.step}. {again}", 1)

    def _names(self) -> list[str]:
        local = _ThreadWorkers if IN_NOTEBOOK else LocalWorkers
        self.run.evaluating = bool(SCHEDULER)  # as then, a signal need not wait for us to finish
        try:
            self.source = self.source or (DaskWorkers if SCHEDULER else local)(self.cleanup)
            return self.source.names()
        finally:
            self.run.evaluating = False

    def roll_call(self) -> None:
        """Twice a second, hire the workers that are new and forget those that have gone."""
        if self.run.interrupted:
            raise _Leave  # out of any wait, and out of `train`
        if time.monotonic() < self.next_roll_call:
            return
        try:
            names = self._names()
            self.workers = {
                name: self.workers.get(name) or self.source.hire(name) for name in names
            }
        except Exception as error:  # Dask has many ways to say this
            why = "Cannot start the workers."
            if SCHEDULER and not isinstance(error, pickle.PicklingError):
                why = f"Cannot reach the scheduler at {SCHEDULER}."
                why += " Check the address and certificates."
            self.give_up(f"{why}\n{error!r}")
        for name in set(self.jobs) - set(names):
            self.lose(name)
        self.next_roll_call = time.monotonic() + 0.5

    def lose(self, name: str) -> None:
        self.workers.pop(name, None)
        self.jobs.pop(name).cancel()
        self.next_roll_call, self.losses = 0.0, self.losses + 1

    def _dismiss(self) -> None:
        """Have every worker close its environments. One that hangs is not waited for for ever."""
        closings, began = [], time.monotonic()
        for name in self.workers:
            with contextlib.suppress(Exception):  # it has died, or the scheduler has
                closings.append(self.source.dismiss(name))
        while futures.wait(closings, 0.1).not_done:
            hurry = self.run.interrupted or self.given_up
            if time.monotonic() > began + (3 if hurry else PATIENCE_SECONDS):
                break


class Crew(_Roll):
    """The workers, wherever they are, and the jobs that they are on."""

    def idle(self) -> list[str]:
        deadline = time.monotonic() + PATIENCE_SECONDS
        self.roll_call()
        while not self.workers:
            if time.monotonic() > deadline:
                cure = f"dask worker {SCHEDULER} --nworkers auto"
                self.give_up(f"No workers for {PATIENCE_SECONDS:g} s. Start some with: {cure}")
            time.sleep(0.1)
            self.roll_call()
        if self.losses > 3 * len(self.workers) + 3:  # in a row, with no result between
            self.give_up("The workers keep dying. Does the environment crash, or fill the memory?")
        return [name for name in self.workers if name not in self.jobs]

    def submit(self, name: str, *job: Any) -> None:
        try:
            self.jobs[name] = self.workers[name](*job)
        except Exception:  # it died while idle, or the scheduler did: the roll call will tell
            self.jobs[name] = futures.Future()
            self.lose(name)

    def results(self, wait_for: str) -> list[Any]:
        """`wait_for` is futures.FIRST_COMPLETED or futures.ALL_COMPLETED."""
        results: dict[str, Any] = {}
        while self.jobs and not (results and wait_for == futures.FIRST_COMPLETED):
            futures.wait(self.jobs.values(), 0.5, futures.FIRST_COMPLETED)
            for name, job in [(name, job) for name, job in self.jobs.items() if job.done()]:
                if job.cancelled() or isinstance(job.exception(), futures.BrokenExecutor):
                    self.lose(name)
                else:
                    results[name] = self.jobs.pop(name).result()  # raises the environment's error
                    self.losses = 0
            self.roll_call()
        return [results[name] for name in sorted(results)]


# %% shared="predates"
def _predates(constant: str, run_dir: str, lesson: str) -> bool:
    """Say whether a folder holds a run that began before the lesson had this constant."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # `Run` reports damage
        old = json.loads(Path(run_dir, "settings.json").expanduser().read_text("utf-8"))
        return bool(run_dir) and old["lesson"] == lesson and constant not in old["constants"]
    return False


# %%
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
MAY_CHANGE_ON_RESUME |= {"N_WORKERS", "SCHEDULER", "PATIENCE_SECONDS"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        _check_memory(policy.input_shape[1], env_spec)
        scales = ("rewards",) if SCALE_REWARDS else ()
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME, scales)
        super().__init__(policy, saved, env_spec, about)
        if _predates("SCALE_REWARDS", RUN_DIR, LESSON) and "value_scaler" in saved:
            # Its critic answers in raw units. After so many samples, no more can move the scale.
            self.saved.pop("value_scaler").count[...] = 2**62
            del self.settings["constants"]["SCALE_REWARDS"]

    def crew(self) -> Crew:
        """Return a crew. It is dismissed after the last save, so it cannot hold that up."""
        return Crew(self, self.cleanup)


# %% [markdown]
# ## Run it
#
# The curve begins late, because the first episodes run to the time limit side by side. The early
# evaluations may stay at −500 while it climbs. Greedy play can hold one twist for ever and just
# hang there, where sampled play jiggles itself into a swing. In TensorBoard, `workers` counts the
# workers behind each update.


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
# In a notebook, `agent` and `run` are still there after training. Ask the actor what it does at the
# bottom of a swing, with the legs straight. Its three actions twist the knee by −1, 0 and +1. A new
# actor gave each a third. A trained one reverses its twist with the swing: it has learned to pump.

# %%
if IN_NOTEBOOK and ENV_ID == "Acrobot-v1":
    for turn in -2, 2:
        swinging = np.array([[1, 0, 1, 0, turn, 0]], np.float32)
        chances = tf.nn.softmax(agent.actor(swinging))[0].numpy()
        print(f"swinging at {turn:+} radians a second: π =", chances.round(2))

# %% [markdown]
# ## Try this
#
# CartPole shows these sooner. Start with:
#
#     python a2c_acrobot.py --env-id CartPole-v1 --total-steps 40000
#
# 1. `--n-workers 1`. No clear change. Half the batch makes each update noisier, and there are twice
#    as many. More workers save time, not steps.
# 2. `--rollout-steps 128`. An eighth of the messages, and an eighth of the updates: about twenty in
#    all. The run ends before much is learned. PPO gets away with long rollouts only because it
#    reuses them.
# 3. `--entropy-beta 1`. The bonus for staying undecided now rivals the standardised advantages, and
#    play stays close to random.
