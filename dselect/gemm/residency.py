"""The old home of residents, until its users have switched to `dselect.data`."""

from typing import Any

from dselect.data import Resident, resident

__all__ = ["Resident", "release_memory", "resident"]


def release_memory(queue: Any) -> bool:
    from dselect.opencl.space import space_of

    return space_of(queue).free_memory()
