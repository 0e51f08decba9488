"""The names in the folders that packprep writes, by which a search for corpus files knows them."""

MANIFEST = "manifest.json"
PACKS = "packs"
STORE = "token-store.json"
SKIPPED = "skipped.jsonl"
WORK = ".packprep-work"  # in a plan's folder, while it is made
ENTRIES = "tokens"  # in a token store
HOLDOUT = "holdout"  # a plan within a plan
HISTORY = ".history"  # after a plan's id


def history_name(plan_id: str) -> str:
    return plan_id + HISTORY
