"""The worker process: a gRPC server in front of the step loop."""

import contextlib
import gc
import logging
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from typing import Any

import grpc
import msgspec

from sublet.protocol import messages
from sublet.protocol.messages import (
    Command,
    Drain,
    Events,
    EventsQuery,
    Profile,
    Release,
    Reserve,
    Status,
    StatusQuery,
)
from sublet.settings import Settings
from sublet.store.opening import open_artifacts
from sublet.worker.base_loop import WorkerLoop
from sublet.worker.devices import open_device
from sublet.worker.loop import Loop
from sublet.worker.rpc import security
from sublet.worker.rpc.registry import Leases
from sublet.worker.rpc.servicer import WorkerServicer

MAX_CALLS = 1024  # a session for each gateway, and their queries
STOP_GRACE_S = 0.2
RESERVE_POLL_S = 0.1
# The standard health check's messages as protobuf encodes them, which saves loading that library.
HEALTH_QUERIES = (b"", b"\n%c%s" % (len(messages.SERVICE), messages.SERVICE.encode()))
SERVING, NOT_SERVING = b"\x08\x01", b"\x08\x02"

log = logging.getLogger(__name__)


def serve(settings: Settings, beat: Callable[[], None]) -> None:
    """Serve until SIGTERM, and then drain. `beat` is called as long as the loop makes progress."""
    server = grpc.server(
        ThreadPoolExecutor(MAX_CALLS, "grpc"),
        interceptors=[security.Guard(settings)],
        options=[*messages.CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)],
        maximum_concurrent_rpcs=MAX_CALLS,
    )
    port = security.listen(server, settings)
    loop = _open_loop(settings)
    front = WorkerServicer(loop, beat)
    server.add_generic_rpc_handlers([_handlers(loop, front), _health(front)])
    signal.signal(signal.SIGTERM, lambda *_: front.stop_within(settings.drain_seconds))
    gc.freeze()  # a full collection would otherwise walk every module in the middle of a step
    server.start()
    threading.Thread(target=front.watch, name="front", daemon=True).start()
    try:
        with _lease(settings, port):
            loop.run()
            front.close_sessions()
    except BaseException:
        log.exception("The worker's loop failed.")
        os._exit(1)  # an orderly exit would wait for threads that wait for the loop
    server.stop(STOP_GRACE_S).wait()


def _open_loop(settings: Settings) -> WorkerLoop:
    if settings.device == "vllm":
        from sublet.worker.vllm.loop import VllmLoop  # here, as other workers do without httpx

        return VllmLoop(open_artifacts(settings), settings)
    return Loop(open_device(settings), open_artifacts(settings), settings)


def _lease(settings: Settings, port: int) -> contextlib.AbstractContextManager[None]:
    if settings.worker_addresses or not settings.redis_url:
        return contextlib.nullcontext()
    host = settings.worker_host or settings.worker_address.rpartition(":")[0]
    if host in ("0.0.0.0", "[::]"):
        host = socket.gethostname()
    host = f"[{host.strip('[]')}]" if ":" in host else host
    return Leases(settings.redis_url).holding(str(settings.worker_name), f"{host}:{port}")


def _health(front: WorkerServicer) -> grpc.GenericRpcHandler:
    def check(query: bytes, context: grpc.ServicerContext) -> bytes:
        if query not in HEALTH_QUERIES:
            context.abort(grpc.StatusCode.NOT_FOUND, f"The only service is {messages.SERVICE}.")
        return NOT_SERVING if front.is_draining else SERVING

    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(check)
    return grpc.method_handlers_generic_handler(security.HEALTH_SERVICE, {"Check": handler})


def _handlers(loop: WorkerLoop, front: WorkerServicer) -> grpc.GenericRpcHandler:
    def status(query: StatusQuery, _: grpc.ServicerContext) -> Status:
        found = loop.ask(partial(loop.status, query.targets))
        return msgspec.structs.replace(found, is_draining=front.is_draining)

    def events(query: EventsQuery, _: grpc.ServicerContext) -> Events:
        return loop.ask(partial(loop.timeline.read, query.after, query.limit))

    def release(query: Release, _: grpc.ServicerContext) -> bool:
        loop.ask(partial(loop.release, query.targets, query.tenant))
        return True

    def drain(query: Drain, _: grpc.ServicerContext) -> bool:
        loop.ask(partial(front.drain, query.is_draining))
        return True

    def profile(query: Profile, _: grpc.ServicerContext) -> bool:
        done = loop.profile(query.model)
        return done is not None and bool(wait([done], messages.PROFILE_WAIT_S).done)

    def reserve(query: Reserve, context: grpc.ServicerContext) -> Iterator[bool]:
        ended = threading.Event()
        if not context.add_callback(ended.set):
            return
        # With no timeout, or a late grant would never be given back.
        while not loop.ask(partial(loop.reserve, query.size_bytes), timeout_s=None):
            if ended.wait(RESERVE_POLL_S):
                return
        try:
            yield True
            ended.wait()
        finally:
            loop.post(partial(loop.unreserve, query.size_bytes))

    def codec(request: object) -> tuple[Callable[[bytes], Any], Callable[[Any], bytes]]:
        return msgspec.msgpack.Decoder(request).decode, msgspec.msgpack.encode

    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "Session": grpc.stream_stream_rpc_method_handler(front.session, *codec(list[Command])),
        "Status": grpc.unary_unary_rpc_method_handler(status, *codec(StatusQuery)),
        "Events": grpc.unary_unary_rpc_method_handler(events, *codec(EventsQuery)),
        "Release": grpc.unary_unary_rpc_method_handler(release, *codec(Release)),
        "Drain": grpc.unary_unary_rpc_method_handler(drain, *codec(Drain)),
        "Profile": grpc.unary_unary_rpc_method_handler(profile, *codec(Profile)),
        "Reserve": grpc.unary_stream_rpc_method_handler(reserve, *codec(Reserve)),
    }
    return grpc.method_handlers_generic_handler(messages.SERVICE, methods)
