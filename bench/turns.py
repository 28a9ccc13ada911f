"""Times the yardstick's workloads a turn at a time, so that several processes can take turns.

    turns.py FOLDER      then a workload's name on each line of standard input

Each line is answered as FOLDER/workloads.py would answer it. A workload stays set up until another is named.
"""

import importlib
import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from types import ModuleType

TURN_STEPS, TURN_SECONDS = 3, 0.25


def turn_ms(step: Callable[[], float]) -> float:
    step()  # The other processes have had the caches and the GPU since the last turn.
    times: list[float] = []
    while len(times) < TURN_STEPS or sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def play(yardstick: ModuleType, name: str, turns: Iterable[str]) -> None:
    began = time.perf_counter()
    step = yardstick.WORKLOADS[name]()
    value = [step() for _ in range(yardstick.WARM_UP)][-1]
    setup_s = time.perf_counter() - began
    for _ in turns:
        print(json.dumps({"name": name, "value": value, "step_ms": turn_ms(step), "setup_s": setup_s}), flush=True)


def main() -> None:
    sys.path.insert(0, sys.argv[1])
    yardstick = importlib.import_module("workloads")
    for name, turns in itertools.groupby(line.strip() for line in sys.stdin):
        play(yardstick, name, turns)


if __name__ == "__main__":
    main()
