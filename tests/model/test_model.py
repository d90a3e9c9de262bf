from contextlib import ExitStack
from functools import partial

import pytest
import torch

from k3.errors import UserError
from k3.model import Cache, Quantization
from k3.model.attention import Unrolled
from k3.model.initialize import initialize
from k3.records.batch import Batch, offsets

pytestmark = pytest.mark.usefixtures("kernels")
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=0)


def documents(*lengths):
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(64, (n,), generator=generator).tolist() for n in lengths]


def feed(model, cache, pieces, rows=None, tentative=False):
    batch = Batch.of(pieces)
    rows = None if rows is None else torch.tensor(rows)
    with torch.no_grad():
        hidden = model(batch, cache.extend(batch.cu_seqlens, rows, tentative=tentative)).hidden
    return hidden.split([len(piece) for piece in pieces])


def alone(model, tokens):
    return model(Batch.of([tokens])).hidden.detach()


def test_packed_batch_equals_separate_documents(tiny):
    model, docs = tiny(), documents(1, 37, 2, 18)
    expected = torch.cat([alone(model, doc) for doc in docs])
    assert_close(model(Batch.of(docs)).hidden, expected)


def test_cached_decoding_equals_the_full_forward_pass(tiny):
    model, (a, b) = tiny(), documents(60, 9)
    cache = Cache(2, model.device)
    start_a, start_b = feed(model, cache, [a[:19], b[:1]])
    rest_a = [feed(model, cache, [[token]], [0])[0] for token in a[19:]]
    (rest_b,) = feed(model, cache, [b[1:]], [1])
    assert_close(torch.cat([start_a, *rest_a]), alone(model, a))
    assert_close(torch.cat([start_b, rest_b]), alone(model, b))


def test_forks_share_a_prefix_and_then_go_their_own_ways(tiny):
    model, (prefix, a, b) = tiny(), documents(20, 5, 7)
    parent = Cache(1, model.device)
    feed(model, parent, [prefix])
    got = feed(model, parent.fork(torch.tensor([0, 0, -1])), [a, b, a])
    assert_close(got[0], alone(model, prefix + a)[20:])
    assert_close(got[1], alone(model, prefix + b)[20:])
    assert_close(got[2], alone(model, a))
    assert_close(feed(model, parent, [b])[0], got[1])


def test_only_committed_tokens_are_remembered(tiny):
    model, (a, b, guess, after) = tiny(), documents(6, 3, 5, 4)
    cache = Cache(2, model.device)
    feed(model, cache, [a, b])
    feed(model, cache, [guess, guess], tentative=True)
    cache.commit(torch.tensor([1, 4]))
    got = feed(model, cache, [after, after])
    assert_close(got[0], alone(model, a + guess[:1] + after)[-4:])
    assert_close(got[1], alone(model, b + guess[:4] + after)[-4:])


def test_the_unrolled_draft_equals_drafting_with_a_cache(tiny):
    mtp = tiny().mtp
    torch.manual_seed(0)
    features, embeddings, origin = torch.randn(9, 32), torch.randn(3, 9, 32), 5
    unrolled, cache = Unrolled(), Cache(1, features.device)
    everywhere, one = features, features[: origin + 1]
    with torch.no_grad():
        for step, embedding in enumerate(embeddings):
            expected, everywhere, _ = mtp.predict(everywhere, embedding, offsets([9]), unrolled)
            inputs = embedding[origin if step else 0 : origin + 1]
            cu = offsets([len(inputs)])
            got, one, _ = mtp.predict(one[-len(inputs) :], inputs, cu, cache.extend(cu))
            assert_close(got[-1], expected[origin])


def test_a_new_draft_starts_as_the_mtp_layer(tiny):
    model = tiny()
    taps = model(Batch.of(documents(8))).taps
    before = model.mtp.features(taps)
    model.mtp.add_fusion()
    assert torch.equal(model.mtp.features(taps), before)


def test_a_weight_depends_on_the_seed_and_its_name_alone(tiny):
    small, large, name = tiny(layers=2), tiny(layers=5), "layers.0.self_attn.q_proj.weight"
    assert torch.equal(small.get_parameter(name), large.get_parameter(name))
    initialize(large, 1)
    assert not torch.equal(small.get_parameter(name), large.get_parameter(name))


def test_a_picture_for_a_text_model_is_refused(tiny):
    with pytest.raises(UserError, match="no vision tower"):
        tiny().logits(torch.tensor([[85]]), torch.zeros(4, 3, 14, 14), torch.tensor([[1, 2, 2]]))


def test_held_weights_give_the_same_bits_and_are_forgotten_afterwards(tiny):
    model, tokens = tiny(), torch.arange(14).view(2, 7)
    model.quantize(Quantization(weights=True, activations=True))
    for _ in range(2):
        with torch.no_grad():
            expected = model.logits(tokens)
        with model.frozen():
            assert all(torch.equal(model.logits(tokens), expected) for _ in range(2))
        model.load_state_dict(tiny(seed=1).state_dict())


def test_a_hold_that_ends_late_leaves_gradients_on(tiny):
    """As when an engine with open requests is collected in the middle of training."""
    with ExitStack() as late, torch.no_grad():
        late.enter_context(tiny().held())
    assert torch.is_grad_enabled()
