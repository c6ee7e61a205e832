import unittest

from caddis import Message, Reject, testing
from handler import handle


class HandlerTest(unittest.TestCase):
    def setUp(self):
        self.host = testing.reset()

    def test_greets_by_name(self):
        output = handle(Message("names.new", '{"name": "Ada"}'))
        self.assertEqual(output.subject, "greetings.new")
        self.assertIn(b", Ada", output.payload)

    def test_takes_the_greeting_from_config(self):
        self.host.config["greeting"] = "Ahoy"
        output = handle(Message("names.new", '{"name": "Ada"}'))
        self.assertEqual(output.payload, b'{"greeting":"Ahoy, Ada"}')

    def test_rejects_a_message_without_a_name(self):
        for payload in ["{}", '{"name": ""}', '{"name": 7}', "null"]:
            with self.subTest(payload):
                with self.assertRaises(Reject) as caught:
                    handle(Message("names.new", payload))
                self.assertEqual(caught.exception.code, "no-name")
