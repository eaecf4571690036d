"""Runs under Wine: load each listed model on the DirectML provider, and print where nodes went.

Usage: probe.py LIST, a JSON file of paths. Each model prints a BEGIN line and a RESULT line.
The log between the two says which nodes are on the CPU on purpose, and for releases before 1.24,
which cannot be asked, where every node is.
"""

import json
import sys
from typing import Any

import onnxruntime
from onnxruntime.capi._pybind_state import InferenceSession

CAN_BE_ASKED = hasattr(InferenceSession, "get_provider_graph_assignment_info")


def probe(path: str) -> dict[str, Any]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 1 if CAN_BE_ASKED else 0
    options.enable_mem_pattern = False
    options.intra_op_num_threads = 1
    # Nodes are placed after the basic level. Later levels only fuse them, and hide their names.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    options.add_session_config_entry("ep.dml.disable_graph_fusion", "1")
    session, error = None, None
    try:
        # Unlike the public class, this one outlives a failure to create a kernel.
        session = InferenceSession(options, path, True, False)
        session.initialize_session(["DmlExecutionProvider"], [{"device_id": "0"}], set())
    except UnicodeDecodeError as failure:
        error = failure.object.decode(errors="replace")
    except Exception as failure:
        error = str(failure)
    parts = session.get_provider_graph_assignment_info() if session and CAN_BE_ASKED else []
    nodes = [[p.ep_name, node.op_type, node.name] for p in parts for node in p.get_nodes()]
    return {"nodes": nodes, "error": error}


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(1)
    with open(sys.argv[1], encoding="utf-8") as listing:
        for model in json.load(listing):
            print("\n@BEGIN", flush=True)
            print("\n@RESULT", json.dumps(probe(model)), flush=True)
