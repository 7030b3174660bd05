"""The ReLU networks, and playing them in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from tools.cells.environments import action_range
from tools.cells.opening import require

HIDDEN_UNITS: int = 64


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


# %% shared="squashed policy"
def build_policy(actor: keras.Model, env: gym.Env[Any, Any]) -> keras.Model:
    """Return a model that shares the actor's weights, and answers in the environment's units."""
    centre, radius = action_range(env)
    stretch = keras.layers.Rescaling(radius.tolist(), offset=centre.tolist())
    squash = keras.layers.Activation("tanh")
    return keras.Sequential([keras.Input(actor.input_shape[1:]), actor, squash, stretch])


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


# %% shared="check_numpy_forward"
def check_numpy_forward(network: keras.Model) -> None:
    """Stop, if the workers would play another policy than the one that we train."""
    cure = "The workers play with numpy_forward. Edit it to match the network."
    require(_agrees(network, numpy_forward), cure)
