"""Job files: one source, and one or several outputs."""

import re
import time
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from reshard.options import Options, Path, PathLike, Retention, Shaping, Storing
from reshard.service.convert import Outputs, plan_all, run_all
from reshard.service.export import export
from reshard.service.reading import open_model, planning
from reshard.service.reports import JobReport
from reshard.service.yaml_files import read_yaml
from reshard.storage.location import Location


def _retention(value: Any) -> Any:
    return {} if value is None or value is True else None if value is False else value


def _literal(path: str | None) -> str:
    """A missing source would be noticed, but a destination named `$HOME` would be made."""
    if not path:
        raise ValueError("expected a path or a URL")
    if variable := re.search(r"\$\{\w+\}|(?:^|(?<=/))\$\w+", path):
        raise ValueError(f"a job file expands no variables, so write out {variable[0]}")
    return path


Destination = Annotated[Path, AfterValidator(_literal)]


class Output(Storing, Shaping):
    """One output. A key that it leaves out has the value that the job gives it."""

    destination: Destination = Field(description="A local, s3:// or gs:// folder. In an export, the root of the steps.")


class JobFile(Options):
    """A reshard job: one source, and one or several outputs."""

    source: Path = Field(None, description="A checkpoint. In an export, a training run.")
    moe: Path = Field(None, description="A mergekit-moe config, in place of a source.")
    destination: Destination = Field(None, description="The only output's folder, in place of outputs.")
    outputs: list[Output] = Field([], max_length=100, description="The outputs. All are planned before any is written.")
    export: Annotated[Retention | None, BeforeValidator(_retention)] = Field(
        None, description="Convert the newest complete step of a training run."
    )

    @model_validator(mode="after")
    def _is_whole(self) -> "JobFile":
        if (self.source is None) == (self.moe is None):
            raise ValueError("give `source`, or else `moe`")
        if (self.destination is None) == (not self.outputs):
            raise ValueError("give `outputs`, or else one `destination`")
        if self.moe and self.export:
            raise ValueError("`export` takes a `source`, not `moe`")
        return self

    def each_output(self, overrides: Mapping[str, Any]) -> Outputs:
        shared = self.model_dump(include=set(Options.model_fields))
        own = [output.model_dump(exclude_unset=True) for output in self.outputs] or [{"destination": self.destination}]
        return [(keys.pop("destination"), Options.model_validate({**shared, **keys, **overrides})) for keys in own]


def run_job(path: PathLike, overrides: Mapping[str, Any]) -> JobReport:
    started = time.monotonic()
    with planning():
        job, _ = read_yaml(path, JobFile)
        outputs = job.each_output(overrides)
    if job.export:
        return JobReport(export(job.source, outputs, job.export))
    with planning():
        if job.moe:
            from reshard.service.moe import open_upcycled

            opened, origin = open_upcycled(job.moe, job, job.random_seed)
        else:
            opened, origin = open_model(job.source, job), {"source": Location.parse(job.source).shown}
        conversions = plan_all(opened, origin, outputs)
    return JobReport(run_all(conversions, started))
