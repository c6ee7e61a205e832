"""Does what the payload's `do` says. The other probes behave the same."""

import json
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

from caddis import (
    Message,
    Output,
    Reject,
    Result,
    Retry,
    config,
    each,
    http,
    kv,
    log,
    requests,
    sql,
)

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


def read_number(text: str) -> object:
    return json.loads(text)  # fails: foreign


def handle_batch(messages: list[Message]) -> list[Result]:
    words = [message.json()["do"] for message in messages]
    if "share" in words:
        raise Retry("for all", code="asked")  # fails: share
    if "spoil" in words:
        raise RuntimeError("the batch is spoilt")  # fails: spoil
    if "overfill" in words:
        messages[words.index("overfill")].set_state(10_000)  # fails: overfill

    def with_size(message: Message) -> list[Output]:
        if message.json()["do"] == "list":
            raise ValueError("only listed")  # fails: list
        outputs = handle(message) or []
        size = Output("out.size", str(len(messages)))
        return [outputs, size] if isinstance(outputs, Output) else [*outputs, size]

    results: list[Result] = [*each(messages, with_size)]
    if "refuse" in words:
        results[words.index("refuse")] = Reject("never raised")  # fails: refuse
    return results


def handle(message: Message) -> Output | list[Output] | None:
    if reminder := message.reminder():
        told = [reminder.key, reminder.name, reminder.due.timestamp(), message.text()]
        return Output.json("kept.reminded", [*told, message.state()])
    order = message.json()  # fails: json
    match order["do"]:
        case "none":
            pass
        case "many":
            return [Output("out.many", "a", headers={"Kind": "first"}), Output("out.many", "b")]
        case "retry":
            raise Retry("as asked", code="asked")  # fails: retry
        case "reject":
            try:
                raise Reject("as asked", code="asked")  # fails: reject
            except Reject as error:
                raise RuntimeError("wrapped") from error
        case "long":
            raise Reject("so long " * 999)  # fails: long
        case "plain":
            raise RuntimeError("the kettle is empty")  # fails: plain
        case "foreign":
            read_number("x")
        case "crash":
            return Output.json("out.never", order["items"][7])  # fails: crash
        case "later":
            raise RuntimeError("it failed later")  # fails: later
        case "count":
            return Output.json("out.count", COUNTS.modify("n", lambda n: (n or 0) + 1))
        case "conflict":
            COUNTS.put("once", "1")
            COUNTS.create("once", "2")  # fails: conflict
        case "modify":
            COUNTS.modify("no key", str)  # fails: modify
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
        case "fields":
            position, stored_at = message.position, message.stored_at()
            assert position and stored_at
            is_recent = abs(time.time() - stored_at.timestamp()) < 600
            fields = [len(message.id), position.stream_name, position.sequence, is_recent]
            fields += [message.reply_to, message.attempt, message.replays, message.headers]
            once = Output("out.é", dedupe_id="once")
            return [Output.json("out.fields", fields, headers=message.headers), once, once]
        case "add":
            before = message.state(0)  # fails: state
            message.set_state(before + order["n"])  # fails: set-state
            if order["n"] < 0:
                raise Reject("as asked", code="asked")  # fails: negative
            return Output("kept.sum", message.state_bytes() or b"")
        case "clear":
            message.clear_state()
        case "timers":
            message.remind(after=0, name="cancelled")  # fails: timers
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
            MAIN.execute(order["then"])  # fails: sql
            return Output.json("kept.inserted", counts)
        case "ask":
            reply = requests.send(order["subject"], json=[1], headers={"Shop": "é"})  # fails: ask
            return Output.json("kept.reply", [reply.json(), reply.header("kind")])
        case "echo":
            seen = [message.subject, message.header("x-who"), config.get("greeting")]
            return Output.json("out.echo", seen)
        case word:
            raise Reject(f"cannot do {word}", code="unknown-word")
    return None
