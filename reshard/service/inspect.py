"""Describing a checkpoint from its headers."""

from collections import Counter

from reshard.errors import by_pattern
from reshard.families.config import text_config
from reshard.layouts.base import Parallel
from reshard.layouts.formats.ranks import SPREAD
from reshard.layouts.hf_names import to_named
from reshard.options import PathLike, Reading
from reshard.service.reading import open_model, planning
from reshard.service.reports import Inspection, listed_drops
from reshard.storage.location import Location


def inspect(source: PathLike, options: Reading) -> Inspection:
    with planning():
        opened = open_model(source, options)
        model = opened.model
        tensors = to_named(model)
        dtypes: Counter[str] = Counter()
        groups: Counter[tuple[str, str, tuple[int, ...]]] = Counter()
        for pattern, names in by_pattern(tensors).items():
            for tensor in map(tensors.__getitem__, names):
                dtypes[tensor.dtype.name] += tensor.numel
                groups[pattern, tensor.dtype.name, tensor.shape] += 1
        return Inspection(
            source=Location.parse(source).shown,
            layout=opened.layout.name,
            family=model.family.name if model.family else None,
            model_type=text_config(model.config).get("model_type"),
            parallel=dict(model.parallel),
            dtypes=dict(dtypes.most_common()),
            source_bytes=sum(file.size for file in opened.inputs),
            parameters=dtypes.total(),
            tensors=len(tensors),
            groups=[
                {"pattern": p, "count": n, "dtype": d, "shape": list(shape)} for (p, d, shape), n in groups.items()
            ],
            valid_tp=SPREAD.valid_tp(model, Parallel()) if model.family else [1],
            dropped=listed_drops(model.findings.dropped),
            notes=model.findings.notes,
        )
