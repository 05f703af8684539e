"""As much of the hub's HTTP interface as `datasets` and a tokenizer's lookup use, on loopback."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "a" * 40
_INFO = re.compile(r"/api/datasets/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/[^/]+/?(.*))?")
_FILE = re.compile(r"/(?:datasets/)?([^/]+/[^/]+)/resolve/[^/]+/(.+)")


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(path := unquote(urlsplit(self.path).path))
        asked = _INFO.fullmatch(path) or _FILE.fullmatch(path)
        if (files := self.server.repositories.get(asked and asked[1])) is None:
            self._send(404, headers={"X-Error-Code": "RepoNotFound"})
        elif asked.re is _FILE:
            self._send_file(files.get(asked[2]))
        elif asked[2] == "tree":
            entries = self._entries(files, asked[3])
            self._send(200, json.dumps(entries).encode()) if entries else self._send_file(None)
        else:
            siblings = [{"rfilename": name} for name in files]
            self._send(200, json.dumps({"id": asked[1], "sha": COMMIT, "siblings": siblings}).encode())

    do_HEAD = do_GET

    def _entries(self, files, folder):
        folders = {name.rpartition("/")[0] for name in files} - {""}
        entries = [{"type": "directory", "path": name, "oid": COMMIT} for name in folders]
        entries += [{"type": "file", "path": name, "oid": COMMIT, "size": len(each)} for name, each in files.items()]
        if "recursive=true" in self.path.lower():
            return [entry for entry in entries if entry["path"].startswith(f"{folder}/".lstrip("/"))]
        return [entry for entry in entries if entry["path"].rpartition("/")[0] == folder]

    def _send_file(self, content):
        if content is None:
            return self._send(404, headers={"X-Error-Code": "EntryNotFound"})
        headers = {"ETag": f'"{hashlib.sha1(content).hexdigest()}"'}
        if part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
            return self._send(206, content[int(part[1]) : int(part[2]) + 1], headers)
        return self._send(200, content, headers)

    def _send(self, status, body=b"", headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body * (self.command != "HEAD"))

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(repositories):
    """`repositories` has the content of each file of each id. Yields the server, which lists its `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.requests = repositories, []
        server.endpoint = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
