"""Prints results as Markdown tables, and saves plots of them in build/bench."""

from collections.abc import Iterable, Mapping, Sequence

from benchmarks.paths import BUILD_DIR
from benchmarks.speed.comparison import ComparisonResults
from benchmarks.speed.contestants import BARE, BATCHYARD

_COLOURS = {BATCHYARD: "#2563eb", BARE: "#cbd5e1"}


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = (f"| {' | '.join(row)} |" for row in (headings, ["---"] * len(headings), *rows))
    print("", *lines, "", sep="\n", flush=True)


def figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 5 else 2}f}"


def show(results: ComparisonResults, name: str) -> None:
    """Print the results, and plot the rates as NAME.png."""
    print_results(results)
    _plot_rates(results, name)


def print_results(results: ComparisonResults) -> None:
    def row(server: str, setting: str) -> list[str]:
        rates = results.of(server)
        times = (
            figure(results.median(server, each) * 1000) if results.of(server, each)[0] else ""
            for each in ("p50", "p99", "cpu")
        )
        spread = f"{figure(min(rates))} to {figure(max(rates))}"
        mebibytes = results.median(server, "memory") / 2**20
        return [server, setting, figure(results.median(server)), spread, *times, f"{mebibytes:,.0f}"]

    headings = "Server", "Setting", "Requests/s", "Range", "p50 ms", "p99 ms", "CPU ms a request", "MiB"
    table(headings, (row(each.name, each.setting) for each in results.turns))


def _plot_rates(results: ComparisonResults, name: str) -> None:
    from matplotlib.figure import Figure

    servers = sorted((each.name for each in results.turns), key=results.median)
    rates = [results.median(each) for each in servers]
    spread = [
        [abs(end(results.of(s)) - rate) for s, rate in zip(servers, rates, strict=True)] for end in (min, max)
    ]
    page = Figure((7, 1 + 0.35 * len(servers)), layout="constrained")
    axes = page.add_subplot(title=name, xlabel="Requests a second: the median of the rounds, and their range")
    axes.barh(
        servers,
        rates,
        xerr=spread,
        color=[_COLOURS.get(each.partition(",")[0], "#94a3b8") for each in servers],
    )
    axes.spines[["top", "right"]].set_visible(False)
    page.savefig(BUILD_DIR / f"{name}.png", dpi=120)


def show_latency(by_rate: Mapping[float, ComparisonResults]) -> None:
    """Print each server's latency at each offered rate, and plot it as latency.png."""
    curves = {
        name: [(rate, each.median(name, "p50"), each.median(name, "p99")) for rate, each in by_rate.items()]
        for name in (contestant.name for contestant in next(iter(by_rate.values())).turns)
    }
    table(
        ["p50 and p99 in ms, at", *(f"{rate:,.0f} a second" for rate in by_rate)],
        (
            [name, *(f"{figure(p50 * 1000)}; {figure(p99 * 1000)}" for _, p50, p99 in points)]
            for name, points in curves.items()
        ),
    )
    _plot_latency(curves)


def _plot_latency(curves: Mapping[str, Sequence[tuple[float, float, float]]]) -> None:
    """Plot each server's latency. A point is an offered rate, with the median and the p99 at that rate."""
    from matplotlib.figure import Figure

    page = Figure((9, 3.5), layout="constrained")
    for axes, (at, title) in zip(page.subplots(1, 2, sharey=True), enumerate(("p50", "p99"), 1), strict=True):
        axes.set(title=title, xlabel="Requests offered a second", ylabel="ms", yscale="log")
        for name, points in curves.items():
            axes.plot([each[0] for each in points], [each[at] * 1000 for each in points], "o-", label=name)
        axes.spines[["top", "right"]].set_visible(False)
    axes.legend()
    page.savefig(BUILD_DIR / "latency.png", dpi=120)
