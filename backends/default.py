"""Any other resource: a launcher does its work, or starts it and returns something with `wait()`."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from dselect.backend import BackendBase
from dselect.interrupts import shielded
from dselect.job import Job

# Each unfinished `wait()` needs a thread. Past this many, completions are noticed in order of submission.
MAX_WAITING_THREADS = 1024


class DefaultBackend(BackendBase):
    def __init__(self) -> None:
        self._waiters = ThreadPoolExecutor(MAX_WAITING_THREADS, thread_name_prefix="dselect-wait")

    def accepts(self, resource: Any) -> bool:
        return True

    def submit(self, resource: Any, job: Job) -> None:
        result = job.run()
        if callable(getattr(result, "wait", None)):
            shielded(self._waiters.submit, _finish_after_wait, job, result)
        else:
            job.finish(result)

    def close(self) -> None:
        self._waiters.shutdown()


def _finish_after_wait(job: Job, result: Any) -> None:
    try:
        result.wait()
    except BaseException as error:
        job.fail(error)
    else:
        job.finish(result)
