"""The shuffle through spill files, executors, and Dask: each writes what a plain local run does."""

import json
import multiprocessing
import os
import pickle
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import islice
from pathlib import Path

import pytest
from support.corpora import (
    contents,
    masked_rows,
    random_rows,
    write_arrow,
    write_jsonl,
    write_megatron,
)

from packprep import PackedReader, PlanConfig, PlanError, build, make_plan, make_store
from packprep.plan import shuffle, writer
from packprep.storage.files import locate
from packprep.tasks.cluster import connect

CONFIG = PlanConfig(seq_len=64, dp=2, micro_batches=1, overlong="split", epochs=2)
LOOPBACK = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}


@pytest.fixture
def corpus(small_shards, monkeypatch):
    monkeypatch.setattr(shuffle, "SPILL_TOKENS", 3000)
    return [
        write_jsonl("a.jsonl", masked_rows(500, 150)),
        write_arrow("b.arrow", masked_rows(300, 60, 1)),
        write_megatron("c.idx", random_rows(200, 40)),
    ]


@pytest.mark.parametrize("fan_out", [2, 5, 256])
@pytest.mark.parametrize("index_only", [False, True])
def test_the_shuffle_writes_the_same_bytes(corpus, fan_out, index_only, monkeypatch):
    config = PlanConfig(**vars(CONFIG) | {"index_only": index_only})
    make_plan(corpus[index_only:], "direct", config)
    assert len(contents("direct")) > 6
    monkeypatch.setattr(shuffle, "FAN_OUT", fan_out)
    monkeypatch.setattr(build, "fits_in_memory", lambda size: False)
    make_plan(corpus[index_only:], "shuffled", config)
    assert contents("shuffled") == contents("direct")


def test_the_shuffle_carries_kept_columns_and_fillers(small_shards, monkeypatch):
    rows = [row | {"w": row["input_ids"][::-1]} for row in masked_rows(200, 99)]
    config = PlanConfig(seq_len=64, dp=30, scheduler="unpacked", keep_columns="w", overlong="split")
    make_plan(write_jsonl("a.jsonl", rows), "direct", config)
    monkeypatch.setattr(build, "fits_in_memory", lambda size: False)
    make_plan("a.jsonl", "shuffled", config)
    assert contents("shuffled") == contents("direct")


def test_the_shuffle_reads_in_order_and_in_large_slices(corpus, monkeypatch):
    ids, slices = [], []
    read, fetch = shuffle.MappedCorpus.read, shuffle.Slices._fetch
    monkeypatch.setattr(shuffle.MappedCorpus, "read", lambda *a: ids.extend(a[1]) or read(*a))
    monkeypatch.setattr(shuffle.Slices, "_fetch", lambda *a: slices.append(a[1][3]) or fetch(*a))
    monkeypatch.setattr(shuffle, "FAN_OUT", 4)
    monkeypatch.setattr(build, "fits_in_memory", lambda size: False)
    make_plan(corpus, "plan", CONFIG, workers=1)
    assert ids == sorted(ids)
    assert sum(slices) / len(slices) > 0.6 * shuffle.SPILL_TOKENS / shuffle.FAN_OUT


def test_a_changed_spill_is_noticed(corpus, monkeypatch):
    def damage(*arguments):
        sources = shuffle.shuffle(*arguments)
        (sources[0].folder / "0").write_bytes(b"\1" * 9999)
        return sources

    monkeypatch.setattr(writer, "shuffle", damage)
    monkeypatch.setattr(build, "fits_in_memory", lambda size: False)
    with pytest.raises(PlanError, match="temporary file has changed"):
        make_plan(corpus, "plan", CONFIG)


def test_tokens_never_pass_through_the_driver():
    sizes = []

    class Counting(ThreadPoolExecutor):
        def submit(self, *task):
            future = super().submit(*pickle.loads(pickle.dumps(task)))
            sizes.append(len(pickle.dumps((task, future.result()))))
            return future

    corpus = write_jsonl("a.jsonl", [{"input_ids": list(range(5000))}] * 40)
    with Counting(1) as executor:
        make_plan(corpus, "plan", PlanConfig(seq_len=4096, overlong="truncate"), executor=executor)
    assert len(sizes) >= 4
    assert sum(sizes) < 40 * 5000 / 8


def test_a_pool_of_processes_in_another_folder(corpus):
    make_plan(corpus, "local", CONFIG)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.chdir, ("/",)) as pool:
        make_plan(corpus, "plan", CONFIG, executor=pool)
    assert contents("plan") == contents("local")


def remote_contents(url):
    folder = locate(url)
    names = folder.fs.find(folder.path)
    return {name.removeprefix(f"{folder.path}/"): folder.fs.cat_file(name) for name in names}


def test_stores_and_plans_in_object_storage(corpus, tmp_path):
    root = f"memory://{tmp_path.name}"
    make_store(corpus, "store")
    make_store(corpus, f"{root}/store")
    assert remote_contents(f"{root}/store") == contents("store")
    make_plan("store", "plan", CONFIG)
    make_plan(corpus[0], f"{root}/plan", CONFIG)
    make_plan(f"{root}/store", f"{root}/plan", CONFIG, force=True)
    assert remote_contents(f"{root}/plan/packs") == contents("plan/packs")
    assert remote_contents(f"{root}/plan").keys() == contents("plan").keys()


class KillsItsWorker:
    """Wraps a task, and the first time that it runs, kills the process once the task has run."""

    def __init__(self, work, marker):
        self.work, self.marker = work, marker

    def __call__(self, task):
        result = self.work(task)
        if not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return result


def test_dask_writes_the_same_bytes_although_workers_are_killed(corpus, cli, monkeypatch):
    distributed = pytest.importorskip("distributed")
    submit, kinds = distributed.cfexecutor.ClientExecutor.submit, set()

    def submit_killer(executor, work, task):
        kind = getattr(work, "func", work).__name__
        kinds.add(kind)
        if kind in ("scan_group", "call", "_write"):
            work = KillsItsWorker(work, Path(f"killed-{kind}").absolute())
        return submit(executor, work, task)

    monkeypatch.setattr(distributed.cfexecutor.ClientExecutor, "submit", submit_killer)
    command = "plan a.jsonl b.arrow c.idx --seq-len 64 --dp 2 --overlong split -o"
    cli(f"{command} local")
    with distributed.LocalCluster(
        **LOOPBACK, processes=True, n_workers=2, threads_per_worker=1
    ) as cluster:
        cli(f"{command} plan --cluster {cluster.scheduler_address}")
    assert len(list(Path().glob("killed-*"))) == 3, kinds
    assert contents("plan") == contents("local")


def test_a_scheduler_that_stops_gives_an_error(caplog):
    distributed = pytest.importorskip("distributed")
    caplog.set_level("INFO", "packprep")
    with distributed.LocalCluster(**LOOPBACK, processes=True, n_workers=0) as cluster:
        Path("scheduler.json").write_text(json.dumps({"address": cluster.scheduler_address}))
        with pytest.raises(PlanError, match="scheduler stopped"), connect("scheduler.json") as pool:
            waiting = pool.submit(abs, 1)
            cluster.close()
            waiting.result(60)
    assert "no workers yet" in caplog.text


@pytest.mark.parametrize("content", [None, "", "{}", "[1]", '{"address": null}'])
def test_a_scheduler_file_without_an_address_is_refused(content, cli, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("distributed"), "Client", None)
    if content is not None:
        Path("scheduler.json").write_text(content)
    result = cli("plan a.jsonl -o plan --seq-len 64 --cluster scheduler.json", status=2)
    assert "neither an address nor a scheduler file" in result.output


def test_a_plan_written_to_s3_replays_as_a_local_one_through_restarts(corpus, s3):
    def replay(plan, restart=False):
        for step in PackedReader(plan, dp_rank=1):
            if restart and step.index == 3:
                s3.restart()
            yield [(batch.tokens.tolist(), batch.labels.tolist()) for batch in step]

    make_plan(corpus[:2], "plan", CONFIG)
    store, plan, index = s3.url("store"), s3.url("plan"), s3.url("index")
    make_store([s3.put(file) for file in corpus[:2]], store)
    make_plan(corpus[2], plan, CONFIG)
    make_plan(store, plan, CONFIG, force=True)
    assert remote_contents(plan).keys() == contents("plan").keys()
    assert remote_contents(f"{plan}/packs") == contents("plan/packs")
    make_plan(store, index, PlanConfig(**vars(CONFIG) | {"index_only": True}))
    assert list(islice(replay(index), 9)) == list(islice(replay("plan"), 9))
    assert list(replay(plan, restart=True)) == list(replay("plan"))
