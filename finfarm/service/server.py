"""`finfarm serve`: the API, and this machine's workers beside it."""

import gc
import signal
import socket
import sys
from collections.abc import Sequence

import uvicorn

from finfarm import __version__
from finfarm.core import RefusedError
from finfarm.db import Store
from finfarm.db.farm import Workers
from finfarm.service.api.access import is_loopback
from finfarm.service.api.app import create_app
from finfarm.service.logs import log, start_logging
from finfarm.service.settings import Settings
from finfarm.service.worker.supervisor import WorkerSupervisor


def serve(database: str | None, host: str, port: int, devices: Sequence[str | None]) -> None:
    """Serve until SIGTERM or Ctrl-C. There is a worker for each of `devices`; None is a compile worker."""
    settings = Settings.read()
    if not (settings.tokens or is_loopback(host)):
        raise RefusedError(f"to listen on {host or 'every address'}, beyond loopback, set FINFARM_TOKEN")
    with _listen(host, port) as listener, Store(database) as store:
        start_logging(settings, store.url)
        Workers(store.engine).require_version(__version__)
        app = create_app(store, settings)
        app.warm_up()
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            ws="none",
            timeout_graceful_shutdown=3,  # event streams do not end by themselves
        )
        config.load()
        server = uvicorn.Server(config)
        with WorkerSupervisor(database, settings, socket.gethostname(), devices) as supervisor:

            def stop(*_: object) -> None:  # uvicorn passes the signal on once it has shut down
                server.should_exit = True
                supervisor.stop()

            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, stop)
            name = f"[{host}]" if ":" in host else host
            log.info("listening", extra={"url": f"http://{name}:{listener.getsockname()[1]}", "db": store})
            gc.freeze()  # or each full collection walks every module, and a request waits for it
            sys.setswitchinterval(0.001)  # the longest that the event loop waits for another thread's GIL
            server.run([listener])


def _listen(host: str, port: int) -> socket.socket:
    """Bound first, so that a port in use is refused before anything has started."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise RefusedError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
