"""Writes synthetic run directories with a real run's schema and size. All texts and scores are random."""

import json
import random
from collections import defaultdict

from ttme.core.arms import get_arm
from ttme.core.memory import Effect, Estimate, Memory
from ttme.methods.ttme.guidelines import shorten_guideline
from ttme.store import BEST_CONSTRUCTION_FILE, BEST_PROGRAM_FILE, HoldoutRecord, Store

QWEN3_8B = {
    "model_type": "qwen3",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
}
# Keywords for `write_run`: 33,280 candidates, programs of 14 kB, about 1,500 notes and the longest construction.
PAPER_SIZE = {"steps": 65, "parents": 32, "candidates": 16, "line_count": 250, "bin_count": 65_536, "family_count": 40}
TASKS = {  # (maximize, seed score, asymptotic score)
    "ac1": (False, 1.6, 1.505),
    "ac2": (True, 0.9, 0.947),
    "ac3": (False, 3.15, 1.49),
    "erdos": (False, 0.3825, 0.38093),
    "hadamard": (True, 0.14, 0.57),
}
ERRORS = ["Timed out after 1,100 s", "ValueError: shapes do not match", "The reply holds no program"]
WORDS = (
    "gradient peak step anneal refine sample project smooth weights restart active bound solver window "
    "momentum polish coarse budget residual support"
)
START_TIME = 1_800_000_000.0
CHAT_START = {
    "clean": True,
    "serving": "chat",
    "server": {"model": "served", "version": "1"},
    "uncontrolled": ["top-p"],
}
EXAMPLE_EFFECTS = (
    Effect("guideline", "Check the shape", None, 30, 10, 0.9, Estimate(0.8, 0.2, 1.4), Estimate(0.3, -0.1, 0.7)),
    Effect("strategy", "Restarts", "s1", 12, 20, 0, Estimate(-0.5, -1, 0), Estimate(-0.9, -1.5, -0.3)),
    Effect("direction", "", None, 0, 8, 0.5, Estimate(0, -1, 1), Estimate(0, -1, 1)),
)


def write_run(
    run_directory,
    *,
    arm="ttme",
    seed=0,
    task="ac1",
    framework="tttdiscover",
    model="Qwen/Qwen3-8B",
    config=QWEN3_8B,
    steps=6,
    completed_steps=None,
    parents=2,
    candidates=8,
    effect=0.0,
    valid_fraction=0.6,
    line_count=20,
    bin_count=200,
    family_count=4,
    text_suffix="",
    holdout=None,
    effects=(),
    settings=None,
    metadata=None,
):
    """Write a run and return `run_directory`.

    `effect` multiplies the run's gain over the seed's score by 1 + effect. If `completed_steps` < `steps`, the next
    step has half of its candidates. `text_suffix` is appended to all model output. `settings` and `metadata` override
    the top-level keys of the defaults. `holdout` maps a search score to its held-out score, or to None for a failure.
    `effects` are stored with the last finished step.
    """
    maximize, seed_score, score_limit = TASKS.get(task, (True, 1.0, 2.0))
    rng = random.Random(f"{arm} {seed} {task}")
    score_limit += (score_limit - seed_score) * (rng.gauss(0, 0.005) + effect)
    settings = {
        "framework": framework,
        "task": task,
        "arm": arm,
        "model": model,
        "revision": None,
        "seed": seed,
        "steps": steps,
        "parents": parents,
        "candidates": candidates,
        "budget": 1000,
        "temperature": 1.0,
        "context": 32768,
        "reply_tokens": None,
        "prompts": None,
        "memory_from": None,
        "memory": {
            "interval": 2,
            "directions": 1,
            "direct_share": 0.5,
            "cases_per_step": 12,
            "expiry_steps": 20,
        },
    } | (settings or {})
    start_record = {
        "time": START_TIME,
        "versions": {"ttme": "0.1.0"},
        "hardware": {"cpu": "Made-up CPU", "cores": 64, "gpus": ["H100"]},
        "serving": "endpoint",
        "sandbox": "bubblewrap",
        "clean": True,
    }
    run_directory.mkdir(parents=True)
    store = Store.create_store(
        run_directory,
        {
            "settings": settings,
            "task": {"name": task, "maximize": maximize, "sha256": None if task in TASKS else "0" * 64},
            "seed_score": seed_score,
            "prompts": {"distill": "d" * 64, "select": "5" * 64},
            "model": {"id": model, "revision": "b968826d", "config": config},
            "upstream": {"framework": framework, "commit": "6c40e82d", "is_pin": True, "clean": True},
            "starts": [start_record],
        }
        | (metadata or {}),
    )
    search = _SyntheticSearch(
        store, rng, settings, (seed_score, score_limit), valid_fraction, line_count, family_count, text_suffix
    )
    if completed_steps is None:
        completed_steps = steps
    with store.begin_transaction():
        for step in range(completed_steps):
            search.finish_step(step, search.generate_candidates(step, candidates))
        if completed_steps < steps:
            search.generate_candidates(completed_steps, candidates // 2)
        search.save_best_candidate(_make_construction(rng, task, bin_count))
        store.memories.put_memory(completed_steps - 1, Memory(effects=effects), Memory())
        if holdout:
            _write_holdouts(store, holdout)
    store.close()
    return run_directory


def _write_holdouts(store, compute_holdout_score):
    seed = {"id": "seed-0", "score": store.metadata.seed_score, "code": None, "construction": None}
    store.metadata.put_documents(holdout="digest", seed=seed)
    for best in map(store.steps.get_best_after, range(-1, store.steps.finished_count)):
        score = compute_holdout_score(best.score)
        store.holdouts.put_holdout(best.id, HoldoutRecord(score, "IndexError" if score is None else ""))


def _make_construction(rng, task, bin_count):
    if task == "hadamard":
        return [[rng.choice((-1, 1)) for _ in range(29)] for _ in range(29)]
    return [rng.random() * (0.3 + 0.7 * abs(2 * i / bin_count - 1) ** 3) for i in range(bin_count)]


class _SyntheticSearch:
    def __init__(self, store, rng, settings, scores, valid_fraction, line_count, family_count, text_suffix):
        self.store, self.rng, self.settings, self.text_suffix = store, rng, settings, text_suffix
        self.valid_fraction, self.family_count, self.arm = valid_fraction, family_count, settings["arm"]
        seed_score, self.score_limit = scores
        self.words = WORDS.split()
        self.code_lines = [
            "    {}_{} = np.{}({}[{} < {:.4f}], '{}')".format(*rng.sample(self.words, 5), rng.random(), n)
            for n in range(line_count * 20)
        ]
        self.archive = [{"id": "seed-0", "score": seed_score, "lines": rng.sample(self.code_lines, line_count)}]
        self.best, self.current_time, self.call_count = None, START_TIME, 0
        self.cases, self.guidelines, self.notes = [], [], defaultdict(list)

    def generate_text(self, word_count):
        return " ".join(self.rng.choices(self.words, k=word_count)).capitalize() + "." + self.text_suffix

    def get_score_gap(self, program):
        return abs(program["score"] - self.score_limit)

    def record_call(self, step, operation, reply_tokens, candidate=None, prompt=None, reply=None, cached_tokens=0):
        self.call_count += 1
        ended = self.current_time + reply_tokens / 120
        self.store.db.put_row(
            "calls",
            key=str(self.call_count),
            step=step,
            operation=operation,
            candidate=candidate,
            prompt=prompt or self.store.blobs.put_text(self.generate_text(40)),
            reply=reply or self.store.blobs.put_text(self.generate_text(20)),
            prompt_tokens=3000,
            cached_tokens=cached_tokens,
            reply_tokens=reply_tokens,
            finish="stop",
            started=self.current_time,
            ended=ended,
        )
        if operation != "generate":
            self.current_time = ended

    def generate_candidates(self, step, candidate_count):
        rng, store, group_size, children = self.rng, self.store, self.settings["candidates"], []
        for slot in range(self.settings["parents"]):
            parent = rng.choice(self.archive)
            code = store.blobs.put_text("\n".join(parent["lines"]))
            store.db.put_row("parents", step=step, slot=slot, id=parent["id"], score=parent["score"], code=code)
            strategy = rng.choice(list(self.notes)) if self.notes else None
            if get_arm(self.arm).has_strategies:
                for operation in ("select", "adapt") if strategy else ("propose",):
                    self.record_call(step, operation, 1100)
            direction = store.blobs.put_text(self.generate_text(70))
            guideline_lines = [f"- {shorten_guideline(guideline['text'], 240)}" for guideline in self.guidelines]
            prompt = store.blobs.put_text("\n".join(parent["lines"] + guideline_lines))
            for index in range(candidate_count):
                is_guided = get_arm(self.arm).has_strategies and index >= group_size / 2
                guided_columns = {"branch": "guided", "strategy": strategy, "direction": direction}
                position_columns = {"step": step, "position": slot * group_size + index, "parent_slot": slot}
                child = self.create_child(
                    parent, position_columns | (guided_columns if is_guided else {"branch": "direct"})
                )
                reply_tokens = int(rng.lognormvariate(8.7, 0.45))
                self.record_call(
                    step, "generate", reply_tokens, child["id"], prompt, child["code"], 2992 if index else 0
                )
                children.append(child)
        return [child for child in children if child["score"] is not None]

    def create_child(self, parent, row):
        rng, lines = self.rng, list(parent["lines"])
        for _ in range(4):
            start, size = rng.randrange(len(lines)), len(lines) // 16 + 1
            lines[start : start + size] = rng.choices(self.code_lines, k=len(lines[start : start + size]))
        lines[0] = f"def solve(previous):  # {row['step']}-{row['position']} {self.text_suffix}"
        ratio = rng.lognormvariate(0.2, 0.4 if self.settings["steps"] < 20 else 0.13)
        score = (
            self.score_limit + (parent["score"] - self.score_limit) * ratio
            if rng.random() < self.valid_fraction
            else None
        )
        row |= {
            "id": f"{row['step']}-{row['position']}",
            "parent": parent["id"],
            "score": score,
            "parent_score": parent["score"],
            "improved": score is not None and ratio < 1,
            "error": rng.choice(ERRORS) + self.text_suffix if score is None else None,
            "seconds": rng.uniform(1, 1000),
            "code": self.store.blobs.put_text("\n".join(lines)),
        }
        self.store.db.put_row("candidates", **row)
        return row | {"lines": lines}

    def finish_step(self, step, children):
        self.current_time += 1200
        self.archive = sorted(self.archive + children, key=self.get_score_gap)[: self.settings["parents"]]
        self.best = min(children + ([self.best] if self.best else []), key=self.get_score_gap, default=None)
        self.cases += sorted((child for child in children if child["improved"]), key=self.get_score_gap)[:12]
        if get_arm(self.arm).has_training:
            lengths = json.dumps([9600] * self.settings["parents"] * self.settings["candidates"])
            times = {"started": self.current_time, "ended": self.current_time + 400}
            self.store.db.put_row("training", step=step, lengths=lengths, lora=1, reference_passes=1, **times)
            self.current_time += 400
        if step % 2 and get_arm(self.arm).has_guidelines:
            self.update_guidelines(step)
        if step % 2 and get_arm(self.arm).has_strategies:
            self.update_strategies(step)
        best = {"best": self.best["id"], "best_score": self.best["score"]} if self.best else {}
        self.store.db.put_row(
            "steps", step=step, archive_size=len(self.archive), archive_digest="", seconds=1500, **best
        )

    def update_guidelines(self, step):
        self.record_call(step, "distill", 1500)
        for guideline in self.rng.sample(self.guidelines, min(1, len(self.guidelines))):
            guideline.update(count=guideline["count"] + 1, affirmed=step)
        for _ in range(2):
            text = " -> ".join(self.generate_text(9) for _ in range(3))
            self.guidelines.append({"text": text, "count": 1, "created": step, "affirmed": step})
        unexpired = (guideline for guideline in self.guidelines if step - guideline["affirmed"] <= 20)
        self.guidelines = sorted(unexpired, key=lambda guideline: (-guideline["count"], -guideline["affirmed"]))[:24]
        self.store.db.put_row("guideline_updates", step=step, guidelines=json.dumps(self.guidelines))

    def update_strategies(self, step):
        changed_ids = set()
        for case in self.cases:
            self.record_call(step, "extract", 1500)
            for index in range(self.rng.randint(1, 3)):
                strategy_id = f"s{min(self.rng.randint(1, self.family_count), len(self.notes) + 1)}"
                self.notes[strategy_id].append(f"{case['id']}.{index}")
                self.store.db.put_row(
                    "notes", id=self.notes[strategy_id][-1], candidate=case["id"], text=self.generate_text(150)
                )
                changed_ids.add(strategy_id)
        self.record_call(step, "group", 3000)
        for strategy_id in sorted(changed_ids):
            self.record_call(step, "consolidate", 2000)
            entry = "\n\n".join(self.generate_text(100) for _ in range(4))
            texts = {"label": self.generate_text(3), "summary": self.generate_text(45), "entry": entry}
            self.store.db.put_row(
                "strategies", id=strategy_id, step=step, notes=json.dumps(self.notes[strategy_id]), **texts
            )
        self.store.db.put_row("strategy_updates", step=step, waiting="[]")
        self.cases = []

    def save_best_candidate(self, construction):
        if self.best:
            blob = self.store.blobs.put_data(construction)
            self.store.db.execute_sql("UPDATE candidates SET construction = ? WHERE id = ?", blob, self.best["id"])
            (self.store.directory / BEST_PROGRAM_FILE).write_text("\n".join(self.best["lines"]))
            (self.store.directory / BEST_CONSTRUCTION_FILE).write_text(json.dumps(construction))
