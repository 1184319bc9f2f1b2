"""ANTARES's rules, without a database."""

import time

import numpy as np
import pytest

from skydiff.broker.stages.api import NA, Bench, ExternalAlert, Property, derived, stage
from skydiff.errors import InputError
from tests.filters.scenes import CANDIDATE, HISTORY, JD, alert, point

CATEGORIES = {"galaxies": "galaxy", "stars": "star"}
NEAR = {
    "galaxies": [
        {"name": "far", "z": 0.02, "separation_arcsec": 9.0},
        {"name": "near", "z": 0.01, "separation_arcsec": 4.0},
    ],
    "stars": [{"parallax": 3.0, "z": 17.0, "i": 17.2, "separation_arcsec": 1.0}],
}
PROPERTIES = [Property("CA.Score"), Property("CA.Note", str), Property("LA.Visits", int), Property("CB.Mean")]


def bench(*parts, **options):
    return Bench(*PROPERTIES, *parts, categories=CATEGORIES, **options)


@stage
def spread(alert):
    alert.createCombo([*alert.createReplicas(), alert.createReplica()])


def test_properties_are_read_and_assigned_by_name():
    @stage
    def recolour(alert):
        assert (alert.CA.GMinusR, alert.CA.timestamp("GMinusR")) == (0.5, NA)
        alert.CA.GMinusR = 1
        alert.CA.GMinusR = np.float32(0.25)

    started = time.time()
    result = bench(recolour).run(alert(history=[point(1, 18.5, fid=1)]))
    CA = result.alert.CA
    assert (CA.GMinusR, CA.Magnitude, CA.magap, result.alert.IM.Band) == (0.25, 18.0, 18.125, "r")
    assert started - 1 < CA.timestamp("GMinusR").timestamp() < time.time() + 1
    assert [entry.written["CA.GMinusR"][0] for entry in result.entries] == [0.25]


def test_what_does_not_apply_is_na():
    CA = bench().run(alert()).alert.CA
    assert [CA.GMinusR, CA.Score, CA.AsteroidName, CA.AsteroidSeparation, CA.neargaia] == [NA] * 5
    assert not (NA or NA < 1 or NA >= 1)
    assert abs(1 - NA) * 2 is NA % 1 is 1 % NA is NA // 2 is 2 // NA is +NA is NA
    assert f"{NA:.2f}" == "NA"


@pytest.mark.parametrize(
    ("level", "code", "message"),
    [
        ("camera", "a.CA.Nothing", "no property 'Nothing'"),
        ("camera", "a.CA.Nothing = 1", "no property 'Nothing'"),
        ("camera", "a.LA.Score", "no property 'Score'"),
        ("camera", "a.CA.Magnitude = 1.0", "base property"),
        ("camera", "a.CA.magpsf = 1.0", "base property"),
        ("camera", "a.IM.Field = 1", "read-only"),
        ("camera", "a.CA.Score = None", "never unknown"),
        ("camera", "a.CA.Score = 'high'", "holds a float"),
        ("camera", "a.CA.Note = 'x' * 1001", "at most 1000"),
        ("camera", "a.divert('\\0')", "valid text"),
        ("camera", "a.AR", "only while a replica"),
        ("camera", "a.AO", "only while a replica"),
        ("camera", "a.CB", "only in combo"),
        ("camera", "a.createReplica().AR", "its own replica"),
        ("camera", "a.createReplica().CA.Score = 1", "read-only"),
        ("camera", "a.createReplica().divert()", "that it was given"),
        ("camera", "a.createCombo([a])", "own replicas"),
        ("camera", "a.LA.assembleTimeSeries_replicas('AR', 'Nothing')", "no property"),
        ("replica", "a.CA.Score = 1", "read-only in a replica"),
        ("replica", "a.LA.Visits = 1", "read-only in a replica"),
        ("replica", "a.AO.Redshift = 1", "read-only in a replica"),
        ("replica", "a.CB", "only in combo"),
        ("replica", "a.createReplica()", "only a camera stage"),
        ("replica", "a.LA.assembleTimeSeries_replicas('AR', 'Redshift')", "only a camera alert"),
        ("combo", "a.LA.Visits = 1", "read-only in a combo"),
        ("combo", "a.AR", "only while a replica"),
        ("combo", "a.CB.assembleVector('CA', 'Score')", "must be one of"),
    ],
)
def test_every_misuse_raises_attribute_error(level, code, message):
    misuse = stage(level, name="misuse")(lambda a: exec(code, {"a": a}))
    with pytest.raises(AttributeError, match=message):
        bench(spread, misuse).run(alert(matches=NEAR))


def test_which_contexts_each_replica_sees():
    seen = []

    @stage("replica")
    def look(replica):
        seen.append([name for name in ("CA", "LA", "IM", "AR", "AO", "ES", "PS", "CB") if hasattr(replica, name)][3:])

    star, near, _, bare = bench(spread, look).run(alert(matches=NEAR)).replicas
    assert seen == [["AR", "AO", "PS"], ["AR", "AO", "ES"], ["AR", "AO", "ES"], ["AR"]]
    assert (star.AO.kind, star.PS.Parallax, star.AO.Redshift, star.AO.z) == ("point source", 3.0, NA, 17.0)
    assert (near.AO.kind, near.AO.Name, near.AR.HasAstroObject) == ("extended source", "near", True)
    assert (near.AR.AbsoluteMagnitude, near.AR.OffsetKpc) == pytest.approx((-15.16, 0.83), abs=0.01)
    assert (bare.AR.HasAstroObject, bare.AR.Redshift, bare.AR.AbsoluteMagnitude) == (False, NA, NA)


def test_camera_alerts_then_replicas_then_combos():
    order = []

    def logging(level, name, **options):
        return stage(level, name=name, **options)(lambda _: order.append(name))

    stages = [logging("combo", "c"), logging("replica", "r"), logging("camera", "b", after="a"), logging("camera", "a")]
    bench(*stages, spread).run(alert(matches={"stars": NEAR["stars"]}))
    assert order == ["a", "b", "r", "r", "c"]


def test_a_combo_gathers_the_replicas_that_were_not_diverted():
    @stage("replica")
    def judge(replica):
        if hasattr(replica, "PS"):
            replica.divert("a star")
        elif replica.AR.Redshift > 0.015:
            replica.AR.Redshift = 0.03

    @stage("combo")
    def gather(combo):
        combo.CB.Mean = np.nanmean(combo.CB.assembleVector("AR", "Redshift"))
        combo.mark_as_rare("two hosts")

    result = bench(spread, judge, gather).run(alert(matches=NEAR))
    [combo] = result.combos
    np.testing.assert_array_equal(combo.CB.assembleVector("AR", "Redshift"), [0.01, 0.03, np.nan])
    assert combo.CB.assembleVector("AO", "name").tolist() == ["near", "far", NA]
    assert (combo.CB.Mean, combo.CB.Replicas, combo.rare, result.alert.diverted) == (0.02, 3, True, False)


def test_a_diverted_camera_alert_goes_no_further():
    later = [stage(level, name=level)(lambda _: 1 / 0) for level in ("camera", "replica", "combo")]
    dull = stage(name="dull")(lambda alert: alert.divert("seen before"))
    assert bench(spread, dull, *later).run(alert()).decisions == {"dull": ("diverted", "seen before")}


def test_a_stage_that_fails_leaves_nothing_and_stops_only_its_followers():
    @stage
    def first(alert):
        alert.CA.Score = 1

    @stage
    def broken(alert):
        alert.CA.Score = 2
        alert.createCombo(alert.createReplicas())
        alert.divert()
        raise SystemExit

    @stage(after="broken")
    def follower(alert):
        alert.CA.Score = 3

    @stage
    def last(alert):
        alert.CA.Score += 10

    result = bench(first, broken, follower, last).run(alert(matches=NEAR), raises=False)
    assert [(entry.stage, entry.written["CA.Score"][0]) for entry in result.entries] == [("first", 1), ("last", 11)]
    assert (list(result.failures), result.replicas, result.combos) == (["broken"], [], [])
    with pytest.raises(AttributeError, match="while it runs"):
        result.alert.CA.Score = 0


def test_derived_properties_follow_their_arguments():
    @derived("CA.Inverse", "CA.Score")
    def inverse(score):
        return 1 / score

    @derived("LA.Scaled", "CA.Inverse", "CA.fwhm")
    def scaled(inverse, fwhm):
        return inverse * fwhm

    seen = []

    @stage
    def vary(alert):
        for score in (NA, 4, 0, 0.5):
            alert.CA.Score = score
            seen.append(alert.LA.Scaled)

    bench(scaled, inverse, vary).run(alert())
    assert seen == [NA, 0.5, NA, 4.0]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([derived("CA.A", "CA.B")(abs), derived("CA.B", "CA.A")(abs)], "circular definition"),
        ([derived("CA.A", "CA.Absent")(abs)], "not declared"),
        ([derived("CA.A", "AR.Redshift")(abs)], "not visible"),
        ([Property("CA.Score", str)], "declared twice"),
        ([Property("Score")], "needs a key"),
        ([stage(name="a", after="b")(abs), stage(name="b", after="a")(abs)], "wait for each other"),
        ([stage(name="a", after="b")(abs), stage("combo", name="b")(abs)], "later level"),
        ([stage(name="a")(abs), stage(name="a")(abs)], "two stages"),
        ([stage("image")(abs)], "the level is one of"),
    ],
)
def test_declarations_that_do_not_fit_are_refused(parts, message):
    with pytest.raises(InputError, match=message):
        bench(*parts)


def test_later_alerts_see_the_final_values_of_earlier_ones():
    @stage
    def count(alert):
        alert.LA.Visits = (alert.LA.Visits or 0) + 1
        alert.CA.Score = -1
        alert.createReplicas("galaxy")

    @stage
    def score(alert):
        alert.CA.Score = alert.CA.Magnitude - 18

    @stage("replica")
    def shift(replica):
        replica.AR.Redshift += replica.LA.Visits

    locus, one_galaxy = bench(count, score, shift), {"galaxies": NEAR["galaxies"][:1]}
    locus.run(alert(jd=JD - 1, magpsf=18.5, history=HISTORY[:2], matches=one_galaxy))
    locus.run(alert(jd=JD - 0.5, programid=2, history=HISTORY))
    locus.run(alert(object_id="elsewhere", jd=JD - 0.2))
    LA = locus.run(alert(matches=one_galaxy)).alert.LA
    assert LA.Visits == 2
    np.testing.assert_array_equal(
        LA.assembleTimeSeries_cameraAlerts("CA", "Score"), [[JD - 2, JD - 1, JD], [np.nan, 0.5, 0]]
    )
    np.testing.assert_array_equal(LA.assembleTimeSeries_cameraAlerts("CA", "Magnitude").values, [19, 18.5, 18])
    np.testing.assert_allclose(
        LA.assembleTimeSeries_replics("AR", "Redshift"), [[JD - 1, JD], [1.02, 2.02]], rtol=1e-12
    )
    assert LA.assembleTimeSeries_replicas("ES", "Redshift").values.tolist() == [0.02, 0.02]


def test_external_alerts_join_combos():
    ra, dec = CANDIDATE["ra"], CANDIDATE["dec"]
    events = [
        ExternalAlert("Swift", "wide", JD - 1, ra, dec + 0.04, 180, {"t90": 2.0}),
        ExternalAlert("Swift", "exact", JD - 2, ra, dec),
        ExternalAlert("Swift", "beside", JD - 1, ra, dec + 0.04, 60),
        ExternalAlert("Swift", "old", JD - 4, ra, dec),
    ]

    @stage
    def join(alert):
        found = alert.externalAlerts(days=3)
        assert [event.EA.Name for event in found] == ["exact", "wide"]
        alert.createCombo([alert.createReplica(), *found])

    [combo] = bench(join, external=events).run(alert()).combos
    np.testing.assert_array_equal(combo.CB.assembleVector("EA", "t90"), [np.nan, 2.0])
    assert (combo.CB.Replicas, combo.CB.ExternalAlerts) == (1, 2)
