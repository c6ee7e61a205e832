"""The {{name}} handler."""

from caddis import Message, Output, Reject, config


def handle(message: Message) -> Output:
    person = message.json()
    name = person.get("name") if isinstance(person, dict) else None
    if not isinstance(name, str) or not name:
        raise Reject("the message has no name", code="no-name")
    greeting = config.get("greeting", "Hello")
    return Output.json("greetings.new", {"greeting": f"{greeting}, {name}"})
