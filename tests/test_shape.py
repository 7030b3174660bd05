"""Every lesson has the same shape, stands alone, and agrees with the project around it."""

import ast
import os
import re
import shlex
import sys
import tomllib

import pytest
from support import BOARD_GAME, CORE, FILES, REMOTE, ROOT, load, source

from benchmarks.try_this import experiments
from tools.lessons import housekeeping_cell

REQUIREMENTS = (ROOT / "requirements.txt").read_text().split()
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
IN_EVERY_LESSON = {
    *("SEED", "GAMMA", "TOTAL_STEPS", "MAX_EPISODE_STEPS", "EVAL_EVERY"),
    *("EVAL_EPISODES", "STOP_AT_RETURN", "RUN_DIR", "CHECKPOINT_SECONDS"),
    "MOVING_AVERAGE_EPISODES",
}
each_lesson = pytest.mark.parametrize("name", FILES)


def test_the_core_lessons_are_found():
    assert CORE == ["a3c_cartpole", "ddpg_pendulum", "dqn_cartpole", "pg_cartpole"]


@each_lesson
def test_housekeeping_is_the_same(name):
    same = housekeeping_cell(source(name)) == housekeeping_cell(source("pg_cartpole"))
    assert same, "Edit it in pg_cartpole.py, then run: python tools/copy_housekeeping.py"


@each_lesson
def test_it_quietens_tensorflow_before_importing_it(name):
    opening = re.split(r"(?m)^import (?:keras|tensorflow)", source(name))[0]
    assert 'setdefault("TF_CPP_MIN_LOG_LEVEL", "3")' in opening
    assert 'setdefault("TF_ENABLE_ONEDNN_OPTS", "0")' in opening  # only some CPUs would show this


@each_lesson
def test_it_imports_nothing_from_the_project(name):
    nodes = list(ast.walk(ast.parse(source(name))))
    modules = [a.name for n in nodes if isinstance(n, ast.Import) for a in n.names]
    modules += [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
    outside = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    named = set(re.findall(r"[a-z_]+", " ".join(needs(name)).replace("-", "_")))
    packages = {"PIL": "pillow", "pyspiel": "open_spiel", "keras": "tensorflow"}
    assert {packages.get(module, module) for module in outside} <= named


@pytest.mark.parametrize(
    ("first", "last", "lessons"),
    [
        ("def become_worker", "# %%", REMOTE),
        ("PLAYING_FIELDS =", "\n\n\ndef make_", ["dqn_pong", "a3c_pong", "offline_dqn_cartpole"]),
        ("class Notes", "saved.tobytes", ["offline_dqn_cartpole", BOARD_GAME]),
    ],
)
def test_a_cell_that_is_tested_once_is_the_same_everywhere(first, last, lessons):
    assert len(lessons) > 1
    assert len({source(name).split(first)[1].split(last)[0] for name in lessons}) == 1


def needs(name):
    block = re.search(r"^# /// script\n(.*?)^# ///$", source(name), re.MULTILINE | re.DOTALL)[1]
    return tomllib.loads(re.sub(r"(?m)^# ?", "", block))["dependencies"]


@each_lesson
def test_its_needs_and_its_command_match_the_package(name):
    extras = [] if name in CORE else PROJECT["optional-dependencies"].values()
    assert set(needs(name)) >= set(REQUIREMENTS)
    assert set(needs(name)) <= {*REQUIREMENTS, *(need for extra in extras for need in extra)}
    assert PROJECT["scripts"][name.replace("_", "-")] == f"{name}:main"


@each_lesson
def test_importing_it_does_nothing_and_every_constant_has_help(name, capsys):
    lesson = load(name)
    assert (os.listdir(), capsys.readouterr().out) == ([], "")
    assert name == lesson.LESSON
    task = {"GAME"} if name == BOARD_GAME else {"ENV_ID", "ENV_KWARGS"}
    assert set(lesson.constants()) >= IN_EVERY_LESSON | task
    for constant in lesson.constants():
        assert re.search(rf"^{constant}: .*  # [ -~]+$", source(name), re.MULTILINE), constant


@each_lesson
def test_its_three_experiments_use_real_flags(name):
    shared, changes = experiments(source(name))
    assert len(changes) == 3
    for change in changes:
        lesson = load(name)
        defaults = lesson.constants()
        lesson.launch(lambda: None, shlex.split(f"{shared} {change}"))
        assert lesson.constants() != defaults


@each_lesson
def test_the_readme_lists_it(name):
    assert f"{name}.py)" in (ROOT / "README.md").read_text("utf-8")
