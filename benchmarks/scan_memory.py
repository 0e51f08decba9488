"""The peak memory of `packprep scan` on a corpus of text, and on one of ten times the size.

Exits 1 if it grows by more than a fifth.
"""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from scale import measure
from texts import documents, write_rows

MOST_GROWTH = 1.2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=int, default=100)
    arguments = parser.parse_args()
    peaks = []
    with tempfile.TemporaryDirectory() as folder:
        corpus = Path(folder, "rows.jsonl")
        store = Path(folder, "store")
        for megabytes in arguments.megabytes, 10 * arguments.megabytes:
            write_rows(corpus, ({"text": text} for text in documents(megabytes, 4000)))
            seconds, peak = measure("scan", corpus, "-o", store, "--tokenizer", arguments.tokenizer)
            print(f"{megabytes:6,} MB   {seconds:5.1f} s   {peak:.2f} GB", flush=True)
            peaks.append(peak)
            shutil.rmtree(store)
    sys.exit(peaks[1] > MOST_GROWTH * peaks[0])


if __name__ == "__main__":
    main()
