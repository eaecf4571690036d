"""Run the guides' commands as a reader would, each guide in an empty folder.

    python docs/run_guides.py [--python ENV/bin/python] [GUIDE...]

The environment needs opcheck with the extras `qnn` and `speech`.
The guides install packages into it.
One guide downloads models from Hugging Face, and its clips are spoken by espeak-ng.
A block that opens with ```sh must exit with 0, and one with ```sh exit=1 must exit with 1.
One marked `needs=...` is for hardware or an export, and is skipped.
One marked `file=NAME` is saved as NAME.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

DOCS = Path(__file__).resolve().parent
PHOTOS, SENTENCES, CLIPS = 20, 20, 5  # in place of a reader's 100


def run_guide(guide: Path, folder: Path, environment: dict[str, str]) -> bool:
    text = guide.read_text(encoding="utf-8")
    for language, rest, body in re.findall(r"^```(\w+)(.*?)\n(.*?)^```", text, re.M | re.S):
        marks = dict(mark.split("=") for mark in rest.split())
        if "file" in marks:
            (folder / marks["file"]).write_text(body, encoding="utf-8")
        elif language == "sh" and "needs" not in marks:
            for command in body.splitlines():
                for name, write in SAMPLES.items():
                    if name in command and not (folder / name).exists():
                        write(folder, environment)
                code, expected = run(command, folder, environment), int(marks.get("exit", 0))
                if code != expected:
                    print(f"{guide.name}: that exited with {code}, not {expected}.", flush=True)
                    return False
    return True


def run(command: str, folder: Path, environment: dict[str, str]) -> int:
    print(f"\n$ {command}", flush=True)
    done = subprocess.run(
        command, shell=True, cwd=folder, env=environment, stdin=subprocess.DEVNULL
    )
    return done.returncode


def write_photos(folder: Path, environment: dict[str, str]) -> None:
    crop = DOCS.parent / "benchmarks" / "precision" / "photos.py"
    for command in (
        ["pip", "install", "--no-deps", "--target", "skimage", "scikit-image==0.25.2"],
        ["python", str(crop), "skimage/skimage/data", "photos", str(PHOTOS), "0"],
    ):
        subprocess.run(command, cwd=folder, env=environment, check=True)


def sentences(count: int) -> list[str]:
    prose = " ".join((DOCS / "reference" / "limits.md").read_text(encoding="utf-8").split())
    return re.findall(r"(?<=\. )[A-Z][\w ,']{30,100}\.", prose)[:count]


def write_sentences(folder: Path, environment: dict[str, str]) -> None:
    (folder / "sentences.txt").write_text("\n".join(sentences(SENTENCES)), encoding="utf-8")


def write_clips(folder: Path, environment: dict[str, str]) -> None:
    (folder / "clips").mkdir()
    for number, sentence in enumerate(sentences(CLIPS)):
        speak = ["espeak-ng", "-s", "140", "-w", f"clips/{number}.wav", sentence]
        subprocess.run(speak, cwd=folder, env=environment, check=True)


# What a reader brings.
SAMPLES = {"photos/": write_photos, "sentences.txt": write_sentences, "clips/": write_clips}


def main() -> int:
    guides = {path.stem: path for path in sorted((DOCS / "guides").glob("*.md"))}
    parser = argparse.ArgumentParser(description="Run the guides' commands.")
    parser.add_argument("--python", type=Path, default=sys.executable, help="its environment")
    parser.add_argument("names", nargs="*", metavar="GUIDE", help=", ".join(guides))
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(guides):
        parser.error(f"there is no guide {', '.join(sorted(unknown))}")
    path = f"{arguments.python.absolute().parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "PIP_QUIET": "2"}
    failed = []
    for name in arguments.names or guides:
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            if not run_guide(guides[name], Path(folder), environment):
                failed.append(name)
        print(f"== {name}: {time.monotonic() - started:.0f} s", flush=True)
    print(f"Failed: {', '.join(failed)}" if failed else "Every command exited as its guide says.")
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
