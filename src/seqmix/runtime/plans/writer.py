"""From a plan to a Python function with no lookup or branch, apart from the plan's guards.

The function takes a call's tensors and options. It returns None if a guard fails, and has then done nothing.
Otherwise it allocates, launches, and returns the results. Scratch buffers share one allocation, and kernels get bare
addresses, since making a tensor costs the host about as much as a launch.
"""

import itertools
import linecache
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from seqmix.runtime import private
from seqmix.runtime.plans.buffers import Buffer, Memory
from seqmix.runtime.plans.plan import Launch, Plan, TorchCall
from seqmix.runtime.plans.symbols import Scope, code_of

_ALIGNMENT = 512  # of each scratch buffer, like PyTorch's own allocations
_numbers = itertools.count()


def buffers_in(x: Any) -> Iterator[Buffer]:
    if isinstance(x, Buffer):
        yield x
    elif isinstance(x, (tuple, list, dict)):
        for part in x.values() if isinstance(x, dict) else x:
            yield from buffers_in(part)


def tuple_code(parts: Sequence[str]) -> str:
    return f"({', '.join(parts)}{',' * (len(parts) == 1)})"


class Writer:
    """`saved` is the buffer that a backward is given. Kernels write their launches with the public methods."""

    def __init__(self, plan: Plan, scope: Scope, saved: Buffer | None) -> None:
        self.plan, self.scope, self.device = plan, scope, plan.device
        self._statements: list[str] = []
        self._variables: dict[Memory, str] = {}
        self._results = list(plan.results.values())
        if saved is None and plan.saved_bytes is not None:
            self._results.append(saved := plan.new("saved", (plan.saved_bytes,), torch.uint8))
        self._shared: dict[Memory, tuple[Memory, Any]] = {}  # for a part of an allocation: that, and the offset in it
        self._place_buffers(saved)

    def address(self, x: Buffer | None) -> str:
        if x is None:
            return "0"
        whole, offset = self._shared.get(x.memory, (x.memory, 0))
        first = f"{self._variable(whole)}_at" if whole.address is None else code_of(whole.address)
        offset += x.first_byte
        return first if code_of(offset) == "0" else f"{first} + {code_of(offset)}"

    def pointer(self, x: Buffer) -> str:
        """A real tensor with the address and dtype of `x`."""
        whole, offset = self._shared.get(x.memory, (x.memory, None))
        code = self._variable(whole)
        if offset is not None:
            code += f"[{code_of(offset)}:{code_of(offset + x.memory.nbytes)}]"
        if code_of(x.first_byte) != "0":
            code += f"[..., {code_of(x.first_byte)}:]"
        return code if x.dtype == whole.dtype else f"{code}.view({self._dtype(x.dtype)})"

    def stream(self) -> str:
        if self.device.type != "cuda":
            return "0"
        return code_of(
            self.scope.define(f"{self.scope.refer('stream_of', private.raw_stream)}({self.device.index})", 0)
        )

    def function(self, parameters: Sequence[str], title: str) -> Callable[..., Any]:
        """Tracebacks, debuggers and `inspect.getsource` find its source, under a file name with the `title` in it."""
        last_use = {x.memory: node for node in self.plan.nodes for x in buffers_in(node.arguments)}
        for loop, group in itertools.groupby(self.plan.nodes, lambda x: x.loop if isinstance(x, Launch) else None):
            nodes = list(group)
            for run in [[node] for node in nodes] if loop is None else [nodes]:
                lines = [
                    x.kernel.statement(x, self) if isinstance(x, Launch) else self._torch_statement(x) for x in run
                ]
                if loop is not None:
                    lines = [f"for {loop} in range({code_of(loop.count)}):", *(f"    {line}" for line in lines)]
                ended = [x for x in self._temporary if any(last_use[x] is node for node in run)]
                self._statements += [*lines, *(f"del {self._variable(memory)}" for memory in ended)]
        results = ["None" if _is_absent(x) else self._tensor(x) for x in self._results]
        body = [*self._statements, f"return [{', '.join(results)}]"]
        source = "\n    ".join([f"def run({', '.join(parameters)}):", *self.scope.source("\n".join(body)), *body])
        names, file_name = dict(self.scope.objects), f"<seqmix plan {next(_numbers)} of {title}>"
        exec(compile(source, file_name, "exec"), names)
        function = names.pop("run")
        linecache.cache[file_name] = len(source), None, f"{source}\n".splitlines(keepends=True), file_name
        weakref.finalize(function, linecache.cache.pop, file_name, None)
        return function

    def _place_buffers(self, saved: Buffer | None) -> None:
        """A buffer gets a tensor of its own only if it is returned, or PyTorch works on it."""
        by_torch = [node.arguments for node in self.plan.nodes if isinstance(node, TorchCall)]
        own, returned = ({x.memory for x in buffers_in(group)} for group in (by_torch, self._results))
        used = dict.fromkeys(x.memory for node in self.plan.nodes for x in buffers_in(node.arguments))
        lasting = returned if saved is None else returned | {saved.memory}
        self._temporary = [x for x in used if x in own - lasting and x.address is None]
        scratch, size = Memory("scratch", torch.uint8, (), (1,)), 0
        for memory in used:
            if memory.saved_at is not None and saved is not None:
                self._shared[memory] = saved.memory, memory.saved_at
            elif memory.address is None and memory not in own | returned:
                self._shared[memory] = scratch, size
                size += (memory.nbytes + (_ALIGNMENT - 1)) & -_ALIGNMENT
        scratch.shape = (size,)

    def _variable(self, memory: Memory) -> str:
        """The tensor's name. It is allocated just before the first statement that uses it."""
        if memory.address is not None:
            return memory.name
        if memory not in self._variables:
            name = self._variables[memory] = f"{memory.name}_{len(self._variables)}"
            empty = self.scope.refer("empty", private.allocator(self.device))
            self._statements.append(f"{name} = {empty}({_layout(memory)}, {self._dtype(memory.dtype)})")
            self._statements.append(f"{name}_at = {name}.data_ptr()")
        return self._variables[memory]

    def _dtype(self, dtype: torch.dtype) -> str:
        return self.scope.refer(str(dtype).replace(".", "_"), dtype)

    def _tensor(self, x: Buffer) -> str:
        return self.pointer(x) if x.is_whole else f"{self.pointer(x)}.as_strided({_layout(x)})"

    def _torch_statement(self, call: TorchCall) -> str:
        given = [self._tensor(x) if isinstance(x, Buffer) else code_of(x) for x in call.arguments]
        return f"{self.scope.refer(call.function.__name__, call.function)}({', '.join(given)})"


def _is_absent(x: Buffer) -> bool:
    """A result that was not asked for, which a problem gives the shape [0]. It is not worth an allocation."""
    return len(x.shape) == 1 and type(x.shape[0]) is int and x.shape[0] == 0 and x.memory.name != "saved"


def _layout(x: Buffer | Memory) -> str:
    return ", ".join(tuple_code([code_of(n) for n in numbers]) for numbers in (x.shape, x.strides))
