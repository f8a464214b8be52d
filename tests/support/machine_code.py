"""Follows constants through Hopper machine code, far enough to see each wgmma's shared-memory descriptors."""

import re
import subprocess

import triton

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s*(?:@!?U?P\d+\s+)?(\S+) ?(.*?)\s*;")
_REGISTER, _PREDICATE = re.compile(r"U?R\d+"), re.compile(r"!?U?P\w")


def _after(register, step):
    return re.sub(r"\d+", lambda number: str(int(number[0]) + step), register)


def _width(opcode):
    if ".128" in opcode or opcode.endswith(".4"):
        return 4
    return 2 if ".64" in opcode or "WIDE" in opcode or opcode == "CS2R" or opcode.endswith(".2") else 1


def disassembled(cubin_path):
    command = [triton.knobs.nvidia.nvdisasm.path, "-c", str(cubin_path)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def unset_descriptors(listing):
    """The products whose descriptors do not end in a constant word of swizzle and stride, as sound ones do."""
    known, found = {"RZ": 0, "URZ": 0}, []

    def value(operand):
        held = int(operand, 16) % 2**32 if re.fullmatch(r"-?0x\w+", operand) else known.get(operand)
        return held if isinstance(held, int) else None

    def terms(operand):
        """What a register is the exclusive or of."""
        held = known.get(operand)
        return held if isinstance(held, frozenset) else frozenset({object() if held is None else held})

    for opcode, rest in _INSTRUCTION.findall(listing):
        target, *sources = (operand.strip().removesuffix(".reuse") for operand in rest.split(","))
        if opcode.startswith("HGMMA"):
            first = re.search(r"gdesc\[(UR\d+)", rest)[1]
            words = [value(_after(first, step)) for step in ((1, 3) if "gdesc" in sources[0] else (3,))]
            if not all(word and word >> 30 and not word & 0x3FFFC000 for word in words):
                found.append(f"{opcode} {rest}")
        elif opcode.startswith("STL"):
            known |= {(target, step): value(_after(sources[0], step)) for step in range(_width(opcode))}
        elif _REGISTER.fullmatch(target):
            sources = [source for source in sources if not _PREDICATE.fullmatch(source)]
            values, results = list(map(value, sources)), [None] * _width(opcode)
            if opcode in ("UMOV", "MOV", "R2UR"):
                results = values[:1]
            elif opcode in ("IMAD.U32", "IMAD.MOV.U32") and sources[0] == "RZ":
                results = values[2:]
            elif opcode == "CS2R" and sources == ["SRZ"]:
                results = [0, 0]
            elif opcode == "IMAD.X" and sources[:2] == ["RZ", "RZ"]:
                results = values[2:]
            elif opcode == "ULOP3.LUT" and sources[3] == "0x3c":
                # Three of these swap two registers, of which one may be unknown.
                known |= {source: terms(source) for source in sources[:2] if value(source) is None}
                left = terms(sources[0]) ^ terms(sources[1])
                results = [next(iter(left)) if [type(term) for term in left] == [int] else left]
            elif opcode == "UIADD3.64":
                results = [None, value(_after(sources[0], 1))]
            elif opcode in ("UIADD3", "UIADD3.X", "IADD3.X") and None not in values:
                results = [sum(values) % 2**32]
            elif opcode.startswith("LDL"):
                results = [known.get((sources[0], step)) for step in range(len(results))]
            known |= {_after(target, step): result for step, result in enumerate(results)}
    return found
