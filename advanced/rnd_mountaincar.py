# %% [markdown]
"""
# Lesson 20. RND: be curious

Most lessons so far have explored by noise: a random action here, a wobble there. That works when
the reward says "warmer" or "colder" along the way. When it says nothing until the very end, the
agent must first get there by luck, and it may never.

This lesson gives the agent a reward of its own, for seeing something new. One network is asked to
imitate another, and wherever it does so badly, the agent cannot have been often. That is random
network distillation, RND. The learner is lesson 5's PPO.

Paper: Burda, Edwards, Storkey and Klimov, "Exploration by random network distillation" (2019).

    python rnd_mountaincar.py                    # train, then plot; --help lists the flags
    python rnd_mountaincar.py --bonus-weight 0   # the same agent, without curiosity

You should see the return lie at -200 for about 20,000 steps, and then climb to about -120, in
under a minute. Without the bonus, it stays at -200.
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
ENV_ID: str = "MountainCar-v0"  # any Gymnasium id with discrete actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 150_000  # train for at least this many environment steps

BONUS_WEIGHT: float = 1.0  # what curiosity counts for at first; 0 is plain PPO
BONUS_STEPS: int = 60_000  # steps over which that weight falls to 0; more explores for longer
BONUS_GAMMA: float = 0.99  # the bonus's discount; raise it to travel further for something new
FEATURES: int = 32  # the random network's outputs; more makes a lucky guess rarer
PREDICTOR_LEARNING_RATE: float = 0.001  # how soon a place gets boring; higher moves on sooner

GAMMA: float = 0.99  # the discount; raise it to look further ahead, at the price of more noise
GAE_LAMBDA: float = 0.95  # 0 trusts the critic after one step; 1 gives plain n-step targets
HIDDEN_UNITS: int = 64  # the width of the networks; wider can learn more, and runs slower
LEARNING_RATE: float = 0.002  # the actor's and the critic's step size; higher strays further
N_ENVS: int = 16  # environments played side by side; more gives a more varied rollout
ROLLOUT_STEPS: int = 64  # steps of each environment in one rollout; more is steadier
EPOCHS: int = 4  # passes over each rollout; more gets more out of it, and strays further
BATCH_SIZE: int = 256  # steps in one update; more is steadier, and means fewer updates
CLIP_RANGE: float = 0.2  # how far a probability ratio may usefully move from 1

EVAL_EVERY: int = 15_000  # steps between evaluations
EVAL_EPISODES: int = 20  # episodes in an evaluation; more picks more surely, 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 100  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother

# %% [markdown]
# ## The environment
#
# A car stands in a valley, with a flag on the hill to its right. It sees its position and its
# speed, and may push left, push right or coast. The engine is too weak to climb the hill, so the
# car must rock to and fro, higher each time. Every step costs a point, until it reaches the flag or
# 200 steps are up. Nothing is paid for getting near: such a reward is called **sparse**.
#
# We leave that reward just as it is. The wrappers are lesson 1's, so you may skip them.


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
# ## Why noise never gets there
#
# To reach the flag, the car must push with its swing for about a hundred steps. Random pushes
# mostly cancel. After n of them, the sum is not n but about √n, so going twice as far takes four
# times as long, and the clock stops us first. A larger ε or a larger entropy bonus cannot help,
# since the most that they can give is wholly random play.
#
# And until one episode does reach the flag, every episode scores exactly −200. No action looks
# better than another, so the policy has no gradient to follow.


# %%
def wander(steps: int) -> np.ndarray:
    """Play at random, and return what was seen, as (steps, inputs)."""
    with make_env() as env:
        env.action_space.seed(0)
        seen = [env.reset(seed=0)[0]]
        while len(seen) < steps:
            observation, _, terminated, truncated, _ = env.step(env.action_space.sample())
            seen.append(env.reset()[0] if terminated or truncated else observation)
    return np.array(seen)


def new_map(title: str) -> Any:
    """Return axes on which to draw the first two numbers of each observation."""
    axes = plt.figure(figsize=(6.5, 4), layout="constrained").gca()
    axes.set(title=title, xlabel="observation[0]", ylabel="observation[1]")
    if ENV_ID == "MountainCar-v0":
        axes.set(xlabel="position", ylabel="speed", xlim=(-1.25, 0.65), ylim=(-0.075, 0.075))
        axes.axvline(0.5, color="green", linestyle="--")
        axes.text(0.51, -0.07, "flag", color="green")
    return axes


# %% [markdown]
# The state is two numbers, so we can draw the car's whole world. One swing is one loop round the
# middle, and a higher swing is a wider loop. Here are fifty episodes of random play.

# %%
if IN_NOTEBOOK:
    familiar = wander(10_000)
    new_map("Where random play goes").plot(*familiar.T[[0, -1]], ".", markersize=1)
    plt.show()

# %% [markdown]
# ## Measuring what is new
#
# With a table of states, as in lesson C, we could count visits and pay for the rare ones. But real
# numbers never repeat, and nor do pictures. We need something that acts like a count, and yet knows
# that *nearly* the same state is old news too.
#
# A network is just that: it does well on inputs like those that it has trained on, and badly on
# others. So set one a task, and watch its error. Any task will do, if the answer depends on the
# state alone. RND takes a network f with random weights, the **target**, and never trains it. A
# second, the **predictor** f̂, learns to give the same answers on the states that the agent visits.
# (Training one network to copy another is called *distillation*.) For a state s′ that we reach:
#
#     novelty(s′) = mean of (f̂(s′) − f(s′))²,  over the FEATURES outputs
#
# This one number has two jobs. The agent seeks it out, and the predictor's loss is its mean over a
# batch. So each visit makes a place duller, and the agent has to go further for its pay.
#
# Why not predict something useful, such as the next state? Because some things cannot be predicted.
# An agent that is paid for that error will sit for ever in front of a coin that keeps being tossed.
# f has no luck in it, so any state that comes up often enough does get boring.


# %% exercise="novelty"
def novelty(predictions: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch, FEATURES). Return each state's novelty, as (batch,)."""
    return tf.reduce_mean(tf.square(predictions - targets), axis=1)


# %% [markdown]
# Scale matters twice. The size of the error is an accident of the random weights, and in so small a
# world it falls a hundredfold within a few rollouts. Only its shape tells us anything. So the
# **bonus** b that we pay for a step is its novelty beside that of the others, and averages 1:
#
#     b = novelty(s′) / the rollout's mean novelty
#
# (The paper divides by the spread of the bonus's discounted sums, over the whole run. Here the
# first rollout would set that, and the bonus would be gone before the car had moved.)


# %% exercise="bonuses_from"
def bonuses_from(novelties: np.ndarray) -> np.ndarray:
    """Return b, in the same shape: one for each step of each environment."""
    return novelties / (novelties.mean() + 1e-20)


# %% [markdown]
# The inputs' scale matters too. The car's speed stays within ±0.07, so a random network would
# hardly notice it, and the target never trains, so it cannot learn to. All our networks therefore
# read observations through lesson 5's `Scaler`.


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


# %% shared="descend"
def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


# %%
class Curiosity:
    """A random network, and one that is learning to copy it."""

    def __init__(self, inputs: int) -> None:
        self.target, self.predictor = (build_network(inputs, FEATURES) for _ in range(2))
        self.optimizer = keras.optimizers.Adam(PREDICTOR_LEARNING_RATE)
        self.optimizer.build(self.predictor.trainable_variables)
        self.variables = self.target.variables + self.predictor.variables + self.optimizer.variables

    def surprise(self, scaled: tf.Tensor) -> tf.Tensor:
        return novelty(self.predictor(scaled), self.target(scaled))

    def update(self, scaled: tf.Tensor) -> tf.Tensor:
        """Grow a little more used to these states. Only the predictor changes."""
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(self.surprise(scaled))
        descend(self.optimizer, self.predictor, tape, loss)
        return loss


# %% [markdown]
# Train a predictor on the random play above, and then ask about every state. It was never told
# where the car had been, yet its error draws the same blob. The further out, the more novel.

# %%
if IN_NOTEBOOK and ENV_ID == "MountainCar-v0":
    keras.utils.set_random_seed(0)
    ruler, tourist = Scaler(inputs=2), Curiosity(inputs=2)
    ruler.update(familiar)
    get_used_to = tf.function(tourist.update)
    for some in np.random.default_rng(0).choice(ruler(familiar), (300, 128)):
        get_used_to(some)
    grid = np.meshgrid(np.linspace(-1.25, 0.65, 80), np.linspace(-0.075, 0.075, 80))
    errors = tourist.surprise(ruler(np.reshape(grid, (2, -1)).T)).numpy().reshape(80, 80)
    shades = new_map("Novelty, after random play").pcolormesh(*grid, errors, norm="log")
    plt.colorbar(shades, label="novelty")
    plt.show()

# %% [markdown]
# ## Two rewards, two critics
#
#                    ┌─────────────┐   r   ┌───────────────────────┐  A_game
#       ┌──────────▶ │ environment │ ────▶ │ critic V: GAE, which  │ ─────────┐
#       │ a          └─────────────┘       │ stops at each ending  │          │
#     ┌───────┐             │ s′           └───────────────────────┘          ▼
#     │ actor │      ┌─────────────┐   b   ┌───────────────────────┐  A_bonus
#     └───────┘      │ (f̂ − f)²    │ ────▶ │ critic U: GAE, which  │ ───────▶ +
#       ▲            └─────────────┘       │ never stops           │          │
#       │                                  └───────────────────────┘          │
#       └────────────────────────── PPO's update ◀────────────────────────────┘
#
# The plain way would be to add b to the reward r. But a bonus is never negative, so it is a wage
# for staying alive, and ending the episode would forfeit it. The car would learn to drive up to the
# flag and turn back. So RND keeps two sets of books. The critic gets a second output U, the
# discounted bonus to come. The game's advantage is lesson 5's, endings and all:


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
# The bonus's advantage knows no endings. To curiosity, the end of an episode is just a jump back to
# the start, where life goes on. With s₊ for the state in which the agent next acts (after an
# ending, the new episode's first), and γ_b for `BONUS_GAMMA`:
#
#     δₜ = bₜ + γ_b·U(s₊) − U(sₜ)          A_bonus,ₜ = δₜ + γ_b·λ·A_bonus,ₜ₊₁
#
# U's target is A_bonus + U(s), just as V's is A_game + V(s). The actor hears the sum of the two
# advantages, standardised over the rollout as in lesson 5:
#
#     A = A_game + w · A_bonus
#
# At first A_game favours no action over another, so the bonus steers. But once the flag is found, a
# detour to see the sights only costs time. So the weight w starts at `BONUS_WEIGHT`, and falls in a
# straight line to 0 over `BONUS_STEPS`. (The paper's games never run out of new rooms, and it
# leaves w alone.)


# %% exercise="bonus_advantages combined"
def bonus_advantages(bonuses: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Return A_bonus. `bonuses` has a row for each step. `values`, U, has one more at the end."""
    td_errors = bonuses + BONUS_GAMMA * values[1:] - values[:-1]
    advantages, following = np.zeros_like(td_errors), 0.0
    for t in reversed(range(len(bonuses))):
        advantages[t] = following = td_errors[t] + BONUS_GAMMA * GAE_LAMBDA * following
    return advantages


def combined(game: np.ndarray, bonus: np.ndarray, weight: float) -> np.ndarray:
    """Return A, with mean 0 and spread 1 over the whole rollout. All three have one shape."""
    advantages = game + weight * bonus
    return (advantages - advantages.mean()) / (advantages.std(dtype=float).item() + 1e-8)


# %% [markdown]
# Six steps each earn a bonus of 1. The critic expects that for ever, so U = 1 / (1 − 0.99) = 100.
# The third step reaches the flag. If that cut the bonus short, the agent would count it a disaster.

# %%
if IN_NOTEBOOK:
    wages, hopes, third = np.ones(6), np.full(7, 100.0), np.arange(6) == 2
    cut_short, _ = advantages_and_targets(wages, hopes[:-1], hopes[1:], third, third)
    print("if endings counted:  A_bonus =", cut_short.round())
    print("as they do not:      A_bonus =", bonus_advantages(wages, hopes).round())

# %% [markdown]
# ## The agent
#
# The rest is lesson 5's PPO, for discrete actions, with ReLU networks and no entropy bonus. V and U
# differ in size, so a `ValueScaler` standardises each one's targets, and undoes that when we read
# the critic. (Lesson 10 shows what goes wrong without it.) The predictor takes a step on every
# batch that the actor does. The paper shows it only a share of them, to slow it down.


# %% exercise="clipped_loss" shared="clipped_loss"
def clipped_loss(ratios: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """Both are (batch,)."""
    clipped = tf.clip_by_value(ratios, 1.0 - CLIP_RANGE, 1.0 + CLIP_RANGE)
    return -tf.reduce_mean(tf.minimum(ratios * advantages, clipped * advantages))


# %% exercise="value_loss" shared="value_loss"
def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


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


# %%
class Agent:
    """An actor, a critic with two outputs, a sense of what is new, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs, choices = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
        self.actor, self.critic = build_network(inputs, choices), build_network(inputs, 2)
        for last in self.actor.layers[-1], self.critic.layers[-1]:  # begin with no opinions
            last.set_weights([0.01 * w for w in last.get_weights()])
        self.curiosity, self.scaler = Curiosity(inputs), Scaler(inputs)
        self.v_scaler, self.u_scaler = ValueScaler(), ValueScaler()
        x = keras.Input((inputs,))
        self.policy = keras.Model(x, self.actor(keras.ops.clip(self.scaler.layer(x), -10, 10)))
        self.trained = self.actor.trainable_variables + self.critic.trainable_variables
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.optimizer.build(self.trained)
        self.trail: list[list[float]] = []  # for the map: a step number, and two numbers seen then
        names = ["actor", "critic", "optimizer", "curiosity", "trail"]
        names += ["scaler", "v_scaler", "u_scaler"]
        self.saved = {name: getattr(self, name) for name in names}  # what a checkpoint must hold
        self.saved["scaler_layer"] = self.scaler.layer
        self.forward = fast_forward(self.actor)
        self.ask = tf.function(lambda x: (self.critic(x), self.curiosity.surprise(x)))
        self.learn = tf.function(self.burst)

    def rate(self, observations: np.ndarray) -> list[np.ndarray]:
        """Return V, U and the novelty of raw observations, without their last axis."""
        outputs, new = self.ask(self.scaler(observations.reshape(-1, observations.shape[-1])))
        v, u = outputs.numpy().T
        answers = self.v_scaler.restore(v), self.u_scaler.restore(u), new.numpy()
        return [answer.reshape(observations.shape[:-1]) for answer in answers]

    def values(self, observations: np.ndarray) -> np.ndarray:
        return self.rate(observations)[0]

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Take one gradient step with the actor and the critic, and one with the predictor."""
        scaled, actions, old_log_pi, advantages, targets, next_scaled = batch
        with tf.GradientTape() as tape:
            log_pi = tf.gather(tf.nn.log_softmax(self.actor(scaled)), actions, batch_dims=1)
            actor_loss = clipped_loss(tf.exp(log_pi - old_log_pi), advantages)
            critic_loss = value_loss(self.critic(scaled), targets)  # both are (batch, 2) here
            total = actor_loss + critic_loss
        self.optimizer.apply(tape.gradient(total, self.trained), self.trained)
        signals = {"policy_loss": actor_loss, "value_loss": critic_loss}
        return signals | {"novelty": self.curiosity.update(next_scaled)}

    def burst(self, rollout: list[tf.Tensor], batches: tf.Tensor) -> dict[str, tf.Tensor]:
        """Run one update for each row of step numbers in `batches`. Return the last signals."""
        signals = {"policy_loss": 0.0, "value_loss": 0.0, "novelty": 0.0}
        for rows in batches:
            signals = self.update([tf.gather(column, rows) for column in rollout])
        return signals


# %% [markdown]
# ## The training loop
#
# Play a rollout, work out the bonuses, and learn. The order matters: a state's novelty is measured
# before the predictor has trained on it. The curve and the evaluations count the game's own reward
# alone, and the policy that we save needs neither f nor f̂.


# %%
class Player:
    """The environments, and where each one's episode has got to."""

    def __init__(self, run: Run) -> None:
        self.envs = [run.closing(make_env()) for _ in range(N_ENVS)]
        self.observations = np.stack([env.reset(seed=run.new_seed())[0] for env in self.envs])
        self.rewards = [list[float]() for _ in self.envs]

    def play(self, agent: Agent, run: Run) -> list[np.ndarray]:
        """Return s, a, log π_old, r, s′, terminated and ended, each as (time, N_ENVS, ...)."""
        weights, steps = [w.numpy() for w in agent.actor.trainable_variables], []
        for _ in range(ROLLOUT_STEPS):
            observations = self.observations.copy()
            logits = agent.forward(weights, agent.scaler(observations))
            log_pi = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)  # log-softmax
            for i, a in enumerate((logits + run.rng.gumbel(size=logits.shape)).argmax(axis=1)):
                run.step += 1
                seen, reward, terminated, truncated, _ = self.envs[i].step(a)
                ended = terminated or truncated
                steps.append((observations[i], a, log_pi[i, a], reward, seen, terminated, ended))
                self.observations[i] = self.envs[i].reset()[0] if ended else seen
                self.rewards[i].append(float(reward))
                if ended:
                    run.record_episode(sum(self.rewards[i]), len(self.rewards[i]))
                    self.rewards[i] = []
        columns = [np.array(column, np.float32) for column in zip(*steps, strict=True)]
        return [column.reshape(ROLLOUT_STEPS, N_ENVS, *column.shape[1:]) for column in columns]


# %% shared="shuffled_batches"
def shuffled_batches(rng: np.random.Generator) -> np.ndarray:
    """Return step numbers as (updates, BATCH_SIZE): EPOCHS passes, each in a new order."""
    steps = N_ENVS * ROLLOUT_STEPS
    size = min(BATCH_SIZE, steps)
    whole = steps - steps % size  # the batches are rows of one array, so all have one size
    return np.reshape([rng.permutation(steps)[:whole] for _ in range(EPOCHS)], (-1, size))


# %%
def train(agent: Agent, run: Run) -> None:
    """Alternate between playing a rollout and learning from it."""
    player = Player(run)
    while run.keep_going():
        s, actions, log_pi, rewards, next_s, terminated, ended = player.play(agent, run)
        v, u, _ = agent.rate(np.concatenate([s, player.observations[None]]))  # and the last s₊
        next_v, _, new = agent.rate(next_s)

        for_game, v_targets = advantages_and_targets(rewards, v[:-1], next_v, terminated, ended)
        for_bonus = bonus_advantages(bonuses_from(new), u)
        targets = []
        for scaler, y in (agent.v_scaler, v_targets), (agent.u_scaler, for_bonus + u[:-1]):
            scaler.update(y.reshape(-1, 1))
            targets.append(scaler.shrink(y))

        agent.scaler.update(np.concatenate(s))
        weight = BONUS_WEIGHT * max(0.0, 1 - run.step / BONUS_STEPS)
        advantages = combined(for_game, for_bonus, weight)
        parts = [agent.scaler(s), actions.astype(np.int32), log_pi, advantages]
        parts += [np.stack(targets, axis=-1), agent.scaler(next_s)]
        rollout = [np.concatenate(part) for part in parts]  # one row for each step
        run.log(**agent.learn(rollout, shuffled_batches(run.rng)))
        if len(agent.trail) < 20_000:  # enough for a map
            agent.trail += [[run.step, *seen[:2].tolist()] for seen in np.concatenate(next_s)[::17]]


# %% [markdown]
# The run ends by drawing where the agent has been, from one step in 17. Early visits are drawn over
# later ones, so that the colours show when each place was first found.


# %%
def draw_visited(trail: list[list[float]], path: Path) -> None:
    rows = np.array(trail[::-1])
    axes = new_map(f"Where the agent has been, with a bonus weight of {BONUS_WEIGHT:g}")
    dots = axes.scatter(rows[:, 1], rows[:, -1], s=3, c=rows[:, 0], vmin=0)
    plt.colorbar(dots, label="environment steps")
    plt.savefig(path, dpi=120)


# %% [markdown]
# ## Evaluation (safe to skip)
#
# As in lesson 1, greedy play takes the top logit.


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


# %%
def check_settings() -> None:
    """Refuse values that make no sense."""
    _check_common_settings(constants())
    require_between(1e-9, 1, "LEARNING_RATE", "PREDICTOR_LEARNING_RATE")
    require_between(0, 1, "GAE_LAMBDA")
    require_between(0, 0.9999, "BONUS_GAMMA")  # its sum never ends, so at 1 it has no value
    require_between(0, 1_000, "CLIP_RANGE")
    require_between(0, 10**9, "BONUS_WEIGHT")
    require_between(1, 10**12, "BONUS_STEPS")
    require_between(1, 10_000, "HIDDEN_UNITS", "FEATURES", "N_ENVS", "ROLLOUT_STEPS", "EPOCHS")
    require_between(2, 10**6, "BATCH_SIZE")
    steps = N_ENVS * ROLLOUT_STEPS
    require(steps > 1, "One step cannot be standardised. Raise --rollout-steps.")
    size = steps * (500 + 16 * EPOCHS + 16 * (HIDDEN_UNITS + FEATURES))  # bytes, roughly
    require_memory(size, "Lower --n-envs, --rollout-steps or --epochs.")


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
LESSON = "rnd_mountaincar"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME, ("observations",))
        super().__init__(policy, saved, env_spec, about)


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# The curve lies flat at −200 while the agent explores, and tells you nothing. The map does: it is
# `visited.png` in the run's folder. In TensorBoard, `novelty` jumps as each new region is found.
#
# On your own problem, choose `BONUS_WEIGHT` so that a bonus of 1 a step does not drown the real
# reward. If a whole episode pays only 1, try 0.01. Curiosity ends at `BONUS_STEPS`, whether or not
# it has found anything, so raise that for a larger world.


# %%
def lesson() -> None:
    """Train, draw the map, and test the best policy on episodes that it has never seen."""
    global agent, run  # in a notebook they remain, for you to question
    env = _try_out(make_env, ENV_ID)
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    if agent.trail:
        run.write("visited.png", lambda path: draw_visited(agent.trail, path))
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
# 1. `--bonus-weight 0`. Plain PPO. The curve never leaves −200. Open `visited.png`: the car has
#    spent nearly the whole run near the bottom of the valley.
# 2. `--predictor-learning-rate 1e-9`. The predictor never learns, so nothing ever gets boring. Yet
#    the car does as well as before. Two random networks differ most on extreme inputs, and here the
#    flag lies at an extreme. This is luck: in a maze, that bonus would hold the agent in a corner.
# 3. `--bonus-weight 100`. No clear change. Until the flag is found, the bonus is all there is to go
#    by, and standardising A takes its size away. After `BONUS_STEPS` it is gone in any case.
