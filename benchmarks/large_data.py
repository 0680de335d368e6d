"""Loads a large data file and one a tenth as long, in each format, and compares the two.

    python benchmarks/large_data.py [--rows 1000000] [--formats csv,xlsx]

Each load runs in a new process, and ends with the train and dev tasks. Time is processor time,
and memory is the growth of the process's peak. Imports count in neither. A ratio near 1 is linear.
"""

import argparse
import csv
import json
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet

from burnish.envs.data.dataset import Dataset

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "xlsx")
COLUMNS = ("input", "output", "level")


def rows(count: int) -> Iterator[dict[str, str]]:
    for n in range(count):
        question = f'Order {n}, from the café, says "{n * 7919 % 1000} boxes". What is its code?'
        yield dict(zip(COLUMNS, (question, f"{n:07}", f"level {n % 5}"), strict=True))


def write(path: Path, count: int) -> None:
    if path.suffix == ".xlsx":
        book = openpyxl.Workbook(write_only=True)
        sheet = book.create_sheet()
        sheet.append(COLUMNS)
        for row in rows(count):
            sheet.append(list(row.values()))
        book.save(path)
    elif path.suffix == ".parquet":
        schema, left = pyarrow.schema((name, pyarrow.string()) for name in COLUMNS), rows(count)
        with pyarrow.parquet.ParquetWriter(path, schema) as writer:
            while some := list(islice(left, 100_000)):
                writer.write_table(pyarrow.Table.from_pylist(some, schema))
    else:
        with path.open("w", encoding="utf-8", newline="") as file:
            if path.suffix == ".jsonl":
                file.writelines(f"{json.dumps(row)}\n" for row in rows(count))
            elif path.suffix == ".json":  # on one line, which is the harder case
                file.writelines(
                    f"{',' if n else '['}{json.dumps(r)}" for n, r in enumerate(rows(count))
                )
                file.write("]")
            else:
                table = csv.DictWriter(
                    file, COLUMNS, delimiter="," if path.suffix == ".csv" else "\t"
                )
                table.writeheader()
                table.writerows(rows(count))


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def load(path: Path, count: int) -> None:
    before, start = peak_bytes(), time.process_time()
    dataset = Dataset.read(path, None, None)
    seconds, memory = time.process_time() - start, peak_bytes() - before
    tasks = dataset.tasks("train") + dataset.tasks("dev")
    if sorted(task.output for task in tasks) != [row["output"] for row in rows(count)]:
        sys.exit(f"{path.name} did not give the rows that were written.")
    print(json.dumps([seconds, memory]))


def measure(suffix: str, count: int) -> tuple[float, int]:
    """Writing has its own process too, since a child starts with its parent's peak."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, __file__, "--rows", str(count)]
        path = f"{folder}/rows.{suffix}"
        subprocess.run([*command, "--write", path], check=True)
        seconds, memory = json.loads(subprocess.check_output([*command, "--load", path]))
    return seconds, memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--formats", default=",".join(FORMATS))
    parser.add_argument("--write", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--load", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.write:
        write(options.write, options.rows)
    elif options.load:
        load(options.load, options.rows)
    else:
        compare(options.formats.split(","), options.rows // 10, options.rows)


def compare(formats: list[str], few: int, many: int) -> None:
    print(f"| format | {few:,} rows | {many:,} rows | time a row, large ÷ small | memory |")
    print("|---|---|---|---|---|")
    for suffix in formats:
        (short, _), (long, memory) = measure(suffix, few), measure(suffix, many)
        ratio = (long / many) / (short / few)
        cells = f"{short:.1f} s | {long:.1f} s | {ratio:.2f} | {memory / 2**20:,.0f} MB"
        print(f"| {suffix} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
