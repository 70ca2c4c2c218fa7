"""Every exception and warning that dselect defines."""

import inspect
import warnings


class NoResourceError(RuntimeError):
    """No resource can run a task, or give the reports that a policy needs. The message has each reason."""


class SubmitTimeoutError(TimeoutError):
    """No resource took a task within the policy's `submit_timeout`. The task has not run."""


class DeviceError(RuntimeError):
    """The device failed, not the task. A few of these in a row rest the resource."""


class DselectWarning(RuntimeWarning):
    """Work goes on, but with less than was asked for. The message says how to fix it."""


def warn(message: str) -> None:
    """Issue a `DselectWarning` that points at the user's line, however deep inside dselect it arises."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "dselect":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DselectWarning, stacklevel=level)
