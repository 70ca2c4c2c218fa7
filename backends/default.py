"""Any other resource: a launcher does its work, or starts it and returns something with `wait()`."""

from functools import partial
from typing import Any

from dselect.backends.threads import WaitingThreads
from dselect.core.backend import BackendBase
from dselect.core.job import Job


class DefaultBackend(BackendBase):
    def __init__(self) -> None:
        self._waiters = WaitingThreads("dselect-wait")

    def accepts(self, resource: Any) -> bool:
        return True

    def submit(self, resource: Any, job: Job) -> None:
        result = job.run()
        if callable(getattr(result, "wait", None)):
            self._waiters.put(partial(_finish_after_wait, job, result))
        else:
            job.finish(result)

    def close(self) -> None:
        self._waiters.join()


def _finish_after_wait(job: Job, result: Any) -> None:
    try:
        result.wait()
    except BaseException as error:
        job.fail(error)
    else:
        job.finish(result)
