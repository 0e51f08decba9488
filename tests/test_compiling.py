"""A first plan leaves its compiling to other processes."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from packprep import PlanConfig, compiling
from packprep.planner import warm_up
from packprep.settings.run import Run
from packprep.tasks.workers import Workers


def test_the_helpers_leave_a_first_plan_nothing_to_compile(tmp_path):
    np.save("lengths.npy", np.random.default_rng(0).integers(1, 500, 5000))
    line = "-m packprep plan lengths.npy --lengths -o plan --seq-len 512 --dp 4 --workers 2 --force"
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    first, second = (
        subprocess.run(
            [sys.executable, *line.split()], env=environment, capture_output=True, text=True
        )
        for _ in range(2)
    )
    assert first.returncode == second.returncode == 0, first.stderr
    assert "Compiling the planner meanwhile" in first.stderr
    assert "Compiling a part" not in first.stderr
    assert "Compiling" not in second.stderr


def test_the_jobs_of_a_sample_count_compile_the_signatures_that_a_plan_calls(cli):
    run = Run.of(PlanConfig(seq_len=64, global_batch_size=9))
    jobs = [warm_up.JOBS[name] for name in warm_up.jobs_for(run)]
    np.save("lengths.npy", np.arange(1, 60))
    cli("plan lengths.npy --lengths -o plan --seq-len 64 --dp 2 --global-batch-size 9")
    before = [len(kernel.signatures) for job in jobs for kernel in job.kernels]
    for job in jobs:
        job.run()
    assert all(before)
    assert before == [len(kernel.signatures) for job in jobs for kernel in job.kernels]


def test_no_helper_outlives_a_failed_scan(monkeypatch):
    started = []
    start = compiling._start
    monkeypatch.setattr(compiling, "_PROGRAM", "import time; time.sleep(60); open('late', 'w')")
    monkeypatch.setattr(compiling, "awaits_compiling", lambda kernel: True)
    monkeypatch.setattr(
        compiling, "_start", lambda name: started.append(start(name)) or started[-1]
    )
    with compiling.compiling(Run.of(PlanConfig(seq_len=8)), Workers(2)):
        pass
    assert [helper.returncode for helper in started] == [-9, -9]
    assert not Path("late").exists()
