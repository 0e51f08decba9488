"""What a check found, and the table of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from packprep.errors import PackprepError
from packprep.wording import printable

Result = Literal["ok", "not run", "FAILED"]
Check = Callable[[], str]  # it returns what it saw, and raises if that is wrong

HEADER = "| check | result | detail |\n|---|---|---|"
_LONGEST_DETAIL = 400
_NAMED_RANKS = 8


class NotRun(Exception):
    """The check does not apply here."""


@dataclass(frozen=True)
class Finding:
    result: Result
    detail: str

    @classmethod
    def of(cls, check: Check) -> Self:
        try:
            return cls("ok", check())
        except NotRun as reason:
            return cls("not run", str(reason))
        except PackprepError as error:
            return cls("FAILED", str(error))
        except Exception as error:  # of a kernel or a backend, which is what is being tried
            return cls("FAILED", f"{type(error).__name__}: {error}")

    def row(self, name: str) -> str:
        """In Markdown. The detail may quote a user's text, so it is code."""
        detail = printable(" ".join(self.detail.split()))[:_LONGEST_DETAIL]
        detail = detail.replace("|", "\\|").replace("`", "'")
        return f"| {name} | {self.result} | `{detail}` |"


def joined(by_rank: Sequence[Finding], must_agree: bool) -> Finding:
    """The worst result, with the ranks that had it unless all did."""
    for result in "FAILED", "not run":
        ranks = [rank for rank, finding in enumerate(by_rank) if finding.result == result]
        if len(ranks) == len(by_rank):
            return by_rank[0]
        if ranks:
            first = by_rank[ranks[0]]
            named = ", ".join(map(str, ranks[:_NAMED_RANKS]))
            more = f" and {len(ranks) - _NAMED_RANKS} more" if ranks[_NAMED_RANKS:] else ""
            return Finding(first.result, f"rank {named}{more}: {first.detail}")
    for rank, finding in enumerate(by_rank):
        if must_agree and finding != by_rank[0]:
            return Finding("FAILED", f"rank 0: {by_rank[0].detail}; rank {rank}: {finding.detail}")
    return by_rank[0]
