import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pytest import approx
from support import ROOT, TESTS, source, toy, train

from tools import compare, watch
from tools.runs import open_run

FIXTURE = str(TESTS / "format_1_run")


def refusal(tool, capsys, *argv):
    with pytest.raises(SystemExit) as stop:
        tool.main(list(argv))
    assert stop.value.code == 2
    return capsys.readouterr().err


@pytest.fixture(autouse=True)
def forget_watched_lessons(monkeypatch):
    """`watch` gives the imported lesson a run's constants, which must not outlast the test."""
    before = set(sys.modules)
    yield
    for name in {"dqn_cartpole", "ddpg_pendulum"} - before:
        sys.modules.pop(name, None)


def test_watch_plays_in_the_environments_own_units(capsys):
    train("ddpg_pendulum", TOTAL_STEPS=1_500, **toy("Awkward", kind="box"))
    watch.main(["run", "--episodes", "10"])
    assert float(capsys.readouterr().out.split("Mean return ")[1].split()[0]) > 0.75
    assert "cannot draw itself" in refusal(watch, capsys, "run", "--gif", "x.gif")


def test_watch_renders_and_records(capsys):
    watch.main([FIXTURE, "--episodes", "1", "--render", "--gif", "a $b.gif"])
    steps = float(capsys.readouterr().out.split("Mean return ")[1].split()[0])
    with Image.open("a $b.gif") as gif:
        assert (gif.n_frames, gif.width, gif.info["duration"]) == ((steps + 1) // 2, 400, 40)
    assert "already exists" in refusal(watch, capsys, FIXTURE, "--gif", "a $b.gif")


def test_watch_gives_a_window_to_an_environment_that_has_only_pictures(capsys, recwarn):
    train("dqn_cartpole", ENV_ID="lesson_envs:Flappy-v0")
    watch.main(["run", "--episodes", "1", "--render"])
    assert "Mean return" in capsys.readouterr().out
    assert not [warning for warning in recwarn if "human" in str(warning.message)]


def test_watch_refuses_what_it_cannot_play(capsys):
    assert "not a run folder" in refusal(watch, capsys, "nowhere")
    shutil.copytree(FIXTURE, "run")
    Path("run/policy.keras").write_text("cut off")
    assert "policy.keras is missing or damaged" in refusal(watch, capsys, "run")
    for text, cause in [
        ('{"format": 1, "lesson": "os", "constants": {}}', "not one of"),
        ('{"format": 2}', "Upgrade"),
        ("{", "damaged"),
    ]:
        Path("run/settings.json").write_text(text)
        assert cause in refusal(watch, capsys, "run")


def fake_run(folder, returns, lesson="pg_cartpole", **constants):
    Path(folder).mkdir()
    constants = {"SEED": 0, "GAMMA": 0.9, "ENV_ID": "A-v0", "RUN_DIR": folder} | constants
    settings = {"format": 1, "lesson": lesson, "constants": constants}
    Path(folder, "settings.json").write_text(json.dumps(settings))
    rows = [f"{i},{10 * i},{r},10,{i}\n" for i, r in enumerate(returns, start=1)]
    Path(folder, "episodes.csv").write_text("episode,step,return,length,seconds\n" + "".join(rows))
    return open_run(Path(folder))


def test_groups_are_named_by_what_differs():
    a, b, c = fake_run("a", [1]), fake_run("b", [1], SEED=1), fake_run("c", [1], GAMMA=0.5)
    d = fake_run("d", [1], "dqn_cartpole", GAMMA=0.1, BATCH_SIZE=3)
    assert compare.group_runs([a, b]) == {"pg_cartpole": [a, b]}
    assert compare.group_runs([a, b, c]) == {"GAMMA=0.9": [a, b], "GAMMA=0.5": [c]}
    assert compare.group_runs([a, d]) == {"pg_cartpole": [a], "dqn_cartpole": [d]}


@pytest.mark.parametrize(("degrees", "t"), [(1, 12.706), (2, 4.303), (9, 2.262), (100, 1.984)])
def test_student_t_matches_the_tables(degrees, t):
    assert compare.student_t(degrees) == approx(t, abs=0.001)


def test_the_band_covers_only_what_every_seed_reached():
    curves = [(np.array([0, end]), np.full(2, height)) for end, height in [(9, 1), (5, 2), (7, 3)]]
    x, mean, band = compare.mean_and_band(curves)
    assert (x[0], x[-1]) == (0, 5)
    assert (mean, band) == (approx(2), approx(4.303 / 3**0.5, abs=0.001))


def test_a_wide_band_does_not_flatten_the_curves():
    assert compare.view((-200, 120), np.array([-40, 0])) == (-50, 10)
    assert compare.view((-41, 1), np.array([-40, 0])) == (-41, 1)
    assert compare.view((6, 8), np.array([7, 7])) == (6, 8)


def test_compare_as_a_command():
    fake_run("a", [0, 2, 4], ENV_ID=r"$\oops$")
    fake_run("b", [0, 4, 8], ENV_ID=r"$\oops$", SEED=1)
    fake_run("c", [7, 7, 7], ENV_ID="_B-v0")
    command = [sys.executable, ROOT / "tools/compare.py", "a", "b", "c", "./a", "--window=2"]
    output = subprocess.check_output([*command, "--output", "x.png"], text=True)
    assert "(2 runs): average 1.9, at the end 4.5 +/- 19.1\nENV_ID=_B-v0 (1 run)" in output
    with Image.open("x.png") as picture:
        assert picture.size == (960, 600)


def test_compare_refuses_what_it_cannot_draw(capsys):
    fake_run("empty", [])
    assert "nothing to draw" in refusal(compare, capsys, "empty")
    assert "evaluations.csv" in refusal(compare, capsys, "empty", "--evaluations")
    fake_run("odd", ["many"])
    assert "many" in refusal(compare, capsys, "odd")
    assert "picture format" in refusal(compare, capsys, FIXTURE, "--output", "chart")
    assert "no folder" in refusal(compare, capsys, FIXTURE, "--output", "nowhere/chart.png")


def test_copy_housekeeping_changes_that_cell_alone():
    shutil.copytree(ROOT / "tools", "tools")
    old, new = "def flag(name", "# An edit.\ndef flag(name"
    Path("pg_cartpole.py").write_text(source("pg_cartpole").replace(old, new), "utf-8")
    Path("dqn_cartpole.py").write_text(source("dqn_cartpole"), "utf-8")
    subprocess.run([sys.executable, "tools/copy_housekeeping.py"], check=True)
    assert Path("dqn_cartpole.py").read_text("utf-8") == source("dqn_cartpole").replace(old, new)
