"""The process that runs jobs, under `sublet serve` and as `sublet jobs`.

The libraries of a build are imported here, once, which saves each deploy most of a second.
"""

import os

from sublet.platform.building import builds
from sublet.platform.jobs.job_process import JobProcess
from sublet.platform.jobs.jobs import Job
from sublet.settings import Settings
from sublet.store.database import Database
from sublet.store.opening import open_artifacts

BUILD_NICENESS = 10  # answers come first


def main(settings: Settings, parent_pid: int | None) -> None:
    """Run jobs until SIGTERM, or until `parent_pid` is no longer this process's parent.

    It forks, so its caller must have started no thread and no gRPC.
    """
    JobProcess(settings, parent_pid, attempt).run()


def attempt(settings: Settings, job: Job) -> None:
    if job.lane == "batch":
        # Here, after the fork: gRPC would not survive one, and an idle server needs none of it.
        from sublet.api.openai.calls import answer
        from sublet.platform.batch import batch_run

        batch_run.attempt(settings, job, answer)
    else:
        os.nice(BUILD_NICENESS)
        builds.attempt(settings, Database.open(settings), open_artifacts(settings), job)
