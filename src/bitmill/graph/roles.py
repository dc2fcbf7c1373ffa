"""What a matrix does in its model. The recipe chooses its width from that."""

from enum import Enum, auto


class Role(Enum):
    EMBEDDING = auto()  # The embedding or the output head.
    KEY_VALUE = auto()  # It makes attention's keys or values.
    BOTTLENECK = auto()  # A narrow matrix that a whole layer depends on.
    ATTENTION = auto()  # Any other projection of attention, or of a recurrent mixer.
    MLP = auto()  # A projection of a dense MLP, or an expert's down projection.
    EXPERT_INPUT = auto()  # A routed expert's gate or up projection.
    ROUTER = auto()  # It has a few outputs, which choose or weigh experts, heads or streams.
    CLASSIFIER = auto()  # A part of a cross-encoder's head.
    ADAPTER = auto()  # One of the two factors of a LoRA.
    ROTATION = auto()  # It undoes calibration's rotation of the residual stream.
