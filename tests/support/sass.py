"""Read Hopper's machine code, as `cuobjdump -sass` lists it, and find its races.

`HGMMA` is an asynchronous matmul. If its left operand is in registers, it goes on reading them until a
`WARPGROUP.DEPBAR` has waited for its group. Triton 3.6 and 3.7 may let a loop's next trip load into those registers
before that wait, which corrupts results. The interpreter runs one operation at a time, and so cannot show this.
"""

import re
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@\S+\s+)?([A-Z][\w.]*)([^;]*);")
_READ_THEIR_FIRST_OPERAND = {"BAR", "BRX", "NANOSLEEP", "RET", "WARPSYNC"}
_WRITE_A_PREDICATE_FIRST = {"ATOM", "ATOMG", "LOP3", "SHFL"}
_MAX_GROUPS = 8
"""A wait lets at most 7 groups run on, so older ones need not be told apart."""


class Instruction(NamedTuple):
    address: int
    opcode: str
    operands: list[str]
    is_conditional: bool

    @property
    def kind(self) -> str:
        return self.opcode.split(".")[0]

    @property
    def target(self) -> int | None:
        """The address that a branch goes to."""
        return int(self.operands[-1], 16) if self.kind == "BRA" else None

    def bytes_per_warp(self) -> int:
        """Return the bytes that one warp moves with this load, store or atomic."""
        flags = self.opcode.split(".")[1:]
        if self.kind in ("LDSM", "STSM"):  # one, two or four matrices of 8 x 8
            return 128 * {"2": 2, "4": 4}.get(flags[-1], 1)
        for flag in flags:
            if match := re.fullmatch(r"(?:[USF]|BF)?(8|16|32|64|128)(?:x(\d))?", flag):
                return 32 * int(match[1]) // 8 * int(match[2] or 1)
        return 32 * 4

    def written_registers(self) -> frozenset[int]:
        if not self.operands or self.kind in _READ_THEIR_FIRST_OPERAND:
            return frozenset()
        first = self.operands[1 if self.kind in _WRITE_A_PREDICATE_FIRST and self.operands[0][0] == "P" else 0]
        if self.kind.startswith(("LD", "ATOM")):
            return _registers(first, max(1, self.bytes_per_warp() // 128))
        if self.kind == "HMMA":
            return _registers(first, 4)
        is_pair = ".WIDE" in self.opcode or self.opcode == "CS2R" or re.match(r"(I2F|F2F|F2I)\.[FSU]64", self.opcode)
        return _registers(first, 2 if is_pair else 1)

    def __str__(self) -> str:
        return f"{self.address:04x} {self.opcode} {', '.join(self.operands)}"


def instructions(listing: str) -> list[Instruction]:
    code = []
    for address, guard, opcode, text in _LINE.findall(listing):
        operands = [operand.strip() for operand in text.split(",") if operand.strip()]
        # A branch may also carry its condition as an operand.
        code.append(
            Instruction(int(address, 16), opcode, operands, bool(guard) or (opcode[:3] == "BRA" and "," in text))
        )
    return code


def races(listing: str) -> list[Instruction]:
    """List the instructions that, on some path through the code, write a register which a matmul still reads."""
    code = instructions(listing)
    place_of = {each.address: place for place, each in enumerate(code)}
    targets = {place_of[each.target] for each in code if each.target is not None}
    # A state has the registers of each group in flight, from the oldest to the one that is still open.
    found, seen, pending = {}, set(), [(0, (frozenset(),))]
    while pending:
        start, groups = pending.pop()
        for place in range(start, len(code)):
            if place in targets:
                if (place, groups) in seen:
                    break
                seen.add((place, groups))
            each = code[place]
            if each.kind == "HGMMA":
                groups = _after_matmul(groups, each)
            elif each.opcode.startswith("WARPGROUP.DEPBAR") and not each.is_conditional:
                groups = groups[-1 - int(each.operands[1], 16) :]
            elif any(groups) and each.written_registers() & frozenset().union(*groups):
                found[each.address] = each
            if each.target is not None:
                pending.append((place_of[each.target], groups))
            if each.kind in ("BRA", "EXIT") and not each.is_conditional:
                break
    return sorted(found.values())


def _after_matmul(groups: tuple[frozenset[int], ...], matmul: Instruction) -> tuple[frozenset[int], ...]:
    groups = (*groups[:-1], groups[-1] | _registers(matmul.operands[1], 4))
    if "gsb0" in matmul.operands:  # it closes its group
        groups = (*groups, frozenset())
    return groups if len(groups) <= _MAX_GROUPS + 1 else (groups[0] | groups[1], *groups[2:])


def _registers(operand: str, count: int) -> frozenset[int]:
    """Return `count` registers from the one that the operand names, or none if it is no register."""
    first = re.fullmatch(r"R(\d+)(\.\w+)?", operand)
    return frozenset(range(int(first[1]), int(first[1]) + count)) if first else frozenset()
