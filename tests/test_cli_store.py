"""`dselect store show` and `dselect store clear`."""

import json

import pytest

from dselect.cli import main
from dselect.store.store import Store, Timing, default_path

HOSTILE = "[bold]blur\x1b[2J"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DSELECT_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def store():
    store = Store(True)
    store.save(Timing(HOSTILE, "", "gpu", f"size {size}", (size,), size / 1000, 3) for size in (2, 5))
    store.save_config("gpu", "64x64x64", '{"stages": 2}', 0.25)
    return store


def test_show_sums_up_each_task_and_prints_names_as_text(store, capsys):
    assert main(["store", "show"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["[bold]blur\\x1b[2J", "gpu", "2", "6", "2", "ms", "5", "ms"] in lines
    assert ["gpu", "64x64x64", "250", "ms"] in lines


def test_show_all_lists_every_key(store, capsys):
    assert main(["store", "show", str(store.path), "--all"]) == 0
    assert capsys.readouterr().out.count("size ") == 2


def test_json_holds_everything(store, capsys):
    assert main(["store", "show", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert [(each["task"], each["seconds"]) for each in shown["timings"]] == [
        (HOSTILE, 0.002),
        (HOSTILE, 0.005),
    ]
    assert shown["configs"][0]["config"] == {"stages": 2}


def test_clear_empties_a_store_that_is_in_use(store, capsys):
    assert main(["store", "clear"]) == 0
    assert "timings: 2, tuned configurations: 1" in capsys.readouterr().out
    assert (store.timings(), store.configs()) == ([], {})


@pytest.mark.parametrize("action", ["show", "clear"])
def test_a_missing_store_is_not_created(action, cache, capsys):
    assert main(["store", action]) == 0
    assert main(["store", action, str(cache / "typo")]) == 2
    assert "no tuning store" in capsys.readouterr().err
    assert list(cache.iterdir()) == []


def test_a_damaged_store_is_reported_by_show_and_set_aside_by_clear(cache, capsys):
    default_path().write_bytes(b"rubbish")
    assert main(["store", "show"]) == 2
    assert "damaged" in capsys.readouterr().err
    assert main(["store", "clear"]) == 0
    assert {file.name: file.read_bytes() for file in cache.iterdir()} == {
        "tuning.sqlite3.damaged-1": b"rubbish"
    }


def test_clear_leaves_a_file_that_was_named_by_mistake_alone(cache, capsys):
    notes = cache / "notes.txt"
    notes.write_text("not a store")
    assert main(["store", "clear", str(notes)]) == 2
    assert "is not a tuning store" in capsys.readouterr().err
    assert list(cache.iterdir()) == [notes]


def test_clear_leaves_a_newer_store_alone(store, capsys):
    data = bytearray(store.path.read_bytes())
    data[63] = 9  # The low byte of SQLite's user_version.
    store.path.write_bytes(data)
    assert main(["store", "clear"]) == 2
    assert "format 9" in capsys.readouterr().err
    assert store.path.read_bytes() == data
