"""Dispatch and combine, between real ranks on both carriers."""

import pytest

from tests.collectives.test_collectives import on_both_carriers
from tests.harness import driver, execute


def check(device, ranks, *scenarios):
    result = execute(driver("all2all"), device, *scenarios, ranks=ranks)
    assert result.stdout.count("passed") == len(scenarios)
    return result


@on_both_carriers
@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_every_route_and_value_arrives_over_peer_memory(device, ranks):
    check(device, ranks, "peers", "replays")


@on_both_carriers
def test_the_library_gives_the_same_bits(device):
    check(device, 4, "library")


@on_both_carriers
def test_a_failed_self_test_and_a_missing_peer_are_named(device):
    result = check(device, 3, "fallback", "absence")
    assert "self-test (rank 1: a dispatched token came back changed)" in result.stderr
