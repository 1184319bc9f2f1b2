"""What a released skydiff stored opens whole under every later migration."""

import hashlib
import json
import shutil
from datetime import date
from pathlib import Path

import pytest

from scheduler.operations.backup import Backup
from scheduler.operations.vault import Vault
from skydiff import db
from skydiff.db import migrate
from skydiff.db.cluster import Cluster
from skydiff.db.cutouts import read_cutouts
from skydiff.site import Site

# A change to the schema is a new file. Add each to this list when it is released.
RELEASED = {
    "0001_sky.sql": "39f4e84c40ea2d32",
    "0002_work.sql": "a33eeb3f4050dd2c",
    "0003_products.sql": "bc8f4f14f3237219",
    "0004_results.sql": "3f7f6c2ad3c642a5",
    "0010_operations.sql": "8648db3a79eabaf7",
    "0020_ensembles.sql": "7b09357c83f0e3a0",
    "0021_ensemble_creation.sql": "93d3249989cad116",
    "0022_ensemble_rules.sql": "f821bc5f9e462a8b",
    "0040_alerts.sql": "534f1640de749bc6",
    "0041_broker.sql": "c1ae3a66387eec1a",
    "0050_filters.sql": "d15f798816d985b4",
    "0051_stages.sql": "0a48cdb4f0d90504",
    "0060_web.sql": "87aa1c0acbb75271",
}
LATER = "ALTER TABLE cutouts ADD note text; ALTER TABLE candidates ADD note text NOT NULL DEFAULT ''"
COLUMNS = """
    SELECT relname, string_agg(quote_ident(attname), ', ' ORDER BY attnum)
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0
    WHERE relnamespace = 'public'::regnamespace AND relkind = 'r' AND relpersistence = 'p' GROUP BY 1"""


def contents(conn, columns):
    """A migration may mend the rules that skydiff ships."""
    own = {"ensemble_rules": "WHERE author <> 'skydiff'"}
    return {
        table: set(conn.execute(f"SELECT ROW({names})::text FROM {table} {own.get(table, '')}"))
        for table, names in columns.items()
    }


def test_released_migrations_are_unchanged_and_new_ones_come_after_them():
    found = {path.name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in migrate.FOLDER.glob("*.sql")}
    assert {name: digest for name, digest in found.items() if name <= max(RELEASED)} == RELEASED


@pytest.fixture
def assert_whole(site, conn, configure, monkeypatch, tmp_path, cli):
    """Leaves `site` and its backup at 0060, with today's migrations and one more still to come."""
    today, folder = migrate.FOLDER, tmp_path / "migrations"
    shutil.copytree(today, folder, ignore=lambda _, names: set(names) - set(RELEASED))
    monkeypatch.setattr(migrate, "FOLDER", folder)
    conn.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    migrate.migrate(conn)
    conn.execute(Path(__file__).with_name("rows_at_0060.sql").read_bytes())
    columns = dict(conn.execute(COLUMNS).fetchall())
    before = contents(conn, columns)
    assert all(before.values())
    for name in ("raw/2026-12-25/é.fits", "calibrations/bias.fits", "references/100.fits"):
        (site.root / name).parent.mkdir(parents=True)
        (site.root / name).write_bytes(b"raw")
    configure("[night]\ntest_restore = false")
    assert [step.status for step in Backup(site, Vault(site.root / "backup"), ()).run(conn)] == ["ok", "skipped"]
    shutil.copytree(today, folder, dirs_exist_ok=True)
    (folder / "9999_later.sql").write_text(LATER)

    def check(opened):
        (candidate,) = cli("candidates", "--site", opened.root, "--json").json
        assert (candidate["frame"], candidate["object"]) == ("é.fits", "SKY26aaaaaaa")
        with db.connect(opened, migrate=False) as now:
            after = contents(now, columns)
            assert [table for table, rows in before.items() if not rows <= after[table]] == []
            assert db.value(now, "SELECT max(name) FROM schema_migrations") == "9999_later"
            assert read_cutouts(now, date(2026, 12, 25), [1])[1].ravel().tolist() == [1, 2, 3]
            assert db.value(now, "SELECT nextval('candidates_id_seq')") == 2
        assert (opened.root / "raw/2026-12-25/é.fits").read_bytes() == b"raw"

    return check


def test_a_database_at_0060_opens_whole(site, assert_whole):
    assert_whole(site)


def test_a_backup_made_at_0060_is_restored_whole(site, assert_whole, cli, tmp_path):
    (path,) = site.root.glob("backup/snapshots/*")
    made = json.loads(path.read_text())
    released = {key: made[key] for key in ("name", "site", "identity", "rows", "dump", "cutouts", "files")}
    path.write_text(json.dumps(released | {"format": 1, "version": "0.1.0"}))
    restored = Site(tmp_path / "restored")
    try:
        result = cli("night", "restore", site.root / "backup", "--to", restored.root)
        assert result.status == 0, result.out + result.err
        with db.connect(restored, migrate=False) as conn:
            conn.execute("UPDATE scheduler_state SET stopped_at = NULL")  # a restore marks the scheduler as stopped
        assert_whole(restored)
    finally:
        Cluster(restored.root / "database").stop(mode="immediate")
