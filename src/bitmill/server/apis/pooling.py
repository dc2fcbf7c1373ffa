"""OpenAI's `/v1/embeddings`, and `/v1/rerank` as Jina and Cohere have it."""

import base64
import sys
import uuid
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from bitmill.engine.loaded_encoder import LoadedEncoder
from bitmill.engine.pooling import PoolingRequest
from bitmill.quant.floats import Floats
from bitmill.server import limits
from bitmill.server.apis.handler import ApiHandler
from bitmill.server.claim import Claim
from bitmill.server.errors import Json
from bitmill.server.validation import Unsupported, refuse


class _PoolingFields(Struct, kw_only=True):
    model: str | None = None
    truncate: bool = False
    truncate_prompt_tokens: Unsupported = None
    truncation_direction: Literal["right", "Right"] = "right"


class _EmbeddingsRequest(_PoolingFields, kw_only=True):
    input: str | Annotated[list[str | int | list[Any]], Meta(min_length=1, max_length=limits.TEXTS)]
    prompt_name: str | None = None
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] = "float"


class _Document(Struct):
    text: str


class _RerankRequest(_PoolingFields, kw_only=True):
    query: str
    documents: Annotated[list[str | _Document], Meta(min_length=1, max_length=limits.TEXTS)]
    top_n: Annotated[int, Meta(ge=1)] | None = None
    return_documents: bool = False
    rank_fields: list[Literal["text"]] | None = None
    max_tokens_per_doc: Unsupported = None
    max_chunks_per_doc: Literal[1] = 1


class PoolingHandler(ApiHandler):
    model: LoadedEncoder
    request: PoolingRequest

    @property
    def nbytes(self) -> int:
        """The size of its texts, and of its results as Python's floats and as JSON."""
        request = self.request
        return sum(map(sys.getsizeof, request.texts)) + 56 * len(request.texts) * len(request.takes_max)

    def _usage(self) -> Json:
        return {"prompt_tokens": self.request.tokens, "total_tokens": self.request.tokens}


class Embeddings(PoolingHandler):
    request_type = _EmbeddingsRequest

    def __init__(self, fields: Json, claim: Claim, api_key: str) -> None:
        given = self.validate(fields)
        self._name, self.model = claim.encoder(given.model, ranks=False)
        texts = [given.input] if isinstance(given.input, str) else given.input
        if not all(isinstance(text, str) for text in texts):
            # Clients that send ids have made them with OpenAI's vocabulary.
            refuse("input", "must be text, not token ids. In LangChain, set check_embedding_ctx_length=False.")
        self._width = given.dimensions or self.model.width
        if self._width > self.model.width:
            refuse("dimensions", f"must be from 1 to {self.model.width}.")
        self._is_base64 = given.encoding_format == "base64"
        self.request = self.model.embedding_request(texts, given.prompt_name, given.truncate)

    def whole(self) -> Json:
        results = self.request.result()
        vectors = results[:, : self._width]
        if self.request.normalizes and self._width < results.shape[1]:
            vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
        encoded = [_in_base64(vector) if self._is_base64 else vector.tolist() for vector in vectors]
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(encoded)]
        return {"object": "list", "model": self._name, "data": data, "usage": self._usage()}


class Rerank(PoolingHandler):
    request_type = _RerankRequest

    def __init__(self, fields: Json, claim: Claim, api_key: str) -> None:
        given = self.validate(fields)
        self._name, self.model = claim.encoder(given.model, ranks=True)
        texts = [each if isinstance(each, str) else each.text for each in given.documents]
        self._best = given.top_n
        self._returns_documents = given.return_documents
        self.request = self.model.ranking_request(given.query, texts, given.truncate)

    def whole(self) -> Json:
        results = self.request.result()[:, 0]
        ranked = [
            {"index": index, "relevance_score": float(results[index])}
            | ({"document": {"text": self.request.texts[index]}} if self._returns_documents else {})
            for index in np.argsort(-results, kind="stable")[: self._best].tolist()
        ]
        for_cohere = {"id": uuid.uuid4().hex, "meta": {"tokens": {"input_tokens": self.request.tokens}}}
        return {"object": "list", "model": self._name, "results": ranked, "usage": self._usage()} | for_cohere


def _in_base64(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()
