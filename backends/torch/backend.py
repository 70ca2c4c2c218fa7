"""Runs tasks on PyTorch's devices, each on a thread and a stream of its own."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from dselect.backends.default import DefaultBackend
from dselect.backends.threads import WorkerThread
from dselect.backends.torch import devices
from dselect.backends.torch.space import TorchSpace, space_of
from dselect.core.job import Job

# How the vendors' libraries, which raise plain `RuntimeError`s, begin their messages.
_DRIVER_MESSAGES = ("CUDA error", "CUDA driver error", "HIP error", "cuDNN error", "UR backend failed")


class _ThreadState(NamedTuple):
    """What PyTorch keeps for each thread, and a task takes over from the one that submitted it."""

    has_grad: bool
    is_inferring: bool
    streams: dict[torch.device, torch.Stream]
    """Those that may still be writing its arguments."""

    @contextmanager
    def restored(self, resource: torch.device) -> Iterator[None]:
        with (
            torch.inference_mode(self.is_inferring),
            torch.set_grad_enabled(self.has_grad),
            devices.made_current(self.streams.get(devices.resolved(resource))),
        ):
            yield


class TorchBackend(DefaultBackend):
    """Launchers are left to the default back end, and so run on the caller's thread."""

    kind = "torch"
    claims_jobs = True
    is_last_resort = True

    def __init__(self) -> None:
        super().__init__()
        self._threads: dict[int, WorkerThread] = {}
        self._accelerators: set[torch.device] = set()

    def accepts(self, resource: Any) -> bool:
        return devices.IS_SUPPORTED and isinstance(resource, torch.device)

    def identity(self, resource: torch.device) -> str:
        return devices.identity(devices.resolved(resource))

    def silicon(self, resource: torch.device) -> Hashable:
        return devices.silicon(devices.resolved(resource))

    def concurrency(self, resource: torch.device) -> int:
        # A policy asks this of each resource as it is made, which is when to refuse one.
        if devices.is_accelerator(device := devices.resolved(resource)):
            self._accelerators.add(device)
        return 1

    def memory_space(self, resource: torch.device) -> TorchSpace:
        return space_of(resource)

    def is_fault(self, error: BaseException) -> bool:
        is_drivers = isinstance(error, RuntimeError) and str(error).startswith(_DRIVER_MESSAGES)
        is_devices = isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError)
        return is_drivers or is_devices or super().is_fault(error)

    def caller_state(self) -> Callable[[torch.device], AbstractContextManager[None]]:
        streams = {device: torch.accelerator.current_stream(device) for device in self._accelerators}
        return _ThreadState(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), streams).restored

    def submit(self, resource: torch.device, job: Job) -> None:
        if job.is_launcher:
            super().submit(resource, job)
            return
        key = id(resource)
        thread = self._threads.get(key) or self._threads.setdefault(key, WorkerThread("dselect-torch"))
        thread.put(partial(_run_task, job))

    def call_implementation(
        self, resource: Any, implementation: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        space = space_of(resource)
        try:
            with space.compute.run_to_end():
                return implementation(resource, *args, **kwargs)
        except torch.OutOfMemoryError:
            space.evict_unused()  # A task runs once, but a retry or the next one will find room.
            raise

    def close(self) -> None:
        super().close()
        for thread in self._threads.values():
            thread.close()
        self._threads.clear()


def _run_task(job: Job) -> None:
    if not job.claim():
        return
    try:
        versions = _argument_versions(job)
        results = [job.run()]
        if versions != _argument_versions(job):
            raise RuntimeError(
                f"staged task {job.task.name!r} wrote to a tensor argument, which others share: "
                "write to its .clone(), or avoid the operation in place"
            )
    except BaseException as error:
        job.fail(error)
    else:
        job.finish(results.pop())  # A variable would keep the tensors allocated after their eviction.


def _argument_versions(job: Job) -> list[int]:
    """PyTorch has no read-only tensors, but counts the writes to each, except to those of inference mode."""
    values = (*job.args, *job.kwargs.values()) if job.task.staged else ()
    return [each._version for each in values if isinstance(each, torch.Tensor) and not each.is_inference()]
