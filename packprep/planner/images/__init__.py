"""Plan pieces with images. A rank waits for the slowest encoder, and then for the slowest model.

The usual planner goes first, and sees only tokens. `steps` then deals its pieces to steps anew
where it may, and `placing` puts each step's pieces in packs, by both costs.
"""
