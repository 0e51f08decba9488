"""A plan against packing in order. This loads the planner, so `inspect` does not import it."""

from packprep.config import PlanConfig
from packprep.planner import in_order_schedule
from packprep.schedule import Schedule
from packprep.simulator import simulate


def in_order_time(schedule: Schedule, config: PlanConfig) -> float:
    """The simulated time of the same pieces, shuffled and packed in order."""
    return float(simulate(in_order_schedule(schedule.lengths, config), config).steps.sum())
