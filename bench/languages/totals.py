"""The benchmark's handler: the work of bench/guest, in Python."""

from caddis import Message, Output


def handle(message: Message) -> Output | None:
    order = message.json()
    total = sum(item["quantity"] * item["unit_cents"] for item in order["items"])
    priced = {"id": order["id"], "total_cents": total}
    return Output.json("out.priced", priced) if message.subject.endswith("transform") else None
