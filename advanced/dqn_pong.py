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
near -21 for some minutes, and then climb past +10 within twenty minutes or so. With
`--total-steps 500000` it reaches about +19 within half an hour.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.21,<2.23", "gymnasium>=1.4,<1.5", "numpy>=2.1,<3",
#     "matplotlib>=3.10,<4", "tqdm>=4.67,<5", "tensorboard>=2.21,<2.23", "ml_dtypes!=0.7.0",
#     "ale-py>=0.12,<0.13", "pillow",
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
EVAL_EPISODES: int = 3  # episodes in an evaluation; more picks more surely, 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 20  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## From a screen to a frame
#
# The console draws 60 pictures a second, of 210 × 160 dots each. Nearly all of that is waste.
#
# - **Frame skip.** We hold each action for `FRAME_SKIP` pictures and add up their rewards. One
#   step now covers four times as much game. Some games draw an object only in every other
#   picture, so we keep the brighter of the last two.
# - **Shrinking.** We turn the picture grey and average it down to a 42 × 42 **frame**, a quarter
#   of the paper's area. Pong's scoreboard is cut off first. The ball is now a dim dot or two.
# - **Erasing the background.** We keep only each dot's distance from the commonest shade. Most
#   of the frame is then 0, and only things that matter stir the network. The paper does not do
#   this. Switch it off for a game in which the commonest shade keeps changing.
#
# The emulator has no randomness, so an agent could learn one game by heart. Each game therefore
# opens with up to 30 pictures of random moves. A sterner cure is **sticky actions**, where the
# console now and then repeats your last action. They are off here, as in most published scores. To
# switch them on, pass `--env-kwargs '{"repeat_action_probability": 0.25}'`.


# %% shared="screen"
from gymnasium.spaces import flatdim
from PIL import Image

PLAYING_FIELDS = {"ALE/Pong-v5": slice(34, 194)}  # the rows to keep, in games where we know them
ATARI_OPTIONS = {"frameskip": 1, "obs_type": "grayscale", "repeat_action_probability": 0.0}


def _usual_id() -> str:
    """An Atari game has many ids. For ale_py:Pong-v4 and its kind, return ALE/Pong-v5."""
    spec = gym.registry.get(ENV_ID.rpartition(":")[2])
    if spec and str(spec.entry_point).startswith("ale_py.") and "game" in spec.kwargs:
        return f"ALE/{spec.kwargs['game'].title().replace('_', '')}-v5"
    return ENV_ID


def shrink(picture: np.ndarray) -> np.ndarray:
    """Return a small grey frame, as uint8."""
    if rows := PLAYING_FIELDS.get(ENV_ID) or PLAYING_FIELDS.get(_usual_id()):
        picture = picture[rows]
    if picture.shape[2:] == (1,):  # Pillow wants no axis for a single colour
        picture = picture[..., 0]
    grey = Image.fromarray(picture).convert("L")
    frame = np.array(grey.resize((FRAME_SIZE, FRAME_SIZE), Image.Resampling.BOX))
    if not ERASE_BACKGROUND:
        return frame
    background = np.bincount(frame.ravel()).argmax()  # an int64, so frame − it cannot wrap around
    return np.abs(frame - background).astype(np.uint8)


class Screen(gym.Wrapper[Any, Any, Any, Any]):
    """Holds each action for a few pictures, and shows one small frame for them."""

    def __init__(self, env: gym.Env[Any, Any], atari: bool) -> None:
        super().__init__(env)
        self.atari = atari
        self.observation_space = gym.spaces.Box(0, 255, (FRAME_SIZE, FRAME_SIZE), np.uint8)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        picture, info = self.env.reset(seed=seed, options=options)
        if self.atari:
            for _ in range(self.np_random.integers(31)):  # the random opening
                picture = self.env.step(self.np_random.integers(flatdim(self.action_space)))[0]
        return shrink(picture), info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, Any]:
        pictures, total = [], 0.0
        for _ in range(FRAME_SKIP):
            picture, reward, terminated, truncated, info = self.env.step(action)
            pictures.append(picture)
            total += finite("a reward", float(np.asarray(reward).item()))
            if terminated or truncated:  # a game that is over must not be stepped again
                break
        if self.atari:
            picture = np.max(pictures[-2:], axis=0)  # the brighter of the last two, dot by dot
        return shrink(picture), total, terminated, truncated, info


# %% [markdown]
# The next three cells only make the game and put it behind a `Screen`, so you may skim them. As in
# every lesson, actions are counted from 0, and an episode that has no time limit is given one.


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


# %% shared="make_screen"
import importlib


def _is_atari() -> bool:
    """Say whether ENV_ID is an Atari game. A game's id exists once its module is imported."""
    module, _, name = ENV_ID.rpartition(":")
    if module or name not in gym.registry:
        with contextlib.suppress(ImportError):  # making the game will report it
            importlib.import_module(module or "ale_py")
    return module == "ale_py" or name.startswith("ALE/") or _usual_id() != ENV_ID


def _make_game(**options: Any) -> tuple[gym.Env[Any, Any], bool]:
    """Return the game as it comes, and whether it is Atari's."""
    if atari := _is_atari():
        try:
            import ale_py
        except ImportError:
            raise Stop("Atari games need an emulator: pip install ale-py") from None
        ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    # Left to itself, the emulator skips pictures too, and the two skips would multiply.
    given: dict[str, Any] = (ATARI_OPTIONS if atari else {}) | ENV_KWARGS | options
    return _make(ENV_ID, **given), atari


def _is_picture(seen: gym.Space[Any]) -> bool:
    shape = seen.shape or ()
    return seen.dtype == np.uint8 and len(shape) > 1 and shape[2:] in [(), (1,), (3,)]


def _colours_last(env: gym.Env[Any, Any]) -> gym.Env[Any, Any]:
    """Some games put a picture's colours first, as (1 or 3, rows, columns). Move them."""
    seen, shape = env.observation_space, env.observation_space.shape or ()
    colours_first = seen.dtype == np.uint8 and len(shape) == 3 and shape[0] in (1, 3)
    if _is_picture(seen) or not colours_first:
        return env
    moved = gym.spaces.Box(0, 255, (*shape[1:], shape[0]), np.uint8)
    return gym.wrappers.TransformObservation(env, lambda x: np.moveaxis(x, 0, -1), moved)


def make_screen(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with small grey frames, actions counted from 0 and a time limit."""
    env, atari = _make_game(**options)
    env = _colours_last(_count_from_zero(env))
    if not _is_picture(env.observation_space):
        env.close()
        needs = "uint8 pictures: (rows, columns), with or without 1 or 3 colours first or last"
        cure = "Convert yours with gym.wrappers.TransformObservation."
        raise Stop(f"This lesson needs {needs}. These are {env.observation_space}. {cure}")
    return _Plain(Screen(env, atari), pictures=True)


# %% [markdown]
# On the left is a picture as the game draws it, and on the right the frame that is left of it. In
# Pong, little survives but two paddles and a ball. The paddle on the right is ours.

# %%
if IN_NOTEBOOK:
    bare_game, is_atari = _make_game()
    with _colours_last(_count_from_zero(bare_game)) as game:
        picture = game.reset(seed=SEED)[0]
        for _ in range(80):  # Pong takes about a second to serve
            picture, paid, over, timed_out, info = game.step(0)
            if over or timed_out:
                break
    figure, (left, right) = plt.subplots(1, 2, figsize=(7, 3.5))
    left.imshow(picture, cmap="gray")
    left.set_title(f"The picture: {picture.size:,} numbers")
    right.imshow(shrink(picture), cmap="gray")
    right.set_title(f"The frame: {FRAME_SIZE**2:,} numbers")
    plt.show()


# %% [markdown]
# ## Seeing motion
#
# One frame shows where the ball is, but not which way it is going. As in lesson 7, the
# observation is not the whole state. DQN's answer is to make the observation a **stack** of the
# last few frames. At the start of an episode, the first frame fills the whole stack.


# %%
def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with a stack of frames as its observation."""
    return gym.wrappers.FrameStackObservation(make_screen(**options), FRAME_STACK)


# %% [markdown]
# Here is one observation, oldest frame first. No single frame says where the ball is going. Take
# the oldest from the newest, as a convolution can learn to, and it is plain: from blue to red.

# %%
if IN_NOTEBOOK:
    with make_env() as game:
        stack = game.reset(seed=SEED)[0]
        for _ in range(20):
            stack, paid, over, timed_out, info = game.step(0)
            if over or timed_out:
                break
    figure, panels = plt.subplots(1, FRAME_STACK + 1, figsize=(12, 2.8))
    for place, panel in enumerate(panels[:-1]):
        panel.imshow(stack[place], cmap="gray")
        panel.set(title=f"stack[{place}]", xticks=[], yticks=[])
    panels[-1].imshow(stack[-1].astype(int) - stack[0], cmap="bwr", vmin=-40, vmax=40)
    panels[-1].set(title="newest − oldest", xticks=[], yticks=[])
    plt.show()


# %% [markdown]
# ## A network with eyes
#
# The network begins with **convolutions**. Each slides a set of small patterns over the picture and
# reports where they match, so "a dot moving up and left" is learned once, for the whole screen. A
# dense layer then weighs up what is where. The paper's network is about ten times this size, and
# was made for 49 games and a GPU. TensorFlow will use one here too, if it finds one.
#
# A convolution's **stride** is how many dots its patterns move at a time, so each one leaves a
# coarser picture with more layers to it. With the constants above, one stack goes like this:
#
#     42 × 42 × 4  ──►  13 × 13 × 16  ──►  6 × 6 × 32  ──►  128  ──►  Q(s, ·)
#       frames          convolution        convolution     dense
#
# The saved policy takes float32 stacks, (batch, FRAME_STACK, FRAME_SIZE, FRAME_SIZE), oldest frame
# first, with shades from 0 to 255.


# %%
def build_network(outputs: int) -> keras.Model:
    """Return a network that maps a batch of stacks to (batch, outputs)."""
    return keras.Sequential(
        [
            keras.Input((FRAME_STACK, FRAME_SIZE, FRAME_SIZE)),
            keras.layers.Permute((2, 3, 1)),  # Keras wants the frames last, like colours
            keras.layers.Rescaling(1 / 32),  # not 1/255: the few lit dots are dim
            keras.layers.Conv2D(16, 6, strides=3, activation="relu"),  # 16 patterns of 6 × 6 dots
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),  # patterns of those patterns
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
#         ┌───── one episode ─────┬── the next ───┬─ the oldest ─┐
#     age │ 0 │ 1 │ 2 │ 3 │ 4 │ 5 │ 0 │ 1 │ 2 │ 3 │ 17 │ 18 │ 19 │
#                                                 ▲ the write position
#
# ## Spreading the news faster
#
# A point arrives dozens of steps after the shot that won it, and a one-step target carries news
# back by one step for each copy to the target network. So we use the n-step target of lesson 3,
# with n = `N_STEP` real rewards from step t on:
#
#     y = rₜ + γ·rₜ₊₁ + … + γⁿ⁻¹·rₜ₊ₙ₋₁ + γⁿ · (1 − terminated) · max Q_target(sₜ₊ₙ, ·)
#
# Strictly, that is wrong off-policy: the actions in between were chosen by an older policy. For a
# small n the gain in speed outweighs it. Near an episode's end, n shrinks to the steps left.


# %%
class ReplayBuffer:
    """The latest BUFFER_SIZE frames, in one ring for each environment."""

    def __init__(self) -> None:
        self.slots = BUFFER_SIZE // N_ENVS
        shape = N_ENVS, self.slots  # a row for each ring, so that neighbours are of one game
        self.frames = np.zeros((*shape, FRAME_SIZE, FRAME_SIZE), np.uint8)
        self.ages, self.actions = np.zeros(shape, np.int32), np.zeros(shape, np.int32)
        self.rewards, self.terminated = np.zeros(shape, np.float32), np.zeros(shape, np.float32)
        self.added = np.zeros(N_ENVS, int)  # rings drift apart: a reset adds a frame too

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
        wanted = np.arange(FRAME_STACK)[::-1]  # how many steps back each frame is: 3, 2, 1, 0
        back = np.minimum(wanted, ages[:, None])  # (batch, FRAME_STACK), within the episode
        return self.frames[rings[:, None], (times[:, None] - back) % self.slots]

    def sample(self, rng: np.random.Generator) -> list[np.ndarray]:
        """Return s, a, the summed rewards, the state n steps on, and that state's weight in y."""
        rings = rng.integers(N_ENVS, size=BATCH_SIZE)
        added = self.added[rings]
        # Keep clear of the write position: a whole stack must lie behind, and n steps ahead.
        oldest = np.where(added > self.slots, added - self.slots + FRAME_STACK - 1, 0)
        times = rng.integers(oldest, added - N_STEP)
        # No action follows an episode's last frame, so draw those again.
        while True:
            last = self.ages[rings, (times + 1) % self.slots] == 0
            if not last.any():
                break
            times[last] = rng.integers(oldest[last], added[last] - N_STEP)

        # A step's action and reward are stored with the frame that follows it, hence the 1.
        ahead = rings[:, None], (times[:, None] + 1 + np.arange(N_STEP)) % self.slots
        same_episode = np.cumprod(self.ages[ahead] > 0, axis=1)  # (batch, N_STEP): 1, 1, …, 0, 0
        powers = GAMMA ** np.arange(N_STEP)  # 1, γ, γ², …
        rewards = (same_episode * self.rewards[ahead]) @ powers
        n = same_episode.sum(axis=1)  # (batch,): N_STEP, or fewer near an episode's end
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
# To see the rebuilding at work, we store two short episodes in which each frame is filled with its
# own number. The second begins at frame 6. Its stacks repeat that frame, and never reach back to 5.

# %%
if IN_NOTEBOOK:
    numbered = ReplayBuffer()
    for number, age in enumerate([0, 1, 2, 3, 4, 0, 1, 2], start=1):
        numbered.add(0, np.full((FRAME_SIZE, FRAME_SIZE), number), age, 0, 0.0, False)
        rebuilt = numbered.stacks(np.array([0]), np.array([number - 1]))[0]
        print(f"frame {number}, age {age}: the stack holds frames {rebuilt[:, 0, 0]}")


# %% [markdown]
# ## The agent
#
# The update is lesson 2's, with the paper's two kinds of clipping, which let one learning rate
# serve any game. Rewards are clipped to ±1 as they enter the buffer; the curve still shows the
# real score. And the **Huber loss** is a square for errors below 1 and a straight line beyond. Its
# slope is the error clipped to ±1, so one large surprise cannot shove the network. For an error
# δ = Q(s, a) − y:
#
#     loss = δ² / 2  if |δ| < 1,  and  |δ| − 1/2  otherwise
#
# The arithmetic now costs far more than the call, so there are no bursts and no NumPy copy. We
# also leave out double DQN, whose extra pass through the network would slow every update.
#
# A checkpoint leaves out the buffer. A run that goes on plays a new warm-up before it learns.


# %% exercise="value_loss"
def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Return the mean Huber loss. Both are (batch,)."""
    errors = tf.abs(values - targets)
    return tf.reduce_mean(tf.where(errors < 1, 0.5 * errors**2, errors - 0.5))


# %% shared="descend"
def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


# %%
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
        # Stacks travel as uint8, a quarter of the size, and become float32 at the last moment.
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

        # `discounts` is γⁿ · (1 − terminated), since n differs from row to row.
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
# The code is lesson 2's, so skip it. A good game of Pong is some 2,000 steps long, so we play only
# a few.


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


# %% [markdown]
# ## The training loop
#
# Lesson 2's again, with its ε-greedy play. The buffer gets only the newest frame of each stack. An
# episode's last frame and the next one's first both go in: the last is the s′ of a time-out's
# target, and the first, at age 0, marks the edge.


# %% exercise="epsilon_at epsilon_greedy" shared="epsilon"
def epsilon_at(step: int) -> float:
    """Return ε after this many environment steps."""
    progress = min(step / EPSILON_DECAY_STEPS, 1.0)
    return 1.0 + progress * (FINAL_EPSILON - 1.0)


def epsilon_greedy(q_values: np.ndarray, epsilon: float, rng: np.random.Generator) -> list[int]:
    """Pick one action for each row of `q_values`, which is (environments, actions)."""
    choices, greedy = q_values.shape[1], q_values.argmax(axis=1)
    return [int(rng.integers(choices) if rng.random() < epsilon else best) for best in greedy]


# %%
def train(agent: Agent, run: Run) -> None:
    """Alternate between playing and learning."""
    envs = [run.closing(make_env()) for _ in range(N_ENVS)]
    stacks = np.stack([env.reset(seed=run.new_seed())[0] for env in envs])
    returns, lengths = [0.0] * N_ENVS, [0] * N_ENVS
    for i in range(N_ENVS):
        agent.buffer.add(i, stacks[i, -1], age=0, action=0, reward=0.0, terminated=False)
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
                agent.buffer.add(i, stacks[i, -1], age=0, action=0, reward=0.0, terminated=False)
            if run.step % STEPS_PER_UPDATE == 0 and agent.buffer.ready():
                run.log(epsilon=epsilon, **agent.learn(agent.buffer.sample(run.rng)))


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


# %% shared="note on frame skip"
def _note_frame_skip() -> None:
    """A game that needs a choice at every step would otherwise score badly without a word."""
    if FRAME_SKIP > 1 and not _is_atari():
        cure = "If each step needs a choice of its own, pass --frame-skip 1."
        print(f"Each action will be held for {FRAME_SKIP} steps, as suits Atari. {cure}")


# %%
def check_settings() -> None:
    """Refuse values that make no sense."""
    _check_common_settings(constants())
    require_between(1e-9, 1, "LEARNING_RATE")
    require_between(0, 1, "FINAL_EPSILON")
    require_between(12, 256, "FRAME_SIZE")
    require_between(1, 100, "FRAME_SKIP", "FRAME_STACK", "N_STEP")
    require_between(1, 10_000, "HIDDEN_UNITS", "N_ENVS", "BATCH_SIZE", "STEPS_PER_UPDATE")
    require_between(0, 10**12, "WARMUP_STEPS")
    require_between(1, 10**12, "TARGET_UPDATE_EVERY", "EPSILON_DECAY_STEPS")
    require_between(2 * N_ENVS * (FRAME_STACK + N_STEP), 10**12, "BUFFER_SIZE")
    dots = FRAME_SIZE**2  # the sizes below are rough counts of bytes
    require_memory(BUFFER_SIZE * (dots + 16))
    batch = max(BATCH_SIZE, N_ENVS) * dots * (20 * FRAME_STACK + 40)
    require_memory(batch, "Lower --batch-size, --n-envs, --frame-size or --frame-stack.")
    require_memory(30 * dots * HIDDEN_UNITS, "Lower --hidden-units or --frame-size.")
    _note_frame_skip()
    if TOTAL_STEPS < WARMUP_STEPS:
        cure = "Raise --total-steps, or lower --warmup-steps and --epsilon-decay-steps."
        print(f"This run is shorter than its warm-up of {WARMUP_STEPS:,} steps. {cure}")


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
LESSON = "dqn_pong"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        any_size = "observations", "rewards"  # pixels are divided by 255, and rewards are clipped
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME, scales=any_size)
        super().__init__(policy, saved, env_spec, about)


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# The curve is flat at first, while the network finds out what a ball is. In that time the `length`
# column of `episodes.csv` is the better sign: games get longer before they get closer.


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
