# %% [markdown]
"""
# Lesson 4. DDPG: when the action is a number

A pendulum hangs from a motor that is too weak to lift it. The agent must rock it to and fro, swing
it up and hold it there. Its action is no longer left or right but a torque: any number from -2
to 2. Most of the physical world is like that.

DQN picked its action by comparing them all, which cannot be done with infinitely many. Deep
deterministic policy gradient, DDPG, keeps the rest of DQN, and trains a second network to name the
best action directly.

Paper: Lillicrap et al., "Continuous control with deep reinforcement learning" (2016).

    python ddpg_pendulum.py               # train, then plot
    python ddpg_pendulum.py --noise 0.5   # every constant is also a flag; --help lists them

You should see the return climb from about -1,200 to about -150 in about twenty seconds. The
average cannot reach 0, since most starts need a swing up.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.22,<2.23", "gymnasium[classic-control]>=1.4,<1.5", "numpy>=2.4,<3",
#     "matplotlib>=3.11,<4", "tqdm>=4.70,<5", "tensorboard>=2.22,<2.23",
# ]
# ///
from __future__ import annotations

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
ENV_ID: str = "Pendulum-v1"  # any Gymnasium id with bounded Box actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 10_000  # train for at least this many environment steps

GAMMA: float = 0.98  # the discount; raise it to look further ahead, and values settle later
HIDDEN_UNITS: int = 64  # the width of the networks; wider can learn more, and runs slower
ACTOR_LEARNING_RATE: float = 0.002  # the actor's step size; too high, and it outruns the critic
CRITIC_LEARNING_RATE: float = 0.002  # the critic's step size; too high, and values never settle
BUFFER_SIZE: int = 100_000  # transitions remembered; more keeps old mistakes in mind for longer
WARMUP_STEPS: int = 1_000  # random steps before learning starts; more sees more of the world
BATCH_SIZE: int = 128  # transitions in one update; more is steadier and slower
STEPS_PER_BURST: int = 50  # steps played between bursts; more means less learning per step
UPDATES_PER_BURST: int = 50  # updates in one burst; more gets more out of each step
TAU: float = 0.02  # how far target networks move in one update; higher is quicker, less steady
NOISE: float = 0.2  # the spread of exploration noise, where actions run from -1 to 1

EVAL_EVERY: int = 1_000  # steps between evaluations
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
    require_between(0, 10, "NOISE")
    require_between(0, 10**12, "WARMUP_STEPS")
    require_between(1, 10**12, "BUFFER_SIZE")
    require_between(1, 10_000, "HIDDEN_UNITS", "BATCH_SIZE", "STEPS_PER_BURST", "UPDATES_PER_BURST")


# %% [markdown]
# ## The environment
#
# The agent sees the cosine and sine of the pendulum's angle, and its rate of turn. Each step
# costs up to about 16 points, mostly for being far from upright, so all rewards are negative and
# the best is 0. An episode starts at a random angle and is `truncated` after 200 steps. It is
# never `terminated`.
#
# Gymnasium calls a range of real-valued actions a **Box**: an array of numbers, each with a lower
# and an upper bound. `make_env` is as before, except that it takes actions as a flat vector, and
# gives them the environment's own shape.


# %%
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
# ## The actor and the critic
#
# The critic is DQN's Q(s, a), rearranged. It cannot have one output for each action, so it takes
# the action as an input, beside the state, and has a single output.
#
# The actor, μ(s) (mu), is **deterministic**: it gives one action, not probabilities. Its job is
# to be the argmax that we can no longer compute:
#
#     μ(s) ≈ the a with the highest Q(s, a)          V(s) = Q(s, μ(s))
#
# Both are the plain network of lesson 2, and the actor plays in NumPy in the same way.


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


# %% [markdown]
# ## Actions of any size
#
# One motor's range is −2 to 2 and another's 0 to 500. So that the same constants suit both, the
# agent works with actions from −1 to 1 throughout. We squash the actor's output into that range
# with tanh, and stretch it only on its way out to the environment:
#
#     the environment's action = centre + radius · a
#
# The saved policy has both steps built in, so it needs nothing from this file.


# %%
def action_range(env: gym.Env[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the radius of each action's range."""
    assert isinstance(env.action_space, gym.spaces.Box)
    low, high = env.action_space.low.astype(float), env.action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


def build_policy(actor: keras.Model, env: gym.Env[Any, Any]) -> keras.Model:
    """Return a model that shares the actor's weights, and answers in the environment's units."""
    centre, radius = action_range(env)
    stretch = keras.layers.Rescaling(radius.tolist(), offset=centre.tolist())
    squash = keras.layers.Activation("tanh")
    return keras.Sequential([keras.Input(actor.input_shape[1:]), actor, squash, stretch])


# %% [markdown]
# ## Exploring and remembering
#
# A deterministic actor tries nothing new, so in training we add noise to its action. The noise is
# **Gaussian**, drawn from a bell curve, and its **spread** (standard deviation) is `NOISE`. The
# paper's noise drifts slowly, to suit things with inertia; later work found that plain noise
# does as well. During the warm-up, actions are wholly random.
#
# Like DQN, DDPG is off-policy. Its replay buffer differs only in that an action is a vector.


# %%
def noisy_action(action: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add noise, and clip, so that the buffer records the action that was really taken."""
    return np.clip(action + rng.normal(0.0, NOISE, action.shape), -1.0, 1.0)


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
# ## The update rule
#
# **The critic** learns as in DQN, with the actor in place of the max. Each network has a target
# copy, and y comes from those:
#
#     y = r + γ · (1 − terminated) · Q_target(s′, μ_target(s′))
#     critic loss = mean((Q(s, a) − y)²)
#
# Pendulum's episodes end only by the clock, so the second term is always there. To drop it on
# `truncated` would teach that one step in 200, which looks like any other, ends all costs.
#
# **The actor** needs no log-probability trick. We still cannot differentiate the game, but the
# critic stands in for it, and the critic is a network. It can tell us which way to nudge an action
# to raise its value. So feed the actor's action into the critic, and backpropagate through both:
#
#     actor loss = −mean(Q(s, μ(s)))
#
# Only the actor's weights may follow this gradient: the critic's would simply raise Q for every
# action. Old experience is fine here, as the actor takes only states from the buffer.
#
# **The target networks** are not copied now and then, as in DQN. After each update, each of their
# weights moves a small share τ (`TAU`) of the way to the learning network's: a **soft update**.
#
#     target ← target + τ · (learning − target)


# %%
def td_targets(rewards: tf.Tensor, next_values: tf.Tensor, terminated: tf.Tensor) -> tf.Tensor:
    """Return y. Everything is (batch,), and `terminated` is 0 or 1."""
    return rewards + GAMMA * (1.0 - terminated) * next_values


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


def rate(critic: keras.Model, observations: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """Return Q(s, a) as (batch,)."""
    return critic(tf.concat([observations, actions], axis=1))[:, 0]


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
# Four networks, two of which learn. As in lesson 2, updates come in compiled bursts.


# %%
class Agent:
    """An actor, a critic, their targets, a replay buffer, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        outputs = gym.spaces.flatdim(env.action_space)
        self.buffer = ReplayBuffer(inputs, outputs)
        self.actor = build_network(inputs, outputs)
        self.critic = build_network(inputs + outputs, 1)
        self.target_actor = keras.models.clone_model(self.actor)
        self.target_actor.set_weights(self.actor.get_weights())  # a clone starts out random
        self.target_critic = keras.models.clone_model(self.critic)
        self.target_critic.set_weights(self.critic.get_weights())
        self.policy = build_policy(self.actor, env)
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
        self.forward = fast_forward(self.actor)
        self.learn = tf.function(self.burst, jit_compile=True)

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) for each observation, as (batch,)."""
        return rate(self.critic, observations, tf.tanh(self.actor(observations)))

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Take one gradient step for the critic and one for the actor."""
        observations, actions, rewards, next_observations, terminated = batch
        next_actions = tf.tanh(self.target_actor(next_observations))
        next_values = rate(self.target_critic, next_observations, next_actions)
        targets = td_targets(rewards, next_values, terminated)
        with tf.GradientTape() as tape:
            critic_loss = value_loss(rate(self.critic, observations, actions), targets)
        descend(self.critic_optimizer, self.critic, tape, critic_loss)

        with tf.GradientTape() as tape:
            actor_loss = -tf.reduce_mean(self.values(observations))
        descend(self.actor_optimizer, self.actor, tape, actor_loss)

        soft_update(self.target_actor, self.actor)
        soft_update(self.target_critic, self.critic)
        return {"value_loss": critic_loss, "policy_loss": actor_loss}

    def burst(self, batches: list[tf.Tensor]) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """Run one update on each batch. Return the actor's weights and the last signals."""
        signals = {"value_loss": 0.0, "policy_loss": 0.0}
        for i in tf.range(UPDATES_PER_BURST):
            signals = self.update([column[i] for column in batches])
        return [tf.identity(w) for w in self.actor.trainable_variables], signals


# %% [markdown]
# ## Evaluation
#
# Greedy play now means the actor's own action, without noise. A pendulum that starts near the top
# scores some 300 points more than one that starts at the bottom, so every evaluation uses the
# same starts. Otherwise we would keep the luckiest policy and not the best.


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
# DQN's loop, with one environment: play some steps, learn a burst, repeat.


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
                action = np.tanh(agent.forward(weights, observation[None])[0])
                action = noisy_action(action, run.rng)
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
            new_weights, signals = agent.learn(agent.buffer.sample(run.rng))
            weights = [w.numpy() for w in new_weights]
            run.log(**signals)


# %% [markdown]
# ## What did it learn?
#
# An angle and a rate of turn are the pendulum's whole state, so this time `learned.png` leaves
# nothing out. It shows both networks as training left them. Upright and still is the centre, and
# the left and right edges are the same place: hanging straight down.
#
# Start with the critic. Its dark pits are a pendulum that hangs at rest, with all the work still
# to do. Its bright ridge is the states with just enough speed to coast up to the top. Then see how
# the actor gets onto that ridge. Red is a torque towards positive angles, and blue the reverse.
# Near the pits it mostly pushes the way the pendulum already turns, as you would a swing, and just
# beyond the ridge it brakes. It is free to choose any torque, yet nearly always pushes flat out.


# %%
def draw_learned(agent: Agent, path: Path) -> None:
    """Draw both networks over every state that the pendulum has."""
    angles, turns = np.meshgrid(np.linspace(-np.pi, np.pi, 101), np.linspace(-8, 8, 101))
    states = np.stack([np.cos(angles), np.sin(angles), turns], axis=-1, dtype=np.float32)
    torques = agent.policy(states.reshape(-1, 3)).numpy().reshape(angles.shape)
    values = agent.values(states.reshape(-1, 3)).numpy().reshape(angles.shape)
    figure, panels = plt.subplots(1, 2, figsize=(10, 4), sharey=True, layout="constrained")
    figure.colorbar(panels[0].pcolormesh(angles, turns, torques, cmap="RdBu_r", vmin=-2, vmax=2))
    panels[0].set_title("the actor: its torque")
    figure.colorbar(panels[1].pcolormesh(angles, turns, values))
    panels[1].set_title("the critic: V(s) = Q(s, μ(s))")
    figure.supxlabel("the pendulum's angle from upright (radians)")
    figure.supylabel("its rate of turn (radians a second)")
    figure.savefig(path, dpi=120)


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
# The grey dots settle into bands, near 0, −120 and −240: one for each number of swings that the
# starting angle calls for. That spread is the task's, and no amount of learning removes it.

# %%
LESSON = "ddpg_pendulum"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


def lesson() -> None:
    """Train, then test the best policy on 100 episodes that it has never seen."""
    env = make_env()
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    if ENV_ID == "Pendulum-v1":
        run.write("learned.png", lambda path: draw_learned(agent, path))
    run.finish(evaluate(run.best_policy, range(1_000_000, 1_000_100)))


def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()

# %% [markdown]
# ## Try this
#
# 1. `--tau 0.001`. This is the paper's value, meant for runs of millions of steps. The target
#    networks now trail about a thousand updates behind, and the run ends before the pendulum is
#    mastered.
# 2. `--gamma 0.8`. A swing up pays off dozens of steps later, but the agent looks only about five
#    ahead. It improves at first, and then levels off well short of the usual score.
# 3. `--noise 1`. The training curve is far worse, yet the evaluations are as good as ever. That is
#    off-policy learning: it finds a steady hand from the experience of a shaky one.
