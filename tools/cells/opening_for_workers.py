"""The imports of a lesson whose worker processes do without TensorFlow."""
# ruff: noqa: F401 - the imports are for the cells that follow them in a lesson

# %% shared="imports for workers"
# Setting up (safe to skip).
from __future__ import annotations

import atexit
import contextlib
import gc
import multiprocessing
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
os.environ.setdefault("OMP_NUM_THREADS", "1")  # NumPy too: the other cores are for the workers
gc.disable()  # the imports leave no garbage, and looking for it takes seconds
# Hide these for a moment, or Keras loads them for nothing.
_spared = [name for name in ("IPython", "jax", "scipy", "sklearn") if not sys.modules.get(name)]
sys.modules.update(dict[str, Any].fromkeys(_spared))  # type: ignore[arg-type]

import gymnasium as gym
import matplotlib.pyplot as plt
import numpy as np
from tqdm import tqdm

if multiprocessing.current_process().name == "MainProcess":  # workers need only NumPy
    import keras
    import tensorflow as tf

for _name in _spared:
    del sys.modules[_name]
gc.freeze()
gc.enable()
_kept = atexit.register(id, input)  # TensorFlow has noted its address, so Jupyter must not free it
