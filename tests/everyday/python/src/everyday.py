"""Code that reads files or imports late. It must give the same natively and in a component."""

import importlib
import importlib.metadata
import importlib.resources
import json
import os
import pkgutil
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo, available_timezones

import attrs
import jinja2
import jwt
import pydantic
import yaml
from dateutil import parser, tz
from google.protobuf import json_format, struct_pb2

# A component lacks it, and the build must go on.
with suppress(ImportError):
    import lzma  # noqa: F401

ASSETS = Path(__file__).parent / "assets"


@attrs.define
class Point:
    x: int = attrs.field(converter=int)


class Order(pydantic.BaseModel):
    id: int
    at: datetime


def inner_import():
    from fractions import Fraction

    return str(Fraction(2, 4))


def protobuf():
    sent = json_format.ParseDict({"a": [1.5]}, struct_pb2.Struct()).SerializeToString()
    return json_format.MessageToDict(struct_pb2.Struct.FromString(sent))


def template():
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(ASSETS), autoescape=True)
    return environment.get_template("letter.txt").render(name="<Ada>")


def token():
    return jwt.decode(jwt.encode({"sub": "a"}, "k" * 32), "k" * 32, algorithms=["HS256"])


def relative_path():
    with open("src/assets/letter.txt", encoding="utf-8") as file:
        return file.readlines()


CASES = {
    "zone": lambda: datetime(2030, 7, 1, tzinfo=ZoneInfo("Europe/Berlin")).isoformat(),
    "zones": lambda: "Asia/Tokyo" in available_timezones(),
    "cp1251": lambda: b"\xc4\xe0".decode("cp1251"),
    "shift_jis": lambda: "日本".encode("shift_jis").hex(),
    "inner import": inner_import,
    "import by name": lambda: importlib.import_module("email.utils").parseaddr("A <a@b>"),
    "path": lambda: (ASSETS / "letter.txt").read_text("utf-8"),
    "relative path": relative_path,
    "missing": lambda: [(ASSETS / "absent").exists(), ASSETS.is_dir()],
    "glob": lambda: [[it.name, it.stat().st_size] for it in ASSETS.parent.glob("**/*.txt")],
    "walk": lambda: [names for _, _, names in os.walk(ASSETS)],
    "resources": lambda: importlib.resources.files("assets").joinpath("letter.txt").is_file(),
    "package data": lambda: pkgutil.get_data("tzdata", "zoneinfo/UTC")[:4].decode(),
    "metadata": lambda: importlib.metadata.version("attrs"),
    "attrs": lambda: attrs.asdict(Point("1")),
    "pydantic": lambda: Order.parse_obj({"id": "7", "at": "2030-01-01T00:00:00Z"}).json(),
    "dateutil": lambda: str(parser.parse("1 July 2030 12:00Z").astimezone(tz.gettz("Asia/Tokyo"))),
    "yaml": lambda: yaml.safe_load("a: [1, é]"),
    "jinja2": template,
    "jwt": token,
    "protobuf": protobuf,
}

if __name__ == "__main__":
    print(json.dumps({name: case() for name, case in CASES.items()}))
