"""Where arrays lie, and how they get to where they are needed. The public names are `dselect`'s."""

from dselect.data.adoption import is_device_array
from dselect.data.residents import Resident, resident
from dselect.data.space import MemorySpace

__all__ = ["MemorySpace", "Resident", "is_device_array", "resident"]
