"""A process's settings. Each field `name` is read from `SUBLET_NAME`, or else from a TOML file."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
from msgspec import Meta

from sublet import system
from sublet.errors import InvalidInput
from sublet.limits import MAX_CONFIG_BYTES
from sublet_client.config import CONFIG_VARIABLE, read_toml
from sublet_client.local import DEFAULT_DATA
from sublet_client.sizes import parse_size

# The rest is left to the operating system and to Sublet's own processes.
DEFAULT_MEMORY_SHARE = 0.75

DeviceName = Literal["auto", "cpu", "openvino", "cuda", "vllm"]

# Every setting keeps working in later releases, but for these and `worker_addresses`.
BASELINES = ("policy", "preemption", "swapping", "sharing")  # what benchmarks compare with
# The file may give these too. They are no fields, so that no worker is handed them.
KEYS = ("admin_key", "metrics_key", "webhook_url", "webhook_secret")


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    data: str = DEFAULT_DATA
    host: str = "127.0.0.1"
    port: int = 8000
    device: DeviceName = "auto"
    workers: str = ""  # such as "cpu:0-7 cuda:0"; by default, as the machine suggests
    memory: str | None = None
    overhead: str = "128MiB"  # of a worker's memory, for its own code and a pass's activations
    threads: Annotated[int, Meta(ge=1)] | None = None
    isa: str | None = None
    preload: bool = True
    speculation: Literal["on", "off"] = "on"
    swap: str = "4GiB"  # for KV that memory has no room for: on disk, or on the host for a GPU
    # Without progress for this long, a worker is restarted.
    stall_seconds: Annotated[float, Meta(gt=0)] = 30
    # How long a call is held while no worker can run it.
    worker_wait_seconds: Annotated[float, Meta(ge=0)] = 60
    # How long running requests get to finish at a shutdown.
    drain_seconds: Annotated[int, Meta(ge=0)] = 120
    priority_multiplier: str = "2"  # of each tier's prices, as a decimal
    default_multiplier: str = "1"
    flex_multiplier: str = "0.5"
    whole_price_input: str | None = None  # of a whole model that names no backbone
    whole_price_cached: str | None = None
    whole_price_output: str | None = None
    low_credit: str = "1"  # USD, under which a tenant is warned, unless it has its own threshold
    worker_address: str = "127.0.0.1:0"  # that a worker listens on
    worker_host: str | None = None  # and is reached at, if that differs
    worker_name: str | None = None
    cluster_token: str | None = None
    tls_certificate: str | None = None  # these three name PEM files
    tls_key: str | None = None
    tls_authority: str | None = None
    vllm_command: str | None = None  # by default, the `vllm` that is installed beside Sublet
    vllm_flags: str = ""  # for `vllm serve`
    # A cluster's services. Without one, its part is played on this machine, in the data folder.
    database_url: str | None = None  # postgresql://
    redis_url: str | None = None
    s3_url: str | None = None  # s3://bucket/prefix
    s3_endpoint: str | None = None
    artifact_cache: str = "64GiB"  # on each node, of what S3 holds
    log_format: Literal["text", "json"] = "text"
    public_url: str | None = None  # where clients reach the gateways
    # BASELINES and an internal one, which any release may change or drop.
    policy: str = "goodput"
    preemption: Literal["layers", "passes"] = "layers"
    swapping: Literal["groups", "blocks", "no-reuse"] = "groups"
    sharing: Literal["tokens", "none"] = "tokens"
    worker_addresses: str = ""  # "name=address ...", which `sublet serve` gives its processes

    @classmethod
    def from_environment(cls) -> Self:
        if path := os.environ.get(CONFIG_VARIABLE):
            for name, value in _read_config(Path(path)).items():
                os.environ[_variable(name)] = os.environ.get(_variable(name)) or value
        found = {name: os.environ.get(_variable(name)) for name in cls.__struct_fields__}
        try:
            return msgspec.convert({k: v for k, v in found.items() if v}, cls, strict=False)
        except msgspec.ValidationError as error:
            cause = re.sub(r"`\$\.(\w+)`", lambda match: _variable(match[1]), str(error))
            raise InvalidInput(f"Bad setting: {cause}") from None

    def environment(self) -> dict[str, str]:
        """The variables that give a child process these settings."""
        values = msgspec.structs.asdict(self)
        return {_variable(name): str(value) for name, value in values.items() if value is not None}

    def baselines(self) -> list[str]:
        """The variables by which these settings choose a benchmark's baseline."""
        usual = Settings()
        return [_variable(n) for n in BASELINES if getattr(self, n) != getattr(usual, n)]

    def resolved(self) -> Self:
        """With absolute paths, for a process that runs in another folder."""
        names = ("data", "tls_certificate", "tls_key", "tls_authority")
        paths = {name: path for name in names if (path := getattr(self, name))}
        return msgspec.structs.replace(
            self, **{n: str(Path(p).resolve()) for n, p in paths.items()}
        )

    @property
    def memory_bytes(self) -> int:
        if self.memory is None:
            return int(system.usable_memory_bytes() * DEFAULT_MEMORY_SHARE)
        return parse_size(self.memory)

    @property
    def database_path(self) -> Path:
        return Path(self.data) / "sublet.db"

    @property
    def artifacts_folder(self) -> Path:
        return Path(self.data) / "artifacts"


def _read_config(path: Path) -> dict[str, str]:
    values = read_toml(path, MAX_CONFIG_BYTES)
    for name, value in values.items():
        if name not in (*Settings.__struct_fields__, *KEYS):
            raise InvalidInput(f"{path} has {name!r}, which is not a setting.")
        if not isinstance(value, str | int | float) or "\0" in str(value):
            raise InvalidInput(f"In {path}, {name} must be a string, a number, true or false.")
    return {name: str(value) for name, value in values.items()}


def _variable(name: str) -> str:
    return f"SUBLET_{name.upper()}"
