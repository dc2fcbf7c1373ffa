"""A language model in memory. It holds no request, so any engine can run it."""

from dataclasses import dataclass

from bitmill.checkpoints.description import Description
from bitmill.engine.decoder import Decoder
from bitmill.engine.load_options import LoadOptions
from bitmill.engine.memory_limit import MemoryLimit
from bitmill.engine.speculative.draft_model import DraftModel
from bitmill.engine.vision.vision import Vision
from bitmill.graph.recording import Graph
from bitmill.text.processor import TextProcessor


@dataclass(eq=False)
class LoadedModel:
    processor: TextProcessor
    decoder: Decoder
    options: LoadOptions
    draft: DraftModel | None = None
    memory_limit: MemoryLimit | None = None
    vision: Vision | None = None
    description: Description | None = None
    key: str = ""  # It stands for all that decides the bits of its keys and values.
    prompt_file_prefix: str = ""  # By which `bitmill rm` finds its files in the prompt cache.

    @property
    def graph(self) -> Graph:
        return self.decoder.graph

    @property
    def context(self) -> int:
        return self.graph.context

    @property
    def decoders(self) -> list[Decoder]:
        return [self.decoder, *([self.draft.decoder] if self.draft else [])]

    @property
    def nbytes(self) -> int:
        """The size of its weights, its draft model's, and its vision tower's once that is loaded.

        An MTP head shares some, which count once. With experts on disk, it is all the memory that it may hold.
        """
        if self.memory_limit and self.memory_limit.expert_cache:
            return self.memory_limit.total
        stacks = {id(each): each.nbytes for decoder in self.decoders for each in decoder.weights.stacks}
        return sum(stacks.values()) + (self.vision.nbytes if self.vision else 0)
