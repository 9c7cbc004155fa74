"""The pool's decisions, with workers that answer at once. test_cluster.py has the pool with real workers."""

import logging
from collections import Counter
from concurrent.futures import Future

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoseed_ray import EvoSeedError
from evoseed_ray.config.runtime import Runtime
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.references import BUILT_IN, Reference
from evoseed_ray.core.specs import Attack, Cell, ModelSpec, StrategySpec
from evoseed_ray.execution import pool
from evoseed_ray.execution.backlog import group_of
from evoseed_ray.execution.messages import FetchFailed, Heartbeat, Notice, Ready, Task, Update
from evoseed_ray.execution.pool import Pool

WARNING = Notice(logging.WARNING, "the same on every worker")


@pytest.fixture(autouse=True, scope="module")
def _quick_polls():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "POLL_SECONDS", 0.001)
        yield


def grid(pairs, attacks):
    def model(name):
        return ModelSpec(name, Reference(name, BUILT_IN))

    strategy = StrategySpec("evoseed", Reference("evoseed", BUILT_IN))
    cells = [Cell(model("g"), model(f"c{n}"), strategy, 0.1) for n in range(pairs)]
    return [Attack(cell, index) for cell in cells for index in range(attacks)]


class Worker:
    """Ends one item per call, unless the cluster's `fault` function says "dies", "hangs" or "no file"."""

    def __init__(self, cluster):
        self.cluster, self.held, self.models, self.calls = cluster, [], [], 0

    def setup(self):
        future = Future()
        if self.cluster.alive.index(self) < self.cluster.nodes:
            future.set_result(Ready("test"))
        return future

    def advance(self, items, known):
        self.held += items
        (group,) = {group_of(item) for item in self.held}
        self.models += [group] * (group not in self.models[-1:])
        future, self.calls = Future(), self.calls + 1
        match self.cluster.fault(self):
            case "dies":
                future.set_exception(RuntimeError("gone"))
            case "no file":
                future.set_result(FetchFailed(Error("could not download it")))
            case None:
                future.set_result(Update([(self.held.pop(0).id, "done")], notices=(WARNING,)))
        return future

    def take_heartbeats(self):
        return [Heartbeat(False, True, "model.py, line 7", (WARNING,))] if self.calls else []

    def stop(self):
        self.cluster.alive.remove(self)


class Cluster:
    on_gpu, needs = True, "1 GPU"

    def __init__(self, nodes, fault=lambda worker: None, elastic=False):
        self.nodes, self.fault, self.elastic, self.alive, self.started = nodes, fault, elastic, [], []

    def capacity(self):
        return self.nodes

    def start(self):
        self.alive.append(worker := Worker(self))
        self.started.append(worker)
        return worker


def ended(cluster, items, wait=5):
    return [pair for step in Pool(cluster, Runtime(wait=wait, timeout=0.003)).run(items) for pair in step.ended]


@given(
    nodes=st.integers(1, 5),
    pairs=st.integers(1, 4),
    attacks=st.integers(1, 30),
    faults=st.dictionaries(st.integers(0, 60), st.sampled_from(["dies", "hangs"])),
    without_files=st.sets(st.integers(0, 60), max_size=2),
)
def test_every_attack_ends_exactly_once_whatever_befalls_the_workers(nodes, pairs, attacks, faults, without_files):
    calls, faults = iter(range(10**6)), faults | dict.fromkeys(without_files, "no file")
    found = ended(Cluster(nodes, lambda _: faults.get(next(calls))), items := grid(pairs, attacks))
    assert Counter(attack.id for attack, _ in found) == Counter(attack.id for attack in items)


@pytest.mark.parametrize(("fault", "cause"), [("dies", "RuntimeError: gone"), ("hangs", "at model.py, line 7")])
def test_only_the_attack_that_stops_workers_is_set_aside(fault, cause):
    found = ended(Cluster(2, lambda worker: fault if any(a.index == 5 for a in worker.held) else None), grid(1, 40))
    ((attack, error),) = ((attack, outcome) for attack, outcome in found if isinstance(outcome, Error))
    assert (attack.index, len(found), cause in error.error) == (5, 40, True)


@pytest.mark.parametrize("items", [grid(1, 40), [Task(str(n), "judge", print) for n in range(40)]])
def test_workers_that_cannot_get_a_file_cost_only_themselves(items, caplog):
    cluster = Cluster(6, lambda worker: None if worker is cluster.started[0] else "no file")
    assert [outcome for _, outcome in ended(cluster, items)] == ["done"] * 40
    assert (len(cluster.started), len(cluster.alive)) == (6, 1)  # they are not replaced at once
    assert "the job goes on without it: could not download it" in caplog.text


def test_a_file_that_no_worker_can_get_ends_the_task_or_the_job():
    ((_, outcome),) = ended(cluster := Cluster(1, lambda _: "no file"), [Task("check", "pair", print)])
    assert (outcome.error, len(cluster.started)) == ("could not download it", 1)
    with pytest.raises(EvoSeedError, match="could not download it"):
        ended(Cluster(2, lambda _: "no file"), grid(1, 40))


def test_a_notice_of_many_workers_is_logged_once(caplog):
    ended(Cluster(4), grid(1, 40))
    assert [record.levelno for record in caplog.records if record.message == WARNING.text] == [logging.WARNING]


def test_workers_seldom_swap_models_and_all_stay_busy():
    ended(cluster := Cluster(6), grid(8, 300))
    assert sum(len(worker.models) for worker in cluster.started) <= 8 + 3 * 6
    calls = [worker.calls for worker in cluster.started]
    assert max(calls) - min(calls) <= 8


def test_an_empty_cluster_is_asked_for_workers_aloud_until_the_deadline(caplog):
    with pytest.raises(EvoSeedError, match=r"no worker came in 0\.2 s; each needs 1 GPU.*runtime\.device=cpu"):
        ended(cluster := Cluster(0, elastic=True), grid(1, 100), wait=0.2)
    assert len(cluster.started) == 4
    assert "Waiting for a worker with 1 GPU" in caplog.text


def test_idle_workers_and_unmet_requests_are_given_up_at_the_tail(monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", -1)
    cluster = Cluster(3, elastic=True)
    sizes = [len(cluster.alive) for _ in Pool(cluster, Runtime()).run(grid(1, 100))]
    assert (sizes[0], sizes[-1]) == (7, 1)
