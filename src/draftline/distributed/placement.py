"""Where each rank runs, and the NCCL and gloo settings that follow from that."""

import json
import os
import socket
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist


class Placement(NamedTuple):
    """The hardware under one rank. A device index would not do: under Slurm, each task may see its GPU as device 0."""

    host: str
    gpu_uuid: str | None  # None on a CPU


def take_placement(on_gpu: bool) -> Placement:
    """Make this rank's GPU the current one, and return where the rank is. With more ranks than GPUs, ranks share."""
    if not on_gpu:
        return Placement(socket.gethostname(), None)
    device_index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
    torch.cuda.set_device(device_index)
    gpu_uuid = str(torch.cuda.get_device_properties(device_index).uuid)
    return Placement(socket.gethostname(), gpu_uuid)


def gather_placements(store: dist.Store, rank: int, world_size: int, own: Placement) -> list[Placement]:
    """Return every rank's placement, by rank. All ranks call this."""
    store.set(f"placement/{rank}", json.dumps(own))
    entries = store.multi_get([f"placement/{other}" for other in range(world_size)])
    return [Placement(*json.loads(entry)) for entry in entries]


def transport_settings(placements: Sequence[Placement], rank: int, environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that a rank must add to its `environment` before it connects."""
    settings = {}

    num_hosts = len({placement.host for placement in placements})
    if num_hosts == 1 and int(environment["LOCAL_WORLD_SIZE"]) == len(placements):
        # Loopback always works within a node and lets no stranger in, so it wins over a cluster's usual interface.
        loopback = "lo" if sys.platform == "linux" else "lo0"
        settings["GLOO_SOCKET_IFNAME"] = loopback
        settings["NCCL_SOCKET_IFNAME"] = loopback

    ranks_on_gpu = Counter(placement for placement in placements if placement.gpu_uuid)
    hosts_that_share = {placement.host for placement, count in ranks_on_gpu.items() if count > 1}
    if placements[rank].host in hosts_that_share:
        # NCCL refuses two ranks on one GPU, unless they seem to be on different hosts.
        host_id = environment.get("NCCL_HOSTID", "draftline")
        settings["NCCL_HOSTID"] = f"{host_id}-{rank}"
    if hosts_that_share and "NCCL_IB_DISABLE" not in environment:
        # Those ranks then talk through sockets, and NCCL needs all ranks to use one kind of network.
        settings["NCCL_IB_DISABLE"] = "1"
    return settings
