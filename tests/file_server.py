"""A web server on loopback that can be told to fail."""

import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def file_server(**scripts):
    """Each path gives the answers of its script in turn, and repeats the last.

    An answer is a status, a body, or a function of the request handler. A path without a script gives 404.
    """
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.strip("/").partition("?")[0]
            script = scripts.get(name, [404])
            answer = script[min(server.count(name), len(script) - 1)]
            requests.append(SimpleNamespace(name=name, path=self.path, headers=self.headers))
            answer(self) if callable(answer) else respond(self, answer)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        http.closing = threading.Event()
        server = SimpleNamespace(url=f"http://127.0.0.1:{http.server_port}", requests=requests, scripts=scripts)
        server.count = lambda name: sum(request.name == name for request in requests)
        threading.Thread(target=http.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            http.closing.set()
            http.shutdown()


def respond(handler, answer, **headers):
    status, body = (answer, b"") if isinstance(answer, int) else (200, answer)
    handler.send_response(status)
    for key, value in ({"Content_Length": len(body)} | headers).items():
        handler.send_header(key.replace("_", "-"), str(value))
    handler.end_headers()
    handler.wfile.write(body)


def cut(handler):
    respond(handler, b"half", Content_Length=8)


def stall(handler):
    cut(handler)
    handler.server.closing.wait()


def trickle(body, seconds):
    def answer(handler):
        respond(handler, b"", Content_Length=len(body))
        for byte in body:
            time.sleep(seconds / len(body))
            handler.wfile.write(bytes([byte]))

    return answer
