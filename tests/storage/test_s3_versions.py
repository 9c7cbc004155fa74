"""A read from S3 gives one version of a file, although the driver replaces the file between the read's requests."""

import hashlib
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import pytest

from evoseed_ray import EvoSeedError
from evoseed_ray.storage.run_folder import RunFolder
from evoseed_ray.storage.schemas import ATTACKS


class Handler(BaseHTTPRequestHandler):
    """Answers HEAD and a ranged GET as S3 does, with the content that the server's `version` gives for each request."""

    def answer(self):
        self.server.requests += 1
        content = self.server.version(self.server.requests)
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        body = content[int(wanted[1]) : int(wanted[2]) + 1] if wanted else content
        if wanted and not body:
            return self.send_error(416)
        self.send_response(206 if wanted else 200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", f'"{hashlib.md5(content).hexdigest()}"')
        self.send_header("Last-Modified", "Mon, 04 Jan 2027 12:00:00 GMT")  # all versions are of the same second
        self.end_headers()
        if self.command == "GET":
            self.server.sent += len(body)
            self.wfile.write(body)

    do_GET = do_HEAD = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = server.sent = 0
        query = f"endpoint_override=127.0.0.1:{server.server_port}&scheme=http&region=us-east-1"
        server.folder = RunFolder(f"s3://key:secret@bucket/run?{query}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def block(folder, rows, mark):
    """Returns the bytes of a block of about 30 kB per row, in which every value shows `mark`."""
    row = {"attack_id": mark * 8, "generations": ord(mark)}
    row |= dict.fromkeys(["start_image", "image"], mark.encode() * 15_000)
    RunFolder(folder).write_block(ATTACKS, mark, [row | {"index": at} for at in range(rows)])
    return (folder / ATTACKS / mark).read_bytes()


def replaced_after_each_request(server, old, new, read):
    """Yields what `read` gives if the file is replaced after its first request, after its second, and so on."""
    for last in count(1):
        server.requests, server.version = 0, lambda request, last=last: old if request <= last else new
        yield read()
        if server.requests <= last:
            return


SIZES = pytest.mark.parametrize("rows", [50, 40, 10], ids=["grown", "same size", "shrunk"])


@SIZES
def test_a_file_is_one_version(server, rows):
    old, new = b"a" * 40 * 30_000, b"b" * rows * 30_000
    found = set(replaced_after_each_request(server, old, new, lambda: server.folder.read("run.json")))
    assert {(content[:1], len(content), content in (old, new)) for content in found} == {
        (b"a", len(old), True),
        (b"b", len(new), True),
    }


@SIZES
@pytest.mark.parametrize(
    "columns", [None, ["attack_id", "image"], ["attack_id", "start_image"], ["attack_id", "generations"]], ids=str
)
def test_a_block_is_one_version(server, tmp_path, rows, columns):
    old, new = block(tmp_path, 40, "a"), block(tmp_path, rows, "b")
    versions = [RunFolder(tmp_path).read_block(ATTACKS, mark, columns) for mark in "ab"]
    found = list(replaced_after_each_request(server, old, new, lambda: server.folder.read_block(ATTACKS, "x", columns)))
    assert {versions.index(table) if table in versions else "a mixture" for table in found} == {0, 1}


def test_a_block_that_grows_during_several_reads_is_not_called_damaged(server, tmp_path):
    versions = [block(tmp_path, rows, "a") for rows in range(1, 10)]
    server.version = lambda request: versions[min(request, len(versions) - 1)]
    assert server.folder.read_block(ATTACKS, "x")["index"].to_pylist() == list(range(9))


def test_a_damaged_block_is_still_called_damaged(server, tmp_path):
    server.version = lambda _: block(tmp_path, 4, "a")[:50_000]
    with pytest.raises(EvoSeedError, match="is damaged"):
        server.folder.read_block(ATTACKS, "x")


def test_the_small_columns_are_read_without_the_images(server, tmp_path):
    content = block(tmp_path, 50, "a")
    server.version = lambda _: content
    assert len(server.folder.read_block(ATTACKS, "x", ["attack_id", "generations"])) == 50
    assert server.sent < len(content) / 10
