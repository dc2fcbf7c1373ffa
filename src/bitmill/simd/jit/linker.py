"""Links LLVM's ELF objects into a shared library for Linux, so that no system linker is needed.

Code may refer to anything that the objects define. A function of the C library can be reached only through a pointer
in writable data, which the dynamic loader fills.
"""

import struct
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from bitmill.simd.builder import ENTRY

MACHINES = {"x86_64": 62, "aarch64": 183}

_PAGE = 1 << 16  # The largest that Linux uses.
_HEADER = struct.Struct("<16sHHIQQQI6H")
_SEGMENT = struct.Struct("<IIQQQQQQ")
_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBxHQQ")
_RELOCATION = struct.Struct("<QIIq")
_SEGMENTS = 4

# Names and numbers are those of elf.h.
_SHT_SYMTAB, _SHT_RELA, _SHT_NOBITS = 2, 4, 8
_SHF_WRITE, _SHF_ALLOC = 1, 2
_STB_GLOBAL = 0x10
_ABSOLUTE = {"x86_64": 1, "aarch64": 257}
_RELATIVE = {"x86_64": 8, "aarch64": 1027}
_DISTANCE_32 = (2, 4, 261)  # R_X86_64_PC32, R_X86_64_PLT32 and R_AARCH64_PREL32.
_BRANCHES = (282, 283)  # R_AARCH64_JUMP26 and CALL26.
_PAGE_DISTANCE = 275  # R_AARCH64_ADR_PREL_PG_HI21.
_LOW_12_SHIFTS = {277: 0, 278: 0, 284: 1, 285: 2, 286: 3, 299: 4}  # R_AARCH64_ADD_ABS_LO12_NC, and the loads' own.


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class _Symbol(NamedTuple):
    name: str
    info: int
    section: int  # 0 if it is defined elsewhere.
    offset: int


class _Object:
    def __init__(self, entry: str, code: bytes) -> None:
        self._code = code
        *_, table, _, _, _, _, _, count, _ = _HEADER.unpack_from(code)
        self.sections = [_Section(*_SECTION.unpack_from(code, table + i * _SECTION.size)) for i in range(count)]
        self.addresses: dict[int, int] = {}  # Of the sections that are in the library.
        symbols = next(each for each in self.sections if each.type == _SHT_SYMTAB)
        names = self.content(self.sections[symbols.link])
        self.symbols = []
        for start, info, section, offset, _ in _SYMBOL.iter_unpack(self.content(symbols)):
            name = names[start : names.index(0, start)].decode()
            self.symbols.append(_Symbol(entry if name == ENTRY else name, info, section, offset))

    def content(self, section: _Section) -> bytes:
        if section.type == _SHT_NOBITS:
            return bytes(section.size)
        return self._code[section.offset : section.offset + section.size]

    def address_of(self, symbol: _Symbol) -> int:
        return self.addresses[symbol.section] + symbol.offset

    def relocations(self) -> Iterator[tuple[int, int, _Symbol, int]]:
        """Yields each one's place, type, symbol and addend."""
        for section in self.sections:
            if section.type == _SHT_RELA and section.info in self.addresses:
                for offset, kind, symbol, addend in _RELOCATION.iter_unpack(self.content(section)):
                    yield self.addresses[section.info] + offset, kind, self.symbols[symbol], addend


def shared_library(architecture: str, objects: Mapping[str, bytes], exports: Collection[str]) -> bytes:
    """The entry of each object takes the name of its key."""
    parsed = [_Object(name, code) for name, code in objects.items()]
    image = bytearray(_HEADER.size + _SEGMENTS * _SEGMENT.size)
    _place_sections(image, parsed, writable=False)
    data_start = _append(image, b"", _PAGE)
    _place_sections(image, parsed, writable=True)
    defined = {
        symbol.name: (symbol.info, each.address_of(symbol))
        for each in parsed
        for symbol in each.symbols
        if symbol.section and symbol.info & _STB_GLOBAL
    }
    dynamic = {name: defined[name] for name in exports}
    at_load = []
    for each in parsed:
        for place, kind, symbol, addend in each.relocations():
            is_imported = not symbol.section and symbol.name not in defined
            if is_imported and kind == _ABSOLUTE[architecture]:
                dynamic.setdefault(symbol.name, (_STB_GLOBAL, 0))
                at_load.append(_RELOCATION.pack(place, kind, list(dynamic).index(symbol.name) + 1, addend))
                continue
            address = (each.address_of(symbol) if symbol.section else defined[symbol.name][1]) + addend
            if kind == _ABSOLUTE[architecture]:
                assert place >= data_start
                at_load.append(_RELOCATION.pack(place, _RELATIVE[architecture], 0, address))
            else:
                _relocate(image, place, kind, address)
    dynamic_start = _append_dynamic_tables(image, dynamic, b"".join(at_load))
    _write_headers(image, MACHINES[architecture], data_start, dynamic_start)
    return bytes(image)


def _append(image: bytearray, content: bytes, alignment: int = 8) -> int:
    image += bytes(-len(image) % alignment)
    image += content
    return len(image) - len(content)


def _place_sections(image: bytearray, objects: list[_Object], *, writable: bool) -> None:
    for each in objects:
        for index, section in enumerate(each.sections):
            if section.flags & _SHF_ALLOC and bool(section.flags & _SHF_WRITE) == writable:
                each.addresses[index] = _append(image, each.content(section), section.alignment or 1)


def _relocate(image: bytearray, place: int, kind: int, address: int) -> None:
    (word,) = struct.unpack_from("<I", image, place)
    if kind in _DISTANCE_32:
        word = (address - place) & 0xFFFFFFFF
    elif kind in _BRANCHES:
        word |= (address - place) >> 2 & 0x3FFFFFF
    elif kind == _PAGE_DISTANCE:
        pages = (address >> 12) - (place >> 12)
        word |= (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5
    elif kind in _LOW_12_SHIFTS:
        word |= (address & 0xFFF) >> _LOW_12_SHIFTS[kind] << 10
    else:
        raise RuntimeError(f"bitmill cannot link an ELF relocation of type {kind}. Please report this.")
    struct.pack_into("<I", image, place, word)


def _append_dynamic_tables(image: bytearray, symbols: dict[str, tuple[int, int]], relocations: bytes) -> int:
    """Returns where the last of them starts, which lists the others."""
    names = bytearray(1)
    table = bytearray(_SYMBOL.size)
    for name, (info, address) in symbols.items():
        table += _SYMBOL.pack(_append(names, f"{name}\0".encode(), 1), info, bool(address), address, 0)
    count = len(symbols) + 1
    one_bucket = struct.pack(f"<{count + 3}I", 1, count, 1, 0, *range(2, count), 0)  # It chains all the symbols.
    entries = {
        4: _append(image, one_bucket),  # DT_HASH
        5: _append(image, bytes(names)),  # DT_STRTAB
        6: _append(image, bytes(table)),  # DT_SYMTAB
        7: _append(image, relocations),  # DT_RELA
        8: len(relocations),  # DT_RELASZ
        9: _RELOCATION.size,  # DT_RELAENT
        10: len(names),  # DT_STRSZ
        11: _SYMBOL.size,  # DT_SYMENT
        0: 0,
    }
    return _append(image, b"".join(struct.pack("<QQ", *entry) for entry in entries.items()))


def _write_headers(image: bytearray, machine: int, data_start: int, dynamic_start: int) -> None:
    def segment(kind: int, rights: int, start: int, stop: int, alignment: int) -> bytes:
        return _SEGMENT.pack(kind, rights, start, start, start, stop - start, stop - start, alignment)

    load, dynamic, stack = 1, 2, 0x6474E551
    read_execute, read_write = 5, 6
    sizes = (_HEADER.size, _SEGMENT.size, _SEGMENTS, _SECTION.size, 0, 0)
    headers = (
        _HEADER.pack(b"\x7fELF\x02\x01\x01", 3, machine, 1, 0, _HEADER.size, 0, 0, *sizes)
        + segment(load, read_execute, 0, data_start, _PAGE)
        + segment(load, read_write, data_start, len(image), _PAGE)
        + segment(dynamic, read_write, dynamic_start, len(image), 8)
        + segment(stack, read_write, 0, 0, 16)
    )
    image[: len(headers)] = headers
