"""A mirror of the Hub whose API names a commit that it has no files for, or is down."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SERVED, GONE, NEWER = (letter * 40 for letter in "abc")
FILES = ["config.json", "tokenizer.json"]
FIND = """
import urllib.request
from huggingface_hub import constants
from burnish import InputError
from burnish.model.source import ModelSource

def find():
    try:
        source = ModelSource.find("me/model")
        print(source.commit, *sorted(file.name for file in source.folder.iterdir()))
    except InputError as error:
        print(error.cause.partition(":")[0])

for state in ("api-down", "up", "newer-and-api-down"):
    urllib.request.urlopen(f"{constants.ENDPOINT}/become/{state}")
    find()
constants.HF_HUB_OFFLINE = True
find()
"""


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/become/"):
            self.server.state = self.path
        is_down = "/api/" in self.path and "api-down" in self.server.state
        if "/tree/" in self.path and not is_down:
            body = [{"type": "file", "path": name, "size": 2, "oid": SERVED} for name in FILES]
        else:
            body = {"id": "me/model", "sha": GONE} if "/api/models/" in self.path else {}
        self.send_response(403 if is_down else 404 if GONE in self.path else 200)
        self.send_header("X-Repo-Commit", NEWER if "newer" in self.server.state else SERVED)
        self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
        self.send_header("Content-Length", len(json.dumps(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(json.dumps(body).encode())

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def test_the_commit_is_that_of_the_files_and_an_outage_leaves_it_whole(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        variables = os.environ | hub | {"HF_HUB_OFFLINE": "0"}
        found = subprocess.check_output([sys.executable, "-c", FIND], env=variables, text=True)
        server.shutdown()
    refused, *others = found.splitlines()
    assert "'me/model' is neither" in refused
    assert [line.split() for line in others] == [[SERVED, *FILES]] * 3
