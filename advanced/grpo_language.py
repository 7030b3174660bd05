# %% [markdown]
"""
# Lesson 18. GRPO: teach a language model with rewards

A language model first learns by imitating text, and so it picks up its teachers' faults along with
their skills. But it is often far easier to check an answer than to write a good one. So let the
model answer each question several times, check the answers, and make the better ones likelier.
That is group relative policy optimisation, GRPO. It is lesson 5's PPO without the critic, and it is
one of the main ways in which language models are trained to solve problems. You need lessons 1 and
5, and nothing about language models.

Paper: Shao et al., "DeepSeekMath: pushing the limits of mathematical reasoning in open language
models" (2024).

    python grpo_language.py                                # a tiny model, with no download
    pip install huggingface_hub safetensors tokenizers
    python grpo_language.py --model distilbert/distilgpt2  # a real one: 350 MB

You should see the tiny model learn to sort digits, from about 30% right to over 90%, in about a
minute. At the end it prints some answers from before and after. The real model takes four minutes.
"""

# %%
# /// script
# requires-python = ">=3.11"
# dependencies = [
#     "tensorflow>=2.21,<2.23", "gymnasium>=1.4,<1.5", "numpy>=2.1,<3",
#     "matplotlib>=3.10,<4", "tqdm>=4.67,<5", "tensorboard>=2.21,<2.23", "ml_dtypes!=0.7.0",
#     "huggingface_hub>=2.8,<3", "safetensors>=0.8,<1", "tokenizers>=0.23,<2",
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
import functools
import re

# %% [markdown]
# ## Constants

# %%
MODEL: str = "tiny"  # tiny, or a GPT-2 model's Hugging Face name or folder: distilbert/distilgpt2
TASK: str = ""  # sort, praise or your own my_task.py (default: sort if tiny, and else praise)
ASK: str = ""  # a prompt of your own, to be answered at the end
MAX_EPISODE_STEPS: int = 8  # an answer is cut off at this many tokens; more is slower
SEED: int = 0  # the same seed gives the same run
TOTAL_STEPS: int = 1_536  # train on at least this many answers

N_PROMPTS: int = 8  # prompts in one rollout; more is steadier, and means fewer rollouts
GROUP_SIZE: int = 8  # answers to each prompt; more gives a surer baseline, and finds rarer rewards
GAMMA: float = 1.0  # the discount; below 1, a reward counts for less after a longer answer
LEARNING_RATE: float = 0.001  # the step size; higher strays further
EPOCHS: int = 1  # passes over each rollout; more gets more out of it, and strays further
BATCH_SIZE: int = 32  # answers in one update; more is steadier, and means fewer updates
CLIP_RANGE: float = 0.2  # how far a probability ratio may usefully move from 1
KL_WEIGHT: float = 0.1  # the charge for leaving the starting model; more keeps more of its ways

HIDDEN_UNITS: int = 48  # the tiny model's width, a multiple of 4; wider can learn more
IMITATION_UPDATES: int = 1_000  # the tiny model's schooling; more copies its teacher more closely
TEACHER_CARE: float = 0.3  # how often its teacher finishes the job; more gives a better start

EVAL_EVERY: int = 512  # answers between evaluations
EVAL_EPISODES: int = 128  # answers in an evaluation; more picks more surely, 0 turns them off
FINAL_EPISODES: int = 400  # answers in the final test; more gives a surer score
STOP_AT_RETURN: float | None = None  # stop once an evaluation reaches this
RUN_DIR: str = ""  # where results go (default: a new folder in runs/); an existing run goes on
CHECKPOINT_SECONDS: float = 60.0  # time between checkpoints
MOVING_AVERAGE_EPISODES: int = 200  # the window of the moving reward curve; wider is smoother


# %% [markdown]
# ## Writing is a game
#
# A language model reads and writes **tokens**: pieces of text, numbered from a fixed list, its
# **vocabulary**. Given some tokens, it gives a logit to each one that might come next. It writes by
# drawing one, adding it to the text, and looking again. That is lesson 1's policy, in other words:
#
#     state s     the question, or **prompt**, and as much of the answer as is written
#     action a    the next token
#     episode     one answer, which ends with a special end token or at MAX_EPISODE_STEPS
#     reward      0 at every step but the last, when a program marks the whole answer
#
# There is no simulator, since the next state is just the text with one more token. So a task is
# only a list of prompts and a function that marks answers. A reward that a program can work out,
# by checking a sum or by running tests, is called **verifiable**.
#
# Our first task is to sort five digits. We keep a fifth of the prompts out of training, to see
# whether the model has learned to sort, or only learned its answers by heart.


# %%
class Task:
    """Prompts, a function that marks an answer, and for the tiny model a teacher to imitate."""

    def __init__(
        self, prompts: list[str], reward: Callable[[str, str], float], teacher: Any = None
    ) -> None:
        self.prompts, self.reward, self.teacher = sorted(set(prompts)), reward, teacher
        np.random.default_rng(0).shuffle(self.prompts)  # every run holds out the same ones
        tenth = max(1, len(self.prompts) // 10)
        self.for_evaluation, self.for_test = self.prompts[:tenth], self.prompts[tenth : 2 * tenth]
        self.for_training = self.prompts[2 * tenth :]

    def draw(self, count: int, rng: np.random.Generator) -> list[str]:
        return [self.for_training[i] for i in rng.integers(len(self.for_training), size=count)]


def is_sorted(prompt: str, answer: str) -> float:
    return float(answer == "".join(sorted(prompt[:-1])))


def sloppy_teacher(prompt: str, rng: np.random.Generator) -> str:
    """Sort the digits, but more often than not give up before the end."""
    answer = "".join(sorted(prompt[:-1]))
    return answer if rng.random() < TEACHER_CARE else answer[: rng.integers(2, 5)]


def sorting_task() -> Task:
    return Task([f"{number:05}>" for number in range(100_000)], is_sorted, sloppy_teacher)


# %% [markdown]
# Here is the teacher from whom our model will first learn. It knows how to sort, but mostly leaves
# off early. The reward says only right or wrong, and never what the answer should have been.

# %%
if IN_NOTEBOOK:
    sorting, dice = sorting_task(), np.random.default_rng(1)
    for question in sorting.draw(8, dice):
        reply = sloppy_teacher(question, dice)
        print(f"{question}{reply}   reward {is_sorted(question, reply):.0f}")

# %% [markdown]
# ## The plan
#
#     ┌─────────┐  imitate  ┌────────────────┐   a frozen copy    ┌───────────┐
#     │ teacher │ ────────▶ │ starting model │ ─────────────────▶ │ reference │
#     └─────────┘           └────────────────┘                    └───────────┘
#                                   │ becomes                           │ do not stray
#                                   ▼                                   ▼ far from this
#     ┌────────┐            ┌────────────────┐   make the answers that beat their
#     │ 52931> │ ────────▶  │     policy     │ ◀─ group's mean likelier
#     └────────┘            └────────────────┘                          ▲
#      a prompt                     │ a group of answers                │
#                                   ▼                                   │
#                       12359   123    12    1235  ──▶ rewards: 1, 0, 0, 0
#
# ## The policy: a GPT
#
# GRPO needs only a network that gives logits, so you may take this section on trust. Ours is GPT-2.
# It turns each token into a vector, adds a vector for its place in the text, and passes the result
# through a stack of **blocks**. Each block adds two things to each token's vector:
#
# - What it gathers from the tokens so far, by **attention**. Each token has a *query*, a *key* and
#   a *value* (no relation to V). A token takes a mean of the values, weighted by how well each
#   one's key matches its own query. Several **heads** do that side by side.
# - What a plain two-layer network makes of that token alone.
#
# No token can see a later one. So one pass over a finished answer gives π(a | s) for all its steps.
# And while we write, the keys and values of earlier tokens never change. A block hands them back as
# its `memory`, and takes them in again as its `past`, so each token is worked on only once.


# %%
def build_block(width: int, heads: int) -> keras.Model:
    """Map [x, visible, past] to [x, memory]. x is (batch, new tokens, width)."""
    x = keras.Input((None, width))
    visible = keras.Input((1, None, None), dtype="bool")  # may this new token see that token?
    past = keras.Input((None, 2 * width))

    def dense(units: int, x: Any) -> Any:  # this is a Dense layer, for each token in turn
        return keras.layers.Conv1D(units, kernel_size=1)(x)

    def normalised(x: Any) -> Any:  # to mean 0 and spread 1, and then to a learned scale
        return keras.layers.LayerNormalization(epsilon=1e-5)(x)

    all_three = dense(3 * width, normalised(x))
    memory = keras.ops.concatenate([past, all_three[:, :, width:]], axis=1)
    parts = all_three[:, :, :width], memory[:, :, :width], memory[:, :, width:]
    queries, keys, values = (keras.layers.Reshape((-1, heads, width // heads))(p) for p in parts)
    gathered = keras.ops.dot_product_attention(queries, keys, values, mask=visible)
    y = x + dense(width, keras.layers.Reshape((-1, width))(gathered))
    y += dense(width, keras.ops.gelu(dense(4 * width, normalised(y)), approximate=True))
    return keras.Model([x, visible, past], [y, memory])


def through(block: keras.Model, x: tf.Tensor, real: tf.Tensor, past: Any = None) -> Any:
    """Return [x, memory]. `real` is (batch, past and new tokens), and false for mere padding."""
    if past is None:
        past = tf.zeros((tf.shape(x)[0], 0, 2 * x.shape[-1]))
    order = tf.range(tf.shape(real)[1])
    not_later = order <= order[-tf.shape(x)[1] :, None]  # (new tokens, all tokens)
    return block([x, not_later & real[:, None, None, :], past])


# %% [markdown]
# We split the stack in two. RL will change only the last block, so that is what we call `policy`
# and save. Everything below it is the **body**, which stays frozen. The paper trains every weight,
# but the split is what lets a real model learn on a laptop: the body reads each answer once, as it
# is written, and no gradient has to go back through it.
#
# The tiny model has two blocks, and its tokens are single bytes, with 0 as the end token.


# %%
class Tokenizer(NamedTuple):
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    end: int


class GPT:
    def __init__(
        self, tokenizer: Tokenizer, vocabulary: int, length: int, width: int, heads: int, depth: int
    ) -> None:
        self.tokenizer, self.vocabulary = tokenizer, vocabulary
        self.length, self.width = length, width  # the most tokens in a text, and a vector's size
        # A token is a column. As rows, they would be copied and turned round for every product.
        self.token_vectors = keras.Variable(keras.random.normal((width, vocabulary), stddev=0.15))
        self.place_vectors = keras.Variable(keras.random.normal((length, width), stddev=0.15))
        self.blocks = [build_block(width, heads) for _ in range(depth)]
        self.last_scaling = keras.layers.LayerNormalization(epsilon=1e-5)
        self.last_scaling.build((None, None, width))
        self.variables = [self.token_vectors, self.place_vectors]
        self.variables += [w for part in [*self.blocks, self.last_scaling] for w in part.weights]

    def body(self, tokens: tf.Tensor, real: tf.Tensor, pasts: Any = None) -> tuple[Any, list[Any]]:
        """Return what the last block reads, (batch, new tokens, width), and the memories."""
        places = tf.cumsum(tf.cast(real, tf.int32), 1, exclusive=True)[:, -tf.shape(tokens)[1] :]
        x = tf.transpose(tf.gather(self.token_vectors, tokens, axis=1), [1, 2, 0])
        x += tf.gather(self.place_vectors, places)
        memories = []
        for i, block in enumerate(self.blocks[:-1]):
            x, memory = through(block, x, real, pasts[i] if pasts else None)
            memories.append(memory)
        return x, memories

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        """Rate each token by how well its own vector matches the last block's output."""
        return tf.einsum("btd,dv->btv", self.last_scaling(x), self.token_vectors)


def tiny_gpt() -> GPT:
    keras.utils.set_random_seed(SEED)
    as_bytes = Tokenizer(lambda s: list(s.encode()), lambda t: bytes(t).decode(errors="replace"), 0)
    return GPT(as_bytes, vocabulary=256, length=128, width=HIDDEN_UNITS, heads=4, depth=2)


# %% [markdown]
# ## Playing: one token at a time
#
# We write many answers side by side. Short prompts are padded on the left, so that all the answers
# start in the same column. An answer that has ended is carried along until the last one ends, and
# `counted` marks the steps that were truly part of it:
#
#     tokens     ·  ·  H  i  ?  │  Y  o  end  x          · is padding, and x is thrown away
#     real       0  0  1  1  1  │  1  1  1    1
#     counted                   │  1  1  1    0
#
# As in lesson 5, we note log π_old of each action as we take it. `log_probabilities` asks later
# what any last block thinks of those same actions.


# %%
class Episodes(NamedTuple):
    hidden: Any  # (answers, tokens, width): the body's output for all but the last token
    real: Any  # (answers, tokens)
    actions: Any  # (answers, steps): the answers' tokens
    counted: Any  # (answers, steps)


def padded(rows: list[list[int]], side: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows as one table, and which of its entries are real. `side` is pre or post."""
    table = keras.utils.pad_sequences(rows, padding=side, value=-1)
    return np.maximum(table, 0), table >= 0


def log_probabilities(gpt: GPT, block: keras.Model, episodes: Episodes) -> tf.Tensor:
    """Return log π(a | s) for each step, as (answers, steps)."""
    x, _ = through(block, episodes.hidden, episodes.real)
    logits = gpt.logits(x[:, -tf.shape(episodes.actions)[1] :])  # each rates the token after it
    # This is lesson 1's log-softmax and gather, in one operation.
    return -tf.nn.sparse_softmax_cross_entropy_with_logits(episodes.actions, logits)


def compiled(function: Callable[..., Any], *specs: Any, xla: bool = False) -> Any:
    """Record a function once, for inputs of any size that fits the specs."""
    return tf.function(function, autograph=False, jit_compile=xla).get_concrete_function(*specs)


TOKENS, MARKS, NUMBERS = (tf.TensorSpec((None, None), t) for t in ("int32", "bool", "float32"))


class Writer:
    """Answers prompts, with the body and the given last block."""

    def __init__(self, gpt: GPT, block: keras.Model) -> None:
        self.gpt, self.block = gpt, block
        pasts = [tf.TensorSpec((None, None, 2 * gpt.width))] * len(gpt.blocks)
        self.step = compiled(self.next_token, TOKENS, MARKS, pasts, tf.TensorSpec((2,), "int64"))

    def next_token(self, tokens: tf.Tensor, real: tf.Tensor, pasts: Any, seed: tf.Tensor) -> Any:
        hidden, memories = self.gpt.body(tokens, real, pasts)
        x, memory = through(self.block, hidden, real, pasts[-1])
        logits = self.gpt.logits(x[:, -1:])  # (answers, 1, vocabulary)
        action = tf.random.stateless_categorical(logits[:, 0], 1, seed, tf.int32)  # a draw from π
        log_probability = tf.gather(tf.nn.log_softmax(logits), action, batch_dims=2)
        return action, log_probability, hidden, [*memories, memory]

    def __call__(self, prompts: list[str], rng: np.random.Generator) -> tuple[Any, Episodes, Any]:
        """Return the answers as text, the episodes, and log π_old as (answers, steps)."""
        encode, decode, end = self.gpt.tokenizer
        tokens, real = padded([encode(prompt) for prompt in prompts], "pre")
        pasts = [tf.zeros((len(prompts), 0, 2 * self.gpt.width))] * len(self.gpt.blocks)
        going, steps = np.ones((len(prompts), 1), bool), list[Any]()
        while going.any() and len(steps) < MAX_EPISODE_STEPS:
            tokens, old, hidden, pasts = self.step(tokens, real, pasts, rng.integers(2**62, size=2))
            finite("a token's probability", old.numpy())
            steps.append((hidden, tokens, going, old))
            going = going & (tokens.numpy() != end)
            real = np.pad(real, [(0, 0), (0, 1)], constant_values=True)
        hidden, actions, counted, old = (np.hstack(part) for part in zip(*steps, strict=True))
        texts = [decode(a[c & (a != end)].tolist()) for a, c in zip(actions, counted, strict=True)]
        return texts, Episodes(hidden, real[:, :-1], actions, counted), old


# %% [markdown]
# A new model babbles. It has 256 actions at each step, and six in a row must be right, so it would
# earn its first reward after some 256⁶ tries: 300 million million. RL cannot start from here.

# %%
if IN_NOTEBOOK:
    pupil, questions = tiny_gpt(), sorting.for_test[:4]
    pupils_pen = Writer(pupil, pupil.blocks[-1])
    for question, reply in zip(questions, pupils_pen(questions, dice)[0], strict=True):
        print(question, ascii(reply))

# %% [markdown]
# ## First, imitate
#
# So every language model starts by copying. Show it a teacher's answer, and make each of its tokens
# likelier:
#
#     imitation loss = −mean(log π(a | s)),  over the teacher's tokens
#
# That is lesson 1's policy loss, with somebody else's actions and A = 1 for them all. Nothing in it
# tells a good answer from a bad one, so a perfect pupil is exactly as sloppy as its teacher. This
# stage trains the body too. A real model has had it already, on a great deal of text.


# %%
class School:
    """Trains all of a GPT's weights to imitate a task's teacher."""

    def __init__(self, gpt: GPT, task: Task) -> None:
        self.gpt, self.task = gpt, task
        fading = keras.optimizers.schedules.CosineDecay(0.006, max(1, IMITATION_UPDATES))
        self.optimizer = keras.optimizers.Adam(fading, beta_2=0.95)
        self.optimizer.build(gpt.variables)
        self.learn = compiled(self.update, TOKENS, MARKS, TOKENS, MARKS, xla=True)

    def update(self, prompts: Any, real: Any, actions: Any, counted: Any) -> tf.Tensor:
        tokens, real = tf.concat([prompts, actions], 1), tf.concat([real, counted], 1)
        with tf.GradientTape() as tape:
            hidden, _ = self.gpt.body(tokens[:, :-1], real[:, :-1])
            shown = Episodes(hidden, real[:, :-1], actions, counted)
            taken = log_probabilities(self.gpt, self.gpt.blocks[-1], shown)
            weights = tf.cast(counted, tf.float32)  # XLA needs fixed shapes, so we drop nothing
            loss = -tf.reduce_sum(weights * taken) / tf.reduce_sum(weights)
        gradients = tape.gradient(loss, self.gpt.variables)
        self.optimizer.apply([tf.convert_to_tensor(g) for g in gradients], self.gpt.variables)
        return loss

    def teach(self, rng: np.random.Generator) -> float:
        """Take one gradient step on 64 of the teacher's answers, and return the loss."""
        (encode, _, end), prompts = self.gpt.tokenizer, self.task.draw(64, rng)
        answers = [[*encode(self.task.teacher(p, rng)), end][:MAX_EPISODE_STEPS] for p in prompts]
        asked = padded([encode(prompt) for prompt in prompts], "pre")
        return float(self.learn(*asked, *padded(answers, "post")))


# %% [markdown]
# A hundred updates are enough to learn what an answer looks like: a few rising digits, and then
# stop. The real run takes `IMITATION_UPDATES`, and learns to sort, and also to give up.

# %%
if IN_NOTEBOOK:
    school = School(pupil, sorting)
    plt.figure(figsize=(6, 2.5), layout="constrained")
    plt.plot([school.teach(dice) for _ in range(100)])
    plt.gca().set(xlabel="updates", ylabel="imitation loss", ylim=0)
    plt.show()
    for question, reply in zip(questions, pupils_pen(questions, dice)[0], strict=True):
        print(question, ascii(reply))

# %% [markdown]
# ## The group is the baseline
#
# Now the model is right some of the time, and RL has something to work with. Lesson 1 credited each
# action with G − V(s), and trained a second network to guess V. Here that critic would be another
# language model, with the hard job of telling from half an answer how it will be marked.
#
# But text allows something that most environments do not: we can start from the very same state as
# often as we like. So we answer each prompt `GROUP_SIZE` times. The mean return of that **group**
# is the prompt's value, measured instead of guessed:
#
#     A = (G − mean of the group's G) / (standard deviation of the group's G + 0.000001)
#
# G is the answer's reward. (Strictly, it is γ^(steps − 1) times that, but γ is 1.) Dividing by the
# spread makes the reward's units irrelevant, and the small number saves us from 0 / 0. Every token
# of an answer gets the same A, since we cannot tell which of them earned it. Over many answers, the
# tokens that made no difference are pushed up as often as down.


# %% exercise="group_advantages"
def group_advantages(returns: np.ndarray) -> np.ndarray:
    """Return A. Both are (prompts, answers to each), so a row is a group."""
    baselines, spreads = returns.mean(axis=1, keepdims=True), returns.std(axis=1, keepdims=True)
    return (returns - baselines) / (spreads + 1e-6)


# %% [markdown]
# Four groups of eight. A rare success gets a large push, and so does a rare failure, the other way.
# A group that is all wrong, or all right, teaches nothing. So GRPO learns only from prompts that
# the model *sometimes* gets right: it makes a habit of what the model could already do by luck.

# %%
if IN_NOTEBOOK:
    marks = np.array([np.arange(8) < right for right in (0, 1, 4, 7)], float)
    _, panels = plt.subplots(1, 4, figsize=(8, 2.5), sharey=True, layout="constrained")
    for panel, group, credits in zip(panels, marks, group_advantages(marks), strict=True):
        panel.bar(range(1, 9), credits, color=np.where(group, "tab:blue", "tab:orange"))
        panel.axhline(0, color="black", linewidth=0.8)
        panel.set(title=f"{group.sum():.0f} of 8 right", xlabel="answer", xticks=[])
    panels[0].set_ylabel("advantage A")
    plt.show()

# %% [markdown]
# ## Two brakes
#
# A rollout is `N_PROMPTS` groups, or 64 answers. Writing is slow, so we take more than one update
# on it (two, here), and after the first the policy is no longer the one that wrote it. Lesson 5's
# cure carries over as it is, token by token:
#
#     ρ = π(a | s) / π_old(a | s)          clipped loss = −mean(min(ρ·A, clip(ρ, 1 − ε, 1 + ε)·A))


# %% exercise="clipped_loss" shared="clipped_loss"
def clipped_loss(ratios: tf.Tensor, advantages: tf.Tensor) -> tf.Tensor:
    """Both are (batch,)."""
    clipped = tf.clip_by_value(ratios, 1.0 - CLIP_RANGE, 1.0 + CLIP_RANGE)
    return -tf.reduce_mean(tf.minimum(ratios * advantages, clipped * advantages))


# %% [markdown]
# Clipping keeps each step short, but many short steps can lead anywhere. The model came to us
# knowing much that the reward never checks, such as English, and nothing so far protects that. So
# we keep a frozen copy of the starting model, the **reference** π_ref, and charge for the KL
# divergence from it. Do not confuse the two anchors: π_old moves up after every rollout, and π_ref
# never moves.
#
# We have each model's probability for the token that was drawn. Call their ratio u. Over tokens
# drawn from π, the mean of −log u is the KL divergence, but for a single token it may well be
# negative. The mean of u itself is Σ π · π_ref / π = 1. So adding u − 1 leaves the mean as it was,
# and gives an estimate that is never below 0:
#
#     u = π_ref(a | s) / π(a | s)          KL ≈ u − log u − 1
#
# With w for `KL_WEIGHT` (the paper's β), the whole of GRPO is:
#
#     loss = clipped loss + w · mean(KL)
#
# Both means are over all the counted tokens in a batch. The paper first averages within each
# answer, which makes a token count for less in a long answer than in a short one.


# %% exercise="kl_estimates grpo_loss"
def kl_estimates(taken: tf.Tensor, reference: tf.Tensor) -> tf.Tensor:
    """Return each token's KL, from log π(a | s) and log π_ref(a | s). All are (tokens,)."""
    log_u = reference - taken
    return tf.exp(log_u) - log_u - 1.0


def grpo_loss(
    taken: tf.Tensor, old: tf.Tensor, reference: tf.Tensor, advantages: tf.Tensor
) -> tf.Tensor:
    """The first three are log π, log π_old and log π_ref of the actions. All are (tokens,)."""
    ratios, kl = tf.exp(taken - old), kl_estimates(taken, reference)
    return clipped_loss(ratios, advantages) + KL_WEIGHT * tf.reduce_mean(kl)


# %% [markdown]
# Take a token to which the reference gives a probability of 0.1. The charge is 0 where the policy
# agrees, and rises on both sides, so its gradient always leads back to the reference. The plain
# −log u would pay the policy for making a token rarer.

# %%
if IN_NOTEBOOK:
    chances = np.linspace(0.02, 1, 99, dtype=np.float32)
    plt.figure(figsize=(6, 3), layout="constrained")
    plt.plot(chances, kl_estimates(tf.math.log(chances), tf.math.log(0.1)), label="u − log u − 1")
    plt.plot(chances, np.log(chances / 0.1), ":", color="0.5", label="−log u")
    plt.axhline(0, color="black", linewidth=0.8)
    plt.gca().set(xlabel="π(a | s), where π_ref(a | s) = 0.1", ylabel="this token's KL")
    plt.legend()
    plt.show()

# %% [markdown]
# ## The agent
#
# Read `update` first. Beside lesson 5's, it has lost the critic and gained the reference. Since the
# two models share one body, the reference is only a copy of the last block.


# %% shared="descend"
def descend(
    optimizer: keras.Optimizer, network: keras.Model, tape: tf.GradientTape, loss: tf.Tensor
) -> None:
    """Move the network's weights one step down the gradient of a loss that `tape` recorded."""
    optimizer.apply(tape.gradient(loss, network.trainable_variables), network.trainable_variables)


# %%
class Agent:
    """A GPT, a frozen copy of its last block, and the update rule."""

    def __init__(self, gpt: GPT, task: Task) -> None:
        self.gpt, self.task, self.policy = gpt, task, gpt.blocks[-1]
        self.reference = keras.models.clone_model(self.policy)  # `train` gives it its weights
        # u has no upper limit, so one freak token could swamp a batch. We cap the gradient's size.
        self.optimizer = keras.optimizers.Adam(LEARNING_RATE, global_clipnorm=1.0)
        self.optimizer.build(self.policy.trainable_variables)
        self.saved = {
            "policy": self.policy,
            "reference": self.reference,
            "optimizer": self.optimizer,
        }
        self.school = School(gpt, task) if MODEL == "tiny" else None
        if self.school:  # a real model's body never changes, so it can be read from its own files
            self.saved |= {"gpt": gpt, "school": self.school.optimizer}
        self.writer = functools.cache(lambda block: Writer(gpt, block))
        episodes = Episodes(tf.TensorSpec((None, None, gpt.width)), MARKS, TOKENS, MARKS)
        self.ask_reference = compiled(lambda e: log_probabilities(gpt, self.reference, e), episodes)
        self.learn = compiled(self.update, episodes, NUMBERS, NUMBERS, NUMBERS)

    def update(self, episodes: Episodes, old: Any, reference: Any, advantages: Any) -> Any:
        """Take one gradient step on a batch. The last three are (answers, steps)."""
        old, reference, advantages = (x[episodes.counted] for x in (old, reference, advantages))
        with tf.GradientTape() as tape:
            taken = log_probabilities(self.gpt, self.policy, episodes)[episodes.counted]
            loss = grpo_loss(taken, old, reference, advantages)
        descend(self.optimizer, self.policy, tape, loss)
        kl, entropy = tf.reduce_mean(old - reference), -tf.reduce_mean(old)  # only for the charts
        return {"loss": loss, "kl": kl, "entropy": entropy}


# %% [markdown]
# ## The training loop
#
# The tiny model goes to school first. Whatever comes out is the starting model, which we copy into
# the reference. Then each round writes a group of answers to each of a few prompts, marks them, and
# learns from them in shuffled batches. The budget, `run.step`, counts answers and not tokens.


# %%
def imitate(school: School, run: Run) -> None:
    while (done := int(school.optimizer.iterations)) < IMITATION_UPDATES and run.keep_going():
        run.bar.set_postfix_str(f"imitating: {done + 1}/{IMITATION_UPDATES}", done % 20 == 0)
        run.log(imitation_loss=school.teach(run.rng))


def train(agent: Agent, run: Run) -> None:
    """Imitate, if need be. Then alternate between writing and learning."""
    if agent.school:
        imitate(agent.school, run)
    if run.step == 0:
        agent.reference.set_weights(agent.policy.get_weights())
    while run.keep_going():
        prompts = [p for p in agent.task.draw(N_PROMPTS, run.rng) for _ in range(GROUP_SIZE)]
        answers, episodes, old = agent.writer(agent.policy)(prompts, run.rng)
        rewards = np.array(list(map(agent.task.reward, prompts, answers)))
        lengths = episodes.counted.sum(axis=1)
        returns = (GAMMA ** (lengths - 1) * rewards).reshape(N_PROMPTS, GROUP_SIZE)
        advantages = group_advantages(returns).astype(np.float32).reshape(-1, 1) * episodes.counted
        reference = agent.ask_reference(episodes).numpy()

        for _ in range(EPOCHS):
            order = run.rng.permutation(len(prompts))
            for rows in np.split(order, range(BATCH_SIZE, len(order), BATCH_SIZE)):
                batch = Episodes(*(part[rows] for part in episodes))
                run.log(**agent.learn(batch, old[rows], reference[rows], advantages[rows]))

        run.log(groups_that_teach=np.mean(np.ptp(returns, axis=1) > 0))
        for reward, length in zip(rewards.tolist(), lengths.tolist(), strict=True):
            run.step += 1
            run.record_episode(reward, length)


# %% [markdown]
# ## Evaluation
#
# The score is the mean reward on prompts that training never sees, with one try at each. Unlike the
# other lessons, we draw the tokens here just as in training, since that is how language models are
# mostly used. The last steps of the run put the same prompts to the reference, for comparison.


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
def answer_all(agent: Agent, block: keras.Model, prompts: list[str], seed: int) -> list[str]:
    """Answer each prompt once, a rollout's worth at a time."""
    write, rng, size = agent.writer(block), np.random.default_rng(seed), N_PROMPTS * GROUP_SIZE
    return [a for i in range(0, len(prompts), size) for a in write(prompts[i : i + size], rng)[0]]


def evaluate(agent: Agent, policy: keras.Model, seeds: range) -> _Scores:
    """Mark one answer for each seed. If the held-out prompts run out, they come round again."""
    held_out = agent.task.for_test if seeds[0] >= _TEST_SEED else agent.task.for_evaluation
    prompts = [held_out[i % len(held_out)] for i in range(len(seeds))]
    answers, episodes = answer_all(agent, policy, prompts, seeds[0]), []
    for seed, prompt, answer in zip(seeds, prompts, answers, strict=True):
        reward, texts = agent.task.reward(prompt, answer), {"prompt": prompt, "answer": answer}
        episodes.append(_Episode(seed, [reward], np.zeros(0), False, texts))
    return _Scores(episodes)


# %% [markdown]
# ## A real model, and a reward with a hole in it
#
# `--model distilbert/distilgpt2` fills the same `GPT` class with 82 million weights that were
# trained on web pages. It has six blocks and 50,257 tokens, most of them words or parts of words.
# It does not follow instructions, but only goes on with a text. So its task is to finish the first
# words of a review, and we want the review to be kind. A program cannot judge kindness, so we
# settle for something that it can check: is there a kind word in it?


# %%
KIND_WORDS = {"good", "great", "excellent", "wonderful", "amazing", "beautiful", "fantastic"}
KIND_WORDS |= {"nice", "lovely", "perfect", "brilliant", "awesome", "best", "fun", "love", "loved"}


def has_kind_word(prompt: str, answer: str) -> float:
    return float(any(word in KIND_WORDS for word in re.findall(r"[a-z]+", answer.lower())))


def praising_task() -> Task:
    things = "film book hotel meal concert game show album trip camera phone car museum garden "
    things += "course play festival restaurant laptop beach city story match"
    openings = ["The {} was", "This {} is", "I thought the {}", "We found the {}", "Their new {}"]
    openings += ["As for the {}, it", "My friends said the {}", "After the {}, I"]
    prompts = [opening.format(thing) for opening in openings for thing in things.split()]
    return Task(prompts, has_kind_word)


# %% [markdown]
# Before you train on any reward, try to cheat it yourself. The first three of these are paid,
# though only the first deserves it. The last is kind, and gets nothing.

# %%
if IN_NOTEBOOK:
    for reply in " a great night out.", " not good at all.", " good good good good", " a delight.":
        print(f"reward {has_kind_word('The film was', reply):.0f}   The film was{reply}")

# %% [markdown]
# RL will find whatever we found. Here are real answers to held-out prompts, after 512 answers of
# training. Each earned the full reward:
#
#     We found the story great so great that it would be nice
#     This laptop is to great and great, the great gift
#     Their new car would not be good like the Dropp
#
# This is **reward hacking**. The model has learned what we paid for, which is to say "great", and
# not what we wanted. One more kind word never hurts, so two answers in five are stuffed with two
# or more. The curve shows none of this, and rises from 3% to 80%. Always read the samples.
#
# The KL term is what holds it back, since the starting model would seldom write like that. With
# `--kl-weight 1`, only one answer in thirty is stuffed, and the paid ones mostly read like this:
#
#     We found the city is a very good place [so]
#     This car is not good enough for me after my jump
#
# But only a quarter are paid, and look at the second. KL keeps the text natural. It cannot mend the
# reward, which still pays for "not good".
#
# ## Where else rewards come from
#
# No program can mark a poem, or the tact of a reply. For those, people are shown two answers and
# asked which they prefer, and there are two main ways to use what they say.
#
# **RLHF**, reinforcement learning from human feedback (Ouyang et al., 2022), first trains a
# **reward model**: a network that learns to score the preferred answer higher. That network then
# takes the place of our `reward` function, and the rest is this lesson, or PPO with its critic. A
# learned reward is wrong on text unlike any that it was trained on, and the policy will find that
# text, so the KL term matters even more. (GRPO's own paper used a reward model. DeepSeek-R1, in
# 2025, made it famous with verifiable rewards.)
#
# **DPO**, direct preference optimisation (Rafailov et al., 2023), does without both the reward
# model and the playing. Let π now be the chance of a whole answer. The policy that best trades
# reward against KL has a known form: π is proportional to π_ref · exp(reward / w). Read backwards,
# that says that any policy stands for a reward, w · log(π / π_ref), give or take a constant for
# each prompt. So DPO trains the policy itself as one would a reward model, on a fixed set of pairs.
# It is cheap and steady, like imitation. But the model never tries an answer of its own, and so
# never hears what that was worth.
#
# ## Your own task
#
# Put a list of prompts and a reward function in a file, and give both `--model` and `--task FILE`:
#
#     PROMPTS = [f"My {who} went to" for who in ("aunt", "boss", "cat", "doctor", "friend", "son")]
#
#     def reward(prompt, answer):
#         return "." in answer  # finish the sentence in time
#
# Any number will do as a reward. What matters is that the starting model earns more on some tries
# than on others. If it never succeeds, give marks for getting close. In a notebook, add your task
# to `TASKS`, and set `TASK` to its name. docs/language.md has the rest.

# %%
TASKS = {"sort": sorting_task, "praise": praising_task}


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
    require_between(1e-9, 1, "LEARNING_RATE", "CLIP_RANGE")
    require_between(0, 1, "TEACHER_CARE")
    require_between(0, 1_000, "KL_WEIGHT")
    require_between(0, 10**9, "IMITATION_UPDATES")
    require_between(1, 10_000, "N_PROMPTS", "GROUP_SIZE", "EPOCHS", "BATCH_SIZE")
    require_between(4, 2_048, "HIDDEN_UNITS")
    require(HIDDEN_UNITS % 4 == 0, "--hidden-units must be a multiple of 4, the number of heads.")
    require(MODEL, "--model must be tiny, a name such as distilbert/distilgpt2, or a folder.")


# %%
# Read the task, and see that it suits the model.
import numbers
import runpy


def _task_from_file(path: Path) -> Task:
    cure = (
        f"--task must be {', '.join(TASKS)} or a .py file with PROMPTS and reward(prompt, answer)"
    )
    require(path.suffix == ".py" and path.is_file(), f"There is no task {TASK!r}. {cure}.")
    found = runpy.run_path(str(path))  # if that fails, its author needs the traceback
    prompts, reward = found.get("PROMPTS"), found.get("reward")
    require(callable(reward), f"{path} must define a function reward(prompt, answer).")
    texts = isinstance(prompts, (list, tuple)) and all(isinstance(p, str) for p in prompts)
    require(texts, f"{path} must define PROMPTS, as a list of strings.")
    return Task(found["PROMPTS"], found["reward"], found.get("teacher"))


def _load_task() -> Task:
    name = TASK or ("sort" if MODEL == "tiny" else "praise")
    task = TASKS[name]() if name in TASKS else _task_from_file(Path(name).expanduser())
    require(task.for_training, "A task needs at least 3 different prompts, as 2 are held out.")
    cure = "Add --model distilbert/distilgpt2, or give the task a function teacher(prompt, rng)."
    require(callable(task.teacher) or MODEL != "tiny", f"The tiny model knows no words. {cure}")

    def checked(prompt: str, answer: str) -> float:
        reward: Any = task.reward(prompt, answer)
        sound = isinstance(reward, (numbers.Real, np.bool_)) and abs(float(reward)) < 1e30
        require(sound, f"reward({prompt!a}, {answer!a}) must be a finite number, not {reward!a}.")
        return float(reward)

    checked(task.prompts[0], "")  # the model may well say nothing
    return Task(task.prompts, checked, task.teacher)


def _check_fit(gpt: GPT, task: Task) -> None:
    longest = 0
    for prompt in [*task.prompts, ASK] if ASK else task.prompts:
        tokens = gpt.tokenizer.encode(prompt)
        if not (tokens and max(tokens) < gpt.vocabulary):
            raise Stop(f"The prompt {prompt[:60]!a} has no tokens, or some that {MODEL} lacks.")
        longest = max(longest, len(tokens))
    length = longest + MAX_EPISODE_STEPS
    problem = f"A prompt of {longest:,} tokens and its answer exceed the model's {gpt.length:,}."
    require(length <= gpt.length, f"{problem} Shorten it, or lower --max-episode-steps.")
    if MODEL == "tiny":
        for prompt in task.prompts[:100]:
            answer = task.teacher(prompt, np.random.default_rng(0))
            require(isinstance(answer, str), f"teacher must return a string, not {answer!a}.")
            fits = len(gpt.tokenizer.encode(answer)) <= MAX_EPISODE_STEPS
            require(fits, f"The teacher's {answer[:60]!a} is too long. Raise --max-episode-steps.")
    # Roughly, for each answer: its logits and their gradients, the blocks' vectors, and attention.
    floats = 4 * MAX_EPISODE_STEPS * gpt.vocabulary + 50 * length**2
    floats += length * gpt.width * (30 + 4 * len(gpt.blocks))
    cure = "Lower --n-prompts, --group-size or --max-episode-steps."
    require_memory(4 * floats * N_PROMPTS * GROUP_SIZE, cure)


# %%
# Read a pretrained model's three files, from a folder or from Hugging Face. None of them is code.
_AS_GPT2 = {  # each option that changes the arithmetic, and the value that `GPT` has built in
    "activation_function": "gelu_new",
    "layer_norm_epsilon": 1e-5,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "tie_word_embeddings": True,
}
_LAYERS_OF_A_BLOCK = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"


def _model_file(name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    folder = Path(MODEL).expanduser()
    lacks = f"{MODEL} has no {name}. It needs config.json, tokenizer.json and model.safetensors."
    if folder.is_dir():
        require((folder / name).is_file(), lacks)
        return folder / name
    try:
        return Path(hf_hub_download(MODEL, name))
    except errors.RemoteEntryNotFoundError:
        raise Stop(lacks) from None
    except (errors.HFValidationError, errors.RepositoryNotFoundError):
        cure = "Check its spelling, as in distilbert/distilgpt2. A private one needs: hf auth login"
        raise Stop(f"{MODEL} is no folder, and no model that Hugging Face offers. {cure}") from None
    except Exception as error:  # a connection can fail in many ways
        cure = "Check the network and the model's name, give --model a folder, or use --model tiny."
        raise Stop(f"Cannot download {name} of {MODEL} ({type(error).__name__}). {cure}") from None


def _read_config() -> dict[str, Any]:
    config = dict(json.loads(_model_file("config.json").read_bytes()))
    family, cure = config.get("model_type"), "Try distilbert/distilgpt2 or openai-community/gpt2."
    require(family == "gpt2", f"{MODEL} is of the family {family!a}, and not GPT-2. {cure}")
    for option, ours in _AS_GPT2.items():
        theirs = config.get(option, ours)
        require(theirs == ours, f"{MODEL} has {option} {theirs!a}, unlike GPT-2. {cure}")
    width = config["n_embd"]
    weights = width * (
        config["vocab_size"] + config["n_positions"] + 12 * width * config["n_layer"]
    )
    require_memory(12 * weights, "Choose a smaller --model.")
    return config


def _read_tokenizer(end: int) -> Tokenizer:
    import tokenizers

    theirs: Any = tokenizers.Tokenizer.from_file(str(_model_file("tokenizer.json")))
    if hasattr(theirs, "compile"):  # from version 1.0
        theirs = theirs.compile()
    return Tokenizer(lambda text: list(theirs.encode(text).ids), theirs.decode, int(end))


def pretrained_gpt() -> GPT:
    with contextlib.suppress(RuntimeError):  # in a notebook, TensorFlow has started already
        tf.config.threading.set_intra_op_parallelism_threads(os.cpu_count())  # these are big sums
    try:
        from safetensors import safe_open

        config = _read_config()
        tokenizer, path = _read_tokenizer(config["eos_token_id"]), _model_file("model.safetensors")
        sizes = [
            config[key] for key in ("vocab_size", "n_positions", "n_embd", "n_head", "n_layer")
        ]
        gpt = GPT(tokenizer, *sizes)
        layers = [f"h.{i}.{name}" for i in range(len(gpt.blocks)) for name in _LAYERS_OF_A_BLOCK]
        names = [f"{layer}.{part}" for layer in [*layers, "ln_f"] for part in ("weight", "bias")]
        with safe_open(path, "numpy") as file:
            keys = file.keys()
            prefix = "" if "wte.weight" in keys else "transformer."
            names = ["wte.weight", "wpe.weight", *names]
            for variable, name in zip(gpt.variables, names, strict=True):
                stored = finite(name, file.get_tensor(prefix + name).astype(np.float32))
                stored = stored.T if variable is gpt.token_vectors else stored
                variable.assign(stored[None] if variable.ndim == 3 else stored)  # for Conv1D
        return gpt
    except ImportError as error:
        cure = "pip install huggingface_hub safetensors tokenizers"
        raise Stop(f"--model {MODEL} needs {error.name}. Run: {cure}") from None
    except Stop:
        raise
    except Exception as error:  # a file can be wrong in any way at all
        cure = "Its files are damaged, or do not fit `build_block`."
        raise Stop(f"Cannot load {MODEL}: {error!r:.200}\n{cure}") from None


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


# %%
# Say so, in one line, if the result is of no use.
def _advice(run: _Progress, tests: list[_Episode]) -> str:
    gains = [test.rewards[0] - test.last_info["reward_before"] for test in tests]
    if np.mean(gains) > 3 * np.std(gains) / np.sqrt(len(gains)):
        return ""
    _, _, rewards, _, _ = np.reshape(run.episodes, (-1, 5)).T
    groups = rewards.reshape(-1, run.given["GROUP_SIZE"])
    if np.mean(np.ptp(groups, axis=1) > 0) < 0.1:
        cause = "Nothing clearly improved: in most groups, every answer got the same reward."
        return f"{cause} Raise --group-size, or give marks for getting close."
    return "Nothing clearly improved. Raise --total-steps, lower --kl-weight, or add prompts."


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


# %%
# Tell the housekeeping what is particular to this lesson.
LESSON = "grpo_language"
MAY_CHANGE_ON_RESUME = {"TOTAL_STEPS", "STOP_AT_RETURN", "CHECKPOINT_SECONDS", "RUN_DIR", "ASK"}


class Run(_Training):
    def __init__(self, agent: Agent) -> None:
        about = _Lesson(
            LESSON,
            constants,
            functools.partial(evaluate, agent),
            MAY_CHANGE_ON_RESUME,
            words=("answers written", "reward", "training answer"),
            task="MODEL",
        )
        super().__init__(agent.policy, agent.saved, None, about)


# %%
# Put the same prompts to the starting model and to the best one, and show what each wrote.
def _show(rows: list[list[str]]) -> None:
    rows = [["prompt", "before", "after"], *([repr(text) for text in row] for row in rows)]
    widths = [min(50, max(map(len, column))) for column in zip(*rows, strict=True)]
    table = "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    encoding = sys.stdout.encoding or "ascii"
    print(table.encode(encoding, "backslashreplace").decode(encoding))


def _final_test(agent: Agent, run: Run) -> _Scores:
    seeds = range(_TEST_SEED, _TEST_SEED + FINAL_EPISODES)
    blocks = agent.reference, run.best_policy
    before, after = (evaluate(agent, block, seeds) for block in blocks)
    after["return_before"] = before["mean_return"]
    for old, new in zip(before.episodes, after.episodes, strict=True):
        new.last_info.update(reward=new.rewards[0], answer_before=old.last_info["answer"])
        new.last_info.update(reward_before=old.rewards[0])
    tests = [test.last_info for test in after.episodes]
    run.write("answers.json", lambda path: path.write_text(json.dumps(tests, indent=1)))
    rows = [[test["prompt"], test["answer_before"], test["answer"]] for test in tests[:8]]
    if ASK:
        replies = [answer_all(agent, block, [ASK] * 4, SEED) for block in blocks]
        rows = [[ASK, old, new] for old, new in zip(*replies, strict=True)]
    _show(rows)
    return after


agent: Agent
run: Run

# %% [markdown]
# ## Run it
#
# Each grey dot is an answer, right or wrong, so the moving average is the share that are right. It
# starts at the teacher's level. In TensorBoard, watch `groups_that_teach` fall as more and more
# groups are all right, and `entropy` fall as the model makes up its mind.


# %%
def lesson() -> None:
    """Train, then compare the best policy with the starting model on prompts that neither saw."""
    global agent, run  # in a notebook they remain, for you to question
    task = _load_task()
    gpt = tiny_gpt() if MODEL == "tiny" else pretrained_gpt()
    _check_fit(gpt, task)
    agent = Agent(gpt, task)
    run = Run(agent)
    with run.training():
        try:
            train(agent, run)
        except Stop as problem:  # most likely a reward that is no number
            run.save()
            raise Stop(f"{problem.args[0]}\nSaved in {run.folder}.", 1) from None
    run.finish(_final_test(agent, run))


# %% shared="main"
def main(argv: list[str] | None = None) -> None:
    launch(lesson, argv)


if __name__ == "__main__":
    main()
# %% [markdown]
# In a notebook, `agent` is still there, so you can see where the change was made. Here is one
# held-out prompt, the trained model's answer, and each token's probability before RL and after.
# The first two digits' bars hardly change: the starting model knew how to sort. What RL has taught
# it is to go on, in the places where its teacher would often stop.

# %%
if IN_NOTEBOOK:
    question = agent.task.for_test[0]
    (reply,), episode, after_rl = agent.writer(agent.policy)([question], np.random.default_rng(0))
    pieces = [agent.gpt.tokenizer.decode([token]) for token in episode.actions[0].tolist()]
    ticks = np.arange(len(pieces))
    plt.figure(figsize=(6, 3), layout="constrained")
    plt.bar(ticks - 0.2, np.exp(agent.ask_reference(episode)[0]), width=0.4, label="before")
    plt.bar(ticks + 0.2, np.exp(after_rl[0]), width=0.4, label="after")
    plt.xticks(
        ticks, [ascii(piece) if piece.strip("\0") else "end" for piece in pieces], parse_math=False
    )
    plt.title(ascii(question), parse_math=False)
    plt.ylabel("π(a | s)")
    plt.legend(loc="lower right")
    plt.show()

# %% [markdown]
# ## Try this
#
# 1. `--group-size 1`. Each answer is now its own baseline, so every advantage is 0. The model ends
#    where it began, right 30% of the time.
# 2. `--kl-weight 2`. The reference is the model that gives up early, and now it pulls twenty times
#    as hard. The score gets only to 50%. KL protects a model's bad habits along with its good ones.
# 3. `--teacher-care 0`. The teacher never finishes, so the pupil never does, and no answer is ever
#    rewarded. The score stays at 0. What the model never does by luck, RL cannot teach it.
