"""The commands that turn into a server: the whole of one, or one of a cluster's processes."""

import os
import re
import sys
from typing import Annotated, NoReturn

from typer import Option

from sublet.cli.options import Config, Data, Device, read_settings
from sublet.errors import InvalidInput
from sublet.platform.tenants import admin_key
from sublet.settings import Settings
from sublet_client.config import CONFIG_VARIABLE

Host = Annotated[str | None, Option(help="The address to bind.  [default: 127.0.0.1]")]
Port = Annotated[int | None, Option(help="0 takes any free port.  [default: 8000]")]
PublicUrl = Annotated[
    str | None, Option(metavar="URL", help="Where clients reach it, if that is through a proxy.")
]
PUBLIC_URL = re.compile(r"https?://[^\s/?#@]+(/[^\s?#]*)?")


def serve(
    data: Data = None,
    host: Host = None,
    port: Port = None,
    device: Device = None,
    memory: Annotated[
        str | None,
        Option(metavar="SIZE", help="For the workers, like 8GiB.  [default: 75% of all]"),
    ] = None,
    worker: Annotated[
        list[str] | None,
        Option(
            metavar="DEVICE[:IDS]",
            help="Start this worker, like cpu:0-7 or cuda:0. Give it once for each.  "
            "[default: one for each NUMA node and GPU]",
        ),
    ] = None,
    public_url: PublicUrl = None,
    config: Config = None,
    demo: Annotated[
        bool, Option("--demo", help="Add a small backbone and a tenant, and log in.")
    ] = False,
) -> None:
    """Run the whole platform on this machine (operator)."""
    flags = {"data": data, "host": host, "port": port, "device": device, "memory": memory}
    workers = " ".join(worker) if worker else None
    settings = read_settings(config, **flags, public_url=public_url, workers=workers)
    _become(settings, "supervisor", *(["--demo"] if demo else []))


def gateway(
    data: Data = None,
    host: Host = None,
    port: Port = None,
    public_url: PublicUrl = None,
    config: Config = None,
) -> None:
    """Run one of a cluster's gateways (operator)."""
    settings = read_settings(config, data=data, host=host, port=port, public_url=public_url)
    _check_services(settings, "database_url", "redis_url", "s3_url")
    if not os.environ.get(admin_key.VARIABLE):
        raise InvalidInput(f"A cluster's gateways share one admin key. Set {admin_key.VARIABLE}.")
    _check_security(settings)
    _become(settings, "roles", "gateway")


def worker(data: Data = None, config: Config = None) -> None:
    """Run this machine's workers in a cluster (operator)."""
    settings = read_settings(config, data=data)
    _check_services(settings, "redis_url", "s3_url")
    _become(settings, "workforce")


def jobs(data: Data = None, config: Config = None) -> None:
    """Run a cluster's builds, batches and periodic work (operator)."""
    settings = read_settings(config, data=data)
    _check_services(settings, "database_url", "redis_url", "s3_url")
    _check_security(settings)
    _become(settings, "roles", "jobs")


def _become(settings: Settings, module: str, *arguments: str) -> NoReturn:
    """A fresh interpreter in this process gives back the memory of the command line's libraries."""
    if settings.public_url and not PUBLIC_URL.fullmatch(settings.public_url):
        raise InvalidInput("The public URL must look like https://host or https://host:port/path.")
    environment = os.environ | settings.environment()
    environment.pop(CONFIG_VARIABLE, None)
    command = [sys.executable, "-P", "-m", f"sublet.cli.processes.{module}", *arguments]
    os.execve(sys.executable, command, environment)


def _check_services(settings: Settings, *needed: str) -> None:
    if missing := [f"SUBLET_{name.upper()}" for name in needed if not getattr(settings, name)]:
        raise InvalidInput(
            f"A cluster needs {', '.join(missing)}. For one machine, use `sublet serve`."
        )
    if not re.match("(rediss?|unix)://", str(settings.redis_url)):
        raise InvalidInput("SUBLET_REDIS_URL must look like redis://:password@host:6379/0.")


def _check_security(settings: Settings) -> None:
    """Or the process would start, and then reach no worker."""
    from sublet.worker.rpc import security

    security.metadata(settings)
    security.trust(settings)
