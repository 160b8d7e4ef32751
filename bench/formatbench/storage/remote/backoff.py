"""Backoff for failing servers: retry delays and an adaptive concurrency limit."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from formatbench.process.signals import is_shutting_down

# The maximum delay before each retry. The libraries' retries are disabled, since the two would multiply. No
# response often means a wrong address, which should be reported soon.
RETRY_DELAYS_SECONDS: tuple[float, ...] = (0.2, 1.0, 3.0)
# A busy server will recover. Even with minimum jitter, these add up to more than a minute.
BUSY_DELAYS_SECONDS: tuple[float, ...] = (0.2, 0.4, 0.8, 1.6, 3.2, 6.4, *[10.0] * 12)

# Retries must not advance the user's random state, and their seed must not synchronize retries.
_jitter = random.SystemRandom()


class TransientFailure(NamedTuple):
    """A failure that is worth retrying."""

    message: str
    """What the server did."""
    is_busy: bool = False
    """Whether the server responded that it cannot serve the request now."""


def is_busy(status: int) -> bool:
    return status in (408, 429) or (status >= 500 and status != 501)


class RetryState:
    """The attempts at one request. The user's `max_attempts` overrides the default limits."""

    def __init__(self, max_attempts: int | None = None) -> None:
        self._max_attempts = max_attempts
        self._failure_counts = {True: 0, False: 0}

    @property
    def attempt_count(self) -> int:
        return sum(self._failure_counts.values())

    def record_failure(self, failure: TransientFailure) -> float | None:
        """Count `failure`. Return the seconds to wait before the next attempt, or None to give up."""
        self._failure_counts[failure.is_busy] += 1
        failure_count = self._failure_counts[failure.is_busy]
        delays = BUSY_DELAYS_SECONDS if failure.is_busy else RETRY_DELAYS_SECONDS
        # After Ctrl-C, do not wait minutes for pending writes and then for their deletion.
        if is_shutting_down() and self.attempt_count > len(RETRY_DELAYS_SECONDS):
            return None
        if self.attempt_count >= self._max_attempts if self._max_attempts else failure_count > len(delays):
            return None
        return delays[min(failure_count, len(delays)) - 1] * _jitter.uniform(0.5, 1)

    def format_error(self, url: str, failure: TransientFailure) -> str:
        remedy = "Check that it is running, and that its address is right."
        if failure.is_busy:
            remedy = "Try again later, or with fewer workers."
        return f"{url}: the server {failure.message} (attempts: {self.attempt_count}). {remedy}"


class ConcurrencyLimiter:
    """An AIMD limit on concurrent requests: halved when the server is busy, plus one per full window."""

    def __init__(self, max_limit: int) -> None:
        self._max_limit = self._slot_count = max_limit
        self._limit = float(max_limit)
        self._semaphore = asyncio.Semaphore(max_limit)
        self._generation = 0

    @asynccontextmanager
    async def acquire_slot(self) -> AsyncIterator[int]:
        """Hold a slot. Yield the generation for `halve_limit`, which identifies concurrent requests."""
        await self._semaphore.acquire()
        # Slots that were free when the limit fell are discarded as they are acquired.
        while self._slot_count > int(self._limit):
            self._slot_count -= 1
            await self._semaphore.acquire()
        try:
            yield self._generation
            self._limit = min(self._limit + 1 / self._limit, self._max_limit)
        finally:
            self._slot_count -= 1
            while self._slot_count < int(self._limit):
                self._slot_count += 1
                self._semaphore.release()

    def halve_limit(self, generation: int) -> None:
        """Halve the limit, at most once per `generation`."""
        if generation == self._generation:
            self._generation += 1
            self._limit = max(self._limit / 2, 1)
