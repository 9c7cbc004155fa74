"""Downloads, from servers on loopback."""

import base64
import hashlib
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from conftest import free_port
from file_server import cut, file_server, respond, stall, trickle

from evoseed_ray.models import downloads, http_download
from evoseed_ray.models.downloads import DownloadFailed, download, download_reference
from evoseed_ray.models.model_files import model_files
from evoseed_ray.models.registry import parse_model

DRIVE = "https://drive.google.com/file/d/a-B_1/view"


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(downloads, "BACKOFF_SECONDS", (0.01, 0.02))
    monkeypatch.setattr(http_download, "TIMEOUT_SECONDS", 0.3)


def test_many_callers_download_once_and_it_is_announced(tmp_path, caplog):
    with file_server(w=[trickle(b"weights", 0.05)]) as server, ThreadPoolExecutor(4) as threads:
        paths = list(threads.map(download, [f"{server.url}/w"] * 4, [tmp_path / "w.pt"] * 4))
    assert [path.read_bytes() for path in paths] == [b"weights"] * 4
    assert (server.count("w"), caplog.messages) == (1, [f"Downloading {server.url}/w"])


@pytest.mark.parametrize("fault", [503, 429, cut, stall])
def test_a_failure_that_may_pass_is_tried_again(fault, tmp_path, caplog):
    with file_server(w=[fault, 503, b"weights"]) as server:
        assert download(f"{server.url}/w", tmp_path / "w.pt").read_bytes() == b"weights"
    assert [line.rpartition("; ")[2] for line in caplog.messages if "again" in line] == [
        "trying again in 0.01 s",
        "trying again in 0.02 s",
    ]


def test_a_slow_download_is_not_cut_off_and_reports_its_progress(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(http_download, "PROGRESS_SECONDS", 0.2)
    with file_server(w=[trickle(bytes(30), 0.6)]) as server:
        assert download(f"{server.url}/w", tmp_path / "w.pt").read_bytes() == bytes(30)
    assert (server.count("w"), "Downloaded 0.0 of 0.0 MB" in caplog.text) == (1, True)


@pytest.mark.parametrize(
    ("answer", "attempts", "cause"),
    [
        (404, 1, "404"),
        (403, 1, "403"),
        (b"<html>Sign in", 1, "web page"),
        (b"", 1, "empty"),
        (503, 3, "503"),
        (cut, 3, "4 bytes early"),
    ],
)
def test_a_failed_download_names_its_cause_and_the_place_and_keeps_nothing(answer, attempts, cause, tmp_path):
    with file_server(w=[answer]) as server, pytest.raises(DownloadFailed, match=f"/w .*{cause}.*put it at {tmp_path}"):
        download(f"{server.url}/w", tmp_path / "w.pt")
    assert server.count("w") == attempts
    assert [path.name for path in tmp_path.iterdir() if path.suffix != ".lock"] == []


def test_mirrors_are_tried_in_order_until_one_has_the_checksum(tmp_path):
    checksum = f"md5:{hashlib.md5(b'right').hexdigest()}"
    with file_server(down=[503], wrong=[b"wrong"], right=[b"right"], spare=[b"right"]) as server:
        first, *mirrors = (f"{server.url}/{name}" for name in ("down", "wrong", "right", "spare"))
        assert download(first, tmp_path / "a", mirrors=mirrors, checksum=checksum).read_bytes() == b"right"
        assert [request.name for request in server.requests] == ["down", "wrong", "right"]
        with pytest.raises(DownloadFailed, match=r"/down .*503.* or .*/wrong .*md5 checksum"):
            download(first, tmp_path / "b", mirrors=mirrors[:1], checksum=checksum)


@pytest.mark.parametrize(
    ("written", "meant"), [("me:SECRET", "me:SECRET"), ("me:SEC/R%40E T", "me:SEC/R@E T"), ("SECRET", "SECRET:")]
)
def test_credentials_reach_their_server_only(written, meant, tmp_path, caplog):
    with file_server(w=[b"weights"]) as other:
        with file_server(w=[lambda handler: respond(handler, 302, Location=f"{other.url}/w"), 500]) as server:
            url = server.url.replace("//", f"//{written}@") + "/w?signature=a SECRET"
            assert download(url, tmp_path / "a").read_bytes() == b"weights"
            with pytest.raises(DownloadFailed) as failure:
                download(url, tmp_path / "b")
        assert server.requests[0].headers["Authorization"] == f"Basic {base64.b64encode(meant.encode()).decode()}"
        assert (server.requests[0].path, other.requests[0].headers["Authorization"]) == (
            "/w?signature=a%20SECRET",
            None,
        )
    assert "SEC" not in caplog.text + "".join(traceback.format_exception(failure.value))


def test_a_stored_url_finds_its_file_in_the_cache_or_says_that_it_lost_its_secrets(tmp_path):
    with file_server(w=[b"weights", 403]) as server:
        given = parse_model(f"edm:{server.url}/w?token=SECRET", "generator", [])
        stored = replace(parse_model(given.text, "generator", []), url_digest=given.url_digest)
        assert download_reference(given, tmp_path, ".pkl") == download_reference(stored, tmp_path, ".pkl")
        with pytest.raises(DownloadFailed, match="a run folder does not keep"):
            download_reference(stored, tmp_path / "empty", ".pkl")
        with pytest.raises(DownloadFailed, match=r"put it at \S+$"):
            download_reference(given, tmp_path / "empty", ".pkl")


def test_drive_is_confirmed_timed_out_and_quoted_when_it_refuses(tmp_path, monkeypatch):
    with file_server(file=[stall, b"weights"]) as server:
        monkeypatch.setattr(http_download, "DRIVE", f"{server.url}/uc?id={{}}")
        form = (
            f'<form id="download-form" action="{server.url}/file"><input type="hidden" name="confirm" value="t"></form>'
        )
        server.scripts["uc"] = [form.encode()] * 2 + [b'<p class="uc-error-subcaption">Too many users</p>']
        assert download(DRIVE, tmp_path / "a").read_bytes() == b"weights"
        assert [request.path for request in server.requests] == ["/uc?id=a-B_1", "/file?confirm=t"] * 2
        with pytest.raises(DownloadFailed, match=f"{DRIVE} .*Too many users"):
            download(DRIVE, tmp_path / "b")


def test_a_cache_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DownloadFailed, match="set EVOSEED_CACHE"):
        download(f"http://127.0.0.1:{free_port()}/w", tmp_path / "file" / "w.pt")


def test_of_a_pipeline_only_its_settings_and_one_set_of_weights_are_taken():
    wanted = """model_index.json scheduler/scheduler_config.json text_encoder/pytorch_model.bin tokenizer/merges.txt
        unet/config.json unet/diffusion_pytorch_model-00001-of-00002.safetensors
        unet/diffusion_pytorch_model-00002-of-00002.safetensors unet/diffusion_pytorch_model.safetensors.index.json
        vae/diffusion_pytorch_model.fp16.safetensors""".split()  # noqa: SIM905
    others = """README.md credentials.json v1-5-pruned.safetensors training_args.bin unet/diffusion_pytorch_model.bin
        unet/diffusion_pytorch_model.fp16.safetensors text_encoder/model.fp16.safetensors text_encoder/model.onnx
        checkpoint-500/model.safetensors aws_config.json""".split()  # noqa: SIM905
    assert model_files(wanted + others, ["scheduler", "text_encoder", "tokenizer", "unet", "vae"]) == wanted


@pytest.mark.slow
def test_a_hub_model_is_fetched_and_then_found_without_the_network(monkeypatch):
    folder = downloads.hub_folder("google/ddpm-cifar10-32")
    assert {"model_index.json", "diffusion_pytorch_model.safetensors"} <= {path.name for path in folder.iterdir()}
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert downloads.hub_folder("google/ddpm-cifar10-32") == folder
    with pytest.raises(DownloadFailed, match="not in the cache"):
        downloads.hub_folder("nobody/nothing")
