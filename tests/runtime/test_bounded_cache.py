"""A bounded cache keeps its bound, whoever writes to it and however a write ends."""

import pickle
import sys
import weakref
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from tilework.executor.variants import Variants
from tilework.system.bounded_cache import BoundedCache


def test_the_oldest_entry_is_evicted_and_the_owner_is_told():
    cache = BoundedCache(2, evicted := mock.Mock())
    for key, value in ("a", 1), ("b", 2), ("b", 3):
        cache.put(key, value)
    assert (cache.get("a"), cache.get("b"), evicted.call_count) == (1, 3, 0)
    cache.put("c", 4)
    assert (cache.get("a"), cache.items(), evicted.call_count) == (None, [("b", 3), ("c", 4)], 1)
    cache.clear()
    assert (cache.items(), evicted.call_count) == ([], 1)


def test_a_copy_starts_empty():
    cache = BoundedCache(1)
    cache.put("a", lambda: None)
    assert pickle.loads(pickle.dumps(cache)).items() == []


def test_many_threads_may_read_and_write():
    cache, interval = BoundedCache(4), sys.getswitchinterval()

    def work(thread):
        for number in range(2000):
            key = (thread + number) % 9
            assert cache.get(key) in (None, -key)
            cache.put(key, -key)
            assert len(cache.items()) <= 4

    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, range(4)))
    finally:
        sys.setswitchinterval(interval)


def test_it_recovers_from_an_interrupted_write():
    class Interrupted(OrderedDict):
        def popitem(self, last):
            super().popitem(last)
            raise KeyboardInterrupt

    cache = BoundedCache(1)
    cache._entries = Interrupted(a=1)
    with pytest.raises(KeyboardInterrupt):
        cache.put("b", 2)
    del Interrupted.popitem
    for key in "cde":
        cache.put(key, 3)
    assert cache.items() == [("e", 3)]


def test_an_evicted_variant_is_freed_and_the_general_plan_stays():
    class OnlyFixedSizes:
        def __init__(self, fixed, example):
            self.fixed = fixed

        def bind(self, dimensions):
            return self.fixed == dimensions

        def speculation_fails(self, dimensions):
            return False

    bound = []
    variants = Variants(OnlyFixedSizes, bound.clear)
    general = variants.general()
    bound.append(variants.bind({"n": 2}))
    first = weakref.ref(bound[0][0])
    for n in range(3, 30):
        bound.append(variants.bind({"n": n}))
    assert first() is None
    assert variants.general() is general
    assert len(variants.plans) == 9
