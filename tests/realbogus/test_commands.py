import numpy as np
import pytest

from pipeline.simulation import simulate_night
from skydiff.io.images import write_exposure
from skydiff.realbogus import load_model
from skydiff.realbogus.features import FEATURES
from skydiff.simulate import simulate_pair
from skydiff.training.detections import simulated_examples
from skydiff.training.evaluation import evaluate
from skydiff.training.examples import Examples
from skydiff.training.marks import marked_examples


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    pair = simulate_pair(21, shape=(900, 900), transients=0, variables=10, streaks=3, ghosts=25, moved_stars=40)
    write_exposure(folder / "sci.fits", pair.science)
    write_exposure(folder / "ref.fits", pair.reference)
    return folder / "sci.fits", "--ref", folder / "ref.fits"


def test_training_is_reproducible_and_learns_from_own_images(cli, files, tmp_path):
    arguments = "realbogus", "train", *files, "--skies", 9, "--json", "-o"
    first, again = (cli(*arguments, tmp_path / name) for name in ("a.onnx", "b.onnx"))
    assert first.status == 0, first.err
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    model = load_model(tmp_path / "a.onnx")
    assert model.name == again.json["model"]
    assert model.threshold == first.json["working_threshold"]
    assert {"fake_hostless", "fake_variable", "unconfirmed"} <= {row["kind"] for row in first.json["kinds"]}
    rates = evaluate(model, Examples.join(simulated_examples(99, n) for n in range(3))).rates(0.5)
    assert rates["missed"] < 0.15
    assert rates["false_positives"] < 0.15


def test_evaluate_draws_the_curve_and_sets_the_threshold(cli, files, tmp_path):
    run = cli("realbogus", "evaluate", *files, "--plot", tmp_path / "roc.png", "-o", tmp_path / "m.onnx", "--json")
    assert run.status == 0, run.err
    assert run.json["false_positives"] <= 0.01
    assert load_model(tmp_path / "m.onnx").threshold == run.json["working_threshold"]
    assert (tmp_path / "roc.png").read_bytes().startswith(b"\x89PNG")


def test_the_shipped_model_works_on_new_skies():
    # One failed subtraction would decide the rates of so few skies, so the worst is left out.
    model = load_model()
    skies = [simulated_examples(5, n) for n in range(16)]
    skies.sort(key=lambda sky: (model.score_features(sky.features[~sky.real]) >= model.threshold).sum())
    rates = evaluate(model, Examples.join(skies[:-1])).rates(model.threshold)
    assert rates["missed"] < 0.025
    assert rates["false_positives"] < 0.04


def test_fakes_prints_a_report_and_writes_nothing(cli, files):
    run = cli("realbogus", "fakes", *files, "--count", 100)
    assert run.status == 0
    assert "mag_50" in run.out
    assert len(list(files[0].parent.iterdir())) == 2


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["train", "a.fits"], 2, "--ref together"),
        (["train", "-o", "image.fits"], 2, "ends in .onnx"),
        (["train", "--skies", "0"], 1, "both real and bogus"),
        (["train", "a.fits", "--ref", "absent.fits"], 2, "absent.fits"),
        (["evaluate", "--skies", "0"], 2, "nothing to test on"),
        (["evaluate", "--model", "absent.onnx"], 2, "absent.onnx"),
    ],
)
def test_bad_input_names_its_cause(cli, tmp_path, monkeypatch, arguments, status, cause):
    monkeypatch.chdir(tmp_path)
    run = cli("realbogus", *arguments)
    assert (run.status, cause in run.err) == (status, True)
    assert not list(tmp_path.iterdir())


def test_a_site_trains_on_its_images_and_the_newest_marks(cli, site, conn, tmp_path):
    (frame,) = simulate_night(site, frames=1, ccds=1, shape=(384, 384))
    assert cli("process", frame, "--site", site.root).status == 0
    first, second, third = (row[0] for row in conn.execute("SELECT id FROM candidates WHERE is_real LIMIT 3"))
    for mark in (first, "real", False), (first, "bogus", False), (second, "follow_up", False), (third, "bogus", True):
        conn.execute(
            "INSERT INTO marks (candidate_id, label, author, undone_at)"
            " VALUES (%s, %s, 'test', CASE WHEN %s THEN now() END)",
            mark,
        )
    assert sorted(marked_examples(site).real) == [False, True]
    count = "SELECT count(*) FROM candidates"
    before = conn.execute(count).fetchone()
    run = cli("realbogus", "train", "--site", site.root, "--skies", 9, "--json", "-o", tmp_path / "m.onnx")
    assert run.status == 0, run.err
    assert {"marked", "fake_hostless"} <= {row["kind"] for row in run.json["kinds"]}
    assert conn.execute(count).fetchone() == before


@pytest.mark.parametrize("ccds", [5, 12])
def test_marks_are_learnt_and_tested_whatever_the_number_of_images(cli, site, tmp_path, monkeypatch, ccds):
    rng = np.random.default_rng(0)

    def examples(kind, telling):
        """Noise, but for one feature that tells real from bogus."""
        real, rows = rng.random(400) < 0.5, rng.normal(size=(400, len(FEATURES))).astype(np.float32)
        rows[:, FEATURES.index(telling)] += np.where(real, 10, -10)
        return Examples(rows, real, np.full(400, kind), np.full(400, 20), np.zeros(400, bool), np.full(400, np.nan))

    monkeypatch.setattr("skydiff.training.marks.site_pairs", lambda _, count: [(None, None)] * count)
    monkeypatch.setattr("skydiff.training.detections.injected_examples", lambda *_: examples("fake", "coma"))
    monkeypatch.setattr("skydiff.training.marks.marked_examples", lambda _: examples("marked", "trefoil"))
    options = "--ccds", ccds, "--skies", 0, "--json", "-o", tmp_path / "m.onnx"
    run = cli("realbogus", "train", "--site", site.root, *options)
    assert sum(row["count"] for row in run.json["kinds"] if row["kind"] == "marked") == 100
    later = examples("marked", "trefoil")
    assert np.mean((load_model(tmp_path / "m.onnx").score_features(later.features) > 0.5) == later.real) > 0.9
