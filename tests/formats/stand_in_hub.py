"""A stand-in for the Hugging Face Hub on loopback: repositories, commits with large files, and downloads."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_stand_in"
USER = "someone"
COMMIT = "a" * 40


@dataclass
class Repository:
    private: bool
    files: dict[str, bytes] = field(default_factory=dict)

    def describe(self, name):
        tags = re.search(r"tags: \[(.*)\]", self.files.get("README.md", b"").decode())
        siblings = [{"rfilename": path} for path in self.files]
        described = {"id": name, "sha": COMMIT, "private": self.private, "siblings": siblings}
        return described | {"tags": tags[1].split(", ") if tags else []}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.large_files = {}  # by their SHA-256
        self.refuses_commits = False
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def route(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = self.path.partition("?")[0]
        if match := re.fullmatch(r"/storage/(\w+)", path):
            self.server.large_files[match[1]] = body
            return self.reply(200, {})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply(401, {"error": "Invalid credentials"})
        for pattern, action in (
            (r"/api/whoami-v2", lambda body: self.reply(200, {"name": USER})),
            (r"/api/validate-yaml", lambda body: self.reply(200, {})),
            (r"/api/repos/create", self.create),
            (r"/api/models/(.+)/preupload/main", self.choose_upload_modes),
            (r"/(.+)\.git/info/lfs/objects/batch", self.offer_storage),
            (r"/api/models/(.+)/commit/main", self.commit),
            (r"/api/models/(.+)/tree/\w+", self.list_files),
            (r"/api/models/([^/]+/[^/]+)(?:/revision/\w+)?", self.describe),
            (r"/(.+)/resolve/\w+/(.+)", self.download),
        ):
            if match := re.fullmatch(pattern, path):
                return action(body, *match.groups())
        return self.reply(404, {"error": f"no route {path}"})

    do_GET = do_HEAD = do_POST = do_PUT = route

    def reply(self, status, content, headers=None):
        if not isinstance(content, bytes):
            content = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def create(self, body):
        request = json.loads(body)
        name = f"{request['organization'] or USER}/{request['name']}"
        url = {"url": f"{self.server.url}/{name}"}
        if name in self.server.repositories:
            return self.reply(409, url | {"error": "You already created this model repo"})
        self.server.repositories[name] = Repository(request.get("private") or request.get("visibility") == "private")
        return self.reply(200, url)

    def choose_upload_modes(self, body, name):
        files = json.loads(body)["files"]
        for file in files:
            is_large = file["path"].endswith((".safetensors", ".gguf"))
            file.update(uploadMode="lfs" if is_large else "regular", shouldIgnore=False)
        self.reply(200, {"files": files})

    def offer_storage(self, body, name):
        objects = json.loads(body)["objects"]
        for entry in objects:
            entry["actions"] = {"upload": {"href": f"{self.server.url}/storage/{entry['oid']}"}}
        self.reply(200, {"transfer": "basic", "objects": objects})

    def commit(self, body, name):
        if self.server.refuses_commits:
            return self.reply(400, {"error": "Storage is full"})
        files = self.server.repositories[name].files
        for line in map(json.loads, body.splitlines()):
            value = line["value"]
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.large_files[value["oid"]]
        return self.reply(200, {"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})

    def describe(self, body, name):
        self.reply(200, self.server.repositories[name].describe(name))

    def list_files(self, body, name):
        entries = []
        for path, content in self.server.repositories[name].files.items():
            entries.append({"type": "file", "path": path, "size": len(content), "oid": _etag(content)})
        self.reply(200, entries)

    def download(self, body, name, path):
        content = self.server.repositories[name].files.get(path)
        if content is None:
            return self.reply(404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        return self.reply(200, content, {"ETag": _etag(content), "X-Repo-Commit": COMMIT})


def _etag(content):
    return hashlib.sha1(content).hexdigest()


def use_hub(monkeypatch, hub, home):
    """Point the client at `hub`, as HF_ENDPOINT would have when it was imported."""
    import huggingface_hub
    from huggingface_hub import constants

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
