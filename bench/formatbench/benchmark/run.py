"""A whole run: plan it, check the disk, measure each dataset in turn, and keep the result file current."""

import shutil
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from time import monotonic

from msgspec.structs import replace

from formatbench.analysis.statistics.estimates import MIN_ROUNDS
from formatbench.analysis.verdict.findings import compute_findings
from formatbench.benchmark.cases import list_read_paths, plan_case
from formatbench.benchmark.cluster import agent
from formatbench.benchmark.cluster.hosts import Cluster
from formatbench.benchmark.disk_space import check_host_space, check_local_space, estimate_copy_bytes
from formatbench.benchmark.machine import describe_machine, get_git_commit, get_library_versions
from formatbench.benchmark.plan import Plan, create_run_settings, parse_format_choices, plan_dataset
from formatbench.benchmark.resume import (
    CannotResumeError,
    find_cases_in_partial_round,
    is_measured,
    prepare_resume,
)
from formatbench.benchmark.runner.dataset_run import measure_dataset
from formatbench.benchmark.runner.job_runner import JobRunner, StoreLocations
from formatbench.benchmark.schedule import ProgressCallback, Schedule
from formatbench.benchmark.sources import compute_working_directory_depth
from formatbench.benchmark.user_code import load_function
from formatbench.conversion.prepared_source import PreparedSource
from formatbench.conversion.size_estimate import SizeEstimate
from formatbench.formats.base import Format
from formatbench.results.file import encode_result
from formatbench.results.schema import DatasetRecord, ReadRecord, Request, Result
from formatbench.sources.dataset import Dataset
from formatbench.storage.factory import create_location
from formatbench.storage.local.page_cache import check_cache_eviction
from formatbench.storage.location import Location
from formatbench.storage.sync import write_atomically

# Preparing a dataset in one form counts for as much progress as this many jobs.
_PREPARING_STEPS = 4
_PROBE_FILE_NAME = "shared"
# A file of over a thousand trials, written after each of them, would wear the disk that is being measured.
_LARGE_RESULT_BYTES = 1 << 20


class Run:
    """Measures the datasets of a request. The constructor plans the work, and `measure` does it.

    `scratch` is an empty directory on the disk to measure, unless the stores go to an empty `remote`
    location. With a `cluster`, its hosts do the reading.
    """

    def __init__(
        self,
        request: Request,
        datasets: list[Dataset],
        scratch: Path,
        command: str,
        remote: Location | None = None,
        cluster: Cluster | None = None,
    ) -> None:
        self._start_time = monotonic()
        self._datasets, self._scratch, self._cluster = datasets, scratch, cluster
        self._store_location = remote or create_location(scratch)
        self._saved_bytes, self._has_unsaved_trials = 0, False
        default_host_counts = tuple({1, len(cluster.hosts)}) if cluster else ()
        self._request = replace(request, hosts=request.hosts or default_host_counts)
        choices = parse_format_choices(request)
        formats = [choice.format for choice in choices if isinstance(choice.format, Format)]
        libraries = [name for format in formats for name in format.libraries]
        if list_read_paths(request) != ("reader",):
            libraries += ["cykooz.resizer", "torch"]
        if request.loader.transform:
            load_function("--transform", request.loader.transform)
        self.result = create_result(request, command, scratch, remote, libraries)
        self.result.hosts = cluster.hosts if cluster else []
        self.plans = [
            self._create_plan(dataset, SizeEstimate.from_first_batch(dataset, request.tensor_size))
            for dataset in datasets
        ]

    @property
    def disk_bytes(self) -> int:
        """The peak scratch space. Each dataset's files are removed before the next is prepared."""
        return max(map(self._estimate_local_bytes, self.plans))

    @property
    def copy_bytes(self) -> int:
        """The TMPDIR space of copy-first formats: a whole store for each worker on this machine."""
        return max(map(self._estimate_copy_bytes, self.plans))

    def resume(self, previous: Result) -> None:
        """Continue the interrupted run `previous`, if new trials are comparable with its own."""
        prepare_resume(previous, self.result)
        self.result = previous

    def measure(
        self, output: Path, timeout_seconds: float, progress: ProgressCallback, test_corruption: bool = False
    ) -> None:
        """Measure every dataset. `test_corruption` then corrupts each store, to see if its format notices."""
        self._check_space(self.disk_bytes, self.copy_bytes)
        if self._cluster:
            self._store_location.write_file(_PROBE_FILE_NAME, b"1")
            self._cluster.check_shared_storage(str(self._store_location), _PROBE_FILE_NAME)
            check_host_space(self._cluster, self.plans)
        # An existing result is kept until there is something to replace it with.
        if not output.exists():
            self.save_result(output)
        measured = [record for record in self.result.datasets if is_measured(self.result, record.name)]
        spent_seconds = sum(record.setup_seconds + sum(record.round_seconds) for record in measured)
        budget_seconds = self._request.budget_seconds and self._request.budget_seconds - spent_seconds
        steps = [self._count_steps(plan) for plan in self.plans]
        schedule = Schedule(progress, steps, self._start_time, budget_seconds)
        can_evict = self.result.machine.cache_eviction_error is None and self._store_location.path is not None
        for index, dataset in enumerate(self._datasets):
            if is_measured(self.result, dataset.info.name):
                continue
            (directory := self._scratch / f"dataset-{index}").mkdir()
            stores = self._store_location.child(directory.name)
            locations = StoreLocations(directory, stores, can_evict, timeout_seconds, self._cluster)
            schedule.begin_dataset(index, dataset.info.name)
            try:
                self._measure_dataset(dataset, locations, output, schedule, test_corruption)
            finally:
                if self._has_unsaved_trials:
                    self.save_result(output)
            locations.stores.remove()
            shutil.rmtree(directory, ignore_errors=True)
        self.result.finished = format_current_time()
        self.save_result(output)

    def save_result(self, output: Path) -> None:
        write_atomically(output, content := encode_result(self.result))
        self._saved_bytes, self._has_unsaved_trials = len(content), False

    def _measure_dataset(
        self,
        dataset: Dataset,
        locations: StoreLocations,
        output: Path,
        schedule: Schedule,
        test_corruption: bool,
    ) -> None:
        name, steps_per_sample = dataset.info.name, _PREPARING_STEPS / dataset.info.samples
        schedule.advance_progress("preparing", 0)
        prepared = PreparedSource(
            dataset,
            locations.directory,
            self._request.tensor_size,
            lambda count: schedule.advance_progress("preparing", count * steps_per_sample),
        )
        plan = self._create_plan(dataset, SizeEstimate.from_prepared(prepared))
        remaining_bytes = self._estimate_local_bytes(plan) - plan.prepared_bytes[prepared.source_spec]
        self._check_space(remaining_bytes, self._estimate_copy_bytes(plan))
        for store in plan.stores:
            if store.format:
                store.resolve_options(prepared.get_store(store.record.spec).manifest, locations.stores)
        self._record_plan(prepared, plan)
        self.save_result(output)

        def finish_step(activity: str) -> None:
            # Trials of a partial round need no saving, since a resumed run would repeat them.
            if self._saved_bytes > _LARGE_RESULT_BYTES and find_cases_in_partial_round(reads):
                self._has_unsaved_trials = True
            else:
                self.save_result(output)
            schedule.advance_progress(activity, 1)

        stores = [store for store in self.result.stores if store.dataset == name]
        reads = [read for read in self.result.reads if read.dataset == name]
        record = next(record for record in self.result.datasets if record.name == name)
        baseline = dataset.get_baseline() if any(read.is_baseline for read in reads) else None
        measure_dataset(
            JobRunner(prepared, stores, reads, locations, self.result.settings, finish_step, baseline),
            record,
            schedule,
            step_seconds=self._request.step_seconds,
            test_corruption=test_corruption,
            follow_up=lambda: self._add_dataloader_case(record, plan),
        )

    def _add_dataloader_case(self, dataset: DatasetRecord, plan: Plan) -> list[ReadRecord]:
        """With a target throughput, add a case that reads the selected store through PyTorch's DataLoader."""
        result, request = self.result, self._request
        if not (request.goal.need or request.step_seconds) or "dataloader" in request.through:
            return []
        reads = [read for read in result.reads if read.dataset == dataset.name]
        if added := [read for read in reads if read.through == "dataloader"]:
            return added
        selection = compute_findings(result, dataset, request.goal).selection
        if not selection or (selected := selection.choice.case).driver != "loader":
            return []
        store = next(store for store in plan.stores if store.record.id == selected.store)
        settings = replace(selected.settings, through="dataloader", driver="dataloader")
        case = plan_case(store.record, store.format, settings, plan.schema, result.machine)
        case.lossy = selected.lossy
        added = [case] if case.status == "ok" else []
        result.reads += added
        return added

    def _record_plan(self, prepared: PreparedSource, plan: Plan) -> None:
        """Add the dataset and `plan` to the result or, when resuming, check that they match it."""
        info, manifest, result = prepared.info, prepared.source_store.manifest, self.result
        stores = {store.record.id: store.record for store in plan.stores}
        if previous := next((dataset for dataset in result.datasets if dataset.name == info.name), None):
            if previous.fingerprint != manifest.fingerprint:
                raise CannotResumeError(f"the samples of {info.name} have changed")
            if previous.extras_fingerprint != manifest.schema.extras_fingerprint:
                fields = ",".join(previous.extras) or "none"
                raise CannotResumeError(f"the extra fields of {info.name} differ (it had --fields {fields})")
            for store in result.stores:
                replanned = stores.get(store.id, store)
                if (replanned.options, replanned.code_path) != (store.options, store.code_path):
                    raise CannotResumeError(f"{store.format} has changed")
            return
        for read in plan.reads:
            if store_record := stores.get(read.store):
                converts = read.form and read.deliver == "tensor"
                losses = prepared.list_delivery_losses(read.spec) if converts else ()
                descriptions = [*store_record.lossy, *(loss.description for loss in losses)]
                read.lossy = tuple(dict.fromkeys(descriptions))
                if store_record.status != "ok":
                    read.status, read.reason = store_record.status, store_record.reason
        result.datasets.append(create_dataset_record(prepared))
        result.stores += stores.values()
        result.reads += plan.reads

    def _create_plan(self, dataset: Dataset, estimate: SizeEstimate) -> Plan:
        choices = parse_format_choices(self._request, is_user_data=dataset.info.layout != "generated")
        machine, info = self.result.machine, dataset.info
        # A baseline on a local disk is not comparable with remote stores.
        baseline = dataset.get_baseline() if "loader" in list_read_paths(self._request) else None
        label = baseline.label if baseline and not (machine.remote and baseline.directory) else None
        return plan_dataset(
            info.name, estimate, choices, self._request, machine, population=info.population, baseline=label
        )

    def _estimate_local_bytes(self, plan: Plan) -> int:
        return plan.disk_bytes if self._store_location.path else sum(plan.prepared_bytes.values())

    def _estimate_copy_bytes(self, plan: Plan) -> int:
        # Writing and verifying take one copy here, wherever the readers are.
        machine = agent.describe_host("")["machine"]
        return estimate_copy_bytes(plan, self.result.hosts, machine, min_copy_count=1)

    def _count_steps(self, plan: Plan) -> float:
        """Return the remaining work of `plan`, in jobs."""
        if is_measured(self.result, plan.dataset):
            return 0
        settings = self.result.settings
        store_count = sum(store.format is not None for store in plan.stores)
        cases = [read for read in plan.reads if read.status == "ok"]
        reader_cases = [case for case in cases if case.driver == "reader"]
        pilot_count = sum((case.access, case.cache) != ("shuffled", "cold") for case in reader_cases)
        finished_trials = sum(len(read.trials) for read in self.result.reads if read.dataset == plan.dataset)
        trial_count = len(cases) * settings.rounds - finished_trials
        if self._request.budget_seconds:
            # A budget is divided as it was before any interruption.
            trial_count = len(cases) * MIN_ROUNDS
        job_count = store_count * (settings.writes + 3) + pilot_count + trial_count
        return _PREPARING_STEPS * len(plan.prepared_bytes) + max(1, job_count)

    def _check_space(self, required_bytes: int, copies_bytes: int) -> None:
        is_remote = not self._store_location.path
        check_local_space(self._scratch, required_bytes, copies_bytes, is_remote=is_remote)


def create_result(
    request: Request, command: str, scratch: Path, remote: Location | None, libraries: Iterable[str]
) -> Result:
    """Create a result that describes this machine and the stores' location, with no measurements yet."""
    machine = describe_machine(scratch, None if remote else check_cache_eviction(scratch))
    if remote:
        protocol = remote.url.partition(":")[0]
        machine = replace(machine, remote=protocol, filesystem=protocol, device="remote")
    return Result(
        machine=machine,
        versions=get_library_versions(libraries),
        command=command,
        commit=get_git_commit(),
        started=format_current_time(),
        request=request,
        settings=create_run_settings(request),
    )


def create_dataset_record(prepared: PreparedSource) -> DatasetRecord:
    info, manifest, schema = prepared.info, prepared.source_store.manifest, prepared.source_store.schema
    sizes = prepared.sizes[:, :2]
    height, width = sizes[sizes.prod(axis=1, dtype="int64").argsort()[len(sizes) // 2]].tolist()
    return DatasetRecord(
        name=info.name,
        samples=schema.samples,
        boxes=schema["boxes"].total,
        fingerprint=manifest.fingerprint,
        extras=tuple(schema.extras),
        extras_fingerprint=schema.extras_fingerprint,
        splits=tuple(schema.splits),
        layout=info.layout,
        form=schema.form,
        population=info.population,
        tensor=schema.tensor,
        notes=tuple(info.notes),
        warnings=tuple(info.warnings),
        has_skipped_data=bool(info.skipped),
        image_size=(height, width),
        sizes_vary=bool((sizes != sizes[0]).any()),
        working_directory_depth=compute_working_directory_depth(info.root),
    )


def format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
