"""Run folders on a real S3 server on loopback."""

import json
import random
import re
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from socket import create_server
from urllib.parse import quote

import pandas as pd
import pytest
from conftest import TOYS, free_port, program, running, toy_job, wait_for
from pyarrow import fs

from evoseed_ray import EvoSeedError, load_results, run
from evoseed_ray.storage import files, writer
from evoseed_ray.storage.files import Folder
from evoseed_ray.storage.run_folder import RunFolder

pytestmark = pytest.mark.slow
OUT = "s3://bucket/runs/one"
KEY, SECRET = "KEYOFTHETEST", "hunter2/SECRET+part"


def port_pair():
    """SeaweedFS also takes the port that is 10,000 higher."""
    while True:
        port = random.SystemRandom().randrange(12_000, 22_000)
        with suppress(OSError), create_server(("127.0.0.1", port)), create_server(("127.0.0.1", port + 10_000)):
            return port


def use_s3(patch, port, key=KEY, secret=SECRET):
    settings = {"ACCESS_KEY_ID": key, "SECRET_ACCESS_KEY": secret, "DEFAULT_REGION": "us-east-1", "REGION": "us-east-1"}
    for name, value in (settings | {"ENDPOINT_URL": f"http://127.0.0.1:{port}"}).items():
        patch.setenv(f"AWS_{name}", value)


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    """The port of a SeaweedFS that has the bucket `bucket`."""
    folder, port = tmp_path_factory.mktemp("seaweed"), port_pair()
    user = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "keys.json").write_text(json.dumps({"identities": [user]}))
    options = ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={folder}"]
    options += ["-master.volumeSizeLimitMB=16", "-master.telemetry=false"]
    options += [f"-{part}.port={port_pair()}" for part in ("master", "volume", "filer")]
    options += ["-s3", f"-s3.port={port}", "-s3.port.iceberg=0", f"-s3.config={folder}/keys.json"]

    def ready():
        try:
            s3 = fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{port}", allow_bucket_creation=True)
            s3.create_dir("bucket")
            RunFolder("s3://bucket").write("hello", b"there")
        except OSError, EvoSeedError:
            return False
        return True

    with (
        pytest.MonkeyPatch.context() as patch,
        running([program("weed"), "server", *options], folder / "log", cwd=folder) as server,
    ):
        try:
            use_s3(patch, port)
            wait_for(ready, "the S3 server", 60)
            yield port
        finally:
            server.kill()


def objects(port, prefix):
    """Returns the content of every object below a prefix, by its key."""
    s3 = fs.S3FileSystem(access_key=KEY, secret_key=SECRET, endpoint_override=f"http://127.0.0.1:{port}")
    entries = s3.get_file_info(fs.FileSelector(f"bucket/{prefix}", recursive=True))
    return {entry.path: s3.open_input_file(entry.path).read() for entry in entries if entry.is_file}


def commands(out):
    names = (["status"], ["score", "--workers=0"], ["report"], ["verify", "--workers=0"], ["export"], ["compare", out])
    return [[*name, out] for name in names]


def test_every_command_works_on_s3_and_an_outage_loses_nothing_stored(port, monkeypatch, evoseed):
    job = toy_job(eps=0.8, score={"judge": f"{TOYS}:judge"})
    assert run(job, OUT).total("stored") == 6
    assert run(job | {"attacks": 60}, OUT).total("stored") == 60
    for command in commands(OUT):
        code, _, errors = evoseed(*command)
        assert code == 0, errors
    assert b"toys.py:judge" in RunFolder(OUT).read("report.html")
    assert len(pd.read_parquet(f"{OUT}/attacks")) == load_results(OUT).judge_agrees.count() == 60

    add = RunFolder.add

    def cut_off(self, *arguments):
        with monkeypatch.context() as patch:
            use_s3(patch, free_port())
            add(RunFolder(OUT), *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "add", cut_off)
        patch.setattr(writer, "RETRY_AFTER", ())
        with pytest.raises(EvoSeedError, match=f"cannot read {OUT}/attacks/.*NETWORK_CONNECTION"):
            run(job | {"attacks": 70}, OUT)
    assert len(load_results(OUT)) == 60
    assert run(job | {"attacks": 70}, OUT).total("stored") == 70


def uri(port, prefix, secret=SECRET):
    query = f"endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
    return f"s3://{KEY}:{quote(secret, safe='')}@bucket/{prefix}?{query}"


def assert_no_secret(text):
    assert not re.search(f"{KEY}|hunter2|SECRET(?!_)|endpoint_override", text), text[:2000]


def test_the_secrets_of_a_uri_open_the_folder_and_reach_no_message_or_file(port, tmp_path, monkeypatch, evoseed):
    use_s3(monkeypatch, port, "nobody", "wrong")  # a command that lost the URI's credentials would now fail
    monkeypatch.setenv("EVOSEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    Path("job.yaml").write_text(json.dumps(toy_job(eps=0.8, score={"judge": f"{TOYS}:judge"})))
    out, said = uri(port, "private"), ""
    for command in (["run", "job.yaml", "--out", out], *commands(out)):
        code, output, errors = evoseed(*command)
        assert code == 0, errors
        said += output + errors
    assert "s3://bucket/private" in said
    assert_no_secret(said)
    stored = objects(port, "private")
    assert {"bucket/private/run.json", "bucket/private/report.html"} < stored.keys()
    stored |= {str(path): path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for name, content in stored.items():
        assert_no_secret(name + content.decode("latin-1"))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda port: uri(port, "refused", "hunter2-is-wrong"),
        lambda port: uri(port, "nothing-here"),
        lambda port: uri(port, "x") + "&misspelt=SECRET",
        lambda port: uri(port, "x").replace(quote(SECRET, safe=""), SECRET),
    ],
    ids=["wrong secret", "no run", "unknown option", "secret not escaped"],
)
def test_an_error_does_not_show_the_secrets_of_a_uri(port, spoil, evoseed):
    code, output, errors = evoseed("status", spoil(port))
    assert code == 1
    assert "s3://bucket/" in errors
    assert_no_secret(output + errors)
    with pytest.raises(EvoSeedError) as error:
        load_results(spoil(port))
    assert_no_secret("".join(traceback.format_exception(error.value)))


@pytest.mark.parametrize("name", ["notes.txt", "attacks/mine.parquet", "_SUCCESS", "deep/down/.hidden"])
def test_a_prefix_that_holds_something_else_is_refused_and_left_as_it_was(port, name):
    prefix = f"taken-{len(name)}"
    Folder(f"s3://bucket/{prefix}").write(name, b"mine")
    with pytest.raises(EvoSeedError, match=name.partition("/")[0]):
        run(toy_job(), f"s3://bucket/{prefix}")
    assert objects(port, prefix) == {f"bucket/{prefix}/{name}": b"mine"}


def test_a_prefix_is_empty_although_other_keys_begin_with_its_name(port):
    Folder("s3://bucket/near").write("run-2/notes.txt", b"mine")
    assert run(toy_job(attacks=1), "s3://bucket/near/run").total("stored") == 1


def test_the_lock_lets_one_writer_through_at_a_time(port):
    def count(_):
        folder = Folder("s3://bucket/counted")
        with folder.locked():
            before = int(folder.read("count") or 0)
            time.sleep(0.02)  # without the lock, another writer would now read the same number
            folder.write("count", b"%d" % (before + 1))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(count, range(12)))
    assert objects(port, "counted") == {"bucket/counted/count": b"12"}


def test_the_lock_of_a_killed_process_is_respected_until_it_is_stale(port, monkeypatch):
    monkeypatch.setattr(files, "STALE_LOCK_SECONDS", 1)
    folder, started = Folder("s3://bucket/abandoned"), time.monotonic()
    abandoned = folder.locked()
    abandoned.__enter__()
    with folder.locked():
        assert time.monotonic() - started > 1
    assert objects(port, "abandoned") == {}
