"""Measuring processes on the hosts of a Dask cluster.

Dask only launches them and carries their messages. Calls use `Client.run`, which targets named workers,
caches nothing and, unlike a task, is never retried.
"""

import logging
import secrets
import signal
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from time import perf_counter
from types import ModuleType
from typing import Any

from formatbench.benchmark.cluster import agent
from formatbench.benchmark.jobs import WorkerRank
from formatbench.benchmark.runner.process import HostLostError, ProcessKey, ProcessManager, get_allocator_env
from formatbench.errors import InputError, RemoteError
from formatbench.process.configuration import retain_freed_memory
from formatbench.results.schema import Host
from formatbench.storage.scratch import create_scratch_directory
from formatbench.storage.urls import redact_secrets

LOCAL_SCHEDULER = "local"
_CONNECT_TIMEOUT_SECONDS = 10
# How long to wait for a dead worker to be restarted on its machine.
_RESTART_TIMEOUT_SECONDS = 30
_PING_COUNT = 5


@contextmanager
def connect_cluster(scheduler: str, host_count: int | None) -> Iterator[Cluster]:
    """Yield a cluster of the first `host_count` workers, by default all. `local` starts one on loopback."""
    try:
        import dask
        import distributed
    except ImportError:
        raise InputError("--scheduler needs Dask. Install it: pip install distributed") from None
    with ExitStack() as stack:
        if scheduler == LOCAL_SCHEDULER:
            # A nanny otherwise sets allocator and thread variables in this very process.
            stack.enter_context(dask.config.set({"distributed.nanny.pre-spawn-environ": {}}))
            # Dask never removes its own scratch directory.
            directory = str(stack.enter_context(create_scratch_directory()))
            stack.enter_context(dask.config.set({"temporary-directory": directory}))
            with _block_terminal_signals(), _hide_main_module():
                local_cluster = distributed.LocalCluster(
                    n_workers=host_count or 2,
                    threads_per_worker=1,
                    host="127.0.0.1",
                    dashboard_address=None,
                    scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                    silence_logs=logging.CRITICAL,
                )
                scheduler = stack.enter_context(local_cluster).scheduler_address
        try:
            client = distributed.Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            message = f"No Dask scheduler answers at {scheduler} ({error}). Give its address, or `local`."
            raise InputError(redact_secrets(message)) from None
        stack.enter_context(client)
        if scheduler == LOCAL_SCHEDULER:
            client.run(retain_freed_memory)
        yield Cluster(client, host_count)


@contextmanager
def _block_terminal_signals() -> Iterator[None]:
    """Block SIGINT and SIGHUP in processes started in the block, so they can stop their children."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGHUP})
    try:
        # The resource tracker unblocks SIGINT when it starts, so start it first.
        resource_tracker.ensure_running()
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


@contextmanager
def _hide_main_module() -> Iterator[None]:
    """Keep processes spawned in the block from rerunning the user's script, so it needs no main guard."""
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


class Cluster(ProcessManager):
    def __init__(self, client: Any, host_count: int | None) -> None:
        self._client, self._token = client, secrets.token_hex(8)
        self._addresses = self._list_live_addresses()[:host_count]
        if (live_count := len(self._addresses)) < (host_count or 1):
            raise InputError(
                f"The run needs {host_count or 1} of the cluster's workers, and it has {live_count}. "
                "Start a Dask worker on each host, or lower --hosts."
            )
        self.hosts = [self._validate_host(address) for address in self._addresses]
        self._round_trip_seconds = 0.0

    @property
    def thread_count(self) -> int:
        """The number of tasks that the cluster runs concurrently."""
        with self._translate_scheduler_errors():
            return int(sum(self._client.nthreads().values()))

    @contextmanager
    def open_task_submitter(self) -> Iterator[Callable[..., Any]]:
        """Yield a `submit` function for untimed work. Dask retries a task elsewhere if its worker dies."""
        import dask
        from distributed import KilledWorker
        from distributed.client import ClosedClientError, FutureCancelledError
        from distributed.comm import CommClosedError

        try:
            # Dask warns of every task that carries a few megabytes of its own.
            with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
                yield partial(self._client.submit, pure=False)
        except KilledWorker as error:
            message = f"One batch has killed several Dask workers ({error}). Give them more memory."
            raise RemoteError(message) from None
        except ClosedClientError, FutureCancelledError, CommClosedError:
            raise RemoteError("The connection to the Dask scheduler was lost.") from None

    def check_shared_storage(self, path_or_url: str, name: str) -> None:
        """Raise `InputError` unless every host can read the file `name`, which this machine wrote."""
        for host, address in zip(self.hosts, self._addresses, strict=True):
            try:
                problem = self._run_on_workers(agent.find_read_error, [address], path_or_url, name)[address]
            except HostLostError as error:
                problem = str(error)
            if problem:
                raise InputError(
                    f"The host {host.name} cannot read {path_or_url} ({problem}). Give --dir a URL or "
                    "a directory that all hosts share, and give each host its credentials."
                )

    def list_temporary_space(self) -> list[tuple[Host, str, int]]:
        """Return each host with its TMPDIR and the free bytes there."""
        try:
            space: dict[str, tuple[str, int]] = self._run_on_workers(
                agent.get_temporary_space, self._addresses
            )
        except HostLostError:
            # Its return is awaited when the host is next needed.
            return []
        return [(host, *space[address]) for host, address in zip(self.hosts, self._addresses, strict=True)]

    def assign_ranks(self, worker_count: int, host_count: int) -> list[WorkerRank]:
        self._replace_dead_workers(host_count)
        machines = [host.machine for host in self.hosts[:host_count]]
        addresses = {machine: self._addresses[machines.index(machine)] for machine in set(machines)}
        clocks = {machine: self._measure_clock_offset(address) for machine, address in addresses.items()}
        self._round_trip_seconds = max(round_trip for round_trip, _ in clocks.values())
        return [
            WorkerRank(
                worker=host * worker_count + index,
                worker_count=host_count * worker_count,
                owns_page_cache=index == 0,
                local_rank=machines[:host].count(machine) * worker_count + index,
                clock_offset=clocks[machine][1],
            )
            for host, machine in enumerate(machines)
            for index in range(worker_count)
        ]

    def estimate_broadcast_seconds(self, process_count: int) -> float:
        return 3 * self._round_trip_seconds + super().estimate_broadcast_seconds(process_count)

    def send(self, lines: Mapping[ProcessKey, bytes]) -> None:
        self._call_processes("send", lines)

    def listen(self, keys: Sequence[ProcessKey], timeout_seconds: float) -> dict[ProcessKey, bytes]:
        lines_by_address = self._call_processes("listen", dict.fromkeys(keys), timeout_seconds)
        return {key: line for lines in lines_by_address.values() for key, line in lines.items()}

    def suspend(self, keys: Sequence[ProcessKey]) -> None:
        self._call_processes("suspend", dict.fromkeys(keys))

    def close(self, keys: Sequence[ProcessKey]) -> None:
        # A dead worker's processes died with it, and an unreachable one stops its own when the lease expires.
        with suppress(HostLostError, InputError):
            live = self._list_live_addresses()
            self._call_processes("close", {key: None for key in keys if self._addresses[key.host] in live})

    def _call_processes(self, method: str, items: Mapping[ProcessKey, Any], *args: Any) -> dict[str, Any]:
        items_by_address: dict[str, dict[ProcessKey, Any]] = {}
        for key, item in items.items():
            items_by_address.setdefault(self._addresses[key.host], {})[key] = item
        call = (self._token, get_allocator_env(), method, items_by_address, *args)
        return self._run_on_workers(agent.dispatch_call, list(items_by_address), *call)

    def _run_on_workers(self, task: Callable[..., Any], addresses: list[str], *args: Any) -> dict[str, Any]:
        if not addresses:
            return {}
        # Dask would spend 30 s connecting to a worker that it knows is gone.
        lost_addresses = set(addresses) - set(self._list_live_addresses())
        if not lost_addresses:
            with self._translate_scheduler_errors():
                results = self._client.run(task, *args, workers=addresses, on_error="return")
            errors = {key: result for key, result in results.items() if isinstance(result, BaseException)}
            lost_addresses = {address for address, error in errors.items() if isinstance(error, OSError)}
            if not errors:
                return dict(results)
            if not lost_addresses:
                address, error = errors.popitem()
                raise InputError(redact_secrets(f"The Dask worker at {address} cannot measure: {error!r}."))
        raise HostLostError(f"the Dask worker at {min(lost_addresses)} died or could not be reached")

    def _list_live_addresses(self) -> list[str]:
        with self._translate_scheduler_errors():
            return sorted(self._client.nthreads())

    @contextmanager
    def _translate_scheduler_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            message = f"The Dask scheduler no longer answers ({error}). Restore it."
            raise InputError(redact_secrets(message)) from None

    def _validate_host(self, address: str) -> Host:
        """Return the host at `address`. Raise `InputError` unless it runs the same code as this machine."""
        with self._translate_scheduler_errors():
            response = self._client.run(_create_handshake(), workers=[address], on_error="return")[address]
        if not isinstance(response, tuple):
            raise InputError(
                f"The Dask worker at {address} cannot run formatbench ({response}). "
                "Install the same version in its environment."
            )
        (host_fields, actual), expected = response, agent.get_versions()
        if mismatched_names := [name for name in expected | actual if expected.get(name) != actual.get(name)]:
            differences = "; ".join(
                f"{name} {actual.get(name, 'absent')} there, {expected.get(name, 'absent')} here"
                for name in mismatched_names
            )
            raise InputError(
                f"The Dask worker at {address} has other versions: {differences}. Install the same."
            )
        return Host(**host_fields)

    def _replace_dead_workers(self, host_count: int) -> None:
        """Replace each dead worker with one on the same machine, so that rounds stay comparable."""
        deadline = time.monotonic() + _RESTART_TIMEOUT_SECONDS
        for index, host in enumerate(self.hosts[:host_count]):
            while self._addresses[index] not in (live_addresses := self._list_live_addresses()):
                spares = (address for address in live_addresses if address not in self._addresses)
                matches = (spare for spare in spares if self._validate_host(spare).machine == host.machine)
                if replacement := next(matches, None):
                    self._addresses[index] = replacement
                elif time.monotonic() > deadline:
                    raise InputError(f"The host {host.name} has left the cluster. Restart its Dask worker.")
                else:
                    time.sleep(0.2)

    def _measure_clock_offset(self, address: str) -> tuple[float, float]:
        """Return the shortest round trip, and the host's clock offset, accurate to half of that trip."""
        pings = []
        for _ in range(_PING_COUNT):
            sent_time = perf_counter()
            remote_time = self._run_on_workers(agent.read_clock, [address])[address]
            received_time = perf_counter()
            pings.append((received_time - sent_time, (sent_time + received_time) / 2 - remote_time))
        return min(pings)


def _create_handshake() -> Callable[..., Any]:
    """Return a closure, which is pickled by value, so a worker without formatbench can still report that."""

    def describe_worker(dask_worker: Any) -> Any:
        from formatbench.benchmark.cluster import agent

        return agent.describe_host(str(dask_worker.name)), agent.get_versions()

    return describe_worker
