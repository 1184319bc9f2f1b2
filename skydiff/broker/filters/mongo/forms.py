"""Operators that bind variables, evaluate only some arguments, or are common enough to write out in place of a call."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from skydiff.broker.filters.mongo.expressions import FORMS, Scope, is_operator, named, positional, split_path
from skydiff.broker.filters.mongo.operators.arrays import sort_array, transpose
from skydiff.broker.filters.mongo.operators.conversion import DATE_PARTS, local_time, time_zone
from skydiff.broker.filters.mongo.operators.registry import whole
from skydiff.broker.filters.mongo.patterns import compile_pattern
from skydiff.broker.filters.mongo.program import Kind, Value
from skydiff.broker.filters.mongo.values import (
    CONTAINERS,
    INT32,
    MISSING,
    NULLS,
    NUMBERS,
    EvaluationError,
    InvalidFilter,
    identity,
    spend,
    wrong_type,
)

type Form = Callable[[Scope, str, Any], Value]

MAX_NESTED_LOOPS = 8  # CPython's compiler crashes on some twenty nested comprehensions
SIGNS = {"$eq": "==", "$ne": "!=", "$gt": ">", "$gte": ">=", "$lt": "<", "$lte": "<="}
ARITHMETIC = {"$add": "+", "$subtract": "-", "$multiply": "*"}
ARRAYS = (Kind.ARRAY, Kind.OBJECTS)


def form(*names: str) -> Callable[[Form], Form]:
    def register(function: Form) -> Form:
        FORMS.update(dict.fromkeys(names, function))
        return function

    return register


def is_number(value: Any) -> bool:
    return type(value) in NUMBERS and value == value


def as_double(number: float) -> float:
    """The same number as a double, where that is exact: Python compares two doubles fastest."""
    return float(number) if float(number) == number else number


def fail(message: str) -> None:
    raise EvaluationError(message)


@form("$literal", "$const")
def literal(scope: Scope, name: str, spec: Any) -> Value:
    return scope.program.constant(spec)


@form("$and", "$or")
def logical(scope: Scope, name: str, spec: Any) -> Value:
    terms = [scope.condition(item) for item in positional(name, spec, 0, None)]
    return Value(f"({f' {name[1:]} '.join(terms) or name == '$and'})", Kind.BOOL)


@form("$not")
def negation(scope: Scope, name: str, spec: Any) -> Value:
    return Value(f"(not {scope.condition(positional(name, spec, 1, 1)[0])})", Kind.BOOL)


@form(*SIGNS)
def comparison(scope: Scope, name: str, spec: Any) -> Value:
    a, b = map(scope.compile, positional(name, spec, 2, 2))
    sign, known = SIGNS[name], b.constant
    first, x = scope.share(a)
    if name in ("$eq", "$ne") and (known is None or type(known) is bool):
        code = f"{a.code} is {'not ' * (name == '$ne')}{b.code}"
    elif name in ("$eq", "$ne") and type(known) is str:
        code = f"{a.code} {sign} {b.code}"
    elif is_number(known):
        limit = scope.program.refer(as_double(known))
        # NaN is below every number, so "less" is written as "not more".
        test = {"$lt": f"not {x} >= {limit}", "$lte": f"not {x} > {limit}"}.get(name, f"{x} {sign} {limit}")
        others = {"=": "False", "!": "True", "<": f"type({x}) in NULLS", ">": f"type({x}) in ABOVE_NUMBERS"}
        code = f"{test} if type({first}) in NUMBERS else {others[sign[0]]}"
    else:
        code = f"compare({a.code}, {b.code}) {sign} 0"
    return Value(f"({code})", Kind.BOOL)


@form("$in")
def membership(scope: Scope, name: str, spec: Any) -> Value:
    value, choices = map(scope.compile, positional(name, spec, 2, 2))
    if type(choices.constant) is not list or any(type(item) in CONTAINERS for item in choices.constant):
        return scope.apply(name, value.code, choices.code)
    first, x = scope.share(value)
    keys, key_of = scope.program.refer(frozenset(map(identity, choices.constant))), scope.program.refer(identity)
    plain = scope.program.refer(frozenset({str, int, type(MISSING)}))
    return Value(f"(({x} if type({first}) in {plain} else {key_of}({x})) in {keys})", Kind.BOOL)


@form(*ARITHMETIC)
def arithmetic(scope: Scope, name: str, spec: Any) -> Value:
    if type(spec) is not list or len(spec) != 2:
        return scope.call(name, spec)
    (a, x), (b, y) = (scope.share(scope.compile(item)) for item in spec)
    general = scope.apply(name, x, y).code
    return Value(f"({x} {ARITHMETIC[name]} {y} if type({a}) is type({b}) is float else {general})", Kind.PRESENT)


@form("$abs")
def absolute(scope: Scope, name: str, spec: Any) -> Value:
    first, x = scope.share(scope.compile(positional(name, spec, 1, 1)[0]))
    fast = scope.program.call(abs, x).code
    return Value(f"({fast} if type({first}) is float else {scope.apply(name, x).code})", Kind.PRESENT)


@form("$arrayElemAt")
def element(scope: Scope, name: str, spec: Any) -> Value:
    values, index = map(scope.compile, positional(name, spec, 2, 2))
    if values.only is not None and type(index.constant) is int and index.constant in (0, -1):
        return values.only
    return scope.apply(name, values.code, index.code)


@form("$mergeObjects")
def merged(scope: Scope, name: str, spec: Any) -> Value:
    parts = [scope.compile(item) for item in positional(name, spec, 0, None)]
    fields: dict[str, Value] = {}
    for part in parts:
        if part.fields is None or any(key in fields and new.kind is Kind.ANY for key, new in part.fields.items()):
            return Value(scope.apply(name, *(part.code for part in parts)).code, Kind.OBJECT)
        fields |= part.fields
    return scope.program.record(fields)


@form("$getField")
def get_field(scope: Scope, name: str, spec: Any) -> Value:
    arguments = spec if type(spec) is dict and "field" in spec else {"field": spec}
    return scope.call(name, {"input": "$$CURRENT"} | arguments)


@form("$regexMatch", "$regexFind", "$regexFindAll")
def searching(scope: Scope, name: str, spec: Any) -> Value:
    """A pattern that is written out is checked now, so that a wrong one is refused and not met on every alert."""
    call = scope.call(name, spec)
    given = [spec["regex"], spec.get("options", "")]
    if all(type(text) is str and not text.startswith("$") for text in given):
        compile_pattern(*given)
    return call


@form(*DATE_PARTS)
def part_of_date(scope: Scope, name: str, spec: Any) -> Value:
    if type(spec) is not dict or is_operator(spec):
        return scope.call(name, spec)
    date = scope.compile(named(name, spec, ["date"], ["timezone"])["date"])
    zone = scope.compile(spec.get("timezone", "+00"))
    if type(zone.constant) is str:
        time_zone(zone.constant)
    return scope.apply(name, scope.program.call(local_time, date.code, zone.code).code)


@form("$cond")
def conditional(scope: Scope, name: str, spec: Any) -> Value:
    keys = ("if", "then", "else")
    test, yes, no = map(named(name, spec, keys).get, keys) if type(spec) is dict else positional(name, spec, 3, 3)
    return Value(f"({scope.compile(yes).code} if {scope.condition(test)} else {scope.compile(no).code})")


@form("$switch")
def switch(scope: Scope, name: str, spec: Any) -> Value:
    branches = named(name, spec, ["branches"], ["default"])["branches"]
    if type(branches) is not list or not branches:
        raise InvalidFilter("$switch needs an array of one or more branches")
    # Each result is wrapped in a tuple, which is always true, so that many branches need no nesting.
    cases = [named("a branch of $switch", branch, ["case", "then"]) for branch in branches]
    terms = [f"{scope.condition(case['case'])} and ({scope.compile(case['then']).code},)" for case in cases]
    message = scope.program.refer("$switch: no branch is true, and there is no default")
    default = scope.compile(spec["default"]) if "default" in spec else scope.program.call(fail, message)
    return Value(f"({' or '.join(terms)} or ({default.code},))[0]")


@form("$ifNull")
def first_not_null(scope: Scope, name: str, spec: Any) -> Value:
    *options, last = map(scope.compile, positional(name, spec, 2, None))
    if options[0].kind in (Kind.BOOL, Kind.OBJECT, *ARRAYS):
        return options[0]
    terms = [f"{x} if type({first}) not in NULLS else " for first, x in map(scope.share, options)]
    return Value(f"({''.join(terms)}{last.code})")


@form("$let")
def let(scope: Scope, name: str, spec: Any) -> Value:
    variables = named(name, spec, ["vars", "in"])["vars"]
    if type(variables) is not dict:
        raise InvalidFilter("$let needs an object as its vars")
    inner, steps = scope, {}
    for variable, item in variables.items():
        value = scope.compile(item)
        first, again = scope.share(value)
        inner = inner.bind(variable, value if first == again else Value(again, value.kind))
        steps[again] = first
    body = inner.compile(spec["in"])
    read = set(re.findall(r"\w+", body.code))
    return Value(
        f"({''.join(f'{first}, ' for again, first in steps.items() if again in read)}{body.code},)[-1]", body.kind
    )


def elements(values: Any, steps_each: int, name: str) -> list[Any]:
    if type(values) is not list:
        raise EvaluationError(f"{name} {wrong_type('an array', values)}")
    spend(len(values) * steps_each)
    return values


class Loop:
    """The parts of a comprehension over an operator's `input`, whose body is compiled in `self.scope`."""

    def __init__(self, scope: Scope, name: str, spec: dict[str, Any]) -> None:
        self.name, self.program = name, scope.program
        self.input = scope.compile(spec["input"])
        self.first, self.values = scope.share(self.input)
        self.item = self.program.temporary()
        kind = Kind.OBJECT if self.input.kind is Kind.OBJECTS else Kind.PRESENT
        self.scope = replace(scope.bind(spec.get("as", "this"), Value(self.item, kind)), loops=scope.loops + 1)
        if self.scope.loops > MAX_NESTED_LOOPS:
            raise InvalidFilter(f"$map, $filter and $reduce are nested more than {MAX_NESTED_LOOPS} deep")
        self.nodes_before = self.program.nodes

    def source(self) -> str:
        steps = str(self.program.nodes - self.nodes_before + 1)
        return self.program.call(elements, self.values, steps, self.program.refer(self.name)).code

    def guarded(self, code: str, kind: Kind, if_null: str = "None") -> Value:
        known = kind if self.input.kind in ARRAYS or if_null != "None" else Kind.ANY
        return Value(f"({if_null} if type({self.first}) in NULLS else {code})", known)


@form("$map")
def mapping(scope: Scope, name: str, spec: Any) -> Value:
    loop = Loop(scope, name, named(name, spec, ["input", "in"], ["as"]))
    body = loop.scope.compile(spec["in"])
    code = f"or_null({body.code})" if body.kind is Kind.ANY else body.code
    return loop.guarded(f"[{code} for {loop.item} in {loop.source()}]", Kind.ARRAY)


def at_most(values: Any, limit: Any) -> Any:
    return values if not values or type(limit) in NULLS else values[: whole(limit, range(1, INT32.stop))]


@form("$filter")
def selection(scope: Scope, name: str, spec: Any) -> Value:
    loop = Loop(scope, name, named(name, spec, ["input", "cond"], ["as", "limit"]))
    test = loop.scope.condition(spec["cond"])
    kept = loop.guarded(f"[{loop.item} for {loop.item} in {loop.source()} if {test}]", loop.input.kind)
    return scope.program.call(at_most, kept.code, scope.compile(spec["limit"]).code) if "limit" in spec else kept


@form("$anyElementTrue", "$allElementsTrue")
def quantifier(scope: Scope, name: str, spec: Any) -> Value:
    """Over a $map, stop at the first element that settles the answer."""
    [argument] = positional(name, spec, 1, 1)
    if type(argument) is not dict or list(argument) != ["$map"]:
        return scope.call(name, spec)
    loop = Loop(scope, "$map", named("$map", argument["$map"], ["input", "in"], ["as"]))
    test = loop.scope.condition(argument["$map"]["in"])
    code = f"{name[1:4]}({test} for {loop.item} in {loop.source()})"
    return loop.guarded(code, Kind.BOOL, if_null=scope.apply(name, "None").code)


def fold(step: Callable[[Any, Any], Any], values: list[Any], result: Any) -> Any:
    for item in values:
        result = step(result, item)
    return result


@form("$reduce")
def reduction(scope: Scope, name: str, spec: Any) -> Value:
    start = scope.compile(named(name, spec, ["input", "initialValue", "in"])["initialValue"])
    loop, so_far = Loop(scope, name, spec), scope.program.temporary()
    body = loop.scope.bind("value", Value(so_far)).compile(spec["in"])
    step = f"lambda {so_far}, {loop.item}: {body.code}"
    return loop.guarded(scope.program.call(fold, step, loop.source(), start.code).code, Kind.ANY)


@form("$zip")
def zipped(scope: Scope, name: str, spec: Any) -> Value:
    inputs = named(name, spec, ["inputs"], ["useLongestLength", "defaults"])["inputs"]
    longest = spec.get("useLongestLength", False)
    if type(inputs) is not list or not inputs or type(longest) is not bool:
        raise InvalidFilter("$zip needs an array of one or more inputs, and true or false as useLongestLength")
    defaults = spec.get("defaults", [None] * len(inputs))
    if type(defaults) is not list or len(defaults) != len(inputs) or ("defaults" in spec and not longest):
        raise InvalidFilter("$zip's defaults need useLongestLength, and one value for each input")
    return scope.program.call(transpose, scope.compile(inputs).code, str(longest), scope.compile(defaults).code)


@form("$sortArray")
def sorting(scope: Scope, name: str, spec: Any) -> Value:
    by = named(name, spec, ["input", "sortBy"])["sortBy"]
    orders = [(split_path(path), order) for path, order in by.items()] if type(by) is dict else [((), by)]
    if not orders or any(type(order) not in NUMBERS or order not in (1, -1) for _, order in orders):
        raise InvalidFilter("$sortArray's sortBy is 1, -1, or an object of fields that are each 1 or -1")
    values = scope.compile(spec["input"])
    plan = scope.program.refer([(list(path), order < 0) for path, order in orders])
    return scope.program.call(sort_array, values.code, plan, kind=values.kind if values.kind in ARRAYS else Kind.ANY)
