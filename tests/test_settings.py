import os

import pytest

from sublet.errors import InvalidInput
from sublet.settings import Settings

CONFIG = 'port = 9000\r\npreload = false\r\nhost = "file"\r\nmemory = 4000000\r\nadmin_key = "k"'


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"SUBLET_CONFIG": str(tmp_path / "sublet.toml")})
    return tmp_path / "sublet.toml"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_gives_settings_and_variables_overrule_it(config, encoding):
    config.write_bytes(CONFIG.encode(encoding))
    os.environ["SUBLET_HOST"] = "variable"
    wanted = Settings(port=9000, preload=False, host="variable", memory="4000000")
    assert (Settings.from_environment(), os.environ["SUBLET_ADMIN_KEY"]) == (wanted, "k")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("prot = 1", "'prot', which is not a setting"),
        ("port = [1]", "port must be a string"),
        ("port = 'many'", "SUBLET_PORT"),
        ("port = ", "cannot be read as TOML"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(config, text, cause):
    config.write_text(text)
    with pytest.raises(InvalidInput, match=cause):
        Settings.from_environment()


def test_a_file_in_another_encoding_is_refused_with_the_cure(config):
    config.write_text(CONFIG, "utf-16")
    with pytest.raises(InvalidInput, match="Save it as UTF-8"):
        Settings.from_environment()


def test_a_baseline_is_named_only_when_it_is_chosen():
    assert Settings(preload=False).baselines() == []
    assert Settings(policy="fcfs").baselines() == ["SUBLET_POLICY"]
