"""The one thread that steps the engine, and the event loop's way to reach it without waiting."""

import asyncio
import copy
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from ..engine.metrics.stats import Load, StepStats, load_of
from ..engine.runtime.engine import Engine
from ..engine.runtime.request import Completion, Request
from .errors import ApiError
from .job import Job, Progress
from .metrics import Metrics
from .settings import Settings

_IDLE_SECONDS = 0.1  # between looks at the log's clock and at signals

_logger = logging.getLogger("verikern")

Report = tuple[Job, Completion, Progress]


class Worker:
    """`run` and the private methods are the engine's thread's; the others, the event loop's."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine = engine
        self.metrics = Metrics(settings, self.load)
        self._inbox: SimpleQueue[Callable[[], None]] = SimpleQueue()
        # Only the event loop writes these.
        self._loop: asyncio.AbstractEventLoop | None = None
        self._open: set[Job] = set()
        self._failure: ApiError | None = None
        self._sent = 0
        self._stopped = False
        # Only the engine's thread writes these.
        self._job_of: dict[Request, Job] = {}
        self._received = 0
        self.died: ApiError | None = None
        engine.log.pace(settings.log_stats_interval)
        engine.observers += [self.metrics.record, self._report]

    def check(self) -> None:
        """Raises once no request can be served."""
        if failure := self._failure or self.died:
            raise copy.copy(failure)

    def load(self) -> Load:
        """What arrived during the present step counts as waiting."""
        load, received = load_of(self.engine.scheduler), self._received
        return replace(load, waiting=load.waiting + self._sent - received)

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Leaving this, in whatever way, frees all that the job holds in the engine."""
        self.check()
        self._loop = asyncio.get_running_loop()
        self._open.add(job)
        self._sent += len(job.completions)
        self._inbox.put(partial(self._add, job))
        try:
            yield
        finally:
            self._open.remove(job)
            self._inbox.put(partial(self._drop, job))

    def fail(self, error: ApiError) -> None:
        """Fails every request, open or yet to come."""
        self._failure = self._failure or error
        for job in self._open:
            job.fail(error)

    def stop(self) -> None:
        self._stopped = True

    def run(self) -> None:
        """Until `stop`. After a step has failed the engine is not trusted with another."""
        while not self._stopped:
            try:
                self._turn()
            except Exception as error:
                _logger.exception("The engine failed, and every request will be refused.")
                message = f"the engine failed with {type(error).__name__}; see the server's log"
                self.died = ApiError(503, message, code="engine_failed")
                self._post(partial(self.fail, self.died))

    def _turn(self) -> None:
        with suppress(Empty):
            self._inbox.get(not self._has_work(), _IDLE_SECONDS)()
            for _ in range(self._inbox.qsize()):
                self._inbox.get()()
        if self._has_work():
            self.engine.step()
        else:
            if not self.died:
                self.engine.runner.check()
            self.engine.log.tick(time.monotonic(), self.load())

    def _has_work(self) -> bool:
        scheduler = self.engine.scheduler
        return not self.died and bool(scheduler.running or scheduler.waiting)

    def _add(self, job: Job) -> None:
        self._received += len(job.completions)
        self._job_of |= dict.fromkeys(job.requests, job)
        self.engine.add(job.requests, job.client)

    def _drop(self, job: Job) -> None:
        unfinished = sum(seq.finish_reason is None for seq in job.completions)
        self.metrics.ended("error" if self.died else "abort", unfinished)
        for request in job.requests:
            del self._job_of[request]
        self.engine.abort(job.requests)

    def _report(self, step: StepStats) -> None:
        jobs = ((self._job_of[seq.request], seq) for seq in step.drew)
        reports = [(job, s, Progress.of(s)) for job, s in jobs if job.stream or s.finish_reason]
        if reports:
            self._post(partial(_deliver, reports))

    def _post(self, action: Callable[[], None]) -> None:
        if self._loop:
            with suppress(RuntimeError):  # the loop closed during this step
                self._loop.call_soon_threadsafe(action)


def _deliver(reports: list[Report]) -> None:
    for job, seq, progress in reports:
        job.report(seq, progress)
