# %% [markdown]
"""
# Lesson 6. SAC: win, and keep your options open

A two-legged cheetah with six motors must learn to run. DDPG (lesson 4) can do that on a good day,
but it has two faults. Its actor seeks out the critic's mistakes, and it explores with noise whose
size we have to guess. Soft actor-critic, SAC, keeps DDPG's buffer, target networks and loop, and
adds:

- a second critic, and the habit of believing the more cautious of the two;
- a random actor that is paid for its entropy, and so chooses its own noise, state by state.

Papers: Haarnoja et al., "Soft actor-critic" and "Soft actor-critic algorithms and applications"
(both 2018).

    pip install "gymnasium[mujoco]"       # the physics engine
    python sac_cheetah.py                 # train, then plot; --help lists the flags

You should see the return climb from about -200 to more than 3,000 in about four minutes.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.22,<2.23", "gymnasium[classic-control]>=1.4,<1.5", "numpy>=2.4,<3",
#     "matplotlib>=3.11,<4", "tqdm>=4.70,<5", "tensorboard>=2.22,<2.23",
#     "gymnasium[mujoco]>=1.4,<1.5",
# ]
# ///
from __future__ import annotations

import math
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

# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "HalfCheetah-v5"  # any Gymnasium id with bounded Box actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 100_000  # train for at least this many environment steps

GAMMA: float = 0.98  # the discount; raise it to look further ahead, and values settle later
HIDDEN_UNITS: int = 128  # the width of the networks; wider can learn more, and runs slower
LEARNING_RATE: float = 0.001  # the step size of everything; too high, and values never settle
BUFFER_SIZE: int = 300_000  # transitions remembered; more keeps old mistakes in mind for longer
WARMUP_STEPS: int = 5_000  # random steps before learning starts; more sees more of the world
BATCH_SIZE: int = 128  # transitions in one update; more is steadier and slower
STEPS_PER_BURST: int = 50  # steps played between bursts; more means less learning per step
UPDATES_PER_BURST: int = 50  # updates in one burst; more gets more out of each step
TAU: float = 0.01  # how far target networks move in one update; higher is quicker, less steady
TEMPERATURE: float = 0.2  # the price of entropy, or its first value; higher acts more at random
LEARN_TEMPERATURE: bool = True  # steer the temperature so as to hold the entropy at its goal

EVAL_EVERY: int = 10_000  # steps between evaluations
EVAL_EPISODES: int = 5  # episodes in an evaluation; more picks the best policy more surely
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
    require_between(1e-9, 1, "LEARNING_RATE", "TAU")
    require_between(0, 1_000, "TEMPERATURE")
    require(
        TEMPERATURE or not LEARN_TEMPERATURE, "--temperature 0 needs --learn-temperature false."
    )
    require_between(0, 10**12, "WARMUP_STEPS")
    require_between(1, 10**12, "BUFFER_SIZE")
    require_between(1, 10_000, "HIDDEN_UNITS", "BATCH_SIZE", "STEPS_PER_BURST", "UPDATES_PER_BURST")


# %% [markdown]
# ## The environment
#
# The agent sees 17 numbers, the body's pose and speeds, and sets six torques. Its reward is its
# forward speed, less a small charge for effort. Nothing ends an episode but the limit of 1,000
# steps. `make_env` is lesson 4's.

# %%
try:
    import mujoco

    # Gymnasium's cheetah uses an old setting, and MuJoCo would say so for each copy that we make.
    mujoco.set_mju_user_warning(lambda text: None if "settotalmass" in text else print(text))
except ImportError:
    pass  # other environments do without it, and `make_env` says how to install it


def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, flat actions and a time limit."""
    try:
        env = gym.make(ENV_ID, **ENV_KWARGS | options)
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


# %% [markdown]
# ## Two critics
#
# A critic is a little wrong everywhere, and the actor climbs towards wherever it is wrong on the
# high side. Those flattering values then enter the targets, and the error feeds on itself. It is
# the fault that double DQN eased in lesson 2.
#
# So we train **twin critics**, Q₁ and Q₂, on the same data from different first weights, and use
# the smaller of their two answers. Their errors differ somewhat, so that is less often too high.
# An error on the low side does less harm, because the actor steers away from it.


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


def build_critics(inputs: int) -> keras.Model:
    """Return two separate networks as one model, which maps (batch, inputs) to (batch, 2)."""
    x = keras.Input((inputs,))
    twins = [build_network(inputs, 1)(x) for _ in range(2)]
    return keras.Model(x, keras.layers.Concatenate()(twins))


def rate(critics: keras.Model, observations: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """Return Q₁(s, a) and Q₂(s, a) as (batch, 2)."""
    return critics(tf.concat([observations, actions], axis=1))


# %% [markdown]
# ## An actor that draws its actions
#
# For each motor the actor gives a mean m and the log of a spread σ. As in lesson 5 we draw from
# that Gaussian. But where PPO clipped the result, we squash it with tanh, which has a gradient
# everywhere:
#
#     u = m + σ·z,  where z is standard Gaussian noise          a = tanh(u)
#
# Written this way, the chance is all in z, and a is a smooth function of the actor's outputs. So
# we can backpropagate from the critic through a, just as in DDPG. This is the
# **reparameterisation trick**.
#
# We will need log π(a | s). Squashing packs a wide range of u into a narrow range of a, which
# raises the density there by one over the slope of tanh. Summed over the motors,
#
#     log π(a | s) = Σ [ −z²/2 − log σ − log(2·3.14…)/2  −  log(1 − tanh²(u)) ]
#
# Do not type in that last term as it stands. In float32, tanh(10) is exactly 1, and the log of 0
# ends the run. This form is equal to it and stays finite, with softplus(x) = log(1 + eˣ):
#
#     log(1 − tanh²(u)) = 2·(log 2 − u − softplus(−2u))


# %%
LOG_SPREAD_RANGE = (-10.0, 2.0)  # keeps σ from vanishing or exploding


def squashed_gaussian(outputs: tf.Tensor, noise: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Return a, (batch, motors), and log π, (batch,). `outputs` is all m, then all log σ."""
    mean, log_spread = tf.split(outputs, 2, axis=1)
    log_spread = tf.clip_by_value(log_spread, *LOG_SPREAD_RANGE)
    u = mean + tf.exp(log_spread) * noise
    log_gaussian = -0.5 * tf.square(noise) - log_spread - 0.5 * math.log(2 * math.pi)
    log_slope = 2.0 * (math.log(2.0) - u - tf.nn.softplus(-2.0 * u))
    return tf.tanh(u), tf.reduce_sum(log_gaussian - log_slope, axis=1)


def sample_action(outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Make the same draw for one state, in NumPy, for playing."""
    mean, log_spread = outputs.reshape(2, -1)
    return np.tanh(rng.normal(mean, np.exp(log_spread.clip(*LOG_SPREAD_RANGE))))


def action_range(env: gym.Env[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the radius of each action's range."""
    assert isinstance(env.action_space, gym.spaces.Box)
    low, high = env.action_space.low.astype(float), env.action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


def build_policy(actor: keras.Model, env: gym.Env[Any, Any]) -> keras.Model:
    """Return the greedy policy, tanh(m), which answers in the environment's units."""
    centre, radius = action_range(env)
    x = keras.Input(actor.input_shape[1:])
    action = keras.ops.tanh(actor(x)[:, : len(centre)])
    return keras.Model(x, keras.layers.Rescaling(radius.tolist(), offset=centre.tolist())(action))


# %% [markdown]
# ## Playing and remembering
#
# Lesson 4's, unchanged: the actor plays in NumPy, and its transitions go into a replay buffer.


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
        """Draw the batches for one burst. Each array is (UPDATES_PER_BURST, BATCH_SIZE, ...)."""
        filled = min(int(self.added), BUFFER_SIZE)  # the other rows are still zeros
        rows = rng.integers(filled, size=(UPDATES_PER_BURST, BATCH_SIZE))
        return [column.take(rows, axis=0) for column in self.columns]


# %% [markdown]
# ## Entropy as a reward
#
# A3C paid its actor a small bonus β for entropy. SAC goes further and counts entropy as part of
# the reward, so that the agent also seeks states where it will be *able* to act freely later. The
# entropy H is the average of −log π, and its price is the **temperature**, α (alpha), which plays
# β's part. A value that includes this payment is called **soft** (no relation to the soft update).
# We estimate it from one action, freshly drawn from the current actor:
#
#     V(s) = min(Q₁(s, a), Q₂(s, a)) − α·log π(a | s)
#
# The rest is DDPG. Both critics are fitted to the same y, and the actor climbs V. V_target is
# the same formula with the critics' target copies. The actor has no such copy.
#
#     y = r + γ · (1 − terminated) · V_target(s′)          actor loss = −mean(V(s))
#
# ## A thermostat
#
# The right α depends on the size of the rewards, which grows as the cheetah speeds up. It is
# easier to say how much entropy we want, and let α find its own level. The paper's goal is −1
# for each motor. (With continuous actions entropy can be negative: −1 is a spread of about 0.1.)
#
#     temperature loss = log α · (H − goal)
#
# Descending this lowers α while the actor is more random than the goal, and raises it when the
# actor is less so. We learn log α, which keeps α positive.


# %%
def soft_values(twin_q: tf.Tensor, log_probabilities: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """Return V as (batch,), from `twin_q`, which is (batch, 2)."""
    return tf.reduce_min(twin_q, axis=1) - alpha * log_probabilities


def td_targets(rewards: tf.Tensor, next_values: tf.Tensor, terminated: tf.Tensor) -> tf.Tensor:
    """Return y. Everything is (batch,), and `terminated` is 0 or 1."""
    return rewards + GAMMA * (1.0 - terminated) * next_values


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


def temperature_loss(log_alpha: tf.Tensor, entropy: tf.Tensor, motors: int) -> tf.Tensor:
    """Return the thermostat's loss, for an entropy goal of −motors."""
    return log_alpha * (entropy + motors)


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
# ## The agent
#
# Updates come in compiled bursts, as before. The noise z is drawn in NumPy and handed in with the
# batches, because TensorFlow's own random numbers do not follow the seed under XLA.


# %%
class Agent:
    """An actor, twin critics and their targets, a temperature, a buffer, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        self.motors = gym.spaces.flatdim(env.action_space)
        self.buffer = ReplayBuffer(inputs, self.motors)
        self.actor = build_network(inputs, 2 * self.motors)
        self.critics = build_critics(inputs + self.motors)
        self.target_critics = keras.models.clone_model(self.critics)
        self.target_critics.set_weights(self.critics.get_weights())  # a clone starts out random
        self.policy = build_policy(self.actor, env)
        self.thermostat = keras.layers.Layer()  # a layer that holds one weight and does nothing
        self.log_alpha = self.thermostat.add_weight(shape=(), initializer="zeros")
        self.actor_optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.actor_optimizer.build(self.actor.trainable_variables)
        self.critic_optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.critic_optimizer.build(self.critics.trainable_variables)
        self.thermostat_optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.thermostat_optimizer.build(self.thermostat.trainable_variables)
        if LEARN_TEMPERATURE:
            self.log_alpha.assign(math.log(TEMPERATURE))
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "actor": self.actor,
            "critics": self.critics,
            "target_critics": self.target_critics,
            "thermostat": self.thermostat,
            "actor_optimizer": self.actor_optimizer,
            "critic_optimizer": self.critic_optimizer,
            "thermostat_optimizer": self.thermostat_optimizer,
            "buffer": self.buffer,
        }
        self.forward = fast_forward(self.actor)
        self.learn = tf.function(self.burst, jit_compile=True)

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return the critics' rating of the greedy action for each observation, as (batch,)."""
        actions, _ = squashed_gaussian(self.actor(observations), 0.0)
        return tf.reduce_min(rate(self.critics, observations, actions), axis=1)

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Take one gradient step each for the critics, the actor and the temperature."""
        observations, actions, rewards, next_observations, terminated, noise, next_noise = batch
        alpha = tf.exp(self.log_alpha) if LEARN_TEMPERATURE else tf.constant(TEMPERATURE)
        next_actions, next_log_pi = squashed_gaussian(self.actor(next_observations), next_noise)
        next_q = rate(self.target_critics, next_observations, next_actions)
        targets = td_targets(rewards, soft_values(next_q, next_log_pi, alpha), terminated)
        with tf.GradientTape() as tape:
            q = rate(self.critics, observations, actions)
            critic_loss = value_loss(q[:, 0], targets) + value_loss(q[:, 1], targets)
        descend(self.critic_optimizer, self.critics, tape, critic_loss)

        with tf.GradientTape() as tape:
            drawn, log_pi = squashed_gaussian(self.actor(observations), noise)
            values = soft_values(rate(self.critics, observations, drawn), log_pi, alpha)
            actor_loss = -tf.reduce_mean(values)
        descend(self.actor_optimizer, self.actor, tape, actor_loss)

        entropy = -tf.reduce_mean(log_pi)
        if LEARN_TEMPERATURE:
            with tf.GradientTape() as tape:
                loss = temperature_loss(self.log_alpha, entropy, self.motors)
            descend(self.thermostat_optimizer, self.thermostat, tape, loss)

        soft_update(self.target_critics, self.critics)
        losses = {"value_loss": critic_loss, "policy_loss": actor_loss}
        return losses | {"entropy": entropy, "temperature": alpha}

    def burst(self, batches: list[tf.Tensor]) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """Run one update on each batch. Return the actor's weights and the last signals."""
        signals = {"value_loss": 0.0, "policy_loss": 0.0, "entropy": 0.0, "temperature": 0.0}
        for i in tf.range(UPDATES_PER_BURST):
            signals = self.update([column[i] for column in batches])
        return [tf.identity(w) for w in self.actor.trainable_variables], signals


# %% [markdown]
# ## Evaluation
#
# Greedy play takes the middle of the Gaussian, tanh(m). Entropy was only a means of learning, and
# the curves show the environment's own rewards without it.


# %%
def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one greedy episode from each seed."""
    envs = [make_env() for _ in seeds]
    observations = np.stack([env.reset(seed=s)[0] for env, s in zip(envs, seeds, strict=True)])
    returns = np.zeros(len(envs))
    playing = set(range(len(envs)))
    while playing:
        actions = policy.predict_on_batch(observations)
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
# DDPG's, except that the actor brings its own noise.


# %%
def train(agent: Agent, run: Run) -> None:
    """Alternate between playing and learning."""
    env = make_env()
    centre, radius = action_range(env)
    observation = env.reset(seed=run.new_seed())[0]
    episode_return, episode_length = 0.0, 0
    weights = [w.numpy() for w in agent.actor.trainable_variables]
    while run.keep_going():
        for _ in range(STEPS_PER_BURST):
            if run.step < WARMUP_STEPS:
                action = run.rng.uniform(-1.0, 1.0, centre.shape)
            else:
                action = sample_action(agent.forward(weights, observation[None])[0], run.rng)
            run.step += 1
            next_observation, reward, terminated, truncated, _ = env.step(centre + radius * action)
            # Store s′ before any reset, and `terminated` alone: a time-out is no ending.
            agent.buffer.add(observation, action, reward, next_observation, terminated)
            observation = next_observation
            episode_return += float(reward)
            episode_length += 1
            if terminated or truncated:
                run.record_episode(episode_return, episode_length)
                observation, episode_return, episode_length = env.reset()[0], 0.0, 0

        if run.step >= WARMUP_STEPS:
            batches = agent.buffer.sample(run.rng)
            noises = run.rng.standard_normal((2, *batches[1].shape), np.float32)  # like the actions
            new_weights, signals = agent.learn([*batches, *noises])
            weights = [w.numpy() for w in new_weights]
            run.log(**signals)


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
# In TensorBoard, watch `entropy` fall to its goal of −6 and stay, while `temperature` moves to
# hold it there. A curve that levels off near 2,000 is often a cheetah that has learned to slide
# along on its back: `python tools/watch.py RUN_DIR --render` will tell.

# %%
LESSON = "sac_cheetah"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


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
# The cheetah is slow, so start from the pendulum, which SAC solves in seconds, and add each flag:
#
#     python sac_cheetah.py --env-id Pendulum-v1 --total-steps 7000 --warmup-steps 1000
#
# 1. `--temperature 20 --learn-temperature false`. Entropy now pays better than the task, so the
#    agent stays close to random and never holds the pendulum up.
# 2. `--temperature 0 --learn-temperature false`. With no pay for entropy, this is close to TD3, the
#    next lesson. Pendulum needs little exploring, and is solved as well as before.
# 3. `--updates-per-burst 5`. A tenth of the updates, and by the end it has learned nothing useful.
#    SAC needs so few steps only because it works so hard on each.
