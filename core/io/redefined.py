"""Read a graph in which one name is given to several tensors, as a program would be read."""

from collections import Counter
from collections.abc import Iterator

import onnx


def rename_redefined(graph: onnx.GraphProto) -> list[str]:
    """Each reader gets the nearest definition before it. Returns the names that were shared.

    Nothing changes if a definition is never read, since the order then proves nothing.
    """
    given = {value.name for value in (*graph.input, *graph.initializer)}
    left = Counter(name for node in graph.node for name in node.output if name)
    shared = [name for name, count in left.items() if count + (name in given) > 1]
    if not shared or not _is_sequential(graph, set(shared), given):
        return []
    taken = {*given, *left, *(name for each in _within(graph) for name in each.output)}
    current: dict[str, str] = {}
    for node in graph.node:
        for reader in (node, *(inner for a in node.attribute for inner in _within(a.g))):
            reader.input[:] = [current.get(name, name) for name in reader.input]
        for index, name in enumerate(node.output):
            left[name] -= 1
            own = name
            while name and (left[name] or name in given) and own in taken:
                own += "_"
            taken.add(own)
            node.output[index] = current[name] = own
    kept = [value for value in graph.value_info if value.name not in shared]
    del graph.value_info[:]
    graph.value_info.extend(kept)
    return shared


def _is_sequential(graph: onnx.GraphProto, shared: set[str], given: set[str]) -> bool:
    outputs = {value.name for value in graph.output}
    is_read = dict.fromkeys(shared & given, False)  # of each name's latest definition
    for node in graph.node:
        readers = node, *(inner for a in node.attribute for inner in _within(a.g))
        for name in shared.intersection(name for reader in readers for name in reader.input):
            if name not in is_read:
                return False
            is_read[name] = True
        for name in (name for name in node.output if name in shared):
            if not is_read.get(name, True):
                return False
            is_read[name] = False
    is_both_edges = shared & given & outputs
    return not is_both_edges and all(read or name in outputs for name, read in is_read.items())


def _within(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from _within(attribute.g)
