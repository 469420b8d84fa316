"""A generation whose outputs the test gives, with `deliver`. Its cancels arrive in a queue."""

from sublet.platform.calls.generation import Generation
from sublet.protocol.messages import Cancel


def scripted(ids, cancels):
    generation = Generation(ids, lambda ids: cancels.put_nowait([Cancel(id) for id in ids]))
    generation.worker = "local"
    return generation
