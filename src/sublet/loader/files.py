"""Reads the JSON files of a model's or an adapter's folder. `sublet_client.folders` lists them."""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sublet import limits
from sublet.errors import InvalidInput

Parsed = TypeVar("Parsed")


def read_json(path: Path, max_bytes: int = limits.MAX_CONFIG_BYTES) -> dict[str, Any]:
    value = _read_value(path, max_bytes)
    if not isinstance(value, dict):
        raise InvalidInput(f"{path.name} must hold a JSON object.")
    return value


def read_optional(path: Path, type: type[Parsed], absent: object) -> Parsed:
    """A file that is not there counts as holding `absent`."""
    raw = _read_value(path, limits.MAX_CONFIG_BYTES) if path.exists() else absent
    return parse(path.name, raw, type)


def parse(where: str, raw: object, type: type[Parsed]) -> Parsed:
    """Check types and bounds. As JSON has one kind of number, 8.0 is a whole one."""
    if isinstance(raw, dict):
        raw = {k: int(x) if isinstance(x, float) and x.is_integer() else x for k, x in raw.items()}
    try:
        return msgspec.convert(raw, type, str_keys=True)
    except msgspec.ValidationError as error:
        cause = repr(str(error).replace("`$.", "`")[:300])[1:-1]
        raise InvalidInput(f"{where}: {cause}.") from None


def json_depth(value: Any) -> int:
    depth, level = 0, [value]
    while level := [item for item in level if isinstance(item, dict | list)]:
        depth += 1
        level = [x for item in level for x in (item.values() if isinstance(item, dict) else item)]
    return depth


def _read_value(path: Path, max_bytes: int) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except (FileNotFoundError, IsADirectoryError):
        raise InvalidInput(f"The folder has no {path.name}.") from None
    if len(data) > max_bytes:
        raise InvalidInput(f"{path.name} is larger than the limit of {max_bytes:,} bytes.")
    return _decode(path.name, data)


def _decode(name: str, data: bytes) -> Any:
    too_deep = InvalidInput(f"{name} is nested more than {limits.MAX_JSON_DEPTH} levels deep.")
    try:
        value = json.loads(data)
        json.dumps(value, ensure_ascii=False).encode()  # finds escapes of half a character
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidInput(f"{name}, line {line}, is not Unicode. Save it as UTF-8.") from None
    except UnicodeEncodeError:
        raise InvalidInput(f"{name} has a \\u escape that is half of a character.") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InvalidInput(f"{name} is not valid JSON: {error.msg} ({place}).") from None
    except ValueError:
        raise InvalidInput(f"{name} has a number with too many digits.") from None
    except RecursionError:
        raise too_deep from None
    if json_depth(value) > limits.MAX_JSON_DEPTH:
        raise too_deep
    return value
