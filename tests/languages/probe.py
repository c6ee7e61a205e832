"""Does what the payload's `do` says. probe.js behaves the same."""

import random
import secrets
import time
import uuid
from collections.abc import Callable
from datetime import datetime, timezone
from random import getrandbits
from random import random as imported_random

from caddis import Message, Output, Reject, Retry, Unavailable, config, http, kv, log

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
