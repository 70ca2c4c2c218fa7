"""The tuning store on real files, with real processes."""

import dataclasses
import enum
import math
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import threading
import warnings
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dselect.core.errors import DselectWarning
from dselect.store import file as store_file
from dselect.store import rows as store_rows
from dselect.store import store as store_module
from dselect.store.keys import key_text
from dselect.store.store import Store, Timing, default_path, read_configs

pytestmark = pytest.mark.filterwarnings("error::dselect.core.errors.DselectWarning")

VERSION_1 = Path(__file__).parent / "data" / "tuning-v1.sqlite3"

PRELUDE = """
import os, sys, warnings
from dselect.store.store import Store, Timing
def timing(key, task="blur"):
    return Timing(task, "", "gpu", str(key), (1.0,), 0.5, 3)
"""


def timing(key="k", **changes):
    return dataclasses.replace(Timing("blur", "", "gpu", str(key), (1.0,), 0.5, 3), **changes)


def keys(path):
    return [each.key for each in Store(path).timings()]


def execute(path, sql, *parameters):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(sql, parameters).fetchall()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def start(script, *arguments, **options):
    command = [sys.executable, "-c", PRELUDE + script, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, **options)


def output_of(process):
    printed, _ = process.communicate(timeout=60)
    assert process.returncode == 0
    return printed


def use_and_expect_one_warning(path, match):
    """Does all that a policy does with a store, and returns what it loaded."""
    with pytest.warns(DselectWarning, match=match) as caught:
        store = Store(path)
        loaded = store.timings()
        store.save([timing("new")])
        store.save_config("gpu", "problem", "{}", 1.0)
        store.close()
    assert len(caught) == 1
    return loaded


@pytest.fixture
def path(tmp_path):
    return tmp_path / "tuning.sqlite3"


@pytest.fixture
def filled(path):
    Store(path).save(timing(number) for number in range(300))
    return path


@pytest.fixture
def brief_waits(monkeypatch):
    monkeypatch.setattr(store_file, "LOCK_WAIT_SECONDS", 0.01)
    monkeypatch.setattr(store_module, "BRIEF_WAIT_SECONDS", 0.01)


def test_version_1_file_opens_whole_and_can_be_added_to(path):
    """Never regenerate this file: users have others like it."""
    shutil.copyfile(VERSION_1, path)
    store = Store(path)
    timings = [
        Timing("blur", "", "cpu: Example CPU", "(((512, 512), float32))", (262144.0,), 0.004, 12),
        Timing(
            "blur", "", "opencl: Example GPU, driver 1.0", "(((512, 512), float32))", (262144.0,), 0.001, 9
        ),
        Timing(
            "gemm",
            "2",
            "opencl: Example GPU, driver 1.0",
            "(1024, 'NT')",
            (2147483648.0, 12582912.0),
            0.25,
            3,
        ),
        Timing("r\u00e9sum\u00e9'; --", "v1", "cpu: Example CPU", "()", (), 1.5e-06, 1),
    ]
    assert store.timings() == timings
    assert store.configs() == {
        ("opencl: Example GPU, driver 1.0", "64x64x64"): '{"block_m": 64, "stages": 2}'
    }
    store.save([timing()])
    assert Store(path).timings() == [*timings, timing()]


def test_saving_again_replaces_the_row(path):
    Store(path).save([timing("a"), timing("b"), timing("a", device="cpu")])
    Store(path).save([timing("a", seconds=2.0)])
    assert Store(path).timings() == [timing("b"), timing("a", device="cpu"), timing("a", seconds=2.0)]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(name=st.text(max_size=20) | st.sampled_from(["'); DROP TABLE timings; --", "007", "a\0b"]))
def test_names_stay_text(name):
    with tempfile.TemporaryDirectory() as folder:
        store = Store(Path(folder, "odd?name#%41.db"))
        saved = timing(name, task=name, version=name, device=name)
        store.save([saved])
        assert store.timings() == [saved]
        assert os.listdir(folder) == ["odd?name#%41.db"]


def test_reading_configurations_creates_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("DSELECT_CACHE_DIR", str(tmp_path / "cache"))
    assert read_configs() == {}
    assert list(tmp_path.iterdir()) == []

    assert Store(True).save_config("gpu", "8x8x8", '{"stages": 2}', 0.1)
    assert read_configs() == {("gpu", "8x8x8"): '{"stages": 2}'}

    default_path().write_bytes(b"rubbish")
    assert read_configs() == {}
    assert contents(tmp_path / "cache") == {"tuning.sqlite3": b"rubbish"}


def test_relative_path_survives_a_change_of_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = Store("deep/down/here.db")
    monkeypatch.chdir(tmp_path / "deep")
    store.save([timing()])
    assert keys(tmp_path / "deep/down/here.db") == ["k"]


def test_a_store_that_is_no_path_is_refused():
    with pytest.raises(TypeError, match="path, or True"):
        Store(3)


def test_autosave_writes_in_the_background_and_once_more_at_close(path, monkeypatch):
    monkeypatch.setattr(store_module, "AUTOSAVE_SECONDS", 0.001)
    batches = [[timing("early")]]
    came_back = threading.Event()

    def collect():
        if threading.current_thread() is threading.main_thread():
            return [timing("last")]
        if not batches:
            came_back.set()
        return batches.pop() if batches else []

    store = Store(path)
    store.autosave(collect)
    assert came_back.wait(30)
    assert keys(path) == ["early"]
    store.close()
    assert keys(path) == ["early", "last"]
    assert not store._saver.is_alive()


def test_rows_written_longest_ago_are_evicted(path, monkeypatch):
    monkeypatch.setattr(store_rows, "MAX_TIMINGS", 3)
    monkeypatch.setattr(store_rows, "MAX_CONFIGS", 2)
    store = Store(path)
    for name in "abcad":
        store.save([timing(name)])
        store.save_config("gpu", name, "{}", 1.0)
    assert keys(path) == ["c", "a", "d"]
    assert list(store.configs()) == [("gpu", "a"), ("gpu", "d")]


def test_keys_that_never_repeat_evict_only_their_own_task(path, monkeypatch):
    monkeypatch.setattr(store_rows, "MAX_TIMINGS", 5)
    monkeypatch.setattr(store_rows, "MAX_TIMINGS_PER_TASK_AND_DEVICE", 2)
    store = Store(path)
    store.save([timing("precious", task="other")])
    for frame in range(8):
        store.save([timing(frame)])
    assert keys(path) == ["precious", "6", "7"]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        *(("seconds", value) for value in (0, -1.0, math.inf, 1e200, "fast", b"\x80")),
        *(("runs", value) for value in (-1, 1.5, "many")),
        *(("work", value) for value in ("[NaN]", "[-1]", '["1"]', "{}", "[1", "[" * 5000, b"[1]")),
        ("task", b"\x80\x04N."),
        ("key", "k" * 5000),
    ],
    ids=lambda value: repr(value)[:12],
)
def test_rows_with_nonsense_are_ignored(path, column, value):
    Store(path).save([timing("bad"), timing("good")])
    execute(path, f"UPDATE timings SET {column} = ? WHERE key = 'bad'", value)
    assert keys(path) == ["good"]


def test_text_that_is_not_utf_8_and_configurations_that_are_not_json_spoil_one_row(path):
    store = Store(path)
    store.save([timing("bad"), timing("good")])
    store.save_config("gpu", "bad", "{}", 1.0)
    store.save_config("gpu", "good", "{}", 1.0)
    execute(path, "UPDATE timings SET task = CAST(x'ff' AS TEXT) WHERE key = 'bad'")
    execute(path, "UPDATE configs SET config = '{' WHERE problem = 'bad'")
    assert keys(path) == ["good"]
    assert list(store.configs()) == [("gpu", "good")]


def test_nonsense_is_not_written(path):
    Store(path).save(
        [timing("a", seconds=math.nan), timing("b", task="\udc80"), timing("c", runs=2**70), timing()]
    )
    assert execute(path, "SELECT key FROM timings") == [("k",)]


DAMAGE = {
    "not SQLite": lambda data: b"rubbish" * 100,
    "one byte": lambda data: b"S",
    "cut short": lambda data: data[: len(data) // 2],
    "header garbled": lambda data: data[:16] + b"\x55" * 84 + data[100:],
    "header only": lambda data: data[:100],
    "last page zeroed": lambda data: data[:-4096] + bytes(4096),
    "schema garbled": lambda data: data.replace(b"CREATE TABLE timings", b"CREATE \xff\xfeBLE timings"),
    "column renamed": lambda data: data.replace(b"runs INTEGER", b"ruin INTEGER"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damaged_file_is_kept_byte_for_byte_and_a_new_one_started(filled, damage):
    damaged = DAMAGE[damage](filled.read_bytes())
    filled.write_bytes(damaged)
    assert use_and_expect_one_warning(filled, r"damaged.*kept as 'tuning\.sqlite3\.damaged-1'") == []
    assert filled.with_name("tuning.sqlite3.damaged-1").read_bytes() == damaged
    assert keys(filled) == ["new"]


def test_damage_while_in_use_does_not_overwrite_an_earlier_kept_file(path):
    path.with_name("tuning.sqlite3.damaged-1").write_bytes(b"first")
    store = Store(path)
    path.write_bytes(b"second")
    with pytest.warns(DselectWarning, match="damaged-2"):
        store.save([timing()])
    assert [data for name, data in sorted(contents(path.parent).items())][1:] == [b"first", b"second"]
    assert keys(path) == ["k"]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(offset=st.integers(0, 120) | st.integers(0, VERSION_1.stat().st_size - 1), noise=st.binary(min_size=1))
def test_no_corruption_raises_or_loses_the_file(offset, noise):
    data = bytearray(VERSION_1.read_bytes())
    data[offset : offset + len(noise)] = noise
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        path = Path(folder, "store")
        path.write_bytes(data)
        store = Store(path)
        store.save([timing()])
        loaded = store.timings()
        assert len(caught) <= 1
        assert data in contents(path.parent).values() if caught else timing() in loaded


def test_newer_format_is_left_untouched(filled):
    execute(filled, "PRAGMA user_version = 2")
    before = contents(filled.parent)
    assert use_and_expect_one_warning(filled, "format 2.*upgrade dselect") == []
    assert contents(filled.parent) == before


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_another_programs_database_is_left_untouched(path, journal):
    execute(path, f"PRAGMA journal_mode = {journal}")
    execute(path, "CREATE TABLE timings (runner TEXT)")
    before = contents(path.parent)
    assert use_and_expect_one_warning(path, "another program's") == []
    assert contents(path.parent) == before


def test_read_only_file_is_read_and_left_untouched(filled):
    filled.chmod(0o444)
    before = contents(filled.parent)
    assert len(use_and_expect_one_warning(filled, "read-only")) == 300
    assert contents(filled.parent) == before


def test_paths_that_cannot_be_a_store_give_one_warning(tmp_path):
    (tmp_path / "file").write_text("mine")
    assert use_and_expect_one_warning(tmp_path, "not a file") == []
    assert use_and_expect_one_warning(tmp_path / "file" / "store", "cannot be used") == []
    assert contents(tmp_path) == {"file": b"mine"}


def test_locked_file_is_left_untouched_and_caught_up_once_it_is_free(filled, brief_waits):
    before = contents(filled.parent)
    holder = start(
        "import sqlite3; db = sqlite3.connect(sys.argv[1]); db.execute('BEGIN EXCLUSIVE')\n"
        "print(flush=True); sys.stdin.read()",
        filled,
    )
    holder.stdout.readline()
    with pytest.warns(DselectWarning, match="locked") as caught:
        store = Store(filled)
        store.save([timing("late")])
    output_of(holder)
    assert len(caught) == 1
    assert contents(filled.parent) == before
    store.close()
    assert keys(filled)[-2:] == ["299", "late"]


def test_full_disk_leaves_the_file_as_it_was(filled):
    before = contents(filled.parent)
    script = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize(sys.argv[1]),) * 2)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    store = Store(sys.argv[1])
    store.save(timing(number) for number in range(1000, 3000))
    store.close()
print(len(caught), len(store.timings()))
"""
    assert output_of(start(script, filled)).split() == ["1", "300"]
    assert contents(filled.parent) == before


@pytest.mark.parametrize("has_store", [False, True])
def test_read_only_home_folder_gives_one_warning(has_store):
    script = """
import platformdirs, urllib.parse  # While Python itself can still be read.
if os.getuid() == 0:  # Permissions do not bind root, so become nobody.
    os.setuid(65534)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    store = Store(True)
    store.save([timing("new")])
    store.close()
print(len(store.timings()), *(warning.message for warning in caught), sep="\\n")
"""
    with tempfile.TemporaryDirectory() as name:  # Unlike tmp_path, its parents are open to other users.
        home = Path(name)
        folder = home / ".cache" / "dselect" if has_store else home
        if has_store:
            Store(folder / "tuning.sqlite3").save([timing()])
            (folder / "tuning.sqlite3").chmod(0o666)
        for each in (folder, folder.parent if has_store else home, home):
            each.chmod(0o555)
        before = contents(folder)
        environment = {
            **os.environ,
            "HOME": name,
            "DSELECT_CACHE_DIR": "",
            "XDG_CACHE_HOME": f"{name}/.cache",
        }
        loaded, warning = output_of(start(script, env=environment)).splitlines()
        assert int(loaded) == has_store
        assert ("read-only folder" if has_store else "Permission denied") in warning
        assert contents(folder) == before


def test_processes_that_start_together_on_a_damaged_file_keep_it_once_and_lose_nothing(path):
    path.write_bytes(b"rubbish")
    script = """
from dselect.store import file as store_file
store_file.LOCK_WAIT_SECONDS = 60
warnings.filterwarnings("ignore", ".*is kept as")
warnings.filterwarnings("error", ".*untouched")
print(flush=True); sys.stdin.readline()
store = Store(sys.argv[1])
for number in range(15):
    store.save([timing(number, task=sys.argv[2])])
"""
    writers = [start(script, path, name) for name in "abc"]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        print(file=writer.stdin, flush=True)
    for writer in writers:
        output_of(writer)
    assert len(keys(path)) == 45
    assert sorted(contents(path.parent)) == ["tuning.sqlite3", "tuning.sqlite3.damaged-1"]


def test_kill_9_during_a_write_loses_only_that_write(filled):
    script = """
from pathlib import Path
from dselect.store import file as store_file, rows as store_rows
with store_file.transaction(Path(sys.argv[1]), write=True) as db:
    db.execute("PRAGMA cache_size = 1")  # Makes the unfinished write reach the file.
    store_rows.write_timings(db, [timing(number) for number in range(3000)])
    print(flush=True); sys.stdin.read()
"""
    before = filled.read_bytes()
    with start(script, filled) as writer:
        writer.stdout.readline()
        writer.kill()
    assert filled.read_bytes() != before
    assert len(keys(filled)) == 300
    assert contents(filled.parent) == {"tuning.sqlite3": before}


def test_fork_during_autosave_leaves_both_processes_a_working_store(path):
    script = """
from dselect.store import store as module, file as store_file
warnings.filterwarnings("ignore", category=DeprecationWarning)
module.AUTOSAVE_SECONDS, store_file.LOCK_WAIT_SECONDS = 0.01, 60
store = Store(sys.argv[1])
store.autosave(lambda: [timing("parent" if os.getpid() == parent else "collected by a child")])
for number in range(8):
    if (child := os.fork()) == 0:
        store.close()
        Store(sys.argv[1]).save([timing(number)])
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
store.close()
"""
    output_of(start("parent = os.getpid()" + script, path))
    assert sorted(keys(path)) == [*"01234567", "parent"]


class Mode(enum.Enum):
    FAST = 1


@dataclasses.dataclass(frozen=True)
class Tile:
    rows: int


@pytest.mark.parametrize(
    ("key", "text"),
    [
        ((((4, 8), np.dtype("float32")), True, "1", 1, None), "(((4, 8), float32), True, '1', 1, None)"),
        ((np.int64(3), np.float32(0.5), np.str_("a"), np.float32), "(3, 0.5, 'a', numpy.float32)"),
        (frozenset("cab"), "{'a', 'b', 'c'}"),
        ((Mode.FAST, Tile(4)), "(Mode(1), Tile(4))"),
        ((1, object()), None),
        (lambda: 0, None),
        ("k" * 5000, None),
        ((10**5000,), None),
    ],
    ids=range(8),
)
def test_key_text_is_stable_or_absent(key, text):
    assert key_text(key) == text
