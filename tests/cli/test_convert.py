import pytest

import formatbench
from formatbench.images import codec
from formatbench.sources.annotations.image_files import ImageFileListing
from formatbench.sources.imported_dataset import ImportedDataset
from saved_runs import run_in_process as command
from source_files import make_image_bytes, make_voc_xml, write_files


def test_convert_reports_what_was_written_and_lost(tmp_path):
    source = write_files(
        tmp_path / "set", {"a.jpg": None, "a.xml": make_voc_xml(("cat", 10, 5, 30, 15)), "b.jpg": "x"}
    )
    arguments = "convert", source, tmp_path / "new/store", "-f", "float32", "--size", "8x4", "--skip-invalid"
    process = command(*arguments, cwd=tmp_path)
    assert process.stdout.startswith("Wrote and verified 1 sample and 1 box")
    assert ("resized to 8×4" in process.stdout, "skipped: 1 (b.jpg)" in process.stderr) == (True, True)
    assert formatbench.open(tmp_path / "new/store")[0]["boxes"].tolist() == [[2, 1, 6, 3]]
    second_process = command(*arguments, cwd=tmp_path)
    assert (second_process.returncode, "--overwrite" in second_process.stderr) == (2, True)
    assert command(*arguments, "--overwrite", cwd=tmp_path).returncode == 0


def test_two_conversions_can_share_mean_and_std(tmp_path):
    def convert_split(split, *flags):
        source = write_files(tmp_path / split, {"a.jpg": make_image_bytes(seed=len(split))})
        return command("convert", source, tmp_path / f"{split}-store", "-f", "float32", *flags, cwd=tmp_path)

    for flags, message in [
        (("--mean", "1,2,3"), "both mean and std"),
        (("--mean", "1;2", "--std", "3"), "--mean takes numbers"),
        (("--mean", "1,2", "--std", "3"), "one for each channel (here 3)"),
    ]:
        refused = convert_split("val", *flags)
        assert (refused.returncode, message in refused.stderr) == (2, True)
    printed = convert_split("train").stdout.partition("--mean")[2].split()
    assert convert_split("val", "--mean", *printed[:3]).returncode == 0
    train, val = (formatbench.open(tmp_path / f"{split}-store") for split in ("train", "val"))
    assert train.schema.tensor == val.schema.tensor
    pixels = val[0]["image"] * train.schema.tensor.std + train.schema.tensor.mean
    assert pixels == pytest.approx(codec.decode_image(make_image_bytes(seed=3)), abs=1e-3)


def test_converted_store_verifies_and_corrupt_store_is_not_converted(tmp_path):
    assert command("convert", "digits", "store", "-f", "raw", "--samples", 20, cwd=tmp_path).returncode == 0
    assert "is intact: checked" in command("verify", "store", cwd=tmp_path).stdout
    images = max((tmp_path / "store").glob("image*"), key=lambda path: path.stat().st_size)
    images.write_bytes(bytes(byte ^ 1 for byte in images.read_bytes()))
    second_process = command("convert", "store", "part", "-f", "raw", "--samples", 5, cwd=tmp_path)
    assert (second_process.returncode, "fails its checksum" in second_process.stderr) == (2, True)


@pytest.mark.parametrize("uses_symlinks", [False, True])
def test_deleted_files_stop_a_conversion(tmp_path, monkeypatch, uses_symlinks):
    files = write_files(
        tmp_path / "files", {f"{index}.jpg": make_image_bytes(seed=index) for index in range(6)}
    )
    (tmp_path / "links").mkdir()
    for path in files.iterdir():
        (tmp_path / "links" / path.name).symlink_to(path)
    original_method = ImportedDataset.iter_unchecked_batches

    def delete_files(*arguments):
        for index in range(2, 6):
            (files / f"{index}.jpg").unlink()
        return original_method(*arguments)

    monkeypatch.setattr(ImportedDataset, "iter_unchecked_batches", delete_files)
    process = command(
        "convert", "links" if uses_symlinks else "files", "store", "-f", "raw", "--skip-invalid", cwd=tmp_path
    )
    assert (process.returncode, (tmp_path / "store").exists()) == (2, False)
    assert "2.jpg could not be read" in process.stderr


@pytest.mark.parametrize("deleted_path", ["images/b.png", "masks/b.png"])
def test_a_link_that_breaks_after_it_was_listed_is_not_skipped(tmp_path, monkeypatch, deleted_path):
    for name in "images/a.png", "images/b.png", "masks/a.png", "masks/b.png":
        write_files(tmp_path / "files", {name: None})
        (link := tmp_path / "links" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(tmp_path / "files" / name)
    original_method = ImageFileListing.infer_metadata

    def delete_files(*arguments):
        original_method(*arguments)
        (tmp_path / "files" / deleted_path).unlink()

    monkeypatch.setattr(ImageFileListing, "infer_metadata", delete_files)
    process = command("convert", "links", "store", "-f", "raw", "--skip-invalid", cwd=tmp_path)
    assert (process.returncode, f"{deleted_path} could not be read" in process.stderr) == (2, True)


def test_a_jpeg_that_claims_more_pixels_than_it_holds_is_named_and_never_decoded(tmp_path, monkeypatch):
    bomb = bytearray(make_image_bytes())
    frame = bomb.index(b"\xff\xc0")
    bomb[frame + 5 : frame + 9] = (12_000).to_bytes(2, "big") * 2
    write_files(tmp_path / "set", {"a.jpg": make_image_bytes(), "bomb.jpg": bytes(bomb)})
    monkeypatch.setattr(codec, "_decode_with_pillow", None)
    process = command("convert", "set", "store", "-f", "raw", "--skip-invalid", cwd=tmp_path)
    assert (process.returncode, len(formatbench.open(tmp_path / "store"))) == (0, 1)
    assert ("claims 12000×12000 pixels" in process.stderr, "bomb.jpg" in process.stderr) == (True, True)
