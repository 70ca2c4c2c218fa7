"""Drivers load once per process, so most of these tests start one."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from concurrent.futures import Executor
from types import SimpleNamespace

import pyopencl as cl
import pytest

import dselect as ds
from dselect.backends import discovery, drivers, inventory

SURVEY = "from dselect.cli import main; main(['devices', '--json'])"


def run_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    child = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout


def working_libraries():
    return drivers._registered_libraries() + drivers._intel_from_pypi()


@pytest.fixture
def compile_driver(tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")

    def compile_driver(on_load):
        source = f"""
            #include <stdlib.h>
            #include <unistd.h>
            __attribute__((constructor)) void on_load(void) {{ {on_load}; }}
        """
        library = tmp_path / "libbad.so"
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True
        )
        return library

    return compile_driver


def test_the_cpu_comes_first_and_queues_can_be_timed(cl_device):
    (name, executor), *queues = ds.discover().items()
    assert name == "cpu"
    assert isinstance(executor, Executor)
    assert queues
    assert all(queue.properties & cl.command_queue_properties.PROFILING_ENABLE for _, queue in queues)


def test_each_call_gives_new_queues_on_the_same_contexts(cl_device):
    first, second = (list(ds.discover().values())[1] for _ in range(2))
    assert first != second
    assert first.context == second.context


def test_a_driver_that_crashes_is_left_out_and_the_others_stay(cl_device, compile_driver):
    library = compile_driver("abort()")
    with drivers._loader_limited_to([str(library), *working_libraries()]) as loader:
        found = json.loads(run_python(SURVEY, **loader))
    assert cl_device.name.strip() in [device["model"] for device in found["devices"]]
    [bad] = [entry for entry in found["left_out"] if entry["driver"] == str(library)]
    assert bad["reason"].startswith("crashed")
    assert "reinstall" in bad["remedy"]


def test_a_driver_that_hangs_is_given_up_on(compile_driver, monkeypatch):
    library = str(compile_driver("sleep(600)"))
    monkeypatch.setattr(drivers, "PROBE_TIMEOUT_SECONDS", 1)
    with drivers._loader_limited_to([library]) as loader:
        assert drivers._rehearse(loader, [library]).death == "did not answer in 1 s"


def test_a_driver_whose_library_is_gone_is_named(tmp_path):
    (tmp_path / "gone.icd").write_text("/nowhere/libgone.so\n")
    found = json.loads(run_python(SURVEY, OCL_ICD_VENDORS=str(tmp_path)))
    assert found["devices"][0]["name"] == "cpu"
    [gone] = [entry for entry in found["left_out"] if entry["driver"] == "/nowhere/libgone.so"]
    assert "cannot be loaded" in gone["reason"]


def test_a_device_that_cannot_compile_is_left_out_with_the_cause(cl_device):
    found = json.loads(run_python(SURVEY, PYOPENCL_BUILD_OPTIONS="-Dvalues=+"))
    assert [device["name"] for device in found["devices"]] == ["cpu"]
    assert any(entry["reason"].startswith("cannot compile a kernel") for entry in found["left_out"])
    assert "install a driver" in found["advice"]


def test_a_pyopencl_that_cannot_be_imported_leaves_the_cpu():
    found = json.loads(run_python("import sys; sys.modules['pyopencl'] = None; " + SURVEY))
    assert [device["name"] for device in found["devices"]] == ["cpu"]
    assert "pyopencl" in found["advice"]


def test_devices_work_without_a_writable_home(cl_device):
    code = """
        import dselect as ds
        from dselect.backends.probe import device_fault
        print(device_fault(list(ds.discover().values())[1].device))
    """
    # Not even root can make a folder under /dev/null.
    assert run_python(code, HOME="/dev/null/home", XDG_CACHE_HOME="") == "None\n"


@pytest.mark.parametrize(
    ("parent", "child_has_devices"),
    [("ds.discover()", False), ("cl.get_platforms()[0].get_devices()", False), ("pass", True)],
)
def test_a_forked_child_gets_devices_only_if_its_parent_loaded_no_driver(
    cl_device, parent, child_has_devices
):
    code = f"""
        import os, dselect as ds, pyopencl as cl
        {parent}
        if os.fork() == 0:
            print(len(ds.discover()) > 1, flush=True)
            os._exit(0)
        os.wait()
    """
    with drivers._loader_limited_to(working_libraries()) as loader:
        assert run_python(code, OCL_ICD_VENDORS=loader["OCL_ICD_VENDORS"]) == f"{child_has_devices}\n"


def test_asking_for_the_cpu_alone_loads_no_driver():
    code = "import sys, dselect as ds; print(*ds.discover(), 'pyopencl' in sys.modules)"
    assert run_python(code, DSELECT_DEVICES="cpu") == "cpu False\n"


def test_intels_runtime_is_tried_with_no_set_up_beside_the_other_drivers(cl_device, tmp_path):
    library = tmp_path / "lib" / "libintelocl.so"
    library.parent.mkdir()
    library.touch()
    with drivers._loader_limited_to(working_libraries()) as loader:
        found = json.loads(run_python(f"import sys; sys.prefix = {str(tmp_path)!r}; {SURVEY}", **loader))
    assert str(library) in [entry["driver"] for entry in found["left_out"]]
    assert cl_device.name.strip() in [device["model"] for device in found["devices"]]


@pytest.fixture
def workstation(monkeypatch):
    """A made-up machine: twin GPUs and an Intel processor, each under two drivers."""

    def device(driver, name, kind):
        described = SimpleNamespace(platform=driver, name=name, type=kind, vendor_id=1, extensions="")
        return drivers.Probed(driver, driver, described, None)

    gpu, cpu = cl.device_type.GPU, cl.device_type.CPU
    probed = [
        device("Intel(R) OpenCL", "Intel Xeon", cpu),
        device("PoCL 3.1", "pthread-Intel Xeon", cpu),
        *[device(driver, "Radeon", gpu) for driver in ("rusticl", "rusticl", "AMD APP", "AMD APP")],
    ]
    monkeypatch.setattr(inventory, "probe_devices", lambda: probed)
    monkeypatch.setattr(cl, "Context", lambda devices: SimpleNamespace(devices=devices))
    monkeypatch.setattr(cl, "CommandQueue", lambda context, device, properties: device.platform)
    monkeypatch.setattr(discovery, "_inventory", discovery._Inventory())

    def discover(setting):
        monkeypatch.setenv("DSELECT_DEVICES", setting)
        return {name: "NumPy" if name == "cpu" else driver for name, driver in ds.discover().items()}

    return discover


def test_twins_both_appear_but_each_processor_only_once(workstation):
    assert workstation("") == {"cpu": "NumPy", "gpu0": "AMD APP", "gpu1": "AMD APP", "cl-cpu0": "PoCL 3.1"}


@pytest.mark.parametrize(
    ("setting", "names"),
    [
        ("gpu1", ["gpu1"]),
        (" CPU , gpu ,", ["cpu", "gpu0", "gpu1"]),
        ("opencl", ["gpu0", "gpu1", "cl-cpu0"]),
        ("rusticl", ["gpu2", "gpu3"]),
        ("intel", ["cl-cpu1"]),
        ("xeon", ["cl-cpu0"]),
    ],
)
def test_the_environment_restricts_devices_and_names_stay_put(workstation, setting, names):
    assert list(workstation(setting)) == names


def test_a_restriction_that_matches_nothing_lists_the_choices(workstation):
    with pytest.raises(ValueError, match=r"DSELECT_DEVICES='nvidia'.*choose from 'cpu', 'gpu0'"):
        workstation("nvidia")


def test_a_restriction_that_matches_in_part_warns_and_goes_on(workstation):
    with pytest.warns(RuntimeWarning, match="no working device matches 'gpu7'"):
        assert list(workstation("cpu,gpu7")) == ["cpu"]
