"""The dashboard's read-only server. No request names a file: runs are looked up among those found under the root."""

import contextlib
import json
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from meshwright.conf.errors import ConfigError
from meshwright.trainer.report.dashboard.catalog import Catalog
from meshwright.trainer.report.dashboard.page import live_page, scripts

DEFAULT_PORT = 8470


class DashboardServer(ThreadingHTTPServer):
    def __init__(self, folder: Path, port: int) -> None:
        self.catalog = Catalog(folder)
        self.pages = {f"/{name}": ("text/javascript", text) for name, text in scripts().items()}
        self.pages["/"] = ("text/html", live_page())
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_port}/"


def open_dashboard(folder: Path, port: int | None = None) -> DashboardServer:
    """With no port given, takes the default, or any free one if that is in use. The folder need not exist yet."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is not a folder. Name one that holds runs, as in: meshwright dashboard outputs")
    if port is None:
        with contextlib.suppress(OSError):
            return DashboardServer(folder, DEFAULT_PORT)
    try:
        return DashboardServer(folder, port or 0)
    except (OSError, OverflowError) as error:
        raise ConfigError(f"--port {port} cannot be used ({error}). Choose another, or leave it out.") from error


class _Handler(BaseHTTPRequestHandler):
    server: DashboardServer

    def do_GET(self) -> None:
        # A web page elsewhere could point its own host name at 127.0.0.1, and read the runs through the browser.
        if self.headers.get("Host", "").rsplit(":", 1)[0] not in ("127.0.0.1", "localhost"):
            return self.send_error(HTTPStatus.FORBIDDEN, "Open the dashboard as 127.0.0.1 or localhost")
        url, catalog = urlsplit(self.path), self.server.catalog
        query = parse_qs(url.query)
        if url.path in self.server.pages:
            return self._send(*self.server.pages[url.path])
        if url.path == "/api/runs":
            return self._send("application/json", json.dumps(catalog.listing("settings" in query)))
        if url.path == "/api/details":
            runs, zoom = catalog.runs(), None
            with contextlib.suppress(KeyError, ValueError):
                zoom = float(query["from"][0]), float(query["to"][0])
            details = [runs[name].detail(zoom) for name in query.get("id", []) if name in runs]
            return self._send("application/json", json.dumps(details))
        return self.send_error(HTTPStatus.NOT_FOUND)

    def _send(self, kind: str, text: str) -> None:
        body = text.encode()
        with contextlib.suppress(ConnectionError):  # the tab was closed
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", f"{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.send_header("X-Content-Type-Options", "nosniff")
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        """The page polls every second, which is not worth a line each."""
