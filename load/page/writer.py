"""Rewrites what lies between `<!-- bench: KIND ARGUMENTS -->` and `<!-- bench: end -->`.

The kinds are the public methods of `Blocks`. All other text stays as it is.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from load.page import plots, published, results, suite
from load.page.plots import Bar
from load.page.results import Machine
from load.page.suite import Part
from load.rig.rows import HEADINGS, Row, heading, line

FOLDER = Path("docs/benchmarks")  # the pages by topic, and the plots
BLOCK = re.compile(r"(<!-- bench: (?!end )([^>]+) -->\n).*?(<!-- bench: end -->)", re.DOTALL)
NOT_MEASURED = "not measured"
INT4 = "yardstick-135m-int4"
# A label, a part, and the key of its row.
HEADLINE = (
    ("16 clients on 16 LoRAs (tokens/s)", "yardstick-135m-exact", "adapters"),
    ("16 clients on the bare backbone (tokens/s)", "yardstick-135m-exact", "backbone"),
    ("one client on a LoRA, 128 tokens in: the first token (ms)", "yardstick-135m-exact", "ttft"),
    ("each further token (ms)", "yardstick-135m-exact", "tpot"),
    ("at 4 bits, against Q4_0, its fastest form: 16 LoRAs (tokens/s)", INT4, "adapters"),
    ("at 4 bits: the bare backbone (tokens/s)", INT4, "backbone"),
    ("at 4 bits: one client on a LoRA, each further token (ms)", INT4, "tpot"),
    ("nothing loaded, 16 tokens in: the first token (ms)", "cold-starts-nothing", "shared"),
)
AGAINST_VLLM = (
    ("16 clients on 16 LoRAs (tokens/s)", "vllm-adapters", "adapters"),
    ("one client on a LoRA, each further token (ms)", "vllm-adapters", "tpot"),
    (
        "16 clients on the bare backbone, which vLLM compiles (tokens/s)",
        "vllm-backbone",
        "backbone",
    ),
)


def pages(root: Path) -> list[Path]:
    return [root / "README.md", root / f"{FOLDER}.md", *sorted((root / FOLDER).glob("*.md"))]


def write(root: Path) -> None:
    saved = results.load(root)
    for page in pages(root):
        page.write_text(BLOCK.sub(Blocks(root, page, saved), page.read_text()))


class Blocks:
    def __init__(self, root: Path, page: Path, saved: results.Saved) -> None:
        self._root, self._page, self._saved = root, page, saved

    def __call__(self, match: re.Match) -> str:
        kind, *arguments = match[2].split()
        return f"{match[1]}\n{getattr(self, kind)(*arguments)}\n\n{match[3]}"

    def hardware(self) -> str:
        """What each machine measured just before its timed parts."""
        lines = [heading(["hardware", "float32 (GFLOP/s)", "memory (GB/s)"])]
        for machine, parts in self._by_machine(suite.PARTS).items():
            own = [self._saved[part.name] for part in parts]
            gflops, gb_per_s = _span(e.gflops for e in own), _span(e.gb_per_s for e in own)
            lines.append(line([str(machine), gflops, gb_per_s]))
        return "\n".join(lines)

    def table(self, *names: str) -> str:
        """A table for each machine that those parts ran on."""
        chosen, paragraphs = suite.chosen([*names]), []
        for machine, parts in self._by_machine(chosen).items():
            lines = [heading(HEADINGS)]
            for part in parts:
                lines.append(line([_title(part), *[""] * (len(HEADINGS) - 1)]))
                lines += [line(row.cells()) for row in self._saved[part.name].rows]
            paragraphs += [f"Run on {machine}:", "\n".join(lines)]
        lacking = [part for part in chosen if part.name not in self._saved]
        return "\n\n".join(paragraphs + [f"{_title(part)}: {NOT_MEASURED}." for part in lacking])

    def plot(self, file: str, *names: str) -> str:
        """The rows against llama.cpp of those parts."""
        bars = [
            Bar(_label(row), _factor(row), _target(row), row.is_missed)
            for parts in self._by_machine(suite.chosen([*names])).values()
            for part in parts
            for row in self._saved[part.name].rows
            if row.key
        ]
        return self._image(file, "Times as fast as llama.cpp", "target", bars)

    def published(self) -> str:
        """Sublet's figures are in their parts' tables, so only the plot shows them here."""
        names = ("system and its setting", "measure", "its figure", "Sublet's row")
        lines, bars = [heading(names)], []
        for system in published.SYSTEMS:
            about = f"[{system.name}](https://arxiv.org/abs/{system.arxiv}). {system.setting}"
            for claim in system.claims:
                ours = NOT_MEASURED
                if row := results.find(self._saved, claim.part, claim.key):
                    factor = _factor(row)
                    ours = f"`{claim.part}`: {claim.ours}"
                    label = f"{system.name}: {claim.what}"
                    label += " (simulated)" * claim.ours.startswith("simulated")
                    bars.append(Bar(label, factor, claim.factors, factor < claim.factors[0]))
                lines.append(line([about, claim.what, claim.quoted, ours]))
                about = ""
        image = self._image(
            "published",
            "Times better than the baseline, Sublet's or the paper's",
            "published",
            bars,
        )
        return "\n".join([image, "", *lines])

    def headline(self) -> str:
        lines = [*self._against("llama.cpp", HEADLINE), ""]
        lines += self._against("vLLM's CPU build, unquantised", AGAINST_VLLM)
        ratio, kl = (
            results.find(self._saved, "deltas-presets-balanced", k) for k in ("ratio", "kl")
        )
        if ratio and kl:
            lines.append(
                f"\nA full fine-tune is stored {ratio.ours:.1f} times smaller, "
                f"at a KL divergence of {kl.ours:.2g} nats a token."
            )
        return "\n".join(lines)

    def _against(self, peer: str, figures: Iterable[tuple[str, str, str]]) -> list[str]:
        lines = [heading(["SmolLM2-135M", "Sublet", peer, "on"])]
        for label, name, key in figures:
            cells = [NOT_MEASURED, "", ""]
            if row := results.find(self._saved, name, key):
                cells = [*row.cells()[1:3], self._saved[name].machine.processor]
            lines.append(line([label, *cells]))
        return lines

    def _by_machine(self, parts: Iterable[Part]) -> dict[Machine, list[Part]]:
        """Those that have a result."""
        groups: dict[Machine, list[Part]] = {}
        for part in parts:
            if result := self._saved.get(part.name):
                groups.setdefault(result.machine, []).append(part)
        return groups

    def _image(self, file: str, title: str, marks_name: str, bars: list[Bar]) -> str:
        if not bars:
            return f"{title}: {NOT_MEASURED}."
        path = self._root / FOLDER / f"{file}.svg"
        path.write_text(plots.svg(title, marks_name, bars))
        return f"![{title}]({os.path.relpath(path, self._page.parent)})"


def _title(part: Part) -> str:
    return f"**{part.title}** (`{part.name}`)"


def _label(row: Row) -> str:
    return row.measure.rpartition(" (")[0]


def _is_cost(row: Row) -> bool:
    """Whether a lower ratio is better."""
    return not row.is_inverse and (row.at_most is not None or row.measure.endswith("(ms)"))


def _factor(row: Row) -> float:
    value = row.ratios[1] if row.ratios else row.ours
    return 1 / value if _is_cost(row) else value


def _target(row: Row) -> tuple[float, ...]:
    if not row.has_target:
        return ()
    return (1 / row.at_most if _is_cost(row) else row.at_least,)


def _span(values: Iterable[int | None]) -> str:
    known = sorted(filter(None, values))
    return " to ".join(map(str, sorted({*known[:1], *known[-1:]})))
