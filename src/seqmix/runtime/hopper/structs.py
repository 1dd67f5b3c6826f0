"""A kernel's argument, from one list of fields: its declaration in C++, and its packing in Python.

In C++, `struct Name { FIELDS_OF_Name; ... };` declares the fields, and `KERNEL` asserts the layout assumed here.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

# For `struct`, and the alignment. A `Tensor` is that of pipeline.cuh.
_KINDS = {"Tensor": ("192s", 192, 64), "*": ("P", 8, 8), "i64": ("q", 8, 8), "int": ("i", 4, 4), "float": ("f", 4, 4)}


class Leaf(NamedTuple):
    path: tuple[str, ...]
    kind: str  # a key of _KINDS
    offset: int


class Struct:
    """Each field is a C++ type or another `Struct`. A pointer's type ends in *, and an enumeration counts as an int."""

    def __init__(self, name: str, /, **fields: "str | Struct") -> None:
        self.name, self.fields = name, fields
        self.leaves: list[Leaf] = []
        self.offsets: dict[str, int] = {}
        self.size, self.alignment = 0, 1
        for field, declared in fields.items():
            if isinstance(declared, Struct):
                size, alignment, leaves = declared.size, declared.alignment, declared.leaves
            else:
                kind = "*" if declared.endswith("*") else "int" if declared.startswith("enum ") else declared
                (_, size, alignment), leaves = _KINDS[kind], [Leaf((), kind, 0)]
            self.offsets[field] = offset = self.size + -self.size % alignment
            self.leaves += [Leaf((field, *leaf.path), leaf.kind, offset + leaf.offset) for leaf in leaves]
            self.size, self.alignment = offset + size, max(self.alignment, alignment)
        self.size += -self.size % self.alignment

    def format(self) -> str:
        """For `struct.pack`, with a value for each leaf."""
        parts, end = [], 0
        for leaf in self.leaves:
            code, size, _ = _KINDS[leaf.kind]
            parts.append(f"{leaf.offset - end}x{code}")
            end = leaf.offset + size
        return "".join([*parts, f"{self.size - end}x"])

    def bind(self, values: dict[str, Any]) -> dict[str, Any]:
        """The values in the fields' order. That of a `Struct` is a dict too."""
        if values.keys() != self.fields.keys():
            raise TypeError(
                f"{self.name} has {list(self.fields)}, and got or missed {values.keys() ^ self.fields.keys()}"
            )
        return {
            name: x.bind(values[name]) if isinstance(x, Struct) else values[name] for name, x in self.fields.items()
        }

    def zeros(self) -> dict[str, Any]:
        """A value for a structure that a kernel does not read."""
        return {
            name: x.zeros() if isinstance(x, Struct) else None if x == "Tensor" or x.endswith("*") else 0
            for name, x in self.fields.items()
        }

    def header(self) -> str:
        lines, asserts = [], []
        for struct in dict.fromkeys(self._nested()):
            fields = [f"{x.name if isinstance(x, Struct) else x} {name}" for name, x in struct.fields.items()]
            lines.append(f"#define FIELDS_OF_{struct.name} {'; '.join(fields)}")
            asserts.append(f"sizeof({struct.name}) == {struct.size}")
            asserts += [f"OFFSET_OF({struct.name}, {name}) == {offset}" for name, offset in struct.offsets.items()]
        checks = " ".join(f"static_assert({condition});" for condition in asserts)
        return "\n".join([*lines, f"#define ASSERT_LAYOUTS {checks}", ""])

    def _nested(self) -> Iterator["Struct"]:
        for x in self.fields.values():
            if isinstance(x, Struct):
                yield from x._nested()
        yield self
