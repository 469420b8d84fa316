"""Shortest remaining work first."""

from sublet.allocator.request import Request


def key(request: Request) -> float:
    return request.rest_s
