"""What the soak tests share: faults at random moments, and the check that use levels off."""

import os
import random
import time
from collections import Counter

SECONDS = float(os.environ.get("SOAK_MINUTES", 20)) * 60
SAMPLES = 40
ALLOWED_GROWTH = 1.2


def samples_between(faults, kill, measure):
    """For SECONDS, calls one of `faults` or `kill`, and then `measure`. Returns what that gave."""
    rng = random.Random(0)
    caused = Counter()
    samples = []
    for sample in range(SAMPLES):
        pause = rng.random() * SECONDS / SAMPLES
        time.sleep(pause)
        # Kills come in the first half only, since each would hide a leak.
        fault = rng.choice([*faults, kill] if sample < SAMPLES / 2 else faults)
        caused[fault.__name__] += 1
        fault()
        time.sleep(SECONDS / SAMPLES - pause)
        samples.append(measure())
    print(dict(caused))
    return samples


def assert_level(samples):
    """Compares each figure's peaks in the last two quarters."""
    quarters = samples[SAMPLES // 2 : -SAMPLES // 4], samples[-SAMPLES // 4 :]
    peaks = {key: [max(each[key] for each in part) for part in quarters] for key in samples[0]}
    print(f"peaks in the last two quarters: {peaks}")
    assert all(after <= ALLOWED_GROWTH * before for before, after in peaks.values()), peaks
