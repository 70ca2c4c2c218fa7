import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import settings

# Set before any driver loads, and inherited by subprocesses: tests never touch the user's cache folder.
CACHE = tempfile.mkdtemp(prefix="dselect-tests-")
if "PYTEST_XDIST_WORKER" not in os.environ:  # Workers share the kernels that a driver has built.
    os.environ["XDG_CACHE_HOME"] = CACHE
os.environ["DSELECT_CACHE_DIR"] = os.path.join(CACHE, "dselect")

settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("quick")


def pytest_unconfigure():
    shutil.rmtree(CACHE, ignore_errors=True)


def pytest_collection_modifyitems(items):
    for item in items:
        if "cl_device" in item.fixturenames:
            item.add_marker(pytest.mark.opencl)


@pytest.fixture(scope="session")
def cl_device():
    import pyopencl as cl

    import dselect as ds

    queues = [resource for resource in ds.discover().values() if isinstance(resource, cl.CommandQueue)]
    if not queues:
        missing = pytest.fail if os.environ.get("DSELECT_REQUIRE_OPENCL") else pytest.skip
        missing("no working OpenCL device: `dselect devices` says why")
    return queues[0].device


@pytest.fixture(scope="session")
def cl_context(cl_device):
    import pyopencl as cl

    return cl.Context([cl_device])


@pytest.fixture
def queue(cl_context):
    import pyopencl as cl

    return cl.CommandQueue(cl_context, properties=cl.command_queue_properties.PROFILING_ENABLE)


@pytest.fixture(scope="session")
def shared_data():
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public measurements are not in ../shared/data")
    return folder


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


@pytest.fixture
def manual():
    from manual import ManualBackend

    backend = ManualBackend()
    yield backend
    backend.finish_all()  # Interpreter exit waits for whatever a test leaves in flight.
