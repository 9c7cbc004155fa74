import logging
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evoseed_ray import EvoSeedError
from evoseed_ray.core.errors import unknown
from evoseed_ray.core.log import log
from evoseed_ray.core.redaction import hide_secrets, shareable

secrets = st.text("abcXYZ019/+=%&_-~!*", max_size=12).map(lambda text: f"{text}SECRET{text}")


@given(
    secrets,
    st.sampled_from(
        ["s3://KEY:1/{}@bucket/run", "http://u:p?{}@h/f", "https://h:8/f.pkl?sig={}", "http://h/f#{}", "/f?t={}"]
    ),
)
def test_no_secret_of_a_url_survives(secret, form):
    for text in (form, f"cannot read '{form}': no", f"edm:{form} failed ({form})."):
        assert "SECRET" not in hide_secrets(text.replace("{}", secret))
    assert "SECRET" not in str(EvoSeedError(form.format(secret)))


@pytest.mark.parametrize(
    "text", ["8/255", "3/4 = 75%", "https://example.org/a/b/c/d. Is it?", "http://h:80/p@v1", "a/b/c/d.py:build", "~/a"]
)
def test_other_text_is_left_alone(text):
    assert shareable(text) == text


def test_absolute_paths_are_shortened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/some one")
    monkeypatch.setenv("EVOSEED_CACHE", "/mnt/cache")
    text = (
        f'File "{tmp_path}/a/m.py", /home/some one/b.pt, edm:/mnt/cache/edm/c.pkl and file:///srv/alice/work/net/d.py:f'
    )
    assert shareable(text) == 'File "a/m.py", ~/b.pt, edm:$EVOSEED_CACHE/edm/c.pkl and …/net/d.py:f'


def test_messages_are_redacted_and_can_be_routed(caplog, capsys):
    log.info("from %s", "https://h/f?token=SECRET")
    assert (caplog.record_tuples, capsys.readouterr().err) == ([("evoseed_ray", logging.INFO, "from https://h/f")], "")


def test_messages_are_printed_where_the_program_has_no_handler():
    code = "from evoseed_ray.core.log import log; log.warning('mind this')"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).stderr == b"warning: mind this\n"


def test_only_a_similar_name_is_suggested():
    models = ["nets.py:resnet20_linf8", "shared/resnets.py:resnet20"]
    assert "did you mean 'shared/resnets.py:resnet20'" in str(unknown("classifier", "resnet20", models))
    assert str(unknown("colour", "sepia", ["red", "blue"])).endswith("the choices are red, blue")
