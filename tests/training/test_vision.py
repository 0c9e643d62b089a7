"""A tiny Qwen3-VL, beside plain Transformers with the model's own image processor."""

import json
import random
import shutil

import pytest
import torch
from PIL import ExifTags, Image
from transformers import AutoConfig, AutoModelForImageTextToText
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from data.harness import byte_tokenizer, write
from plait.checkpoint.conversion import convert
from plait.data.images import Images
from plait.data.rows import Tokens
from training.harness import DENSE, Experiment, on, ragged_rows

IMAGE, VIDEO, START, END = range(260, 264)
PATCHES = dict(patch_size=2, temporal_patch_size=2)
PROCESSOR = Qwen2VLImageProcessorPil(
    size={"shortest_edge": 16, "longest_edge": 96}, merge_size=2, **PATCHES
)
# Of each row's images, in turn.
SIZES = [[(4, 8)], [], [(9, 7), (4, 4)], [(40, 21)], [], [(12, 4)], [(8, 8)]]
MOST_ADDED_TOKENS = 9
FAMILIES = ["qwen3_vl", "qwen3_vl_moe"]
TWO = "parallel.pipeline=2"


def tiny_model(family, tie_word_embeddings=True, **changes):
    experts = dict(num_experts=3, num_experts_per_tok=2, moe_intermediate_size=16)
    text = DENSE | dict(vocab_size=264, num_hidden_layers=4, hidden_size=32)
    text |= (experts if "moe" in family else {}) | changes
    section = [text["head_dim"] // n for n in (4, 8, 8)]
    text["rope_parameters"] = dict(
        rope_type="default", mrope_section=section, mrope_interleaved=True
    )
    encoder = dict(depth=3, hidden_size=16, intermediate_size=19, num_heads=2) | PATCHES
    encoder |= dict(num_position_embeddings=16, deepstack_visual_indexes=[0, 1])
    config = AutoConfig.for_model(
        family,
        text_config=text,
        vision_config=encoder | dict(initializer_range=0.15, out_hidden_size=text["hidden_size"]),
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=START,
        vision_end_token_id=END,
        tie_word_embeddings=tie_word_embeddings,
    )
    return AutoModelForImageTextToText.from_config(config, experts_implementation="eager")


def picture(path, size):
    pixels = random.Random(path.name).randbytes(3 * size[0] * size[1])
    Image.frombytes("RGB", size, pixels).save(path)
    return path.name


class Seeing(Experiment):
    """Its rows have one placeholder for each image, and paths that start at their file."""

    def __init__(self, folder, family="qwen3_vl", rows=None, **config):
        rows = rows or ragged_rows(18, longest=8)
        for number, row in enumerate(rows):
            sizes = SIZES[number % len(SIZES)]
            row["images"] = [picture(folder / f"{number}-{n}.png", x) for n, x in enumerate(sizes)]
            row["input_ids"][1:1] = [START, IMAGE, END] * len(sizes)
            row["labels"][1:1] = [-100] * 3 * len(sizes)
        super().__init__(folder, rows=rows, model=lambda: tiny_model(family, **config))
        PROCESSOR.save_pretrained(self.start)

    def load(self, folder):
        return AutoModelForImageTextToText.from_pretrained(folder, experts_implementation="eager")

    def length_of(self, row):
        return len(self._expanded(row)[0])

    def summed_loss(self, model, row):
        ids, labels, seen = self._expanded(row)
        kinds = (ids[None] == IMAGE).int()
        logits = model(ids[None], mm_token_type_ids=kinds, use_cache=False, **seen).logits
        return torch.nn.functional.cross_entropy(logits[0, :-1], labels[1:], reduction="sum")

    def _expanded(self, row):
        images = [Image.open(self.folder / name) for name in row["images"]]
        seen = PROCESSOR(images=images, return_tensors="pt") if images else {}
        counts = iter(seen["image_grid_thw"].prod(1) // 4 if images else ())
        repeats = torch.tensor([next(counts) if x == IMAGE else 1 for x in row["input_ids"]])
        ids, labels = (
            torch.tensor(row[x]).repeat_interleave(repeats) for x in ("input_ids", "labels")
        )
        return ids, labels, seen


@pytest.mark.parametrize(
    "ranks, overrides",
    [
        (1, ["train.micro_batch=2"]),
        (3, ["parallel.reshard_after_forward=true", "memory.recompute=full"]),
        (2, [TWO]),
        (2, [TWO, "parallel.mpipe=false", "parallel.schedule=zero_bubble"]),
        (2, [TWO, "parallel.schedule=interleaved", "train.micro_batch=2"]),
        (4, ["parallel.pipeline=4", "train.micro_batch=3", "memory.swap_activations=true"]),
        (4, [TWO, "parallel.schedule=zero_bubble", "memory.recompute=selective"]),
        (4, [TWO, "parallel.reshard_after_forward=true"]),
    ],
)
def test_every_weight_matches_the_encoders_too(tmp_path, device, ranks, overrides):
    experiment = Seeing(tmp_path)
    experiment.run(ranks, *overrides, *on(device, ranks))
    model = experiment.assert_matches(tolerance=1e-4 if device == "cpu" else 1e-3)
    start = experiment.load(experiment.start).model.visual.patch_embed.proj.weight
    assert not torch.allclose(model.model.visual.patch_embed.proj.weight, start * 0.997**3)
    assert (experiment.export / "preprocessor_config.json").exists()


def test_experts_of_other_stages_are_exported_the_right_way_round(tmp_path):
    """Their matrices are square, so no shape would show it."""
    experiment = Seeing(tmp_path, family="qwen3_vl_moe")
    experiment.run(2, TWO)
    experiment.assert_matches()


@pytest.mark.parametrize("ending", ["jpg", "png", "tiff", "webp"])
def test_a_turned_photograph_is_measured_as_it_is_shown(tmp_path, ending):
    tags, file = Image.Exif(), tmp_path / f"a.{ending}"
    tags[ExifTags.Base.Orientation] = 6
    Image.new("RGB", (12, 4)).save(file, exif=tags)
    images = Images(tiny_model("qwen3_vl").config, PROCESSOR, None, 24)
    row, references = images.placed("rows, line 1", Tokens([IMAGE, 5], None, None), [f" {file}"])
    attachment = images.expanded("rows, line 1", row, references)[1]
    assert images.grids([attachment]).tolist() == [[1, 6, 2]]
    assert len(images.pixels([attachment])) == 12


@pytest.mark.parametrize(
    "row, complaint",
    [
        ({"text": "<image>A cat.", "picture": "0-0.png"}, "has <image>, but no image"),
        ({"text": "A cat.", "videos": ["a.mp4"]}, "has a video"),
        ({"text": "A cat.", "image": "https://example.invalid/a.png"}, "is no file"),
        ({"input_ids": [IMAGE, IMAGE, 5], "images": ["0-0.png"] * 2}, "apart from the next's"),
    ],
)
def test_no_row_trains_without_what_it_shows(tmp_path, row, complaint):
    experiment = Seeing(tmp_path)
    byte_tokenizer().save_pretrained(experiment.start)
    write(tmp_path / "rows.jsonl", [row])
    assert complaint in experiment.run(1, status=2)


def test_a_frozen_encoder_under_mpipe(tmp_path):
    def freeze(model):
        model.model.visual.requires_grad_(False)
        return model

    experiment = Seeing(tmp_path)
    assert "encoder on every rank" in experiment.run(2, TWO, "model.freeze=visual")
    experiment.assert_matches(prepare=freeze)


def test_packing_resuming_and_converting(tmp_path):
    experiment = Seeing(tmp_path, rows=ragged_rows(7, longest=8))
    experiment.run(2, TWO, "data.packing=true", "train.steps=2")
    experiment.run(3, "data.packing=true", resumes=True)
    experiment.assert_matches([experiment.rows] * 3)
    convert(tmp_path / "run/checkpoints/step-3", tmp_path / "converted", "hf", None, False, 2**30)
    experiment.assert_matches(
        [experiment.rows] * 3, trained=experiment.load(tmp_path / "converted")
    )


def test_conversations_with_lora_evaluation_and_streaming(tmp_path):
    experiment, tokenizer = Seeing(tmp_path), byte_tokenizer()
    tokenizer.add_tokens(["<pad>", "<clip>", "<see>", "</see>"], special_tokens=True)
    tokenizer.save_pretrained(experiment.start)
    reply = {"role": "assistant", "content": "No."}
    parts = [{"type": "image", "image": "0-0.png"}, {"type": "text", "text": "Cat?"}]
    forms = [
        {"messages": [{"role": "user", "content": parts}, reply]},
        {"messages": [{"role": "user", "content": "<image>Cat?"}, reply], "images": ["0-0.png"]},
        {"messages": [{"role": "user", "content": "Cat?"}, reply], "image": "0-0.png"},
    ]
    common = ["data.seq_len=64", "model.lora.rank=2", f"eval.path={tmp_path}/rows.jsonl"]
    common += ["eval.samples=1", "eval.sample_tokens=2", "train.steps=2"]
    losses = []
    for form, overrides in zip(forms, [[], [TWO], ["data.streaming=true"]], strict=True):
        write(tmp_path / "rows.jsonl", [form] * 6)
        experiment.run(2, *common, *overrides)
        losses.append(experiment.metrics("loss") + experiment.metrics("eval_loss"))
    assert losses[1:] == [pytest.approx(losses[0], rel=1e-4)] * 2
    picture(tmp_path / "0-0.png", (8, 4))
    experiment.run(2, *common)
    assert experiment.metrics("loss")[0] != pytest.approx(losses[0][0], rel=1e-4)


def test_verify(tmp_path):
    assert "agree with plain" in Seeing(tmp_path).run(2, TWO, verifies=True)


@pytest.mark.parametrize(
    "damage, complaint",
    [
        (lambda file: file.unlink(), "3-0.png cannot be read: No such file"),
        (lambda file: file.write_text("No picture."), "3-0.png cannot be read"),
        (lambda file: file.write_bytes(file.read_bytes()[:900]), "3-0.png cannot be read"),
    ],
    ids=["missing", "text", "cut short"],
)
def test_an_unreadable_image_names_its_row(tmp_path, damage, complaint):
    experiment = Seeing(tmp_path)
    damage(tmp_path / "3-0.png")
    output = experiment.run(2, TWO, status=2)
    assert output.count(complaint) == 1 and "rows.jsonl, line 4" in output
    assert "Traceback" not in output


def test_images_must_fit_their_row_and_can_be_scaled_down(tmp_path):
    experiment = Seeing(tmp_path)
    assert "lower data.max_image_tokens" in experiment.run(1, "data.seq_len=7", status=2)
    shutil.rmtree(tmp_path / "run", ignore_errors=True)
    experiment.run(1, "data.max_image_tokens=2", "train.steps=1", "data.seq_len=12")
    rows = [json.dumps(experiment.rows[0] | {"images": []})]
    (tmp_path / "rows.jsonl").write_text(rows[0])
    assert "has 0 images and 1 placeholders" in experiment.run(1, status=2)
