# %% [markdown]
"""
# Lesson 16. PPO at work: your units, your actions, your rules

The tasks so far were made for learning on. Their numbers are about 1 in size, every action is
allowed, and nobody asks whether a ten-line rule would have done as well. A problem from work is
none of these things. Stock is in thousands and costs are in dollars. One decision has several
parts, some choices are forbidden, and a rule is doing the job already.

This lesson keeps lesson 5's PPO, and adds what such a problem needs: scaling, actions of any kind,
masks, a short memory, your own measures, and a fair test against the rule. It is meant to be
pointed at your own environment. Its example is a warehouse.

Papers: Huang and Ontañón, "A closer look at invalid action masking in policy gradient algorithms"
(2020), and Engstrom et al., "Implementation matters in deep policy gradients" (2020).

    python ppo_inventory.py                            # train, then plot; --help lists the flags
    python ppo_inventory.py --env-id my_env:Mine-v0    # your own problem, in its own units

You should see the cost of 100 days fall to about 56,000 dollars in under a minute. The textbook's
ordering rule pays about 85,000.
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


# %%
import math

# %% [markdown]
# ## Constants

# %%
ENV_ID: str = "Inventory-v0"  # any Gymnasium id, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 240_000  # train for at least this many environment steps

SCALE_OBSERVATIONS: bool = True  # bring each number that the agent sees to a size of about 1
SCALE_REWARDS: bool = True  # do the same for the sums of rewards that the critic must learn
USE_MASKS: bool = True  # never send an action that the environment's mask forbids
FRAME_STACK: int = 1  # the latest observations that the agent sees; more is a longer memory
START_FROM: str = ""  # a run folder, whose weights and scaling this new run begins with

GAMMA: float = 0.95  # the discount; raise it if an action matters for more than some 20 steps
GAE_LAMBDA: float = 0.5  # 0 trusts the critic after one step; 1 gives plain n-step targets
HIDDEN_UNITS: int = 64  # the width of the networks; wider can learn more, and runs slower
LEARNING_RATE: float = 0.003  # the first step size, which falls to 0; higher strays further
N_ENVS: int = 32  # environments played side by side; more makes each step cheaper
ROLLOUT_STEPS: int = 64  # steps of each environment in one rollout; more is steadier
EPOCHS: int = 6  # passes over each rollout; more gets more out of it, and strays further
BATCH_SIZE: int = 256  # steps in one update; more is steadier, and means fewer updates
CLIP_RANGE: float = 0.2  # how far a probability ratio may usefully move from 1
ENTROPY_BETA: float = 0.02  # the bonus for staying undecided; more explores for longer

EVAL_EVERY: int = 80_000  # steps between evaluations
EVAL_EPISODES: int = 40  # episodes in an evaluation; more picks more surely, 0 turns them off
EVAL_ENVS: int = 20  # the most copies of the game alive in an evaluation; more is quicker
FINAL_EPISODES: int = 100  # episodes in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 100  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## The warehouse
#
# We sell three products. Each morning we may call a truck, which brings up to three pallets of each
# after closing. Three costs pull against each other. The truck has one price however little it
# carries, so we want to call it seldom. Storage is paid by the night, so we want to hold little.
# And a customer who finds the shelf empty goes elsewhere, so we want to hold plenty. The reward is
# minus the day's costs, and an episode is 100 days.
#
# Demand drifts, the prices of freight and of goods change daily, and suppliers run short. Besides
# Gymnasium's `reset` and `step`, the class offers three things. Each is optional, and your own
# environment can offer it in the same way:
#
# - `action_masks()` says which choices are allowed today.
# - `info` holds numbers that a manager would ask about, such as the **fill rate**: the share of
#   demand that was met.
# - `scripted_action()` is the rule to beat. Ours is the classical one: when any product falls to
#   its reorder point, call the truck and top all of them up. Its levels come from a search (in
#   `benchmarks/inventory_rule.py`), since beating a badly tuned rule would prove nothing. Like the
#   textbook's, it pays no heed to prices. With `shrewd=True` it does: see "Run it".


# %%
DEMAND = 900, 600, 300  # units of each product that customers want on a usual day
MARGIN = 1.0, 1.5, 3.0  # dollars lost for each unit that they want and we do not have
STORAGE = 0.04, 0.06, 0.12  # dollars to keep one unit overnight
PALLET, SHELF, MOST = 1_000, 7_000, 3  # units on a pallet and on a shelf; pallets in one order
TRUCK, COURIER = 6, 600  # pallets on the truck; dollars for each one that does not fit
RULE = 1.8, 1.98, 1.98, 6.73, 5.58, 4.09, 0, 0, 0  # see scripted_action
SHREWD_RULE = 2.14, 1.93, 1.79, 5.95, 5.4, 4.44, 1.57, 2.76, 4.07


class Inventory(gym.Env[np.ndarray, np.ndarray]):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(
        self, smoothing: float = 0.3, shrewd: bool = False, render_mode: str | None = None
    ) -> None:
        self.smoothing, self.render_mode = smoothing, render_mode
        self.rule: tuple[float, ...] = SHREWD_RULE if shrewd else RULE
        self.action_space = gym.spaces.MultiDiscrete([2, MOST + 1, MOST + 1, MOST + 1])
        self.observation_space = gym.spaces.Box(-1e6, 1e6, (13,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.stock, self.forecast = [3.0 * d for d in DEMAND], [1.0 * d for d in DEMAND]
        self.trend = [0.0] * 3  # how far each product is in or out of fashion
        return self.next_morning(), {}

    def next_morning(self) -> np.ndarray:
        luck = self.np_random.random(7).tolist()
        supply = [min(MOST, int(5 * x)) for x in luck[:3]]  # the pallets that suppliers have
        self.limits = [min(supply[i], int((SHELF - self.stock[i]) / PALLET)) for i in range(3)]
        self.discounts = [1_200 * x - 600 for x in luck[3:6]]  # dollars off a pallet's usual price
        self.freight = 200 + 1_800 * luck[6]
        return np.array(
            [*self.stock, *self.forecast, *self.limits, *self.discounts, self.freight], np.float32
        )

    def action_masks(self) -> list[bool]:
        return [True, True] + [n <= limit for limit in self.limits for n in range(MOST + 1)]

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Any]:
        called, *order = np.asarray(action).tolist()
        cost = self.freight + COURIER * max(0, sum(order) - TRUCK) if called else 0.0
        wanted = sold = rejected = 0.0
        for i, (drift, noise) in enumerate(self.np_random.standard_normal((3, 2)).tolist()):
            self.trend[i] = 0.95 * self.trend[i] + 0.06 * drift
            demand = DEMAND[i] * math.exp(self.trend[i] + 0.2 * noise)
            self.forecast[i] += self.smoothing * (demand - self.forecast[i])
            sales = min(demand, self.stock[i])
            self.stock[i] -= sales
            cost += MARGIN[i] * (demand - sales) + STORAGE[i] * self.stock[i]
            wanted, sold = wanted + demand, sold + sales
            if called and order[i] > self.limits[i]:
                rejected += 1
            elif called:
                self.stock[i] += PALLET * order[i]
                cost -= self.discounts[i] * order[i]
        info = {"fill_rate_percent": 100 * sold / wanted, "rejected_orders": rejected}
        return self.next_morning(), -cost, False, False, info

    def scripted_action(self) -> np.ndarray:
        """Three reorder points and three order-up-to levels, in days of forecast demand."""
        rule, (for_freight, sooner, deeper) = self.rule, self.rule[6:]  # how prices move them
        cheap, deals = (1_100 - self.freight) / 900, [dollars / 600 for dollars in self.discounts]
        reorder = [rule[i] + for_freight * cheap + sooner * deals[i] for i in range(3)]
        up_to = [rule[3 + i] + deeper * deals[i] for i in range(3)]
        days, order = [self.stock[i] / self.forecast[i] for i in range(3)], [0, 0, 0]
        if any(self.limits[i] and days[i] < reorder[i] for i in range(3)):
            for _ in range(TRUCK):  # each pallet goes to the product furthest from its level
                needy = [i for i in range(3) if order[i] < self.limits[i] and days[i] < up_to[i]]
                if needy:
                    i = min(needy, key=lambda i: days[i] / up_to[i])
                    order[i], days[i] = order[i] + 1, days[i] + PALLET / self.forecast[i]
        return np.array([any(order), *order])

    def render(self) -> Any:
        """Draw each product's stock as a bar, with a day's forecast demand beside it."""
        picture = np.full((200, 300, 3), 255, np.uint8)
        for i, left in enumerate([15, 115, 215]):
            stock, need = (200 - int(200 * x[i] / SHELF) for x in (self.stock, self.forecast))
            picture[stock:, left : left + 55] = 70, 130, 180
            picture[max(0, need) :, left + 55 : left + 70] = 255, 140, 0
        return picture if self.render_mode else None


_creator: Any = Inventory
OWN_ENV = gym.envs.registration.EnvSpec("Inventory-v0", _creator, max_episode_steps=100)

# %% [markdown]
# Here is the rule at work. Each stock runs down and jumps back up, mostly on the same days,
# because they share the truck. Note the sizes of what the agent will see and be paid.

# %%
if IN_NOTEBOOK:
    warehouse = Inventory()
    warehouse.reset(seed=0)
    diary = [warehouse.step(warehouse.scripted_action()) for _ in range(100)]
    mornings, costs = np.array([day[0] for day in diary]), np.array([day[1] for day in diary])
    print("one morning:", mornings[0].astype(int), f"  a usual reward: {costs.mean():.0f}")
    plt.figure(figsize=(7, 3))
    plt.plot(mornings[:40, :3], ".-", label=["product 0", "product 1", "product 2"])
    plt.gca().set(xlabel="day", ylabel="units in stock", ylim=(0, None))
    plt.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False)
    plt.show()

# %% [markdown]
# ## Any units
#
# A new network expects inputs of about 1. Give it a stock of 2,700, and every tanh unit is pinned
# at −1 or 1, where it has no slope and cannot learn. Lesson 5's cure was to keep a running mean and
# variance of each number in the observation:
#
#     scaled = (observation − mean) / √variance,  clipped to ±10
#
# Those statistics are as much a part of the policy as its weights. So a copy of them is the saved
# policy's first layer, and whoever uses it later hands it raw numbers.
#
# Rewards have the same trouble at the network's other end. The critic starts with answers near 0,
# and Adam moves a weight by about `LEARNING_RATE` in an update, so it would take an age to reach
# −10,000. The actor does not mind, since its advantages are standardised. So we keep running
# statistics of the critic's targets y too. It learns on their scale, and we translate its answers:
#
#     the critic learns (y − mean) / spread          V(s) = mean + spread · critic(s)
#
# Do not do this to the rewards themselves. Dividing them is harmless, a mere change of currency,
# and lesson 6 does so. But a mean taken from every reward is a fee or a wage for each step, and
# changes whether the agent wants an episode to end. Here the mean is put back before anything uses
# the value, so the task is untouched. Curves and scores stay in your own units.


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


# %% [markdown]
# Put the rule's 100 mornings through a new layer of tanh units, and count how many answers are
# pinned. Raw, that is nearly all of them, and no gradient gets through.

# %%
if IN_NOTEBOOK:
    keras.utils.set_random_seed(0)
    new_layer, ruler = keras.layers.Dense(64, activation="tanh"), Scaler(inputs=13)
    ruler.update(mornings)
    for label, numbers in ("raw", mornings), ("scaled", ruler(mornings)):
        print(f"{label:6}  pinned: {np.mean(np.abs(new_layer(numbers)) > 0.99):.0%}")

# %% [markdown]
# ## An action with several parts
#
# Our action is four choices at once: the truck or no truck, and three amounts. Gymnasium calls that
# `MultiDiscrete`. We could number all 2 × 4 × 4 × 4 = 128 combinations, but ten products would make
# two million. Instead the actor gives 2 + 4 + 4 + 4 logits, and each part is drawn from its own
# softmax. The chances of separate draws multiply, so their logs add, and so do their entropies:
#
#     log π(a | s) = Σ log πₖ(aₖ | s),  summed over the parts k
#
# PPO asks nothing more of a policy than that. `Discrete` is the case of one part, and `MultiBinary`
# that of many parts with two choices each, so one class serves all three.
#
# The parts read the same hidden layer, but their dice are separate, and that matters when you
# design an action. Why have a part for the truck, when three zeros would say "no truck"? Because
# to try a day without one, all three dice would have to show 0 together. Any one of them alone
# still pays the freight, and learns that 0 is a mistake. Give each real decision a part of its own.
#
# ## Forbidden choices
#
# We could fine the agent for an order that the supplier cannot fill. It would then spend its
# practice on learning what we know already, and still slip now and then. A **mask** is better: a
# list with a 1 for each choice that is allowed now and a 0 for the rest, laid out like the logits.
# Before the softmax, we replace each forbidden logit with a huge negative number. Its probability
# is then exactly 0, and so is its gradient.
#
# The trap is to mask while playing and forget to while learning. PPO's ratio would then compare
# two different policies, so each step's mask is stored with it.
#
# A mask speaks of each part alone. It cannot say "six pallets at most, in all". Give such a joint
# limit a price, as our courier does, or make the parts into one `Discrete`.


# %%
FORBIDDEN = -1e9  # not −∞, since the entropy would then hold 0 · ∞, which is NaN


class Choices:
    """Discrete, MultiDiscrete or MultiBinary. The actor gives all the parts' logits, end to end."""

    longest = None  # no limit on the length of a gradient: see `Amounts`, below

    def __init__(self, space: Any) -> None:
        self.space, self.first = space, np.ravel(getattr(space, "start", 0))
        if isinstance(space, gym.spaces.MultiBinary):
            sizes = np.full(gym.spaces.flatdim(space), 2)
        else:
            sizes = np.ravel(space.n if isinstance(space, gym.spaces.Discrete) else space.nvec)
        sizes = sizes.astype(int)
        self.sizes: list[int] = sizes.tolist()
        self.outputs, self.starts = int(sizes.sum()), sizes.cumsum() - sizes
        require(self.outputs <= 10_000, f"{space} has over 10,000 choices. Use a Box for amounts.")
        # Row k of `table` says where part k's logits are. A short row repeats its last to fill up.
        places = np.arange(sizes.max())
        self.table = self.starts[:, None] + np.minimum(places, sizes[:, None] - 1)
        self.filling = np.where(places < sizes[:, None], 0, FORBIDDEN).astype(np.float32)

    def draw(self, logits: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return (batch, parts), each counted from 0. This is lesson 3's way to draw."""
        return (logits + rng.gumbel(size=logits.shape))[:, self.table].argmax(axis=2)

    def judge(self, logits: tf.Tensor, draws: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Return log π of the draws, and the entropy. Both are (batch,)."""
        log_pi = tf.nn.log_softmax(tf.gather(logits, self.table, axis=1) + self.filling)
        drawn = tf.one_hot(tf.cast(draws, tf.int32), self.table.shape[1])  # (batch, parts, choices)
        entropy = -tf.reduce_sum(tf.exp(log_pi) * log_pi, axis=[1, 2])
        return tf.reduce_sum(drawn * log_pi, axis=[1, 2]), entropy

    def in_units(self, draws: np.ndarray) -> np.ndarray:
        """Count from wherever the environment starts."""
        return self.first + draws

    def favourite(self, logits: Any) -> Any:
        """Return each part's likeliest choice, in the environment's units, as Keras layers."""
        best = keras.ops.argmax(keras.ops.take(logits, self.table.tolist(), axis=1), axis=2)
        return keras.layers.Rescaling(1.0, self.first.tolist())(keras.ops.cast(best, "float32"))

    def for_step(self, row: Any) -> Any:
        """Give one row of numbers the shape and the type that the environment asked for."""
        action = np.asarray(row, self.space.dtype).reshape(self.space.shape)
        return int(action) if isinstance(self.space, gym.spaces.Discrete) else action


# %% [markdown]
# An actor with no opinions gives logits of 0. Let it order 10,000 times, on a day when the first
# supplier has only two pallets and the last has none. What is forbidden is not merely rare.

# %%
if IN_NOTEBOOK:
    warehouse.limits = [2, 3, 0]
    print("mask:", np.array(warehouse.action_masks(), int))
    no_opinions = np.where(warehouse.action_masks(), np.zeros((10_000, 14)), FORBIDDEN)
    orders = Choices(warehouse.action_space).draw(no_opinions, np.random.default_rng(0))
    for product, pallets in enumerate(orders.T[1:]):
        print(f"product {product}, orders of 0 to 3 pallets:", np.bincount(pallets, minlength=4))

# %% [markdown]
# ## Amounts
#
# If the action is "how much", out of thousands, a logit for each amount would be wasteful, and
# would not know that 701 is much like 700. Make it a `Box`, and it gets lesson 5's Gaussian, with a
# mean m and a spread σ for each part. Here the actor gives both, as in lesson 6.
#
# The agent thinks in amounts from −1 to 1, which we stretch to the Box's bounds, and round if the
# Box holds whole numbers. To PPO, that is just something that the environment does: it learns from
# the draw as it was. The methods are those of `Choices`, so the agent need not know which it has.
#
# A narrow bell curve has one danger. Move m by a few σ, and the ratio of some draw grows a
# thousandfold. If that draw's advantage is negative, PPO's clip does not apply, and one enormous
# gradient can undo all that was learned. So we shorten any gradient that is longer than `longest`.


# %%
class Amounts:
    """A Box, of real or whole numbers. The actor gives all m, then all log σ."""

    longest = 0.5

    def __init__(self, space: gym.spaces.Box) -> None:
        self.space, self.whole = space, not np.issubdtype(space.dtype, np.floating)
        low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
        limit = 2**24 if self.whole else 1e30  # beyond 2²⁴, float32 skips whole numbers
        bounded = space.is_bounded() and np.abs([low, high]).max() <= limit
        require(
            bounded, f"Actions need bounds within {limit:.3g}, unlike {space}. Set low and high."
        )
        self.centre, self.radius = (high + low) / 2, (high - low) / 2
        self.parts, self.outputs, self.sizes = len(low), 2 * len(low), list[int]()

    def draw(self, outputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        mean, log_spread = np.hsplit(outputs, 2)
        return mean + np.exp(log_spread.clip(-5, 1)) * rng.standard_normal(mean.shape)

    def judge(self, outputs: tf.Tensor, draws: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Both leave out a constant, which changes neither a ratio nor a gradient."""
        mean, log_spread = tf.split(outputs, 2, axis=1)
        log_spread = tf.clip_by_value(log_spread, -5, 1)  # keeps σ from vanishing or exploding
        z = (draws - mean) / tf.exp(log_spread)
        return tf.reduce_sum(-0.5 * z**2 - log_spread, axis=1), tf.reduce_sum(log_spread, axis=1)

    def in_units(self, draws: np.ndarray) -> np.ndarray:
        return self.centre + self.radius * draws

    def favourite(self, outputs: Any) -> Any:
        stretch = keras.layers.Rescaling(self.radius.tolist(), self.centre.tolist())
        amounts = stretch(keras.ops.clip(outputs[:, : self.parts], -1, 1))
        return keras.ops.round(amounts) if self.whole else amounts

    def for_step(self, row: Any) -> Any:
        action = np.asarray(np.round(row) if self.whole else row, float).reshape(self.space.shape)
        return np.asarray(action.clip(self.space.low, self.space.high), self.space.dtype)


def kind_of(space: gym.Space[Any]) -> Choices | Amounts:
    if isinstance(space, gym.spaces.Box):
        return Amounts(space)
    known = gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary
    cure = "Lay its parts out as one MultiDiscrete or Box, with gym.wrappers.TransformAction."
    require(isinstance(space, known), f"This lesson cannot take {space} as an action. {cure}")
    return Choices(space)


# %% [markdown]
# ## What the agent is shown
#
# Three wrappers stand between your environment and the agent.
#
# **The past.** The theory assumes that an observation tells all that matters. Yours may show
# yesterday's sales but not the trend, or a position but no speed. The simplest cure is to show the
# last `FRAME_STACK` observations, oldest first. (An episode opens with copies of its first.) More
# inputs take longer to learn from, so if you can work out the missing number, show that instead.
# Our warehouse does: its forecast sums up the past.
#
# **The mask.** We look in `info["action_mask"]`, and then for a method `action_masks()`. The mask
# rides at the end of the observation, so that whatever carries the one carries the other:
#
#     ┌───────────────┬─────┬───────────────┬──────┐
#     │ oldest frame  │  …  │ newest frame  │ mask │
#     └───────────────┴─────┴───────────────┴──────┘
#       └──▶ scaler ──▶ actor ──▶ logits ──▶ ×  ◀─┘ ──▶ a choice for each part
#
# **Your own measures.** Nobody at work will ask about the return. They will ask about the fill
# rate, and an agent that saves money by letting it slide is one that you want to catch early. So
# each number in `info` is averaged over the episode, and shown beside the return.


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


# %% shared="masked"
class BadMask(Stop):
    """The environment's mask cannot be obeyed."""


class Masked(gym.Wrapper[Any, Any, Any, Any]):
    """Put the mask, if there is one, after the observation."""

    def __init__(self, env: gym.Env[Any, Any], sizes: list[int]) -> None:
        """`sizes` counts the choices in each part of an action. A Box has none."""
        super().__init__(env)
        found = env.has_wrapper_attr("action_masks") and env.get_wrapper_attr("action_masks")
        self.method: Any = found if callable(found) else None
        offered = self.method or "action_mask" in env.reset(seed=0)[1]
        cure = "Make the action a MultiDiscrete, or add --use-masks false."
        require(not offered or sizes, f"A Box cannot be masked. {cure}")
        self.mask_size, self.starts = sum(sizes) if offered else 0, np.cumsum([0, *sizes[:-1]])
        size = gym.spaces.flatdim(env.observation_space) + self.mask_size
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (size,))

    def observe(self, seen: np.ndarray, info: dict[str, Any], ended: bool) -> np.ndarray:
        if ended or not (self.mask_size or "action_mask" in info):  # there is nothing to forbid
            return np.concatenate([seen, np.ones(self.mask_size, np.float32)])
        if not (self.mask_size and (self.method or "action_mask" in info)):
            raise BadMask('Give info["action_mask"] from reset and from every step, or never.')
        given = info["action_mask"] if "action_mask" in info else self.method()
        mask = np.array(np.hstack(given) if isinstance(given, tuple) else given, bool).ravel()
        if len(mask) != self.mask_size:
            cure = "Give one for each choice, with the parts joined end to end."
            raise BadMask(f"The mask has {len(mask)} entries, for {self.mask_size} choices. {cure}")
        possible = np.logical_or.reduceat(mask, self.starts).tolist()  # for each part
        if False in possible:
            cure = "Always allow one, such as doing nothing, or end the episode."
            raise BadMask(f"The mask forbids every choice in part {possible.index(False)}. {cure}")
        return np.concatenate([seen, mask])

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        seen, info = self.env.reset(seed=seed, options=options)
        return self.observe(seen, info, False), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        seen, reward, terminated, truncated, info = self.env.step(action)
        row = self.observe(seen, info, terminated or truncated)
        return row, reward, terminated, truncated, info


# %%
class Measured(gym.Wrapper[Any, Any, Any, Any]):
    """When an episode ends, put the mean of each number in its infos into info["means"]."""

    NUMBERS = float, int, np.floating, np.integer, np.bool_

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.numbers: dict[str, list[Any]] = {}
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, Any]:
        seen, reward, terminated, truncated, info = self.env.step(action)
        for name, value in info.items():
            if isinstance(value, self.NUMBERS) and math.isfinite(value):
                self.numbers.setdefault(name, []).append(float(value))
        if terminated or truncated:
            self.numbers.pop("cut_by_the_lesson", None)  # that note is ours
            means = {f"info/{name}": sum(x) / len(x) for name, x in self.numbers.items()}
            info = {**info, "means": means}
        return seen, reward, terminated, truncated, info


def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the task. It shows one flat row, and takes one flat row in its own units."""
    env = _make(OWN_ENV if OWN_ENV.id == ENV_ID else ENV_ID, **ENV_KWARGS | options)
    kind = kind_of(env.action_space)
    env = _Plain(gym.wrappers.TransformAction(env, kind.for_step, env.action_space))
    if FRAME_STACK > 1:
        env = gym.wrappers.FlattenObservation(gym.wrappers.FrameStackObservation(env, FRAME_STACK))
    return Measured(Masked(env, kind.sizes) if USE_MASKS else env)


# %% [markdown]
# ## PPO, as before
#
# The networks, the advantages and the clipped loss are lesson 5's, and so is the speed trick of
# playing in NumPy.


# %% shared="tanh network"
def build_network(inputs: int, outputs: int) -> keras.Model:
    """Return a network that maps (batch, inputs) to (batch, outputs)."""
    return keras.Sequential(
        [
            keras.Input((inputs,)),
            keras.layers.Dense(HIDDEN_UNITS, activation="tanh"),
            keras.layers.Dense(HIDDEN_UNITS, activation="tanh"),
            keras.layers.Dense(outputs),
        ]
    )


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


# %% exercise="clipped_loss" shared="clipped_loss"
def clipped_loss(ratios: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """Both are (batch,)."""
    clipped = tf.clip_by_value(ratios, 1.0 - CLIP_RANGE, 1.0 + CLIP_RANGE)
    return -tf.reduce_mean(tf.minimum(ratios * advantages, clipped * advantages))


# %% exercise="value_loss" shared="value_loss"
def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


# %% shared="shuffled_batches"
def shuffled_batches(rng: np.random.Generator) -> np.ndarray:
    """Return step numbers as (updates, BATCH_SIZE): EPOCHS passes, each in a new order."""
    steps = N_ENVS * ROLLOUT_STEPS
    size = min(BATCH_SIZE, steps)
    whole = steps - steps % size  # the batches are rows of one array, so all have one size
    return np.reshape([rng.permutation(steps)[:whole] for _ in range(EPOCHS)], (-1, size))


# %% shared="tanh in NumPy"
def numpy_forward(weights: list[np.ndarray], x: np.ndarray) -> np.ndarray:
    """Do what `build_network` does. `weights` is matrix, bias, matrix, bias, and so on."""
    for i in range(0, len(weights) - 2, 2):
        x = np.tanh(x @ weights[i] + weights[i + 1])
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
# `build_policy` makes the model that we evaluate, save and export. Everything between a raw
# observation and an action is inside it: the scaling, the mask, the choice and the units. A step
# that was left outside would have to be written again by whoever uses the policy, and a mistake
# there raises no error. It only makes worse decisions.


# %%
class Agent:
    """Two scalers, an actor, a critic, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        self.kind = kind_of(env.action_space)
        self.mask_size = env.get_wrapper_attr("mask_size") if USE_MASKS else 0
        self.inputs = gym.spaces.flatdim(env.observation_space) - self.mask_size
        self.scaler, self.value_scaler = Scaler(self.inputs), ValueScaler()
        self.actor = build_network(self.inputs, self.kind.outputs)
        self.critic = build_network(self.inputs, 1)
        for last in self.actor.layers[-1], self.critic.layers[-1]:  # begin with no opinions
            last.set_weights([0 * w for w in last.get_weights()])
        self.policy = self.build_policy()
        self.trained = self.actor.trainable_variables + self.critic.trainable_variables
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE, global_clipnorm=self.kind.longest)
        self.optimizer.build(self.trained)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "actor": self.actor,
            "critic": self.critic,
            "scaler": self.scaler,
            "scaler_layer": self.scaler.layer,
            "value_scaler": self.value_scaler,
            "optimizer": self.optimizer,
        }
        self.actor_forward = fast_forward(self.actor)
        self.critic_forward = fast_forward(self.critic)
        self.learn = tf.function(self.burst, jit_compile=True)

    def build_policy(self) -> keras.Model:
        """Return the greedy policy: from raw observations, and any masks, to actions."""
        x = keras.Input((self.inputs,))
        outputs = self.actor(
            keras.ops.clip(self.scaler.layer(x), -10, 10) if SCALE_OBSERVATIONS else x
        )
        if not self.mask_size:
            return keras.Model(x, self.kind.favourite(outputs))
        mask = keras.Input((self.mask_size,))
        return keras.Model(
            [x, mask], self.kind.favourite(keras.ops.where(mask > 0, outputs, FORBIDDEN))
        )

    def scaled(self, rows: np.ndarray) -> np.ndarray:
        """Return the networks' inputs, for a batch of what `make_env` shows."""
        observations = rows[:, : self.inputs]
        return self.scaler(observations) if SCALE_OBSERVATIONS else observations

    def allowed(self, rows: np.ndarray) -> np.ndarray:
        """Return the masks, as (batch, outputs). Without any, everything is allowed."""
        if self.mask_size:
            return rows[:, self.inputs :] > 0
        return np.ones((len(rows), self.kind.outputs), bool)

    def values(self, rows: np.ndarray) -> np.ndarray:
        """Return V(s) as (batch,), in the environment's own units."""
        weights = [w.numpy() for w in self.critic.trainable_variables]
        return self.value_scaler.restore(self.critic_forward(weights, self.scaled(rows))[:, 0])

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Take one gradient step on a batch of steps."""
        scaled, allowed, draws, advantages, targets, old_log_pi = batch
        with tf.GradientTape() as tape:
            outputs = tf.where(allowed, self.actor(scaled), FORBIDDEN)  # just as when we played
            log_pi, entropies = self.kind.judge(outputs, draws)
            actor_loss = clipped_loss(tf.exp(log_pi - old_log_pi), advantages)
            entropy = tf.reduce_mean(entropies)
            critic_loss = value_loss(self.critic(scaled)[:, 0], targets)
            total = actor_loss - ENTROPY_BETA * entropy + critic_loss
        self.optimizer.apply(tape.gradient(total, self.trained), self.trained)
        return {"policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy}

    def burst(self, rollout: list[Any], old: tf.Tensor, batches: tf.Tensor) -> dict[str, Any]:
        """Run one update for each row of step numbers. `old` is what the actor gave in play."""
        _, _, draws, _, _ = rollout
        old_log_pi, _ = self.kind.judge(old, draws)
        signals = {"policy_loss": 0.0, "value_loss": 0.0, "entropy": 0.0}
        for rows in batches:
            signals = self.update([tf.gather(column, rows) for column in [*rollout, old_log_pi]])
        return signals


# %% [markdown]
# ## Is it better than the rule?
#
# Some runs of 100 days are busy and some are quiet, and that moves the cost by more than the gap
# between two good policies. Compare two means from different episodes, and you mostly measure luck.
# So the agent and the rule play the *same* seeds, and meet the same customers and the same prices.
# We take the difference d within each such pair, where the luck cancels. With n pairs, the true
# gain lies, 19 times out of 20, within
#
#     mean(d) ± t · spread(d) / √n
#
# where t is about 2, or more if n is small. If that **interval** holds 0, the test cannot tell the
# two apart. It speaks only of this one policy: another `SEED` trains another.
#
# Pairing works best if your environment draws the same random numbers whatever the agent does.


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


# %% shared="policy on rows"
def _on_rows(policy: keras.Model, env: gym.Env[Any, Any]) -> Callable[[np.ndarray], Any]:
    """Return a function from a batch of what `make_env` shows to the policy's outputs."""
    seen, masked = policy.inputs[0].shape[1], len(policy.inputs) == 2
    graph = tf.function(lambda x: policy([x[:, :seen], x[:, seen:]] if masked else x))
    width = sum(entry.shape[1] for entry in policy.inputs)
    changed = "The environment's observations or masks have changed since this run. Train again."
    require(env.observation_space.shape == (width,), changed)
    graph = graph.get_concrete_function(tf.TensorSpec((None, width)))
    return lambda rows: graph(tf.constant(rows, "float32")).numpy()


# %%
def _greedy(policy: keras.Model, env: gym.Env[Any, Any]) -> Callable[[np.ndarray], Any]:
    return _on_rows(policy, env)  # this policy's outputs are actions already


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
def evaluate(policy: keras.Model, seeds: range) -> _Scores:
    """Play one greedy episode from each seed. Return the mean return, and your own measures."""
    scores = _play_greedily(policy, seeds)
    measures = [episode.last_info["means"] for episode in scores.episodes]
    for name in sorted(set().union(*measures)):
        scores[name] = float(np.mean([means[name] for means in measures if name in means]))
    return scores


def scripted_returns(env: gym.Env[Any, Any], seeds: range) -> np.ndarray:
    """Return what the environment's own rule earns from each seed."""
    rule, returns = env.get_wrapper_attr("scripted_action"), np.zeros(len(seeds))
    for i, seed in enumerate(tqdm(seeds, "Testing the rule", ascii=True, delay=2)):
        env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            _, reward, terminated, truncated, _ = env.step(rule())
            returns[i] += float(reward)
    return returns


def interval(differences: np.ndarray) -> tuple[float, float]:
    """Return the ends of the 95% interval for the mean of two or more differences."""
    n = len(differences)
    # Student's t: from a table while n is small, and then from a formula that is good to 0.3%.
    t = [12.706, 4.303, 3.182, 2.776][n - 2] if n < 6 else 1.96 + 2.4 / (n - 2.1)
    margin = t * differences.std(ddof=1) / math.sqrt(n)
    return float(differences.mean() - margin), float(differences.mean() + margin)


# %% [markdown]
# Try it on two rules: ours, and one that orders a day later. From different seeds, 30 episodes each
# leave the gap in much doubt. From the same seeds, the interval is little over half as wide.

# %%
if IN_NOTEBOOK:
    tuned, late = gym.make(OWN_ENV), gym.make(OWN_ENV)
    late.set_wrapper_attr("rule", (*np.subtract(RULE[:3], 1), *RULE[3:]))
    for label, others in ("different seeds", range(30, 60)), ("the same seeds", range(30)):
        low, high = interval(scripted_returns(tuned, range(30)) - scripted_returns(late, others))
        print(f"{label:15}  the tuned rule gains from {low:,.0f} to {high:,.0f} dollars")

# %% [markdown]
# ## The training loop
#
# It is lesson 5's, with two additions. The scalers take in each rollout before we learn from it.
# And the learning rate falls in a straight line to 0. Large steps find a fair policy quickly, but
# they keep jostling it, and the last few percent, where the rule is beaten, need small ones.


# %%
class Player:
    """The environments, and where each one's episode has got to."""

    def __init__(self, run: Run) -> None:
        self.envs = [run.closing(make_env()) for _ in range(N_ENVS)]
        self.rows = np.stack([env.reset(seed=run.new_seed())[0] for env in self.envs])
        self.returns, self.lengths = [0.0] * N_ENVS, [0] * N_ENVS

    def step(self, i: int, action: np.ndarray, run: Run) -> tuple[Any, ...]:
        """Step one environment, and reset it if need be. Return s′, r, terminated and ended."""
        run.step += 1
        next_row, reward, terminated, truncated, info = self.envs[i].step(action)
        self.rows[i] = next_row
        self.returns[i] += float(reward)
        self.lengths[i] += 1
        if terminated or truncated:
            run.record_episode(self.returns[i], self.lengths[i])
            run.log(**info["means"])
            self.rows[i], self.returns[i], self.lengths[i] = self.envs[i].reset()[0], 0.0, 0
        return next_row, reward, terminated, terminated or truncated

    def play(self, agent: Agent, run: Run) -> list[np.ndarray]:
        """Return s, the actor's outputs, its draws, and what `step` gave: a row for each step."""
        weights = [w.numpy() for w in agent.actor.trainable_variables]
        decisions, results = [], []
        for _ in range(ROLLOUT_STEPS):
            rows = self.rows.copy()
            outputs = finite("the actor's output", agent.actor_forward(weights, agent.scaled(rows)))
            outputs = np.where(agent.allowed(rows), outputs, FORBIDDEN)
            draws = agent.kind.draw(outputs, run.rng)
            decisions.append((rows, outputs, draws))
            results += [self.step(i, a, run) for i, a in enumerate(agent.kind.in_units(draws))]
        decided = [np.concatenate(c, dtype=np.float32) for c in zip(*decisions, strict=True)]
        return decided + [np.array(c, np.float32) for c in zip(*results, strict=True)]


def train(agent: Agent, run: Run) -> None:
    """Alternate between playing a rollout and learning from it."""
    player = Player(run)
    while run.keep_going():
        agent.optimizer.learning_rate = LEARNING_RATE * (1 - run.step / TOTAL_STEPS)
        rows, old, draws, next_rows, rewards, terminated, ended = player.play(agent, run)
        columns = rewards, agent.values(rows), agent.values(next_rows), terminated, ended
        advantages, targets = advantages_and_targets(*(c.reshape(-1, N_ENVS) for c in columns))
        advantages, targets = advantages.ravel(), targets.ravel()
        advantages = (advantages - advantages.mean()) / (advantages.std(dtype=float).item() or 1.0)

        if SCALE_OBSERVATIONS:
            agent.scaler.update(rows[:, : agent.inputs])
        if SCALE_REWARDS:
            agent.value_scaler.update(targets[:, None])
        targets = agent.value_scaler.shrink(targets)
        rollout = [agent.scaled(rows), agent.allowed(rows), draws, advantages, targets]
        run.log(**agent.learn(rollout, old, shuffled_batches(run.rng)))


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
    require_between(0, 1, "GAE_LAMBDA")
    require_between(0, 1_000, "CLIP_RANGE", "ENTROPY_BETA")
    require_between(1, 1_000, "FRAME_STACK")
    require_between(1, 10_000, "HIDDEN_UNITS", "N_ENVS", "ROLLOUT_STEPS", "EPOCHS")
    require_between(2, 10**6, "BATCH_SIZE")
    require(N_ENVS * ROLLOUT_STEPS > 1, "One step cannot be standardised. Raise --rollout-steps.")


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
# Tell the housekeeping what is particular to this lesson.
LESSON = "ppo_inventory"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


class Run(_Training):
    def __init__(self, policy: keras.Model, saved: dict[str, Any], env_spec: Any = None) -> None:
        about = _Lesson(LESSON, constants, evaluate, MAY_CHANGE_ON_RESUME, on_change=_ON_CHANGE)
        super().__init__(policy, saved, env_spec, about._replace(scales=_scaled(constants())))
        _start_from(self, [name for name in saved if name != "optimizer"])


class _Careful(gym.Wrapper[Any, Any, Any, Any]):
    """For the try-out, whose random step might be forbidden. It takes the first that is not."""

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.row, info = self.env.reset(seed=seed, options=options)
        return self.row, info

    def step(self, action: Any) -> Any:
        if USE_MASKS and (size := self.get_wrapper_attr("mask_size")):
            kind = Choices(self.action_space)
            action = kind.in_units(self.row[-size:][kind.table].argmax(axis=1))
        return self.env.step(action)


def _against_the_rule(scores: _Scores, seeds: range) -> str:
    """Add the rule's score and our gain to `scores`, if there is a rule. Return the verdict."""
    with make_env() as env:
        if not env.has_wrapper_attr("scripted_action"):
            return ""
        theirs = scripted_returns(env, seeds)
    gains = np.array([sum(episode.rewards) for episode in scores.episodes]) - theirs
    scores.update(baseline_return=float(theirs.mean()), gain=float(gains.mean()))
    if len(gains) < 2:
        return "One episode cannot say whether that beats the rule. Raise --final-episodes."
    low, high = scores["gain_low"], scores["gain_high"] = interval(gains)
    verdict = "beats" if low > 0 else "loses to" if high < 0 else "cannot be told from"
    return f"The agent {verdict} the rule: its gain is from {low:.6g} to {high:.6g} (95% interval)."


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# The last lines give your own measures, the rule's return (`baseline return`), and the agent's gain
# over it. In TensorBoard, `info/fill_rate_percent` shows how the savings were made.
#
# Ask where a gain comes from. Here it is prices: the agent has learned to stock up on a cheap day,
# and the textbook's rule does not look. Knowing that, we can write a better rule, and
# `--env-kwargs '{"shrewd": true}'` plays the agent against it. That match is close to a draw. The
# agent found in a minute what took us three more terms and a search, but it is no magic.
#
# When the world changes, you need not begin again. `--start-from runs/OLD` opens a new run with
# the old one's networks and scaling, under other constants or in a changed environment. And to put
# a policy to use without TensorFlow, see `tools/export.py`.


# %%
def lesson() -> None:
    """Train, then test the best policy and the rule on episodes that neither has seen."""
    global agent, run  # in a notebook they remain, for you to question
    env = _try_out(lambda: _Careful(make_env()), ENV_ID)
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    with run.training():
        try:
            train(agent, run)
        except BadMask:
            run.save()  # mend the mask, and the run can go on
            raise
    seeds = range(_TEST_SEED, _TEST_SEED + FINAL_EPISODES)
    scores = evaluate(run.best_policy, seeds)
    if verdict := _against_the_rule(scores, seeds):
        print(verdict)
    run.finish(scores)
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
# A quarter of a run shows each effect. It ends at a cost of about 65,000. Add each flag to:
#
#     python ppo_inventory.py --total-steps 60000 --eval-episodes 0
#
# 1. `--scale-observations false`. The networks get raw numbers, and the cost is about 79,000.
# 2. `--scale-rewards false`. The critic must answer in dollars, and cannot get there. The cost is
#    about 97,000, which is worse than the rule's, and the fill rate falls to 70%.
# 3. `--use-masks false`. The agent must find out for itself what is forbidden. The cost is from
#    68,000 to 75,000, and some 15 of its orders in 100 days are rejected.
#
# Stacking does harm here, since the forecast sums up the past already: with four frames the cost is
# about 70,000. docs/inventory.md has the intervals.
