"""Records the keys of config.json that transformers' code reads, for each family and for all."""

import json
import re
from pathlib import Path

import transformers
from transformers import CONFIG_MAPPING

from bitmill.models import FAMILIES, TOWERS
from bitmill.models.towers import tower_named
from bitmill.models.transformers_keys import RECORD

ROOT = Path(transformers.__file__).parent
SHARED = ("configuration_utils", "masking_utils", "modeling_rope_utils", "cache_utils", "modeling_layers")
# As an attribute of anything that is called a config, or by its name.
READS = re.compile(
    r"""(?:config|cfg|get_text_config\([^()]*\))\.(\w+)"""
    r"""|(?:getattr|hasattr)\(\s*[\w.]*(?:config|self|cfg),\s*["'](\w+)["']"""
    r"""|kwargs\.(?:pop|get)\(\s*["'](\w+)["']"""
)


def read_in(*files):
    return {"".join(groups) for file in files for groups in READS.findall(file.read_text(encoding="utf-8"))}


def keys_of(kind):
    """A family may take a part of its code from another's files."""
    folder = ROOT.joinpath(*kind.__module__.split(".")[1:-1])
    declared = {*kind.__dataclass_fields__, *kind.attribute_map}
    return declared | read_in(*folder.glob("modeling_*.py"), *folder.glob("configuration_*.py"))


def recorded():
    shared = read_in(*(ROOT / f"{name}.py" for name in SHARED))
    shared |= set(transformers.PreTrainedConfig.__dataclass_fields__)
    towers = {tower_named(name).vision_type: None for name in TOWERS}
    own = {name: keys_of(CONFIG_MAPPING[name]) - shared for name in (*FAMILIES, *towers) if name in CONFIG_MAPPING}
    return {"version": transformers.__version__} | {
        name: " ".join(sorted(keys)) for name, keys in ({"all": shared} | own).items()
    }


if __name__ == "__main__":
    RECORD.write_text(json.dumps(recorded(), indent=0) + "\n", encoding="utf-8")
