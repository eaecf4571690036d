"""Small models in ONNX text. Each begins with what it shows and the command that repairs it."""

from pathlib import Path

FOLDER = Path(__file__).parent
