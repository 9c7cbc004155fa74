"""Which files a worker is sent, and when its own copy counts as current. test_cluster.py has this through Ray."""

import os
import shutil
import tempfile
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir
from pathlib import Path

import pytest
from conftest import toy_job
from file_server import file_server, trickle
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from evoseed_ray import EvoSeedError
from evoseed_ray.config.loader import load_job
from evoseed_ray.core.references import parse_images
from evoseed_ray.execution import file_selection, file_transfer
from evoseed_ray.execution.file_server import CachePlace, FileInfo, FileServer
from evoseed_ray.execution.file_transfer import FileReceiver
from evoseed_ray.models.downloads import DownloadFailed, Source
from evoseed_ray.models.registry import parse_model

HERE = Path("/proc/self/cwd")  # one path that means another folder on each side, as it does on two machines
MODEL = {"model.py": "import net; load('mean.npy')", "net.py": "", "lib/__init__.py": "", "weights/last.pt": "new"}
PRIVATE = """credentials.json id_rsa prod.env .env data/patients.csv data/patients.pkl data/scans.npy .git/x.py
    old-run/run.json old-run/copy.py venv/pyvenv.cfg venv/lib/site.py env/conda-meta/x env/a.pth notes.txt"""


def write(folder, files):
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files.split(), "x")).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


class Machines:
    """A driver and a worker, each with a disk of its own."""

    def __init__(self, root):
        self.root, self.driver, self.worker = root, root / "driver", root / "worker"
        self.driver.mkdir()
        self.worker.mkdir()

    def receiver(self, server):
        def ask(method, *arguments):
            with chdir(self.driver):
                return method(server, *arguments)

        return FileReceiver(ask, Path(tempfile.mkdtemp(dir=self.root)) / "inbox")

    def copy(self, text, listed=(), role="classifier"):
        """Returns the folder in which the worker's copy is, or None if the worker uses its own files."""
        with chdir(self.driver):
            ref = parse_images(text, [HERE]) if role == "images" else parse_model(text, role, [HERE])
        with chdir(self.worker):
            copies = self.receiver(FileServer([ref], [HERE / name for name in listed])).receive()
        return copies[ref.path].parent if copies else None


@pytest.fixture
def machines(tmp_path):
    return Machines(tmp_path)


def test_only_code_weights_and_listed_files_are_sent_and_the_log_names_them(machines, caplog):
    wanted = MODEL | {"mean.npy": "m", "svm_model.joblib": "w", "classes.txt": "c", "conf/a.yaml": "a"}
    wanted |= {"saved/config.json": "{}", "saved/model.safetensors": "s"}
    write(write(write(machines.driver, wanted), PRIVATE), "conf/.token saved/secrets.json")
    assert contents(machines.copy("model.py:build", ["classes.txt", "conf"])) == wanted
    assert caplog.messages == [f"Sent to a worker, for model.py:build: {', '.join(sorted(wanted))} (0.0 MB)"]


def test_links_bring_only_weights_and_what_the_code_names(machines, tmp_path):
    outside = write(tmp_path / "outside", f"id_rsa best.pt other.pt helper.py settings.py {'a' * 64}")
    write(machines.driver, {"model.py": "from store import helper; load('store/best.pt')", "conf/a.txt": "x"})
    links = {"key.pt": "id_rsa", "last.pt": "best.pt", "blob.pt": "a" * 64, "store": ".", "data": ".", "gone.pt": "no"}
    for name, target in (links | {"conf/key": "id_rsa", "conf/all": ".", "circle": machines.driver}).items():
        (machines.driver / name).symlink_to(outside / target)
    sent = set(contents(machines.copy("model.py:build", ["conf"])))
    assert sent == {"model.py", "last.pt", "blob.pt", "store/best.pt", "store/helper.py", "conf/a.txt"}


def test_a_linked_image_is_sent_only_if_it_is_an_image_and_the_rest_is_counted(machines, tmp_path, caplog):
    Image.new("L", (2, 2)).save(write(tmp_path / "store", "id_rsa") / "1234", "PNG")
    write(machines.driver, "photos/labels.csv")
    for name, target in (("a.png", "1234"), ("key.png", "id_rsa")):
        (machines.driver / "photos" / name).symlink_to(tmp_path / "store" / target)
    assert [path.name for path in (machines.copy("photos", role="images") / "photos").iterdir()] == ["a.png"]
    assert "skipped 2 of the files in photos" in caplog.text


def test_of_a_large_store_of_checkpoints_only_the_named_one_is_sent(machines, monkeypatch):
    monkeypatch.setattr(file_selection, "MAX_UNNAMED_BYTES", 1)
    write(write(machines.driver, "epoch=1.ckpt epoch=2.ckpt epoch=3.ckpt"), {"model.py": "load('epoch=2.ckpt')"})
    assert set(contents(machines.copy("model.py:build"))) == {"model.py", "epoch=2.ckpt"}


@pytest.mark.parametrize(
    ("text", "role", "wanted", "others"),
    [
        ("photos", "images", "photos/cat/1.PNG photos/dog/2.jfif", "photos/patients.csv photos/.x.png beside.png"),
        (
            "hf:vit",
            "classifier",
            "vit/config.json vit/model.safetensors",
            "vit/.env vit/checkpoint-5/model.safetensors",
        ),
        ("diffusers:p", "generator", "p/model_index.json p/unet/model.bin", "p/token.json p/logs/config.json"),
        ("edm:net.pkl", "generator", "net.pkl", "other.pkl model.py"),
    ],
)
def test_each_kind_of_reference_brings_its_own_files_and_is_compared_by_them(machines, text, role, wanted, others):
    files = dict.fromkeys(wanted.split(), '{"unet": []}')
    write(write(machines.driver, others), files)
    assert contents(machines.copy(text, role=role)) == files
    write(machines.worker, files)
    assert machines.copy(text, role=role) is None
    write(machines.worker, {wanted.split()[-1]: '{"unet": {}}'})
    assert contents(machines.copy(text, role=role)) == files


NAMES = st.sampled_from(["net.py", "lib/a.py", "last.pt", "deep/er/w.safetensors"])
DISKS = st.dictionaries(NAMES, st.sampled_from(["", "old", "new", "longer"]))


@pytest.mark.slow
@given(driver=DISKS, changes=DISKS, removed=st.sets(NAMES, max_size=1))
def test_a_worker_always_ends_with_exactly_the_drivers_files(driver, changes, removed):
    driver |= {"model.py": ""}
    own = {name: text for name, text in (driver | changes).items() if name not in removed}
    with tempfile.TemporaryDirectory() as root:
        machines = Machines(Path(root))
        write(machines.driver, driver)
        for path in write(machines.worker, own).rglob("*"):
            os.utime(path, (0, 0))  # as in an image that is built reproducibly
        copy = machines.copy("model.py:build")
        assert (contents(copy or machines.worker), copy is None) == (driver, own == driver)


def test_code_in_rays_temporary_copy_of_the_working_directory_is_sent_like_any_other(machines):
    folder = ".cache/ray/session_1/runtime_resources/working_dir_files/_ray_pkg_1"
    write(write(machines.driver / folder, MODEL), PRIVATE)
    assert contents(machines.copy(f"{folder}/model.py:build")) == MODEL


def test_large_weights_travel_in_pieces_and_each_file_is_hashed_once(machines, monkeypatch):
    monkeypatch.setattr(file_transfer, "MESSAGE_BYTES", 100_000)
    write(machines.driver, "a.py b.py")
    (machines.driver / "w.pt").write_bytes(weights := os.urandom(5_000_001))
    shutil.copytree(machines.driver, machines.worker, dirs_exist_ok=True)
    (machines.worker / "w.pt").write_bytes(weights[::-1])
    hashed, digest = [], FileInfo.digest
    monkeypatch.setattr(FileInfo, "digest", lambda file: hashed.append(file) or digest(file))
    server = FileServer(parse_model(f"{name}.py:build", "classifier", [HERE]) for name in "ab")
    tracemalloc.start()
    with chdir(machines.worker):
        copies = [machines.receiver(server).receive() for _ in range(2)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert copies[1][HERE / "b.py"].with_name("w.pt").read_bytes() == weights
    assert (len(hashed), peak < 1_500_000) == (3 * 3, True)  # three files, on the driver and on two workers
    with chdir(machines.driver):  # a worker on the driver's own disk
        assert (machines.receiver(server).receive(), len(hashed)) == ({}, 3 * 3)


def test_a_file_that_changes_while_it_is_sent_is_refused(machines, monkeypatch):
    write(machines.driver, MODEL)
    read = FileServer.read
    monkeypatch.setattr(FileServer, "read", lambda *given: write(HERE, {"weights/last.pt": "newer"}) and read(*given))
    with pytest.raises(DownloadFailed, match=r"last\.pt changed while"):
        machines.copy("model.py:build")


def test_workers_that_ask_together_share_one_download_or_one_failure(tmp_path, monkeypatch):
    monkeypatch.setenv("EVOSEED_CACHE", str(tmp_path / "cache"))
    server = FileServer([])

    def attempt(path):
        receiver = FileReceiver(lambda method, *arguments: method(server, *arguments), tmp_path)
        try:
            return receiver.download(Source((f"{web.url}/w",)), path).read_bytes()
        except DownloadFailed:
            return None

    with file_server(w=[trickle(b"<html>", 0.3), b"weights"]) as web, ThreadPoolExecutor(4) as threads:
        paths = [tmp_path / "cache/edm/w.pkl"] * 4  # the driver's own cache, which must not deadlock
        assert (list(threads.map(attempt, paths)), web.count("w")) == ([None] * 4, 1)
        assert (list(threads.map(attempt, paths)), web.count("w")) == ([b"weights"] * 4, 2)


@pytest.mark.parametrize("variable", ["EVOSEED_CACHE", "TORCH_HOME"])
def test_a_place_in_a_workers_cache_is_the_same_place_in_the_drivers(variable, monkeypatch):
    monkeypatch.setenv(variable, "/worker")
    place = CachePlace.of(Path("/worker/hub/w.pt"))
    monkeypatch.setenv(variable, "/driver")
    assert place.path == Path("/driver/hub/w.pt")


def test_a_hub_model_is_copied_into_the_cache_of_a_worker_that_lacks_it(machines, monkeypatch):
    files = {"config.json": "{}", "model.safetensors": "w"}
    write(machines.driver / "commit", files)
    monkeypatch.setattr("evoseed_ray.execution.file_server.fetch_hub_folder", lambda _: HERE / "commit")
    monkeypatch.setenv("EVOSEED_CACHE", str(machines.worker))
    with chdir(machines.worker):
        folder = machines.receiver(FileServer([])).hub_folder("some/model")
    assert (folder.is_relative_to(machines.worker), files.items() <= contents(folder).items()) == (True, True)


def test_listed_files_start_from_the_job_file_and_must_exist(tmp_path):
    write(tmp_path, {"job.yaml": str(toy_job(runtime={"files": ["conf/*.json", "a[1].txt"]}))})
    with pytest.raises(EvoSeedError, match=r"runtime\.files: there is no file or folder conf/\*\.json"):
        load_job(tmp_path / "job.yaml")
    write(tmp_path, "conf/a.json conf/b.txt a[1].txt")
    assert load_job(tmp_path / "job.yaml").runtime.files == (tmp_path / "conf/a.json", tmp_path / "a[1].txt")
