"""Time `packprep plan` on 20,000 small files, and on one file with the same rows.

Exits 1 if their packs differ, or if JSON Lines of token ids take over 3 times as long.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet

TARGET = 3


def write(path: Path, rows: list[dict[str, list[int]]]) -> None:
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pa.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def seconds(command: str, corpus: Path, output: Path) -> float:
    shutil.rmtree(output, ignore_errors=True)
    line = [str(Path(sys.executable).with_name("packprep")), command, str(corpus), f"-o{output}"]
    line += ["--seq-len", "8192", "--dp", "8"] if command == "plan" else []
    start = time.perf_counter()
    subprocess.run(line, check=True, capture_output=True)
    return time.perf_counter() - start


def packs(plan: Path) -> pa.Table:
    shards = [pa.ipc.open_file(path).read_all() for path in sorted(plan.glob("packs/*.arrow"))]
    return pa.concat_tables(shards).drop_columns("checksum")  # which covers the plan's id


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=20_000)
    parser.add_argument("--rows", type=int, default=2, help="in each file")
    parser.add_argument("--format", choices=["jsonl", "parquet"], default="jsonl")
    parser.add_argument("--command", choices=["plan", "scan"], default="plan")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(6, 1, args.files * args.rows).clip(2, 8192).astype(int)
    rows = [{"input_ids": rng.integers(50_000, size=length).tolist()} for length in lengths]
    with tempfile.TemporaryDirectory() as place:
        one, many = Path(place, f"one.{args.format}"), Path(place, "many")
        write(one, rows)
        many.mkdir()
        for number in range(args.files):
            own = rows[number * args.rows : (number + 1) * args.rows]
            write(many / f"{number:07}.{args.format}", own)
        outputs = {one: Path(place, "of-one"), many: Path(place, "of-many")}
        times = [
            [seconds(args.command, *pair) for pair in outputs.items()] for _ in range(args.repeats)
        ]
        if args.command == "plan" and not packs(outputs[one]).equals(packs(outputs[many])):
            sys.exit("The packs differ.")
    of_one, of_many = np.min(times, axis=0)
    print(
        f"one file {of_one:.1f} s   {args.files:,} {of_many:.1f} s   ratio {of_many / of_one:.2f}"
    )
    sys.exit(bool(of_many > TARGET * of_one) and (args.format, args.command) == ("jsonl", "plan"))


if __name__ == "__main__":
    main()
