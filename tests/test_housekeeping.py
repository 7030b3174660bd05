"""Flags and the run folder. Their cells are shared, so they are tested on one lesson."""

import errno
import json
import os
import shlex
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from support import (
    TESTS,
    contents,
    failure,
    finish,
    load,
    ready,
    saved_policy,
    source,
    start,
    table,
    toy,
    train,
    wait_for_episodes,
)

PG = "pg_cartpole"
TOY = toy("ByBoth")
FOREVER = {"TOTAL_STEPS": 10**9, "CHECKPOINT_SECONDS": 0}
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def parsed(*argv, **edited):
    lesson = load(PG, **edited)
    lesson.launch(lambda: None, list(argv))
    return lesson.constants()


def test_flags_and_edited_constants_take_their_annotated_type():
    given = parsed(
        *("--total-steps", "1e5", "--use-baseline", "False", "--stop-at-return", "-200"),
        *("--env-kwargs", '{"a": [1]}', "--run-dir", "007", "--learning-rate", ".5"),
        GAMMA=1,
        SEED=1e3,
    )
    expected = {"TOTAL_STEPS": 100_000, "USE_BASELINE": False, "STOP_AT_RETURN": -200.0}
    expected |= {"ENV_KWARGS": {"a": [1]}, "RUN_DIR": "007", "LEARNING_RATE": 0.5}
    for name, value in (expected | {"GAMMA": 1.0, "SEED": 1_000}).items():
        assert (given[name], type(given[name])) == (value, type(value))
    assert parsed("--use-baseline", USE_BASELINE=False)["USE_BASELINE"] is True
    assert parsed("--stop-at-return", "none", STOP_AT_RETURN=3)["STOP_AT_RETURN"] is None
    assert parsed(RUN_DIR=None)["RUN_DIR"] == ""


@pytest.mark.parametrize(
    "words",
    [
        "--gama 0.9",
        "--gam 0.9",
        "--gamma 1.5",
        "--gamma nan",
        "--gamma high",
        "--total-steps 2.5",
        "--total-steps inf",
        "--total-steps 0",
        "--use-baseline maybe",
        "--env-kwargs [1]",
        "--env-kwargs {oops",
    ],
)
def test_bad_flags(words, capsys):
    with pytest.raises(SystemExit) as stop:
        load(PG).main(words.split())
    message = capsys.readouterr().err
    assert stop.value.code == 2
    assert words.split()[0] in message
    assert len(message.splitlines()) <= 2
    assert not os.listdir()


def test_flags_do_not_outlast_a_run_in_a_notebook():
    lesson, seen = load(PG), []
    lesson.IN_NOTEBOOK = True
    for argv in ["--gamma", "0.5"], None:
        lesson.launch(lambda: seen.append(lesson.GAMMA), argv)
    assert seen == [0.5, 0.99]


def test_help_comes_from_the_comments(capsys):
    with pytest.raises(SystemExit):
        load(PG).main(["--help"])
    assert "--gamma X the discount; raise it" in " ".join(capsys.readouterr().out.split())


def test_the_run_folder(capsys):
    lesson = train(PG, RUN_DIR="", EVAL_EVERY=100, **TOY)
    (folder,) = Path("runs").iterdir()
    names = {name.split(".")[0] for name in contents(folder)} - {""}
    assert names == {
        "settings",
        "episodes",
        "evaluations",
        "reward",
        "policy",
        "checkpoint",
        "events",
        "final",
        "code_from_step_0",
    }
    assert (folder / "code_from_step_0.py").read_text("utf-8") == source(PG)
    settings = json.loads((folder / "settings.json").read_text())
    assert (settings["format"], settings["lesson"]) == (1, PG)
    assert settings["constants"] == lesson.constants()
    assert {"tensorflow", "keras", "gymnasium", "numpy"} <= set(settings["versions"])
    assert (
        (folder / "episodes.csv").read_text().startswith("episode,step,return,length,seconds\n1,")
    )
    assert table("evaluations", folder)["step"].tolist() == [104, 200, 304]
    assert "mean return 1.00" in capsys.readouterr().out


def test_the_plot_draws_the_moving_average():
    lesson = train(PG, MOVING_AVERAGE_EPISODES=3, TOTAL_STEPS=100)
    returns = table("episodes")["return"]
    lesson.run.draw(Path("plot.png"))
    _, moving, _, goal = lesson.plt.gca().lines
    assert moving.get_ydata()[0] == returns[0]
    assert moving.get_ydata()[2:] == pytest.approx(np.convolve(returns, [1 / 3] * 3, "valid"))
    assert goal.get_ydata()[0] == 475
    lesson.run.episodes = [[1, 5, 1, 1, 0], [2, 5, 3, 1, 0], [3, 9, 8, 1, 0]]  # two end together
    lesson.run.draw(Path("plot.png"))
    assert lesson.plt.gca().lines[1].get_xydata().tolist() == [[5, 2], [9, 4]]


def scripted(scores, **constants):
    """Train with evaluations that give these scores. Return the weights that each one saw."""
    lesson, seen = ready(PG, EVAL_EVERY=8, **TOY, **constants), []

    def evaluate(policy, seeds):
        seen.append(policy.get_weights()[0].tolist())
        return {"mean_return": [*scores, 0][len(seen) - 1], "std_return": 0}

    lesson.evaluate = evaluate
    lesson.main([])
    return seen[:-1]


def test_the_best_policy_is_kept_and_a_tie_goes_to_the_later():
    seen = scripted([5, 9, 9, 7], TOTAL_STEPS=32)
    assert seen[1] != seen[2] == saved_policy().get_weights()[0].tolist()
    Path("run/policy.keras").unlink()
    again = scripted([9, 8, 1], TOTAL_STEPS=48)  # the best, scored afresh, and two that are worse
    assert saved_policy().get_weights()[0].tolist() == seen[2] == again[0]


def test_an_old_score_does_not_outrank_new_ones_once_the_environment_pays_less():
    scripted([900], TOTAL_STEPS=8)
    seen = scripted([3, 5, 4], TOTAL_STEPS=24, STOP_AT_RETURN=100)
    assert (len(seen), saved_policy().get_weights()[0].tolist()) == (3, seen[1])


def test_stop_at_return():
    assert len(scripted([1, 2, 3, 4, 5], STOP_AT_RETURN=3)) == 3


def test_evaluation_is_off_the_clock_and_on_seeds_of_its_own(monkeypatch):
    lesson, real_clock, skipped, seeds = ready(PG, EVAL_EVERY=100, **TOY), time.perf_counter, [], []
    monkeypatch.setattr(time, "perf_counter", lambda: real_clock() + sum(skipped))

    def evaluate(policy, these):
        skipped.append(10_000)
        seeds.append(set(these))
        return {"mean_return": 0, "std_return": 0}

    lesson.evaluate = evaluate
    lesson.main([])
    assert 0 < table("evaluations")["seconds"][-1] < 10_000
    assert not seeds[0] & seeds[-1]
    assert min(lesson.run.new_seed() for _ in range(1_000)) > max(seeds[-1])


def test_resuming_refuses_changes_by_name_and_touches_nothing(capsys):
    train(PG, GAMMA=0.5, **TOY)
    before = contents()
    code, message = failure(capsys, PG, **toy("Constant", kind="discrete"))
    assert code == 2
    cure = shlex.split(message.split(" add ")[1].split("\n")[0])
    assert cure == ["--env-id", TOY["ENV_ID"], "--env-kwargs", "{}", "--gamma", "0.5"]
    for edit in ('"relu"', '"tanh"'), ("Dense(HIDDEN_UNITS", "Dense(7"):
        code, message = failure(capsys, PG, edit, GAMMA=0.5, **TOY)
        assert (code, "policy network differs" in message) == (2, True)
    code, message = failure(capsys, "dqn_cartpole", **TOY)
    assert (code, "another lesson" in message) == (2, True)
    assert contents() == before


def test_a_constant_that_an_older_run_lacks_is_no_difference():
    train(PG, **TOY)
    added = (
        "\nGAMMA: float",
        "\nNEW: int = 3  # new\nSIZES: tuple[int, ...] = (1, 2)\nGAMMA: float",
    )
    assert train(PG, added, TOTAL_STEPS=400, **TOY).run.step == 400


def test_damaged_folders_are_refused_and_left_alone(capsys):
    train(PG, RUN_DIR="whole", **TOY)
    for name in "checkpoint.npz", "settings.json":
        whole = Path("whole", name).read_bytes()
        for damage in None, b"", b"[]", whole[: len(whole) // 2]:
            shutil.rmtree("run", ignore_errors=True)
            shutil.copytree("whole", "run")
            Path("run", name).unlink()
            if damage is not None:
                Path("run", name).write_bytes(damage)
            before = contents()
            code, message = failure(capsys, PG, **TOY)
            assert (code, "Cannot use run" in message) == (2, True)
            assert contents() == before


def test_a_foreign_folder_or_a_file_is_refused(capsys):
    Path("run").mkdir()
    Path("run/reward.png").write_text("mine")
    for target in "run", "run/reward.png":
        assert failure(capsys, PG, RUN_DIR=target, **TOY)[0] == 2
    assert contents() == {"reward.png": b"mine"}


def idle(**constants):
    """Return a lesson whose training only counts episodes, and nudges a weight for each."""
    lesson = ready(PG, **TOY, **constants)

    def count(agent, run):
        while run.keep_going():
            run.step += 1
            agent.policy.weights[-1].assign_add([1.0, 1.0])
            run.record_episode(1.0, 1)

    lesson.train = count
    return lesson


@pytest.mark.parametrize("survived", range(11))
def test_a_crash_between_any_two_writes_loses_nothing(survived, monkeypatch):
    real, renames = os.replace, []

    def replace(partial, target):
        if len(renames) == survived:
            raise SystemExit("the power has gone")
        renames.append(target)
        return real(partial, target)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="power"):
        patch.setattr(os, "replace", replace)
        idle(TOTAL_STEPS=16).main([])
    idle(TOTAL_STEPS=16).main([])
    assert table("episodes")["step"].tolist() == list(range(1, 17))
    assert table("evaluations")["step"].tolist() == [16]
    assert saved_policy().get_weights()[-1].tolist() == [16, 16]


def test_a_file_that_is_open_elsewhere_gets_one_note_and_training_goes_on(monkeypatch, capsys):
    """Windows refuses to replace a file that, say, a spreadsheet has open."""
    lesson, real = idle(TOTAL_STEPS=5, CHECKPOINT_SECONDS=0), os.replace

    def replace(partial, target):
        if Path(target).name == "episodes.csv" and 0 < lesson.run.step < 4:
            raise PermissionError(13, "Access is denied")
        return real(partial, target)

    monkeypatch.setattr(os, "replace", replace)
    lesson.main([])
    assert capsys.readouterr().err.count("Cannot replace") == 1
    assert table("episodes")["step"].tolist() == [1, 2, 3, 4, 5]


def test_a_full_disk_keeps_the_last_checkpoint(monkeypatch, capsys):
    lesson, real = idle(CHECKPOINT_SECONDS=0), np.savez

    def savez(path, **arrays):
        real(path, **arrays)
        if lesson.run.step == 3:
            os.truncate(path, 100)
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr(np, "savez", savez)
        lesson.main([])
    assert "Cannot write" in capsys.readouterr().err
    assert train(PG, TOTAL_STEPS=1, **TOY).run.step == 2


def test_a_checkpoint_holds_only_the_filled_rows_of_a_buffer():
    train("dqn_cartpole", TOTAL_STEPS=1, BUFFER_SIZE=10**7, **TOY)
    assert Path("run/checkpoint.npz").stat().st_size < 100_000
    buffer = train("dqn_cartpole", TOTAL_STEPS=1, BUFFER_SIZE=10**7, **TOY).agent.buffer
    assert np.flatnonzero(buffer.columns[0][:1_000]).tolist() == list(range(128))


def test_a_burst_that_cannot_fit_is_refused_first(capsys, monkeypatch):
    monkeypatch.setattr(os, "sysconf", lambda name: 2**17, raising=False)  # 17 GB
    code, message = failure(capsys, "dqn_cartpole", BATCH_SIZE=10_000, UPDATES_PER_BURST=10_000)
    assert (code, "Lower --batch-size" in message, os.listdir()) == (2, True, [])


def test_a_format_1_folder_still_opens():
    shutil.copytree(TESTS / "format_1_run", "run")
    constants = json.loads(Path("run/settings.json").read_text())["constants"]
    before, weights = table("episodes"), saved_policy().get_weights()
    lesson = train("dqn_cartpole", **constants | {"RUN_DIR": "run"})
    assert int(lesson.agent.buffer.added) == lesson.run.step == 384
    assert int(lesson.agent.optimizer.iterations) == 192
    assert (saved_policy().get_weights()[0] == weights[0]).all()
    train("dqn_cartpole", **constants | {"RUN_DIR": "run", "TOTAL_STEPS": 600})
    after = table("episodes")["return"].tolist()
    assert after[: len(before["return"])] == before["return"].tolist() != after


def test_a_released_dqn_run_goes_on_as_it_began_by_the_command_that_began_it(capsys):
    shutil.copytree(TESTS / "format_1_run", "run")
    own = {"HIDDEN_UNITS": 8, "BUFFER_SIZE": 500, "BATCH_SIZE": 64, "EPSILON_DECAY_STEPS": 6_000}
    code, message = failure(capsys, "dqn_cartpole", LEARNING_RATE=0.05, **own)
    assert (code, "add --learning-rate 0.002\n" in message) == (2, True)
    for steps in 512, 640:
        lesson = train("dqn_cartpole", TOTAL_STEPS=steps, **own)
        assert (lesson.run.step, lesson.FINAL_EPSILON) == (steps, 0.02)
        assert float(lesson.agent.optimizer.learning_rate) == pytest.approx(0.002)


def test_a_resumed_dqn_run_takes_up_its_falling_learning_rate():
    schedule = {"LEARNING_RATE": 0.01, "FINAL_LEARNING_RATE": 0.002}
    for steps, rate in (256, 0.008), (512, 0.006):
        lesson = train(
            "dqn_cartpole", TOTAL_STEPS=steps, LEARNING_RATE_DECAY_STEPS=1_024, **schedule
        )
        assert float(lesson.agent.optimizer.learning_rate) == pytest.approx(rate)


def test_a_run_may_go_on_with_evaluations_at_other_steps():
    scripted([1], TOTAL_STEPS=8)
    train(PG, TOTAL_STEPS=40, EVAL_EVERY=16, **TOY)
    assert table("evaluations")["step"].tolist() == [8, 16, 32, 40]


@posix_only
def test_a_second_run_is_turned_away_until_the_first_is_killed(capsys):
    process = start(PG, **FOREVER, **TOY)
    try:
        wait_for_episodes(process)
        code, message = failure(capsys, PG, **TOY)
    finally:
        process.kill()  # most likely in mid-checkpoint, since it does little else
    assert (code, "another run is using it" in message) == (2, True)
    assert finish(process)[0] == -signal.SIGKILL
    steps = train(PG, TOTAL_STEPS=1, **TOY).run.step
    assert table("episodes")["step"].tolist() == list(range(1, steps + 1))
    assert steps >= 8


def test_no_screen_an_old_console_and_an_odd_folder_name():
    folder = "my runs/été [1] $x^$ 試験"
    console = {"PYTHONIOENCODING": "cp1252", "DISPLAY": "", "MPLBACKEND": ""}
    code, output = finish(start(PG, console, RUN_DIR=folder, **TOY))
    assert code == 0, output
    assert output.isascii()
    assert len([line for line in output.splitlines() if line and "%|" not in line]) == 2, output
    assert Path(folder, "reward.png").exists()
    assert train(PG, RUN_DIR=folder, TOTAL_STEPS=1, **TOY).run.step == 304
