"""A real llama.cpp, as .ci/run installs it, or from the PATH."""

import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2

INSTALLED = Path(__file__).parent.parent / "build/llama.cpp/bin"
SERVER = shutil.which("llama-server", path=f"{INSTALLED}{os.pathsep}{os.environ['PATH']}")
# Keys and values stay in float32, so that only the order of sums differs from transformers.
EXACT = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"]


class Llama:
    def __init__(self, client):
        self.client = client

    def post(self, route, **body):
        response = self.client.post(route, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def tokenize(self, text, **options):
        return self.post("/tokenize", content=text, **options)["tokens"]

    def greedy(self, ids, most, barred=()):
        """The tokens that follow, and the log-probability that each had before any was barred."""
        options = {"temperature": 0, "n_probs": 40, "logit_bias": [[one, False] for one in barred]}
        reply = self.post("/completion", prompt=list(ids), n_predict=most, **options)
        drawn = reply["completion_probabilities"]
        return [one["id"] for one in drawn], [one["logprob"] for one in drawn]


@contextmanager
def serving(model, *options):
    """On a Unix socket, whose path must be short."""
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        socket = f"{folder}/llama.sock"
        command = [SERVER, "--model", model, "--host", socket, "--threads", "1", "--parallel", "1"]
        command += ["--threads-http", "2", "--no-warmup", "--offline", "--fit", "off", *EXACT]
        server = subprocess.Popen([*command, *options], stdout=log, stderr=log)
        transport = httpx2.HTTPTransport(uds=socket)
        try:
            with httpx2.Client(
                transport=transport, base_url="http://localhost", timeout=120
            ) as client:
                deadline = time.monotonic() + 120
                while not _is_ready(client):
                    is_starting = server.poll() is None and time.monotonic() < deadline
                    assert is_starting, Path(log.name).read_text(errors="replace")[-3000:]
                    time.sleep(0.02)
                yield Llama(client)
        finally:
            server.kill()
            server.wait()


def _is_ready(client):
    with suppress(httpx2.TransportError):
        return client.get("/health").status_code == 200
    return False
