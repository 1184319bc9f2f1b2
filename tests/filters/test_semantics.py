"""Where MongoDB differs from what Python would do. `test_oracle` checks these same tables against `mongod`."""

import math
from datetime import datetime

import pytest

from skydiff.broker.filters.mongo.values import MISSING
from tests.filters.engine import ERROR, outcome, same
from tests.filters.random_pipelines import OPERATORS, Generator

NAN = math.nan
SUMMER = {"$toDate": "2026-07-01T03:10:00Z"}
CONE = {"$centerSphere": [[179.5, 60], math.radians(0.55)]}
# Evaluated on a document in which "n" is null and "z" is missing.
EXPRESSIONS = [
    ({"$lt": ["$z", 99]}, True),
    ({"$lt": ["$n", -1e300]}, True),
    ({"$eq": ["$z", None]}, False),
    ({"$lt": ["$z", "$n"]}, True),
    ({"$gt": ["sg", 0.76]}, True),
    ({"$eq": [True, 1]}, False),
    ({"$eq": [1.0, 1]}, True),
    ({"$eq": [NAN, NAN]}, True),
    ({"$lt": [NAN, -math.inf]}, True),
    ({"$eq": [2**53 + 1, float(2**53)]}, False),
    ({"$eq": [{"a": 1, "b": 2}, {"b": 2, "a": 1}]}, False),
    ({"$cmp": [[1, 2], [1, 2, 0]]}, -1),
    ({"$in": [True, [1, "1", "t"]]}, False),
    ({"$in": [1.0, [1]]}, True),
    ({"$in": [1, "$z"]}, ERROR),
    ({"$and": ["", [[]], NAN]}, True),
    ({"$or": [0.0, "$n", "$z"]}, False),
    ({"$cond": [0, 1, "$z"]}, MISSING),
    ({"$ifNull": ["$z", "$n", 0]}, 0),
    ({"$switch": {"branches": [{"case": "$z", "then": 1}]}}, ERROR),
    ({"$switch": {"branches": [{"case": 1, "then": 0}], "default": 2}}, 0),
    ({"$add": [1, "$z"]}, None),
    ({"$add": [2**63 - 1, 1]}, float(2**63)),
    ({"$add": [1, True]}, ERROR),
    ({"$divide": [4, 2]}, 2.0),
    ({"$divide": [1, 0]}, ERROR),
    ({"$mod": [-7, 2]}, -1),
    ({"$pow": [2, -1]}, 0.5),
    ({"$pow": [10, 400]}, math.inf),
    ({"$sqrt": -1}, ERROR),
    ({"$log10": 0}, ERROR),
    ({"$round": [2.5]}, 2.0),
    ({"$round": [2.675, 2]}, 2.67),
    ({"$round": [1250, -2]}, 1200),
    ({"$trunc": [-1.99, 1]}, -1.9),
    ({"$floor": -1.5}, -2.0),
    ({"$atan2": [1, 0]}, math.pi / 2),
    ({"$acos": 2}, ERROR),
    ({"$sum": [[1, "2", None, 2.5]]}, 3.5),
    ({"$sum": [[1, 2], 3]}, 3),
    ({"$avg": "$z"}, None),
    ({"$min": [[None, 3, "a"]]}, 3),
    ({"$max": [[1, 2], 5]}, [1, 2]),
    ({"$stdDevSamp": [1, 3]}, math.sqrt(2)),
    ({"$median": {"input": [4, 1, 3, 2], "method": "approximate"}}, 2.0),
    ({"$arrayElemAt": [[1], 1]}, MISSING),
    ({"$size": "$z"}, ERROR),
    (["$z"], [None]),
    ({"a": "$z"}, {}),
    ({"$slice": [[1, 2, 3], -5, 2]}, [1, 2]),
    ({"$map": {"input": "$z", "in": 1}}, None),
    ({"$map": {"input": [{"a": 1}, 2], "in": "$$this.a"}}, [1, None]),
    ({"$let": {"vars": {"v": [{"a": 1}, {}, {"a": [2]}, 3]}, "in": "$$v.a"}}, [1, [2]]),
    ({"$let": {"vars": {"v": [5]}, "in": "$$v.0"}}, []),
    ({"$let": {"vars": {"v": 1}, "in": {"$let": {"vars": {"v": 2, "w": "$$v"}, "in": ["$$v", "$$w"]}}}}, [2, 1]),
    ({"$filter": {"input": [0, 1, 2, 3], "cond": "$$this", "limit": 2}}, [1, 2]),
    ({"$reduce": {"input": ["a", "b"], "initialValue": "", "in": {"$concat": ["$$this", "$$value"]}}}, "ba"),
    ({"$anyElementTrue": {"$map": {"input": "$z", "in": True}}}, ERROR),
    ({"$sortArray": {"input": [True, "a", 2, None, NAN], "sortBy": 1}}, [None, NAN, 2, "a", True]),
    ({"$zip": {"inputs": [[1, 2], [3]], "useLongestLength": True}}, [[1, 3], [2, None]]),
    ({"$setUnion": [[1, True], [1.0, 0]]}, [0, 1, True]),
    ({"$mergeObjects": [{"a": 1, "b": 1}, None, {"a": None}]}, {"a": None, "b": 1}),
    ({"$arrayToObject": {"$objectToArray": {"a": 1}}}, {"a": 1}),
    ({"$toUpper": "é a"}, "é A"),
    ({"$substrBytes": ["é", 0, 1]}, ERROR),
    ({"$regexFind": {"input": "ZTF20abc", "regex": r"(\d+)(x)?"}}, {"match": "20", "idx": 3, "captures": ["20", None]}),
    ({"$toString": 2459000.5}, "2459000.5"),
    ({"$toString": 3.0}, "3"),
    ({"$toInt": "1.5"}, ERROR),
    ({"$toBool": "false"}, True),
    ({"$convert": {"input": "1_0", "to": "double", "onError": -1}}, -1),
    ({"$type": "$z"}, "missing"),
    ({"$literal": "$z"}, "$z"),
    ({"$add": [{"$toDate": "2021-03-04T05:06:07+01:00"}, 500]}, datetime(2021, 3, 4, 4, 6, 7, 500_000)),
    ({"$gt": [{"$year": "$$NOW"}, 2020]}, True),
    ({"$hour": {"date": SUMMER}}, 3),
    ({"$hour": {"date": SUMMER, "timezone": "America/Los_Angeles"}}, 20),
    ({"$dayOfMonth": {"date": SUMMER, "timezone": "-04"}}, 30),
    ({"$minute": {"date": SUMMER, "timezone": {"$concat": ["+05", ":45"]}}}, 55),
    ({"$year": {"date": SUMMER, "timezone": "$z"}}, None),
    ({"$year": {"date": SUMMER, "timezone": "Palomar"}}, ERROR),
]
QUERIES = [
    ({"a": {"$lt": 5}}, {"a": None}, False),
    ({"a": {"$lt": 5}}, {"a": NAN}, False),
    ({"a": {"$gt": 5}}, {"a": "6"}, False),
    ({"a": {"$gte": None}}, {}, True),
    ({"a": None}, {}, True),
    ({"a": {"$ne": 1}}, {}, True),
    ({"a": {"$not": {"$gt": 1}}}, {}, True),
    ({"a": {"$exists": True}}, {"a": None}, True),
    ({"a": True}, {"a": 1}, False),
    ({"a": {"$in": [None, 1]}}, {}, True),
    ({"a": {"$gt": 1, "$lt": 2}}, {"a": [0, 3]}, True),
    ({"a": {"$elemMatch": {"$gt": 1, "$lt": 2}}}, {"a": [0, 3]}, False),
    ({"a.b": 1, "a.c": 1}, {"a": [{"b": 1}, {"c": 1}]}, True),
    ({"a": {"$elemMatch": {"b": 1, "c": 1}}}, {"a": [{"b": 1}, {"c": 1}]}, False),
    ({"a.b": {"$ne": 1}}, {"a": [{"b": 1}, {"b": 2}]}, False),
    ({"a.b": None}, {"a": [{"b": 1}, {}]}, True),
    ({"a.b": None}, {"a": []}, False),
    ({"a.0": {"$exists": True}}, {"a": []}, False),
    ({"a.1.b": 2}, {"a": [{"b": 1}, {"b": 2}]}, True),
    ({"a": {"$all": [1, 2], "$size": 3}}, {"a": [2, 0, 1]}, True),
    ({"a": {"$type": "number"}}, {"a": ["x", 1.5]}, True),
    ({"a": {"$regex": "^ztf", "$options": "i"}}, {"a": "ZTF1"}, True),
    ({"a": {"$bitsAllClear": 5}}, {"a": 2}, True),
    ({"a": {"$geoWithin": CONE}}, {"a": {"type": "Point", "coordinates": [-179.5, 60]}}, True),
    ({"a": {"$geoWithin": CONE}}, {"a": [179.5, 60.6]}, False),
    ({"a": {"$geoWithin": CONE}}, {"a": [-179.3, 60]}, False),
    ({"$nor": [{"a": 1}, {"$expr": "$b"}]}, {"a": 2}, True),
]
STAGES = [
    ({"$project": {"b": 1, "a": 1}}, {"_id": 0, "a": 1, "b": 2, "c": 3}, {"_id": 0, "a": 1, "b": 2}),
    ({"$project": {"_id": 0}}, {"_id": 0, "a": 1}, {"a": 1}),
    ({"$project": {"a.b": 1}}, {"a": [{"b": 1, "c": 2}, 3, {}]}, {"a": [{"b": 1}, {}]}),
    ({"$project": {"a.b": "x"}}, {"a": [{"c": 2}, 3]}, {"a": [{"b": "x"}, {"b": "x"}]}),
    ({"$project": {"a": 1, "b": 0}}, {}, ERROR),
    ({"$project": {"a": 1, "a.b": 1}}, {}, ERROR),
    ({"$set": {"a": "$b", "b": "$a"}}, {"a": 1, "b": 2}, {"a": 2, "b": 1}),
    ({"$set": {"a": {"c": 1}}}, {"a": {"b": 2}}, {"a": {"b": 2, "c": 1}}),
    ({"$addFields": {"a": "$$REMOVE", "b.c": 0}}, {"a": 1, "b": 5}, {"b": {"c": 0}}),
    ({"$unset": ["a.b"]}, {"a": [{"b": 1, "c": 2}, 3]}, {"a": [{"c": 2}, 3]}),
    ({"$replaceRoot": {"newRoot": "$a"}}, {"a": {"b": 1}}, {"b": 1}),
    ({"$replaceRoot": {"newRoot": "$a"}}, {"a": 1}, ERROR),
]


@pytest.mark.parametrize(("expression", "expected"), EXPRESSIONS, ids=str)
def test_expression(expression, expected):
    wanted = ERROR if expected is ERROR else {} if expected is MISSING else {"x": expected}
    assert same(outcome([{"$replaceWith": {"x": expression}}], {"n": None}), wanted)


@pytest.mark.parametrize(("query", "document", "passes"), QUERIES, ids=str)
def test_query(query, document, passes):
    assert outcome([{"$match": query}], document) is (document if passes else None)


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(("stage", "document", "expected"), STAGES, ids=str)
def test_stage(stage, document, expected, symbolic):
    assert same(outcome([stage], document, symbolic=symbolic), expected)


def test_rearranging_fields_at_compile_time_changes_no_result_and_no_input():
    random = Generator(4)
    for _ in range(500):
        stages, document = [random.stage() for _ in range(random.randint(1, 4))], random.document()
        before = repr(document)
        assert same(outcome(stages, document), outcome(stages, document, symbolic=True), ordered=False), stages
        assert repr(document) == before


def test_nested_expressions_raise_only_their_own_errors():
    random = Generator(5)
    stages = [[{"$replaceWith": {"x": random.expression(name, depth=2)}}] for name in OPERATORS * 12]
    errors = sum(outcome(each, random.document()) == ERROR for each in stages)
    assert 0 < errors < 0.8 * len(stages)
