"""Turn a request into stores and cases, and say why any of them cannot run. Nothing is written here."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from formatbench.benchmark.cases import (
    list_read_paths,
    plan_baseline_cases,
    plan_case,
    plan_plain_reads,
    plan_read_settings,
)
from formatbench.benchmark.plugin_check import find_fatal_errors
from formatbench.conversion.size_estimate import SizeEstimate
from formatbench.core.schema import Schema
from formatbench.errors import FormatbenchError, InputError, UnsupportedError
from formatbench.formats.base import Format
from formatbench.formats.raw import Raw
from formatbench.formats.registry import CLASSIC_FORMATS, list_format_names, parse_storage
from formatbench.formats.spec import FormatSpec
from formatbench.images.spec import DEFAULT_IMAGE_SPEC, ImageSpec
from formatbench.results.schema import MAX_ROUNDS, Machine, ReadRecord, Request, Settings, StoreRecord
from formatbench.storage.location import Location
from formatbench.stores.manifest import Manifest
from formatbench.stores.store import plan_manifest, resolve_image_spec

ALL_FORMATS = "all"

# A whole dataset that may take more than this fraction of the memory is also loaded cold.
_MAX_CACHED_FRACTION = 0.5


def create_run_settings(request: Request) -> Settings:
    quick = request.quick
    return Settings(
        rounds=request.rounds or (MAX_ROUNDS if request.budget_seconds else 1 if quick else 6),
        writes=request.writes or (1 if quick else 3),
        seed=request.source_options.get("seed", 0),
        trial_seconds=0.05 if quick else 0.25,
        pass_seconds=0.2 if quick else 1.0,
        quick=quick,
    )


def make_unique_name(name: str, used_names: Iterable[str]) -> str:
    """Return `name`, with a number appended if it is in `used_names`."""
    names = set(used_names)
    candidates = (name, *(f"{name} #{number}" for number in range(2, len(names) + 2)))
    return next(candidate for candidate in candidates if candidate not in names)


@dataclass(frozen=True)
class FormatChoice:
    """One `-f` argument."""

    label: str
    adapter: str
    format: Format | Exception
    """The format, or the error that constructing it raised."""
    image_spec: ImageSpec = DEFAULT_IMAGE_SPEC


def parse_format_choices(request: Request, is_user_data: bool = False) -> list[FormatChoice]:
    """Return the requested formats. The default is the classic five or, if `is_user_data`, all."""
    arguments: list[str] = []
    for argument in request.formats or ([ALL_FORMATS] if is_user_data else CLASSIC_FORMATS):
        spec = FormatSpec.parse(argument)
        if argument == ALL_FORMATS:
            arguments += list_format_names()
        else:
            arguments += map(str, spec.list_variants()) if spec.swept_options else [argument]
    choices: list[FormatChoice] = []
    fatal_errors = find_fatal_errors(arguments)
    for argument in arguments:
        label = make_unique_name(argument, (choice.label for choice in choices))
        try:
            if argument in fatal_errors:
                raise FormatbenchError(fatal_errors[argument])
            choices.append(FormatChoice(label, *parse_storage(_add_native_options(argument, request))))
        except InputError:
            raise
        except Exception as error:
            choices.append(FormatChoice(label, FormatSpec.parse(argument).name, error))
        fit = request.loader.fit
        if choices[-1].image_spec.exact and fit in ("letterbox", "center-crop") and "fit=" not in argument:
            raise InputError(f"-f {argument} stretches the images, but --fit is {fit}. Add fit={fit} to it.")
    return choices


def _add_native_options(argument: str, request: Request) -> str:
    """Add the format's native options if `stock` is the only read path, since its verdict recommends them.

    With any other driver, the store keeps the options that suit that driver.
    """
    spec, stock = FormatSpec.parse(argument), parse_storage(argument)[1].stock_reader
    if list_read_paths(request) != ("stock",) or not stock:
        return argument
    native = ",".join(f"{key}={value}" for key, value in stock.native.items() if key not in spec.options)
    return f"{argument}{',' if spec.options else ':'}{native}" if native else argument


@dataclass
class PlannedStore:
    choice: FormatChoice
    record: StoreRecord
    format: Format | None = None
    estimated_bytes: int = 0

    def resolve_options(self, source: Manifest, location: Location | None = None) -> None:
        """Resolve the format's options for `source`, the dataset in the form that the format will receive."""
        choice, record = self.choice, self.record
        assert isinstance(choice.format, Format)
        try:
            format, manifest = plan_manifest(choice.adapter, choice.format, source)
            record.options, record.losses = manifest.options, manifest.losses
            record.code_path, record.notes = format.code_path(), format.notes()
            record.warnings = format.get_warnings()
            if stock := format.stock_reader:
                unset = {key: value for key, value in stock.options.items() if getattr(format, key) != value}
                record.stock_reader = replace(stock, options=unset)
            if location and not location.path and format.abilities.remote:
                record.notes = format.remote_notes(location)
            self.format, self.estimated_bytes = format, format.estimate_bytes(source.schema)
        except InputError:
            raise
        except Exception as error:
            _record_failure(record, error)


@dataclass(frozen=True)
class Plan:
    """The work on one dataset."""

    dataset: str
    schema: Schema
    stores: list[PlannedStore]
    reads: list[ReadRecord]
    prepared_bytes: dict[ImageSpec, int]

    @property
    def sample_count(self) -> int:
        return self.schema.samples

    @property
    def disk_bytes(self) -> int:
        return sum(self.prepared_bytes.values()) + sum(store.estimated_bytes for store in self.stores)


def plan_dataset(
    name: str,
    estimate: SizeEstimate,
    choices: Sequence[FormatChoice],
    request: Request,
    machine: Machine,
    *,
    population: int | None = None,
    baseline: str | None = None,
) -> Plan:
    """Plan one dataset. `population` counts the whole source; `baseline` is its baseline's label, if any."""
    stores, schema = [plan_store(name, estimate, choice) for choice in choices], estimate.source_schema
    largest_bytes = max(store.estimated_bytes for store in stores)
    full_bytes = largest_bytes * (population or schema.samples) / schema.samples
    may_outgrow_memory = full_bytes > _MAX_CACHED_FRACTION * machine.memory_bytes
    reads: list[ReadRecord] = []
    for settings in plan_read_settings(request, estimate, machine, may_outgrow_memory):
        cases = [plan_case(store.record, store.format, settings, schema, machine) for store in stores]
        reads += cases
        if settings.through == "reader":
            reads += plan_plain_reads(cases, schema)
    if baseline:
        loader_cases = [read for read in reads if read.through == "loader"]
        reads += plan_baseline_cases(loader_cases, schema, baseline, request.through)
    specs = [ImageSpec(schema.form), *(store.record.spec for store in stores if store.format)]
    prepared_bytes = {spec: Raw().estimate_bytes(estimate.estimate_schema(spec)) for spec in specs}
    return Plan(name, schema, stores, reads, prepared_bytes)


def _record_failure(record: StoreRecord, error: Exception) -> None:
    """Mark `record` as skipped or failed. An adapter's error must affect only its own cases."""
    record.status = "skipped" if isinstance(error, UnsupportedError) else "failed"
    is_known_error = isinstance(error, FormatbenchError)
    record.reason = str(error) if is_known_error else f"it raised {type(error).__name__}: {error}"


def plan_store(dataset: str, estimate: SizeEstimate, choice: FormatChoice) -> PlannedStore:
    label = choice.label
    record = StoreRecord(id=f"{dataset}/{label}", dataset=dataset, format=label, adapter=choice.adapter)
    store = PlannedStore(choice, record)
    try:
        if isinstance(choice.format, Exception):
            raise choice.format
        spec = resolve_image_spec(choice.format, estimate.source_schema.form, choice.image_spec)
        record.form, record.image_spec = spec.form, None if choice.image_spec == DEFAULT_IMAGE_SPEC else spec
        schema = estimate.estimate_schema(record.spec)
    except InputError as error:
        raise InputError(f"-f {label}: {error}") from error
    except Exception as error:
        _record_failure(record, error)
    else:
        store.resolve_options(Manifest(format="", options={}, dataset=dataset, fingerprint="", schema=schema))
    return store
