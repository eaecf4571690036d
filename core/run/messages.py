"""ONNX Runtime's error messages, without its status codes, source files and C++ signatures."""

import re

_INTERNALS = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:|Node \(\) "
    r"|\S+\.(?:cc|h):\d+ (?:.*?\S\(.*?\)(?: const)?(?: \[with .*?\])?|\w+) (?![(\[])"
)
_FAILED_NODE = re.compile(
    r"Non-zero status code returned while running (\S+) node\. Name:'(.*?)' Status Message: "
)


def without_internals(message: str) -> str:
    named = _FAILED_NODE.sub(lambda node: f"{node[1]} {node[2]}".strip() + ": ", message)
    return _INTERNALS.sub("", named).strip()
