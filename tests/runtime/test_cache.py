"""The cache where a deployment has taken something away."""

import random
import threading
import typing

import pytest

from tilework.runtime import cache
from tilework.system import background


@pytest.mark.posix
def test_a_user_with_no_home_goes_without(monkeypatch, tmp_path):
    for variable in ("TILEWORK_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    cache.store(key := cache.key("kernel", "homeless"), [b"code"])
    assert (cache.load(key), list(tmp_path.iterdir())) == (None, [])
    with pytest.raises(OSError, match="set TILEWORK_CACHE"):
        cache.folder()


def test_every_kind_of_entry_is_listed(monkeypatch, tmp_path):
    """One that is not would never be evicted, cleared or shared."""
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    for name in (names := [cache.key(kind) for kind in typing.get_args(cache.Kind)]):
        cache.store(name, [b"contents"])
    assert {path.name for path in cache.entries()} == set(names)


def test_an_upgrade_changes_the_keys_where_only_bytecode_is_kept(monkeypatch, tmp_path):
    def version_with(name, contents):
        (tmp_path / name).write_bytes(contents)
        return cache._compiler_version.__wrapped__()

    (tmp_path / "__pycache__").mkdir()
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "runtime" / "cache.pyc"))
    assert version_with("ops.pyc", b"1") != version_with("ops.pyc", b"2") == version_with("__pycache__/x.pyc", b"3")


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_large_section_is_read_in_pieces_and_damage_to_any_is_found(has_threads, monkeypatch, tmp_path):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    for module in cache, background:
        monkeypatch.setattr(module, "PIECE", 100)
    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", refuse)
    cache.store(key := cache.key("plan", "large"), [data := random.Random(0).randbytes(30_001)])
    assert cache.load(key) == data
    stored = (tmp_path / key).read_bytes()
    flipped = (stored[:at] + bytes([stored[at] ^ 1]) + stored[at + 1 :] for at in (12, 15_000, len(stored) - 1))
    for damaged in (*flipped, stored[:-1], stored[:112] + stored[212:312] + stored[112:212] + stored[312:]):
        (tmp_path / key).write_bytes(damaged)
        assert cache.load(key) is None
