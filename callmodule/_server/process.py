"""The server as a process: it listens at once, loads on the side, and finishes its requests before it stops."""

import asyncio
import contextlib
import functools
import resource
import signal
import socket
import ssl
import sys
from typing import Any

import uvicorn

from callmodule._server import logs
from callmodule._server.metrics import Metrics
from callmodule._server.models.repository import Repository
from callmodule._server.service import Service
from callmodule._server.settings import Settings
from callmodule._server.transports import http
from callmodule._server.transports.connections import Connection
from callmodule.errors import CallModuleError

_DRAIN_SECONDS, _LAST_SECONDS = 60, 5
_SWITCH_SECONDS = 0.0005
"""The event loop gives up the GIL at each system call, and waits this long for it while a thread parses a body."""


def serve(settings: Settings) -> None:
    """Returns after SIGTERM or Ctrl-C. Raises if what the command names cannot be served."""
    _check_certificate(settings)
    sys.setswitchinterval(_SWITCH_SECONDS)
    with contextlib.suppress(ValueError, OSError):
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with logs.written(settings.log_format == "json"):
        asyncio.run(_serve(settings))


def http_server(service: Service, settings: Settings) -> uvicorn.Server:
    config = uvicorn.Config(
        http.create(service),
        http=functools.partial(Connection, service.line),  # type: ignore[arg-type]
        ws="none",
        log_config=None,
        log_level="error",
        lifespan="off",
        timeout_graceful_shutdown=_DRAIN_SECONDS,
        ssl_certfile=settings.tls_cert,
        ssl_keyfile=settings.tls_key,
    )
    return uvicorn.Server(config)


async def _serve(settings: Settings) -> None:
    metrics = Metrics()
    models = Repository(settings, metrics)
    service = Service(models, settings, metrics)
    listener, server = _listen(settings.host, settings.port), http_server(service, settings)
    address = _address(settings.host, listener.getsockname()[1])
    logs.event("listening", f"listening on {'https' if settings.tls_cert else 'http'}://{address}", address=address)
    rpc = None if settings.grpc_port is None else await _start_grpc(service, settings, settings.grpc_port)
    # uvicorn raises the signal again once it has stopped, which would make a clean stop look like a kill.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    following, serving = asyncio.create_task(models.follow()), asyncio.create_task(server.serve([listener]))
    while not (server.should_exit or following.done() or serving.done()):
        await asyncio.sleep(0.1)
    server.should_exit = True
    await asyncio.gather(serving, *([_stop_grpc(rpc, models)] if rpc else []))
    following.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await following
    # The workers have been killed, and asyncio complains of a child that is not waited for.
    if others := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(others, timeout=_LAST_SECONDS)


async def _stop_grpc(rpc: Any, models: Repository) -> None:
    """gRPC would wait for every stream, also for one that is only kept open."""
    draining = asyncio.create_task(rpc.stop(_DRAIN_SECONDS))
    while not draining.done() and any(served.queue.in_flight for served in models.served.values()):
        await asyncio.sleep(0.1)
    await asyncio.gather(draining, rpc.stop(_LAST_SECONDS))


async def _start_grpc(service: Service, settings: Settings, port: int) -> Any:
    try:
        from callmodule._server.transports import grpc
    except ModuleNotFoundError as error:
        raise CallModuleError(f"gRPC needs the extra [serve]: {error.name} is not installed") from None
    server, port = grpc.create(service, settings, _address(settings.host, port))
    await server.start()
    address = _address(settings.host, port)
    logs.event("listening", f"listening for gRPC on {address}", address=address)
    return server


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _check_certificate(settings: Settings) -> None:
    if settings.tls_cert is not None:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(settings.tls_cert, settings.tls_key, password="")
        except OSError as error:
            raise CallModuleError(
                f"{settings.tls_cert} and {settings.tls_key} must be a certificate and its key, in PEM and with no "
                f"password: {error}"
            ) from None


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        # asyncio turns Nagle's algorithm off only for a socket that names its protocol.
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if hasattr(socket, "TCP_DEFER_ACCEPT"):  # Connections are then accepted in the order of their first requests.
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        listener.bind(address)
        listener.listen(2048)
    except OSError as error:
        raise CallModuleError(f"cannot listen on {host}:{port}: {error.strerror}") from None
    return listener
