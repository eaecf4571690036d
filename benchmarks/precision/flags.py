"""Which `--mean` and `--std` the preprocessing check refuses, and what it suggests.

python -m benchmarks.precision.flags PHOTOS MODEL[:SHAPE]...
"""

import argparse
import re
from pathlib import Path

from opcheck.core.errors import InputError
from opcheck.core.io.load import load
from opcheck.core.io.prepare import prepare
from opcheck.core.io.samples import Samples
from opcheck.core.run.runner import Subject, open_runner
from opcheck.core.verify.preprocessing import check_preprocessing

SCALINGS = {
    "0..1": ("0", "255"),
    "-1..1": ("127.5", "127.5"),
    "ImageNet": ("123.675,116.28,103.53", "58.395,57.12,57.375"),
    "0..255": ("0", "1"),
    "centred": ("127.5", "1"),
    "twice": ("0", "65025"),
}


def main(photos: str, *models: str) -> None:
    names = {f"--mean {mean} --std {std}": name for name, (mean, std) in SCALINGS.items()}
    print(f"{'':20}", *(f"{name:>11}" for name in SCALINGS))
    with open_runner() as runner:
        for model in models:
            path, *shapes = model.split(":", 1)
            subject, row = Subject(prepare(load(Path(path)), shapes)), []
            for mean, std in SCALINGS.values():
                try:
                    check_preprocessing(runner, subject, Samples(photos, mean, std))
                    row.append("taken")
                except InputError as error:
                    likely = re.findall(r"--mean [\d.,]+ --std [\d.,]*\d", str(error))[-1]
                    row.append(f"-> {names[likely]}")
            print(f"{Path(path).stem:20}", *(f"{cell:>11}" for cell in row), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos")
    parser.add_argument("models", nargs="+")
    given = parser.parse_args()
    main(given.photos, *given.models)
