"""Limits as containers and job schedulers set them, in fake /proc and cgroup directories of a large host."""

from types import SimpleNamespace

import pytest

from formatbench.benchmark.machine import describe_machine
from formatbench.loading.loader import _get_default_worker_count
from formatbench.process import limits

GB = 10**9
V2 = "30 25 0:26 / {0}/unified rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 25 0:27 ROOT {0}/memory rw - cgroup cgroup rw,memory\n"
    "32 25 0:28 ROOT {0}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 25 0:29 ROOT {0}/cpuset rw - cgroup cgroup rw,cpuset\n"
)
IN_V1 = "5:cpuset:/\n4:memory:/docker/a:b\n3:cpu,cpuacct:/docker/a:b\n0::/\n"
NO_LIMIT = 9223372036854771712

CASES = {
    "no cgroups": ("", "", {}, 64, 512 * GB),
    "v2, unlimited": (
        "0::/job\n",
        V2,
        {"unified/job/memory.max": "max", "unified/job/cpu.max": "max 100000"},
        *(64, 512 * GB),
    ),
    "v2, a container": (
        "0::/\n",
        V2,
        {"unified/memory.max": 16 * GB, "unified/cpu.max": "250000 100000"},
        *(3, 16 * GB),
    ),
    "v2, limited from above": (
        "0::/job/step\n",
        V2,
        {
            "unified/job/step/memory.max": 32 * GB,
            "unified/job/memory.high": 8 * GB,
            "unified/job/cpu.max": "10000 100000",
        },
        *(1, 8 * GB),
    ),
    "v2, more than the host has": (
        "0::/\n",
        V2,
        {"unified/memory.max": 900 * GB, "unified/cpu.max": "9900000 100000"},
        *(64, 512 * GB),
    ),
    "v1, a container": (
        IN_V1,
        V1.replace("ROOT", "/docker/a:b") + V2,
        {
            "memory/memory.limit_in_bytes": 16 * GB,
            "cpu,cpuacct/cpu.cfs_quota_us": 200000,
            "cpu,cpuacct/cpu.cfs_period_us": 50000,
        },
        *(4, 16 * GB),
    ),
    "v1, limited by a group that cannot be seen": (
        IN_V1,
        V1.replace("ROOT", "/"),
        {
            "memory/docker/a:b/memory.limit_in_bytes": NO_LIMIT,
            "memory/docker/a:b/memory.stat": f"cache 0\nhierarchical_memory_limit {4 * GB}",
            "memory/another/memory.limit_in_bytes": GB,
            "cpu,cpuacct/docker/a:b/cpu.cfs_quota_us": -1,
            "cpu,cpuacct/docker/a:b/cpu.cfs_period_us": 100000,
        },
        *(64, 4 * GB),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_run_and_a_loader_use_the_lowest_limit(tmp_path, monkeypatch, case):
    groups, mounts, files, cores, memory_bytes = CASES[case]
    for name, text in {"cgroup": groups, "mountinfo": mounts.format(tmp_path), **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text if name in ("cgroup", "mountinfo") else f"{text}\n")
    monkeypatch.setattr(limits, "_PROC", tmp_path)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=512 * GB))
    machine = describe_machine(tmp_path, None)
    assert (machine.cores, machine.memory_bytes) == (cores, memory_bytes)
    assert _get_default_worker_count() == min(cores, 8)
