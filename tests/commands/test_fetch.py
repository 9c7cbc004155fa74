"""`evoseed fetch` fills the caches for a machine that has no internet."""

import pytest
from conftest import shared, toy_job
from file_server import file_server

from evoseed_ray import EvoSeedError, load_generator
from evoseed_ray.commands.fetch import fetch

pytestmark = pytest.mark.slow


def test_a_fetched_model_loads_when_its_server_is_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("EVOSEED_CACHE", str(tmp_path))
    with file_server(net=[shared("edm/small-vp.pkl").read_bytes()]) as server:
        model = f"edm:{server.url}/net?token=SECRET"
        assert "is in the caches" in fetch(toy_job(generators=model, runtime={"device": "cuda"}))
    assert (load_generator(model).seed_shape, server.count("net")) == ((3, 32, 32), 1)


@pytest.mark.parametrize(
    ("score", "wanted"),
    [
        ({"features": "inception"}, "weights-inception"),
        ({"reference": "cifar10", "judge": "mini-judge", "features": "none"}, "cifar-10-python"),
        ({"classifiers": "robustbench:Linf/Standard"}, "drive.google.com"),
    ],
)
def test_what_scoring_needs_is_fetched_too(score, wanted, offline, tmp_path, monkeypatch):
    monkeypatch.setenv("EVOSEED_CACHE", str(tmp_path))
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    with pytest.raises(EvoSeedError, match=f"could not download .*{wanted}"):
        fetch(toy_job(score=score))
