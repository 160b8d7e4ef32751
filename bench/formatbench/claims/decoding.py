"""Claim 9: the effect of decoding and normalization on the size of a JPEG dataset."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from formatbench.claims.finding import MUCH_LARGER_RATIO, Finding, Measurement, build_finding
from formatbench.claims.record_sizes import RecordSizeMeter
from formatbench.core.columns import Array
from formatbench.images import codec, forms
from formatbench.sources.builtin import is_photos_available, open_builtin

_IMAGE_COUNT = 12
_MAX_CROP_SIDE = 128


def evaluate_decoded_sizes(meter: RecordSizeMeter, sources: Sequence[str] = ()) -> Finding:
    sources = sources or [*["photos"] * is_photos_available(), "scenes", "thumbs", "digits"]
    datasets = {name: _load_jpegs_and_pixels(name) for name in sources}
    sizes, ratios = zip(*(_measure_forms(meter, name, *data) for name, data in datasets.items()), strict=True)
    images = datasets[sources[0]][1]
    channel = _normalize_image(images[0])[..., 0]
    codecs = [_measure_codec_error(meter, channel, name) for name in ("JPEG", "PNG")]
    side = _find_crossover_crop_side(meter, images)
    crossover = (
        f"For square crops of {sources[0]}, pixels are first {MUCH_LARGER_RATIO:g}× the JPEGs at a side "
        f"of {side}: below that, JPEG's headers dominate."
    )
    return build_finding(
        9,
        {
            f"{_IMAGE_COUNT} images, each in one bytes value": list(sizes),
            "Times the size of the JPEG dataset": list(ratios),
            "One channel of a standardised image, saved with Pillow": codecs,
        },
        rule=f"Pixels are at least {MUCH_LARGER_RATIO:g}× the JPEGs and float32 is larger still; the codec "
        f"changes the values.",
        summary="Pixels and float32 were "
        + ", ".join(
            f"{case['pixels']:.1f}× and {case['float32']:.1f}× for {case['dataset']}" for case in ratios
        )
        + f". Through JPEG and PNG, values were off by up to {max(case['error'] for case in codecs):.2f}.",
        crossover=crossover if side else None,
        notes=[
            f"JPEG is at quality {codec.JPEG_QUALITY}, and float32 keeps each image's own size.",
            "A codec that refuses floats is given them rounded, and clipped at zero. Rescaling them to "
            "0–255 first, with the scale kept outside the file, amounts to storing pixels and normalizing "
            "on loading.",
        ],
    )


def _load_jpegs_and_pixels(name: str) -> tuple[list[bytes], list[Array]]:
    dataset = open_builtin(name, _IMAGE_COUNT)
    if dataset.info.form == "encoded":
        jpegs = [image.tobytes() for batch in dataset.iter_batches() for image in batch["image"]]
    else:
        images = (image for batch in dataset.iter_batches() for image in forms.iter_images(batch, "pixels"))
        jpegs = list(map(codec.encode_jpeg, images))
    channels = int(next(dataset.iter_batches())["size"][0, 2])
    return jpegs, [codec.decode_image(jpeg, channels) for jpeg in jpegs]


def _measure_forms(
    meter: RecordSizeMeter, name: str, jpegs: list[bytes], images: list[Array]
) -> tuple[Measurement, Measurement]:
    sizes = (
        meter.measure_size([{"image": [jpeg]} for jpeg in jpegs], "jpeg")
        | meter.measure_size([{"image": [image.tobytes()]} for image in images], "pixels")
        | meter.measure_size([{"image": [_normalize_image(image).tobytes()]} for image in images], "float32")
    )
    pixels, floats = sizes["pixels"] / sizes["jpeg"], sizes["float32"] / sizes["jpeg"]
    ratios = {"pixels": pixels, "float32": floats, "holds": floats > pixels >= MUCH_LARGER_RATIO}
    return {"dataset": name, **sizes}, {"dataset": name, **ratios}


def _normalize_image(image: Array) -> Array:
    values = image.astype(np.float32)
    normalized: Array = (values - values.mean((0, 1))) / values.std((0, 1)).clip(1e-6)
    return normalized


def _measure_codec_error(meter: RecordSizeMeter, values: Array, name: str) -> Measurement:
    def save_and_load(stored: Array) -> Array:
        Image.fromarray(stored).save(path := meter.directory / "claim.image", name, quality=100)
        with Image.open(path) as image:
            return np.asarray(image, np.float64)

    try:
        float_support, decoded = "accepted", save_and_load(values)
    except OSError, ValueError:
        float_support, decoded = "refused", save_and_load(values.round().clip(0, 255).astype(np.uint8))
    low, step = float(values.min()), float(np.ptp(values)) / 255
    rescaled = save_and_load(((values - low) / step).round().astype(np.uint8)) * step + low
    errors = [round(float(np.abs(actual - values).max()), 3) for actual in (decoded, rescaled)]
    return {
        "codec": name,
        "floats": float_support,
        "error": errors[0],
        "error_if_rescaled": errors[1],
        "holds": errors[0] > 0,
    }


def _find_crossover_crop_side(meter: RecordSizeMeter, images: list[Array]) -> int | None:
    for side in range(8, min(_MAX_CROP_SIDE, *(min(image.shape[:2]) for image in images)) + 1):
        crops = [p[(p.shape[0] - side) // 2 :, (p.shape[1] - side) // 2 :][:side, :side] for p in images]
        jpeg = meter.measure_size([{"image": [codec.encode_jpeg(crop)]} for crop in crops])
        pixels = meter.measure_size([{"image": [crop.tobytes()]} for crop in crops])
        if pixels["bytes"] >= MUCH_LARGER_RATIO * jpeg["bytes"]:
            return side
    return None
