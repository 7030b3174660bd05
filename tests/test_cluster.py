"""Lessons 9 to 11 with real worker processes: local ones, and Dask's on 127.0.0.1."""

import os
import shutil
import signal
import socket
import sys
import uuid
from concurrent.futures import BrokenExecutor
from pathlib import Path

import dask
import gymnasium as gym
import psutil
import pytest
import toy_envs  # noqa: F401 - registers the originals
from distributed import Client, Security
from support import (
    REMOTE,
    TESTS,
    all_gone,
    failure,
    finish,
    ready,
    spawned_by,
    start,
    table,
    toy,
    train,
    wait_until,
)

from benchmarks.loopback import Cluster

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
A2C, TRPO = "a2c_acrobot", "trpo_pendulum"
FOREVER = {"TOTAL_STEPS": 10**9, "EVAL_EVERY": 10**9}


@pytest.fixture(autouse=True)
def keep_the_registry():
    """A copy of toy_envs registers the same names, which other tests must not get."""
    before = dict(gym.registry)
    yield
    gym.registry.update(before)


def own_env(name, env="Witness", **options):
    """Return the constants for an environment in a module that only this folder has."""
    module = f"mine_{uuid.uuid4().hex}"
    shutil.copy(TESTS / "toy_envs.py", f"{module}_base.py")
    Path(f"{module}.py").write_text(f"import {module}_base\n")
    options = options or {"folder": os.getcwd()}
    return toy(env, name, **options) | {"ENV_ID": f"{module}:{env}-v0"}


def has_played(pid):
    return Path(f"played_{pid}").exists()


def is_free(cluster):
    with Client(cluster.address, set_as_default=False) as client:
        held = client.run(lambda dask_worker: len(dask_worker.state.tasks))
        tasks = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
    return tasks + sum(held.values()) == 0


def between_updates(lesson, script):
    """Take one step of a generator before each update, and end the run when it ends."""
    real = lesson.Run.keep_going
    lesson.Run.keep_going = lambda run: real(run) and next(script, "end") != "end"


@pytest.fixture
def tls(monkeypatch):
    """Set up mutual TLS through Dask's own configuration, for this process and its children."""
    security = Security.temporary()
    Path("certificate.pem").write_text(security.tls_ca_file)
    Path("key.pem").write_text(security.tls_client_key)
    certificate, key = os.path.abspath("certificate.pem"), os.path.abspath("key.pem")
    settings = {"REQUIRE_ENCRYPTION": "True", "TLS__CA_FILE": certificate}
    for role in "SCHEDULER", "WORKER", "CLIENT":
        settings |= {f"TLS__{role}__CERT": certificate, f"TLS__{role}__KEY": key}
    with monkeypatch.context() as patch:
        for name, value in settings.items():
            patch.setenv(f"DASK_DISTRIBUTED__COMM__{name}", value)
        dask.config.refresh()
        yield
    dask.config.refresh()


@pytest.mark.parametrize("name", REMOTE)
@pytest.mark.usefixtures("tls")
def test_workers_die_and_join_under_tls(name):
    def script():
        first, second = cluster.workers
        while not (has_played(first.pid) and has_played(second.pid)):
            yield
        Path(f"die_{first.pid}").touch()
        while first.poll() is None:
            yield
        newcomer = cluster.add_worker()
        while not has_played(newcomer.pid):
            yield

    with Cluster(2, "tls") as cluster:
        task = own_env(name)
        lesson = ready(name, SCHEDULER=cluster.address, **FOREVER, **task)
        between_updates(lesson, script())
        lesson.main([])
        wait_until(lambda: is_free(cluster))
    episodes = table("episodes")
    assert set(episodes["length"]) == {5}
    if name == TRPO:  # all of that cost only time, and the number of workers changes nothing
        train(TRPO, RUN_DIR="calm", N_WORKERS=3, TOTAL_STEPS=lesson.run.step, **task)
        assert table("episodes", "calm")["return"].tolist() == episodes["return"].tolist()


@pytest.mark.usefixtures("tls")
def test_a_client_without_a_certificate_is_turned_away(capsys):
    with Cluster(0, "tls") as cluster:
        assert is_free(cluster)  # so with a certificate, it does answer
        with dask.config.set({"distributed.comm.tls.client": {"cert": None, "key": None}}):
            code, message = failure(capsys, A2C, SCHEDULER=cluster.address, PATIENCE_SECONDS=1)
    assert (code, "certificates" in message) == (1, True)


def test_no_scheduler_and_no_workers_leave_a_checkpoint(capsys):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))  # ours, and it never listens
        address = f"tcp://127.0.0.1:{silent.getsockname()[1]}"
        code, message = failure(capsys, A2C, SCHEDULER=address, PATIENCE_SECONDS=1)
    assert (code, "Cannot reach the scheduler" in message) == (1, True)
    with Cluster(0) as cluster:
        code, message = failure(capsys, A2C, SCHEDULER=cluster.address, PATIENCE_SECONDS=2)
    assert (code, "No workers for 2 s" in message) == (1, True)
    assert train(A2C).run.step >= 300  # the folder goes on, without a cluster


def test_errors_edits_a_killed_lesson_and_a_lost_scheduler(capsys):
    with Cluster(1) as cluster:
        there = {"SCHEDULER": cluster.address, **FOREVER}
        task = own_env(A2C, "Faulty", fault="raise")
        with pytest.raises(ZeroDivisionError, match="own bug") as error:
            train(A2C, RUN_DIR="error", **there, **task)
        assert error.traceback[-1].name == "respond"

        (file,) = Path().glob("mine_*_base.py")  # the worker must not keep the old module
        file.write_text(file.read_text().replace("own bug", "edited bug"))
        with pytest.raises(ZeroDivisionError, match="edited bug"):
            train(A2C, RUN_DIR="error", **there, **task)

        task = own_env(A2C)
        process = start(A2C, **there, **task)
        try:
            wait_until(lambda: has_played(cluster.workers[0].pid))
            assert not is_free(cluster)
        finally:
            process.kill()
        finish(process)
        wait_until(lambda: is_free(cluster))

        def script():
            yield
            cluster.scheduler.kill()
            while True:
                yield

        lesson = ready(A2C, PATIENCE_SECONDS=3, **there, **task)
        between_updates(lesson, script())
        with pytest.raises(SystemExit) as stop:
            lesson.main([])
    assert (stop.value.code, "Cannot reach" in capsys.readouterr().err) == (1, True)
    assert len(table("episodes")["step"]) > 0


def test_a_missing_dask_prints_its_install_command(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    code, message = failure(capsys, TRPO, SCHEDULER="tcp://127.0.0.1:8786")
    assert (code, "pip install distributed" in message) == (2, True)


@pytest.mark.parametrize(("name", "number"), [(A2C, signal.SIGKILL), (TRPO, signal.SIGINT)])
def test_local_workers_open_no_port_are_replaced_and_end_with_the_lesson(name, number):
    process = start(name, **FOREVER, **own_env(name))

    def players():
        playing = [child for child in spawned_by(process.pid) if has_played(child.pid)]
        return playing if len(playing) == 2 else []

    try:
        victim, other = wait_until(players)
        assert not any(p.net_connections() for p in (psutil.Process(process.pid), victim, other))
        Path(f"die_{victim.pid}").touch()
        wait_until(lambda: all_gone([victim]))
        crew = wait_until(players)
        for each in [*crew, process] if number == signal.SIGINT else [process]:
            each.send_signal(number)  # Ctrl-C goes to all of them
        code, output = finish(process)
    finally:
        process.kill()
    wait_until(lambda: all_gone(crew))
    assert (code, "Traceback" in output) == (130 if number == signal.SIGINT else -9, False), output


def test_workers_that_always_die_are_no_hang(capsys):
    lesson = ready(A2C)

    def crash(*job):
        raise BrokenExecutor

    lesson.Player.play = crash
    with pytest.raises(SystemExit, match="1"):
        lesson.main([])
    assert "keep dying" in capsys.readouterr().err
