"""Whether a file is read for its token ids or for its text."""

import logging
from collections.abc import Collection, Sequence

from packprep.corpus.formats.id_bundles import find_sides
from packprep.corpus.samples import TOKENS
from packprep.errors import NoSamples
from packprep.settings.scan_config import ScanConfig, folded

_log = logging.getLogger("packprep")


def text_columns(
    names: Sequence[str], numeric: Collection[str], settings: ScanConfig, place: str
) -> list[str]:
    """The columns to tokenize, or none if the file's own token ids are to be read.

    With a tokenizer, text comes first: ids beside it may be another tokenizer's. `numeric` are
    the columns that hold lists of numbers.
    """
    if not settings.tokenizer:
        return []
    wanted = [folded(settings.column)] if settings.column else [TOKENS, "tokens"]
    ids = [n for n in names if folded(n) in wanted and (n in numeric or folded(n) == TOKENS)]
    ids = [name for name in ids if folded(name) not in settings.ignored]
    if ids and settings.column:
        return []
    sides = find_sides(names, (), settings)
    ids += [name for name in names if sides and folded(name) == sides.answers[0]]
    from packprep.corpus.encoders import load_encoder

    encoder = load_encoder(settings)
    try:
        chosen = encoder.columns(list(names), place)
    except NoSamples:
        if ids:
            return []
        raise
    if ids:
        is_side = sides and sides.answers[0]
        remedy = "leave --tokenizer out" if is_side else f"pass --column {ids[0]}"
        _log.warning(
            f"{place}: it has both text and token ids. The text is tokenized, and {ids[0]!r} and "
            f"its masks are not used. To use them instead, {remedy}."
        )
    return chosen
