from everyday import CASES

from caddis import Output


# With no `handle` beside it, this gets batches of one.
def handle_batch(messages):
    return [Output.json("greetings.all", {name: case() for name, case in CASES.items()})]
