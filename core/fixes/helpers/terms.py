"""Arithmetic on a draft's values with Python's operators."""

from dataclasses import dataclass

import onnx_ir as ir

from opcheck.core.rewrite.draft import Draft


@dataclass(frozen=True, eq=False)
class Term:
    """A value with operators, so that a formula reads as one."""

    draft: Draft
    value: ir.Value

    def apply(self, op_type: str, *others: "Term | float") -> "Term":
        return Term(self.draft, self.draft.op(op_type, self.value, *map(self._operand, others)))

    def _operand(self, other: "Term | float") -> ir.Value:
        return other.value if isinstance(other, Term) else self.draft.scalar(other, self.value)

    def _lift(self, number: float) -> "Term":
        return Term(self.draft, self._operand(number))

    def __add__(self, other: "Term | float") -> "Term":
        return self.apply("Add", other)

    def __sub__(self, other: "Term | float") -> "Term":
        return self.apply("Sub", other)

    def __mul__(self, other: "Term | float") -> "Term":
        return self.apply("Mul", other)

    def __truediv__(self, other: "Term | float") -> "Term":
        return self.apply("Div", other)

    def __rsub__(self, other: float) -> "Term":
        return self._lift(other) - self

    def __rtruediv__(self, other: float) -> "Term":
        return self._lift(other) / self

    def __rpow__(self, base: float) -> "Term":
        return self._lift(base).apply("Pow", self)

    def if_above(self, limit: float, then: "Term | float", otherwise: "Term | float") -> "Term":
        """NaN is not above anything."""
        branches = map(self._operand, (then, otherwise))
        return Term(
            self.draft, self.draft.op("Where", self.apply("Greater", limit).value, *branches)
        )

    def cast(self, dtype: ir.DataType) -> "Term":
        return Term(self.draft, self.draft.cast(self.value, dtype))
