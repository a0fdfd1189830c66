"""One planted fault in each of many jobs of real trainers: python -m tests.integration.planted"""

import collections
import json
import multiprocessing
import os
import re
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

import safecoll
from safecoll.testing._rank import LOOPBACK, yield_to_other_ranks

STEPS = 6
# By kind of fault, the causes that are true of it.
CAUSES = {
    "extra call": "made an extra call|control flow differs",
    "extra barrier": "made an extra call|control flow differs",
    "skipped call": "skipped the call|control flow differs",
    "other shape": "shape depends on the rank's data",
    "other dtype": "dtype depends on the rank's data",
    "skipped module": "no gradient to .*middle|different FSDP modules",
    "early stop": "left the loop|control flow differs",
    "exception": "raised KeyError",
    "kill": "$^",
    "sleep": "$^",
}


class Job(NamedTuple):
    trainer: object
    kind: str | None
    size: int
    culprit: int


class Fault:
    def __init__(self, job, rank):
        self.kind, self.step = job.kind if rank == job.culprit else None, 0

    def is_due(self, kind):
        return self.kind == kind and self.step == 3

    def in_the_step(self):
        if self.is_due("extra call"):
            dist.all_reduce(torch.ones(3))
        if self.is_due("extra barrier"):
            dist.barrier()
        if self.is_due("exception"):
            raise KeyError("label")
        if self.is_due("kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.is_due("sleep"):
            time.sleep(60)
        if not self.is_due("skipped call"):
            dtype = torch.float64 if self.is_due("other dtype") else torch.int64
            dist.all_reduce(torch.ones(1 + self.is_due("other shape"), dtype=dtype))


class Network(nn.Module):
    def __init__(self, fault):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.fault = fault

    def forward(self, x):
        x = self.first(x)
        if not self.fault.is_due("skipped module"):
            x = self.middle(x)
        return {"loss": self.last(x).square().mean()}


def rows(count):
    return torch.randn(count, 4, generator=torch.Generator().manual_seed(1))


def batches():
    return rows(STEPS * dist.get_world_size() * 2).view(STEPS, -1, 2, 4)[:, dist.get_rank()]


def lightning_trainer(fault, size):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Network(fault)

        def training_step(self, batch):
            fault.step += 1
            fault.in_the_step()
            self.trainer.should_stop |= fault.is_due("early stop")
            return self.network(batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    trainer = lightning.Trainer(
        accelerator="cpu", devices=size, strategy="ddp", max_epochs=1, logger=False,
        enable_progress_bar=False, enable_model_summary=False,
    )  # fmt: skip
    trainer.fit(Module(), torch.utils.data.DataLoader(rows(STEPS * size * 2), batch_size=2))


def transformers_trainer(fault, size):
    import transformers

    class Planting(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            fault.step += 1
            fault.in_the_step()

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= fault.is_due("early stop")

    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2, logging_steps=2,
        num_train_epochs=1, report_to=[], disable_tqdm=True, ddp_find_unused_parameters=False,
    )  # fmt: skip
    examples = [{"x": row} for row in rows(STEPS * size * 2)]
    options = {"train_dataset": examples, "callbacks": [Planting]}
    transformers.Trainer(Network(fault), arguments, **options).train()


def loop(fault, step):
    for batch in batches():
        fault.step += 1
        if fault.is_due("early stop"):
            break
        fault.in_the_step()
        step(batch)
    dist.barrier()


def deepspeed_zero_3(fault, size):
    import deepspeed

    deepspeed.init_distributed("gloo")
    model = Network(fault)
    settings = {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    }
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)

    def step(batch):
        engine.backward(engine(batch)["loss"])
        engine.step()

    loop(fault, step)


def fsdp2(fault, size):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    model, mesh = Network(fault), dist.init_device_mesh("cpu", (size,))
    for part in (*model.children(), model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step(batch):
        model(batch)["loss"].backward()
        optimizer.step()

    loop(fault, step)


def pipeline(fault, size):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    stage = PipelineStage(nn.Linear(4, 4), rank, size, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
    loop(fault, lambda batch: schedule.step(*[batch][: rank == 0], target=batch))


TRAINERS = [lightning_trainer, transformers_trainer, deepspeed_zero_3, fsdp2, pipeline]


def jobs():
    """Every kind in every trainer, on two ranks or three. A stage has no module to skip."""
    pairs = [(t, k) for t in TRAINERS for k in CAUSES if (t, k) != (pipeline, "skipped module")]
    sizes = [2 if number % 3 == 2 else 3 for number in range(len(pairs))]
    return [Job(*pairs[n], size, n % size) for n, size in enumerate(sizes)]


def _be_a_rank(job, rank, port, folder):
    log = os.open(f"{folder}/{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.chdir(folder)
    places = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) | {"GROUP_RANK": "0"}
    sizes = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(job.size))
    address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "TORCHELASTIC_RUN_ID": "0"}
    os.environ.update(LOOPBACK | places | sizes | address)
    yield_to_other_ranks()
    safecoll.configure(report_dir="reports", stall_after=4 if job.kind else 60, shm_dir=folder)
    job.trainer(Fault(job, rank), job.size)
    dist.destroy_process_group()


def run(job):
    """The reports, until one names a suspect of a fault in the steps, and the ranks' output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        fork = multiprocessing.get_context("fork").Process
        ranks = [fork(target=_be_a_rank, args=(job, r, port, folder)) for r in range(job.size)]
        for rank in ranks:
            rank.start()
        deadline, reports, is_running = time.monotonic() + 120, [], True
        while is_running and not any(report["suspects"] for report in reports):
            time.sleep(0.05)
            is_running = any(rank.is_alive() for rank in ranks) and time.monotonic() < deadline
            paths = sorted(Path(folder, "reports").glob("*.json"), key=os.path.getmtime)
            reports = [json.loads(path.read_text()) for path in paths]
        statuses = [rank.exitcode for rank in ranks]
        for rank in ranks:
            rank.kill()
            rank.join()
        return reports, statuses, "".join(p.read_text() for p in Path(folder).glob("*.log"))


def score(job):
    reports, _, output = run(job)
    report = next((r for r in reports if r["suspects"]), {"suspects": [], "cause": None})
    cause = report["cause"] or ""
    named = re.match(r"(?:DDP on )?ranks? (\d\S*)", cause)
    is_true = re.search(CAUSES[job.kind], cause) and (not named or named[1] == str(job.culprit))
    found = {
        "culprit among the suspects": job.culprit in report["suspects"],
        "culprit alone": report["suspects"] == [job.culprit],
        "cause stated": bool(cause),
        "cause wrong": bool(cause and not is_true),
    }
    if found["cause wrong"] or not found["culprit among the suspects"] or os.environ.get("V"):
        print(job.trainer.__name__, *job[1:], found, report.get("text", output), sep="\n")
    return found


def is_silent(trainer):
    reports, statuses, output = run(Job(trainer, None, 3, 0))
    found = not (reports or any(statuses) or None in statuses or "safecoll" in output)
    if not found:
        print(trainer.__name__, statuses, output, sep="\n")
    return found


def main(pattern=""):
    os.environ.update(DS_ACCELERATOR="cpu", HF_HUB_OFFLINE="1")
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    torch.set_num_threads(1)
    safecoll.patch()
    # Each rank would take long to import them.
    for name in ("deepspeed", "lightning", "transformers.trainer", "torch.distributed.pipelining"):
        __import__(name)
    chosen = [job for job in jobs() if re.search(pattern, f"{job.trainer.__name__} {job.kind}")]
    totals = collections.Counter(jobs=len(chosen))
    for trainer in dict.fromkeys(job.trainer for job in chosen):
        totals.update({"trainers": 1, "silent without a fault": is_silent(trainer)})
    for job in chosen:
        totals.update(score(job))
        sys.stdout.flush()
    print(json.dumps(totals))


if __name__ == "__main__":
    main(*sys.argv[1:])
