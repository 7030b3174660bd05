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

Paper: Schulman et al., "Trust region policy optimization" (2015).

    python trpo_pendulum.py                                   # workers are local processes
    python trpo_pendulum.py --scheduler tcp://127.0.0.1:8786  # or a cluster: see docs/cluster.md

You should see the return climb from about -1,200 to about -200 in about a minute, with a few dips.
This lesson starts processes, so it runs only as a script. You can still read it as a notebook.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.22,<2.23", "gymnasium[classic-control]>=1.4,<1.5", "numpy>=2.4,<3",
#     "matplotlib>=3.11,<4", "tqdm>=4.70,<5", "tensorboard>=2.22,<2.23",
#     "distributed>=2026.11,<2027", "cloudpickle",
# ]
# ///
from __future__ import annotations

import functools
import importlib.util
import logging
import math
import multiprocessing
import operator
import os
import pickle
import tempfile
import threading
from concurrent import futures
from typing import Any

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # hide TensorFlow's start-up messages
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # or some CPUs print a notice all the same
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # small networks are fastest on one thread
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # NumPy too: the other cores are for the workers

import gymnasium as gym
import numpy as np

if multiprocessing.current_process().name == "MainProcess":  # workers need only NumPy
    import keras
    import tensorflow as tf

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
EVAL_EPISODES: int = 10  # episodes in an evaluation; more picks the best policy more surely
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
    require_between(0, 1, "GAE_LAMBDA")
    require_between(1e-9, 1, "CRITIC_LEARNING_RATE")
    require_between(1e-9, 1_000, "MAX_KL")
    require_between(0, 1_000, "DAMPING")
    require_between(1, 10_000, "HIDDEN_UNITS", "EPISODES_PER_UPDATE", "CG_ITERATIONS")
    require_between(1, 10_000, "BACKTRACKS", "CRITIC_UPDATES", "BATCH_SIZE")
    require_between(1, 256, "N_WORKERS")
    require_between(1, 10**6, "PATIENCE_SECONDS")
    has_dask = importlib.util.find_spec("distributed")
    require(has_dask or not SCHEDULER, "A cluster needs Dask: pip install distributed")
    require(not IN_NOTEBOOK, f"This lesson starts processes. Run it as: python {LESSON}.py")


# %% [markdown]
# ## The environment
#
# Lesson 4's pendulum, through lesson 5's `make_env`, which takes both kinds of action.


# %%
def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, plain actions and a time limit."""
    try:
        env = gym.make(ENV_ID, **ENV_KWARGS | options)
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
            raise  # a bug in the environment, so its author needs the traceback
        cure = "\nCheck --env-kwargs, and --env-id: one from your own file is my_module:Name-v0."
        cure = "" if "pip install" in str(error) else cure
        raise Stop(f"Cannot make {ENV_ID}: {error}{cure}") from None
    actions, seen = env.action_space, env.observation_space
    require(seen.is_np_flattenable, f"Observations must have a fixed size, unlike {seen}.")
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS)

    if isinstance(actions, gym.spaces.Discrete):
        first, from_zero = actions.start, gym.spaces.Discrete(int(actions.n))
        env = gym.wrappers.TransformAction(env, lambda action: int(first + action), from_zero)
    elif isinstance(actions, gym.spaces.Box) and np.issubdtype(actions.dtype, np.floating):
        low, high = actions.low, actions.high
        widest = float(np.abs([low, high]).max())  # float32's limit is no true bound
        require(widest < 1e30, f"Actions need real bounds, unlike {actions}. Set low and high.")

        def unflatten(action: np.ndarray) -> np.ndarray:
            return action.reshape(low.shape).astype(low.dtype).clip(low, high)

        env = gym.wrappers.TransformAction(env, unflatten, gym.spaces.flatten_space(actions))
    else:
        raise Stop(f"Actions must be Discrete, or a Box of real numbers, not {actions}.")

    def flatten(observation: Any) -> np.ndarray:
        # np.array copies: some environments hand out one array and keep changing it.
        return finite("an observation", np.array(gym.spaces.flatten(seen, observation), np.float32))

    flat = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(seen),))
    env = gym.wrappers.TransformObservation(env, flatten, flat)
    return gym.wrappers.TransformReward(env, lambda reward: finite("a reward", float(reward)))


# %% [markdown]
# ## The actor and the critic
#
# The networks are lesson 2's, and the two kinds of policy are lesson 5's. Workers play in NumPy and
# never load TensorFlow, which saves each of them several seconds and most of a gigabyte. So if you
# edit `build_network`, edit `numpy_forward` to match. The lesson checks that you have.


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


def numpy_forward(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    """Do what `build_network` does. `weights` is matrix, bias, matrix, bias, and so on."""
    for i in range(0, len(weights) - 2, 2):
        x = np.maximum(x @ weights[i] + weights[i + 1], 0)
    return x @ weights[-2] + weights[-1]


def check_numpy_forward(network: keras.Model) -> None:
    """Stop, if the workers would play another policy than the one that we train."""
    noise = np.random.default_rng(0).standard_normal
    weights = [noise(w.shape, np.float32) / w.shape[0] ** 0.5 for w in network.trainable_variables]
    sizes = np.geomspace(0.1, 30, 16, dtype=np.float32)  # small inputs and large ones
    x = sizes[:, None] * noise((16, network.input_shape[1]), np.float32)
    expected = network.stateless_call(weights, network.non_trainable_variables, x)[0]
    with contextlib.suppress(ValueError, IndexError):  # they are not matrices and biases in turn
        if np.allclose(numpy_forward(weights, x), expected, 0.005, 0.005):
            return
    raise Stop("The workers play with numpy_forward. Edit it to match the network.")


# %%
class Categorical:
    """A choice among a few actions. Its parameters are logits."""

    def log_probability(self, logits: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        return tf.gather(tf.nn.log_softmax(logits), tf.cast(actions, tf.int32), batch_dims=1)

    def kl(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        gaps = tf.nn.log_softmax(old) - tf.nn.log_softmax(new)
        return tf.reduce_sum(tf.nn.softmax(old) * gaps, axis=1)


class Gaussian:
    """A bell curve for each part of the action. Its parameters are all m, then all log σ."""

    def log_probability(self, parameters: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        mean, log_spread = tf.split(parameters, 2, axis=1)
        z = (actions - mean) / tf.exp(log_spread)
        return tf.reduce_sum(-0.5 * z**2 - log_spread - 0.5 * math.log(2 * math.pi), axis=1)

    def kl(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        old_mean, old_log_spread = tf.split(old, 2, axis=1)
        mean, log_spread = tf.split(new, 2, axis=1)
        misfit = (tf.exp(2 * old_log_spread) + (old_mean - mean) ** 2) / tf.exp(2 * log_spread)
        return tf.reduce_sum(log_spread - old_log_spread + (misfit - 1) / 2, axis=1)


def action_range(env: gym.Env[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the radius of each action's range."""
    assert isinstance(env.action_space, gym.spaces.Box)
    low, high = env.action_space.low.astype(float), env.action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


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
# GAE again. A batch is a row of whole episodes, and `ended` marks the joins.


# %%
def advantages_and_targets(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    ended: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return A and the critic's target y = A + V(s). Everything is (steps,)."""
    td_errors = rewards + GAMMA * (1.0 - terminated) * next_values - values
    advantages = np.zeros_like(td_errors)
    following = 0.0
    for t in reversed(range(len(rewards))):
        following = td_errors[t] + GAMMA * GAE_LAMBDA * (1.0 - ended[t]) * following
        advantages[t] = following
    return advantages, advantages + values


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


# %% [markdown]
# ## The best step within a trust region
#
# Lesson 5's gain, mean(ρ·A), predicts how much better a new policy is, but only near the policy
# that played. Call the policies within a KL divergence of `MAX_KL` the **trust region**. We want
# the change x to the actor's weights that gains the most, and stays inside it.
#
# For a small x the gain is nearly a straight line, with the policy gradient g as its slope. KL is 0
# at x = 0 and positive all around, so it has no slope there, and is nearly a bowl:
#
#     gain ≈ g·x          KL ≈ ½ · x·F x
#
# Between two vectors, "·" is the dot product: multiply them entry by entry, and add up.
#
# F, the **Fisher matrix**, holds KL's second derivatives: the bowl's **curvature**. It is steep
# along weights that change the policy a lot, and flat along those that hardly matter. At the best
# point on the bowl's rim, gain and KL rise in the same direction, or we could slide along the rim
# and gain for free. So F x must point along g. The solution of F x = g is called the **natural
# gradient**, and we stretch it to reach the rim:
#
#     step = x · √(2 · MAX_KL / (x·F x))
#
# There is no learning rate. The step is measured by how much the *policy* changes.
#
# ## Solving F x = g without F
#
# Even our small actor has 4,500 weights, so F has 20 million entries. We never build it. The
# method of **conjugate gradients** needs only to multiply F by a vector v, and that costs two
# passes of backpropagation: F v is the gradient of (∇KL·v).
#
# The method starts from x = 0 and keeps the **residual**, g − F x, which is what is still wrong.
# Each round moves x just the right distance along one direction. The next direction is the
# residual, bent so as not to undo the earlier moves. Ten rounds get close enough. We add
# `DAMPING`·v to each product, or a direction that looks flat in this batch would get a huge step.


# %%
def conjugate_gradients(times_fisher: Callable[[np.ndarray], Any], g: np.ndarray) -> np.ndarray:
    """Return an x for which F x is close to g."""
    x, residual, direction = np.zeros_like(g), g, g
    for _ in range(CG_ITERATIONS):
        product, wrong = times_fisher(direction), residual @ residual
        if not (wrong > 1e-10 * (g @ g) and direction @ product > 0):
            break  # solved, or no bowl to descend
        distance = wrong / (direction @ product)
        x, residual = x + distance * direction, residual - distance * product
        direction = residual + (residual @ residual) / wrong * direction
    return x


def natural_step(times_fisher: Callable[[np.ndarray], Any], g: np.ndarray) -> np.ndarray | None:
    """Return the step to the trust region's rim, or None if the curvature makes no sense."""
    x = conjugate_gradients(times_fisher, g)
    curvature = float(x @ times_fisher(x))
    return x * math.sqrt(2 * MAX_KL / curvature) if 1e-30 < curvature < math.inf else None


# %% [markdown]
# ## Trust, but verify
#
# The line and the bowl are both approximations, so the step may overshoot. A **line search** tries
# it, and measures the true gain and the true KL on the batch. If the gain has not risen, or KL is
# over the bound, it tries a shorter one. If none passes, the weights stay as they were.


# %%
def flatten(tensors: list[tf.Tensor]) -> tf.Tensor:
    """Lay weights, or their gradients, end to end."""
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)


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
        if self.continuous:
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
# ## A worker
#
# A worker is given the actor's weights and some seeds, and returns one episode for each seed. The
# seed decides both the starting state and the draws of actions. So it makes no difference which
# worker plays an episode, or whether a first attempt died with its machine.


# %%
class Player:
    """What lives on a worker: an environment, made when it is first needed."""

    env: Any = None

    def play(self, weights: list[np.ndarray], log_spread: np.ndarray, seeds: list[int]) -> Any:
        """Map each seed to its episode's s, a, π_old, r, s′, terminated and ended."""
        self.env = self.env or make_env()
        return {seed: self.episode(weights, log_spread, seed) for seed in seeds}

    def episode(self, weights: list[np.ndarray], log_spread: np.ndarray, seed: int) -> list[Any]:
        rng = np.random.default_rng([seed, 1])  # not the environment's own stream
        if continuous := isinstance(self.env.action_space, gym.spaces.Box):
            centre, radius = action_range(self.env)
        observation, steps, ended = self.env.reset(seed=seed)[0], [], False
        while not ended:
            old = numpy_forward(weights, observation)
            if continuous:
                action = old + np.exp(log_spread) * rng.standard_normal(len(old))
                old, sent = np.concatenate([old, log_spread]), centre + radius * action
            else:
                action = sent = (old + rng.gumbel(size=len(old))).argmax()  # as in lesson 3
            next_observation, reward, terminated, truncated, _ = self.env.step(sent)
            ended = terminated or truncated
            steps.append((observation, action, old, reward, next_observation, terminated, ended))
            observation = next_observation
        return [np.array(column) for column in zip(*steps, strict=True)]


# %% [markdown]
# ## Workers here, or anywhere
#
# Python's `concurrent.futures` has a simple way to get work done elsewhere. You `submit` a call to
# an **executor**, and at once get back a **future**: a receipt that will hold the result, or the
# error. A local process is an executor. Dask, a library for clusters, offers executors too, so we
# write no networking at all. A Dask cluster is a **scheduler**, a process that knows who is there
# and hands out the jobs, and any number of workers that have reported to it. We give each worker an
# executor of its own, with a `Player` living behind it.
#
# The next cell is the same in lessons 9 to 11, and you may skip its code. `Crew` is all
# that the rest of the file sees:
#
# - `idle()` names the workers that have no job. It notices those that have joined or died.
# - `submit(name, …)` has that worker call `Player.play(…)`.
# - `results(…)` waits for one job, or for all. The job of a worker that died gives no result.
#
# A local worker is a new Python that reads this file afresh, so it must be sent the constants. A
# Dask worker has never seen this file, so it is sent the `Player`'s code, and any of your own
# modules that we have imported from the current folder.


# %%
def become_worker(settings: dict[str, Any], lifeline: Any) -> None:
    """Prepare a new local process."""
    globals().update(settings, player=Player())

    def die_with_parent() -> None:
        with contextlib.suppress(OSError):
            lifeline.poll(None)  # returns when the other end closes, even through `kill -9`
        os._exit(0)

    threading.Thread(target=die_with_parent, daemon=True).start()


def play_here(*job: Any) -> Any:
    return globals()["player"].play(*job)


class LocalWorkers:
    """N_WORKERS processes on this machine. One that dies is replaced."""

    def __init__(self, cleanup: contextlib.ExitStack[Any]) -> None:
        self.spawn = multiprocessing.get_context("spawn")  # a forked TensorFlow would hang
        self.lifeline, our_end = self.spawn.Pipe(duplex=False)
        self.executors = cleanup.enter_context(contextlib.ExitStack())
        cleanup.callback(our_end.close)

    def names(self) -> list[str]:
        return [f"{i:03}" for i in range(N_WORKERS)]

    def hire(self, name: str) -> Callable[..., futures.Future[Any]]:
        setup = constants(), self.lifeline
        executor = futures.ProcessPoolExecutor(1, self.spawn, become_worker, setup)
        ours = signal.signal(signal.SIGINT, signal.SIG_IGN)  # so that it is born deaf to Ctrl-C
        self.executors.enter_context(executor).submit(int)  # any job starts the process
        signal.signal(signal.SIGINT, ours)
        return lambda *job: executor.submit(play_here, *job)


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

    folder = Path(tempfile.mkdtemp(dir=get_worker().local_directory))
    for path, source in modules.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(source)
    sys.path.insert(0, str(folder))
    tops = {path.split("/")[0].removesuffix(".py") for path in modules}
    for name in [name for name in sys.modules if name.split(".")[0] in tops]:
        del sys.modules[name]
    return player


class DaskWorkers:
    """Whichever workers a Dask scheduler has. Dask drops our players when we hang up or die."""

    def __init__(self, cleanup: contextlib.ExitStack[Any]) -> None:
        import cloudpickle
        from distributed import Client

        logging.getLogger("distributed").setLevel(logging.CRITICAL)  # we report its errors
        cloudpickle.register_pickle_by_value(sys.modules[__name__])  # the code, not just its name
        self.parcel = cloudpickle.dumps(functools.partial(settle_in, own_modules(), Player()))
        self.client = Client(SCHEDULER, timeout=PATIENCE_SECONDS, set_as_default=False)
        cleanup.enter_context(contextlib.suppress(TimeoutError))  # it may be past hearing us go
        cleanup.callback(self.client.close, timeout=5)

    def names(self) -> list[str]:
        scheduler = self.client.scheduler
        return sorted(self.client.sync(scheduler.ncores, callback_timeout=PATIENCE_SECONDS))

    def hire(self, name: str) -> Callable[..., futures.Future[Any]]:
        there: dict[str, Any] = {"workers": [name], "pure": False}  # equal calls are not one job
        unpacked = self.client.submit(pickle.loads, self.parcel, **there)
        player = self.client.submit(operator.call, unpacked, **there)  # stays on that worker
        executor = self.client.get_executor(**there)
        return lambda *job: executor.submit(operator.methodcaller("play", *job), player)


class Crew:
    """The workers, wherever they are, and the jobs that they are on."""

    def __init__(self, run: Run, cleanup: contextlib.ExitStack[Any]) -> None:
        self.run, self.cleanup = run, cleanup
        self.source: LocalWorkers | DaskWorkers | None = None
        self.workers: dict[str, Callable[..., futures.Future[Any]]] = {}
        self.jobs: dict[str, futures.Future[Any]] = {}
        self.next_roll_call, self.losses = 0.0, 0
        cleanup.enter_context(contextlib.suppress(InterruptedError))

    def give_up(self, why: str) -> None:
        self.run.save()
        again = f"To go on, add --run-dir {shlex.quote(str(self.run.folder))}"
        raise Stop(f"{why}\nSaved at step {self.run.step}. {again}", 1)

    def roll_call(self) -> None:
        """Twice a second, hire the workers that are new and forget those that have gone."""
        if self.run.interrupted:
            raise InterruptedError  # out of any wait, to the end of `train`
        if time.monotonic() < self.next_roll_call:
            return
        try:
            self.source = self.source or (DaskWorkers if SCHEDULER else LocalWorkers)(self.cleanup)
            names = self.source.names()
            self.workers = {
                name: self.workers.get(name) or self.source.hire(name) for name in names
            }
        except Exception as error:  # Dask has many ways to say this
            advice = (
                f"Cannot reach the scheduler at {SCHEDULER}. Check the address and certificates."
            )
            connecting = SCHEDULER and not isinstance(error, pickle.PicklingError)
            self.give_up(f"{advice if connecting else 'Cannot start the workers.'}\n{error!r}")
        for name in set(self.jobs) - set(names):
            self.lose(name)
        self.next_roll_call = time.monotonic() + 0.5

    def lose(self, name: str) -> None:
        self.workers.pop(name, None)
        self.jobs.pop(name).cancel()
        self.next_roll_call, self.losses = 0.0, self.losses + 1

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


# %% [markdown]
# ## Evaluation
#
# As in lesson 5, on the learner's own machine.


# %%
def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one greedy episode from each seed."""
    envs = [make_env() for _ in seeds]
    observations = np.stack([env.reset(seed=s)[0] for env, s in zip(envs, seeds, strict=True)])
    returns = np.zeros(len(envs))
    playing = set(range(len(envs)))
    while playing:
        outputs = policy.predict_on_batch(observations)
        discrete = isinstance(envs[0].action_space, gym.spaces.Discrete)
        actions = outputs.argmax(axis=1) if discrete else outputs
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
# The learner is the main process. It alone holds the weights and the step count, and it alone saves
# and restores them. A worker gets the weights with each job, so a new one needs no catching up.
#
# The learner waits for every share of the batch before it moves. Why not let each worker take its
# own step and write back its own weights, without waiting for the others? Because a step is checked
# against the policy that played the batch. By the time it arrives, that policy has been replaced.
# KL grows with the square of the distance, so two steps of `MAX_KL` in opposite directions land
# four times `MAX_KL` apart, and overwriting one with the other is a jump that nobody checked.
# Adding them is no better: two in the same direction go just as far. The price of waiting is that
# the slowest worker sets the pace.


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


def train(agent: Agent, run: Run) -> None:
    """Alternate between gathering a batch and taking one step."""
    with contextlib.ExitStack() as cleanup:
        crew = Crew(run, cleanup)
        while run.keep_going():
            episodes = gather(crew, agent, [run.new_seed() for _ in range(EPISODES_PER_UPDATE)])
            for _, _, _, rewards, *_ in episodes:
                run.step += len(rewards)
                run.record_episode(float(rewards.sum()), len(rewards))

            columns = [np.concatenate(c, dtype=np.float32) for c in zip(*episodes, strict=True)]
            observations, actions, old, rewards, next_observations, terminated, ended = columns
            values = agent.values(observations).numpy()
            next_values = agent.values(next_observations).numpy()
            advantages, y = advantages_and_targets(rewards, values, next_values, terminated, ended)
            spread = advantages.std(dtype=float).item() + 1e-8
            batch = [observations, actions, old, (advantages - advantages.mean()) / spread]

            rows = run.rng.integers(len(y), size=(CRITIC_UPDATES, BATCH_SIZE))
            run.log(value_loss=agent.compiled_fit(observations[rows], y[rows]))
            run.log(workers=len(crew.workers), **agent.update_actor(batch))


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
# In TensorBoard, `kl` stays just under `MAX_KL`, `step_length` shows how much of the full step
# survived the line search, and `accepted` is the share of batches that led to a step at all.

# %%
LESSON = "trpo_pendulum"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
MAY_CHANGE_ON_RESUME |= {"N_WORKERS", "SCHEDULER", "PATIENCE_SECONDS"}


def lesson() -> None:
    """Train, then test the best policy on 100 episodes that it has never seen."""
    env = make_env()
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    run.finish(evaluate(run.best_policy, range(1_000_000, 1_000_100)))


def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()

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
#    most runs end about where they began.
