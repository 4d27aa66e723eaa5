"""The server's life: its socket, its two threads, and its end."""

import asyncio
import logging
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from ..engine.runtime.engine import Engine
from .app import make_app
from .errors import ApiError
from .settings import Settings
from .worker import Worker

_KEEP_ALIVE_SECONDS = 75  # longer than clients keep a connection, so that none reuses a closed one
_LAST_WORDS_SECONDS = 1
_POLL_SECONDS = 0.1
_SWITCH_SECONDS = 0.0005

_logger = logging.getLogger("verikern")


def bind(settings: Settings) -> socket.socket:
    """Takes the port but does not listen, so that clients are refused while the model loads."""
    address, listener = (settings.host, settings.port), None
    try:
        found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
        # asyncio turns Nagle's delay off only on a socket that names its protocol.
        family, kind, protocol, _, resolved = min(found, key=lambda a: a[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(resolved)
    except OSError as error:
        if listener:
            listener.close()
        raise _unusable(settings, error) from None
    return listener


def _unusable(settings: Settings, error: OSError) -> OSError:
    return OSError(f"cannot serve on {settings.host} port {settings.port}: {error.strerror}")


class Server:
    def __init__(self, engine: Engine, settings: Settings, listener: socket.socket) -> None:
        self.worker = Worker(engine, settings)
        self._http = _Http(self.worker, settings)
        self._settings, self._listener = settings, listener
        try:
            listener.listen()
        except OSError as error:  # another server took the port while this one loaded
            raise _unusable(settings, error) from None
        host, port, *_ = listener.getsockname()
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{port}"

    def run(self) -> None:
        """Steps the engine in this thread, and serves HTTP in another, until `stop`.

        Call it from the thread that loaded the model. If steps use OpenMP, another would start a
        second team, and with more threads than cores they sleep at each barrier and do not spin.
        """
        _logger.info(f"Serving {self._settings.served_model_name} at {self.url}")
        # After each native call a step waits this long for any thread that is reading a request.
        sys.setswitchinterval(_SWITCH_SECONDS)
        with ThreadPoolExecutor(1, "http") as pool:
            serving = pool.submit(self._http.run, [self._listener])
            serving.add_done_callback(lambda _: self.worker.stop())
            try:
                self.worker.run()
            finally:
                self._http.should_exit = self._http.hurry = True
        serving.result()

    def stop(self) -> None:
        """Takes no more requests, and lets those that it has finish. A second call fails them."""
        self._http.hurry = self._http.should_exit
        self._http.should_exit = True


class _Http(uvicorn.Server):
    def __init__(self, worker: Worker, settings: Settings) -> None:
        config = uvicorn.Config(
            make_app(worker, settings),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,  # or a header could give one client the address of another
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._worker, self._timeout = worker, settings.shutdown_timeout
        self.hurry = False

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own time limit would cancel the requests without telling their clients why."""
        _logger.info(f"Stopping: requests have {self._timeout:g} s to finish, or until a signal")
        deadline = time.monotonic() + self._timeout
        draining = asyncio.ensure_future(super().shutdown(sockets))
        while not (draining.done() or self.hurry) and time.monotonic() < deadline:
            await asyncio.wait([draining], timeout=_POLL_SECONDS)
        self._worker.fail(ApiError(503, "the server is shutting down", code="shutting_down"))
        await asyncio.wait([draining], timeout=_LAST_WORDS_SECONDS)
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await draining
