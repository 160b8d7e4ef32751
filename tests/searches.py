"""A synthetic result of `tune`."""

import io

from PIL import Image

from formatbench.images.spec import ImageSpec
from formatbench.results.search import Crop, Fidelity, Finalist, Plan, Projection, Search, SearchRequest
from formatbench.results.verdict import Verdict
from formatbench.results.workload import LoaderSettings
from formatbench.tuning.settings import TuningSettings
from formatbench.tuning.tune import Tuning
from runs import make_result, make_training_case

# Each plan's name, image spec, rate, megabytes and median PSNR. The source takes 10 MB.
PLANS = (
    ("224×224, pixels, in raw", ImageSpec("pixels", exact="224x224"), 9000, 70, None),
    ("256 px, JPEG 90, in raw", ImageSpec("encoded", short=256, codec="jpeg", quality=90), 3000, 5, 38.26),
    ("256 px, WebP 80, in lmdb", ImageSpec("encoded", short=256, codec="webp", quality=80), 900, 2, 35.99),
    ("the same bytes, in raw, decoded at a smaller scale", ImageSpec("encoded"), 1500, 10.1, 47.0),
)


def configure_tuning(max_rounds=2, measures_baseline=False):
    """Return a `Tuning` whose trials are single passes. A baseline takes seconds to load PyTorch."""
    settings = TuningSettings(
        max_rounds=max_rounds,
        trial_seconds=0.0,
        screening_rounds=1,
        screening_seconds=0.0,
        measures_baseline=measures_baseline,
    )

    class BriefTuning(Tuning):
        def __init__(self, *arguments):
            super().__init__(*arguments, settings)

    return BriefTuning


def make_png(color):
    buffer = io.BytesIO()
    Image.new("RGB", (16, 16), color).save(buffer, "png")
    return buffer.getvalue()


def make_search_result(crop_name="a.jpg"):
    def make_case(label, rate, **fields):
        rates = [rate * factor for factor in (0.9, 1, 1, 1, 1, 1.1)]
        return make_training_case(
            label, rates, through="loader", loader=LoaderSettings(size=(224, 224)), **fields
        )

    cases = [
        make_case(f"raw #{n}", plan[2], form=plan[1].form, image_spec=plan[1]) for n, plan in enumerate(PLANS)
    ]
    cases[0].workers = 2
    result = make_result(*cases, make_case("your files", 400, driver="baseline"))
    search = result.search = Search(request=SearchRequest(), source_bytes=10**7)
    sizes = dict.fromkeys(("size_bytes", "size_low_bytes", "size_high_bytes"), 1)
    projection = Projection(samples=1000, fits_in_memory=True, convert_seconds=1, **sizes)
    for store, (name, spec, _, megabytes, psnr) in zip(result.stores, PLANS, strict=True):
        decibels = dict.fromkeys(("psnr_median_decibels", "psnr_p5_decibels"), psnr or 100.0)
        store.bytes, store.fidelity = (
            int(megabytes * 1e6),
            Fidelity(samples=9, identical=not psnr, **decibels),
        )
        search.finalists.append(
            Finalist(store=store.id, name=name, plan=Plan(images=spec), projection=projection)
        )
    images = {"original": make_png((255, 0, 0)), "stored": make_png((0, 0, 255))}
    search.crops = [Crop(store=result.stores[1].id, name=crop_name, psnr_decibels=31.5, **images)]
    sentences = ("Store at 256 px, JPEG 90, in raw.",)
    result.verdict = [
        Verdict(dataset="cells", sentences=sentences, choice="raw #1", workload=cases[1].workload)
    ]
    return result
