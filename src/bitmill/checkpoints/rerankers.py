"""Qwen3-Reranker is published as a language model. Its score is how much likelier it finds "yes" than "no"."""

import re
from dataclasses import replace

from bitmill.checkpoints.checkpoint import Checkpoint
from bitmill.models.edits import floats_of, rows_of
from bitmill.quant.floats import Floats
from bitmill.text.tokenizers.tokenizer import Tokenizer


def with_any_classifier(model: Checkpoint, name: str = "") -> Checkpoint:
    """Only its name, or a module of sentence-transformers, tells it from Qwen3."""
    is_named = re.search(r"qwen3.?reranker", f"{model.source} {name}", re.IGNORECASE)
    scores_by_logits = model.config.section("sentence_embedding").entries.get("scores_by_logits")
    if model.config.entries.get("model_type") != "qwen3" or "classifier" in model.tensors:
        return model
    if not is_named and not scores_by_logits:
        return model

    def read() -> Floats:
        tokenizer = Tokenizer(model.text.tokenizer, model.text.tokenizer_config)
        ids = [tokenizer.id_of(word) for word in ("yes", "no")]
        if None in ids:
            raise model.config.refuse('a reranker needs the tokens "yes" and "no".')
        yes, no = floats_of(rows_of(model.tensors["head" if "head" in model.tensors else "embedding"](), ids))
        difference: Floats = (yes - no)[None]
        return difference

    return replace(model, tensors=model.tensors | {"classifier": read})
