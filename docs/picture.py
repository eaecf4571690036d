"""Make docs/inspector.svg from a real run of the inspector.

python docs/picture.py [MODEL --shape S] [--keys KEY ...]

The manual's is of PaddleOCR's direction classifier, with `--shape x=1x3x48x192 --keys down down`.
"""

import argparse
import asyncio
import re
from collections.abc import Sequence
from pathlib import Path

from opcheck import sample_models
from opcheck.cli.context.task import Task
from opcheck.cli.inspector.app import Inspector
from opcheck.cli.inspector.launch import open_browser
from opcheck.targets.flags import read_flags

SIZE = (100, 26)


async def picture(task: Task, keys: Sequence[str]) -> str:
    app = Inspector(*open_browser(task))
    async with app.run_test(size=SIZE) as pilot:
        for key in ("", *keys):
            await pilot.press(*filter(None, [key]))
            while not app.is_idle:
                await pilot.pause(0.05)
        await pilot.pause()
        svg = app.export_screenshot(title=f"opcheck inspect {task.model.name}", simplify=True)
    # Rich links a web font, which a README cannot load.
    return re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.DOTALL)


def main() -> None:
    parser = argparse.ArgumentParser(description="Make the inspector's picture.")
    parser.add_argument(
        "model", nargs="?", type=Path, default=sample_models.FOLDER / "demo.onnxtxt"
    )
    parser.add_argument("--shape", action="append", default=[])
    parser.add_argument("--keys", nargs="*", default=["enter"], help="pressed before the picture")
    parser.add_argument("-o", type=Path, default=Path(__file__).with_name("inspector.svg"))
    arguments = parser.parse_args()
    task = Task(arguments.model, ("dla",), flags=read_flags("patch", {"shapes": arguments.shape}))
    arguments.o.write_text(asyncio.run(picture(task, arguments.keys)), encoding="utf-8")


if __name__ == "__main__":
    main()
