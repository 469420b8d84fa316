"""What the supervisor's children run. Each imports only what it needs, to keep memory small."""

import contextlib
import gc
import os
import socket
import sys
from pathlib import Path

from sublet import system
from sublet.cli.processes import children
from sublet.errors import SubletError, Unavailable
from sublet.platform.observability import log_format
from sublet.settings import Settings


def prepare(settings: Settings, parent_pid: int | None) -> None:
    system.die_with_parent(parent_pid)
    from sublet.billing import low_credit, tiers
    from sublet.platform import data_folder
    from sublet.platform.tenants import admin_key
    from sublet.platform.tenants.webhook import Webhook

    # A bad multiplier, price or webhook stops the start, with its cause.
    tiers.multipliers_percent(settings)
    tiers.whole_model_prices(settings)
    low_credit.default_picousd(settings)
    Webhook.from_environment()
    if data_folder.prepare(settings):
        print(log_format.line(f"Made the admin key, in {admin_key.path(settings)}"))


def gateway(settings: Settings, parent_pid: int | None) -> None:
    system.die_with_parent(parent_pid)
    gc.disable()  # imports make no garbage, and looking for it takes a fifth of their time
    from sublet.api import server
    from sublet.worker import tracing

    gc.enable()
    tracing.start("gateway")
    server.serve(settings, _listener(settings))


def worker(settings: Settings, parent_pid: int | None) -> None:
    if cores := system.parse_numbers(os.environ[children.CORES_VARIABLE]):
        system.pin(cores)
    system.die_with_parent(parent_pid)
    from sublet.simulation.baselines import scheduler_for
    from sublet.worker import service, tracing

    tracing.start("worker")
    beats = int(os.environ[children.BEAT_VARIABLE])
    os.set_blocking(beats, False)

    def beat() -> None:
        with contextlib.suppress(OSError):
            os.write(beats, b"!")

    scheduler = scheduler_for(settings.policy, settings.preemption, settings.sharing)
    service.serve(settings, beat, scheduler)


def jobs(settings: Settings, parent_pid: int | None) -> None:
    from sublet.cli.processes import job_role

    if parent_pid is None:
        _join_cluster(settings)
    # It forks, so it watches its parent without a thread.
    job_role.main(settings, parent_pid)


def demo(settings: Settings, parent_pid: int | None) -> None:
    system.die_with_parent(parent_pid)
    from sublet.cli.processes.demo import set_up

    os.environ.pop("SUBLET_URL", None)  # the demo is for this server, whichever the shell uses
    set_up()


def _listener(settings: Settings) -> socket.socket:
    if descriptor := os.environ.get(children.LISTENER_VARIABLE):
        return socket.socket(fileno=int(descriptor))
    from sublet.cli.processes.supervisor import listen

    _join_cluster(settings)
    return listen(settings.host, settings.port)


def _join_cluster(settings: Settings) -> None:
    from sublet.store.migrate import check_schema

    system.raise_open_file_limit()
    Path(settings.data).mkdir(mode=0o700, parents=True, exist_ok=True)
    with contextlib.suppress(Unavailable):  # it will answer 503 until the database is back
        check_schema(settings)


ROLES = {role.__name__: role for role in (prepare, gateway, worker, jobs, demo)}

if __name__ == "__main__":
    _, name, *parent = sys.argv  # a cluster's process has no parent to watch
    log_format.start(name)
    try:
        ROLES[name](Settings.from_environment(), int(parent[0]) if parent else None)
    except SubletError as error:
        sys.exit(log_format.line(f"Error: {error}", "error"))
