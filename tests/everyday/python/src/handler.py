from everyday import CASES

from caddis import Output


def handle(message):
    return Output.json("greetings.all", {name: case() for name, case in CASES.items()})
