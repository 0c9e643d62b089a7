"""`plait convert`, against Transformers and PyTorch's own readers and writers."""

import json
import os
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from typer.testing import CliRunner

from plait import Shard, checkpoint, distribute_tensor
from plait.cli import app
from ranks import line_of_ranks, run_ranks
from training.harness import Experiment, load

FIXTURE = Path(__file__).parents[1] / "fixtures" / "run_v1"
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def convert(*arguments, status=0):
    result = CliRunner().invoke(app, ["convert", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def exactly(got, wanted):
    assert_close(dict(got), dict(wanted), rtol=0, atol=0)


def stored(folder):
    return {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_neox", "gpt2"])
def test_a_model_goes_round_every_format(tmp_path, family):
    start = Experiment(tmp_path, family, dtype=torch.bfloat16).start
    convert(start, tmp_path / "plait")
    blank = load(start, torch.bfloat16).requires_grad_(False)
    wanted = {name: each.clone() for name, each in blank.state_dict().items()}
    checkpoint.load(
        state := {k: x.zero_() for k, x in blank.state_dict().items()}, tmp_path / "plait"
    )
    exactly(state, wanted)

    convert(tmp_path / "plait", tmp_path / "one.pt")
    exactly(torch.load(tmp_path / "one.pt", mmap=True), wanted)
    assert zipfile.ZipFile(tmp_path / "one.pt").testzip() is None
    convert(tmp_path / "one.pt", tmp_path / "dcp", "--to", "torch")
    dcp.load(state := {k: x.zero_() for k, x in state.items()}, checkpoint_id=tmp_path / "dcp")
    exactly(state, wanted)

    convert(tmp_path / "dcp", tmp_path / "again", "--model", start)
    convert(tmp_path / "again", back := tmp_path / "back", "--max-shard-size", "4K")
    exactly(stored(back), stored(start))
    exactly(load(back, torch.bfloat16).state_dict(), wanted)
    files = json.loads((back / "model.safetensors.index.json").read_text())["weight_map"]
    assert files.keys() == stored(start).keys() and len(set(files.values())) > 2


def test_a_runs_checkpoint_gives_its_export(tmp_path):
    experiment = Experiment(tmp_path, "qwen3_moe", dtype=torch.bfloat16)
    experiment.run(2, "parallel.tensor=2")
    assert "step-3 (plait)" in convert(tmp_path / "run", tmp_path / "hf")
    exactly(stored(tmp_path / "hf"), stored(experiment.export))
    assert stored(tmp_path / "hf").keys() == stored(experiment.start).keys()
    convert(tmp_path / "run/checkpoints", tmp_path / "copy", "--to", "plait", "--only-weights")
    convert(tmp_path / "copy", tmp_path / "copied")
    exactly(stored(tmp_path / "copied"), stored(experiment.export))
    convert(tmp_path / "run", tmp_path / "whole", "--to", "plait")
    convert(tmp_path / "whole", tmp_path / "all.pt")
    assert torch.load(tmp_path / "all.pt")["trainer.step"] == 3
    convert(tmp_path / "run", tmp_path / "weights.pt", "--only-weights")
    load(experiment.start).load_state_dict(torch.load(tmp_path / "weights.pt"))


def nested_state():
    groups = [{"betas": (0.9, 0.95), "params": [0]}]
    moments = {0: {"step": torch.tensor(2.0), "mean": torch.arange(15.0).view(3, 5).T}}
    return {"optimizer": {"state": moments, "groups": groups}, "none": torch.ones(0, 2), "epoch": 4}


def test_a_nested_file_keeps_its_form(tmp_path):
    torch.save(nested_state(), tmp_path / "in.pt")
    convert(tmp_path / "in.pt", tmp_path / "plait")
    convert(tmp_path / "plait", tmp_path / "out.pt")
    exactly(torch.load(tmp_path / "out.pt"), nested_state())


def save_with_pytorch(start, folder):
    mesh, weights = line_of_ranks(), load(start).state_dict()
    sharded = {name: distribute_tensor(each, mesh, [Shard(-1)]) for name, each in weights.items()}
    dcp.save({"app": {"model": sharded, "step": 7}}, checkpoint_id=folder)


def test_a_folder_that_pytorch_sharded(tmp_path):
    start = Experiment(tmp_path).start
    run_ranks(3, save_with_pytorch, start, tmp_path / "dcp")
    assert "Name its model with --model" in convert(
        tmp_path / "dcp", tmp_path / "hf", "--to", "hf", status=2
    )
    convert(tmp_path / "dcp", tmp_path / "hf", "--to", "hf", "--model", start)
    exactly(stored(tmp_path / "hf"), stored(start))
    convert(tmp_path / "dcp", tmp_path / "one.pt")
    assert torch.load(tmp_path / "one.pt")["app"]["step"] == 7


def test_no_tensor_is_left_out_or_chosen_in_silence(tmp_path):
    start = Experiment(tmp_path).start
    weights, file = stored(start), start / "model.safetensors"
    options = ["--to", "hf", "--model", start]
    torch.save({"ema": {k: -x for k, x in weights.items()}, "model": weights}, tmp_path / "a.pt")
    convert(tmp_path / "a.pt", tmp_path / "a", *options)
    exactly(stored(tmp_path / "a"), weights)
    torch.save({"teacher": weights, "student": weights}, tmp_path / "b.pt")
    assert "teacher. and student." in convert(tmp_path / "b.pt", tmp_path / "b", *options, status=2)
    torch.save(more := weights | {"value_head.weight": torch.ones(2)}, tmp_path / "c.pt")
    assert "such as value_head.weight" in convert(tmp_path / "c.pt", tmp_path / "c", *options)
    save_file(more, file)
    assert "such as value_head.weight" in convert(start, tmp_path / "d")
    del weights["model.norm.weight"]
    save_file(weights, file)
    assert "lacks 1 tensors, such as model.norm" in convert(start, tmp_path / "e", status=2)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_no_code_runs_and_no_name_leaves_its_folder(tmp_path):
    trap, target = MakesAFolder(tmp_path / "sprung"), tmp_path / "target"
    torch.save({"w": trap}, tmp_path / "file.pt")
    dcp.save({"w": torch.ones(2)}, checkpoint_id=tmp_path / "dcp")
    index = pickle.loads((listing := tmp_path / "dcp/.metadata").read_bytes())
    listing.write_bytes(pickle.dumps(trap))
    for source in (tmp_path / "file.pt", tmp_path / "dcp"):
        assert "only running its code would rebuild" in convert(source, target, status=2)
    next(iter(index.storage_data.values())).relative_path = "../file.pt"
    listing.write_bytes(pickle.dumps(index))
    assert "names a file outside its folder" in convert(tmp_path / "dcp", target, status=2)
    text = torch.ones(1, dtype=torch.uint8)
    checkpoint.save({"files.config.json": text, "files.../../sprung": text}, tmp_path / "plait")
    assert "would lie outside" in convert(tmp_path / "plait", target, status=2)
    assert sorted(os.listdir(tmp_path)) == ["dcp", "file.pt", "plait"]


class Attribute:
    def __init__(self, owner, name):
        self.arguments = (owner, name)

    def __reduce__(self):
        return getattr, self.arguments


def test_a_pickled_getattr_gives_only_members_of_enums(tmp_path):
    dcp.save({"w": torch.ones(2)}, checkpoint_id=(source := tmp_path / "dcp"))
    index = pickle.loads((listing := source / ".metadata").read_bytes())

    def convert_with(owner, name, status):
        index.unused = Attribute(owner, name)
        listing.write_bytes(pickle.dumps(index))
        return convert(source, tmp_path / name, status=status)

    encodings = dcp.metadata._MEM_FORMAT_ENCODING
    for owner, name in [(encodings, "__name__"), (torch.Size, "numel"), ("text", "upper")]:
        assert "only running its code would rebuild" in convert_with(owner, name, status=2)
    convert_with(encodings, "TORCH_CHANNELS_LAST", status=0)


def test_mistakes(tmp_path):
    (tmp_path / "notes.pt").write_text("notes")
    assert "is missing" in convert(tmp_path / "absent", tmp_path / "out", status=2)
    assert "has no checkpoint.json" in convert(tmp_path, tmp_path / "out", status=2)
    assert "notes.pt exists" in convert(FIXTURE / "run", tmp_path / "notes.pt", status=2)
    assert "notes.pt " in convert(tmp_path / "notes.pt", tmp_path / "out", status=2)


def test_format_1_converts_and_resumes(tmp_path):
    convert(FIXTURE / "run", tmp_path / "hf")
    exactly(stored(tmp_path / "hf"), load_file(FIXTURE / "weights.safetensors"))
    experiment = Experiment(tmp_path)
    shutil.copytree(FIXTURE / "run", tmp_path / "run")
    inputs = [f"model.path={FIXTURE}", "model.init=random", f"data.path={FIXTURE / 'rows.jsonl'}"]
    assert "Resuming after step 2" in experiment.run(1, *inputs, "train.steps=4", resumes=True)
    assert experiment.metrics("loss") == pytest.approx(
        json.loads((FIXTURE / "losses.json").read_text()), rel=1e-5
    )
