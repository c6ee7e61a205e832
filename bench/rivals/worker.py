"""The benchmark's transform as a FastStream worker.

FastStream pulls a batch, and acks each of its messages once the handler has had every output
confirmed. With the argument `raw`, outputs go round FastStream, on its nats-py connection.
"""

import asyncio
import gc
import os
import sys
from typing import Any

import msgspec
import uvloop
from faststream import AckPolicy, FastStream, StreamMessage
from faststream.nats import JStream, NatsBroker, PullSub
from nats.aio.msg import Msg

IS_RAW = sys.argv[1:] == ["raw"]
BATCH = 2000 if IS_RAW else 250
OUTPUT_SUBJECT = "out.priced"


class Item(msgspec.Struct, gc=False):
    quantity: int
    unit_cents: int


class Order(msgspec.Struct, gc=False):
    id: str
    items: list[Item]


class Confirmation(msgspec.Struct, gc=False):
    seq: int


read_order = msgspec.json.Decoder(Order).decode
read_confirmation = msgspec.json.Decoder(Confirmation).decode
# Logging, validation and dependency injection would each cost time for every message.
broker = NatsBroker(os.environ["NATS_URL"], logger=None, apply_types=False, serializer=None)
app = FastStream(broker, logger=None)


def price(message: Msg) -> tuple[bytes, dict[str, str]]:
    order = read_order(message.data)
    total = sum([item.quantity * item.unit_cents for item in order.items])
    # The input's sequence and time make the output's id.
    tokens = message.reply.split(".")
    headers = {"Nats-Msg-Id": f"p.{tokens[5]}.{tokens[7]}"}
    return msgspec.json.encode({"id": order.id, "total_cents": total}), headers


async def handle(messages: list[Msg]) -> None:
    publishes = [
        broker.publish(
            payload, OUTPUT_SUBJECT, headers=headers, stream="OUT", correlation_id="-", timeout=30
        )
        for payload, headers in map(price, messages)
    ]
    await asyncio.gather(*publishes)


async def handle_raw(messages: list[Msg]) -> None:
    """One inbox serves the batch, so that no output needs a task, a future or a timer."""
    connection, unconfirmed, confirmed = broker.connection, len(messages), asyncio.Event()

    async def confirm(answer: Msg) -> None:
        nonlocal unconfirmed
        unconfirmed -= read_confirmation(answer.data).seq > 0
        if unconfirmed == 0:
            confirmed.set()

    inbox = connection.new_inbox()
    await connection.subscribe(inbox, cb=confirm, max_msgs=len(messages))
    for payload, headers in map(price, messages):
        await connection.publish(OUTPUT_SUBJECT, payload, inbox, headers)
    await confirmed.wait()


async def leave_undecoded(batch: StreamMessage[Any]) -> Any:
    return batch.raw_message


broker.subscriber(
    "in.>",
    stream=JStream("IN", declare=False),
    durable="p",
    pull_sub=PullSub(BATCH, timeout=0.05, batch=True),
    decoder=leave_undecoded,
    ack_policy=AckPolicy.NACK_ON_ERROR,
    no_reply=True,
)(handle_raw if IS_RAW else handle)


@app.after_startup
async def announce() -> None:
    gc.freeze()
    gc.set_threshold(50_000)
    print("ready", flush=True)


uvloop.run(app.run())
