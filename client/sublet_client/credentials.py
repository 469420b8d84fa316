"""Which server a command talks to, and with what key.

A key that the user did not give in this very command goes only to the server that it came from.
"""

import json
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from sublet_client import config, local
from sublet_client.errors import InvalidInput, Unauthorized

DEFAULT_URL = "http://127.0.0.1:8000"
LOGIN_FORMAT = 1
# A tenant is told its base URL, and may well give that as the server's.
TENANT_PATH = re.compile(r"(/t/[^/]+)?(/v1)?/*$")


class Credentials(NamedTuple):
    url: str
    key: str


def for_tenant(url: str | None = None, key: str | None = None) -> Credentials:
    stored = read_login()
    url = server_url(url) if url else given_url() or (stored.url if stored else local_url())
    if given := (os.environ.get("SUBLET_API_KEY", "") if key is None else key).strip():
        return Credentials(url, given)
    if key is None and stored and _is_same_server(url, stored.url):
        return stored
    raise Unauthorized(f"No key for {url}. Set SUBLET_API_KEY, or run `sublet login`.")


def for_operator() -> Credentials:
    url = given_url()
    if key := os.environ.get("SUBLET_ADMIN_KEY", "").strip():
        return Credentials(url or local_url(), key)
    data = _data_folder()
    running = local.holder_url(data)
    if running and _is_same_server(url or running, running):
        if stored := config.setting("admin_key").strip() or local.stored_admin_key(data):
            return Credentials(running, stored)
        raise Unauthorized("The server was started with SUBLET_ADMIN_KEY. Set it here too.")
    raise Unauthorized(
        f"No server{f' at {url}' if url else ''} is running on the data folder {data}. "
        "Name its folder with SUBLET_DATA, or set SUBLET_URL and SUBLET_ADMIN_KEY."
    )


def given_url() -> str | None:
    url = os.environ.get("SUBLET_URL")
    return server_url(url) if url else None


def local_url() -> str:
    return local.holder_url(_data_folder()) or DEFAULT_URL


def server_url(text: str) -> str:
    if not re.match(r"https?://[^/]", text):
        raise InvalidInput(f"{text!r} is not a server's URL. Write it like {DEFAULT_URL}.")
    return TENANT_PATH.sub("", text.strip(), count=1)


def login_file() -> Path:
    config_home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    return Path(config_home) / "sublet" / "login.json"


def read_login() -> Credentials | None:
    """A file that cannot be understood counts as none: logging in again replaces it."""
    try:
        stored = json.loads(login_file().read_bytes())
        is_known = stored["format"] == LOGIN_FORMAT
        return Credentials(str(stored["url"]), str(stored["key"])) if is_known else None
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None


def save_login(login: Credentials) -> None:
    path = login_file()
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as private:
        json.dump({"format": LOGIN_FORMAT, **login._asdict()}, private)
    Path(private.name).replace(path)


def _data_folder() -> Path:
    return Path(config.setting("data") or local.DEFAULT_DATA)


def _is_same_server(url: str, other: str) -> bool:
    return url.replace("//localhost:", "//127.0.0.1:", 1) == other or url == other
