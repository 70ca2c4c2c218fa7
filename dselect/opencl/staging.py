"""Until its last user has switched to `Session(queue, staged=True)`."""

import pyopencl as cl

from dselect.opencl.session import Session


def StagedSession(queue: cl.CommandQueue, copies: cl.CommandQueue) -> Session:
    return Session(queue, staged=True)
