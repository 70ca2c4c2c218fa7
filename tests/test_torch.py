"""The PyTorch back end, on real PyTorch: its accelerators if it has any, and otherwise its CPU device."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dselect as ds
from dselect.attention import attention, sdpa
from dselect.cli import main
from dselect.fusion import trace
from dselect.fusion.operations import OPERATIONS
from dselect.gemm import gemm, matmul
from dselect.testing import check_backend

pytestmark = [
    pytest.mark.torch,
    pytest.mark.skipif(find_spec("torch") is None, reason='needs the "torch" extra'),
    pytest.mark.filterwarnings("error::UserWarning"),
]


@pytest.fixture(scope="module")
def torch():
    return import_module("torch")  # Late, so that a run without these tests does not wait for it.


@pytest.fixture(scope="module")
def device(torch):
    return next(iter(import_module("dselect.backends.torch").resources().values()))


@pytest.fixture(scope="module")
def policy(device):
    with ds.FixedResourcePolicy([device]) as policy:
        yield policy


def on_torch(function, **options):
    return ds.Task("test", torch=function, **options)


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def test_the_resources_are_the_accelerators_or_else_the_cpu(torch):
    found = import_module("dselect.backends.torch").resources()
    if torch.accelerator.is_available():
        assert list(found) == list(map(str, found.values()))
    else:
        assert found == {"torch-cpu": torch.device("cpu")}


def test_the_back_end_conforms(device):
    check_backend(import_module("dselect.backends.torch").TorchBackend(), device)


def test_each_device_of_a_list_runs_tasks_on_a_thread_of_its_own(torch):
    devices, barrier = [torch.device("cpu", 0), torch.device("cpu", 1)], threading.Barrier(2, timeout=10)
    with ds.DynamicLoadPolicy(devices) as policy:
        submissions = [policy.submit(on_torch(lambda device: (barrier.wait(), device)[1])) for _ in devices]
    assert [submission.result() for submission in submissions] == devices
    assert list(policy.stats()) == ["resource0", "resource1"]


def test_a_task_runs_under_its_callers_grad_mode(torch, policy):
    modes = on_torch(lambda device: (torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
    with torch.no_grad():
        without = policy.enqueue(modes)
    with torch.inference_mode():
        inferring = policy.enqueue(modes)
    assert (without.result(), inferring.result()) == ((False, False), (False, True))
    assert policy.submit_and_wait(modes) == (True, False)
    nested = on_torch(lambda device: torch.no_grad()(policy.enqueue)(modes).result())
    assert policy.submit_and_wait(nested) == (False, False)


def test_a_task_runs_on_the_devices_stream_behind_its_callers_and_ends_with_it(torch, monkeypatch):
    """With stand-ins for the streams, which the CPU device lacks."""
    from dselect.backends.torch import devices, space

    events, thread = [], threading.local()

    class Stream:
        def __init__(self, device, name="own"):
            self.device, self.device_index, self.name = device, 0, name

        def wait_stream(self, other):
            events.append(f"{self.name} waits for {other.name}")

        def synchronize(self):
            events.append(f"{self.name} has ended")

    def current_stream(device):
        return getattr(thread, "stream", None) or Stream(device, "default")

    cpu = torch.device("cpu")
    monkeypatch.setattr(torch, "Stream", Stream)
    monkeypatch.setattr(torch.accelerator, "current_stream", current_stream)
    monkeypatch.setattr(torch.accelerator, "set_stream", partial(setattr, thread, "stream"))
    monkeypatch.setattr(torch.accelerator, "device_index", nullcontext)
    monkeypatch.setattr(devices, "_accelerator", lambda: cpu)
    monkeypatch.setattr(space, "_space", cache(space.TorchSpace))
    thread.stream = Stream(cpu, "caller's")
    with ds.FixedResourcePolicy([cpu]) as policy:
        policy.submit_and_wait(
            on_torch(lambda device: events.append(f"runs on {current_stream(device).name}"))
        )
        assert events == ["own waits for caller's", "runs on own", "own has ended"]


def test_launchers_adapters_and_a_programs_own_back_end_come_first(torch, device, policy):
    class Own(ds.BackendBase):
        kind = "own"

        def accepts(self, resource):
            return isinstance(resource, torch.device)

        def submit(self, resource, job):
            job.finish(job.run())

    assert policy.submit(lambda device: threading.get_ident()).result(0) == threading.get_ident()
    task, unseen = ds.Task("kind", cpu=lambda: "cpu").extend(own=lambda device: "own"), torch.device("xla", 7)
    with ThreadPoolExecutor(1) as pool, ds.FixedResourcePolicy([unseen], adapter=lambda _: pool) as adapted:
        assert adapted.submit_and_wait(task) == "cpu"
    with ds.FixedResourcePolicy([unseen], backend=Own()) as own:
        assert own.submit_and_wait(task) == task.run(device) == "own"


def test_a_device_that_pytorch_cannot_see_is_refused_by_name(torch):
    with pytest.raises(ValueError, match="cannot see the device 'cuda:99'"):
        ds.RoundRobinPolicy([torch.device("cuda:99")])


def test_a_missing_extra_names_the_install_command():
    script = "import sys; sys.modules['torch'] = None; import dselect.backends.torch"
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[torch]"' in finished.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("kind", "message", "is_fault"),
    [
        ("AcceleratorError", "CUDA error: an illegal memory access was encountered", True),
        ("OutOfMemoryError", "CUDA out of memory", True),
        (None, "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`", True),
        (None, "mat1 and mat2 shapes cannot be multiplied", False),
    ],
)
def test_a_crashed_device_is_rested_and_a_misused_one_is_not(torch, device, kind, message, is_fault):
    def fail(device):
        raise (getattr(torch, kind) if kind else RuntimeError)(message)

    with ThreadPoolExecutor(1) as cpu, ds.RoundRobinPolicy([device, cpu]) as policy:
        failures = sum(policy.submit(on_torch(fail, cpu=int)).exception() is not None for _ in range(20))
    assert (failures < 10) == is_fault


def test_a_card_that_opencl_lists_too_is_one_silicon(torch, monkeypatch):
    from dselect.backends.opencl import processors
    from dselect.backends.torch import devices

    properties = SimpleNamespace(pci_domain_id=0, pci_bus_id=0xC1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)
    nvidia = SimpleNamespace(type=4, extensions="cl_nv_device_attribute_query", pci_bus_id_nv=0xC1)
    amd = SimpleNamespace(
        type=4, extensions="cl_amd_device_attribute_query", topology_amd=SimpleNamespace(bus=0xC1 - 256)
    )
    assert devices.silicon(torch.device("cuda:0")) == processors.silicon(nvidia) == processors.silicon(amd)


@pytest.mark.parametrize("dtype", ["f4", "f2", "bfloat16", "float8_e5m2", "i8", "bool", "c8", ">f4"])
def test_a_staged_chain_gets_tensors_and_keeps_them(torch, device, policy, dtype):
    if "float" in dtype:
        pytest.importorskip("ml_dtypes")

    def flip(device, x):
        assert (type(x), x.device.type) == (torch.Tensor, device.type)
        return x[[2, 1, 0]]

    x, task = np.arange(12).reshape(3, 4).astype(dtype)[:, ::-2], on_torch(flip, staged=True)
    result = policy.enqueue(task, policy.enqueue(task, policy.enqueue(task, x))).result()
    assert (type(result), result.dtype.name) == (ds.Resident, x.dtype.name)
    assert result.on(device).shape == x.shape
    np.testing.assert_array_equal(result.get(), x[::-1])


def test_a_cpu_tensor_is_a_host_array(torch):
    tensor = torch.ones(2, 2)
    weights = ds.resident(tensor)
    tensor += 1
    np.testing.assert_array_equal(matmul(tensor, weights), np.full((2, 2), 4))
    with ThreadPoolExecutor(1) as cpu, ds.FixedResourcePolicy([cpu]) as policy:
        assert policy.submit_and_wait(ds.Task("type", cpu=type, staged=True), tensor) is np.ndarray


def test_a_tensor_that_requires_gradients_is_never_detached(torch, device, policy):
    parameter = torch.ones(2, 2, device=device, requires_grad=True)
    for use in (ds.resident, lambda x: matmul(x, x, policy=policy), lambda x: attention(x, x, x)):
        with pytest.raises(TypeError, match=r"requires gradients.*detach"):
            use(parameter)


def test_what_one_task_does_with_autograd_does_not_reach_the_next(torch, device, policy):
    def gradient(device, x):
        (x.requires_grad_() * x).sum().backward()
        return x.grad

    ones = ds.resident(np.ones((1, 1), np.float32))
    with torch.inference_mode():
        product = matmul(ones, ones, keep=True, policy=policy)
    results = [policy.submit_and_wait(on_torch(gradient, staged=True), x) for x in (ones, ones, product)]
    assert [each.get().item() for each in results] == [2, 2, 2]


def test_kept_products_stay_within_the_devices_capacity(device, monkeypatch):
    space, a = import_module("dselect.backends.torch.space").space_of(device), normal(4, 4)
    monkeypatch.setattr(space, "shares_host_memory", False)
    monkeypatch.setattr(space, "capacity_bytes", 2 * a.nbytes)
    products = [gemm.run(device, a, a, keep=True) for _ in range(4)]
    assert [each.copy_in(space) is not None for each in products] == [False, False, True, True]
    np.testing.assert_allclose(products[0], a @ a, rtol=1e-5)


def test_running_out_of_memory_frees_residents_and_a_product_goes_on(torch, device, policy, monkeypatch):
    space = import_module("dselect.backends.torch.space").space_of(device)
    monkeypatch.setattr(space, "shares_host_memory", False)
    idle, multiply = ds.resident(normal(4, 4)), torch.matmul
    idle.on(device)

    def multiply_if_there_is_room(a, b):
        if idle.copy_in(space) is not None:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return multiply(a, b)

    monkeypatch.setattr(torch, "matmul", multiply_if_there_is_room)
    a = normal(3, 3)
    np.testing.assert_allclose(gemm.run(device, a, a), a @ a, rtol=1e-5)


def softmax(z):
    weights = np.exp(z - z.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


EPILOGUES = [
    None,
    lambda z: np.maximum(z + np.linspace(0, 1, z.shape[-1] if z.ndim else 1, dtype=z.dtype), 0),
    lambda z: z.astype(np.float16),
    lambda z: softmax(z) if z.ndim else z,
    lambda z: z.sum(axis=-1) if z.ndim else z,
    np.cumsum,
]


@given(
    shapes=st.sampled_from(
        [((5, 6), (6, 4)), ((6,), (6, 4)), ((2, 5, 6), (6,)), ((6,), (6,)), ((2, 1, 5, 6), (3, 6, 4))]
    ),
    dtype=st.sampled_from([np.float16, np.float32, np.float64]),
    epilogue=st.sampled_from(EPILOGUES),
    prologue=st.sampled_from([None, np.tanh, np.sort]),
    features=st.sets(st.sampled_from(["scale", "a_mask", "out_mask", "keep", "resident"])),
)
def test_a_product_is_what_it_is_in_numpy(policy, shapes, dtype, epilogue, prologue, features):
    def mask(shape):
        return normal(*[-(-size // 2) for size in shape[-2:]]) > 0

    a, b = (normal(*shape, dtype=dtype) for shape in shapes)
    options = {"epilogue": epilogue, "prologue": prologue, "mask_block": 2}
    if "scale" in features:
        options |= {"alpha": 0.5, "beta": 2, "c": np.ones_like(a @ b)}
    if "a_mask" in features:
        options["a_mask"] = mask(a.shape)
    if "out_mask" in features and a.ndim == b.ndim > 1:
        options["out_mask"] = mask(np.shape(gemm(a, b, **options)))
    expected = gemm(a, b, **options)
    b = ds.resident(b) if "resident" in features else b
    result = matmul(a, b, **options, keep="keep" in features, policy=policy)
    assert type(result) is (ds.Resident if "keep" in features else type(expected))
    tolerance = 20 * np.finfo(expected.dtype).eps
    np.testing.assert_allclose(np.asarray(result), expected, rtol=tolerance, atol=tolerance, strict=True)


def test_a_product_fills_out_and_keeps_its_precision_under_autocast(torch, device):
    a, out = normal(40, 40), np.zeros((40, 40))
    with torch.autocast(device.type):
        assert gemm.run(device, a, a.T, out) is out
    np.testing.assert_allclose(out, a.astype(float) @ a.T, atol=1e-4)


def test_a_split_products_panel_runs_with_what_its_epilogue_captures(device, monkeypatch):
    monkeypatch.setattr("dselect.backends.torch.devices.silicon", lambda device: ("pci", 0, 1))
    a, b, bias = normal(512, 256), normal(256, 512), normal(512)
    with ThreadPoolExecutor(1) as pool, ds.EarliestFinishPolicy([pool, device]) as policy:
        result = matmul(a, b, epilogue=lambda z: z + bias, policy=policy)
    np.testing.assert_allclose(result, a @ b + bias, atol=1e-3)
    assert [each.completed for each in policy.stats().values()] == [1, 1]


def test_scores_that_fit_only_once_scaled_do_not_overflow(policy):
    huge = np.full((4, 64), 4e18, np.float32)
    np.testing.assert_allclose(attention(huge, huge, np.ones((4, 8), np.float32), policy=policy), 1)


def test_half_precision_is_summed_in_single(policy):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    for dtype, result_dtype in (np.float16, np.float16), (bfloat16, np.float32):
        a = np.full((1, 4099), 32, dtype)
        result = matmul(a, a.T, alpha=2**-12, policy=policy)
        assert (result.dtype, result.item()) == (result_dtype, result_dtype(4099 / 4))


def test_the_matrix_cores_path_gives_float32_of_the_right_shape(torch, monkeypatch):
    """Only on PyTorch's meta device, which checks shapes and types."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    for shapes in [((5, 6), (6, 4)), ((2, 3, 5, 6), (6, 4)), ((5, 6), (2, 6, 4)), ((2, 1, 5, 6), (3, 6, 4))]:
        a, b = (torch.empty(shape, dtype=torch.float16, device="meta") for shape in shapes)
        product = import_module("dselect.gemm.pytorch")._multiply(a, b, torch.float32)
        assert (product.shape, product.dtype) == ((a @ b).shape, torch.float32)


@pytest.mark.parametrize("name", sorted(OPERATIONS.keys() - {"astype", "full_like", "where", "clip"}))
def test_each_operation_that_fuses_agrees_with_numpy_at_the_edges(device, name):
    values = np.array([-np.inf, -2.5, -1, -0.0, 0, 0.5, 1.5, 100, np.inf, np.nan], np.float32)
    operation = OPERATIONS[name]

    def epilogue(z):
        operands = (z, values[:, None]) if "{1}" in operation.opencl else (z,)
        return np.where(True, operation.numpy(*operands), np.float32(0))  # Booleans become numbers.

    with np.errstate(all="ignore"):
        z = np.tile(values, (10, 1))
        expected = trace(epilogue, z.shape, z.dtype)(z)
        result = gemm.run(device, np.ones((10, 1), np.float32), values[None], epilogue=epilogue)
    np.testing.assert_allclose(result, expected, rtol=1e-6)


def test_what_pytorch_does_not_multiply_goes_elsewhere(device):
    integers = np.arange(4).reshape(2, 2)
    with ThreadPoolExecutor(1) as cpu, ds.DynamicLoadPolicy([device, cpu]) as policy:
        assert policy.submit(gemm, integers, integers).resource is cpu


@given(
    batches=st.sampled_from([((), ()), ((2, 3), (2, 1)), ((), (2,))]),
    dtype=st.sampled_from([np.float16, np.float32, np.float64]),
    keys=st.sampled_from([5, 20]),
    causal=st.booleans(),
    is_masked=st.booleans(),
    score=st.sampled_from([None, "bias", "padding", np.arctan]),
    has_nan=st.booleans(),
)
def test_attention_is_what_it_is_in_numpy(policy, batches, dtype, keys, causal, is_masked, score, has_nan):
    q, k, v = normal(*batches[0], 9, 6), normal(*batches[1], keys, 6), normal(*batches[1], keys, 3)
    q, k, v = (each.astype(dtype) for each in (q, k, v))
    v[..., -1, 0] = np.nan if has_nan else 1
    bias, padding = normal(9, keys, dtype=float), np.where(np.arange(keys) % 3, 0, -np.inf)
    score = {"bias": lambda s: np.tanh(s) + bias, "padding": lambda s: s + padding}.get(score, score)
    mask = normal(3, -(-keys // 4)) > 0 if is_masked else None
    options = {"causal": causal, "block_mask": mask, "mask_block": 4, "score": score}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("dselect.attention.pytorch.BAND_ELEMENTS", 100)
        result = attention(q, k, v, **options, keep=causal, policy=policy)
    tolerance = 20 * np.finfo(dtype).eps
    np.testing.assert_allclose(np.asarray(result), sdpa(q, k, v, **options), atol=tolerance, strict=True)


def test_compare_shows_pytorch_when_asked(torch, capsys, monkeypatch):
    monkeypatch.setattr("dselect.cli.compare.ROUNDS", 1)
    assert main(["compare", "64,64,32", "--torch", "--json"]) == 0
    [case] = json.loads(capsys.readouterr().out)["cases"]
    assert case["results"][-1]["name"] in import_module("dselect.backends.torch").resources()


def test_a_staged_task_that_writes_to_its_argument_fails(policy):
    in_place = ds.Task("in place", torch=lambda device, x: x.relu_(), staged=True)
    with pytest.raises(RuntimeError, match="'in place' wrote to a tensor argument"):
        policy.submit_and_wait(in_place, np.ones(3, np.float32))


def test_a_staged_result_keeps_the_names_of_pytorchs_tuples(policy):
    largest = ds.Task("largest", torch=lambda device, x: x.max(0), staged=True)
    assert policy.submit_and_wait(largest, np.float32([1, 3, 2])).indices.get() == 1
