"""Ranks that go through `train_under_torchrun` over real gloo, with a script in place of the model.

Each marks the phase that it has reached with a file, and is held in the scenario's phase until there is a file "go".
"""

import os
import time
from types import SimpleNamespace

from draftline.distributed import roll_call
from draftline.distributed.layout import Layout
from draftline.distributed.stopping import StopRequest
from draftline.errors import InputError, Stopped, exit_status
from draftline.train import launch, worker

LAYOUT = Layout(1, 2)


def run_rank(folder, environment, hold_in, fail_in, timeout):
    os.environ.update(environment)
    rank = int(os.environ["RANK"])
    os.dup2(os.open(folder / f"stderr-{rank}", os.O_WRONLY | os.O_CREAT), 2)

    def reach(phase, keep_busy=lambda: None):
        (folder / f"{phase}-{rank}").touch()
        while phase == hold_in and not (folder / "go").exists():
            keep_busy()
            time.sleep(0.02)
        if phase == fail_in:
            raise InputError(f"Refused while {phase}.")

    def resolve_job(*arguments):
        reach("preparing")
        return SimpleNamespace(to_json=lambda: "{}")

    def run_job(job, network, listen):
        reach("loading")
        network.everyone.gather()
        network.watchdog.started_up()
        if LAYOUT.is_target(rank):  # it has sent its last round
            reach("sent")
            return
        stop = StopRequest()
        with stop.listening():
            reach("training", keep_busy=network.watchdog.progress)
            signal_number = int(network.drafters.gather([stop.signal_number]).max())
            reach("saved")
        if signal_number:
            raise Stopped(signal_number)

    def finish(job, source):
        reach("closing")
        return "result"

    roll_call._SECONDS_BETWEEN_POLLS = 0.05
    roll_call._SECONDS_TO_ANSWER = 1.0
    launch.resolve_job = resolve_job
    launch.Job = SimpleNamespace(from_json=lambda text: None)
    worker.run_job = run_job
    config = SimpleNamespace(out=str(folder / "run"), target_ranks=1, timeout=timeout)
    try:
        result = launch.train_under_torchrun(config, None, LAYOUT, False, launch.Hooks(None, None, finish))
    except Stopped as stopped:
        os._exit(exit_status(stopped))
    (folder / f"returned-{rank}").write_text(str(result))
