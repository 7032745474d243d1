"""The `config.ini` beside TensorRT-LLM's T5 files: a Hugging Face config, once for each stack."""

import configparser
import io
from contextlib import suppress

from reshard.errors import InputError
from reshard.families.model import Model
from reshard.families.schema import Config, Settings
from reshard.families.tables.seq2seq import DECODER, ENCODER, STACKS, t5_activation, t5_is_gated, t5_rescales
from reshard.layouts.tensorrt.configs import ARCHITECTURES, TOKEN_IDS, t5_q_scaling
from reshard.layouts.tensorrt.described import UnrecordedError
from reshard.layouts.tensorrt.needs import DTYPES
from reshard.layouts.tensorrt.rebuild import t5_flags
from reshard.tensors.dtypes import DType

NAME = "config.ini"

_NEEDED = (
    "vocab_size",
    "d_model",
    "d_kv",
    "d_ff",
    "num_heads",
    "layer_norm_epsilon",
    "relative_attention_num_buckets",
    "relative_attention_max_distance",
)
_WORDS = {"true": True, "false": False, "none": None}


def ini_text(model: Model, dtype: DType) -> str:
    settings, depths = model.settings, {stack: model.sizes[f"{stack}_layers"].count for stack in STACKS}
    values = {key: settings.get(key) for key in (*_NEEDED, *TOKEN_IDS)}
    # The loader takes `tie_word_embeddings` to mean that the output is rescaled.
    values |= t5_flags(t5_activation(settings), t5_is_gated(settings), t5_rescales(settings))
    values |= {"n_positions": settings.size("n_positions", default=512), "num_decoder_layers": depths[DECODER]}
    values |= {"model_type": "t5", "weight_data_type": dtype.torch_name, "q_scaling": t5_q_scaling(model)}
    parser = configparser.ConfigParser()
    for stack in STACKS:
        section = values | {"num_layers": depths[stack], "is_decoder": stack == DECODER}
        parser[stack] = {key: str(value).replace("%", "%%") for key, value in section.items()}
    parser["structure"] = {
        "t5_with_bias": "false",
        "use_gated_activation": str(t5_is_gated(settings)),
        "position_embedding_type": "relative",
        "model_type": "t5",
    }
    parser.write(text := io.StringIO())
    return text.getvalue()


def _value(text: str) -> object:
    for parse in (int, float):
        with suppress(ValueError):
            return parse(text)
    return _WORDS.get(text.lower(), text)


class Ini:
    def __init__(self, text: str, shown: str) -> None:
        parser = configparser.ConfigParser(interpolation=None)
        try:
            parser.read_string(text, shown)
        except configparser.Error as error:
            raise InputError(f"{shown} is not a valid INI file: {str(error)[:300]}") from None
        if absent := [name for name in (*STACKS, "structure") if name not in parser]:
            raise InputError(f"{shown} has no [{absent[0]}] section")
        self.shown = shown
        self.encoder, self.decoder, structure = (
            Settings({key: _value(value) for key, value in parser[name].items()}, {})
            for name in (ENCODER, DECODER, "structure")
        )
        if structure.get("model_type", "t5") != "t5" or structure.get("t5_with_bias"):
            raise InputError(f"{shown} describes another model than T5 without biases, which is all that reshard reads")

    @property
    def dtype(self) -> DType:
        names = {str(section.get("weight_data_type")) for section in (self.encoder, self.decoder)}
        if len(names) > 1 or not names <= DTYPES.keys():
            raise InputError(
                f"weight_data_type in {self.shown} is {' and '.join(sorted(names))}, not one of {', '.join(DTYPES)}"
            )
        return DTYPES[names.pop()]

    def _needed(self, section: Settings, key: str) -> object:
        if (value := section.get(key)) is None:
            raise UnrecordedError(f"{self.shown} does not record {key}; give the Hugging Face config with --config")
        return value

    def hugging_face_config(self) -> Config:
        decoder = self.decoder
        config: Config = {"architectures": [ARCHITECTURES["t5"]], "model_type": "t5", "decoder_start_token_id": 0}
        for key in (*_NEEDED, "dense_act_fn", "is_gated_act"):
            config[key] = self._needed(decoder, key)
            if self.encoder.get(key, config[key]) != config[key]:
                raise InputError(f"{self.shown} gives the encoder and the decoder different values of {key}")
        config["num_layers"] = self._needed(self.encoder, "num_layers")
        config["num_decoder_layers"] = self._needed(decoder, "num_decoder_layers")
        config |= {key: decoder.get(key) for key in ("n_positions", *TOKEN_IDS) if type(decoder.get(key)) is int}
        return config | t5_flags(str(config["dense_act_fn"]), bool(config["is_gated_act"]), t5_rescales(decoder))
