import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from formatbench.storage.remote.backoff import ConcurrencyLimiter, RetryState, TransientFailure


def list_delays(failure, max_attempts=None):
    retries = RetryState(max_attempts)
    return list(iter(lambda: retries.record_failure(failure), None))


def test_retries_last_over_a_minute_if_busy_and_seconds_if_unreachable(monkeypatch):
    monkeypatch.setattr("random.SystemRandom.uniform", lambda self, shortest, longest: shortest)
    assert sum(list_delays(TransientFailure("", is_busy=True))) > 60
    assert sum(list_delays(TransientFailure(""))) < 5


def test_retries_are_few_after_ctrl_c():
    try:
        raise KeyboardInterrupt
    except KeyboardInterrupt:
        with ThreadPoolExecutor(1) as pool:
            schedules = list(pool.map(list_delays, [TransientFailure("", is_busy=True)] * 2, (None, 50)))
    assert list(map(len, schedules)) == [3, 3]
    assert len(list_delays(TransientFailure("", is_busy=True))) == 18


def test_retry_delays_are_jittered():
    assert len({list_delays(TransientFailure("", is_busy=True))[0] for _ in range(20)}) == 20


def test_max_attempts_overrides_the_default():
    assert [len(list_delays(TransientFailure(""), attempts)) for attempts in (1, 2, 50)] == [0, 1, 49]


def test_concurrent_busy_responses_halve_the_limit_once_and_successes_restore_it():
    async def measure_peak_concurrency(limiter, requests, busy=False):
        in_flight_counts = [0]

        async def send_request():
            with suppress(OSError):
                async with limiter.acquire_slot() as burst:
                    in_flight_counts.append(in_flight_counts[-1] + 1)
                    await asyncio.sleep(0)
                    in_flight_counts.append(in_flight_counts[-1] - 1)
                    if busy:
                        limiter.halve_limit(burst)
                        raise OSError

        await asyncio.gather(*(send_request() for _ in range(requests)))
        return max(in_flight_counts)

    async def run_bursts():
        limiter = ConcurrencyLimiter(16)
        return [
            await measure_peak_concurrency(limiter, *burst)
            for burst in [(16, True), (8,), (8, True), (200,), (50,)]
        ]

    assert asyncio.run(run_bursts()) == [16, 8, 8, 16, 16]
