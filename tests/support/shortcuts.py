"""Shortcuts through Triton's interpreter, whose type rules take ten times as long as its arithmetic.

The first operation on each combination of types goes through those rules, and must agree with NumPy's result. Later
ones take that result's type, and go straight to NumPy. Only 32-bit and 64-bit types, booleans and pointers take part.
"""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, interpreter_semantic

_RANKED = {
    "int1": np.bool_,
    "int32": np.int32,
    "int64": np.int64,
    "fp32": np.float32,
}  # each promotes to the later ones
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "mod": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
}
_COMPARISONS = {"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal, "eq": np.equal}


def _kind(x):
    """What the type rules can tell apart."""
    if type(x) is tl.tensor:
        return x.type.name
    if type(x) is int:
        return int if -(2**31) <= x < 2**31 else None
    return type(x) if type(x) is float else x.name if isinstance(x, tl.dtype) else None


def _shortcut(original, make):
    """`make` takes the first operands of their kinds, and gives a function of such operands' arrays, or None."""
    known = {}

    def call(*given, **named):
        operands = [x.value if type(x) is tl.constexpr else x for x in given]
        key = None if named else tuple(map(_kind, operands))
        if (found := known.get(key)) is not None:
            result, handle = object.__new__(tl.tensor), object.__new__(TensorHandle)
            handle.data = found[0](*[x.handle.data if type(x) is tl.tensor else x for x in operands])
            handle.dtype, handle.attr = found[1]["dtype"], {}
            vars(result).update(found[1], handle=handle)
            return result
        result = original(*given, **named | {"_semantic": interpreter_semantic})
        if key is not None and key not in known and None not in key:
            known[key] = None
            if (function := make(*operands)) is not None:
                data = function(*[x.handle.data if type(x) is tl.tensor else x for x in operands])
                wanted = result.handle.data  # which may hold booleans as integers
                np.testing.assert_array_equal(data, wanted.astype(bool) if data.dtype == bool else wanted, strict=True)
                known[key] = function, dict(vars(result))
        return result

    return call


def _common(*operands):
    """The dtype in which Triton combines them, if it is plain. A Python number takes the tensor's."""
    names = [x.dtype.name for x in operands if type(x) is tl.tensor]
    if not names or not set(names) <= set(_RANKED):
        return None
    name, numbers = max(names, key=list(_RANKED).index), set(map(type, operands)) - {tl.tensor}
    return None if (numbers and name == "int1") or (float in numbers and name != "fp32") else _RANKED[name]


def _binary(name, function, reflected=False):
    def make(a, b):
        if name == "add" and a.dtype.is_ptr() and (type(b) is int or _common(b) in (np.int32, np.int64)):
            size = max(a.dtype.element_ty.primitive_bitwidth // 8, 1)
            return lambda x, y: x + size * np.asarray(y, np.int64).astype(np.uint64)
        if (dtype := _common(a, b)) is None or (dtype is np.bool_ and name not in ("and", "or")):
            return None
        if reflected:
            return lambda x, y: function(np.asarray(y, dtype), np.asarray(x, dtype))
        return lambda x, y: function(np.asarray(x, dtype), np.asarray(y, dtype))

    return make


def _where(condition, a, b):
    if _common(condition) is not np.bool_ or (dtype := _common(a, b)) is None:
        return None
    return lambda mask, x, y: np.where(mask, np.asarray(x, dtype), np.asarray(y, dtype))


def _cast(x, to):
    return None if _common(x) is None or to.name not in _RANKED else lambda data, to: data.astype(_RANKED[to.name])


def install():
    for name, function in (_ARITHMETIC | _COMPARISONS).items():
        for prefix in ("", "r") if name in _ARITHMETIC else ("",):
            method = f"__{prefix}{name}__"
            setattr(tl.tensor, method, _shortcut(getattr(tl.tensor, method), _binary(name, function, bool(prefix))))
    tl.tensor.to, tl.where = _shortcut(tl.tensor.to, _cast), _shortcut(tl.where, _where)
