"""The sentence-transformers files are followed as that library follows them, or refused by name."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

from aserve.core.errors import RequestError, StartupError
from aserve.core.options import Options
from aserve.core.pooling import check_pooling_options
from aserve.core.pooling_files import read_pooling_model
from aserve.llm.pooling import EmbedParams, RerankParams
from tests.pooling.checkpoints import TEXTS, InProcess, amend, write_model, write_modules

EVERY_MODE = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
DENSE = "Dense", {"in_features": 32, "out_features": 12, "activation_function": "torch.nn.Tanh"}
NORMALIZE = "Normalize", {}
PROMPTED = dict(prompts={"query": "Ask: "}, default_prompt_name="query")
CUT = dict(truncate_prompt_tokens=-1)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folder = tmp_path_factory.mktemp("originals")
    write_model(folder / "embedder", "bert")
    write_modules(folder / "embedder", {}, DENSE, NORMALIZE, length=40)
    write_model(folder / "reranker", "bert", "ForSequenceClassification")
    return folder


@pytest.fixture
def embedder(originals, tmp_path):
    return shutil.copytree(originals / "embedder", tmp_path / "embedder")


@pytest.fixture
def reranker(originals, tmp_path):
    return shutil.copytree(originals / "reranker", tmp_path / "reranker")


@pytest.mark.parametrize(
    ("pooling", "later", "settings"),
    [
        ({"pooling_mode_max_tokens": True, "pooling_mode_cls_token": True}, [NORMALIZE], {}),
        ({"pooling_mode": EVERY_MODE}, [], PROMPTED),
        ({"pooling_mode": EVERY_MODE, "include_prompt": False}, [], PROMPTED),
        ({"pooling_mode": "mean"}, [DENSE, NORMALIZE], {"truncate_dim": 8}),
    ],
)
def test_embeddings_equal_the_librarys(embedder, pooling, later, settings):
    from sentence_transformers import SentenceTransformer

    write_modules(embedder, pooling, *later, length=40, **settings)
    amend(embedder / "sentence_bert_config.json", do_lower_case=True)
    expected = SentenceTransformer(str(embedder), device="cpu").encode(TEXTS)
    SentenceTransformer(str(embedder), device="cpu").save(str(saved := embedder / "saved"))
    for folder in embedder, saved:  # the second is in the library's newest spelling
        served = InProcess(folder)
        job = served.run(served.preparer.embed(TEXTS, EmbedParams(**CUT), "input"))
        np.testing.assert_allclose([*job.vectors()], expected, atol=1e-4)


@pytest.mark.parametrize("activation", [None, "torch.nn.modules.linear.Identity"])
def test_scores_equal_the_librarys(reranker, activation):
    from sentence_transformers import CrossEncoder

    amend(reranker / "config.json", sbert_ce_default_activation_function=activation)
    model = CrossEncoder(str(reranker), device="cpu")
    expected = model.predict([("Who sat?", text) for text in TEXTS])
    model.save(str(saved := reranker / "saved"))
    for folder in reranker, saved:
        served = InProcess(folder)
        scores = served.run(served.preparer.rerank("Who sat?", TEXTS, RerankParams())).scores()
        np.testing.assert_allclose(scores, expected, atol=1e-4)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_pair_is_cut_as_the_tokenizer_would_cut_it(reranker, side):
    preparer, letters = InProcess(reranker).preparer, "abcdefghijklmnopqrstuvwxyz"
    tokenizer = Tokenizer.from_file(str(reranker / "tokenizer.json"))
    for limit in 14, 15:
        tokenizer.enable_truncation(limit, direction=side)
        params = RerankParams(truncate_prompt_tokens=limit, truncation_side=side)
        for query in (letters[:n] for n in range(1, 13)):
            for document in (letters[-n:] for n in range(1, 13)):
                (pack,) = preparer.rerank(query, [document], params).packs
                expected = tokenizer.encode(query, document)
                assert pack.job.prompt == expected.ids
                assert pack.spans[0].first_type == expected.type_ids.count(0)


def test_max_tokens_per_doc_cuts_each_document(reranker):
    preparer = InProcess(reranker).preparer
    with pytest.raises(RequestError, match=r"query with documents\[1\] is too long"):
        preparer.rerank("abc", ["a", "b" * 300], RerankParams())
    for most, length in (10, 16), (4096, 202):
        (pack,) = preparer.rerank(
            "abc", ["a", "b" * 300], RerankParams(max_tokens_per_doc=most)
        ).packs
        assert [span.length for span in pack.spans] == [7, length]


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"model_type": "t5"}, "architecture t5 is not supported"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config"),
        ("config.json", {"position_embedding_type": "alibi"}, "position_embedding_type alibi"),
        ("config.json", {"hidden_act": "mish"}, "activation mish"),
        ("config.json", {"num_hidden_layers": 3}, "lacks the tensor encoder.layer.2"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode median"),
        ("2_Dense/config.json", {"activation_function": "own.Tanh"}, "activation own.Tanh"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("3_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("config_sentence_transformers.json", {"default_prompt_name": "x"}, "default_prompt_name"),
    ],
)
def test_a_setting_that_is_not_followed_is_refused(embedder, file, changes, message):
    amend(embedder / file, **changes)
    with pytest.raises(StartupError, match=message):
        InProcess(embedder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"type": "sentence_transformers.models.LSTM"}, "LSTM"), ({"path": "../x"}, "leaves")],
)
def test_a_module_that_is_not_followed_is_refused(embedder, changes, message):
    modules = json.loads((embedder / "modules.json").read_text())
    modules[2] |= changes
    (embedder / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(StartupError, match=message):
        read_pooling_model(embedder)


def test_a_classifier_of_several_labels_is_refused(reranker):
    amend(reranker / "config.json", id2label={"0": "no", "1": "yes"})
    with pytest.raises(StartupError, match="2 labels"):
        read_pooling_model(reranker)


@pytest.mark.parametrize(
    "option",
    [
        {"tp": 2},
        {"pp": 2},
        {"speculative": "ngram"},
        {"quantization": "fp8"},
        {"kv_cache_tokens": 64},
        {"compile": True},
        {"max_model_len": 203},
        {"max_num_batched_tokens": 39},
    ],
)
def test_an_option_that_cannot_apply_is_refused(embedder, option):
    with pytest.raises(StartupError, match="{}={}".format(*option, *option.values())):
        check_pooling_options(read_pooling_model(embedder).pooling, Options(**option))
        InProcess(embedder, **option)


def test_max_model_len_may_exceed_max_seq_length(embedder):
    assert InProcess(embedder).preparer.window == 40
    assert InProcess(embedder, max_model_len=202).preparer.window == 202
