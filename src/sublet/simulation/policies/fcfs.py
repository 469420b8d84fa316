"""First come, first served."""

from sublet.allocator.request import Request


def key(request: Request) -> float:
    return request.arrival_s
