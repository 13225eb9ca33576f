from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from aserve.core.cache_layout import PagedSpec
from aserve.core.vector_layout import lay_out_vectors

WHOLE = st.builds(
    PagedSpec,
    st.just("vectors"),
    st.tuples(st.integers(1, 600)),
    st.none(),
    st.sampled_from([1, 4, 6, 128]),
)
WINDOWED = st.builds(
    PagedSpec, st.just("vectors"), st.tuples(st.integers(1, 2000)), st.integers(1, 200), st.just(1)
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.lists(WHOLE | WINDOWED, min_size=1, max_size=12), min_size=1, max_size=3))
def test_stages_agree_on_the_groups_and_no_caches_overlap(specs):
    layouts = [lay_out_vectors(specs, stage) for stage in range(len(specs))]
    assert len({(layout.windows, layout.page_multiple) for layout in layouts}) == 1
    for caches, layout in zip(specs, layouts, strict=True):
        page, spans = 16 * layout.page_multiple, []
        for spec, (group, _), offset in zip(caches, layout.places, layout.offsets, strict=True):
            window = layout.windows[group]
            assert window >= spec.window if spec.window else window is None
            slots, rest = divmod(page, spec.tokens_per_slot)
            start, end = offset * page, offset * page + slots * spec.slot[0]
            assert not rest and end <= layout.numbers_per_slot * page
            spans.append((group, start, end))
        assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(sorted(spans)))
