"""Execute `convert`: validate the destination, convert the source, and open the store."""

import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from formatbench import conversion
from formatbench.api import output_paths
from formatbench.api.progress import open_progress_bar, print_messages
from formatbench.api.source import build_source_options
from formatbench.conversion.destination import check_urls_disjoint
from formatbench.errors import InputError
from formatbench.formats.registry import parse_storage
from formatbench.loading.samples import Samples
from formatbench.reports.commands.inspection import format_source_notes
from formatbench.sources.open_source import open_dataset
from formatbench.storage.urls import to_local_path
from formatbench.stores.modification_guard import GuardedStore


def convert_source(values: Mapping[str, Any]) -> Samples:
    """Convert a source as the parsed `values` of `formatbench.convert` say, and open the store."""
    source, destination, options = values["source"], values["folder"], build_source_options(values)
    overwrite, resume, jobs = values.get("overwrite", False), values.get("resume", False), values.get("jobs")
    tensor_size, scheduler = values.get("tensor_size"), values.get("scheduler")
    format_name, storage_format, images = parse_storage(values["format"])
    if (skip_invalid := values.get("skip_invalid", False)) and options.strict:
        raise InputError("--strict refuses what --skip-invalid leaves out. Pass only one of them.")
    check_urls_disjoint(destination, source)
    conversion.check_destination_available(destination, overwrite)
    if (path := to_local_path(destination)) is not None:
        output_paths.check_writable(Path(path).resolve().parent, "FOLDER")
    staging_directory = Path(tempfile.gettempdir()) if path is None else Path(path).resolve().parent
    remedy = "set TMPDIR to another disk" if path is None else "name a directory on another disk"
    if resume and not conversion.find_resumable_spool(destination):
        print_messages("There is no unfinished conversion to resume, so a new one starts.")
    with ExitStack() as stack:
        stack.enter_context(_print_resume_hint_on_error(destination))
        workers = stack.enter_context(_open_cluster_jobs(scheduler, jobs)) if scheduler else jobs
        opened_ns = time.time_ns()
        dataset = open_dataset(source, options)
        progress = stack.enter_context(open_progress_bar())
        stack.enter_context(output_paths.translate_disk_full_error(staging_directory, remedy))
        store = conversion.convert_dataset(
            dataset,
            destination,
            format_name,
            storage_format,
            images=images,
            overwrite=overwrite,
            tensor_size=tensor_size,
            mean=values.get("mean"),
            std=values.get("std"),
            jobs=workers,
            resume="required" if resume else "auto",
            skip_invalid=skip_invalid,
            source=source,
            options=options,
            opened_ns=opened_ns,
            progress=progress,
            notify=print_messages,
        )
    print_messages(*format_source_notes(dataset.info))
    keeps_source_size = store.schema.form != "tensor" and not images.resizes
    if tensor_size and keeps_source_size and (store.schema.image_shape or ())[:2] != tensor_size:
        height, width = tensor_size
        print_messages(
            f"Note: --size only sets the size of the tensors that are read, and the images are not resized. "
            f"To store them at that size, add exact={width}x{height} to -f, "
            f"or short={max(tensor_size)} to keep their shape."
        )
    return Samples(GuardedStore.from_store(store, is_verified=True), store.schema.form)


@contextmanager
def _open_cluster_jobs(scheduler: str, job_count: int | None) -> Iterator[conversion.JobPool]:
    """Yield `job_count` jobs, by default one for each cluster thread. `local` starts that many workers."""
    from formatbench.benchmark.cluster.hosts import LOCAL_SCHEDULER, connect_cluster
    from formatbench.process.limits import count_usable_cores

    host_count = (job_count or count_usable_cores()) if scheduler == LOCAL_SCHEDULER else None
    with connect_cluster(scheduler, host_count) as cluster, cluster.open_task_submitter() as submit:
        yield conversion.JobPool(job_count or cluster.thread_count, submit)


@contextmanager
def _print_resume_hint_on_error(destination: str) -> Iterator[None]:
    try:
        yield
    except BaseException:
        if path := conversion.find_resumable_spool(destination):
            print_messages(
                f"The finished work is kept in {path}. Rerun to continue from it, or delete that directory."
            )
        raise
