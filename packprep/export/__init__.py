"""A plan's packs in other trainers' formats, with an account of what those cannot keep."""
