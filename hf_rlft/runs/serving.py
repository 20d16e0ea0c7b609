"""Serving a Gradio page to visitors who are not trusted, from a folder of its own and with no network."""

import json
import logging
import os
import re
import shutil
import signal
import socket
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from ipaddress import ip_address
from pathlib import Path
from time import sleep, time
from typing import Any
from urllib.parse import quote

from hf_rlft.errors import InputError

logger = logging.getLogger(__name__)

LOCALHOST = "127.0.0.1"
MOST_UPLOAD_BYTES = 16 * 2**20
_MOST_EVENT_BYTES = 2**16
_MOST_FOLDER_BYTES = 2**30
_FILE_SECONDS = 3600
_SWEEP_SECONDS = 10
_MOST_SESSIONS = 200
_UPLOAD, _EVENT, _FILE = "/gradio_api/upload", "/gradio_api/queue/join", "/gradio_api/file="
# All else that a page asks for. Gradio also has routes that fetch a URL, or run ffmpeg on an upload.
_READS = re.compile(
    r"/(|config|theme\.css|manifest\.json|favicon\.ico|robots\.txt|(assets|static)/.+"
    r"|gradio_api/(info|app_id|startup-events|upload_progress|queue/data|heartbeat/\w+))"
)


def require_gradio() -> None:
    if find_spec("gradio") is None:
        raise InputError("The app needs Gradio. Run `pip install 'hf-rlft[app]'`.")


def file_url(path: Path) -> str:
    """Return where a page finds a file of the server's folder, relative to the page."""
    return f".{_FILE}{quote(path.as_posix())}"


@contextmanager
def serving(build: Callable[[Path], Any], host: str, port: int | None, css: str = "", head: str = "") -> Iterator[str]:
    """Serve a page in the background, and give its address.

    Args:
        build: Takes the only folder whose files are served, and returns the `gradio.Blocks`. Old files are deleted from
            the folder, and the folder itself at the end.
        port: By default, the first free one from 7860.
    """
    require_gradio()
    import gradio as gr
    from starlette.middleware import Middleware

    is_local = _check_address(host, port)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hf-rlft-app-"))).resolve()
        # Gradio's default folder is shared by all the apps of a machine, and each of them serves the whole of it.
        stack.enter_context(_variable("GRADIO_TEMP_DIR", str(folder)))
        page = build(folder)
        stack.callback(page.close, verbose=False)
        # What is switched off here could otherwise be switched on by a variable or by a notebook.
        _, url, _ = page.launch(
            server_name=f"[{host}]" if ":" in host else host,
            server_port=port,
            prevent_thread_lock=True,
            quiet=True,
            inline=False,
            share=False,
            ssr_mode=False,
            mcp_server=False,
            pwa=False,
            num_workers=0,
            run_history=False,
            enable_monitoring=False,
            footer_links=[],
            max_file_size=MOST_UPLOAD_BYTES,
            state_session_capacity=_MOST_SESSIONS,
            app_kwargs={"middleware": [Middleware(_Gate, folder)]},
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
            css=css,
            head=head,
        )
        threading.Thread(target=_keep_sweeping, args=(folder, stopped := threading.Event()), daemon=True).start()
        stack.callback(stopped.set)
        if not is_local:
            logger.warning("Anyone who can reach %s can use the model. The page asks for no password.", host)
        yield url


def wait_until_stopped() -> None:
    """Return at Ctrl-C, at SIGTERM or when the terminal closes, so that the caller cleans up after each."""
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        for name in ("SIGTERM", "SIGHUP") if threading.current_thread() is threading.main_thread() else ():
            # `nohup` has its signal ignored.
            if (number := getattr(signal, name, None)) and signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        while True:
            sleep(1)


def sweep(folder: Path, most_seconds: float = _FILE_SECONDS, most_bytes: int = _MOST_FOLDER_BYTES) -> None:
    """Delete the entries that are old, or that the newer ones leave no room for.

    Gradio's `delete_cache` has no limit of size, and leaves folders and broken uploads behind.
    """
    entries = []
    for entry in folder.iterdir():
        with suppress(OSError):
            stats = [path.stat() for path in (entry, *entry.rglob("*"))]
            entries.append((max(stat.st_mtime for stat in stats), sum(stat.st_size for stat in stats), entry))
    for changed, size, entry in sorted(entries, reverse=True):
        most_bytes -= size
        if most_bytes < 0 or time() - changed > most_seconds:
            with suppress(OSError):
                shutil.rmtree(entry) if entry.is_dir() else entry.unlink()


def _keep_sweeping(folder: Path, stopped: threading.Event) -> None:
    while not stopped.wait(_SWEEP_SECONDS):
        with suppress(OSError):
            sweep(folder)


def _check_address(host: str, port: int | None) -> bool:
    """Return whether only this machine can reach the address. Gradio blames the port for every failure to listen."""
    if port is not None and not 0 < port < 2**16:
        raise InputError(f"`port` must be from 1 to 65535, but is {port}.")
    try:
        with socket.create_server((host, port or 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as held:
            return ip_address(held.getsockname()[0]).is_loopback
    except (OSError, TypeError) as error:
        place = f"'{host}'" if port is None else f"port {port} of '{host}'"
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InputError(f"The app cannot listen on {place} ({reason}). Choose another `host` or `port`.") from None


@contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    before, os.environ[name] = os.environ.get(name), value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


class _Gate:
    """ASGI middleware that passes on the requests which the page makes, and refuses all others."""

    def __init__(self, app: Any, folder: Path) -> None:
        self.app, self.folder = app, folder

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        from starlette.requests import Request
        from starlette.responses import PlainTextResponse

        if scope["type"] == "lifespan":
            await self.app(scope, receive, send)
        if scope["type"] != "http":
            return
        request, unread = Request(scope, receive), []
        is_allowed = self._allows(request.method, scope["path"], request.headers)
        if is_allowed and scope["path"] == _EVENT:
            unread.append({"type": "http.request", "body": (body := await request.body())})
            is_allowed = self._names_only_our_files(body)

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        answer = self.app if is_allowed else PlainTextResponse("The app does not take this request.", 403)
        await answer(scope, receive_again, send)

    def _allows(self, method: str, path: str, headers: Any) -> bool:
        if method in ("GET", "HEAD"):
            return self._is_ours(path.removeprefix(_FILE)) if path.startswith(_FILE) else bool(_READS.fullmatch(path))
        # Gradio limits each file of an upload, but takes a thousand at once.
        most = {_UPLOAD: MOST_UPLOAD_BYTES + _MOST_EVENT_BYTES, _EVENT: _MOST_EVENT_BYTES}.get(path, -1)
        length = headers.get("content-length", "")
        return length.isdecimal() and int(length) <= most and "transfer-encoding" not in headers

    def _names_only_our_files(self, body: bytes) -> bool:
        """Gradio would download any input that names a URL as its `path`, whatever its size."""
        objects: list[dict[str, Any]] = []
        try:
            json.loads(body, object_hook=objects.append)
        except (ValueError, RecursionError):
            return False
        return all(self._is_ours(str(found["path"])) for found in objects if "path" in found)

    def _is_ours(self, path: str) -> bool:
        return Path(os.path.normpath(path)).is_relative_to(self.folder)
