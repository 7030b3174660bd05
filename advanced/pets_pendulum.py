# %% [markdown]
"""
# Lesson 21. PETS: learn the rules, then think ahead

Lesson B planned, because it was handed the rules. Most lessons since have done without them, and
paid in experience: DDPG (lesson 4) swings the pendulum for thousands of steps before it can hold it
up. Yet each of those steps told it far more than a reward. It also showed what the action *did*.

This lesson learns that. It fits a **model**, a network that predicts the next state and the reward.
Before each move, it tries out many plans in the model, and follows the best. There is no actor and
no critic. Such methods are called **model-based**, and this one is PETS: probabilistic ensembles
with trajectory sampling.

Paper: Chua, Calandra, McAllister and Levine, "Deep reinforcement learning in a handful of trials
using probabilistic dynamics models" (2018).

    python pets_pendulum.py               # train, then plot; --help lists the flags

You should see two random episodes near -1,200, and then a leap to about -150 within the next two or
three. The run has only eight episodes. It takes about a minute, most of it for the final test.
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
ENV_ID: str = "Pendulum-v1"  # any Gymnasium id with bounded Box actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 1_600  # train for at least this many environment steps

N_MODELS: int = 5  # networks in the ensemble; more are harder to fool, and slower
HIDDEN_UNITS: int = 32  # the width of each; wider can learn more, and plans more slowly
LEARNING_RATE: float = 0.003  # the step size; too high, and predictions stay rough
BUFFER_SIZE: int = 100_000  # transitions remembered; a fact about the world does not go stale
WARMUP_STEPS: int = 400  # random steps before planning starts; more sees more of the world
BATCH_SIZE: int = 64  # transitions for each network in one update; more is steadier and slower
STEPS_PER_BURST: int = 100  # steps played between bursts; more corrects mistakes later
UPDATES_PER_BURST: int = 500  # updates in one burst; more fits the buffer more closely

HORIZON: int = 20  # steps in a plan; more sees further, through more of the model's errors
GAMMA: float = 1.0  # the discount within a plan; at 1, its last step counts as much as its first
N_PLANS: int = 32  # plans tried in each round of the search; more finds better ones, slowly
N_ELITES: int = 4  # the best of those, which shape the next round; more narrows it more slowly
CEM_ROUNDS: int = 3  # rounds of the search before each move; more refines the plan further

EVAL_EVERY: int = 400  # steps between evaluations
EVAL_EPISODES: int = 0  # episodes in an evaluation; 0 turns them off, and saves the last policy
EVAL_ENVS: int = 1  # the most copies of the game alive in an evaluation; more is no quicker here
FINAL_EPISODES: int = 40  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 3  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## The idea
#
# Only the environment's arrows are real steps. The planner asks the model often before each move.
#
#     ┌─────────────┐  s, a, r, s′, terminated  ┌───────────────┐
#     │ environment │ ────────────────────────▶ │ replay buffer │
#     └─────────────┘                           └───────────────┘
#       ▲         │ s                                   │ fit, in bursts
#       │ a       ▼                                     ▼
#     ┌─────────────┐     s, and many plans     ┌───────────────┐
#     │   planner   │ ────────────────────────▶ │ the model: an │
#     │             │ ◀──────────────────────── │   ensemble    │
#     └─────────────┘   what each would earn    └───────────────┘
#
# ## The environment (safe to skip)
#
# The pendulum and `make_env` are lesson 4's. The agent sees the cosine and sine of the angle, and
# the rate of turn. Its motor is too weak to lift the pendulum, which it must first set swinging.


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


# %% shared="make_env for box actions"
def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, flat actions and a time limit."""
    return _Plain(_take_flat_actions(_make(ENV_ID, **ENV_KWARGS | options)))


# %% shared="action range"
def action_range(env: gym.Env[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the radius of each action's range."""
    assert isinstance(env.action_space, gym.spaces.Box)
    low, high = env.action_space.low.astype(float), env.action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


# %% [markdown]
# ## What to predict
#
# Given s and a, the model predicts the step's **outcome** y: the change of state, and the reward.
#
#     y = (s′ − s, r)
#
# Why the change? Because s′ is nearly s, and a network that predicted s′ would look accurate while
# missing the small effect of the action, which is the very thing that we need.
#
# It also predicts p, the chance that this step `terminated` the episode. The pendulum never ends,
# but in a game that pays 1 for each step survived, endings are all that there is to plan for.
#
# The paper learns only the change, and is given a formula for the reward. We learn all three, so
# the lesson needs to be told nothing about your environment.


# %%
def outcomes_of(
    observations: tf.Tensor, rewards: tf.Tensor, next_observations: tf.Tensor
) -> tf.Tensor:
    """Return y, as (..., inputs + 1). The reward comes last."""
    return tf.concat([next_observations - observations, rewards[..., None]], axis=-1)


# %% [markdown]
# ## Two ways of not knowing
#
# A planner is a machine for finding a model's mistakes. If one odd sequence of pushes is wrongly
# predicted to pay, that is the one that it picks, just as DDPG's actor seeks out the errors of its
# critic. So the model should say how sure it is. It can be unsure for two reasons.
#
# **The world is noisy.** No amount of data foretells a gust of wind. So for each number in y the
# network gives a Gaussian, with a mean m and a spread σ, as lesson 5's policy did for actions. That
# makes it **probabilistic**. Papers call this doubt *aleatoric*.
#
# **We have not been there.** Far from its data a network still answers, and its σ is as much a
# guess as its m. So we train several networks, an **ensemble**, from different first weights and on
# different batches. Its **members** agree where the data holds them together, and drift apart
# elsewhere. This doubt is *epistemic*, and more data cures it.
#
# Each member has two hidden layers. We stack their matrices, so that one `@` serves them all.
# Inside, each input and outcome is scaled by its mean and spread in the data. Outside, everything
# is in the environment's own units.

# %%
LOG_SPREAD_RANGE = (-5.0, 1.0)  # of a scaled outcome; keeps σ from vanishing or exploding


class Ensemble(keras.layers.Layer):
    """Several networks side by side, each from (s, a) to m, log σ and the logit of p."""

    def __init__(self, inputs: int, motors: int, members: int, units: int) -> None:
        super().__init__()
        self.members, self.matrices, self.biases = members, [], []
        sizes = [inputs + motors, units, units, 2 * (inputs + 1) + 1]
        for rows, columns in [sizes[:2], sizes[1:3], sizes[2:]]:
            first = keras.initializers.RandomNormal(stddev=rows**-0.5)
            self.matrices.append(self.add_weight(shape=(members, rows, columns), initializer=first))
            self.biases.append(self.add_weight(shape=(members, 1, columns), initializer="zeros"))
        self.x_scale, self.y_scale = (  # each has a row of means, and a row of spreads
            self.add_weight(shape=(2, size), initializer="ones", trainable=False)
            for size in (inputs + motors, inputs + 1)
        )
        self.built = True

    def rescale(self, observations: tf.Tensor, actions: tf.Tensor, outcomes: tf.Tensor) -> None:
        """Note the mean and the spread of each number. All three are (transitions, numbers)."""
        x = tf.concat([observations, actions], axis=1)
        for scale, data in (self.x_scale, x), (self.y_scale, outcomes):
            varies = tf.reduce_max(data, axis=0) > tf.reduce_min(data, axis=0)
            spread = tf.where(varies, tf.math.reduce_std(data, axis=0), 1.0)  # never divide by 0
            scale.assign(tf.stack([tf.reduce_mean(data, axis=0), spread]))

    def call(self, observations: tf.Tensor, actions: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """All are (members, batch, numbers), except the logit, which is (members, batch)."""
        x = (tf.concat([observations, actions], axis=-1) - self.x_scale[0]) / self.x_scale[1]
        x = tf.clip_by_value(x, -10.0, 10.0)  # or an imagined state could run away to infinity
        for matrix, bias in zip(self.matrices[:-1], self.biases[:-1], strict=True):
            x = tf.nn.silu(x @ matrix + bias)  # a ReLU without the corner, as physics is smooth
        x = x @ self.matrices[-1] + self.biases[-1]
        mean, doubt = tf.split(x[..., :-1], 2, axis=-1)
        low, high = LOG_SPREAD_RANGE
        log_spread = low + (high - low) * tf.sigmoid(doubt) + tf.math.log(self.y_scale[1])
        return self.y_scale[0] + self.y_scale[1] * mean, log_spread, x[..., -1]


# %% [markdown]
# ## Learning the model
#
# This is plain supervised learning. The right answers are in the data, so there is no guess to lean
# on and no target network. Each member makes what really happened as likely as it can. Up to a
# constant, minus the log of a Gaussian's density is
#
#     Gaussian loss = ((y − m) / σ)² / 2  +  log σ
#
# The first term is a squared error, which a large σ excuses. The second charges for the excuse. The
# two balance when σ is the true size of the errors, so the network learns to be honest about them.
#
# There is a trap in that. The gradient for m is divided by σ², so the network works hardest where
# it is already right. What it finds difficult it calls noise, and may never learn. So we depart
# from the paper, and weight each number's loss, to cancel one of those two σ (Seitzer et al.,
# 2022). The gradient treats the weight as a constant, so the best σ is still the honest one:
#
#     weight = σ / that number's standard deviation in the data
#
# An ending is a yes or a no, and has the usual loss for that: −log p if the episode terminated, and
# −log(1 − p) if not. We take a gradient step on the sum:
#
#     loss = mean(weight · Gaussian loss) + mean(ending loss)


# %% exercise="gaussian_loss"
def gaussian_loss(mean: tf.Tensor, log_spread: tf.Tensor, outcomes: tf.Tensor) -> tf.Tensor:
    """Return each number's loss. It and all three arguments have one shape."""
    misses = (outcomes - mean) * tf.exp(-log_spread)
    return 0.5 * tf.square(misses) + log_spread


# %% shared="descend"
def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


# %%
def update(model: Ensemble, optimizer: keras.Optimizer, batch: list[tf.Tensor]) -> tf.Tensor:
    """Take one gradient step. Each part of the batch starts with (members, batch)."""
    observations, actions, rewards, next_observations, terminated = batch
    outcomes = outcomes_of(observations, rewards, next_observations)
    with tf.GradientTape() as tape:
        mean, log_spread, logits = model(observations, actions)
        ending_loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(terminated, logits))
        weights = tf.stop_gradient(tf.exp(log_spread) / model.y_scale[1])
        loss = tf.reduce_mean(weights * gaussian_loss(mean, log_spread, outcomes)) + ending_loss
    descend(optimizer, model, tape, loss)
    return loss


# %% [markdown]
# Here are both kinds of doubt, in a world whose state is one number. The dots are the data, which
# is noisy only on the right. Each line is one member's m, and its band is ±2σ. The bands widen
# where the dots scatter, while the lines agree. Beyond the dots, the lines themselves part.

# %%
if IN_NOTEBOOK:
    keras.utils.set_random_seed(0)
    dice = np.random.default_rng(0)
    here = dice.uniform(-2, 2, (200, 1)).astype(np.float32)
    moved = np.sin(2 * here) + np.where(here > 0, 0.3, 0.03) * dice.standard_normal(here.shape)
    toy_steps = [here, 0 * here, 0 * here[:, 0], here + moved, 0 * here[:, 0]]  # s, a, r, s′, end
    toy_batch = [tf.constant(np.array([part] * 5), tf.float32) for part in toy_steps]
    toy_model, adam = Ensemble(inputs=1, motors=1, members=5, units=16), keras.optimizers.Adam(0.02)
    toy_model.rescale(here, 0 * here, np.hstack([moved, 0 * here], dtype=np.float32))
    adam.build(toy_model.trainable_variables)
    toy_update = tf.function(lambda: update(toy_model, adam, toy_batch))
    for _ in range(400):
        toy_update()
    line = np.linspace(-4, 4, 200, dtype=np.float32)[:, None]
    middles, log_spreads, _ = toy_model(line[None], 0 * line[None])
    plt.figure(figsize=(7, 3))
    for m, sigma in zip(middles[..., 0], np.exp(log_spreads[..., 0]), strict=True):
        plt.plot(line, m)
        plt.fill_between(line[:, 0], m - 2 * sigma, m + 2 * sigma, alpha=0.12)
    plt.plot(here, moved, "k.", markersize=2)
    plt.gca().set(xlabel="s", ylabel="s′ − s", ylim=(-3, 3))
    plt.show()

# %% [markdown]
# ## Imagining
#
# A **plan** is a list of `HORIZON` actions. To see where one leads, we start from the real state,
# draw an outcome from the model, and feed the new state back in with the plan's next action:
#
#     (change, r) = m + σ·z,  where z is standard Gaussian noise          s ← s + change
#
# One such imagined future is a **particle**. We send out one for each member, and it stays with
# that member to the end, as if that member were the truth. This is **trajectory sampling**. It
# carries both kinds of doubt forward: z brings the noise, and the members bring their differences.
#
# Every plan meets the same z, so that one wins by being better, and not by being luckier.


# %%
def imagine(
    model: Ensemble, observation: tf.Tensor, plans: tf.Tensor, noise: tf.Tensor
) -> tuple[tf.Tensor, ...]:
    """Follow (plans, horizon, motors) from one state, with z as (horizon, members, inputs + 1).

    Return s′, r and p for each step of each particle. Each starts with (horizon, members, plans).
    """

    def step(last: tuple[tf.Tensor, ...], now: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
        (states, _, _), (actions, z) = last, now
        mean, log_spread, logits = model(states, tf.stack([actions] * model.members))
        drawn = mean + tf.exp(log_spread) * z[:, None]
        return states + drawn[..., :-1], drawn[..., -1], tf.sigmoid(logits)

    blank = tf.zeros((model.members, plans.shape[0]))
    start = blank[..., None] + observation, blank, blank
    # `scan` is a loop over time that hands each result to the next step, and keeps them all.
    return tuple(tf.scan(step, (tf.transpose(plans, [1, 0, 2]), noise), start))


# %% [markdown]
# What did a particle earn? Add up its rewards from the last step back, with G = 0 past the horizon:
#
#     G ← r + γ · (1 − p) · G
#
# This is lesson 2's target, with the chance of an ending in place of the fact. A step that surely
# ends the episode keeps its reward, and wipes out whatever the model dreams up after it.
#
# A plan's **score** is the mean of its particles' G. A plan that fools only one member into
# promising a lot is marked down by the others. That is all that doubt does: it is not charged for.


# %% exercise="plan_scores"
def plan_scores(rewards: tf.Tensor, endings: tf.Tensor, gamma: float) -> tf.Tensor:
    """Both r and p are (horizon, members, plans). Return each plan's score, as (plans,)."""
    returns = tf.zeros_like(rewards[0])
    for t in reversed(range(rewards.shape[0])):
        returns = rewards[t] + gamma * (1.0 - endings[t]) * returns
    return tf.reduce_mean(returns, axis=0)


# %% [markdown]
# Three plans of four steps, and each step pays 1. The first is safe. Both members expect the second
# to end the game at its second step. About the third they disagree, so it scores in between.

# %%
if IN_NOTEBOOK:
    falls = np.zeros((4, 2, 3), np.float32)
    falls[1] = [[0, 1, 1], [0, 1, 0]]
    print("scores:", plan_scores(tf.ones_like(falls), falls, gamma=1.0).numpy())

# %% [markdown]
# ## Searching for a plan: the cross-entropy method
#
# A plan is many numbers, so blind guessing seldom finds a good one. The **cross-entropy method**,
# CEM, guesses in rounds, and learns from each where to guess next. It keeps a Gaussian over plans,
# with a mean and a spread for each number in a plan. Every search starts wide, with a spread of
# `FIRST_SPREAD`, and an episode's first starts from a mean of 0. One round is:
#
# 1. Draw `N_PLANS` plans from the Gaussian, and clip them to ±1, which stands for a motor's range.
# 2. Score each one, and keep the best `N_ELITES`, the **elites**.
# 3. Refit the Gaussian: its new mean and spread are the elites' mean and standard deviation.
#
# Where the elites agree, the spread shrinks. Where they do not, the search stays wide. The answer
# is the last mean. No gradient is needed, only scores. (As for the name: the refit is the Gaussian
# under which the elites are likeliest, and making data likely is minimising a cross-entropy.)


# %% exercise="refit"
def refit(plans: tf.Tensor, scores: tf.Tensor, n_elites: int) -> tuple[tf.Tensor, tf.Tensor]:
    """From (plans, horizon, motors) and (plans,), return a mean and a spread, (horizon, motors)."""
    elites = tf.gather(plans, tf.math.top_k(scores, n_elites).indices)
    mean = tf.reduce_mean(elites, axis=0)
    return mean, tf.sqrt(tf.reduce_mean(tf.square(elites - mean), axis=0))


# %%
FIRST_SPREAD = 0.7  # wide enough for the first round to try full force either way


def search(
    score: Callable[[tf.Tensor], tf.Tensor], mean: tf.Tensor, noise: tf.Tensor, n_elites: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the last mean, and the last round's top score. `noise` is (rounds, plans, ...)."""
    spread, top = tf.fill(mean.shape, FIRST_SPREAD), tf.constant(0.0)
    for z in noise:
        plans = tf.clip_by_value(mean + spread * z, -1.0, 1.0)
        scores = score(plans)
        mean, spread = refit(plans, scores, n_elites)
        top = tf.reduce_max(scores)
    return mean, top


# %% [markdown]
# Plans of two actions can be drawn as points. Here the best lies at the cross, which the search
# knows nothing of. It sees only scores, and the cloud still closes in.

# %%
if IN_NOTEBOOK:
    sheet, panels = plt.subplots(1, 4, figsize=(9, 2.5), sharey=True, layout="constrained")
    unused = enumerate(panels, start=1)

    def score_and_draw(plans: tf.Tensor) -> tf.Tensor:
        (number, panel), points = next(unused), plans[..., 0].numpy()
        scores = -np.square(points - np.array([0.6, -0.4], np.float32)).sum(axis=1)
        panel.scatter(*points.T, s=12, c=np.where(scores >= np.sort(scores)[-6], "C1", "0.7"))
        panel.plot(0.6, -0.4, "k+", markersize=12)
        panel.set(title=f"round {number}", xlabel="first action", xlim=(-1.1, 1.1))
        return scores

    search(score_and_draw, tf.zeros((2, 1)), dice.standard_normal((4, 40, 2, 1), np.float32), 6)
    panels[0].set(ylabel="second action (elites: orange)")
    plt.show()

# %% [markdown]
# ## Plan far, and take one step
#
# Errors pile up along an imagined future, so the end of a plan is not to be trusted. We therefore
# take only its *first* action, see where we really land, and plan again. This is **model-predictive
# control**, MPC. The far end still matters: it is why a push away from the top can look good.
#
# The rest of the plan is not wasted. Drop its first action, and add a 0 at the end. This
# **leftover** is the mean from which the next search starts, so a few rounds a move are enough.


# %% exercise="leftover_of"
def leftover_of(plan: tf.Tensor) -> tf.Tensor:
    """Drop the first step of a (horizon, motors) plan, and add a step of zeros at its end."""
    return tf.concat([plan[1:], 0.0 * plan[:1]], axis=0)


# %% [markdown]
# `decide` puts it all together, so read that first. One move asks the model about 9,600 imagined
# steps (3 rounds × 32 plans × 5 members × 20 steps), so XLA compiles the whole search as one call.
# Its noise comes from a "stateless" generator, whose seed we make from the observation's bits. Each
# new state gets new noise, and yet the same question always gets the same answer.
#
# The policy that we save is this planner with the model inside it. It is a Keras layer, and Keras
# saves a layer's arguments. That is why it takes its settings as arguments, and reads no constant.


# %%
@keras.saving.register_keras_serializable("pets")
class Planner(keras.layers.Layer):
    """An ensemble, and the search through it. `centre` and `radius` give each motor's range."""

    def __init__(
        self, inputs: int, centre: list[float], radius: list[float], settings: Any, **options: Any
    ) -> None:
        super().__init__(**options)
        self.centre, self.radius = np.array([centre, radius], np.float32)
        self.model = Ensemble(inputs, len(centre), settings["members"], settings["units"])
        self.settings, self.built = settings, True
        self.compiled_decide = tf.function(self.decide, jit_compile=True)

    def decide(self, observation: tf.Tensor, leftover: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """For one state, return the action, the next leftover and the best plan's score."""
        settings, (horizon, motors) = self.settings, leftover.shape
        bits = tf.reduce_sum(tf.bitcast(observation, tf.int32))
        for_plans = settings["rounds"], settings["plans"], horizon, motors
        for_particles = horizon, self.model.members, observation.shape[0] + 1
        plan_noise = tf.random.stateless_normal(for_plans, seed=[bits, 0])
        particle_noise = tf.random.stateless_normal(for_particles, seed=[bits, 1])

        def score(plans: tf.Tensor) -> tf.Tensor:
            actions = self.centre + self.radius * plans
            _, rewards, endings = imagine(self.model, observation, actions, particle_noise)
            return plan_scores(rewards, endings, settings["gamma"])

        plan, top = search(score, leftover, plan_noise, settings["elites"])
        return self.centre + self.radius * plan[0], leftover_of(plan), top

    def call(self, observations: tf.Tensor, leftovers: tf.Tensor) -> tuple[tf.Tensor, ...]:
        """Decide for each row of a batch in turn."""
        return tuple(tf.map_fn(lambda r: self.compiled_decide(*r)[:2], (observations, leftovers)))

    def compute_output_shape(self, observations_shape: Any, leftovers_shape: Any) -> Any:
        return (observations_shape[0], len(self.centre)), leftovers_shape


# %% [markdown]
# Like lesson 13's, the policy has a memory: here the leftover, which is zeros when an episode
# starts. Keras has no planner of its own, so import this file before you load `policy.keras`:
#
#     import keras, pets_pendulum
#     policy = keras.models.load_model("runs/mine/policy.keras")
#     actions, memory = policy([observations, memory])      # memory is (batch, HORIZON × motors)


# %%
def build_policy(env: gym.Env[Any, Any]) -> keras.Model:
    """Return a model from observations and memories to actions and the next memories."""
    inputs, (centre, radius) = gym.spaces.flatdim(env.observation_space), action_range(env)
    settings = {"members": N_MODELS, "units": HIDDEN_UNITS, "gamma": GAMMA}
    settings |= {"rounds": CEM_ROUNDS, "plans": N_PLANS, "elites": N_ELITES}
    planner = Planner(inputs, centre.tolist(), radius.tolist(), settings, name="planner")
    observations, memory = keras.Input((inputs,)), keras.Input((HORIZON * len(centre),))
    actions, leftovers = planner(observations, keras.layers.Reshape((HORIZON, -1))(memory))
    return keras.Model([observations, memory], [actions, keras.layers.Flatten()(leftovers)])


def player(policy: keras.Model) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function that plays one episode. It calls the planner directly, to save time."""
    planner = policy.get_layer("planner")
    leftover = tf.zeros(planner.output[1].shape[1:])

    def act(observation: np.ndarray) -> np.ndarray:
        nonlocal leftover
        action, leftover, _ = planner.compiled_decide(tf.constant(observation), leftover)
        return finite("the planner's action", action.numpy())

    return act


# %% [markdown]
# ## The agent
#
# The replay buffer is lesson 4's. We draw a separate batch for each member, and run each burst of
# updates as one compiled call. The paper goes further to keep its members apart, and gives each its
# own resampled copy of the data.


# %% shared="require_memory"
def require_memory(size: int, cure: str = "Lower --buffer-size.") -> None:
    """Refuse now: NumPy takes memory only as it is written, so we would fail hours from now."""
    known = os.name == "posix"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 128e9
    require(size < 0.8 * memory, f"That needs {size / 1e9:,.0f} GB of memory. {cure}")


# %%
def _burst_shape() -> tuple[int, ...]:
    return UPDATES_PER_BURST, N_MODELS, BATCH_SIZE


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


# %%
class Agent:
    """A planner, the model inside it, and the buffer that the model learns from."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs, motors = map(gym.spaces.flatdim, (env.observation_space, env.action_space))
        _require_room(inputs + motors)
        self.buffer = ReplayBuffer(inputs, motors)
        self.policy = build_policy(env)
        self.planner = self.policy.get_layer("planner")
        self.model = self.planner.model
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.optimizer.build(self.model.trainable_variables)
        self.saved = {"policy": self.policy, "optimizer": self.optimizer, "buffer": self.buffer}
        self.compiled_burst = tf.function(self.burst, jit_compile=True)

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return the score of the best plan found from each observation, as (batch,)."""
        blank = tf.zeros((HORIZON, len(self.planner.centre)))
        return tf.stack([self.planner.compiled_decide(s, blank)[2] for s in observations])

    def burst(self, batches: list[tf.Tensor]) -> tf.Tensor:
        """Run one update on each batch, and return the last loss."""
        loss = tf.constant(0.0)
        for i in tf.range(UPDATES_PER_BURST):
            loss = update(self.model, self.optimizer, [column[i] for column in batches])
        return loss

    def learn(self, rng: np.random.Generator) -> tf.Tensor:
        """Bring the scales up to date with all that we have seen, and then fit the model to it."""
        _, observations, actions, rewards, next_observations, _ = self.buffer.variables
        outcomes = outcomes_of(observations, rewards, next_observations)
        self.model.rescale(observations, actions, outcomes)
        return self.compiled_burst(self.buffer.sample(rng))


def _require_room(numbers: int) -> None:
    weights = N_MODELS * HIDDEN_UNITS * (HIDDEN_UNITS + 3 * numbers)
    layers = N_MODELS * max(BATCH_SIZE, N_PLANS) * HIDDEN_UNITS
    futures = (N_MODELS + CEM_ROUNDS) * N_PLANS * HORIZON * numbers
    cure = "Lower --n-models, --hidden-units, --n-plans, --horizon or --batch-size."
    require_memory(32 * (weights + layers + futures), cure)  # 4 bytes each, and several copies


# %% [markdown]
# ## Imagined futures, and the real one
#
# How good is the model? Play some real steps. Then give the model only the first state and the
# actions, and let it imagine all the rest. The real future is black, and each member's particles
# have a colour. A plan reaches only as far as the dashed line.

# %%
PENDULUM_NAMES = ["cosine of the angle (1 is up)", "sine of the angle", "rate of turn"]


def draw_futures(model: Ensemble, act: Callable[[np.ndarray], np.ndarray]) -> Any:
    """Play up to three horizons with `act`. Return a figure of s′ (three numbers at most) and r."""
    actions, real = list[np.ndarray](), list[np.ndarray]()
    with make_env() as env:
        start = observation = env.reset(seed=0)[0]
        ended = False
        while len(real) < 3 * HORIZON and not ended:
            actions.append(act(observation))
            observation, reward, terminated, truncated, _ = env.step(actions[-1])
            real.append(np.append(observation[:3], float(reward)))
            ended = terminated or truncated
    names = [f"observation[{i}]" for i in range(len(start[:3]))]
    names = [*(PENDULUM_NAMES if ENV_ID == "Pendulum-v1" else names), "reward"]
    figure = plt.figure(figsize=(9, 5), layout="constrained")
    panels = [figure.add_subplot(2, 2, i + 1, ylabel=name) for i, name in enumerate(names)]
    steps, plan = np.arange(1, len(real) + 1), tf.constant(np.array([actions], np.float32))
    shape = 2, len(real), model.members, len(start) + 1  # two particles for each member
    for noise in np.random.default_rng(0).standard_normal(shape, np.float32):
        states, rewards, _ = imagine(model, start, plan, noise)
        imagined = np.concatenate([states[:, :, 0, :3], rewards], axis=-1)
        for i, panel in enumerate(panels):
            panel.set_prop_cycle(None)  # start the colours again
            panel.plot(steps, imagined[..., i], ".-", markersize=2, linewidth=1, alpha=0.7)
    for panel, truth in zip(panels, np.transpose(real), strict=True):
        panel.plot(steps, truth, "k.-", markersize=3, linewidth=2)
        panel.axvline(HORIZON, color="0.5", linestyle="--")
        margin = 0.4 * np.ptp(truth) or 1.0
        panel.set_ylim(truth.min() - margin, truth.max() + margin)  # a lost particle may leave
    figure.suptitle("The real future (black), and imagined ones (a colour for each member)")
    figure.supxlabel("steps ahead (the dashed line is the horizon)", fontsize="medium")
    return figure


# %% [markdown]
# This model has seen just 100 random steps. Its particles keep to the truth at first, and then fan
# out. Nobody had to tell it that it is lost: the fan says so.

# %%
if IN_NOTEBOOK:
    with make_env() as game:
        novice, state = Agent(game), game.reset(seed=1)[0]
        game.action_space.seed(0)
        for _ in range(100):
            push = game.action_space.sample()
            next_state, paid, fallen, timed_out = game.step(push)[:4]
            novice.buffer.add(state, push, paid, next_state, fallen)
            state = game.reset()[0] if fallen or timed_out else next_state
    novice.learn(dice)
    draw_futures(novice.model, lambda _: game.action_space.sample())
    plt.show()

# %% [markdown]
# ## The training loop
#
# Play at random for a while, and from then on play by planning. Fit the model after every
# `STEPS_PER_BURST` steps. We add no noise to explore. Where the model is too hopeful, the planner
# goes, and so it gathers just the data that puts the model right. Where the model is too gloomy it
# may never go, so this is no way to find a rare reward.


# %%
def train(agent: Agent, run: Run) -> None:
    """Alternate between playing and fitting the model."""
    env = run.closing(make_env())
    centre, radius = action_range(env)
    observation, act = env.reset(seed=run.new_seed())[0], player(agent.policy)
    episode_return, episode_length = 0.0, 0
    while run.keep_going():
        for _ in range(STEPS_PER_BURST):
            if run.step < WARMUP_STEPS:
                action = run.rng.uniform(centre - radius, centre + radius)
            else:
                action = act(observation)
            run.step += 1
            next_observation, reward, terminated, truncated, _ = env.step(action)
            # Store s′ before any reset, or the model learns that the world jumps now and then.
            agent.buffer.add(observation, action, reward, next_observation, terminated)
            observation = next_observation
            episode_return += float(reward)
            episode_length += 1
            if terminated or truncated:
                run.record_episode(episode_return, episode_length)
                observation, act = env.reset()[0], player(agent.policy)  # with no leftover
                episode_return, episode_length = 0.0, 0
        run.log(model_loss=agent.learn(run.rng))


# %% [markdown]
# ## Evaluation (safe to skip)
#
# Evaluations are off by default. Training adds no noise, so its own episodes show how good the
# planner is, and extra ones would spend the steps that we set out to save. The final test is here.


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


# %%
def _greedy(policy: keras.Model, env: gym.Env[Any, Any]) -> Callable[[np.ndarray], Any]:
    """Return a function from a batch of observations to actions. Each row has its own player."""
    players = list[Callable[[np.ndarray], np.ndarray]]()

    def act(observations: np.ndarray) -> np.ndarray:
        players.extend(player(policy) for _ in observations[len(players) :])
        return np.stack([play(row) for play, row in zip(players, observations, strict=True)])

    return act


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


# %%
def check_settings() -> None:
    """Refuse values that make no sense."""
    _check_common_settings(constants())
    require_between(1e-9, 1, "LEARNING_RATE")
    require_between(0, 10**12, "WARMUP_STEPS")
    require_between(1, 10**12, "BUFFER_SIZE")
    require_between(1, 100, "N_MODELS", "CEM_ROUNDS")
    require_between(1, 500, "HORIZON")
    require_between(1, 10_000, "HIDDEN_UNITS", "BATCH_SIZE", "STEPS_PER_BURST", "UPDATES_PER_BURST")
    require_between(1, 10_000, "N_PLANS", "N_ELITES")
    require(N_ELITES < N_PLANS, "--n-elites must be below --n-plans, or no plan is ever dropped.")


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
LESSON = "pets_pendulum"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        scales = "observations", "rewards"
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME, scales)
        super().__init__(policy, saved, env_spec, about)


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# The curve has only eight dots, where DDPG's has fifty. Even a perfect player scores anything from
# 0 to −350, by where the pendulum starts, so trust the final test more than any one of them.
#
# The run also saves `imagined.png`, the futures of the trained model. Up to the dashed line the
# particles should hide behind the black one. Later they fall off the top, while the real pendulum
# stays. Balancing takes a correction at every step, and they are only replaying the real one's.
# That is why we plan again before every move.


# %%
def lesson() -> None:
    """Train, then test the planner on episodes that it has never seen."""
    global agent, run  # in a notebook they remain, for you to question
    env = _try_out(make_env, ENV_ID)
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        train(agent, run)
    model, act = run.best_policy.get_layer("planner").model, player(run.best_policy)
    run.write("imagined.png", lambda path: draw_futures(model, act).savefig(path, dpi=120))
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
# A shorter final test saves most of the wait. Start with:
#
#     python pets_pendulum.py --final-episodes 10
#
# 1. `--horizon 5`. The model is as good as ever, and the pendulum seldom gets up. A swing takes
#    longer than five steps to pay off, and there is no critic to say what lies beyond the plan.
# 2. `--n-models 1`. No clear change. The pendulum's world is so small that a few hundred steps
#    cover it, and leave the planner no mistakes to find. The paper's robots are another matter.
# 3. `--cem-rounds 1`. No clear change, for a third of the planning. The leftover carries the search
#    on from move to move, so each action has been through many rounds before its turn comes.
