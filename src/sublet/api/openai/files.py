"""OpenAI's files: the inputs of batches, and their results."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Annotated, Any, Generic, Literal, TypeVar
from unicodedata import category
from urllib.parse import quote

import msgspec
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse
from msgspec import Meta
from python_multipart.multipart import parse_options_header

from sublet import limits
from sublet.api.common import bodies, uploads
from sublet.api.common.auth import Authenticated, services_of
from sublet.api.common.bodies import describe, json_response
from sublet.errors import InvalidInput, TooLarge
from sublet.functions import releases
from sublet.platform import faults
from sublet.platform.batch import files
from sublet.platform.batch.files import File
from sublet.platform.jobs import staging
from sublet.platform.tenants import storage
from sublet.store.blobs import Blobs
from sublet.store.database import new_id

FORM_BYTES = 64 * limits.KIB  # around the file
CHUNK_BYTES = 256 * limits.KIB

After = Annotated[str, Query(description="The last id of the previous page")]
Lifetime = Annotated[int, Meta(ge=3600, le=limits.MAX_FILE_LIFETIME_S)]

router = APIRouter(prefix="/files", tags=["OpenAI"])


class Upload(msgspec.Struct, forbid_unknown_fields=True):
    purpose: str
    anchor: Literal["created_at"] = msgspec.field(
        default="created_at", name="expires_after[anchor]"
    )
    lifetime_s: Lifetime = msgspec.field(
        default=limits.MAX_FILE_LIFETIME_S, name="expires_after[seconds]"
    )


class View(msgspec.Struct, kw_only=True):
    id: str


class FileView(View, kw_only=True):
    object: Literal["file"] = "file"
    bytes: int
    created_at: int
    expires_at: int
    filename: str
    purpose: str
    status: Literal["processed"] = "processed"


class DeletedView(View, kw_only=True):
    object: Literal["file"] = "file"
    deleted: bool = True


Item = TypeVar("Item", bound=View)


class Listing(msgspec.Struct, Generic[Item]):
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool
    object: Literal["list"] = "list"


class FileForm(uploads.Form):
    """A form with one file, whose name is only a label."""

    def take_file(self, field: str, name: str) -> None:
        if field != "file":
            raise InvalidInput("Send the file in the field 'file'.", param="file")
        most = limits.MAX_FILE_NAME_CHARS
        # `isprintable` refuses the spaces that macOS and East Asian keyboards put in names.
        if len(name) > most or not all(c.isprintable() or category(c) == "Zs" for c in name):
            raise InvalidInput(f"A file's name can have {most} printable characters.", param="file")
        self.names.append(name)
        self.open(field, self._folder.files / field)


def _describe_upload() -> dict[str, Any]:
    form = bodies.schema(Upload)
    form["properties"]["file"] = {"type": "string", "format": "binary"}
    form["required"].append("file")
    body = {"content": {"multipart/form-data": {"schema": form}}}
    return describe(reply=FileView) | {"requestBody": body}


@router.post("", openapi_extra=_describe_upload())
async def create_file(request: Request, caller: Authenticated) -> Response:
    """Upload a batch's requests. They are checked when a batch is made of them."""
    services, tenant_id, id = services_of(request), caller.tenant.id, new_id("file")
    room_bytes = await services.database.write(releases.room_bytes, tenant_id)
    disk_bytes = await services.database.read(storage.disk_share_bytes, tenant_id)
    folder = staging.arriving(services.settings, id)
    folder.create()
    try:
        with services.uploads.metered(tenant_id, room_bytes, disk_bytes) as grow:
            form, fields = await _receive(request, folder, grow)
        now = time.time()
        file = File(
            id=id,
            tenant_id=tenant_id,
            name=form.names[0],
            purpose=fields.purpose,
            size_bytes=form.size_bytes,
            created_at=now,
            expires_at=now + fields.lifetime_s,
        )
        await services.database.write(files.admit, file)
        content = folder.files / "file"
        try:
            await services.transfers.run(
                tenant_id, files.store, services.database, services.blobs, file, content
            )
        except Exception:
            await services.database.write(files.abandon, file)
            raise
    finally:
        await asyncio.to_thread(folder.remove)
    return json_response(_view(file))


@router.get("", openapi_extra=describe(reply=Listing[FileView]))
async def list_files(
    request: Request,
    caller: Authenticated,
    after: After = "",
    limit: Annotated[int, Query(ge=1, le=limits.MAX_FILES)] = limits.MAX_FILES,
    order: Literal["asc", "desc"] = "desc",
    purpose: str = "",
) -> Response:
    found = await services_of(request).database.read(
        files.page, caller.tenant.id, purpose, order, after, limit + 1
    )
    return listing_response([_view(file) for file in found], limit)


@router.get("/{id}", openapi_extra=describe(reply=FileView))
async def retrieve_file(request: Request, caller: Authenticated, id: str) -> Response:
    file = await services_of(request).database.read(files.get, caller.tenant.id, id)
    return json_response(_view(file))


@router.get("/{id}/content")
async def retrieve_file_content(request: Request, caller: Authenticated, id: str) -> Response:
    services = services_of(request)
    file, keys = await services.database.read(files.keys, caller.tenant.id, id)
    chunks = _chunks(services.blobs, keys)

    async def read() -> bytes:
        return await services.transfers.run(caller.tenant.id, lambda: next(chunks, b""))

    async def body(chunk: bytes) -> AsyncIterator[bytes]:
        while chunk:
            yield chunk
            chunk = await read()

    headers = {
        "content-length": str(file.size_bytes),
        "content-disposition": f"attachment; filename*=UTF-8''{quote(file.name, safe='')}",
        "x-content-type-options": "nosniff",
    }
    # The first chunk is read now, so that a store that fails gives an HTTP error.
    return StreamingResponse(body(await read()), 200, headers, "application/octet-stream")


@router.delete("/{id}", openapi_extra=describe(reply=DeletedView))
async def delete_file(request: Request, caller: Authenticated, id: str) -> Response:
    """A batch that reads it goes on, and its room comes free when that ends."""
    services = services_of(request)
    await services.database.write(files.delete, caller.tenant.id, id)
    with faults.despite_outage():  # a chore would come to it
        await services.transfers.run(
            caller.tenant.id, files.collect, services.database, services.blobs, 0.0, id=id
        )
    return json_response(DeletedView(id=id))


def listing_response(views: list[Item], limit: int) -> Response:
    """`views` has one more than `limit` if another page follows."""
    data = views[:limit]
    first_id, last_id = (data[0].id, data[-1].id) if data else (None, None)
    return json_response(Listing(data, first_id, last_id, len(views) > limit))


async def _receive(
    request: Request, folder: staging.Staging, grow: Callable[[int], None]
) -> tuple[FileForm, Upload]:
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data":
        raise InvalidInput("Send a multipart form, as curl's -F purpose=batch -F file=@PATH does.")
    form = FileForm(folder, grow)
    try:
        await form.read(request, options.get(b"boundary", b""), limits.MAX_FILE_BYTES + FORM_BYTES)
    finally:
        form.close()
    if not form.names:
        raise InvalidInput("The form has no file. Send it as curl's -F file=@PATH.", param="file")
    if form.size_bytes > limits.MAX_FILE_BYTES:
        raise TooLarge(f"A file can have {limits.MAX_FILE_BYTES:,} bytes.", param="file")
    fields = bodies.convert(form.fields, Upload, strict=False)
    if fields.purpose != "batch":
        raise InvalidInput("Sublet takes files only for the purpose 'batch'.", param="purpose")
    return form, fields


def _chunks(blobs: Blobs, keys: list[str]) -> Iterator[bytes]:
    for key in keys:
        with blobs.open(key) as content:
            while chunk := content.read(CHUNK_BYTES):
                yield chunk


def _view(file: File) -> FileView:
    return FileView(
        id=file.id,
        bytes=file.size_bytes,
        created_at=int(file.created_at),
        expires_at=int(file.expires_at),
        filename=file.name,
        purpose=file.purpose,
    )
