import io
import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ttme.exceptions import UsageError
from ttme.tasks.catalog import PAPER_TASKS
from ttme.tasks.construction_file import read_construction

FUZZ_EXAMPLES = int(os.environ.get("TTME_FUZZ_EXAMPLES", "300"))


def encode_npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.fixture(scope="module")
def parse_content(tmp_path_factory):
    directory = tmp_path_factory.mktemp("données avec espace")

    def write_and_read(suffix, content, entry=None):
        path = directory / f"best.{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_construction(path, entry)

    return write_and_read


@pytest.mark.parametrize(
    ("suffix", "content", "entry"),
    [
        ("json", "[1, 0.5, -2e-3]", None),
        ("json", '\ufeff{"h": [1, 0.5, -2e-3],\r\n "n": 3, "meta": {"by": "me"}}', None),
        ("json", '{"a": [9], "b": [1, 0.5, -2e-3]}', "b"),
        ("json", '[{"name": "a", "list": [9]}, {"name": "b", "list": [1, 0.5, -2e-3]}]', "b"),
        ("json", '{"run": {"h": [1, 0.5, -2e-3], "history": [9]}}', "run/h"),
        ("txt", "[1, 0.5, -2e-3]\n", None),
        ("txt", "# by me\n1\n\n.5  # middle\n-2E-3\n", None),
        ("txt", "  1   0.5 \N{MINUS SIGN}0.002 ", None),
        ("txt", "1\t0.5 -0.002", None),
        ("txt", "Step heights\n1\n0.5\n-0.002", None),
        ("csv", '\ufeffheight\r\n"1"\r\n"0.5"\r\n"-0.002"\r\n\r\n', None),
        ("csv", "1, 0.5, -0.002,\n,,,\n", None),
        ("csv", "h,note\n1,ok\n0.5\n-0.002,ok\n", "h"),
        ("csv", "1;0.5;-0.002", None),
        ("csv", ",0\n0,1\n1,0.5\n2,-0.002\n", None),
        ("tsv", "step\tbest height\n0\t1\n1\t0.5\n2\t-0.002\n", "best height"),
        ("npy", encode_npy([1, 0.5, -0.002]), None),
        ("NPY", encode_npy(np.array([1, 0.5, -0.002], ">f8")), None),
    ],
)
def test_each_format_parses_to_the_same_list(parse_content, suffix, content, entry):
    assert parse_content(suffix, content, entry) == [1, 0.5, -0.002]


@pytest.mark.parametrize(
    ("suffix", "content", "entry"),
    [
        ("json", '{"matrix": [[1, -1], [1, 1]]}', None),
        ("txt", "+1 -1\n+1 +1\n", None),
        ("csv", "a,b\n1,-1\n1,1\n", "all"),
        ("npy", encode_npy(np.asfortranarray(np.array([[1, -1], [1, 1]], np.int8))), None),
    ],
)
def test_each_format_parses_to_the_same_matrix(parse_content, suffix, content, entry):
    assert parse_content(suffix, content, entry) == [[1, -1], [1, 1]]


@pytest.mark.parametrize(
    ("suffix", "content", "entry", "message"),
    [
        ("json", '{"a": [1], "b": [2]}', None, "Choose one with --entry: 'a', 'b'"),
        ("json", '{"best": [1], "seed": [2]}', "bset", "Did you mean 'best'"),
        ("json", "[1]", "a", "no named entries"),
        ("json", '{"a": [1], "a": [2]}', None, "'a' is used twice"),
        ("json", '{"score": 1.5}', None, "no list of numbers"),
        ("json", "[1,\n2 3]", None, "line 2, column 3"),
        pytest.param("json", "[" * 100_000, None, "nested more than", id="deep"),
        ("txt", " \n", None, "empty"),
        ("txt", "1\n2\nthree\n", None, "line 3: 'three' is not a number"),
        ("csv", "0,5;0,25", None, "decimals with a point"),
        ("csv", "1,2\n3\n", None, "line 2: this row has 1 cells"),
        ("csv", "1,,2", None, "a cell is empty"),
        ("csv", 'h\n1\n""\n2\n', None, "line 3: a cell is empty"),
        ("csv", "i,h\n0,1\n1,\n", "h", "line 3: a cell is empty"),
        ("csv", "h\n1\n#DIV/0!\n2\n", None, "line 3: '#DIV/0!' is not a number"),
        ("npy", encode_npy(np.array(["1"])), None, "Save it as float64"),
        ("csv", "true\n1\n", None, "line 1: 'true' is not a number"),
        ("csv", "1".encode("utf-16"), None, "UTF-8"),
        ("npy", encode_npy(np.array([1, None])), None, "not an .npy file of plain numbers"),
        ("npy", encode_npy([1.0, 2.0])[:-3], None, "not an .npy file"),
        ("npy", encode_npy(np.empty((10**12, 0))), None, "more than 1,000,000"),
    ],
)
def test_parse_error_names_file_and_cause(parse_content, suffix, content, entry, message):
    with pytest.raises(UsageError, match=f"best.{suffix}.*{message}"):
        parse_content(suffix, content, entry)


def test_leading_nan_is_not_parsed_as_header(parse_content):
    with pytest.raises(ValueError, match=r"item \[0\] is nan"):
        PAPER_TASKS["ac1"].compute_exact_score(parse_content("csv", "NaN\n1\n2\n"))


KEY_STRATEGY = st.sampled_from(["a", "name", ""])
JSON_STRATEGY = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(KEY_STRATEGY, inner, max_size=3),
    max_leaves=10,
)
TOKEN_STRATEGY = st.sampled_from([*'01,;\t \n\r"#-.a[]{}:\0', "0.5", "1e999", "nan", "\ufeff"])
NPY_STRATEGY = st.sampled_from(["f8", "i1", "?", "c16", "U1", "g", "M8[s]", "f4,f4"]).map(
    lambda dtype: encode_npy(np.zeros((2, 2), dtype))
)
CORRUPT_NPY_STRATEGY = st.builds(
    lambda data, offset, noise: data[:offset] + noise + data[offset + len(noise) :],
    NPY_STRATEGY,
    st.integers(0, 140),
    st.binary(max_size=3) | TOKEN_STRATEGY.map(str.encode),
)
TEXT_STRATEGY = st.binary() | JSON_STRATEGY.map(json.dumps) | st.lists(TOKEN_STRATEGY, max_size=30).map("".join)
FILE_STRATEGY = st.tuples(st.sampled_from(["json", "csv"]), TEXT_STRATEGY) | st.tuples(
    st.just("npy"), CORRUPT_NPY_STRATEGY
)


@pytest.mark.filterwarnings("ignore")  # NumPy warns about corrupt headers
@settings(derandomize=True, deadline=None, database=None, max_examples=FUZZ_EXAMPLES)
@given(FILE_STRATEGY, st.none() | KEY_STRATEGY)
def test_fuzzed_file_is_scored_or_rejected_with_reason(parse_content, suffix_and_content, entry):
    suffix, content = suffix_and_content
    try:
        construction = parse_content(suffix, content, entry)
    except UsageError as error:
        assert f"best.{suffix}" in str(error)
        return
    for task in PAPER_TASKS.values():
        try:
            assert 0 <= task.compute_exact_score(construction) < float("inf")
        except ValueError as error:
            assert str(error).startswith(("the ", "item ", "row "))


NOTEBOOK = """{"cells": [{"cell_type": "markdown", "source": "x = [1]"},
{"cell_type": "code", "source": ["%time\\n", "h = [0.5, 0.5]"]}]}"""


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.py", "import os\nos.remove(__file__)\nheights = [0.5, 0.5]\nn = 2", [0.5, 0.5]),
        ("a.py", "h: list = np.array((np.float64(0.5), -1), dtype=float)", [0.5, -1]),
        ("a.txt", "# found in 2025\nheights = [0.5,\n  0.5]", [0.5, 0.5]),
        ("a.ipynb", NOTEBOOK, [0.5, 0.5]),
        ("a.json", '[{"data": [0.5, 0.5]}]', [0.5, 0.5]),
        ("a.txt", "Order 2\r\n++\r\n+-\r\n", [[1, 1], [1, -1]]),
        ("a.csv", "+,+\n+,\N{MINUS SIGN}", [[1, 1], [1, -1]]),
        ("a.json", '["++", "+-"]', [[1, 1], [1, -1]]),
    ],
)
def test_published_formats_parse_without_execution(tmp_path, name, text, expected):
    (tmp_path / name).write_bytes(text.encode())
    assert read_construction(tmp_path / name) == expected and (tmp_path / name).exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.py", "h = [0.5] * 2", "no list of numbers"),
        ("a.py", "h = [1]\nh = [2]", "'h', 'h #2'"),
        ("a.py", "h = [", "not Python"),
        ("a.ipynb", "{}", "not a notebook"),
        ("a.json", '"see the paper"', "no list of numbers"),
    ],
)
def test_unparsable_source_raises_usage_error(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UsageError, match=message):
        read_construction(tmp_path / name)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("h = h[:-1] + h[::-1]", [1, 2, 3, 2, 1]),
        ("h = np.array(h)\nh = np.concatenate((h[:-1], h[::-1]))", [1, 2, 3, 2, 1]),
        ("g = np.array(h)\nprint(max(h))\ndef normalize(h):\n    h = h / sum(h)", [1, 2, 3]),
        ("h = np.array(h)\nh = h + h[::-1]", "line 3: the value of h is computed"),
        ("h = [x / 6 for x in h]", "line 2: the value of h is computed"),
        ("h += [4]", "is computed"),
        ("h[0] = 9", "is computed"),
        ("h.extend(reversed(h))", "is computed"),
        ("for _ in range(2):\n    h = h + h", "is computed"),
        ("h = h + h\n" * 99, "is computed"),
        ("whole = h[:-1] + h[::-1]", "it contains 2 entries"),
    ],
)
def test_modified_list_is_evaluated_or_rejected(tmp_path, code, expected):
    (path := tmp_path / "heights.py").write_text(f"h = [1, 2, 3]\n{code}")
    if isinstance(expected, str):
        with pytest.raises(UsageError, match=expected):
            read_construction(path)
    else:
        assert read_construction(path) == expected
