"""Tiny processors and models that take images, and made-up chats for them."""

import io
import random
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers as hf
import trl
from PIL import Image, ImageOps
from tokenizers import Tokenizer

from support.tiny_tokenizer import _trained

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 400}
TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "pad_token_id": 0}
VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 4}
KINDS = "qwen2", "qwen3", "smolvlm", "gemma3", "llava"


def _tokenizer(specials, **named):
    backend = Tokenizer.from_str(_trained())
    backend.add_special_tokens(specials)
    return hf.TokenizersBackend(
        tokenizer_object=backend, pad_token="<s>", eos_token="</s>", extra_special_tokens=named
    )


def _template(name):
    return (TEMPLATES / f"{name}.jinja").read_text()


def _qwen(kind):
    marks = ["im_start", "im_end", "vision_start", "vision_end", "image_pad", "video_pad"]
    size = {"shortest_edge": 128, "longest_edge": 1600}
    parts = {
        "image_processor": hf.Qwen2VLImageProcessorPil(patch_size=4, size=size),
        "tokenizer": _tokenizer([f"<|{mark}|>" for mark in marks]),
        "chat_template": _template("qwen2_5_vl" if kind == "qwen2" else "qwen3_vl"),
    }
    made = hf.Qwen2VLProcessor if kind == "qwen2" else hf.Qwen3VLProcessor
    with mock.patch.object(made, "check_argument_for_proper_class"):  # videos need torchvision
        return made(**parts, video_processor=None)


@cache
def processor_of(kind):
    if kind.startswith("qwen"):
        return _qwen(kind)
    if kind == "smolvlm":
        tags = [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
        marks = ["<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>"]
        sizes = {"size": {"longest_edge": 42}, "max_image_size": {"longest_edge": 16}}
        images = hf.Idefics3ImageProcessorPil(**sizes)
        return hf.Idefics3Processor(images, _tokenizer(marks + tags), 4, _template("smolvlm"))
    if kind == "gemma3":
        marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        marks["image_token"] = "<image_soft_token>"
        tokenizer = _tokenizer(["<start_of_turn>", "<end_of_turn>", *marks.values()], **marks)
        images = hf.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
        return hf.Gemma3Processor(images, tokenizer, _template("gemma3"), 4)
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    tokenizer = _tokenizer(["<image>", "<end_of_utterance>"])
    rule = {"num_additional_image_tokens": 1, "chat_template": _template("smolvlm")}
    return hf.LlavaProcessor(images, tokenizer, 4, "default", **rule)


def save_processor(kind, folder="processor"):
    processor = processor_of(kind)
    parts = [name for name in processor.get_attributes() if getattr(processor, name) is not None]
    with mock.patch.object(type(processor), "get_attributes", lambda *_: parts):
        processor.save_pretrained(folder)
    return folder


def config_of(kind):
    ids = processor_of(kind).tokenizer.convert_tokens_to_ids
    if kind.startswith("qwen"):
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
        text = TEXT | {"rope_parameters": rope}
        vision = {"depth": 1, "num_heads": 2, "patch_size": 4}
        marks = {"image_token_id": ids("<|image_pad|>"), "video_token_id": ids("<|video_pad|>")}
        if kind == "qwen2":
            vision |= {"embed_dim": 16, "hidden_size": 32}
            return hf.Qwen2VLConfig(text_config=text, vision_config=vision, **marks)
        vision |= {"hidden_size": 16, "intermediate_size": 24, "out_hidden_size": 32}
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
        return hf.Qwen3VLConfig(text_config=text | {"head_dim": 16}, vision_config=vision, **marks)
    if kind == "gemma3":
        layers = {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
        return hf.Gemma3Config(
            text_config=TEXT | layers | {"head_dim": 16},
            vision_config=VISION | {"vision_use_head": False},
            mm_tokens_per_image=4,
            image_token_index=ids("<image_soft_token>"),
        )
    parts = {"text_config": TEXT | {"model_type": "llama"}, "vision_config": dict(VISION)}
    if kind == "smolvlm":
        return hf.SmolVLMConfig(**parts, image_token_id=ids("<image>"), pad_token_id=0)
    return hf.LlavaConfig(**parts, image_token_index=ids("<image>"), vision_feature_layer=-1)


def model_of(kind):
    """Gemma's projector starts as zeros, and all start so small that positions hardly count."""
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config_of(kind))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model


def picture(rng, width, height, mode="RGB"):
    noise = np.random.default_rng(rng.randrange(2**32)).integers(256, size=(height, width, 4))
    return (
        Image.fromarray(noise.astype(np.uint8))
        .convert("RGB" if mode == "CMYK" else mode)
        .convert(mode)
    )


def chat(rng, paths):
    """In TRL's layout."""

    def text():
        return {"type": "text", "text": "".join(rng.choices("abc", k=rng.randint(1, 12)))}

    asked = [text(), *({"type": "image"} for _ in paths)]
    rng.shuffle(asked)
    messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": [text()]}]
    return {"messages": messages, "images": paths}


def chats(counts, seed=0):
    """With so many images each, which are saved in the folder `images`."""
    rng = random.Random(seed)
    Path("images").mkdir(exist_ok=True)
    rows = []
    for number, count in enumerate(counts):
        paths = [f"images/{seed}-{number}-{n}.png" for n in range(count)]
        for path in paths:
            picture(rng, rng.randint(5, 50), rng.randint(5, 50)).save(path)
        rows.append(chat(rng, paths))
    return rows


def processed(kind, row, **options):
    """As the whole processor makes it, of the decoded images."""
    processor = processor_of(kind)
    text = processor.apply_chat_template(row["messages"], tokenize=False)
    # Opened by its path, a turned grey TIFF is mapped, and Pillow then garbles it.
    files = [io.BytesIO(Path(path).read_bytes()) for path in row["images"]]
    images = [ImageOps.exif_transpose(Image.open(file)) for file in files]
    return processor(
        text=[text], images=[images] if images else None, return_tensors="pt", **options
    )


def loss_alone(model, kind, rows):
    """The mean over the answers and their end tokens, with each sample run alone."""
    losses = []
    for row in rows:
        inputs = processed(kind, row)
        ids = inputs["input_ids"][0]
        asked = processor_of(kind).apply_chat_template(
            row["messages"][:1], tokenize=False, add_generation_prompt=True
        )
        whole = processor_of(kind).apply_chat_template(row["messages"], tokenize=False)
        answer = len(processor_of(kind).tokenizer(whole.removeprefix(asked)).input_ids)
        logits = model(**inputs, use_cache=False).logits[0]
        own = torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")
        losses.append(own[-answer:-1])  # a line break follows the end token
    return torch.cat(losses).mean()
