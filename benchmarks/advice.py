"""Follow each piece of `inspect`'s advice, and compare its estimated gain with the planned one."""

import numpy as np
from cases import case_parser, read_cases

from packprep import PlanConfig, make_schedule
from packprep.report.advice import advise
from packprep.report.stats import measure
from packprep.report.survey import Survey

LAYOUTS = (
    "512:8:1",
    "32768:2:8",
    "32768:32:1:1",
    "32768:4:2:8:pp=4",
    "32768:16:1:no_shuffle:window=1",
    "32768:16:1:global_batch_size=256",
    "32768:4:8:global_batch_size=512",
    "32768:8:1:global_batch_size=128:sync=step",
    "32768:4:2:global_batch_size=256:pp=4",
    "32768:8:1:global_batch_size=256:scheduler=dp_balanced",
)


def main() -> None:
    errors = []
    for name, lengths, config in read_cases(case_parser(__doc__, 20_000, *LAYOUTS).parse_args()):
        schedule = make_schedule(lengths, config)
        stats, survey = measure(schedule, config), Survey(config, schedule.steps, len(lengths))
        survey.add(schedule)
        print(name)
        for advice in advise(stats, survey):
            other = PlanConfig.from_json(config.to_json() | advice.settings)
            gain = stats.time / measure(make_schedule(lengths, other), other).time - 1
            errors.append(abs((1 + advice.gain) / (1 + gain) - 1))
            print(f"  estimated {advice.gain:6.1%}  planned {gain:6.1%}  {advice.flags}")
    if errors:
        median, worst = np.median(errors), max(errors)
        print(f"{len(errors)} simulated speeds: median error {median:.1%}, worst {worst:.1%}")


if __name__ == "__main__":
    main()
