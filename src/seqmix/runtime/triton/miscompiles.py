"""Catching a known assembler bug before its code runs.

On Hopper, the ptxas that Triton 3.6 brings sometimes loses a constant of a narrow product's descriptor, and reads a
register that nothing wrote in its place. The result is wrong sums or a crash, depending on details as small as a
stride's alignment. So each kernel with such products is inspected, and assembled again more cautiously if need be.
"""

import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import triton
from triton.runtime.cache import get_cache_manager

# The only setting that was found to avoid it. The kernel is then slow, but right.
REMEDY = "--opt-level=0"
_VERDICT = "seqmix.verdict"


def is_miscompiled(binary: Any) -> bool:
    """The verdict is kept in Triton's cache beside the binary, since disassembling takes a while."""
    if binary.metadata.target.arch != 90:
        return False
    if "ttgir" in binary.asm and not re.search(r"swizzlingByteWidth = (32|64)", binary.asm["ttgir"]):
        return False
    cache = get_cache_manager(binary.hash)
    path = cache.get_file(_VERDICT) or cache.put(str(_reads_unwritten_registers(binary)), _VERDICT, binary=False)
    return Path(path).read_text() != "False"


def _reads_unwritten_registers(binary: Any) -> bool:
    """Whether an instruction reads a uniform register that nothing before it wrote."""
    written: set[int] = set()
    for operation, rest in re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z]\S*) ([^;]*);", _disassembled(binary.asm["cubin"])):
        first, *sources = (operand.strip() for operand in rest.split(","))
        if operation.startswith("R2UR") and not first.startswith("UR"):
            first, *sources = sources
        read = {int(number) for number in re.findall(r"UR(\d+)", ",".join(sources))}
        if descriptors := re.search(
            r"gdesc\[UR(\d+)", rest
        ):  # four registers, or two beside a left operand in registers
            read = set(
                range(int(descriptors[1]) + (0 if sources[0].startswith("gdesc") else 2), int(descriptors[1]) + 4)
            )
        if not read <= written:
            return True
        if target := re.match(r"UR(\d+)", first):
            written |= {int(target[1]), int(target[1]) + (".64" in operation or "WIDE" in operation)}
    return False


def _disassembled(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
