import csv
import json
import re
import shutil
import sys
import tomllib
from datetime import UTC, date, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.new_site import write_slurm_files
from scheduler.operations import closing, vault
from scheduler.operations.restore import with_database
from skydiff import db
from skydiff.db.cluster import Cluster
from skydiff.db.cutouts import open_night
from skydiff.objects.lightcurve import site_lightcurve
from skydiff.site import Site
from tests.operations import made

NIGHT = date(2026, 12, 25)
QUICK = "[night]\ntest_restore = false\nstack = false\n"
KEEP = "keep_rejects_days = 5\nkeep_cutouts_days = 10\nkeep_differences_days = 10\n"


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Sets the time, by default to the afternoon after the night. Noon at Palomar is 19:47 UTC."""

    class Clock(datetime):
        time = datetime(2026, 12, 26, 20, 30, tzinfo=UTC)

        @classmethod
        def now(cls, zone=None):
            cls.time += timedelta(milliseconds=1)
            return cls.time

    monkeypatch.setattr(closing, "datetime", Clock)
    monkeypatch.setattr(vault, "datetime", Clock)
    return Clock


def query(site, text):
    with db.connect(Site(site.root)) as conn:
        return conn.execute(text).fetchall()


def contents(site):
    tables = ("frames", "subtractions", "candidates", "cutouts", "objects", "alerts", "marks", "reference_images")
    rows = {name: query(site, f"SELECT md5(t::text) FROM {name} t ORDER BY 1") for name in tables}
    paths = [
        path
        for name in ("raw", "products", "references", "calibrations")
        for path in site.root.glob(f"{name}/**/*.fits")
    ]
    return rows | {str(path.relative_to(site.root)): path.read_bytes() for path in paths}


def spoil(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def test_a_night_is_closed_mailed_once_and_restored(observed, configure, outcomes, mailbox, cli, tmp_path):
    configure(
        f"{mailbox.settings}[night]\nmail_to = ['a@example.org', 'b@example.org']\nbackup_folder = '{tmp_path}/vault'"
    )
    found = outcomes("night", "close")
    assert {found[name]["status"] for name in ("stack", "compress", "backup", "test restore", "report", "mail")} == {
        "ok"
    }
    assert found["stack"]["detail"] == "1 stack" and found["compress"]["detail"].startswith("4 of 4")
    (message,) = mailbox.messages
    assert "3 frames (3 done)" in message["Subject"] and mailbox.recipients == [["a@example.org", "b@example.org"]]
    images = {part["Content-ID"][1:-1] for part in message.walk() if part.get_content_type() == "image/png"}
    assert set(re.findall('src="cid:(.*?)"', message.get_body(["html"]).get_content())) == images and len(images) > 10

    before = contents(observed)
    configure("test_restore = false")
    assert "report" not in outcomes("night", "close")
    assert outcomes("night", "close", "--night", NIGHT)["mail"]["detail"] == "sent before"
    assert contents(observed) == before and len(list(tmp_path.glob("vault/snapshots/*"))) == 1

    restored = Site(tmp_path / "new site")
    try:
        assert cli("night", "restore", tmp_path / "vault", "--to", restored.root).status == 0
        assert restored.tables["database"]["url"] == ""
        assert contents(restored) == before
        assert cli("night", "restore", tmp_path / "vault", "--to", restored.root).status == 2
        assert "still exists" in cli("night", "close", "--site", restored.root, "--night", NIGHT).err
        assert cli("process", next(restored.root.glob("raw/*/*")), "--site", restored.root).status == 0
        assert contents(observed) == before
    finally:
        Cluster(restored.root / "database").stop(mode="immediate")


def test_a_night_ends_at_local_noon_and_reopens_when_it_changes(site, conn, configure, outcomes, clock, mailbox):
    configure(f"{mailbox.settings}{QUICK}mail_to = 'a@example.org'")
    made.frame(conn, NIGHT, 0, state="queued")
    clock.time = datetime(2026, 12, 26, 19, 40, tzinfo=UTC)
    assert "until noon" in outcomes("night", "close")["close"]["detail"]
    clock.time += timedelta(minutes=10)
    assert outcomes("night", "close")["frames"]["status"] == "warning"
    conn.execute("UPDATE frames SET state = 'failed'")
    outcomes("night", "close")
    conn.execute("UPDATE scheduler_state SET started_at = '2026-12-26 22:00', heartbeat_at = '2026-12-27 13:00'")
    clock.time += timedelta(days=1)
    outcomes("night", "close")
    subjects = [message["Subject"].split("] ")[1].split(" frame")[0] for message in mailbox.messages]
    assert subjects == ["Night of 2026-12-25: 1", "Updated: Night of 2026-12-25: 1", "Night of 2026-12-26: 0"]


def test_failed_steps_sound_the_alarm_and_are_tried_again(site, conn, configure, outcomes, mailbox, tmp_path):
    configure(f"[alarms]\ncommand = 'cat > told'\n{mailbox.settings}{QUICK}{KEEP}mail_to = 'a@example.org'")
    configure(f"backup_folder = '{tmp_path}/disk/vault'")
    made.frame(conn, NIGHT, 0)
    mailbox.stop()
    found = outcomes("night", "close", status=1)
    assert [found[name]["status"] for name in ("backup", "mail", "retention")] == ["failed", "failed", "warning"]
    assert "mounted" in (site.root / "told").read_text() and (site.root / "reports" / f"{NIGHT}.html").exists()
    mailbox.start()
    (tmp_path / "disk").mkdir()
    assert outcomes("night", "close")["mail"]["status"] == "ok"


def test_a_backup_on_the_sites_disk_leaves_room_for_the_next_night(site, conn, configure, outcomes):
    configure(QUICK)
    made.frame(conn, NIGHT, 0, size_bytes=shutil.disk_usage(site.root).total)
    assert "another disk" in outcomes("night", "close", status=1)["backup"]["detail"]


def test_only_one_closes_at_a_time(conn, outcomes):
    conn.execute("SELECT pg_advisory_lock(hashtext('skydiff night close'))")
    assert list(outcomes("night", "close")) == ["close"]


def test_damage_is_found_and_mended_in_both_directions(observed, configure, outcomes, clock):
    configure(QUICK)
    outcomes("night", "close")
    before = contents(observed)
    spoil(sorted(observed.root.glob("backup/files/references/*"))[0])
    found = outcomes("night", "verify", status=1)
    assert "references/" in found["checksums"]["detail"] and found["test restore"]["status"] == "ok"
    spoilt, lost, _ = sorted(observed.root.glob("raw/*/*"))
    spoil(spoilt)
    lost.unlink()
    for _ in range(2):
        assert outcomes("night", "close")["backup"]["status"] == "warning"
    spoilt.unlink()
    shutil.rmtree(observed.root / "references")
    assert outcomes("night", "restore", "--missing")["files"]["detail"].startswith("3 files")
    assert contents(observed) == before


def test_verify_restores_the_newest_nights_cutouts(observed, configure, outcomes):
    configure(QUICK)
    with db.connect(observed) as conn:
        open_night(conn, earlier := NIGHT - timedelta(days=1))
        conn.execute("UPDATE cutouts SET night = %s WHERE candidate_id = (SELECT min(id) FROM candidates)", [earlier])
    outcomes("night", "close")
    (path,) = observed.root.glob("backup/snapshots/*.json")
    snapshot = json.loads(path.read_text())
    snapshot["cutouts"] = {str(night): snapshot["cutouts"][str(night)] for night in (NIGHT, earlier)}
    path.write_text(json.dumps(snapshot))
    rows = sum(snapshot["rows"].values()) + snapshot["cutouts"][str(NIGHT)]["rows"]
    assert outcomes("night", "verify")["test restore"]["detail"].startswith(f"{rows:,} rows")


def test_restoring_into_a_server_survives_a_damaged_file(observed, configure, outcomes, make_site, cli, tmp_path):
    configure(QUICK)
    outcomes("night", "close")
    spoil(sorted(observed.root.glob("backup/files/raw/*/*"))[0])
    restore = ("night", "restore", "--to", tmp_path / "new", "--database-url")
    assert "has tables" in cli(*restore, db.conninfo(observed), "--site", observed.root).err
    empty = make_site()
    with db.connect(empty) as conn:
        conn.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    found = outcomes(*restore, db.conninfo(empty), status=1)
    assert found["files"]["status"] == "failed" and found["cutouts"]["status"] == "ok"
    before, after = contents(observed), contents(Site(tmp_path / "new"))
    assert len(after) == len(before) - 1 and all(before[key] == value for key, value in after.items())


def test_a_restored_sites_scripts_name_its_own_folder_and_python(site, configure, outcomes, monkeypatch, tmp_path):
    configure(QUICK)
    with monkeypatch.context() as former:
        former.setattr(sys, "executable", f"{site.root}/lost venv/python")
        write_slurm_files(site)
    own = f"0 9 * * * du {site.root}-logs\n"
    with (site.root / "slurm/crontab").open("a") as crontab:
        crontab.write(own)
    (site.root / "slurm/job.sbatch").chmod(0o750)
    outcomes("night", "close")
    restored = Site(tmp_path / "it's 100% new")
    try:
        outcomes("night", "restore", "--to", restored.root)
    finally:
        Cluster(restored.root / "database").stop(mode="immediate")
    assert (restored.root / "slurm/job.sbatch").stat().st_mode & 0o777 == 0o750
    found = {path.name: path.read_text() for path in (restored.root / "slurm").iterdir()}
    shutil.rmtree(restored.root / "slurm")
    write_slurm_files(restored)
    fresh = {path.name: path.read_text() for path in (restored.root / "slurm").iterdir()}
    assert found == fresh | {"crontab": fresh["crontab"] + own}


def test_a_new_database_cannot_push_out_the_backup(site, conn, configure, outcomes, clock):
    configure(f"{QUICK}snapshots = 2")
    (site.root / "backup/files/database").mkdir(parents=True)
    (site.root / "backup/files/database/of-a-killed-run.skydiff.dump").touch()
    for _ in range(3):
        clock.time += timedelta(days=1)
        outcomes("night", "close")
        outcomes("night", "close")
    names = vault.Vault(site.root / "backup").names()
    assert [name[:8] for name in names] == ["20261228", "20261229"]
    kept = vault.Vault(site.root / "backup")
    dumps = {kept.path(vault.DUMP, kept.snapshot(name).dump) for name in names}
    assert set(site.root.glob("backup/files/database/*.dump")) == dumps
    conn.execute("UPDATE site_identity SET id = DEFAULT")
    assert "another database" in outcomes("night", "close", status=1)["backup"]["detail"]
    assert vault.Vault(site.root / "backup").names() == names


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format": 99}, "newer skydiff"), ({"files": {"../x": ["0", 1, 1]}}, "outside"), ({"rows": 3}, "damaged")],
)
def test_a_snapshot_that_cannot_be_used(site, configure, outcomes, cli, tmp_path, change, cause):
    configure(QUICK)
    outcomes("night", "close")
    (path,) = site.root.glob("backup/snapshots/*")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    assert cause in cli("night", "restore", site.root / "backup", "--to", tmp_path / "new").err
    assert not (tmp_path / "new").exists()


def test_retention_is_off_by_default_then_removes_only_what_is_old(observed, configure, outcomes, clock):
    configure(f"{QUICK}compression = 'none'")
    (marked,) = query(
        observed,
        "INSERT INTO marks (candidate_id, label, author) SELECT min(id), 'bogus', 'a' "
        "FROM candidates WHERE NOT is_real RETURNING candidate_id",
    )
    before, start = contents(observed), clock.time
    clock.time += timedelta(days=1000)
    outcomes("night", "close")
    assert contents(observed) == before
    shutil.rmtree(observed.root / "backup")

    configure(KEEP)
    clock.time = start + timedelta(days=4)
    outcomes("night", "close")
    assert contents(observed) == before
    rejects = set(query(observed, "SELECT id FROM candidates WHERE NOT is_real")) - {marked}
    stay = set(query(observed, "SELECT id FROM candidates")) - rejects
    clock.time += timedelta(days=1)
    assert f"removed {len(rejects)} rejects" in outcomes("night", "close")["retention"]["detail"]
    assert (
        set(query(observed, "SELECT id FROM candidates"))
        == set(query(observed, "SELECT candidate_id FROM cutouts"))
        == stay
    )
    (archive,) = observed.root.glob("backup/files/database/*/*.rejects.csv")
    assert rejects and {(int(row["id"]),) for row in csv.DictReader(archive.read_text().splitlines())} == rejects

    clock.time += timedelta(days=5)
    outcomes("night", "close")
    assert query(observed, "SELECT candidate_id FROM cutouts") == [marked]
    assert not list(observed.root.glob("products/**/*.fits")) and len(list(observed.root.glob("raw/*/*"))) == 3
    assert len(list(observed.root.glob("backup/files/products/**/*.fits"))) == 3
    with db.connect(observed) as conn:
        place = conn.execute('SELECT ra, "dec" FROM objects LIMIT 1').fetchone()
        assert any(point.flux for point in site_lightcurve(observed, conn, *place))
    assert outcomes("night", "close")["backup"]["status"] == "ok"


@pytest.mark.parametrize("pattern", ["database/*/*.copy", "products/*/frame1/*"])
def test_retention_spares_what_the_backup_has_damaged(observed, configure, outcomes, clock, pattern):
    configure(f"{QUICK}keep_differences_days = 10\n" + "keep_cutouts_days = 10" * ("copy" in pattern))
    outcomes("night", "close")
    before = contents(observed)
    spoil(next(observed.root.glob(f"backup/files/{pattern}")))
    clock.time += timedelta(days=30)
    assert outcomes("night", "close", status=1)["retention"]["status"] == "failed"
    assert contents(observed) == before


@given(
    st.sampled_from(["", "[database]\n# url = ''\n", "[database] # it's here\nurl = 'old' # 'old'\n",
                     'database = {url = "old"}\n',
                     'database.url = """old"""\n', "[database]", "[database]\r\nurl='old'\r\n"]),
    st.sampled_from(["", "\n[mail]\nuser = 'old'\n"]),
    st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), max_size=8),
)  # fmt: skip
def test_only_the_database_changes_in_restored_settings(head, tail, url):
    tables = tomllib.loads(with_database(head + tail, url))
    assert tables.get("database", {}).get("url", "") == url
    assert tables.get("mail") == tomllib.loads(tail).get("mail")
