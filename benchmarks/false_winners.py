"""How often a sweep's page names a winner among equal settings, and how often it finds a real one.

    python benchmarks/false_winners.py [--sweeps 4000]

A sweep counts as wrong if any pair of its settings gets "The first is better". Each line is JSON.
"""

import argparse
import itertools
import json

import numpy as np

from headrace.runs.sweeps import Group, compare

SCORES = {
    "normal": lambda random, shape: random.normal(size=shape),
    "unequal spreads": lambda random, shape: (
        random.normal(size=shape) * np.geomspace(1, 10, shape[0])[:, None]
    ),
    "skewed": lambda random, shape: -random.lognormal(size=shape),
    "solved or failed": lambda random, shape: (
        (random.random(shape) < 0.5) + 0.02 * random.normal(size=shape)
    ),
}


def winners(scores):
    """Yields the index of the first setting of each pair that is told apart."""
    groups = [Group(index, [], own.tolist(), 0, 0) for index, own in enumerate(scores)]
    groups.sort(key=lambda group: -np.mean(group.scores))
    for first, second in itertools.combinations(groups, 2):
        if "is better" in compare(first, second, groups):
            yield first.name


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=4000)
    sweeps = range(parser.parse_args().sweeps)
    random = np.random.default_rng(0)
    for shape in itertools.product((2, 8), (2, 3, 5)):
        row = dict(zip(("settings", "seeds"), shape, strict=True))
        for name, draw in SCORES.items():
            row[name] = np.mean([bool([*winners(draw(random, shape))]) for _ in sweeps])
        lead = 5 * (np.arange(shape[0]) == 0)[:, None]
        found = (0 in winners(random.normal(size=shape) + lead) for _ in sweeps)
        row["finds a lead of 5 standard deviations"] = np.mean([*found])
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
