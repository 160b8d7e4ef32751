"""What can and cannot be compared, starting from real result structures."""

import pytest
from msgspec.structs import replace

from formatbench.regression.comparison import compare_runs
from formatbench.reports.commands.comparison import build_comparison_sections
from formatbench.results.runs import from_result
from formatbench.results.schema import EpochTraffic, Host
from runs import make_case, make_result


def make_saved_result(offset=0):
    rates = [1000 + offset + number for number in range(6)]
    run_result = make_result(
        *(make_case(name, rates) for name in ("raw", "hdf5", "jpeg", "float32", "plain-read"))
    )
    for store in run_result.stores:
        store.write_seconds = [1.0, 1.01, 1.02]
    return run_result


def compare_results(head, base=None):
    comparison = compare_runs(from_result(base or make_saved_result()), from_result(head), 0.1)
    (section,) = build_comparison_sections(comparison)
    cells = [cell for table in section.tables for row in table.groups[0] for cell in row.cells]
    return comparison.outcome, " ".join(section.notes + cells)


@pytest.mark.parametrize(
    ("part", "field", "value", "outcome", "message"),
    [
        ("", "versions", {"python": "3.12", "h5py": "4"}, "pass", "h5py absent → 4, python 3.11 → 3.12"),
        ("", "finished", None, "undecided", "the head was interrupted"),
        ("stores", "bytes", 2_000_001, "regression", "2,000,000 → 2,000,001 bytes"),
        ("stores", "bytes", 1_000_000, "pass", "-50.0%"),
        ("stores", "files", 4, "regression", "3 → 4 files"),
        ("stores", "status", "failed", "regression", "In the head: failed"),
        ("stores", "verified", False, "not comparable", "not verified"),
        ("stores", "options", {"chunk": 1}, "not comparable", "chunk absent → 1"),
        ("stores", "code_path", "C", "not comparable", "code path"),
        ("datasets", "fingerprint", "v1:1", "not comparable", "fingerprint v1:0 → v1:1"),
        ("datasets", "extras_fingerprint", "x1:1", "not comparable", "extra fields differ"),
        ("datasets", "extras", ("split",), "pass", "sizes were NOT compared"),
        ("datasets", "samples", 500, "not comparable", "samples 1000 → 500"),
        ("reads", "code_path", "cykooz", "not comparable", "resizer absent → cykooz"),
        ("reads", "batch_size", 64, "not comparable", "batch size 32 → 64"),
        ("reads", "status", "skipped", "not comparable", "In the head: skipped"),
        ("reads", "status", "failed", "regression", "In the head: failed"),
        ("reads", "format", "renamed", "not comparable", "Missing from the head (cells / raw / sequential"),
    ],
)
def test_one_difference(part, field, value, outcome, message):
    head = make_saved_result(offset=1)
    setattr(getattr(head, part)[0] if part else head, field, value)
    actual_outcome, text = compare_results(head)
    assert actual_outcome == outcome
    assert message in text


def test_another_machine_is_never_a_pass_but_its_sizes_are_still_compared():
    head = make_saved_result()
    head.machine = replace(head.machine, cores=64)
    outcome, text = compare_results(head)
    assert (outcome, "cores 2 → 64" in text) == ("not comparable", True)
    head.stores[0].bytes += 1
    assert compare_results(head)[0] == "regression"


def test_a_case_that_both_runs_skipped_is_listed_and_does_not_block_a_pass():
    base, head = make_saved_result(), make_saved_result(offset=1)
    for side in (base, head):
        side.reads[0].status, side.reads[0].reason = "skipped", "no index"
    outcome, text = compare_results(head, base)
    assert (outcome, "in neither run: skipped (no index)" in text) == ("pass", True)


def test_runs_without_cases_do_not_pass():
    empty = replace(make_saved_result(), stores=[], reads=[])
    assert compare_results(empty, empty)[0] == "not comparable"


def make_remote_result(offset=0, requests=100, bytes=5000, counted_samples=1000):
    run_result = make_saved_result(offset)
    run_result.machine = replace(run_result.machine, remote="s3")
    run_result.reads[0].epoch_traffic = EpochTraffic(
        requests=requests, bytes=bytes, counted_samples=counted_samples
    )
    return run_result


@pytest.mark.parametrize(
    ("traffic", "outcome", "message"),
    [
        ({"requests": 101}, "regression", "100 → 101 requests"),
        ({"bytes": 5001}, "regression", "5,000 → 5,001 bytes fetched"),
        ({"requests": 50}, "pass", "-50.0%"),
        ({"requests": 101, "counted_samples": 64}, "not comparable", "samples counted 1000 → 64"),
    ],
)
def test_requests_and_bytes_fetched_are_gated_exactly(traffic, outcome, message):
    actual_outcome, text = compare_results(make_remote_result(1, **traffic), make_remote_result())
    assert (actual_outcome, message in text) == (outcome, True)


def test_storage_and_read_settings_are_part_of_a_cases_identity():
    assert compare_results(make_remote_result(1))[0] == "not comparable"
    for field, value, message in (
        ("copy_first", True, "copy first"),
        ("buffer_samples", 9, "shuffle buffer"),
    ):
        head = make_remote_result(1, requests=500)
        setattr(head.reads[0], field, value)
        outcome, text = compare_results(head, make_remote_result())
        assert (outcome, f"{message} absent → {value}" in text) == ("not comparable", True)


def test_hosts_are_compared_by_hardware_and_not_by_name():
    def make_host_result(name, cores, offset):
        run_result = make_saved_result(offset)
        run_result.hosts = [Host(name=name, machine=name, processor="x", cores=cores, memory_bytes=2**30)]
        return run_result

    assert compare_results(make_host_result("b", 4, 1), make_host_result("a", 4, 0))[0] == "pass"
    assert (
        compare_results(make_host_result("a", 8, 1), make_host_result("a", 4, 0))[0]
        == compare_results(make_host_result("a", 4, 1))[0]
        == "not comparable"
    )
