"""Who may talk to a worker: a peer of the same protocol, with the cluster's token, over TLS."""

import hmac
import ipaddress
import ssl
from collections.abc import Callable
from pathlib import Path
from typing import Any

import grpc

from sublet.errors import InvalidInput
from sublet.protocol import wire
from sublet.settings import Settings

VERSION_KEY, TOKEN_KEY, NAME_KEY = "sublet-protocol", "sublet-token", "sublet-worker-bin"
HEALTH_SERVICE = "grpc.health.v1.Health"
# Workers come and go on any address, so they all have one certificate, for this name.
CERTIFICATE_NAME = "sublet-worker"
MIN_TOKEN_CHARS = 16

Handler = Any  # grpc's are generic only in its stubs


def listen(server: grpc.Server, settings: Settings) -> int:
    """Gives the port."""
    address, files = settings.worker_address, (settings.tls_key, settings.tls_certificate)
    if not _is_local(address) and not (settings.cluster_token and all(files)):
        raise InvalidInput(
            f"A worker on {address} can be reached from other machines, so it needs "
            "SUBLET_CLUSTER_TOKEN, SUBLET_TLS_CERTIFICATE and SUBLET_TLS_KEY."
        )
    metadata(settings)
    try:
        if not any(files):
            return server.add_insecure_port(address)
        pair = _read(files[0], "SUBLET_TLS_KEY"), _read(files[1], "SUBLET_TLS_CERTIFICATE")
        return server.add_secure_port(address, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise InvalidInput(
            f"The worker cannot listen on {address}: it is taken, or the certificate and its key "
            "do not match."
        ) from None


def channel(address: str, settings: Settings, options: list[tuple[str, Any]]) -> grpc.aio.Channel:
    if (credentials := trust(settings)) is None:
        if not _is_local(address):
            raise InvalidInput(f"The worker on {address} needs SUBLET_TLS_AUTHORITY to be set.")
        return grpc.aio.insecure_channel(address, options)
    named = [*options, ("grpc.ssl_target_name_override", CERTIFICATE_NAME)]
    return grpc.aio.secure_channel(address, credentials, named)


def trust(settings: Settings) -> grpc.ChannelCredentials | None:
    if not settings.tls_authority:
        return None
    pem = _read(settings.tls_authority, "SUBLET_TLS_AUTHORITY")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(settings.tls_authority)
    except ssl.SSLError:
        raise InvalidInput("SUBLET_TLS_AUTHORITY holds no certificate in PEM form.") from None
    return grpc.ssl_channel_credentials(pem)


def metadata(settings: Settings, worker: str = "") -> tuple[tuple[str, str | bytes], ...]:
    """With `worker`, one of another name refuses, such as a dead one's successor on its port."""
    token = (settings.cluster_token or "").strip()
    if token and (len(token) < MIN_TOKEN_CHARS or not (token.isascii() and token.isprintable())):
        raise InvalidInput(f"SUBLET_CLUSTER_TOKEN needs {MIN_TOKEN_CHARS} or more of ASCII.")
    return (VERSION_KEY, str(wire.VERSION)), (TOKEN_KEY, token), (NAME_KEY, worker.encode())


class Guard(grpc.ServerInterceptor):
    def __init__(self, settings: Settings) -> None:
        self._expected = dict(metadata(settings, settings.worker_name or ""))

    def intercept_service(
        self, proceed: Callable[[grpc.HandlerCallDetails], Handler], call: grpc.HandlerCallDetails
    ) -> Handler:
        given, expected = dict(call.invocation_metadata), self._expected
        if call.method.startswith(f"/{HEALTH_SERVICE}/"):
            return proceed(call)
        if not hmac.compare_digest(str(given.get(TOKEN_KEY, "")), str(expected[TOKEN_KEY])):
            return _refusal(grpc.StatusCode.UNAUTHENTICATED, "The cluster token is wrong.")
        if given.get(VERSION_KEY) != expected[VERSION_KEY]:
            return _refusal(
                grpc.StatusCode.FAILED_PRECONDITION,
                f"This worker speaks protocol {wire.VERSION}, and its caller another. "
                "Run the same release on both.",
            )
        if given.get(NAME_KEY, b"") not in (b"", expected[NAME_KEY]):
            return _refusal(grpc.StatusCode.NOT_FOUND, "Another worker has its address now.")
        return proceed(call)


def _refusal(code: grpc.StatusCode, cause: str) -> Handler:
    return grpc.stream_stream_rpc_method_handler(lambda _, context: context.abort(code, cause))


def _is_local(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return address.startswith("unix:") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _read(path: str | None, variable: str) -> bytes:
    if path is None:
        raise InvalidInput(f"{variable} is not set.")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise InvalidInput(f"{variable} cannot be read: {error}.") from None
