"""Bundles: samples with several branches, which share a pack. Pure functions with no I/O.

`table` lists a corpus's branches as pieces. `sharing` finds their common prefixes, and `fitting`
applies `--overlong` and gives the planner each bundle as one part. `wholes` goes between a
schedule of such parts and one of their pieces. `packprep/branches.py` explains the layout.
"""
