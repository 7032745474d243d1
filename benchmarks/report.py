"""Put the tables in out/bench/ into docs/benchmarks.md, and draw the README's chart from that page."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Row, table

RESULTS, DOCS = Path("out/bench"), Path("docs")
# The rows of the chart: a label, the suite, and a pattern for the row's job and peer.
CHARTED = (
    ("Cut to 8 ranks, tmpfs\nload, chunk, save", "core", "load_file"),
    ("Cut to 8 ranks, MinIO\ndownload, script, upload", "buckets", "download"),
    ("FP8 to BF16\nplain torch", "deepseek", "FP8 to BF16.*plain torch"),
    ("Merge a LoRA adapter\npeft", "lora", "peft"),
    ("Dense to 8 experts\nmergekit-moe", "moe", "mergekit"),
    ("DCP to Hugging Face\ndcp_to_torch_save", "training", "dcp_to_torch_save"),
)


def rows_of(suite: str) -> list[Row]:
    return [Row(**row) for row in json.loads((RESULTS / f"{suite}.json").read_text())]


def grid(rows: list[Row]) -> Iterator[str]:
    """The rows of a suite that runs each job by every route, with a column for each route. A miss is bold."""
    cells = {tuple(row.job.split("; ")): f"**{row.result}**" if row.met is False else row.result for row in rows}
    routes = list(dict.fromkeys(route for _, route in cells))
    yield f"| Job | Target | {' | '.join(routes)} |\n{'|---' * (2 + len(routes))}|"
    for job, target in {row.job.split("; ")[0]: row.target for row in rows}.items():
        yield f"| {job} | {target} | {' | '.join(cells.get((job, route), '') for route in routes)} |"


def _table_of(suite: str) -> str:
    return rf"(?s)(<!-- {suite} -->\n)(.*?)(<!-- / -->)"


def _charted(page: str, suite: str, key: str) -> Row:
    lines = re.findall(_table_of(suite), page)[0][1].splitlines()
    return Row(*next(line for line in lines if re.search(key, line)).strip("| ").split(" | ")[:5])


def draw(page: str) -> None:
    from matplotlib.figure import Figure

    rows = [_charted(page, suite, key) for _, suite, key in CHARTED]
    figure = Figure(figsize=(9, 4.4), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, title, unit in zip(panels, ("Seconds, whole process", "Peak memory, MiB"), ("s", "MiB")):
        for side, label, colour, shift in (
            ("ours", "reshard", "#1f6fb5", -0.2),
            ("theirs", "the peer", "#b0b4b8", 0.2),
        ):
            values = [float(re.findall(rf"([\d.]+) {unit}", getattr(row, side))[0]) for row in rows]
            bars = panel.barh([n + shift for n in range(len(rows))], values, 0.38, color=colour, label=label)
            panel.bar_label(bars, fmt="%.1f" if unit == "s" else "%.0f", padding=3, fontsize=8)
        panel.set(title=title, xticks=[])
        panel.margins(x=0.15)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].set_yticks(range(len(rows)), [label for label, _, _ in CHARTED], fontsize=9)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    figure.savefig(DOCS / "benchmarks.png", dpi=110)


def main() -> None:
    page = DOCS / "benchmarks.md"
    text = page.read_text()
    for result in RESULTS.glob("*.json"):
        lines = "\n".join((grid if result.stem == "shapes" else table)(rows_of(result.stem)))
        text = re.sub(_table_of(result.stem), lambda m, new=lines: f"{m[1]}{new}\n{m[3]}", text)
    page.write_text(text)
    draw(text)


if __name__ == "__main__":
    main()
