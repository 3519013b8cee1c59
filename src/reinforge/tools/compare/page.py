"""Lays out a comparison in HTML, for a file or a notebook. It has no scripts and loads nothing."""

from collections.abc import Iterator

from reinforge.core import markup
from reinforge.core.markup import Html, tag
from reinforge.envs.info import ONLY_AGENT
from reinforge.tools.compare import charts
from reinforge.tools.compare.outcomes import Outcomes
from reinforge.tools.compare.trace import EARNED, MOST_STEPS

_MOST_SIDE_BY_SIDE = 5
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Comparison</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; max-width: 1000px; margin: 2em auto; padding: 0 1em }
h2 { font-size: 1.45em; margin: .3em 0 } h3 { font-size: 1.2em; margin: 1.8em 0 .3em } p, li { color: #555 }
b { color: #222 }
table { border-collapse: collapse; margin: 1em 0 } th, td { padding: .3em 1.4em .3em 0; border-bottom: 1px solid #ddd }
</style>
"""


def _episode(found: Outcomes) -> Iterator[object]:
    traces = {name: found.traces[name] for name in found.ranked[:_MOST_SIDE_BY_SIDE] if found.traces[name].signals}
    if not traces:
        return
    first = next(iter(traces.values()))
    words = ["What each player earned, did and saw in the first episode."]
    if len(traces) < len(found.players):
        words.append(f"These are the best {len(traces)} players.")
    if any(len(found.players[name].scores) > 1 for name in traces):
        words.append("Of several seeds, the first is shown.")
    if first.agent != ONLY_AGENT:
        words.append(f"The agent is {first.agent}.")
    if any(len(trace.signals[EARNED]) > MOST_STEPS for trace in traces.values()):
        words.append(f"The plots end after {MOST_STEPS:,} steps.")
    if first.left_out:
        words.append(f"{first.left_out:,} further numbers, such as those of images or long arrays, are not drawn.")
    yield tag("h3", "One episode, side by side")
    yield " ".join(words)
    yield markup.plot(lambda figure: charts.side_by_side(figure, traces), "one episode of each player")


def sections_of(found: Outcomes) -> Iterator[object]:
    """Yields the parts for `markup.block`."""
    first, *others = found.headline
    yield tag("h2", first)
    for sentence in others:
        yield tag("p", tag("b", sentence))
    yield f"{found.setting} Higher is better."
    yield markup.table(*found.summary_table())
    if found.notes:
        yield tag("ul", *(tag("li", note) for note in found.notes))

    yield tag("h3", "How sure is the lead?")
    yield (
        "Players are compared episode by episode, so the luck that they share cancels out. Each interval allows for "
        "chance in the episodes, and with several seeds for chance in training. A clear lead has an interval above 0."
    )
    yield markup.table(*found.differences_table())
    yield markup.plot(lambda figure: charts.differences(figure, found), "each lead with its interval")

    yield tag("h3", "How much do episodes vary?")
    yield markup.histograms({name: found.players[name].scores.ravel() for name in found.ranked}, found.score_name)

    yield tag("h3", "The worst episodes")
    seeds = " Of several seeds, the lowest is shown." * any(len(own.scores) > 1 for own in found.players.values())
    yield f"Each player's worst episodes, with every player's {found.score_name} in them.{seeds}"
    yield markup.table(*found.worst_table())

    head, rows = found.infos_table()
    if rows:
        yield tag("h3", "What else was measured")
        yield "Each number in the env's info, added up over an episode: the mean, and the highest of any episode."
        yield markup.table(head, rows)
    yield from _episode(found)


def page_of(found: Outcomes) -> Html:
    """Returns the whole page."""
    return Html(_HEAD + markup.block(*sections_of(found)))
