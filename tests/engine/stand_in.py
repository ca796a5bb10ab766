"""An executable that stands in for `vllm serve`. It stalls, dies and leaves children, and passes requests on.

Run as a script, it is that executable. `StandIn` writes a launcher for it, and shows tests what each launch was given.
"""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CRASH = """\
(APIServer pid=1) WARNING 01-31 09:00:00 [imports.py:9] ImportError: an optional kernel is missing
(EngineCore pid=2) ERROR 01-31 09:00:01 [core.py:70] Traceback (most recent call last):
(EngineCore pid=2) ERROR 01-31 09:00:01 [core.py:70]     raise ValueError(
(EngineCore pid=2) ERROR 01-31 09:00:01 [core.py:70] ValueError: Free memory on device is less than desired.
(APIServer pid=1) RuntimeError: Engine core initialization failed. See root cause above. Failed core proc(s): {}
"""


class StandIn:
    def __init__(self, folder, upstream=None):
        """Requests go on to the URL `upstream`, with the launch's number in the header X-Launch."""
        self.folder = folder
        self.executable = folder / "bin" / "vllm"
        self.executable.parent.mkdir(parents=True)
        self.executable.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "{folder}" "$@"\n')
        self.executable.chmod(0o755)
        self.configure(upstream=upstream)

    def configure(self, upstream=None, fault=None, only_with=""):
        """`fault` is "crash" or "stall", for the launches whose arguments contain `only_with`."""
        settings = {"upstream": upstream, "fault": fault, "only_with": only_with}
        (self.folder / "settings.json").write_text(json.dumps(settings))

    def launches(self):
        """For each launch so far: its `arguments`, its `environment`, and the `pids` of itself and its child."""
        path = self.folder / "launches.jsonl"
        return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    def survivors(self):
        import psutil

        alive = []
        for pid in (pid for launch in self.launches() for pid in launch["pids"]):
            try:
                if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                    alive.append(pid)
            except psutil.NoSuchProcess:
                pass
        return alive


class Server(ThreadingHTTPServer):
    request_queue_size = 4096


class Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/health":
            return self.reply(200, b"")
        key = f"Bearer {os.environ['VLLM_API_KEY']}"
        if self.path.startswith("/v1") and self.headers["Authorization"] != key:
            return self.reply(401, b"{}")
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)) or None
        headers = {"Content-Type": "application/json", "X-Launch": str(self.server.number)}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            response = opener.open(urllib.request.Request(self.server.upstream + self.path, body, headers))
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return self.reply(response.status, response.read())

    do_POST = do_GET

    def reply(self, status, content):
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


def serve(folder, arguments):
    settings = json.loads((folder / "settings.json").read_text())
    # Like vLLM's engine core, this child would hold the GPU, and does not watch its parent.
    child = subprocess.Popen(["sleep", "600"], preexec_fn=lambda: signal.signal(signal.SIGTERM, signal.SIG_IGN))
    launch = {"arguments": arguments, "environment": dict(os.environ), "pids": [os.getpid(), child.pid]}
    with (folder / "launches.jsonl").open("a") as file:
        file.write(json.dumps(launch) + "\n")
    print("INFO 01-31 09:00:00 [loader.py:1] Loading weights", flush=True)

    fault = settings["fault"] if settings["only_with"] in " ".join(arguments) else None
    if fault == "crash":
        sys.exit(CRASH)
    if fault == "stall":
        time.sleep(600)
    server = Server((arguments[arguments.index("--host") + 1], int(arguments[arguments.index("--port") + 1])), Relay)
    server.upstream = settings["upstream"]
    server.number = (folder / "launches.jsonl").read_text().splitlines().index(json.dumps(launch))
    signal.signal(signal.SIGUSR1, lambda *_: sys.exit(CRASH))  # for a test to have it fail while it serves
    server.serve_forever()


if __name__ == "__main__":
    serve(Path(sys.argv[1]), sys.argv[2:])
