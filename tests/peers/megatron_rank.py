"""One of four CPU ranks of the real Megatron: `megatron_rank.py lm|core JOBS.json`.

For each job, `lm` has Megatron-LM parse the flags, load the checkpoint, give logits and save in both formats.
`core` does the like with Megatron-Core alone, from the settings that `lm` left.
"""

import contextlib
import dataclasses
import json
import os
import sys
import traceback
import types
import typing
from pathlib import Path

import torch
import torch.distributed as dist


def without_cuda():
    from megatron.core import tensor_parallel
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.moe import moe_utils

    on_any_device = torch.tensor
    torch.tensor = lambda *data, device=None, **options: on_any_device(*data, **options)
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *device: None
    torch.cuda.Stream = lambda *device, **options: None
    torch.cuda.get_device_capability = lambda *device: (8, 0)
    torch.cuda.get_device_properties = lambda *device: types.SimpleNamespace(major=8)
    torch.Tensor.cuda = lambda self, *device, **options: self
    torch.cuda.get_rng_state = torch.get_rng_state
    tracker = types.SimpleNamespace(fork=lambda *name: contextlib.nullcontext(), get_states=dict)
    tensor_parallel.get_cuda_rng_tracker = lambda: tracker
    moe_utils.te_general_gemm = None
    multi_latent_attention.TELinear = type("Absent", (), {})
    # Latent attention passes two sizes that only Transformer Engine's attention takes.
    plain = DotProductAttention.__init__

    def with_sizes(self, *arguments, k_channels=None, v_channels=None, **options):
        plain(self, *arguments, **options)
        if v_channels:
            self.hidden_size_per_partition = v_channels * self.num_attention_heads_per_partition

    DotProductAttention.__init__ = with_sizes


def build(config, options):
    """This rank's runs of layers."""
    from megatron.core import parallel_state as state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec

    virtual = config.virtual_pipeline_model_parallel_size
    state.destroy_model_parallel()
    state.initialize_model_parallel(
        config.tensor_model_parallel_size,
        config.pipeline_model_parallel_size,
        virtual,
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
    )
    return [
        GPTModel(
            config,
            get_gpt_decoder_block_spec(config, False, normalization="RMSNorm", vp_stage=run),
            pre_process=state.is_pipeline_first_stage(False, run),
            post_process=state.is_pipeline_last_stage(False, run),
            parallel_output=False,
            position_embedding_type="rope",
            vp_stage=run,
            **options,
        ).eval()
        for run in (range(virtual) if virtual else [None])
    ]


def save_logits(runs, tokens, file):
    from megatron.core import parallel_state as state

    group, tokens, passed = state.get_pipeline_model_parallel_group(), torch.tensor([tokens]), [None]
    positions = torch.arange(tokens.numel())[None]
    future = positions > positions.T
    for run in runs:
        for rank in dist.get_process_group_ranks(group):
            if rank == dist.get_rank():
                run.set_input_tensor(passed[0])
                with torch.no_grad():
                    passed = [run(tokens, positions, future[None, None])]
            dist.broadcast_object_list(passed, rank, group)
    if dist.get_rank() == 0:
        torch.save(passed[0], file)


def lm(job, out):
    from megatron.training import arguments, checkpointing, global_vars
    from megatron.training.argument_utils import core_transformer_config_from_args
    from megatron.training.vocab_utils import calculate_padded_vocab_size

    sys.argv[1:] = job["flags"]
    args = arguments.validate_args(arguments.parse_args())
    args.padded_vocab_size = calculate_padded_vocab_size(
        args.vocab_size, args.make_vocab_size_divisible_by, args.tensor_model_parallel_size
    )
    global_vars.unset_global_variables()
    global_vars.set_global_variables(args, build_tokenizer=False)
    config = core_transformer_config_from_args(args)
    options = {
        "vocab_size": args.padded_vocab_size,
        "max_sequence_length": args.max_position_embeddings,
        "share_embeddings_and_output_weights": not args.untie_embeddings_and_output_weights,
        "rotary_base": args.rotary_base,
        "rope_scaling": args.use_rope_scaling,
        "rope_scaling_factor": args.rope_scaling_factor,
        "seq_len_interpolation_factor": args.rotary_seq_len_interpolation_factor,
    }
    plain = {key: value for key, value in vars(config).items() if type(value) in (bool, int, float, str, type(None))}
    if dist.get_rank() == 0:
        (out / "settings.json").write_text(json.dumps([plain | {"moe_layer_freq": config.moe_layer_freq}, options]))
    runs = build(config, options)
    checkpointing.load_checkpoint(runs, None, None)
    save_logits(runs, job["tokens"], out / "lm.pt")
    for kind in ("torch_dist", "torch"):
        args.save, args.ckpt_format, args.use_dist_ckpt = str(out / kind), kind, kind == "torch_dist"
        checkpointing.save_checkpoint(5, runs, None, None, 0)


def core(job, out):
    from megatron.core import dist_checkpointing
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    settings, options = json.loads((out / "settings.json").read_text())
    kind = MLATransformerConfig if settings["multi_latent_attention"] else TransformerConfig
    known = {field.name: settings[field.name] for field in dataclasses.fields(kind) if field.name in settings}
    runs = build(
        kind(**known | {"activation_func": torch.nn.functional.silu, "pipeline_dtype": torch.float32}), options
    )

    def sharded():
        return {f"model{number}": run.sharded_state_dict() for number, run in enumerate(runs)}

    loaded = dist_checkpointing.load(sharded(), str(out / "ours/release"))
    for number, run in enumerate(runs):
        run.load_state_dict(loaded[f"model{number}"])
    save_logits(runs, job["tokens"], out / "core.pt")
    (out / "core").mkdir(exist_ok=True)
    dist_checkpointing.save(sharded(), str(out / "core"))


# Saving starts a process that imports this file again.
if __name__ == "__main__":
    typing.override = getattr(typing, "override", lambda method: method)
    step, jobs = {"lm": lm, "core": core}[sys.argv[1]], json.loads(Path(sys.argv[2]).read_text())
    if step is lm:
        import megatron.training  # noqa: F401
    without_cuda()
    dist.init_process_group("gloo")
    for job in jobs:
        try:
            step(job, Path(job["folder"]))
        except Exception:
            (Path(job["folder"]) / f"failure-{step.__name__}-{os.environ['RANK']}").write_text(traceback.format_exc())
        dist.barrier()
    dist.destroy_process_group()
