"""Runs that change: a plan that continues another, and one that holds samples out.

A *chain* is the plans of one run. `history` is what was trained before a plan, which that plan
stores. `progress` adds the plan's own first steps to it. `holdout` chooses samples by their
content. `selection` turns all this into what the planner takes, and `chain` finds earlier plans.
"""
