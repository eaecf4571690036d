"""Count the ruined models that the judge of loss passes, and the harmless ones that it refuses.

    python -m benchmarks.loss [--seeds 20] [--first-seed 0]

Each kind of output meets each change once for each seed, on 10, 30 or 100 samples. The changes are
labelled by how they are made, and the limit is the default.
"""

import argparse
from collections import Counter

from benchmarks.loss.kinds import KINDS
from benchmarks.loss.trial import verdicts
from opcheck.core.run.runner import open_runner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    tried, wrong = Counter(), Counter()
    with open_runner() as runner:
        for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
            for number, (name, kind) in enumerate(KINDS.items()):
                folder, count = runner.folder / f"{seed}-{number}", (10, 30, 100)[seed % 3]
                for change, is_harmless, passed, why in verdicts(runner, kind, folder, seed, count):
                    tried[is_harmless] += 1
                    if passed != is_harmless:
                        wrong[is_harmless] += 1
                        print(f"{name}, {change}, seed {seed}, {count} samples: {why or 'passed'}")
    print(f"Ruined, and passed: {wrong[False]} of {tried[False]:,}")
    print(f"Harmless, and refused: {wrong[True]} of {tried[True]:,}")


if __name__ == "__main__":
    main()
