"""Vision towers, which turn an image into rows that stand in a prompt in place of tokens' embeddings."""

import pkgutil

from bitmill.base.config import Config
from bitmill.models import TOWERS, read_config
from bitmill.models.harmless import allow_harmless_keys
from bitmill.models.towers.tower import Tower, TowerSettings
from bitmill.models.transformer import Transformer
from bitmill.models.transformers_keys import allow_unread_keys


def tower_named(model_type: str) -> type[Tower]:
    kind: type[Tower] = pkgutil.resolve_name(f"{__name__}.{TOWERS[model_type]}")
    return kind


def read_tower(settings: Config, text: Config, max_tokens: int | None = None) -> Tower:
    """Refuses any setting that the tower does not account for.

    `settings` is the model's whole config.json, with its processor's settings under `image_processor`.
    """
    kind = tower_named(settings.get("model_type", str))
    language_model = read_config(text)
    assert isinstance(language_model, Transformer)
    written_by = {key: settings.get(key, object) for key in ("transformers_version", "auto_map")}
    vision = Config(settings.source, settings.get("vision_config", dict, {}) | written_by).with_defaults(kind.defaults)
    # transformers saves here any keyword that it was ever given, so one that is unknown only warns.
    processor = Config(settings.source, settings.get("image_processor", dict, {}), lenient=True)
    tower = kind(TowerSettings(settings, vision, processor, language_model, max_tokens))
    allow_harmless_keys(vision)
    vision.allow("model_type auto_map transformers_version")
    allow_unread_keys(vision, kind.vision_type)
    vision.finish()
    processor.finish()
    return tower
