"""From lengths to a schedule. Pure functions with no I/O, and the only importer of numba.

`epochs` is the way in. `pieces` cuts overlong samples, and `chunks` divides a large corpus. Then
`token_budget` or `sample_count` makes the steps. `blend` draws from several sources first.
`rounds` comes before `epochs` where a run has a `backlog` or a ramp.
"""

from packprep.planner.rounds import make_schedule

__all__ = ["make_schedule"]
