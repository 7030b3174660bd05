# %% [markdown]
"""
# Lesson 7. TD3: three cures for DDPG, and a hard look at a market

Twin delayed DDPG, TD3, is the other heir of lesson 4. Where SAC made the actor random, TD3 keeps it
deterministic and mends the critic: twin critics, blurred targets, and an actor that waits.

Its task is to trade one company's stock on real daily prices. That brings a new problem. A
simulator has endless fresh episodes, but there is only one history, and an agent can learn it by
heart. So half of this lesson is about not fooling yourself.

Paper: Fujimoto, van Hoof and Meger, "Addressing function approximation error in actor-critic
methods" (2018).

    pip install pandas charset-normalizer        # to read prices
    python td3_stocks.py                         # Google, 2004 to 2008; --help lists the flags
    python td3_stocks.py --prices my_stock.csv   # your own daily prices

You should see the training return rise within half a minute, and nothing of the kind on the dates
that the agent has never seen. With the sample prices, it loses money on the test dates. If it loses
less than simply buying and holding, that is because they are the crash of 2008, when any time in
cash helps. This is a lesson in method, and no way to make money.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.22,<2.23", "gymnasium[classic-control]>=1.4,<1.5", "numpy>=2.4,<3",
#     "matplotlib>=3.11,<4", "tqdm>=4.70,<5", "tensorboard>=2.22,<2.23",
#     "pandas>=3.1,<4", "charset-normalizer>=3.5,<4",
# ]
# ///
from __future__ import annotations

import functools
import os
import zlib
from types import SimpleNamespace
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
ENV_ID: str = "Market-v0"  # or any Gymnasium id with bounded Box actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 20_000  # train for at least this many environment steps

PRICES: str = ""  # a CSV file of daily prices, up to 5 MB (default: Matplotlib's sample)
DATE_ORDER: str = ""  # dmy or mdy, for a file whose dates could be read either way
SHOW_PRICES: bool = False  # print the prices as they were read, and stop
FEE: float = 0.001  # the share of each trade's value that it costs; higher rewards patience
WINDOW: int = 10  # past days that the agent sees; more gives it more to learn by heart
EPISODE_DAYS: int = 100  # the length of a training episode

GAMMA: float = 0.9  # the discount; raise it to look further ahead, and values settle later
HIDDEN_UNITS: int = 64  # the width of the networks; wider can learn more, and runs slower
LEARNING_RATE: float = 0.001  # the step size of all networks; too high, and values never settle
BUFFER_SIZE: int = 100_000  # transitions remembered; more keeps old mistakes in mind for longer
WARMUP_STEPS: int = 1_000  # random steps before learning starts; more sees more of the world
BATCH_SIZE: int = 128  # transitions in one update; more is steadier and slower
STEPS_PER_BURST: int = 50  # steps played between bursts; more means less learning per step
UPDATES_PER_BURST: int = 50  # critic updates in one burst; more gets more out of each step
TAU: float = 0.01  # how far target networks move at a time; higher is quicker and less steady
NOISE: float = 0.2  # the spread of exploration noise, where actions run from -1 to 1
TARGET_NOISE: float = 0.2  # the spread of the noise that smooths targets; more blurs them
TARGET_NOISE_CLIP: float = 0.5  # the most that this noise may move an action
POLICY_DELAY: int = 2  # critic updates for each actor update; more is calmer and slower

EVAL_EVERY: int = 1_000  # steps between evaluations
EVAL_EPISODES: int = 10  # episodes in an evaluation; the market has one history, so it plays one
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
    require_between(0, 10, "NOISE", "TARGET_NOISE", "TARGET_NOISE_CLIP")
    require_between(0, 0.5, "FEE")
    require_between(1, 10_000, "WINDOW", "EPISODE_DAYS")
    require_between(0, 10**12, "WARMUP_STEPS")
    require_between(1, 10**12, "BUFFER_SIZE", "POLICY_DELAY")
    require_between(1, 10_000, "HIDDEN_UNITS", "BATCH_SIZE", "STEPS_PER_BURST", "UPDATES_PER_BURST")


# %% [markdown]
# ## The market
#
# Each evening, after the close, the agent sees the last `WINDOW` daily changes of the price, and
# how much of its wealth is in the stock. Its action is how much it wants there: from 0, all cash,
# to 1, all in. Cash earns nothing. (As in lesson 4, the actor's own −1 to 1 is stretched to fit.)
# For the first time, the observation is far less than the state: most of what moves a price is
# hidden from the agent.
#
# The order **fills at the next morning's open**. Trading at the close that it has just seen would
# be trading in the past. So a step has three parts, each of which multiplies our wealth:
#
# 1. Overnight, the price moves while we still have the old holding.
# 2. At the open we trade, and pay `FEE` on the amount that changes hands.
# 3. Through the day, the price moves while we have the new holding.
#
# The reward is 100 · log(wealth tonight / wealth last night), which is about the day's gain in
# per cent. Logs add up, so an episode's return says exactly what became of the money. A market
# never ends, so episodes are only ever `truncated`.
#
# ## Three stretches of history
#
# | Dates | Period | Used to |
# |---|---|---|
# | the first 60% | train | learn, from episodes that start on random days |
# | the next 20% | validation | pick the best policy, in place of the usual evaluation |
# | the last 20% | test | report, once |
#
# Why three? Having picked the best of many policies on the validation dates, we have picked partly
# for luck, and its score there is too high. The same goes for you: each time you change a constant
# because of the test result, the test is worth less.
#
# A **leak** is any path by which the future reaches the agent, such as scaling prices by the whole
# file's average. So each market gets no row past its own period, and reads no row past today.


# %%
MARKET_ID = "Market-v0"
PERIODS = {"train": (0.0, 0.6), "validation": (0.6, 0.8), "test": (0.8, 1.0)}


class Market(gym.Env[np.ndarray, np.ndarray]):
    """Trade from the close of row `first` to the last row, or on a random stretch of `days`."""

    def __init__(self, opens: np.ndarray, closes: np.ndarray, first: int, days: int | None) -> None:
        self.opens, self.closes, self.first = opens, closes, first
        self.days = min(days or len(closes), len(closes) - 1 - first)
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (WINDOW + 1,))
        self.action_space = gym.spaces.Box(0.0, 1.0, (1,))

    def observe(self) -> np.ndarray:
        changes = 100 * np.diff(np.log(self.closes[self.today - WINDOW : self.today + 1]))
        return np.append(changes, self.holding).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, Any]:
        super().reset(seed=seed)
        self.today = int(self.np_random.integers(self.first, len(self.closes) - self.days))
        self.last_day, self.holding = self.today + self.days, 0.0
        return self.observe(), {}

    def ride(self, old_price: float, new_price: float) -> float:
        """Return what a move in the price multiplies our wealth by. The holding drifts too."""
        in_stock = self.holding * new_price / old_price
        growth = in_stock + (1.0 - self.holding)
        self.holding = in_stock / growth
        return growth

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, Any]:
        self.today += 1
        growth = self.ride(self.closes[self.today - 1], self.opens[self.today])
        growth *= 1.0 - FEE * abs(float(action[0]) - self.holding)
        self.holding = float(action[0])
        growth *= self.ride(self.opens[self.today], self.closes[self.today])
        return self.observe(), 100 * float(np.log(growth)), False, self.today == self.last_day, {}


def period_prices(period: str) -> tuple[pd.DataFrame, int]:
    """Return the prices up to a period's end, and the row on whose evening it begins."""
    prices = load_prices(PRICES, DATE_ORDER)  # from the cell about reading prices, below
    needed = 2 * WINDOW + 20
    require(len(prices) >= needed, f"{len(prices)} days of prices are too few: give {needed}.")
    start, end = (round(share * len(prices)) for share in PERIODS[period])
    return prices.iloc[:end], max(start - 1, WINDOW)


def market(period: str) -> gym.envs.registration.EnvSpec:
    """Return a recipe for `gym.make`. Its time limit is too long to cut a period short."""
    prices, first = period_prices(period)
    opens, closes = prices["open"].to_numpy(), prices["close"].to_numpy()
    days = EPISODE_DAYS if period == "train" else None
    return gym.envs.registration.EnvSpec(
        MARKET_ID,
        functools.partial(Market, opens, closes, first, days),
        max_episode_steps=len(prices),
    )


def make_env(period: str = "validation", **options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat observations, flat actions and a time limit."""
    try:
        env = gym.make(market(period) if ENV_ID == MARKET_ID else ENV_ID, **ENV_KWARGS | options)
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
# ## The networks, the noise and the buffer
#
# Nothing here is new. The actor μ(s), its scaling, its exploration noise and the replay buffer
# are DDPG's, and the twin critics are SAC's.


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
# ## Three cures
#
# DDPG's actor finds its critic's errors, and the targets then spread them. TD3 breaks that loop in
# three places.
#
# **Twin critics.** As in SAC, which took the idea from here, both are fitted to a target that
# believes the smaller rating.
#
# **Target smoothing.** A critic can grow a narrow spike at some action, and a deterministic actor
# will sit right on top of it. So we blur the next action with a little noise. Then y averages over
# nearby actions, and a spike is not passed back to earlier states. With z standard Gaussian noise,
#
#     a′ = μ_target(s′) + clip(TARGET_NOISE · z, ±TARGET_NOISE_CLIP),  kept within ±1
#     y = r + γ · (1 − terminated) · min(Q₁_target(s′, a′), Q₂_target(s′, a′))
#
# **Delayed updates.** The actor and the target networks move only once in `POLICY_DELAY` updates of
# the critics, which gives the critics time to correct an error before the actor acts on it.
#
#     actor loss = −mean(Q₁(s, μ(s)))


# %%
def next_state_values(twin_q: tf.Tensor) -> tf.Tensor:
    """Return V(s′) as (batch,), from `twin_q`, which is (batch, 2)."""
    return tf.reduce_min(twin_q, axis=1)


def smoothed(actions: tf.Tensor, noise: tf.Tensor) -> tf.Tensor:
    """Blur the target actor's actions. `noise` is standard Gaussian, in the same shape."""
    blur = tf.clip_by_value(TARGET_NOISE * noise, -TARGET_NOISE_CLIP, TARGET_NOISE_CLIP)
    return tf.clip_by_value(actions + blur, -1.0, 1.0)


def td_targets(rewards: tf.Tensor, next_values: tf.Tensor, terminated: tf.Tensor) -> tf.Tensor:
    """Return y. Everything is (batch,), and `terminated` is 0 or 1."""
    return rewards + GAMMA * (1.0 - terminated) * next_values


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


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


class Agent:
    """An actor, twin critics, their targets, a replay buffer, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        inputs = gym.spaces.flatdim(env.observation_space)
        outputs = gym.spaces.flatdim(env.action_space)
        self.buffer = ReplayBuffer(inputs, outputs)
        self.actor = build_network(inputs, outputs)
        self.critics = build_critics(inputs + outputs)
        self.target_actor = keras.models.clone_model(self.actor)
        self.target_actor.set_weights(self.actor.get_weights())  # a clone starts out random
        self.target_critics = keras.models.clone_model(self.critics)
        self.target_critics.set_weights(self.critics.get_weights())
        self.policy = build_policy(self.actor, env)
        self.actor_optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.actor_optimizer.build(self.actor.trainable_variables)
        self.critic_optimizer = keras.optimizers.Adam(LEARNING_RATE)
        self.critic_optimizer.build(self.critics.trainable_variables)
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "actor": self.actor,
            "critics": self.critics,
            "target_actor": self.target_actor,
            "target_critics": self.target_critics,
            "actor_optimizer": self.actor_optimizer,
            "critic_optimizer": self.critic_optimizer,
            "buffer": self.buffer,
        }
        self.forward = fast_forward(self.actor)
        self.learn = tf.function(self.burst, jit_compile=True)

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) = Q₁(s, μ(s)) for each observation, as (batch,)."""
        return rate(self.critics, observations, tf.tanh(self.actor(observations)))[:, 0]

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Take one gradient step for the critics and, when it is due, one for the actor."""
        observations, actions, rewards, next_observations, terminated, noise = batch
        next_actions = smoothed(tf.tanh(self.target_actor(next_observations)), noise)
        next_q = rate(self.target_critics, next_observations, next_actions)
        targets = td_targets(rewards, next_state_values(next_q), terminated)
        with tf.GradientTape() as tape:
            q = rate(self.critics, observations, actions)
            critic_loss = value_loss(q[:, 0], targets) + value_loss(q[:, 1], targets)
        descend(self.critic_optimizer, self.critics, tape, critic_loss)

        if self.critic_optimizer.iterations % POLICY_DELAY == 0:
            with tf.GradientTape() as tape:
                actor_loss = -tf.reduce_mean(self.values(observations))
            descend(self.actor_optimizer, self.actor, tape, actor_loss)
            soft_update(self.target_actor, self.actor)
            soft_update(self.target_critics, self.critics)
        return {"value_loss": critic_loss, "mean_q": tf.reduce_mean(q)}

    def burst(self, batches: list[tf.Tensor]) -> tuple[list[tf.Tensor], dict[str, tf.Tensor]]:
        """Run one update on each batch. Return the actor's weights and the last signals."""
        signals = {"value_loss": 0.0, "mean_q": 0.0}
        for i in tf.range(UPDATES_PER_BURST):
            signals = self.update([column[i] for column in batches])
        return [tf.identity(w) for w in self.actor.trainable_variables], signals


# %% [markdown]
# ## Evaluation, and the one test
#
# On the market, an evaluation is one pass over the validation dates. The test comes once, at the
# very end, beside the rival that any trading idea must beat: **buy and hold**, which goes all in
# on the first morning and pays one fee. We report each one's gain, and its **drawdown**: the
# deepest fall from an earlier peak, which is what an investor would have had to sit through.


# %%
def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one greedy episode from each seed."""
    seeds = seeds[:1] if ENV_ID == MARKET_ID else seeds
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


def equity_curve(act: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return what 1 has become on each evening of the test period."""
    env = make_env("test")
    observation, rewards, truncated = env.reset()[0], [0.0], False
    while not truncated:
        observation, reward, _, truncated, _ = env.step(act(observation))
        rewards.append(float(reward))
    return np.exp(np.cumsum(rewards) / 100)


def drawdown(equity: np.ndarray) -> float:
    """Return the largest share of its peak so far that the wealth ever lost."""
    return float(np.max(1.0 - equity / np.maximum.accumulate(equity)))


def test_once(run: Run) -> dict[str, float]:
    """Draw both equity curves into equity.png, and return their figures in per cent."""
    curves = {
        "agent": equity_curve(lambda s: run.best_policy.predict_on_batch(s[None])[0]),
        "buy and hold": equity_curve(lambda _: np.ones(1)),
    }
    prices, first = period_prices("test")
    axes = plt.figure(figsize=(8, 4.5), layout="constrained").gca()
    scores: dict[str, float] = {}
    for name, equity in curves.items():
        gain, fall = 100 * (equity[-1] - 1), 100 * drawdown(equity)
        axes.plot(prices.index[first:], equity, label=f"{name}: {gain:+.1f}%, drawdown {fall:.1f}%")
        scores |= {f"{name} gain %": gain, f"{name} drawdown %": fall}
    axes.set(title="On dates that were never seen", xlabel="date", ylabel="wealth")
    axes.tick_params(axis="x", rotation=30)
    axes.legend()
    run.write("equity.png", plt.savefig)
    return scores


# %% [markdown]
# ## The training loop
#
# DDPG's, on the training dates, with the smoothing noise drawn in NumPy as SAC's was.


# %%
def train(agent: Agent, run: Run) -> None:
    """Alternate between playing and learning."""
    env = make_env("train")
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
            batches = agent.buffer.sample(run.rng)
            noise = run.rng.standard_normal(batches[1].shape, np.float32)  # like the actions
            new_weights, signals = agent.learn([*batches, noise])
            weights = [w.numpy() for w in new_weights]
            run.log(**signals)


# %% [markdown]
# ## Reading your own prices (safe to skip)
#
# There is no reinforcement learning in this cell. `--prices FILE` takes one stock's daily
# prices as a CSV of up to 5 MB and 50,000 lines, from Yahoo, Nasdaq, Investing.com, Stooq,
# Tushare or a spreadsheet. Only a date and a close are needed. An adjusted close rescales
# the other prices, or a split would look like a crash. What could be read two ways
# (01/02/2023, 1.234) is refused unless the rest of the file settles it, because an agent
# trains on wrong numbers without complaint. `--show-prices` prints what was read.

# %%
import csv
import io
import unicodedata

from matplotlib.cbook import get_sample_data

try:
    import charset_normalizer
    import pandas as pd

    HAVE_PANDAS = True
except ImportError:
    HAVE_PANDAS = False  # only prices need it, so other environments still run

HEADINGS = {  # letters only, best first: "Price" is the close only where nothing else is
    "date": "date tradedate datetime timestamp time day datum data fecha 日期 交易日期 时间",
    "open": "open openprice otwarcie eröffnung eröffnungskurs erster 开盘 开盘价",
    "high": "high highprice najwyzszy hoch 最高 最高价",
    "low": "low lowprice najnizszy tief 最低 最低价",
    "close": "close closelast closeprice closingprice last lastprice price zamkniecie "
    "schluss schlusskurs zuletzt 收盘 收盘价",
    "adjusted": "adjclose adjustedclose closeadj closeadjusted",
    "volume": "volume vol sharestraded wolumen volumen 成交量 交易量",
    "ticker": "ticker symbol tscode code 代码 股票代码",
}
BLANKS = ["", "-", "--", "—", ".", "null", "none", "nan", "na", "n/a", "#n/a"]
SUFFIXES = {"k$": "e3", "m$": "e6", "b$": "e9", "万$": "e4", "亿$": "e8"}
NUMBER = r"[+-]?(\d+|[1-9]\d{0,2}(,\d\d\d?)*,\d{3}|(?=\.\d))(\.\d*)?(e[+-]?\d{1,3})?"


def note(condition: object, message: str) -> None:
    if condition:
        print(f"prices: {message}", file=sys.stderr)


def require_cells(good: pd.Series, cells: pd.Series, problem: str) -> None:
    """Stop at the first cell that is not good. Tables here are indexed by line number."""
    for line, cell in cells[~good].head(1).items():
        raise Stop(f"Prices, line {line}: {cells.name} {cell[:40]!a} {problem}.")


def read_text(path: str) -> str:
    try:
        # A pipe or a device might never end, so it is not even opened.
        require(Path(path).is_file(), f"{path!r} is missing or not a plain file: name a CSV file.")
        with open(path, "rb") as file:
            data = file.read(5_000_001)
    except OSError as error:
        raise Stop(f"Cannot read {path!r}: {error.strerror}. Check the file.") from None
    require(len(data) <= 5_000_000, f"{path!r} is over 5 MB: keep one stock, one row a day.")
    # Digits give a detector few clues, so it gets few choices and no limit on "messy" text.
    encodings = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "gb18030", "cp1252"]
    match = charset_normalizer.from_bytes(data, cp_isolation=encodings, threshold=9).best()
    text = "\0" if match is None else str(match)
    require(text.strip(), f"{path!r} is empty: download it again.")
    require("\0" not in text, f"{path!r} is not readable text (xlsx? zip?): save it as UTF-8 CSV.")
    return unicodedata.normalize("NFKC", text).lower()  # NFKC: full-width digits, odd spaces


def find_columns(headings: list[str]) -> dict[str, list[int]]:
    """Return where each known column is. Units in brackets, as in "Close ($)", are ignored."""
    names = [re.sub(r"\((?!adj).*\)|[\W\d_]", "", heading[:80]) for heading in headings]
    return {
        column: [place for place, name in enumerate(names) if name == spelling]
        for column, spellings in HEADINGS.items()
        for spelling in reversed(spellings.split())  # the best comes last, and overwrites
        if spelling in names
    }


def read_table(text: str) -> tuple[pd.DataFrame, str]:
    """Return the known columns as text, and the separator. The header names most of them."""
    lines = io.StringIO(text, newline=None).readlines()
    require(len(lines) <= 50_000, "Prices: over 50,000 lines. Keep one stock, one row a day.")
    scores = {
        (top, mark): len(find_columns(line[:999].split(mark)).keys() - {"ticker"})
        for mark in ",;\t| "
        for top, line in enumerate(lines[:100])
    }
    top, mark = max(scores, key=scores.__getitem__)
    reader = csv.reader(lines[top:], delimiter=mark, skipinitialspace=True, strict=True)
    try:
        rows = {top + reader.line_num: [cell.strip() for cell in row] for row in reader}  # noqa: B035
    except csv.Error:
        line = top + reader.line_num
        raise Stop(f"Prices, line {line}: cut off, or a stray quote. Save it again.") from None
    header = rows.pop(min(rows))
    columns = find_columns(header)
    require(columns, f"Prices: no header like Date,Close in {text[:40]!a}. Is it a price CSV?")
    if "date" not in columns:  # yfinance heads its dates "Price", and pandas with nothing
        columns = {"date": [0]} | find_columns(["", *header[1:]])
    for column, places in columns.items():
        require(len(places) == 1, f"Prices, line {top + 1}: several {column}s. Keep one ticker.")
    width = max(place for place, heading in enumerate(header, 1) if heading)
    rows = {line: row for line, row in rows.items() if any(row)}
    for line, row in rows.items():
        fits = len(row) >= width and not any(row[width:])
        require(
            fits or not any(re.match(r"\W?\d", cell) for cell in row),
            f"Prices, line {line}: {len(row)} cells under {width} headings. The row is cut off "
            "or has a stray separator: mend or delete it.",
        )
    note(not lines[-1].endswith("\n"), f"line {len(lines)} has no line end; is it complete?")
    cells = [["".join(row[at : at + 1]) for [at] in columns.values()] for row in rows.values()]
    return pd.DataFrame(cells, index=list(rows), columns=list(columns), dtype=str), mark


def read_dates(cells: pd.Series, date_order: str) -> pd.Series:
    """Read the whole column in one order: guessing row by row would swap days and months."""
    # The clock and its zone are dropped, not converted: the day as written is the trading day.
    words = cells.str.replace(
        r"[t\s]\d\d?:\d\d.*|\b(mon|tue|wed|thu|fri|sat|sun)\w*", "", regex=True
    )
    words = words.str.findall(r"\d+(?=\D|$)|(?<![a-z])[a-z]{3}").str.join(" ")
    words = words.str.replace(r"^(\d{4})(\d\d)(\d\d)( 0)?$", r"\1 \2 \3", regex=True)
    serials = pd.to_numeric(cells.str.extract(r"^(\d{5})(?:[.,]\d+)?$")[0])  # a spreadsheet's
    readings = []
    for order in [date_order] if date_order else ["dmy", "mdy"]:
        days = pd.to_datetime(serials, unit="D", origin="1899-12-30").dt.as_unit("us")
        start = "%d %m" if order == "dmy" else "%m %d"
        for form in f"%Y %m %d,{start} %Y,{start} %y,%d %b %Y,%d %b %y,%b %d %Y".split(","):
            days = days.fillna(pd.to_datetime(words, format=form, errors="coerce"))
        readings.append(days)
    days = max(readings, key=pd.Series.count)
    require_cells(days.notna(), cells, "fits no date, or not --date-order: write it as 2023-01-31")
    for other in readings:
        problem = "could be day or month first: add --date-order dmy or --date-order mdy"
        require_cells((other == days) | other.hasnans, cells, problem)
    # Read wrongly, a two-digit year lands in the future (62) or makes the rows leap (23/01/31).
    sound = (days <= pd.Timestamp.now()) & (not days.diff().abs().dt.days.median() > 7)
    require_cells(sound | cells.str.contains(r"\d{4}"), cells, "needs a four-digit year")
    return days


def read_numbers(table: pd.DataFrame, point_is_decimal: bool) -> pd.DataFrame:
    """Read every cell with one decimal mark: a single 969,47 settles what 1.234 means."""
    currency = r"(us|hk|r)?[$€£¥₹₩元]|usd|eur|gbp|chf|cny|(?<=\d)[ '’](?=\d{3}(?!\d))"
    points = table.replace(currency, "", regex=True).map(str.strip)
    if "volume" in table:
        points["volume"] = points["volume"].replace(SUFFIXES, regex=True)
    readings = [
        text.where(text.map(re.compile(NUMBER).fullmatch).notna()).replace(",", "", regex=True)
        for text in (points, points.map(lambda cell: cell.translate(str.maketrans(".,", ",."))))
    ]
    best, other = sorted((text.astype(float) for text in readings), key=lambda r: -r.count().sum())
    settled = point_is_decimal or bool(best.count().sum() > other.count().sum())
    for column, cells in table.items():
        values, blank = best[column], cells == ""
        require_cells(blank | values.notna(), cells, "is not a number like the rest: correct it")
        problem = "could have a decimal or a thousands mark: save as 1234.00 or 1.2340"
        require_cells(other[column].isna() | (values == other[column]) | settled, cells, problem)
        usable = values.between(0, 1e30, inclusive="left" if column == "volume" else "neither")
        require_cells(blank | usable, cells, "must be positive and finite: correct it")
    return best


def read_prices(path: str, date_order: str = "") -> pd.DataFrame:
    """Return open, high, low, close and volume by day, oldest first, or stop and say why."""
    require(date_order in ("", "dmy", "mdy"), "--date-order must be dmy or mdy.")
    text = read_text(path)
    table, separator = read_table(text)
    table = table.replace(BLANKS, "")
    require({"close", "adjusted"} & set(table), "Prices: no close column. Head one 'Close'.")
    if "close" not in table:  # there is no factor to bring open, high and low to its scale
        table = table.filter(["date", "adjusted", "volume", "ticker"])
        table = table.rename(columns={"adjusted": "close"})
    table = table[[name for name in table if name in ("date", "close") or table[name].any()]]
    # Totals, units and footers have a word for a date, or no digit in either date or close.
    labels = table["date"].str.fullmatch(r"[^\W\d]\D*(:.*)?")
    labels |= ~(table["date"] + table["close"]).str.contains(r"\d")
    skipped = labels | (table.filter(["close", "adjusted"]) == "").any(axis=1)
    require(not skipped.all(), "Prices: no row has both a date and a close. Download it again.")
    note(
        skipped.any(),
        f"skipped {skipped.sum()} row(s) without prices, from line {skipped.idxmax()}",
    )
    table = table[~skipped]
    if "ticker" in table:
        tickers = table.pop("ticker").loc[lambda names: names != ""]
        require_cells(tickers.isin(tickers.head(1)), tickers, "is a second ticker: keep one")
    dates = table.pop("date")
    # Between commas and without quotes, no number can have a decimal comma.
    prices = read_numbers(table, point_is_decimal=separator == "," and '"' not in text)
    prices["date"] = read_dates(dates, date_order)
    prices = prices.drop_duplicates()
    note(len(prices) < len(table), f"skipped {len(table) - len(prices)} repeated row(s)")
    problem = "repeats a day with other prices (intraday? several tickers?): keep one row a day"
    require_cells(~prices["date"].duplicated(), dates[prices.index], problem)
    prices = prices.set_index("date").sort_index()
    note(prices.index.to_series().diff().dt.days.median() > 4, "the rows do not look daily")
    factor = prices.get("adjusted", prices["close"]) / prices["close"]
    prices = prices.reindex(columns=["open", "high", "low", "close", "volume"])
    for column, gaps in prices.isna().sum().items():
        source = "0" if column == "volume" else "the close"
        note(gaps, f"no {column} on {gaps} day(s): filled in with {source}")
    volume = prices.pop("volume").fillna(0.0)
    filled = {column: values.fillna(prices["close"]) for column, values in prices.items()}
    return pd.DataFrame(filled).mul(factor, axis=0).assign(volume=volume)


def show_prices(prices: pd.DataFrame) -> None:
    # Significant digits, not decimals: a penny stock keeps its price.
    print(prices.to_csv(float_format="%.15g", lineterminator="\n"), end="")


def sample_prices() -> pd.DataFrame:
    """Return Google's share price from 2004 to 2008, which comes with Matplotlib."""
    with np.load(str(get_sample_data("goog.npz", asfileobj=False))) as file:
        rows = pd.DataFrame(file["price_data"])
    return rows.set_index("date")[["open", "high", "low", "close", "volume"]].astype(float)


@functools.cache  # every Market asks, and the notes should be printed once
def load_prices(path: str, date_order: str) -> pd.DataFrame:
    require(HAVE_PANDAS, "Prices need two more packages: pip install pandas charset-normalizer")
    return read_prices(os.path.expanduser(path), date_order) if path else sample_prices()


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
# Two pictures come out. In `reward.png` the training curve rises as the agent memorises its years,
# while the evaluations, on the validation dates, wander. They cover other dates, and more of them,
# so compare trends and not heights. Training that improves while validation does not is called
# **overfitting**. `equity.png` is the test.

# %%
LESSON = "td3_stocks"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}


def lesson() -> None:
    """Train, then test the best policy on dates, or on 100 episodes, that it has never seen."""
    load_prices.cache_clear()  # in a notebook, the file may have changed since the last run
    if SHOW_PRICES:
        return show_prices(load_prices(PRICES, DATE_ORDER))
    env = make_env()
    agent = Agent(env)
    # New rows would move the periods under a run's feet. So the checkpoint keeps a checksum of the
    # prices, which resuming writes back into `stored`.
    on_market = ENV_ID == MARKET_ID
    checksum = zlib.crc32(load_prices(PRICES, DATE_ORDER).to_numpy().tobytes()) if on_market else 0
    stored = SimpleNamespace(variables=[np.array(checksum, np.int64)])
    run = Run(agent.policy, agent.saved | {"prices": stored}, env.spec)
    with run.training():
        require(stored.variables[0] == checksum, "The prices have changed. Use a new --run-dir.")
        train(agent, run)
    fresh = range(1_000_000, 1_000_100)
    run.finish(test_once(run) if on_market else evaluate(run.best_policy, fresh))


def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()

# %% [markdown]
# ## Try this
#
# 1. `--fee 0.02`. Most of the training profit vanishes. The patterns that it had found were worth
#    less than the cost of trading on them.
# 2. `--window 60`. With more numbers to recognise each day by, the training return is higher, and
#    the validation return is lower. That is overfitting in one picture.
# 3. `--policy-delay 100`. The actor hardly gets a turn, and the training curve rises later and
#    less. A short delay protects the actor, and a long one only starves it.
