"""A back end whose jobs end, and whose clock moves, only when the test says so."""

import threading
import time

import dselect as ds


class ManualBackend(ds.BackendBase):
    kind = "manual"

    def __init__(self):
        self.jobs = []
        self.time = 0.0

    def accepts(self, resource):
        return isinstance(resource, str)

    def submit(self, resource, job):
        self.jobs.append(job)

    def read_clock(self):
        return self.time

    def finish(self, position=0):
        job = self.jobs.pop(position)
        try:
            result = job.run()
        except Exception as error:
            job.fail(error)
        else:
            job.finish(result)

    def finish_all(self):
        while self.jobs:
            self.finish()


def manual_task(function=lambda resource, *args: resource, **options):
    return ds.Task("manual", **options).extend(manual=function)


def eventually(condition, seconds=10):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


def waiting_callers(policy):
    return len(policy._PolicyBase__scheduler.placer.callers.of)


def is_waited_for(submission):
    return bool(submission._wakeups)


class Caller(threading.Thread):
    """Calls `policy.submit` on a thread of its own, and returns once that is waiting in line."""

    def __init__(self, policy, *call):
        super().__init__(daemon=True)
        self.call = lambda: policy.submit(*call)
        self.outcome = None
        ahead = waiting_callers(policy)
        self.start()
        eventually(lambda: waiting_callers(policy) > ahead)

    def run(self):
        try:
            self.outcome = self.call()
        except Exception as error:
            self.outcome = error

    def answer(self):
        self.join(10)
        assert not self.is_alive()
        return self.outcome


def counts(policy):
    """Submitted, completed, failed, cancelled and in flight, over all resources."""
    rows = [(s.submitted, s.completed, s.failed, s.cancelled, s.in_flight) for s in policy.stats().values()]
    return tuple(map(sum, zip(*rows, strict=True)))
