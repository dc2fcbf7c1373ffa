"""What a quantization came to."""

from dataclasses import dataclass, field, replace

import numpy as np

from bitmill.calibration.data import windows
from bitmill.calibration.passes import scores
from bitmill.engine.evaluation.divergence import Divergence


@dataclass(frozen=True)
class Report:
    nbytes: int  # Of all its files.
    bits_per_weight: float  # All tensors' bits, over the float model's weights. Tables that stay in files do not count.
    # These need a calibration, and are measured on text that it did not see.
    perplexity: float | None = None
    float_perplexity: float | None = None
    kl_divergence: float | None = None
    kl_divergence_by_kind: dict[str, float] = field(default_factory=dict, hash=False)
    divergence: Divergence | None = None  # As `compare` gives it, over all kinds of text and for each.


def with_scores(report: Report, exact: scores.HeldOutStates, rounded: scores.HeldOutStates, kinds: list[str]) -> Report:
    """Adds the scores to a report. Where there is a file, the perplexities and `kl_divergence` are of it."""
    divergence, losses = scores.compare(exact, rounded, kinds)
    own = losses[np.array(kinds) == windows.FILE] if windows.FILE in kinds else losses
    float_loss, loss = own.mean(axis=0).tolist()
    return replace(
        report,
        perplexity=float(np.exp(loss)),
        float_perplexity=float(np.exp(float_loss)),
        kl_divergence=divergence.by_kind.get(windows.FILE, divergence).mean,
        kl_divergence_by_kind={kind: each.mean for kind, each in divergence.by_kind.items()},
        divergence=divergence,
    )
