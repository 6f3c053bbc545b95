"""The Hub's own client, against a hub on loopback that stalls in the middle of a file."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.containers import write_gguf

COMMIT, FILE = "a" * 40, "sub/m-Q2_0.gguf"


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        whole = self.server.data
        listing = json.dumps({"id": "org/repo", "sha": COMMIT, "siblings": [{"rfilename": FILE}]}).encode()
        body = whole if self.path.endswith(FILE) else listing
        self.send_response(200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha256(whole).hexdigest())
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        if body is self.server.data and not self.server.mended.is_set():
            self.wfile.write(body[:1000])
            self.server.stalled.set()
            self.server.mended.wait()
        else:
            self.wfile.write(body)


@pytest.fixture
def hub(qwen, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.data = write_gguf(qwen, tmp_path / "m.gguf", "Q2_0").read_bytes()
        server.stalled, server.mended = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.mended.set()
        server.shutdown()


@pytest.mark.skipif(sys.platform == "win32", reason="Windows cannot send Ctrl-C to one process")
def test_ctrl_c_ends_a_download_and_the_next_one_is_whole(hub, tmp_path):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | {
        "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
        "HF_HOME": str(tmp_path / "home"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DOWNLOAD_TIMEOUT": "600",
        "HF_HUB_ETAG_TIMEOUT": "1500000000",  # as behind a mirror; it is more than a socket can wait
        "no_proxy": "*",
    }
    command = [sys.executable, "-m", "tritwise.cli", "inspect", "org/repo", "--json"]
    process = subprocess.Popen(command, env=environment, stderr=subprocess.PIPE)
    try:
        assert hub.stalled.wait(120)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=120)[1] and process.returncode == 130
    finally:
        process.kill()
    hub.mended.set()
    with open(json.loads(subprocess.check_output(command, env=environment))["path"], "rb") as file:
        assert file.read() == hub.data
