"""The public names and signatures, which every later release must keep. Add to them; never change them."""

import inspect
from importlib import import_module
from operator import attrgetter
from pathlib import Path

import pytest

import dselect as ds

POLICY = "adapter=None, backend=None, capacity=None, submit_timeout=None"
SUBMIT = "(self, task, /, *args, **kwargs)"
LAYOUT = "kernel, block_m, block_n, block_k, tile_m, tile_n, split_k=1, panel_n=0, transposed=False"
POLICIES = {
    "AutoTunePolicy": f"(resources=None, *, {POLICY}, store=None, resample_seconds=None)",
    "DynamicLoadPolicy": f"(resources=None, *, {POLICY})",
    "EarliestFinishPolicy": f"(resources=None, *, {POLICY}, store=None, resample_seconds=None)",
    "FixedResourcePolicy": f"(resources=None, *, index=0, {POLICY})",
    "RoundRobinPolicy": f"(resources=None, *, {POLICY})",
}

# None marks a name that users do not call.
PUBLIC = {
    "dselect": POLICIES
    | {
        "BackendBase": "()",
        "BackendBase.accepts": "(self, resource)",
        "BackendBase.concurrency": "(self, resource)",
        "BackendBase.identity": "(self, resource)",
        "BackendBase.is_fault": "(self, error)",
        "BackendBase.kind": None,
        "BackendBase.read_clock": "(self)",
        "BackendBase.reports": "(self, resource)",
        "BackendBase.silicon": "(self, resource)",
        "BackendBase.submit": "(self, resource, job)",
        "DEFERRED": None,
        "DeviceError": None,
        "DselectWarning": None,
        "NoResourceError": None,
        "PolicyBase": f"(resources=None, *, {POLICY})",
        "PolicyBase.aclose": "(self)",
        "PolicyBase.candidates": None,
        "PolicyBase.close": "(self)",
        "PolicyBase.close_impl": "(self)",
        "PolicyBase.exclude_impl": "(self, candidate)",
        "PolicyBase.imap": "(self, task, /, *iterables)",
        "PolicyBase.initialize": "(self, resources=None)",
        "PolicyBase.initialize_impl": "(self)",
        "PolicyBase.now": "(self)",
        "PolicyBase.report_impl": "(self, report)",
        "PolicyBase.reports": None,
        "PolicyBase.resources": None,
        "PolicyBase.stats": "(self)",
        "PolicyBase.submission_group": "(self)",
        "PolicyBase.submit": SUBMIT,
        "PolicyBase.submit_and_wait": SUBMIT,
        "PolicyBase.submit_and_wait_async": SUBMIT,
        "PolicyBase.submit_async": SUBMIT,
        "PolicyBase.try_select_impl": "(self, request)",
        "PolicyBase.try_submit": SUBMIT,
        "PolicyBase.wake": "(self)",
        "Report": None,
        "Report.COMPLETION": None,
        "Report.SUBMISSION": None,
        "Report.TIME": None,
        "Submission": None,
        "Submission.explain": "(self)",
        "Submission.wait": "(self, timeout=None)",
        "SubmitTimeoutError": None,
        "Task": "(name, *, cpu=None, opencl=None, work=None, key=None, accepts=None, retries=0, "
        "version=None)",
        "Task.extend": "(self, /, **implementations)",
        "Task.run": "(self, resource, /, *args, **kwargs)",
        "Trace": "(*policies, limit=100000)",
        "Trace.add": "(self, policy, name=None)",
        "Trace.close": "(self)",
        "Trace.save": "(self, path)",
        "current_resource": "()",
        "discover": "()",
    },
    "dselect.policies": POLICIES,
    "dselect.backends": {},
    "dselect.backends.dask": {"resources": "(client)"},
    "dselect.gemm": {
        "ArchSpec": None,
        "ArchSpec.compare": "(self, a, b, /)",
        "ArchSpec.get_launch_config": "(self, desc, layout, storage, pipeline, /)",
        "ArchSpec.get_layout_candidates": "(self, desc, /)",
        "ArchSpec.get_layout_info": "(self, desc, layout, /)",
        "ArchSpec.get_pipeline_config": "(self, desc, layout, storage, /)",
        "ArchSpec.get_storage_config": "(self, desc, layout, /)",
        "GemmConfig": f"(*, {LAYOUT}, threads_m, threads_n, vector_width, stages, local_bytes=0, "
        "registers=0, occupancy=0.0)",
        "GemmDesc": "(m, n, k, dtype=<class 'numpy.float32'>, hardware='generic', *, batch=1, "
        "a_transposed=False, b_transposed=False, b_resident=False, accumulate=False, gated=False, "
        "mask_block=0)",
        "LaunchConfig": "(threads_m, threads_n, occupancy)",
        "Layout": f"({LAYOUT})",
        "LayoutInfo": "(layout, cycles, waves=1, last_wave_fill=1.0, bound='', occupancy=1.0, "
        "traffic_bytes=0, excess=0.0)",
        "PipelineConfig": "(stages, local_bytes)",
        "StorageConfig": "(vector_width, registers)",
        "calculate_occupancy": "(hardware, threads, local_bytes, registers)",
        "gemm": None,
        "get_best_config": "(desc, arch=None)",
        "hardware": "(name)",
        "matmul": "(a, b, out=None, *, alpha=1, beta=0, c=None, epilogue=None, out_mask=None, a_mask=None, "
        "mask_block=128, config=None, policy=None)",
        "optimize_workgroup_size": "(hardware, local_bytes, registers, *, dimensions=1)",
        "resident": "(array)",
    },
    "dselect.testing": {
        "SimulatedDevice": "(name, seconds, *, concurrency=1, silicon=None, identity=None, "
        "transfer_seconds=0.0)",
        "Simulator": "(devices, *, noise=0.0, seed=0)",
        "Simulator.advance": "(self, seconds)",
        "Simulator.drain": "(self)",
        "Simulator.now": "(self)",
        "Simulator.place": "(self, policy, task, /, *args, **kwargs)",
        "Simulator.step": "(self)",
        "check_backend": "(backend, resource, *, timeout_seconds=30.0)",
        "check_policy": "(make_policy, *, timeout_seconds=5.0)",
    },
}


# What has come since. A signature here extends the one above, by keywords with defaults.
ADDED = {
    "dselect": {
        "BackendBase.bytes_to_transfer": "(self, resource, args, kwargs)",
        "BackendBase.call_implementation": "(self, resource, implementation, args, kwargs)",
        "BackendBase.call_refusal": "(self, resource, task, args, kwargs)",
        "BackendBase.caller_state": "(self)",
        "BackendBase.caller_turn": "(self, resource)",
        "BackendBase.claims_jobs": None,
        "BackendBase.handover_limit": "(self, resource)",
        "BackendBase.holds_only_enqueued": None,
        "BackendBase.is_last_resort": None,
        "BackendBase.memory_space": "(self, resource)",
        "BackendBase.missing_report_remedy": None,
        "BackendBase.resource_kind": "(self, resource)",
        "BackendBase.takes_moved_tasks": "(self, resource)",
        "BackendBase.set_alarm": "(self, seconds, alarm)",
        "EarliestFinishPolicy.forecast": SUBMIT,
        "MemorySpace": None,
        "MemorySpace.capacity_bytes": None,
        "MemorySpace.download": "(self, value)",
        "MemorySpace.holds": "(self, value)",
        "MemorySpace.upload": "(self, array)",
        "PolicyBase.enqueue": SUBMIT,
        "PolicyBase.executor": "(self)",
        "PolicyBase.plan_impl": "(self, graph)",
        "PolicyBase.preview": "(self, look, task, /, *args, **kwargs)",
        "PolicyBase.report_move_impl": "(self, request, move)",
        "Resident": None,
        "Resident.get": "(self)",
        "Resident.on": "(self, resource)",
        "Submission.resource_name": None,
        "Submission.variant": None,
        "Task": PUBLIC["dselect"]["Task"][:-1] + ", staged=False, torch=None)",
        "Task.options": "(self, *, priority=unchanged, after=unchanged, on=unchanged, work=unchanged)",
        "Task.register": "(self, kind, variant=None)",
        "resident": "(array)",
        "task": "(function=None, /, **options)",
    },
    "dselect.attention": {
        "attention": "(q, k, v, *, scale=None, causal=False, block_mask=None, mask_block=128, score=None, "
        "keep=False, policy=None)",
        "sdpa": None,
    },
    "dselect.backends.torch": {"resources": "()"},
    "dselect.gemm": {
        "GemmDesc": PUBLIC["dselect.gemm"]["GemmDesc"].replace(
            "b_resident", "a_bfloat16=False, b_bfloat16=False, b_resident"
        ),
        "matmul": "(a, b, out=None, *, alpha=1, beta=0, c=None, prologue=None, epilogue=None, out_mask=None, "
        "a_mask=None, mask_block=128, config=None, keep=False, policy=None)",
    },
    "dselect.testing": {
        "SimulatedDevice": PUBLIC["dselect.testing"]["SimulatedDevice"][:-1] + ", memory=None)",
        "SimulatedMemory": "(bytes_per_second, latency_seconds=0, capacity_bytes=None)",
    },
}
TODAY = {module: PUBLIC.get(module, {}) | ADDED.get(module, {}) for module in PUBLIC | ADDED}


def bare_signature(function):
    signature = inspect.signature(function)
    parameters = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


@pytest.mark.parametrize(
    "module_name", [pytest.param(name, marks=[pytest.mark.torch] * ("torch" in name)) for name in TODAY]
)
def test_names_and_signatures_are_as_promised(module_name):
    module, promised = import_module(module_name), TODAY[module_name]
    assert set(module.__all__) == {name for name in promised if "." not in name}
    found = {name: attrgetter(name)(module) for name in promised}
    assert {name: promised[name] and bare_signature(found[name]) for name in promised} == promised


def test_a_released_signature_gains_only_keywords_with_defaults():
    for module, names in ADDED.items():
        for name in names.keys() & PUBLIC.get(module, {}).keys():
            then, now = (each[module][name][1:-1].split(", ") for each in (PUBLIC, ADDED))
            assert [each for each in now if each in then] == then
            assert all("=" in each and now.index(each) > now.index("*") for each in set(now) - set(then))


def test_errors_keep_their_bases():
    assert issubclass(ds.SubmitTimeoutError, TimeoutError)
    assert issubclass(ds.NoResourceError, RuntimeError)
    assert issubclass(ds.DeviceError, RuntimeError)
    assert issubclass(ds.DselectWarning, RuntimeWarning)


def test_the_reference_mentions_every_public_name():
    reference = (Path(__file__).parents[1] / "docs" / "reference.md").read_text(encoding="utf-8")
    names = {name.rpartition(".")[2] for promised in TODAY.values() for name in promised}
    assert [name for name in names if f"`{name}" not in reference] == []
