"""Time `packprep plan` on the same token ids in each format, as one file and a whole process.

The peer only loads the file, with `datasets`. Exits 1 if the plans' tokens differ.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet

from packprep.ragged import bounds_of

EOS = 128_001


def write_all(folder: Path, tokens: int) -> list[Path]:
    rng = np.random.default_rng(0)
    bounds = bounds_of(rng.lognormal(6, 1.1, tokens // 740).clip(2, 8192).astype(np.int64))
    ids = (rng.zipf(1.2, bounds[-1]) % EOS).astype(np.int32)
    ids[bounds[1:] - 1] = EOS
    table = pa.table({"input_ids": pa.LargeListArray.from_arrays(bounds, ids)})
    with pa.ipc.new_file(str(folder / "ids.arrow"), table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)
    pyarrow.parquet.write_table(table, folder / "ids.parquet", row_group_size=10_000)
    np.save(folder / "ids.npy", ids)
    rows = (json.dumps({"input_ids": ids[a:b].tolist()}) + "\n" for a, b in pairwise(bounds))
    text = "".join(rows).encode()
    (folder / "ids.jsonl").write_bytes(text)
    with pa.output_stream(str(folder / "ids.jsonl.zst")) as file:
        file.write(text)
    return sorted(folder.iterdir())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=10**8)
    tokens = parser.parse_args().tokens
    datasets.disable_progress_bars()
    loaders = {".parquet": datasets.Dataset.from_parquet, ".jsonl": datasets.Dataset.from_json}
    fingerprints = set()
    with tempfile.TemporaryDirectory() as place:
        plan = Path(place, "plan")
        for path in write_all(Path(place), tokens):
            command = [str(Path(sys.executable).with_name("packprep")), "plan", str(path)]
            command += ["-o", str(plan), "--seq-len", "8192", "--dp", "8", "--force"]
            command += ["--eos-id", str(EOS)] if path.suffix == ".npy" else []
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            line = f"{path.name:14} {time.perf_counter() - start:5.1f} s"
            if path.suffix in loaders:
                start = time.perf_counter()
                loaders[path.suffix](str(path), cache_dir=str(Path(place, "cache")))
                line += f"   datasets loads it in {time.perf_counter() - start:.1f} s"
            print(line, flush=True)
            manifest = json.loads((plan / "manifest.json").read_text())
            fingerprints.add(manifest["sources"][0]["fingerprint"])
    sys.exit(len(fingerprints) > 1)


if __name__ == "__main__":
    main()
