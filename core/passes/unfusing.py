"""Put a node that changes nothing between two others, so that no optimizer rewrites them as one."""

from collections.abc import Callable, Sequence

import onnx_ir as ir

from opcheck.core.graph.constants import is_constant
from opcheck.core.graph.values import is_tensor, rank
from opcheck.core.graph.walk import all_nodes
from opcheck.core.rewrite.draft import Draft, require
from opcheck.core.rewrite.editor import Editor
from opcheck.core.rewrite.exactness import Exactness
from opcheck.core.rewrite.fix import graph_pass
from opcheck.core.rewrite.passes import PassContext
from opcheck.core.rewrite.provenance import Step, origin

Spacer = Callable[[Draft, ir.Value], ir.Value]
Test = Callable[[ir.Node], bool]


def _reshaped(draft: Draft, x: ir.Value) -> ir.Value:
    """It copies no data. A zero keeps the size of its axis."""
    count = rank(x)
    return draft.op(
        "Reshape", x, draft.op("Shape", x) if count is None else draft.ints([0] * count)
    )


def _summed(draft: Draft, x: ir.Value) -> ir.Value:
    return draft.op("Sum", x)


def _flattened(draft: Draft, x: ir.Value) -> ir.Value:
    """A Transpose can be moved past the other two, but not past a flat tensor.

    Constant sizes could tell a runtime more than it knew. ONNX Runtime 1.16 refuses a Resize once
    it knows the rank of its data, and not the number of its sizes.
    """
    flat = _summed(draft, draft.op("Reshape", x, draft.ints([-1])))
    return draft.op(
        "Reshape", flat, draft.op("Shape", x), allowzero=1 if draft.opset > 13 else None
    )


def _listed(draft: Draft, x: ir.Value) -> ir.Value:
    """No optimizer looks into a sequence."""
    return draft.op("SequenceAt", draft.op("SequenceConstruct", x), draft.ints(0))


# The cheapest first. An Identity would be removed before anything is fused.
SPACERS: tuple[Spacer, ...] = (_reshaped, _summed, _flattened, _listed)


@graph_pass(Exactness.EXACT)
def keep_unfused(context: PassContext) -> None:
    """A node that changes nothing parts two that the runtime's optimizer would get wrong."""

    def is_fused(node: ir.Node) -> bool:
        return context.waits_for_it(node) and context.may_change(node)

    part_fused_nodes(context.editor, is_fused, context.can_legalize)


def part_fused_nodes(editor: Editor, is_fused: Test, runs: Test) -> None:
    """Put a spacer that `runs` before one input of each such node, or else before all of them."""

    def helps(node: ir.Node, added: Sequence[ir.Node]) -> bool:
        return not is_fused(node) and all(map(runs, added))

    for node in filter(is_fused, list(all_nodes(editor.model.graph))):
        inputs = computed_inputs(node)
        choices = [*([index] for index in inputs), *[inputs] * (len(inputs) > 1)]
        any(
            insert_spacer(editor, node, indices, spacer, helps)
            for spacer in SPACERS
            for indices in choices
        )


def computed_inputs(node: ir.Node) -> list[int]:
    """The places where a spacer would stay. Before a constant, it is folded away."""
    return [i for i, v in enumerate(node.inputs) if v and is_tensor(v) and not is_constant(v)]


def insert_spacer(
    editor: Editor,
    node: ir.Node,
    indices: list[int],
    spacer: Spacer,
    helps: Callable[[ir.Node, Sequence[ir.Node]], bool] = lambda node, added: True,
) -> bool:
    """Have a node read those inputs through a spacer, if the opset has it and it helps."""
    with editor.trial() as draft:
        old = {index: value for index in indices if (value := node.inputs[index])}
        spaced = {value: spacer(draft, value) for value in dict.fromkeys(old.values())}
        for index, value in old.items():
            spaced[value].shape = value.shape
            node.replace_input_with(index, spaced[value])
        if not (has_helped := helps(node, draft.nodes)):
            for index, value in old.items():
                node.replace_input_with(index, value)
        require(has_helped, "the optimizer sees through it")
        step = Step(keep_unfused.name, Exactness.EXACT, origin(node), len(draft.nodes))
        editor.insert(node, draft, step)
        return True
    return False
