"""What it costs to compare replicas and to trace NaNs: python -m benchmarks.replicas"""

import hashlib
import time

import torch
from torch.profiler import ProfilerActivity, profile

import safecoll
from benchmarks import harness
from benchmarks.harness import heading, report, timed
from safecoll._core.buffers import checksum
from safecoll._diagnostics.replicas.checksums import Checksummer


def peak_mebibytes(call):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        peak = max(peak, held := held + event.nbytes())
    return f"{peak / 2**20:.1f} MiB"


def checksums(join):
    device = join(safecoll)
    tensor = torch.randn(2**13, 2**13, device=device)
    room = torch.empty_like(tensor)
    for case, given in {"256 MiB": tensor, "256 MiB, transposed": tensor.t()}.items():
        calls = {
            "a plain copy": lambda given=given: room.copy_(given),
            "checksum": lambda given=given: checksum.of_each([given], device),
            "copy and SHA-1": lambda given=given: hashlib.sha1(
                given.to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()
            ).digest(),
        }
        measures = {name: timed(call, 1, until_done=True) for name, call in calls.items()}
        report(case, measures, 7, {"checksum": 3}, lambda name, _, c=calls: peak_mebibytes(c[name]))


def new_step(device, width=64, tokens=8):
    layer = torch.nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0)
    network = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to(device)
    model = torch.nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.AdamW(model.parameters(), 0)
    batch = torch.randn(tokens, 2, width).to(device)

    def step():
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()

    return step


def steps(join):
    step = new_step(join(safecoll))

    def under(**settings):
        def measure():
            safecoll.configure(**{"replicas_every": 0, "trace_nans": False} | settings)
            return timed(step, 100, until_done=True)()

        return measure

    measures = {
        "checks on": under(),
        "`replicas_every=100`": under(replicas_every=100),
        "`replicas_every=1`": under(replicas_every=1),
        "`trace_nans=True`": under(trace_nans=True),
    }
    report("DDP step, 2 ranks", measures, 30, {"`replicas_every=100`": 1.01}, lambda *_: "")


def under_auto(join, width, tokens):
    """The time inside the hook, against that of all 1,000 steps. Noise would hide a ratio."""
    safecoll.configure(replicas_every="auto")
    spent = []

    def timing(method):
        def timed_method(*arguments):
            start = time.perf_counter()
            method(*arguments)
            spent.append(time.perf_counter() - start)

        return timed_method

    Checksummer.after_step = timing(Checksummer.after_step)
    seconds = timed(new_step(join(safecoll), width, tokens), 1000, until_done=True)() * 1000
    share = f"{sum(spent) / seconds:.2%} of {seconds:.1f} s (target 0.5%)"
    harness.say(
        "1,000 DDP steps", '`replicas_every="auto"`', f"{sum(spent) * 1e3:.0f} ms", share, ""
    )


if __name__ == "__main__":
    backend = harness.arguments(__doc__).backend
    heading("Case", "Variant", "Time", "Ratio", "Extra host memory")
    harness.launch(checksums, 1, backend=backend)
    harness.launch(steps, 2, backend=backend)
    for width, tokens in ((64, 8), (128, 128)):
        harness.launch(under_auto, 2, width, tokens, backend=backend)
