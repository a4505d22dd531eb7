"""The live page's server. A request selects a run by index and an asset from an allowlist, never by path."""

import json
import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl

from ...common.errors import InputError, RunError
from ...common.metrics import METRICS
from ...common.prometheus import serve_http
from ...common.wire.sockets import listen
from .assets import STATIC
from .watched_run import WatchedRun

DEFAULT_PORT = 8765
CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
ASSETS = {f"/{path.name}": path for path in STATIC.iterdir() if path.suffix in (".css", ".js")}
# Prevents DNS rebinding: another site cannot send this Host header. Any port is accepted, for `ssh -L`.
LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
RUN_ROUTE = re.compile(r"/api/runs/([0-9]{1,6})/(curves|episode|causes|memory)")
HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def _parse_count(query: dict[str, str], name: str) -> int:
    if not re.fullmatch("[0-9]{1,15}", text := query.get(name, "0")):
        raise InputError(f"The {name} must be a whole number, 0 or more.")
    return int(text)


class _Handler(BaseHTTPRequestHandler):
    timeout = 60

    def __init__(self, runs: list[WatchedRun], token: str, *arguments: Any) -> None:
        self._runs, self._token = runs, token
        super().__init__(*arguments)

    def do_GET(self) -> None:
        path, _, query_text = self.path.partition("?")
        query = dict(parse_qsl(query_text))
        if not LOOPBACK_HOST.fullmatch(self.headers.get("Host", "")):
            self._send_json(403, {"error": "Open this page as 127.0.0.1 or localhost."})
        elif path in ASSETS:  # which hold no data of a run
            self._send_file(ASSETS[path])
        elif not secrets.compare_digest(query.get("token", "").encode(), self._token.encode()):
            self._send_json(403, {"error": "The token is missing or wrong. Open the address that vsmm watch printed."})
        elif path == "/":
            self._send_file(STATIC / "watch.html")
        elif self.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
            self._send_json(403, {"error": "Cross-origin requests are not allowed."})
        else:
            try:
                response = self._handle_api_request(path, query)
            except (InputError, RunError, OSError) as error:
                self._send_json(400 if isinstance(error, InputError) else 500, {"error": str(error)})
            else:
                self._send_json(*((404, {"error": "There is no such page."}) if response is None else (200, response)))

    def _handle_api_request(self, path: str, query: dict[str, str]) -> Any:
        if path == "/api/metrics":
            return [vars(metric) for metric in METRICS.values()]
        if path == "/api/runs":
            return [run.get_overview() for run in self._runs]
        route = RUN_ROUTE.fullmatch(path)
        if not route or int(route[1]) >= len(self._runs):
            return None
        run, variant = self._runs[int(route[1])], query.get("variant", "task")
        match route[2]:
            case "curves":
                return run.get_curves()
            case "memory":
                return run.get_memory_summary(variant)
            case "causes":
                return run.get_causes(query.get("episode", ""), _parse_count(query, "step"))
        return run.get_episode(variant, _parse_count(query, "seed"))

    def _send_file(self, path: Path) -> None:
        self._send(200, CONTENT_TYPES[path.suffix], path.read_bytes())

    def _send_json(self, status: int, content: Any) -> None:
        self._send(status, "application/json", json.dumps(content, separators=(",", ":")).encode())

    def _send(self, status: int, content_type: str, body: bytes) -> None:
        self.send_response(status)
        for name, value in (
            HEADERS | {"Content-Type": f"{content_type}; charset=utf-8", "Content-Length": len(body)}
        ).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """Disable the request log: the page polls every second or two, which would flood it."""


@contextmanager
def watching(run_dirs: Sequence[str | Path], port: int | None = None) -> Iterator[str]:
    """Serve the page on loopback in the background and yield its URL. `port` defaults to 8765, or else any free one."""
    paths = {Path(path).resolve(): path for path in run_dirs}
    if not paths:
        raise InputError("There is no run to watch. Name one or more run directories.")
    runs = [WatchedRun(path, name) for path, name in zip(paths.values(), _make_run_names(list(paths)), strict=True)]
    try:
        listener = listen(f"tcp://127.0.0.1:{DEFAULT_PORT if port is None else port}")
    except InputError:
        if port is not None:
            raise
        listener = listen()
    token = secrets.token_hex(16)  # every user of the machine can connect to a loopback port
    with listener, serve_http(listener, partial(_Handler, runs, token)):
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/?token={token}"


def _make_run_names(paths: list[Path]) -> list[str]:
    """Return the paths' shortest suffixes of equal depth that are unique."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return [str(Path(*path.parts[-depth:])) for path in paths]
