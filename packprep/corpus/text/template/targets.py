"""From the marks on a chat's turns to the characters of its rendered text that are targets."""

from dataclasses import dataclass
from typing import Any

from packprep.corpus.text.marks import Span, subtract
from packprep.corpus.text.messages import CONTENT, Chat, Turn
from packprep.corpus.text.template.placing import Placer
from packprep.corpus.text.template.turns import Rendering, TurnFinder


@dataclass(frozen=True)
class SampleText:
    text: str
    targets: list[Span] | None  # None if all of it is
    off: list[Span]  # what a mark keeps out. A token that holds any of it is no target
    is_closed: bool = False  # the template has ended its last turn, so it needs no EOS
    trains_end: bool = True  # whether an EOS after it is a target
    weight: float = 1.0  # the row's
    turn_weights: tuple[tuple[Span, float], ...] = ()
    images: tuple[Any, ...] = ()

    def spans(self) -> list[Span]:
        """Those whose tokens must be known. Empty ones have none."""
        if not self.targets and not self.turn_weights:
            return []
        found = [*(self.targets or ()), *self.words_kept_out()]
        found += [span for span, _ in self.turn_weights]
        return [span for span in found if span[0] < span[1]]

    def words_kept_out(self) -> list[Span]:
        """`off` without its outer white space: a word's token holds the space before it."""
        spans = []
        for start, stop in self.off:
            text = self.text[start:stop]
            first = stop - len(text.lstrip())
            spans.append((first, first + len(text.strip())))
        return spans


def find_targets(
    chat: Chat, rendering: Rendering, answers: list[Span], finder: TurnFinder, trains_all: bool
) -> tuple[list[Span] | None, list[Span]]:
    """The `targets` and the `off` of the rendered chat.

    `answers` are the assistant's turns that differ from the rest: those that are trained on, or
    with `trains_all` those that are not. Marks within turns, and on others' turns, are placed here.
    """
    on = [(0, len(rendering.text))] if trains_all else answers
    off = answers if trains_all else []
    numbers = [n for n, turn in enumerate(chat.turns) if _needs_placing(turn, trains_all)]
    if numbers:
        placer = Placer(rendering, numbers)
    for number in numbers:
        turn = chat.turns[number]
        for key, stretch in turn.settled():
            start = placer.place(number, key, stretch.start)
            stop = placer.place(number, key, stretch.stop)
            if start is None or stop is None:
                continue
            if not stretch.is_on:
                off.append((start, stop))
            elif key in turn.stretches or not turn.is_assistant:
                on.append((start, stop))
        end = placer.place(number, CONTENT, len(turn.message[CONTENT]))
        if end is not None and not turn.is_assistant:
            spans = on if turn.is_trained else off
            spans.append(finder.end_token(rendering.text, end))
    if trains_all and not off:
        return None, []
    return (subtract(on, off) if off else on), off


def span_of_turn(number: int, turn: Turn, rendering: Rendering, finder: TurnFinder) -> Span:
    """Of one that is not the assistant's: its content and its end token."""
    placer = Placer(rendering, [number])
    start = placer.place(number, CONTENT, 0)
    end = placer.place(number, CONTENT, len(turn.message[CONTENT]))
    if start is None or end is None:
        return 0, 0
    return start, max(end, finder.end_token(rendering.text, end)[1])


def _needs_placing(turn: Turn, trains_all: bool) -> bool:
    if turn.is_assistant:
        return bool(turn.stretches) and turn.is_trained
    return turn.is_trained != trains_all or (bool(turn.stretches) and turn.is_trained)
