"""What the sampling step is told."""

from bitmill.simd.records import Field, Record
from bitmill.simd.types import BYTES, F32, FLOATS, I32

NOTHING_ALLOWED = -1  # These two stand in for a token.
NOT_FINITE = -2


class Settings(Record):
    """One request's."""

    seed = Field()
    inverse_temperature = Field(F32)  # 0 takes the likeliest token.
    top_k = Field()  # 0 sets no limit.
    top_p = Field(F32)
    min_p = Field(F32)
    biased = Field(I32.pointer)
    biases = Field(FLOATS)
    bias_count = Field()
    repetition_penalty = Field(F32)
    penalty_window = Field()
    presence_penalty = Field(F32)
    frequency_penalty = Field(F32)
    prompt_length = Field()


class Draw(Record):
    """One row's. With null settings, the row is left alone."""

    settings = Field(BYTES)
    position = Field()  # Of the token to be drawn.
    history = Field(I32.pointer)  # The tokens before it, if there is a penalty.
    vocabulary = Field()  # Further logits are ignored.
    wants_confidence = Field()
    # Its results.
    logits = Field(FLOATS)  # That it was drawn from.
    token = Field()
    confidence = Field(F32)  # From 0 to 1: how far ahead of the others the token was.
