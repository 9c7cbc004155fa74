"""Telling slow work from a hang, with real threads, sockets and child processes, and limits of under a second."""

import logging
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from conftest import free_port, toy_job
from file_server import file_server

from evoseed_ray import EvoSeedError, run
from evoseed_ray.execution import watchdog
from evoseed_ray.execution.address import wait_for_address
from evoseed_ray.execution.messages import Heartbeat, Setup, Task
from evoseed_ray.execution.monitor import Monitor
from evoseed_ray.execution.watchdog import Watchdog
from evoseed_ray.execution.worker import Worker
from evoseed_ray.models.classifier_loading import load_classifier

STEP, IDLE_STEPS, BUSY_STEPS = 0.06, 5, 10


def sleep(test):
    test.over.wait()


def deadlock(test):
    test.locked.acquire()


def stalled_socket(test):
    test.socket.recv(1)


def busy_loop(test):
    while not test.over.is_set():
        torch.nn.Identity()(torch.ones(1000).sum())


def polling_loop_with_a_log(test):
    with (test.folder / "debug.log").open("w", buffering=1) as file:
        while not test.over.wait(0.001):
            print(sum(range(50_000)), file=file)


def busy_child(test):
    with subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]) as child:
        test.over.wait()
        child.kill()


def idle_child(test):
    with subprocess.Popen(["sleep", "60"]) as child:
        test.over.wait()
        child.kill()


def own_download(test):
    with (test.folder / "weights.partial").open("wb", buffering=0) as file:
        while not test.over.wait(0.02):
            file.write(b"x")


def verdict(function, folder, monkeypatch):
    """Runs a task in a worker. Returns the number of heartbeats after which it counts as hung, and the reason."""
    monkeypatch.setattr(watchdog, "IDLE_SECONDS", IDLE_STEPS - 0.5)
    monkeypatch.setattr(watchdog, "BUSY_SECONDS", BUSY_STEPS - 0.5)
    monkeypatch.setattr(watchdog, "SLOW_FACTOR", 0)
    ours, theirs = socket.socketpair()
    test = SimpleNamespace(over=threading.Event(), locked=threading.Semaphore(0), socket=theirs, folder=folder)
    with ThreadPoolExecutor(1) as thread, ours, theirs:
        monitor, dog, quiet = thread.submit(Monitor).result(), Watchdog(None), 0
        thread.submit(Worker(Setup(), "cpu").advance, [Task("task", "group", lambda _: function(test))])
        try:
            for _ in range(2 * BUSY_STEPS):
                time.sleep(STEP)
                heartbeat = monitor.heartbeat()
                quiet = 0 if heartbeat.progress else quiet + 1
                if reason := dog.verdict(1, [heartbeat]):
                    return quiet, reason
            return None, None
        finally:
            test.over.set()
            test.locked.release()
            ours.send(b"x")


@pytest.mark.slow
@pytest.mark.parametrize("hang", [sleep, deadlock, stalled_socket, idle_child])
def test_a_worker_that_only_waits_is_hung_after_the_idle_limit(hang, tmp_path, monkeypatch):
    steps, reason = verdict(hang, tmp_path, monkeypatch)
    assert IDLE_STEPS <= steps < BUSY_STEPS
    assert "at test_hangs.py, line" in reason


@pytest.mark.slow
@pytest.mark.parametrize("work", [busy_loop, polling_loop_with_a_log, busy_child])
def test_a_worker_that_computes_has_until_the_busy_limit(work, tmp_path, monkeypatch):
    assert verdict(work, tmp_path, monkeypatch)[0] == BUSY_STEPS


@pytest.mark.slow
def test_a_download_that_the_users_code_makes_is_progress(tmp_path, monkeypatch):
    assert verdict(own_download, tmp_path, monkeypatch) == (None, None)


@pytest.mark.slow
def test_each_call_of_a_slow_model_is_progress():
    def slow(images):
        time.sleep(0.2)
        return images.flatten(1)[:, :3]

    classifier = load_classifier(slow, precision="float32", device="cpu")
    with ThreadPoolExecutor(1) as thread:
        monitor = thread.submit(Monitor).result()
        done = thread.submit(list, map(classifier, torch.rand(5, 1, 1, 4, 4)))
        progress = []
        while not done.done():
            time.sleep(0.02)
            progress.append(monitor.heartbeat().progress)
    assert (len(done.result()), sum(progress) >= 4, all(progress)) == (5, True, False)


def test_the_limits_follow_the_setting_the_start_and_the_slowest_step():
    def limit(dog, activity, starting=False):
        return next(n for n in range(1, 10**5) if dog.verdict(1, [Heartbeat(False, activity)], starting)) - 1

    assert [limit(Watchdog(None), activity) for activity in (False, True)] == [600, 3600]
    assert [limit(Watchdog(seconds), True) for seconds in (5, 5000)] == [5, 5000]
    assert [limit(Watchdog(5000), False), limit(Watchdog(5), True, starting=True)] == [5000, 3600]
    (slow := Watchdog(None)).verdict(3000, [Heartbeat(True, True)])
    assert limit(slow, True) == 30_000


@pytest.mark.slow
def test_in_process_a_timeout_is_said_to_have_no_effect(tmp_path, caplog):
    run(toy_job(attacks=1, generations=1, runtime={"workers": 0, "timeout": 5}), tmp_path / "run")
    assert any(r.levelno == logging.WARNING and "runtime.timeout has no effect" in r.message for r in caplog.records)


@pytest.mark.parametrize("form", ["127.0.0.1:{}", "ray://127.0.0.1:{}"])
def test_a_closed_a_silent_and_a_foreign_port_are_given_up(form):
    with socket.create_server(("127.0.0.1", 0)) as silent, file_server() as web:
        ports = {free_port(): "refused", silent.getsockname()[1]: "timed out", web.url.rpartition(":")[2]: "Ray head"}
        for port, cause in ports.items():
            with pytest.raises(EvoSeedError, match=rf"did not answer in 0\.05 s .*{cause}.*runtime\.wait"):
                wait_for_address(form.format(port), 0.05)


@pytest.mark.slow
def test_a_job_gives_up_on_its_address_after_the_wait(tmp_path):
    with pytest.raises(EvoSeedError, match=r"did not answer in 0\.2 s"):
        run(toy_job(runtime={"address": f"127.0.0.1:{free_port()}", "wait": 0.2}), tmp_path / "run")
