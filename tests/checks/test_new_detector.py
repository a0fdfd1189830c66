"""The recipe in CONTRIBUTING.md, followed to the letter on a copy of the package."""

import re
import shutil

from tests.programs import ROOT, python


def test_one_file_and_one_row_give_a_report(tmp_path):
    shutil.copytree(ROOT / "safecoll", tmp_path / "safecoll")
    recipe = (ROOT / "CONTRIBUTING.md").read_text("utf-8").partition("## Add a detector")[2]
    file, table = (tmp_path / path for path in re.findall(r"`(safecoll/\S+\.py)`:", recipe))
    source, diff = re.findall(r"```(?:py|diff)\n(.*?)```", recipe, re.DOTALL)
    file.write_text(source)
    lines = [line[1:] for line in diff.splitlines(keepends=True) if line.strip()]
    for added, beside in zip(lines[::2], lines[1::2], strict=True):
        table.write_text(table.read_text().replace(beside, added + beside))

    python(
        """
        import functools, time, torch, safecoll as dist
        from safecoll.testing import run

        def body(odd_one):
            reports = []
            dist.configure(on_report=reports.append)
            torch.set_default_dtype(torch.float64 if dist.get_rank() == odd_one else torch.float32)
            dist.barrier()
            deadline = time.monotonic() + (2 if odd_one is None else 20)
            while not reports and time.monotonic() < deadline:
                time.sleep(0.05)
            dist.barrier()
            return [(each["kind"], each["suspects"], each["is_fatal"]) for each in reports]

        assert run(functools.partial(body, 2), 3) == [[("dtype", [2], False)]] * 3
        assert run(functools.partial(body, None), 3) == [[]] * 3
        """,
        cwd=tmp_path,
        env={"PYTHONPATH": str(tmp_path)},
    )
