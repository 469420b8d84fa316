"""One attempt at a build: fetch, pack, publish. It runs in a process of its own."""

import shutil
import time
from functools import cache, partial
from pathlib import Path

import msgspec

from sublet import system
from sublet.deltas import lora
from sublet.functions import backbone_build, pipeline, releases, succession, version_build
from sublet.functions.collection import ClaimingArtifacts
from sublet.functions.contents import check_model, contents_of
from sublet.functions.specs import GRAPH_KINDS, BackboneSpec, FunctionSpec, Spec
from sublet.platform import faults
from sublet.platform.building import sources
from sublet.platform.jobs import jobs, staging
from sublet.platform.jobs.jobs import Job
from sublet.platform.jobs.staging import Staging
from sublet.platform.tenants import audit, storage
from sublet.settings import Settings
from sublet.store.artifacts import Artifacts
from sublet.store.database import Database
from sublet_client.folders import ADAPTER_CONFIG

REPORT_EVERY_S = 0.25
DOWNLOAD = "download"  # outside the scratch folder, so that the next attempt carries it on


class Reporter:
    """Records each new stage at once, and the progress within one now and then.

    Each report also stops a build that is filling the disk.
    """

    def __init__(self, database: Database, job: Job, folder: Staging) -> None:
        self._database, self._job, self._folder = database, job, folder
        self._stage: str | None = None
        self._reported_s = 0.0
        with database.reading() as connection:
            is_operators = job.owner == jobs.OPERATOR
            self._others_bytes = 0 if is_operators else storage.others_bytes(connection, job.owner)

    def check_disk(self, coming_bytes: int = 0) -> None:
        self._folder.check_disk(coming_bytes + self._others_bytes)

    def __call__(self, stage: str, done: float) -> None:
        if stage != self._stage or time.monotonic() - self._reported_s >= REPORT_EVERY_S:
            self.check_disk()
            with faults.despite_outage(), self._database.writing(serial=False) as connection:
                jobs.report(connection, self._job, stage, round(done, 3))
            self._stage, self._reported_s = stage, time.monotonic()


def attempt(settings: Settings, database: Database, store: Artifacts, job: Job) -> None:
    """Only an outage is raised. It leaves the job unfinished."""
    with staging.claimed(settings, job.id) as folder:
        try:
            _build(settings, database, store, job, folder)
        except jobs.Superseded:
            return  # the folder may be another attempt's now
        except pipeline.Outdated:
            with database.writing() as connection:
                jobs.requeue(connection, job)
            return
        except Exception as error:
            if faults.is_outage(error):
                raise
            if isinstance(error, OSError) and error.errno in faults.DISK_FULL:
                for part in (folder.scratch, folder.root / DOWNLOAD):  # room to record the failure
                    shutil.rmtree(part, ignore_errors=True)
            with database.writing() as connection:
                if not jobs.fail(connection, job, faults.explain(error, job.id)):
                    return
                audit.settle(connection)
        folder.remove()


def _build(
    settings: Settings, database: Database, store: Artifacts, job: Job, folder: Staging
) -> None:
    spec: Spec = msgspec.json.decode(job.spec, type=Spec)
    staging.fetch(settings, job, folder)
    progress = Reporter(database, job, folder)
    if spec.source and not any(folder.files.iterdir()):
        _download(settings, database, job, spec, folder, progress)
    folder.token.unlink(missing_ok=True)
    if isinstance(spec, FunctionSpec):
        _check_lane(database, job, spec, folder.files)
    if lora.is_adapter(folder.files):  # which is packed with no report on the way
        progress.check_disk(sum(path.stat().st_size for path in folder.files.iterdir()))
    artifacts = ClaimingArtifacts(store, database, job.id, folder.scratch)
    build = pipeline.Build(
        job.id, folder.files, folder.calibration, settings, database, artifacts, progress
    )
    progress("packing", 0.0)
    if isinstance(spec, BackboneSpec):
        publish = backbone_build.run(build, spec)
    else:
        publish = version_build.run(build, spec)
    with database.writing() as connection:
        jobs.succeed(connection, job, publish(connection))
        audit.settle(connection)


def _check_lane(database: Database, job: Job, spec: FunctionSpec, folder: Path) -> None:
    """Hand a whole model to its own lane. The files and the live version say which that is."""
    contents = contents_of(folder)
    with database.reading() as connection:
        live = releases.live_version(connection, spec.tenant_id, spec.name)
    kind = succession.resolve(spec, contents, live).kind
    lane = "model" if kind in GRAPH_KINDS else kind
    if lane not in ("lora", job.lane):
        with database.writing() as connection:
            jobs.requeue(connection, job, lane=lane)
        raise jobs.Superseded


def _download(
    settings: Settings,
    database: Database,
    job: Job,
    spec: Spec,
    folder: Staging,
    progress: Reporter,
) -> None:
    """The files appear all at once, so an attempt that finds them need not fetch them again."""
    into = folder.root / DOWNLOAD
    report = partial(progress, "downloading")
    report(0.0)
    if isinstance(spec, BackboneSpec):
        check = partial(backbone_build.read_shape, settings)
        sources.fetch(settings, database, spec, None, into, report, check)
    else:
        with database.reading() as connection:
            room_bytes = releases.room_bytes(connection, spec.tenant_id)

        @cache
        def check_lane() -> None:
            """The settings come first, so the first weights show whether this is a whole model."""
            if not (into / ADAPTER_CONFIG).exists():
                _check_lane(database, job, spec, into)

        def watch(done: float) -> None:
            check_lane()
            releases.check_room(sum(path.stat().st_size for path in into.iterdir()), room_bytes)
            report(done)

        token = folder.read_token(job.token_pad) if job.token_pad else None
        sources.fetch(settings, database, spec, token, into, watch, check_model)
    for path in into.iterdir():
        system.sync(path)
    into.replace(folder.files)
    system.sync(folder.root)
