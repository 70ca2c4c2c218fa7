"""How many of the host's cores a kernel may use: as many as NumPy's BLAS may."""

from collections.abc import Callable
from functools import cache
from operator import call


def limit() -> int | None:
    """The limit now, whether it comes from the environment or from threadpoolctl. None if none is known."""
    return min(map(call, _thread_counters()), default=None)


@cache
def _thread_counters() -> list[Callable[[], int]]:
    from threadpoolctl import ThreadpoolController

    libraries = ThreadpoolController().select(user_api="blas").lib_controllers
    return [library.get_num_threads for library in libraries if library.get_num_threads()]
