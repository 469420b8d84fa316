"""One attempt at a build: fetch, pack, publish. It runs in a process of its own."""

import shutil
import time
from functools import partial

import msgspec

from sublet import system
from sublet.deltas import lora
from sublet.functions import backbone_build, pipeline, releases, version_build
from sublet.functions.collection import ClaimingArtifacts
from sublet.functions.specs import BackboneSpec, Spec
from sublet.loader.config import read_architecture
from sublet.platform import faults
from sublet.platform.building import sources
from sublet.platform.jobs import jobs, staging
from sublet.platform.jobs.jobs import Job
from sublet.platform.jobs.staging import Staging
from sublet.settings import Settings
from sublet.store.artifacts import Artifacts
from sublet.store.database import Database

REPORT_EVERY_S = 0.25


class Reporter:
    """Records each new stage at once, and the progress within one now and then.

    Each report also stops a build that is filling the disk.
    """

    def __init__(self, database: Database, job: Job, folder: Staging) -> None:
        self._database, self._job, self._folder = database, job, folder
        self._stage: str | None = None
        self._reported_s = 0.0

    def __call__(self, stage: str, done: float) -> None:
        if stage != self._stage or time.monotonic() - self._reported_s >= REPORT_EVERY_S:
            self._folder.check_disk()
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
        except Exception as error:
            if faults.is_outage(error):
                raise
            if isinstance(error, OSError) and error.errno in faults.DISK_FULL:
                shutil.rmtree(folder.scratch, ignore_errors=True)  # room to record the failure
            with database.writing() as connection:
                if not jobs.fail(connection, job, faults.explain(error, job.id)):
                    return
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
    if lora.is_adapter(folder.files):  # which is packed with no report on the way
        folder.check_disk(sum(path.stat().st_size for path in folder.files.iterdir()))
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


def _download(
    settings: Settings,
    database: Database,
    job: Job,
    spec: Spec,
    folder: Staging,
    progress: Reporter,
) -> None:
    """The files appear all at once, so an attempt that finds them need not fetch them again."""
    into = folder.scratch / "download"
    report = partial(progress, "downloading")
    report(0.0)
    if isinstance(spec, BackboneSpec):
        check = partial(backbone_build.read_shape, settings)
        sources.fetch(settings, database, spec, None, into, report, check)
    else:
        with database.reading() as connection:
            room_bytes = releases.room_bytes(connection, spec.tenant_id)

        def watch(done: float) -> None:
            """The settings come first, so the first weights show what kind of model this is."""
            kind = spec.kind(lora.is_adapter(into))
            if kind != "lora" and job.lane != kind:
                with database.writing() as connection:
                    jobs.requeue(connection, job, lane=kind)
                raise jobs.Superseded
            releases.check_room(sum(path.stat().st_size for path in into.iterdir()), room_bytes)
            report(done)

        token = folder.read_token(job.token_pad) if job.token_pad else None
        sources.fetch(settings, database, spec, token, into, watch, read_architecture)
    for path in into.iterdir():
        system.sync(path)
    into.replace(folder.files)
    system.sync(folder.root)
