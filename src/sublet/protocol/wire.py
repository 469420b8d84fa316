"""How gateways and workers talk: MessagePack over gRPC.

A gateway keeps one `Session` stream open to each worker, and all its requests share it. The
worker sends at most one message a step, with the events of every request. A message costs
Python's gRPC as much as a few layers of a small model, so a stream for each request would take a
good part of a busy device. When the stream ends, the worker drops its requests, and the gateway
sends them elsewhere with the tokens that it has.
"""

from collections.abc import Iterable, Iterator

import msgspec

SERVICE = "sublet.Worker"
# Both ends skip fields that they do not know. Raise this when that would give a wrong answer.
VERSION = 2
QUERY_TIMEOUT_S = 5.0
PROFILE_WAIT_S = 20.0  # a busy worker gets to it later

# A message over the limit would end the session that all tenants share. So one is closed when it
# has the usual size, and no input or event comes near the limit by itself.
MAX_MESSAGE_BYTES = 256 << 20
USUAL_MESSAGE_BYTES = 1 << 20
MAX_INPUT_BYTES = 64 << 20
CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # So that either end notices within seconds when the other's machine has vanished.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),
]


def messages(items: Iterable[msgspec.Struct]) -> Iterator[bytes]:
    """The items in order, as encoded lists of about the usual size."""
    parts: list[msgspec.Raw] = []
    size_bytes = 0
    for item in items:
        parts.append(msgspec.Raw(msgspec.msgpack.encode(item)))
        size_bytes += len(parts[-1])
        if size_bytes >= USUAL_MESSAGE_BYTES:
            yield msgspec.msgpack.encode(parts)
            parts, size_bytes = [], 0
    if parts:
        yield msgspec.msgpack.encode(parts)
