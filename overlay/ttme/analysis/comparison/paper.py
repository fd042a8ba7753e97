"""The figures that Liu et al. (2026) report. Each is from a single run."""

from ttme.analysis.comparison.results import PaperResults
from ttme.core.framework_defaults import load_framework_defaults
from ttme.store.metadata import TaskRecord

QWEN = ("tttdiscover", "qwen/qwen3-8b")
GPT_OSS = ("tttdiscover", "openai/gpt-oss-120b")
DEEPSEEK_R1 = ("thetaevolve", "deepseek-ai/deepseek-r1-0528-qwen3-8b")

SCORES = {  # Tables 1, 2, 4 and 5
    (*QWEN, "erdos"): {"none": 0.380957, "ttt": 0.380932, "ttme": 0.380927, "ttt+ttme": 0.380944},
    (*QWEN, "ac1"): {"none": 1.505242, "ttt": 1.50525, "ttme": 1.504329},
    (*QWEN, "ac2"): {"none": 0.944771, "ttt": 0.9472, "ttme": 0.949248, "ttt+ttme": 0.944141},
    (*GPT_OSS, "erdos"): {"none": 0.380945, "ttt": 0.380876, "ttme": 0.380862}
    | {"guidelines": 0.380864, "strategies": 0.380865},
    (*GPT_OSS, "ac1"): {"none": 1.505966, "ttt": 1.50287, "ttme": 1.502745}
    | {"guidelines": 1.505981, "strategies": 1.505644},
    (*GPT_OSS, "ac2"): {"none": 0.953682, "ttt": 0.9591, "ttme": 0.960784}
    | {"guidelines": 0.956493, "strategies": 0.958506},
    (*DEEPSEEK_R1, "ac2"): {"none": 0.947375, "ttt": 0.9469, "ttme": 0.948148},
    (*DEEPSEEK_R1, "ac3"): {"none": 1.519277, "ttt": 1.4930, "ttme": 1.464224},
    (*DEEPSEEK_R1, "hadamard"): {"none": 0.571085, "ttt": 0.5764, "ttme": 0.579938},
}
COSTS = {  # Table 3: hours without evaluation, and FLOPs
    (*QWEN, "ac1"): {"ttt": (11.76, 29.47e18), "ttme": (5.36, 4.53e18)},
    (*QWEN, "ac2"): {"ttt": (12.73, 33.09e18), "ttme": (6.66, 5.69e18)},
    (*QWEN, "erdos"): {"ttt": (11.67, 26.21e18), "ttme": (4.85, 4.15e18)},
}
COMBINATION_RATES = {  # Figure 5: without and with the gain
    (*QWEN, "ac1"): {"ttt": (0.082, 0.048), "ttme": (0.102, 0.054)},
    (*QWEN, "ac2"): {"ttt": (0.186, 0.133), "ttme": (0.247, 0.171)},
}


def get_paper_results(framework: str, model: str, task: TaskRecord) -> PaperResults | None:
    """Return the paper's results for `framework`, `model` and `task`, or None. A user's task file never matches."""
    key = (framework, model.lower(), task.name)
    if task.sha256 or key not in SCORES:
        return None
    arms = {arm: {"score": score} for arm, score in SCORES[key].items()}
    for arm, (hours, flops) in COSTS.get(key, {}).items():
        arms[arm] |= {"seconds": round(hours * 3600), "flops": flops}
    for arm, (share, with_gain) in COMBINATION_RATES.get(key, {}).items():
        arms[arm] |= {"share": share, "share_with_gain": with_gain}
    return PaperResults(load_framework_defaults()[framework].paper_candidate_count, arms)
