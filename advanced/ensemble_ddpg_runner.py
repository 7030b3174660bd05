# %% [markdown]
"""
# Lesson 11. Ensemble DDPG: many heads, one buffer

In 2018 a NeurIPS competition asked for a simulated person with a prosthetic leg to run at whatever
speed it was told. The simulator was so slow that the winners used hundreds of CPUs just to play.
This lesson is their method, on a much quicker runner. It trains an **ensemble**: several DDPG
agents that learn side by side from the same experience, and in the end decide together.

It also shows the third way to use many machines. DDPG is off-policy and does not mind old
experience, so no worker has to wait for another: each sends a whole episode when it has one, and
plays the next while the learner learns.

Paper: Kidziński et al., "Artificial intelligence for prosthetics: challenge solutions" (2019).

    pip install "gymnasium[mujoco]"
    python ensemble_ddpg_runner.py                                   # workers are local processes
    python ensemble_ddpg_runner.py --scheduler tcp://127.0.0.1:8786  # see docs/cluster.md

You should see the return climb from about -550 to about -100 in some three minutes. In a notebook
the local workers are threads, since a new process cannot read a notebook's cells. `SCHEDULER` works
there too.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.21,<2.23", "gymnasium>=1.4,<1.5", "numpy>=2.1,<3",
#     "matplotlib>=3.10,<4", "tqdm>=4.67,<5", "tensorboard>=2.21,<2.23", "ml_dtypes!=0.7.0",
#     "distributed>=2026.11,<2027", "cloudpickle", "gymnasium[mujoco]>=1.4,<1.5",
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
ENV_ID: str = "TargetSpeedRunner-v0"  # or any id with bounded Box actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # sets the first weights and the games; the workers still make each run differ
TOTAL_STEPS: int = 150_000  # train for at least this many environment steps

GAMMA: float = 0.96  # the discount; raise it to look further ahead, and values settle later
N_HEADS: int = 4  # actor-critic pairs; more explores more widely, and runs slower
HIDDEN_UNITS: int = 96  # the width of the shared layers; a head's own layer has half as many
ACTOR_LEARNING_RATE: float = 0.001  # the actors' step size; too high, and they outrun the critics
CRITIC_LEARNING_RATE: float = 0.001  # the critics' step size; too high, and values never settle
BUFFER_SIZE: int = 200_000  # transitions remembered; more keeps old mistakes in mind for longer
WARMUP_STEPS: int = 5_000  # steps before learning starts; more sees more of the world
BATCH_SIZE: int = 64  # transitions for each head in one update; more is steadier and slower
UPDATES_PER_STEP: float = 0.5  # updates for each step played; more gets more out of each step
UPDATES_PER_BURST: int = 50  # updates in one compiled call; more makes each a little cheaper
TAU: float = 0.01  # how far target networks move in one update; higher is quicker, less steady
FIRST_NOISE: float = 0.6  # the spread of exploration noise at first, on actions from -1 to 1
FINAL_NOISE: float = 0.1  # the spread that it decays towards; more lowers the curve
NOISE_HALF_LIFE: int = 20_000  # steps in which the gap between those halves; more explores longer
TILT_COST: float = 2.0  # what leaning costs the runner in training; at 0 it may flip over
START_FROM: str = ""  # an earlier run's folder: every head begins as a copy of one of its heads
START_HEAD: int = 0  # which of that run's heads, counted from 0

N_WORKERS: int = 2  # local worker processes; more is faster, up to one for each core
SCHEDULER: str = ""  # a Dask scheduler's address; all its workers then play, and no local ones
PATIENCE_SECONDS: float = 60.0  # how long to wait with no scheduler or no workers before stopping

EVAL_EVERY: int = 15_000  # steps between evaluations
EVAL_EPISODES: int = 10  # episodes in an evaluation; more picks more surely, 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 100  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## One trunk, several heads
#
# Recall DDPG from lesson 4. A critic Q(s, a) rates action a in state s, an actor proposes one
# action for each state, and the actor learns by climbing the critic. Climbing is local. The actor
# finds a better action close to its own, and noise tries only actions close to its own, so a lone
# agent tends to settle into the first gait that works. A runner that has learned to hop will polish
# its hop for ever, since everything halfway between a hop and a stride is worse than either.
#
# Several agents that start out differently try different things. And since DDPG is off-policy, each
# can learn from the others' episodes. If one of them stumbles on a stride, every critic gets to see
# what a stride is worth.
#
# They would all have to learn the same basic facts about the body, so they share their lower
# layers, the **trunk**. Only the top two layers, a **head**, are each one's own. The actors share
# one trunk and the critics another. Actor 0 and critic 0 make a pair, and so on.
#
#                 ┌─▶ head 0 ─▶ action 0                      ┌─▶ head 0 ─▶ Q₀
#     s ─▶ trunk ─┼─▶ head 1 ─▶ action 1       s, a ─▶ trunk ─┼─▶ head 1 ─▶ Q₁
#                 └─▶ head 2 ─▶ action 2                      └─▶ head 2 ─▶ Q₂
#
# A network maps (batch, heads, inputs) to (batch, heads, outputs), so each head can be given
# different transitions. A `Dense` layer treats all heads alike. An `EinsumDense` has one matrix for
# each: in its formula b is the batch, h the head, and i and o are the inputs and outputs. All the
# heads thus run in one multiplication, with no loop over them.


# %%
def build_network(inputs: int, outputs: int) -> keras.Model:
    """Return a trunk with N_HEADS heads."""

    def own_layer(units: int, activation: str | None = None) -> keras.Layer:
        start = keras.initializers.RandomUniform(-(HIDDEN_UNITS**-0.5), HIDDEN_UNITS**-0.5)
        options = {"activation": activation, "bias_axes": "ho", "kernel_initializer": start}
        return keras.layers.EinsumDense("bhi,hio->bho", (N_HEADS, units), **options)

    return keras.Sequential(
        [
            keras.Input((N_HEADS, inputs)),
            keras.layers.Dense(HIDDEN_UNITS, activation="relu"),
            keras.layers.Dense(HIDDEN_UNITS, activation="relu"),
            own_layer(HIDDEN_UNITS // 2, "relu"),
            own_layer(outputs),
        ]
    )


def one_head(weights: list[np.ndarray], head: int) -> list[np.ndarray]:
    """Return the trunk and one head: the weights of an ordinary network."""
    return weights[:-4] + [w[head] for w in weights[-4:]]  # two matrices and two biases


# %% [markdown]
# Here is a new network with one input and one output. The heads have the trunk in common, and yet
# each already answers in its own way. Those differences are all that the ensemble starts with.


# %%
if IN_NOTEBOOK:
    keras.utils.set_random_seed(SEED)
    toy, sweep = build_network(1, 1), np.linspace(-3, 3, 100, dtype=np.float32)
    print("All the weights:", *(w.shape for w in toy.get_weights()))
    print("One head's:     ", *(w.shape for w in one_head(toy.get_weights(), 0)))
    plt.figure(figsize=(7, 2.5), layout="constrained")
    plt.plot(sweep, toy(np.tile(sweep[:, None, None], (1, N_HEADS, 1)))[:, :, 0])
    plt.gca().set(xlabel="input", ylabel="each head's output")
    plt.show()


# %% [markdown]
# ## Deciding together
#
# At test time we must play one action, and we have several actors. Their mean would be a poor
# choice: if one would step over a stone with the left foot and another with the right, the mean
# trips on it. So every actor proposes an action, every critic scores every proposal, and the one
# with the best mean score is played:
#
#     action = the aᵢ with the highest mean over j of Qⱼ(s, aᵢ),  where aᵢ is actor i's proposal
#
# An actor climbs its own critic, mistakes and all, so its own critic tends to flatter it. Where the
# other critics do not share the mistake, they outvote it. Expect little from that here. Critics
# with one trunk and one buffer come to agree, and on the runner the vote adds about 4 points. Four
# heads beat one by about 24, so most of the gain comes while they learn.
#
# The whole vote is inside the saved policy, so whoever loads that needs to know nothing of heads.
# As in lesson 4, the agent thinks in actions from −1 to 1, and the last layer stretches the winner
# to the environment's range.


# %% shared="action range"
def action_range(env: gym.Env[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the radius of each action's range."""
    assert isinstance(env.action_space, gym.spaces.Box)
    low, high = env.action_space.low.astype(float), env.action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


# %%
def build_policy(actor: keras.Model, critic: keras.Model, env: gym.Env[Any, Any]) -> keras.Model:
    """Return a model from observations to the winning action, in the environment's units."""
    ops, to_every_head = keras.ops, keras.layers.RepeatVector(N_HEADS)
    observations = keras.Input(actor.input_shape[2:])
    proposals = ops.tanh(actor(to_every_head(observations)))  # (batch, actors, action)
    pairs = ops.concatenate([to_every_head(observations), proposals], axis=2)  # each (s, aᵢ)
    scores = critic(to_every_head(ops.reshape(pairs, (-1, pairs.shape[2]))))  # a row for each pair
    means = ops.mean(ops.reshape(scores, (-1, N_HEADS, N_HEADS)), axis=2)  # over the critics
    winner = ops.one_hot(ops.argmax(means, axis=1), N_HEADS)  # (batch, actors): one 1 in each row
    action = ops.sum(proposals * ops.expand_dims(winner, 2), axis=1)
    centre, radius = action_range(env)
    stretch = keras.layers.Rescaling(radius.tolist(), offset=centre.tolist())
    return keras.Model(observations, stretch(action))


# %% [markdown]
# ## One buffer, separate draws
#
# Every episode goes into one replay buffer, whichever head played it. The buffer is lesson 4's,
# except that each head draws a batch of its own. Heads that were fed the very same batches would
# have little reason to stay different, and a vote among copies is no vote.
#
# As before, we draw all the batches of a burst at once. So each array that `sample` returns is
# (updates, batch, heads, ...).


# %% shared="require_memory"
def require_memory(size: int, cure: str = "Lower --buffer-size.") -> None:
    """Refuse now: NumPy takes memory only as it is written, so we would fail hours from now."""
    known = os.name == "posix"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 128e9
    require(size < 0.8 * memory, f"That needs {size / 1e9:,.0f} GB of memory. {cure}")


# %%
def _burst_shape() -> tuple[int, ...]:
    return UPDATES_PER_BURST, BATCH_SIZE, N_HEADS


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
# ## The update rule
#
# It is lesson 4's, once for each head. Write μᵢ (mu) for actor i and Qᵢ for its critic, r for the
# reward and s′ for the next state. A target network is a copy that trails its original, by a share
# `TAU` of the gap at each update, so that y holds still while Q chases it.
#
#     yᵢ = r + γ · (1 − terminated) · Qᵢ_target(s′, μᵢ_target(s′))
#     critic loss = mean((Qᵢ(s, a) − yᵢ)²)          actor loss = −mean(Qᵢ(s, μᵢ(s)))
#
# Notice that no i ever meets a j. Each critic values its own actor's future, and each actor climbs
# its own critic. Were they all to learn from one shared target, they would come to share its
# mistakes. Lesson 7's twin critics do share one, since their aim is caution and not variety.
#
# The functions are lesson 4's too. They work entry by entry, so where they say (batch,) we can give
# them (batch, heads). The means then run over the heads as well: each head gets its own gradient,
# and the trunks get those of all heads together.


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


# %%
def rate(critic: keras.Model, observations: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """Return Q(s, a) as (batch, heads)."""
    return critic(tf.concat([observations, actions], axis=2))[:, :, 0]


# %% [markdown]
# ## Starting from one trained head
#
# The winners taught their runner in stages, first to sprint and then to follow orders. An easy task
# that leads towards a hard one is called a **curriculum**. Each stage began with every head a copy
# of one trained head, so that all of them had its gait to build on. `START_FROM` does that, from
# another run's last checkpoint. The copies soon drift apart again, since they draw different
# batches.


# %%
def copy_head(network: keras.Model, name: str) -> None:
    """Give the network the trunk of the run in START_FROM, and one of its heads N_HEADS times."""
    try:
        with np.load(Path(START_FROM).expanduser() / "checkpoint.npz") as file:
            saved = [finite(name, file[f"{name}/{i}"]) for i in range(len(network.weights))]
        weights = one_head(saved, START_HEAD)
        network.set_weights(weights[:-4] + [np.stack([w] * N_HEADS) for w in weights[-4:]])
    except Exception as error:
        wanted = f"a run of this lesson with the same spaces and width, and a head {START_HEAD}"
        raise Stop(f"--start-from must name {wanted}.\n{error}") from None


# %% [markdown]
# ## Playing without TensorFlow
#
# A worker plays one head at a time, and a trunk with one head is an ordinary network. So it can use
# lesson 2's NumPy copy, and need never load TensorFlow. If you edit `build_network`, edit
# `numpy_forward` and `one_head` to match. The lesson checks every head.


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


# %%
def check_numpy_forward(network: keras.Model) -> None:
    """Stop, if the workers would play another policy than the one that we train."""

    def every_head(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
        return np.stack([numpy_forward(one_head(weights, h), x[:, h]) for h in range(N_HEADS)], 1)

    cure = "The workers play with numpy_forward and one_head. Edit them to match the network."
    require(_agrees(network, every_head), cure)


# %% [markdown]
# ## The agent
#
# Set this beside lesson 4's agent, and you will find little that is new. The heads are hidden in an
# axis, so four networks and two optimizers serve any number of them. The actors' outputs go through
# tanh, which keeps them from −1 to 1. Updates come in compiled bursts, as in lesson 2, and each
# burst hands back the actors' weights for the workers' next jobs.


# %%
class Agent:
    """The actors, the critics, their targets, a replay buffer, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        outputs = gym.spaces.flatdim(env.action_space)
        self.buffer = ReplayBuffer(inputs, outputs)
        self.actor, self.critic = build_network(inputs, outputs), build_network(inputs + outputs, 1)
        check_numpy_forward(self.actor)
        resuming = RUN_DIR and (Path(RUN_DIR).expanduser() / "checkpoint.npz").exists()
        if START_FROM and not resuming:  # a run that goes on has weights of its own
            copy_head(self.actor, "actor")
            copy_head(self.critic, "critic")
        self.target_actor = keras.models.clone_model(self.actor)
        self.target_actor.set_weights(self.actor.get_weights())  # a clone starts out random
        self.target_critic = keras.models.clone_model(self.critic)
        self.target_critic.set_weights(self.critic.get_weights())
        self.policy = build_policy(self.actor, self.critic, env)
        self.actor_optimizer = keras.optimizers.Adam(ACTOR_LEARNING_RATE)
        self.actor_optimizer.build(self.actor.trainable_variables)
        self.critic_optimizer = keras.optimizers.Adam(CRITIC_LEARNING_RATE)
        self.critic_optimizer.build(self.critic.trainable_variables)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "actor": self.actor,
            "critic": self.critic,
            "target_actor": self.target_actor,
            "target_critic": self.target_critic,
            "actor_optimizer": self.actor_optimizer,
            "critic_optimizer": self.critic_optimizer,
            "buffer": self.buffer,
        }
        self.learn = tf.function(self.burst, jit_compile=True)

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) for each observation, averaged over the heads, as (batch,)."""
        repeated = tf.stack([observations] * N_HEADS, axis=1)
        return tf.reduce_mean(rate(self.critic, repeated, tf.tanh(self.actor(repeated))), axis=1)

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Take one gradient step for the critics and one for the actors."""
        observations, actions, rewards, next_observations, terminated = batch  # (batch, heads, ...)
        next_actions = tf.tanh(self.target_actor(next_observations))
        next_values = rate(self.target_critic, next_observations, next_actions)
        targets = td_targets(rewards, next_values, terminated)
        with tf.GradientTape() as tape:
            critic_loss = value_loss(rate(self.critic, observations, actions), targets)
        descend(self.critic_optimizer, self.critic, tape, critic_loss)

        # The gradient passes through the critics, but only the actors are moved by it.
        with tf.GradientTape() as tape:
            proposals = tf.tanh(self.actor(observations))
            actor_loss = -tf.reduce_mean(rate(self.critic, observations, proposals))
        descend(self.actor_optimizer, self.actor, tape, actor_loss)

        soft_update(self.target_actor, self.actor)
        soft_update(self.target_critic, self.critic)
        return {"value_loss": critic_loss, "policy_loss": actor_loss}

    def burst(self, batches: list[tf.Tensor]) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """Run one update on each batch. Return the actors' weights and the last signals."""
        signals = {"value_loss": 0.0, "policy_loss": 0.0}
        for i in tf.range(UPDATES_PER_BURST):
            signals = self.update([column[i] for column in batches])
        return [tf.identity(w) for w in self.actor.trainable_variables], signals


# %% [markdown]
# ## A runner that does as it is told
#
# Now for the task. We take lesson 6's cheetah and change its job. It is shown a **target speed**,
# from 2 metres a second backwards to 2 forwards, and every step costs the gap between that and its
# own speed:
#
#     r = −|speed − target|
#
# The target changes without warning, about five times in an episode of 500 steps. It is the last
# number of the observation, so one policy can learn a gait for every speed, and how to pass from
# one to another.
#
# The step across a change is a bad one to learn from. Its reward belongs to the old target and its
# s′ to the new, so its y jumps for a reason that has nothing to do with the action. The environment
# marks that step with `info["target_changed"]`, and we drop it. The critic then values each state
# as if its target speed were to last for ever, which is slightly wrong and much less noisy. Your
# own environment can use the same mark.
#
# This reward has a trap in it. A young cheetah often trips and lands on its back, and finds that it
# can shuffle along that way. From then on, learning only polishes the shuffle. So we **shape** the
# reward, as many in the competition did. The environment reports a tilt, which is 0 when the body
# is level and 2 when it is upside down, and the buffer gets
#
#     r − TILT_COST · tilt,      where tilt = 1 − cos(the body's angle)
#
# Small tilts cost next to nothing, so a good gait is left alone. The curve and the tests keep the
# plain r. Always judge by the reward that you want, and not by the one that you teach with.


# %%
class TargetSpeed(gym.Wrapper[Any, Any, Any, Any]):
    """HalfCheetah, paid for keeping to a speed that is the last number of its observation."""

    def __init__(self, **options: Any) -> None:
        with contextlib.suppress(ImportError):  # `gym.make` will say how to install it
            import mujoco

            # The cheetah uses an old setting, and MuJoCo would say so for each copy that we make.
            mujoco.set_mju_user_warning(lambda text: "settotalmass" in text or print(text))
        super().__init__(gym.make("HalfCheetah-v5", **options).unwrapped)
        size = gym.spaces.flatdim(self.observation_space) + 1
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,), np.float64)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        body, info = self.env.reset(seed=seed, options=options)
        self.target, self.targets = self.np_random.uniform(-2, 2), list[float]()
        return np.append(body, self.target), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        body, _, _, _, info = self.env.step(action)
        reward = -abs(info["x_velocity"] - self.target)
        info = {"target_speed": self.target, "target_changed": self.np_random.random() < 0.01}
        info["tilt"] = 1 - np.cos(body[1])
        self.targets.append(self.target)
        info["targets"] = self.targets  # one for each step so far, for evaluation
        if info["target_changed"]:
            self.target = self.np_random.uniform(-2, 2)
        return np.append(body, self.target), reward, False, False, info


OWN_ENV = gym.envs.registration.EnvSpec(
    "TargetSpeedRunner-v0",
    lambda **options: TargetSpeed(**options),  # gym.make takes no bare wrapper class
    max_episode_steps=500,
)


# %% [markdown]
# The wrappers are lesson 4's, so you may skip to `make_env`.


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
def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, flat actions and a time limit."""
    env = _make(OWN_ENV if OWN_ENV.id == ENV_ID else ENV_ID, **ENV_KWARGS | options)
    return _Plain(_take_flat_actions(env))


# %% [markdown]
# With a game to look at, we can hold a vote. In the table, each row is one actor's proposal for the
# first state, and each column is one critic's scores. They are untrained, so the scores mean
# nothing yet. But the saved policy does play the proposal whose row has the highest mean. Notice
# that the columns differ far more than the rows. That does no harm: a critic that is gloomy about
# everything lowers every mean alike, and only its preferences count.


# %%
if IN_NOTEBOOK:
    with make_env() as game:
        novice, state = Agent(game), game.reset(seed=SEED)[0]
    copies = np.tile(state, (N_HEADS, N_HEADS, 1))  # (proposals, critics, inputs)
    offers = np.tanh(novice.actor(copies[:1]))[0]  # (actors, action)
    marks = rate(novice.critic, copies, np.repeat(offers[:, None], N_HEADS, axis=1)).numpy()
    for number, row in enumerate(marks):
        print(f"actor {number}:", *(f"{mark:8.4f}" for mark in row), f"   mean {row.mean():.5f}")
    middle, half_width = action_range(game)
    gaps = np.abs(middle + half_width * offers - novice.policy(state[None]).numpy()).sum(axis=1)
    print("The policy plays the action of actor", gaps.argmin())


# %% [markdown]
# ## A worker
#
# One job is one episode, played from start to end by a single head, picked at random. Noise jiggles
# single actions, and the jiggles mostly cancel. A different head tries a whole different way of
# running, and sticks to it long enough to find out whether it works. This is called **deep
# exploration**. Workers never vote, so they need no critic.
#
# We add noise as well. Its spread starts at `FIRST_NOISE`, and every `NOISE_HALF_LIFE` steps it
# closes half of the gap to `FINAL_NOISE`. Only the learner knows how many steps all the workers
# have played, so it sends the spread with each job.


# %% exercise="noise_at"
def noise_at(step: int) -> float:
    """Return the noise's spread after this many environment steps."""
    return float(FINAL_NOISE + (FIRST_NOISE - FINAL_NOISE) * 0.5 ** (step / NOISE_HALF_LIFE))


class Player:
    """What lives on a worker: an environment, made when it is first needed."""

    env: Any = None
    dismissed = False  # set from outside when the run ends, to cut short a job that is under way

    def play(self, weights: list[np.ndarray], noise: float, seed: int) -> tuple[Any, float, int]:
        """Return an episode's s, a, r, s′ and terminated, then its return and its length."""
        self.env = self.env or make_env()
        rng = np.random.default_rng([seed, 1])  # not the environment's own stream
        centre, radius = action_range(self.env)
        observation, steps, kept, ended = self.env.reset(seed=seed)[0], [], [], False
        total = 0.0  # for the curve: unshaped, and with the dropped steps too
        while not ended:
            require(not self.dismissed, "The run is over.")
            action = np.tanh(numpy_forward(weights, observation))
            # Clip, so that the buffer records the action that was really taken.
            action = np.clip(action + rng.normal(0.0, noise, action.shape), -1.0, 1.0)
            sent = centre + radius * action
            next_observation, reward, terminated, truncated, info = self.env.step(sent)
            total += reward
            shaped = reward - TILT_COST * info["tilt"] if OWN_ENV.id == ENV_ID else reward
            steps.append((observation, action, shaped, next_observation, terminated))
            kept.append(not info.get("target_changed"))
            observation, ended = next_observation, terminated or truncated
        columns = [np.array(column, np.float32)[kept] for column in zip(*steps, strict=True)]
        return columns, total, len(steps)

    def close(self) -> None:
        if self.env:
            self.env.close()


# %% [markdown]
# Here is one job, by an untrained head. On the runner, the upper line is the target speed. The
# cheetah only twitches, whatever it is told, and pays about 1 a step for it. One step is dropped
# for each change of target.


# %%
if IN_NOTEBOOK:
    with contextlib.closing(Player()) as player:
        job = one_head(novice.actor.get_weights(), 0), noise_at(0), SEED
        (seen, _, paid, _, _), score, played = player.play(*job)
    print(f"Played {played} steps for a return of {score:.0f}, and kept {len(paid)} of them.")
    _, (upper, lower) = plt.subplots(2, figsize=(7, 3.5), sharex=True, layout="constrained")
    upper.plot(seen[..., -1:])
    lower.plot(paid)
    upper.set(ylabel="last number of s")
    lower.set(xlabel="step", ylabel="reward")
    plt.show()


# %% [markdown]
# ## The training loop
#
# The `Crew` is lesson 9's, but this time we wait for the first result, and not for all. That worker
# gets a new job, and the others play on undisturbed.
#
#     worker 1   ├── episode ──┤├──── episode ────┤├── episode ──┤
#     worker 2   ├───── episode ─────┤├── episode ──┤├──── episode ────┤
#     learner                   ├ learn ┤├ learn ┤ ├ learn ┤├ learn ┤
#
# So an episode is played by weights that are a few hundred updates old when it arrives. That would
# ruin TRPO and A2C, whose equations assume that the present policy chose the actions. DDPG's make
# no such claim: a transition is a fact about the game, whoever played it. If a worker dies, we lose
# one episode and need not replay it. The price is that the order of arrival is down to chance, so
# the same seed no longer gives the same run.
#
# Left alone, workers and learner would each run at their own speed, and how much we learn from a
# step would depend on the hardware. Too little wastes the steps, and too much learns the buffer by
# heart. So the learner keeps an account: every step that arrives puts it `UPDATES_PER_STEP` updates
# in debt. It gives the idle workers new jobs, and pays off the debt while they play. If it is the
# slower side, they wait for it, and more workers will not help.


# %%
def train(agent: Agent, run: Run) -> None:
    """Keep the workers playing, and the updates in step with them."""
    weights = [w.numpy() for w in agent.actor.trainable_variables]
    crew = run.crew()
    while run.keep_going():
        for columns, total, length in crew.results(futures.FIRST_COMPLETED):
            for transition in zip(*columns, strict=True):
                agent.buffer.add(*transition)
            run.step += length
            run.record_episode(total, length)
        for name in crew.idle():  # before we learn, so that they play while we do
            head = int(run.rng.integers(N_HEADS))
            crew.submit(name, one_head(weights, head), noise_at(run.step), run.new_seed())

        due = UPDATES_PER_STEP * (run.step - WARMUP_STEPS) if agent.buffer.added else 0
        paid = int(agent.actor_optimizer.iterations)  # in the checkpoint, so a debt survives a stop
        for _ in range(int(due - paid) // UPDATES_PER_BURST):
            if run.interrupted:
                break
            new_weights, signals = agent.learn(agent.buffer.sample(run.rng))
            weights = [w.numpy() for w in new_weights]
            run.log(noise=noise_at(run.step), workers=len(crew.workers), **signals)


# %% [markdown]
# ## Evaluation
#
# The ensemble votes, without noise. A return of −75 is hard to judge, so on the runner we also
# report how far its speed was from the target, on average. Beside that stands the best that any one
# constant speed could do on the same episodes. That speed is the median of the targets. A runner
# that beats it must be listening to its orders. `upright` is the share of episodes that it ends on
# its feet.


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
    """Play one greedy episode from each seed."""
    scores = _play_greedily(policy, seeds)
    if OWN_ENV.id == ENV_ID:
        targets = np.concatenate([episode.last_info["targets"] for episode in scores.episodes])
        scores["speed_error"] = -scores["mean_return"] * len(seeds) / len(targets)
        scores["constant_speed_error"] = np.abs(targets - np.median(targets)).mean()
        scores["upright"] = np.mean([episode.last_info["tilt"] < 1 for episode in scores.episodes])
    return scores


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
LESSON = "ensemble_ddpg_runner"
agent: Agent
run: Run


def _check_memory(inputs: int, env_spec: Any) -> None:
    """Refuse a batch whose passage through the networks cannot fit. The buffer checks the rest."""
    cure = "Lower --batch-size, --n-heads or --hidden-units."
    require_memory(32 * (inputs + HIDDEN_UNITS) * BATCH_SIZE * N_HEADS, cure)


def check_settings() -> None:
    """Refuse values that make no sense."""
    _check_common_settings(constants())
    require_between(1e-9, 1, "ACTOR_LEARNING_RATE", "CRITIC_LEARNING_RATE", "TAU")
    require_between(0, 10, "FIRST_NOISE", "FINAL_NOISE")
    require_between(0, 1_000, "TILT_COST")
    require_between(0, 10**12, "WARMUP_STEPS", "START_HEAD")
    require_between(1, 10**12, "BUFFER_SIZE", "NOISE_HALF_LIFE")
    require_between(1e-3, 1_000, "UPDATES_PER_STEP")
    require_between(1, 100, "N_HEADS")
    require_between(2, 10_000, "HIDDEN_UNITS")
    require_between(1, 10_000, "BATCH_SIZE", "UPDATES_PER_BURST")
    cure = "Lower --n-heads or --hidden-units."  # targets, optimizers and saves all hold copies
    require_memory(40 * N_HEADS * HIDDEN_UNITS**2, cure)
    _check_memory(1, None)  # before any network is built; `Run` asks again, knowing the inputs
    _check_crew_settings()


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
# A runner that stands still scores about −500. Even a perfect one cannot reach 0, since it takes
# time to change speed. The grey dots are widely spread, as some episodes ask for higher speeds.


# %%
def lesson() -> None:
    """Train, then test the best policy on episodes that it has never seen."""
    global agent, run  # in a notebook they remain, for you to question
    global TILT_COST
    env = _try_out(make_env, ENV_ID)
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    if _predates("TILT_COST", RUN_DIR, LESSON):  # its buffer holds plain rewards
        TILT_COST = 0.0
        del run.settings["constants"]["TILT_COST"]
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
# In a notebook, `agent` and `run` are still there after training. Have the heads stayed different?
# Here is how far each one's actions lie from the mean of all, on states from the buffer. Actions
# run from −1 to 1, and a row of zeros would mean that the vote is among copies.

# %%
if IN_NOTEBOOK:
    remembered = agent.buffer.sample(run.rng)[0][0, :, :1]  # (batch, 1, inputs)
    offers = np.tanh(agent.actor(np.repeat(remembered, N_HEADS, axis=1)))  # (batch, heads, action)
    print(np.abs(offers - offers.mean(axis=1, keepdims=True)).mean(axis=(0, 2)).round(2))

# %% [markdown]
# ## Try this
#
# Pendulum is quicker than the runner. Start with:
#
#     python ensemble_ddpg_runner.py --env-id Pendulum-v1 --warmup-steps 1000 --total-steps 12000
#
# 1. `--n-heads 1`. Plain DDPG, and here there is no clear change. A pendulum has only one gait to
#    find. On the runner, one head ends at about −100, and four at about −75.
# 2. `--updates-per-step 0.1`. A fifth as many updates on the same steps. The run ends with the
#    pendulum still hanging.
# 3. `--noise-half-life 500`. The noise is nearly down to its floor within ten episodes, so the
#    curve ends higher. The test is the same: Pendulum's random starts do most of its exploring.
