"""A run's figures as Markdown tables and as a chart."""

from pathlib import Path
from typing import Any

from bench.catalogue import WORKS
from bench.figures import table
from bench.verdicts import median, rounded, verdicts

CHARTED = "fashion", "cifar", "mlp", "tokens", "mixture", "parquet", "crops", "crops-aliased"


def _row(name: str, result: dict[str, Any], results: dict[str, Any]) -> list[str]:
    if "skipped" in result:
        return [name, f"skipped: {result['skipped']}", *[""] * 5]
    seconds, ours = result["figures"]["seconds"], median(results, "jaxflow", "seconds")
    least, middle, most = (
        f"{1000 * seconds[key]:.{int(seconds['median'] < 0.1)}f}" for key in ("least", "median", "most")
    )
    rate, start, peak, added = (
        result["figures"][figure]["median"]
        for figure in ("per second", "start-up seconds", "peak MB", "added MB")
    )
    ratio = f"{seconds['median'] / ours:.2f}×" if ours else ""
    return [
        name,
        f"{middle} ({least}–{most})",
        rounded(rate),
        ratio,
        f"{start:.2f}",
        f"{peak:.0f}",
        f"{added:.0f}",
    ]


def work_report(name: str, results: dict[str, Any], tenfold: dict[str, Any]) -> str:
    work = WORKS[name]
    rows = [_row(each, result, results) for each, result in results.items()]
    rows += [_row(f"{each}, 10× the data", result, tenfold) for each, result in tenfold.items()]
    header = "", "ms", f"{work.unit}/s", "time ÷ jaxflow's", "start-up s", "peak MB", "added MB"
    judged = list(verdicts(work.targets, results, tenfold))
    targets = "\n" + table(("target", "measured", ""), judged) if judged else ""
    return f"## {work.title} (`{name}`)\n\n{table(header, rows)}{targets}"


def save_chart(run: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in CHARTED if name in run["works"]] or list(run["works"])[: len(CHARTED)]
    figure = Figure(figsize=(11, 2.5 * -(-len(names) // 2)), layout="constrained")
    for number, name in enumerate(names, 1):
        results = run["works"][name]["usual"]
        times = {
            each: result["figures"]["seconds"] for each, result in results.items() if "figures" in result
        }
        order = sorted(times, key=lambda each: -times[each]["median"])
        axes = figure.add_subplot(-(-len(names) // 2), 2, number)
        axes.set_title(WORKS[name].title, fontsize=10, loc="right")  # A long one spreads over the names.
        lengths = [1000 * times[each]["median"] for each in order]
        colours = [{"jaxflow": "#d9480f", "floor": "#dee2e6"}.get(each, "#868e96") for each in order]
        axes.bar_label(
            axes.barh(order, lengths, color=colours), [f"{ms:,.0f} ms" for ms in lengths], padding=3
        )
        axes.set_xticks([])
        axes.set_xlim(0, 1.2 * max(lengths, default=1))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.suptitle(f"Time for one pass; shorter is better. {run['machine']}", fontsize=10)
    figure.savefig(path, dpi=90)
