"""The report as HTML that needs no other file, no script and no network."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from packprep.plan.stored import Plan
from packprep.report.advice import Advice, by_cause
from packprep.report.render import text as render
from packprep.report.render.forecast import forecast_lines, gain_lines
from packprep.report.render.stage import stage_lines
from packprep.report.render.svg import GRID, INK, MUTED, WIDTH, Chart
from packprep.report.stats import Stats

# Every rule is under one class, so that the report restyles nothing else in a notebook.
_STYLE = f"""
.packprep {{ max-width: {WIDTH}px; margin: auto; padding: 16px 24px 40px; background: #fff;
  color: {INK}; font: 15px/1.45 Helvetica, Arial, sans-serif; overflow-wrap: anywhere }}
.packprep h1 {{ font-size: 24px; margin: 12px 0 4px }}
.packprep h2 {{ font-size: 19px; margin: 36px 0 8px; padding-bottom: 4px;
  border-bottom: 2px solid {INK} }}
.packprep p {{ margin: 8px 0 }}
.packprep .note, .packprep th {{ color: {MUTED}; font-weight: normal; font-size: 13px }}
.packprep .cards {{ display: flex; flex-wrap: wrap; gap: 10px; margin: 16px 0 }}
.packprep .cards div {{ flex: 1 1 130px; padding: 10px 14px; background: #f3f6f9 }}
.packprep .cards b {{ display: block; font-size: 26px }}
.packprep svg {{ display: block; width: 100%; height: auto; margin: 12px 0 }}
.packprep table {{ border-collapse: collapse; width: 100%; margin: 8px 0 }}
.packprep td, .packprep th {{ padding: 4px 10px; border-bottom: 1px solid {GRID};
  text-align: left; vertical-align: baseline }}
.packprep th {{ white-space: nowrap }}
.packprep .numbers tr > * + * {{ text-align: right; white-space: nowrap }}
.packprep .advice {{ margin: 10px 0; padding: 4px 14px; background: #fdf5e9;
  border-left: 4px solid #e08a2e }}
"""
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def document(plan: Plan, body: str) -> str:
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<link rel="icon" href="data:,">\n'  # or a browser would ask for one
        f"<title>{escape(render.heading(plan))}</title></head>\n<body>{body}</body></html>\n"
    )


def body(plan: Plan, stats: Stats, advice: Sequence[Advice], charts: dict[str, Chart]) -> str:
    manifest = plan.manifest
    config = manifest.settings
    facts = (
        f"<tr><th>{a}</th><td>{escape(b)}</td></tr>" for a, b in render.contents(manifest, stats)
    )
    parts = [
        "<h1>packprep report</h1>",
        _note(render.heading(plan)),
        f'<div class="cards">{"".join(_cards(stats, loose=config.pp > 1))}</div>',
        *(
            _tag("p", f"Simulated: {line}" if not number else line)
            for number, line in enumerate(gain_lines(manifest))
        ),
        *(_tag("p", line) for line in forecast_lines(manifest)),
        f"<table>{''.join(facts)}</table>",
        *(_tag("p", line) for line in [*manifest.counts.changes(), *stage_lines(manifest)]),
        *(_tag("p", line) for line in render.drift_warning(manifest, stats)),
        *_advice(advice),
        "<h2>Time</h2>",
        _note(f"{render.simulation(config)}. No time on this page was measured on a GPU."),
        *(charts[name].svg for name in ("time", "step_times", "typical_step", "worst_step")),
        _note("The steps of lowest balance. packprep inspect PLAN --step K shows any step."),
        _table(render.worst_rows(manifest, stats)),
        "<h2>Lengths</h2>",
        charts["lengths"].svg,
        charts["length_mix"].svg,
        "<h2>Sources</h2>",
        charts["source_mix"].svg if "source_mix" in charts else "",
        _note(f"{render.sources_heading(config)}."),
        _table(render.source_rows(config, stats)),
    ]
    # A notebook would take the text between two dollar signs for a formula.
    opening = f'<div class="packprep tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>'
    return "\n".join([opening, *parts, "</div>"])


def _cards(stats: Stats, loose: bool) -> Iterator[str]:
    bound = "no plan's efficiency is higher" + ("; loose for a pipeline" if loose else "")
    cards = [
        ("efficiency", f"{stats.efficiency:.1%}", "of the simulated time goes into real tokens"),
        ("bound", f"{stats.best_efficiency:.1%}", bound),
        ("balance", f"{stats.balance:.1%}", "of the simulated time, ranks are busy"),
        ("fill", f"{stats.fill:.1%}", "of the packs' capacity is real tokens"),
        ("drift", f"{stats.drift:.2f}", "times a plain shuffle's skew in a step's lengths"),
    ]
    for name, value, meaning in cards:
        yield f'<div>{name}<b>{value}</b><span class="note">{meaning}</span></div>'


def _advice(advice: Sequence[Advice]) -> Iterator[str]:
    if advice:
        yield "<h2>Advice</h2>"
        yield _note("Each gain is an estimate of the simulated speed, for that change alone.")
    for cause, tips in by_cause(advice).items():
        remedies = (
            f"<p>{_tag('code', tip.flags)}: <b>about {tip.gain:.0%} faster.</b> "
            f"{escape(tip.price)}</p>"
            for tip in tips
        )
        yield f'<div class="advice">{_tag("p", cause)}{"".join(remedies)}</div>'


def _table(rows: render.Rows) -> str:
    def line(cells: Iterable[str], tag: str) -> str:
        return f"<tr>{''.join(_tag(tag, cell) for cell in cells)}</tr>"

    lines = line(rows[0], "th") + "\n".join(line(row, "td") for row in rows[1:])
    return f'<table class="numbers">{lines}</table>'


def _note(text: str) -> str:
    return f'<p class="note">{escape(text)}</p>'


def _tag(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"
