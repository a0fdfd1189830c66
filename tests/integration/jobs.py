"""Ordinary two-process jobs that know nothing of safecoll: torchrun jobs.py FOLDER NAME...

Each writes its parameters and logged metrics to FOLDER/NAME-RANK.json.
"""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def dataset(length=32):
    generator = torch.Generator().manual_seed(1)
    features = torch.randn(length, 4, generator=generator)
    return torch.utils.data.TensorDataset(features, (features.sum(1) > 0).long())


def loader():
    return torch.utils.data.DataLoader(dataset(), batch_size=4)


def train(model, optimizer=None, steps=4, log=True, shard=RANK):
    optimizer, logged = optimizer or torch.optim.Adam(model.parameters(), 0.01), []
    for step in range(steps):
        features, labels = dataset()[8 * step + shard : 8 * step + 8 : 2]
        loss = nn.functional.cross_entropy(model(features), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if log:
            dist.all_reduce(total := loss.detach().clone())
            logged.append(total)
    return model, logged


def ddp():
    return train(DistributedDataParallel(network()))


def ddp_static_graph():
    return train(DistributedDataParallel(network(), static_graph=True))


def ddp_join():
    model = DistributedDataParallel(network())
    with model.join():
        return train(model, steps=2 + 2 * RANK, log=False)


def ddp_comm_hook():
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    model = DistributedDataParallel(network())
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0.1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return train(model)


def zero_optimizer():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    trained = train(model, optimizer)
    optimizer.consolidate_state_dict()
    return trained


def fsdp2_with_checkpoint():
    import torch.distributed.checkpoint as checkpoint

    from tests.checks.torch_parts import fully_shard

    mesh = dist.init_device_mesh("cpu", (2,))
    model, logged = train(fully_shard(network(), mesh=mesh))
    checkpoint.save(model.state_dict(), checkpoint_id=FOLDER / "checkpoint")
    restored = fully_shard(network(), mesh=mesh)
    checkpoint.load(restored.state_dict(), checkpoint_id=FOLDER / "checkpoint")
    return restored, logged


def dtensor():
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    layers = nn.Sequential(*(layer for index, layer in enumerate(network()) if index != 1))
    model = parallel.parallelize_module(layers, dist.init_device_mesh("cpu", (2,)), plan)
    return train(model, shard=0)  # Ranks that share one model must share their batch.


def async_save():
    import torch.distributed.checkpoint as checkpoint

    model, logged = train(DistributedDataParallel(network()))
    # Its thread makes collectives while training goes on, so it needs a group of its own.
    saving = checkpoint.async_save(
        model.state_dict(), checkpoint_id=FOLDER / "async", process_group=dist.new_group()
    )
    _, later = train(model)
    saving.result()
    checkpoint.load(model.state_dict(), checkpoint_id=FOLDER / "async")
    return model, logged + later


def pipelining():
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    part = network()[:3] if RANK == 0 else network()[3:]
    stage = PipelineStage(part, RANK, 2, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, loss_fn=nn.functional.cross_entropy)
    optimizer, losses = torch.optim.Adam(part.parameters(), 0.01), []
    features, labels = dataset()[:]
    for _ in range(3):
        optimizer.zero_grad()
        schedule.step(features) if RANK == 0 else schedule.step(target=labels, losses=losses)
        optimizer.step()
    dist.broadcast(loss := sum(losses, torch.zeros(())).detach(), 1)
    return part, [loss]


def elastic():
    """Rank 1 dies in the first attempt, and the second goes on from the checkpoint."""
    attempt, saved = os.environ["TORCHELASTIC_RESTART_COUNT"], FOLDER / "elastic.pt"
    # The launcher's store outlives an attempt, and still has the addresses of its ranks.
    store, _, size = next(dist.rendezvous("env://"))
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(attempt, store), rank=RANK, world_size=size
    )
    model = DistributedDataParallel(network())
    if attempt == "0":
        train(model)
        if RANK == 0:
            torch.save(model.state_dict(), saved)
        dist.barrier()
        if RANK == 1:
            os._exit(9)
    model.load_state_dict(torch.load(saved))
    return train(model)


def deepspeed_zero(stage):
    import deepspeed

    deepspeed.init_distributed("gloo")
    model = network()
    settings = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0},
    }
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=settings)
    logged = []
    for step in range(4):
        features, labels = dataset()[8 * step + RANK : 8 * step + 8 : 2]
        engine.backward(loss := nn.functional.cross_entropy(engine(features), labels))
        engine.step()
        logged.append(loss.detach())
    whole = network()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        whole.load_state_dict(model.state_dict())
    return whole, logged


def deepspeed_zero_2():
    return deepspeed_zero(2)


def deepspeed_zero_3():
    return deepspeed_zero(3)


def torchmetrics():
    import torchmetrics

    (features, labels), model = dataset(9 + 5 * RANK)[:], network()
    scores = model(features).detach().softmax(1)[:, 1]
    metrics = [torchmetrics.AUROC("binary"), torchmetrics.Accuracy("binary")]
    for metric in metrics:
        metric.update(scores, labels)
    return model, [metric.compute() for metric in metrics]


def lightning_trainer():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()

        def training_step(self, batch):
            loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
            self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True)
            self.log("most", loss, on_epoch=True, sync_dist=True, reduce_fx="max")
            return loss

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, default_root_dir=FOLDER,
        logger=False, enable_progress_bar=False,
    )  # fmt: skip
    trainer.fit(model := Module(), loader())
    return model, [value for _, value in sorted(trainer.logged_metrics.items())]


def new_fabric():
    import lightning

    fabric = lightning.Fabric(accelerator="cpu", devices=2, strategy="ddp")
    fabric.launch()
    return fabric


def fabric():
    fabric, model, logged = new_fabric(), network(), []
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), 0.01))
    for features, labels in fabric.setup_dataloaders(loader()):
        optimizer.zero_grad()
        fabric.backward(loss := nn.functional.cross_entropy(model(features), labels))
        optimizer.step()
        logged += [fabric.all_gather(loss.detach()), fabric.all_reduce(loss.detach())]
    return model, logged


def fabric_column():
    matrix = torch.arange(6.0).view(3, 2)
    return nn.Module(), [new_fabric().all_reduce(matrix[:, 0], reduce_op="sum"), matrix]


def accelerate():
    from accelerate import Accelerator

    accelerator, model, logged = Accelerator(cpu=True), network(), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    model, optimizer, batches = accelerator.prepare(model, optimizer, loader())
    assert accelerator.num_processes == 2
    for features, labels in batches:
        optimizer.zero_grad()
        accelerator.backward(loss := nn.functional.cross_entropy(model(features), labels))
        optimizer.step()
        logged += [
            accelerator.gather_for_metrics(labels),
            accelerator.reduce(loss.detach(), "mean"),
        ]
    return model, logged


def transformers_trainer(stop_early=False, length=24):
    import transformers

    class StopOnOneRank(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= stop_early and RANK == 1 and state.global_step == 3

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    model = transformers.BertForSequenceClassification(config)
    examples = [{"input_ids": torch.randint(16, (5,)), "labels": n % 2} for n in range(length)]
    arguments = transformers.TrainingArguments(
        str(FOLDER), use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2,
        num_train_epochs=1, logging_steps=2, eval_strategy="epoch", report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(
        model, arguments, train_dataset=examples, eval_dataset=examples, callbacks=[StopOnOneRank]
    )
    trainer.train()
    history = trainer.state.log_history
    kept = [v for entry in history for k, v in entry.items() if k.endswith(("loss", "norm"))]
    return model, [torch.tensor(kept, dtype=torch.float64)]


def transformers_stopping_early():
    return transformers_trainer(stop_early=True)


def transformers_with_fewer_batches():
    return transformers_trainer(length=24 - 8 * RANK)


def as_lists(tensors):
    return [(t.full_tensor() if hasattr(t, "full_tensor") else t).tolist() for t in tensors]


if __name__ == "__main__":
    if len(sys.argv) > 3:  # Torch's own parts share one launch. A trainer starts its own group.
        dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        trained, metrics = globals()[name]()
        found = {
            "parameters": as_lists(trained.state_dict().values()),
            "metrics": as_lists(metrics),
        }
        found["module"] = dist.all_reduce.__module__
        (FOLDER / f"{name}-{RANK}.json").write_text(json.dumps(found))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
