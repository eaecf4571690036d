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
from opcheck.core.run.runner import Subject, fit_feeds_to
from opcheck.core.run.runs import Engine, Feeds
from opcheck.core.run.tensors import Array

_MOST_ROWS = 4096  # of one tensor
_LEAST_SHARE = 256  # of them, that one sample may give
_STORED = ir.DataType.BFLOAT16.numpy()  # half the space, and the whole range


class _MatrixTaps:
    """A copy of the model that gives, of each of these matrices' inputs, up to `most` rows."""

    def __init__(self, judge: Judge, source: Editor, matrices: Sequence[Matrix], most: int) -> None:
        self._judge, editor = judge, source.fork()
        self._model = editor.model
        twins = dict(zip(all_nodes(source.model.graph), all_nodes(self._model.graph), strict=True))
        owners = {body: node for node in twins.values() for body in bodies(node)}
        self._taps: dict[object, ir.Value | None] = {}
        for matrix in matrices:
            for node in matrix.products:
                if (read := _read_by(node)) not in self._taps:
                    self._taps[read] = _tap(editor, twins[node], matrix.shape[1], most, owners)
        self.outputs = [tap for tap in self._taps.values() if tap is not None]

    def names_for(self, matrix: Matrix) -> list[str]:
        own = dict.fromkeys(self._taps[_read_by(node)] for node in matrix.products)
        return [tap.name or "" for tap in own if tap is not None]

    def rows(self, indices: Sequence[int], is_done: Callable[[], bool]) -> Iterator[Feeds]:
        """For one sample after another, without the rows that stand for none."""
        judge, runner = self._judge, self._judge.runner
        if is_done():
            return
        path = runner.part(Subject(self._model), self.outputs)
        for done, index in enumerate(np.random.default_rng(0).permutation(indices).tolist()):
            judge.progress(Counted("Calibrating", done, len(indices)))
            feeds = fit_feeds_to(judge.data.feeds(index), self._model)
            (found,) = runner.child.call(jobs.run_held, path, Engine.PLAIN, [feeds])
            yield {n: rows[np.isfinite(rows).all(1) & rows.any(1)] for n, rows in found.items()}
            if is_done():
                break
        runner.child.call(jobs.release_memory)


@contextlib.contextmanager
def recorded_inputs(
    judge: Judge, source: Editor, matrices: Sequence[Matrix], indices: Sequence[int]
) -> Iterator[Callable[[Matrix], Array]]:
    """Gives each matrix's rows. They wait on disk, since together they can outweigh the model."""
    taps = _MatrixTaps(judge, source, matrices, max(_MOST_ROWS // len(indices), _LEAST_SHARE))
    with scratch_folder(judge.runner.folder) as folder:
        files = {tap.name: folder / str(number) for number, tap in enumerate(taps.outputs)}
        room = dict.fromkeys(files, _MOST_ROWS)
        for found in taps.rows(indices, lambda: not any(room.values())):
            for name, rows in found.items():
                rows = rows[: room[name]]
                room[name] -= len(rows)
                with writing_temporary_files(), files[name].open("ab") as file:
                    file.write(rows.astype(_STORED).tobytes())

        def rows_of(matrix: Matrix) -> Array:
            stored = b"".join(files[name].read_bytes() for name in taps.names_for(matrix))
            return np.frombuffer(stored, _STORED).astype(np.float32).reshape(-1, matrix.shape[1])

        yield rows_of


def never_reached(judge: Judge, source: Editor, matrices: Sequence[Matrix]) -> list[Matrix]:
    """The matrices in bodies that no sample enters.

    Nothing would show what rounding costs there.
    """
    graph = source.model.graph
    inner = [m for m in matrices if m.products and all(n.graph is not graph for n in m.products)]
    if not inner:
        return []
    taps = _MatrixTaps(judge, source, inner, _LEAST_SHARE)
    left = [matrix for matrix in inner if taps.names_for(matrix)]
    for found in taps.rows(judge.data.distinct, lambda: not left):
        left[:] = [m for m in left if not any(len(found[name]) for name in taps.names_for(m))]
    return left


def _read_by(product: ir.Node) -> tuple[ir.Graph | None, ir.Value]:
    """Two branches may read one tensor, and only one of them runs."""
    return product.graph, operands(product)[0]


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
