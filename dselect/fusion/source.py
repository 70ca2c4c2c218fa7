"""Writes a program's steps as OpenCL C. Nothing that a user wrote gets into the text."""

from functools import cache, lru_cache
from importlib import resources
from typing import Any, NamedTuple

import numpy as np

from dselect.fusion.operations import ELEMENTWISE, INPUTS, REDUCTIONS, Step

_HELPERS = ("values.cl", "functions.cl", "sine.cl")
_PLACE = "EP_BATCH batch, long row, long column, int count"
_PREFER_FIRST_OPERAND = ("maximum", "minimum", "fmax", "fmin")  # in NumPy's float16, between 0 and -0


class _Code(NamedTuple):
    defines: list[str]  # NAME_PARAMS, NAME_ARGS and NAME_CONTIGUOUS
    body: list[str]
    reductions: list[str]  # the kind of each


@cache
def read(file_name: str) -> str:
    return resources.files("dselect.fusion").joinpath(file_name).read_text(encoding="utf-8")


def elementwise(steps: tuple[Step, ...], gated: bool) -> str:
    """Defines GATED, EPILOGUE_PARAMS, EPILOGUE_ARGS, EPILOGUE_CONTIGUOUS and `epilogue`; see values.cl."""
    code = _code(steps, "epilogue")
    assert not code.reductions, "a function that reduces needs whole rows"
    header = f"EP_INLINE ep_vector epilogue(ep_vector z, ep_vector z2, {_PLACE} EPILOGUE_PARAMS)"
    lines = [f"#define GATED {int(gated)}", *code.defines, header, *code.body]
    return "\n".join([*map(read, _HELPERS), *lines])


@lru_cache(maxsize=256)
def by_rows(
    steps: tuple[Step, ...],
    gated: bool,
    ends_in_reduction: bool,
    name: str,
    source: np.dtype[Any],
    target: np.dtype[Any],
) -> str:
    """Defines NAME_PARAMS, NAME_ARGS and `name_row`; see row.cl."""
    code, prefix = _code(steps, name), name.upper()
    settings = {
        "NAME(part)": f"{name}_##part",
        "PARAMS": f"{prefix}_PARAMS",
        "ARGS": f"{prefix}_ARGS",
        "CONTIGUOUS": f"{prefix}_CONTIGUOUS",
        "SOURCE": source.name,
        "TARGET": target.name,
        "GATED": int(gated),
        "ENDS_IN_REDUCTION": int(ends_in_reduction),
        "REDUCTIONS": len(code.reductions),
        "EACH_REDUCTION(DO)": " ".join(f"DO({i}, {kind})" for i, kind in enumerate(code.reductions)),
    }
    header = (
        f"EP_INLINE ep_vector {name}_stage(int stage, const ep_real *reduced, ep_vector z, ep_vector z2,\n"
        f"    {_PLACE} {prefix}_PARAMS)"
    )
    return "\n".join(
        [
            *map(read, (*_HELPERS, "reductions.cl")),
            *(*code.defines, header, *code.body),
            *(f"#define ROW_{setting} {value}" for setting, value in settings.items()),
            read("row.cl"),
            *(f"#undef ROW_{setting.partition('(')[0]}" for setting in settings),
            "",
        ]
    )


def _code(steps: tuple[Step, ...], name: str) -> _Code:
    parameters: list[tuple[str, str]] = []
    body, contiguous, reductions = [], [], list[str]()
    for index, (operation, operands, dtype) in enumerate(steps):
        values, rounds = [f"v{each}" for each in operands], False
        if operation in INPUTS:
            expression, rounds = "z2" if operation == "z2" else "z", True
        elif operation in ELEMENTWISE:
            if dtype == np.float16 and operation in _PREFER_FIRST_OPERAND:
                values.reverse()
            expression, rounds = ELEMENTWISE[operation].opencl.format(*values), ELEMENTWISE[operation].rounds
        elif operation in REDUCTIONS:
            body.append(f"    if (stage == {len(reductions)}) return {values[0]};")
            expression, rounds = f"(ep_vector)(reduced[{len(reductions)}])", REDUCTIONS[operation].rounds
            reductions.append(REDUCTIONS[operation].opencl)
        elif operation == "scalar":
            parameters.append(("const ep_real", f"{name}_scalar{operands[0]}"))
            expression = f"(ep_vector)({name}_scalar{operands[0]})"
        else:
            array = f"{name}_array{operands[0]}"
            parameters.append((f"__global const ep_{dtype.name}_t *", array))
            parameters += [("const long", f"{array}_{part}") for part in ("offset", "batch", "row", "column")]
            expression = f"EP_{operation.upper()}({dtype.name}, {array})"
            if operation == "array":
                contiguous.append(f"{array}_column == 1")
        if rounds and dtype != np.float64:
            expression = f"ep_round_to_{dtype.name}({expression})"
        # A statement per step, so that the compiler contracts no pair that NumPy rounds separately.
        body.append(f"    const ep_vector v{index} = {expression};")
    defines = [
        f"#define {name.upper()}_PARAMS " + "".join(f", {kind} {each}" for kind, each in parameters),
        f"#define {name.upper()}_ARGS " + "".join(f", {each}" for _, each in parameters),
        f"#define {name.upper()}_CONTIGUOUS ({' && '.join(contiguous) or 1})",
    ]
    return _Code(defines, ["{", *body, f"    return v{len(steps) - 1};", "}", ""], reductions)
