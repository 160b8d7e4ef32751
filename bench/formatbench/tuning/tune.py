"""Run a search: prepare a sample, select finalists, confirm them, and save the result after each step."""

import math
from pathlib import Path
from time import perf_counter

from msgspec.structs import replace

from formatbench.analysis.plans import find_alternatives
from formatbench.analysis.projection import Population
from formatbench.analysis.verdict.findings import compute_findings
from formatbench.benchmark.cases import plan_baseline_cases
from formatbench.benchmark.disk_space import check_local_space
from formatbench.benchmark.plan import parse_format_choices
from formatbench.benchmark.resume import CannotResumeError, prepare_resume
from formatbench.benchmark.run import create_dataset_record, create_result, format_current_time
from formatbench.benchmark.runner.baseline import FALLBACK_BASELINE_LABEL
from formatbench.benchmark.runner.job_runner import JobRunner, StoreLocations
from formatbench.benchmark.runner.writes import verify_stores, write_stores
from formatbench.benchmark.schedule import ProgressCallback
from formatbench.benchmark.sources import open_sources
from formatbench.benchmark.user_code import load_function
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.conversion.size_estimate import SizeEstimate
from formatbench.errors import InputError
from formatbench.formats.base import Format
from formatbench.formats.raw import Raw
from formatbench.images.forms import DEFAULT_TENSOR_SIDE
from formatbench.images.spec import DEFAULT_IMAGE_SPEC, ImageSpec
from formatbench.reports.wording.plans import format_plan_name
from formatbench.results.file import encode_result
from formatbench.results.schema import Request, Result
from formatbench.results.search import Finalist, LocalCopyEstimate, Plan, Search, SearchRequest
from formatbench.sources.dataset import Dataset
from formatbench.storage.factory import create_location
from formatbench.storage.location import Location
from formatbench.storage.remote.staging import stage_download
from formatbench.storage.sync import write_atomically
from formatbench.storage.urls import to_local_path
from formatbench.stores.manifest import MANIFEST_NAME
from formatbench.tuning.budget import Budget
from formatbench.tuning.confirmation import confirm_finalists, count_affordable_finalists
from formatbench.tuning.evaluator import CandidateEvaluator, compute_store_bytes
from formatbench.tuning.fidelity import Model
from formatbench.tuning.search import Searcher
from formatbench.tuning.settings import TuningSettings

DEFAULT_BUDGET_SECONDS = 180.0

# From this budget up, the sample is as large as a run's, and trials are as long.
_FULL_SCALE_BUDGET_SECONDS = 120
_MAX_SAMPLES = 10_000
_MAX_SOURCE_VALUES = 800e6
_MAX_INPUT_PIXELS = 70e6
# Two batches, however large the images are.
_MIN_IMAGES = 64
_MAX_SUBSET_FRACTION = 0.8
_TIMEOUT_SECONDS = 60.0
# Reserved from the budget for starting Python, which precedes its clock, and for drawing the report.
_STARTUP_SECONDS = 1.0
_REPORT_SECONDS = 3.0


def start_budget(request: Request, draws_report: bool) -> Budget:
    """Start the clock for `request`. With `draws_report`, time is reserved for the report."""
    reserved_seconds = _STARTUP_SECONDS + (_REPORT_SECONDS if draws_report else 0)
    return Budget(request.budget_seconds or DEFAULT_BUDGET_SECONDS, reserved_seconds=reserved_seconds)


def open_sample(request: Request) -> Dataset:
    """Open the source of `request`, reduced to a seeded subset that suits the budget and the input size."""
    height, width = request.tensor_size or (DEFAULT_TENSOR_SIDE, DEFAULT_TENSOR_SIDE)
    [source], options, budget_scale = request.sources, request.source_options, _compute_budget_scale(request)
    [dataset] = open_sources(request)
    if "samples" in options or to_local_path(source) is None:
        return dataset
    estimate = SizeEstimate.from_first_batch(dataset, request.tensor_size)
    frames = float(estimate.frame_counts.mean())
    values = estimate.pixel_values / estimate.source_schema.samples
    if estimate.source_schema.tensor:
        height, width = estimate.source_schema.tensor.height, estimate.source_schema.tensor.width
    max_count = min(_MAX_SAMPLES, _MAX_SOURCE_VALUES / values, _MAX_INPUT_PIXELS / (frames * height * width))
    count = max(math.ceil(_MIN_IMAGES / frames), round(budget_scale * max_count))
    if count > _MAX_SUBSET_FRACTION * dataset.info.samples:
        return dataset
    [sample] = open_sources(replace(request, source_options=options | {"samples": count}))
    sample.info.population = dataset.info.population or dataset.info.samples
    return sample


def check_request(request: Request, search_request: SearchRequest) -> Model | None:
    """Validate the options before any work, and return the model if `search_request` names one."""
    for choice in parse_format_choices(request) if request.formats else ():
        if choice.image_spec != DEFAULT_IMAGE_SPEC or getattr(choice.format, "form", None):
            raise InputError(
                f"-f {choice.label}: tune chooses how images are stored. Give only the format's own options, "
                "or measure this very store with `formatbench run --through loader`."
            )
    name = search_request.model
    return Model(name, load_function("--model", name), search_request.model_output) if name else None


def _check_forms(request: Request, dataset: Dataset) -> None:
    """Raise `InputError` if every requested format holds only tensors, which a search does not try."""
    choices = parse_format_choices(request) if request.formats and dataset.info.form != "tensor" else []
    formats = [choice.format for choice in choices]
    if formats and all(isinstance(f, Format) and f.abilities.forms == ("tensor",) for f in formats):
        raise InputError(
            f"-f {choices[0].label} holds only tensors, and tune tries encoded images and pixels. "
            "Name another format, or measure this one with `formatbench run --through loader`."
        )


def _compute_budget_scale(request: Request) -> float:
    return min(1.0, max(0.2, (request.budget_seconds or DEFAULT_BUDGET_SECONDS) / _FULL_SCALE_BUDGET_SECONDS))


class Tuning:
    """The search for one dataset. `scratch` is an empty directory, and the stores go there or to `remote`."""

    def __init__(
        self,
        request: Request,
        search_request: SearchRequest,
        dataset: Dataset,
        scratch: Path,
        command: str,
        remote: Location | None,
        budget: Budget,
        settings: TuningSettings = TuningSettings(),  # noqa: B008
    ) -> None:
        self._budget, self._settings = budget, settings
        _check_forms(request, dataset)
        self._dataset, self._model = dataset, check_request(request, search_request)
        self.result = create_result(request, command, scratch, remote, ["cykooz.resizer", "torch"])
        budget_scale = max(0.5, _compute_budget_scale(request))
        self.result.settings = replace(
            self.result.settings,
            rounds=settings.max_rounds,
            writes=1,
            trial_seconds=settings.trial_seconds * budget_scale,
            pass_seconds=2 * settings.trial_seconds * budget_scale,
        )
        self.result.search = self._search = Search(request=search_request)
        can_evict = self.result.machine.cache_eviction_error is None and not remote
        stores = remote or create_location(scratch)
        self._locations = StoreLocations(scratch, stores, can_evict, _TIMEOUT_SECONDS)

    def resume(self, previous: Result) -> None:
        """Continue from `previous`, an interrupted search, if new trials are comparable with its own."""
        assert previous.search is not None
        prepare_resume(previous, self.result)
        self.result, self._search = previous, previous.search

    def measure(self, output: Path, progress: ProgressCallback) -> None:
        """Search and confirm, reporting to `progress`. The result is saved to `output` after every step."""
        budget = self._budget
        budget.progress = progress
        result, search, resumed_seconds = self.result, self._search, self._search.spent_seconds

        def save_result() -> None:
            search.spent_seconds = budget.spent_seconds
            write_atomically(output, encode_result(result))

        prepared = self._prepare_source(budget)
        sample_bytes = prepared.compute_sample_bytes(prepared.source_spec)
        memory_bytes = result.machine.memory_bytes
        population = Population.from_sample(
            sample_bytes, prepared.info.population, search.request, memory_bytes
        )
        search.source_bytes = compute_store_bytes(prepared.source_store)
        manifest_bytes = prepared.source_store.location.sizes()[MANIFEST_NAME]
        search.source = population.project_store(sample_bytes, search.source_bytes, manifest_bytes, 0.0)
        if resumed_seconds:
            budget.spent_seconds = resumed_seconds
        save_result()
        evaluator = CandidateEvaluator(
            result, prepared, population, self._locations, self._model, budget, self._settings
        )
        if not search.finalists:
            plans = Searcher(evaluator, result.request.goal, search, save_result).select_finalists()
            self._add_finalists(plans, evaluator, prepared)
            resumed_seconds = 0
            save_result()

        def on_step(activity: str) -> None:
            save_result()
            budget.report_progress(activity)

        cases = [case for case in result.reads if not case.is_baseline]
        source_cases = [case for case in result.reads if case.is_baseline]
        source = self._dataset.get_baseline()
        with (
            evaluator.open_runner(result.stores, cases, result.settings, on_step) as runner,
            evaluator.open_runner([], source_cases, result.settings, on_step, source) as baseline,
        ):
            write_stores(runner)
            verify_stores(runner)
            self._project_finalists(evaluator, runner)
            if resumed_seconds:
                budget.spent_seconds = resumed_seconds
            confirm_finalists(result, runner, baseline, budget)
            self._add_selection_details(evaluator, runner)
        result.finished = format_current_time()
        save_result()

    def _prepare_source(self, budget: Budget) -> PreparedSource:
        dataset, result, directory = self._dataset, self.result, self._locations.directory
        tensor_size = result.request.tensor_size
        estimate = SizeEstimate.from_first_batch(dataset, tensor_size)
        # The sample, its pixels at up to twice the input's size, and a group of stores of those.
        side = max(tensor_size or (DEFAULT_TENSOR_SIDE,))
        largest_schema = estimate.source_schema
        if dataset.info.form != "tensor":
            largest_schema = estimate.estimate_schema(ImageSpec("pixels", short=2 * side))
        required_bytes = 4 * Raw().estimate_bytes(estimate.source_schema) + 3 * largest_schema.payload_bytes
        check_local_space(directory, required_bytes, 0, is_remote=not self._locations.stores.path)
        is_reading = True
        prepared = PreparedSource(
            dataset,
            directory,
            tensor_size,
            lambda _: budget.report_progress("reading the source") if is_reading else None,
        )
        is_reading = False
        record = create_dataset_record(prepared)
        if len({(entry.fingerprint, entry.extras_fingerprint) for entry in (record, *result.datasets)}) > 1:
            raise CannotResumeError(f"the samples of {record.name} have changed")
        result.datasets = result.datasets or [record]
        return prepared

    def _add_finalists(
        self, plans: list[Plan], evaluator: CandidateEvaluator, prepared: PreparedSource
    ) -> None:
        """Record as many of `plans` as the budget can confirm, and the baseline."""
        result, search = self.result, self._search
        plans = plans[: count_affordable_finalists(result.settings, self._budget)]
        if not plans:
            reasons = dict.fromkeys(f"{entry.plan.format}: {entry.problem}." for entry in search.screened)
            raise InputError(" ".join(["No format could hold the images.", *reasons]))
        result.stores, result.reads = evaluator.build_records(plans)
        evaluations = {(e.images, e.scaled_decode): e for e in search.examined if e.thorough}
        for plan, store in zip(plans, result.stores, strict=True):
            evaluation = evaluations[plan.images, plan.scaled_decode]
            store.fidelity = evaluation.fidelity
            projection = evaluator.project_store(plan.images, evaluation.bytes, evaluation.convert_seconds)
            search.finalists.append(
                Finalist(store=store.id, name=format_plan_name(plan), plan=plan, projection=projection)
            )
        source = self._dataset.get_baseline()
        # Local files are not comparable with remote stores.
        is_comparable = not result.machine.remote or (source and not source.directory)
        if self._settings.measures_baseline and is_comparable:
            plan = Plan(images=evaluator.source_spec, workers=max(evaluator.workers))
            settings = evaluator.build_read_settings(plan, search.source_bytes)
            template = replace(result.reads[0], cache=settings.cache, workers=settings.workers, status="ok")
            label = source.label if source else FALLBACK_BASELINE_LABEL
            result.reads += plan_baseline_cases([template], prepared.source_store.schema, label, ())

    def _project_finalists(self, evaluator: CandidateEvaluator, runner: JobRunner) -> None:
        """Recompute each finalist's projection from its written store."""
        prepared, finalists = runner.prepared, self._search.finalists
        for index, finalist in enumerate(finalists):
            if (store := runner.stores[finalist.store]).verified:
                images = finalist.plan.images
                # Verifying reads the store in order and by index, each about as long as writing it.
                seconds = prepared.get_conversion_seconds(images) + 3 * store.write_seconds[0]
                projection = evaluator.project_store(images, store.bytes, seconds)
                finalists[index] = replace(finalist, projection=projection)

    def _add_selection_details(self, evaluator: CandidateEvaluator, runner: JobRunner) -> None:
        """Add the selected plan's worst crops and, for a remote store, the speed of copying it."""
        findings, search = compute_findings(self.result, self.result.datasets[0]), self._search
        selected = findings.selection and findings.selection.selected
        reported = [selected, *find_alternatives(findings)]
        lossy = next((plan.finalist for plan in reported if plan and not plan.is_lossless), None)
        if lossy and search.request.crops:
            store = runner.prepared.get_store(lossy.plan.images)
            meter = evaluator.get_fidelity_meter(runner.prepared)
            search.crops = meter.find_worst_crops(store, lossy.plan.scaled_decode, lossy.store)
        if self.result.machine.remote and selected and (chosen := selected.finalist):
            start_seconds = perf_counter()
            with stage_download(runner.locations[chosen.store]):
                speed = runner.stores[chosen.store].bytes / (perf_counter() - start_seconds)
            [local] = evaluator.screen_plans([chosen.plan], use_local=True)
            if local.rate:
                search.copying = LocalCopyEstimate(
                    bytes_per_second=speed, local_samples_per_second=local.rate
                )
