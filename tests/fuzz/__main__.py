"""Feed damaged files to nnjax's readers. Only its own errors may come out.

python -m tests.fuzz config ini model data --seconds 600
python -m tests.fuzz model --first 1234 --cases 1     one case again
"""

import argparse
import importlib
import json
import math
import os
import sys
import time

from tests.fuzz.harness import fuzz

READERS = ("config", "ini", "model", "data")


def main():
    # Arrow's own allocator claims a gibibyte at once, which the cap would count.
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("readers", nargs="+", choices=READERS)
    parser.add_argument("--seconds", type=float, default=math.inf, help="for each reader")
    parser.add_argument("--cases", type=int, default=10**9)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    options, faults = parser.parse_args(), 0
    for reader in options.readers:
        case = importlib.import_module(f"tests.fuzz.{reader}").cases()
        start, numbers = time.process_time(), range(options.first, options.first + options.cases)
        outcomes = fuzz(case, numbers, options.seconds, options.seed)
        counts = {name: outcomes[name] for name in ("read", "refused", "faults")}
        seconds = round(time.process_time() - start)
        print(json.dumps({"reader": reader, **counts, "cpu_seconds": seconds}), flush=True)
        faults += outcomes["faults"]
    return int(faults > 0)


if __name__ == "__main__":
    sys.exit(main())
