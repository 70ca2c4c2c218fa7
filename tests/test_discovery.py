"""Drivers load once per process, so most of these tests start one."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import textwrap
from concurrent.futures import Executor
from types import SimpleNamespace

import pyopencl as cl
import pytest

import dselect as ds
from dselect.backends import discovery
from dselect.backends.opencl import caches, drivers, loader, probe, rehearsal
from dselect.opencl import queues

SURVEY = "from dselect.cli import main; main(['devices', '--json'])"


def run_python(code, **environment):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    child = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return child.stdout


def working_libraries():
    return loader.registered_libraries() + loader.intel_from_pypi()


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
    with loader.limited_to([str(library), *working_libraries()]) as settings:
        found = json.loads(run_python(SURVEY, **settings))
    assert cl_device.name.strip() in [device["model"] for device in found["devices"]]
    [bad] = [entry for entry in found["left_out"] if entry["driver"] == str(library)]
    assert bad["reason"].startswith("crashed")
    assert "reinstall" in bad["remedy"]


def test_a_driver_that_hangs_is_given_up_on(compile_driver, monkeypatch):
    library = str(compile_driver("sleep(600)"))
    monkeypatch.setattr(rehearsal, "TIMEOUT_SECONDS", 1)
    with loader.limited_to([library]) as settings:
        assert rehearsal.rehearse(settings, [library], []).death == "did not answer in 1 s"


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
        from dselect.backends.opencl.probe import device_fault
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
    with loader.limited_to(working_libraries()) as settings:
        assert run_python(code, OCL_ICD_VENDORS=settings["OCL_ICD_VENDORS"]) == f"{child_has_devices}\n"


def test_asking_for_the_cpu_alone_loads_no_driver():
    code = "import sys, dselect as ds; print(*ds.discover(), 'pyopencl' in sys.modules)"
    assert run_python(code, DSELECT_DEVICES="cpu") == "cpu False\n"


def test_intels_runtime_is_tried_with_no_set_up_beside_the_other_drivers(cl_device, tmp_path):
    library = tmp_path / "lib" / "libintelocl.so"
    library.parent.mkdir()
    library.touch()
    with loader.limited_to(working_libraries()) as settings:
        found = json.loads(run_python(f"import sys; sys.prefix = {str(tmp_path)!r}; {SURVEY}", **settings))
    assert str(library) in [entry["driver"] for entry in found["left_out"]]
    assert cl_device.name.strip() in [device["model"] for device in found["devices"]]


def test_one_library_under_two_names_is_one_driver(cl_device):
    with loader.limited_to(working_libraries() * 2) as settings:
        found = json.loads(run_python(SURVEY, **settings))
    assert len(found["devices"]) == len(ds.discover())


@pytest.mark.parametrize("fault", ["unwritable", "damaged", "locked"])
def test_pyopencls_own_cache_costs_no_device_however_it_is_broken(cl_device, tmp_path, fault):
    pocl_cache = str(caches.pocl_folder() / "kcache")  # A warm one, to save the build.
    if fault == "unwritable":
        (tmp_path / "pytools").touch()  # Not even root can write into a file.
    else:
        run_python("import pyopencl.invoker", XDG_CACHE_HOME=str(tmp_path), PYOPENCL_NO_CACHE="0")
        [file] = tmp_path.glob("pytools/*.sqlite")
        if fault == "damaged":
            file.write_bytes(b"no database" * 100)
        else:
            (holder := sqlite3.connect(file)).execute("BEGIN EXCLUSIVE")
    code = """
        import dselect as ds
        from dselect.backends.opencl.probe import device_fault
        print(device_fault(list(ds.discover().values())[1].device))
    """
    assert run_python(code, XDG_CACHE_HOME=str(tmp_path), POCL_CACHE_DIR=pocl_cache) == "None\n"
    if fault == "locked":
        holder.close()


@pytest.mark.parametrize(("files", "size"), [("*.so", 100), ("*.bc", 0)])
def test_a_damaged_pocl_cache_is_done_without(cl_device, tmp_path, files, size):
    if "Portable" not in cl_device.platform.name:
        pytest.skip("needs PoCL")
    code = "import logging, sys, dselect as ds; logging.basicConfig(stream=sys.stdout); print(*ds.discover())"
    healthy = run_python(code, POCL_CACHE_DIR=str(tmp_path))
    for file in tmp_path.rglob(files):
        os.truncate(file, size)
    warning, names = run_python(code, POCL_CACHE_DIR=str(tmp_path)).splitlines()
    assert f"delete {tmp_path}" in warning
    assert names == healthy.strip()


@pytest.mark.parametrize("discover", ["ds.discover()", "ThreadPoolExecutor().submit(ds.discover).result()"])
def test_the_programs_signal_handlers_survive(cl_device, discover):
    code = f"""
        import signal, dselect as ds
        from concurrent.futures import ThreadPoolExecutor
        heard = []
        handled = [signal.SIGUSR1, signal.SIGQUIT, signal.SIGXCPU, signal.SIGTERM]
        for number in handled:
            signal.signal(number, lambda number, frame: heard.append(number))
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        assert len({discover}) > 1
        for number in [*handled, signal.SIGXFSZ] * 2:
            signal.raise_signal(number)
        print(heard == handled * 2)
    """
    assert run_python(code) == "True\n"


def test_child_processes_inherit_no_setting_of_pocls(cl_device, monkeypatch):
    monkeypatch.delenv("HWLOC_PLUGINS_PATH", raising=False)
    code = "import os, dselect as ds; ds.discover(); os.system('echo $HWLOC_PLUGINS_PATH')"
    assert run_python(code) == "\n"


class StandIn:
    """As much of a device or a platform as discovery asks about."""

    def __init__(self, name, **answers):
        vars(self).update(name=name, vendor_id=1, extensions="", type=cl.device_type.GPU, fault=None)
        vars(self).update(answers)


@pytest.fixture
def machine(monkeypatch):
    """Makes up a machine from each driver's devices. `discover.touched` are those that got a context."""

    def make(devices_by_driver):
        listed = []
        for driver, devices in devices_by_driver.items():
            platform = StandIn(driver)
            for position, device in enumerate(devices):
                device.platform = platform
                listed.append(probe.Listed(f"{driver}|{position}", driver, device))

        def discover(setting=""):
            monkeypatch.setenv("DSELECT_DEVICES", setting)
            return {name: "NumPy" if name == "cpu" else d.platform.name for name, d in ds.discover().items()}

        touched = discover.touched = set()
        monkeypatch.setattr(
            drivers, "load_drivers", lambda terms: drivers.Drivers(listed, rehearsal.Findings())
        )
        monkeypatch.setattr(probe, "device_fault", lambda device: touched.add(device) or device.fault)
        monkeypatch.setattr(queues, "new_queue", lambda device: touched.add(device) or device)
        monkeypatch.setattr(discovery, "_inventory", discovery._Inventory())
        return discover

    return make


@pytest.fixture
def workstation(machine):
    """Twin GPUs and an Intel processor, each under two drivers."""
    return machine(
        {
            "Intel(R) OpenCL": [StandIn("Intel Xeon", type=cl.device_type.CPU)],
            "PoCL 3.1": [StandIn("pthread-Intel Xeon", type=cl.device_type.CPU)],
            "rusticl": [StandIn("Radeon"), StandIn("Radeon")],
            "AMD APP": [StandIn("Radeon"), StandIn("Radeon")],
        }
    )


def rocm(chip, bus):
    return StandIn(chip, extensions="cl_amd_device_attribute_query", topology_amd=SimpleNamespace(bus=bus))


@pytest.mark.parametrize(
    ("vendors", "mesas", "mesas_offered"),
    [
        ([rocm("gfx1103", 3)], ["AMD Radeon 780M (radeonsi, gfx1103_r1, LLVM 17.0.6)"], 0),
        ([rocm("gfx1035:xnack-", 3)], ["AMD Radeon Graphics (radeonsi, rembrandt, LLVM 15.0.7)"], 0),
        ([rocm("gfx1100", 3)], ["AMD Radeon Graphics (rembrandt, LLVM 15.0.7)"], 1),
        ([rocm("gfx1030", 3), rocm("gfx1030", 4)], ["Radeon (navi21)"] * 3, 1),
        ([StandIn("Intel(R) Iris(R) Xe Graphics")], ["Mesa Intel(R) Xe Graphics (TGL GT2)"], 0),
        ([StandIn("GeForce", vendor_id=2)], ["Mesa Intel(R) Xe Graphics (TGL GT2)"], 1),
    ],
)
def test_a_card_that_mesa_names_its_own_way_appears_once(machine, vendors, mesas, mesas_offered):
    discover = machine({"rusticl": list(map(StandIn, mesas)), "vendor": vendors})
    assert list(discover().values()) == ["NumPy"] + ["vendor"] * len(vendors) + ["rusticl"] * mesas_offered


def test_a_processor_with_memory_of_its_own_is_not_this_machines(machine):
    here, remote = (StandIn("Xeon", type=cl.device_type.CPU, host_unified_memory=each) for each in (1, 0))
    assert list(machine({"PoCL 3.1": [here], "PoCL 6.0": [remote]})()) == ["cpu", "cl-cpu0", "cl-cpu1"]


@pytest.mark.parametrize(("setting", "wanted"), [("gpu1", [1]), ("gpu0,gpu2", [0, 2]), ("cl-cpu", [3])])
def test_a_hidden_device_gets_no_context(machine, setting, wanted):
    devices = [*map(StandIn, ("T400", "A100", "A100")), StandIn("Xeon", type=cl.device_type.CPU)]
    discover = machine({"NVIDIA CUDA": devices[:3], "PoCL 3.1": devices[3:]})
    assert len(discover(setting)) == len(wanted)
    assert discover.touched == {devices[position] for position in wanted}


def test_a_hidden_card_of_another_vendor_gets_no_context(machine):
    wanted = StandIn("GeForce")
    discover = machine({"Intel(R) OpenCL Graphics": [StandIn("Iris")], "NVIDIA CUDA": [wanted]})
    assert discover("gpu1") == {"gpu1": "NVIDIA CUDA"}
    assert discover.touched == {wanted}


def test_a_name_means_the_same_device_behind_a_broken_one_whatever_is_hidden(machine):
    devices = {"a": [StandIn("old", fault="cannot compile")], "b": [StandIn("new")], "c": [StandIn("newer")]}
    assert machine(devices)("gpu1") == {"gpu1": "c"}
    assert machine(devices)("") == {"cpu": "NumPy", "gpu0": "b", "gpu1": "c"}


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
