"""What the fused engine adds to a program's start and to its peak memory: with an empty cache of kernels, and after.

python benchmarks/start_up.py
"""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

from results import Results

PROGRAMS = {
    "DQN": "from {} import DQN; DQN('MlpPolicy', 'CartPole-v1').learn(120)",
    "PPO": "from {} import PPO; PPO('MlpPolicy', 'CartPole-v1', n_steps=64, n_epochs=1).learn(64)",
    "SAC": "from {} import SAC; SAC('MlpPolicy', 'Pendulum-v1').learn(104)",
}
PRINT_PEAK = "; import resource; print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)"


def measure(algorithm: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as cache:

        def seconds_and_peak(package: str) -> tuple[float, int]:
            start = time.perf_counter()
            command = [sys.executable, "-c", PROGRAMS[algorithm].format(package) + PRINT_PEAK]
            peak = subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache})
            return time.perf_counter() - start, int(peak)

        first_seconds, first_peak = seconds_and_peak("sb3_ext")
        rounds = [(*seconds_and_peak("sb3_ext"), *seconds_and_peak("stable_baselines3")) for _ in range(3)]
    seconds, peak, sb3_seconds, sb3_peak = map(median, zip(*rounds, strict=True))
    return {
        "first_extra_seconds": round(first_seconds - sb3_seconds, 1),
        "later_extra_seconds": round(seconds - sb3_seconds, 1),
        "first_memory_ratio": round(first_peak / sb3_peak, 2),
        "later_memory_ratio": round(peak / sb3_peak, 2),
    }


if __name__ == "__main__":
    for name in PROGRAMS:
        print(Results("start_up").measure(measure, algorithm=name), flush=True)
