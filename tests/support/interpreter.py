"""Repairs to Triton's interpreter, so that the CPU can stand in for a GPU in every dtype.

The interpreter keeps bfloat16 as raw 16-bit integers and computes on those. The kernels only convert, select and
multiply bfloat16, so those few operations are redone here through float32.
"""

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

from tests.support import shortcuts

_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()


def _widened(x):
    if x.dtype.scalar == tl.float8e4nv:
        return TensorHandle(_E4M3[x.data], tl.float32)
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(data):
    data = data.astype(np.float32)
    bits = data.view(np.uint32)
    rounded = np.where(np.isnan(data), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16)
    return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


def _scan_slices(self, inputs):
    """The generic scan, a slice at a time where the original takes an element at a time."""
    running, results = None, []
    for parts in zip(*(np.moveaxis(x.handle.data, self.axis, 0) for x in inputs)):
        current = [self.to_tensor(np.atleast_1d(part), x.dtype) for part, x in zip(parts, inputs)]
        running = current if running is None else self.combine_fn.fn(*running, *current)
        results.append([x.handle.data for x in running])
    return [self.to_tensor(np.stack(data, self.axis), x.dtype) for data, x in zip(zip(*results), inputs)]


def _reduce(self, inputs, generic=ReduceOps.generic_reduce):
    """`tl.flip` takes sums by exclusive or, which the original does an element at a time."""
    if self.combine_fn is not tl.standard._xor_combine:
        return generic(self, inputs)
    data = np.bitwise_xor.reduce(inputs[0].handle.data, self.axis, keepdims=self.keep_dims)
    return [self.to_tensor(data, inputs[0].dtype)]


def _reuse_types():
    """Every operation builds and checks its types anew, which takes longer than its arithmetic."""
    block_init, tensor_init, np_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    broadcast, promote = TritonSemantic.broadcast_impl_value, TritonSemantic.binary_op_type_checking_impl
    blocks, tensors, dtypes = {}, {}, {}

    def init_block(self, element, shape):
        key = element.name, *map(int, shape)
        if key not in blocks:
            block_init(self, element, shape)
            blocks[key] = vars(self) | {"sizes": key[1:]}
        vars(self).update(blocks[key])

    def init_tensor(self, handle, type):
        if type.name not in tensors:
            tensor_init(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    def get_np_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = np_dtype(type)
        return dtypes[type.name]

    def broadcast_values(self, a, b):
        return (a, b) if getattr(a.type, "sizes", ()) == getattr(b.type, "sizes", ()) else broadcast(self, a, b)

    def promote_values(self, a, b, *rules, **named):
        alike = type(a) is type(b) is tl.tensor and a.dtype.name == b.dtype.name in ("fp32", "int32", "int64")
        return broadcast_values(self, a, b) if alike else promote(self, a, b, *rules, **named)

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = init_block, init_tensor, get_np_dtype
    TritonSemantic.broadcast_impl_value, TritonSemantic.binary_op_type_checking_impl = broadcast_values, promote_values


def repair():
    _reuse_types()
    shortcuts.install()
    cast, dot, patch_tensor = (
        InterpreterBuilder.cast_impl,
        InterpreterBuilder.create_dot,
        interpreter._patch_lang_tensor,
    )

    def cast_impl(self, x, dtype, *rounding):
        return _to_bfloat16(_widened(x).data) if dtype.scalar == tl.bfloat16 else cast(self, _widened(x), dtype)

    def patch_lang_tensor(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))  # Triton 3.6 with NumPy 2.4

    call, patched = InterpretedFunction.__call__, set()

    def call_helper(self, *args, **kwargs):
        """The original patches the language again at every call of a helper, which takes half of the time."""
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    InterpretedFunction.__call__ = call_helper
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast_impl
    InterpreterBuilder.create_dot = lambda self, a, b, *rest: dot(self, _widened(a), _widened(b), *rest)
    InterpreterBuilder.get_bf16 = lambda self, value: _to_bfloat16(np.array([value]))
    interpreter._patch_lang_tensor = patch_lang_tensor
    ScanOps.generic_scan, ReduceOps.generic_reduce = _scan_slices, _reduce
    # A third of the time goes into a check for overflow whose outcome the interpreter ignores.
    TritonSemantic.binary_op_sanitize_overflow_impl = lambda *operation: None
