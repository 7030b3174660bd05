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
#     "tensorflow>=2.21,<2.23", "gymnasium>=1.4,<1.5", "numpy>=2.1,<3",
#     "matplotlib>=3.10,<4", "tqdm>=4.67,<5", "tensorboard>=2.21,<2.23", "ml_dtypes!=0.7.0",
#     "gymnasium[mujoco]>=1.4,<1.5",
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


# %%
import math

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
SCALE_OBSERVATIONS: bool = True  # bring each number that the agent sees to a size of about 1
SCALE_REWARDS: bool = True  # do the same for rewards, so that one temperature suits any units
START_FROM: str = ""  # a run folder, whose weights and scaling this new run begins with

EVAL_EVERY: int = 10_000  # steps between evaluations
EVAL_EPISODES: int = 5  # episodes in an evaluation; more picks more surely, 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 100  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 20  # the window of the moving reward curve; wider is smoother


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


# %% [markdown]
# ## Any units
#
# SAC needs few steps, so it is the one to take to a slow simulator of your own. That will report
# in pascals or dollars, and one input near 100,000 drowns all the others. So we scale observations
# as lesson 5 did, with a running mean and variance that are saved inside the policy. We also divide
# rewards by their typical size, which changes the currency and leaves the best policy as it was:
#
#     scaled s = (s − mean) / √variance          scaled r = r / √mean(r²)
#
# There is a trap here that PPO did not have. The statistics move as the cheetah speeds up, and a
# replay buffer is long. Scale a transition as you store it, and the buffer soon holds a mixture of
# units. So it keeps raw numbers, and we scale each batch as it is drawn.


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


# %%
class RewardScaler:
    """The typical size, or root mean square, of all the amounts that it has been shown."""

    def __init__(self) -> None:
        self.count, self.squares = np.array(0), np.array(0.0)
        self.variables = [self.count, self.squares]  # always changed in place

    def update(self, amounts: np.ndarray) -> None:
        self.count += amounts.size
        self.squares += np.square(amounts, dtype=float).sum()

    @property
    def size(self) -> float:
        """Until something has been paid there is nothing to go by, and the size is 1."""
        return float(np.sqrt(self.squares / self.count)) if self.squares else 1.0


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


# %% shared="twin critics"
def build_critics(inputs: int) -> keras.Model:
    """Return two separate networks as one model, which maps (batch, inputs) to (batch, 2)."""
    x = keras.Input((inputs,))
    twins = [build_network(inputs, 1)(x) for _ in range(2)]
    return keras.Model(x, keras.layers.Concatenate()(twins))


def rate(critics: keras.Model, observations: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """Return Q₁(s, a) and Q₂(s, a) as (batch, 2)."""
    return critics(tf.concat([observations, actions], axis=1))


# %% [markdown]
# Say that 20 actions are all truly worth 0, and each critic is off by a random amount of about 1.
# The actor finds the action that is rated highest. One critic then promises much that is not there.
# The smaller of two promises about half of that, though it is no complete cure.

# %%
if IN_NOTEBOOK:
    errors = np.random.default_rng(0).standard_normal((10_000, 20, 2))  # states, actions, critics
    for label, ratings in ("one critic", errors[:, :, 0]), ("the smaller of two", errors.min(2)):
        print(f"{label:18}  rates the actor's choice at {ratings.max(axis=1).mean():.2f}")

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


# %% exercise="squashed_gaussian sample_action"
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


# %% [markdown]
# The bars are 20,000 draws for one motor, and the line is our formula for π, so the two must agree.
# A narrow Gaussian stays a bell. A wide one piles up at the two ends, and is *less* random for it:
# the entropy H, the mean of −log π, is highest near σ = 0.9. So a bonus for it will not blow σ up.

# %%
if IN_NOTEBOOK:
    z = np.sort(np.random.default_rng(0).standard_normal((20_000, 1), np.float32), axis=0)
    _, panels = plt.subplots(1, 3, figsize=(8, 2.6), sharey=True, layout="constrained")
    for panel, spread in zip(panels, [0.2, 0.9, 2.0], strict=True):
        torques, log_densities = squashed_gaussian(tf.constant([[0, math.log(spread)]]), z)
        panel.hist(torques[:, 0], bins=40, range=(-1, 1), density=True, color="0.8")
        panel.plot(torques, np.exp(log_densities))
        panel.set(title=f"σ = {spread}: H = {-np.mean(log_densities):.2f}", xlabel="action")
    panels[0].set(ylabel="density", ylim=(0, 2.5))
    plt.show()

# %% [markdown]
# The policy that we evaluate and save draws nothing. It scales a raw observation, takes the middle
# of the Gaussian, and stretches the result from ±1 to the motors' own range.


# %% shared="action range"
def action_range(env: gym.Env[Any, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Return the centre and the radius of each action's range."""
    assert isinstance(env.action_space, gym.spaces.Box)
    low, high = env.action_space.low.astype(float), env.action_space.high.astype(float)
    return (high + low) / 2, (high - low) / 2


# %%
def build_policy(
    actor: keras.Model, env: gym.Env[Any, Any], scaler: Scaler | None = None
) -> keras.Model:
    """Return the greedy policy, tanh(m), which answers in the environment's units."""
    centre, radius = action_range(env)
    x = keras.Input(actor.input_shape[1:])
    scaled = keras.ops.clip(scaler.layer(x), -10, 10) if scaler else x
    action = keras.ops.tanh(actor(scaled)[:, : len(centre)])
    return keras.Model(x, keras.layers.Rescaling(radius.tolist(), offset=centre.tolist())(action))


# %% [markdown]
# ## Remembering
#
# The replay buffer is lesson 4's, unchanged. A transition is a fact about the cheetah, whichever
# actor played it, so it holds no log π: we will ask the current actor what it would do instead.


# %% shared="require_memory"
def require_memory(size: int, cure: str = "Lower --buffer-size.") -> None:
    """Refuse now: NumPy takes memory only as it is written, so we would fail hours from now."""
    known = os.name == "posix"
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if known else 128e9
    require(size < 0.8 * memory, f"That needs {size / 1e9:,.0f} GB of memory. {cure}")


# %% shared="burst shape"
def _burst_shape() -> tuple[int, ...]:
    return UPDATES_PER_BURST, BATCH_SIZE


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


# %% exercise="soft_values"
def soft_values(twin_q: tf.Tensor, log_probabilities: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """Return V as (batch,), from `twin_q`, which is (batch, 2)."""
    return tf.reduce_min(twin_q, axis=1) - alpha * log_probabilities


# %% exercise="td_targets" shared="td_targets"
def td_targets(rewards: tf.Tensor, next_values: tf.Tensor, terminated: tf.Tensor) -> tf.Tensor:
    """Return y. Everything is (batch,), and `terminated` is 0 or 1."""
    return rewards + GAMMA * (1.0 - terminated) * next_values


# %% exercise="value_loss" shared="value_loss"
def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


# %% exercise="temperature_loss"
def temperature_loss(log_alpha: tf.Tensor, entropy: tf.Tensor, motors: int) -> tf.Tensor:
    """Return the thermostat's loss, for an entropy goal of −motors."""
    return log_alpha * (entropy + motors)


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


# %% [markdown]
# Here is the thermostat's slope for the cheetah's six motors, whose goal is −6. Descent goes
# against the slope, so an actor that is too random is paid less for entropy, and gives some up.

# %%
if IN_NOTEBOOK:
    log_price = tf.Variable(math.log(0.2))
    for randomness in 4.0, -6.0, -9.0:
        with tf.GradientTape() as recording:
            discomfort = temperature_loss(log_price, tf.constant(randomness), motors=6)
        slope = float(recording.gradient(discomfort, log_price))
        move = "falls" if slope > 0 else "rises" if slope < 0 else "stays"
        print(f"H = {randomness:2.0f}: the slope is {slope:2.0f}, so α {move}")

# %% [markdown]
# ## Acting quickly
#
# That is all of SAC's ideas. As in lesson 4, the actor plays with a copy of its weights in NumPy,
# since a call into TensorFlow would cost far more than the arithmetic.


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
        self.scaler, self.reward_scaler = Scaler(inputs), RewardScaler()
        self.policy = build_policy(self.actor, env, self.scaler if SCALE_OBSERVATIONS else None)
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
        if SCALE_OBSERVATIONS:
            self.saved |= {"scaler": self.scaler, "scaler_layer": self.scaler.layer}
        if SCALE_REWARDS:
            self.saved["reward_scaler"] = self.reward_scaler
        self.forward = fast_forward(self.actor)
        self.learn = tf.function(self.burst, jit_compile=True)

    def scaled(self, observations: Any) -> Any:
        return self.scaler(np.asarray(observations)) if SCALE_OBSERVATIONS else observations

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return the critics' rating of the greedy action, as (batch,), all in raw units."""
        scaled = self.scaled(observations)
        actions, _ = squashed_gaussian(self.actor(scaled), 0.0)
        return tf.reduce_min(rate(self.critics, scaled, actions), axis=1) * self.reward_scaler.size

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
# DDPG's, except that the actor brings its own noise, and that the scalers take in each burst's new
# steps. A run that begins from another's weights (`START_FROM`) has an empty buffer but a skilled
# actor, so it spends its warm-up playing with that actor, and not at random.


# %%
def scaled_batches(agent: Agent, rng: np.random.Generator) -> list[np.ndarray]:
    """Draw one burst's batches from the buffer, and put them on today's scale."""
    observations, actions, rewards, next_observations, terminated = agent.buffer.sample(rng)
    rewards = rewards / agent.reward_scaler.size
    return [
        agent.scaled(observations),
        actions,
        rewards,
        agent.scaled(next_observations),
        terminated,
    ]


def train(agent: Agent, run: Run) -> None:
    """Alternate between playing and learning."""
    env = run.closing(make_env())
    centre, radius = action_range(env)
    observation = env.reset(seed=run.new_seed())[0]
    episode_return, episode_length = 0.0, 0
    weights = [w.numpy() for w in agent.actor.trainable_variables]
    while run.keep_going():
        seen, paid = [], []
        for _ in range(STEPS_PER_BURST):
            if run.step < WARMUP_STEPS and not START_FROM:
                action = run.rng.uniform(-1.0, 1.0, centre.shape)
            else:
                outputs = agent.forward(weights, agent.scaled(observation[None]))
                action = sample_action(outputs[0], run.rng)
            run.step += 1
            next_observation, reward, terminated, truncated, _ = env.step(centre + radius * action)
            # Store s′ before any reset, and `terminated` alone: a time-out is no ending.
            agent.buffer.add(observation, action, reward, next_observation, terminated)
            seen.append(observation)
            paid.append(reward)
            observation = next_observation
            episode_return += float(reward)
            episode_length += 1
            if terminated or truncated:
                run.record_episode(episode_return, episode_length)
                observation, episode_return, episode_length = env.reset()[0], 0.0, 0

        if SCALE_OBSERVATIONS:
            agent.scaler.update(np.array(seen))
        if SCALE_REWARDS:
            agent.reward_scaler.update(np.array(paid))
        if run.step >= WARMUP_STEPS:
            batches = scaled_batches(agent, run.rng)
            noises = run.rng.standard_normal((2, *batches[1].shape), np.float32)  # like the actions
            new_weights, signals = agent.learn([*batches, *noises])
            weights = [w.numpy() for w in new_weights]
            run.log(**signals)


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
    require_between(1e-9, 1, "LEARNING_RATE", "TAU")
    require_between(0, 1_000, "TEMPERATURE")
    require(
        TEMPERATURE or not LEARN_TEMPERATURE, "--temperature 0 needs --learn-temperature false."
    )
    require_between(0, 10**12, "WARMUP_STEPS")
    require_between(1, 10**12, "BUFFER_SIZE")
    require_between(1, 10_000, "HIDDEN_UNITS", "BATCH_SIZE", "STEPS_PER_BURST", "UPDATES_PER_BURST")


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


# %% shared="start from"
# Begin a new run from what another has learned.
_ON_CHANGE = (
    "\nTo keep the change and what was learned, give --start-from this folder in a new run."
)


def _start_from(run: _Records, names: list[str]) -> None:
    """Fill these items of `run.saved` from the checkpoint in START_FROM, if the run is new."""
    if not run.given["START_FROM"]:
        return
    folder = Path(run.given["START_FROM"]).expanduser()
    require(folder.resolve() != run.folder.resolve(), "--start-from needs a new --run-dir.")
    if (run.folder / "checkpoint.npz").exists():
        return  # it has begun already, and goes on from its own
    try:
        require((folder / "checkpoint.npz").is_file(), "it holds no run. Name a run's folder.")
        old = json.loads((folder / "settings.json").read_text("utf-8"))
        ours = old["format"] == 1 and old["lesson"] == run.about.name
        require(ours, f"{old['lesson']} made it. Name a run of this lesson.")
        for name in "SCALE_OBSERVATIONS", "SCALE_REWARDS", "HIDDEN_UNITS", "FRAME_STACK":
            was = old["constants"].get(name, False)
            cure = f"Add {flag(name)} {json.dumps(was)}"
            require(run.given.get(name, was) == was, f"its weights would not fit. {cure}")
        with np.load(folder / "checkpoint.npz") as file:
            for name in names:
                _fill(run.saved[name], name, file, old["networks"].get(name, []))
    except Exception as error:
        why = error if isinstance(error, Stop) else f"it is damaged or unusable ({error})"
        raise Stop(f"Cannot start from {folder}: {why}") from None


def _fill(item: Any, name: str, file: Any, layers: list[Any]) -> None:
    misfit = f"its {name} differs. Keep the same layers, and sizes of observation and action."
    if isinstance(item, keras.Model):
        kinds = [layer for layer in layers if isinstance(layer, str) and layer != "InputLayer"]
        require(kinds == _layer_names(item), misfit)
    for i, variable in enumerate(item.variables):
        stored = finite(name, file[f"{name}/{i}"])
        require(stored.shape == tuple(variable.shape), misfit)
        if isinstance(variable, np.ndarray):
            np.copyto(variable, stored)
        else:
            variable.assign(stored)


def _scaled(given: dict[str, Any]) -> tuple[str, ...]:
    """Name what a run scales for itself, and so needs no advice about."""
    return tuple(name for name in ("observations", "rewards") if given[f"SCALE_{name.upper()}"])


# %%
# A run from before this lesson could scale has no such constants, and goes on without them.
_SCALING = "SCALE_OBSERVATIONS", "SCALE_REWARDS"


# %% shared="predates"
def _predates(constant: str, run_dir: str, lesson: str) -> bool:
    """Say whether a folder holds a run that began before the lesson had this constant."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):  # `Run` reports damage
        old = json.loads(Path(run_dir, "settings.json").expanduser().read_text("utf-8"))
        return bool(run_dir) and old["lesson"] == lesson and constant not in old["constants"]
    return False


# %%
# Tell the housekeeping what is particular to this lesson.
LESSON = "sac_cheetah"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME, on_change=_ON_CHANGE)
        super().__init__(policy, saved, env_spec, about._replace(scales=_scaled(constants())))
        if _predates(_SCALING[0], RUN_DIR, LESSON):  # its settings must stay without them
            cure = "Set SCALE_OBSERVATIONS and SCALE_REWARDS to False before making the Agent."
            require(not self.about.scales, f"{self.folder} began without scaling. {cure}")
            self.settings["constants"] = {k: v for k, v in self.given.items() if k not in _SCALING}
        _start_from(self, [name for name in saved if not name.endswith(("optimizer", "buffer"))])


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# In TensorBoard, watch `entropy` fall to its goal of −6 and stay, while `temperature` moves to
# hold it there. A curve that levels off near 2,000 is often a cheetah that has learned to slide
# along on its back: `python tools/watch.py RUN_DIR --render` will tell.
#
# `--start-from runs/OLD` opens a new run with an old one's networks and scaling, under other
# constants or in a changed environment. The buffer stays behind, since its facts may not hold.


# %%
def lesson() -> None:
    """Train, then test the best policy on episodes that it has never seen."""
    global agent, run  # in a notebook they remain, for you to question
    global SCALE_OBSERVATIONS, SCALE_REWARDS
    if _predates(_SCALING[0], RUN_DIR, LESSON):
        print("This run began without scaling, and goes on without it.")
        SCALE_OBSERVATIONS = SCALE_REWARDS = False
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
