"""How a call's key is spelled in the store."""

import dataclasses
import enum
from collections.abc import Hashable

import numpy as np

from dselect.store.rows import MAX_TEXT_LENGTH


def key_text(key: Hashable) -> str | None:
    """Text that is the same for this key in every process, or None if the key has no such text.

    The spelling is part of the file format: changing it would orphan what users have stored.
    """
    try:
        text = _spell(key)
    except (ValueError, RecursionError):
        return None
    return text if len(text) <= MAX_TEXT_LENGTH else None


def _spell(key: object) -> str:
    if isinstance(key, enum.Enum):
        return f"{type(key).__qualname__}({_spell(key.value)})"
    if isinstance(key, np.number | np.bool_ | np.character):
        key = key.item()
    if key is None or type(key) in (bool, int, float, complex, str, bytes):
        return repr(key)
    if isinstance(key, tuple):
        return f"({', '.join(map(_spell, key))})"
    if isinstance(key, frozenset):  # Its order changes with each process's hash seed.
        return f"{{{', '.join(sorted(map(_spell, key)))}}}"
    if isinstance(key, np.dtype):
        return str(key)
    if isinstance(key, type):
        return f"{key.__module__}.{key.__qualname__}"
    if dataclasses.is_dataclass(key):
        values = tuple(getattr(key, field.name) for field in dataclasses.fields(key) if field.compare)
        return type(key).__qualname__ + _spell(values)
    raise ValueError("the text of other objects may hold an address")
