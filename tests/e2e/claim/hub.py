"""Serves the ORG/NAME folders beside this file, with as much of the Hugging Face API as a download needs.

Repositories of the organisation `private` need a token. Each has a branch `main` and a tag `v1`.
"""

import hashlib
import json
import re
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

ROOT = Path(__file__).parent
TOKEN = "e2e-token"
COMMITS = {"main": "0" * 39 + "2", "v1": "0" * 39 + "1"}
API = re.compile(r"/api/models/(?P<repo>\w[\w-]*/\w[\w.-]*)(/(?P<view>revision|tree)/(?P<ref>\w+))?")
FILE = re.compile(r"/(?P<repo>\w[\w-]*/\w[\w.-]*)/resolve/(?P<ref>\w+)/(?P<name>\w[\w.-]*)")


def blob_id(file: Path) -> str:
    return hashlib.sha1(b"blob %d\0" % file.stat().st_size + file.read_bytes()).hexdigest()


def tree(folder: Path) -> list[dict[str, object]]:
    return [
        {"type": "file", "path": file.name, "size": file.stat().st_size, "oid": blob_id(file)}
        for file in folder.iterdir()
    ]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        path = urlsplit(self.path).path
        api, download = API.fullmatch(path), FILE.fullmatch(path)
        match = api or download
        ref = (match and match["ref"]) or "main"
        commit = COMMITS.get(ref, ref)
        if "/private/" in path and self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif commit not in COMMITS.values():
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif api and (folder := ROOT / api["repo"]).is_dir():
            body = tree(folder) if api["view"] == "tree" else {"id": api["repo"], "sha": commit}
            self.answer(200, json.dumps(body).encode(), {"Content-Type": "application/json"})
        elif download and (file := ROOT / download["repo"] / download["name"]).is_file():
            self.answer(200, file.read_bytes(), {"ETag": f'"{blob_id(file)}"', "X-Repo-Commit": commit})
        else:
            self.answer(404, b"", {"X-Error-Code": "EntryNotFound" if download else "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status: int, body: bytes, headers: dict[str, str]) -> None:
        self.send_response(status)
        for name, value in {**headers, "Content-Length": str(len(body))}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)


if __name__ == "__main__":
    ThreadingHTTPServer((sys.argv[1], 8000), Hub).serve_forever()
