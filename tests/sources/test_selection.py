"""`--fields` and `--make-splits`, and how `inspect` and `convert` report extra fields."""

import json

import numpy as np
import pytest
from PIL import Image

import formatbench as library
from formatbench.errors import InputError
from formatbench.sources.open_source import SourceOptions, open_dataset
from saved_runs import run_in_process
from source_files import make_image_bytes, write_files

SPLIT_FRACTIONS = "train=0.7,val=0.2,test=0.1"


@pytest.fixture
def annotated_directory(tmp_path):
    mask = np.zeros((40, 40), np.uint8)
    mask[:10, 20:] = 3
    full = {
        "image": np.zeros((40, 40, 3), np.uint8),
        "boxes": [[0, 20, 20, 40]],
        "mask": mask,
        "polygons": [[[0, 20, 20, 20, 20, 40, 0, 40]]],
        "keypoints": [[[30, 30, 2], [0, 0, 0]]],
        "labels": ["sea", "sky"],
        "width": float("nan"),
        "sound": b"abc",
        "split": "val",
    }
    library.write(tmp_path / "store", [full, {"image": full["image"] + 1, "split": "train"}])
    return tmp_path


def read_splits(source, **options):
    batches = open_dataset(
        str(source), SourceOptions(**{"make_splits": SPLIT_FRACTIONS} | options)
    ).iter_batches()
    return {
        n: s
        for batch in batches
        for n, s in zip(batch["name"].to_text(), batch["split"].to_text(), strict=True)
    }


def test_a_listing_has_every_field(annotated_directory):
    first, second = map(
        json.loads, run_in_process("inspect", "store", "--list", cwd=annotated_directory).stdout.splitlines()
    )
    assert first["mask"] == {"pixels": {"0": 1400, "3": 200}}
    assert first["keypoints"] == [[[30, 30, 2], [0, 0, 0]]]
    assert first["polygons"] == [[[[0, 20], [20, 20], [20, 40], [0, 40]]]]
    assert [first[key] for key in ("labels", "sound", "width", "field/width")] == [
        ["sea", "sky"],
        {"bytes": 3},
        40,
        None,
    ]
    assert [second[key] for key in ("mask", "labels", "split")] == [None, [], "train"]


def test_a_preview_draws_masks_outlines_and_keypoints(annotated_directory):
    run_in_process("inspect", "store", "--preview", "sheet.png", cwd=annotated_directory)
    sheet = np.asarray(Image.open(annotated_directory / "sheet.png"))
    # The first tile is the black image, eight times as large, inside a margin of 8.
    drawn = [bool(sheet[8 + 8 * y, 8 + 8 * x].any()) for x, y in [(30, 5), (10, 32), (30, 30), (10, 10)]]
    assert drawn == [True, True, True, False]


@pytest.mark.parametrize(
    ("flags", "kept_fields", "verified"),
    [
        (["--fields", "mask, boxes"], ["split", "mask"], "classes, split, mask (1 sample)\n"),
        (["--fields", "none"], ["split"], "classes, split\n"),
    ],
)
def test_only_the_chosen_fields_are_kept_and_named(annotated_directory, flags, kept_fields, verified):
    result = run_in_process(
        "convert", "store", "new", "-f", "npy", "--strict", *flags, cwd=annotated_directory
    )
    assert f"Verified  id, name, image, size, label, boxes, {verified}" in result.stdout
    assert "Left out by --fields: " in result.stderr
    assert list(library.open(annotated_directory / "new").schema.extras) == kept_fields


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fields": "masks"}, "no field called 'masks'. Its extra fields are: split, mask"),
        ({"make_splits": SPLIT_FRACTIONS}, "has splits of its own"),
        *(
            ({"make_splits": text}, "fractions that add up to 1")
            for text in ("a=0.5", "0.8,0.2", "a=.5,a=.5", "a=1,b=0")
        ),
    ],
)
def test_a_wrong_choice_is_refused(annotated_directory, options, message):
    with pytest.raises(InputError, match=message):
        open_dataset(str(annotated_directory / "store"), SourceOptions(**options))


def test_generated_splits_match_their_fractions():
    assigned_splits = list(read_splits("digits", samples=1000).values())
    assert [assigned_splits.count(name) for name in ("train", "val", "test")] == pytest.approx(
        [700, 200, 100], abs=45
    )


def test_generated_splits_are_stable_when_samples_are_added(tmp_path):
    write_files(tmp_path, {f"{n}.png": make_image_bytes(codec="PNG", seed=n) for n in range(0, 60, 2)})
    before = read_splits(tmp_path)
    write_files(tmp_path, {f"{n}.png": make_image_bytes(codec="PNG", seed=n) for n in range(1, 60, 2)})
    after = read_splits(tmp_path)
    assert before.items() < after.items()
    assert (
        read_splits(tmp_path, seed=1)
        != after
        == read_splits(tmp_path, make_splits="train=70%,val=20%,test=10%")
    )
    assert read_splits(tmp_path, split="val") == {name: "val" for name in after if after[name] == "val"} != {}


def test_one_split_of_a_source_can_be_divided(annotated_directory):
    assert read_splits(annotated_directory / "store", split="train", make_splits="fit=1") == {
        "00000001": "fit"
    }
