"""OpenCL C sources, which are specialised by defines and by nothing else."""

import functools
from importlib import resources


@functools.cache
def read(package: str, file_name: str) -> str:
    """The text of one `.cl` file in a package's folder."""
    return resources.files(package).joinpath(file_name).read_text(encoding="utf-8")


def defines(**values: int) -> str:
    """One `#define` a line. Only integers pass, so no caller's text can become code."""
    return "".join(f"#define {name} {int(value)}\n" for name, value in values.items())
