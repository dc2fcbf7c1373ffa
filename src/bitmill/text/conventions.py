"""All that a model's files say about text."""

import functools
from dataclasses import replace

from bitmill.formats.settings import Settings
from bitmill.text.chat import ChatTemplate
from bitmill.text.files import TextFiles
from bitmill.text.generation import Generation
from bitmill.text.tokenizer import Tokenizer, named_tokens


class Conventions:
    def __init__(self, files: TextFiles, config: Settings) -> None:
        self.tokenizer = Tokenizer(files.tokenizer, files.tokenizer_config)
        self.template = ChatTemplate(files.tokenizer_config, self.tokenizer)
        own = Generation.read(files.generation_config)
        named = self.tokenizer.id_of(named_tokens(files.tokenizer_config).get("eos_token", ""))
        ends = (*own.ends, *config.several("eos_token_id", int), *([] if named is None else [named]))
        self.generation = replace(own, ends=ends)

    @functools.cached_property
    def ends(self) -> set[int]:
        """The tokens that end an answer."""
        return {*self.generation.ends, *self.template.ends_of_turn}
