"""Which keys of a config.json cannot change a model's output, because transformers' code for it never reads them.

`python tests/oracle/record_keys.py` lists those that it does read, in the file beside this one.
"""

import functools
import json
import re
from pathlib import Path

from bitmill.base.config import Config
from bitmill.models.harmless import NEUTRAL

RECORD = Path(__file__).with_suffix(".json")
FROM_GGUF = "converted_from_gguf"  # Marks a config whose keys stand for llama.cpp's.


def allow_unread_keys(config: Config, model_type: str) -> None:
    """This says nothing of a model with code of its own, or of one that a later version of transformers wrote."""
    written_by = config.entries.get("transformers_version") or "0"
    if config.entries.get(FROM_GGUF) or config.entries.get("auto_map") or not config.unaccounted:
        return
    record = _record()
    if model_type in record and _release(written_by) <= _release(record["version"]):
        config.accept(set(config.unaccounted) - {*NEUTRAL, *record["all"].split(), *record[model_type].split()})


@functools.cache
def _record() -> dict[str, str]:
    return dict(json.loads(RECORD.read_text(encoding="utf-8")))


def _release(version: object) -> list[int]:
    """A patch adds no setting."""
    return list(map(int, re.findall(r"\d{1,9}", str(version))[:2]))
