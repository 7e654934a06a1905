"""Write the tables and plots of docs/performance.md from the stored results."""

import textwrap
from pathlib import Path

from benchmarks import results
from benchmarks.results import CASES, Growth, Outcome, Refusal, Result

DOCS = Path(__file__).parents[1] / "docs"
BEGIN, END = "<!-- benchmarks/run.py writes from here -->", "<!-- to here -->"
TIMES = "\N{MULTIPLICATION SIGN}"


def _three_digits(x):
    return f"{float(f'{x:.3g}'):g}"


def duration(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{_three_digits(seconds * scale)} {unit}"


def table_row(r):
    if isinstance(r, Growth):
        columns = (
            map("{:,}".format, r.sizes),
            map(duration, r.seconds),
            map("{:.1f}".format, r.megabytes),
            map("{:.1f}".format, r.compiling),
            map(str, r.powers),
        )
        cells = [r.case, r.axis, *map("; ".join, columns)]
        cells[-1] += ", **missed**" * r.missed
    elif isinstance(r, Outcome):
        cells = [r.model, *r.cells.values(), "**missed**" if r.missed else "met"]
    else:
        peer = [""] * 3
        if r.theirs is not None:
            peer = [
                duration(r.theirs),
                _three_digits(r.ratio),
                f"{r.target:.3g}" + ", **missed**" * r.missed,
            ]
        compiling = "" if r.compiling is None else f"{r.compiling:.1f} s"
        cells = [r.model, duration(r.ours), *peer, compiling, r.note]
    return f"| {' | '.join(cells)} |"


def report(r):
    """One result, for the terminal."""
    if isinstance(r, Refusal):
        return f"{r.model} is refused: {_first_sentence(r.reason)}"
    return f"{r.case} {table_row(r)}"


def _first_sentence(text):
    return " ".join(text.split()).split(". ")[0].removesuffix(".")


def _ratio(ratio, missed):
    return (
        f"**{_three_digits(ratio)}{TIMES}, missed**" if missed else f"{_three_digits(ratio)}{TIMES}"
    )


def _robot_cell(r):
    if r is None:
        return ""
    return f"{_ratio(r.ratio, r.missed) if r.theirs else 'no ratio'} ({duration(r.ours)})"


def _is_robot_case(r):
    return isinstance(r, Result) and r.case in (case.title for case in CASES)


def robot_table(measured):
    """A row for each robot, with its ratios and our times, and then the median and the worst."""
    cells = {(r.model, r.case): r for r in measured if _is_robot_case(r)}
    rows = []
    for robot in sorted({robot for robot, _ in cells}):
        batch = cells.get((robot, results.MANY_ROLLOUTS.title))
        ratios = [_robot_cell(cells.get((robot, case.title))) for case in CASES]
        rows.append([robot, *ratios, batch.note if batch else ""])
    if not rows:
        return ""
    medians, worsts = [], []
    for case in CASES:
        worst = min(case.results(measured), key=lambda r: r.ratio, default=None)
        medians.append(_ratio(case.median(measured), case.misses_median(measured)) if worst else "")
        worsts.append(f"{_ratio(worst.ratio, worst.missed)} ({worst.model})" if worst else "")
    targets = [f"{case.median_target:g}{TIMES}; {case.target:g}{TIMES}" for case in CASES]
    for label, row in (("Median", medians), ("Worst", worsts), ("Targets for those", targets)):
        rows.append([f"**{label}**", *row, ""])
    header = ("Robot", *(case.heading for case in CASES), "Difference")
    return _table(header, (f"| {' | '.join(row)} |" for row in rows))


def _table(header, rows):
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *rows])


def _by_case(ratios):
    cases = {}
    for r in ratios:
        cases.setdefault(r.case, []).append(r)
    return cases


def _plot_ratios(ratios, path):
    from matplotlib.figure import Figure

    cases = _by_case(ratios)
    figure = Figure((11, 2 * -(-len(cases) // 3)), layout="constrained")
    for k, (case, rows) in enumerate(cases.items()):
        axes = figure.add_subplot(-(-len(cases) // 3), 3, k + 1)
        models, colours = [r.model for r in rows], ["C1" if r.missed else "C0" for r in rows]
        bars = axes.barh(models, [r.ratio for r in rows], color=colours)
        axes.bar_label(bars, fmt=_three_digits, padding=2, fontsize=8)
        axes.margins(x=0.15)
        axes.plot([r.target for r in rows], models, "k|", markersize=12)
        axes.set_title(textwrap.fill(case.replace("`", ""), 45), fontsize=8)
        axes.invert_yaxis()
    figure.savefig(path, dpi=80)


def _plot_growth(growths, path):
    from matplotlib.figure import Figure

    figure = Figure((11, 3.2), layout="constrained")
    time, memory = figure.subplots(1, 2)
    for g in growths:
        factors = [size / g.sizes[0] for size in g.sizes]
        time.loglog(
            factors, [t / g.seconds[0] for t in g.seconds], "o-", label=f"{g.case}: {g.axis}"
        )
        memory.plot(factors, g.megabytes, "o-")
    time.loglog([1, 10], [1, 10], "k:", label="in proportion")
    time.set(xlabel="size, over the smallest", ylabel="time, over the smallest's")
    memory.set(xlabel="size, over the smallest", ylabel="peak memory of a call [MB]")
    figure.legend(fontsize=8, loc="outside right center")
    figure.savefig(path, dpi=80)


def _of_kind(kind, measured):
    return [r for r in measured if isinstance(r, kind)]


def _tables(measured):
    """The title and the table of each case."""
    for case, rows in _by_case(_of_kind(Result, measured)).items():
        header = ("Model", "kinegrad", "Against", "Ratio", "Target", "Compiling", "Note")
        yield case, _table(header, map(table_row, rows))
    for case, rows in _by_case(_of_kind(Outcome, measured)).items():
        yield case, _table(("Model", *rows[0].cells, "Target"), map(table_row, rows))
    if growths := _of_kind(Growth, measured):
        header = ("Case", "What grows", "Sizes", "Time", "Memory [MB]", "First call [s]", "Powers")
        yield "Growth", _table(header, map(table_row, growths))


def _robots(runs):
    """The table of all robots, with what measured it and the robots that are refused."""
    measured = [r for _, rows in runs for r in rows]
    if not (table := robot_table(measured)):
        return
    yield "### Every robot"
    by_provenance = {}
    for provenance, rows in runs:
        for r in filter(_is_robot_case, rows):
            heading = next(case.heading.lower() for case in CASES if case.title == r.case)
            by_provenance.setdefault(provenance, {}).setdefault(r.model, []).append(heading)
    main = max(by_provenance, key=lambda p: sum(map(len, by_provenance[p].values())))
    yield f"Measured at {main}."
    yield table
    for provenance, robots in by_provenance.items():
        if provenance != main:
            cells = "; ".join(f"{robot} ({', '.join(cases)})" for robot, cases in robots.items())
            yield f"These were measured at {provenance}: {cells}."
    if refusals := {r.model: r.reason for r in _of_kind(Refusal, measured)}:
        yield "`kg.load` refuses these robots:"
        yield "\n".join(
            f"- {name}: {_first_sentence(refusals[name])}." for name in sorted(refusals)
        )


def _section(platform):
    """Each table says which version and machine measured it."""
    runs = results.read(platform).values()
    yield f"## On a {platform.upper()}"
    if not runs:
        yield f"The suite has not been run on a {platform.upper()}."
        return
    measured = [r for _, rows in runs for r in rows]
    yield from _robots(runs)
    ratios = [r for r in _of_kind(Result, measured) if r.theirs is not None]
    losses = _by_case(r for r in ratios if r.ratio < 1 and (r.target >= 1 or "mujoco" in r.case))
    losses = [f"{case} ({'; '.join(r.model for r in rows)})" for case, rows in losses.items()]
    yield f"**Where kinegrad loses:** {'; '.join(losses) or 'in none of these cases'}."
    (DOCS / "images").mkdir(exist_ok=True)
    if ratios := [r for r in ratios if not _is_robot_case(r)]:
        _plot_ratios(ratios, DOCS / f"images/ratios-{platform}.png")
        yield f"![Each other ratio, with its target as a mark](images/ratios-{platform}.png)"
    if growths := _of_kind(Growth, measured):
        _plot_growth(growths, DOCS / f"images/growth-{platform}.png")
        yield f"![Time and memory against size](images/growth-{platform}.png)"
    by_provenance, by_title = {}, {}
    for provenance, rows in runs:
        by_provenance.setdefault(provenance, []).extend(r for r in rows if not _is_robot_case(r))
    for provenance, rows in by_provenance.items():
        for title, table in _tables(rows):
            by_title.setdefault(title, []).extend([f"Measured at {provenance}.", table])
    for title, parts in by_title.items():
        yield from (f"### {title}", *parts)


def write():
    path = DOCS / "performance.md"
    before, rest = path.read_text().split(BEGIN)
    parts = [part for platform in ("cpu", "gpu") for part in _section(platform)]
    path.write_text(before + "\n\n".join([BEGIN, *parts, END]) + rest.split(END)[1])
