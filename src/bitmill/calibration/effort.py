"""How hard a calibration works."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    # Windows of text to calibrate on.
    file_windows: int
    mixed_in: int  # Of the synthetic set's plain text, beside a file.
    without_file: int  # Of the same, in a file's place.
    chats: int  # If the model has a chat template.
    sensitivity_windows: int  # Of half the usual length, for more variety.
    probed_windows: int  # Of those.
    bands: int  # Of layers, each with a probe of its own.
    beam_width: int  # In the search for trellis codes.
    has_own_hessians: bool  # For each expert's first matrices. Otherwise all experts share one.


EFFORTS = {
    "quick": Effort(
        file_windows=16,
        mixed_in=3,
        without_file=18,
        chats=16,
        sensitivity_windows=20,
        probed_windows=4,
        bands=8,
        beam_width=8,
        has_own_hessians=False,
    ),
    "thorough": Effort(
        file_windows=36,
        mixed_in=9,
        without_file=45,
        chats=48,
        sensitivity_windows=48,
        probed_windows=8,
        bands=12,
        beam_width=32,
        has_own_hessians=True,
    ),
}
