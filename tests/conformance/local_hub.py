"""Just enough of the Hub's HTTP interface, on loopback, for the real client to upload and download."""

import base64
import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "token-of-the-local-hub"


@contextmanager
def local_hub():
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.url = f"http://127.0.0.1:{server.server_port}"
    server.repos, server.private, server.blobs, server.failures_left = {}, {}, {}, 0
    # By how a path ends: the status and the reason to answer it with.
    server.errors, server.requests = {}, []
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()


def _sha(content):
    return hashlib.sha1(content).hexdigest()


def _revision(files):
    return _sha(b"".join(name.encode() + content for name, content in sorted(files.items())))


def _entry(name, files):
    if name in files:
        return {"type": "file", "path": name, "size": len(files[name]), "oid": _sha(files[name])}
    return {"type": "directory", "path": name, "oid": _sha(name.encode())}


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, content, status=200, **headers):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {**headers, "Content_Length": len(body)}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def route(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.requests.append(path)
        for ending, (status, reason) in hub.errors.items():
            if path.endswith(ending):
                return self.reply({"error": reason}, status, Content_Type="application/json")
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self.reply({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "Invalid credentials"}, 401)
        if path in ("/api/whoami-v2", "/api/validate-yaml"):
            return self.reply({"name": "user", "auth": {"accessToken": {"role": "write"}}})
        if path == "/api/repos/create":
            asked = json.loads(body)
            name = (
                f"{'datasets/' * (asked.get('type') == 'dataset')}{asked.get('organization') or 'user'}/{asked['name']}"
            )
            hub.repos.setdefault(name, {})
            hub.private.setdefault(name, asked.get("private") or asked.get("visibility") == "private")
            return self.reply({"url": f"{hub.url}/{name}"})
        if path.endswith("/info/lfs/objects/batch"):
            objects = [
                {**o, "actions": {"upload": {"href": f"{hub.url}/blobs/{o['oid']}"}}}
                for o in json.loads(body)["objects"]
            ]
            return self.reply({"objects": objects})

        found = re.fullmatch(r"/(?:api/)?(?:models/)?((?:datasets/)?[^/]+/[^/]+)(?:/([\w-]+)/[^/]+/?(.*))?", path)
        if not found or found[1] not in hub.repos:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        return self.in_repo(found[1], hub.repos[found[1]], found[2], found[3], body)

    def in_repo(self, repo, files, action, name, body):
        paths = set(files) | {path[:end] for path in files for end in range(len(path)) if path[end] == "/"}
        if action == "preupload":
            asked = [file["path"] for file in json.loads(body)["files"]]
            modes = ["lfs" if path.endswith((".safetensors", ".parquet")) else "regular" for path in asked]
            return self.reply(
                {
                    "files": [
                        {"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in zip(asked, modes, strict=True)
                    ]
                }
            )
        if action == "commit":
            return self.commit(repo, files, body)
        if action == "tree" and (not name or name in paths):
            inside = [path for path in sorted(paths) if path.startswith(f"{name}/" if name else "")]
            recursive = "recursive=true" in self.path.lower()
            return self.reply([_entry(p, files) for p in inside if recursive or "/" not in p[len(name) + 1 :]])
        if action == "paths-info":
            asked = json.loads(body)["paths"] if body.startswith(b"{") else parse_qs(body.decode())["paths"]
            return self.reply([_entry(path, files) for path in asked if path in paths])
        if action == "resolve" and name in files:
            return self.reply(files[name], ETag=f'"{_sha(files[name])}"', X_Repo_Commit=_revision(files))
        if action in (None, "revision"):
            siblings = [{"rfilename": path} for path in files]
            about = {"id": repo.removeprefix("datasets/"), "private": bool(self.server.private.get(repo, True))}
            return self.reply({**about, "sha": _revision(files), "siblings": siblings})
        if action == "auth-check":
            return self.reply({})
        return self.reply(
            {"error": "Entry not found"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=_revision(files)
        )

    def commit(self, repo, files, body):
        if self.server.failures_left:
            self.server.failures_left -= 1
            return self.reply({"error": "The commit was refused"}, 400)
        for line in map(json.loads, body.splitlines()):
            change = line["value"]
            if line["key"] == "file":
                files[change["path"]] = base64.b64decode(change["content"])
            elif line["key"] == "lfsFile":
                files[change["path"]] = self.server.blobs[change["oid"]]
            elif line["key"] == "deletedFile":
                del files[change["path"]]
        return self.reply(
            {"commitUrl": f"{self.server.url}/{repo}/commit/{_revision(files)}", "commitOid": _revision(files)}
        )

    do_GET = do_HEAD = do_POST = do_PUT = route
