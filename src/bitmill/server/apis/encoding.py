"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Jina and Cohere have it."""

import abc
import base64
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bitmill.engine.encoder import batches_of
from bitmill.quant.floats import Floats
from bitmill.server import limits
from bitmill.server.errors import Json
from bitmill.server.fields import Fields
from bitmill.server.shelf import Shelf


class Encoding(abc.ABC):
    texts: list[str]
    compute: Callable[[list[str]], Floats]

    @abc.abstractmethod
    def __init__(self, fields: Fields, shelf: Shelf) -> None: ...

    @abc.abstractmethod
    def whole(self, results: Floats) -> Json: ...

    def chores(self) -> Iterator[Callable[[], Floats]]:
        """Each is short, so that other requests get their turns."""
        return (partial(self.compute, self.texts[batch.start : batch.stop]) for batch in batches_of(self.texts))


class Embeddings(Encoding):
    def __init__(self, fields: Fields, shelf: Shelf) -> None:
        self._name, encoder = shelf.encoder(fields.get("model", str), ranks=False)
        given = fields.need("input", str, list)
        if isinstance(given, list) and given and isinstance(given[0], int | list):
            # Clients that send ids have made them with OpenAI's vocabulary.
            fields.refuse("input", "must be text, not token ids. In LangChain, set check_embedding_ctx_length=False.")
        self.texts = fields.strings("input", limits.TEXTS)
        if not self.texts:
            fields.refuse("input", "must hold at least one text.")
        prompt_name = fields.get("prompt_name", str)
        self.compute = partial(encoder.embed, prompt_name=prompt_name)
        self._width = fields.count("dimensions", 1, encoder._width, default=encoder._width)
        self._is_base64 = fields.choice("encoding_format", "float", "base64", default="float") == "base64"
        self._normalizes = encoder._settings.normalizes
        prompt = encoder._prompt(prompt_name)
        self._usage = _usage(sum(len(encoder._inputs.single(prompt + text).ids) for text in self.texts))
        fields.ignore(["user"])

    def whole(self, results: Floats) -> Json:
        vectors = results[:, : self._width]
        if self._normalizes and self._width < results.shape[1]:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        spelt = list(map(_in_base64, vectors)) if self._is_base64 else vectors.tolist()
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(spelt)]
        return {"object": "list", "model": self._name, "data": data, "usage": self._usage}


class Rerank(Encoding):
    def __init__(self, fields: Fields, shelf: Shelf) -> None:
        self._name, encoder = shelf.encoder(fields.get("model", str), ranks=True)
        query = fields.need("query", str)
        documents = fields.need("documents", list)
        self.texts = [each.get("text") if isinstance(each, dict) else each for each in documents]  # type: ignore[misc]
        if not 0 < len(self.texts) <= limits.TEXTS or not all(isinstance(text, str) for text in self.texts):
            fields.refuse("documents", f"must be 1 to {limits.TEXTS} strings, or objects with a text.")
        self.compute = partial(encoder.rank, query)
        self._best = fields.count("top_n", 1)
        self._returns_documents = fields.get("return_documents", bool)
        fields.lack({"rank_fields": (["text"],), "max_tokens_per_doc": (), "max_chunks_per_doc": (1,)})
        self._usage = _usage(sum(len(encoder._inputs.pair(query, text).ids) for text in self.texts))

    def whole(self, results: Floats) -> Json:
        ranked = [
            {"index": index, "relevance_score": float(results[index])}
            | ({"document": {"text": self.texts[index]}} if self._returns_documents else {})
            for index in np.argsort(-results, kind="stable")[: self._best].tolist()
        ]
        return {"object": "list", "model": self._name, "results": ranked, "usage": self._usage}


def _in_base64(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def _usage(tokens: int) -> Json:
    return {"prompt_tokens": tokens, "total_tokens": tokens}
