"""A Hugging Face Hub on loopback, with the routes that uploading and downloading a model use."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants
from huggingface_hub.hf_api import api as default_api
from transformers.utils.hub import hf_api

USER = "tester"


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        """By a repository's id, its present files: each path with its bytes."""
        self.private = set()
        self.received = []
        """Every (path, bytes) that was ever uploaded."""
        self.refuses_commits = False

    def add(self, repo, folder):
        self.repos[repo] = {path.name: path.read_bytes() for path in Path(folder).iterdir()}

    def download(self, repo, folder):
        for name, content in self.repos[repo].items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)
        return folder

    def card(self, repo):
        return self.repos[repo]["README.md"].decode()

    def commit_of(self, repo):
        return _hash(repr([(name, _hash(content)) for name, content in self.repos[repo].items()]).encode())


def _hash(content):
    return hashlib.sha1(content).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hub = self.server
        path = urlsplit(self.path).path
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if path == "/api/validate-yaml":
            return self.answer({})
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization'] or USER}/{request['name']}"
            hub.repos.setdefault(repo, {})
            if request.get("visibility") == "private":
                hub.private.add(repo)
            return self.answer({"url": f"{hub.url}/{repo}"})
        repo, action = re.fullmatch(r"/api/models/([^/]+/[^/]+)/(\w+)/.+", path).groups()
        if action == "preupload":
            mode = {"uploadMode": "regular", "shouldIgnore": False}
            return self.answer({"files": [{"path": file["path"], **mode} for file in json.loads(body)["files"]]})
        if hub.refuses_commits:
            return self.answer({"error": "The storage is full."}, 403)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                name = line["value"]["path"]
                hub.repos[repo][name] = base64.b64decode(line["value"]["content"])
                hub.received.append((name, hub.repos[repo][name]))
            elif line["key"] == "deletedFile":
                del hub.repos[repo][line["value"]["path"]]
        commit = hub.commit_of(repo)
        return self.answer({"commitUrl": f"{hub.url}/{repo}/commit/{commit}", "commitOid": commit})

    def do_GET(self):
        hub = self.server
        path = unquote(urlsplit(self.path).path)
        found = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/]+)(?:/(resolve|tree|revision)/[^/]+/?(.*))?", path)
        if found is None or found[1] not in hub.repos:
            return self.answer({}, 404, {"X-Error-Code": "RepoNotFound"})
        repo, action, name = found.groups()
        files = hub.repos[repo]
        headers = {"X-Repo-Commit": hub.commit_of(repo)}
        if action == "resolve" and name in files:
            return self.answer(files[name], 200, headers | {"ETag": f'"{_hash(files[name])}"'})
        if name:
            return self.answer({}, 404, headers | {"X-Error-Code": "EntryNotFound"})
        if action == "tree":
            entries = [{"path": name, "size": len(content), "oid": _hash(content)} for name, content in files.items()]
            return self.answer([entry | {"type": "file"} for entry in entries])
        siblings = [{"rfilename": name} for name in files]
        return self.answer({"id": repo, "sha": hub.commit_of(repo), "siblings": siblings})

    do_HEAD = do_GET

    def answer(self, content, status=200, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def mock_hub(cache):
    """Inside, the Hub's clients talk to the `MockHub` that this yields, with a made-up token and an empty cache."""
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        for api in (hf_api(), default_api):
            patch.setattr(api, "endpoint", hub.url)
        patch.setattr(constants, "ENDPOINT", hub.url)
        patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
        patch.setattr(constants, "HF_HUB_CACHE", str(cache))
        patch.setattr(constants, "HF_HUB_OFFLINE", False)
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setenv("HF_TOKEN", "made-up")
        threading.Thread(target=hub.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()
