# %% [markdown]
"""
# Lesson 12. DQN from pixels: Pong

So far somebody has measured the world for the agent: this angle, that speed. Now it gets only the
screen of a 1970s games console, and the score. It is not told which dots are the ball, or which
paddle is its own. This is the setting in which DQN made its name.

The learning rule is lesson 2's. What is new is all about pictures: how to shrink them, how to see
motion in them, and how to remember hundreds of thousands of them on a laptop.

Paper: Mnih et al., "Human-level control through deep reinforcement learning" (2015).

    pip install ale-py       # the Atari emulator and its games
    python dqn_pong.py       # train, then plot; Ctrl-C saves, and says how to go on

A game ends when one side has 21 points, and the return is ours minus theirs. You should see it lie
near -21 for some minutes, and then climb past +10 within half an hour.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.22,<2.23", "gymnasium[classic-control]>=1.4,<1.5", "numpy>=2.4,<3",
#     "matplotlib>=3.11,<4", "tqdm>=4.70,<5", "tensorboard>=2.22,<2.23",
#     "ale-py>=0.12,<0.13", "pillow",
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
from gymnasium.spaces import flatdim
from PIL import Image

# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "ALE/Pong-v5"  # any Gymnasium id with uint8 pictures and discrete actions
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 10_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 350_000  # train for at least this many steps, of FRAME_SKIP pictures each

FRAME_SKIP: int = 4  # pictures for which each action is held; more is quicker and clumsier
FRAME_SIZE: int = 42  # the side of a shrunken frame; the paper's 84 is sharper and far slower
FRAME_STACK: int = 4  # frames in one observation; with 1, nothing seems to move
ERASE_BACKGROUND: bool = True  # make the commonest shade black, so that objects stand out

GAMMA: float = 0.99  # the discount; raise it to look further ahead, and values settle later
N_STEP: int = 5  # real rewards in each target; more spreads news faster, and trusts old actions
HIDDEN_UNITS: int = 128  # the width of the dense layer; wider can learn more, and runs slower
LEARNING_RATE: float = 0.0003  # the step size; too high, and the values never settle
N_ENVS: int = 8  # environments played side by side; more makes each step cheaper
BUFFER_SIZE: int = 100_000  # frames remembered; more keeps old mistakes in mind for longer
WARMUP_STEPS: int = 10_000  # steps before learning starts; more gives the first batches variety
BATCH_SIZE: int = 32  # transitions in one update; more is steadier and slower
STEPS_PER_UPDATE: int = 6  # steps played for each update; more means less learning per step
TARGET_UPDATE_EVERY: int = 250  # updates between copies to the target network; more is slower
FINAL_EPSILON: float = 0.01  # the share of random actions in the end; more lowers the curve
EPSILON_DECAY_STEPS: int = 60_000  # steps over which epsilon falls; more explores for longer

EVAL_EVERY: int = 50_000  # steps between evaluations
EVAL_EPISODES: int = 3  # episodes in an evaluation; more picks the best policy more surely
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
    require_between(1e-9, 1, "LEARNING_RATE")
    require_between(0, 1, "FINAL_EPSILON")
    require_between(12, 256, "FRAME_SIZE")
    require_between(1, 100, "FRAME_SKIP", "FRAME_STACK", "N_STEP")
    require_between(1, 10_000, "HIDDEN_UNITS", "N_ENVS", "BATCH_SIZE", "STEPS_PER_UPDATE")
    require_between(0, 10**12, "WARMUP_STEPS")
    require_between(1, 10**12, "TARGET_UPDATE_EVERY", "EPSILON_DECAY_STEPS")
    require_between(2 * N_ENVS * (FRAME_STACK + N_STEP), 10**12, "BUFFER_SIZE")


# %% [markdown]
# ## From a screen to a frame
#
# The console draws 60 pictures a second, of 210 × 160 dots each. Nearly all of that is waste.
#
# - **Frame skip.** We hold each action for `FRAME_SKIP` pictures and add up their rewards. One
#   step now covers four times as much game. Some games draw an object only in every other
#   picture, so we keep the brighter of the last two.
# - **Shrinking.** We turn the picture grey and average it down to a 42 × 42 **frame**, a quarter
#   of the paper's area. Pong's scoreboard is cut off first. The ball is now a single dim dot.
# - **Erasing the background.** We keep only each dot's distance from the commonest shade. Most
#   of the frame is then 0, and only things that matter stir the network. The paper does not do
#   this. Switch it off for a game in which the commonest shade keeps changing.
#
# The emulator has no randomness, so an agent could learn one game by heart. Each game therefore
# opens with up to 30 pictures of random moves. A sterner cure is **sticky actions**, where the
# console now and then repeats your last action. They are off here, as in most published scores. To
# switch them on, pass `--env-kwargs '{"repeat_action_probability": 0.25}'`.


# %%
PLAYING_FIELDS = {"ALE/Pong-v5": slice(34, 194)}  # the rows to keep, in games where we know them
ATARI_OPTIONS = {"frameskip": 1, "obs_type": "grayscale", "repeat_action_probability": 0.0}


def shrink(picture: np.ndarray) -> np.ndarray:
    """Return a small grey frame, as uint8."""
    picture = picture[PLAYING_FIELDS.get(ENV_ID, slice(None))]
    grey = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture).convert("L")
    frame = np.array(grey.resize((FRAME_SIZE, FRAME_SIZE), Image.Resampling.BOX))
    if not ERASE_BACKGROUND:
        return frame
    return np.abs(frame - np.bincount(frame.ravel()).argmax()).astype(np.uint8)


class Screen(gym.Wrapper[Any, Any, Any, Any]):
    """Holds each action for a few pictures, and shows one small frame for them."""

    def __init__(self, env: gym.Env[Any, Any], atari: bool) -> None:
        super().__init__(env)
        self.atari = atari
        self.observation_space = gym.spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        picture, info = self.env.reset(seed=seed, options=options)
        for _ in range(self.np_random.integers(31) if self.atari else 0):
            picture = self.env.step(self.np_random.integers(flatdim(self.action_space)))[0]
        return shrink(picture), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        pictures, total = [], 0.0
        for _ in range(FRAME_SKIP):
            picture, reward, terminated, truncated, info = self.env.step(action)
            pictures.append(picture)
            total += finite("a reward", float(reward))
            if terminated or truncated:
                break
        picture = np.maximum.reduce(pictures[-2:]) if self.atari else picture
        return shrink(picture), total, terminated, truncated, info


def make_screen(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with small grey frames, actions counted from 0 and a time limit."""
    if atari := ENV_ID.startswith("ALE/"):
        try:
            import ale_py  # importing it registers the games
        except ImportError:
            raise Stop("Atari games need an emulator: pip install ale-py") from None
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    given: dict[str, Any] = (ATARI_OPTIONS if atari else {}) | ENV_KWARGS | options
    try:
        env = gym.make(ENV_ID, **given)
    except (gym.error.Error, ImportError, TypeError) as error:
        if isinstance(error, TypeError) and "unexpected keyword" not in str(error):
            raise  # a bug in the environment, so its author needs the traceback
        cure = "\nCheck --env-kwargs, and --env-id: one from your own file is my_module:Name-v0."
        cure = "" if "pip install" in str(error) else cure
        raise Stop(f"Cannot make {ENV_ID}: {error}{cure}") from None
    actions, seen = env.action_space, env.observation_space
    if not isinstance(actions, gym.spaces.Discrete):
        raise Stop(f"This lesson needs Discrete actions, not {actions}. For a Box, use DDPG.")
    shape = seen.shape or ()
    pictures = seen.dtype == np.uint8 and len(shape) > 1 and shape[2:] in [(), (1,), (3,)]
    require(pictures, f"This lesson needs uint8 pictures of a fixed size, grey or RGB, not {seen}.")
    unlimited = env.spec is None or env.spec.max_episode_steps is None
    env = Screen(env, atari)
    env = gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS) if unlimited else env
    from_zero = gym.spaces.Discrete(int(actions.n))
    return gym.wrappers.TransformAction(env, lambda action: int(actions.start + action), from_zero)


# %% [markdown]
# ## Seeing motion
#
# One frame shows where the ball is, but not which way it is going. As in lesson 7, the
# observation is not the whole state. DQN's answer is to make the observation a **stack** of the
# last few frames. At the start of an episode, the first frame fills the whole stack.
#
# The network begins with **convolutions**. Each slides a set of small patterns over the picture and
# reports where they match, so "a dot moving up and left" is learned once, for the whole screen. A
# dense layer then weighs up what is where. The paper's network is about ten times this size, and
# was made for 49 games and a GPU. TensorFlow will use one here too, if it finds one.
#
# The saved policy takes float32 stacks, (batch, FRAME_STACK, FRAME_SIZE, FRAME_SIZE), oldest frame
# first, with shades from 0 to 255.


# %%
def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with a stack of frames as its observation."""
    return gym.wrappers.FrameStackObservation(make_screen(**options), FRAME_STACK)


def build_network(outputs: int) -> keras.Model:
    """Return a network that maps a batch of stacks to (batch, outputs)."""
    return keras.Sequential(
        [
            keras.Input((FRAME_STACK, FRAME_SIZE, FRAME_SIZE)),
            keras.layers.Permute((2, 3, 1)),  # Keras wants the frames last, like colours
            keras.layers.Rescaling(1 / 32),  # not 1/255: the few lit dots are dim
            keras.layers.Conv2D(16, 6, strides=3, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(HIDDEN_UNITS, activation="relu"),
            keras.layers.Dense(outputs),
        ]
    )


# %% [markdown]
# ## Remembering each frame once
#
# Lesson 2's buffer would store s and s′ as float32: eight frames of four bytes a dot, for each
# step, or 5.6 GB in all. But neighbouring stacks share all their frames except one. So we keep
# every frame once, as uint8, in 0.18 GB, and build the stacks when we draw a batch.
#
# Each environment writes into a **ring** of its own: an array in which, as in lesson 2, the newest
# entry replaces the oldest. A slot holds a frame, the action and reward that *led to* it, and its
# **age**: the steps since its episode began. Two borders need care:
#
# - **An episode's edge.** Looking back, we go no further than the age allows, and repeat the first
#   frame, just as the environment did. Looking ahead, we stop before the next frame of age 0.
# - **The write position.** There the newest frame lies beside the oldest, so we draw no slot
#   that is close enough to reach across.
#
# ## Spreading the news faster
#
# A point arrives dozens of steps after the shot that won it, and a one-step target carries news
# back by one step for each copy to the target network. So we use the n-step target of lesson 3:
#
#     y = rₜ + γ·rₜ₊₁ + … + γⁿ⁻¹·rₜ₊ₙ₋₁ + γⁿ · (1 − terminated) · max Q_target(sₜ₊ₙ, ·)
#
# Strictly, that is wrong off-policy: the actions in between were chosen by an older policy. For a
# small n the gain in speed outweighs it. Near an episode's end, n shrinks to the steps left.


# %%
def require_memory(size: int) -> None:
    """Refuse now: NumPy takes memory only as it is written, so we would fail hours from now."""
    known = os.name == "posix"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 128e9
    require(size < 0.8 * memory, f"That needs {size / 1e9:,.0f} GB of memory. Lower --buffer-size.")


class ReplayBuffer:
    """The latest BUFFER_SIZE frames, in one ring for each environment."""

    def __init__(self) -> None:
        require_memory(BUFFER_SIZE * (FRAME_SIZE**2 + 16))
        self.slots = BUFFER_SIZE // N_ENVS
        shape = N_ENVS, self.slots
        self.frames = np.zeros((*shape, FRAME_SIZE, FRAME_SIZE), np.uint8)
        self.ages, self.actions = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        self.rewards, self.terminated = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self.added = np.zeros(N_ENVS, int)

    def add(
        self, ring: int, frame: np.ndarray, age: int, action: int, reward: float, terminated: bool
    ) -> None:
        """Store a frame, and the step that led to it. At age 0 there was no such step."""
        at = ring, self.added[ring] % self.slots
        self.frames[at], self.ages[at], self.actions[at] = frame, age, action
        self.rewards[at], self.terminated[at] = reward, terminated
        self.added[ring] += 1

    def ready(self) -> bool:
        """Say whether there is enough to learn from."""
        enough = self.added.sum() >= WARMUP_STEPS
        return bool(enough and self.added.min() > FRAME_STACK + N_STEP)

    def stacks(self, rings: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Rebuild the observations. A time counts all the frames ever added to its ring."""
        ages = self.ages[rings, times % self.slots]
        back = np.minimum(np.arange(FRAME_STACK)[::-1], ages[:, None])  # (batch, FRAME_STACK)
        return self.frames[rings[:, None], (times[:, None] - back) % self.slots]

    def sample(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Return s, a, the summed rewards, the state n steps on, and that state's weight in y."""
        rings = rng.integers(N_ENVS, size=BATCH_SIZE)
        added = self.added[rings]
        oldest = np.where(added > self.slots, added - self.slots + FRAME_STACK - 1, 0)
        times = rng.integers(oldest, added - N_STEP)
        # No action follows an episode's last frame, so draw those again.
        while (last := self.ages[rings, (times + 1) % self.slots] == 0).any():
            times[last] = rng.integers(oldest[last], added[last] - N_STEP)

        ahead = rings[:, None], (times[:, None] + 1 + np.arange(N_STEP)) % self.slots
        same_episode = np.cumprod(self.ages[ahead] > 0, axis=1)  # (batch, N_STEP): 1, 1, …, 0, 0
        rewards = (same_episode * self.rewards[ahead]) @ GAMMA ** np.arange(N_STEP)
        n = same_episode.sum(axis=1)
        terminated = self.terminated[rings, (times + n) % self.slots]
        discounts = (1.0 - terminated) * GAMMA**n
        return [
            self.stacks(rings, times),
            self.actions[ahead][:, 0],
            rewards.astype(np.float32),
            self.stacks(rings, times + n),
            discounts.astype(np.float32),
        ]


# %% [markdown]
# ## The agent
#
# The update is lesson 2's, with the paper's two kinds of clipping, which let one learning rate
# serve any game. Rewards are clipped to ±1 as they enter the buffer; the curve still shows the
# real score. And the **Huber loss** is a square for errors below 1 and a straight line beyond. Its
# slope is the error clipped to ±1, so one large surprise cannot shove the network.
#
# The arithmetic now costs far more than the call, so there are no bursts and no NumPy copy. We
# also leave out double DQN, whose extra pass through the network would slow every update.
#
# A checkpoint leaves out the buffer. A run that goes on plays a new warm-up before it learns.


# %%
def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Return the mean Huber loss. Both are (batch,)."""
    errors = tf.abs(values - targets)
    return tf.reduce_mean(tf.where(errors < 1, 0.5 * errors**2, errors - 0.5))


def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


class Agent:
    """A Q-network, its frozen copy, a replay buffer, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        self.buffer = ReplayBuffer()
        self.policy = self.network = build_network(flatdim(env.action_space))
        self.target_network = keras.models.clone_model(self.network)
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.optimizer.build(self.network.trainable_variables)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "network": self.network,
            "target_network": self.target_network,
            "optimizer": self.optimizer,
        }
        self.q_values = tf.function(lambda stacks: self.network(tf.cast(stacks, tf.float32)))
        self.learn = tf.function(self.update)

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) for each observation, as (batch,)."""
        return tf.reduce_max(self.q_values(observations), axis=1)

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Take one gradient step on a batch from the buffer."""
        stacks, actions, rewards, later_stacks, discounts = batch
        if self.optimizer.iterations % TARGET_UPDATE_EVERY == 0:  # the first update included
            for old, new in zip(self.target_network.weights, self.network.weights, strict=True):
                old.assign(new)

        later_q = self.target_network(tf.cast(later_stacks, tf.float32))
        targets = rewards + discounts * tf.reduce_max(later_q, axis=1)
        with tf.GradientTape() as tape:
            q = tf.gather(self.network(tf.cast(stacks, tf.float32)), actions, batch_dims=1)
            loss = value_loss(q, targets)
        descend(self.optimizer, self.network, tape, loss)
        return {"value_loss": loss, "mean_q": tf.reduce_mean(q)}


# %% [markdown]
# ## Evaluation
#
# As in lesson 2. A good game of Pong is some 2,000 steps long, so we play only a few.


# %%
def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one greedy episode from each seed."""
    envs = [make_env() for _ in seeds]
    observations = np.stack([env.reset(seed=s)[0] for env, s in zip(envs, seeds, strict=True)])
    returns = np.zeros(len(envs))
    playing = set(range(len(envs)))
    while playing:
        actions = policy.predict_on_batch(observations).argmax(axis=1)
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
# Lesson 2's again, with its ε-greedy play. The buffer gets only the newest frame of each stack.


# %%
def epsilon_at(step: int) -> float:
    """Return ε after this many environment steps."""
    progress = min(step / EPSILON_DECAY_STEPS, 1.0)
    return 1.0 + progress * (FINAL_EPSILON - 1.0)


def epsilon_greedy(q_values: np.ndarray, epsilon: float, rng: np.random.Generator) -> list[int]:
    """Pick one action for each row of `q_values`, which is (environments, actions)."""
    choices, greedy = q_values.shape[1], q_values.argmax(axis=1)
    return [int(rng.integers(choices) if rng.random() < epsilon else best) for best in greedy]


def train(agent: Agent, run: Run) -> None:
    """Alternate between playing and learning."""
    envs = [make_env() for _ in range(N_ENVS)]
    stacks = np.stack([env.reset(seed=run.new_seed())[0] for env in envs])
    returns, lengths = [0.0] * N_ENVS, [0] * N_ENVS
    for i in range(N_ENVS):
        agent.buffer.add(i, stacks[i, -1], 0, 0, 0.0, False)
    while run.keep_going():
        epsilon = epsilon_at(run.step)
        actions = epsilon_greedy(agent.q_values(stacks).numpy(), epsilon, run.rng)
        for i, env in enumerate(envs):
            run.step += 1
            stacks[i], reward, terminated, truncated, _ = env.step(actions[i])
            returns[i] += float(reward)
            lengths[i] += 1
            clipped = min(max(float(reward), -1.0), 1.0)
            agent.buffer.add(i, stacks[i, -1], lengths[i], actions[i], clipped, terminated)
            if terminated or truncated:
                run.record_episode(returns[i], lengths[i])
                stacks[i], returns[i], lengths[i] = env.reset()[0], 0.0, 0
                agent.buffer.add(i, stacks[i, -1], 0, 0, 0.0, False)
            if run.step % STEPS_PER_UPDATE == 0 and agent.buffer.ready():
                run.log(epsilon=epsilon, **agent.learn(agent.buffer.sample(run.rng)))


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
# The curve is flat at first, while the network finds out what a ball is. In that time the `length`
# column of `episodes.csv` is the better sign: games get longer before they get closer.

# %%
LESSON = "dqn_pong"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


def lesson() -> None:
    """Train, then test the best policy on 20 episodes from new seeds."""
    env = make_env()
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    run.finish(evaluate(run.best_policy, range(1_000_000, 1_000_020)))


def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()

# %% [markdown]
# ## Try this
#
# Pong is slow to experiment on. Comet, a tiny game in which you say which way a dot is flying,
# takes seconds. Perfect play scores 9.5. From the top of a checkout, start with:
#
#     python advanced/dqn_pong.py --env-id lesson_envs:Comet-v0 --frame-skip 1 --frame-size 18 \
#         --gamma 0.5 --warmup-steps 500 --epsilon-decay-steps 1000 --total-steps 4000
#
# 1. `--frame-stack 1`. The agent can no longer see which way the comet flies. It stays at 5, the
#    score of a guess.
# 2. `--erase-background false`. The same information is there, as a small change in a bright
#    picture. Learning takes longer.
# 3. `--n-step 1`. A little quicker, here. Comet pays at once for each action, so the later rewards
#    in a target are only noise. Several steps pay off when, as in Pong, the reward comes late.
