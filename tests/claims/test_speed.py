"""The speed claims on synthetic trials, and the augmentation of claim 14."""

import numpy as np
import pytest
from msgspec.structs import replace

from formatbench.claims import speed
from formatbench.claims.augmentation import COPY_COUNT, AugmentedDataset
from formatbench.claims.experiments import AUGMENT_ON_READ, TENSORS, TF_DATA
from formatbench.reports.commands.claims import collect_claim_notes, write_claims_report
from formatbench.sources.builtin import open_builtin
from runs import make_case, make_result

DRIFT = np.array([100, 160, 90, 120, 150, 110])


def make_ratio_result(base="raw", **ratios):
    cases = [make_case(label, (DRIFT * ratio).tolist()) for label, ratio in ratios.items()]
    return make_result(make_case(base, DRIFT.tolist()), *cases)


def make_size_sweep_result(ratios):
    cases = [
        make_case(label, (DRIFT * rate).tolist(), dataset=str(size))
        for size, ratio in ratios.items()
        for label, rate in (("jpeg", 1), ("raw", ratio))
    ]
    result = make_result(*cases)
    for store in result.stores:
        store.bytes = 1000 * int(store.dataset)
    return result


@pytest.mark.parametrize(
    ("ratios", "verdict"),
    [
        ({"tfrecord": 0.5}, "holds"),
        ({"tfrecord": 1.09}, "holds"),
        ({"tfrecord": 1.11}, "fails"),
        ({"tfrecord": np.array([1, 1, 1, 1, 1, 1.2])}, "inconclusive"),
        ({"tfrecord": 1.5, TF_DATA: 0.1}, "depends"),
    ],
)
def test_tfrecord_verdict_follows_the_parity_threshold(ratios, verdict):
    assert speed.evaluate_tfrecord_speed(make_ratio_result(**ratios)).verdict == verdict


@pytest.mark.parametrize(("ratio", "verdict"), [(0.51, "holds"), (0.49, "fails")])
def test_hdf5_verdict_follows_the_competitive_threshold(ratio, verdict):
    assert speed.evaluate_hdf5_speed(make_ratio_result(hdf5=ratio)).verdict == verdict


def test_five_rounds_are_inconclusive():
    result = make_result(make_case("raw", DRIFT[:5]), make_case("hdf5", DRIFT[:5]))
    finding = speed.evaluate_hdf5_speed(result)
    assert (finding.verdict, finding.crossover) == ("inconclusive", None)


def test_one_round_is_shown_without_a_range(tmp_path):
    result = make_result(make_case("raw", [100.0]), make_case("hdf5", [50.0]))
    report = write_claims_report(
        [speed.evaluate_hdf5_speed(result)], {"run": result}, "", tmp_path
    ).read_text()
    assert "| 0.500 |" in report


@pytest.mark.parametrize(
    ("path", "message"), [("protobuf", "with a C compiler"), ("c-table", "C module (c-table)")]
)
def test_the_tfrecord_claim_reports_whether_the_c_module_ran(path, message):
    result = make_ratio_result(tfrecord=0.5)
    result.stores[-1].code_path = path
    assert message in speed.evaluate_tfrecord_speed(result).notes[0]


@pytest.mark.parametrize(("status", "verdict"), [("skipped", "holds"), ("failed", "inconclusive")])
def test_a_case_that_did_not_run_is_named(status, verdict):
    result = make_ratio_result(**{"tfrecord": 0.5, TF_DATA: 0.1})
    result.reads[-1].status, result.reads[-1].reason = status, "no luck"
    finding = speed.evaluate_tfrecord_speed(result)
    assert (finding.verdict, finding.failed) == (verdict, status == "failed")
    assert collect_claim_notes(finding)[-1].endswith("no luck.")


def test_only_very_small_files_count_and_larger_ones_locate_the_crossover():
    finding = speed.evaluate_file_grouping(make_size_sweep_result({1000: 5, 50_000: 2, 900_000: 1}))
    assert finding.verdict == "holds"
    assert "wins up to 50,000 bytes, and is not shown to at 900,000" in finding.crossover
    assert speed.evaluate_file_grouping(make_size_sweep_result({1000: 1, 50_000: 2})).verdict == "fails"


@pytest.mark.parametrize(("copies", "verdict"), [(2, "holds"), (1, "depends")])
def test_precomputation_verdict_combines_both_comparisons(copies, verdict):
    finding = speed.evaluate_precomputation(
        make_ratio_result(**{TENSORS: 9}), make_ratio_result(AUGMENT_ON_READ, raw=copies)
    )
    assert finding.verdict == verdict
    assert "Tensors took 2.0× the bytes, and were read 9.00× as fast warm." in finding.summary


def test_tensors_break_even_where_their_extra_bytes_cost_what_decoding_does():
    decoding = make_result(make_case("raw", [100] * 6), make_case(TENSORS, [500] * 6))
    decoding.stores[0].bytes, decoding.stores[1].bytes = 200_000_000, 1_000_000_000
    crossover = speed.evaluate_precomputation(decoding, make_ratio_result(AUGMENT_ON_READ, raw=2)).crossover
    # At 100 MB/s, 10 ms and 200 kB take as long as 2 ms and 1 MB.
    assert crossover.endswith("tensors lose on storage that delivers under 100 MB/s a core.")
    assert (
        speed.evaluate_precomputation(
            make_ratio_result(**{TENSORS: 0.5}), make_ratio_result(AUGMENT_ON_READ, raw=2)
        ).crossover
        is None
    )


def test_notes_report_the_amortized_open_time():
    result = make_result(make_case("raw", [1000] * 6), make_case(TF_DATA, [1000] * 6))
    for read, open_seconds in zip(result.reads, (0.5, 2.0), strict=True):
        costs = {"open_seconds": open_seconds, "first_batch_seconds": open_seconds / 2 + 0.15}
        read.trials = [replace(trial, passes=2, epoch_share=0.1, **costs) for trial in read.trials]
    notes = " ".join(speed.evaluate_tfrecord_speed(result).notes)
    assert "it took 20% of the time for TFRecord, and 5% for raw." in notes
    assert "The first batch of each pass took 30% of its time." in notes


def test_the_report_has_a_chart_per_claim_and_no_paths(tmp_path):
    augmenting = make_ratio_result(AUGMENT_ON_READ, raw=2)
    augmenting.reads[0].copied = ("image",)
    findings = [
        speed.evaluate_tfrecord_speed(make_ratio_result(tfrecord=0.5)),
        speed.evaluate_file_grouping(make_size_sweep_result({1000: 5, 50_000: 2})),
        speed.evaluate_precomputation(make_ratio_result(**{TENSORS: 9}), augmenting),
    ]
    report = write_claims_report(findings, {"run": augmenting}, "formatbench claims", tmp_path).read_text()
    assert {path.stem for path in tmp_path.glob("*.png")} == {"claim-11", "claim-12", "claim-14"}
    assert "0.500 (0.500–0.500)" in report
    assert "augmentation.py" not in report + (tmp_path / "claims.json").read_text()


def test_each_copy_is_a_crop_or_a_flipped_crop_whose_boxes_moved_with_it():
    originals = next(open_builtin("thumbs", 8).iter_batches())
    copies, seen = next(AugmentedDataset(open_builtin("thumbs", 8)).iter_batches()), set()
    assert np.array_equal(copies["image"][::COPY_COUNT], originals["image"])
    for row, image in enumerate(copies["image"]):
        padded = np.pad(originals["image"][row // COPY_COUNT], ((4, 4), (4, 4), (0, 0)))
        ((top, left, step),) = [
            (top, left, step)
            for top, left in np.ndindex(9, 9)
            for step in (1, -1)
            if np.array_equal(padded[top : top + 32, left : left + 32][:, ::step], image)
        ]
        boxes = originals["boxes"][row // COPY_COUNT] + 4 - [left, top, left, top]
        if step < 0:
            boxes = np.stack([32 - boxes[:, 2], boxes[:, 1], 32 - boxes[:, 0], boxes[:, 3]], axis=1)
        assert np.array_equal(copies["boxes"][row], boxes)
        seen.add((top, left, step))
    assert len(seen) > 20
    assert {step for _, _, step in seen} == {1, -1}
