"""Tiny random vision models, with their processors' files as the hub has them."""

import json
from dataclasses import replace
from pathlib import Path

import torch
from PIL import Image
from scripted import play
from tiny import make_tokenizer, whole_prompts
from toy_envs import noise
from transformers import AutoConfig, AutoModelForImageTextToText

from roll.algo.samples import to_samples
from roll.model.images import load_processor

SMOL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
QWEN = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
GEMMA = {"image_token": "<image_soft_token>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
TOWER = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "image_size": 16,
    "patch_size": 4,
}
QWEN_TOWER = {"depth": 2, "num_heads": 1, "patch_size": 4, "intermediate_size": 32}
FAMILIES = ["idefics3", "smolvlm", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "gemma3"]


def template(image):
    return (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
        f"{{{{ '{image}' if part.type == 'image' else part.text }}}}{{% endfor %}}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


def make_vision_model(folder, family, tokenizer=None, **text):
    if "qwen" in family:
        special, image, named = QWEN, "<|vision_start|><|image_pad|><|vision_end|>", {}
    elif family == "gemma3":
        special, image, named = GEMMA.values(), "<boi>", {"extra_special_tokens": GEMMA}
    else:
        special, image, named = SMOL, "<image>", {}
    tokenizer = tokenizer or make_tokenizer(template(image), ["<|im_start|>", *special], **named)
    ids = tokenizer.convert_tokens_to_ids(list(special))
    text = {
        "vocab_size": len(tokenizer),
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "initializer_range": 0.1,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    } | text
    if "qwen" in family:
        text["rope_parameters"] = {
            "rope_type": "default",
            "rope_theta": 100.0,
            "mrope_section": [4, 6, 6],
        } | ({"mrope_section": [6, 5, 5], "mrope_interleaved": True} if "3" in family else {})
        tower = {
            "qwen2_vl": {"embed_dim": 32, "hidden_size": 64},
            "qwen2_5_vl": {
                "hidden_size": 32,
                "out_hidden_size": 64,
                "window_size": 16,
                "fullatt_block_indexes": [1],
            },
            "qwen3_vl": {
                "hidden_size": 32,
                "out_hidden_size": 64,
                "num_position_embeddings": 16,
                "deepstack_visual_indexes": [0],
            },
        }[family] | QWEN_TOWER
        names = ["image_token_id", "vision_start_token_id", "vision_end_token_id", "video_token_id"]
        shape = dict(zip(names, ids, strict=True))
        kind, own = "Qwen2VL", {}
        images = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    elif family == "gemma3":
        tower, kind, own = TOWER, "Gemma3", {"image_seq_length": 4}
        names = ["image_token_index", "boi_token_index", "eoi_token_index"]
        shape = dict(zip(names, ids, strict=True)) | {"mm_tokens_per_image": 4}
        images = {"size": {"height": 16, "width": 16}}
    else:
        tower, own = TOWER, {"image_seq_len": 4}
        kind = {"idefics3": "Idefics3", "smolvlm": "SmolVLM"}[family]
        shape = {"image_token_id": ids[0], "scale_factor": 2, "pad_token_id": None}
        images = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, **shape)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():  # or an image would barely count
        if parameter.ndim > 1 and "language" not in name and "text" not in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    images["image_processor_type"] = f"{kind}ImageProcessor"
    Path(folder, "preprocessor_config.json").write_text(json.dumps(images))
    Path(folder, "processor_config.json").write_text(json.dumps(own))
    return str(folder)


@torch.no_grad()
def largest_gap(folder, run, episodes, temperature):
    """Against transformers' own pass over what the run folder holds."""
    model, processor = AutoModelForImageTextToText.from_pretrained(folder), load_processor(folder)
    whole = {"do_image_splitting": False} if hasattr(processor, "fake_image_token") else {}
    gaps, token = [], model.config.image_token_id
    for episode in episodes:
        images = []
        for prompt, turn in whole_prompts(episode):
            images += [Image.open(Path(run, path)) for path in turn.get("images", [])]
            ids = torch.tensor([prompt + turn["reply_ids"]])
            inputs = dict(processor.image_processor([images], return_tensors="pt", **whole))
            inputs.pop("num_crops", None)
            if not whole:
                name = (
                    "token_type_ids" if model.config.model_type == "gemma3" else "mm_token_type_ids"
                )
                inputs[name] = (ids == token).long()
            logits = model(input_ids=ids, **inputs).logits[0, len(prompt) - 1 : -1]
            logits[:, token] = -torch.inf
            plain = (logits / temperature).log_softmax(-1).gather(1, ids[:, len(prompt) :].T)
            gaps.append(float((plain.flatten() - torch.tensor(turn["logprobs"])).abs().max()))
    return max(gaps)


def vision_samples(folder):
    """They share an image and a prefix, meet one image on two branches, and one has no image."""
    shown = [[noise(0), "x"], [noise(0), noise(1, 32, 16)], [noise(2), [noise(0), "y"]], ["x", "y"]]
    samples = []
    for number, observations in enumerate(shown):
        episode, _ = play(folder, observations, [(70, 71), (72 + number,)], manager="vl_traj")
        turns = tuple(
            replace(turn, advantage=number - 1.2, value_target=0.3) for turn in episode.turns
        )
        samples += to_samples([replace(episode, turns=turns)])
    return samples
