"""The README's table of layouts and families, from the registries. Run this module to bring the README up to date."""

import re
from pathlib import Path

from reshard.families.registry import families
from reshard.layouts.registry import layouts

README = Path(__file__).parents[2] / "README.md"
PAGES = {
    "hf-and-ranks": ("hf", "ranks"),
    "deepseek": ("deepseek",),
    "vllm": ("vllm",),
    "training": ("dcp", "dtensor", "zero"),
    "megatron": ("megatron",),
    "meta": ("meta",),
    "picotron": ("picotron",),
    "tensorrt-llm": ("trtllm", "trtllm-bin"),
    "gpt-j": ("mesh-jax", "gptj-split"),
}


def table():
    every = sorted({family.name for family in families().values()})
    pages = {name: page for page, names in PAGES.items() for name in names}
    lines = ["| Layout | Read | Write | Sizes | Families |", "|---|---|---|---|---|"]
    for layout in sorted(layouts().values(), key=lambda layout: list(pages).index(layout.name)):
        held = sorted(set(layout.families or every))
        lacking = ", ".join(name for name in every if name not in held)
        shown = "all" if not lacking else f"all but {lacking}" if 2 * len(held) > len(every) else ", ".join(held)
        link = f"[`{layout.name}`](docs/layouts/{pages[layout.name]}.md)"
        cells = [link, "yes" * bool(layout.read), "yes" * bool(layout.write), ", ".join(layout.sizes), shown]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join([*lines, "", f"The families are {', '.join(every)}."])


def updated():
    return re.sub(r"(?s)(<!-- matrix -->\n).*(<!-- /matrix -->)", rf"\1{table()}\n\2", README.read_text())


if __name__ == "__main__":
    README.write_text(updated())
