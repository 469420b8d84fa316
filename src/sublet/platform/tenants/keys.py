"""Tenants' keys. A secret is 256 random bits, so a fast hash is enough to store it safely.

A rotation gives a key a new secret and keeps its id, so its usage and its budget go on.
"""

import hashlib
import math
import secrets
import time
from collections.abc import Collection
from typing import Any, Literal, get_args

import msgspec
from sqlalchemy import Connection, Row, func, or_, select

from sublet import limits
from sublet.errors import Conflict, Forbidden, InvalidInput, NotFound, SubletError, Unauthorized
from sublet.platform import clock
from sublet.platform.tenants.rates import Meter
from sublet.platform.tenants.tenants import Tenant, from_row
from sublet.store.database import new_id
from sublet.store.tables.tenancy import keys, tenants

Scope = Literal["infer", "deploy", "billing"]
SCOPES: tuple[Scope, ...] = get_args(Scope)

_LIVE = keys.c.revoked_at.is_(None)
_CALLERS = (
    select(tenants, keys.c.id.label("key_id"), *keys.c["scopes", "expires_at", "digest"])
    .add_columns(*keys.c["previous_digest", "previous_expires_at", "functions"])
    .join_from(keys, tenants)
    .where(_LIVE, tenants.c.status != "deleted")
)


class Caller(msgspec.Struct, frozen=True):
    tenant: Tenant
    key_id: str
    scopes: tuple[Scope, ...] = SCOPES
    expires_at: float = math.inf  # of the secret that was sent, which may be a rotated one
    functions: tuple[str, ...] | None = None  # the only names that it may use
    meter: Meter = Meter()

    def may_use(self, model: str) -> bool:
        return self.functions is None or model.partition("@")[0] in self.functions

    def covers(self, functions: Collection[str] | None) -> bool:
        """Whether it may use all that a key for these may."""
        return not self.functions or bool(functions and all(map(self.may_use, functions)))

    def check_use(self, model: str) -> None:
        """The same refusal whether or not the model exists."""
        if not self.may_use(model):
            raise self.limited()

    def limited(self) -> Forbidden:
        names = ", ".join(self.functions or ())
        return Forbidden(f"This key is limited to: {names}.", code="function_not_allowed")


class Key(msgspec.Struct, frozen=True):
    id: str
    name: str
    hint: str  # its last characters
    scopes: tuple[Scope, ...]
    created_at: float
    expires_at: float | None
    previous_expires_at: float | None = None  # of the secret that the last rotation replaced
    functions: tuple[str, ...] | None = None


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def find_callers(connection: Connection, digests: Collection[str]) -> dict[str, Caller]:
    """By digest, with the expired and the suspended: `check` refuses those."""
    is_sent = or_(keys.c.digest.in_(digests), keys.c.previous_digest.in_(digests))
    found = {}
    for row in connection.execute(_CALLERS.where(is_sent)):
        found[row.digest] = _caller(row)
        if row.previous_digest:
            found[row.previous_digest] = _caller(row, row.previous_expires_at)
    return found


def caller_of(connection: Connection, key_id: str) -> Caller:
    """For work that a key began earlier. It is refused as the key would be now."""
    row = connection.execute(_CALLERS.where(keys.c.id == key_id)).first()
    return check(None if row is None else _caller(row))


def check(caller: Caller | None) -> Caller:
    if error := withdrawal(caller):
        raise error
    assert caller is not None
    if caller.expires_at <= clock.now():
        raise Unauthorized("This API key has expired, or was replaced by a rotation.")
    return caller


def withdrawal(caller: Caller | None) -> SubletError | None:
    """Why even the calls that are running must end. An expiry lets those finish."""
    if caller is None:
        return Unauthorized("This API key is no tenant's key, or was revoked.")
    if caller.tenant.status == "suspended":
        return Forbidden("This tenant is suspended. Ask the operator.", code="tenant_suspended")
    return None


def check_within(
    caller: Caller,
    scopes: Collection[Scope],
    expires_at: float | None,
    functions: Collection[str] | None,
) -> None:
    """A key may make, rotate or revoke only keys with no more rights or life than its own."""
    if lacking := [scope for scope in scopes if scope not in caller.scopes]:
        raise Forbidden(
            f"Your key lacks the scope {lacking[0]!r}, so it cannot manage a key that has it.",
            param="scopes",
        )
    if (expires_at or math.inf) > caller.expires_at:
        raise Forbidden("Your key cannot manage a key that outlives it.", param="expires_at")
    if not caller.covers(functions):
        raise Forbidden("Your key cannot manage a key for other functions.", param="functions")


def create(
    connection: Connection,
    tenant_id: str,
    name: str,
    scopes: Collection[Scope] = SCOPES,
    expires_at: float | None = None,
    functions: tuple[str, ...] | None = None,
) -> tuple[Key, str]:
    """The key and its secret, which is never seen again."""
    if functions and "billing" in scopes:
        message = "The scope 'billing' is for the whole tenant, so its key cannot be limited."
        raise InvalidInput(message, param="scopes")
    if len(name) > limits.MAX_NAME_CHARS or not name.isprintable():
        raise InvalidInput(
            f"name can have {limits.MAX_NAME_CHARS} characters, all printable.", param="name"
        )
    if expires_at is not None and expires_at <= clock.now():
        raise InvalidInput("expires_at has passed. It is in Unix seconds.", param="expires_at")
    long_ago = clock.now() - limits.AUDIT_RETENTION_DAYS * 86_400
    is_forgotten = or_(keys.c.revoked_at < long_ago, keys.c.expires_at < long_ago)
    connection.execute(keys.delete().where(keys.c.tenant_id == tenant_id, is_forgotten))
    count = select(func.count()).where(keys.c.tenant_id == tenant_id, _LIVE)
    if connection.execute(count).scalar_one() >= limits.MAX_KEYS:
        raise Conflict(f"A tenant can have {limits.MAX_KEYS} keys. Revoke one first.")
    secret, ordered = _new_secret(), tuple(scope for scope in SCOPES if scope in scopes)
    key = Key(new_id("key"), name, secret[-4:], ordered, time.time(), expires_at, None, functions)
    row = msgspec.structs.asdict(key) | {"tenant_id": tenant_id, "digest": digest_of(secret)}
    connection.execute(keys.insert(), row)
    return key, secret


def live(connection: Connection, /, tenant_id: str, **filters: str) -> list[Key]:
    """Those that were not revoked, even if they have expired."""
    query = select(keys).filter_by(tenant_id=tenant_id, **filters).where(_LIVE)
    rows = connection.execute(query.order_by(keys.c.created_at))
    return msgspec.convert(list(rows), list[Key], from_attributes=True)


def get(connection: Connection, tenant_id: str, id: str) -> Key:
    if found := live(connection, tenant_id, id=id):
        return found[0]
    raise NotFound(f"There is no key {id!r}.")


def rotate(connection: Connection, tenant_id: str, id: str, grace_s: float) -> tuple[Key, str]:
    """A new secret. The present one works for `grace_s` more, and any older one stops now."""
    if (get(connection, tenant_id, id).expires_at or math.inf) <= clock.now():
        raise Conflict("This key has expired, and a rotation would not renew it. Create another.")
    secret = _new_secret()
    connection.execute(
        keys.update()
        .filter_by(id=id)
        .values(previous_digest=keys.c.digest, previous_expires_at=clock.now() + grace_s)
        .values(digest=digest_of(secret), hint=secret[-4:])
    )
    return get(connection, tenant_id, id), secret


def revoke(connection: Connection, tenant_id: str, id: str) -> None:
    get(connection, tenant_id, id)
    connection.execute(keys.update().filter_by(id=id).values(revoked_at=time.time()))


def check_one_works(connection: Connection, tenant_id: str) -> None:
    if all((key.expires_at or math.inf) <= clock.now() for key in live(connection, tenant_id)):
        raise Conflict("This is your only key. Create another before you revoke it.")


def _caller(row: Row[*tuple[Any, ...]], until: float = math.inf) -> Caller:
    expires_at = min(row.expires_at or math.inf, until)
    functions = tuple(row.functions) if row.functions else None
    return Caller(from_row(row), row.key_id, tuple(row.scopes), expires_at, functions)


def _new_secret() -> str:
    return f"sk-sublet-{secrets.token_hex(32)}"
