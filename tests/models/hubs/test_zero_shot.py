"""Small CLIP and SigLIP models of the real architectures, against transformers' own outputs."""

import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from PIL import Image
from sklearn.datasets import load_sample_image

import harness
from harness.core.framing import frame
from harness.models.hubs import hugging_face
from harness.models.hubs.class_texts import class_texts
from harness.models.hubs.fine_tuned import HubSettings
from tests.support import all_records, measure, record_files, results_json

TOWER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
TOKENS = "<pad> <unk> a photo drawing of the ant ants bee bees wasp fire <eos>"
WORDS = TOKENS.split()
CONTEXT = 64  # transformers' pipeline pads SigLIP's texts to this length.
PROCESSORS = {
    "CLIP": {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}},
    "Siglip": {"size": {"height": 32, "width": 32}},
    "Siglip2": {"patch_size": 8, "max_num_patches": 16},
}
PHOTO = Image.fromarray(load_sample_image("china.jpg"))
PICTURES = [PHOTO.crop((70 * i, 45 * i, 70 * i + 90, 45 * i + 60)) for i in range(8)]
RUN = "evaluate --models saved --dataset insects --attacks fgsm --eps 2/255 --out run"


def save(kind="CLIP", head="Model", dtype=torch.float32):
    """Save a random model with its processor."""
    text = {"vocab_size": 32, "max_position_embeddings": CONTEXT}
    text |= {"pad_token_id": 0, "bos_token_id": None, "eos_token_id": len(WORDS) - 1}
    size = {"num_patches": 16} if kind == "Siglip2" else {"image_size": 32}
    config = getattr(transformers, f"{kind}Config")(
        text_config=TOWER | text, vision_config=TOWER | size | {"patch_size": 8}
    )
    torch.manual_seed(0)
    model = getattr(transformers, kind + head)(config)
    if hasattr(model, "logit_bias"):  # Both are 0 at first, which would hide their absence.
        model.logit_bias.data.fill_(-3)
        model.logit_scale.data.fill_(2)
    model.to(dtype).save_pretrained("saved")
    getattr(transformers, f"{kind}ImageProcessorPil")(**PROCESSORS[kind]).save_pretrained("saved")
    tokenizer_for(kind).save_pretrained("saved")


def tokenizer_for(kind):
    if kind == "Siglip2":  # transformers gives this model no other class of tokenizer.
        letters = ["<pad>", "<unk>", "<bos>", "<eos>", "<mask>", *"▁abefinopt"]
        return transformers.Siglip2Tokenizer({t: i for i, t in enumerate(letters)}, merges=[])
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.normalizer = tokenizers.normalizers.Lowercase()
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.post_processor = tokenizers.processors.TemplateProcessing(
        single="$A <eos>", special_tokens=[("<eos>", len(WORDS) - 1)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", model_input_names=["input_ids", "attention_mask"]
    )


def write_insects(folder="insects"):
    for index, picture in enumerate(PICTURES):
        path = Path(folder, ("ants", "bees")[index % 2], f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path)


def info(names, name="photos", task="classification"):
    return harness.DatasetInfo(name, (3, 60, 90), len(names), (0.5,), (0.2,), tuple(names), task)


def load(names=("ant", "fire_ant", "Bee"), prompts=(), task="classification"):
    settings = HubSettings(folder=Path("saved"), prompts=tuple(prompts))
    return hugging_face.load(info(names, task=task), "saved", settings, offline=True).eval()


def our_logits(adapter):
    pixels = np.stack([np.array(frame(picture, adapter.framing)) for picture in PICTURES])
    return adapter(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255)


def their_outputs(sentences, padding):
    tokenizer = transformers.AutoTokenizer.from_pretrained("saved")
    length = CONTEXT if padding == "max_length" else None
    tokens = tokenizer(sentences, padding=padding, max_length=length, return_tensors="pt")
    processor = transformers.AutoImageProcessor.from_pretrained("saved", backend="pil")
    model = transformers.AutoModel.from_pretrained("saved", dtype=torch.float32)
    return model(**tokens, **processor(PICTURES, return_tensors="pt"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "padding"), [("CLIP", "longest"), ("Siglip", "max_length"), ("Siglip2", "max_length")]
)
def test_the_logits_are_those_of_transformers(kind, padding):
    save(kind)
    sentences = ["a photo of a ant", "a photo of a fire ant", "a photo of a Bee"]
    adapter = load()
    expected = their_outputs(sentences, padding).logits_per_image
    torch.testing.assert_close(our_logits(adapter), expected, atol=1e-4, rtol=1e-4)
    assert not [key for key in adapter.state_dict() if "text_model" in key]


@pytest.mark.slow
def test_prompts_are_averaged_as_unit_embeddings():
    save()
    names = ["ant", "bee"] * 40  # These fill more than one batch of texts.
    photos = their_outputs([f"a photo of a {name}" for name in names], "longest")
    drawings = their_outputs([f"the {name} drawing" for name in names], "longest")
    summed = photos.text_embeds + drawings.text_embeds
    expected = (photos.logits_per_image + drawings.logits_per_image) / summed.norm(dim=1)
    logits = our_logits(load(names, ["a photo of a {}", "the {} drawing"]))
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_run_gives_the_predictions_of_transformers_among_more_classes(dtype):
    save(dtype=dtype)
    write_insects()
    names = ["wasp", "bees", "fire", "ants"]
    measure("saved", "insects", attacks="none", classes=names, prompt="the {}", out="run")
    logits = their_outputs([f"the {name}" for name in names], "longest").logits_per_image
    records = all_records("run").query("attack == 'clean'")
    assert records["label"].tolist() == [3] * 4 + [1] * 4
    assert records["prediction"].tolist() == logits.argmax(1)[[0, 2, 4, 6, 1, 3, 5, 7]].tolist()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("golf_ball", "golf ball"),
        ("n01440764", "tench"),
        ("tench, Tinca tinca", "tench"),
        ("n01440764, tench, Tinca tinca", "tench"),
        ("n02085620-Chihuahua", "Chihuahua"),
        ("747", "747"),
        ("{} or {0", "{} or {0"),
    ],
)
def test_a_class_name_becomes_words_and_braces_stay(name, words):
    texts = class_texts("m", info([name, "bee"]), ["{x} {} }"], None)
    assert texts.by_prompt() == [["{x} " + words + " }", "{x} bee }"]]


@pytest.mark.parametrize(
    ("of_data", "given", "names"),
    [
        (["ants", "bees"], ["ant", "Bees"], ("ant, ants", "Bees")),
        (["ants", "bees"], ["bees", "ants"], ("bees", "ants")),
        (["ants", "bees"], ["bees", "ant"], ("bees", "ant")),
        (["ants", "bees"], ["ant", "bee", "wasp"], ("ant", "bee", "wasp")),
        (["0", "1"], ["ant", "bee"], ("ant", "bee")),
        (["n01440764", "n03445777"], ["golf ball", "tench"], ("golf ball", "tench")),
        (["n01440764", "ants"], None, ("tench, n01440764", "ants")),
    ],
)
def test_other_names_count_by_position_unless_one_is_out_of_place(of_data, given, names):
    assert class_texts("m", info(of_data), (), given).names == names


@pytest.mark.parametrize("names", [["0", "1"], list("0123456789"), ["ant"], ["n00000001", "ant"]])
def test_classes_that_give_no_choice_of_words_are_refused(names):
    with pytest.raises(harness.InputError, match="--classes"):
        class_texts("m", info(names), (), None)


def test_the_digits_of_mnist_are_their_own_names():
    assert class_texts("m", info("0123456789", "mnist"), ["{}"], None).words[7] == "7"


@pytest.mark.slow
def test_a_text_is_refused_once_it_exceeds_the_context():
    save()
    load(["ant", "bee"], ["a " * (CONTEXT - 2) + "{}"])
    with pytest.raises(harness.InputError, match=r"at most 64 tokens.*has 65"):
        load(["ant", "fire ant"], ["a " * (CONTEXT - 2) + "{}"])


@pytest.mark.slow
def test_classes_with_the_same_tokens_get_a_note():
    save()
    assert "“gnat” and “moth”" in load(["ant", "gnat", "moth"], ["{}"]).notes[0]
    assert not load(["ant", "gnat"], ["{}"]).notes


@pytest.mark.slow
def test_multi_label_data_is_refused():
    save()
    with pytest.raises(harness.InputError, match="cannot do --task multi-label"):
        load(task="multi-label")


@pytest.mark.slow
@pytest.mark.parametrize("file", ["tokenizer.json", "preprocessor_config.json"])
def test_a_folder_without_its_processor_is_refused(file):
    save()
    Path("saved", file).unlink()
    with pytest.raises(harness.InputError, match="lacks its tokenizer or its image processor"):
        load()


@pytest.mark.slow
def test_a_config_need_not_name_its_class_but_the_text_encoder_must_be_saved():
    def drop_class():
        config = json.loads(Path("saved/config.json").read_text())
        Path("saved/config.json").write_text(json.dumps(config | {"architectures": None}))

    save()
    drop_class()
    assert our_logits(load()).shape == (8, 3)
    save(head="ForImageClassification")
    drop_class()
    with pytest.raises(harness.InputError, match="no trained weights"):
        load()


@pytest.mark.slow
def test_a_head_or_weights_make_an_ordinary_classifier_that_takes_no_prompt():
    write_insects()
    save(head="ForImageClassification")
    Path("saved").rename("tuned")
    save()
    for model, options in [("tuned", {}), ("saved", {"weights": "tuned/model.safetensors"})]:
        results = measure(model, "insects", attacks="none", **options)
        assert "zero-shot" not in results.manifest.entries[0].preprocessing
        with pytest.raises(harness.InputError, match="--prompt is for a CLIP"):
            measure(model, "insects", attacks="none", prompt="{}", **options)
    with pytest.raises(harness.InputError, match="--prompt is for a CLIP"):
        measure("cnn", "insects", attacks="none", prompt="{}")
    both = measure(["tuned", "saved"], "insects", attacks="none", prompt="the {}")
    assert ["“the {}”" in entry.preprocessing for entry in both.manifest.entries] == [False, True]


@pytest.mark.slow
def test_the_default_prompt_is_stated_and_another_reuses_no_records(cli, without_figures):
    save()
    write_insects()
    assert cli(RUN).status == 0
    assert "--prompt changes it" in " ".join(results_json("run")["notes"])
    assert "by the prompt “a photo of a {}”" in results_json("run")["models"][0]["preprocessing"]
    first, weights_hash = record_files("run"), results_json("run")["models"][0]["weights_hash"]
    assert cli(RUN, "--prompt", "a photo of a {}").status == 0
    assert record_files("run") == first
    assert cli(RUN, "--prompt", "a drawing of a {}").status == 0
    assert results_json("run")["models"][0]["weights_hash"] != weights_hash
    manifest = Path("run/run.json").read_text()
    assert not [name for name in first if Path(name).stem in manifest]


@pytest.mark.slow
def test_a_run_with_prompts_and_other_names_is_repeated_and_verified(cli, request):
    save()
    write_insects()
    Path("names.txt").write_text("fire ant\nbee\n")
    prompts = ["the {}, <b>{x}</b>", "a {} drawing"]
    assert cli(f"{RUN} --save-adversarial --classes names.txt --prompt", *prompts).status == 0
    page = Path("run/report.html").read_text()
    assert "a {} drawing" in page
    assert "<b>{x}" not in page
    request.getfixturevalue("without_figures")
    assert cli("evaluate --config run/config.toml --out again").status == 0
    assert record_files("again").keys() == record_files("run").keys()
    Path("names.txt").unlink()
    assert cli("verify run").status == 0


@pytest.mark.slow
def test_harden_is_refused(cli):
    save()
    for split in ("train", "test"):
        write_insects(f"insects/{split}")
    for index, picture in enumerate(PICTURES):
        picture.rotate(180).save(f"insects/train/ants/turned-{index}.png")
    cli("harden --models saved --dataset insects --eps 2/255").refused("zero-shot")
