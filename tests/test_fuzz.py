"""The parsers' properties, on seeded mutations of valid input."""

import os
import random
import re

import pytest
from support import fuzz

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 300))
VALUES = [
    *rb'null true -1 1e999 1.5 "" "s" "c" "\ud800" "\u0000" [] {} [null] [{}] {"a":[]}'.split(),
    b"9" * 30,
    b'"\xff"',
    b"[" * 1200 + b"]" * 1200,
]
# A value that holds no other, or holds only such values.
VALUE = re.compile(rb'(?<=[:\[])("[^"]*"|[-\w.%#]+|\{[^{}]*\}|\[[^\[\]]*\])(?=[,}\]])')


def mutated(data, rng):
    for _ in range(rng.randint(1, 4)):
        spots, parts, choice = list(VALUE.finditer(data)), data.split(b"\n"), rng.random()
        if spots and choice < 0.6:
            spot = rng.choice(spots)
            data = data[: spot.start()] + rng.choice(VALUES) + data[spot.end() :]
        elif len(parts) > 1 and choice < 0.9:
            parts.insert(rng.randrange(len(parts)), rng.choice(parts))
            data = b"\n".join(parts)
        else:
            at = rng.randrange(len(data) + 1)
            data = data[:at] + rng.randbytes(rng.randint(0, 2)) + data[at + 1 :]
    return data


@pytest.mark.parametrize("check", fuzz.TARGETS, ids=lambda check: check.__name__)
def test_property_holds(check):
    for seed in range(ROUNDS):
        check(mutated(fuzz.TARGETS[check], random.Random(seed)))
