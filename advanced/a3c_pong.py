# %% [markdown]
"""
# Lesson 13. Hogwild A3C: no locks, and a memory

Lesson 3 made two compromises. Its workers were threads, which Python lets run only one at a time,
and they queued at a lock. Here A3C runs free of locks, as its authors ran it. In Python that takes
processes: each has a core to itself, and all write into the same weights whenever they please.

The game is lesson 12's Pong. But where DQN saw motion in a stack of frames, this agent sees one
frame at a time, and must learn what is worth remembering.

Papers: Mnih et al., "Asynchronous methods for deep reinforcement learning" (2016), and Niu et al.,
"Hogwild!: a lock-free approach to parallelizing stochastic gradient descent" (2011).

    pip install ale-py                  # the Atari emulator and its games
    python a3c_pong.py                  # train, then plot; Ctrl-C saves, and says how to go on
    python a3c_pong.py --n-workers 8    # one for each core, at about 1 GB of memory apiece

You should see the return lie near -21 at first, and pass 0 within half an hour on two cores.
This lesson starts processes, so it runs only as a script. You can still read it as a notebook.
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

import functools
import multiprocessing.connection
import os
import threading
import traceback
from typing import Any

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # hide TensorFlow's start-up messages
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # or some CPUs print a notice all the same
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # small networks are fastest on one thread
os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # NumPy too: the other cores are for other workers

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
SEED: int = 0  # sets the first weights and the games; the processes still make each run differ
TOTAL_STEPS: int = 600_000  # train for at least this many steps, of FRAME_SKIP pictures each

FRAME_SKIP: int = 4  # pictures for which each action is held; more is quicker and clumsier
FRAME_SIZE: int = 42  # the side of a shrunken frame; the paper's 84 is sharper and far slower
ERASE_BACKGROUND: bool = True  # make the commonest shade black, so that objects stand out

N_WORKERS: int = 2  # processes that play and learn; more is faster, up to one for each core
ROLLOUT_STEPS: int = 20  # steps in one update, and how far back the memory is trained
GAMMA: float = 0.99  # the discount; raise it to look further ahead, at the price of more noise
GAE_LAMBDA: float = 0.95  # 0 trusts the critic after one step; 1 gives plain n-step targets
HIDDEN_UNITS: int = 128  # the size of the LSTM's memory; more holds more, and runs slower
LEARNING_RATE: float = 0.0003  # the step size; too high, and a good policy falls apart
ENTROPY_BETA: float = 0.01  # the bonus for staying undecided; more explores for longer
VALUE_WEIGHT: float = 0.25  # the critic's share of the loss; more bends the network its way
MAX_GRADIENT_NORM: float = 40.0  # longer gradients are cut to this; higher trusts them more
MONITOR_SLEEP_SECONDS: float = 60.0  # the monitor's rest before each game; less costs more time

EVAL_EVERY: int = 200_000  # steps between evaluations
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
    require_between(0, 1, "GAE_LAMBDA")
    require_between(0, 10**9, "ENTROPY_BETA", "VALUE_WEIGHT", "MONITOR_SLEEP_SECONDS")
    require_between(1e-9, 10**9, "MAX_GRADIENT_NORM")
    require_between(12, 256, "FRAME_SIZE")
    require_between(1, 256, "FRAME_SKIP", "ROLLOUT_STEPS", "N_WORKERS")
    require_between(1, 10_000, "HIDDEN_UNITS")
    require(not IN_NOTEBOOK, f"This lesson starts processes. Run it as: python {LESSON}.py")


# %% [markdown]
# ## The environment
#
# Lesson 12's screen, without the stack: frame skip, a small grey frame, an erased background and
# no sticky actions. The time limit matters here, as two good players can keep one rally going for
# ever.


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
# ## A network that remembers
#
# Four small convolutions boil a frame down to a few hundred numbers, x. These go to a **long
# short-term memory**, an LSTM, which carries two vectors from step to step: its store c, and its
# output h. At each step a dense layer turns x and the old h into a candidate for the store, and
# three **gates**: vectors of numbers from 0 to 1, which say how much to let through.
#
#     c ← keep · c + write · candidate          h ← read · tanh(c)
#
# The store is only scaled and added to, so while `keep` is near 1 a fact lasts, and so does the
# gradient that flows back to it. The memory is wiped when an episode ends. The actor's logits and
# the critic's V both come from h, so the two share all but their last layer.
#
# Keras has a ready-made LSTM. We spell it out. Each gate adds up a share from x and a share from h,
# and so we can work out x's share, the costly one, for a whole rollout at once.
#
# The saved policy takes [frames, memory] and returns [logits, memory]. Frames are float32,
# (batch, FRAME_SIZE, FRAME_SIZE), from 0 to 255. The memory is h and c side by side,
# (batch, 2 · HIDDEN_UNITS), and starts as zeros.


# %%
class Network:
    """Convolutions, an LSTM, and one last layer each for the actor and the critic."""

    def __init__(self, choices: int) -> None:
        small = {"activation": "elu", "padding": "same", "kernel_initializer": "he_normal"}
        self.eyes = keras.Sequential(
            [
                keras.Input((FRAME_SIZE, FRAME_SIZE)),
                keras.layers.Reshape((FRAME_SIZE, FRAME_SIZE, 1)),
                keras.layers.Rescaling(1 / 32),  # not 1/255: the few lit dots are dim
                *[keras.layers.Conv2D(n, 3, strides=2, **small) for n in (16, 16, 32, 32)],
                keras.layers.Flatten(),
                keras.layers.Dense(4 * HIDDEN_UNITS),  # x's share of the gates and the candidate
            ]
        )
        self.recall = keras.layers.Dense(4 * HIDDEN_UNITS, use_bias=False)  # and h's share
        self.actor = keras.layers.Dense(choices, kernel_initializer="zeros")
        self.critic = keras.layers.Dense(1)
        frames = keras.Input((FRAME_SIZE, FRAME_SIZE))
        memory = keras.Input((2 * HIDDEN_UNITS,))
        output, new_memory = self.remember(self.eyes(frames), memory)
        logits, values = self.actor(output), self.critic(output)
        self.policy = keras.Model([frames, memory], [logits, new_memory])
        self.model = keras.Model([frames, memory], [logits, values, new_memory])
        self.weights = self.model.trainable_variables

    def remember(self, seen: tf.Tensor, memory: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Take one LSTM step. Return h, and the new memory."""
        ops = keras.ops
        output, store = ops.split(memory, 2, axis=1)
        write, keep, candidate, read = ops.split(seen + self.recall(output), 4, axis=1)
        store = ops.sigmoid(keep) * store + ops.sigmoid(write) * ops.tanh(candidate)
        output = ops.sigmoid(read) * ops.tanh(store)
        return output, ops.concatenate([output, store], axis=1)

    def replay(
        self, frames: tf.Tensor, memory: tf.Tensor, ended: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Go through a rollout again, from the memory that it began with. Return logits and V."""
        outputs = []
        for seen, wipe in zip(tf.unstack(self.eyes(frames)), tf.unstack(ended), strict=True):
            output, memory = self.remember(seen[None], memory)
            outputs.append(output)
            memory *= 1.0 - wipe
        together = tf.concat(outputs, axis=0)
        return self.actor(together), self.critic(together)[:, 0]

    def unflatten(self, flat: np.ndarray) -> list[np.ndarray]:
        """Cut one long vector into arrays that are shaped like the weights."""
        pieces = np.split(flat, np.cumsum([np.prod(w.shape) for w in self.weights])[:-1])
        return [piece.reshape(w.shape) for piece, w in zip(pieces, self.weights, strict=True)]

    def load(self, arrays: list[np.ndarray]) -> None:
        for weight, array in zip(self.weights, arrays, strict=True):
            weight.assign(array)


def flatten(tensors: list[tf.Tensor]) -> tf.Tensor:
    """Lay weights, or their gradients, end to end."""
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)


def blank_memory(batch: int) -> np.ndarray:
    return np.zeros((batch, 2 * HIDDEN_UNITS), np.float32)


# %% [markdown]
# ## Acting quickly
#
# A worker looks at one frame at a time, so the call into TensorFlow again costs more than the
# arithmetic, and it plays in NumPy as in lesson 2. A convolution is just a dense layer applied to
# every 3 × 3 patch of the picture. If you edit the network, TensorFlow takes over.


# %%
@functools.cache
def patches(side: int) -> np.ndarray:
    """Number a picture's dots from 1, and list those in each patch. 0 is "beyond the edge"."""
    numbers = np.pad(np.arange(1, side**2 + 1).reshape(side, side), (side % 2, 1))
    return np.lib.stride_tricks.sliding_window_view(numbers, (3, 3))[::2, ::2].reshape(-1, 9)


def numpy_forward(weights: list[np.ndarray], frame: np.ndarray, memory: np.ndarray) -> list[Any]:
    """Do what `Network.model` does, for one frame."""
    x = frame.reshape(-1, 1).astype(np.float32) / 32  # a row for each dot
    for kernel, bias in zip(weights[0:8:2], weights[1:8:2], strict=True):
        rows = patches(round(len(x) ** 0.5))
        x = np.concatenate([0 * x[:1], x]).take(rows, axis=0).reshape(len(rows), -1)
        x = x @ kernel.reshape(-1, len(bias)) + bias
        x = np.maximum(x, np.exp(np.minimum(x, 0)) - 1)  # ELU: a ReLU with a rounded corner
    seen, bias, recall, actor, actor_bias, critic, critic_bias = weights[8:]
    output, store = memory.reshape(2, -1)
    gates = (x.ravel() @ seen + bias + output @ recall).reshape(4, -1)
    write, keep, _, read = 0.5 + 0.5 * np.tanh(gates / 2)  # the sigmoid, which cannot overflow
    store = keep * store + write * np.tanh(gates[2])
    output = read * np.tanh(store)
    return [output @ actor + actor_bias, output @ critic + critic_bias, np.append(output, store)]


def fast_forward(network: Network) -> Callable[..., list[Any]]:
    """Return a function (weights, frame, memory) that is checked to agree with the network."""

    def keras_forward(weights: list[np.ndarray], frame: Any, memory: Any) -> list[Any]:
        inputs, model = [tf.cast(x[None], tf.float32) for x in (frame, memory)], network.model
        outputs, _ = model.stateless_call(weights, model.non_trainable_variables, inputs)
        return [x[0] for x in outputs]

    noise = np.random.default_rng(0).standard_normal
    weights = [0.1 * noise(w.shape, np.float32) for w in network.weights]
    test = weights, 50 * noise((FRAME_SIZE, FRAME_SIZE)), noise(2 * HIDDEN_UNITS, np.float32)
    with contextlib.suppress(ValueError, IndexError):  # the weights are not the ones it expects
        if np.allclose(np.hstack(numpy_forward(*test)), np.hstack(keras_forward(*test)), 0, 0.01):
            return numpy_forward
    print("numpy_forward no longer matches the network, so TensorFlow will play, more slowly.")
    compiled = tf.function(keras_forward)
    return lambda *arguments: [x.numpy() for x in compiled(*arguments)]


# %% [markdown]
# ## The loss
#
# Advantages come from GAE, in lesson 5's form, since an episode may end inside a rollout. The loss
# is lesson 3's, summed over the rollout's steps. Since the actor and the critic now share layers,
# `VALUE_WEIGHT` sets how hard the critic pulls on them:
#
#     loss = Σ (−log π(a | s) · A − β · H + VALUE_WEIGHT · (V(s) − y)²)
#
# Its gradient flows back through the LSTM from each step to the ones before, as far as the start
# of the rollout. That is **backpropagation through time**. Twenty steps are twenty multiplications
# by the same weights, which now and then blow a gradient up. So we **clip** it: one that is longer
# than `MAX_GRADIENT_NORM` keeps its direction, and is cut to that length.


# %%
def advantages_and_targets(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminated: np.ndarray,
    ended: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return A and the critic's target y = A + V(s). Everything is (steps,)."""
    td_errors = rewards + GAMMA * (1.0 - terminated) * next_values - values
    advantages = np.zeros_like(td_errors)
    following = 0.0
    for t in reversed(range(len(rewards))):
        following = td_errors[t] + GAMMA * GAE_LAMBDA * (1.0 - ended[t]) * following
        advantages[t] = following
    return advantages, advantages + values


def policy_loss(logits: tf.Tensor, actions: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """`logits` is (batch, actions); the rest are (batch,)."""
    log_probabilities = tf.nn.log_softmax(logits)
    taken = tf.gather(log_probabilities, actions, batch_dims=1)  # from each row, its own action
    return -tf.reduce_mean(taken * advantages)


def mean_entropy(logits: tf.Tensor) -> tf.Tensor:
    """Return the mean of H over a batch. `logits` is (batch, actions)."""
    log_probabilities = tf.nn.log_softmax(logits)  # log(softmax(x)) could hit log(0)
    return -tf.reduce_mean(tf.reduce_sum(tf.exp(log_probabilities) * log_probabilities, axis=1))


def value_loss(values: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Both are (batch,). A (batch, 1) would silently broadcast to (batch, batch)."""
    return tf.reduce_mean(tf.square(values - targets))


def gradient(
    network: Network, weights: list[tf.Tensor], rollout: list[tf.Tensor]
) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
    """Return the clipped gradient of one rollout's loss, as one long vector, and the signals."""
    frames, memory, ended, actions, advantages, targets = rollout
    network.load(weights)
    with tf.GradientTape() as tape:
        logits, values = network.replay(frames, memory, ended)
        actor_loss, entropy = policy_loss(logits, actions, advantages), mean_entropy(logits)
        critic_loss = value_loss(values, targets)
        total = ROLLOUT_STEPS * (actor_loss - ENTROPY_BETA * entropy + VALUE_WEIGHT * critic_loss)
    flat = flatten(tape.gradient(total, network.weights))
    signals = {"policy_loss": actor_loss, "value_loss": critic_loss, "entropy": entropy}
    return tf.clip_by_norm(flat, MAX_GRADIENT_NORM), signals


# %% [markdown]
# ## Hogwild
#
# Processes normally share nothing. But the operating system can show one block of the computer's
# memory (not the LSTM's) to several of them, and NumPy can treat that block as an array. We keep
# the global weights there, as one long vector, and every worker updates them in place, with no
# lock.
#
# Things do go wrong. A worker may copy the weights while another is halfway through changing them,
# and two may write one number at once, so that one change is lost. But a half-applied step is just
# a point between two good ones, and a lost change is a little more noise in a noisy gradient.
# Putting up with that, so that nobody ever waits, is called **Hogwild**.
#
# The optimizer must live there too. Adam keeps running means of the gradient g and of its square,
# and steps by their ratio. Both start at 0, so they are too small after only a few updates t, and
# are scaled up to make amends:
#
#     m ← 0.9·m + 0.1·g          v ← 0.999·v + 0.001·g²
#     weights ← weights − LEARNING_RATE · m̂ / (√v̂ + 10⁻⁸)
#     where m̂ = m / (1 − 0.9ᵗ) and v̂ = v / (1 − 0.999ᵗ)
#
# The paper found it more robust to share such statistics than to give each worker its own (it used
# RMSprop). Whoever shares m and v must share t as well, or the amends are wrong.


# %%
class SharedAdam:
    """The global weights and Adam's state, as views of one block of shared memory."""

    def __init__(self, block: Any) -> None:
        self.block = block
        self.updates = np.frombuffer(block, np.int64, count=1)
        self.weights, self.m, self.v = np.frombuffer(block, np.float32, offset=8).reshape(3, -1)
        self.variables = [self.updates, self.weights, self.m, self.v]

    def apply(self, g: np.ndarray) -> None:
        """Take one step. Every change is made in place: `x = x + 1` would make a private copy."""
        self.updates += 1
        t = int(self.updates[0])
        self.m += 0.1 * (g - self.m)
        self.v *= 0.999  # in two moves, so that no clash of workers can leave it below 0
        self.v += 0.001 * g * g
        ratio = self.m / (1 - 0.9**t) / (np.sqrt(self.v / (1 - 0.999**t)) + 1e-8)
        # Undisturbed, the ratio stays below 8. It is huge if m has had a gradient that v has not.
        self.weights -= LEARNING_RATE * ratio.clip(-8, 8)


class Agent:
    """The shared memory, and the main process's own copy of the network."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        keras.utils.set_random_seed(SEED)
        self.network = Network(flatdim(env.action_space))
        self.policy = self.network.policy
        first = flatten(self.network.weights).numpy()
        # A RawArray has no lock and no name, and vanishes with the last process that holds it.
        self.shared = SharedAdam(multiprocessing.RawArray("b", 8 + 3 * first.nbytes))
        self.shared.weights[:] = first
        self.saved = {"network": self.network.model, "shared": self.shared}

    def pull(self) -> None:
        """Bring the main process's copy up to date, to evaluate it or to save it."""
        self.network.load(self.network.unflatten(self.shared.weights.copy()))

    def values(self, frames: np.ndarray) -> tf.Tensor:
        """Return V for each frame at the start of an episode, as (batch,)."""
        return self.network.model([frames, blank_memory(len(frames))])[1][:, 0]


# %% [markdown]
# ## A worker
#
# Pull, play, differentiate and push, as in lesson 3. The memory runs on from one rollout to the
# next, so the agent can recall more than twenty steps, though it is never trained to. Rewards are
# clipped to ±1 for learning, and reported whole.


# %%
class Worker:
    """One process's game, memory and local copy of the network."""

    def __init__(self, block: Any, seed: int) -> None:
        self.shared, self.env = SharedAdam(block), make_env()
        self.rng = np.random.default_rng([seed, 1])  # not the environment's own stream
        self.frame, self.memory = self.env.reset(seed=seed)[0], blank_memory(1)[0]
        self.episode_return, self.episode_length = 0.0, 0
        self.network = Network(flatdim(self.env.action_space))
        self.forward = fast_forward(self.network)
        self.gradient = tf.function(functools.partial(gradient, self.network))

    def pull(self) -> None:
        self.weights = self.network.unflatten(self.shared.weights.copy())

    def look(self, frame: np.ndarray) -> tuple[np.ndarray, float, np.ndarray]:
        """Return the logits, V, and what the memory would become."""
        logits, value, memory = self.forward(self.weights, frame, self.memory)
        return logits, value.item(), memory

    def play(self) -> tuple[list[np.ndarray], list[tuple[float, int]]]:
        """Return one rollout, and the return and length of each episode that ended in it."""
        first_memory, steps, episodes = self.memory[None], [], []
        for t in range(ROLLOUT_STEPS):
            frame = self.frame
            logits, value, self.memory = self.look(frame)
            action = (logits + self.rng.gumbel(size=len(logits))).argmax()  # as in lesson 3
            self.frame, reward, terminated, truncated, _ = self.env.step(action)
            self.episode_return += float(reward)
            self.episode_length += 1
            ended = terminated or truncated
            # Elsewhere V(s′) is simply the next step's V(s), and is filled in below.
            next_value = self.look(self.frame)[1] if ended or t == ROLLOUT_STEPS - 1 else 0.0
            steps.append((frame, action, reward, value, next_value, terminated, ended))
            if ended:
                episodes.append((self.episode_return, self.episode_length))
                self.frame, self.memory = self.env.reset()[0], blank_memory(1)[0]
                self.episode_return, self.episode_length = 0.0, 0

        columns = [np.array(column, np.float32) for column in zip(*steps, strict=True)]
        frames, actions, rewards, values, next_values, terminals, ends = columns
        next_values[:-1] = np.where(ends[:-1], next_values[:-1], values[1:])
        goals = advantages_and_targets(rewards.clip(-1, 1), values, next_values, terminals, ends)
        return [frames, first_memory, ends, actions.astype(np.int32), *goals], episodes

    def work(self) -> Report:
        """Learn from one rollout."""
        pulled_at = int(self.shared.updates[0])
        self.pull()
        rollout, episodes = self.play()
        g, tensors = self.gradient(self.weights, rollout)
        signals = {name: finite(f"the {name}", float(x)) for name, x in tensors.items()}
        signals["staleness"] = int(self.shared.updates[0]) - pulled_at
        self.shared.apply(finite("the gradient", g.numpy()))  # one NaN would poison every worker
        return ROLLOUT_STEPS, episodes, signals


# %% [markdown]
# ## The monitor, and evaluation
#
# One more process only watches. The **monitor** sleeps, copies the weights, plays a greedy game and
# reports its score, so you get news without holding up a single worker. Its scores jump about,
# since a greedy player that loses a point may lose it again in just the same way, 21 times. The
# occasional evaluation is a different thing: it stops them all, to choose the policy that we save.


# %%
class Monitor(Worker):
    """A worker that plays greedily, and never learns."""

    def work(self) -> Report:
        time.sleep(MONITOR_SLEEP_SECONDS)
        self.pull()
        frame, self.memory, total, ended = self.env.reset()[0], blank_memory(1)[0], 0.0, False
        while not ended:
            logits, _, self.memory = self.look(frame)
            frame, reward, terminated, truncated, _ = self.env.step(logits.argmax())
            total, ended = total + float(reward), terminated or truncated
        return 0, [], {"monitor_return": total}


def evaluate(policy: keras.Model, seeds: range) -> dict[str, float]:
    """Play one greedy episode from each seed."""
    envs = [make_env() for _ in seeds]
    observations = np.stack([env.reset(seed=s)[0] for env, s in zip(envs, seeds, strict=True)])
    returns, memory = np.zeros(len(envs)), blank_memory(len(envs))
    playing = set(range(len(envs)))
    while playing:
        logits, memory = policy.predict_on_batch([observations, memory])
        for i in sorted(playing):
            observations[i], reward, terminated, truncated, _ = envs[i].step(logits[i].argmax())
            returns[i] += float(reward)
            if terminated or truncated:
                playing.remove(i)
                envs[i].close()
    return {"mean_return": returns.mean(), "std_return": returns.std()}


# %% [markdown]
# ## Starting and stopping
#
# As in lesson 9, a new process reads this file afresh, is sent the constants, and watches its
# parent, so that it cannot outlive the run. The weights need no sending. All that crosses a
# worker's pipe is a **ticket** for one rollout, and a short report in return. Each worker holds two
# tickets, so it never waits for the next, unless the main process is busy evaluating.


# %%
Report = tuple[int, list[tuple[float, int]], dict[str, float]]  # steps, episodes, signals


def become_worker(settings: dict[str, Any]) -> None:
    """Prepare a new process."""
    globals().update(settings)
    tf.config.set_visible_devices([], "GPU")  # one frame at a time is too little work for a GPU

    def die_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=die_with_parent, daemon=True).start()


def serve(role: type[Worker], pipe: Any, block: Any, seed: int, settings: dict[str, Any]) -> None:
    """Be one process: work for each ticket, and pass on any error."""
    become_worker(settings)
    try:
        worker = role(block, seed)
        while pipe.recv():
            pipe.send(worker.work())
    except Exception as error:
        story = RuntimeError(f"A worker failed.\n\n{traceback.format_exc().rstrip()}")
        with contextlib.suppress(EOFError, OSError):  # the main process may have hung up
            pipe.send(error if isinstance(error, FloatingPointError) else story)
            while pipe.recv():  # stay until we are stopped, so that the error is read
                pass


def start(role: type[Worker], agent: Agent, run: Run, cleanup: contextlib.ExitStack[Any]) -> Any:
    """Start a process, arrange for its end, and return our end of its pipe."""
    spawn = multiprocessing.get_context("spawn")  # a forked copy of TensorFlow would hang
    ours, theirs = spawn.Pipe()
    arguments = role, theirs, agent.shared.block, run.new_seed(), constants()
    process = spawn.Process(target=serve, args=arguments, daemon=True)
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # so that it is born deaf to Ctrl-C
    process.start()
    signal.signal(signal.SIGINT, handler)
    for action in process.join, process.kill, theirs.close, ours.close:
        cleanup.callback(action)  # these run last to first
    for _ in range(2):
        ours.send("ticket")
    return ours, process


def train(agent: Agent, run: Run) -> None:
    """Hand out tickets and keep the books, until the run is over."""
    agent.pull()
    with contextlib.ExitStack() as cleanup:
        roles = [Worker] * N_WORKERS + [Monitor] if run.keep_going() else []
        processes = dict(start(role, agent, run, cleanup) for role in roles)
        while run.keep_going():
            ready: list[Any] = multiprocessing.connection.wait(list(processes), timeout=0.2)
            for pipe in ready:
                if isinstance(report := pipe.recv(), Exception):
                    raise report
                pipe.send("ticket")
                steps, episodes, signals = report
                run.step += steps
                run.log(**signals)
                for total, length in episodes:
                    run.record_episode(total, length)
                if "monitor_return" in signals:
                    run.bar.write(
                        f"Step {run.step}: the monitor scored {signals['monitor_return']}"
                    )
            if run.evaluation_due() or time.monotonic() > run.next_save - 0.5:
                agent.pull()
            for dead in [p for p in processes.values() if not (p.is_alive() or run.interrupted)]:
                agent.pull()
                run.save()
                why = (
                    f"A worker died, with exit code {dead.exitcode}. Is the machine out of memory?"
                )
                raise Stop(f"{why} Saved in {run.folder}.", 1)
    agent.pull()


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
# A3C uses each step once, so it needs two or three times as many as DQN did. In return, each is
# cheap, and every core that you add plays more of them.

# %%
LESSON = "a3c_pong"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR"}
MAY_CHANGE_ON_RESUME |= {"N_WORKERS", "MONITOR_SLEEP_SECONDS"}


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
# As in lesson 12, use the Comet game, where perfect play scores 9.5. From the top of a checkout,
# start with:
#
#     python advanced/a3c_pong.py --env-id lesson_envs:Comet-v0 --frame-skip 1 --frame-size 18 \
#         --gamma 0.5 --hidden-units 32 --learning-rate 0.002 --n-workers 1 --total-steps 6000
#
# 1. `--rollout-steps 1`. The memory still runs on, but no gradient goes back through it, so nothing
#    teaches it what to keep. The score hardly gets past the 5 of a guess.
# 2. `--entropy-beta 1`. The bonus for staying undecided is now as large as the reward. The agent
#    learns a leaning, and goes on playing largely at random.
# 3. `--learning-rate 0.1`. Adam's first few steps wreck the network, and the score is no better
#    than a guess.
