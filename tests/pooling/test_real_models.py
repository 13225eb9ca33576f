"""Trained models, fetched by name and asked through the public clients, against their library."""

import os
import signal

import numpy as np
import openai
import pytest

from aserve import LLM
from tests.cli.processes import serving

pytestmark = pytest.mark.skipif(
    not os.environ.get("ASERVE_TEST_SLOW"), reason="downloads models; set ASERVE_TEST_SLOW=1"
)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin has about 3.7 million inhabitants.",
    "  Köln liegt am Rhein.\n",
    "東京 is written with two characters 🙂",
    "x",
    "A long walk through the museums of Berlin takes a day or two. " * 14,
]
TOO_LONG = "The river bends, and the road follows it. " * 90


def largest_difference(got, expected):
    print("largest difference", difference := np.abs(np.array(got) - expected).max())
    return difference


@pytest.mark.parametrize(
    "model", [MINILM, "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2"]
)
def test_embeddings(model):
    from langchain_openai import OpenAIEmbeddings
    from sentence_transformers import SentenceTransformer

    with serving(model, "--dtype", "float32") as server:
        expected = SentenceTransformer(model, device="cpu").encode([*TEXTS, TOO_LONG])
        address = dict(base_url=f"{server.url}/v1", api_key="-")
        embeddings = openai.OpenAI(**address).embeddings
        with pytest.raises(openai.BadRequestError, match="too long"):
            embeddings.create(model=model, input=TOO_LONG)
        cut = {"truncate_prompt_tokens": -1}
        reply = embeddings.create(model=model, input=[*TEXTS, TOO_LONG], extra_body=cut)
        assert largest_difference([each.embedding for each in reply.data], expected) < 1e-3
        langchain = OpenAIEmbeddings(model=model, check_embedding_ctx_length=False, **address)
        assert largest_difference(langchain.embed_documents(TEXTS), expected[:-1]) < 1e-3
        assert largest_difference(langchain.embed_query(TEXTS[0]), expected[0]) < 1e-3


def test_reranking():
    import cohere
    from sentence_transformers import CrossEncoder

    model, documents = "cross-encoder/ms-marco-MiniLM-L6-v2", [*TEXTS, TOO_LONG]
    with serving(model, "--dtype", "float32") as server:
        expected = CrossEncoder(model, device="cpu").predict([(QUERY, each) for each in documents])
        first = cohere.Client("-", base_url=server.url).rerank(query=QUERY, documents=TEXTS)
        second = cohere.ClientV2("-", base_url=server.url).rerank(
            model=model, query=QUERY, documents=documents, max_tokens_per_doc=4096
        )
    for reply, wanted in (first, expected[:-1]), (second, expected):
        order = np.argsort(-wanted)
        assert [each.index for each in reply.results] == order.tolist()
        scores = [each.relevance_score for each in reply.results]
        assert largest_difference(scores, wanted[order]) < 1e-3


def test_a_request_outlives_the_only_rank():
    with LLM(MINILM, dtype="float32") as llm:
        expected = llm.embed(TEXTS).result()
        request = llm.embed(TEXTS * 10)
        os.kill(llm.status()["ranks"][0]["pid"], signal.SIGKILL)
        assert largest_difference(request.result(), np.tile(expected, (10, 1))) < 1e-5
        assert llm.status()["restarts"] == 1
