import gc
from dataclasses import replace

import cma
import numpy as np
import pytest
import torch
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

from evoseed_ray import attack, load_classifier
from evoseed_ray.core.images import from_png
from evoseed_ray.core.specs import Search
from evoseed_ray.search import Gradient, Gradients, Problem, Scores
from evoseed_ray.search.covariance import Factor, FullCovariance
from evoseed_ray.search.evoseed import optimiser
from evoseed_ray.search.gradient_estimate import descent
from evoseed_ray.search.registry import STRATEGIES

SMALL = {"eps": 0.8, "attacks": 12, "population": 8, "generations": 12, "precision": "float32", "progress": False}


def built_in(name):
    return STRATEGIES[name].function


def problem(shape=(1, 8, 8), **search):
    z = np.random.default_rng(0).standard_normal(shape, np.float32)
    return Problem(z, z / 8 + 0.5, 5.0, 0.1, Search(**search), np.random.default_rng(1))


@pytest.mark.parametrize("target", [None, "bottom"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_gives_true_and_repeatable_rows(strategy, target):
    found, again = (attack(toys.bands(), toys.weak(), strategy=strategy, target=target, **SMALL) for _ in range(2))
    assert len(found) == 12
    for result, twin in zip(found, again, strict=True):
        prediction = toys.weak()(torch.from_numpy(from_png(result.image))[None]).argmax()
        assert result.prediction == prediction
        assert result.success == (prediction == 2 if target else prediction != result.label)
        assert result.label != result.target
        assert np.abs(result.seed - result.start_seed).max() <= 0.8
        assert result.generator_calls - result.draws <= 96
        assert len(result.history) == result.generations
        assert np.array_equal(result.seed, twin.seed)
    if strategy in ("evoseed", "probe", "gradient"):
        assert sum(result.success for result in found) >= 6


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_no_strategy_draws_from_a_global_stream(strategy):
    before, steps = np.random.get_state()[1:3], built_in(strategy)(problem((1, 18, 18)))
    request, rng = next(steps), np.random.default_rng(0)
    for _ in range(8):
        if isinstance(request, Gradient):
            gradients = Gradients(np.ones(1), rng.random(1) + 1, rng.standard_normal((1, 1, 18, 18)))
            request = steps.send([gradients] * len(request.image) if request.image.ndim == 4 else gradients)
            continue
        count = len(getattr(request, "offsets", getattr(request, "images", None)))
        request = steps.send(Scores(rng.random(count) + 1, np.zeros(count, bool), None, rng.random((count, 1, 18, 18))))
    assert all(np.array_equal(a, b) for a, b in zip(before, np.random.get_state()[1:3], strict=True))


def test_randseed_moves_each_coordinate_on_its_own_and_randshift_all_as_one():
    seed, shift = (next(built_in(name)(problem())).offsets for name in ("randseed", "randshift"))
    assert seed.std(1).min() > 0.04
    assert shift.std(1).max() < 1e-12 < 0.04 < shift.std(0).min()


def test_our_covariance_gives_pycmas_own_search():
    """Stock pycma is handed the normals that its own root of the covariance turns into our samples."""
    task, samples = problem((1, 18, 18)), []
    z, slopes = task.seed.ravel().astype(float), np.sin(np.arange(324))

    options, rng = {"bounds": [z - 0.1, z + 0.1], "popsize": 28, "verbose": -9, "seed": np.nan}, problem().rng
    stock = cma.CMAEvolutionStrategy(z, 1.0, options | {"randn": lambda *shape: rng.standard_normal(shape)})
    stock.sm.randn = lambda *_: samples.pop() @ stock.sm.B / stock.sm.D
    with optimiser(task, task.seed, diagonal=False) as ours:
        sample, ours.sm.rng = ours.sm.sample, np.random.default_rng(2)
        ours.sm.sample = lambda count: samples.append(drawn := sample(count)) or drawn.copy()
        for _ in range(40):
            populations = []
            for strategy in (ours, stock):
                populations.append(population := strategy.ask())
                strategy.tell(population, [float(slopes @ x + 3 * np.sum((x - z) ** 2)) for x in population])
            assert np.allclose(*populations, rtol=0, atol=1e-9)
        assert ours.sigma == pytest.approx(stock.sigma)
        assert stock.sm.count_eigen > 10
        root = ours.sm.factor.times(np.eye(324))
        assert np.allclose(root @ root.T, stock.sm.B * stock.sm.D**2 @ stock.sm.B.T, rtol=0, atol=1e-9)


def test_samples_are_the_factor_times_fresh_normals():
    covariance, twin = FullCovariance(300, np.random.default_rng(0)), np.random.default_rng(0)
    direction = np.full(300, 300**-0.5)
    covariance.update([100 * direction], [0.01])
    samples = covariance.sample(2000)
    assert np.var(samples @ direction) == pytest.approx(101, rel=0.1)
    assert np.allclose(covariance.transform_inverse(samples), twin.standard_normal((2000, 300)))


@settings(max_examples=15)
@given(size=st.integers(1, 400), seed=st.integers(0, 99))
def test_a_factor_multiplies_and_solves_at_any_size(size, seed):
    rng = np.random.default_rng(seed)
    vectors, columns = rng.standard_normal((2, size, 5))
    matrix = np.eye(size) + vectors @ vectors.T
    factor = Factor([matrix[first : first + 128, : first + 128] for first in range(0, size, 128)])
    assert np.allclose(factor.times(columns), np.linalg.cholesky(matrix) @ columns)
    assert np.allclose(factor.solve(factor.times(columns)), columns)


def test_the_covariance_is_diagonal_above_4096_dimensions_unless_set():
    assert [Search().diagonal(n) for n in (3072, 12288)] == [False, True]
    assert not Search(covariance="full").diagonal(12288)


def test_probes_recover_the_gradient_of_a_linear_loss():
    weights = np.random.default_rng(0).standard_normal((3, 6, 10))
    steps = descent(np.full(weights.shape, 0.5, np.float32), 999, 999, np.random.default_rng(0))
    losses = (next(steps).images * weights).sum((1, 2, 3))
    with pytest.raises(StopIteration) as end:
        steps.send(Scores(losses, None, None, None))
    assert np.corrcoef(end.value.value.ravel(), -weights.ravel())[0, 1] > 0.98


@pytest.mark.parametrize("max_probes", [0, 200])
def test_probe_keeps_to_its_cap_and_goes_on_with_cma(max_probes):
    found = attack(toys.bands(), toys.weak(), strategy="probe", max_probes=max_probes, **SMALL)
    assert max(result.classifier_calls - result.generator_calls for result in found) == max_probes
    assert sum(result.success for result in found) >= 6


@pytest.mark.parametrize("strategy", ["probe", "gradient"])
@pytest.mark.parametrize("shape", [(4, 6, 6), (144,)])
def test_our_strategies_search_a_latent_seed(shape, strategy):
    def generator(seeds, labels):
        pixels = torch.pixel_shuffle(seeds, 2) if seeds.ndim == 4 else seeds.view(-1, 1, 12, 12)
        return toys.bands()(pixels, labels)

    generator.seed_shape, generator.num_classes = shape, 3
    found = attack(generator, toys.weak(), strategy=strategy, **SMALL)
    assert not found.errors
    assert sum(result.success for result in found) >= 4


@pytest.mark.slow
def test_on_trained_models_probe_finds_what_evoseed_does_with_far_fewer_images():
    judge, figures = load_classifier("mini-judge"), {}
    for strategy in ("evoseed", "probe"):
        found = attack(
            "mini-vp",
            "mini-standard",
            strategy=strategy,
            eps=0.3,
            attacks=12,
            generations=15,
            precision="float32",
            progress=False,
        )
        valid = sum(r.success and int(judge(from_png(r.image)[None]).argmax()) == r.label for r in found)
        figures[strategy] = valid, sum(result.generator_calls for result in found)
    assert figures["probe"][0] >= figures["evoseed"][0] - 1 > 0
    assert figures["probe"][1] < figures["evoseed"][1] / 2


@pytest.mark.slow
def test_a_finished_search_frees_its_covariance_without_the_garbage_collector():
    def covariances():
        return sum(type(thing) is FullCovariance for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        before = covariances()
        steps = built_in("evoseed")(problem((1, 18, 18)))
        next(steps)
        assert covariances() == before + 1
        steps.close()
        assert covariances() == before
    finally:
        gc.enable()


@pytest.mark.parametrize("population", [2, 3, 5])
def test_evoseed_runs_with_a_tiny_population_on_a_large_seed(population):
    steps = built_in("evoseed")(problem((1, 20, 20), population=population))
    request = next(steps)
    for _ in range(6):
        request = steps.send(Scores(request.offsets.sum(1), None, None, None))
    assert len(request.offsets) == population


@pytest.mark.parametrize(("diagonal", "population"), [(False, 8), (True, 8), (False, 4)])
def test_the_vectorised_optimiser_gives_pycmas_bits(diagonal, population, monkeypatch):
    def get_offsets():
        search = Search(population=population, covariance="diagonal" if diagonal else "full")
        steps = built_in("evoseed")(replace(problem((1, 18, 18)), search=search, rng=np.random.default_rng(0)))
        offsets = [next(steps).offsets]
        for _ in range(30):
            offsets.append(steps.send(Scores(offsets[-1][:, :40].sum(1), None, None, None)).offsets)
        return np.stack(offsets)

    actual = get_offsets()
    monkeypatch.setattr("evoseed_ray.search.optimiser.VectorisedStrategy", cma.CMAEvolutionStrategy)
    assert np.array_equal(actual, get_offsets())
