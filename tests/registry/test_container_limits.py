"""CPU quotas and memory limits, read from made-up control group trees."""

import os

import pytest
import torch

from verikern.registry import threads
from verikern.registry.cgroup import cpu_quota, memory_headroom

V1 = "5:memory:/pod/box\n4:cpuset:/other\n3:cpu,cpuacct:/pod/box\n1:name=systemd:/pod/box\n"
V2 = "0::/pod/box\n"


@pytest.fixture
def tree(tmp_path):
    def make(membership, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in {"proc/self/cgroup": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip("\n") + "\n")
        return tmp_path

    return make


@pytest.fixture
def threads_on_64_cores(monkeypatch):
    def count(root, affinity=64, torch_threads=64, **environment):
        for name in ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY"):
            monkeypatch.delenv(name, raising=False)
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(os, "cpu_count", lambda: 64)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
        monkeypatch.setattr(torch, "get_num_threads", lambda: torch_threads)
        monkeypatch.setattr(threads, "cpu_quota", lambda: cpu_quota(root))
        threads._host_limit.cache_clear()
        return threads.thread_count()

    yield count
    threads._host_limit.cache_clear()


def v1_quota(folder, quota):
    return {f"cpu/{folder}/cpu.cfs_quota_us": quota, f"cpu/{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param(V2, {"pod/box/cpu.max": "250000 100000"}, 2, id="v2"),
        pytest.param(V1, v1_quota("pod/box", 250000), 2, id="v1"),
        pytest.param(V1, v1_quota(".", 250000), 2, id="v1, with only its own group mounted"),
        pytest.param("0::/", {"cpu.max": "250000 100000"}, 2, id="v2, in a namespace"),
        pytest.param(
            V2, {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "150000 50000"}, 3, id="parent"
        ),
        pytest.param(V2, {"pod/box/cpu.max": "50000 100000"}, 1, id="half a CPU"),
        pytest.param(V2, {"pod/box/cpu.max": "max 100000"}, 64, id="v2, no quota"),
        pytest.param(V1, v1_quota("pod/box", -1), 64, id="v1, no quota"),
        pytest.param(V2, {"pod/other/cpu.max": "100000 100000"}, 64, id="a sibling's quota"),
    ],
)
def test_threads_keep_within_the_quota(tree, threads_on_64_cores, membership, files, expected):
    assert threads_on_64_cores(tree(membership, files)) == expected


def test_threads_keep_within_the_affinity_and_torchs_count(tmp_path, threads_on_64_cores):
    assert threads_on_64_cores(tmp_path, affinity=4) == 4
    assert threads_on_64_cores(tmp_path, torch_threads=3) == 3


@pytest.mark.parametrize(("bind", "expected"), [("true", 64), ("false", 1), ("FALSE", 1), ("", 1)])
def test_affinity_is_overruled_only_if_openmp_set_it(tmp_path, threads_on_64_cores, bind, expected):
    assert threads_on_64_cores(tmp_path, affinity=1, OMP_PROC_BIND=bind) == expected


def test_forced_threads_end_with_their_block():
    before = threads.thread_count()
    with threads.forced_threads(before + 5):
        assert threads.thread_count() == before + 5
    assert threads.thread_count() == before


def v2_memory(folder, limit, stat):
    return {f"{folder}/memory.max": limit, f"{folder}/memory.stat": stat}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param(V2, v2_memory("pod/box", 1000, "anon 300\nfile 600"), 700, id="v2"),
        pytest.param(
            V1,
            {
                "memory/pod/box/memory.limit_in_bytes": 1000,
                "memory/pod/box/memory.stat": "shmem 1\ntotal_rss 300\ntotal_shmem 50",
            },
            650,
            id="v1",
        ),
        pytest.param(
            V2, v2_memory("pod/box", 1000, "anon 300\nfile 600\nshmem 500"), 200, id="shared memory"
        ),
        pytest.param(
            V2,
            v2_memory("pod/box", 1000, "anon 300") | v2_memory("pod", 2000, "anon 1900"),
            100,
            id="a fuller parent",
        ),
        pytest.param(V2, v2_memory("pod/box", 1000, "anon 1200"), 0, id="over the limit"),
        pytest.param(V2, v2_memory("pod/box", "max", "anon 300"), None, id="no limit"),
    ],
)
def test_memory_headroom(tree, membership, files, expected):
    assert memory_headroom(tree(membership, files)) == expected


def test_a_system_without_control_groups_has_no_limits(tmp_path):
    assert (cpu_quota(tmp_path), memory_headroom(tmp_path)) == (None, None)
