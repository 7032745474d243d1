"""A base model and the experts' models, to one mixture of experts."""

from collections.abc import Sequence
from typing import NamedTuple

from reshard.errors import InputError, listed
from reshard.families.model import OPTIMIZER_STATE, Model
from reshard.families.schema import HEAD, Slot
from reshard.tensors.blends import times
from reshard.tensors.dtypes import F32, FLOATS, FP8, DType, parse_dtype
from reshard.tensors.noise import noisy
from reshard.tensors.tensor import Tensor
from reshard.transforms.cast import cast_model, main_dtype
from reshard.transforms.upcycle.architectures import Architecture, choose_architecture
from reshard.transforms.upcycle.recipe import Expert, Recipe
from reshard.transforms.upcycle.routers import prompt_routers, random_routers
from reshard.transforms.upcycle.tokens import tokenise

# A vocabulary may differ: fine-tunes often add a few tokens.
_SIZES = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "ffn": "intermediate_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
}


class Dense(NamedTuple):
    """A source model, and its name in messages. Entries with the same source share one."""

    name: str
    model: Model


def _is_mlp(slot: Slot) -> bool:
    return slot.role.startswith("mlp.")


def _model_type(dense: Dense) -> str:
    if dense.model.family is None and dense.model.config.get("quantization_config"):
        raise InputError(f"{dense.name} is quantised in a way that reshard cannot undo; name its unquantised original")
    return dense.model.need_family(f"upcycling {dense.name}").name


def _check_alike(base: Dense, expert: Dense) -> None:
    if _model_type(expert) != _model_type(base):
        raise InputError(
            f"the expert {expert.name} has the model_type {_model_type(expert)}, and base_model has "
            f"{_model_type(base)}; all must have one (--family NAME treats them alike)"
        )
    ours, theirs = base.model.sizes, expert.model.sizes
    if unlike := [
        f"{key} {theirs[a].count}, not {ours[a].count}" for a, key in _SIZES.items() if ours[a].count != theirs[a].count
    ]:
        raise InputError(f"the shapes of the expert {expert.name} differ from base_model's: {'; '.join(unlike)}")
    if ours["vocab"] != theirs["vocab"]:
        base.model.findings.note(
            f"{expert.name} has {theirs['vocab'].count} tokens; the mixture has the base's {ours['vocab'].count}"
        )
    activation = expert.model.settings.get("hidden_act")
    if activation != base.model.settings.get("hidden_act"):
        raise InputError(f"the expert {expert.name} has the hidden_act {activation}, which base_model does not")


def _output_dtype(recipe: Recipe, base: Model) -> DType | None:
    for name in (recipe.dtype, base.settings.get("dtype"), base.settings.get("torch_dtype")):
        if name and (name == recipe.dtype or name in [dtype.torch_name for dtype in FLOATS if dtype.itemsize < 8]):
            return parse_dtype(name)
    return None


def _dequantised(dense: Dense, dtype: DType | None) -> Dense:
    if not dense.model.needs_dtype and not any(tensor.dtype in FP8 for tensor in dense.model.every_tensor()):
        return dense
    if dtype is None:
        raise InputError(f"{dense.name} is quantised; set dtype in the config, to dequantise it")
    return dense._replace(model=cast_model(dense.model, dtype))


def _expert_tensors(dense: Dense, entry: Expert, number: int | None, seed: int) -> dict[Slot, Tensor]:
    """A routed expert's matrices, or with no number the shared one's. Each step rounds to the source's dtype."""
    tensors = {}
    for slot, tensor in dense.model.tensors.items():
        if _is_mlp(slot):
            role = slot.role.replace("mlp", "shared" if number is None else "expert")
            name = (
                f"{slot.role} of {'the shared expert' if number is None else f'expert {number}'} in layer {slot.layer}"
            )
            tensor = noisy(name, tensor, entry.noise_scale or 0, seed)
            if slot.role == "mlp.down" and entry.residual_scale is not None:
                tensor = times(name, tensor, entry.residual_scale)
            tensors[slot._replace(role=role, expert=number)] = tensor
    return tensors


def _refuse_homeless(mixture: Model, architecture: Architecture, base: Dense, experts: Sequence[Dense]) -> None:
    for dense in (base, *experts):
        model, is_expert = dense.model, any(dense.model is expert.model for expert in experts)
        homeless = [model.name_of(s) for s in model.tensors if is_expert and _is_mlp(s) and s.param != "weight"]
        if dense is base:
            homeless += [model.name_of(s) for s in model.tensors if not _is_mlp(s) and s not in mixture.axes]
        unknown = [name for name in model.extras if dense is base or ".mlp." in name]
        if homeless or unknown:
            way_out = "the model would change without them" if homeless else "--drop GLOB leaves them out"
            raise InputError(
                f"{architecture.name} has no place for these tensors of {dense.name}:{listed(homeless + unknown)}\n{way_out}"
            )


def _list_unused(base: Dense, experts: Sequence[Dense]) -> None:
    findings = base.model.findings
    others = {expert.name: expert.model for expert in experts if expert.model.findings is not findings}
    for name, model in {base.name: base.model, **others}.items():
        findings.drop((f"{kind} of {name}" for kind in model.companions), OPTIMIZER_STATE)
    for name, model in others.items():
        unused = [*(model.name_of(slot) for slot in model.tensors if not _is_mlp(slot)), *model.extras]
        findings.drop((f"{tensor} of {name}" for tensor in unused), "an expert gives only its MLPs")
        findings.dropped |= {f"{tensor} of {name}": rule for tensor, rule in model.findings.dropped.items()}
        for note in model.findings.notes:
            findings.note(f"{name}: {note}")
    if all(expert.model.findings is not findings for expert in experts):
        findings.drop((base.model.name_of(s) for s in base.model.tensors if _is_mlp(s)), "replaced by the experts")


def upcycle(recipe: Recipe, base: Dense, experts: Sequence[Dense], tokenizer_files: Sequence[str], seed: int) -> Model:
    """`experts` has the model of each routed expert, and then of the shared one."""
    architecture = choose_architecture(_model_type(base), recipe)
    for expert in experts:
        _check_alike(base, expert)
    dtype = _output_dtype(recipe, base.model)
    plain = {id(dense.model): _dequantised(dense, dtype) for dense in (base, *experts)}
    base, *experts = (plain[id(dense.model)] for dense in (base, *experts))
    source = base.model
    if HEAD not in source.tensors and not source.tied:
        raise InputError(f"{base.name} has no language-model head, which {architecture.name} needs")
    config = architecture.config(source, recipe)
    config |= {"dtype": dtype.torch_name, "torch_dtype": dtype.torch_name} if dtype else {}
    mixture = Model(architecture.family, config, side_files=source.side_files, findings=source.findings)
    _refuse_homeless(mixture, architecture, base, experts)
    _list_unused(base, experts)

    tensors = {slot: tensor for slot, tensor in source.tensors.items() if not _is_mlp(slot)}
    count, entries = len(recipe.experts), [*recipe.experts, *recipe.shared_experts]
    for number, (dense, entry) in enumerate(zip(experts, entries, strict=True)):
        tensors |= _expert_tensors(dense, entry, number if number < count else None, seed)
    gated = entries if architecture.gates_shared else recipe.experts
    router_dtype = dtype or main_dtype(source.every_tensor()) or F32
    if recipe.prompted:
        routers = prompt_routers(source, tokenise(source, tokenizer_files, gated), recipe.gate_mode, router_dtype)
    else:
        routers = random_routers(source, len(gated), recipe.gate_mode, router_dtype, seed)
    for slot, axes in mixture.axes.items():
        if slot.role in ("router", "shared_gate"):
            assert slot.layer is not None
            rows = (0, count) if slot.role == "router" else (count, count + 1)
            tensors[slot] = routers.select(0, slot.layer).narrow(0, *rows)
        elif slot.param == "bias" and slot not in tensors:
            tensors[slot] = Tensor.zeros(tensors[slot._replace(param="weight")].dtype, (axes[0].size,))
    mixture = mixture.but(tensors={slot: tensors[slot] for slot in mixture.axes if slot in tensors})
    return cast_model(mixture, dtype) if dtype else mixture
