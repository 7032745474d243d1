"""One rank of the real vLLM, on the CPU. Run by vLLM's own Python: `vllm_rank.py CASES.json RANK WORLD`.

For each case, vLLM loads the Hugging Face folder and saves its own rank files. It then loads ours, and with
`logits` runs them. vLLM's wheel has no CPU kernels, so attention is torch's, and FP8 kernels are never chosen.
"""

# ruff: noqa: E402
import json
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
}

import torch

for kernel in ("gelu_new", "silu_and_mul", "gelu_tanh_and_mul"):
    setattr(torch.ops._C, kernel, None)

from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.quantization import fp8
from vllm.model_executor.model_loader import ShardedStateLoader, get_model_loader, sharded_state_loader, utils
from vllm.model_executor.models import registry
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.torch_utils import set_default_torch_dtype


def attend(self, query, key, value, *args, **options):
    query, key, value = (x.reshape(len(x), -1, self.head_size).transpose(0, 1) for x in (query, key, value))
    out = torch.nn.functional.scaled_dot_product_attention(
        query[None], key[None], value[None], is_causal=True, scale=self.impl.scale, enable_gqa=True
    )
    return out[0].transpose(0, 1).flatten(1)


Attention.forward = attend
fp8.init_fp8_linear_kernel = fp8.expose_input_quant_key = mock.MagicMock()
fp8.select_fp8_moe_backend = mock.MagicMock(return_value=(mock.MagicMock(), mock.MagicMock()))
# vLLM inspects each model class in a new process, to keep CUDA out of this one. That would take most of the run.
registry._run_in_subprocess = lambda inspect: inspect()
PARSER = EngineArgs.add_cli_args(FlexibleArgumentParser())


def configure(folder, flags):
    arguments = EngineArgs.from_cli_args(PARSER.parse_args(["--model", folder, *flags]))
    arguments.distributed_executor_backend, arguments.max_model_len = "mp", 64
    arguments.skip_tokenizer_init = arguments.enforce_eager = True
    arguments.compilation_config.custom_ops = ["none"]
    with mock.patch("vllm.triton_utils.HAS_TRITON", True):
        return arguments.create_engine_config()


def build(config):
    loader = get_model_loader(config.load_config)
    with set_default_torch_dtype(config.model_config.dtype):
        if hasattr(loader, "create_model"):
            model = loader.create_model(config, config.model_config)
        else:
            model = utils.initialize_model(config)
        loader.load_weights(model, config.model_config)
    return model


def run(case, rank, world, rendezvous):
    config = configure(case["hf"], [*case["flags"], "--load-format", "auto"])
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(world, rank, rendezvous, rank, "gloo")
        sizes = config.parallel_config
        distributed.initialize_model_parallel(sizes.tensor_parallel_size, sizes.pipeline_parallel_size)
        ShardedStateLoader.save_model(build(config), case["theirs"])
    config = configure(case["ours"], case["flags"])
    with set_current_vllm_config(config), mock.patch.object(sharded_state_loader, "logger") as logger:
        model = build(config)
        assert not logger.warning.called, logger.warning.call_args_list
        if case["tokens"]:
            tokens = torch.tensor(case["tokens"])
            utils.process_weights_after_loading(model, config.model_config, torch.device("cpu"))
            with torch.no_grad(), set_forward_context(None, config, num_tokens=len(tokens)):
                logits = model.compute_logits(model(tokens, torch.arange(len(tokens)), None))
            if rank == 0:
                torch.save(logits, Path(case["theirs"]) / "logits.pt")


def main(cases, rank, world):
    for case in json.loads(cases.read_text()):
        try:
            run(case, rank, world, f"file://{cases}.rendezvous")
            outcome = ""
        except Exception:
            outcome = traceback.format_exc()
        (Path(case["theirs"]) / f"outcome-{rank}.txt").write_text(outcome)
        distributed.destroy_model_parallel()
        # vLLM expects one model to a process, and remembers the sizes of each class that it has traced.
        if fuser := sys.modules.get("vllm.model_executor.models.transformers.fuser"):
            for function in filter(lambda item: hasattr(item, "cache_clear"), vars(fuser).values()):
                function.cache_clear()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
