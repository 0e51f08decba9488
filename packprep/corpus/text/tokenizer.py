"""A Hugging Face tokenizer, set to give each text's own tokens: none added, cut or padded."""

import inspect
import json
import os
from functools import cached_property, lru_cache
from threading import Lock
from typing import Any

import xxhash

from packprep.corpus.text.engines import Engine, PythonEngine, RustEngine, fastest_engine
from packprep.corpus.vocabulary import hash_vocabulary
from packprep.errors import ConfigError
from packprep.storage.hub_names import split_revision

_PROBE = "A short text, to probe with."


def absolute_if_local(name: str) -> str:
    """An absolute path, or else the name. A local path wins over a hub name."""
    path = os.path.expanduser(name)
    return os.path.abspath(path) if os.path.exists(path) else name


def load_tokenizer(name: str, trust_remote_code: bool) -> "Tokenizer":
    """Loaded once in each process, and again if its folder changes."""
    place = absolute_if_local(name)
    entries = os.scandir(place) if os.path.isdir(place) else ()
    stats = ((entry.name, entry.stat()) for entry in entries if entry.is_file())
    stamp = frozenset((file, stat.st_size, stat.st_ctime_ns) for file, stat in stats)
    return _cached(place, trust_remote_code, stamp)


@lru_cache(maxsize=4)
def _cached(place: str, trust_remote_code: bool, stamp: object) -> "Tokenizer":
    return Tokenizer(place, trust_remote_code)


class Tokenizer:
    """Safe to call from several threads."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        self.name = name
        loaded = _load(name, trust_remote_code)
        self.loaded = loaded
        model: Any = getattr(getattr(loaded, "backend_tokenizer", None), "model", None)
        if getattr(model, "dropout", None):  # random merges: no two runs would agree
            model.dropout = None
        bare = loaded.encode(_PROBE, add_special_tokens=False, verbose=False)
        framed = loaded.encode(_PROBE, verbose=False)
        if not set(bare) - set(loaded.all_special_ids):
            raise ConfigError(
                f"{name}: the tokenizer has no vocabulary. Give --tokenizer a folder that has "
                "its files, such as tokenizer.json."
            )
        start = next((n for n in range(len(framed)) if framed[n : n + len(bare)] == bare), None)
        if start is None:
            raise ConfigError(
                f"{name}: the tokenizer changes a text's tokens when it adds BOS and EOS. "
                "Tokenize the corpus yourself."
            )
        self.opening: list[int] = framed[:start]  # what it puts before a text: BOS, or nothing
        self.closing: list[int] = framed[start + len(bare) :]
        if not self.closing and loaded.eos_token_id is not None:
            self.closing = [loaded.eos_token_id]
        self.opening_text: str = loaded.decode(self.opening)
        added = loaded.added_tokens_decoder.values()
        self.specials = {token.content for token in added if token.special}
        self._probe_ids = list(bare)
        self._backend = _plain_backend(loaded)
        self._fastest: Engine | None = None
        self._loading = Lock()

    @cached_property
    def vocabulary(self) -> str:
        return hash_vocabulary(self.loaded.get_vocab())

    @cached_property
    def ids(self) -> set[int]:
        return set(self.loaded.get_vocab().values())

    def fingerprint(self) -> str:
        if self._backend:
            content = self._backend.to_str()
        else:
            code = inspect.getsource(inspect.getmodule(self.loaded) or type(self.loaded))
            content = json.dumps([code, self.vocabulary, self._probe_ids])
        frame = [self.opening, self.closing, self.loaded.split_special_tokens]
        frame.append(self.loaded.special_tokens_map)
        return xxhash.xxh3_128_hexdigest((content + json.dumps(frame, sort_keys=True)).encode())

    def engine(self, needs_reference: bool) -> Engine:
        """The fast one takes seconds to load, so that is done once, and only to tokenize."""
        if not self._backend:
            return PythonEngine(self.loaded)
        if needs_reference:
            return RustEngine(self._backend)
        with self._loading:
            if self._fastest is None:
                self._fastest = fastest_engine(self._backend)
            return self._fastest

    def decode(self, ids: list[int]) -> str:
        unknown = set(ids) - self.ids
        if unknown:  # transformers would pass over them
            raise ConfigError(
                f"The tokenizer has no token {min(unknown)}, so it is not this plan's. Pass the "
                "right one with --tokenizer, or pass --ids."
            )
        return str(self.loaded.decode(ids, clean_up_tokenization_spaces=False))


def _plain_backend(loaded: Any) -> Any:
    """The Rust tokenizer, if calling that is all that `loaded` does."""
    from transformers import TokenizersBackend

    methods = "__call__", "encode", "_encode_plus"
    if any(getattr(type(loaded), n, None) is not getattr(TokenizersBackend, n) for n in methods):
        return None
    backend = loaded.backend_tokenizer
    backend.no_truncation()
    backend.no_padding()
    backend.post_processor = None  # it would also trim spaces off the tokens' places
    backend.encode_special_tokens = loaded.split_special_tokens
    return backend


def _load(name: str, trust_remote_code: bool) -> Any:
    try:
        import jinja2  # noqa: F401  # transformers does not bring it, and chats need it
        from transformers import AutoTokenizer
    except ImportError:
        raise ConfigError(
            'A tokenizer needs transformers and jinja2. In packprep\'s clone: pip install ".[text]"'
        ) from None
    if os.path.isfile(name):
        raise ConfigError(f"{name}: this is a file. Give --tokenizer the folder that holds it.")
    place, pin = split_revision(name)
    if pin and os.path.exists(place):  # transformers would load the folder, whatever the revision
        raise ConfigError(f"{name}: a folder has no revisions. Leave it out, or rename {place}.")
    try:
        return AutoTokenizer.from_pretrained(
            place, trust_remote_code=trust_remote_code, mistral_format=False, **pin
        )
    except Exception as error:  # of any type, from the hub, the parsers or remote code
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause and not trust_remote_code:
            raise ConfigError(
                f"{name}: this tokenizer runs Python code of its own. Read that code, and if you "
                "trust it, pass --trust-remote-code."
            ) from None
        if os.path.isdir(name):
            problem = "the folder holds no tokenizer that can be loaded"
            remedy = "Give --tokenizer a folder from save_pretrained, or a hub name."
        else:
            problem = "no such folder, and the Hugging Face hub gave no tokenizer of that name"
            remedy = "Check the name and the network. A gated or private model needs HF_TOKEN."
        raise ConfigError(f"{name}: {problem} ({cause[:200]!r}). {remedy}") from None
