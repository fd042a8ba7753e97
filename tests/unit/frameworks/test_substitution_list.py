"""The list of substitutions that `ttme audit` prints."""

from importlib.metadata import version
from itertools import groupby
from pathlib import Path

import pytest

from ttme import frameworks
from ttme.frameworks.substitution import list_substitutions


@pytest.mark.parametrize("framework", ["tttdiscover", "thetaevolve"])
def test_list_covers_replacements_limits_and_library_versions(framework):
    substitutions = list_substitutions(framework)
    source = "".join(path.read_text() for path in (Path(frameworks.__file__).parent / framework).glob("*.py"))
    assert source.count(" replace_attribute(") == sum(len(item.replaced_names) for item in substitutions)
    assert [effect for effect, _ in groupby(item.effect for item in substitutions)] == ["score", "prompt", "speed"]
    explanations = {item.name: item.explanation for item in substitutions}
    assert len(explanations) == len(substitutions)
    assert "16,384 MiB" in explanations["Limits"] and "is 2 on" in explanations["CPU count"]
    numpy_version = "2.2.6" if framework == "tttdiscover" else version("numpy")
    assert f"numpy {numpy_version}" in explanations["Library versions"]
