"""The check that every node has the same target. Each node fetches its own copy."""

import os

from draftline.distributed.group import RankGroup
from draftline.errors import InputError
from draftline.run.job import Job
from draftline.target.fingerprint import fingerprint
from draftline.target.source import Source


def check_same_target(job: Job, source: Source, everyone: RankGroup) -> None:
    """Refuse, on every rank, if some node's target differs from the main rank's. Every rank calls this."""
    if everyone.size == 1:
        return
    differs = False
    if _speaks_for_another_node(everyone.index, job.layout.main_rank):
        everyone.watchdog.pause()  # the weights may have to be downloaded first
        differs = fingerprint(source) != job.target_fingerprint
    verdicts = everyone.gather([differs])[:, 0].tolist()
    names = [job.layout.name(rank) for rank, verdict in enumerate(verdicts) if verdict]
    if names:
        raise InputError(
            f"--target {job.config.target} has other weights or settings on the node of {', '.join(names)} than on "
            f"that of {job.layout.name(job.layout.main_rank)}. Put the same files on every node."
        )


def _speaks_for_another_node(rank: int, main_rank: int) -> bool:
    """Whether `rank` is the first of a node other than the main rank's, whose fingerprint the job already has."""
    if int(os.environ["LOCAL_RANK"]) != 0:
        return False
    ranks_of_node = range(rank, rank + int(os.environ["LOCAL_WORLD_SIZE"]))
    return main_rank not in ranks_of_node
