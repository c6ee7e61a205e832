"""Seeds again, in each instance, the generators that were made without a seed in the build.

The compiler does so only for the one behind `random`'s own functions.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

_unseeded: list[random.Random] = []


@contextmanager
def watch() -> Iterator[None]:
    """Notes the generators whose last seed, within this block, came from the system."""
    found: WeakValueDictionary[int, random.Random] = WeakValueDictionary()
    seed, setstate = random.Random.seed, random.Random.setstate

    def noting_seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, a, version)
        if a is None:
            found[id(self)] = self
        else:
            found.pop(id(self), None)

    def noting_setstate(self: random.Random, state: Any) -> None:
        setstate(self, state)
        found.pop(id(self), None)

    _replace(seed=noting_seed, setstate=noting_setstate)
    try:
        yield
    finally:
        _replace(seed=seed, setstate=setstate)
    _unseeded.extend(found.values())


def _replace(**methods: object) -> None:
    for name, method in methods.items():
        setattr(random.Random, name, method)


def refresh() -> None:
    """Does its work in an instance's first call."""
    while _unseeded:
        _unseeded.pop().seed()
