"""Several Ray nodes on this machine, and things going wrong on them."""

import json
import os
import re
import shutil
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
from conftest import EVOSEED, TOYS, quiet_ray, rows, running, toy_job, wait_for
from file_server import file_server, stall

from evoseed_ray import EvoSeedError, run
from evoseed_ray.config.loader import load_job
from evoseed_ray.core.outcomes import Error
from evoseed_ray.core.specs import Attack
from evoseed_ray.execution import watchdog
from evoseed_ray.execution.backends import open_pool
from evoseed_ray.execution.messages import Task
from evoseed_ray.models import downloads, http_download

pytestmark = pytest.mark.ray

MODELS = """
import warnings
from pathlib import Path

class Spy(Slow):
    def __call__(self, seeds, labels):
        import ray
        if not (mark := Path(FOLDER, f"worker-{os.getpid()}")).exists():
            mark.write_text(ray.get_runtime_context().get_node_id() if ray.is_initialized() else "")
        return super().__call__(seeds, labels)

def spy():
    return Spy()

def downloading():
    from evoseed_ray.core.cache import cache_folder
    from evoseed_ray.models.downloads import download
    return Reader(float(download(Path(FOLDER, "url").read_text(), cache_folder() / "weakness").read_text()))

def hanging(problem):
    from evoseed_ray.search import Render
    warnings.warn("the same on every worker")
    if not Path(FOLDER, "slept").exists():
        Path(FOLDER, "slept").touch()
        warnings.warn("from a call that never returns")
        time.sleep(10_000)
    if not Path(FOLDER, "looped").exists():
        Path(FOLDER, "looped").touch()
        while True:
            pass
    yield Render(problem.rng.uniform(-1, 1, (2, problem.seed.size)))
"""
SEARCH = {"strategies": "randseed", "generations": 2}


@pytest.fixture(scope="module")
def _quiet(tmp_path_factory):
    def reload_settings():  # Ray reads its token and its mode of authentication only once
        from ray._raylet import AuthenticationTokenLoader, Config

        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()

    with pytest.MonkeyPatch.context() as patch:
        for key, value in (quiet_ray(tmp_path_factory.mktemp("home")) | {"RAY_AUTH_MODE": "token"}).items():
            patch.setenv(key, value)
        reload_settings()
        yield
    reload_settings()


@contextmanager
def head(cpus):
    from ray.cluster_utils import Cluster

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
    settings = {"num_cpus": cpus, "include_dashboard": False, "_system_config": quick}
    cluster = Cluster(initialize_head=True, head_node_args=settings)
    try:
        yield cluster
    finally:
        cluster.shutdown()


@pytest.fixture(scope="module")
def _cluster(_quiet):
    with head(cpus=0) as cluster:
        yield cluster


@pytest.fixture
def cluster(_cluster):
    """A head with no resources, as when the other nodes are scaled to zero."""
    yield _cluster
    for node in list(_cluster.worker_nodes):
        _cluster.remove_node(node)


@pytest.fixture
def models(tmp_path):
    (tmp_path / "mine.py").write_text(f"{TOYS.read_text()}\nFOLDER = {str(tmp_path)!r}\n{MODELS}")
    return tmp_path / "mine.py"


def on(cluster, **runtime):
    return {"address": cluster.address, "device": "cpu", "cpus_per_worker": 1} | runtime


def command(folder, job):
    (folder / "job.yaml").write_text(json.dumps(job))
    return [*EVOSEED, "run", folder / "job.yaml", "--out", folder / "run"]


def workers(folder):
    """Returns the node of each process that has run the spy."""
    return {int(path.name[7:]): path.read_text() for path in folder.glob("worker-*")}


def more_rows(out):
    count = len(rows(out))
    wait_for(lambda: len(rows(out)) > count, "more rows")


def assert_same_as_undisturbed(out, attacks):
    run(toy_job(attacks=attacks, **SEARCH), out.with_name("undisturbed"))
    found, wanted = rows(out), rows(out.with_name("undisturbed"))
    assert list(found.attack_id) == [f"{found.cell[0]}-{index:07d}" for index in range(attacks)]
    assert [seed.tobytes() for seed in found.start_seed] == [seed.tobytes() for seed in wanted.start_seed]
    assert rows(out, "errors").empty


def test_with_no_nodes_the_job_says_what_it_waits_for_and_gives_up(cluster, tmp_path, caplog):
    with pytest.raises(EvoSeedError, match="no worker came in 1 s"):
        run(toy_job(runtime=on(cluster, device="auto", wait=1)), tmp_path / "run")
    assert "Waiting for a worker with 1 CPU and 1 GPU" in caplog.text


def test_a_head_with_cpus_is_not_used_while_the_job_waits_for_a_gpu_node(_quiet, monkeypatch):
    from evoseed_ray.execution import ray_backend

    tests = str(TOYS.parent)

    class OnPretendGpu(ray_backend.Actor):
        def setup(self):
            import sys

            sys.path.append(tests)
            from pretend_cuda import pretend_cuda

            self.contexts = ExitStack()
            self.contexts.enter_context(pretend_cuda())
            return super().setup()

    def place(worker):
        import ray

        return ray.get_runtime_context().get_node_id(), worker.device.type

    monkeypatch.setattr(ray_backend, "Actor", OnPretendGpu)
    with (
        head(cpus=2) as cluster,
        open_pool(load_job("paper", [f"runtime.address={cluster.address}"]).runtime, []) as pool,
    ):
        steps = pool.run([Task("place", "group", place)])
        assert not any(next(steps).ended for _ in range(4))
        assert [slot.placed for slot in pool.slots] == [False]  # the request that an autoscaler answers
        node = cluster.add_node(num_cpus=1, num_gpus=1)
        assert [found for step in steps for _, found in step.ended] == [(node.node_id, "cuda")]


def test_the_attacks_of_a_killed_actor_and_of_a_killed_node_run_elsewhere(cluster, models, tmp_path):
    job = toy_job(generators=f"{models}:spy", attacks=20_000, runtime=on(cluster, in_flight=4), **SEARCH)
    out, log = tmp_path / "run", tmp_path / "log"
    with running(command(tmp_path, job), log) as driver:
        wait_for(lambda: "Results go to" in log.read_text(), "the driver")
        first, second = cluster.add_node(num_cpus=1), cluster.add_node(num_cpus=1)  # from zero
        wait_for(lambda: set(workers(tmp_path).values()) == {first.node_id, second.node_id}, "work on both nodes")
        more_rows(out)
        (victim,) = (pid for pid, node in workers(tmp_path).items() if node == second.node_id)
        os.kill(victim, signal.SIGKILL)
        cluster.remove_node(first, allow_graceful=False)
        # Attacks are handed out in order, so only those of the two lost workers can fill these gaps.
        handed_out = int(rows(out)["index"].max()) + 100
        wait_for(lambda: set(range(handed_out)) <= set(rows(out)["index"]), "the lost attacks")
        driver.terminate()
        assert driver.wait(60) == 130
    assert (len(workers(tmp_path)), "run the same command to go on" in log.read_text()) == (3, True)
    run(job | {"attacks": (attacks := int(rows(out)["index"].max()) + 1), "runtime": {"workers": 0}}, out)
    assert_same_as_undisturbed(out, attacks)


def test_after_the_driver_is_killed_two_drivers_at_once_lose_and_double_nothing(cluster, tmp_path):
    cluster.add_node(num_cpus=2)
    job = toy_job(generators=f"{TOYS}:slow", attacks=20_000, runtime=on(cluster, workers=1, in_flight=4), **SEARCH)
    line, out = command(tmp_path, job), tmp_path / "run"
    with running(line, tmp_path / "log") as driver:
        more_rows(out)
        driver.kill()
    kept = rows(out)
    line += ["--set", f"attacks={(attacks := int(kept['index'].max()) + 60)}"]
    with running(line, tmp_path / "one") as one, running(line, tmp_path / "other") as other:
        assert (one.wait(180), other.wait(180)) == (0, 0)
    assert set(kept.attack_id) < set(rows(out).attack_id)
    assert_same_as_undisturbed(out, attacks)


def test_an_attack_that_keeps_killing_workers_is_set_aside(cluster, tmp_path):
    cluster.add_node(num_cpus=2)
    run(toy_job(attacks=12, generations=1), tmp_path / "starts")
    (deadly,) = (row.index for row in rows(tmp_path / "starts").itertuples() if row.start_seed[0] > 1.3)
    with pytest.raises(EvoSeedError, match="4 workers died on it"):
        run(toy_job(strategies=f"{TOYS}:deadly", attacks=12, runtime=on(cluster, in_flight=3)), tmp_path / "run")
    assert (list(rows(tmp_path / "run", "errors")["index"]), len(rows(tmp_path / "run"))) == ([deadly], 11)


@pytest.mark.oldest_ray
def test_hung_actors_are_replaced_and_their_warnings_arrive_once(cluster, models, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "IDLE_SECONDS", 3)
    monkeypatch.setattr(watchdog, "BUSY_SECONDS", 6)
    monkeypatch.setattr(watchdog, "SLOW_FACTOR", 0)
    cluster.add_node(num_cpus=1)
    run(toy_job(strategies=f"{models}:hanging", runtime=on(cluster, workers=1)), tmp_path / "run")
    assert (len(rows(tmp_path / "run")), len(rows(tmp_path / "run", "errors"))) == (6, 0)
    sleeping, looping = (line for line in caplog.messages if "Lost a worker" in line and "mine.py, line" in line)
    assert ("no progress for 6 s" in sleeping, "no progress for 6 s" in looping) == (False, True)
    assert [caplog.text.count(text) for text in ("the same on every worker", "from a call that never")] == [1, 1]


def test_weights_are_fetched_once_and_a_late_node_that_cannot_store_them_is_left_out(
    cluster, models, tmp_path, monkeypatch, caplog
):
    def add_node(cache):
        with monkeypatch.context() as patch:
            patch.setenv("EVOSEED_CACHE", str(tmp_path / cache))
            patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "compiled"))
            return cluster.add_node(num_cpus=1)

    monkeypatch.setenv("EVOSEED_CACHE", str(tmp_path / "driver"))
    monkeypatch.setattr(downloads, "BACKOFF_SECONDS", (0.1, 0.1))
    monkeypatch.setattr(http_download, "TIMEOUT_SECONDS", 1)
    add_node("first")
    (tmp_path / "a-file").touch()
    job = toy_job(generators=f"{models}:spy", classifiers=f"{models}:downloading", attacks=20_000, **SEARCH)
    job = load_job(job | {"runtime": on(cluster, in_flight=2)})
    with file_server(w=[503, stall, b"2.2"]) as server, open_pool(job.runtime, job.references) as pool:
        (tmp_path / "url").write_text(f"{server.url}/w?token=SECRET")
        steps, ended = pool.run(Attack(job.cells[0], index) for index in range(job.attacks)), []

        def run_until(condition, what):
            wait_for(lambda: ended.extend(next(steps).ended) or condition(), what)

        run_until(lambda: ended, "a first result")
        second = add_node("second")
        add_node("a-file/cache")
        run_until(lambda: second.node_id in workers(tmp_path).values() and "goes on without" in caplog.text, "both")
        handed_out = set(range(max(attack.index for attack, _ in ended) + 10))
        run_until(lambda: handed_out <= {attack.index for attack, _ in ended}, "the attacks of the third node")
    assert not any(isinstance(outcome, Error) for _, outcome in ended)
    assert [(tmp_path / cache / "weakness").read_text() for cache in ("driver", "first", "second")] == ["2.2"] * 3
    assert (server.count("w"), "Downloading http" in caplog.text, "SECRET" in caplog.text) == (3, True, False)


@pytest.mark.oldest_ray
def test_a_worker_that_cannot_see_the_model_is_sent_its_code_and_the_listed_files(
    cluster, tmp_path, monkeypatch, caplog
):
    """/proc/self/cwd is another folder in each process, as a path on the driver's disk is on another machine."""
    cluster.add_node(num_cpus=1)
    monkeypatch.chdir(tmp_path)
    shutil.copy(TOYS, "beside.py")
    Path("gain.txt").write_text("2.2")
    Path("mine.py").write_text(
        "from pathlib import Path\nfrom beside import Reader\n"
        f"Path({str(tmp_path / 'where')!r}).write_text(__file__)\n"
        "def build(): return Reader(float(Path(__file__).with_name('gain.txt').read_text()))\n"
    )
    job = toy_job(classifiers="/proc/self/cwd/mine.py:build", runtime=on(cluster, workers=1))
    with pytest.raises(EvoSeedError, match=r"gain\.txt.*mine\.py, line 4.*runtime\.files"):
        run(job, "run")
    run(job, "run", settings=["runtime.files=/proc/self/cwd/gain.txt"])
    assert (len(rows("run")), "Lost a worker" in caplog.text) == (6, False)
    sent = re.findall(r"Sent to a worker, for \S+ (.*) \(", caplog.text)
    assert sent == ["beside.py, mine.py", "…/cwd/gain.txt", "beside.py, mine.py"]
    assert not Path(Path("where").read_text()).parents[3].exists()  # the worker's copy goes with it
