"""Earliest deadline first."""

from sublet.allocator.request import Request


def key(request: Request) -> float:
    return min(request.first_token_s, request.deadline_s)
