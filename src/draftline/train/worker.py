"""A rank's work on a job. Run as a module, this is the entry point of each rank that the launcher starts."""

from typing import Any, NoReturn

import torch

from draftline.distributed.child import LaunchedProcess
from draftline.distributed.network import Network
from draftline.run.job import Job
from draftline.train.loop import Listener
from draftline.train.roles import play_role, shortages_explained


def run_job(job: Job, network: Network, listen: Listener) -> None:
    """Play this rank's role, and put a lack of memory or disk into words that suit that role."""
    is_target = job.layout.is_target(network.rank)
    is_colocated = job.layout.num_targets == 0
    with shortages_explained(is_target, is_colocated):
        play_role(job, network, listen)


def main() -> NoReturn:
    """Run the job in the launcher's payload. Rows of metrics go back to the launcher as events."""
    process = LaunchedProcess()
    job = Job.from_json(process.payload)

    def listen(row: dict[str, Any], is_saved: bool) -> None:
        process.send_event({"row": row, "is_saved": is_saved})

    process.run(
        layout=job.layout,
        log_path=job.folder.log_of(process.rank),
        timeout=job.config.timeout,
        on_gpu=job.config.device != "cpu" and torch.cuda.is_available(),
        role=lambda network: run_job(job, network, listen),
    )


if __name__ == "__main__":
    main()
