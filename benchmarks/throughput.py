"""Times the authors' method and the fast path side by side, at the published size."""

import argparse
import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from evoseed_ray.core.class_matching import Labels, numbered
from evoseed_ray.core.drafts import DraftPlan
from evoseed_ray.core.outcomes import Result
from evoseed_ray.core.references import BUILT_IN, Reference
from evoseed_ray.core.specs import Attack, Cell, ModelSpec, Search, StrategySpec
from evoseed_ray.engine.draft_monitor import DraftMonitor
from evoseed_ray.engine.evaluator import Evaluator, PendingAnswers
from evoseed_ray.engine.requests import Fidelity, Request
from evoseed_ray.engine.scheduler import Scheduler
from evoseed_ray.models.backends.malloc import keep_freed_memory
from evoseed_ray.models.backends.precision import ComputeSettings
from evoseed_ray.models.classifier import Classifier, ImageReader
from evoseed_ray.models.generator import GeneratorSpec, ImageGenerator
from evoseed_ray.search.evoseed import evoseed

from . import baseline
from .models import PAIRS


def _seconds(call: Callable[[], torch.Tensor]) -> float:
    started = time.perf_counter()
    call().flatten()[0].item()
    return time.perf_counter() - started


@contextmanager
def time_device(device: torch.device, intervals: list[Callable[[], float]]) -> Iterator[None]:
    """Append a function that returns the seconds which `device` spent on the block, once that work has finished."""
    if device.type == "cuda":
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        intervals.append(lambda: start.elapsed_time(end) / 1e3)
    else:
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        intervals.append(lambda: seconds)


def matrix_product_rate(compute: ComputeSettings) -> float:
    size, repeats = (8192, 20) if compute.device.type == "cuda" else (2048, 5)
    a, b = torch.randn(2, size, size, device=compute.device).to(compute.dtype)
    return repeats * 2 * size**3 / min(_seconds(lambda: [a @ b for _ in range(repeats)][-1]) for _ in range(3))


def flops_an_image(model: GeneratorSpec, device: torch.device) -> float:
    """Of the plain network. The fast path on a CPU does fewer, so its share of the machine's rate can pass 100%."""
    seeds, labels = torch.zeros(1, *model.seed_shape, device=device), torch.zeros(1, device=device).long()
    # The counter cannot see into the CPU's fused attention.
    with (
        torch.no_grad(),
        torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        model(seeds, labels)
    return counter.get_total_flops()


def through_engine(
    generator: ImageGenerator, classifier: Classifier, attacks: int, generations: int, plan: DraftPlan | None = None
) -> tuple[float, ...]:
    """Seconds in all, in float32 passes and on the fast path, for attacks that each draw, search and confirm."""
    intervals: dict[bool, list[Callable[[], float]]] = {True: [], False: []}

    class Timed(Evaluator):
        def launch(self, requests: Sequence[Request], classifiers: Sequence[Classifier]) -> PendingAnswers:
            with time_device(generator.device, intervals[requests[0].batch_key is Fidelity.EXACT]):
                return super().launch(requests, classifiers)

    search, ref = Search(generations=generations, covariance="full"), Reference("evoseed", BUILT_IN)
    cell = Cell(ModelSpec("", ref), ModelSpec("", ref), StrategySpec("evoseed", ref), 0.1, search, draft=plan)
    scheduler, labels = Scheduler(Timed(generator)), Labels(numbered(10), (0,), {0: (0,)}, -1)
    scheduler.submit((Attack(cell, index) for index in range(attacks)), evoseed, classifier, labels)
    started = time.perf_counter()
    outcomes = [outcome for step in scheduler.steps() for _, outcome in step]
    if unfit := [outcome for outcome in outcomes if not isinstance(outcome, Result) or outcome.success]:
        raise RuntimeError(f"an attack did not run its whole budget: {unfit[0]!r:.300}")
    return time.perf_counter() - started, *(sum(read() for read in intervals[is_exact]) for is_exact in (True, False))


def drafted(generator: ImageGenerator, classifier: Classifier, attacks: int, generations: int) -> tuple[float, ...]:
    """Runs `through_engine` with a draft of five calls.

    Random weights make a generator that no draft can follow. So the weights of the plan are made up, and the monitor
    is kept from giving the draft up. Neither changes the work that a draft takes.
    """
    terms = 3 if generator.seed_shape[0] == 1 else 6
    weights = tuple((0.1,) * (terms + 2 * stage) for stage in range(6))
    levels = tuple((np.linspace(0.35, 0.85, 5) * len(generator.levels)).astype(int).tolist())
    plan = DraftPlan(levels, weights, 5, generator.calls_per_image)
    with mock.patch.object(DraftMonitor, "is_poor", return_value=False):
        return through_engine(generator, classifier, attacks, generations, plan)


def measure(name: str, compute: ComputeSettings, args: argparse.Namespace, peak: float, apart: Executor) -> None:
    on_gpu = compute.device.type == "cuda"
    model, network = PAIRS[name].build()
    generator, classifier = ImageGenerator(model, compute), Classifier(ImageReader(network), compute)
    flops = flops_an_image(model, compute.device)

    def authors(generations: int) -> float:
        return apart.submit(baseline.images_a_second, PAIRS[name], compute.device, generations).result()

    # Each side loads its libraries and selects its convolutions before the clock starts.
    if on_gpu or flops < 2e11:  # a longer first generation hides that by itself
        authors(1)
    images = generator(torch.randn(1, *model.seed_shape), 0)
    classifier(images)
    classifier.fast(images.expand(28, -1, -1, -1))

    # The two take turns, since a shared machine's speed drifts.
    rounds = [
        (1 / authors(args.baseline_generations), *through_engine(generator, classifier, args.attacks, args.generations))
        for _ in range(args.rounds)
    ]
    images = 28 * args.attacks * args.generations
    seconds_an_image, total, exact, searching = np.mean(rounds, axis=0)
    slow, fast, search_only = 1 / seconds_an_image, images / total, images / (total - exact)
    ratios = ", ".join(f"{theirs * images / ours:.2f}×" for theirs, ours, *_ in rounds)
    print(
        f"{name}: {flops / 1e9:,.0f} GFLOP an image",
        f"baseline     {slow:8.3f} images/s",
        f"fast path    {fast:8.3f} images/s, {fast / slow:.2f}× the baseline, with float32 starts and confirmations",
        f"search alone {search_only:8.3f} images/s, {search_only / slow:.2f}×",
        f"{fast * flops / 1e12:.3f} TFLOP/s, {fast * flops / peak:.0%} of the matrix-product rate",
        f"float32 passes {exact / total:.1%} of the time, device idle {1 - (exact + searching) / total:.1%}",
        f"by round: {ratios}",
        sep="\n  ",
        flush=True,
    )
    if generator.calls_per_image >= 20:
        processor_seconds = time.process_time()
        seconds, *busy = drafted(generator, classifier, args.attacks, args.draft_generations)
        rate = 28 * args.attacks * args.draft_generations / seconds
        print(f"  drafted      {rate:8.3f} images/s, {rate / slow:.1f}× the baseline, with its start and confirmations")
        print(f"  float32 passes {busy[0] / seconds:.1%} of the time, device idle {1 - sum(busy) / seconds:.1%}")
        cores = (time.process_time() - processor_seconds) / seconds
        print(
            f"  {cores:.1f} cores busy, peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
        )


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["edm-vp"], help=f"{', '.join(PAIRS)}; ddpm needs diffusers")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--attacks", type=int, default=32 if on_gpu else 1)
    parser.add_argument("--generations", type=int, default=12 if on_gpu else 3)
    parser.add_argument("--draft-generations", type=int, default=44 if on_gpu else 9)
    parser.add_argument("--baseline-generations", type=int, default=6 if on_gpu else 1)
    parser.add_argument("--rounds", type=int, default=1)
    args = parser.parse_args()
    keep_freed_memory()  # as a worker and the command line do
    compute = ComputeSettings.choose(args.precision, None, args.batch, compile=False)
    peak = matrix_product_rate(compute)
    device = torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads"
    print(f"{device}, torch {torch.__version__}, {compute.dtype}: matrix products at {peak / 1e12:.2f} TFLOP/s")
    # The baseline has a process of its own, or it would gain by what is set for the whole of this one.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        for name in args.models:
            measure(name, compute, args, peak, apart)


if __name__ == "__main__":
    main()
