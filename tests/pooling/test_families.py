"""Each family's packed inputs give what transformers gives for one input at a time."""

import pytest
import torch
from transformers import PreTrainedTokenizerFast

from aserve.core.pooling_files import DECODERS, ENCODERS
from aserve.llm.pooling import EmbedParams, RerankParams
from aserve.pooling.executor import BACKBONES
from tests.pooling.checkpoints import FAMILIES, TEXTS, InProcess, amend, write_model, write_modules

DEVICES = [
    pytest.param("cpu", "float32", 1e-4, id="cpu"),
    pytest.param("cuda", "float32", 1e-3, id="cuda", marks=pytest.mark.gpu),
    pytest.param("cuda", "float16", 5e-2, id="cuda-float16", marks=pytest.mark.gpu),
]


def alone(model, folder, *texts):
    encoded = PreTrainedTokenizerFast.from_pretrained(folder)(*texts, return_tensors="pt")
    with torch.no_grad():
        return model(**encoded)


def test_the_frontend_and_the_ranks_list_the_same_families():
    assert {*ENCODERS, *DECODERS} == BACKBONES.keys() == FAMILIES.keys()


@pytest.mark.parametrize(("device", "dtype", "bound"), DEVICES)
@pytest.mark.parametrize("family", FAMILIES)
def test_embeddings(tmp_path, family, device, dtype, bound):
    model = write_model(tmp_path, family)
    write_modules(tmp_path, {"pooling_mode": ["mean", "lasttoken"]})
    served = InProcess(tmp_path, device, dtype=dtype)
    job = served.run(served.preparer.embed(TEXTS, EmbedParams(), "input"))
    assert len(job.packs) == 1
    for text, vector in zip(TEXTS, job.vectors(), strict=True):
        states = alone(model, tmp_path, text).last_hidden_state[0]
        expected = torch.cat([states.mean(0), states[-1]])
        assert list(vector) == pytest.approx(expected.tolist(), abs=bound)


@pytest.mark.parametrize(("device", "dtype", "bound"), DEVICES)
@pytest.mark.parametrize("family", ENCODERS)
def test_cross_encoders(tmp_path, family, device, dtype, bound):
    extra = dict(classifier_pooling="mean", norm_bias=True) if family == "modernbert" else {}
    model = write_model(tmp_path, family, "ForSequenceClassification", **extra)
    served = InProcess(tmp_path, device, dtype=dtype)
    scores = served.run(served.preparer.rerank("a query", TEXTS, RerankParams())).scores()
    logits = [alone(model, tmp_path, "a query", text).logits for text in TEXTS]
    assert scores == pytest.approx([each.sigmoid().item() for each in logits], abs=bound)


def test_modernbert_in_its_published_spelling(tmp_path):
    thetas = {"full_attention": 500.0, "sliding_attention": 20.0}
    ropes = {kind: {"rope_type": "default", "rope_theta": theta} for kind, theta in thetas.items()}
    model = write_model(tmp_path, "modernbert", "ForMaskedLM", rope_parameters=ropes)
    older = dict(global_rope_theta=500.0, local_rope_theta=20.0, global_attn_every_n_layers=2)
    amend(tmp_path / "config.json", rope_parameters=None, layer_types=None, **older)
    served = InProcess(tmp_path)
    (vector,) = served.run(served.preparer.embed(TEXTS[-1], EmbedParams(), "input")).vectors()
    expected = alone(model.model, tmp_path, TEXTS[-1]).last_hidden_state[0].mean(0)
    assert list(vector) == pytest.approx(expected.tolist(), abs=1e-4)
    assert "no modules.json" in served.runner.warnings[0]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mpnet", "qwen3"])
def test_a_graph_is_not_disturbed_by_what_earlier_steps_left_in_its_padding(tmp_path, family):
    write_model(tmp_path, family)
    write_modules(tmp_path, {"pooling_mode": ["mean"]})
    graphs, eager = (
        InProcess(tmp_path, "cuda", dtype="float32", enforce_eager=each) for each in (False, True)
    )
    assert (graphs.runner.path["steps"], eager.runner.path["steps"]) == ("in graphs", "eagerly")
    for texts in TEXTS * 3, TEXTS[::-1], TEXTS[:1], ["a"] * 200, TEXTS[1:], TEXTS * 3:
        got, wanted = (
            torch.tensor([*s.run(s.preparer.embed(texts, EmbedParams(), "input")).vectors()])
            for s in (graphs, eager)
        )
        assert (got - wanted).abs().max() < 1e-4
