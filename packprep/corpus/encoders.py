"""The encoder that a scan's settings call for: of text, or of text with images."""

from functools import lru_cache
from threading import Lock

from packprep.corpus.keys import ignored_keys
from packprep.corpus.text.encoder import Encoder
from packprep.corpus.text.rows import Rules
from packprep.corpus.text.template.jinja import read_template
from packprep.corpus.text.tokenizer import load_tokenizer
from packprep.settings.scan_config import ScanConfig

_LOADING = Lock()
_cached = lru_cache(maxsize=4)(Encoder)


def load_encoder(settings: ScanConfig, home: str | None = None) -> Encoder:
    """Loaded once in each process, and again if the tokenizer's folder or the template changes.

    `home` is the folder that the paths of images are relative to.
    """
    name = settings.tokenizer or settings.processor
    assert name, "only text needs an encoder"
    template = settings.chat_template and read_template(settings.chat_template)
    rules = Rules(
        column=settings.column,
        ignored=ignored_keys(settings.ignore_keys),
        trains_all=settings.targets == "all",
        turns=settings.turns,
        bundle_by=settings.bundle_by,
        needs_reference=settings.reference_tokenizer,
    )
    with _LOADING:
        tokenizer = load_tokenizer(name, settings.trust_remote_code)
        if not settings.processor:
            return _cached(tokenizer, template, rules, settings.append_eos)
        from packprep.corpus.images.processor import require_pillow

        require_pillow()
        from packprep.corpus.images.encoder import cached_encoder

        pixels = settings.min_pixels, settings.max_pixels
        return cached_encoder(tokenizer, template, rules, settings.append_eos, pixels).at(home)
