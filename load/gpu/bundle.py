"""Prepares a folder that checks and measures a GPU host which has no network. See its `run`.

It holds the source, and wheels of the versions that are installed here.
"""

import argparse
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from load.page import results

MOST_BYTES = 64 << 20
SOURCES = (
    "CMakeLists.txt",
    "README.md",
    "pyproject.toml",
    "client",
    "docs",
    "load",
    "src",
    "testbed",
    "tests",
)
TOOLS = ("gguf", "pytest-timeout", "pytest-xdist")
BUILDERS = ("nanobind", "scikit-build-core", "pathspec")  # which only a build's environment has
# The host has NumPy with its torch. The others serve clusters, embeddings and AMX.
LEFT_OUT = {"numpy", "boto3", "celery", "onnxruntime", "openvino", "psycopg", "redis"}
# Nothing is downloaded, and the host's transformers may need its own version.
LEFT_OUT |= {"huggingface-hub"}
GLIBC_VERSIONS = range(5, 35)


def needed(name: str, found: set[str]) -> set[str]:
    """Adds a package to `found`, with all that it requires."""
    if (name := canonicalize_name(name)) not in found | LEFT_OUT:
        found.add(name)
        for requirement in map(Requirement, metadata.requires(name) or []):
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                needed(requirement.name, found)
    return found


def download_wheels(folder: Path, python: str) -> None:
    names = needed("sublet", set())
    for tool in TOOLS:
        needed(tool, names)
    platforms = [f"manylinux_2_{minor}_x86_64" for minor in GLIBC_VERSIONS]
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    command += ["--only-binary=:all:", "--python-version", python]
    command += [f"--platform={one}" for one in (*platforms, "manylinux2014_x86_64")]
    pins = [f"{name}=={metadata.version(name)}" for name in sorted(names - {"sublet"})]
    lock = ["--constraint", results.ROOT / "constraints.txt"]
    subprocess.run([*command, *lock, *pins, *BUILDERS], check=True)


def copy_source(folder: Path) -> None:
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", *SOURCES]
    for name in subprocess.check_output(listing, cwd=results.ROOT, text=True).split("\0")[:-1]:
        if (results.ROOT / name).exists() and not name.startswith(str(results.FOLDER)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(results.ROOT / name, folder / name)
    shutil.copy(Path(__file__).with_name("run.sh"), folder / "run")
    (folder / "COMMIT").write_text(results.commit())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new one")
    parser.add_argument("--python", default="3.12", help="the host's version (%(default)s)")
    options = parser.parse_args()
    options.folder.mkdir(parents=True)
    copy_source(options.folder)
    download_wheels(options.folder / "wheels", options.python)
    size_bytes = sum(path.stat().st_size for path in options.folder.rglob("*"))
    if size_bytes > MOST_BYTES:
        sys.exit(f"{options.folder} has {size_bytes >> 20} MiB, of {MOST_BYTES >> 20} at most.")
    print(f"Copy {options.folder} ({size_bytes >> 20} MiB) to the GPU's host, and start its `run`.")


if __name__ == "__main__":
    main()
