"""Writes the paper's tables (CSV, LaTeX) and figures (PDF) for a run, and prints Tables 1 to 4."""

import argparse

from evoseed_ray.cli import exit_codes
from evoseed_ray.core.terminal import columns
from evoseed_ray.report.page import write_parts
from evoseed_ray.report.results import Results
from evoseed_ray.storage.files import Folder
from evoseed_ray.storage.run_folder import RunFolder

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run folder or an s3:// URI")
    parser.add_argument("out", help="where tables/ and figures/ go")
    args = parser.parse_args()
    with exit_codes():
        tables, plots = write_parts(Results.load(RunFolder(args.run)), Folder(args.out))
    for table in tables:
        if table.slug.startswith("table"):
            lines = [table.headings, *([entry.text for entry in row.values()] for row in table.shown_rows)]
            print(table.title, columns(lines, left=2), sep="\n", end="\n\n")
    print(f"{len(tables)} tables and {len(plots)} figures are in {args.out}")
