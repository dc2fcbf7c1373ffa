"""What only code that is linked into a library can have: the C library, strings, and tables of addresses."""

from collections.abc import Sequence

from bitmill.simd.builder import Builder
from bitmill.simd.types import BYTES
from bitmill.simd.values import Value


def addresses(b: Builder, name: str, functions: Sequence[str]) -> Value:
    """Returns an array of the addresses of these functions, which other objects or the C library define."""
    b.declarations |= {function: f'declare void @"{function}"()' for function in functions}
    listed = ", ".join(f'ptr @"{function}"' for function in functions)
    # As an internal one, LLVM would call through it directly, which needs a PLT.
    b.declarations[name] = f"@{name} = hidden global [{len(functions)} x ptr] [{listed}]"
    return Value(b, BYTES.pointer, f"@{name}")


def libc(b: Builder, function: str) -> Value:
    return addresses(b, f"pointer_to_{function}", [function]).load()


def text(b: Builder, string: str) -> Value:
    content = f"{string}\0".encode()
    name = f"@text{len(b.declarations)}"
    escaped = "".join(f"\\{byte:02X}" for byte in content)
    b.declarations[name] = f'{name} = private constant [{len(content)} x i8] c"{escaped}"'
    return Value(b, BYTES, name)
