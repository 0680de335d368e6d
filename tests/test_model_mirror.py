"""A mirror of the Hub whose API names a commit that it has no files for."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SERVED, GONE = "a" * 40, "b" * 40
FILES = ["config.json", "tokenizer.json"]
FIND = """
from burnish.model.source import ModelSource
source = ModelSource.find("me/model")
print(source.commit, *sorted(file.name for file in source.folder.iterdir()))
"""


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        if "/tree/" in self.path:
            body = [{"type": "file", "path": name, "size": 2, "oid": SERVED} for name in FILES]
        else:
            body = {"id": "me/model", "sha": GONE} if "/api/models/" in self.path else {}
        self.send_response(404 if GONE in self.path else 200)
        self.send_header("X-Repo-Commit", SERVED)
        self.send_header("ETag", hashlib.sha1(self.path.encode()).hexdigest())
        self.send_header("Content-Length", len(json.dumps(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(json.dumps(body).encode())

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def test_the_commit_is_that_of_the_files_and_is_found_again_offline(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path)}
        for offline in "01":
            variables = os.environ | hub | {"HF_HUB_OFFLINE": offline}
            found = subprocess.check_output([sys.executable, "-c", FIND], env=variables, text=True)
            assert found.split() == [SERVED, *FILES]
        server.shutdown()
