"""Record the rows that products meet on the samples, as outputs of one model."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import onnx_ir as ir

from opcheck.core.graph.walk import all_nodes, bodies, is_op, operands
from opcheck.core.io.scratch import scratch_folder, writing_temporary_files
from opcheck.core.loss.judge import Judge
from opcheck.core.progress import Counted
from opcheck.core.quantize.products.matrices import Matrix
from opcheck.core.rewrite.draft import Draft
from opcheck.core.rewrite.editor import Editor
from opcheck.core.run import jobs
from opcheck.core.run.runner import Subject, fitted
from opcheck.core.run.runs import Engine
from opcheck.core.run.tensors import Array

_MOST_ROWS = 4096  # of one tensor
_LEAST_SHARE = 256  # of them, that one sample may give
_STORED = ir.DataType.BFLOAT16.numpy()  # half the space, and the whole range


@contextlib.contextmanager
def recorded_inputs(
    judge: Judge, source: Editor, matrices: Sequence[Matrix], indices: Sequence[int]
) -> Iterator[Callable[[Matrix], Array]]:
    """Gives each matrix's rows. They wait on disk, since together they can outweigh the model."""
    editor, runner = source.fork(), judge.runner
    twins = dict(zip(all_nodes(source.model.graph), all_nodes(editor.model.graph), strict=True))
    owners = {body: node for node in twins.values() for body in bodies(node)}
    most = max(_MOST_ROWS // len(indices), _LEAST_SHARE)
    taps: dict[ir.Value, ir.Value | None] = {}
    for matrix in matrices:
        for node in matrix.products:
            if (x := operands(node)[0]) not in taps:
                taps[x] = _tap(editor, twins[node], matrix.shape[1], most, owners)
    outputs = [tap for tap in taps.values() if tap is not None]
    with scratch_folder(runner.folder) as folder:
        files = {tap.name: folder / str(number) for number, tap in enumerate(outputs)}
        counts = dict.fromkeys(files, 0)
        path = runner.part(Subject(editor.model), outputs) if outputs else None
        for done, index in enumerate(np.random.default_rng(0).permutation(indices).tolist()):
            if path is None or min(counts.values()) >= _MOST_ROWS:
                break
            judge.progress(Counted("Calibrating", done, len(indices)))
            feeds = fitted(judge.data.feeds(index), editor.model)
            (found,) = runner.child.call(jobs.run_held, path, Engine.PLAIN, [feeds])
            for name, rows in found.items():
                rows = rows[np.isfinite(rows).all(1) & rows.any(1)][: _MOST_ROWS - counts[name]]
                counts[name] += len(rows)
                with writing_temporary_files(), files[name].open("ab") as file:
                    file.write(rows.astype(_STORED).tobytes())
        runner.child.call(jobs.release_memory)

        def rows_of(matrix: Matrix) -> Array:
            own = dict.fromkeys(taps[operands(node)[0]] for node in matrix.products)
            stored = b"".join(files[tap.name].read_bytes() for tap in own if tap is not None)
            return np.frombuffer(stored, _STORED).astype(np.float32).reshape(-1, matrix.shape[1])

        yield rows_of


def _tap(
    editor: Editor, product: ir.Node, depth: int, most: int, owners: dict[ir.Graph, ir.Node]
) -> ir.Value | None:
    """Rows from all over a product's input, as a tensor of the main graph if they can get there."""
    draft, graph = editor.draft(), product.graph
    rows = draft.op(
        "Reshape", draft.cast(operands(product)[0], ir.DataType.FLOAT), shape=[-1, depth]
    )
    count = draft.op("Slice", draft.op("Shape", rows), starts=[0], ends=[1])
    step = draft.op("Add", draft.op("Div", count, draft.ints([most])), draft.ints([1]))
    rows = draft.op("Slice", rows, starts=[0], ends=count, axes=[0], steps=step)
    editor.insert(product, draft)
    while graph in owners:
        owner = owners[graph]
        if not is_op(owner, "If", "Loop"):
            return None
        for body in bodies(owner):
            draft = editor.draft()
            given = _given(draft, rows if body is graph else None, depth, is_op(owner, "Loop"))
            _append(editor, body, draft)
            body.outputs.append(given)
        owner.resize_outputs(len(owner.outputs) + 1)
        rows, graph = owner.outputs[-1], owner.graph
        rows.name, rows.dtype = editor.names.fresh("rows"), ir.DataType.FLOAT
        rows = (draft := editor.draft()).op("Reshape", rows, shape=[-1, depth])
        assert graph is not None
        _append(editor, graph, draft)
    return rows


def _given(draft: Draft, rows: ir.Value | None, depth: int, is_stacked: bool) -> ir.Value:
    """A body's output, where zeros stand for no row. A Loop stacks the last row of each turn."""
    zeros = draft.constant(np.zeros((1, depth), np.float32))
    rows = draft.op("Concat", zeros, *([] if rows is None else [rows]), axis=0)
    return draft.op("Gather", rows, draft.ints([-1])) if is_stacked else rows


def _append(editor: Editor, graph: ir.Graph, draft: Draft) -> None:
    graph.append(end := ir.node("Identity", [], name="end"))
    editor.insert(end, draft)
    graph.remove(end)
