"""Calls the clients of text-embeddings-inference that LlamaIndex and Haystack have, with their defaults."""

from haystack import Document
from haystack.utils import Secret
from haystack_integrations.components.embedders import huggingface_api as embedders
from haystack_integrations.components.rankers.huggingface_api import HuggingFaceTEIRanker
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
from llama_index.postprocessor.tei_rerank import TextEmbeddingInference


def _token(key):
    return {"token": Secret.from_token(key)} if key else {}


def _haystack_options(url, key):
    return {"api_type": "text_embeddings_inference", "api_params": {"url": url}, **_token(key)}


def llama_index_embed(url, texts, key=None):
    return TextEmbeddingsInference("any", base_url=url, auth_token=key).get_text_embedding_batch(texts)


def llama_index_rerank(url, query, texts):
    nodes = [NodeWithScore(node=TextNode(text=text)) for text in texts]
    ranked = TextEmbeddingInference(base_url=url).postprocess_nodes(nodes, query_str=query)
    return [[each.text, each.score] for each in ranked]


def haystack_embed_texts(url, texts, key=None):
    embedder = embedders.HuggingFaceAPITextEmbedder(**_haystack_options(url, key))
    return [embedder.run(text)["embedding"] for text in texts]


def haystack_embed_documents(url, texts, key=None):
    embedder = embedders.HuggingFaceAPIDocumentEmbedder(**_haystack_options(url, key))
    return [each.embedding for each in embedder.run([Document(content=text) for text in texts])["documents"]]


def haystack_embed_sparse(url, text):
    return (
        embedders.HuggingFaceTEISparseTextEmbedder(api_base_url=url).run(text)["sparse_embedding"].to_dict()
    )


def haystack_rerank(url, query, texts):
    ranked = HuggingFaceTEIRanker(url=url).run(query, [Document(content=text) for text in texts])
    return [[each.content, each.score] for each in ranked["documents"]]
