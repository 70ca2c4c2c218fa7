"""Builds that neither the environment, a cache nor another device can spoil."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyopencl as cl
import pytest

from dselect.opencl import binaries, compiler, programs
from dselect.opencl.session import Session

SOURCE = """
__kernel void probe(__global const float *x, __global float *y)
{
    y[0] = x[0] != x[0];
    y[1] = (x[1] + 1e8f) - 1e8f;
}
"""
FAST_MATHS = {
    "PYOPENCL_BUILD_OPTIONS": "-cl-fast-relaxed-math -Dprobe=renamed",
    "POCL_EXTRA_BUILD_FLAGS": "-cl-fast-relaxed-math",
    "CL_CONFIG_USE_FAST_RELAXED_MATH": "True",
}


def probe(queue):
    """[1, 0] under strict arithmetic."""
    result = np.empty(2, "float32")
    with Session(queue, staged=True) as session:
        buffers = session.read(np.float32([np.nan, 1])), session.write(result)
        session.launch(programs.kernel(queue, SOURCE, "probe"), (1,), (1,), *(b.buffer for b in buffers))
    return result.tolist()


def new_queue(device):
    context = cl.Context([device])
    queue = cl.CommandQueue(context)
    queue.kept_context = context
    return queue


def test_fast_maths_from_the_environment_changes_nothing(cl_device):
    environment = {**os.environ, **FAST_MATHS, "PYOPENCL_NO_CACHE": "1"}
    done = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("[1.0, 0.0] [1.0, 0.0] True\n"), done.stdout + done.stderr


@pytest.fixture
def disk_cache(monkeypatch, tmp_path):
    """As on a driver that has no cache of its own. Gives the sources that are compiled."""
    monkeypatch.delenv("PYOPENCL_NO_CACHE", raising=False)
    monkeypatch.setenv("DSELECT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(binaries, "has_src_build_cache", lambda device: None)
    compiled, save = [], binaries.save
    monkeypatch.setattr(binaries, "save", lambda *args: compiled.append(args[1]) or save(*args))
    return compiled


def test_a_program_is_compiled_once_until_its_file_is_damaged(cl_device, disk_cache, tmp_path):
    assert probe(new_queue(cl_device)) == probe(new_queue(cl_device)) == [1, 0]
    assert len(disk_cache) == 1
    (file,) = (tmp_path / "cache" / "programs").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert probe(new_queue(cl_device)) == probe(new_queue(cl_device)) == [1, 0]
    assert len(disk_cache) == 2


def test_a_cache_that_cannot_be_written_is_done_without(cl_device, disk_cache, tmp_path):
    (tmp_path / "cache").touch()
    assert probe(new_queue(cl_device)) == [1, 0]


def test_pyopencls_cache_and_its_lock_are_never_touched(cl_device, monkeypatch):
    monkeypatch.setattr("pyopencl.characterize.has_src_build_cache", lambda device: None)
    monkeypatch.setattr("pyopencl.cache.CacheLockManager", lambda *args: pytest.fail("took the lock"))
    assert probe(new_queue(cl_device)) == [1, 0]


def test_a_slow_build_holds_up_no_other_context(cl_device, monkeypatch):
    slow, other = new_queue(cl_device), new_queue(cl_device)
    started, release, build = threading.Event(), threading.Event(), compiler.build

    def build_slowly(context, *args):
        if context == slow.context:
            started.set()
            assert release.wait(60)
        return build(context, *args)

    monkeypatch.setattr(compiler, "build", build_slowly)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(probe, slow)
        assert started.wait(60)
        assert probe(other) == [1, 0]
        release.set()
    assert waiting.result() == [1, 0]


if __name__ == "__main__":
    import dselect as ds

    queue = next(each for each in ds.discover().values() if isinstance(each, cl.CommandQueue))
    before = probe(queue)
    cl.Program(queue.context, "__kernel void nothing() {}").build()  # PoCL now keeps the options for good.
    print(before, probe(new_queue(queue.device)), FAST_MATHS.items() <= os.environ.items())
