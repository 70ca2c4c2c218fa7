"""Writes an epilogue's steps as OpenCL C."""

from functools import lru_cache
from importlib import resources

from dselect.fusion.operations import OPERATIONS, Step

_C_TYPES = {"bool": "uchar", "float16": "half", "float32": "float", "float64": "double"}


@lru_cache(maxsize=256)
def render(steps: tuple[Step, ...], gated: bool) -> str:
    parameters: list[tuple[str, str]] = []
    body, contiguous = [], []
    for index, (operation, operands, dtype) in enumerate(steps):
        rounds = False
        if operation in OPERATIONS:
            expression = OPERATIONS[operation].opencl.format(*[f"v{i}" for i in operands])
            rounds = OPERATIONS[operation].rounds
        elif not operands:
            expression, rounds = operation, True
        elif operation == "scalar":
            name = f"ep_scalar{operands[0]}"
            parameters.append(("const ep_real", name))
            expression = f"(ep_vector)({name})"
        else:
            name, element = f"ep_array{operands[0]}", _C_TYPES[dtype]
            parameters.append((f"__global const {element} *", name))
            parameters += [("const long", f"{name}_{part}") for part in ("offset", "batch", "row", "column")]
            expression = f"EP_{operation.upper()}({element}, {name})"
            if operation == "array":
                contiguous.append(f"{name}_column == 1")
        if rounds and dtype == "float16":
            expression = f"ep_round_to_half({expression})"
        # A statement per step, so that the compiler contracts no pair that NumPy rounds separately.
        body.append(f"    const ep_vector v{index} = {expression};")
    return "\n".join(
        [
            resources.files("dselect.fusion").joinpath("epilogue.cl").read_text(encoding="utf-8"),
            f"#define GATED {int(gated)}",
            "#define EPILOGUE_PARAMS " + "".join(f", {kind} {name}" for kind, name in parameters),
            "#define EPILOGUE_ARGS " + "".join(f", {name}" for _, name in parameters),
            f"#define EPILOGUE_CONTIGUOUS ({' && '.join(contiguous) or 1})",
            "",
            "EP_INLINE ep_vector epilogue(ep_vector z, ep_vector z2, long batch, long row, long column,",
            "                             int count EPILOGUE_PARAMS)",
            "{",
            *body,
            f"    return v{len(steps) - 1};",
            "}",
            "",
        ]
    )
