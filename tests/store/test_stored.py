"""What any release stored is restored and served whole: models, money, files and waiting work."""

import contextlib
import json
import tarfile

import pytest

from sublet.billing.money import format_usd
from sublet.store import rows
from sublet.store.database import Database
from testbed.batches import wait_for
from testbed.server import Server, Tenant, wait_until
from tests.billing.books import read
from tests.store import stored


def unpack(archive, folder):
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    return json.loads((folder / "expected.json").read_text())


def as_far_as(recorded, now):
    """`now`, without the fields that were added since."""
    if isinstance(recorded, dict) and isinstance(now, dict):
        return {name: as_far_as(recorded[name], now[name]) for name in now if name in recorded}
    if isinstance(recorded, list) and isinstance(now, list) and len(recorded) == len(now):
        return list(map(as_far_as, recorded, now))
    return now


def test_todays_formats_have_an_archive_with_rows_in_every_table(tmp_path):
    assert stored.CURRENT.exists(), "A format has a new version: python -m tests.store.stored"
    unpack(stored.CURRENT, tmp_path)
    with contextlib.closing(Database(tmp_path / "backup" / "sublet.db")) as database:
        assert [name for name, count in read(database, rows.counts).items() if not count] == []


@pytest.mark.parametrize("form", ["backup", "data folder"])
@pytest.mark.parametrize("archive", sorted(stored.FOLDER.glob("*.xz")), ids=lambda path: path.name)
def test_what_any_release_stored_still_serves(archive, form, tmp_path):
    expected = unpack(archive, tmp_path)
    # With no pre-loading every function stays cold, as it was recorded.
    server = Server(tmp_path, "--device", "cpu", SUBLET_PRELOAD="false")
    if form == "backup":
        server.cli_json("restore", tmp_path / "backup")
    else:  # which a backup is laid out as
        (tmp_path / "backup").rename(server.data)
        (server.data / "manifest.json").unlink()
    with server:
        tenant = Tenant(server.url, "acme", expected["key"])
        for path, recorded in expected["views"].items():
            now = (server.admin if path.startswith("/admin") else tenant).get(path)
            assert as_far_as(recorded, now) == recorded, path
        for model, recorded in expected["answers"].items():
            now = as_far_as(recorded, stored.likeliest(tenant, model, 20))
            assert now == pytest.approx(recorded, abs=stored.TOLERANCES[model]), model
        assert stored.embedding(tenant) == pytest.approx(expected["embedding"], abs=1e-4)
        for model, recorded in expected.get("classes", {}).items():
            assert stored.probabilities(tenant, model) == pytest.approx(recorded, abs=0.01), model
        conversation = expected["conversation"]
        assert stored.continued_tokens(tenant, conversation["id"]) == conversation["tokens"]
        check_unfinished(server, **expected["unfinished"])
        assert server.admin.get("/admin/ledger")["ok"]


def check_unfinished(server, key, batch, build):
    tenant = Tenant(server.url, "globex", key)
    assert tenant.get("/v1/usage/waiting")["cost"] == format_usd(stored.JOURNAL_PICOUSD)
    ended = wait_for(tenant.openai, tenant.openai.batches.retrieve(batch))
    first, second = tenant.openai.files.content(ended.output_file_id).content.splitlines(True)
    assert (first, json.loads(second)["custom_id"]) == (stored.FIRST_RESULT, "1")
    # Its spec was understood. A backup leaves out its files.
    assert wait_until(lambda: tenant.get(build)["error"])["code"] == "upload_lost"
