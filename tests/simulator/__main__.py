"""python -m tests.simulator --first 0 --seeds 20000"""

import argparse
import gc
import sys
import time
import traceback
from collections import Counter

from tests.simulator.planted import PLANTED, find_seed
from tests.simulator.simulation import simulate

MAX_FAILURES = 10


def main():
    parser = argparse.ArgumentParser(description="Run the protocol through seeded faults.")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--seeds", type=int, default=1000, help="how many; with 1, a failure prints its story"
    )
    parser.add_argument(
        "--step", type=int, default=1, help="12 from --first 4 gives only seeds with increments"
    )
    parser.add_argument(
        "--planted", choices=PLANTED, metavar="NAME", help="find a seed that shows this fault of planted.py"
    )
    options = parser.parse_args()
    return search(options) if options.planted else run(options)


def search(options):
    seed = find_seed(PLANTED[options.planted], options.first, options.seeds)
    if seed is None:
        print(f"none of {options.seeds} seeds shows the fault; try more --seeds, or check its plant")
        return 1
    print(f"first_seed={seed} fails with the fault planted, and passes without it")
    return 0


def run(options):
    counts, passed, failed, start_s = Counter(), 0, 0, time.process_time()
    for seed in range(options.first, options.first + options.seeds * options.step, options.step):
        try:
            counts += simulate(seed)
        except Exception as error:
            if options.seeds == 1:
                traceback.print_exception(error)
            print(f"seed {seed} failed: {error!r:.400}", flush=True)
            if (failed := failed + 1) == MAX_FAILURES:
                break
        else:
            passed += 1
            if passed == 100:
                gc.freeze()  # Numba's objects would otherwise be searched again and again.
            if passed % 1000 == 0:
                print(f"{passed} passed", flush=True)
    print(", ".join(f"{name}: {count}" for name, count in sorted(counts.items())))
    print(f"{passed} seeds passed and {failed} failed, in {time.process_time() - start_s:.0f} s of CPU")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
