import io

import imagecodecs
import numpy as np
import pytest
from PIL import Image

import formatbench
from formatbench.errors import DamagedError
from formatbench.images import codec, jpeg, pipeline
from formatbench.stores.store import Store
from source_files import write_files

HEIGHT, WIDTH = 150, 90
END_OF_IMAGE = b"\xff\xd9"


def encode_noise(mode="RGB", **options):
    pixels = np.random.default_rng(0).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)
    Image.fromarray(pixels).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


def add_header_warning(data):
    return data.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1)


@pytest.mark.parametrize(
    "data",
    [
        encode_noise(),
        encode_noise("L"),
        encode_noise("CMYK"),
        encode_noise(progressive=True),
        encode_noise(restart_marker_rows=1),
        add_header_warning(encode_noise()),
        add_header_warning(encode_noise(progressive=True)),
        encode_noise()[:-2] + bytes(40) + END_OF_IMAGE,
    ],
    ids=["baseline", "gray", "cmyk", "progressive", "restarts", "warning", "progressive warning", "padded"],
)
def test_jpeg_that_ends_early_is_corrupt_despite_an_end_marker(data):
    codec.validate_image(data)
    assert np.array_equal(codec.decode_image(data), Image.open(io.BytesIO(data)).convert("RGB"))
    for read in codec.validate_image, codec.decode_image:
        with pytest.raises(DamagedError, match="truncated"):
            read(data[: len(data) // 2] + END_OF_IMAGE)


def encode_oriented(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encode_noise(exif=exif, restart_marker_rows=1)


RESTART_OPTIONS = {}, {"restart_marker_rows": 1}, {"restart_marker_rows": 2}, {"restart_marker_blocks": 5}
VARIANTS = [
    *(encode_noise(subsampling=chroma, **options) for chroma in (0, 1, 2) for options in RESTART_OPTIONS),
    *(encode_noise("L", subsampling=2, **options) for options in RESTART_OPTIONS),
    *(
        bytes(imagecodecs.jpeg_encode(codec.decode_image(encode_noise()), subsampling=s))
        for s in ("440", "411")
    ),
    encode_noise(progressive=True),
    encode_noise(progressive=True, restart_marker_rows=1),
]


def decode_rows(data, rows, scale_divisor=1):
    buffer = np.zeros(HEIGHT * WIDTH * 4, np.uint8)
    array = np.frombuffer(data, np.uint8)
    return codec.decode_rows(array, [HEIGHT, WIDTH, 3], buffer, rows, scale_divisor, apply_exif=False)


@pytest.mark.parametrize("scale_divisor", [1, 2, 4, 8])
def test_rows_equal_those_of_the_whole_image(scale_divisor):
    random = np.random.default_rng(scale_divisor)
    with_markers = [jpeg.add_restart_markers(np.frombuffer(data, np.uint8)).tobytes() for data in VARIANTS]
    for source, data in zip(VARIANTS * 2, VARIANTS + with_markers, strict=True):
        whole = decode_rows(source, slice(0, HEIGHT), scale_divisor)
        if scale_divisor == 1:
            assert np.array_equal(whole[..., :3], Image.open(io.BytesIO(source)).convert("RGB"))
        for _ in range(20):
            rows = slice(*sorted(random.choice(len(whole) + 1, 2, replace=False).tolist()))
            assert np.array_equal(decode_rows(data, rows, scale_divisor)[rows], whole[rows])


@pytest.mark.parametrize(("options", "first_row"), [({}, 0), ({"restart_marker_rows": 1}, 64)])
def test_rows_outside_the_range_are_not_decoded(options, first_row):
    pixels = decode_rows(encode_noise(**options), slice(70, 90))
    assert np.flatnonzero(pixels.any(axis=(1, 2))).tolist() == list(range(first_row, 92))


@pytest.mark.parametrize("options", RESTART_OPTIONS)
def test_corruption_in_the_decoded_rows_is_reported(options):
    data = encode_noise(**options)
    middle = len(data) // 2
    for corrupt in data[:middle] + END_OF_IMAGE, data[:middle], data[:middle] + b"\xff\xd3" + data[middle:]:
        assert decode_rows(corrupt, slice(40, 120)) is None
        with pytest.raises(DamagedError):
            codec.decode_image(corrupt)


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    root = tmp_path_factory.mktemp("jpeg")
    files = [*VARIANTS, encode_noise("CMYK"), add_header_warning(encode_noise())]
    write_files(root / "upright", {f"{index}.jpg": data for index, data in enumerate(files)})
    write_files(root / "rotated", {f"{tag}.jpg": encode_oriented(tag) for tag in range(1, 9)})
    for source in "upright", "rotated":
        for spec in "raw", "raw:restarts=true", "raw:form=pixels":
            formatbench.convert(root / source, root / f"{source} {spec}", spec, exif="apply").close()
    return root


@pytest.mark.parametrize("source", ["upright", "rotated"])
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("size", [12, 100])
def test_loader_crops_equal_those_of_decoded_pixels(stores, source, interpolation, size, monkeypatch):
    monkeypatch.setattr(pipeline, "_MIN_PARTIAL_DECODE_PIXELS", 0)
    options = {"size": size, "fit": "random-resized-crop", "flip": True, "interpolation": interpolation}
    expected, *actual = (
        next(iter(formatbench.Loader(stores / f"{source} {spec}", 64, dtype="uint8", workers=0, **options)))
        for spec in ("raw:form=pixels", "raw", "raw:restarts=true")
    )
    for batch in actual:
        assert np.array_equal(batch["image"], expected["image"])


def test_restarts_option_adds_markers_without_a_loss(stores):
    with formatbench.open(stores / "upright raw:restarts=true") as samples:
        assert b"\xff\xd0" in bytes(samples[0]["image"])
    assert b"\xff\xd0" not in VARIANTS[0]
    assert not Store.load(stores / "upright raw:restarts=true").manifest.losses


@pytest.mark.parametrize("spec", ["raw:restarts=true,codec=png", "raw:restarts=true,form=pixels"])
def test_restarts_option_needs_jpeg(stores, tmp_path, spec):
    with pytest.raises(formatbench.InputError, match="restarts"):
        formatbench.convert(stores / "upright", tmp_path / "store", spec)
