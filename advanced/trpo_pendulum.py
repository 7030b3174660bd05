# %% [markdown]
"""
# Lesson 9. TRPO: one careful step, from many machines

PPO (lesson 5) takes many small steps, and discourages them from straying. Its forerunner, trust
region policy optimisation, takes a single step for each batch: the best one that stays within a
set distance of the old policy. It checks the distance, and if in doubt, it does not move.

One step for a large batch means that most of the time goes on playing, and playing is easy to share
out. So this is also the first of three lessons on using many machines. Its pattern is the
**parameter server**: one process, the **learner**, holds the weights, and workers that hold nothing
do the playing.

Paper: Schulman et al., "Trust region policy optimization" (2015). It has no critic. Ours is from
their next paper, "High-dimensional continuous control using generalized advantage estimation".

    python trpo_pendulum.py                                   # workers are local processes
    python trpo_pendulum.py --scheduler tcp://127.0.0.1:8786  # or a cluster: see docs/cluster.md

You should see the return climb from about -1,200 to about -200 in about a minute, with a few dips.
In a notebook the local workers are threads, since a new process cannot read a notebook's cells. The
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
import math
from concurrent import futures

# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "Pendulum-v1"  # any id with Discrete or bounded Box actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run, with any number of workers
TOTAL_STEPS: int = 80_000  # train for at least this many environment steps

GAMMA: float = 0.95  # the discount; raise it to look further ahead, at the price of more noise
GAE_LAMBDA: float = 0.9  # 0 trusts the critic after one step; 1 gives plain n-step targets
HIDDEN_UNITS: int = 64  # the width of the networks; wider can learn more, and runs slower
EPISODES_PER_UPDATE: int = 8  # episodes in a batch; more is steadier, and employs more workers
MAX_KL: float = 0.02  # the size of the trust region; larger is bolder
CG_ITERATIONS: int = 10  # rounds of conjugate gradients; 1 gives the plain gradient's direction
DAMPING: float = 0.1  # added to the curvature; more is safer, and nearer the plain gradient
BACKTRACKS: int = 10  # step lengths that the line search tries; more gives up less often
CRITIC_LEARNING_RATE: float = 0.003  # the critic's step size; too high, and values never settle
CRITIC_UPDATES: int = 100  # the critic's updates on each batch; more keeps it current
BATCH_SIZE: int = 128  # steps drawn from the batch for one update of the critic; more is steadier

N_WORKERS: int = 2  # local worker processes; more is faster, up to one for each core
SCHEDULER: str = ""  # a Dask scheduler's address; all its workers then play, and no local ones
PATIENCE_SECONDS: float = 60.0  # how long to wait with no scheduler or no workers before stopping

EVAL_EVERY: int = 10_000  # steps between evaluations
EVAL_EPISODES: int = 10  # episodes in an evaluation; more picks more surely, 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 100  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## Why a learning rate is the wrong ruler
#
# A learning rate says how far the *weights* move. What we care about is how far the *policy* moves,
# and the one is a poor guide to the other. Take a Gaussian policy, and shift its mean by 0.1. With
# a spread of 1, you could hardly tell the new actions from the old. With a spread of 0.01, they
# have nothing in common. So a rate that is timid early in a run can be reckless late in it.
#
# In supervised learning a reckless step is soon mended, because the data stay as they were. Here
# the policy gathers its own data. A bad step gives a bad policy, which plays a batch with nothing
# good in it to learn from. It may never find its way back.
#
# ## The best step within a trust region
#
# Lesson 5 gave us two measures of a new policy π against π_old, the one that played the batch. With
# A for the advantage of action a in state s, and ρ (rho) for how much more likely a has become:
#
#     ρ = π(a | s) / π_old(a | s)          gain = mean(ρ · A)
#     KL = mean of (log π_old(a | s) − log π(a | s)),  for a drawn from π_old
#
# KL is 0 if the two policies are the same, and grows as their actions become easier to tell apart,
# whatever the weights did. It is the ruler that we were missing.
#
# The gain predicts how much better π is. But it takes the mean over the states that π_old visited,
# and π will visit others. The paper proves that the error is at most a constant times the largest
# KL in any state. That bound is too cautious to use as it stands, so TRPO keeps only its moral:
# believe the gain while the mean KL is small. Call the policies within a KL of `MAX_KL` the **trust
# region**. We want the change x to the actor's weights that gains the most, and stays inside it.
#
# Think of all the weights as one long vector, and of x as another. For a small x the gain is nearly
# a straight line, with the policy gradient g as its slope. KL is 0 at x = 0 and positive all
# around, so it has no slope there, and is nearly a bowl:
#
#     gain ≈ g·x          KL ≈ ½ · x·F x
#
# Between two vectors, "·" is the dot product: multiply them entry by entry, and add up.
#
# F, the **Fisher matrix**, holds KL's second derivatives: the bowl's **curvature**. It is steep
# along weights that change the policy a lot, and flat along those that hardly matter. At the best
# point on the bowl's rim, gain and KL rise in the same direction, or we could slide along the rim
# and gain for free. Gain rises along g, and KL along F x. So F x must point along g. The solution
# of F x = g is called the **natural gradient**. It is the plain gradient, shrunk along the touchy
# weights and stretched along the dull ones.
#
# ## Solving F x = g without F
#
# Even our small actor has 4,500 weights, so F has 20 million entries. We never build it. The method
# of **conjugate gradients** needs only a function that multiplies F by a vector.
#
# The method starts from x = 0 and keeps the **residual**, g − F x, which is what is still wrong.
# Each round moves x just the right distance along one direction. The next direction is the
# residual, bent so as not to undo the earlier moves. With n unknowns it is exact after n rounds,
# but most of the good is done in the first few, so we stop at `CG_ITERATIONS`.


# %% exercise="conjugate_gradients"
def conjugate_gradients(times_fisher: Callable[[np.ndarray], Any], g: np.ndarray) -> np.ndarray:
    """Return an x for which F x is close to g. Every vector is (weights,)."""
    x, residual, direction = np.zeros_like(g), g, g  # so the first move is along the plain gradient
    for _ in range(CG_ITERATIONS):
        product, wrong = times_fisher(direction), residual @ residual
        if not (wrong > 1e-10 * (g @ g) and direction @ product > 0):
            break  # solved, or no bowl to descend
        distance = wrong / (direction @ product)  # the steeper the bowl, the shorter the move
        x, residual = x + distance * direction, residual - distance * product
        direction = residual + (residual @ residual) / wrong * direction
    return x


# %% [markdown]
# Here is a toy policy with two weights, small enough to write F down. The gradient favours both
# alike, but the second changes the policy far more. So x moves the first sixteen times as far, and
# F x gives g back.


# %%
if IN_NOTEBOOK:
    toy_fisher, toy_g = np.diag([1.0, 16.0]), np.array([1.0, 1.0])
    toy_x = conjugate_gradients(toy_fisher.dot, toy_g)
    print(f"x = {toy_x}    F x = {toy_fisher @ toy_x}    g = {toy_g}")


# %% [markdown]
# ## Out to the rim
#
# That gives a direction, and the trust region gives the length. Stretching x by a factor c
# multiplies its KL by c². Set ½ · c² · x·F x equal to `MAX_KL`, and solve for c:
#
#     step = x · √(2 · MAX_KL / (x·F x))
#
# There is no learning rate. Make g ten times as large, and the step is the same.


# %% exercise="natural_step"
def natural_step(times_fisher: Callable[[np.ndarray], Any], g: np.ndarray) -> np.ndarray | None:
    """Return the step to the trust region's rim, or None if the curvature makes no sense."""
    x = conjugate_gradients(times_fisher, g)
    curvature = float(x @ times_fisher(x))
    return x * math.sqrt(2 * MAX_KL / curvature) if 1e-30 < curvature < math.inf else None


# %% [markdown]
# The toy's trust region is a flat ellipse, and the grey lines join points of equal gain. The plain
# gradient crosses them squarely, but soon meets the rim. The natural step runs along the weight
# that is cheap to change, and gains about twice as much for the same KL.


# %%
if IN_NOTEBOOK:
    plain = toy_g * np.sqrt(2 * MAX_KL / (toy_g @ toy_fisher @ toy_g))
    natural: Any = natural_step(toy_fisher.dot, toy_g)
    across, up = np.sqrt(2 * MAX_KL) * np.mgrid[-1.2:1.2:200j, -0.5:0.5:200j]
    plt.figure(figsize=(7, 3.5), layout="constrained")
    plt.contour(across, up, across + up, 12, colors="0.85", linestyles="solid")
    plt.contour(across, up, (across**2 + 16 * up**2) / 2, [MAX_KL], colors="black")
    for label, tip in ("plain", plain), ("natural", natural):
        plt.plot([0, tip[0]], [0, tip[1]], lw=3, label=f"{label}: gain {toy_g @ tip:.3f}")
    plt.gca().set(xlabel="change to weight 1", ylabel="change to weight 2", aspect="equal")
    plt.legend(loc="lower left")
    plt.show()


# %% [markdown]
# ## The actor and the critic
#
# Now for a real policy. The networks are lesson 2's, and the two kinds of policy are lesson 5's.
# For discrete actions the actor gives logits. For continuous ones it gives the mean m of a
# Gaussian, whose spread σ is one more weight, the same in every state. TRPO needs two things of
# either kind: `log_probability` for the gain, and the exact `kl` between two policies for the bowl.
# Both take one row of parameters for each state, and return (batch,).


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


# %% shared="distributions"
class Categorical:
    """A choice among a few actions. Its parameters are logits."""

    def sample(self, logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)  # lesson 3's way to draw

    def log_probability(self, logits: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.nn.log_softmax(logits), tf.cast(actions, tf.int32), batch_dims=1)

    def entropy(self, logits: tf.Tensor) -> tf.Tensor:
        return -tf.reduce_sum(tf.nn.softmax(logits) * tf.nn.log_softmax(logits), axis=1)

    def kl(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        gaps = tf.nn.log_softmax(old) - tf.nn.log_softmax(new)
        return tf.reduce_sum(tf.nn.softmax(old) * gaps, axis=1)


class Gaussian:
    """A bell curve for each part of the action. Its parameters are all m, then all log σ."""

    def sample(self, parameters: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, log_spread = np.hsplit(parameters, 2)
        return mean + np.exp(log_spread) * rng.standard_normal(mean.shape)

    def log_probability(self, parameters: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        mean, log_spread = tf.split(parameters, 2, axis=1)
        z = (actions - mean) / tf.exp(log_spread)
        return tf.reduce_sum(-0.5 * z**2 - log_spread - 0.5 * math.log(2 * math.pi), axis=1)

    def entropy(self, parameters: tf.Tensor) -> tf.Tensor:
        _, log_spread = tf.split(parameters, 2, axis=1)
        return tf.reduce_sum(log_spread + 0.5 * math.log(2 * math.pi * math.e), axis=1)

    def kl(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        old_mean, old_log_spread = tf.split(old, 2, axis=1)
        mean, log_spread = tf.split(new, 2, axis=1)
        misfit = (tf.exp(2 * old_log_spread) + (old_mean - mean) ** 2) / tf.exp(2 * log_spread)
        return tf.reduce_sum(log_spread - old_log_spread + (misfit - 1) / 2, axis=1)


# %% [markdown]
# As in lesson 4, the agent thinks in actions from −1 to 1. The policy that we test and save takes
# the Gaussian's mean, and stretches it to the environment's own range.


# %% shared="action range"
def action_range(env: gym.Env[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the radius of each action's range."""
    assert isinstance(env.action_space, gym.spaces.Box)
    low, high = env.action_space.low.astype(float), env.action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


# %%
def build_policy(actor: keras.Model, env: gym.Env[Any, Any]) -> keras.Model:
    """Return the greedy policy: from observations to logits, or to real actions."""
    if isinstance(env.action_space, gym.spaces.Discrete):
        return actor
    x = keras.Input(actor.input_shape[1:])
    centre, radius = action_range(env)
    stretch = keras.layers.Rescaling(radius.tolist(), offset=centre.tolist())
    return keras.Model(x, stretch(keras.ops.clip(actor(x), -1, 1)))


# %% [markdown]
# ## Advantages
#
# The gain needs an A for every step, and GAE (lesson 3) supplies it from the critic's values V.
# With r for the reward, s′ for the next state, and δ (delta) for one step's surprise:
#
#     δₜ = rₜ + γ·(1 − terminated)·V(s′ₜ) − V(sₜ)          Aₜ = δₜ + γλ·(1 − ended)·Aₜ₊₁
#
# A batch is a row of whole episodes, and `ended` marks the joins. The pendulum only ever runs out
# of time, so `terminated` is always 0, and the critic vouches for what would have followed.
#
# The critic needs no trust region. It chooses no actions, so a bad step of its own spoils no data.
# It is fitted to y = A + V(s) by plain gradient descent.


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
# ## Playing without TensorFlow
#
# Workers play with lesson 2's NumPy copy of the actor, and never load TensorFlow. That saves each
# of them several seconds and most of a gigabyte, but leaves them nothing to fall back on. So if you
# edit `build_network`, edit `numpy_forward` to match. The lesson checks that you have.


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


# %% shared="check_numpy_forward"
def check_numpy_forward(network: keras.Model) -> None:
    """Stop, if the workers would play another policy than the one that we train."""
    cure = "The workers play with numpy_forward. Edit it to match the network."
    require(_agrees(network, numpy_forward), cure)


# %% [markdown]
# ## The agent: trust, but verify
#
# Two pieces are still missing. The first is the product of F with a vector v. F is the gradient of
# KL's gradient, ∇KL, and v does not depend on the weights, so we may move it inside:
#
#     F v = the gradient of (∇KL · v)
#
# ∇KL·v is a single number, so this costs just two passes of backpropagation, one through the other.
# We add `DAMPING`·v to each product. F is only estimated from one batch, and without damping a
# direction that happens to look flat in it would get a huge step.
#
# The second is a safety net. The line and the bowl are both approximations, so the step may
# overshoot. A **line search** tries it, and measures the true gain and the true KL on the batch. If
# the gain has not risen, or KL is over the bound, it tries one 0.7 times as long. If none passes,
# the weights stay as they were. So `update_actor` goes:
#
# 1. `gradient`: note where the weights are, and find g.
# 2. `natural_step`: solve F x = g, with one call of `times_fisher` a round, and stretch x to the
#    rim.
# 3. `move`: try the step, and shorter ones, until one passes. Failing that, move back.
#
# A `batch` is a list of four arrays with a row for each step: s, a, the parameters of π_old, and A.
# The algebra wants the weights as one vector, so `flatten` joins them and `move` splits them again.


# %% shared="flatten"
def flatten(tensors: list[tf.Tensor]) -> tf.Tensor:
    """Lay weights, or their gradients, end to end."""
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)


# %%
class Agent:
    """An actor, a critic, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        outputs = gym.spaces.flatdim(env.action_space)
        self.continuous = isinstance(env.action_space, gym.spaces.Box)
        self.distribution = Gaussian() if self.continuous else Categorical()
        self.actor, self.critic = build_network(inputs, outputs), build_network(inputs, 1)
        check_numpy_forward(self.actor)
        # A small last layer gives a first policy with no opinions.
        self.actor.layers[-1].set_weights([0.01 * w for w in self.actor.layers[-1].get_weights()])
        self.policy = build_policy(self.actor, env)
        self.extras = keras.layers.Layer()  # a layer that holds one weight and does nothing
        self.log_spread = self.extras.add_weight((outputs,), "zeros", trainable=self.continuous)
        self.trained = self.actor.trainable_variables + self.extras.trainable_variables
        self.critic_optimizer = keras.optimizers.Adam(CRITIC_LEARNING_RATE)
        self.critic_optimizer.build(self.critic.trainable_variables)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "actor": self.actor,
            "extras": self.extras,
            "critic": self.critic,
            "critic_optimizer": self.critic_optimizer,
        }
        # Batches differ in length. A size of None lets one traced graph serve them all.
        states, vector = tf.TensorSpec((None, inputs)), tf.TensorSpec((None,))
        rows = tf.TensorSpec((None, None))
        batch = [states, rows if self.continuous else vector, rows, vector]  # s, a, π_old, A
        self.values = tf.function(lambda s: self.critic(s)[:, 0], [states])
        self.compiled_gradient = tf.function(self.gradient, [batch])
        self.compiled_fisher = tf.function(self.times_fisher, [batch, vector])
        self.compiled_move = tf.function(self.move, [batch, vector])
        self.compiled_fit = tf.function(self.fit_critic, jit_compile=True)

    def gain_and_kl(self, batch: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """Compare the policy as it is now with the one that played."""
        observations, actions, old, advantages = batch
        new, log_pi = self.actor(observations), self.distribution.log_probability
        if self.continuous:  # give every row its log σ
            new = tf.concat([new, tf.zeros_like(new) + self.log_spread], axis=1)
        ratios = tf.exp(log_pi(new, actions) - log_pi(old, actions))
        return tf.reduce_mean(ratios * advantages), tf.reduce_mean(self.distribution.kl(old, new))

    def gradient(self, batch: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Return the weights, the gain and g."""
        with tf.GradientTape() as tape:
            gain, _ = self.gain_and_kl(batch)
        return flatten(self.trained), gain, flatten(tape.gradient(gain, self.trained))

    def times_fisher(self, batch: list[tf.Tensor], v: tf.Tensor) -> tf.Tensor:
        """Return F v, damped. The outer tape records the inner one's backpropagation."""
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                _, kl = self.gain_and_kl(batch)
            slope_along_v = tf.reduce_sum(flatten(inner.gradient(kl, self.trained)) * v)
        return flatten(outer.gradient(slope_along_v, self.trained)) + DAMPING * v

    def move(self, batch: list[tf.Tensor], flat: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Take all the actor's weights from one long vector, and return the gain and KL there."""
        pieces = tf.split(flat, [math.prod(w.shape) for w in self.trained])
        for weight, piece in zip(self.trained, pieces, strict=True):
            weight.assign(tf.reshape(piece, weight.shape))
        return self.gain_and_kl(batch)

    def update_actor(self, batch: list[np.ndarray]) -> dict[str, Any]:
        """Take one step within the trust region, or none."""
        start, old_gain, g = (x.numpy() for x in self.compiled_gradient(batch))
        step = natural_step(lambda v: self.compiled_fisher(batch, v).numpy(), g)
        if step is not None:
            for attempt in range(BACKTRACKS):
                gain, kl = map(float, self.compiled_move(batch, start + 0.7**attempt * step))
                if old_gain < gain < math.inf and kl <= MAX_KL:  # a NaN fails every comparison
                    return {"accepted": 1, "kl": kl, "step_length": 0.7**attempt}
            self.compiled_move(batch, start)
        return {"accepted": 0}

    def fit_critic(self, observations: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Run a burst of plain regression. Both arrays are (CRITIC_UPDATES, BATCH_SIZE, ...)."""
        loss = tf.constant(0.0)
        for i in tf.range(CRITIC_UPDATES):
            with tf.GradientTape() as tape:
                loss = value_loss(self.critic(observations[i])[:, 0], targets[i])
            descend(self.critic_optimizer, self.critic, tape, loss)
        return loss


# %% [markdown]
# ## The environment
#
# The agent needs a game to play. It is lesson 4's pendulum: the observation is the cosine and sine
# of its angle and its rate of turn, the action is a torque, and each of the 200 steps costs more
# the further it is from upright. The wrappers are the earlier lessons', and you may skip to
# `make_env`, which takes both kinds of action.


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
def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, plain actions and a time limit."""
    env = _make(ENV_ID, **ENV_KWARGS | options)
    discrete = isinstance(env.action_space, gym.spaces.Discrete)
    return _Plain(_count_from_zero(env) if discrete else _take_flat_actions(env))


# %% [markdown]
# ## A worker
#
# A worker is given the actor's weights and some seeds, and returns one episode for each seed. The
# seed decides both the starting state and the draws of actions. So it makes no difference which
# worker plays an episode, or whether a first attempt died with its machine. A worker that keeps
# nothing of value between jobs is called **stateless**, and it is the easiest kind to look after.
#
# With each step it records the parameters of π_old, from which the action was drawn. The learner
# measures ρ and KL against those.


# %%
class Player:
    """What lives on a worker: an environment, made when it is first needed."""

    env: Any = None
    dismissed = False  # set from outside when the run ends, to cut short a job that is under way

    def play(self, weights: list[np.ndarray], log_spread: np.ndarray, seeds: list[int]) -> Any:
        """Map each seed to its episode's s, a, π_old, r, s′, terminated and ended."""
        self.env = self.env or make_env()
        return {seed: self.episode(weights, log_spread, seed) for seed in seeds}

    def episode(self, weights: list[np.ndarray], log_spread: np.ndarray, seed: int) -> list[Any]:
        """Each array that comes back has one row for each step."""
        rng = np.random.default_rng([seed, 1])  # not the environment's own stream
        continuous = isinstance(self.env.action_space, gym.spaces.Box)
        if continuous:
            centre, radius = action_range(self.env)
        observation, steps, ended = self.env.reset(seed=seed)[0], [], False
        while not ended:
            require(not self.dismissed, "The run is over.")
            old = numpy_forward(weights, observation)
            # We draw by hand: sending `Gaussian` to a cluster would send for TensorFlow too.
            if continuous:  # the environment clips what is sent, but we learn from what was drawn
                action = old + np.exp(log_spread) * rng.standard_normal(len(old))
                old, sent = np.concatenate([old, log_spread]), centre + radius * action
            else:
                action = sent = (old + rng.gumbel(size=len(old))).argmax()  # as in lesson 3
            next_observation, reward, terminated, truncated, _ = self.env.step(sent)
            ended = terminated or truncated
            steps.append((observation, action, old, reward, next_observation, terminated, ended))
            observation = next_observation
        return [np.array(column) for column in zip(*steps, strict=True)]

    def close(self) -> None:
        if self.env:
            self.env.close()


# %% [markdown]
# ## Workers here, or anywhere
#
# Python's `concurrent.futures` has a simple way to get work done elsewhere. You `submit` a call to
# an **executor**, and at once get back a **future**: a receipt that will hold the result, or the
# error. A thread can be an executor, and so can a local process. Dask, a library for clusters,
# offers executors too, so we write no networking at all. A Dask cluster is a **scheduler**, a
# process that knows who is there and hands out the jobs, and any number of workers that have
# reported to it.
#
# Here two players get a job each, in threads, with an untrained actor. Both are given seed 2, and
# both bring back the very same return for it.


# %%
if IN_NOTEBOOK:
    with make_env() as game:
        novice = Agent(game)
    orders = novice.actor.get_weights(), novice.log_spread.numpy()
    for share in [1, 2], [2, 3]:
        with contextlib.closing(Player()) as player, futures.ThreadPoolExecutor(1) as executor:
            receipt = executor.submit(player.play, *orders, share)
            print(f"Sent seeds {share}, and got a {type(receipt).__name__}. It comes to hold:")
            for number, (_, _, _, paid, *_) in receipt.result().items():  # `result` waits
                print(f"    seed {number}: {len(paid)} steps, return {paid.sum():.2f}")


# %% [markdown]
# ## Gathering a batch
#
# We give each worker an executor of its own, with a `Player` living behind it. A `Crew` looks after
# them. Its code is at the end of the housekeeping, and these three methods are all that we use:
#
# - `idle()` names the workers that have no job. It notices those that have joined or died.
# - `submit(name, …)` has that worker call `Player.play(…)`.
# - `results(…)` waits for one job, or for all. The job of a worker that died gives no result.
#
# With two workers and eight episodes, one round looks like this:
#
#     ┌─────────────────────────┐ ── weights, seeds 1, 3, 5, 7 ──▶ ┌──────────┐
#     │ learner                 │ ◀───────── four episodes ─────── │ worker 1 │
#     │   actor and critic      │                                  └──────────┘
#     │   one step for a batch  │ ── weights, seeds 2, 4, 6, 8 ──▶ ┌──────────┐
#     └─────────────────────────┘ ◀───────── four episodes ─────── │ worker 2 │
#                                                                  └──────────┘
#
# A worker gets the weights with each job, so a new one needs no catching up. We put the episodes
# back in the order of their seeds, whoever finished first. That is why a run comes out the same
# with one worker or with fifty.
#
# The learner then joins the episodes end to end, and works out the advantages. It standardises
# them, as in lesson 5. Their scale does not matter to TRPO, but taking off their mean makes g less
# noisy.


# %%
def gather(crew: Crew, agent: Agent, seeds: list[int]) -> list[list[np.ndarray]]:
    """Deal the seeds out among the workers, and again if any are lost, until all are played."""
    weights = [w.numpy() for w in agent.actor.trainable_variables]
    episodes: dict[int, list[np.ndarray]] = {}
    while missing := [seed for seed in seeds if seed not in episodes]:
        workers = crew.idle()[: len(missing)]
        for i, name in enumerate(workers):
            crew.submit(name, weights, agent.log_spread.numpy(), missing[i :: len(workers)])
        for share in crew.results(futures.ALL_COMPLETED):
            episodes |= share
    return [episodes[seed] for seed in seeds]


def _batch_and_targets(agent: Agent, episodes: list[Any]) -> tuple[list[np.ndarray], np.ndarray]:
    """Return the actor's batch, which is s, a, π_old and A, and the critic's targets y."""
    columns = [np.concatenate(c, dtype=np.float32) for c in zip(*episodes, strict=True)]
    observations, actions, old, rewards, next_observations, terminated, ended = columns
    values = agent.values(observations).numpy()
    next_values = agent.values(next_observations).numpy()
    advantages, y = advantages_and_targets(rewards, values, next_values, terminated, ended)
    spread = advantages.std(dtype=float).item() + 1e-8  # all of them may be equal
    return [observations, actions, old, (advantages - advantages.mean()) / spread], y


# %% [markdown]
# Now we can see how good the two approximations are. We play a real batch, find the natural step,
# and walk along it to three times its length. The true gain follows the line at first, and then
# falls behind. The true KL is a bowl, though a flatter one than we solved for, because damping errs
# on the safe side. The line search begins at length 1. Here the true KL is under the limit there,
# so it would take the whole step.


# %%
if IN_NOTEBOOK:
    with contextlib.closing(Player()) as player:
        trial, _ = _batch_and_targets(novice, list(player.play(*orders, [1, 2, 3, 4]).values()))
    origin, _, slope = (part.numpy() for part in novice.compiled_gradient(trial))
    stride = natural_step(lambda v: novice.compiled_fisher(trial, v).numpy(), slope)
    stride = 0 * slope if stride is None else stride
    reach = np.linspace(0, 3, 16, dtype=np.float32)
    gains, kls = np.transpose([novice.compiled_move(trial, origin + c * stride) for c in reach])
    novice.compiled_move(trial, origin)
    _, (left, right) = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    left.plot(reach, gains, reach, reach * (slope @ stride), "--")
    right.plot(reach, kls, reach, reach**2 * MAX_KL, "--")
    right.axhline(MAX_KL, color="black", linewidth=1)
    left.set(xlabel="length, in natural steps", ylabel="gain")
    right.set(xlabel="length, in natural steps", ylabel="KL")
    left.legend(["true", "the line"])
    right.legend(["true", "the bowl, with damping", "MAX_KL"])
    plt.show()


# %% [markdown]
# ## The training loop
#
# The learner is the main process. It alone holds the weights and the step count, and it alone saves
# and restores them.
#
# It waits for every share of the batch before it moves. Why not let each worker take its own step
# and write back its own weights, without waiting for the others? Because a step is checked against
# the policy that played the batch. By the time it arrives, that policy has been replaced. KL grows
# with the square of the distance, so two steps of `MAX_KL` in opposite directions land four times
# `MAX_KL` apart, and overwriting one with the other is a jump that nobody checked. Adding them is
# no better: two in the same direction go just as far. The price of waiting is that the slowest
# worker sets the pace, and that all of them stand idle while the learner learns.


# %%
def train(agent: Agent, run: Run) -> None:
    """Alternate between gathering a batch and taking one step."""
    crew = run.crew()
    while run.keep_going():
        episodes = gather(crew, agent, [run.new_seed() for _ in range(EPISODES_PER_UPDATE)])
        for _, _, _, rewards, *_ in episodes:
            run.step += len(rewards)
            run.record_episode(float(rewards.sum()), len(rewards))

        # A comes first. A critic that had been fitted to this batch would explain its luck away.
        batch, y = _batch_and_targets(agent, episodes)
        observations = batch[0]
        rows = run.rng.integers(len(y), size=(CRITIC_UPDATES, BATCH_SIZE))
        run.log(value_loss=agent.compiled_fit(observations[rows], y[rows]))
        run.log(workers=len(crew.workers), **agent.update_actor(batch))


# %% [markdown]
# ## Evaluation
#
# As in lesson 5, greedy play takes the top logit, or the Gaussian's mean. It happens on the
# learner's own machine, so that needs the environment too.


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
LESSON = "trpo_pendulum"
agent: Agent
run: Run


def check_settings() -> None:
    """Refuse values that make no sense."""
    _check_common_settings(constants())
    require_between(0, 1, "GAE_LAMBDA")
    require_between(1e-9, 1, "CRITIC_LEARNING_RATE")
    require_between(1e-9, 1_000, "MAX_KL")
    require_between(0, 1_000, "DAMPING")
    require_between(1, 10_000, "HIDDEN_UNITS", "EPISODES_PER_UPDATE", "CG_ITERATIONS")
    require_between(1, 10_000, "BACKTRACKS", "CRITIC_UPDATES", "BATCH_SIZE")
    _check_crew_settings()


def _check_memory(inputs: int, env_spec: Any) -> None:
    """Refuse a batch that cannot fit. Each number takes 4 bytes, and we allow for 8 copies."""
    cure = "Lower --batch-size or --critic-updates."
    require_memory(32 * (inputs + 1) * CRITIC_UPDATES * BATCH_SIZE, cure)
    limit = getattr(env_spec, "max_episode_steps", None) or MAX_EPISODE_STEPS
    steps = EPISODES_PER_UPDATE * min(limit, 1_000)  # a huge limit is seldom meant to be reached
    cure = "Lower --episodes-per-update or --hidden-units."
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


# %% shared="run with a crew"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
MAY_CHANGE_ON_RESUME |= {"N_WORKERS", "SCHEDULER", "PATIENCE_SECONDS"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        _check_memory(policy.input_shape[1], env_spec)
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME)
        super().__init__(policy, saved, env_spec, about)

    def crew(self) -> Crew:
        """Return a crew. It is dismissed after the last save, so it cannot hold that up."""
        return Crew(self, self.cleanup)


# %% [markdown]
# ## Run it
#
# In TensorBoard, `kl` never passes `MAX_KL`, `step_length` shows how much of the full step
# survived the line search, and `accepted` is the share of batches that led to a step at all.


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
# In a notebook, `agent` and `run` are still there after training. The spread σ began at 1. No
# schedule lowers it: it is a weight like the others, and KL limits how fast it can shrink.

# %%
if IN_NOTEBOOK and agent.continuous:
    print("σ =", np.exp(agent.log_spread.numpy()).round(2))

# %% [markdown]
# ## Try this
#
# A shorter run is enough to see these:
#
#     python trpo_pendulum.py --total-steps 40000
#
# 1. `--cg-iterations 1`. The step is still measured by KL, but now it follows the plain gradient.
#    The agent hardly learns at all. This is what the natural gradient is for.
# 2. `--max-kl 0.001`. A twentieth of the usual KL for each step. Every seed improves at the same
#    sure pace, and none gets far.
# 3. `--max-kl 2`. A region far too large to trust. Each step does gain on its own batch, and yet
#    most runs end with the pendulum far from mastered.
