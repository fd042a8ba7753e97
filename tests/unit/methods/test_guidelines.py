from hypothesis import given
from hypothesis import strategies as st

from ttme.core.memory import Guideline
from ttme.methods.settings import MemorySettings
from ttme.methods.ttme.guidelines import compute_similarity, maintain_guidelines, shorten_guideline

DEFAULT_SETTINGS = MemorySettings()


def test_similarity_of_one_half_reaffirms_the_stored_guideline():
    stored = [Guideline("a b c", 2, 1, 1)]
    assert maintain_guidelines(stored, ["A B d"], 5, DEFAULT_SETTINGS) == (Guideline("a b c", 3, 1, 5),)
    assert maintain_guidelines(stored, ["a d e"], 5, DEFAULT_SETTINGS) == (stored[0], Guideline("a d e", 1, 5, 5))


def test_most_similar_guideline_is_reaffirmed():
    stored = [Guideline("a b c x", 1, 1, 1), Guideline("a b c d e", 1, 1, 1)]
    assert maintain_guidelines(stored, ["a b c d"], 3, DEFAULT_SETTINGS)[0] == Guideline("a b c d e", 2, 1, 3)


def test_guideline_expires_after_more_than_twenty_steps():
    stored = [Guideline("a", 9, 1, 1)]
    assert maintain_guidelines(stored, [], 21, DEFAULT_SETTINGS) == tuple(stored)
    assert maintain_guidelines(stored, [], 22, DEFAULT_SETTINGS) == ()


@given(
    st.lists(st.lists(st.lists(st.sampled_from("abcdefghij"), min_size=1, max_size=3).map(" ".join), max_size=3)),
    st.integers(1, 5),
    st.integers(0, 8),
)
def test_capacity_expiry_and_order_hold_after_every_update(updates, capacity, expiry_steps):
    settings, memory = MemorySettings(guidelines_kept=capacity, expiry_steps=expiry_steps), ()
    for index, proposals in enumerate(updates):
        step = 2 * index + 1
        unbounded_settings = settings.model_copy(update={"guidelines_kept": 1000})
        unbounded = maintain_guidelines(memory, proposals, step, unbounded_settings)
        memory = maintain_guidelines(memory, proposals, step, settings)
        assert memory == unbounded[:capacity]
        assert all(step - guideline.affirmed <= expiry_steps for guideline in unbounded)
        sort_keys = [(guideline.count, guideline.affirmed) for guideline in unbounded]
        assert sort_keys == sorted(sort_keys, reverse=True)
        affirmed_texts = [guideline.text for guideline in unbounded if guideline.affirmed == step]
        assert all(any(compute_similarity(proposal, text) >= 0.5 for text in affirmed_texts) for proposal in proposals)


def test_shortening_truncates_the_mechanism_before_the_action():
    text = shorten_guideline(f"When {'a ' * 90} -> {'b ' * 90} -> Halve the step every 100 trials", 240)
    assert text == f"When {'a ' * 90} -> Halve the step every 100 trials"
    assert shorten_guideline("a -> b -> c", 240) == "a -> b -> c"
    assert shorten_guideline(f"{'t' * 100} -> {'m' * 200} -> {'a' * 100}", 240) == f"{'t' * 100} -> {'a' * 100}"
    assert shorten_guideline(f"t -> {'m' * 300} -> a", 240) == f"t -> {'m' * 229}… -> a"
    assert shorten_guideline(f"{'t' * 200} -> m -> {'a' * 200}", 240) == f"{'t' * 79}… -> {'a' * 155}…"
