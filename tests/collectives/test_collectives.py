"""Allreduce, all-gather and the deal of rows, between real ranks on both carriers."""

import pytest

from tests.harness import driver, execute

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
on_both_carriers = pytest.mark.parametrize("device", ["cpu", CUDA])


def check(device, ranks, *scenarios):
    words = [word for scenario in scenarios for word in scenario]
    result = execute(driver("collectives"), device, *words, ranks=ranks)
    assert result.stdout.count("passed") == len(scenarios)
    return result


@on_both_carriers
@pytest.mark.parametrize("ranks", [2, 3, 4, 5, 8])
def test_fusing_changes_no_bit_on_any_path(device, ranks):
    sizes = [72, 576, 2880, 5376] + ([8192, 16384] if device == "cuda" else [])
    check(device, ranks, ("thresholds", 2880), ("exchanges", 576), *[("peers", n) for n in sizes])


@on_both_carriers
@pytest.mark.parametrize("ranks", [2, 3, pytest.param(8, marks=pytest.mark.full)])
def test_ten_thousand_replays_with_changing_sizes_and_a_late_rank(device, ranks):
    check(device, ranks, ("replays", 2880 if device == "cuda" else 576))


@on_both_carriers
def test_a_peer_path_that_fails_its_self_test_is_not_used(device):
    result = check(device, 3, ("fallback", 576))
    assert result.stderr.count("failed its self-test (rank 1: a two-shot sum is wrong)") == 1


@on_both_carriers
def test_a_peer_that_never_arrives_is_named(device):
    check(device, 3, ("absence", 576))
