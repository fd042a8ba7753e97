import pytest

from ttme.analysis.prompted_guidelines import match_guidelines
from ttme.methods.ttme.guidelines import shorten_guideline

GUIDELINES = [
    f"When {'the loop is slow ' * 5}-> {'time runs out ' * 12}-> Halve {'the step size ' * 4}now",
    f"When {'the loop is slow ' * 5}-> memory runs out -> Free {'the old arrays ' * 12}first",
    f"When {'a sentence has no arrow ' * 14}it is cut at its end",
]


@pytest.mark.parametrize("max_chars", [100, 160, 240, 1000])
def test_guideline_is_found_as_the_prompt_has_it(max_chars):
    expected = {text: shorten_guideline(text, max_chars) for text in GUIDELINES}
    for order in (GUIDELINES, GUIDELINES[::-1]):
        prompt = "def solve() -> list:\n" + "\n".join(f"- {expected[text]}" for text in order) + "<|im_end|>\n"
        assert match_guidelines(GUIDELINES, prompt) == expected


def test_guideline_with_the_same_trigger_is_not_mistaken_for_a_withheld_one():
    shown = shorten_guideline(GUIDELINES[0], 240)
    assert match_guidelines(GUIDELINES, f"When\n- {shown}\n") == {GUIDELINES[0]: shown}
