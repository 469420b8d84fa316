"""The body of a deploy: a multipart form, streamed to disk, or JSON that names a hub id."""

import asyncio
import contextlib
import hashlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
from fastapi import Request
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from sublet import limits
from sublet.api.common import bodies
from sublet.api.common.auth import services_of
from sublet.errors import InvalidInput, TooLarge
from sublet.platform.building.deploys import Arrival
from sublet.platform.jobs import staging
from sublet.platform.jobs.staging import Staging
from sublet.store.database import new_id
from sublet_client.folders import check_name, is_wanted, quoted

CALIBRATION = "calibration"  # the one field whose file is not part of the model
JSON_FIELDS = ("slo", "labels")
MAX_LABELS_BYTES = 32 * limits.KIB  # as JSON, which may spell a character in six

Fields = TypeVar("Fields")


@contextlib.asynccontextmanager
async def receive(
    request: Request, type: type[Fields], grow: Callable[[int], None] = lambda _: None
) -> AsyncIterator[tuple[Fields, Arrival]]:
    """`grow` hears of each piece before it is written, and may refuse it.

    Files that no job has taken by the end of the block are removed.
    """
    id, key = new_id("build"), idempotency_key(request)
    folder = staging.arriving(services_of(request).settings, id)
    folder.create()
    form = Form(folder, grow)
    try:
        kind, options = parse_options_header(request.headers.get("content-type"))
        if kind == b"multipart/form-data":
            await form.read(request, options.get(b"boundary", b""), limits.MAX_UPLOAD_BYTES)
            fields = bodies.convert(form.fields, type, strict=False)
        else:
            fields = await bodies.read_json(request, type)
        request.scope["fields"] = fields  # for the audit log
        has_calibration = CALIBRATION in form.checksums
        yield fields, Arrival(id, key, form.names, form.size_bytes, form.checksums, has_calibration)
    finally:
        form.close()
        await asyncio.to_thread(folder.remove)


def idempotency_key(request: Request) -> str | None:
    key = request.headers.get("idempotency-key", "")
    with contextlib.suppress(UnicodeError):  # headers are read as Latin-1, and this is on invoices
        key = key.encode("latin-1").decode()
    if len(key) > limits.MAX_FIELD_BYTES:
        raise InvalidInput(f"Idempotency-Key can have {limits.MAX_FIELD_BYTES} characters.")
    return key or None


def describe(fields: Any, reply: Any, *, calibration: bool = False) -> dict[str, Any]:
    extra = bodies.describe(fields, reply, 202)
    form = bodies.schema(fields)
    file = {"type": "string", "format": "binary"}
    form["properties"]["file"] = {"type": "array", "items": file}
    if calibration:
        form["properties"][CALIBRATION] = file
    extra["requestBody"]["content"]["multipart/form-data"] = {"schema": form}
    return extra


class Form:
    """Takes a multipart parser's events. A part with a file name is a file."""

    def __init__(self, folder: Staging, grow: Callable[[int], None]) -> None:
        self.fields: dict[str, Any] = {}
        self.names: list[str] = []
        self.checksums: dict[str, str] = {}
        self.size_bytes = 0
        self._folder, self._grow = folder, grow
        self._header_name = self._header_value = self._disposition = b""
        self._field: str | None = None
        self._value = b""
        self._file: BinaryIO | None = None
        self._file_name = ""
        self._checksum = hashlib.sha256()
        self._parts = 0
        self._is_complete = False

    async def read(self, request: Request, boundary: bytes, max_bytes: int) -> None:
        try:
            parser = MultipartParser(
                boundary,
                {
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._begin_part,
                    "on_part_data": self._on_data,
                    "on_part_end": self._end_part,
                    "on_end": self._on_end,
                },
            )
            async for chunk in bodies.read_chunks(request, max_bytes):
                self._folder.check_disk(len(chunk))
                await asyncio.to_thread(parser.write, chunk)
        except (FormParserError, UnicodeDecodeError) as error:
            raise InvalidInput(f"The body is not a valid multipart form: {error}.") from None
        if not self._is_complete:
            raise InvalidInput("The upload ended before its last boundary.")

    def close(self) -> None:
        file, self._file = self._file, None
        if file:
            with contextlib.suppress(OSError):  # it was about to be removed
                file.close()

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _begin_part(self) -> None:
        self._parts += 1
        if self._parts > limits.MAX_UPLOAD_FILES:
            raise TooLarge(f"An upload can have {limits.MAX_UPLOAD_FILES} files and fields.")
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        field = options.get(b"name", b"").decode()
        if b"filename" not in options:
            self._field, self._value = field, b""
        else:
            self.take_file(field, options[b"filename"].decode())

    def take_file(self, field: str, name: str) -> None:
        """Open a file for the part that begins, or else its bytes are skipped."""
        if field == CALIBRATION:
            self.open(CALIBRATION, self._folder.calibration)
            return
        check_name(name)
        self.names.append(name)
        if is_wanted(name):
            self.open(name, self._folder.files / name)

    def open(self, name: str, path: Path) -> None:
        if name in self.checksums:
            raise InvalidInput(f"The upload has {name} twice.")
        self._file, self._file_name, self._checksum = path.open("wb"), name, hashlib.sha256()

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._file:
            piece = memoryview(data)[start:end]
            self._grow(len(piece))
            size_bytes = self._file.tell() + len(piece)
            if self._file_name == CALIBRATION and size_bytes > limits.MAX_CALIBRATION_BYTES:
                message = f"The calibration file is over {limits.MAX_CALIBRATION_BYTES:,} bytes."
                raise TooLarge(message, param=CALIBRATION)
            self.size_bytes += len(piece)
            self._checksum.update(piece)
            self._file.write(piece)
        elif self._field is not None:
            self._value += data[start:end]
            most_bytes = MAX_LABELS_BYTES if self._field == "labels" else limits.MAX_FIELD_BYTES
            if len(self._value) > most_bytes:
                raise TooLarge(
                    f"The field {quoted([self._field])} is over {most_bytes} "
                    "bytes. A file needs a file name, as curl's -F file=@PATH gives it."
                )

    def _end_part(self) -> None:
        if self._file:
            self._file.close()
            self.checksums[self._file_name] = self._checksum.hexdigest()
        elif self._field in self.fields:
            raise InvalidInput(f"The form has the field {self._field!r} twice.")
        elif self._field is not None:
            self.fields[self._field] = _parse(self._field, self._value)
        self._file = self._field = None

    def _on_end(self) -> None:
        self._is_complete = True


def _parse(field: str, value: bytes) -> Any:
    if not value:
        return None  # a form's way to say null
    if field == CALIBRATION:
        raise InvalidInput("calibration is a file: send it as curl's -F does with @.", param=field)
    try:
        return msgspec.json.decode(value) if field in JSON_FIELDS else value.decode()
    except (msgspec.DecodeError, RecursionError):
        raise InvalidInput(f"{field} must be a JSON object.", param=field) from None
