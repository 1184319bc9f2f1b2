"""Filters are users' input: they cannot run code, and their size, nesting and work are bounded."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skydiff.broker.filters import dialects
from skydiff.broker.filters.bank import MAX_OVERRUNS_IN_A_BATCH, FilterBank
from skydiff.broker.filters.compiled import CompiledFilter
from skydiff.broker.filters.mongo.pipeline import MAX_DEPTH
from skydiff.broker.filters.mongo.queries import OPERATORS as QUERY_OPERATORS
from skydiff.broker.filters.source import parse_filter
from skydiff.errors import InputError
from tests.filters.random_pipelines import OPERATORS, Generator
from tests.filters.scenes import alert, annotations, point, stored

MATCH = {"$match": {}}
JOIN = {"from": "ZTF_alerts_aux", "localField": "objectId", "foreignField": "_id", "as": "aux"}


def computing(expression):
    return [MATCH, {"$project": {"annotations.x": expression}}]


def nested(wrap, levels, inner="$candidate.magpsf"):
    for _ in range(levels):
        inner = wrap(inner)
    return inner


def repeated(times, start, step):
    return {"$reduce": {"input": {"$range": [0, times]}, "initialValue": start, "in": step}}


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([{"$match": {"$where": "true"}}], "cannot run code"),
        (computing({"$function": {"body": "", "args": [], "lang": "js"}}), "cannot run code"),
        (computing({"$hour": {"date": "$$NOW", "timezone": "../UTC"}}), "'../UTC' is not a time zone"),
        (computing({"$hour": {"date": "$$NOW", "timezone": "America"}}), "'America' is not a time zone"),
        ([MATCH, {"$group": {"_id": None}}], "stage 2: the stage '$group' is not supported"),
        ([MATCH, {"$unwind": "$prv_candidates"}], "'$unwind' is not supported"),
        ([MATCH, {"$out": "filters"}], "'$out' is not supported"),
        ([MATCH, {"$lookup": JOIN | {"from": "filters"}}], "the only join"),
        ([MATCH, {"$lookup": JOIN | {"localField": "candid"}}], "the only join"),
        ([MATCH, {"$lookup": JOIN | {"pipeline": []}}], "the only join"),
        ([{"$project": {"a": 1}}], "no $match"),
        ([], "one or more stages"),
        ([{"$match": {}, "$project": {"a": 1}}], "one key"),
        (computing({"$subtrac": [1, 2]}), "did you mean '$subtract'"),
        (computing({"$subtract": [1]}), "takes 2 arguments, not 1"),
        (computing("$$item.jd"), "'$$item' is not defined"),
        ([{"$match": {"a": {"$in": 1}}}], "needs an array"),
        ([{"$match": {"a": {"$regex": "("}}}], "invalid regular expression"),
        ([{"$match": {"a": {"$regex": "((a{999}){999}){999}"}}}], "repeats too much"),
        ([{"$match": {"a": {"$regex": "(" * 40 + "a" + ")+" * 40}}}], "repeats too much"),
        (computing(nested(lambda x: {"$map": {"input": [], "in": x}}, 25)), "more than 8 deep"),
        (computing({"$regexMatch": {"input": "$objectId", "regex": "["}}), "invalid regular expression"),
        (computing("a" * 32_001), "more than 32,000 characters"),
        ([MATCH] * 201, "the limit is 200"),
        (computing(nested(lambda x: {"$abs": x}, MAX_DEPTH)), "levels deep"),
        ([{"$match": {"a": {"$in": [0] * 200_001}}}], "more than 200,000"),
        ([{"$match": {"$or": [{"a": 1}] * 40_000}}], "too many conditions"),
        ([{"$match": {"a": 2**64}}], "64 bits"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(stages, message):
    with pytest.raises(InputError) as raised:
        CompiledFilter(stages, "boom")
    assert message in str(raised.value)


def test_a_repeated_key_is_refused_since_it_would_drop_a_condition():
    with pytest.raises(InputError, match="given twice"):
        parse_filter('[{"$match": {"a": {"$gt": 1}, "a": {"$lt": 2}}}]')


def test_no_text_of_a_filter_reaches_the_generated_code():
    text = "x') + s0 + ('\n\"\\"
    variable = {"$let": {"vars": {"secreté": text}, "in": "$$secreté"}}
    odd = stored([{"$match": {text: {"$ne": text}}}, {"$project": {f"annotations.{text}": variable}}])
    assert annotations(odd, alert()) == {text: text}
    source = " ".join([*odd.compiled.program.slots.values(), *(clause.code for clause in odd.compiled.clauses)])
    assert not any(mark in source for mark in ("'", '"', "secret"))
    assert annotations(stored(computing("$objectId.__class__")), alert()) == {}


@pytest.mark.parametrize(
    ("wrap", "depth"),
    [
        (lambda x: {"$abs": x}, 1),
        (lambda x: {"$not": x}, 1),
        (lambda x: {"$and": x}, 1),
        (lambda x: [x], 1),
        (lambda x: {"$subtract": [x, 1]}, 2),
        (lambda x: {"$in": [x, [1]]}, 2),
        (lambda x: {"$cond": [x, 1, 0]}, 2),
        (lambda x: {"$map": {"input": "$missing", "in": x}}, 6),
        (lambda x: {"$filter": {"input": "$missing", "cond": x}}, 6),
        (lambda x: {"$reduce": {"input": [1], "initialValue": 0, "in": x}}, 6),
        (lambda x: {"$map": {"input": x if x != "$candidate.magpsf" else [1], "in": 1}}, 2),
    ],
)
def test_the_deepest_nesting_allowed_runs(wrap, depth):
    assert "x" in annotations(stored(computing({"$ifNull": [nested(wrap, (MAX_DEPTH - 7) // depth), 0]})), alert())


def test_a_long_watch_list_and_a_quadratic_pass_over_a_long_history_are_within_the_limits():
    names = [f"ZTF{number}" for number in range(100_000)]
    assert annotations(stored([{"$match": {"objectId": {"$in": names}}}]), alert(object_id="ZTF99999")) == {}
    later = {"$filter": {"input": "$prv_candidates", "cond": {"$gt": ["$$this.jd", "$$p.jd"]}}}
    pairs = {"$sum": {"$map": {"input": "$prv_candidates", "as": "p", "in": {"$size": later}}}}
    history = [point(days / 10, 18.0) for days in range(499, 0, -1)]
    assert annotations(stored(computing(pairs)), alert(history=history)) == {"x": 500 * 499 // 2}


@pytest.mark.parametrize(
    "stages",
    [
        computing({"$range": [0, 2_000_000_000]}),
        computing(nested(lambda x: {"$map": {"input": {"$range": [0, 1000]}, "in": x}}, 4, 1)),
        computing(repeated(99, "ab", {"$concat": ["$$value", "$$value"]})),
        computing(repeated(99, [1], {"$concatArrays": ["$$value", "$$value"]})),
        computing(repeated(99, "aa", {"$replaceAll": {"input": "$$value", "find": "a", "replacement": "$$value"}})),
        computing(repeated(99, 1, ["$$value", "$$value"])),
        computing({"$setUnion": repeated(99, 1, ["$$value", "$$value"])}),
        computing({"$regexMatch": {"input": "a" * 60 + "!", "regex": "^(a|aa)+$"}}),
        [MATCH, *[{"$set": {"a": "$$ROOT", "annotations": "$$ROOT"}}] * 99],
    ],
    ids=["range", "loops", "string", "array", "replace", "tree", "set", "regex", "root"],
)
def test_runaway_work_costs_only_that_filter(stages):
    outcome = FilterBank([stored(stages, "runaway"), stored([MATCH], "fine")]).run([alert()])
    assert [found.filter.name for found in outcome.passes] == ["fine"]
    [failure] = outcome.failures
    assert failure.name == "runaway"
    assert "steps of work" in failure.reason or "took more than" in failure.reason


def test_a_filter_that_keeps_overrunning_is_set_aside_for_the_rest_of_the_batch():
    outcome = FilterBank([stored(computing({"$range": [0, 10**9]}))]).run([alert()] * 20)
    assert len(outcome.failures) == 20
    assert sum("not run" not in failure.reason for failure in outcome.failures) == MAX_OVERRUNS_IN_A_BATCH


def test_an_error_costs_only_that_alert_and_names_its_operator():
    stages = [MATCH, {"$project": {"unused": {"$sqrt": "$candidate.distnr"}}}]
    outcome = FilterBank([stored(stages)]).run([alert(candid=1), alert(candid=2, distnr=-999.0), alert(candid=3)])
    assert [found.alert.candid for found in outcome.passes] == [1, 3]
    assert [(found.alert.candid, found.reason) for found in outcome.failures] == [
        (2, "$sqrt: is not defined for -999.0")
    ]


def test_annotations_are_bounded_and_are_valid_json():
    assert annotations(stored(computing({"$toDouble": "NaN"})), alert()) == {"x": None}
    [failure] = FilterBank([stored(computing({"$range": [0, 100_000]}))]).run([alert()]).failures
    assert "annotations take" in failure.reason


WORDS = [*OPERATORS, *QUERY_OPERATORS, "$match", "$project", "$set", "$unset", "$replaceRoot", "$lookup", "$expr"]
WORDS += ["$options", "input", "in", "as", "cond", "vars", "to", "field", "newRoot", "sortBy", "inputs", "a", "a.b", ""]
WORDS += ["$", "$$", "$$this", "$$ROOT", "$candidate", "$prv_candidates.jd", "isdiffpos", "$candidate.isdiffpos"]
words = st.sampled_from(WORDS)
junk = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | words | st.text(max_size=6),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=2),
    max_leaves=6,
)


def accept_or_refuse(text):
    """Anything gives a filter or an InputError, and a filter then fails in no way but its own."""
    with contextlib.suppress(InputError):
        stages = parse_filter(text).stages
        dialects.names_under(stages, "cross_matches")
        found = stored(stages)
        assert found.compiled.clauses is not None
        for failure in FilterBank([found]).run([alert()]).failures:
            assert "Error:" not in failure.reason, failure.reason


@given(st.binary(max_size=40) | junk.map(json.dumps))
def test_fuzzed_files(text):
    accept_or_refuse(text)


def spoil(value, random, replacement):
    """Put junk in place of one part of a pipeline."""
    if not value or not isinstance(value, dict | list) or random.random() < 0.12:
        return replacement
    key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
    value[key] = spoil(value[key], random, replacement)
    return value


@settings(max_examples=600)
@given(st.integers(0, 2**32), junk)
def test_fuzzed_pipelines(seed, replacement):
    random = Generator(seed)
    stage = random.choice([random.stage(), {"$match": random.query()}, {"$set": {"annotations": random.expression()}}])
    fields = {"$set": {name: {"$literal": value} for name, value in random.document().items()}}
    accept_or_refuse(json.dumps([MATCH, fields, spoil(stage, random, replacement)]))
