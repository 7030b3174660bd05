# %% [markdown]
"""
# Lesson 14. Offline DQN: learning from a file

Every agent so far could try out its ideas. A hospital or a power station will not let you. What
they may have is a log of what other people did, and how it went. **Offline** reinforcement learning
learns from such a log alone, and hopes to do better than the people in it.

DQN is off-policy, so it looks ready for the job: fill the replay buffer from a file, and never add
to it. This lesson shows why that goes wrong, and mends it with one more term in the loss.

Paper: Kumar et al., "Conservative Q-learning for offline reinforcement learning" (2020).

    python offline_dqn_cartpole.py                      # collect a data set, then learn from it
    python offline_dqn_cartpole.py --cql-weight 0       # plain DQN: watch its values run away
    python offline_dqn_cartpole.py --dataset mine.npz --env-id Mine-v0   # see docs/datasets.md

The players in the data average about 55. You should see the agent reach 500 in under a minute.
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
import zipfile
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
ENV_ID: str = "CartPole-v1"  # any Gymnasium id with discrete actions, or my_module:Name-v0
ENV_KWARGS: dict[str, Any] = {}  # options for gym.make; as a flag, in JSON
MAX_EPISODE_STEPS: int = 1_000  # the time limit for an environment that has none
SEED: int = 0  # the same seed gives the same data and the same run
TOTAL_STEPS: int = 20_000  # train for at least this many updates

DATASET: str = ""  # an .npz file to learn from (default: collect one, into the run folder)
MAX_DATASET_GB: float = 4.0  # refuse data that would take more memory than this
COLLECT_STEPS: int = 50_000  # steps to collect; more covers more of the game
COLLECT_EPSILON: float = 0.1  # the players' share of random actions; more tries more

GAMMA: float = 0.99  # the discount; raise it to look further ahead, and values settle later
CQL_WEIGHT: float = 8.0  # the charge for favouring untried actions; 0 is plain DQN
BELLMAN_WEIGHT: float = 1.0  # the weight of DQN's own loss; 0 only copies the data's actions
HIDDEN_UNITS: int = 64  # the width of the network; wider can learn more, and runs slower
LEARNING_RATE: float = 0.002  # the first step size; too high, and the values never settle
HALF_LIFE: int = 5_000  # updates in which the step size halves, so that the last policy is calm
BATCH_SIZE: int = 128  # transitions in one update, over all GPUs; more is steadier and slower
UPDATES_PER_BURST: int = 50  # updates between copies to the target network; more is slower

FRAME_SKIP: int = 4  # for pixel games: pictures for which each action is held
FRAME_SIZE: int = 42  # for pixel games: the side of a shrunken frame
FRAME_STACK: int = 4  # for pixel games: frames in one observation
ERASE_BACKGROUND: bool = True  # for pixel games: make the commonest shade black

EVAL_EVERY: int = 2_000  # updates between evaluations
EVAL_EPISODES: int = 10  # episodes in an evaluation; more draws a surer curve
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
    require_between(0, 1, "COLLECT_EPSILON")
    require_between(0, 10**6, "CQL_WEIGHT", "BELLMAN_WEIGHT", "MAX_DATASET_GB")
    require_between(1, 10**9, "COLLECT_STEPS", "HALF_LIFE")
    require_between(12, 256, "FRAME_SIZE")
    require_between(1, 100, "FRAME_SKIP", "FRAME_STACK")
    require_between(1, 10_000, "HIDDEN_UNITS", "BATCH_SIZE", "UPDATES_PER_BURST")


# %% [markdown]
# ## The environment, and the network
#
# The learner never touches the environment. We need it only to make a data set, to know its shapes,
# and to find out afterwards how well the learning went. Numbers get lesson 2's wrappers and
# network, and pictures get lesson 12's. The only addition is a frozen scaling layer, like lesson
# 5's. We set it once, to divide each number in an observation by its typical size in the data (its
# root mean square).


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


def make_env(**options: Any) -> gym.Env[Any, Any]:
    """Return the game, with flat vectors or stacks of frames as its observations."""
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
    require(seen.is_np_flattenable, f"Observations must have a fixed size, unlike {seen}.")
    unlimited, shape = env.spec is None or env.spec.max_episode_steps is None, seen.shape or ()

    def flatten(observation: Any) -> np.ndarray:
        # np.array copies: some environments hand out one array and keep changing it.
        return finite("an observation", np.array(gym.spaces.flatten(seen, observation), np.float32))

    if seen.dtype == np.uint8 and len(shape) > 1 and shape[2:] in [(), (1,), (3,)]:
        env = gym.wrappers.FrameStackObservation(Screen(env, atari), FRAME_STACK)
    else:
        flat = gym.spaces.Box(-np.inf, np.inf, (flatdim(seen),))
        env = gym.wrappers.TransformObservation(env, flatten, flat)
    env = gym.wrappers.TimeLimit(env, MAX_EPISODE_STEPS) if unlimited else env
    from_zero = gym.spaces.Discrete(int(actions.n))
    env = gym.wrappers.TransformAction(env, lambda action: int(actions.start + action), from_zero)
    return gym.wrappers.TransformReward(env, lambda reward: finite("a reward", float(reward)))


def build_network(shape: tuple[int, ...], outputs: int) -> keras.Model:
    """Return a network that maps a batch of observations to (batch, outputs)."""
    if len(shape) == 1:
        lower = [
            keras.layers.BatchNormalization(
                epsilon=1e-8, center=False, scale=False, trainable=False
            ),
            keras.layers.Dense(HIDDEN_UNITS, activation="relu"),
        ]
    else:
        lower = [
            keras.layers.Permute((2, 3, 1)),  # Keras wants the frames last, like colours
            keras.layers.Rescaling(1 / 32),  # not 1/255: the few lit dots are dim
            keras.layers.Conv2D(16, 6, strides=3, activation="relu"),
            keras.layers.Conv2D(32, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
        ]
    upper = [keras.layers.Dense(HIDDEN_UNITS, activation="relu"), keras.layers.Dense(outputs)]
    return keras.Sequential([keras.Input(shape), *lower, *upper])


# %% [markdown]
# ## Collecting a data set
#
# Real logs come from people with habits, some good and most not. To imitate that, each episode gets
# a new player who follows a rule of thumb drawn at random: it scores each action by a random
# weighted sum of the observation, and takes the top one, apart from an occasional slip. Most such
# rules drop the pole at once. A few hold it up for a while, by luck.


# %%
Dataset = dict[str, np.ndarray]  # each array has one row for each step
COLUMNS = "observations", "actions", "rewards", "next_observations", "terminated", "truncated"


def collect(run: Run) -> Dataset:
    """Play COLLECT_STEPS steps, with a new rule of thumb for each episode."""
    env, rng, steps, over = make_env(), np.random.default_rng([SEED, 1, 0]), [], True
    choices, inputs = flatdim(env.action_space), flatdim(env.observation_space)
    for step in range(1, COLLECT_STEPS + 1):
        if run.interrupted:
            raise InterruptedError
        if over:
            observation = env.reset(seed=int(rng.integers(2**31, 2**32)))[0]
            rule = rng.standard_normal((inputs, choices))
        slip = rng.random() < COLLECT_EPSILON
        action = rng.integers(choices) if slip else (observation.ravel() @ rule).argmax()
        next_observation, reward, terminated, truncated, _ = env.step(action)
        truncated = truncated or step == COLLECT_STEPS
        steps.append((observation, action, reward, next_observation, terminated, truncated))
        observation, over = next_observation, terminated or truncated
    return dict(zip(COLUMNS, map(np.array, zip(*steps, strict=True)), strict=True))


# %% [markdown]
# ## Reading one
#
# From here on we know only the file. A file from elsewhere can be wrong in ways that would train
# without complaint, so we check it first. You may skip that code.
#
# Then we **hold out** a fifth of the episodes, to see how the network does on data that it has not
# been fitted to. It has to be whole episodes. Neighbouring steps are so alike that a held-out step
# between two training steps would be no test at all.


# %%
def read_dataset(path: Path, env: gym.Env[Any, Any]) -> Dataset:
    """Return the file's arrays, or say what is wrong with it."""
    try:
        with zipfile.ZipFile(path) as archive:  # a small file can unpack into an enormous one
            sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
        missing = [name for name in COLUMNS if f"{name}.npy" not in sizes]
        require(not missing, f"it lacks the arrays {', '.join(missing)}")
        size = sum(sizes[f"{name}.npy"] for name in COLUMNS) / 1e9
        require(size <= MAX_DATASET_GB, f"it holds {size:.3g} GB. Raise --max-dataset-gb")
        with np.load(path) as file:  # this refuses pickles, which could run code
            return checked({name: file[name] for name in COLUMNS}, env)
    except Stop as problem:
        raise Stop(f"Cannot use {path}: {problem}. See docs/datasets.md.") from None
    except Exception as error:
        raise Stop(f"Cannot read {path}. Is it a whole .npz file of numbers? ({error})") from None


def checked(data: Dataset, env: gym.Env[Any, Any]) -> Dataset:
    """Compare the arrays with the environment, and give them their proper types."""
    lengths = {name: len(np.atleast_1d(array)) for name, array in data.items()}
    require(len(set(lengths.values())) == 1, f"its arrays differ in length: {lengths}")
    space, choices = env.observation_space, flatdim(env.action_space)
    for name, array in data.items():
        seen = name.endswith("observations")
        shape = (lengths[name], *(space.shape or ())) if seen else (lengths[name],)
        require(array.shape == shape, f"{name} should have the shape {shape}, not {array.shape}")
        require(array.dtype.kind in "biuf", f"{name} should hold numbers, not {array.dtype}")
        if seen and space.dtype == np.uint8:
            require(array.dtype == np.uint8, f"{name} should be uint8, not {array.dtype}")
            continue
        require((np.abs(array) < np.float32(3e38)).all(), f"{name} holds a NaN or an infinity")
        if top := {"actions": choices - 1, "terminated": 1, "truncated": 1}.get(name):
            require(np.isin(array, range(top + 1)).all(), f"{name} must be whole, from 0 to {top}")
        data[name] = array.astype(np.float32, copy=False)
    require(episode_numbers(data).max(initial=0) > 0, "it needs at least two episodes")
    return data


def episode_numbers(data: Dataset) -> np.ndarray:
    """Say which episode each step belongs to, counted from 0."""
    ended = np.logical_or(data["terminated"], data["truncated"])
    return np.cumsum(ended) - ended


def split(data: Dataset) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows to train on, and the rows that are held out."""
    episodes = episode_numbers(data)
    shuffled = np.random.default_rng(SEED).permutation(episodes[-1] + 1)
    held_out = np.isin(episodes, shuffled[: max(1, round(len(shuffled) / 5))])
    return np.flatnonzero(~held_out), np.flatnonzero(held_out)


# %% [markdown]
# ## Why plain DQN goes wrong, and the cure
#
# DQN's target takes the best of *all* actions in the next state, including those that nobody in the
# data ever tried there. The network's value for such an action is a guess that no loss has checked.
# If the guess is too high, the max picks it, it goes into the targets of earlier states, and from
# there into further guesses. Online, the agent would soon try the action and learn better. Offline,
# nothing ever contradicts it.
#
# **Conservative Q-learning** (CQL) presses down on the values that stand highest, and lifts the one
# that the data took:
#
#     conservative loss = mean(log Σ exp Q(s, ·) − Q(s, a))
#     total = BELLMAN_WEIGHT · mean((Q(s, a) − y)²) + CQL_WEIGHT · conservative loss
#
# The squared part is DQN's loss, called the **Bellman error**: the mean square of lesson 3's TD
# error. As in lesson 12, y uses the plain max, and not double DQN. "log Σ exp" is a smooth kind of
# max. Where the data tried every action, the pushes roughly cancel. Where it did not, the untried
# action only ever gets pushed down. So an action now needs evidence to come out on top.
#
# Look again, and the new loss is −log softmax(Q)(a): the loss of a classifier that predicts the
# data's action. With `BELLMAN_WEIGHT` at 0, that is all we have. Copying the players like this is
# called **behaviour cloning**. It ignores rewards, so it copies their faults too. CQL lies between.


# %%
def td_targets(rewards: tf.Tensor, next_values: tf.Tensor, terminated: tf.Tensor) -> tf.Tensor:
    """Return y. Everything is (batch,), and `terminated` is 0 or 1."""
    return rewards + GAMMA * (1.0 - terminated) * next_values


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


def conservative_loss(q_values: tf.Tensor, taken: tf.Tensor) -> tf.Tensor:
    """`q_values` is (batch, actions), and `taken` holds each row's Q(s, a)."""
    return tf.reduce_mean(tf.reduce_logsumexp(q_values, axis=1) - taken)


def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


# %% [markdown]
# ## The agent, on every GPU
#
# With no playing to wait for, offline learning is all arithmetic, and more GPUs help. TensorFlow's
# `MirroredStrategy` keeps a copy of the network, a **replica**, on each. They each take a share of
# the batch, and their gradients are added up before a step that all of them take. Dividing each
# loss by the number of replicas makes that the same step as one device would have taken.


# %%
class Agent:
    """A Q-network, its frozen copy, and the update rule."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        self.data = read_dataset(Path(DATASET).expanduser(), env) if DATASET else None
        size = 0 if DATASET else COLLECT_STEPS * (2 * env.observation_space.sample().nbytes + 500)
        too_much = (
            f"That needs {size / 1e9:.3g} GB. Lower --collect-steps, or raise --max-dataset-gb."
        )
        require(size <= 1e9 * MAX_DATASET_GB, too_much)
        devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
        self.replicas = len(devices)
        require(BATCH_SIZE % self.replicas == 0, f"--batch-size must divide by {self.replicas}.")
        alone = tf.distribute.get_strategy()  # this one does nothing
        self.strategy = tf.distribute.MirroredStrategy(devices) if self.replicas > 1 else alone
        with self.strategy.scope():
            shape, choices = env.observation_space.shape or (), flatdim(env.action_space)
            self.policy = self.network = build_network(shape, choices)
            self.target_network = keras.models.clone_model(self.network)
            fading = keras.optimizers.schedules.ExponentialDecay(LEARNING_RATE, HALF_LIFE, 0.5)
            self.optimizer = keras.optimizers.Adam(fading)
            self.optimizer.build(self.network.trainable_variables)
        self.history = Notes()  # at each evaluation: the step, held-out error and promised value
        self.saved = {  # what a checkpoint must hold for a stopped run to go on
            "network": self.network,
            "optimizer": self.optimizer,
            "history": self.history,
        }
        # XLA cannot span devices, and does nothing for convolutions on a CPU.
        self.learn = tf.function(self.burst, jit_compile=self.replicas == len(shape) == 1)

    def values(self, observations: tf.Tensor) -> tf.Tensor:
        """Return V(s) for each observation, as (batch,)."""
        return tf.reduce_max(self.network(tf.cast(observations, tf.float32)), axis=1)

    def losses(self, batch: list[tf.Tensor], rater: keras.Model) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the Bellman error and the conservative loss. The network `rater` gives V(s′)."""
        columns = [tf.cast(column, tf.float32) for column in batch]
        observations, actions, rewards, next_observations, terminated = columns
        next_values = tf.stop_gradient(tf.reduce_max(rater(next_observations), axis=1))
        q_values = self.network(observations)
        taken = tf.gather(q_values, tf.cast(actions, tf.int32), batch_dims=1)
        error = value_loss(taken, td_targets(rewards, next_values, terminated))
        return error, conservative_loss(q_values, taken)

    def update(self, batch: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Run on each replica: take one gradient step on its share of the batch."""
        me = tf.distribute.get_replica_context().replica_id_in_sync_group
        share = [tf.reshape(c, (self.replicas, -1, *c.shape[1:]))[me] for c in batch]
        with tf.GradientTape() as tape:
            error, caution = self.losses(share, self.target_network)
            total = (BELLMAN_WEIGHT * error + CQL_WEIGHT * caution) / self.replicas
        descend(self.optimizer, self.network, tape, total)
        return {"value_loss": error, "conservative_loss": caution}

    def burst(self, batches: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        """Refresh the target network, then run one update on each batch."""
        for old, new in zip(self.target_network.weights, self.network.weights, strict=True):
            old.assign(new)
        signals = {"value_loss": 0.0, "conservative_loss": 0.0}
        for i in tf.range(UPDATES_PER_BURST):
            shares = self.strategy.run(self.update, [[column[i] for column in batches]])
            signals = {name: self.strategy.reduce("mean", x, None) for name, x in shares.items()}
        return signals


# %% [markdown]
# ## How would you know that it worked?
#
# In a simulator we can simply play, and we do, to draw the curve. Somebody with only a log could
# not. So we do not pick the best of the evaluations, which would be cheating: the saved policy is
# the last one.
#
# What such a person can measure is the Bellman error on the held-out episodes, and the value that
# the network promises there. `held_out.png` draws both beside the real return. Expect the error to
# grow at first, as the values do. One that never levels off, or a promise of more than is possible,
# means trouble. A small error, alas, is no proof of a good policy.


# %%
class Notes:
    """A list that can grow, dressed as a variable so that a checkpoint will keep it."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.variables = [self]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.frombuffer(json.dumps(self.items).encode(), np.uint8)

    def assign(self, saved: np.ndarray) -> None:
        self.items = json.loads(saved.tobytes())


latest_episodes: list[tuple[float, int]] = []  # each one's return and length, for the curve


def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one greedy episode from each seed."""
    envs = [make_env() for _ in seeds]
    observations = np.stack([env.reset(seed=s)[0] for env, s in zip(envs, seeds, strict=True)])
    returns, lengths = np.zeros(len(envs)), np.zeros(len(envs), int)
    playing = set(range(len(envs)))
    while playing:
        actions = policy.predict_on_batch(observations).argmax(axis=1)
        for i in sorted(playing):
            observations[i], reward, terminated, truncated, _ = envs[i].step(actions[i])
            returns[i] += float(reward)
            lengths[i] += 1
            if terminated or truncated:
                playing.remove(i)
                envs[i].close()
    latest_episodes[:] = zip(returns.tolist(), lengths.tolist(), strict=True)
    return {"mean_return": returns.mean(), "std_return": returns.std()}


def held_out_scores(agent: Agent, data: Dataset, rows: np.ndarray) -> tuple[float, float]:
    """Return the mean Bellman error and the mean V(s) over these rows."""
    parts = np.array_split(rows, 1 + len(rows) // 2_000)  # pictures would not fit all at once
    scores = []
    for part in parts:
        batch = [data[name][part] for name in COLUMNS[:5]]
        scores.append([agent.losses(batch, agent.network)[0], np.mean(agent.values(batch[0]))])
    error, value = np.average(scores, axis=0, weights=[len(part) for part in parts])
    return float(error), float(value)


def draw_held_out(agent: Agent, run: Run, best_reward: float, path: Path) -> None:
    steps, errors, values = np.reshape(agent.history.items, (-1, 3)).T
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
    left.plot(*np.reshape(run.evaluations, (-1, 4)).T[[0, 2]], "o-")
    left.set(title="Real return", xlabel="updates")
    middle.semilogy(steps, errors + 1e-12, "o-")
    middle.set(title="Held-out Bellman error", xlabel="updates")
    right.plot(steps, values, "o-")
    right.set(title="Promised value, V(s)", xlabel="updates")
    if GAMMA < 1:
        ceiling = max(best_reward, best_reward / (1 - GAMMA))
        right.axhline(ceiling, color="red", linestyle="--", label="the most that is possible")
        right.legend()
    figure.savefig(path, dpi=110)


# %% [markdown]
# ## The training loop
#
# No environment, no exploration, no buffer. A "step" is now one update.


# %%
def obtain_data(run: Run) -> Dataset:
    """Collect this run's data set, unless that has been done, and read it back."""
    path, env = run.folder / "dataset.npz", make_env()
    if not path.exists():
        arrays: Any = collect(run)
        run.write(path.name, lambda partial: np.savez_compressed(partial, **arrays))
    return read_dataset(path, env)


def train(agent: Agent, run: Run) -> None:
    """Learn from the data until the budget is spent."""
    try:
        data = agent.data or obtain_data(run)
    except InterruptedError:
        return
    training, held_out = split(data)
    if data["observations"].ndim == 2:
        squares = np.mean(np.square(data["observations"][training], dtype=float), axis=0)
        agent.network.layers[0].set_weights([0 * squares, np.where(squares > 0, squares, 1)])
    returns = np.bincount(episode_numbers(data), data["rewards"])
    about = f"mean return {returns.mean():.1f}, best {returns.max():.1f}"
    run.bar.write(f"The data has {len(returns):,} episodes: {about}")
    latest_episodes.clear()
    while True:
        going = run.keep_going()
        if latest_episodes:  # it has just evaluated
            error, value = held_out_scores(agent, data, held_out)
            agent.history.items.append([run.step, error, value])
            while latest_episodes:
                run.record_episode(*latest_episodes.pop(0))
            run.log(now=True, held_out_error=error, promised_value=value)
        if not going:
            break
        rows = run.rng.choice(training, (UPDATES_PER_BURST, BATCH_SIZE))
        run.step += UPDATES_PER_BURST
        run.log(**agent.learn([data[name].take(rows, axis=0) for name in COLUMNS[:5]]))
    run.write("held_out.png", lambda path: draw_held_out(agent, run, data["rewards"].max(), path))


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
# There are no training episodes, so the grey dots are the evaluations' own. The "best policy" is
# here the last. The run folder also gets `dataset.npz` and `held_out.png`.

# %%
LESSON = "offline_dqn_cartpole"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
MAY_CHANGE_ON_RESUME |= {"MAX_DATASET_GB"}


def lesson() -> None:
    """Train, then test the last policy on episodes that it has never seen."""
    env = make_env()
    agent = Agent(env)
    run = Run(agent.policy, agent.saved, env.spec)
    run.keep_best, run.words = False, ("updates", "return", "test episode")
    with run.training():
        train(agent, run)
    episodes = 20 if ENV_ID.startswith("ALE/") else 100
    run.finish(evaluate(run.best_policy, range(1_000_000, 1_000_000 + episodes)))


def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()

# %% [markdown]
# ## Try this
#
# 1. `--cql-weight 0`. Plain DQN. Open `held_out.png`: it promises values of 200 or more, where 100
#    is the most that is possible. Its return jumps between 100 and 500, so whether the last policy
#    is any good is a matter of luck.
# 2. `--bellman-weight 0`. Behaviour cloning. It does better than the average player, since those
#    who last longer leave more steps to copy. But it gets only to 100 or 200.
# 3. `--collect-steps 2000`. A twenty-fifth of the data, which is forty seconds of play. The agent
#    still far outdoes the average player, though on most seeds it ends short of 500.
