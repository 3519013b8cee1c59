"""Finds the answer in a turn of a model that writes its reasoning into a channel of its own."""

import re
from os.path import commonprefix
from typing import NamedTuple

from reinforge.language.chat_template import ANSWER, ChatTemplate
from reinforge.language.messages import assistant

_REASONING = "REINFORGE_REASONING"
_CLOSING_TAG = re.compile(r"</\w+>|\[/\w+\]")


class Channels(NamedTuple):
    """The markers that divide a turn into reasoning and answer."""

    reasoning: str
    """The text that starts the reasoning."""
    answer: str
    """The text that starts the answer."""
    between: str
    """All that the model writes from the end of its reasoning to the start of its answer."""

    def answer_in(self, turn: str) -> str:
        """Returns the answer without the reasoning. A turn that is cut off within its reasoning has none."""
        if self.answer in turn:
            turn = turn.rpartition(self.answer)[2]
        return turn.partition(self.reasoning)[0]


# Most of Gemma 4's templates write reasoning only beside a tool call, so rendering an answer does not show it.
_GEMMA = Channels("<|channel>", "<channel|>", "<channel|>")


def channels_of(template: ChatTemplate, source: str) -> Channels | None:
    """Reads the channels from how the template writes an answer with and without reasoning.

    Tags such as `<think>` are no channel. They stay in the text, where a reward may look for them.
    """
    if _GEMMA.reasoning in source and _GEMMA.answer in source:
        return _GEMMA
    reasoned = assistant(ANSWER) | dict.fromkeys(["reasoning_content", "reasoning", "thinking"], _REASONING)
    asking = template.after_question(asks=True)
    plain = template.after_question(assistant(ANSWER))
    full = template.after_question(reasoned)
    start = len(commonprefix([asking, plain, full]))  # noqa: RUF071 - these are texts, not paths.
    opening, _, rest = full[start:].partition(_REASONING)
    between = rest.partition(ANSWER)[0].strip()
    if not between or not opening.strip() or _CLOSING_TAG.fullmatch(between):
        return None
    return Channels(opening.strip(), plain[start:].partition(ANSWER)[0].strip() or between, between)
