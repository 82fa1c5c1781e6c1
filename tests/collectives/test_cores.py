"""A rank moves to the cores near its GPU, here one in a made-up sysfs folder."""

import os

import pytest

from tests.harness import driver, execute

CORES = sorted(os.sched_getaffinity(0))
FIRST, LAST = CORES[0], CORES[-1]
BOUND = {"OMPI_MCA_orte_bound_at_launch": "1"}

pytestmark = pytest.mark.skipif(len(CORES) < 2, reason="there is only one core")


def cores_after_moving(folder, near, allowed=CORES, env=None):
    if near is not None:
        (folder / "local_cpulist").write_text(f"{near}\n")
    mask = ",".join(map(str, allowed))
    env = {"SLURM_CPU_BIND_TYPE": "none", **(env or {})}
    printed = execute("taskset", "-c", mask, driver("cores"), folder, env=env).stdout
    return [int(core) for core in printed.split()]


@pytest.mark.parametrize(
    ("near", "expected"),
    [
        (LAST, [LAST]),
        (f"0-{FIRST},{LAST + 1}-99999999999", [FIRST]),
        (f"{LAST + 1},{FIRST + 1}-{LAST}", CORES[1:]),
        (LAST + 1, CORES),
        ("", CORES),
        (None, CORES),
    ],
)
def test_a_rank_keeps_to_the_near_cores(tmp_path, near, expected):
    assert cores_after_moving(tmp_path, near) == expected


def test_only_a_default_binding_is_left_for_other_cores(tmp_path):
    assert cores_after_moving(tmp_path, LAST, allowed=[FIRST]) == [FIRST]
    assert cores_after_moving(tmp_path, LAST, allowed=[FIRST], env=BOUND) == [LAST]


@pytest.mark.parametrize(
    "env",
    [BOUND | {"OMPI_MCA_hwloc_base_binding_policy": "socket"}, {"SLURM_CPU_BIND_TYPE": "cores"}],
)
def test_a_binding_that_was_asked_for_stays(tmp_path, env):
    assert cores_after_moving(tmp_path, LAST, env=env) == CORES
