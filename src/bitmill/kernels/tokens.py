"""What a model's steps know of each row of a batch."""

from bitmill.runtime.calls import Call, RowsOf
from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, I64
from bitmill.simd.values import Operand


class Token(Record):
    """The rows of one sequence follow each other, in the order of their positions."""

    id = Field()
    position = Field()
    page_table = Field(BYTES.pointer)  # Its sequence's: [page][layer].
    state = Field(BYTES)  # Its sequence's recurrent state, in all layers. At position 0 it holds anything.
    # The position itself, or the last of an encoder's text, or of an image whose tokens see each other.
    last_seen = Field()
    type = Field()  # 1 in the second text of a pair.


class TokensCall(Call):
    tokens = RowsOf(I64)

    def token(self, row: Operand) -> Token:
        return Token(self.tokens[row])
