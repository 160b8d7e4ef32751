import numpy as np
import pytest

from formatbench.core.batch import Batch
from formatbench.core.columns import Ragged
from formatbench.errors import InputError
from formatbench.images.codec import decode_image
from formatbench.sources.builtin import open_recipe
from formatbench.sources.synthetic.recipe import read_recipe


@pytest.fixture
def generate_batch(tmp_path):
    def generate_batch(top="", images="", boxes="", size="width = 64\nheight = 48"):
        path = tmp_path / "mine.toml"
        path.write_text(f"count = 30\n{top}\n[images]\n{size}\n{images}\n[boxes]\n{boxes}")
        return Batch.join(list(open_recipe(path).iter_batches()))

    return generate_batch


def test_sizes_and_portrait(generate_batch):
    ranged = "width = [60, 64]\nheight = [8, 10]"
    sizes = generate_batch(size=ranged)["size"]
    assert set(sizes[:, 0]) == {8, 9, 10}
    assert {61, 62, 63} <= set(sizes[:, 1]) <= set(range(60, 65))
    assert set(map(tuple, generate_batch(images="portrait = 0.5")["size"])) == {(48, 64, 3), (64, 48, 3)}


@pytest.mark.parametrize("channels", [1, 3])
def test_codecs_encode_the_same_image(generate_batch, channels):
    raw, png, jpeg = (
        generate_batch(images=f"channels = {channels}\ncodec = '{codec}'")
        for codec in ("none", "png", "jpeg")
    )
    assert raw["image"].shape == (30, 48, 64, channels)
    assert png["image"][3].tobytes().startswith(b"\x89PNG")
    assert np.array_equal(decode_image(png["image"][3], channels), raw["image"][3])
    assert 0 < np.abs(decode_image(jpeg["image"][3], channels) - raw["image"][3].astype(int)).mean() < 10
    assert [batch["name"].to_text()[3] for batch in (raw, png, jpeg)] == [
        "00000003",
        "00000003.png",
        "00000003.jpg",
    ]


def test_raw_pixels_are_ragged_only_when_sizes_can_differ(generate_batch):
    assert isinstance(generate_batch(images="codec = 'none'\nportrait = 0.01")["image"], Ragged)
    assert isinstance(
        generate_batch(images="codec = 'none'", size="width = [20, 30]\nheight = 9")["image"], Ragged
    )
    assert generate_batch(images="codec = 'none'\nportrait = 1")["image"].shape == (30, 64, 48, 3)


@pytest.mark.parametrize(("less", "more"), [("quality = 50", "quality = 95"), ("detail = 0", "detail = 2")])
def test_quality_and_detail_cost_bytes(generate_batch, less, more):
    small, large = (
        generate_batch(images=key, size="width = 200\nheight = 150")["image"] for key in (less, more)
    )
    assert len(large.values) > 1.5 * len(small.values)


def test_frames(generate_batch):
    assert set(generate_batch(images="frames = [1, 3]")["image"].lengths) == {1, 2, 3}


def test_boxes_and_classes(generate_batch):
    batch = generate_batch(top="classes = 3", boxes="count = 2\nsize = 0.5")
    assert set(batch["boxes"].lengths) == {2}
    assert set(batch["classes"].values) == {0, 1, 2}
    boxes = batch["boxes"].values
    assert (boxes[:, 2:] - boxes[:, :2]).prod(axis=1) == pytest.approx(0.25 * 64 * 48, rel=0.12)
    assert generate_batch(boxes="count = [1, 9]\nmean = 8.5")["boxes"].lengths.mean() > 8
    assert (generate_batch(top="skew = 4")["classes"].values == 0).mean() > 0.85
    for none in ("count = 0", "empty = 1"):
        assert len(generate_batch(boxes=none)["boxes"].values) == 0


def test_annotations(generate_batch):
    both, labels, boxes = (
        generate_batch(top=f"annotations = '{mode}'") for mode in ("both", "labels", "boxes")
    )
    assert np.array_equal(labels["label"], both["label"])
    assert len(labels["boxes"].values) == len(labels["classes"].values) == 0
    assert np.array_equal(boxes["boxes"].values, both["boxes"].values)
    assert set(boxes["label"]) == {-1}


def test_a_file_from_windows(tmp_path):
    path = tmp_path / "mine.toml"
    path.write_bytes(b"\xef\xbb\xbfcount = 7\r\n[images]\r\nwidth = [10, 20]\r\n")
    recipe = read_recipe(path)
    assert (recipe.count, recipe.images.width) == (7, (10, 20))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "`count` is missing"),
        ("count = ", "not valid TOML"),
        ("count = 0", "`count` is 0, but must be a whole number"),
        ("count = true", "`count` is true"),
        ("count = '5'", '`count` is "5"'),
        ("count = 1e3", "`count` is 1000.0"),
        ("count = 99999999999999999999999", "`count` is 9999"),
        ("cuont = 1", "unknown key 'cuont' at the top. Did you mean `count`?"),
        ("count = 1\nwidth = 9", "Move it under [images]"),
        ("count = 1\n[boxes]\nclasses = 9", "Move it above the first table"),
        ("count = 1\n[image]\nwidth = 9", "Did you mean `images`?"),
        ("count = 1\nboxes = 3", "`boxes` is 3, but must be a table"),
        ("count = 1\n[[images]]", "must be a table"),
        ("count = 1\nclasses = ['cat']", "`classes` is ['cat']"),
        ("count = 1\nskew = nan", "`skew` is nan"),
        ("count = 1\nimages.width = [9, 'x']", "`images.width` is [9, 'x']"),
        ("count = 1\nimages.width = [9, 10, 11]", "`images.width` is [9, 10, 11]"),
        ("count = 1\nimages.width = [20, 10]", "`images.width` is [20, 10]. Put the lower end first"),
        ("count = 1\nimages.height = 100000", "`images.height` is 100000"),
        ("count = 1\nimages = {width = 16000, height = 16000}", "allow 256,000,000 pixels"),
        ("count = 1\nimages.frames = 10000", "`images.frames` allows"),
        ("count = 1\nimages.codec = 'jpg'", 'must be "jpeg", "png" or "none"'),
        ("count = 1\nimages = {codec = 'png', quality = 5}", "`images.quality` has no effect"),
        ("count = 1\nimages = {codec = 'none', frames = 5}", "`images.frames` needs encoded frames"),
        ("count = 1\nboxes = {count = [1, 5], mean = 6}", "`boxes.mean` is 6"),
        ("count = 1\nboxes.mean = nan", "`boxes.mean` is nan"),
        ("count = 1\nboxes.size = [0, 2]", "`boxes.size` is [0, 2]"),
        pytest.param("count = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * (2 << 20), "at most 1 MiB", id="large"),
        ("count = 1 # caf\xe9", "byte 15 is not UTF-8"),
    ],
)
def test_a_bad_recipe_names_its_file_and_fault(tmp_path, text, message):
    path = tmp_path / "bad.toml"
    path.write_text(text, "latin-1")
    with pytest.raises(InputError) as caught:
        read_recipe(path)
    assert str(caught.value).startswith(f"{path}: ")
    assert message in str(caught.value)


def test_every_key_explains_a_wrong_type(tmp_path):
    path = tmp_path / "bad.toml"
    path.write_text("count = 1")
    recipe = read_recipe(path)
    for prefix, table in (("", recipe), ("images.", recipe.images), ("boxes.", recipe.boxes)):
        for key in (prefix + field for field in table.__struct_fields__):
            path.write_text("\n".join(f"{k} = {v}" for k, v in ({"count": 1} | {key: "2020-01-01"}).items()))
            with pytest.raises(InputError, match=f"`{key}` is 2020-01-01, but must be"):
                read_recipe(path)


def test_missing_file_or_directory_is_rejected(tmp_path):
    for path in (tmp_path / "absent.toml", tmp_path):
        with pytest.raises(InputError, match="cannot read the recipe"):
            read_recipe(path)
