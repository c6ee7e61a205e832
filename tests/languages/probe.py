"""Does what the payload's `do` says. probe.js behaves the same."""

import random
import secrets
import time
import uuid
from collections.abc import Callable
from datetime import date, datetime, timezone
from decimal import Decimal
from random import getrandbits
from random import random as imported_random
from typing import Any

from caddis import Message, Output, Reject, Retry, Unavailable, config, http, kv, log, requests, sql

COUNTS = kv.Bucket("counts")
UNSEEDED, SEEDED = random.Random(), random.Random()
SEEDED.seed(7)
BUILT_AT = time.time(), time.monotonic()
# It keeps a second number for its next call.
random.gauss(0, 1)
FIRST_DRAWS: dict[str, Callable[[], object]] = {
    "random": lambda: random.random(),
    "imported": imported_random,
    "bits": lambda: getrandbits(64),
    "range": lambda: random.randrange(2**64),
    "gauss": lambda: random.gauss(0, 1),
    "state": lambda: hash(random.getstate()[1]),
}

MAIN = sql.Database("main")
TIME = datetime(2024, 2, 29, 10, 34, 56, 780_000, timezone.utc)
# Each value, and the type to read it as. None stands for JSON.
VALUES: dict[str, tuple[Any, Any]] = {
    "least": (-(2**63), int),
    "most": (2**63 - 1, int),
    "odd": (2**53 + 1, int),
    "small": (-7, int),
    "unsigned": (2**64 - 1, int),
    "decimal": (Decimal("-12345678901234567890.1234567890"), Decimal),
    "long": (1234567890.1234567, float),
    "real": (0.1, float),
    "infinite": (float("-inf"), float),
    "text": ("é'\"\\{😀}\n", str),
    "no text": ("", str),
    "bytes": (b"\x00\xff\\", bytes),
    "no bytes": (b"", bytes),
    "yes": (True, bool),
    "no": (False, bool),
    "time": (TIME, datetime),
    "microseconds": (datetime(2024, 2, 29, 10, 34, 56, 780_012), datetime),
    "date": (date(1969, 7, 20), date),
    "uuid": (uuid.UUID("0af76519-16cd-43dd-8448-eb211c80319c"), uuid.UUID),
    "object": ({"id": 1800000000000000001, "é": [None]}, None),
    "list": (sql.Json([1.5, "a"]), None),
    "integers": ([-(2**63), None, 7], list[int | None]),
    "texts": (["NULL", "", "a,b", '"{\\} '], list[str]),
    "grid": ([[1.5, float("inf")], [-2.0, 1e300]], list[list[float]]),
    "booleans": ([True, False], list[bool]),
    "blobs": ([b"\x00\xff", b""], list[bytes]),
    "times": ([TIME], list[datetime]),
    "nothing": ([], list[int]),
    "null": (None, int),
}


def round_trip(name: str, going_in: str, coming_out: str) -> list[object]:
    value, kind = VALUES[name]
    [arrived], [row] = MAIN.query(going_in, value), MAIN.query(coming_out)
    read = row.read("v", kind) if kind else row.json("v")
    return [name, arrived["v"], repr(read) == repr(value.value if name == "list" else value)]


def handle(message: Message) -> Output | list[Output] | None:
    if reminder := message.reminder():
        told = [reminder.key, reminder.name, reminder.due.timestamp(), message.text()]
        return Output.json("kept.reminded", [*told, message.state()])
    order = message.json()
    match order["do"]:
        case "none":
            pass
        case "many":
            return [Output("out.many", "a", headers={"Kind": "first"}), Output("out.many", "b")]
        case "retry":
            raise Retry("as asked", code="asked")
        case "reject":
            raise Reject("as asked", code="asked")
        case "unavailable":
            raise Unavailable("as asked", code="asked")
        case "throw":
            raise RuntimeError("the kettle is empty")
        case "count":
            return Output.json("out.count", COUNTS.modify("n", lambda n: (n or 0) + 1))
        case "conflict":
            COUNTS.create("once", "1")
            COUNTS.create("once", "2")
        case "fetch":
            response = http.post(order["url"], json={"q": 1}).raise_for_status()
            return Output("out.fetched", response.text())
        case "speak":
            log.info("logged")
            print("printed")
        case "random":
            drawn = [random.random(), UNSEEDED.random(), secrets.token_hex(), uuid.uuid4().hex]
            assert SEEDED.random() == random.Random(7).random()
            wall, monotonic = time.time() - BUILT_AT[0], time.monotonic() - BUILT_AT[1]
            assert abs(wall - monotonic) < wall / 2, "the clocks disagree on the build's age"
            return Output.json("out.random", [*drawn, wall])
        case "first":
            first = FIRST_DRAWS[order["way"]]()
            random.seed(7)
            assert imported_random() == random.Random(7).random()
            return Output.json("out.first", first)
        case "numbers":
            COUNTS.put_json("numbers", order["kept"])
            ids = [{"id": item["id"]} for item in reversed(order["items"])]
            computed = [order["price"] * 2, str(ids[0]["id"]), ids[0]["id"] / 1e18]
            return Output.json("out.numbers", [COUNTS.get_json("numbers"), ids, computed])
        case "add":
            message.set_state(message.state(0) + order["n"])
            if order["n"] < 0:
                raise Reject("as asked", code="asked")
            return Output("kept.sum", message.state_bytes() or b"")
        case "clear":
            message.clear_state()
        case "timers":
            message.remind(after=0, name="cancelled")
            message.cancel_timer("cancelled")
            message.remind("note", at=datetime.fromtimestamp(1.5, timezone.utc), name="ü %")
            message.schedule(Output("kept.later", "é", headers={"Kind": "late"}), after=1)
        case "round-trip":
            return Output.json("kept.values", [round_trip(*case) for case in order["cases"]])
        case "insert":
            counts: list[object] = []
            try:
                for _ in range(2):
                    counts.append(MAIN.execute("insert into once values ($1)", message.id))
            except sql.UniqueViolation as error:
                counts.append(error.sqlstate)
            MAIN.execute(order["then"])
            return Output.json("kept.inserted", counts)
        case "ask":
            reply = requests.send(order["subject"], json=[1], headers={"Shop": "é"})
            return Output.json("kept.reply", [reply.json(), reply.header("kind")])
        case "echo":
            seen = {
                "subject": message.subject,
                "attempt": message.attempt,
                "header": message.header("x-who"),
                "greeting": config.get("greeting"),
            }
            return Output.json("out.echo", seen)
        case word:
            raise Reject(f"cannot do {word}", code="unknown-word")
    return None
