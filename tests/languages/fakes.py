"""State, timers, SQL and requests as a unit test sees them. fakes.js tests the same."""

import unittest
from collections import deque
from datetime import datetime, timedelta, timezone
from unittest.mock import patch

from caddis import (
    Message,
    Output,
    Position,
    Reject,
    Reminder,
    Result,
    Retry,
    Unavailable,
    each,
    requests,
    sql,
    testing,
)
from caddis._failure import causes
from caddis._host import SqlResult

MAIN = sql.Database("main")


def at(millis: int) -> datetime:
    return datetime(1970, 1, 1, tzinfo=timezone.utc) + timedelta(milliseconds=millis)


def pay(message: Message) -> None:
    balance = message.state(0) + message.json()
    message.set_state(balance)
    message.remind("note", at=at(balance), name="ü\n")
    if balance < 0:
        raise Reject("overdrawn")


class Fakes(unittest.TestCase):
    def setUp(self) -> None:
        self.host = testing.reset()

    def pay(self, key: str | None, cents: int) -> None:
        self.host.deliver(pay, Message("payments", str(cents)), key)

    def test_each_key_has_its_own_value_and_names(self) -> None:
        self.host.give_state("a", 100)
        for key, cents in [("a", 1), ("b", 20), ("a", 3), (None, 7), ("c", 5)]:
            self.pay(key, cents)
        self.host.deliver(lambda message: message.cancel_timer("ü\n"), Message("x"), "c")
        self.assertEqual([self.host.read_state(key) for key in ("a", "", "d")], [104, 7, None])
        left = [(timer.key, timer.due) for timer in self.host.timers]
        self.assertEqual(left, [("", at(7)), ("b", at(20)), ("a", at(104))])
        self.assertEqual(self.host.cancelled, ["ü\n"])

    def test_empty_bytes_are_a_value(self) -> None:
        message = Message("x")
        message.set_state_bytes("")
        self.assertEqual(message.state_bytes(), b"")
        message.clear_state()
        self.assertEqual(message.state("none"), "none")

    def test_a_failure_changes_nothing(self) -> None:
        self.pay("a", 5)
        self.assertRaises(Reject, self.pay, "a", -9)
        self.assertEqual((self.host.state, self.host.timers[0].due), ({"a": b"5"}, at(5)))

    def test_a_reminder_comes_back_under_its_key(self) -> None:
        self.pay("é 100%+", 1500)
        later = self.host.next_reminder()
        assert later
        self.assertEqual(later.reminder(), Reminder("é 100%+", "ü\n", at(1500)))
        self.assertEqual((later.text(), later.state(), self.host.timers), ("note", 1500, []))
        later.subject = "orders"
        self.assertIsNone(later.reminder())

    def test_a_due_time_is_never_rounded_down(self) -> None:
        self.host.now = at(5000)
        message, output = Message("x", position=Position("A", 1, 9_000_000)), Output("later")
        message.schedule(output, after=0.000_001)
        message.schedule(output, after=timedelta(seconds=2))
        message.schedule(output, at=message.stored_at())
        message.schedule(output, at=at(-1))
        self.assertEqual([it.due for it in self.host.timers], [at(0), at(9), at(5001), at(7000)])
        self.assertIsNone(self.host.next_reminder())

    def test_a_time_must_be_plain(self) -> None:
        message = Message("x")
        self.assertRaisesRegex(TypeError, "either", message.remind)
        self.assertRaisesRegex(TypeError, "either", message.remind, at=at(1), after=1)
        self.assertRaisesRegex(ValueError, "time zone", message.remind, at=datetime(2030, 1, 1))

    def test_errors_are_retries_with_a_code(self) -> None:
        def code(key: str, cents: int) -> str:
            with self.assertRaises(Retry) as raised:
                self.pay(key, cents)
            return raised.exception.code

        self.host.state["a"] = b"five"
        self.assertEqual(code("a", 1), "state-invalid")
        self.host.timers_denied = True
        self.assertEqual(code("b", 1), "timers-denied")
        self.host.state_denied = True
        self.assertEqual(code("b", 1), "state-denied")

    def test_a_statement_takes_its_answer_and_a_failure_undoes_it(self) -> None:
        self.host.answer_sql("from prices", [{"at": "1970-01-01 05:30:00.5+05:30", "tags": [1]}])
        self.assertIsNone(MAIN.first("select * from stock"))
        [row] = MAIN.query("select * from prices")
        self.assertEqual((row.read("at", datetime), row.read("tags", list[int])), (at(500), [1]))
        self.assertRaisesRegex(Retry, "`at` as list", row.read, "at", list[int])
        joined = SqlResult(["id", "n", "id"], [[1, 2, 3]], 1)
        with patch.object(self.host, "query", return_value=joined):
            self.assertEqual(MAIN.first("select * from a, b"), {"id": 1, "n": 2})
        row = sql.Row(ids="{1,22}")
        self.assertEqual(row.read("ids", tuple[int, ...]), (1, 22))
        self.assertEqual(row.read("ids", tuple[int, str]), (1, "22"))
        self.assertEqual(row.read("ids", tuple), ("1", "22"))
        self.assertEqual(row.read("ids", set[int]), {1, 22})
        self.assertEqual(row.read("ids", frozenset[str]), {"1", "22"})
        for unfit in (tuple[int], deque, dict):
            self.assertRaisesRegex(Retry, "cannot read column `ids`", row.read, "ids", unfit)

        def insert(message: Message) -> None:
            self.assertEqual(MAIN.execute("insert", message.json(), -timedelta(seconds=1)), 1)
            pay(message)

        self.host.deliver(insert, Message("x", "1.50"))
        self.assertRaises(Reject, self.host.deliver, insert, Message("x", "-9"))
        kept = [it.parameters for it in self.host.statements[2:]]
        self.assertEqual(kept, [[1.5, "-1 days +86399.000000 seconds"]])
        self.assertRaisesRegex(TypeError, "a set cannot", MAIN.execute, "insert", set())

        exact = ["0.12345678901234567891", "1e999"]
        written = Message("x", f"[10.00, -25E-1, {', '.join(exact)}]").json()
        MAIN.execute("update", 1.1 * 1.1, *written)
        self.assertEqual(self.host.statements[-1].parameters, [1.1 * 1.1, 10.0, -2.5, *exact])

    def test_only_bad_data_rejects_the_message(self) -> None:
        for sqlstate, kind in [("23505", sql.UniqueViolation), ("22003", Reject), ("23503", Retry)]:
            self.host.refuse_sql("insert", sqlstate)
            self.assertRaises(kind, MAIN.execute, "insert")
        self.host.sql_unavailable = True
        self.assertRaises(Unavailable, MAIN.execute, "insert")

    def test_a_services_error_is_never_taken_for_an_answer(self) -> None:
        self.host.replies += [requests.Reply("7"), None, requests.Reply.error(503, "busy")]
        self.assertEqual(requests.send("prices", json=[1]).json(), 7)
        self.assertEqual(self.host.asked, [("prices", [], b"[1]")])
        self.assertRaisesRegex(Unavailable, "no answer", requests.send, "prices")
        self.assertRaisesRegex(Unavailable, "503: busy", requests.send, "prices")
        self.host.replies.append(requests.Reply.error(404, "unknown"))
        self.assertRaisesRegex(Retry, "404: unknown", requests.send, "prices")

    def test_a_message_that_fails_in_a_batch_changes_nothing(self) -> None:
        def cancel_and_pay(message: Message) -> None:
            message.cancel_timer(message.text())
            pay(message)

        self.host.give_state("b", 1)
        messages = [Message("payments", cents) for cents in ("5", "-9", "7")]
        results = self.host.deliver_batch(lambda it: each(it, cancel_and_pay), messages, "abc")
        self.assertEqual([type(it) for it in results], [list, Reject, list])
        self.assertEqual(self.host.state, {"a": b"5", "b": b"1", "c": b"7"})
        self.assertEqual([it.key for it in self.host.timers], ["a", "c"])
        self.assertEqual(self.host.cancelled, ["5", "7"])

    def test_only_a_retry_or_an_outage_is_every_messages(self) -> None:
        def add_up(messages: list[Message]) -> list[Result]:
            if sum(message.json() for message in messages) > 9:
                raise Unavailable("too much")
            return [None] * len(messages)

        def kinds(*payloads: str) -> list[type]:
            messages = [Message("a", payload) for payload in payloads]
            return [type(it) for it in self.host.deliver_batch(add_up, messages)]

        self.assertEqual(kinds("5", "5"), [Unavailable, Unavailable])
        self.assertEqual(kinds("1", "?", "null", "2"), [list, Reject, TypeError, list])
        [short] = self.host.deliver_batch(lambda _: [], [Message("a")])
        self.assertIn("one result for each message", str(short))

    def test_the_sdks_retry_about_one_message_halves_the_batch(self) -> None:
        def read_all(messages: list[Message]) -> list[Result]:
            return [Output.json("a", it.state() or {1j}) for it in messages]

        self.host.state.update(a=b"1", b=b"?", c=b"3")
        results = self.host.deliver_batch(read_all, [Message("a") for _ in "abcd"], "abcd")
        codes = [getattr(it, "code", None) for it in results]
        self.assertEqual(codes, [None, "state-invalid", None, "json-encode"])

    def test_each_copies_outputs_before_the_next_call(self) -> None:
        output, outputs = Output("a"), list[Output]()

        def refill(text: str) -> Output:
            output.payload, output.headers[:] = text.encode(), [("N", text)]
            return output

        def relist(text: str) -> list[Output]:
            outputs[:] = [refill(text)] if text else []
            return outputs

        one, two = (Output("a", text, headers={"N": text}) for text in "12")
        self.assertEqual(each("12", refill), [one, two])
        self.assertEqual(each(["", "1", "2"], relist), [[], [one], [two]])

    def test_a_chain_of_causes_ends_whatever_its_errors_define(self) -> None:
        class Odd(Exception):
            def __len__(self) -> int:
                return 0

            def __eq__(self, other: object) -> bool:
                return isinstance(other, Odd)

        outer, first, second = ValueError(), Odd(), Odd()
        outer.__cause__, first.__cause__, second.__cause__ = first, second, first
        self.assertEqual([*map(id, causes(outer))], [*map(id, (outer, first, second))])

    def test_a_batch_with_a_failure_commits_only_the_others_statements(self) -> None:
        def insert(message: Message) -> None:
            MAIN.execute("insert", message.text())
            message.json()

        messages = [Message("a", payload) for payload in ("1", "?", "3")]
        self.host.deliver_batch(lambda it: each(it, insert), messages)
        self.assertEqual([it.parameters for it in self.host.statements], [["1"], ["3"]])


unittest.main()
