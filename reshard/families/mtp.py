"""Multi-token-prediction layers. They are numbered on from the model's own, and count among its `layers`."""

from reshard.families.config import with_text
from reshard.families.model import MTP_LAYER, Model
from reshard.families.schema import Settings

# DeepSeek's key for their number, and transformers'.
MTP_KEYS = ("num_nextn_predict_layers", "num_mtp_layers")


def mtp_depth(model: Model) -> int:
    """Zero for a family that has no such layers, whatever its config says."""
    return model.sizes["mtp_depth"].count if "mtp_depth" in model.sizes else 0


def is_mtp(settings: Settings, layer: int) -> bool:
    return layer >= settings.size("num_hidden_layers")


def without_mtp(model: Model) -> Model:
    """For layouts with no place for these layers: they are listed as dropped, and the config agrees."""
    if not mtp_depth(model):
        return model
    depth = model.settings.size("num_hidden_layers")
    gone = {slot: None for slot in model.tensors if (slot.layer or 0) >= depth}
    model.findings.drop(map(model.name_of, gone), MTP_LAYER)
    return model.but(
        tensors={slot: tensor for slot, tensor in model.tensors.items() if slot not in gone},
        companions={kind: {s: t for s, t in held.items() if s not in gone} for kind, held in model.companions.items()},
        config=with_text(model.config, {key: 0 for key in MTP_KEYS if model.settings.get(key)}),
    )
