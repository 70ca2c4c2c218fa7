"""The heuristic against NVIDIA's occupancy calculator and two public sweeps, and the time that it takes.

It needs no device. The sweeps measured CLBlast's kernel, so they judge our tile and threads, not our code.
"""

import statistics
import sys
import time
import timeit
from dataclasses import replace

from harness import Figure, describe_machine, print_figures, read_rows

from dselect.gemm import GemmDesc, calculate_occupancy, get_best_config, hardware

SWEEPS = (("rtx2080ti", "sm_75", 68), ("rtx3090", "sm_86", 82))
ONE_OF_EACH_FAMILY = ("avx512", "sm_90", "sm_100", "gfx942", "gfx1100", "qualcomm", "samsung", "generic")


def occupancy_rows() -> Figure:
    rows = read_rows("nvidia_occupancy.csv")
    right = sum(
        calculate_occupancy(
            row["arch"], int(row["threads"]), int(row["local_bytes"]), int(row["registers"])
        ).groups
        == int(row["groups"])
        for row in rows
    )
    return Figure("Rows that agree with NVIDIA's calculator", right, at_least=len(rows), unit="")


def share_of_sweep(card: str, name: str, units: int) -> Figure:
    config = get_best_config(
        GemmDesc(4096, 4096, 4096, hardware=replace(hardware(name), compute_units=units))
    )
    tiling = (config.block_m, config.block_n, config.threads_m, config.threads_n)
    turned = (config.block_n, config.block_m, config.threads_n, config.threads_m)

    fastest: dict[tuple[int, ...], float] = {}
    for row in read_rows(f"kerneltuner_xgemm_4096_{card}.csv"):
        key = tuple(int(row[column]) for column in ("MWG", "NWG", "MDIMC", "NDIMC"))
        fastest[key] = min(fastest.get(key, float("inf")), float(row["time_ms"]))
    ours = min(fastest.get(key, float("inf")) for key in (tiling, turned))
    return Figure(
        f"4096^3 plan, share of the best speed on {card}",
        100 * min(fastest.values()) / ours,
        at_least=90,
        unit="%",
        note="{} x {} on {} x {} threads".format(*tiling),
    )


def cold_milliseconds(name: str, shape: tuple[int, int, int]) -> float:
    """The least of three, each on hardware that no cache has seen."""
    times = []
    for attempt in range(3):
        desc = GemmDesc(
            *shape, hardware=replace(hardware(name), l3_bytes=hardware(name).l3_bytes + attempt + 1)
        )
        start = time.perf_counter()
        get_best_config(desc)
        times.append(1e3 * (time.perf_counter() - start))
    return min(times)


def planning_times() -> list[Figure]:
    shapes = {
        (int(row["m"]), int(row["n"]), int(row["k"])) for row in read_rows("deepbench_gemm_problems.csv")
    }
    shapes |= {(size, size, size) for size in (64, 128, 256, 512, 1024, 4096)}
    figures = []
    # First, as the made-up hardware of the cold runs shares its hash with the real one.
    desc = GemmDesc(4096, 4096, 4096, hardware="sm_90")
    for measure, call in (
        ("Cached", lambda: get_best_config(desc)),
        (
            "Cached, with a new GemmDesc",
            lambda: get_best_config(GemmDesc(4096, 4096, 4096, hardware="sm_90")),
        ),
    ):
        microseconds = min(timeit.repeat(call, number=10_000)) * 1e6 / 10_000
        figures.append(Figure(measure, microseconds, at_most=5, unit=" us"))

    for name in ONE_OF_EACH_FAMILY:
        times = [cold_milliseconds(name, shape) for shape in shapes]
        note = f"median {statistics.median(times):.2f} ms"
        figures.append(
            Figure(
                f"Cold, {name}, worst of {len(shapes)} shapes", max(times), at_most=2, unit=" ms", note=note
            )
        )
    return figures


if __name__ == "__main__":
    print(describe_machine(), end="\n\n")
    met = print_figures([occupancy_rows(), *(share_of_sweep(*sweep) for sweep in SWEEPS), *planning_times()])
    sys.exit(0 if met else 1)
