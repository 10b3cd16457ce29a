"""Late-interaction search, as in ColBERT, over a resident corpus. A query is one small request.

A document's score is the sum, over the query tokens, of the maximum dot product with any of its tokens.

python examples/search.py [URL]
"""

import sys

import numpy as np

import tilewire
from tilewire import Pipeline, Ref

DOCUMENTS_PER_REQUEST = 1000


def index_documents(client, documents):
    """Store the documents, each [tokens, dim], concatenated. Uploading in chunks allows a corpus of any size."""
    offsets = np.cumsum([0, *map(len, documents)])
    client.put_tensor("offsets", offsets)
    client.put_zeros("corpus", [offsets[-1], documents[0].shape[1]], documents[0].dtype)
    for start in range(0, len(documents), DOCUMENTS_PER_REQUEST):
        chunk = np.concatenate(documents[start : start + DOCUMENTS_PER_REQUEST])
        client.copy(chunk, out=Ref("corpus")[offsets[start] : offsets[start] + len(chunk)])


def search_documents(client, query, top_k):
    """Return the scores and indices of the `top_k` highest-scoring documents. `query` is [tokens, dim]."""
    pipeline = Pipeline()
    similarities = pipeline.matmul(Ref("corpus"), query.T)
    max_similarities = pipeline.reduce(similarities, "max", dims=0, segments=Ref("offsets"))
    scores = pipeline.reduce(max_similarities, "sum", dims=1, out_dtype="float32")
    pipeline.reduce(scores, "topk", dims=0, k=top_k)
    return client.pipeline(pipeline)


def make_sample_data(document_count=2500):
    """Return documents of random unit vectors as embeddings, and a query: 8 tokens of document 1234 plus noise."""
    rng = np.random.default_rng(0)
    documents = [rng.standard_normal((length, 64), np.float32) for length in rng.integers(8, 60, document_count)]
    documents = [tokens / np.linalg.norm(tokens, axis=1, keepdims=True) for tokens in documents]
    return documents, documents[1234][:8] + rng.standard_normal((8, 64), np.float32) / 8


def main(*url):
    documents, query = make_sample_data()
    with tilewire.Client(*url, space="search") as client:
        index_documents(client, documents)
        for score, document_index in zip(*search_documents(client, query, 5), strict=True):
            print(f"document {document_index}: {score:.3f}")
        client.delete_tensor("corpus")
        client.delete_tensor("offsets")


if __name__ == "__main__":
    main(*sys.argv[1:])
