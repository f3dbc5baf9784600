"""Measures the time and the peak memory of tokenising 100 MB and 1 GB of text, each in a fresh process.

python scripts/tokenise_scaling.py [data.tokenizer=openai-community/gpt2]

The text is the built-in corpus's lines in a seeded random order. Arguments are overrides.
"""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from meshwright.trainer.data.records import built_in_text

SIZES = (10**8, 10**9)
MEMORY_LIMIT = 1.2

MEASURE = """
import resource, sys, time
from meshwright.conf.compose import load_config
from meshwright.trainer.data.corpus import load_corpus
config = load_config(sys.argv[1:])
wall, cpu = time.perf_counter(), time.process_time()
tokens = len(load_corpus(config.data, None).training)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
print(tokens, time.perf_counter() - wall, time.process_time() - cpu, peak)
"""


def measure(size: int) -> list[float]:
    lines, generator = built_in_text().encode().splitlines(keepends=True), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "text.txt").open("wb") as file:
            while file.tell() < size:
                file.writelines(generator.choices(lines, k=1000))
        environment = {"HF_HOME": str(Path.home() / ".cache/huggingface"), **os.environ, "XDG_CACHE_HOME": folder}
        command = [sys.executable, "-c", MEASURE, f"data.path={file.name}", *sys.argv[1:]]
        return [float(word) for word in subprocess.check_output(command, env=environment).split()]


def main() -> None:
    results = []
    for size in SIZES:
        results.append(measure(size))
        tokens, wall, cpu, peak = results[-1]
        print(f"{size / 1e6:,.0f} MB: {tokens:,.0f} tokens, {wall:.1f} s, {cpu:.1f} CPU s, {peak:.0f} MiB", flush=True)
    _, wall, cpu, peak = (large / small for small, large in zip(*results, strict=True))
    print(f"ratios: time {wall:.1f}, CPU time {cpu:.1f}, memory {peak:.2f} (limit {MEMORY_LIMIT})")
    sys.exit(peak > MEMORY_LIMIT)


if __name__ == "__main__":
    main()
