"""dselect compare."""

import json

import pytest

from dselect.cli import compare, main


@pytest.fixture(autouse=True)
def brief_turns(monkeypatch):
    monkeypatch.setattr(compare, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(compare, "TURN_SECONDS", 1e-3)


def test_it_measures_numpy_and_each_device_and_names_the_fastest(cl_device, capsys):
    assert main(["compare", "70", "64", "32", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    [case] = report["cases"]
    numpy, *devices = case["results"]
    assert (numpy["name"], numpy["speedup"]) == ("NumPy", 1)
    assert devices and all(each["error"] < 1e-5 for each in devices)
    assert report["winner"] == min(case["results"], key=lambda each: each["seconds"])["name"]


@pytest.mark.parametrize("epilogue", ["relu", "gelu", "swiglu"])
def test_options_are_measured_beside_the_plain_product(epilogue, capsys, monkeypatch):
    monkeypatch.setattr(compare, "opencl_queues", lambda only: {})
    options = f"--epilogue {epilogue} --a-mask 50% --out-mask 0.5 --mask-block 16 --dtype half --batch 2"
    assert main(["compare", "64", "64", "32", "--resident", "--transpose-b", *options.split()]) == 0
    text = capsys.readouterr().out
    assert text.count("Over NumPy") == 2
    assert f"{epilogue}, 50% of a live, 50% of the result live" in text
    assert "dselect devices" in text


def test_a_wrong_result_cannot_win_and_fails_the_command(cl_device, capsys, monkeypatch):
    monkeypatch.setattr(
        "dselect.gemm.device.runner.multiply", lambda queue, product, config: product.out.fill(0)
    )
    assert main(["compare", "8", "8", "8"]) == 1
    text = capsys.readouterr().out
    assert "its result is wrong" in text
    assert "NumPy is the only way" in text


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 8 8", "at least 1"),
        ("8 8 8 --out-mask 2", "from 0 to 1"),
        ("8 7 8 --epilogue swiglu", "must be even"),
        ("8 8 8 --device nowhere", "nowhere"),
        ("9999999 9999999 8", "GiB"),
    ],
)
def test_bad_input_gets_a_reason(line, message, capsys):
    try:
        status = main(["compare", *line.split()])
    except SystemExit as stop:
        status = stop.code
    assert status == 2
    assert message in capsys.readouterr().err
