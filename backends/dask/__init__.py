"""A Dask cluster's workers as resources: each one's CPU, and each of its OpenCL devices."""

try:
    import distributed  # noqa: F401
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        'the Dask back end needs the "dask" extra: run pip install ".[dask]" in the dselect checkout, '
        'or pip install "dask[distributed]"',
        name=missing.name,
    ) from missing

from dselect.backends.dask.backend import DaskBackend as DaskBackend
from dselect.backends.dask.discovery import resources

__all__ = ["resources"]
