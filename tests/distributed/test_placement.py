"""Which transport settings each way of placing ranks gets."""

from types import SimpleNamespace

import torch
import torch.distributed as dist

from draftline.distributed.placement import Placement, gather_placements, take_placement, transport_settings


def settings_by_rank(places, ranks_per_node, **environment):
    placements = [Placement(*place.split("/")) for place in places]
    environment["LOCAL_WORLD_SIZE"] = str(ranks_per_node)
    return [transport_settings(placements, rank, environment) for rank in range(len(places))]


def test_slurm_tasks_that_each_see_one_gpu_keep_infiniband(monkeypatch):
    store = dist.HashStore()
    chosen = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    store.set("placement/0", '["other node", "GPU-a"]')
    store.set("placement/1", '["other node", "GPU-b"]')
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid="GPU-c"))
    monkeypatch.setenv("LOCAL_RANK", "1")
    placements = gather_placements(store, 2, 3, take_placement(on_gpu=True))
    assert chosen == [0]
    assert [placement.gpu_uuid for placement in placements] == ["GPU-a", "GPU-b", "GPU-c"]
    for rank in range(3):
        assert transport_settings(placements, rank, {"LOCAL_WORLD_SIZE": "2"}) == {}


def test_ranks_on_one_gpu_pass_for_separate_hosts_on_loopback():
    settings = settings_by_rank(["a/0"] * 3, 3)
    assert len({one["NCCL_HOSTID"] for one in settings}) == 3
    assert all(one["NCCL_IB_DISABLE"] == "1" and one["NCCL_SOCKET_IFNAME"].startswith("lo") for one in settings)


def test_sharing_on_one_node_puts_every_node_on_sockets():
    settings = settings_by_rank(["a/0", "a/0", "b/1", "b/2"], 2)
    assert ["NCCL_HOSTID" in one for one in settings] == [True, True, False, False]
    assert all(one["NCCL_IB_DISABLE"] == "1" for one in settings)


def test_a_users_settings_are_kept():
    own = {"NCCL_HOSTID": "pod", "NCCL_IB_DISABLE": "0", "GLOO_SOCKET_IFNAME": "eth1", "NCCL_SOCKET_IFNAME": "eth1"}
    settings = settings_by_rank(["a/0", "a/0", "b/1", "b/2"], 2, **own)
    assert settings == [{"NCCL_HOSTID": "pod-0"}, {"NCCL_HOSTID": "pod-1"}, {}, {}]
    # A job script may set LOCAL_WORLD_SIZE to the number of all tasks.
    assert settings_by_rank(["a/0", "b/1"], 2, **own) == [{}, {}]


def test_ranks_on_a_cpu_share_no_gpu():
    settings = transport_settings([Placement("a", None)] * 2, 0, {"LOCAL_WORLD_SIZE": "2"})
    assert set(settings) == {"GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"}
