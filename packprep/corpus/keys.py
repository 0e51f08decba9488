"""Every key that is known to change what is learned, in one table.

The spellings are those of TRL, axolotl, LLaMA-Factory, ms-swift, verl, NeMo, torchtune,
open-instruct, and the fine-tuning formats of OpenAI, Mistral, Together and Fireworks. A key of this
table is honoured or refused. Any other key is listed as not used.
"""

import re
from enum import Enum, Flag, auto
from functools import cache, lru_cache

from packprep.settings.scan_config import folded


class Place(Flag):
    ROW = auto()  # of text or of a chat
    IDS = auto()  # a row of token ids
    TURN = auto()
    PART = auto()  # of a turn's content


class Meaning(Enum):
    # These are honoured.
    SWITCH = auto()  # 1 or true to train on it, and 0 or false not to
    WEIGHT = auto()  # a switch that, on a row or a turn, may also be any number above 0
    INVERTED_SWITCH = auto()
    SPANS = auto()  # of a turn's content, each with a switch
    REASONING_SPANS = auto()
    MASKED_SPEAKERS = auto()
    ONLY_LAST = auto()
    MASK = auto()  # a switch for each token. Beside text it is refused
    SYSTEM = auto()
    INPUT = auto()  # more of the prompt
    HISTORY = auto()
    TOOLS = auto()
    DOCUMENTS = auto()
    VARIABLES = auto()  # for the chat template
    PAYLOAD = auto()  # it goes to the template as it is, and the template must write it
    # These make bundles, and are refused in a row that cannot be one.
    VERDICT = auto()  # false marks an answer to learn to avoid
    PREFERENCE = auto()
    # These are refused.
    MEDIA = auto()
    LOOSE_ANSWER = auto()  # beside a chat that lacks its last answer
    LOOSE_PROMPT = auto()  # beside an answer whose own prompt lacks it
    PROMPT_LENGTH = auto()  # beside token ids that have no mask
    OTHER_RULE = auto()  # another trainer's rule for targets, or one whose sense is in doubt


# With --processor, these are taken out of a row before it is read.
IMAGE_KEYS = "image", "images", "image_url", "image_urls", "image_path", "image_paths"

_ROWS = Place.ROW | Place.IDS
_EVERYWHERE = _ROWS | Place.TURN | Place.PART

_TABLE = [
    (Meaning.SWITCH, _EVERYWHERE, "weight train training trainable loss loss_weight loss_scale"),
    (Meaning.SWITCH, _EVERYWHERE, "has_loss train_on step_loss_mask"),
    (Meaning.SWITCH, _ROWS, "sample_weight example_weight loss_multiplier"),
    (Meaning.SWITCH, Place.TURN | Place.PART, "loss_mask label"),
    (Meaning.WEIGHT, _ROWS | Place.TURN, "weight loss_weight loss_scale"),
    (Meaning.WEIGHT, _ROWS, "sample_weight example_weight loss_multiplier"),
    (Meaning.INVERTED_SWITCH, _EVERYWHERE, "masked"),
    (Meaning.SPANS, Place.TURN, "train_detail training_detail train_details"),
    (Meaning.REASONING_SPANS, Place.TURN, "reasoning_train_detail reasoning_training_detail"),
    (Meaning.MASKED_SPEAKERS, Place.ROW, "mask"),
    (Meaning.ONLY_LAST, Place.ROW, "only_last"),
    (Meaning.MASK, Place.ROW, "labels loss_mask completion_mask assistant_masks"),
    (Meaning.MASK, _ROWS, "assistant_mask assistant_tokens_mask completion_masks loss_masks"),
    (Meaning.MASK, _ROWS, "response_mask label_mask labels_mask token_loss_mask train_mask"),
    (Meaning.MASK, _ROWS, "weights loss_weights token_weights"),
    (Meaning.MASK, Place.IDS, "loss_weight loss_scale"),  # where they are lists
    (Meaning.SYSTEM, Place.ROW, "system system_prompt system_message system_instruction"),
    (Meaning.INPUT, Place.ROW, "input context"),
    (Meaning.HISTORY, Place.ROW, "history"),
    (Meaning.TOOLS, Place.ROW, "tools functions available_tools"),
    (Meaning.DOCUMENTS, Place.ROW, "documents"),
    (Meaning.VARIABLES, Place.ROW, "chat_template_kwargs"),
    (Meaning.PAYLOAD, Place.TURN, "function_calls functions tools tool_responses content_blocks"),
    (Meaning.PAYLOAD, Place.TURN, "tool_call tool_plan reasoning_details thought documents"),
    (Meaning.VERDICT, _ROWS, "label kto_tag kto_label"),
    (Meaning.PREFERENCE, Place.ROW, "chosen rejected chosen_response rejected_response"),
    (Meaning.PREFERENCE, Place.ROW, "chosen_messages rejected_messages completions"),
    (Meaning.PREFERENCE, Place.ROW, "positive_messages negative_messages"),
    (Meaning.PREFERENCE, Place.ROW, "preferred_output non_preferred_output"),
    (Meaning.PREFERENCE, Place.ROW, "preferred_completion non_preferred_completion"),
    (Meaning.PREFERENCE, Place.IDS, "chosen_input_ids rejected_input_ids chosen_ids rejected_ids"),
    (Meaning.MEDIA, _EVERYWHERE, " ".join(IMAGE_KEYS)),
    (Meaning.MEDIA, _EVERYWHERE, "audio audios audio_url audio_path input_audio"),
    (Meaning.MEDIA, _EVERYWHERE, "video videos video_url video_path"),
    (Meaning.MEDIA, _ROWS, "pixel_values pixel_values_videos image_grid_thw input_features"),
    (Meaning.LOOSE_ANSWER, Place.ROW, "completion response output answer"),
    (Meaning.LOOSE_PROMPT, Place.IDS, "prompt_input_ids prompt_ids prompts"),
    (Meaning.LOOSE_PROMPT, Place.ROW, "question query problem"),
    (Meaning.PROMPT_LENGTH, Place.IDS, "answer_start_idx prompt_length prompt_len"),
    (Meaning.OTHER_RULE, Place.ROW, "train_on_inputs train_on_eos roles_to_train add_eos"),
    (Meaning.OTHER_RULE, Place.IDS, "target_logprobs"),
    (Meaning.OTHER_RULE, Place.TURN | Place.PART, "mask kto_tag kto_label"),
    (Meaning.OTHER_RULE, Place.ROW | Place.PART, "train_detail training_detail train_details"),
]


# The better answer and the worse. In ms-swift's rows, the better one ends the messages.
PAIRS = [
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("chosen_messages", "rejected_messages"),
    ("preferred_output", "non_preferred_output"),
    ("preferred_completion", "non_preferred_completion"),
    ("messages", "rejected_messages"),
    ("messages", "rejected_response"),
]
# The values that travel with a bundle's branches. Beside a flat sample they are not used.
_VALUE_SPELLINGS = {
    "reward": "reward rewards",
    "advantage": "advantage advantages",
    "score": "score scores rating ratings",
    "margin": "margin",
    "ref_logps": "ref_logps ref_logp ref_logprob ref_logprobs",
    "old_logps": "old_logps old_logp old_logprob old_logprobs",
}


def _value_keys() -> dict[str, tuple[str, int | None]]:
    found: dict[str, tuple[str, int | None]] = {}
    for name, spellings in _VALUE_SPELLINGS.items():
        for word in spellings.split():
            found[word] = name, None
            for index, side in enumerate(PAIRS[0]):
                inside = word.replace("_", f"_{side}_")  # as in ref_chosen_logps
                sided = {f"{side}_{word}", f"{word}_{side}", inside} - {word}
                found |= dict.fromkeys(sided, (name, index))
    return found


VALUES = _value_keys()  # each with its value's name, and in a pair the branch that it is of

_BETWEEN_WORDS = re.compile(r"[-_ ]")
_KNOWN = [*(name for *_, names in _TABLE for name in names.split()), *VALUES]
_BY_LETTERS = {_BETWEEN_WORDS.sub("", name): name for name in _KNOWN}


@lru_cache(maxsize=4096)
def key_of(name: str) -> str:
    """The table's key for "Loss Weight" or "lossWeight", and any other name in lower case."""
    return _BY_LETTERS.get(_BETWEEN_WORDS.sub("", folded(name)), folded(name))


def ignored_keys(names: tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(key_of, names))


@cache
def keys(place: Place, meaning: Meaning | None = None) -> tuple[str, ...]:
    """Those that have this meaning in this place. Without a meaning, all of the place's."""
    rows = [names for means, where, names in _TABLE if place in where and meaning in (None, means)]
    return tuple(dict.fromkeys(" ".join(rows).split()))


def or_ignore(*names: str) -> str:
    """The end of a refusal: the flag with which a user goes on without these keys."""
    flags = " ".join(f"--ignore-key {name}" for name in names)
    return f"To go on as if the row lacked {'them' if names[1:] else 'it'}, pass {flags}."
