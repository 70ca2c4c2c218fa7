import json

import pytest

from dselect.cli import main
from dselect.gemm import GemmDesc, get_best_config, hardware
from dselect.opencl.limits import KNOWN

PROMISED = (
    "block_m",
    "block_n",
    "block_k",
    "threads_m",
    "threads_n",
    "stages",
    "local_bytes",
    "registers",
    "occupancy",
)


@pytest.fixture
def plan(capsys):
    def plan(line):
        assert main(["plan", *line.split()]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in line else printed

    return plan


@pytest.mark.parametrize("name", KNOWN)
def test_every_architecture_gives_the_heuristics_choice_in_every_form(plan, name):
    config = get_best_config(GemmDesc(1000, 2000, 3000, "float16", name))
    line = f"1000 2000 3000 --arch {name} --dtype float16"

    figures = plan(f"{line} --json")
    assert [figures[key] for key in PROMISED] == [getattr(config, key) for key in PROMISED]
    assert all(loser["why_lost"] for loser in figures["runners_up"])
    assert f"{config.block_m} x {config.block_n}" in plan(line)
    assert "kernel" in plan(f"{line} --source")


def test_text_shows_the_hot_loop_and_why_the_runners_up_lost(plan):
    figures = plan("4096 4096 4096 --arch sm_86 --json")
    per_tile = figures["tile_m"] * figures["tile_n"] * figures["block_k"]
    assert figures["instructions"]["multiply_adds"] == per_tile

    text = plan("4096 4096 4096 --arch sm_86")
    assert f"{per_tile} multiply-adds" in text
    assert text.count("more modelled cycles") == len(figures["runners_up"]) == 5


def test_more_compute_units_change_the_plan(plan):
    line = "128 128 65536 --arch sm_90 --json --compute-units"
    assert plan(f"{line} 100")["split_k"] > plan(f"{line} 2")["split_k"]


def test_mfma_is_opt_in_and_labelled(plan):
    line = "4096 4096 4096 --arch gfx942"
    assert plan(f"{line} --json")["kernel"] != "mfma"
    assert "compile-checked" in plan(f"{line} --mfma")
    assert "__builtin_amdgcn_mfma" in plan(f"{line} --mfma --source")


def test_without_a_name_the_plan_is_for_the_live_device(plan, cl_device):
    assert plan("64 64 64 --json")["arch"] == hardware(cl_device).name


def test_without_any_device_the_plan_is_generic(plan, monkeypatch):
    monkeypatch.setenv("DSELECT_DEVICES", "cpu")
    assert plan("64 64 64 --json")["arch"] == "generic"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("8 8 8 --arch voodoo", "sm_90"),
        ("0 8 8 --arch sm_90", "m is '0', but must be at least 1"),
        ("8 -8 8 --arch sm_90", "n is '-8', but must be at least 1"),
        ("8 8 99999999999999999999 --arch sm_90", "at most 2147483647"),
        ("8 8 8 --arch sm_90 --compute-units 0", "compute units must be at least 1"),
        ("8 8 8 --arch sm_90 --mfma", "no MFMA"),
        ("8 8 8 --arch gfx942 --mfma --dtype float64", "not float64"),
        ("8 8 8 --arch apple --dtype float64", "no float64"),
        ("8 8 8 --device gpu99", "no OpenCL device called 'gpu99'"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_limit(capsys, line, message):
    assert main(["plan", *line.split()]) == 2
    printed = capsys.readouterr()
    assert (printed.out, printed.err.count("\n")) == ("", 1)
    assert message in printed.err


def test_options_may_stand_between_the_sizes(plan):
    assert plan("64 128 --arch sm_90 256") == plan("64,128,256 --arch sm_90")
