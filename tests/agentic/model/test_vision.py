"""Tests training with images (`manager: vl_traj`), from an env's pixels to the gradient."""

import pickle
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from batches import EVERY_TERM, distance, sgd_gradient, with_sgd
from PIL import ExifTags, Image, ImageOps
from safetensors.torch import load_file
from scripted import play
from tiny import decided, read_metrics, replies_to, results
from tiny_vision import FAMILIES, SMOL, largest_gap, make_vision_model, vision_samples
from tokenizers import Tokenizer, models, pre_tokenizers
from toy_envs import noise
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from roll import ConfigError, RunError, read_episodes
from roll.envs.pictures import upright
from roll.envs.protocol import pictures, read_reset
from roll.errors import ProtocolError
from roll.model.images import load_processor
from roll.model.packing import make_packs
from roll.samplers.torch import kv_cache
from roll.samplers.torch.sampler import TorchSampler
from roll.types import Request, pictures_in, plain_ids

GALLERY = {"type": "toy_envs:Gallery", "manager": "vl_traj"}


@pytest.fixture(scope="module")
def seer(tmp_path_factory):
    return cache(lambda family: make_vision_model(tmp_path_factory.mktemp(family), family))


def prompts(folder, *observations, **settings):
    replies = [(70,)] * len(observations)
    _, requests = play(folder, list(observations), replies, manager="vl_traj", **settings)
    return [request.prompt for request in requests]


@pytest.mark.parametrize("family", FAMILIES)
def test_sampler_and_trainer_agree_with_transformers(train, seer, family):
    settings = {
        "algo": EVERY_TERM,
        "eval": {"every": 2},
        "trainer": {"lr": 0.003, "pack_tokens": 150},
    }
    run = train(GALLERY, seer(family), **settings)
    assert max(line["policy/logprob_gap"] for line in read_metrics(run)[1:]) < 1e-4
    assert largest_gap(seer(family), run, read_episodes(run, 1)[::2], 0.7) < 1e-4
    last = read_episodes(run, 2, "eval")
    assert largest_gap(f"{run}/model", run, last, 1.0) < 1e-4
    assert largest_gap(seer(family), run, last[:1], 1.0) > 0.01


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_the_tree_gives_the_gradient_of_the_models_own_pass(seer, family):
    samples = vision_samples(seer(family))
    gradients = [
        sgd_gradient(
            with_sgd(seer(family), env=GALLERY, algo=EVERY_TERM, trainer={"share_prefixes": share}),
            samples,
        )
        for share in (True, False)
    ]
    assert distance(gradients[0][0], gradients[1][0]) < 1e-5
    assert gradients[0][1]["tokens/computed"] < gradients[1][1]["tokens/computed"]


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_the_prompt_is_the_processors_own(seer, family):
    folder, shown = seer(family), [noise(0), noise(1, 32, 16), noise(2)]
    split = {"image_args": {"do_image_splitting": True}} if family == "idefics3" else {}
    ours = prompts(folder, ["x", shown[0]], shown[1:], template="a{observation}b", model=split)[1]
    processor = load_processor(folder)
    a, b, x, image = (*({"type": "text", "text": text} for text in "abx"), {"type": "image"})
    reply = {"type": "text", "text": processor.tokenizer.decode([70])}
    contents = {0: [a, x, image, b], 1: [reply], 2: [a, image, image, b]}
    messages = [{"role": ["user", "assistant"][i % 2], "content": c} for i, c in contents.items()]
    text = processor.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    theirs = processor(text=[text], images=[[*map(Image.fromarray, shown)]])["input_ids"][0]
    assert plain_ids(ours) == theirs
    assert pictures_in(pickle.loads(pickle.dumps(ours))) == pictures_in(ours)


def test_equal_text_with_other_images_shares_nothing_from_the_image_on(seer):
    folder = seer("idefics3")
    one, same, other = (prompts(folder, ["Row", noise(seed), "column"])[0] for seed in (0, 0, 1))
    assert plain_ids(one) == plain_ids(other)
    before = next(at for at, id in enumerate(one) if id < 0)
    [pack] = make_packs([one, same, other], 1000, share=True)
    assert pack.size == 2 * len(one) - before

    sampler = TorchSampler(decided(folder, env=GALLERY), folder)
    sampler.use_own_weights()
    computed, towers = [], []
    sampler._model.get_input_embeddings().register_forward_hook(
        lambda _, x, y: computed.append(y.shape[1])
    )
    sampler._model.model.vision_model.register_forward_hook(lambda *_: towers.append(1))
    greedy = {"max_new_tokens": 1, "stop_ids": frozenset(), "temperature": 0, "seed": 0}
    replies = replies_to(
        sampler, {i: Request(prompt=p, **greedy) for i, p in enumerate([one, same, other])}
    )
    assert (sum(computed), len(towers)) == (pack.size, 2)
    assert replies[0] == replies[1]
    assert abs(replies[0].logprobs[0] - replies[2].logprobs[0]) > 1e-3


def test_a_pass_may_end_inside_an_image(train, seer, monkeypatch):
    monkeypatch.setitem(kv_cache.TOKENS_AT_ONCE, "cpu", 5)
    run = train(GALLERY, seer("qwen3_vl"), max_steps=1, debug=False, eval={"every": 0})
    assert read_metrics(run)[1]["policy/logprob_gap"] < 1e-4


@pytest.mark.parametrize(("backend", "lora"), [("torch", None), ("deepspeed", {"rank": 2})])
@pytest.mark.parametrize("frozen", [False, True])
def test_the_tower_trains_unless_it_is_frozen(train, seer, backend, lora, frozen):
    folder, model = seer("idefics3"), {"freeze_vision": frozen, "lora": lora}
    run = train(
        GALLERY, folder, max_steps=1, eval={"every": 0}, model=model, trainer={"backend": backend}
    )
    before, after = (load_file(Path(f, "model.safetensors")) for f in (folder, f"{run}/model"))
    changed = {name.split(".")[1] for name in before if not torch.equal(before[name], after[name])}
    assert "text_model" in changed
    assert changed & {"vision_model", "connector"} == (
        set() if frozen else {"vision_model", "connector"}
    )


def test_each_image_is_saved_once_and_runs_repeat(train, seer):
    run, again = (train(GALLERY, seer("idefics3"), max_steps=1) for _ in range(2))
    assert results(run) == results(again)
    episodes = [
        e
        for step, split in [(0, "eval"), (1, "eval"), (1, "train")]
        for e in read_episodes(run, step, split)
    ]
    listed = [path for e in episodes for turn in e["turns"] for path in turn.get("images", [])]
    assert sorted(set(listed)) == sorted(f"images/{f.name}" for f in Path(run, "images").iterdir())
    assert len(listed) > 3 * len(set(listed))
    first = episodes[-1]["turns"][0]
    assert first["observation"] == "Row\ncolumn"
    assert np.array_equal(Image.open(Path(run, first["images"][0])), noise(episodes[-1]["seed"]))


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl"])
def test_a_vision_model_also_trains_on_text_alone(train, seer, family):
    run = train(None, seer(family), eval={"every": 0})
    assert read_metrics(run)[2]["policy/logprob_gap"] < 1e-4


def test_texts_beside_an_image_keep_their_lines(seer):
    [prompt] = prompts(seer("idefics3"), ["Row", "column", noise(0)])
    assert "Row\ncolumn" in AutoTokenizer.from_pretrained(seer("idefics3")).decode(
        plain_ids(prompt)
    )


def test_a_placeholder_in_the_text_stays_text(seer):
    [prompt] = prompts(seer("idefics3"), ["<image><global-img>", noise(0)])
    assert len(pictures_in(prompt)) == 1
    tokenizer = AutoTokenizer.from_pretrained(seer("idefics3"))
    assert "<image><global-img><fake" in tokenizer.decode(plain_ids(prompt))
    assert tokenizer.convert_tokens_to_ids("<image>") not in prompt


def test_a_limit_inside_the_second_image_ends_the_episode_before_it(seer):
    shown, folder = [noise(0), noise(1)], seer("idefics3")
    whole = prompts(folder, *shown)[1]
    inside = max(at for at, id in enumerate(whole) if id < 0) - 1
    episode, _ = play(folder, shown, [(70,)] * 2, inside, manager="vl_traj")
    assert (episode.end, episode.reward, len(episode.turns)) == ("max_context", 0.25, 1)


def test_every_form_of_one_image_is_one_picture():
    grey = noise(0)[..., 0]
    rgb = np.dstack([grey] * 3)
    forms = [
        grey,
        grey[..., None],
        rgb,
        rgb / 255,
        rgb.astype(int),
        torch.tensor(rgb),
        Image.fromarray(grey),
    ]
    forms += [np.dstack([rgb, np.full_like(grey, 255)]), ["text", rgb]]
    forms += [[{"role": "user", "content": [{"type": "image", "image": rgb}]}]]
    assert len({pictures(read_reset((form, {})).observation) for form in forms}) == 1


@pytest.mark.parametrize("orientation", [*range(1, 9), "damaged"])
def test_a_photo_is_turned_upright_once(orientation, tmp_path):
    exif, file = Image.Exif(), tmp_path / "photo.png"
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(noise(0)).save(file, exif=b"nonsense" if orientation == "damaged" else exif)
    right = noise(0) if orientation == "damaged" else ImageOps.exif_transpose(Image.open(file))
    forms = [right, Image.open(file), upright(Image.open(file))]  # the last keeps its tag
    assert len({pictures(read_reset((form, {})).observation) for form in forms}) == 1


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((3, 8, 8), np.uint8), "height x width"),
        (np.full((8, 8), 7.0), "floats from 0 to 1"),
        (np.full((8, 8), np.nan), "floats from 0 to 1"),
        (np.zeros((1, 5000), np.uint8), "4096 pixels"),
    ],
)
def test_an_array_that_is_no_image(image, message):
    with pytest.raises(ProtocolError, match=message):
        read_reset((image, {}))


def test_images_need_the_manager_and_the_manager_needs_a_vision_model(train, seer):
    with pytest.raises(RunError, match="needs manager: vl_traj"):
        train(GALLERY | {"manager": "traj"})
    with pytest.raises(ConfigError, match="needs a vision model, and this is llama"):
        train(GALLERY)
    with pytest.raises(ConfigError, match="Did you mean do_image_splitting"):
        train(GALLERY, seer("idefics3"), model={"image_args": {"do_image_spliting": True}})


@pytest.mark.parametrize("blind", [False, True])
def test_it_learns_what_only_the_picture_tells(train, tmp_path, blind, monkeypatch):
    words = ["<end>", "a", "b", *SMOL]
    core = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<end>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    source = (
        "{% for m in messages %}{% for part in m.content %}"
        "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}<end> {% endfor %}"
    )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", extra_special_tokens=SMOL, chat_template=source
    )
    if blind:
        monkeypatch.setattr("roll.model.images.open_picture", lambda _: Image.new("RGB", (16, 16)))
    run = train(
        GALLERY
        | {"type": "toy_envs:Colours", "groups": 4, "eval_episodes": 60, "max_new_tokens": 1},
        make_vision_model(tmp_path / "model", "idefics3", tokenizer),
        max_steps=25,
        eval={"every": 25},
        rollout={"group_size": 16, "temperature": 1.0},
        trainer={"lr": 0.001},
    )
    first, *_, last = (line.get("eval/success") for line in read_metrics(run))
    assert first < 0.4
    assert 0.3 < last < 0.7 if blind else last > 0.9
