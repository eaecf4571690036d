"""A patched decoder's time over the original's, on the installed CPU provider, on one thread.

python -m benchmarks.generative.speed ORIGINAL PATCHED
"""

import argparse
import time
from pathlib import Path

import numpy as np
import onnxruntime

from opcheck.core.io.inputs import FreeSizes, make_feeds
from opcheck.core.plan.preview import open_model

STEPS = [(0, 16), (0, 128), (0, 512), (128, 1), (1024, 1)]  # tokens in the cache, and new ones
SECONDS = 1.5


def ratio(sessions, feeds):
    """Taken in turns and in CPU time, so that other load on the machine hits both alike."""
    times, end = [], time.process_time() + SECONDS
    while len(times) < 5 or time.process_time() < end:
        marks = [time.process_time()]
        for session in sessions:
            session.run(None, feeds)
            marks.append(time.process_time())
        times.append(np.diff(marks))
    before, after = np.transpose(times[1:])
    return 1000 * np.median(before), np.median(after / before)


def main(*paths):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    sessions = [onnxruntime.InferenceSession(path, options) for path in paths]
    model = open_model(Path(paths[0]))
    for past, new in STEPS:
        ms, times = ratio(sessions, make_feeds(model, sizes=FreeSizes(length=new, past=past)))
        print(f"{new} new after {past}: {ms:.2f} ms, patched {times:.2f} times that")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("patched")
    given = parser.parse_args()
    main(given.original, given.patched)
