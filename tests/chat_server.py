"""A chat endpoint on loopback, whose answers a test writes."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def completion(content, finish_reason="stop", usage=(10, 1), **message):
    choice = {"message": {"content": content, **message}, "finish_reason": finish_reason}
    counts = usage and {"prompt_tokens": usage[0], "completion_tokens": usage[1]}
    return 200, {"choices": [choice], "usage": counts}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.keys.add(self.headers["Authorization"])
        status, body = self.server.answer(request)
        with suppress(ConnectionError):  # a test has killed the client
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextmanager
def chat_server(answer):
    """`answer` takes a request, and gives a status and a body."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.answer, server.requests, server.keys = answer, [], set()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
