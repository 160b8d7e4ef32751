"""A conversion writes the same store for any job count, and however often it is interrupted."""

import errno
import os
import time
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import formatbench
from formatbench.conversion import convert_dataset, find_resumable_spool
from formatbench.conversion import passes as conversion
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.conversion.spool import Spool
from formatbench.errors import InputError
from formatbench.formats.registry import parse_storage
from formatbench.images import codec
from formatbench.sources.open_source import SourceOptions, open_dataset
from formatbench.stores.store import resolve_image_spec
from saved_runs import run_in_process as command
from source_files import list_installed_formats, make_image_bytes, make_voc_xml, write_files

SAMPLE_COUNT = 24
# Lance names its files at random, and LitData's index must hold the time of writing.
DETERMINISTIC_FORMATS = [name for name in list_installed_formats() if name not in ("lance", "litdata")]


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr("formatbench.core.sample.STREAM_PIXELS", 2 * 64 * 48)
    monkeypatch.setattr("formatbench.conversion.resume._SAVE_INTERVAL_SECONDS", -1)


def write_photos(directory, sizes=((64, 48),)):
    """Write a VOC dataset with one empty file, and one whose truncation only decoding detects."""
    files = {}
    for index in range(SAMPLE_COUNT):
        size = sizes[index % len(sizes)]
        files[f"{index:02}.jpg"] = make_image_bytes(*size, seed=index)
        files[f"{index:02}.xml"] = make_voc_xml(("cat", 1, 2, 20 + index, 30), size=size)
    files["03.jpg"], files["06.jpg"] = b"", files["06.jpg"][:-200]
    return write_files(directory, files)


@pytest.fixture
def source(tmp_path):
    return write_photos(tmp_path / "photos")


def convert_source(source, directory, text="raw", options=None, skip_invalid=True, **keywords):
    name, format, images = parse_storage(text)
    dataset = open_dataset(str(source), options := options or SourceOptions())
    return convert_dataset(
        dataset,
        directory,
        name,
        format,
        images=images,
        options=options,
        skip_invalid=skip_invalid,
        **keywords,
    ), dataset.info


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@contextmanager
def count_decodes():
    """Count how often each image's bytes are decoded, by either decoding function."""
    counts = Counter()

    def wrap_with_counter(function):
        def decode_and_count(data, *arguments):
            counts[bytes(data)] += 1
            return function(data, *arguments)

        return decode_and_count

    with mock.patch.multiple(
        codec,
        decode_into=wrap_with_counter(codec.decode_into),
        validate_image=wrap_with_counter(codec.validate_image),
    ):
        yield counts


def make_interrupting_callback(phase, call_number, error=KeyboardInterrupt):
    calls = Counter()

    def report_progress(stage, fraction):
        calls[stage] += 1
        if (stage, calls[stage]) == (phase, call_number):
            raise error

    return report_progress


@pytest.mark.parametrize(
    "sizes", [[(64, 48)], [(64, 48), (40, 56)], [(64, 48), (64, 48), (64, 48), (250, 40)], [(250, 40)]]
)
@pytest.mark.parametrize(
    "text",
    [
        "raw",
        "raw:form=pixels",
        "float32",
        "raw:short=32",
        "raw:exact=20x20,form=pixels",
        "float32:short=32",
        "raw:codec=png",
    ],
)
def test_convert_matches_the_prepared_store_and_decodes_each_image_once(tmp_path, text, sizes):
    source = write_photos(tmp_path / "photos", sizes)
    with count_decodes() as counts:
        store, info = convert_source(source, tmp_path / "store", text)
    assert {counts[path.read_bytes()] for path in source.glob("*.jpg") if path.name != "03.jpg"} == {1}
    dataset, (_, format, images) = open_dataset(str(source), SourceOptions()), parse_storage(text)
    spec = resolve_image_spec(format, "encoded", images)
    measured = PreparedSource(dataset, tmp_path, spec.exact_size).get_store(spec).manifest
    assert (store.manifest.fingerprint, store.schema) == (measured.fingerprint, measured.schema)
    assert store.manifest.losses == measured.losses
    assert (store.schema.samples, len(info.warnings)) == (SAMPLE_COUNT - 2, len(dataset.info.warnings))
    assert any("06.jpg" in line for line in info.warnings)


@pytest.mark.parametrize("name", DETERMINISTIC_FORMATS)
def test_any_number_of_jobs_writes_the_same_bytes(source, tmp_path, name):
    for jobs in (1, 5):
        convert_source(source, tmp_path / str(jobs), f"{name}:short=32", jobs=jobs)
    assert read_files(tmp_path / "1") == read_files(tmp_path / "5")


@pytest.mark.parametrize("options", ["compression=zstd", "preset=stock,chunk=1,shard=256"])
def test_zarr_shards_do_not_depend_on_thread_timing(tmp_path, monkeypatch, options):
    pytest.importorskip("zarrs")
    monkeypatch.undo()
    images = np.random.default_rng(0).integers(0, 99, (600, 64, 64, 3), np.uint8)
    np.savez(tmp_path / "images.npz", images=images)
    for name in "ab":
        convert_source(tmp_path / "images.npz", tmp_path / name, f"zarr:{options}")
    assert (tmp_path / "a/manifest.json").read_text() == (tmp_path / "b/manifest.json").read_text()


@pytest.mark.parametrize(
    ("text", "phase", "max_decoded"),
    [
        ("raw", "Reading", SAMPLE_COUNT - 12),
        ("raw", "Taking checksums", 0),
        ("tfrecord", "Writing", 0),
        ("raw:short=32", "Writing", 14),
        ("float32", "Writing", 14),
        ("raw:short=32", "Checksumming files", 0),
        ("raw", "Verifying", 0),
    ],
)
def test_resuming_gives_the_same_store_and_warnings(source, tmp_path, text, phase, max_decoded):
    _, expected_info = convert_source(source, tmp_path / "whole", text)
    disk_full_error = OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(OSError, match="No space"):
        convert_source(
            source,
            tmp_path / "store",
            text,
            progress=make_interrupting_callback(
                phase, 2 if phase in ("Verifying", "Checksumming files") else 7, disk_full_error
            ),
        )
    assert not (tmp_path / "store").exists()
    with count_decodes() as counts:
        _, info = convert_source(source, tmp_path / "store", text)
    assert sum(counts[path.read_bytes()] for path in source.glob("*.jpg")) <= max_decoded
    assert (read_files(tmp_path / "store"), info.warnings) == (
        read_files(tmp_path / "whole"),
        expected_info.warnings,
    )
    assert sorted(os.listdir(tmp_path)) == ["photos", "store", "whole"]


@pytest.fixture
def interrupted_destination(source, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        convert_source(source, tmp_path / "store", progress=make_interrupting_callback("Reading", 7))
    return tmp_path / "store"


def test_corrupt_chunks_are_converted_again(source, interrupted_destination, tmp_path):
    first, second, third = (
        find_resumable_spool(interrupted_destination) / "chunks/0" / name for name in "023"
    )
    first.write_bytes(first.read_bytes()[:-1] + b"?")
    second.write_bytes(b"")
    third.unlink()
    convert_source(source, interrupted_destination)
    convert_source(source, tmp_path / "whole")
    assert read_files(interrupted_destination) == read_files(tmp_path / "whole")


@pytest.mark.parametrize(
    "change",
    [{"00.xml": make_voc_xml(("dog", 1, 1, 5, 5))}, {"01.jpg": make_image_bytes(seed=99)}, {"x.jpg": None}],
)
def test_a_changed_source_is_rejected_and_the_spool_is_kept(source, interrupted_destination, change):
    write_files(source, change)
    with pytest.raises(InputError, match="has changed since this conversion began"):
        convert_source(source, interrupted_destination, resume="required")
    assert find_resumable_spool(interrupted_destination)
    assert convert_source(source, interrupted_destination)[0].schema.samples >= SAMPLE_COUNT - 2


def test_a_label_that_changed_while_it_was_imported_is_not_resumed_from(source, tmp_path):
    def open_and_edit(*arguments):
        dataset = open_dataset(*arguments)
        write_files(source, {"00.xml": make_voc_xml(("dog", 1, 1, 5, 5))})
        os.utime(source / "00.xml", ns=(now := time.time_ns(), now))
        return dataset

    with (
        mock.patch("formatbench.api.conversion.open_dataset", open_and_edit),
        mock.patch.object(conversion, "write_store", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        formatbench.convert(source, tmp_path / "store", "raw", skip_invalid=True)
    with pytest.raises(InputError, match="has changed since this conversion began"):
        formatbench.convert(source, tmp_path / "store", "raw", resume=True, skip_invalid=True)


def test_a_changed_store_is_refused_by_its_content(source, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "compute_source_signature", lambda *_: "files that look the same")
    convert_source(source, tmp_path / "first")
    with pytest.raises(KeyboardInterrupt):
        convert_source(
            tmp_path / "first", tmp_path / "second", progress=make_interrupting_callback("Reading", 4)
        )
    convert_source(
        write_files(source, {"00.jpg": make_image_bytes(64, 48, seed=99)}), tmp_path / "first", overwrite=True
    )
    with pytest.raises(InputError, match="has changed"):
        convert_source(tmp_path / "first", tmp_path / "second", resume="required")


@pytest.mark.parametrize(
    ("changes", "setting"),
    [
        ({"text": "raw:short=9"}, "the format"),
        ({"tensor_size": (9, 9)}, "--size"),
        ({"options": SourceOptions(seed=3)}, "the source"),
    ],
)
def test_resuming_with_other_settings_is_rejected(source, interrupted_destination, changes, setting):
    with pytest.raises(InputError, match=f"differs from this one in [^:]*{setting}"):
        convert_source(source, interrupted_destination, resume="required", **changes)


@pytest.mark.parametrize("change", ["format", "version", "old state", "image with the same size and mtime"])
def test_a_mismatched_conversion_restarts(source, interrupted_destination, tmp_path, change):
    text, messages = "raw:short=9" if change == "format" else "raw", []
    state_path = find_resumable_spool(interrupted_destination) / "state.json"
    if change == "version":
        state_path.write_text(state_path.read_text().replace('"version":"', '"version":"0.0.1 '))
    elif change == "old state":
        state_path.write_text('{"request": {"formatbench\'s version": "0.2.0"}, "stamp": ""}')
    elif change != "format":
        status = (path := source / "00.jpg").stat()
        path.write_bytes(path.read_bytes().replace(b"JFIF\0\1\1", b"JFIF\0\1\2"))
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(InputError, match=r"cannot be resumed.*Omit --resume"):
        convert_source(source, interrupted_destination, text, resume="required")
    convert_source(source, interrupted_destination, text, notify=messages.append)
    convert_source(source, tmp_path / "whole", text)
    assert read_files(interrupted_destination) == read_files(tmp_path / "whole")
    assert [message.split(",")[0] for message in messages] == ["Restarting"]


def test_a_loss_stops_the_conversion_early_and_the_retry_keeps_the_work(source, tmp_path):
    write_files(source, {"03.jpg": make_image_bytes(64, 48, seed=3)})
    with count_decodes() as counts, pytest.raises(InputError, match=r"06\.jpg.*--skip-invalid"):
        convert_source(source, tmp_path / "store", skip_invalid=False, jobs=1)
    assert (len(counts) < SAMPLE_COUNT - 8, (tmp_path / "store").exists()) == (True, False)
    with count_decodes() as counts:
        store, _ = convert_source(source, tmp_path / "store")
    assert (source / "00.jpg").read_bytes() not in counts
    assert [(entry.count, entry.examples, entry.box_count) for entry in store.manifest.skipped] == [
        (1, ("06.jpg",), 1)
    ]
    convert_source(source, tmp_path / "whole")
    assert read_files(tmp_path / "store") == read_files(tmp_path / "whole")


@pytest.mark.parametrize("phase", ["Reading", "Verifying"])
def test_skipped_samples_need_the_flag_again_on_resuming(source, tmp_path, phase):
    callback = make_interrupting_callback(phase, 7 if phase == "Reading" else 2)
    with pytest.raises(KeyboardInterrupt):
        convert_source(source, tmp_path / "store", progress=callback)
    with pytest.raises(InputError, match="--skip-invalid"):
        convert_source(source, tmp_path / "store", skip_invalid=False)


def test_two_conversions_never_share_a_destination(source, interrupted_destination):
    with (
        Spool.acquire(find_resumable_spool(interrupted_destination)),
        pytest.raises(InputError, match="Another conversion"),
    ):
        convert_source(source, interrupted_destination)
    assert find_resumable_spool(interrupted_destination)


def test_a_user_directory_is_never_used_as_a_spool(source, tmp_path):
    write_files(tmp_path, {".store.converting/mine.txt": "mine"})
    with pytest.raises(InputError, match="has other content"):
        convert_source(source, tmp_path / "store")
    assert (tmp_path / ".store.converting/mine.txt").read_text() == "mine"


def test_the_disk_holds_the_samples_about_once_and_progress_covers_every_pass(source, tmp_path):
    (output_directory := tmp_path / "out").mkdir()
    sizes, fractions = [], {}

    def record_progress(stage, fraction):
        sizes.append(sum(map(len, read_files(output_directory).values())))
        fractions.setdefault(stage, []).append(fraction)

    convert_source(source, output_directory / "store", "raw:form=pixels", progress=record_progress)
    assert max(sizes) < 1.2 * sum(map(len, read_files(output_directory).values()))
    assert list(fractions) == ["Reading", "Taking checksums", "Writing", "Checksumming files", "Verifying"]
    all_fractions = [fraction for stage_fractions in fractions.values() for fraction in stage_fractions]
    assert (all_fractions, fractions["Writing"][-1] < 1, all_fractions[-1]) == (
        sorted(all_fractions),
        True,
        1,
    )


def test_strict_rejects_a_truncation_that_only_decoding_detects(source, tmp_path):
    write_files(source, {"03.jpg": make_image_bytes(64, 48)})
    with pytest.raises(InputError, match=r"06\.jpg.*--strict"):
        convert_source(source, tmp_path / "store", options=SourceOptions(strict=True))
    assert os.listdir(tmp_path) == ["photos"]


def test_the_repeated_command_resumes(source, tmp_path):
    arguments = ("convert", source, "store", "-f", "raw", "--jobs", 2, "--skip-invalid")
    with mock.patch.object(conversion, "write_store", side_effect=OSError(errno.ENOSPC, "No space left")):
        failed = command(*arguments, cwd=tmp_path)
    assert (failed.returncode, "Rerun to continue" in failed.stderr) == (2, True)
    result = command(*arguments, cwd=tmp_path)
    assert (result.returncode, "Reading" in result.stderr, "06.jpg" in result.stderr) == (0, False, True), (
        result
    )
    assert len(formatbench.open(tmp_path / "store")) == SAMPLE_COUNT - 2
