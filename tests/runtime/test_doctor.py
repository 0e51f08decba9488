"""`packprep doctor` passes a sound job, and names what is wrong with another."""

import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from click.testing import CliRunner
from packprep.cli import main
from support.hf_models import tiny
from support.hf_training import plan
from support.jobs import as_under_torchrun, run_job
from support.megatron_on_cpu import Attention

from packprep.runtime.doctor.findings import Finding


def results(output):
    rows = [line.split(" | ") for line in output.splitlines()[2:]]
    return {name[2:]: (result, detail) for name, result, detail in rows}


def failures(output):
    return {name: row[1] for name, row in results(output).items() if row[0] == "FAILED"}


def test_alone(cli):
    plan(dp=2)
    found = results(cli("doctor plan").stdout)
    passed = [name for name, (result, _) in found.items() if result == "ok"]
    assert passed == ["versions", "device", "plan", "attention: sdpa"]
    assert "torchrun" in found["broadcast over TP"][1]
    assert results(cli("doctor").stdout)["plan"][0] == "not run"


def test_a_damaged_plan_fails(cli):
    plan()
    next(Path("plan/packs").iterdir()).write_bytes(b"")
    assert list(failures(cli("doctor plan", 1).stdout)) == ["plan"]


def test_a_kernel_that_leaks_in_the_backward_pass_alone_fails(cli, monkeypatch):
    from packprep.runtime.hf import attention

    sound = attention._attend

    def leaky(module, query, key, value, mask, **keywords):
        output, _ = sound(module, query, key, value, mask, **keywords)
        others = output.mean(1, keepdim=True)
        return output + (others - others.detach()), None

    monkeypatch.setattr(attention, "_attend", leaky)
    assert "the limit is" in failures(cli("doctor", 1).stdout)["attention: sdpa"]


def test_the_users_model_is_the_one_that_is_tried(cli):
    tiny("lfm2").config.save_pretrained("hybrid")
    assert "lfm2" in results(cli("doctor --model hybrid").stdout)["attention: sdpa"][1]
    tiny("bloom").config.save_pretrained("bloom")
    output = cli("doctor --model bloom --attention eager", 1).stdout
    assert "see each other" in failures(output)["attention: eager"]


@pytest.mark.parametrize("leaks", [False, True])
def test_a_stand_in_for_transformer_engine(cli, monkeypatch, leaks):
    def attend(query, key, value, cu_seqlens_q, **_):
        sums = cu_seqlens_q[[0, -1]] if leaks else cu_seqlens_q
        params = SimpleNamespace(cu_seqlens_q_padded=sums)
        return Attention()(query, key, value, packed_seq_params=params)

    engine = SimpleNamespace(DotProductAttention=lambda *_, **__: attend)
    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", engine)
    cli("doctor --attention transformer_engine", int(leaks))


def test_a_detail_stays_text():
    row = Finding("FAILED", "a|b`\n\x1b[2J<i>").row("plan")
    assert row == "| plan | FAILED | `a\\|b' \\x1b[2J<i>` |"


def test_on_two_ranks():
    plan("plan-0")
    shutil.copytree("plan-0", "plan-1")
    plan("other-1", seed=1)
    shutil.copytree("plan-0", "other-0")
    shutil.copytree("plan-0", "half-0")
    run_job(2, visit_in_turn)
    outputs = json.loads(Path("outputs.json").read_text())
    assert [result for result, _ in results(outputs["plan"]).values()] == ["ok"] * 9
    assert "rank 1: plan" in failures(outputs["other"])["plan"]
    found = failures(outputs["half"])
    assert list(found) == ["plan", "broadcast over TP"]
    assert found["plan"].startswith("`rank 1:")
    assert results(outputs["half"])["broadcast over PP"][0] == "not run"


def visit_in_turn(rank):
    """Each rank has its own copy of a plan, as on local disks. The last backend is faulty."""
    as_under_torchrun(rank)
    os.environ["MASTER_PORT"] = "0"
    dist.destroy_process_group()
    sound = dist.broadcast

    def faulty(tensor, *others):
        sound(tensor, *others)
        if rank and tensor.dtype == torch.uint8:
            tensor[len(tensor) // 2 :] = 0

    outputs = {}
    for name, status in ("plan", 0), ("other", 1), ("half", 1):
        store = dist.FileStore(f"{name}.store", 2)
        with (
            mock.patch.object(dist, "rendezvous", return_value=iter([(store, rank, 2)])),
            mock.patch.object(dist, "broadcast", faulty if name == "half" else sound),
        ):
            result = CliRunner().invoke(main, f"doctor {name}-{rank}", catch_exceptions=False)
        assert result.exit_code == status, result.output
        assert bool(result.stdout) == (rank == 0)
        outputs[name] = result.stdout
    if rank == 0:
        Path("outputs.json").write_text(json.dumps(outputs))
    dist.init_process_group("gloo", store=dist.FileStore("last", 2), rank=rank, world_size=2)
