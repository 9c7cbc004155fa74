"""The command line: arguments in, one call, exit code out. Each command imports what it needs, to start at once."""

import math
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from .core.errors import EvoSeedError
from .core.redaction import shareable
from .models.backends.malloc import keep_freed_memory

app = typer.Typer(
    help="Find natural adversarial examples by searching the seed of a diffusion model.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

JobArgument = Annotated[str, typer.Argument(metavar="JOB", help="A YAML file, or a preset: demo, paper, paper-fast.")]
Run = Annotated[str, typer.Argument(metavar="DIR", help="A run folder, or an s3:// URI.")]
Out = Annotated[str, typer.Option("--out", metavar="DIR", help="The run folder, or an s3:// URI.")]
Set = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Overrides a setting of the job.")]
Workers = Annotated[
    int | None,
    typer.Option(min=0, help="Ray actors to use; 0 works in this process. By default, as the machine allows."),
]

Trust = Annotated[bool, typer.Option("--trust", help="Allow the code that the run folder names to run.")]


@contextmanager
def exit_codes() -> Iterator[None]:
    """Turns an error into one line and the code 1, and Ctrl-C or SIGTERM into the code 130."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except EvoSeedError as error:
        print(f"error: {shareable(str(error))}", file=sys.stderr)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)


def main() -> None:
    keep_freed_memory()
    with exit_codes():
        app(prog_name="evoseed")


@app.command()
def audit(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="A reference such as FILE.py:FUNCTION.")],
    out: Out,
    attacks: Annotated[int | None, typer.Option(metavar="N", help="The starts per model: 100, or 20 digits.")] = None,
    images: Annotated[
        str | None, typer.Option(metavar="DIR", help="Start from your photographs, with a subfolder per class.")
    ] = None,
    fail_below: Annotated[
        float | None, typer.Option(metavar="LEVELS", min=0, help="Exit with 3 if a model's change is under this.")
    ] = None,
    settings: Set = None,
) -> None:
    """Say which model is more robust. The same command resumes the audit."""
    from .commands.audit import audit

    if fail_below is not None and math.isnan(fail_below):
        raise EvoSeedError("--fail-below takes a number of levels, not nan")
    print(outcome := audit(models, out, attacks=attacks, images=images, settings=settings or ()))
    if fail_below is not None and (failed := outcome.below(fail_below)):
        for name, reason in failed.items():
            print(f"{name} fails --fail-below {fail_below:g}: {reason}", file=sys.stderr)
        raise typer.Exit(3)


@app.command()
def demo(out: Out = "evoseed-demo", settings: Set = None) -> None:
    """Run, score and report on the embedded demonstration models."""
    run("demo", out, settings, report=True)


@app.command()
def run(
    job: JobArgument,
    out: Out,
    settings: Set = None,
    report: Annotated[bool, typer.Option("--report", help="Also score the run and write its report.")] = False,
) -> None:
    """Run a job. The same command resumes it."""
    from .commands.run import run

    print(run(job, out, settings=settings or (), report=report))


@app.command()
def plan(job: JobArgument, settings: Set = None) -> None:
    """Fetch and check a job's models, and estimate its cost."""
    from .commands.plan import plan

    print(plan(job, settings or ()))


@app.command()
def fetch(job: JobArgument, settings: Set = None) -> None:
    """Download all that a job needs, including for scoring, into this machine's caches."""
    from .commands.fetch import fetch

    print(fetch(job, settings or ()))


@app.command()
def status(folder: Run) -> None:
    """Show how far a run is. Works while it runs."""
    from .commands.status import status
    from .storage.run_folder import RunFolder

    print(status(RunFolder(folder)))


@app.command()
def score(
    folder: Run,
    judge: Annotated[str | None, typer.Option(metavar="REF", help="A classifier, dinov2 or siglip.")] = None,
    features: Annotated[str | None, typer.Option(help="inception, dinov2, mini-judge or none.")] = None,
    reference: Annotated[str | None, typer.Option(help="Real images, a subfolder a class; or cifar10.")] = None,
    classifier: Annotated[list[str] | None, typer.Option(metavar="REF", help="One more model to transfer to.")] = None,
    workers: Workers = None,
    trust: Trust = False,
) -> None:
    """Judge the images, and measure their transfer and quality. Resumes."""
    from .scoring.run import score

    score(folder, workers, trust=trust, judge=judge, features=features, reference=reference, classifiers=classifier)


@app.command()
def report(
    folder: Run,
    labels: Annotated[Path | None, typer.Option(metavar="SHEET", help="A filled-in labelling sheet.")] = None,
) -> None:
    """Write report.html, the tables as CSV and LaTeX, and the figures."""
    from .report import labelling, page
    from .storage.run_folder import RunFolder

    store = RunFolder(folder)
    if labels:
        print(f"Read {labelling.import_sheet(store, labels)} answers")
    print(page.write_report(store))


@app.command()
def verify(folder: Run, workers: Workers = None, trust: Trust = False) -> None:
    """Generate every stored image again, and check each row."""
    from .scoring.verify import verify

    print(verify(folder, workers, trust=trust))


@app.command()
def export(
    folder: Run,
    to: Annotated[str | None, typer.Option(metavar="DIR", help="By default, export/ in the run folder.")] = None,
    sheet: Annotated[int, typer.Option(min=0, help="At most so many successes go on the labelling sheet.")] = 200,
    everything: Annotated[bool, typer.Option("--all", help="Include what the judge has not upheld.")] = False,
) -> None:
    """Write the upheld images as a test set, and a blind labelling sheet."""
    from .report.export import export
    from .storage.run_folder import RunFolder

    print(export(RunFolder(folder), to, sheet, everything))


@app.command()
def compare(
    first: Run,
    second: Run,
    a: Annotated[list[str] | None, typer.Option("-a", metavar="KEY=VALUE", help="Picks cells of the first.")] = None,
    b: Annotated[list[str] | None, typer.Option("-b", metavar="KEY=VALUE", help="Picks cells of the second.")] = None,
) -> None:
    """Compare two runs on the same seeds, or two classifiers: DIR DIR -a classifier=X -b classifier=Y."""
    from .report.compare import compare
    from .storage.run_folder import RunFolder

    print(compare(RunFolder(first), RunFolder(second), a or [], b or []))
