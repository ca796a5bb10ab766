"""Start Python children by forking a server that has already imported PyTorch, transformers and draftline.

Those imports take a new interpreter ten seconds, and a test of several ranks may start twenty interpreters. While
`Server.fork_exec` stands in for the last step of `subprocess.Popen`, a `python -m` or `python -c` starts at once.

Such a child is a real child of its caller, with the descriptors, environment, process group and `preexec_fn` that were
asked for, so signals and deaths work as they always do. Its own Python children start in the same way. It differs from
a new interpreter in three things: `sys.path` and the hash seed are the server's, and so is whatever a module reads
from the environment on import. Only Linux can do this.
"""

import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import re
import runpy
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import NamedTuple

from draftline.system.processes import python_path

PRELOADED = (
    "draftline.api",
    "draftline.cli",
    "torch.distributed.elastic.agent.server",
    "transformers.models.llama.modeling_llama",
)
PYTHON_FLAGS = re.compile(r"(-[Pu] )*-[Pu]*(?P<mode>[cm]) ")
PR_SET_CHILD_SUBREAPER = 36  # from <linux/prctl.h>
MAX_DESCRIPTORS = 64

real_fork_exec = subprocess._fork_exec


class ForkExecArguments(NamedTuple):
    """The leading arguments of CPython's `_posixsubprocess.fork_exec`. A descriptor or group of -1 is none."""

    command: list
    executables: tuple
    close_fds: bool
    fds_to_keep: tuple[int, ...]
    cwd: str | None
    environment: list[bytes] | None
    stdin_read: int
    stdin_write: int
    stdout_read: int
    stdout_write: int
    stderr_read: int
    stderr_write: int
    error_pipe_read: int
    error_pipe_write: int
    restore_signals: bool
    start_new_session: bool
    process_group: int
    gid: int | None
    groups: list[int] | None
    uid: int | None
    umask: int
    preexec_fn: Callable[[], None] | None


class Request(NamedTuple):
    """The process that a caller wants."""

    mode: str  # "m" or "c", as in Python's flags
    arguments: list[str]  # the module or the code, and what follows it
    environment: dict[bytes, bytes]
    cwd: str
    descriptors: list[int]  # the numbers that the descriptors sent along get in the child
    start_new_session: bool
    process_group: int
    preexec_fn: Callable[[], None] | None


class Server:
    """A caller's handle on a server that descends from it."""

    def __init__(self, control):
        self.control = control
        self._starting = threading.Lock()

    def fork_exec(self, *arguments):
        """Start a process for `Popen`, and return its id. Anything but Python starts in the usual way."""
        given = ForkExecArguments(*arguments[: len(ForkExecArguments._fields)])
        program, *words = map(os.fsdecode, given.command)
        flags = PYTHON_FLAGS.match(" ".join(words))
        if program != sys.executable or not flags:
            return real_fork_exec(*arguments)

        environment = dict(os.environb)
        if given.environment is not None:
            environment = dict(entry.split(b"=", 1) for entry in given.environment)
        process_group = given.process_group
        if process_group == -1:
            process_group = os.getpgrp()
        descriptors = childs_descriptors(given)
        request = Request(
            mode=flags["mode"],
            arguments=words[len(flags[0].split()) :],
            environment=environment,
            cwd=os.path.abspath(given.cwd or "."),
            descriptors=list(descriptors),
            start_new_session=given.start_new_session,
            process_group=process_group,
            preexec_fn=given.preexec_fn,
        )
        return self._start(request, descriptors.values())

    def _start(self, request, descriptors):
        """The server leaves the new process an orphan, which the kernel hands to the nearest subreaper: us."""
        prctl = ctypes.CDLL(None).prctl
        channel, childs_end = socket.socketpair()
        with self._starting, channel:
            prctl(PR_SET_CHILD_SUBREAPER, 1)
            try:
                with childs_end:
                    socket.send_fds(self.control, [b"?"], [childs_end.fileno(), *descriptors])
                channel.sendall(pickle.dumps(request))
                with channel.makefile("rb") as replies:
                    return pickle.load(replies)
            finally:
                prctl(PR_SET_CHILD_SUBREAPER, 0)


def childs_descriptors(given):
    """Return, for each descriptor that the child is to have, which of ours it copies."""
    descriptors = {number: number for number in (0, 1, 2, *given.fds_to_keep)}
    del descriptors[given.error_pipe_write]  # `Popen` waits for an exec to close it
    for number, redirected in enumerate((given.stdin_read, given.stdout_write, given.stderr_write)):
        if redirected != -1:
            descriptors[number] = redirected
    return descriptors


def start_server():
    """Return a `Server` and its process, which ends when `control` is closed."""
    control, servers_end = socket.socketpair()
    with servers_end:
        process = subprocess.Popen(
            [sys.executable, "-u", "-P", __file__],
            env=os.environ | {"PYTHONPATH": python_path()},
            stdin=servers_end,
            process_group=0,
        )
    return Server(control), process


def serve():
    """Fork a process for each request on standard input. Only those processes return, each with its request."""
    control = socket.socket(fileno=os.dup(0))
    while True:
        message, descriptors, _, _ = socket.recv_fds(control, 1, MAX_DESCRIPTORS)
        if not message:
            os._exit(0)
        go_between = os.fork()
        if go_between == 0:
            control.close()
            become_orphan()
            return become_child(descriptors[0], descriptors[1:])
        for descriptor in descriptors:
            os.close(descriptor)
        os.waitpid(go_between, 0)


def become_orphan():
    """Fork, and go on in the new process once the old one has ended."""
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        os.sched_yield()


def become_child(channel_descriptor, descriptors):
    """Do what `Popen` does between fork and exec, and tell the caller this process's id."""
    with socket.socket(fileno=channel_descriptor) as channel:
        with channel.makefile("rb") as requests:
            request = pickle.load(requests)
        os.chdir(request.cwd)
        os.environb.clear()
        os.environb.update(request.environment)
        if request.start_new_session:
            os.setsid()
        else:
            os.setpgid(0, request.process_group)
        if request.preexec_fn:
            request.preexec_fn()
        channel.sendall(pickle.dumps(os.getpid()))

    # By way of higher numbers, because one that is wanted may be in use by another that is still to be moved.
    first_free = max(request.descriptors) + 1
    copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, first_free) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for copy, number in zip(copies, request.descriptors, strict=True):
        os.dup2(copy, number)
        os.close(copy)
    return request


def fork_own_server(request):
    """Return True in a new server for this process's children, which holds none of its descriptors."""
    control, servers_end = socket.socketpair()
    if os.fork():
        servers_end.close()
        subprocess._fork_exec = Server(control).fork_exec
        return False
    control.close()
    for number in request.descriptors[3:]:
        os.close(number)
    with servers_end, open(os.devnull, "w") as nothing:
        os.dup2(servers_end.fileno(), 0)
        os.dup2(nothing.fileno(), 1)
        os.dup2(nothing.fileno(), 2)
    return True


def run(request):
    """Run the module or the code as a new interpreter would, which has its own random numbers and thread count."""
    import numpy as np
    import torch

    np.random.seed()
    torch.seed()
    if num_threads := os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(int(num_threads))
    sys.argv[:] = request.arguments
    if request.mode == "c":
        exec(request.arguments[0], {"__name__": "__main__"})
    else:
        if not hasattr(sys.modules.get(request.arguments[0]), "__path__"):
            sys.modules.pop(request.arguments[0], None)  # or runpy warns that it runs a module for the second time
        runpy.run_module(request.arguments[0], run_name="__main__", alter_sys=True)


def main():
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()  # a collection in a child would copy every page that it walks
    gc.enable()
    request = serve()
    while fork_own_server(request):
        request = serve()
    run(request)


if __name__ == "__main__":
    importlib.import_module("tests.warm").main()  # under the name by which requests are pickled
