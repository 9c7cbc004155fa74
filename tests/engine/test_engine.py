import re
import sys

import numpy as np
import pytest
import torch
import toys
from conftest import toy_cell
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from evoseed_ray import attack, load_classifier, load_generator
from evoseed_ray.core.images import from_png, to_pixels, to_png
from evoseed_ray.core.outcomes import Error, NoStart, Result
from evoseed_ray.core.specs import Attack, Search
from evoseed_ray.engine.evaluator import Evaluator
from evoseed_ray.engine.model_checks import check_pair
from evoseed_ray.engine.objective import log_odds
from evoseed_ray.engine.requests import Fidelity
from evoseed_ray.engine.scheduler import Scheduler
from evoseed_ray.engine.seeds import into_ball
from evoseed_ray.search import Classify, Render
from evoseed_ray.search.registry import STRATEGIES


def built_in(name):
    return STRATEGIES[name].function


def outcomes(strategy, generator=None, classifier=None, count=6, precision="float32", threads=0, **search):
    access, search = search.pop("access", "scores"), Search(**{"population": 8, "generations": 10} | search)
    pair = check_pair(
        load_generator(generator or toys.bands(), precision=precision),
        load_classifier(classifier or toys.weak(), precision="float32"),
        search,
        identified=(None, (1, 12, 12)),
    )
    scheduler = Scheduler(Evaluator(pair.generator), in_flight=4, threads=threads)
    scheduler.submit(
        (Attack(toy_cell(search, access), index) for index in range(count)), strategy, pair.classifier, pair.labels
    )
    ended = sorted((pair for step in scheduler.steps() for pair in step), key=lambda pair: pair[0].index)
    return [outcome for _, outcome in ended]


@given(
    z=arrays(np.float32, 16, elements=st.floats(-6, 6, width=32)),
    offsets=arrays(np.float64, (3, 16), elements=st.floats(-2, 2)),
    eps=st.floats(1e-6, 1.5),
)
def test_no_seed_leaves_the_ball_in_either_precision(z, offsets, eps):
    seeds = into_ball(z, offsets, eps)
    assert np.abs(seeds.astype(np.float64) - z).max() <= eps
    assert float(np.abs(seeds - z).max()) <= eps
    assert np.allclose(seeds, z + offsets.clip(-eps, eps), atol=2e-6)


@given(arrays(np.uint8, st.tuples(st.sampled_from([1, 3]), st.integers(1, 9), st.integers(1, 9))))
def test_png_keeps_every_pixel(pixels):
    image = pixels.astype(np.float32) / 255
    assert np.array_equal(from_png(to_png(to_pixels(image))), image)


def test_log_odds_rank_as_the_softmax_does_but_do_not_saturate():
    logits = np.array([[1, 0, -1], [40, 0, 0], [50, 0, 0]], np.float32)
    assert torch.from_numpy(logits).softmax(1)[1:, 0].tolist() == [1, 1]
    assert log_odds(logits, 0) == pytest.approx([1 - np.log(1 + np.exp(-1)), 40 - np.log(2), 50 - np.log(2)])


def test_a_strategy_gets_neither_more_ball_nor_more_budget():
    def greedy(problem):
        problem.seed[:] = 9
        while True:
            yield Render(np.full((33, problem.seed.size), 50.0))

    for result in outcomes(greedy, classifier=toys.strong()):
        assert 0.29 < np.abs(result.seed - result.start_seed).max() <= 0.3
        assert np.abs(result.start_seed).max() < 6
        assert (result.generations, result.generator_calls, result.success) == (3, 80 + result.draws, False)


def test_an_image_that_the_generator_did_not_make_is_no_success_and_probes_are_capped():
    def forger(problem):
        while True:
            scores = yield Classify(np.stack([np.roll(problem.image, 4, 1)] * 30))
            assert scores.hits.all()

    for result in outcomes(forger, classifier=toys.strong(), max_probes=100):
        assert not result.success
        assert (result.image, result.classifier_calls) == (result.start_image, 90 + result.draws)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_every_call_is_counted(precision, monkeypatch):
    counts, reader = {"generator": 0, "classifier": 0}, toys.weak()

    class Counted(toys.Bands):
        def __call__(self, seeds, labels):
            counts["generator"] += len(seeds)
            return super().__call__(seeds, labels)

    def classifier(images):
        counts["classifier"] += len(images)
        return reader(images)

    submit = Scheduler.submit  # the checks come before this, and belong to no attack
    monkeypatch.setattr(Scheduler, "submit", lambda *given: counts.update(generator=0, classifier=0) or submit(*given))
    found = outcomes(built_in("probe"), Counted(), classifier, precision=precision)
    assert counts["generator"] == sum(result.generator_calls for result in found)
    assert counts["classifier"] == sum(result.classifier_calls for result in found) > counts["generator"]


class Mirage(toys.Bands):
    """In half precision it shows the wrong class."""

    def shown(self, seeds, labels):
        return (labels + torch.is_autocast_enabled("cpu")) % 3


def test_a_hit_in_half_precision_must_hold_in_float32():
    for result in outcomes(built_in("randseed"), Mirage(), toys.strong(), precision="bfloat16", generations=2):
        assert (result.success, result.generations, result.unconfirmed) == (False, 2, 16)
        exact = load_generator(toys.bands(), precision="float32")(result.seed.reshape(1, 1, 12, 12), result.label)
        assert np.array_equal(from_png(result.image), exact[0])


class Overflowing(toys.Bands):
    def __call__(self, seeds, labels):
        return super().__call__(seeds, labels) * (torch.inf if torch.is_autocast_enabled("cpu") else 1)


def test_an_overflow_in_half_precision_is_done_again_in_float32(caplog):
    found = outcomes(built_in("evoseed"), Overflowing(), precision="bfloat16")
    assert "the generator Overflowing overflowed" in caplog.text
    assert [result.image for result in found] == [result.image for result in outcomes(built_in("evoseed"))]


def test_populations_of_many_attacks_share_a_batch_and_none_is_split():
    sizes = []

    class Watched(toys.Bands):
        def __call__(self, seeds, labels):
            sizes.append(len(seeds))
            return super().__call__(seeds, labels)

    outcomes(built_in("randseed"), Watched(), toys.strong(), population=28, generations=3, count=8)
    assert set(sizes) == {4, 112}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["raises", "nan"])
def test_one_attacks_error_leaves_the_others_of_its_batch_alone(fault):
    class Allergic(toys.Bands):
        def __call__(self, seeds, labels):
            if fault == "raises" and (labels == 1).any():
                raise ValueError("no middles")
            return super().__call__(seeds, labels) / (labels != 1).view(-1, 1, 1, 1) * (labels != 1).view(-1, 1, 1, 1)

    healthy, found = outcomes(built_in("evoseed"), count=12), outcomes(built_in("evoseed"), Allergic(), count=12)
    assert [isinstance(outcome, Error) for outcome in found] == [result.label == 1 for result in healthy]
    assert {o.error.partition(" (at ")[0] for o in found if isinstance(o, Error)} == {
        "ValueError: no middles" if fault == "raises" else "the generator gave NaN or infinity"
    }


@pytest.mark.parametrize("request_", [Render(np.zeros((2, 5))), Render(np.full((1, 144), np.nan)), "more"])
def test_a_senseless_request_is_an_error(request_):
    assert all("strategy test" in outcome.error for outcome in outcomes(lambda _: (r for r in [request_])))


def test_wrong_starts_are_drawn_again_and_the_label_kept():
    found, plain = (
        outcomes(built_in("randseed"), toys.fickle(), toys.strong(), 12),
        outcomes(built_in("randseed"), count=12),
    )
    assert [result.label for result in found] == [result.label for result in plain]
    assert any(result.draws > 1 for result in found)
    assert all((result.draws == 1) == (result.first_prediction == result.label) for result in found)


def test_a_classifier_that_is_never_right_gives_no_start_or_with_no_redrawing_a_marked_success():
    assert all(isinstance(o, NoStart) and o.draws == 3 for o in outcomes(None, classifier=toys.wrong(), max_draws=3))
    for result in outcomes(None, classifier=toys.wrong(), redraw=False):
        assert (result.success, result.wrong_start, result.generations, result.generator_calls) == (True, True, 0, 1)


def test_an_unconditional_generator_takes_its_label_from_the_classifier():
    def generator(seeds, labels):
        return toys.bands()(seeds, (seeds[:, 0, 0, 0] * 1e3).long() % 3)

    generator.seed_shape = (1, 12, 12)
    found = attack(generator, toys.strong(), classes=[0, 2], generations=1, progress=False)
    assert {result.label for result in found} == {0, 2}
    assert all(toys.strong()(torch.from_numpy(from_png(r.start_image))[None]).argmax() == r.label for r in found)


def test_strategies_in_threads_give_the_same_attacks(monkeypatch):
    monkeypatch.setattr("evoseed_ray.engine.scheduler.StepTimes.is_slow", True)
    threaded, inline = (outcomes(built_in("evoseed"), threads=threads, count=10) for threads in (3, 0))
    assert all(isinstance(result, Result) for result in threaded)
    assert [(r.generations, r.image) for r in threaded] == [(r.generations, r.image) for r in inline]


@pytest.mark.slow
def test_exact_requests_are_delayed_into_larger_batches_and_all_served(monkeypatch):
    launch, batches = Evaluator.launch, []

    def record_batch(self, requests, classifiers):
        batches.append(requests[0].batch_key)
        return launch(self, requests, classifiers)

    monkeypatch.setattr(Evaluator, "launch", record_batch)
    settings = {"precision": "bfloat16", "count": 24, "population": 60, "generations": 4}
    delayed, few = outcomes(built_in("evoseed"), **settings), batches.count(Fidelity.EXACT)
    monkeypatch.setattr("evoseed_ray.engine.scheduler.MAX_DEFERRED_STEPS", 0)
    prompt = outcomes(built_in("evoseed"), **settings)
    assert few < batches.count(Fidelity.EXACT) - few
    assert [result.image for result in prompt] == [result.image for result in delayed]


def test_a_strategy_that_may_see_only_labels_gets_no_score():
    seen = []

    def curious(problem):
        rendered = yield Render(problem.rng.uniform(-1, 1, (8, problem.seed.size)), stop=False)
        classified = yield Classify(problem.rng.random((8, 1, 12, 12)))
        seen.append(([problem.loss, *rendered.losses, *classified.losses], [rendered.logits, classified.logits]))

    assert all(isinstance(result, Result) for result in outcomes(curious, access="labels"))
    assert len({round(loss, 9) for losses, _ in seen for loss in losses}) == 2  # one for a hit, and one for a miss
    assert set(np.unique([logits for _, logits in seen])) == {0, 1}


def test_a_strategy_is_told_the_label_and_the_target():
    told = []

    def listener(problem):
        told.append((problem.label, problem.target))
        yield Render(np.zeros((1, problem.seed.size)))

    found = outcomes(listener) + outcomes(listener, target="bottom")
    assert told == [(result.label, None if result.target < 0 else 2) for result in found]


@pytest.mark.parametrize("where", ["strategy", "generator"])
def test_an_exit_in_the_users_code_is_an_error_with_its_line(where):
    class Leaving(toys.Bands):
        def __call__(self, seeds, labels):
            return sys.exit(0) if where == "generator" else super().__call__(seeds, labels)

    for outcome in outcomes(lambda _: (yield sys.exit(0)), Leaving(), count=2):
        assert re.search(r"sys\.exit\(0\) \(at .*test_engine\.py, line \d+", outcome.error)
        assert "Traceback" in outcome.traceback


def test_large_images_leave_fewer_attacks_in_flight(monkeypatch):
    monkeypatch.setattr("evoseed_ray.models.backends.devices.Backend.get_max_values_in_flight", lambda _: 2 * 28 * 144)
    pair = check_pair(load_generator(toys.bands(), precision="float32"), load_classifier(toys.strong()), Search())
    scheduler = Scheduler(Evaluator(pair.generator), pair.image_shape)
    scheduler.submit(
        (Attack(toy_cell(Search(generations=2)), index) for index in range(5)),
        built_in("randseed"),
        pair.classifier,
        pair.labels,
    )
    assert max(scheduler.active + len(step) for step in scheduler.steps()) == 2
