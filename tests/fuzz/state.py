"""Fuzz the reader's state for ten minutes, with atheris: python -m fuzz.state, from tests/."""

from fuzz.campaign import fuzz

CURRENT = {"version": 1, "plan_id": "0123456789abcdef", "dp": 2, "cp": 1, "step": 3}
STEPS = 4


def check(state, _):
    from packprep.errors import PackprepError
    from packprep.runtime.replay.state import State, resumed

    for elastic in False, True:
        try:
            step, _ = resumed(state, State(**CURRENT), STEPS, elastic, None)
        except PackprepError as error:
            assert str(error).isprintable()
        else:
            assert type(state["step"]) is int
            assert 0 <= step == state["step"] <= STEPS
            same = ["dp", "cp"] * (not elastic)
            assert state["plan_id"].split()[0] == CURRENT["plan_id"]
            assert all(repr(state[name]) == repr(CURRENT[name]) for name in same)


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["packprep"]):
        import packprep.runtime.replay.state  # noqa: F401
    fuzz(check, [CURRENT, CURRENT | {"version": 2, "plan_id": "0123456789abcdef without 1-2"}])
