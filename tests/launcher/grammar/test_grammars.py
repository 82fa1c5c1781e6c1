"""Masks against `jsonschema` and `re`, without a model: what they let through and what not."""

import itertools
import json
import random
import re
from decimal import Decimal

import pytest

from tests.harness import MINIATURES, driver, execute
from tests.launcher.grammar.schemas import (
    CASES,
    INTEGER,
    SCHEMAS,
    Sum,
    nested_sum,
    of,
    typed,
    validate,
)


def ask(lines, memory=64 << 20):
    tokenizer = MINIATURES / "llama" / "tokenizer.json"
    text = "".join(json.dumps(line) + "\n" for line in lines)
    output = execute(driver("grammar"), tokenizer, "<|end|>", memory, stdin=text).stdout
    answers = [json.loads(line) for line in output.splitlines()]
    assert len(answers) == len(lines)
    return answers


def spellings(value):
    styles = [{}, {"indent": "\t"}, {"separators": (",", ":")}]
    return [json.dumps(value, ensure_ascii=False, **style) for style in styles]


def test_valid_values_pass():
    answers = ask([{"schema": schema, "texts": spellings(value)} for schema, value in CASES])
    for (schema, value), answer in zip(CASES, answers, strict=True):
        validate(schema, json.dumps(value))
        shallow = "\t" * 9 not in spellings(value)[1]
        assert answer["accepted"] == [True, shallow, True], (schema, answer.get("error"))


def test_random_walks_are_valid_and_never_stuck():
    answers = ask([{"schema": schema, "walks": 40} for schema in SCHEMAS])
    for schema, answer in zip(SCHEMAS, answers, strict=True):
        assert False not in answer["walks"], schema
        ended = [text for text in answer["walks"] if text]
        assert ended, schema
        for text in ended:
            validate(schema, text)


def random_schema(generator, depth):
    """Keywords thrown together, whether or not they make sense side by side."""
    pick, count = generator.choice, generator.randint
    if depth == 0:
        return pick([True, False, INTEGER, typed("null"), {"maxLength": 1}, {"enum": [1, "a"]}])

    def inner():
        return random_schema(generator, count(0, depth - 1))

    def part():
        return pick([inner(), inner(), {"$ref": "#"}])

    literals = [0, 1.0, -2.5, 4, "", "a", "ab", True, None, [], [1, "a"], {}, {"a": 1}]
    types = ["null", "boolean", "integer", "number", "string", "array", "object"]
    patterns = ["^a", "b$", "^[^a]*$", r"^\D\S?$", r"\W"]
    makers = {
        "type": lambda: generator.sample(types, count(1, 4)),
        "enum": lambda: generator.sample(literals, count(2, 9)),
        "multipleOf": lambda: pick([0.5, 2, 3]),
        "pattern": lambda: pick(patterns),
        "uniqueItems": lambda: True,
        "prefixItems": lambda: [part() for _ in range(count(1, 2))],
        "properties": lambda: {name: part() for name in generator.sample("abc", count(1, 3))},
        "patternProperties": lambda: {pick(patterns): part() for _ in range(2)},
        "required": lambda: generator.sample("abc", count(1, 2)),
        "propertyNames": lambda: pick([{"maxLength": 1}, {"enum": ["a", "d"]}, {"pattern": "^a"}]),
        **dict.fromkeys(["items", "additionalProperties"], part),
        **dict.fromkeys(["anyOf", "allOf", "oneOf"], lambda: [inner(), inner()]),
    }
    for bound in ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]:
        makers[bound] = lambda: count(-8, 8) / 2
    for bound in itertools.product(["min", "max"], ["Length", "Items", "Properties"]):
        makers["".join(bound)] = lambda: count(0, 3)
    return {name: makers[name]() for name in generator.sample(list(makers), count(1, 7))}


def test_random_schemas_give_only_valid_values():
    generator = random.Random(2)
    schemas = [random_schema(generator, 3) for _ in range(400)]
    answers = ask([{"schema": schema, "walks": 6} for schema in schemas])
    assert sum("error" not in answer for answer in answers) > len(schemas) / 3
    for schema, answer in zip(schemas, answers, strict=True):
        assert False not in answer["walks"], schema
        for text in filter(None, answer["walks"]):
            validate(schema, text)


def test_forgetting_changes_nothing():
    lines = [{"schema": schema, "walks": 2} for schema in SCHEMAS[:10]]
    assert [a["walks"] for a in ask(lines, memory=0)] == [a["walks"] for a in ask(lines)]


def test_ambiguous_recursion_takes_no_exponential_time():
    text = json.dumps(nested_sum(200))
    [answer] = ask([{"schema": of(Sum), "texts": [text, text[:-1]]}])
    assert answer["accepted"] == [True, False]


def test_strings_are_counted_in_characters_however_they_are_spelled():
    good = [r'"\ud83d\ude00\u00e9"', r'"\/\\"', '"ab"', r'"\uD7FF\uE000"', '"\U0010ffff\x7f"']
    bad = [r'"\ud83d\ude00"', r'"\ud83dab"', r'"\ude00a"', '"abc"', '"a\n"', r'"\xa"', '"ab" ']
    [answer] = ask([{"schema": typed("string", minLength=2, maxLength=2), "texts": good + bad}])
    assert answer["accepted"] == [True] * len(good) + [False] * len(bad)


def test_white_space_is_bounded():
    texts = ["[\n" + " " * 32 + "]", "[\n" + " " * 33 + "]", "[  ]", "[\n\n]", " []", "[]\n"]
    [answer] = ask([{"schema": typed("array"), "texts": texts}])
    assert answer["accepted"] == [True] + [False] * 5


def test_ranges_are_exact():
    bounds = ["-100", "-10.5", "-1", "-0.05", "0", "0.05", "0.5", "1", "9.99", "10", "100"]
    texts = sorted({*bounds, *(str(Decimal(b) + Decimal(d)) for b in bounds for d in bounds)})
    texts = [text for text in texts if not re.fullmatch(r"-0(\.0*)?", text)]
    relations = {
        "minimum": lambda x, b: x >= b,
        "maximum": lambda x, b: x <= b,
        "exclusiveMinimum": lambda x, b: x > b,
        "exclusiveMaximum": lambda x, b: x < b,
        "multipleOf": lambda x, b: x % b == 0,
    }
    cases = [(k, b) for k in relations for b in bounds if k != "multipleOf" or float(b) > 0]
    answers = ask([{"schema": {k: json.loads(b)}, "texts": texts} for k, b in cases])
    for (keyword, bound), answer in zip(cases, answers, strict=True):
        expected = [relations[keyword](Decimal(text), Decimal(bound)) for text in texts]
        assert answer["accepted"] == expected, (keyword, bound)


def random_regex(generator, depth):
    if depth == 0:
        return generator.choice(["a", "b", "é", ".", "[^a]", "[a-b1]", r"\d", r"[\s\S]", ""])
    one, other = (random_regex(generator, depth - 1) for _ in range(2))
    repeat = generator.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "*?"])
    forms = [one + other, f"({one}|{other})", f"(?:{one}){repeat}", f"(^{one}|{other}$)"]
    return generator.choices(forms, [4, 2, 3, 1])[0]


def test_regular_expressions_agree_with_python():
    generator = random.Random(1)
    regexes = [random_regex(generator, 3) for _ in range(100)]
    texts = ["".join(t) for n in range(1, 5) for t in itertools.product("abé1", repeat=n)]
    quoted = [f'"{text}"' for text in texts]
    whole = ask([{"regex": regex, "texts": texts} for regex in regexes])
    within = ask([{"schema": {"pattern": regex}, "texts": quoted} for regex in regexes])
    for regex, one, other in zip(regexes, whole, within, strict=True):
        for match, answer in [(re.fullmatch, one), (re.search, other)]:
            accepted = answer["accepted"] or [False] * len(texts)
            assert accepted == [bool(match(regex, text)) for text in texts], (regex, match)


REFUSED = [
    ({"properties": {"a": {"not": {}}}}, "at #/properties/a: the keyword `not` cannot be"),
    ({"if": {}, "then": {}}, "`if` cannot be enforced"),
    ({"items": INTEGER, "uniqueItems": True}, "`uniqueItems` cannot be enforced"),
    ({"maxLenght": 1}, "did you mean `maxLength`?"),
    ({"minLength": -1}, "`minLength` must be a whole number"),
    ({"type": "text"}, "`type` must be null, boolean"),
    ({"items": 3}, "`items` must be a schema"),
    ({"anyOf": [3]}, "at #/anyOf/0: a schema must be an object"),
    ({"format": "colour"}, '"colour" cannot be enforced'),
    ({"oneOf": [INTEGER, typed("number")]}, "might match both branch 0 and branch 1"),
    ({"minProperties": 2}, "`minProperties` cannot be enforced"),
    ({"$ref": "other.json"}, "only pointers into the same schema"),
    ({"$ref": "#/$defs/a"}, "which the schema does not have"),
    ({"items": {"$id": "inner", "$defs": {}}}, "its own `$id` and definitions"),
    ({"$ref": "#"}, "lead in a circle"),
    ({"pattern": r"(a)\1"}, r"has \1, which cannot"),
    ({"pattern": "a(?=b)"}, "a lookahead"),
    ({"pattern": "(?i)a"}, "flags"),
    ({"pattern": "(a"}, "a ( without its )"),
    ({"pattern": "[b-a]"}, "runs backwards"),
    ({"pattern": "^(a|b)*a(a|b){30}$"}, "more than the limit of 4 million steps"),
    ({"pattern": "((a{1000}){1000}){1000}"}, "more than the limit"),
    (False, "no answer can satisfy it"),
    (typed("integer", minimum=1.2, maximum=1.8), "no answer"),
    (typed("array", minItems=2, maxItems=1), "no answer"),
    (typed("array", minItems=1, items={"$ref": "#"}), "no answer"),
    (typed("string", pattern="^a$", minLength=2), "no answer"),
    (typed("object", required=["a"], additionalProperties=False), "no answer"),
]


@pytest.fixture(scope="module")
def refusals():
    return ask([{"schema": schema} for schema, _ in REFUSED])


@pytest.mark.parametrize("index", range(len(REFUSED)))
def test_what_cannot_be_enforced_is_refused(refusals, index):
    assert REFUSED[index][1] in refusals[index].get("error", "")
