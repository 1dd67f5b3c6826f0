"""Catching Triton's known miscompiles before their code runs. Each has a remedy, with which a kernel is compiled again.

On Hopper, the ptxas that Triton 3.6 brings sometimes loses a constant of a narrow product's descriptor, and reads a
register that nothing wrote in its place. The result is wrong sums or a crash, depending on details as small as a
stride's alignment.

On Blackwell, software pipelining of loops with tcgen05 products has two races. Before Triton 3.8 a barrier may be
missing, which the IR does not show (triton#9871 and #10590). Before 3.9, an accumulator that passes through two
products may be read while the second is running (triton#10821).
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

from seqmix.runtime import private
from seqmix.runtime.plans.plan import Arguments
from seqmix.runtime.private import TritonBinary, version_of

_FIRST_SAFE_PIPELINER = 3, 8
_VERDICT = "seqmix.verdict"


class Remedy(NamedTuple):
    options: Arguments  # for Triton's compiler
    warning: str | None


ONE_STAGE = Remedy({"num_stages": 1}, None)
# The only setting that was found to keep the descriptor whole.
NO_OPTIMISATION = Remedy({"ptx_options": "--opt-level=0"}, "so it runs without optimisation, and slowly")


def remedy_for(binary: TritonBinary) -> Remedy | None:
    """None if the binary shows no known miscompile."""
    ir = binary.ir
    if "ttng.tc_gen5_mma" in ir:
        old_pipeliner = binary.stages > 1 and version_of(triton.__version__) < _FIRST_SAFE_PIPELINER
        return ONE_STAGE if old_pipeliner or reads_running_accumulator(ir) else None
    return NO_OPTIMISATION if _loses_a_descriptor(binary) else None


def reads_running_accumulator(ir: str) -> bool:
    """Whether TritonGPU IR loads from tensor memory before it has waited for the product that writes there."""
    running: list[tuple[str, str]] = []  # each product's accumulator and barrier. They finish in this order.
    for line in ir.splitlines():
        if re.search(r"scf\.(for|while|yield)", line):  # past which values have other names
            running = []
        elif product := re.search(r"ttng\.tc_gen5_mma %\S+, %\S+, (%\S+), [^:]*, (%\S+)\[.*is_async", line):
            running.append((product[1], product[2]))
        elif wait := re.search(r"ttng\.wait_barrier (%\S+),", line):
            barriers = [barrier for _, barrier in running]
            running = running[barriers.index(wait[1]) + 1 :] if wait[1] in barriers else running
        elif (load := re.search(r"ttng\.tmem_load (%[\w#]+)", line)) and load[1] in dict(running):
            return True
    return False


def _loses_a_descriptor(binary: TritonBinary) -> bool:
    """The verdict is kept in Triton's cache beside the binary, since disassembling takes a while."""
    if binary.arch != 90:
        return False
    if binary.ir and not re.search(r"swizzlingByteWidth = (32|64)", binary.ir):
        return False
    verdict = private.cached_beside(
        binary, _VERDICT, lambda: str(reads_unwritten_registers(_disassembled(binary.cubin)))
    )
    return verdict != "False"


def reads_unwritten_registers(sass: str) -> bool:
    """Whether an instruction reads a uniform register that nothing before it wrote."""
    written: set[int] = set()
    for operation, rest in re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z]\S*) ([^;]*);", sass):
        first, *sources = (operand.strip() for operand in rest.split(","))
        if operation.startswith("R2UR") and not first.startswith("UR"):
            first, *sources = sources
        read = {int(number) for number in re.findall(r"UR(\d+)", ",".join(sources))}
        if descriptors := re.search(r"gdesc\[UR(\d+)", rest):
            # Four registers, or the last two beside a left operand in registers.
            first_register, skipped = int(descriptors[1]), 0 if sources[0].startswith("gdesc") else 2
            read = set(range(first_register + skipped, first_register + 4))
        if not read <= written:
            return True
        if target := re.match(r"UR(\d+)", first):
            written |= {int(target[1]), int(target[1]) + (".64" in operation or "WIDE" in operation)}
    return False


def _disassembled(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [private.cuobjdump(), "-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
