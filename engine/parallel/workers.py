"""The processes that rank 0 starts on its own machine."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path

import psutil

from ..planning.options import Options
from .cores import confine, core_sets, unconfined
from .place import Place

_POLL_SECONDS = 0.05
_SUSPENDED = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP


class Workers:
    """Until `stop`, this process keeps to rank 0's cores."""

    def __init__(self, model: str, options: Options, place: Place) -> None:
        # Not a TemporaryDirectory, which a forked child would remove as it exits.
        self.meeting = tempfile.mkdtemp(prefix="verikern-")
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        self._stopped = False
        cores, threads = core_sets(place.ranks), max(1, unconfined().threads // place.ranks)
        for rank in range(1, place.ranks):
            job = {
                "model": model,
                "options": options.as_data(),
                "place": asdict(replace(place, rank=rank, local_rank=rank, meeting=self.meeting)),
                "cores": sorted(cores[rank]) if cores else [],
                "threads": threads,
            }
            self.processes[rank] = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.worker", json.dumps(job)],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
                start_new_session=True,  # Ctrl-C is for rank 0 alone
            )
        self._release = confine(cores[0] if cores else None, threads)

    def why_ended(self, patience: float = 0) -> str | None:
        """What became of a worker that is gone, or goes within `patience` seconds."""
        deadline = time.monotonic() + patience
        while not (why := self._ending()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return why

    def _ending(self) -> str | None:
        ended = [(status, r) for r, p in self.processes.items() if (status := p.poll())]
        for rank in self.processes:
            if (last_words := failure_file(self.meeting, rank)).exists():
                return f"rank {rank} failed: {last_words.read_text(encoding='utf-8')}"
        if not ended:
            return None
        status, rank = min(ended)  # those that only lost a peer exit with 1
        if status < 0:
            return f"rank {rank} was ended by {signal.Signals(-status).name}"
        return f"rank {rank} exited with status {status}"

    def suspended(self) -> int | None:
        """A rank that a signal or a debugger has stopped."""
        for rank, process in self.processes.items():
            with contextlib.suppress(psutil.NoSuchProcess):
                if psutil.Process(process.pid).status() in _SUSPENDED:
                    return rank
        return None

    def stop(self, patience: float = 5) -> None:
        """Kills those that have not left by themselves in time."""
        if self._stopped:
            return
        deadline = time.monotonic() + patience
        for process in self.processes.values():
            try:
                process.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
        self._stopped = True
        self._release()
        shutil.rmtree(self.meeting, ignore_errors=True)


def failure_file(meeting: str, rank: int) -> Path:
    return Path(meeting, f"failure-{rank}")
