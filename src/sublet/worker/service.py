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
from typing import Any, NoReturn

import grpc
import msgspec

from sublet.allocator.scheduler import Scheduler
from sublet.engine.core import EngineCore
from sublet.errors import SubletError
from sublet.protocol import wire
from sublet.protocol.control import (
    Drain,
    Profile,
    Release,
    Reserve,
    Status,
    StatusQuery,
    TimelinePage,
    TimelineQuery,
)
from sublet.settings import Settings
from sublet.store.artifacts import Store
from sublet.store.opening import open_artifacts
from sublet.worker import tracing
from sublet.worker.devices import open_device
from sublet.worker.loop import WorkerLoop
from sublet.worker.native_engine import NativeEngine
from sublet.worker.rpc import security
from sublet.worker.rpc.registry import Leases
from sublet.worker.rpc.servicer import WorkerServicer

MAX_CALLS = 1024  # a session for each gateway, and their queries
STOP_GRACE_S = 0.2
RESERVE_POLL_S = 0.1

log = logging.getLogger(__name__)


def serve(settings: Settings, beat: Callable[[], None], scheduler: type[Scheduler]) -> NoReturn:
    """Serve until SIGTERM, and then drain. `beat` is called as long as the loop makes progress."""
    server = grpc.server(
        ThreadPoolExecutor(MAX_CALLS, "grpc"),
        interceptors=[security.Guard(settings)],
        options=[*wire.CHANNEL_OPTIONS, ("grpc.so_reuseport", 0)],
        maximum_concurrent_rpcs=MAX_CALLS,
    )
    port = security.listen(server, settings)
    artifacts = open_artifacts(settings)
    loop = WorkerLoop(_open_engine(settings, artifacts, scheduler), artifacts)
    servicer = WorkerServicer(loop, beat)
    server.add_generic_rpc_handlers(
        [_handlers(loop.engine, artifacts, servicer), _health(servicer)]
    )
    signal.signal(signal.SIGTERM, lambda *_: servicer.stop_within(settings.drain_seconds))
    gc.freeze()  # a full collection would otherwise walk every module in the middle of a step
    server.start()
    threading.Thread(target=servicer.watch, name="servicer", daemon=True).start()
    try:
        with _lease(settings, port):
            loop.run()
            servicer.close_sessions()
    except BaseException:
        log.exception("The worker's loop failed.")
        os._exit(1)
    server.stop(STOP_GRACE_S).wait()
    tracing.flush()
    os._exit(0)  # an orderly exit would wait for the calls' threads, which may wait for the loop


def _open_engine(settings: Settings, artifacts: Store, scheduler: type[Scheduler]) -> EngineCore:
    if settings.device == "vllm":
        from sublet.vllm_backend.engine import VllmEngine  # here, as other workers do without httpx

        return VllmEngine(artifacts, settings)
    return NativeEngine(open_device(settings), artifacts, settings, scheduler)


def _lease(settings: Settings, port: int) -> contextlib.AbstractContextManager[None]:
    if settings.worker_addresses or not settings.redis_url:
        return contextlib.nullcontext()
    host = settings.worker_host or settings.worker_address.rpartition(":")[0]
    if host in ("0.0.0.0", "[::]"):
        host = socket.gethostname()
    host = f"[{host.strip('[]')}]" if ":" in host else host
    return Leases(settings.redis_url).holding(str(settings.worker_name), f"{host}:{port}")


def _health(servicer: WorkerServicer) -> grpc.GenericRpcHandler:
    def check(query: bytes, context: grpc.ServicerContext) -> bytes:
        from grpc_health.v1 import health_pb2  # here, as only a cluster's workers are probed

        if health_pb2.HealthCheckRequest.FromString(query).service not in ("", wire.SERVICE):
            context.abort(grpc.StatusCode.NOT_FOUND, f"The only service is {wire.SERVICE}.")
        status = "NOT_SERVING" if servicer.is_draining else "SERVING"
        return bytes(health_pb2.HealthCheckResponse(status=status).SerializeToString())

    handler: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(check)
    return grpc.method_handlers_generic_handler(security.HEALTH_SERVICE, {"Check": handler})


def _handlers(
    engine: EngineCore, artifacts: Store, servicer: WorkerServicer
) -> grpc.GenericRpcHandler:
    inbox = engine.inbox

    def status(query: StatusQuery, _: grpc.ServicerContext) -> Status:
        found = inbox.ask(partial(engine.status, query.targets))
        return msgspec.structs.replace(
            found,
            is_draining=servicer.is_draining,
            largest_message_bytes=servicer.largest_message_bytes,
        )

    def events(query: TimelineQuery, _: grpc.ServicerContext) -> TimelinePage:
        return inbox.ask(partial(engine.timeline.read, query.after, query.limit))

    def release(query: Release, _: grpc.ServicerContext) -> bool:
        inbox.ask(partial(engine.release, query.targets, query.tenant))
        return True

    def drain(query: Drain, _: grpc.ServicerContext) -> bool:
        inbox.ask(partial(servicer.drain, query.is_draining))
        return True

    def profile(query: Profile, _: grpc.ServicerContext) -> bool:
        with contextlib.suppress(SubletError):
            artifacts.path(query.model)  # any download happens on this thread
        done = inbox.ask(partial(engine.profile, query.model))
        return done is not None and bool(wait([done], wire.PROFILE_WAIT_S).done)

    def reserve(query: Reserve, context: grpc.ServicerContext) -> Iterator[bool]:
        ended = threading.Event()
        if not context.add_callback(ended.set):
            return
        # With no timeout, or a late grant would never be given back.
        while not inbox.ask(partial(engine.reserve, query.size_bytes), timeout_s=None):
            if ended.wait(RESERVE_POLL_S):
                return
        try:
            yield True
            ended.wait()
        finally:
            inbox.post(partial(engine.unreserve, query.size_bytes))

    def codec(request: object) -> tuple[Callable[[bytes], Any], Callable[[Any], bytes]]:
        return msgspec.msgpack.Decoder(request).decode, msgspec.msgpack.encode

    methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
        "Session": grpc.stream_stream_rpc_method_handler(servicer.session),
        "Status": grpc.unary_unary_rpc_method_handler(status, *codec(StatusQuery)),
        "TimelinePage": grpc.unary_unary_rpc_method_handler(events, *codec(TimelineQuery)),
        "Release": grpc.unary_unary_rpc_method_handler(release, *codec(Release)),
        "Drain": grpc.unary_unary_rpc_method_handler(drain, *codec(Drain)),
        "Profile": grpc.unary_unary_rpc_method_handler(profile, *codec(Profile)),
        "Reserve": grpc.unary_stream_rpc_method_handler(reserve, *codec(Reserve)),
    }
    return grpc.method_handlers_generic_handler(wire.SERVICE, methods)
