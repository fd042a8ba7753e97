import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.unit.methods.fakes import make_strategies
from ttme.methods.ttme import replies
from ttme.methods.types import UnusableReplyError

STRATEGIES = make_strategies(3)
STRATEGY_IDS = [strategy.id for strategy in STRATEGIES]
FIRST = "When it stalls -> The step is too big -> Halve it"
SECOND = "When it is slow -> Loops cost time -> Use x**2 and arrays"
FUZZ_FRAGMENTS = (
    *("<guidelines>", "</guidelines>", "Guideline 1:", " -> ", "→", "\n", "===", "<trigger>", "**", "```", "Memo:"),
    *('{"method_ids": [', '{"assignments": [', '{"note": 1', ', "family": ', ', "label": ', '"s1"', '"\\ud800ab"'),
    *("]", "}", "[", "{", ",", "null", "1e999", "9" * 5000, "Mechanism", "Ways applied", "Note 2: "),
)


def format_block(*lines):
    return "\n".join(["<guidelines>", *lines, "</guidelines>"])


@pytest.mark.parametrize(
    "prefix",
    [
        "Guideline 1: ",
        "1. Guideline 1: ",
        "### Guideline 1: ",
        "Guideline <1>: ",
        "1. ",
        "- ",
        "- **Guideline 1:** ",
        "",
    ],
)
@pytest.mark.parametrize("arrow", ["->", "=>", "→", r"$\to$", r"$\rightarrow$", "-->", "\n->", "->\n"])
@pytest.mark.parametrize("wrapper", ["<guidelines>\n{}\n</guidelines>\nGood luck!", "<guidelines>{}", "Here:\n\n{}"])
def test_guidelines_parse_with_any_prefix_arrow_and_wrapper(prefix, arrow, wrapper):
    lines = [prefix + text.replace("->", arrow) for text in (FIRST, SECOND)]
    assert replies.parse_guidelines(wrapper.format("\n".join(lines))) == [FIRST, SECOND]


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        (
            format_block(f"Guideline 1: {FIRST}", f"- {SECOND}", "3) a -> b -> c", "d -> e -> f"),
            [FIRST, SECOND, "a -> b -> c", "d -> e -> f"],
        ),
        (format_block("Guideline 1: When it stalls -> The step", "is too big -> Halve", "it"), [FIRST]),
        (format_block("1: <trigger> When it stalls <mechanism> The step is too big <action> Halve it"), [FIRST]),
        (
            format_block(
                "<trigger>When it stalls</trigger> -> <mechanism>The step is too big</mechanism> -> "
                "<action>Halve it</action>"
            ),
            [FIRST],
        ),
        (format_block("Guideline 1: <When it stalls> -> <The step is too big> -> <Halve it>"), [FIRST]),
        (
            "**Guideline 1: Steps**\n- **Trigger:** When it stalls\n"
            "- **Mechanism**: The step is too big\n- **Action:** Halve it",
            [FIRST],
        ),
        (f"So:\r\n<guidelines>\r\n{FIRST}\r\nGuideline 2: no arrows\r\n</guidelines>", [FIRST]),
        (format_block(FIRST) + "\n" + format_block(SECOND), [FIRST, SECOND]),
        (f"{FIRST}\n\nI hope that this helps.", [FIRST]),
        (format_block("0.5 is too big -> b -> c"), ["0.5 is too big -> b -> c"]),
        (
            format_block("When a, do b -> because c -> ...", "When d, do e.", "because f"),
            ["When a -> because c -> do b", "When d -> because f -> do e"],
        ),
        (format_block(), []),
        (format_block("None."), []),
    ],
)
def test_guideline_format_variants_are_normalized(answer, expected):
    assert replies.parse_guidelines(answer) == expected


@pytest.mark.parametrize(
    "answer",
    [
        "",
        "The programs look fine.",
        format_block("Guideline 1: <trigger> -> <mechanism> -> <action>"),
        format_block("Guideline <n>: <trigger> -> <mechanism> -> <action>"),
        format_block("Guideline 1: trigger -> mechanism -> action"),
        format_block("Guideline 1: Trigger: When <situation> -> Mechanism: <reason> -> Action: <what to do>"),
    ],
)
def test_reply_without_guidelines_or_with_placeholders_is_rejected(answer):
    with pytest.raises(UnusableReplyError, match="no guideline"):
        replies.parse_guidelines(answer)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('{"method_ids": ["s9", "s2"]}', ["s2"]),
        ('{"method_ids": ["s1", "s1", "s3", "s2"]}', ["s1", "s3", "s2"]),
        ('I pick {this}:\n```json\n{\n "method_ids": ["s3"]\n}\n```\nDone {"a": 1}.', ["s3"]),
        ('{"method_ids": []}', []),
        ('{"method_ids": ["s1: family 1"]}', ["s1"]),
        ('{"method_ids": ["`s1`"]}', ["s1"]),
        ('{"method_ids": [1]}', ["s1"]),
        ('{"method_ids": "s1"}', ["s1"]),
        ('{"method_ids": "s2, s1"}', ["s2", "s1"]),
        ('{"method_ids": ["Family 2"]}', ["s2"]),
        ("{'method_ids': ['S2',],}", ["s2"]),
        ("{method_ids: [s3]}", ["s3"]),
        ('"s1: its label"', ["s1"]),
        ("`s1`", ["s1"]),
        ("1", ["s1"]),
        ('["s2", "s1"]', ["s2", "s1"]),
        ("I would take s2, since it is new.", ["s2"]),
    ],
)
def test_selection_resolves_to_known_strategy_ids(answer, expected):
    assert replies.parse_selection(answer, STRATEGIES) == expected


@pytest.mark.parametrize("answer", ["", '{"method_ids": ["11242"]}', '{"method_ids": [null]}', "Not s1, and maybe s2."])
def test_selection_error_lists_the_valid_ids(answer):
    with pytest.raises(UnusableReplyError, match="s1, s2, s3"):
        replies.parse_selection(answer, STRATEGIES)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('{"note": 1, "family": "Gradient descent"}', {0: "Gradient descent"}),
        ('{"assignments": [{"note": 1, "family": "s2"}, {"note": "2", "label": "New"}]}', {0: STRATEGIES[1]}),
        ('[{"note": "Note 2", "family": "s9", "label": "Restarts"}]', {1: "Restarts"}),
        ('{"note": 1, "family": "s1"}\n{"note": 2, "family": "Family 3"}', {0: STRATEGIES[0], 1: STRATEGIES[2]}),
        ('{"assignments": [{"note": 1, "family": "new", "label": "Restarts"},]}', {0: "Restarts"}),
        ('{"families": [{"label": "Restarts", "notes": [1, 2]}]}', {0: "Restarts", 1: "Restarts"}),
        ('{"assignments": {"1": "s1", "2": "random_restarts"}}', {0: STRATEGIES[0], 1: "random restarts"}),
        ("Note 1: s3\n**Note 2** -> Restarts", {0: STRATEGIES[2], 1: "Restarts"}),
    ],
)
def test_grouping_maps_notes_to_strategies_or_labels(answer, expected):
    assert replies.parse_grouping(answer, 2, STRATEGIES) == expected


@pytest.mark.parametrize(
    "target", ['"family": "s7"', '"label": "<new label>"', '"label": "..."', '"label": "Family 9"']
)
def test_placeholder_label_is_rejected(target):
    with pytest.raises(UnusableReplyError, match="placed no note"):
        replies.parse_grouping(f'{{"note": 1, {target}}}', 2, STRATEGIES)


def test_notes_split_on_the_separator_line():
    assert replies.parse_notes("a === b\n===\nc\n === \n\n===\nd\n===\ne") == ["a === b", "c", "d"]


@pytest.mark.parametrize(
    "entry",
    [
        "**Mechanism:** begin\nanew.\n2. Ways applied: x",
        "CORE MECHANISM\nbegin anew.\n\nOBSERVED EXECUTION MODES\n- x",
        "# Restarts\n\n### 1. Mechanism\nbegin anew.\n\n### 2. Ways Applied\nx",
        "Mechanism: begin anew. Ways applied: x. Suits: y",
    ],
)
def test_summary_consists_of_label_and_mechanism(entry):
    assert replies.build_summary("Restarts", entry, 400) == "Restarts: begin anew."


def test_direction_drops_preamble_and_code_and_ends_at_a_sentence():
    assert replies.parse_direction("**Direction:** Cool slowly.\n```python\nx = 1\n```", 700) == "Cool slowly."
    assert replies.parse_direction("Cool it slowly. Then stop at the end.", 25) == "Cool it slowly."
    with pytest.raises(UnusableReplyError, match="only code"):
        replies.parse_direction("```python\nx = 1\n```", 700)


@given(st.lists(st.sampled_from(STRATEGY_IDS), unique=True), st.text("ab {}\n`"), st.text("ab {}\n`"))
def test_selection_is_extracted_from_surrounding_text(ids, before, after):
    assert replies.parse_selection(before + json.dumps({"method_ids": ids}) + after, STRATEGIES) == ids


def parse_or_empty(parse, *arguments):
    try:
        return parse(*arguments)
    except UnusableReplyError:
        return {}


@settings(max_examples=int(os.environ.get("TTME_FUZZ_EXAMPLES", 300)))
@given(st.lists(st.sampled_from(FUZZ_FRAGMENTS) | st.text(max_size=8), max_size=30).map("".join))
def test_parsers_return_storable_values_for_arbitrary_text(text):
    assert all(guideline.count(" -> ") >= 2 for guideline in parse_or_empty(replies.parse_guidelines, text))
    assert all(note.strip() for note in parse_or_empty(replies.parse_notes, text))
    assert set(parse_or_empty(replies.parse_selection, text, STRATEGIES)) <= set(STRATEGY_IDS)
    assert len(replies.build_summary("label", text, 400)) <= 400
    assert len(parse_or_empty(replies.parse_direction, text, 50)) <= 50
    for index, target in parse_or_empty(replies.parse_grouping, text, 2, STRATEGIES).items():
        assert index in (0, 1) and (target in STRATEGIES or target.encode())


@pytest.mark.parametrize("label", ["Sign flips on the {-1,1} matrix", "Close the } early", 'Use "{}" sets'])
def test_label_may_contain_braces(label):
    answer = json.dumps({"assignments": [{"note": 1, "label": label}, {"note": 2, "label": "Other {idea"}]})
    assert replies.parse_grouping(answer, 2, []) == {0: label, 1: "Other {idea"}
