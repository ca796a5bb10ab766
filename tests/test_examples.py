"""The Slurm example's handling of signals, against stand-ins for Slurm's commands."""

import os
import subprocess
from pathlib import Path

import pytest

from draftline.cli import parse

SCRIPT = Path(__file__).parents[1] / "examples/train.sbatch"

# The step sends $SIGNAL to the script once that waits, and takes a moment to save when it is stopped.
STAND_INS = {
    "srun": """
        echo "$@" > arguments
        if [ -z "$SIGNAL" ]; then exit "$STATUS"; fi
        kill -"$SIGNAL" $PPID
        while [ "$SIGNAL" = USR1 ] && [ ! -e stop ]; do sleep 0.01; done
        sleep 0.2
        echo saved >> events
        exit "$STATUS"
    """,
    "scancel": "touch stop",
    "scontrol": 'if [ "$1" = requeue ]; then echo requeued >> events; else echo node-1; echo node-2; fi',
}


@pytest.mark.parametrize(
    ("signal", "status", "events"),
    [("", 0, []), ("", 1, []), ("TERM", 1, ["saved"]), ("USR1", 1, ["saved", "requeued"]), ("USR1", 0, ["saved"])],
)
def test_the_slurm_script_waits_for_the_save_and_requeues_only_when_out_of_time(tmp_path, signal, status, events):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "events").touch()
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "node-[1-2]", "SLURM_JOB_NUM_NODES": "2"}
    environment = job | {"PATH": f"{tmp_path}:{os.defpath}", "SIGNAL": signal, "STATUS": str(status)}
    finished = subprocess.run(["bash", SCRIPT, "answers.jsonl", "run"], cwd=tmp_path, env=environment, timeout=60)
    assert finished.returncode == status
    assert (tmp_path / "events").read_text().split() == events

    torchrun, _, train = (tmp_path / "arguments").read_text().partition(" -m draftline ")
    assert "--rdzv-endpoint node-1:29400" in torchrun
    config = parse(train.split()).config
    assert config.target_ranks + config.drafter_ranks == 16
