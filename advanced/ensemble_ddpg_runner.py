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

You should see the return climb from about -550 to about -200 in some five minutes. This lesson
starts processes, so it runs only as a script. You can still read it as a notebook.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.22,<2.23", "gymnasium[classic-control]>=1.4,<1.5", "numpy>=2.4,<3",
#     "matplotlib>=3.11,<4", "tqdm>=4.70,<5", "tensorboard>=2.22,<2.23",
#     "distributed>=2026.11,<2027", "cloudpickle", "gymnasium[mujoco]>=1.4,<1.5",
# ]
# ///
from __future__ import annotations

import functools
import importlib.util
import logging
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
START_FROM: str = ""  # an earlier run's folder: every head begins as a copy of one of its heads
START_HEAD: int = 0  # which of that run's heads, counted from 0

N_WORKERS: int = 2  # local worker processes; more is faster, up to one for each core
SCHEDULER: str = ""  # a Dask scheduler's address; all its workers then play, and no local ones
PATIENCE_SECONDS: float = 60.0  # how long to wait with no scheduler or no workers before stopping

EVAL_EVERY: int = 15_000  # steps between evaluations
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
    require_between(1e-9, 1, "ACTOR_LEARNING_RATE", "CRITIC_LEARNING_RATE", "TAU")
    require_between(0, 10, "FIRST_NOISE", "FINAL_NOISE")
    require_between(0, 10**12, "WARMUP_STEPS", "START_HEAD")
    require_between(1, 10**12, "BUFFER_SIZE", "NOISE_HALF_LIFE")
    require_between(1e-3, 1_000, "UPDATES_PER_STEP")
    require_between(1, 100, "N_HEADS")
    require_between(2, 10_000, "HIDDEN_UNITS")
    require_between(1, 10_000, "BATCH_SIZE", "UPDATES_PER_BURST")
    require_between(1, 256, "N_WORKERS")
    require_between(1, 10**6, "PATIENCE_SECONDS")
    has_dask = importlib.util.find_spec("distributed")
    require(has_dask or not SCHEDULER, "A cluster needs Dask: pip install distributed")
    require(not IN_NOTEBOOK, f"This lesson starts processes. Run it as: python {LESSON}.py")


# %% [markdown]
# ## A runner that does as it is told
#
# We take lesson 6's cheetah and change its job. It is shown a **target speed**, from 2 metres a
# second backwards to 2 forwards, and every step costs the gap between that and its own speed. The
# target changes without warning, about five times in an episode of 500 steps.
#
# The step across a change is a bad one to learn from. Its reward belongs to the old target and its
# s′ to the new, so its y jumps for a reason that has nothing to do with the action. The environment
# marks that step with `info["target_changed"]`, and we drop it. The critic then values each state
# as if its target speed were to last for ever, which is slightly wrong and much less noisy. Your
# own environment can use the same mark.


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
        self.target = self.np_random.uniform(-2, 2)
        return np.append(body, self.target), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        body, _, _, _, info = self.env.step(action)
        reward = -abs(info["x_velocity"] - self.target)
        info = {"target_speed": self.target, "target_changed": self.np_random.random() < 0.01}
        if info["target_changed"]:
            self.target = self.np_random.uniform(-2, 2)
        return np.append(body, self.target), reward, False, False, info


OWN_ENV = gym.envs.registration.EnvSpec(
    "TargetSpeedRunner-v0",
    lambda **options: TargetSpeed(**options),  # gym.make takes no bare wrapper class
    max_episode_steps=500,
)


def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, flat actions and a time limit."""
    try:
        env = gym.make(OWN_ENV if OWN_ENV.id == ENV_ID else ENV_ID, **ENV_KWARGS | options)
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
            raise  # a bug in the environment, so its author needs the traceback
        cure = "\nCheck --env-kwargs, and --env-id: one from your own file is my_module:Name-v0."
        cure = "" if "pip install" in str(error) else cure
        raise Stop(f"Cannot make {ENV_ID}: {error}{cure}") from None
    actions, seen = env.action_space, env.observation_space
    if not isinstance(actions, gym.spaces.Box) or not np.issubdtype(actions.dtype, np.floating):
        raise Stop(
            f"This lesson needs a Box of real actions, not {actions}. For Discrete, use DQN."
        )
    widest = float(np.abs([actions.low, actions.high]).max())  # float32's limit is no true bound
    require(widest < 1e30, f"Actions need real bounds, unlike {actions}. Set low and high.")
    require(seen.is_np_flattenable, f"Observations must have a fixed size, unlike {seen}.")
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS)

    def flatten(observation: Any) -> np.ndarray:
        # np.array copies: some environments hand out one array and keep changing it.
        return finite("an observation", np.array(gym.spaces.flatten(seen, observation), np.float32))

    def unflatten(action: np.ndarray) -> np.ndarray:
        # Clip last, since rounding can carry an action a hair past its bound.
        return action.reshape(actions.shape).astype(actions.dtype).clip(actions.low, actions.high)

    flat = gym.spaces.Box(-np.inf, np.inf, (gym.spaces.flatdim(seen),))
    env = gym.wrappers.TransformObservation(env, flatten, flat)
    env = gym.wrappers.TransformAction(env, unflatten, gym.spaces.flatten_space(actions))
    return gym.wrappers.TransformReward(env, lambda reward: finite("a reward", float(reward)))


def action_range(env: gym.Env[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the radius of each action's range."""
    assert isinstance(env.action_space, gym.spaces.Box)
    low, high = env.action_space.low.astype(float), env.action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


# %% [markdown]
# ## One trunk, several heads
#
# A lone DDPG agent tends to settle into the first gait that works. Several agents that start out
# differently try different things, and each learns from the others' episodes through the buffer.
#
# They would all have to learn the same basic facts about the body, so they share their lower
# layers, the **trunk**. Only the top two layers, a **head**, are each one's own. The actors share
# one trunk and the critics another.
#
# A network maps (batch, heads, inputs) to (batch, heads, outputs), so each head can be given
# different transitions. A `Dense` layer treats all heads alike. An `EinsumDense` has one matrix for
# each: in its formula b is the batch, h the head, and i and o are the inputs and outputs.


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
    return weights[:-4] + [w[head] for w in weights[-4:]]


def numpy_forward(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    """Do what `build_network` does. `weights` is matrix, bias, matrix, bias, and so on."""
    for i in range(0, len(weights) - 2, 2):
        x = np.maximum(x @ weights[i] + weights[i + 1], 0)
    return x @ weights[-2] + weights[-1]


def check_numpy_forward(network: keras.Model) -> None:
    """Stop, if the workers would play another policy than the one that we train."""
    noise = np.random.default_rng(0).standard_normal
    weights = [0.2 * noise(w.shape, np.float32) for w in network.trainable_variables]
    sizes = np.geomspace(0.1, 30, 16, dtype=np.float32)  # small inputs and large ones
    x = sizes[:, None, None] * noise((16, *network.input_shape[1:]), np.float32)
    expected = network.stateless_call(weights, network.non_trainable_variables, x)[0][:, 0]
    with contextlib.suppress(ValueError, IndexError):  # they are not matrices and biases in turn
        if np.allclose(numpy_forward(one_head(weights, 0), x[:, 0]), expected, 0.005, 0.05):
            return
    raise Stop("The workers play with numpy_forward and one_head. Edit them to match the network.")


# %% [markdown]
# ## Deciding together
#
# At test time every actor proposes an action, every critic scores every proposal, and the one with
# the best mean score is played. An actor climbs its own critic, mistakes and all. The other critics
# seldom share the same mistake, so they outvote it. The whole vote is inside the saved policy.


# %%
def build_policy(actor: keras.Model, critic: keras.Model, env: gym.Env[Any, Any]) -> keras.Model:
    """Return a model from observations to the winning action, in the environment's units."""
    ops, to_every_head = keras.ops, keras.layers.RepeatVector(N_HEADS)
    observations = keras.Input(actor.input_shape[2:])
    proposals = ops.tanh(actor(to_every_head(observations)))  # (batch, actors, action)
    pairs = ops.concatenate([to_every_head(observations), proposals], axis=2)
    scores = critic(to_every_head(ops.reshape(pairs, (-1, pairs.shape[2]))))  # a row for each pair
    means = ops.mean(ops.reshape(scores, (-1, N_HEADS, N_HEADS)), axis=2)  # over the critics
    winner = ops.one_hot(ops.argmax(means, axis=1), N_HEADS)
    action = ops.sum(proposals * ops.expand_dims(winner, 2), axis=1)
    centre, radius = action_range(env)
    stretch = keras.layers.Rescaling(radius.tolist(), offset=centre.tolist())
    return keras.Model(observations, stretch(action))


# %% [markdown]
# ## One buffer, separate draws
#
# The buffer is lesson 4's, except that each head draws a batch of its own. Heads that were fed the
# very same batches would have little reason to stay different.


# %%
def require_memory(size: int) -> None:
    """Refuse now: NumPy takes memory only as it is written, so we would fail hours from now."""
    known = os.name == "posix"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 128e9
    require(size < 0.8 * memory, f"That needs {size / 1e9:,.0f} GB of memory. Lower --buffer-size.")


class ReplayBuffer:
    """The latest BUFFER_SIZE transitions, as one array for each part."""

    def __init__(self, inputs: int, outputs: int) -> None:
        shapes = [(inputs,), (outputs,), (), (inputs,), ()]  # s, a, r, s′, terminated
        require_memory(4 * BUFFER_SIZE * (2 * inputs + outputs + 2))
        self.columns = [np.zeros((BUFFER_SIZE, *shape), np.float32) for shape in shapes]
        self.added = np.array(0)  # an array, so that a checkpoint can restore it in place
        self.variables = [self.added, *self.columns]

    def add(self, *transition: Any) -> None:
        row = int(self.added) % BUFFER_SIZE  # wraps around to the oldest
        for column, value in zip(self.columns, transition, strict=True):
            column[row] = value
        self.added += 1

    def sample(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Draw the batches for one burst. Each array is (updates, BATCH_SIZE, N_HEADS, ...)."""
        filled = min(int(self.added), BUFFER_SIZE)  # the other rows are still zeros
        rows = rng.integers(filled, size=(UPDATES_PER_BURST, BATCH_SIZE, N_HEADS))
        return [column.take(rows, axis=0) for column in self.columns]


# %% [markdown]
# ## The update rule
#
# Lesson 4's, once for each head: its critic learns from its own target networks, and its actor
# climbs its own critic. Every array just has one more axis. The trunks get the gradients of all
# heads together.


# %%
def td_targets(rewards: tf.Tensor, next_values: tf.Tensor, terminated: tf.Tensor) -> tf.Tensor:
    """Return y. Everything is (batch, heads), and `terminated` is 0 or 1."""
    return rewards + GAMMA * (1.0 - terminated) * next_values


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch, heads)."""
    return tf.reduce_mean(tf.square(values - targets))


def rate(critic: keras.Model, observations: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """Return Q(s, a) as (batch, heads)."""
    return critic(tf.concat([observations, actions], axis=2))[:, :, 0]


def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


def soft_update(target_network: keras.Model, network: keras.Model) -> None:
    """Move each of the target's weights a share TAU of the way to the network's."""
    pairs = zip(target_network.trainable_variables, network.trainable_variables, strict=True)
    for old, new in pairs:
        old.assign(old + TAU * (new - old))


# %% [markdown]
# ## Starting from one trained head
#
# The winners taught their runner in stages, first to sprint and then to follow orders. Each stage
# began with every head a copy of one trained head. `START_FROM` does that, from another run's last
# checkpoint. The copies soon drift apart again, since they draw different batches.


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
        if START_FROM and not resuming:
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
        observations, actions, rewards, next_observations, terminated = batch
        next_actions = tf.tanh(self.target_actor(next_observations))
        next_values = rate(self.target_critic, next_observations, next_actions)
        targets = td_targets(rewards, next_values, terminated)
        with tf.GradientTape() as tape:
            critic_loss = value_loss(rate(self.critic, observations, actions), targets)
        descend(self.critic_optimizer, self.critic, tape, critic_loss)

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
# ## A worker
#
# One job is one episode, played from start to end by a single head, picked at random. Noise jiggles
# single actions; a different head tries a whole different way of running, and sticks to it long
# enough to find out whether it works. The noise itself fades as the run goes on.


# %%
def noise_at(step: int) -> float:
    """Return the noise's spread after this many environment steps."""
    return float(FINAL_NOISE + (FIRST_NOISE - FINAL_NOISE) * 0.5 ** (step / NOISE_HALF_LIFE))


class Player:
    """What lives on a worker: an environment, made when it is first needed."""

    env: Any = None

    def play(self, weights: list[np.ndarray], noise: float, seed: int) -> tuple[Any, float, int]:
        """Return an episode's s, a, r, s′ and terminated, then its return and its length."""
        self.env = self.env or make_env()
        rng = np.random.default_rng([seed, 1])  # not the environment's own stream
        centre, radius = action_range(self.env)
        observation, steps, kept, ended = self.env.reset(seed=seed)[0], [], [], False
        while not ended:
            action = np.tanh(numpy_forward(weights, observation))
            action = np.clip(action + rng.normal(0.0, noise, action.shape), -1.0, 1.0)
            sent = centre + radius * action
            next_observation, reward, terminated, truncated, info = self.env.step(sent)
            steps.append((observation, action, reward, next_observation, terminated))
            kept.append(not info.get("target_changed"))
            observation, ended = next_observation, terminated or truncated
        columns = [np.array(column, np.float32)[kept] for column in zip(*steps, strict=True)]
        return columns, sum(float(step[2]) for step in steps), len(steps)


# %% [markdown]
# ## Workers here, or anywhere
#
# The same cell as in lesson 9, so skip it. This time we wait for the first result, not for all.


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
# The ensemble votes, without noise. On the runner we also report how far its speed was from the
# target, on average, beside the best that any one constant speed could do on the same episodes.
# That speed is the median of the targets.


# %%
def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one greedy episode from each seed."""
    envs = [make_env() for _ in seeds]
    observations = np.stack([env.reset(seed=s)[0] for env, s in zip(envs, seeds, strict=True)])
    returns, targets = np.zeros(len(envs)), []
    playing = set(range(len(envs)))
    while playing:
        actions = policy.predict_on_batch(observations)
        for i in sorted(playing):
            observations[i], reward, terminated, truncated, info = envs[i].step(actions[i])
            returns[i] += float(reward)
            targets.append(info.get("target_speed", 0.0))
            if terminated or truncated:
                playing.remove(i)
                envs[i].close()
    scores = {"mean_return": returns.mean(), "std_return": returns.std()}
    if OWN_ENV.id == ENV_ID:
        scores["speed_error"] = -returns.sum() / len(targets)
        scores["constant_speed_error"] = np.abs(targets - np.median(targets)).mean()
    return scores


# %% [markdown]
# ## The training loop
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
    with contextlib.ExitStack() as cleanup:
        crew = Crew(run, cleanup)
        while run.keep_going():
            for columns, total, length in crew.results(futures.FIRST_COMPLETED):
                for transition in zip(*columns, strict=True):
                    agent.buffer.add(*transition)
                run.step += length
                run.record_episode(total, length)
            for name in crew.idle():
                head = int(run.rng.integers(N_HEADS))
                crew.submit(name, one_head(weights, head), noise_at(run.step), run.new_seed())

            due = UPDATES_PER_STEP * (run.step - WARMUP_STEPS) if agent.buffer.added else 0
            for _ in range(int(due - int(agent.actor_optimizer.iterations)) // UPDATES_PER_BURST):
                if run.interrupted:
                    break
                new_weights, signals = agent.learn(agent.buffer.sample(run.rng))
                weights = [w.numpy() for w in new_weights]
                run.log(noise=noise_at(run.step), workers=len(crew.workers), **signals)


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
# A runner that stands still scores about −500. Even a perfect one cannot reach 0, since it takes
# time to change speed. The grey dots are widely spread, as some episodes ask for higher speeds.

# %%
LESSON = "ensemble_ddpg_runner"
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
# Pendulum is quicker than the runner. Start with:
#
#     python ensemble_ddpg_runner.py --env-id Pendulum-v1 --warmup-steps 1000 --total-steps 12000
#
# 1. `--n-heads 1`. Plain DDPG, and it does about as well. It did better on the runner, too, in
#    our one trial of each. An ensemble is insurance against a poor gait on a hard task, and on an
#    easy one you only pay the premium.
# 2. `--updates-per-step 0.1`. A fifth as many updates on the same steps. The run ends with the
#    pendulum still hanging.
# 3. `--noise-half-life 500`. The noise is nearly down to its floor within ten episodes, and the
#    agent learns about as well. Pendulum's random starts do most of its exploring.
