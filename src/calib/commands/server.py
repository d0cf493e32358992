"""Serving the page while the warehouse changes."""

import ipaddress
import logging
import shutil
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from calib.warehouse.errors import CalibError
from calib.warehouse.store.database import Database

RETRY_S = 0.5

log = logging.getLogger("calib")


class LivePage:
    """The page of a warehouse, rebuilt when the file has changed.

    Even a reader's lock would make DuckDB's writers wait, so the page is built from a copy, taken with no lock.
    """

    def __init__(self, warehouse: Path, build: Callable[[Path, str], str]) -> None:
        self._database = Database(warehouse)
        self._build = build
        self._turn = threading.Lock()
        self._edition, self._tried, self._page = "", "", b""
        self.problem: str | None = None  # why the page is older than the warehouse

    def latest(self) -> tuple[str, bytes]:
        """The edition and the page. While a writer is busy, or if a rebuild fails, they stay as they were."""
        with self._turn:
            try:
                self._refresh()
                while not self._page:
                    time.sleep(RETRY_S)
                    self._refresh()
            except CalibError as error:
                if not self._page:
                    raise
                log.warning("The page stays as it was: %s", error)
                self.problem = str(error)
            return self._edition, self._page

    def _refresh(self) -> None:
        edition = self._database.stamp()
        if self._page and edition == self._tried:
            return
        self._tried, self.problem = edition, "The warehouse is being written."
        with tempfile.TemporaryDirectory(prefix="calib-page-") as folder:
            copy = self._copy_into(Path(folder))
            if self._database.stamp() == edition:  # nothing was written meanwhile, so the copy is of one moment
                self._page, self._edition = self._build(copy, edition).encode(errors="replace"), edition
                self.problem = None

    def _copy_into(self, folder: Path) -> Path:
        warehouse, log_of_writes = self._database.files()
        try:
            shutil.copyfile(warehouse, folder / warehouse.name)
            with suppress(FileNotFoundError):
                shutil.copyfile(log_of_writes, folder / log_of_writes.name)
        except OSError as error:
            raise CalibError(f"{warehouse}: can't copy it to {folder.parent}: {error.strerror}.") from None
        return folder / warehouse.name


class PageServer(ThreadingHTTPServer):
    """Answers `/` with the page, and `/edition` with a mark that changes when the page does. It serves no files."""

    def __init__(self, page: LivePage, host: str, port: int) -> None:
        self.page = page
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            super().__init__((host, port), _Handler)
        except (OSError, OverflowError) as error:
            raise CalibError(f"Can't serve on {host}, port {port}: {error}. Try another --port or --host.") from None
        self.is_private = _is_loopback(str(self.server_address[0]))
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.server_address[1]}/"


def _is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class _Handler(BaseHTTPRequestHandler):
    server: PageServer

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        status, body = self._answer(path)
        kind = "html" if (path, status) == ("/", HTTPStatus.OK) else "plain"
        with suppress(ConnectionError):  # the reader closed the tab
            self.send_response(status)
            self.send_header("Content-Type", f"text/{kind}; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(body)

    def _answer(self, path: str) -> tuple[HTTPStatus, bytes]:
        # A web site could otherwise point its own name at this machine, and read the page through a visitor's browser.
        if self.server.is_private and not _is_loopback(self._asked_host()):
            return HTTPStatus.FORBIDDEN, b"Open this page as localhost."
        if path not in ("/", "/edition"):
            return HTTPStatus.NOT_FOUND, b"The dashboard is at /."
        try:
            edition, page = self.server.page.latest()
        except CalibError as error:
            return HTTPStatus.SERVICE_UNAVAILABLE, str(error).encode(errors="replace")
        if path == "/edition" and (problem := self.server.page.problem):
            return HTTPStatus.SERVICE_UNAVAILABLE, problem.encode(errors="replace")
        return HTTPStatus.OK, page if path == "/" else edition.encode()

    def _asked_host(self) -> str | None:
        try:
            return urlsplit(f"//{self.headers.get('Host', '')}").hostname
        except ValueError:
            return None

    def log_message(self, format: str, *args: Any) -> None:
        log.debug(format, *args)
