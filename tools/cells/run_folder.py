"""What a run has recorded, and the folder that keeps it."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import sqlite3
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from tools.cells.flags import flag
from tools.cells.opening import Stop, finite, require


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
