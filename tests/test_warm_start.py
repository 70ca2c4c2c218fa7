"""What the learning policies carry through the store."""

import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from simulated import PLAIN, SIZED, Rig, devices, simulated_task

import dselect as ds
from dselect.store.store import Store
from dselect.testing import SimulatedDevice


@pytest.fixture
def store(tmp_path):
    return tmp_path / "tuning.sqlite3"


@pytest.fixture(params=[ds.AutoTunePolicy, ds.EarliestFinishPolicy])
def session(request, store):
    return lambda devices: Rig(request.param, devices, store=store)


@pytest.fixture
def taught(session):
    with session(devices(slow=0.005, fast=0.001)) as rig:
        rig.repeat(10)
    return session


def test_a_warm_start_does_not_explore_a_slower_device(taught):
    for _ in range(2):
        with taught(devices(slow=0.005, fast=0.001)) as rig:
            assert set(rig.repeat(200)) == {"fast"}


def test_a_dropped_policy_saves_and_leaves_no_thread(store):
    before = set(threading.enumerate())
    with ThreadPoolExecutor(1) as pool:
        policy = ds.AutoTunePolicy([pool], store=store)
        for _ in range(3):
            policy.submit_and_wait(ds.Task("step", cpu=int))
    [saver] = set(threading.enumerate()) - before
    del policy
    gc.collect()
    saver.join(10)
    assert not saver.is_alive()
    assert {timing.task for timing in Store(store).timings()} == {"step"}


def test_entries_follow_identity_and_not_name_or_position(taught):
    swapped = [
        SimulatedDevice("slow", 0.001, identity="fast"),
        SimulatedDevice("fast", 0.005, identity="slow"),
    ]
    with taught(swapped) as rig:
        assert set(rig.repeat(10)) == {"slow"}


def test_only_a_new_device_is_timed(taught):
    with taught(devices(slow=0.005, fast=0.001, new=0.002)) as rig:
        assert rig.repeat(6) == ["new"] * 2 + ["fast"] * 4


def test_a_new_version_starts_cold(taught):
    with taught(devices(slow=0.005, fast=0.001)) as rig:
        assert rig.repeat(4, simulated_task(version=2)) == ["slow", "fast"] * 2


def test_entries_keep_adapting_and_are_saved_again(taught):
    with taught(devices(slow=0.005, fast=0.05)) as rig:
        assert rig.repeat(10)[4:] == ["slow"] * 6
    with taught(devices(slow=0.005, fast=0.05)) as rig:
        assert set(rig.repeat(10)) == {"slow"}


def test_a_stored_loser_gets_a_second_look_in_the_end(taught):
    with taught(devices(slow=0.0001, fast=0.001)) as rig:
        assert rig.repeat(700)[-20:].count("slow") >= 19


def test_unseen_sizes_are_predicted_from_the_store(session):
    def both():
        return devices(cpu=lambda size: 2e-6 + size * 1e-8, gpu=lambda size: 1e-3 + size * 1e-9)

    with session(both()) as rig:
        for size in (100, 10**7):
            rig.repeat(8, SIZED, size)
    with session(both()) as rig:
        assert [rig.run(SIZED, size) for size in (5000, 10**6, 10**9)] == ["cpu", "gpu", "gpu"]


def test_keys_that_never_repeat_start_warm_and_do_not_flood_the_store(session, store):
    with session(devices(slow=0.005, fast=0.001)) as rig:
        for frame in range(2000):
            rig.run(PLAIN, frame)
    assert len(Store(store).timings()) < 1100
    with session(devices(slow=0.005, fast=0.001)) as rig:
        assert {rig.run(PLAIN, frame) for frame in range(5000, 5050)} == {"fast"}


def test_transfer_times_are_stored(session):
    def both():
        return [SimulatedDevice("remote", 0.001, transfer_seconds=0.01), SimulatedDevice("local", 0.002)]

    with session(both()) as rig:
        rig.repeat(10)
    with session(both()) as rig:
        assert set(rig.repeat(10)) == {"local"}


def test_twins_that_differ_are_told_apart_by_their_names(session):
    twins = [SimulatedDevice("busy", 0.005, identity="gpu"), SimulatedDevice("quiet", 0.001, identity="gpu")]
    with session(twins) as rig:
        rig.repeat(10)
    with session(twins) as rig:
        assert set(rig.repeat(10)) == {"quiet"}


def test_launchers_are_not_stored(session, store):
    with session(devices(slow=0.005, fast=0.001)) as rig:
        rig.repeat(10, lambda device: None)
    assert Store(store).timings() == []


def test_sqlite_is_not_imported_without_a_store():
    script = "import sys, dselect; dselect.EarliestFinishPolicy([0]).submit(abs); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"sqlite3", "scipy"} & set(modules)


@pytest.mark.parametrize("bad_day", [0, 1], ids=["the first", "a later one"])
def test_one_bad_day_does_not_keep_short_jobs_off_the_fast_device(session, bad_day):
    days = 12 if bad_day == 0 else 4
    for day in range(days):
        with session(devices(cpu=1.0, gpu=2.0 if day == bad_day else 0.05)) as rig:
            places = rig.repeat(60)
    assert places.count("gpu") >= 58


@pytest.mark.parametrize(("bad_day", "is_burst"), [(0, False), (1, False), (1, True)])
def test_after_a_bad_day_every_size_returns_to_the_fast_device(session, bad_day, is_burst):
    for day in range(11 if bad_day == 0 else 6):
        pace = 2.0 if day == bad_day else 0.05
        with session(devices(cpu=float, gpu=lambda size, pace=pace: pace * size)) as rig:
            for size in (1, 2, 5) * 20:
                rig.policy.enqueue(SIZED, size)
                if not is_burst:
                    rig.simulator.drain()
            rig.simulator.drain()
    assert rig.policy.stats()["gpu"].completed >= 50
