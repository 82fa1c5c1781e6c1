"""Renders a case with our engine, and with jinja2 set up as transformers sets it up."""

import json
from datetime import datetime
from functools import cache

import jinja2.ext
import jinja2.sandbox

from tests.harness import driver, execute

NOW = 1_751_371_200


def render_all(cases):
    lines = "".join(json.dumps({"messages": [], "now": NOW, **case}) + "\n" for case in cases)
    output = execute(driver("chat_template"), stdin=lines).stdout
    return [json.loads(line) for line in output.splitlines()]


def render(source=None, **case):
    return render_all([case if source is None else {"override": source, **case}])[0]


class Generation(jinja2.ext.Extension):
    tags = {"generation"}

    def parse(self, parser):
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(["name:endgeneration"], True))


def refuse(message):
    raise jinja2.TemplateError(message)


def dump(value, ensure_ascii=False, indent=None, separators=None, sort_keys=False):
    layout = {"indent": indent, "separators": separators, "sort_keys": sort_keys}
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


@cache
def compiled(source):
    sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, jinja2.ext.loopcontrols]
    )
    sandbox.filters["tojson"] = dump
    sandbox.globals.update(
        raise_exception=refuse, strftime_now=datetime.fromtimestamp(NOW).strftime
    )
    return sandbox.from_string(source)


def reference(override, variables=None, **fields):
    defaults = {"messages": [], "tools": None, "documents": None, "add_generation_prompt": False}
    return compiled(override).render({**defaults, **fields, **(variables or {})})
