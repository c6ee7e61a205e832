"""Seeds again, in each instance, the generators that were made without a seed in the build.

The compiler does so only for the one behind `random`'s own functions, and in every instance.
That takes as long as a small call, so here it waits until a number is drawn.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

unseeded: list[random.Random] = []


class _Shared:
    """Stands before each way to the state of `random`'s own generator, until one is taken.

    Its bound methods stand in for built-ins, since neither binds again as a class attribute.
    """

    NAMES = ("random", "getrandbits", "getstate", "setstate", "seed")

    def __init__(self) -> None:
        self.generator = vars(random)["_inst"]
        self.real = {name: getattr(self.generator, name) for name in self.NAMES}
        self.is_stale = False
        self.install({name: getattr(self, name) for name in self.NAMES})

    def install(self, methods: dict[str, Any]) -> None:
        for name, method in methods.items():
            setattr(self.generator, name, method)
            setattr(random, name, method)

    def fresh(self, name: str) -> Any:
        if self.is_stale:
            self.is_stale = False
            self.real["seed"]()
            self.install(self.real)
        return self.real[name]

    def random(self) -> Any:
        return self.fresh("random")()

    def getrandbits(self, k: int) -> Any:
        return self.fresh("getrandbits")(k)

    def getstate(self) -> Any:
        return self.fresh("getstate")()

    def setstate(self, state: Any) -> None:
        self.fresh("setstate")(state)

    def seed(self, a: Any = None, version: int = 2) -> None:
        if a is not None or not self.is_stale:
            self.fresh("seed")(a, version)


@contextmanager
def watch() -> Iterator[None]:
    """Notes the generators whose last seed, within this block, came from the system."""
    shared = _Shared()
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
    unseeded.extend(found.values())
    # This also drops the number that `gauss` keeps for its next call.
    shared.real["seed"](0)
    shared.is_stale = True


def _replace(**methods: object) -> None:
    for name, method in methods.items():
        setattr(random.Random, name, method)


def refresh() -> None:
    """Does its work in an instance's first call."""
    while unseeded:
        unseeded.pop().seed()
