"""The encoder's graphs and its budget, and attention both ways."""

import json
import random
from functools import partial

import pytest
import torch
from msgspec.structs import replace

from aserve.comm.tensor_group import TensorGroup
from aserve.core.capacity import Capacity
from aserve.core.errors import StartupError
from aserve.core.images import EncoderSpec, Encoding, Image, ImageSpan
from aserve.core.messages import Submit
from aserve.core.sampling import Sampling
from aserve.core.steps import StepResult
from aserve.kernels.batch import Lookahead
from aserve.kernels.suite import torch_kernels, triton_kernels
from aserve.layers.checkpoint import Checkpoint
from aserve.layers.loader import Loader
from aserve.runner.graphs import Graphs
from aserve.runner.image_encoder import ImageEncoder
from aserve.sched.images import PATCHES_PER_STEP_TOKEN
from aserve.sched.scheduler import Scheduler
from aserve.vision.loading import _sources, build_tower, define_model, tower_tensors
from aserve.vision.preprocessor import Preprocessor
from tests.checkpoints import SMALL
from tests.kernels.cases import DEVICE, HALF, assert_near, normal, scattered_batch
from tests.models.published import expand, gemma_4_31b, medgemma_27b, qwen3_5_4b
from tests.vision.checkpoints import picture


class Closures(dict):
    """In the place of CUDA graphs: each is called again on the tensors that it was given."""

    capture = dict.__setitem__

    def replay(self, key):
        self[key]()


def load_tower(folder, support, dtype=torch.float32):
    checkpoint, kernels = Checkpoint(folder, torch.device(DEVICE), dtype), torch_kernels()
    loader = Loader(checkpoint, kernels, TensorGroup(kernels), None, False)
    return build_tower(folder, folder, support, loader)


@pytest.mark.parametrize(
    ("family", "unknown", "why"),
    [
        ("paligemma", {}, "positions of their own"),
        ("paligemma", dict(rotary_axes=(0,)), "attention is not causal"),
        ("qwen3_vl", dict(added_layers=0), "also takes visual_pos_masks"),
        ("llava", dict(token_id=5), "other embeddings|do not match"),
    ],
)
def test_a_model_that_does_more_than_is_known_of_it_is_refused(seeing, family, unknown, why):
    support = Preprocessor(seeing(family), {}, "float32").describe()
    with pytest.raises(StartupError, match=f"{family} is not supported: .*({why})"):
        load_tower(seeing(family), replace(support, **unknown))


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("family", ["nemotron_h_omni", "qwen3_5", "gemma3", "gemma4", "idefics3"])
@torch.no_grad()
def test_padded_graphs_give_what_eager_layers_do(seeing, family, dtype):
    folder = seeing(family)
    preprocessor = Preprocessor(folder, {}, "float32")
    graphs, replayed = Graphs() if DEVICE == "cuda" else Closures(), []
    replay, graphs.replay = graphs.replay, lambda key: (replayed.append(key), replay(key))
    with torch.cuda.stream(torch.cuda.Stream() if DEVICE == "cuda" else None):
        tower = load_tower(folder, preprocessor.describe(), dtype)
        eager, graphed = ImageEncoder(tower, None), ImageEncoder(tower, graphs)
        graphed.run_dummy_image()
        graphed.capture(lambda *_: None)
        for size in (70, 45), (20, 20), (37, 90):
            _, image = preprocessor(picture(1, *size), "digest")
            assert not graphed.run([Encoding(0, 1, image)])
            got = graphed.run([Encoding(1, 3, None)]).pop("digest").float()
            wanted = eager.run([Encoding(0, 3, image)])["digest"].float()
            assert len(got) == image.tokens
            assert (got - wanted).norm() <= (
                1e-5 if dtype == torch.float32 else 0.05
            ) * wanted.norm()
    assert len(replayed) == 9


@pytest.mark.parametrize("family", ["nemotron_h_omni", "qwen3_5", "gemma3", "gemma4", "idefics3"])
@torch.no_grad()
def test_a_tower_never_waits_for_its_device(seeing, family):
    """A tensor on the meta device has no values, so whatever reads one on the host raises."""
    preprocessor = Preprocessor(seeing(family), {}, "float32")
    tower = load_tower(seeing(family), preprocessor.describe())
    tower.device = torch.device("meta")
    tensors = (own for each in tower.model.modules() for own in (each._parameters, each._buffers))
    for own in vars(tower), *tensors:
        own |= {name: each.to("meta") for name, each in own.items() if torch.is_tensor(each)}
    _, image = preprocessor(picture(1), "digest")
    embeddings = ImageEncoder(tower, None).run([Encoding(0, 3, image)])["digest"]
    assert embeddings.is_meta and len(embeddings) == image.tokens


@pytest.mark.parametrize(("size", "window"), [(128, None), (256, 100)])
def test_the_kernel_attends_both_ways_within_spans(size, window):
    batch, slots = scattered_batch([70], [(100, 190), (0, 9)], 128, 1, 8, window)
    ahead = torch.zeros(200, dtype=torch.int32, device=DEVICE)
    for start, end in (1, 20), (40, 185), (194, 200):  # the second crosses a tile and a page
        ahead[start:end] = torch.arange(end - start - 1, -1, -1)
    cache = torch.full((slots, 2, 1, size), torch.nan, dtype=HALF, device=DEVICE)
    for piece in batch.pieces:
        cache[piece.slots] = normal(len(piece.slots), 2, 1, size, dtype=HALF)
    queries, arguments = normal(200, 2, size, dtype=HALF), (cache, size**-0.5, window, batch)
    causal = torch_kernels().attend(queries.float(), *arguments)
    batch.lookahead = Lookahead(ahead, windowed_only=False)
    wanted = torch_kernels().attend(queries.float(), *arguments)
    assert torch.equal((wanted - causal).flatten(1).norm(dim=1) > 1e-4, ahead > 0)
    assert_near(triton_kernels().attend(queries, *arguments), wanted)


@pytest.mark.parametrize(
    ("published", "vision"),
    [
        (qwen3_5_4b, dict(depth=24)),
        (medgemma_27b, dict(num_hidden_layers=27, vision_use_head=False)),
        (gemma_4_31b, dict(num_hidden_layers=27, standardize=True)),
    ],
)
def test_a_published_checkpoint_has_just_the_towers_tensors(tmp_path, published, vision):
    described = published()
    config = dict(model_type=described.config["model_type"], vision_config=vision)
    (tmp_path / "config.json").write_text(json.dumps(config | dict(text_config=SMALL)))
    model = define_model(tmp_path, torch.bfloat16)
    stored = [name for each in described.unread for name in expand(each) if "mtp." not in name]
    found = [name for names in _sources(model, stored).values() for name in names]
    assert sorted(found) == sorted(tower_tensors(model))


def random_request(rng, id, sizes):
    tokens, spans = [], []
    for _ in range(rng.randrange(4)):
        tokens += [1] * rng.randrange(3)
        digest = rng.choice([*sizes])
        spans.append(ImageSpan(digest, len(tokens), len(tokens) + sizes[digest], 0))
        tokens += [9] * sizes[digest]
    tokens += [1] * rng.randrange(1, 9)
    image = partial(Image, columns=0, inputs={})
    images = {each.digest: image(digest=each.digest, tokens=sizes[each.digest]) for each in spans}
    sampling = Sampling(max_tokens=rng.randrange(1, 20))
    return Submit(id, tokens, len(tokens), sampling, images=images, image_spans=spans)


@pytest.mark.parametrize("seed", range(60))
def test_random_loads_keep_to_the_budget_and_read_only_their_own_images(seed):
    rng, two_way, stages = random.Random(seed), seed % 2 == 1, 1 + seed % 3
    spec = EncoderSpec(6, 8, 4, None, two_way, cache_tokens=20)
    windows = (None, 5) if seed % 4 < 2 else (None,)
    capacity = Capacity(
        rows=4, step_tokens=12, max_model_len=80, pages=22 * len(windows), page_size=4,
        windows=windows, encoder=spec,
    )  # fmt: skip
    scheduler, sizes = Scheduler(capacity, stages), dict(a=1, b=5, c=5, d=12, e=12)
    requests = [random_request(rng, id, sizes) for id in range(30)]
    kept, rows, pages, slots, flying, done, current = set(), {}, {}, {}, [], set(), None
    unsent = requests[::-1]
    for _ in range(5000):
        if unsent and rng.random() < 0.3:
            scheduler.submit(unsent.pop())
        if rng.random() < 0.02:
            done.add(id := rng.randrange(len(requests) - len(unsent) or 1))
            scheduler.abort(id)
        while plan := scheduler.plan():
            flying.append(plan)
            rows |= {each.row: each.image_spans for each in plan.admissions}
            pages |= {(row, n): page for row, group, n, page in plan.page_writes if not group}
            cost = 0
            for each in plan.encodings:
                assert each.image or current[1] == each.first_layer
                current = each.image or current[0], each.end_layer
                cost += (each.end_layer - each.first_layer) * spec.layer_cost(current[0].tokens)
                kept |= {current[0].digest} if each.end_layer == 6 else set()
            assert cost <= PATCHES_PER_STEP_TOKEN * 12 * 6 and sum(plan.counts) <= 12
            pieces = [*zip(plan.rows, plan.starts, plan.counts, strict=True)]
            for writing in True, False:
                for row, start, count in pieces:
                    for place in range(start if writing else 0, start + count):
                        span = next((s for s in rows[row] if s.start <= place < s.end), None)
                        slot, content = (pages[row, place // 4], place % 4), span and span.digest
                        if writing:
                            slots[slot] = content
                            assert not span or (content in kept and plan.size.kind == "prefill")
                            assert not (span and two_way and span.end > start + count)
                        assert slots[slot] == content
            kept -= {*plan.evicted_images}
            assert sum(sizes[digest] for digest in kept) <= 20
        if flying:
            plan = flying.pop(0)
            count = len(plan.sampled)
            result = StepResult(number=plan.number, tokens=[1] * count, logprobs=[0.0] * count)
            done |= {*scheduler.retire(result).finished}
        elif not unsent:
            break
    assert scheduler.idle and len(done) == len(requests)
    assert scheduler.counters().free_pages == capacity.pages
