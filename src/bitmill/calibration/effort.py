"""How hard a calibration works."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    windows: int  # Of text to calibrate on.
    mixed_in: int  # Of those, where a file is blended with the synthetic set.
    chats: int  # More windows, for a model with a chat template. Chat is then about half of all the text.
    sensitivity_windows: int  # Of half the usual length, for more variety.
    probed_windows: int  # Of those.
    bands: int  # Of layers, each with a probe of its own.
    beam_width: int  # In the search for trellis codes.
    has_own_hessians: bool  # For each expert's first matrices. Otherwise all experts share one.


EFFORTS = {
    "quick": Effort(
        windows=20,
        mixed_in=8,
        chats=16,
        sensitivity_windows=10,
        probed_windows=2,
        bands=4,
        beam_width=8,
        has_own_hessians=False,
    ),
    "thorough": Effort(
        windows=44,
        mixed_in=15,
        chats=40,
        sensitivity_windows=20,
        probed_windows=4,
        bands=8,
        beam_width=32,
        has_own_hessians=True,
    ),
}
