"""Finds other projects' programs, and installs those that are missing."""

import fcntl
import os
import shutil
import subprocess
from pathlib import Path

# Each program's package in conda-forge, and in Debian.
PACKAGES = {
    "postgres": ("postgresql", "postgresql"),
    "redis-server": ("redis-server", "redis-server"),
    "minio": ("minio-server", None),
    "weed": ("seaweedfs", None),
    "nginx": ("nginx", "nginx"),
    "etcd": ("etcd", None),
    "kube-apiserver": ("kubernetes-server", None),
    "kubectl": ("kubernetes-client", None),
    "helm": ("kubernetes-helm", None),
    "docker-compose": ("docker-compose", None),
    "prometheus": ("prometheus", None),
    "chromium": (None, "chromium"),
}
IS_ROOT = os.geteuid() == 0
# Root runs PostgreSQL as another user, who could not read root's home.
CACHES = "/var/cache" if IS_ROOT else os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
CACHE = Path(CACHES) / "sublet"


class Missing(Exception):
    """A program is not here, and cannot be installed."""


def find(program: str) -> Path:
    if path := _installed(program):
        return path
    CACHE.mkdir(parents=True, exist_ok=True)
    causes = []
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for command in _installers(program):
            if not _installed(program):
                done = subprocess.run(command, capture_output=True, text=True)
                causes.append(f"{command[0]} said: {done.stderr.strip()[-300:]}")
    if path := _installed(program):
        return path
    conda, debian = PACKAGES[program]
    cure = "With micromamba on PATH, it would be installed." if conda else f"Install {debian}."
    raise Missing(f"{program} is not on PATH. {' '.join(causes) or cure}")


def _installed(program: str) -> Path | None:
    debian = ["/usr/sbin", *sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)]
    conda, _ = PACKAGES[program]
    folders = [os.environ["PATH"], *debian, *([CACHE / conda / "bin"] if conda else [])]
    found = shutil.which(program, path=os.pathsep.join(map(str, folders)))
    return Path(found).resolve() if found else None


def _installers(program: str) -> list[list[str]]:
    """micromamba comes first, since Debian's packages also start a server for the system."""
    conda, debian = PACKAGES[program]
    commands = []
    if conda and shutil.which("micromamba"):
        flags = ["-qy", "--override-channels", "-c", "conda-forge", "-p", str(CACHE / conda)]
        commands.append(["micromamba", "create", *flags, conda])
    if debian and IS_ROOT and shutil.which("apt-get"):
        commands.append(["apt-get", "update"])
        commands.append(
            ["env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-y", debian]
        )
    return commands
