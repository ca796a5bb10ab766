"""A rank for the launcher that needs no PyTorch. The payload lists a behaviour for each rank."""

import json
import os
import signal
import sys
import time
from pathlib import Path


def send(**message):
    os.write(int(sys.argv[2]), f"{json.dumps(message)}\n".encode())


def save_and_stop(number, frame):
    print("saved")
    send(kind="stopped", signal_number=number)
    os._exit(0)


def fail_to_save(number, frame):
    send(kind="failure", text="The disk is full.", absent_ranks=[])
    os._exit(1)


behaviour = json.loads(Path(sys.argv[1], "payload").read_text())[int(os.environ["RANK"])]
signal.signal(signal.SIGUSR1, lambda number, frame: print("stacks"))
if behaviour == "train":
    signal.signal(signal.SIGTERM, save_and_stop)
if behaviour == "fail to save":
    signal.signal(signal.SIGTERM, fail_to_save)
if behaviour == "miss rank 2":
    send(kind="failure", text="timed out", absent_ranks=[2])
    os._exit(75)
send(kind="event", event=os.getpid())
time.sleep(60)
