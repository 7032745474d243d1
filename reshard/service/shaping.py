"""A model to the files of the target layout: check that they suit each other, transform, and lay out."""

from dataclasses import replace

from reshard.errors import InputError, by_pattern, listed, suggestion
from reshard.families.model import Model
from reshard.layouts.base import Layout, Output, Parallel, Target
from reshard.layouts.registry import find_layout
from reshard.layouts.scales import opaque_quantisation
from reshard.layouts.side_files import has_tokenizer, side_outputs
from reshard.layouts.surgery import flags_for
from reshard.options import MAX_RANKS, Shaping
from reshard.tensors.dtypes import FP8, parse_dtype
from reshard.transforms.cast import cast_model
from reshard.transforms.resize.model import resize_model


def target_layout(options: Shaping) -> Layout:
    """Refuses what the options alone show to be wrong."""
    sizes = {size: getattr(options, size) for size in Parallel._fields}
    layout = find_layout(options.to or ("ranks" if max(sizes.values()) > 1 else "hf"))
    if layout.write is None:
        raise InputError(f"reshard reads the {layout.name} layout but does not write it")
    if unused := [size for size, value in sizes.items() if value > 1 and size not in layout.sizes]:
        raise InputError(f"the {layout.name} layout takes no --{unused[0]}")
    if options.tp % options.ep:
        raise InputError(f"--ep {options.ep} must divide --tp {options.tp}: experts are spread over the tensor ranks")
    if options.tp * options.pp > MAX_RANKS:
        raise InputError(f"{options.tp * options.pp:,} ranks are more than the limit of {MAX_RANKS:,}")
    for key in options.set.keys() - layout.settings.keys():
        raise InputError(f"the {layout.name} layout has no option {key!r} to --set{suggestion(key, layout.settings)}")
    return layout


def layout_settings(options: Shaping) -> dict[str, str]:
    """`--set`, over the target layout's defaults."""
    return {**target_layout(options).settings, **{key: str(value) for key, value in options.set.items()}}


def _check_suited(model: Model, layout: Layout, options: Shaping) -> None:
    if model.needs_dtype and options.dtype in (None, "fp8"):
        raise InputError(model.needs_dtype)
    cuts = options.tp * options.pp > 1 or not layout.holds_extras
    if (method := opaque_quantisation(model.config)) and (cuts or options.dtype or options.resize):
        raise InputError(f"the source is quantised with {method}, which reshard can move but not cut or cast")
    if not cuts:
        if model.family and (unknown := model.extras.keys() - model.replicated):
            model.findings.note(f"kept, though the family does not know them: {', '.join(by_pattern(sorted(unknown)))}")
        return
    family = model.need_family(f"the {layout.name} layout" if not layout.holds_extras else "cutting it into ranks")
    if layout.families:
        model.need_family_among(layout.families, f"the {layout.name} layout")
    if unknown := model.extras.keys() - (model.replicated if layout.holds_extras else set()):
        others = {*map(model.name_of, model.tensors), *(model.extras.keys() - unknown)}
        also = f"\n{flags_for('--replicate', unknown, others)} copies them to every rank" * layout.holds_extras
        raise InputError(
            f"no rule of the {family.name} family and the {layout.name} layout claims these tensors:"
            f"{listed(sorted(unknown))}\n{flags_for('--drop', unknown, others)} leaves them out{also}\n"
            "--rename OLD=NEW changes their names"
        )


def transformed(model: Model, options: Shaping) -> Model:
    """A resize comes before the cast, unless that dequantises: new values need plain floats."""
    dtype = parse_dtype(options.dtype) if options.dtype else None
    dequantises = dtype not in FP8 and any(tensor.dtype in FP8 for tensor in model.every_tensor())
    if dtype and dequantises:
        model, dtype = cast_model(model, dtype), None
    if options.resize:
        model = resize_model(model, options.resize, options.random_seed)
    return cast_model(model, dtype) if dtype else model


def lay_out(model: Model, options: Shaping, destination: str) -> Output:
    """Every file of the output, side files included. The output's model has findings of its own."""
    layout = target_layout(options)
    found = model.findings
    model = model.but(findings=replace(found, dropped=dict(found.dropped), notes=list(found.notes)))
    _check_suited(model, layout, options)
    model = transformed(model if layout.holds_companions else model.without_companions(), options)
    settings = layout_settings(options)
    assert layout.write is not None
    target = Target(Parallel(options.tp, options.pp, options.ep), settings, int(options.max_shard_size), destination)
    output = layout.write(model, target)
    if not model.config:
        model.findings.note("the source has no config.json, so the output has none; --config PATH gives one")
    if not has_tokenizer(output.model):
        model.findings.note("the output has no tokenizer; --config FOLDER brings one along")
    taken = {file.name for file in output.files}
    return replace(output, files=[*output.files, *(f for f in side_outputs(output.model) if f.name not in taken)])
