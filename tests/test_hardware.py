"""Live GPUs are stood in for by objects that answer as their drivers do."""

import csv
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from dselect.gemm import GemmDesc, get_best_config, hardware

CPU, GPU, ACCELERATOR = 2, 4, 8
AMD = "Advanced Micro Devices, Inc."


class FakeDevice:
    type = GPU
    max_compute_units = 20
    max_work_group_size = 256
    max_work_item_sizes = (256, 256, 256)
    local_mem_size = 32768
    local_mem_type = 1
    native_vector_width_float = 1
    extensions = "cl_khr_fp64 cl_khr_icd"
    opencl_c_version = "OpenCL C 1.2"

    def __init__(self, vendor, name, **answers):
        vars(self).update(vendor=vendor, name=name, **answers)

    def __getattr__(self, query):
        if query.startswith("_"):
            raise AttributeError(query)
        raise RuntimeError(f"clGetDeviceInfo({query}) failed: INVALID_VALUE")


def nvidia(name, major, minor, **answers):
    capability = {"compute_capability_major_nv": major, "compute_capability_minor_nv": minor}
    return FakeDevice("NVIDIA Corporation", name, **capability, **answers)


@pytest.mark.parametrize(
    ("device", "name", "family"),
    [
        (nvidia("NVIDIA H100 80GB HBM3", 9, 0), "sm_90", "nvidia"),
        (nvidia("Orin", 8, 7), "sm_87", "nvidia"),
        (nvidia("NVIDIA B200", 10, 0), "sm_100", "blackwell"),
        (nvidia("NVIDIA of the future", 14, 1), "sm_141", "blackwell"),
        (FakeDevice("NVIDIA", "NVIDIA GeForce RTX 3060 (NVK GA106)"), "sm_86", "nvidia"),
        (FakeDevice("NVIDIA", "Quadro RTX 5000 (NVK TU104)"), "sm_75", "nvidia"),
        (FakeDevice("NVIDIA", "Quadro RTX 4000"), "sm_75", "nvidia"),
        (FakeDevice("NVIDIA", "NVIDIA RTX 5000 Ada Generation"), "sm_89", "nvidia"),
        (FakeDevice("NVIDIA", "NVIDIA RTX A5000"), "sm_86", "nvidia"),
        (FakeDevice("NVIDIA", "NVIDIA GeForce RTX 5090"), "sm_120", "blackwell"),
        (FakeDevice("AMD", "AMD Radeon Graphics (radeonsi, gfx1103_r1, LLVM 17.0.6)"), "gfx1103", "rdna"),
        (FakeDevice("AMD", "AMD Radeon Graphics (radeonsi, rembrandt, LLVM 17.0.6)"), "gfx1030", "rdna"),
        (FakeDevice("AMD", "AMD Radeon RX 7900 XTX (radeonsi, navi31, LLVM 17.0.6)"), "gfx1100", "rdna"),
        (FakeDevice("AMD", "AMD Radeon Graphics (radeonsi, renoir, LLVM 17.0.6)"), "gfx906", "cdna"),
        (FakeDevice("AMD", "AMD FirePro W9100"), "gfx906", "cdna"),
        (FakeDevice("nouveau", "NV134"), "generic", "generic"),
        (FakeDevice(AMD, "gfx90a:sramecc+:xnack-"), "gfx90a", "cdna"),
        (FakeDevice(AMD, "gfx950:sramecc+:xnack-"), "gfx950", "cdna"),
        (FakeDevice(AMD, "gfx1201"), "gfx1201", "rdna"),
        (FakeDevice(AMD, "Ellesmere"), "gfx906", "cdna"),
        (FakeDevice("AMD", "AMD Radeon RX 6700 XT (radeonsi, navi22, LLVM 17.0.6)"), "gfx1030", "rdna"),
        (FakeDevice("AMD", "AMD Radeon Pro 5500M Compute Engine"), "gfx1030", "rdna"),
        (FakeDevice("Samsung Electronics Co., Ltd.", "Samsung Xclipse 920"), "samsung", "mobile"),
        (FakeDevice("QUALCOMM", "QUALCOMM Adreno(TM)"), "qualcomm", "mobile"),
        (FakeDevice("Apple", "Apple M1"), "apple", "generic"),
        (
            FakeDevice("Intel(R) Corporation", "Intel(R) FPGA Emulation", type=ACCELERATOR),
            "generic",
            "generic",
        ),
        (FakeDevice("Oclgrind", "Oclgrind Simulator", type=CPU | GPU | ACCELERATOR), "generic", "generic"),
        (FakeDevice(AMD, "AMD Ryzen 7 with Radeon", type=CPU, native_vector_width_float=8), "avx2", "cpu"),
        (FakeDevice("NVIDIA", "cpu-neoverse-v2", type=CPU, native_vector_width_float=4), "neon", "cpu"),
    ],
)
def test_devices_map_to_their_architecture(device, name, family):
    assert (hardware(device).name, hardware(device).family) == (name, family)


def as_its_driver_answers(row):
    """A device of CLBlast's database, and the family that it belongs to."""
    vendor, architecture, name = row["vendor"], row["architecture"], row["device"]
    if row["device_type"] == "CPU":
        return FakeDevice(vendor, name, type=CPU, native_vector_width_float=8), "cpu"
    if vendor == "NVIDIA":
        major, minor = map(int, architecture.removeprefix("SM").split("."))
        return nvidia(name, major, minor), "blackwell" if major >= 10 else "nvidia"
    if vendor == "AMD":  # Its own driver names the chip, and CLBlast calls that the architecture.
        family = "rdna" if re.match(r"gfx1\d{3}", architecture) else "cdna"
        return FakeDevice(AMD, name if architecture == "default" else architecture), family
    if vendor == "QUALCOMM":
        return FakeDevice(vendor, name, opencl_c_version=architecture), "mobile"
    return FakeDevice(vendor, name, type=GPU if row["device_type"] == "GPU" else ACCELERATOR), "generic"


def test_every_device_that_clblast_knows_is_recognised_and_gets_a_plan(shared_data):
    with (shared_data / "clblast_best_xgemm_fp32.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["is_default"] == "0"]
    assert len(rows) == 169
    for row in rows:
        device, family = as_its_driver_answers(row)
        assert hardware(device).family == family, row
        config = get_best_config(GemmDesc(1000, 1000, 1000, "float32", device))
        assert config.threads_m * config.threads_n <= 256
        assert config.local_bytes <= 32768


def test_a_devices_own_limits_win_over_the_table():
    device = nvidia("cut down", 9, 0, max_work_group_size=64, local_mem_size=2048, extensions="")
    assert hardware(device).compute_units == 20

    config = get_best_config(GemmDesc(4096, 4096, 4096, "float32", device))
    assert config.threads_m * config.threads_n <= 64
    assert config.local_bytes <= 2048
    with pytest.raises(ValueError, match="no float64"):
        get_best_config(GemmDesc(64, 64, 64, "float64", device))


def test_local_memory_that_is_only_pretended_is_not_used():
    mali = FakeDevice("ARM", "Mali-G610 MC6 r0p0", local_mem_type=2)
    assert get_best_config(GemmDesc(1024, 1024, 1024, "float32", mali)).local_bytes == 0


@pytest.mark.parametrize(
    ("vendor", "name", "reported", "units", "local_kib"),
    [
        ("Intel", "Intel(R) UHD Graphics 620", 24, 3, 64),
        ("Intel", "Intel(R) UHD Graphics 770", 32, 2, 128),
        ("Intel", "Intel(R) Iris(R) Xe Graphics", 96, 6, 128),
        ("Intel", "Mesa Intel(R) Xe Graphics (TGL GT2)", 6, 6, 128),
        ("Intel", "Intel(R) Arc(TM) A770 Graphics", 512, 32, 128),
        ("Intel", "Intel(R) Arc(TM) B580 Graphics", 160, 20, 128),
        ("Intel", "Intel(R) Data Center GPU Max 1100", 448, 56, 128),
        (AMD, "gfx1100", 48, 48, 128),
        ("AMD", "AMD Radeon RX 7900 XTX (radeonsi, navi31, LLVM 17.0.6)", 96, 48, 128),
    ],
)
def test_units_hold_work_groups_whatever_the_driver_counts(vendor, name, reported, units, local_kib):
    limits = hardware(FakeDevice(vendor, name, max_compute_units=reported))
    assert (limits.compute_units, limits.local_bytes_per_unit) == (units, local_kib * 1024)


def test_a_driver_too_old_for_the_processors_vectors_gets_narrower_ones():
    old = SimpleNamespace(name="Portable Computing Language", version="OpenCL 3.0 PoCL 3.0-rc2, LLVM 14.0.6")
    answers = {"type": CPU, "native_vector_width_float": 16, "platform": old}
    assert hardware(FakeDevice("AuthenticAMD", "pthread-AMD EPYC", **answers)).vector_bits == 256
    assert hardware(FakeDevice("GenuineIntel", "pthread-Intel Xeon", **answers)).vector_bits == 512


def test_another_machines_processor_does_not_get_this_ones_caches():
    remote = FakeDevice("PoCL", "cpu", type=CPU, native_vector_width_float=8, host_unified_memory=0)
    assert hardware(remote).l2_bytes == hardware("avx2").l2_bytes


def test_the_real_device_is_described_by_its_own_answers(cl_device):
    live = hardware(cl_device)
    assert live.max_threads == cl_device.max_work_group_size
    assert live.max_local_bytes == cl_device.local_mem_size


def test_an_unknown_architecture_lists_the_known_ones():
    with pytest.raises(ValueError, match=r"'sm_9000'.*avx512.*sm_90.*gfx942.*qualcomm"):
        hardware("sm_9000")
    with pytest.raises(TypeError, match=r"name or a pyopencl\.Device"):
        hardware(90)


def test_planning_by_name_imports_no_driver():
    program = (
        "import sys; from dselect.gemm import GemmDesc, get_best_config;"
        "get_best_config(GemmDesc(64, 64, 64, hardware='sm_90')); sys.exit('pyopencl' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
