"""Installed as sitecustomize: fakes the two modules through which slime's train.py uses Megatron and SGLang."""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path
from types import ModuleType


def parse_args():
    from ttme.frameworks.thetaevolve.arguments import build_frozen_namespace

    values = {}
    for argument in sys.argv[1:]:
        if argument.startswith("--"):
            values[name := argument[2:].replace("-", "_")] = True
        else:
            values[name] = int(argument) if argument.isdigit() else argument
    checkpoint = Path(values["save"])
    disabled = "offload_rollout offload_train check_weight_update_equal eval_interval use_critic use_distributed_post"
    disabled += " mask_offpolicy_in_partial_rollout"
    overrides = {
        "sglang_router_ip": "127.0.0.1",
        "sglang_router_port": os.environ["FAKE_SLIME_PORT"],
        "use_wandb": False,
    }
    overrides |= {
        "start_rollout_id": int(checkpoint.read_text()) + 1 if checkpoint.exists() else 0,
        "rollout_num_gpus": 8,
    }
    return Namespace(
        **vars(build_frozen_namespace({})) | dict.fromkeys(disabled.split()) | values | overrides, use_tensorboard=False
    )


class RolloutManager:
    def __init__(self, args):
        from slime.utils.http_utils import init_http_client
        from slime.utils.misc import load_function

        init_http_client(args)
        self.args, self.source = args, load_function(args.data_source_path)(args)

    def generate(self, step):
        from slime.rollout.sglang_rollout import generate_rollout

        samples = [sample for group in generate_rollout(self.args, step, self.source).samples for sample in group]
        is_aligned = all(
            len(sample.rollout_log_probs) == sample.response_length < len(sample.tokens) for sample in samples
        )
        return {"rewards": [sample.get_reward_value(self.args) for sample in samples], "is_aligned": is_aligned}

    def load(self, step):
        self.source.load(step)

    def save(self, step):
        self.source.save(step)

    def dispose(self):
        pass


class Trainer:
    def __init__(self, args):
        self.args = args

    def async_train(self, step, batch):
        with Path(os.environ["FAKE_SLIME_LOG"]).open("a") as log:
            print(json.dumps({"event": "train", "step": step, **batch}), file=log)
        return []

    def save_model(self, step, force_sync):
        Path(self.args.save).write_text(str(step))

    def update_weights(self):
        pass

    clear_memory = update_weights


def create_rollout_manager(args, group):
    import ray

    return ray.remote(RolloutManager).remote(args), None


def create_training_models(args, groups, manager):
    import ray

    ray.get(manager.load.remote(args.start_rollout_id - 1))
    return Trainer(args), None


for module, members in {
    "slime.utils.arguments": {"parse_args": parse_args},
    "slime.ray.placement_group": {
        "create_placement_groups": lambda args: {"rollout": None},
        "create_rollout_manager": create_rollout_manager,
        "create_training_models": create_training_models,
    },
}.items():
    vars(sys.modules.setdefault(module, ModuleType(module))).update(members)
