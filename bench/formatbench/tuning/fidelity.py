"""Measure the similarity of a plan's model inputs to the source's, with the same fit and crops."""

import heapq
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from formatbench.analysis.verdict.criteria import LOSSLESS
from formatbench.core.batch import Batch
from formatbench.core.columns import Array
from formatbench.core.splits import ALL_SPLITS
from formatbench.errors import InputError
from formatbench.images.fit import Geometry
from formatbench.images.pixel_statistics import compute_psnr_decibels, compute_squared_error
from formatbench.images.spec import CODECS
from formatbench.loading.loader import Loader
from formatbench.results.search import IDENTICAL_PSNR_DECIBELS, SMALL_BOX_PIXELS, Crop, Fidelity, ModelOutput
from formatbench.stores.store import Store

_BATCH_SIZE = 16
# The source's inputs are held in memory, so these limit how many are compared.
_MAX_SAMPLES = 512
_MAX_BYTES = 200 << 20
_CROP_COUNT = 4
_CROP_SIDE = 112


@dataclass(frozen=True)
class Model:
    """The user's function from a batch to a row of scores, or an embedding, for each of its samples."""

    name: str
    function: Callable[[dict[str, Any]], Any]
    output: ModelOutput

    def __call__(self, batch: dict[str, Any]) -> Array:
        count = len(batch["id"])
        try:
            output = self.function(batch)
            output = output.detach().cpu().float() if hasattr(output, "detach") else output
            values = np.array(output, np.float64)
        except Exception as error:
            raise InputError(
                f"--model {self.name} failed on a batch: {type(error).__name__}: {error}"
            ) from error
        if values.shape[:1] != (count,) or not values.size or not np.isfinite(values).all():
            raise InputError(
                f"--model {self.name} returned an array of shape {values.shape} for {count} samples. "
                "Return a row of finite scores, or an embedding, for each sample."
            )
        if self.output == "scores" and values.size == count and (values != values.round()).any():
            raise InputError(
                f"--model {self.name} returned one fraction for each sample, which names no prediction. "
                "Return a score for each class, or the number of the class."
            )
        return values.reshape(count, -1)

    def compute_agreement(self, source: Array, stored: Array) -> float:
        """Return the fraction of unchanged predictions, or the mean cosine similarity of embeddings."""
        if self.output == "embeddings":
            norms = np.linalg.norm(source, axis=1) * np.linalg.norm(stored, axis=1)
            similarities = (source == stored).all(axis=1).astype(np.float64)
            np.divide((source * stored).sum(axis=1), norms, out=similarities, where=norms > 0)
            return float(similarities.mean())
        if source.shape[1] > 1:
            return float((source.argmax(axis=1) == stored.argmax(axis=1)).mean())
        return float((source == stored).mean())


class FidelityMeter:
    """Compares stores of the same samples with `source`, each read by `Loader` with these keywords."""

    def __init__(self, source: Store, keywords: dict[str, Any], model: Model | None = None) -> None:
        self._source, self._keywords, self._model = source, keywords, model
        self._inputs: list[dict[str, Any]] = []
        samples = held_bytes = 0
        with closing(self._iter_batches(source, False)) as batches:
            for batch in batches:
                self._inputs.append(batch)
                samples += len(batch["id"])
                held_bytes += sum(image.nbytes for image in batch["image"])
                if samples >= _MAX_SAMPLES or held_bytes >= _MAX_BYTES:
                    break
        self._sizes: dict[int, Array] = {}
        if keywords.get("fit") == "letterbox":
            for stored in source.iter_batches():
                self._sizes.update(zip(stored["id"].tolist(), stored["size"].copy(), strict=True))
        self._outputs = (
            np.concatenate([model(self._to_model_input(b)) for b in self._inputs]) if model else None
        )

    def measure(self, store: Store, scaled_decode: bool, min_model_psnr: float = 0) -> Fidelity:
        """Return the fidelity of `store`.

        The slow model is skipped if the median PSNR is below `min_model_psnr`.
        """
        pairs = list(self._iter_batch_pairs(store, scaled_decode))
        psnrs = [_compute_psnr(*images) for pair in pairs for _, *images in self._iter_image_pairs(*pair)]
        identical = all(
            np.array_equal(*images) for a, b in pairs for images in zip(a["image"], b["image"], strict=True)
        )
        psnr_p5, psnr_median = np.percentile(psnrs, [5, 50]).round(2).tolist()
        agreement = None
        if self._model and self._outputs is not None and not identical and psnr_median >= min_model_psnr:
            outputs = np.concatenate([self._model(self._to_model_input(stored)) for _, stored in pairs])
            agreement = self._model.compute_agreement(self._outputs, outputs)
        return Fidelity(
            samples=len(psnrs),
            identical=identical,
            psnr_median_decibels=psnr_median,
            psnr_p5_decibels=psnr_p5,
            small_box_share=compute_small_box_fraction(store),
            agreement=agreement,
        )

    def find_worst_crops(self, store: Store, scaled_decode: bool, store_id: str) -> list[Crop]:
        samples = (
            (_compute_psnr(original, converted), name, original, converted)
            for pair in self._iter_batch_pairs(store, scaled_decode)
            for name, original, converted in self._iter_image_pairs(*pair)
        )
        return [
            Crop(store=store_id, name=name, psnr_decibels=round(psnr, 2), **_crop_most_changed(*images))
            for psnr, name, *images in heapq.nsmallest(_CROP_COUNT, samples, key=lambda sample: sample[0])
            if psnr < IDENTICAL_PSNR_DECIBELS
        ]

    def _iter_image_pairs(
        self, source: dict[str, Any], stored: dict[str, Any]
    ) -> Iterator[tuple[str, Array, Array]]:
        """Yield each sample's name and both inputs, without letterbox padding, which would raise the PSNR."""
        samples = zip(source["id"].tolist(), source["name"], source["image"], stored["image"], strict=True)
        for sample_id, name, original, converted in samples:
            height, width = original.shape[-2:]
            left, top, right, bottom = 0, 0, width, height
            if self._sizes:
                sample = Batch({"size": self._sizes[sample_id][np.newaxis]})
                placement = Geometry((height, width), "letterbox").compute_placement(sample)
                left, top, right, bottom = placement.target[0].tolist()
            yield name, original[..., top:bottom, left:right], converted[..., top:bottom, left:right]

    def _iter_batch_pairs(
        self, store: Store, scaled_decode: bool
    ) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
        with closing(self._iter_batches(store, scaled_decode)) as batches:
            yield from zip(self._inputs, itertools.islice(batches, len(self._inputs)), strict=True)

    def _iter_batches(self, store: Store, scaled_decode: bool) -> Any:
        keywords: dict[str, Any] = {"dtype": "uint8", "shuffle": True, "scaled_decode": scaled_decode}
        keywords["split"] = ALL_SPLITS
        return iter(Loader(store, batch_size=_BATCH_SIZE, rank=0, world_size=1, **keywords, **self._keywords))

    def _to_model_input(self, batch: dict[str, Any]) -> dict[str, Any]:
        """Return `batch` normalized as `Loader` does by default, with the uint8 images under `pixels`."""
        pixels, scale = batch["image"], np.float32(1 / 255)
        if isinstance(pixels, np.ndarray):
            return batch | {"image": pixels * scale, "pixels": pixels.copy()}
        return batch | {
            "image": [clip * scale for clip in pixels],
            "pixels": [clip.copy() for clip in pixels],
        }


def build_lossless_fidelity(store: Store) -> Fidelity:
    """Return the fidelity of `store` to itself."""
    return replace(LOSSLESS, samples=store.schema.samples, small_box_share=compute_small_box_fraction(store))


def compute_small_box_fraction(store: Store) -> float | None:
    if not (total := store.schema["boxes"].total):
        return None
    boxes = (batch["boxes"].values for batch in store.iter_batches())
    short_sides = ((box[:, 2:] - box[:, :2]).min(axis=1) for box in boxes)
    return sum(int((sides < SMALL_BOX_PIXELS).sum()) for sides in short_sides) / total


def _compute_psnr(original: Array, converted: Array) -> float:
    psnr = compute_psnr_decibels(compute_squared_error(original, converted), original.size)
    return min(IDENTICAL_PSNR_DECIBELS, psnr)


def _crop_most_changed(original: Array, converted: Array) -> dict[str, bytes]:
    """Return as PNGs the window where two CHW inputs differ most. For a clip, use the first frame."""
    original, converted = (
        image.reshape(-1, *image.shape[-3:])[0].transpose(1, 2, 0) for image in (original, converted)
    )
    height, width, _ = original.shape
    starts = [
        [*range(0, side - _CROP_SIDE, _CROP_SIDE // 2), max(0, side - _CROP_SIDE)] for side in (height, width)
    ]
    windows = [
        np.s_[top : top + _CROP_SIDE, left : left + _CROP_SIDE] for top, left in itertools.product(*starts)
    ]
    window = max(windows, key=lambda window: compute_squared_error(original[window], converted[window]))
    encode = CODECS["png"].encode
    return {"original": encode(original[window], 0, "444"), "stored": encode(converted[window], 0, "444")}
