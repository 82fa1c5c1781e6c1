"""Fifty schemas, each with a value that it must allow. The first are as Pydantic writes them."""

import datetime
import decimal
import enum
import json
import uuid
from typing import Annotated, Any, Literal

import jsonschema
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter


class Colour(enum.Enum):
    red = "red"
    green = "grün"
    quoted = 'a "b"\n'


class Address(BaseModel):
    street: str = Field(min_length=1, max_length=30, description="With its number")
    postcode: str = Field(pattern=r"^\d{5}(-\d{4})?$")
    floor: int | None = None


class Person(BaseModel):
    model_config = ConfigDict(extra="forbid")
    name: str
    age: int = Field(ge=0, le=130)
    homes: list[Address] = Field(max_length=2)
    colour: Colour = Colour.red


class Tree(BaseModel):
    value: float
    children: list["Tree"] = Field(default=[], max_length=2)


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = Field(gt=0, lt=10)


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool


class Owner(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


class Event(BaseModel):
    id: uuid.UUID
    day: datetime.date
    at: datetime.datetime
    lasts: datetime.timedelta


class Sum(BaseModel):
    left: "Sum | Product | int"
    plus: bool


class Product(BaseModel):
    left: "Sum | Product | int"
    times: bool


def of(annotation):
    return TypeAdapter(annotation).json_schema()


def strict(**properties):
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def typed(name, **keywords):
    return {"type": name, **keywords}


def nested_sum(depth):
    return {"left": nested_sum(depth - 1), ["plus", "times"][depth % 2]: True} if depth else 1


INTEGER, STRING, BOOLEAN = typed("integer"), typed("string"), typed("boolean")
ID = "123e4567-e89b-42d3-a456-426614174000"
HOME = {"street": "Große Straße 1", "postcode": "12345-6789", "floor": None}
STEP = strict(explanation=STRING, output=STRING)
LINK = strict(value=INTEGER, next={"anyOf": [{"$ref": "#/$defs/a~1b"}, typed("null")]})

CASES = [
    (of(Person), {"name": "Zoë 😀 \\ \x01", "age": 130, "homes": [HOME], "colour": "grün"}),
    (of(Address), {"street": "x" * 30, "postcode": "00000"}),
    (of(Tree), {"value": -1.5e-7, "children": [{"value": 0}, {"value": 2, "children": []}]}),
    (of(Owner), {"pet": {"kind": "dog", "good": True}}),
    (of(Event), {"id": ID, "day": "2024-02-29", "at": "1999-12-31T23:59:59Z", "lasts": "P1DT2H"}),
    (of(Sum), nested_sum(4)),
    (of(Colour), 'a "b"\n'),
    (of(dict[str, int]), {"a": 1, "é": -2}),
    (of(dict[Colour, bool]), {"grün": True, "red": False}),
    (of(dict[Annotated[str, Field(pattern="^x[0-9]$")], float]), {"x1": 1.5}),
    (of(tuple[int, str, bool]), [1, "", False]),
    (of(list[list[int]]), [[], [1, 2], [3]]),
    (of(decimal.Decimal), "-12.50"),
    (of(int | str | None), None),
    (of(Literal[1, "1", True, None]), True),
    (of(Any), [{"a": [1.25, None, "b"]}]),
    (strict(steps=typed("array", items=STEP), answer=STRING), {"steps": [], "answer": "2"}),
    (strict(unit=typed(["string", "null"], enum=["F", "C", None])), {"unit": None}),
    (strict(parts=typed("array", items={"$ref": "#"}, maxItems=1)), {"parts": [{"parts": []}]}),
    ({"$defs": {"a/b": LINK}, "$ref": "#/$defs/a~1b"}, {"value": 1, "next": None}),
    (typed("object"), {"a": {"b": []}, "": 0}),
    (typed("object", properties=dict.fromkeys("abcd", BOOLEAN)), {"b": True, "d": False}),
    (typed("object", properties={"a": INTEGER}, additionalProperties=BOOLEAN), {"ab": True}),
    (typed("object", required=["x", 'y"']), {"x": 1, 'y"': [2]}),
    (
        {"properties": dict.fromkeys("abcd", INTEGER), "minProperties": 2, "maxProperties": 3},
        {"a": 1, "c": 2, "d": 3},
    ),
    (typed("object", additionalProperties=INTEGER, minProperties=1, maxProperties=2), {"k": 0}),
    (
        typed("object", patternProperties={"^a": typed("integer", minimum=5), "z$": INTEGER}),
        {"az": 5, "z": 1},
    ),
    (typed("object", properties={"no": False, "yes": True}), {"yes": 1}),
    (typed("array", items=BOOLEAN, minItems=3, maxItems=5), [True] * 5),
    (typed("array", prefixItems=[INTEGER, STRING], items=BOOLEAN, minItems=4), [1, "", True, True]),
    (typed("array", prefixItems=[INTEGER, INTEGER], items=False), [7]),
    (of(set[Colour]), ["grün", "red"]),
    (typed("string", minLength=3, maxLength=4), "😀é\n漢"),
    (typed("string", minLength=12), "a dozen or so"),
    (typed("string", pattern="a+[0-9]"), "x aa1 y"),
    (typed("string", pattern=r"^[^\W\d]\w*$", minLength=2, maxLength=6), "_a1"),
    (typed("string", pattern=r'^(["\\\t]|[α-ω]{2}|\S\s)+$'), '"\\\tαω! '),
    (typed("string", pattern=r"^(?=.*\d)(?!.*x)[a-z0-9]{4,6}$"), "ab1c"),
    (strict(a=typed("string", format="email")), {"a": "a.b+c@mail.example.org"}),
    (
        typed("array", prefixItems=[{"format": "ipv4"}, {"format": "ipv6"}], items=False),
        ["1.2.3.4"],
    ),
    (typed("integer", minimum=-17, exclusiveMaximum=1204), 1203),
    (typed("integer", multipleOf=7, minimum=100), 7007),
    (typed("number", exclusiveMinimum=0, maximum=1), 0.001),
    (typed("number", minimum=-2.75, exclusiveMaximum=-0.1), -2.75),
    (typed("number", multipleOf=0.25, minimum=-3, maximum=3), -1.75),
    ({"enum": [{"a": [1, None]}, [], "s", 2.5, 9], "maximum": 3}, {"a": [1, None]}),
    ({"const": {"k": {"z": "é", "a": 1}}}, {"k": {"z": "é", "a": 1}}),
    (
        {"allOf": [{"properties": {"a": INTEGER}}, {"properties": {"a": {"maximum": -5}}}]}
        | {"required": ["a"], "type": "object"},
        {"a": -5},
    ),
    (
        {"properties": {"a": INTEGER, "b": STRING}, "anyOf": [{"required": [k]} for k in "ab"]},
        {"b": ""},
    ),
    ({"oneOf": [typed("string", maxLength=2), typed("array", items=INTEGER), {"const": 4}]}, 4),
]
SCHEMAS = [schema for schema, _ in CASES]


def validate(schema, text):
    checker = jsonschema.Draft202012Validator
    checker(schema, format_checker=checker.FORMAT_CHECKER).validate(json.loads(text))
