import json
import time
from dataclasses import asdict, replace

import numpy as np
import pytest

import dselect as ds
from dselect.backends.opencl import device_identity
from dselect.cli import main
from dselect.gemm import GemmConfig, GemmDesc, gemm, get_best_config, heuristic, matmul, resident
from dselect.gemm.device import runner
from dselect.gemm.tuning import winners
from dselect.opencl.programs import BuildError
from dselect.operations import threads
from dselect.store.store import Store, read_configs

M, N, K = 96, 80, 72
SHAPE = f"{M},{N},{K}"
A, B = np.ones((M, K), np.float32), np.ones((K, N), np.float32)


@pytest.fixture(autouse=True)
def empty_store(tmp_path, monkeypatch):
    monkeypatch.setenv("DSELECT_CACHE_DIR", str(tmp_path / "cache"))
    winners.reload()
    yield
    winners.reload()


@pytest.fixture
def desc(cl_device):
    return GemmDesc(M, N, K, hardware=cl_device)


@pytest.fixture
def launched(monkeypatch):
    """The configurations with which each new kind of product has run, in order."""
    run, configs = runner._run, []

    def record(queue, product, desc, config):
        launch = run(queue, product, desc, config)
        configs.append(config)
        return launch

    monkeypatch.setattr(runner, "_run", record)
    return configs


@pytest.fixture
def rivals(desc, monkeypatch):
    """Three candidates that differ only in name, so that one build serves them all."""
    configs = [replace(get_best_config(desc), registers=number) for number in range(3)]
    monkeypatch.setattr(heuristic, "ranked_configs", lambda desc: iter(configs))
    return configs


def tune(capsys, *arguments, status=0):
    assert main(["tune", *arguments, "--json"]) == status
    return json.loads(capsys.readouterr().out)[0]


def test_a_file_of_shapes_is_tuned_with_progress_and_stored(desc, tmp_path, capsys):
    (tmp_path / "shapes.csv").write_text(f"K;M;N\n{K};{M};{N}\n")
    assert main(["tune", str(tmp_path / "shapes.csv"), "--candidates", "2"]) == 0
    printed = capsys.readouterr()
    assert f"{M} x {N} x {K}" in printed.err
    assert "Stored in" in printed.out

    assert main(["plan", str(M), str(N), str(K), "--json"]) == 0
    assert (
        GemmConfig(**json.loads(capsys.readouterr().out)["tuned"]) in list(heuristic.ranked_configs(desc))[:2]
    )


def test_a_files_batch_and_dtype_are_tuned_unless_an_option_says_otherwise(cl_device, tmp_path, capsys):
    (tmp_path / "shapes.csv").write_text(f"B,M,N,K,dtype\n3,{M},{N},{K},torch.float16\n")
    for options, expected in [((), (3, "float16")), (("--batch", "1", "--dtype", "fp32"), (1, "float32"))]:
        result = tune(capsys, str(tmp_path / "shapes.csv"), "--candidates", "1", *options)
        assert (result["batch"], result["dtype"]) == expected


def test_bfloat16_is_tuned_under_a_key_of_its_own_and_compared(cl_device, capsys, monkeypatch):
    pytest.importorskip("ml_dtypes")
    monkeypatch.setattr("dselect.cli.compare.ROUNDS", 1)
    assert tune(capsys, SHAPE, "--dtype", "bf16", "--candidates", "1")["dtype"] == "bfloat16"
    for dtype, is_tuned in ("bfloat16", True), ("float32", False):
        assert main(["plan", SHAPE, "--dtype", dtype, "--json"]) == 0
        assert bool(json.loads(capsys.readouterr().out)["tuned"]) == is_tuned
    assert main(["compare", SHAPE, "--dtype", "bf16", "--a-mask", "100%", "--epilogue", "relu"]) == 0


@pytest.mark.parametrize(
    "command", [["tune", "--candidates", "1"], ["plan"], ["compare"]], ids=lambda c: c[0]
)
def test_a_shape_is_one_word_or_three(cl_device, capsys, command, monkeypatch):
    monkeypatch.setattr("dselect.cli.compare.ROUNDS", 1)
    for shape in ([SHAPE], SHAPE.split(",")):
        assert main([*command, *shape, "--json"]) == 0
        printed = json.loads(capsys.readouterr().out)
        result = printed[0] if command[0] == "tune" else printed
        assert (result["m"], result["n"], result["k"]) == (M, N, K)


def test_the_fastest_right_answer_wins_and_gemm_and_matmul_use_it(
    queue, rivals, launched, monkeypatch, capsys
):
    slow, lazy, sound = rivals
    multiply = runner.multiply

    def sabotaged(queue, product, config=None):
        if config != lazy:  # Doing nothing is fastest, and the last result is still in `out`.
            multiply(queue, product, config)
        if config == slow:
            time.sleep(0.1)

    monkeypatch.setattr(runner, "multiply", sabotaged)
    result = tune(capsys, SHAPE)
    assert result["config"] == asdict(sound)
    assert "wrong result" in result["trials"][1]["discarded"]

    launched.clear()
    with ds.FixedResourcePolicy([queue]) as policy:
        assert (policy.submit_and_wait(gemm, A, B) == K).all()
        assert (matmul(A, B, policy=policy) == K).all()
    assert set(launched) == {sound}


def test_transposed_and_resident_operands_are_tuned_as_gemm_sees_them(queue, rivals, launched, capsys):
    winner = tune(capsys, SHAPE, "--transpose-a", "--resident", "--candidates", "1")["config"]
    assert (gemm.run(queue, np.asfortranarray(A), resident(B)) == K).all()
    assert asdict(launched[-1]) == winner
    assert (gemm.run(queue, A, B) == K).all()
    assert asdict(launched[-1]) != winner


def test_nothing_is_stored_when_nothing_is_right(rivals, monkeypatch, capsys):
    def broken(queue, product, config):
        if config == rivals[0]:
            raise ds.DeviceError("does not build")
        product.out[:] = product.a @ product.b
        product.out[0, -1, -1] += 1

    monkeypatch.setattr(runner, "multiply", broken)
    result = tune(capsys, SHAPE, status=1)
    assert [trial["discarded"] for trial in result["trials"][:2]] == [
        "failed: does not build",
        f"wrong result in 1 of {M * N} elements",
    ]
    assert read_configs() == {}


@pytest.mark.parametrize(
    "change",
    [
        {"block_m": "wide"},
        {"block_k": 0},
        {"occupancy": [1]},
        {"from_the_future": 1},
        {"kernel": "retired"},
        {"kernel": "pipelined", "threads_m": 2**20, "block_m": 2**20, "tile_m": 1},
    ],
)
def test_a_stored_configuration_that_makes_no_sense_is_ignored(queue, desc, launched, change):
    text = json.dumps({**asdict(get_best_config(desc)), **change})
    assert Store(True).save_config(device_identity(queue.device), winners.problem_key(desc), text, 1.0)
    assert (gemm.run(queue, A, B) == K).all()
    assert launched == [get_best_config(desc)]


def test_a_part_of_a_device_uses_what_was_tuned_on_the_whole(queue, desc):
    tuned = replace(get_best_config(desc), registers=77)
    winners.save_config(queue.device, desc, tuned, 1.0)
    assert winners.stored_config(threads.narrowed(queue, 1).device, desc) == tuned


def test_a_stored_configuration_that_no_longer_builds_is_ignored(queue, desc, monkeypatch):
    stale = replace(get_best_config(desc), registers=999)
    winners.save_config(queue.device, desc, stale, 1.0)
    run, tried = runner._run, []

    def fail_to_build(queue, product, desc, config):
        tried.append(config)
        if config == stale:
            raise BuildError("the driver has changed its mind")
        return run(queue, product, desc, config)

    monkeypatch.setattr(runner, "_run", fail_to_build)
    assert (gemm.run(queue, A, B) == K).all()
    assert tried == [stale, get_best_config(desc)]


def test_with_no_argument_the_default_shapes_are_tuned(rivals, monkeypatch, capsys):
    monkeypatch.setattr("dselect.cli.tune.DEFAULT_SHAPES", (SHAPE,))
    assert tune(capsys, "--candidates", "1")["m"] == M


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SHAPE, "0,8,8"], "at least 1"),
        ([SHAPE, "9000000,9000000,8"], "over the limit of this machine's memory"),
        ([SHAPE, "--candidates", "0"], "--candidates must be at least 1"),
    ],
)
def test_bad_input_is_refused_before_anything_is_measured(cl_device, capsys, arguments, message):
    assert main(["tune", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert read_configs() == {}


@pytest.mark.filterwarnings("ignore::dselect.DselectWarning")
def test_a_store_that_cannot_be_written_is_an_error(rivals, tmp_path, capsys):
    (tmp_path / "cache").write_text("a file where the folder should be")
    assert main(["tune", SHAPE, "--candidates", "1"]) == 2
    assert "DSELECT_CACHE_DIR" in capsys.readouterr().err


def test_without_a_device_there_is_nothing_to_tune(monkeypatch, capsys):
    monkeypatch.setenv("DSELECT_DEVICES", "cpu")
    assert main(["tune", SHAPE]) == 2
    assert "dselect devices" in capsys.readouterr().err
