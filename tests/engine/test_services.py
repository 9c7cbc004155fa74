"""Classifiers behind a service: every query is counted, a failed call is tried again, and the generator works on."""

import json
import re
import sqlite3
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from urllib.request import urlopen

import numpy as np
import pytest
import requests
import torch
import toys
from conftest import ROOT, free_port, rows, toy_job, wait_for

from evoseed_ray import EvoSeedError, attack, load_classifier, load_generator, run
from evoseed_ray.core.references import parse_code
from evoseed_ray.execution.monitor import Monitor
from evoseed_ray.models import queries, user_code
from evoseed_ray.models.classifier import Classifier
from evoseed_ray.models.queries import Queries, ServiceDown

IMAGES = torch.rand(3, 1, 12, 12, generator=torch.Generator().manual_seed(0))
WEIGHT = toys.weak().weight.detach().double().numpy()
SMALL = {"eps": 0.3, "attacks": 6, "population": 8, "generations": 4, "precision": "float32", "progress": False}
CLIENT = """
import json
from urllib.request import urlopen

def build():
    return lambda images: json.load(urlopen("{url}", json.dumps(images.tolist()).encode(), timeout=30))
"""


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(queries, "BACKOFF_SECONDS", (0.001,) * 3)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def scores(images):
    """Each row is the same in any batch."""
    return (np.asarray(images, np.float64).reshape(len(images), 1, -1) * WEIGHT).sum(2)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, images = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        server.calls, server.images = server.calls + 1, server.images + len(images)
        status = server.status(server.calls)
        if status == "stall":
            server.closing.wait()
        elif status != "drop":
            time.sleep(server.delay)
            body = json.dumps(server.answer(images) if status == 200 else "no").encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Retry-After", server.retry_after)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        """The server is silent."""


@contextmanager
def service(status=lambda call: 200, answer=lambda images: scores(images).tolist(), delay=0.0, retry_after="0"):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(status=status, answer=answer, delay=delay, retry_after=retry_after, calls=0, images=0)
        server.url, server.closing = f"http://127.0.0.1:{server.server_port}/classify", threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()


def client(library, url, timeout=30):
    def classify(images):
        body = json.dumps(images.tolist()).encode()
        if library == "urllib":
            with urlopen(url, body, timeout=timeout) as response:
                return json.load(response)
        if library == "requests":
            response = requests.post(url, body, timeout=timeout)
        else:  # huggingface_hub brings httpx2, which has the interface and the errors of httpx
            response = import_module("httpx2").post(url, content=body, timeout=timeout, verify=False)
        response.raise_for_status()
        return response.json()

    if library == "httpx":
        pytest.importorskip("httpx2")
    return classify


def service_job(folder, server, **changes):
    (folder / "client.py").write_text(CLIENT.format(url=server.url))
    return toy_job(classifiers={"model": f"{folder}/client.py:build", "name": "api"}, generations=3) | changes


def counted(out):
    in_rows = rows(out).classifier_calls.sum() + sum(rows(out, "no_start").get("draws", []))
    return in_rows, json.loads((out / "run.json").read_text())["other_classifier_calls"]["api"]


@pytest.mark.parametrize("library", ["urllib", "requests", "httpx"])
class TestRetries:
    @pytest.mark.parametrize("failure", [500, 503, 429, "drop"])
    def test_a_passing_failure_is_tried_again_counted_and_said_once(self, library, failure, caplog):
        with service(lambda call: 200 if call % 3 == 0 else failure) as server:
            model = Queries(client(library, server.url), "api")
            assert model(IMAGES) == model(IMAGES) == scores(IMAGES).tolist()
        assert model.count.total == server.images == 18
        assert caplog.text.count("is tried again") == 1

    @pytest.mark.parametrize("status", [400, 401, 404])
    def test_a_refusal_is_not_tried_again_in_any_form(self, library, status):
        with service(lambda call: status) as server, pytest.raises(Exception, match=str(status)):
            load_classifier(client(library, server.url))(IMAGES)
        assert server.calls == 1

    def test_a_timeout_is_tried_again(self, library):
        with service(lambda call: "stall" if call == 1 else 200) as server:
            assert Queries(client(library, server.url, timeout=0.2), "api")(IMAGES) == scores(IMAGES).tolist()

    def test_a_refused_connection_is_tried_again_and_not_counted(self, library, caplog):
        model = Queries(client(library, f"http://127.0.0.1:{free_port()}/?key=SECRET"), "api")
        with pytest.raises(ServiceDown, match="refused"):
            model(IMAGES)
        assert model.count.total == 0 and "is tried again" in caplog.text and "SECRET" not in caplog.text


def test_a_bug_is_not_tried_again_and_a_new_try_gets_the_same_images():
    seen, errors = [], [ConnectionResetError(), KeyError("scores")]

    def classify(images):
        seen.append(float(images.mul_(255).max()))
        raise errors.pop(0)

    with pytest.raises(KeyError):
        Queries(classify, "api")(IMAGES)
    assert seen == [float((IMAGES * 255).max())] * 2


def test_retry_after_is_obeyed_and_a_slow_dead_service_is_left_alone(monkeypatch):
    class Clock:
        now, perf_counter, thread_time = 0.0, time.perf_counter, time.thread_time

        def monotonic(self):
            return self.now

        def sleep(self, seconds):
            self.now += seconds

    monkeypatch.setattr(queries, "time", clock := Clock())
    with service(lambda call: 429 if call == 1 else 200, retry_after="7") as server:
        Queries(client("urllib", server.url), "api")(IMAGES)
    assert clock.now == 7

    def stalled(images):
        clock.sleep(60)
        raise TimeoutError("timed out")

    model = Queries(stalled, "api")
    for _ in range(50):
        with pytest.raises(ServiceDown, match="timed out"):
            model(IMAGES)
    assert clock.now < 140


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 0.004])
def test_the_server_agrees_with_the_rows_and_the_stored_figure(tmp_path, delay, caplog):
    def sometimes_wrong(images):
        logits = scores(images)
        return np.where(np.asarray(images)[:, 0, 5, :1] > 0.45, logits[:, [1, 2, 0]], logits).tolist()

    with service(lambda call: 503 if call % 7 == 0 else 200, sometimes_wrong, delay) as server:
        for attacks in (8, 12, 12):
            job = service_job(tmp_path, server, attacks=attacks, max_draws=1, check_accuracy=False)
            run(job, tmp_path / "out")
            in_rows, other = counted(tmp_path / "out")
            assert in_rows + other == server.images and f"{other:,} for api" in caplog.text
    assert len(rows(tmp_path / "out", "no_start")) and not len(rows(tmp_path / "out", "errors"))


@pytest.mark.slow
@pytest.mark.parametrize("delay", [0, 0.004])
def test_an_outage_gives_errors_with_the_cause_and_a_resume_mends_them(tmp_path, delay, caplog):
    out = tmp_path / "out"
    with service(delay=delay) as server:
        job = service_job(tmp_path, server, attacks=12)
        run(job | {"attacks": 1}, out)
        caplog.clear()
        server.status = lambda call: 503 if "are to do" in caplog.text else 200
        with pytest.raises(EvoSeedError, match=r"11 attacks ended in an error.*keeps failing.*503"):
            run(job, out)
        assert len(rows(out)) == 1 and sum(counted(out)) == server.images
        server.status = lambda call: 200
        run(job, out)
        assert len(rows(out)) == 12 and sum(counted(out)) == server.images


def test_a_function_gets_no_half_precision_trial_and_attack_counts_the_rest():
    sizes = []

    def classify(images):
        sizes.append(len(images))
        return scores(images)

    found = attack(toys.bands(), classify, **SMALL)
    assert sum(result.classifier_calls for result in found) + found.other_classifier_calls == sum(sizes)
    assert found.other_classifier_calls <= 100
    model = load_classifier(classify, outputs="logits")
    model = Classifier(model.reader, replace(model.compute, dtype=torch.bfloat16))
    sizes.clear()
    assert torch.equal(model(IMAGES), model.fast(IMAGES)) and sizes == [3, 3]


def waiting(function=scores):
    return lambda images: (time.sleep(0.005), function(images))[1]


def in_background():
    return threading.current_thread() is not threading.main_thread()


def table(found):
    return [(one.success, one.classifier_calls, one.seed.tobytes(), one.scores.tobytes()) for one in found]


def test_the_generator_works_during_a_call_and_the_rows_are_the_same():
    classifying, generated, overlapped, batches = threading.Event(), threading.Event(), [], []

    class Watched(toys.Bands):
        def __call__(self, seeds, labels):
            if any(thread.name.endswith("(_run)") for thread in threading.enumerate()) and classifying.wait(20):
                generated.set()
            return super().__call__(seeds, labels)

    def classify(images):
        if in_background():
            classifying.set()
            overlapped.append(generated.wait(20))
        return scores(images)

    def local(images):
        batches.append(in_background())
        return scores(images)

    assert table(attack(Watched(), waiting(classify), **SMALL)) == table(attack(toys.bands(), local, **SMALL))
    assert overlapped and all(overlapped) and not any(batches)


def test_a_hang_beside_the_generator_shows_no_progress():
    hanging, released, monitor, seen = threading.Event(), threading.Event(), Monitor(), []

    def classify(images):
        if in_background():
            hanging.set()
            released.wait()
        return scores(images)

    def watch():
        try:
            hanging.wait(20)
            seen.append(wait_for(lambda: all(stands_still() for _ in range(3)), "the worker to stand still", 20))
        finally:
            released.set()

    def stands_still():
        time.sleep(0.05)
        return not monitor.heartbeat().progress

    threading.Thread(target=watch).start()
    assert len(attack(toys.bands(), waiting(classify), **SMALL)) == 6 and hanging.is_set() and seen


def test_a_function_that_is_tied_to_its_thread_still_works(caplog):
    cache = sqlite3.connect(":memory:")
    found = attack(toys.bands(), waiting(lambda images: (cache.execute("select 1"), scores(images))[1]), **SMALL)
    cache.close()
    assert table(found) == table(attack(toys.bands(), scores, **SMALL)) and not found.errors
    assert caplog.text.count("now waits for the classifier") == 1


@pytest.mark.parametrize(("body", "idle"), [("import json", True), ("import helper", False)])
def test_only_code_without_modules_of_its_own_gives_up_its_scope(tmp_path, body, idle):
    (tmp_path / "helper.py").write_text("")
    (tmp_path / "model.py").write_text(f"def late():\n    {body}\n")
    code, entered = user_code.load(parse_code("model.py:late", [tmp_path])), threading.Event()
    code.scope.stop_if_unneeded()

    def other():
        with user_code.ImportScope():
            entered.set()

    with code.scope:
        code.value()
        threading.Thread(target=other).start()
        assert entered.wait(20 if idle else 0.05) == idle
    assert entered.wait(20)


def recipe(name, folder, url="http://127.0.0.1:8000/classify"):
    """Saves a file of the manual. Only the service's port is changed."""
    text = re.search(rf"```\w+\n(# {name}\n.*?)```", (ROOT / "docs/services.md").read_text(), re.DOTALL)[1]
    (folder / name).write_text(text.replace("http://127.0.0.1:8000/classify", url))
    return folder / name


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # torch's newer ONNX exporter needs one more package
@pytest.mark.parametrize("name", ["onnx_file", "http_scores", "binary", "labels_only"])
def test_the_recipes_of_the_manual_fool_a_model(tmp_path, name):
    model = load_classifier("mini-standard", precision="float32")

    def answer(pixels):
        logits = model(torch.tensor(pixels) / 255)
        return {"scores": logits.tolist(), "labels": [model.class_names[at] for at in logits.argmax(1)]}

    if name == "onnx_file":
        pytest.importorskip("onnxruntime"), pytest.importorskip("onnx")
        example = torch.zeros(1, *load_generator("mini-vp").seed_shape)
        torch.onnx.export(model.reader.model, (example,), tmp_path / "model.onnx", dynamo=False)
    with service(answer=answer) as server:
        recipe("service.py" if name in ("http_scores", "labels_only") else f"{name}.py", tmp_path, server.url)
        job = recipe(f"{name}.yaml", tmp_path)
        run(job, tmp_path / "out", settings=["runtime.workers=0", "attacks=2", "precision=float32"])
    found = rows(tmp_path / "out")
    assert len(found) == 2 and found.success.any()
    if server.images:
        other = json.loads((tmp_path / "out/run.json").read_text())["other_classifier_calls"]
        assert found.classifier_calls.sum() + sum(other.values()) == server.images
