"""Collectives between real MPI processes, and the ways in which a job goes wrong."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from commands import SCHWANN, capture, report, succeeds
from jobs import MPIEXEC, OVER_TCP, TRANSPORTS, launch, schwann_job

OPERATIONS = ["all-reduce", "all-gather", "reduce-scatter", "all-to-all", "broadcast", "send-receive"]
QUICK = ["--check", "--min-size", "100B", "--max-size", "2MB", "--factor", "20", "--runs", "2", "--warmup", "1"]
COLLECTIVES = shlex.join([*SCHWANN, "collectives", *QUICK])


@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_collective_in_one_process(operation):
    for ranks in [2, 9]:
        found = report("collectives", operation, "--ranks", ranks, *QUICK)
        assert (found["ranks"], found["checked"], len(found["rows"])) == (ranks, True, 4)


@pytest.mark.parametrize("transport", TRANSPORTS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_each_collective_over_mpi(operation, transport):
    found = json.loads(schwann_job(3, "collectives", operation, *QUICK, "--json", transport=transport))
    row, share = found["rows"][-1], {"all-reduce": 4 / 3, "broadcast": 1, "send-receive": 1}.get(operation, 2 / 3)
    assert row["algbw_gb_per_second"] == pytest.approx(row["bytes"] / row["seconds"] / 1e9)
    assert row["busbw_gb_per_second"] == pytest.approx(share * row["algbw_gb_per_second"])


def test_the_table():
    lines = succeeds("collectives", *QUICK).splitlines()
    assert "busbw" in lines[0] and lines[1].split()[:2] == ["96", "24"] and "all results are right" in lines[-1]


# A namespace of its own holds two more, which only a virtual cable joins. The launcher reaches its ranks by inherited sockets.
NAMESPACES = """
set -e
ip link set lo up
unshare --net sleep 600 > /dev/null 2>&1 & first=$!
unshare --net sleep 600 > /dev/null 2>&1 & second=$!
trap 'kill $first $second' EXIT
for pid in $first $second; do
    while [ "$(readlink /proc/$pid/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done
done
ip link add cable netns $first type veth peer name cable netns $second
nsenter -t $first -n sh -c 'ip address add 10.0.0.1/24 dev cable; ip link set cable up; ip link set lo up'
nsenter -t $second -n sh -c 'ip address add 10.0.0.2/24 dev cable; ip link set cable up; ip link set lo up'
for pid in $first $second; do
    until nsenter -t $pid -n ip link show cable | grep -q 'state UP'; do sleep 0.01; done
done
{mpiexec} -n 1 nsenter -t $first -n {command} : -n 1 nsenter -t $second -n {command}
nsenter -t $first -n ip -json -statistics link show cable
"""


def test_two_ranks_in_separate_network_namespaces():
    isolated = ["unshare", "--map-root-user", "--net"]
    if not shutil.which("ip") or capture([*isolated, "ip", "link", "add", "type", "veth"]).returncode != 0:
        pytest.skip("this system cannot make network namespaces with a virtual cable")
    script = NAMESPACES.format(mpiexec=shlex.join(MPIEXEC), command=COLLECTIVES)
    result = capture([*isolated, "sh", "-c", script], env=os.environ | OVER_TCP | {"FI_TCP_IFACE": "cable"})
    assert result.returncode == 0 and "all results are right" in result.stdout, result.stderr
    [cable] = json.loads(result.stdout.splitlines()[-1])
    assert cable["stats64"]["tx"]["bytes"] > 2_000_000


def with_odd_rank(command, lag=0):
    """Rank 1 runs `command`, and the others the collectives: rank 2 after `lag` seconds."""
    script = f"case $PMI_RANK in 1) exec {command};; 2) sleep {lag};; esac; exec {COLLECTIVES}"
    result = launch(3, "sh", "-c", script, SCHWANN_RANK_TIMEOUT="4")
    assert result.returncode != 0
    return result.stderr


def joins_and(statement):
    return shlex.join([sys.executable, "-c", f"import schwann, time; schwann._native.job(); {statement}"])


def test_a_rank_that_hangs_is_named():
    assert "rank 1 sent nothing to rank 0 for 4s" in with_odd_rank(joins_and("time.sleep(500)"))


def test_a_rank_that_fails_is_named():
    assert "rank 1 ended while rank 0 was waiting" in with_odd_rank(joins_and("raise ValueError"))


def test_a_rank_that_fails_does_not_wait_for_ever_for_one_that_hangs():
    result = launch(
        2, "sh", "-c", joins_and("schwann._native.job()[0] and time.sleep(500); 1 / 0"), SCHWANN_RANK_TIMEOUT="4"
    )
    assert result.returncode != 0 and result.stderr.count("ZeroDivisionError") == 1


def test_a_rank_that_sends_another_size_is_named():
    assert "rank 1 sent 192 bytes where rank 0 expected 96" in with_odd_rank(COLLECTIVES.replace("100B", "200B"))


def test_the_ranks_that_have_joined_tell_of_one_that_never_does():
    errors = with_odd_rank("sleep 500", lag=1)
    assert "rank 0 waited 4s" in errors and "rank 2 waited 4s" in errors and "rank 1 waited" not in errors


@pytest.mark.parametrize(
    ("library", "message"),
    [
        ("missing.so", "cannot be loaded"),
        (Path(sys.prefix) / "lib/libmpi.so.12", "standard ABI"),
        ("libm.so.6", "lacks MPI_"),
    ],
)
def test_an_unsuitable_library_is_an_error_that_says_what_to_install(library, message):
    result = launch(2, *SCHWANN, "collectives", SCHWANN_MPI_LIBRARY=str(library))
    assert result.returncode != 0 and message in result.stderr and "pip install mpich" in result.stderr


def test_a_launcher_that_the_library_does_not_know():
    settings = {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "0", "FI_PROVIDER": "tcp", "FI_TCP_IFACE": "lo"}
    result = capture([*SCHWANN, "collectives"], env=os.environ | OVER_TCP | settings)
    assert result.returncode == 1 and "finds 1 of the launcher's 2 processes" in result.stderr
