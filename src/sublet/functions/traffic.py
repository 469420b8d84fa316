"""Which versions a function's calls reach: the live one, or those of a split."""

import hashlib
import itertools

import msgspec
from sqlalchemy import Connection, select

from sublet.errors import Conflict, InvalidInput
from sublet.functions import releases
from sublet.functions.releases import Function
from sublet.store.tables.functions import functions, versions
from sublet.text.config import TextConfig


def promote(connection: Connection, tenant_id: str, name: str, number: int) -> None:
    function = releases.lock(connection, tenant_id, name)
    if number not in _predecessors(connection, function):
        raise releases.no_version(name, number)
    if number != function.live_version:
        chosen = versions.update().filter_by(function_id=function.id, number=number)
        connection.execute(chosen.values(previous_number=function.live_version))
    releases.set_live(connection, function.id, number)


def roll_back(connection: Connection, tenant_id: str, name: str, number: int | None) -> None:
    """Go back to `number`, or else undo the last release: a split, or the live version."""
    function = releases.lock(connection, tenant_id, name)
    previous, live = _predecessors(connection, function), function.live_version
    if number is None:
        number = previous.get(live)
        tried = {*map(int, function.split or ())} - {live}
        if tried and (tried != {number} or max(tried) > live):
            number = live
        elif number in (None, live):
            raise Conflict(f"{name!r} has no version that was live before this. Name one.")
    elif number not in previous or number > (live or 0):  # going forward replaces a version
        promote(connection, tenant_id, name, number)
        return
    releases.set_live(connection, function.id, number)


def split(connection: Connection, tenant_id: str, name: str, percents: dict[int, int]) -> None:
    """All for one version is its promotion."""
    if (total := sum(percents.values())) != 100:
        raise InvalidInput(f"The shares must add up to 100, not to {total}.", param="split")
    function = releases.lock(connection, tenant_id, name)
    if unknown := percents.keys() - _predecessors(connection, function).keys():
        raise releases.no_version(name, min(unknown))
    shares = {number: percent for number, percent in sorted(percents.items()) if percent}
    if len({_outputs(connection, function, number) for number in shares}) > 1:
        message = "These versions cannot share calls: their tasks, dimensions or classes differ."
        raise InvalidInput(message, param="split", code="task_changed")
    if len(shares) == 1 or function.live_version is None:
        promote(connection, tenant_id, name, min(shares))
    if len(shares) > 1:
        connection.execute(functions.update().filter_by(id=function.id).values(split=shares))


def choose(shares: dict[str, int], function_id: str, user: str) -> int:
    """A user has one place in 100, so a version whose share grows keeps the users it had."""
    place = int.from_bytes(hashlib.sha256(f"{function_id} {user}".encode()).digest()[:8]) % 100
    numbers = sorted(shares, key=int)
    ends = itertools.accumulate(shares[number] for number in numbers)
    return next(int(number) for number, end in zip(numbers, ends, strict=True) if place < end)


def _outputs(
    connection: Connection, function: Function, number: int
) -> tuple[int | None, tuple[str, ...]]:
    """Its dimensions, and its classes in their order. They also tell the tasks apart."""
    query = select(*versions.c["dimensions", "text"])
    row = connection.execute(query.filter_by(function_id=function.id, number=number)).one()
    task = msgspec.json.decode(row.text, type=TextConfig).task
    return row.dimensions, tuple(task.labels if task else ())


def _predecessors(connection: Connection, function: Function) -> dict[int, int | None]:
    query = select(*versions.c["number", "previous_number"]).filter_by(function_id=function.id)
    return {row.number: row.previous_number for row in connection.execute(query)}
