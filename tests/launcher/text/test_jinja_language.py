"""The template language, construct by construct, against jinja2."""

import random

import pytest

from tests.launcher.text.templating import reference, render, render_all

VARIABLES = {
    "s": " Héllo, wörld 世界🙂 \u3000",
    "odd": "a'b\"c\\d\n\t\x00\x7f\xa0\u200b\U000e0001é<&>",
    "xs": [3, 1, 2],
    "words": ["b", "A", "a", "C"],
    "d": {"b": 1, "A": [True, None, 2.5], "items": "mine", "c": {}},
    "big": {f"key{i}": i for i in range(40)},
    "people": [
        {"name": "Bo", "age": 30, "pet": {"kind": "cat"}},
        {"name": "al", "age": 25, "pet": {"kind": "dog"}, "admin": True},
        {"name": "Cy", "age": 30, "pet": {}},
    ],
    "tree": [{"n": 1, "kids": [{"n": 2, "kids": [{"n": 3}]}]}, {"n": 4}],
    "floats": [0.1, 1e15, 1e16, 1.5e-4, 1e-5, -0.0, 5e-324, 1.7976931348623157e308, 1 / 3],
}

# Each line is printed as {{ [line] }}, so that the types show.
EXPRESSIONS = r"""
1 + 2 * 3, 7 // 2, -7 // 2, -7 % 3, 7 % -3, 7 / 2, 4 / 2, 2 ** 10, 2 ** -1, 2 ** 3 ** 2, -2 ** 2
7.5 // 2, -7.5 % 2, 1 + true, -0.0, +3, - -1, 1_000, 0x1f, 0o17, 0b11, 1e3, 1.5E-2, floats
'a' ~ 1 ~ none ~ missing, 'ab' * 2, 2 * [1], 'a' * -1, xs + [4], (1,) + (2,), (), 'a' 'b', 1 ~ 2 * 3
1 < 2 < 3, 1 < 3 < 2, 1 == 1.0, true == 1, [1] == (1,), 'a' < 'b', [1, 2] < [1, 3], d == d.copy()
{'a': 1, 'b': 2} == {'b': 2, 'a': 1}, missing == absent, missing == none, missing != 1
'ö' in s, 1 in xs, 'b' in d, 5 not in xs, 1 in missing, '' in '', missing in d, 2 in range(3)
0 or 'x', 1 and [], not 1 == 2, none or none, 1 if 0 else 2 if 0 else 3, 1 if 0
'\n\t\\\'\x41\u00e9\U0001F642\101\q', "it's", odd, s, d, {1: 2, none: (3,)}, {'a': {'b': 1}}
s[2], s[-3], s[99], s[1:4], s[-5:], s[::-1], s[8:2:-2], s[5:2], s | length, s | list, s[:99]
xs[0], xs.1, xs[-1], xs[3], xs[1:], xs[::-1], xs[:-1], xs[2:1], xs[::9], (1, 2)[1:], [[1, 2]].0.1
d.b, d['items'], d.items is callable, d.c['items'] is callable, d.z, none.x, d.pop is defined
d.get('b'), d.get('z'), d.get('z', 5), d.keys() | list, d.values() | list, d.items() | list
big.key33, big['key0'], big.key40, big | length, dict(big, key1=0) | tojson, dict([(1, 2)])
xs.index(2), xs.count(1), xs.copy(), range(3) | list, range(5, 0, -2) | list, range(2, 2) | list
range(10)[3], range(10)[2:8:3] | list, range(4) | length, namespace(a=1).a, namespace({'a': 2}).a
s.strip(), s.lstrip(), s.rstrip(), s.strip(' Hé\u3000'), s | trim, 'xax' | trim('x'), none | trim
s.split(), s.split(','), ' a b  c '.split(none, 1), ' a b  c '.rsplit(none, 1), ''.split(',')
'a,b,c'.rsplit(',', 1), 'a,b,c'.split(',', maxsplit=0), ''.split(), 'aaa'.rsplit('aa')
'a\nb\r\nc\n'.splitlines(), 'a\n\nb'.splitlines(true), 'a=b=c'.partition('='), 'a'.rpartition('=')
s.startswith(' H'), s.endswith(('x', '\u3000')), s.startswith('é', 2), s.find('ö'), s.rfind('l')
s.find('z'), s.find('l', 5), s.index('世'), s.count('l'), 'ab'.count(''), 'aaa'.count('aa')
s.replace('l', 'LL'), s.replace('l', '', 2), 'aé'.replace('', '-'), 11 | replace(1, 2)
s.upper(), s.lower(), "it's a-b".title(), "it's a-b" | title, 'aB c' | capitalize, 'ß' | upper
'ab'.removeprefix('a'), 'ab'.removesuffix('a'), '-'.join(words), '-5'.zfill(4), 'é'.center(4, '*')
'a'.ljust(3), 'a'.rjust(3, '.'), 'ab' | center(5), '12'.isdigit(), ''.isalpha(), 'é1'.isalnum()
' \n'.isspace(), 'a1'.islower(), 'Ab'.isupper(), 'a' is lower, 'A' is upper
'%s|%5d|%-4s|%05.1f|%x|%r|%%|%+d|%.2s' % ('a', 42, 'é', -2.25, 255, 'q', 1, 'abc'), '%s' % [xs]
'%(b)s' % d, '%s-%s' | format(1, none), '%(a)03d' | format(a=7), '%e %g' % (1234.5, 1e-7)
'{} {}'.format(1, 'a'), '{1}{0}{{}}'.format(1, 2), '{a!r:>5}|{b:.2f}'.format(a='x', b=1)
'{:*^6}|{:03d}|{:4}|{:4}|{}'.format('abc', 5, 1, 'a', 2.5)
missing | default('x'), '' | default('x'), '' | d('x', true), none | default(1), missing | default
'12' | int, ' 1.9 ' | int, 'x' | int(7), 'ff' | int(base=16), none | int, -2.7 | int, true | int
'1e3' | float, 'x' | float, 3 | float, -3 | abs, -1.5 | abs, 2.5 | round, 2.675 | round(2)
5 | round, 1250 | round(-2), 2.1 | round(0, 'ceil'), 2.19 | round(1, 'floor'), xs | string
'a\n\nb\n' | indent, 'a\n\nb' | indent(2, true, true), 'a\nb' | indent('>'), '' | indent(first=true)
'one two three four' | truncate(9), 'one two three four' | truncate(9, true, '…', 0)
(odd | e) ~ '', ('<' + ('<' | safe) + '>') ~ '', ('<' | safe) ~ '<', ('<' | safe | e) ~ ''
d | tojson, odd | tojson, odd | tojson(ensure_ascii=true), floats | tojson, (1, []) | tojson
d | tojson(indent=2), d | tojson(sort_keys=true, separators=(',', ':')), {1: 2} | tojson(indent=0)
xs | first, xs | last, [] | first, s | last, d | first, missing | length, xs | reverse | list
'abé' | reverse, xs | join, xs | join(', '), people | join('/', attribute='name'), d | join
xs | sort, words | sort, words | sort(true), words | sort(case_sensitive=true), xs | sum
people | sort(attribute='age,name') | map(attribute='name') | list, people | sum('age', 1)
d | dictsort, d | dictsort(true, reverse=true), {'a': 2, 'b': 1} | dictsort(by='value')
words | unique | list, [1, 1.0, true, 2] | unique | list, xs | min, words | max, [] | max
(people | max(attribute='age')).name, d | items | list, missing | items | list, d | attr('b')
range(5) | batch(2) | list, xs | batch(2, 0) | list, words | map('upper') | list
words | map('replace', 'a', 'z') | list, people | map(attribute='pet.kind', default='-') | list
xs | select('odd') | list, xs | reject('>', 1) | list, [0, 1, ''] | select | list
people | selectattr('admin') | list, people | rejectattr('age', 'equalto', 30) | list
people | selectattr('pet.kind', 'defined') | list | length, none | selectattr('a') | list
people | selectattr('name', 'in', ['al']) | first, 1 if [] | select else 0, xs | select is sequence
1 is number, true is number, true is integer, 1.0 is float, 1 is true, false is false, d is mapping
s is string, s is iterable, d is sequence, missing is iterable, none is iterable, 1 is boolean
6 is divisibleby 3, 3 is even, 1 is in xs, none is sameas none, 0 is sameas false, 1 is not none
'trim' is filter, 'x' is test, 2 is ge(2), missing is undefined and 1, range is callable
strftime_now('%d %b %Y|%B %-d|%A %H:%M%z'), strftime_now(''), strftime_now is defined
""".strip().splitlines()

STATEMENTS = [
    "{% if 0 %}a{% elif missing %}b{% elif xs %}c{% else %}d{% endif %}{{ missing }}{{ 1, 2 }}",
    "{% for x in xs %}{{ [loop.index, loop.index0, loop.revindex, loop.revindex0, loop.first,"
    " loop.last, loop.length, loop.previtem, loop.nextitem, loop.cycle('a', 'b')] }}{% endfor %}",
    "{% for x in range(9) if x is odd %}{{ x, loop.last, loop.length }}{% endfor %}",
    "{% for x in [1, 1, 2] %}{{ loop.changed(x ~ 'a') }}{% endfor %}",
    "{% for x in xs if x > 5 %}a{% else %}none{% endfor %}{% for x in missing %}a{% endfor %}",
    "{% for x in xs %}{% break %}{% else %}else{% endfor %}",
    "{% for x in range(9) %}{% if x == 1 %}{% continue %}{% elif x == 4 %}{% break %}{% endif %}"
    "{{ x }}{% endfor %}",
    "{% set n = namespace(on=true) %}{% for x in xs if n.on %}{{ x }}{% set n.on = false %}"
    "{% endfor %}",
    "{% for k, v in d.items() %}{{ k }}={{ v }}{% endfor %}{% for c in s %}{{ c }}.{% endfor %}",
    "{% for a, (b, c) in [(1, 'xy')] %}{{ a, b, c }}{% endfor %}{% set a, b = 1, 2 %}{{ b }}",
    "{% for t in tree recursive %}{{ t.n }}@{{ loop.depth }}({{ loop(t.kids) }}){% endfor %}",
    "{% set v = 0 %}{% for x in xs %}{{ v }}{% set v = x %}{{ v }}{% endfor %}{{ v }}{{ x }}",
    "{% for x in xs %}{% set outer = loop %}{% for y in xs %}{{ outer.index }}{% endfor %}"
    "{% endfor %}",
    "{% set n = namespace(t='', l=[]) %}{% for x in range(30) %}{% set old = n.t %}"
    "{% set n.t = x ~ n.t ~ 'é' %}{{ old + '!' }}{{ '?' + old }}{% set n.l = n.l + [x ~ ''] %}"
    "{% endfor %}{{ n.t }}{{ n.t | length }}{{ n.l }}",
    "{% set g = xs | select %}{{ g | first }}{{ g | list }}{{ g | list }}",
    "{% set t | upper | trim %} a{{ 1 }} {% set inner = 1 %}{% endset %}[{{ t }}]{{ inner }}",
    "{% filter upper | replace('A', 'b') %}a{{ 'c' }}{% endfilter %}",
    "{% with a = 1, xs = xs[0] %}{{ a, xs }}{% endwith %}{{ a }}{% print 1 %}",
    "{% generation %}a{% set g = 1 %}{% endgeneration %}{{ g }}",
    "{% macro m(a, b=a ~ '!', c=none) %}{{ a }}{{ b }}{{ c }}{{ late }}{% endmacro %}"
    "{% set late = 1 %}"
    "{{ m(1) }}{{ m(c=2, a=3) }}{{ m() | length }}{{ m(*xs) }}{{ m(**{'a': 4}) }}",
    "{% macro f(n) %}{{ n }}{% if n %}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(100) }}",
    "{% macro m(a) %}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, 2, z=3) }}",
    "{% macro m() %}<{{ caller(1) }}>{% endmacro %}{% call(x) m() %}{{ x }}{{ xs }}{% endcall %}",
    "{% set j = joiner('|') %}{% for x in xs %}{{ j() }}{{ x }}{% endfor %}",
    "{% if false %}{{ 1 | nonesuch }}{% endif %}{% set range = 1 %}{{ range }}"
    "{% set é = 2 %}{{ é }}",
    "a {% raw %}\n {{ x }} {% if %}\n  {% endraw %}\n b {%- raw -%} c {%- endraw -%} d",
    "a\r\n  {% if 1 %}\r\nb\rc{{ 'x\r\ny' }}\r\n  {% endif %}\r\n\r\n",
    "{{ '}}' }}{{ {'a': {'b': 1}}}}{ # } %} {# {{ #}\n\n",
    "",
]

# Templates that jinja2 refuses too, with our message.
ERRORS = [
    ("\n\n{{ raise_exception('no ' ~ 1) }}", "line 3: no 1"),
    ("{# a\nb #}\n{{ 1 +\n missing.x }}", "line 4: 'missing' is undefined"),
    ("{{ 'a' + missing }}", "'missing' is undefined"),
    ("{{ 'a' + none }}", "cannot apply + to str and None"),
    ("{{ 1 < 'a' }}", "cannot order int and str"),
    ("{{ -s }}", "cannot take a number from a value of type str"),
    ("{{ 1 // 0 }}", "division by zero"),
    ("{{ xs.append(1) }}", "'append' would change its object"),
    ("{{ d.update({}) }}", "'update' would change its object"),
    ("{% set d.b = 1 %}", "cannot set a field of a value of type dict"),
    ("{% for x in none %}{% endfor %}", "cannot loop over a value of type None"),
    ("{% set a, b = xs %}", "cannot unpack 3 values into 2 names"),
    ("{{ xs | select | length }}", "length of a value of type generator"),
    ("{{ missing | tojson }}", "'missing' is undefined"),
    ("{{ '%s %s' % 1 }}", "more fields than arguments"),
    ("{{ s | trim(1, 2) }}", "'trim' takes at most 1 arguments"),
    ("{{ s | replace('a') }}", "'replace' needs the argument 'new'"),
    ("{% macro m() %}{% endmacro %}{{ m(a=1) }}", "'m' takes no argument 'a'"),
    ("{{ 1 | nonesuch }}", "line 1: the filter 'nonesuch' is not supported"),
    ("{{ 1 is nonesuch }}", "the test 'nonesuch' is not supported"),
    ("{{ s.nonesuch() }}", "'nonesuch' is undefined, or is a function or method that is not"),
    ("\n{% include 'x' %}", "line 2: the tag 'include' is not supported"),
    ("{% break %}", "'break' is outside a loop"),
    ("{% if 1 %}", "expected 'endif' but found 'end of template'"),
    ("{% if 1 %}{% endfor %}", "expected 'endif' but found 'endfor'"),
    ("{% endif %}", "'endif' has no block to end"),
    ("\n{{ (1 }}\n", "missing '}}', or a bracket"),
    ("\n{{ 1\n\n", "line 2: missing '}}'"),
    ("{{ 'a }}", "a string is not closed"),
    ("{# a", "missing '#}'"),
    ("{% raw %}a", "missing 'endraw'"),
    ("{{ range(100001) }}", "limit of 100,000 items"),
]

LOOPS = "{% for a in range(100000) %}{% for b in range(100000) %}"
GROW = (
    "{%% set n = namespace(v=%s) %%}{%% for i in range(9999) %%}{%% set n.v = %s %%}{%% endfor %%}"
)
LIMITS = {
    "source": ("x" * (2**20 + 1), "longer than the limit of 1"),
    "brackets": ("{{ " + "(" * 9999 + "1" + ")" * 9999 + " }}", "limit of 200"),
    "blocks": ("{% if 1 %}" * 9999, "limit of 200"),
    "signs": ("{{ " + "-" * 9999 + "1 }}", "limit of 200"),
    "chain": ("{{ 1" + " + 1" * 9999 + " }}", "limit of 2000"),
    "recursion": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "limit of 2000"),
    "data": (GROW % ("1", "[n.v]") + "{{ n.v }}", "limit of 2000"),
    "steps": ("{% set t = 'x' * 99999 %}" + LOOPS + "{{ 'y' in t }}{% endfor %}" * 2, "steps"),
    "padding": ("{{ 'x'.center(10 ** 12) }}", "text is longer than the limit"),
    "output": ("{% set t = 'x' * 99999 %}" + LOOPS + "{{ t }}{% endfor %}" * 2, "text is longer"),
    "memory": ("{{ [1] * 10 ** 12 }}", "of memory"),
    "integer": ("{{ 2 ** 64 }}", "more than 64 bits"),
}


def check_like_jinja(sources):
    cases = [{"override": source, "variables": VARIABLES} for source in sources]
    ours = [result.get("text", result.get("error")) for result in render_all(cases)]
    results = zip(sources, ours, [reference(**case) for case in cases], strict=True)
    assert [result for result in results if result[1] != result[2]] == []


def test_expressions():
    check_like_jinja([f"{{{{ [{line}] }}}}" for line in EXPRESSIONS])


def test_statements():
    check_like_jinja(STATEMENTS)


def test_white_space_control():
    choose = random.Random(1).choice

    def space():
        return "".join(choose(["", " ", "\t", "\n", "\r\n", "x", "\u3000"]) for _ in range(3))

    def tag(opener, inside, closer):
        after = choose(["", "-"] if closer == "}}" else ["", "-", "+"])
        return f"{space()}{opener}{choose(['', '-', '+'])} {inside} {after}{closer}{space()}"

    tags = [("{%", "set a = 1", "%}"), ("{{", "1", "}}"), ("{#", "note", "#}")]
    check_like_jinja(["".join(tag(*choose(tags)) for _ in range(3)) for _ in range(400)])


def test_floats_print_as_in_python():
    generator = random.Random(2)
    floats = [generator.uniform(-1, 1) * 10.0 ** generator.randint(-20, 20) for _ in range(2000)]
    assert render("{{ floats }}", variables={"floats": floats})["text"] == str(floats)


@pytest.mark.parametrize(("source", "message"), ERRORS)
def test_errors(source, message):
    with pytest.raises(Exception):  # noqa: B017 - Python's errors come through as they are
        reference(source, VARIABLES)
    result = render(f"partial output{source}", variables=VARIABLES)
    assert message in result["error"]
    assert result["left"] == 0


@pytest.mark.parametrize("name", LIMITS)
def test_limits(name):
    source, message = LIMITS[name]
    assert message in render(source)["error"]


@pytest.mark.parametrize(
    "growth",
    ["n.text + m.content + '.'", "'.' ~ m.content ~ n.text", "(n.text ~ m.content ~ '.') | trim"],
)
def test_repeated_concatenation_is_linear(growth):
    """Copying or counting the whole each time would take 50 GB, far past the limits."""
    source = (
        "{% set n = namespace(text='', seen=[]) %}{% for m in messages %}"
        f"{{% set n.text = {growth} %}}{{% set n.seen = n.seen + [n.text | length] %}}"
        "{% set later = messages[loop.index:] %}{% endfor %}{{ n.seen[-1] }} {{ n.seen | length }}"
    )
    result = render(source, messages=[{"content": "é" + "x" * 248}] * 20_000)
    assert result["text"] == "5000000 20000"
