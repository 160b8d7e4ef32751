"""Take a search's measurements, with the same stores, processes and drivers as `run`."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property
from statistics import geometric_mean

from msgspec.structs import replace

from formatbench.analysis.projection import Population
from formatbench.benchmark.cases import plan_case, plan_read_settings
from formatbench.benchmark.plan import ALL_FORMATS, make_unique_name, parse_format_choices, plan_store
from formatbench.benchmark.runner.job_runner import JobRunner, StoreLocations
from formatbench.benchmark.runner.reads import ReadScheduler
from formatbench.benchmark.runner.writes import write_stores
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.conversion.size_estimate import SizeEstimate
from formatbench.errors import UnsupportedError
from formatbench.formats.registry import build_format, is_plugin, list_format_names
from formatbench.formats.spec import FormatSpec
from formatbench.images.file_suffix import SIGNATURE_BYTES, detect_image_suffix
from formatbench.images.fit import RANDOM_FITS
from formatbench.images.forms import get_image_items
from formatbench.images.spec import ImageSpec
from formatbench.loading.shuffle_buffer import compute_measured_buffer_samples, round_up_to_batch_size
from formatbench.process.limits import count_usable_cores
from formatbench.results.schema import Cache, ReadRecord, ReadSettings, Result, Settings, StoreRecord
from formatbench.results.search import Plan, Projection, ScreeningResult, SpecEvaluation
from formatbench.sources.baseline import Baseline
from formatbench.sources.options import SourceOptions
from formatbench.sources.store_dataset import StoreDataset
from formatbench.storage.local.location import LocalLocation
from formatbench.storage.scratch import create_scratch_directory
from formatbench.stores.manifest import MANIFEST_NAME
from formatbench.stores.store import Store, plan_manifest, write_store
from formatbench.tuning.budget import Budget
from formatbench.tuning.fidelity import FidelityMeter, Model, build_lossless_fidelity
from formatbench.tuning.screening import time_in_process
from formatbench.tuning.search_space import Container, iter_containers, list_candidate_sizes
from formatbench.tuning.settings import TuningSettings

# A preliminary evaluation uses at least this many images, and at least this many pixel values.
_PROBE_SAMPLES = 40
_PROBE_VALUES = 1 << 20
# `convert` keeps a checksum of each sample, which a store that is only measured lacks.
_CHECKSUM_BYTES = 4


class CandidateEvaluator:
    """The `Evaluator` that measures real stores, which it writes to `locations`."""

    def __init__(
        self,
        result: Result,
        prepared: PreparedSource,
        population: Population,
        locations: StoreLocations,
        model: Model | None,
        budget: Budget,
        settings: TuningSettings,
    ) -> None:
        assert result.search is not None
        self._result, self._prepared, self._population = result, prepared, population
        self._locations, self._model, self._budget, self._search = locations, model, budget, result.search
        request, machine, schema = result.request, result.machine, prepared.source_store.schema
        self._trial_counter = itertools.count()
        self._meters: dict[PreparedSource, FidelityMeter] = {}
        self._max_bytes_cache: dict[tuple[ImageSpec, int], int] = {}
        # A run's first case through `Loader` says what the batch size, the fit and the size are.
        estimate = SizeEstimate.from_prepared(prepared)
        self._read_settings = plan_read_settings(request, estimate, machine, False)[0]
        self._screening_settings = replace(
            result.settings,
            rounds=settings.screening_rounds,
            trial_seconds=settings.screening_seconds,
            pass_seconds=2.5 * settings.screening_seconds,
            quick=True,
        )
        self.source_spec, self.scale = prepared.source_spec, population.scale
        max_workers = min(machine.cores, schema.samples)
        counts = request.workers or {max_workers, *(2**power for power in range(max_workers.bit_length()))}
        self.workers: Sequence[int] = sorted({min(count, schema.samples) for count in counts})
        self.sizes: Sequence[ImageSpec] = ()
        self.can_scale_decode = False
        self.has_jpeg_source = schema.form == "encoded" and _has_jpeg(prepared.source_store)
        self.crops_randomly = request.loader.fit in RANDOM_FITS
        if schema.form != "tensor" and (tensor := schema.tensor):
            size = tensor.height, tensor.width
            self.sizes = list_candidate_sizes(prepared.sizes, size, request.loader)
            is_large = (prepared.sizes[:, :2].max(axis=1) >= 2 * min(size)).any()
            self.can_scale_decode = bool(is_large) and self.has_jpeg_source

    def get_spent_fraction(self) -> float:
        return self._budget.spent_fraction

    def fits_in_memory(self, size_bytes: float) -> bool:
        return not self._result.machine.remote and self._population.fits_in_memory(size_bytes)

    def project_store(self, images: ImageSpec, size_bytes: int, seconds: float = 0.0) -> Projection:
        """Extrapolate the `size_bytes` and `seconds` of the sample's store to what `convert` would write."""
        sample_bytes = self._prepared.compute_sample_bytes(images)
        fixed_bytes = self._prepared.get_store(images).location.sizes()[MANIFEST_NAME]
        size_bytes += _CHECKSUM_BYTES * len(sample_bytes)
        return self._population.project_store(sample_bytes, size_bytes, fixed_bytes, seconds)

    def estimate_max_bytes(self, images: ImageSpec, size_bytes: int) -> float:
        if (images, size_bytes) not in self._max_bytes_cache:
            self._max_bytes_cache[images, size_bytes] = self.project_store(images, size_bytes).size_high_bytes
        return self._max_bytes_cache[images, size_bytes]

    def iter_containers(self, images: ImageSpec) -> Iterator[Container]:
        """Yield the containers for `images`.

        Formats load lazily, since importing all of them takes seconds.
        """
        request = self._result.request
        has_explicit_formats = request.formats and ALL_FORMATS not in request.formats
        names = request.formats if has_explicit_formats else list_format_names()
        for text in sorted(names, key=lambda text: text != "raw"):
            choices = parse_format_choices(replace(request, formats=(text,)))
            yield from iter_containers(choices, self._prepared.get_store(images).schema)

    def evaluate_spec(self, images: ImageSpec, scaled_decode: bool, thorough: bool) -> SpecEvaluation:
        self._budget.report_progress("comparing sizes and codecs")
        prepared = self._prepared if thorough else self._probe
        thorough = prepared is self._prepared
        evaluation = SpecEvaluation(images=images, scaled_decode=scaled_decode, thorough=thorough)
        try:
            if images.resizes and images.codec:
                # All codecs and qualities of one size are then made without decoding the source again.
                prepared.get_store(images.to_pixel_spec())
            store = prepared.get_store(images)
        except UnsupportedError as error:
            return replace(evaluation, problem=str(error))
        if (images, scaled_decode) == (self.source_spec, False):
            fidelity = build_lossless_fidelity(store)
        else:
            meter = self.get_fidelity_meter(prepared)
            fidelity = meter.measure(store, scaled_decode, self._search.min_psnr_decibels)
        scale = self._prepared.source_store.schema.samples / store.schema.samples
        size_bytes = compute_store_bytes(store) if thorough else round(store.schema.payload_bytes * scale)
        seconds = prepared.get_conversion_seconds(images) * scale
        return replace(evaluation, bytes=size_bytes, fidelity=fidelity, convert_seconds=seconds)

    def screen_plans(self, plans: Sequence[Plan], use_local: bool = False) -> list[ScreeningResult]:
        """Time `plans`. With `use_local`, stores are written locally even in a remote search."""
        self._budget.report_progress("screening")
        stores, cases = self.build_records(plans, use_local)
        # Evicting a cache requires worker processes, as does isolating a plug-in that crashes or hangs.
        if all(case.cache == "warm" for case in cases) and not any(is_plugin(s.adapter) for s in stores):
            rates = self._screen_in_process(stores, cases)
        else:
            with self.open_runner(stores, cases, self._screening_settings, use_local=use_local) as runner:
                write_stores(runner)
                for index in range(self._screening_settings.rounds):
                    ReadScheduler(runner, None).run_round(index, "screening")
            rates = {c.store: geometric_mean(t.rate for t in c.trials) for c in cases if c.status == "ok"}
        return [
            ScreeningResult(plan=plan, rate=rates[store.id], bytes=store.bytes)
            if store.id in rates
            else ScreeningResult(plan=plan, problem=case.reason)
            for plan, store, case in zip(plans, stores, cases, strict=True)
        ]

    def _screen_in_process(
        self, stores: Sequence[StoreRecord], cases: Sequence[ReadRecord]
    ) -> dict[str, float]:
        """Return the preliminary throughput of each writable store.

        Set `reason` on the other stores' cases.
        """
        written: dict[str, tuple[Store, ReadSettings]] = {}
        with create_scratch_directory(self._locations.directory) as directory:
            for index, (record, case) in enumerate(zip(stores, cases, strict=True)):
                if case.status != "ok":
                    continue
                store = source = self._prepared.get_store(record.spec)
                if (record.adapter, record.options) != ("raw", source.manifest.options):
                    format = build_format(record.adapter, record.options)
                    try:
                        planned = plan_manifest(record.adapter, format, source.manifest)
                        store = write_store(directory / str(index), *planned, source.iter_batches())
                    except UnsupportedError as error:
                        case.reason = str(error)
                        continue
                record.bytes = compute_store_bytes(store)
                written[record.id] = store, case.settings
            rates = time_in_process(list(written.values()), self._screening_settings)
        return dict(zip(written, rates, strict=True))

    def get_fidelity_meter(self, prepared: PreparedSource) -> FidelityMeter:
        if prepared not in self._meters:
            loader, seed = self._read_settings.loader, self._result.settings.seed
            assert loader is not None
            keywords = loader.geometry_keywords | {
                "size": loader.size,
                "seed": seed,
                "workers": count_usable_cores(),
            }
            # A flip loses no detail. The usual crop stands in for a transform of the whole image.
            keywords |= {"flip": False, "fit": loader.fit or "random-resized-crop"}
            self._meters[prepared] = FidelityMeter(prepared.source_store, keywords, self._model)
        return self._meters[prepared]

    def build_records(
        self, plans: Sequence[Plan], use_local: bool = False
    ) -> tuple[list[StoreRecord], list[ReadRecord]]:
        """Return a store record and a case for each of `plans`."""
        prepared, machine = self._prepared, self._result.machine
        estimate, name = SizeEstimate.from_prepared(prepared), prepared.info.name
        stores: list[StoreRecord] = []
        cases: list[ReadRecord] = []
        for plan in plans:
            text = to_format_argument(plan, self.source_spec)
            [choice] = parse_format_choices(replace(self._result.request, formats=(text,)))
            label = make_unique_name(text, (store.format for store in stores))
            planned = plan_store(name, estimate, dataclasses.replace(choice, label=label))
            source = prepared.get_store(plan.images)
            if planned.format:
                planned.resolve_options(source.manifest, None if use_local else self._locations.stores)
            settings = self.build_read_settings(plan, source.schema.payload_bytes, use_local)
            cases.append(plan_case(planned.record, planned.format, settings, source.schema, machine))
            decode_losses = ("decoded at a smaller scale",) if plan.scaled_decode else ()
            cases[-1].lossy = planned.record.lossy + decode_losses
            stores.append(planned.record)
        return stores, cases

    def build_read_settings(self, plan: Plan, size_bytes: int, use_local: bool = False) -> ReadSettings:
        """Return the settings for `plan`. The cache is cold if the full dataset would not fit in memory."""
        base, machine = self._read_settings, self._result.machine
        assert base.loader is not None
        is_warm = self._population.fits_in_memory(size_bytes) or machine.cache_eviction_error
        cache: Cache = "warm" if is_warm else "cold"
        if machine.hidden_cache:
            cache = "unknown"
        elif machine.remote:
            cache = "warm" if use_local else "unknown"
        buffer = compute_measured_buffer_samples(self._prepared.source_store.schema.samples)
        return replace(
            base,
            access=plan.access,
            cache=cache,
            workers=plan.workers,
            buffer_samples=round_up_to_batch_size(buffer, base.batch_size)
            if plan.access == "buffered"
            else None,
            loader=replace(base.loader, scaled_decode=plan.scaled_decode),
        )

    @contextmanager
    def open_runner(
        self,
        stores: Sequence[StoreRecord],
        cases: Sequence[ReadRecord],
        settings: Settings,
        on_step: Callable[[str], None] | None = None,
        baseline: Baseline | None = None,
        use_local: bool = False,
    ) -> Iterator[JobRunner]:
        """Yield a runner with its own directories, which are deleted afterwards."""
        name = f"trial-{next(self._trial_counter)}"
        (directory := self._locations.directory / name).mkdir()
        local = LocalLocation(directory)
        store_root = local if use_local else self._locations.stores.child(name)
        locations = dataclasses.replace(self._locations, directory=directory, stores=store_root)
        on_step = on_step or (lambda _: self._budget.report_progress("screening"))
        runner = JobRunner(self._prepared, stores, cases, locations, settings, on_step, baseline)
        with closing(runner):
            yield runner
        locations.stores.remove()
        local.remove()

    @cached_property
    def _probe(self) -> PreparedSource:
        """A small subset of the samples, for the preliminary evaluation of each spec."""
        prepared, tensor = self._prepared, self._prepared.source_store.schema.tensor
        values = float((prepared.sizes.prod(axis=1, dtype="int64") * prepared.frame_counts).mean())
        count = max(math.ceil(_PROBE_SAMPLES / prepared.frame_counts.mean()), round(_PROBE_VALUES / values))
        if 2 * count > prepared.source_store.schema.samples or tensor is None:
            return prepared
        (directory := self._locations.directory / "probe").mkdir()
        options = SourceOptions(samples=count, seed=self._result.settings.seed)
        subset = StoreDataset(prepared.source_store.location, options)
        return PreparedSource(subset, directory, (tensor.height, tensor.width))


def to_format_argument(plan: Plan, source_spec: ImageSpec) -> str:
    """Return the `-f` argument that writes the store of `plan`."""
    spec = FormatSpec.parse(plan.format)
    images = {} if plan.images == source_spec else FormatSpec.parse(f":{plan.images}").options
    return str(FormatSpec(spec.name, images | spec.options))


def compute_store_bytes(store: Store) -> int:
    return sum(store.location.sizes().values())


def _has_jpeg(store: Store) -> bool:
    images = (image for batch in store.iter_batches() for image in get_image_items(batch))
    return any(detect_image_suffix(image[:SIGNATURE_BYTES].tobytes()) == "jpg" for image in images)
