"""Times the report of a large comparison: writing it, and then loading, filtering and opening a row in Chromium.

    python benchmarks/report_page.py RUN [--kernels 3000]

RUN is a finished comparison. Its attempts are copied, each kernel made distinct, until there are enough.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from kgen_guard.reporting.readers import read_run
from kgen_guard.reporting.writers import write

# Each step ends when the browser has drawn the frame that follows it.
STEPS = """async () => {
    const drawn = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    await drawn();
    const load = performance.now(), show = document.querySelector("[name=show]");
    show.value = "missed";
    show.dispatchEvent(new Event("input", { bubbles: true }));
    await drawn();
    const filtered = performance.now();
    document.querySelector("#matrix tbody tr").click();
    while (!document.querySelector("dialog").open) await drawn();
    await drawn();
    return { load, filter: filtered - load, open: performance.now() - filtered };
}"""


def enlarge(run: Path, large: Path, kernels: int) -> int:
    shutil.copytree(run, large)
    plan = json.loads((run / "plan.json").read_text())
    sample, held = plan["samples"], len(list(large.glob("attempts/*/*/*/round-*/kernel.py")))
    while 0 < held < kernels:
        sample += 1
        for folder in large.glob(f"attempts/*/*/sample-{sample % plan['samples'] + 1:03}"):
            for file in shutil.copytree(folder, folder.with_name(f"sample-{sample:03}")).glob("*/round.json"):
                stored = json.loads(file.read_text())
                stored["source"] = stored["source"] and f"# sample {sample}\n{stored['source']}"
                file.write_text(json.dumps(stored))
                held += stored["source"] is not None
    (large / "plan.json").write_text(json.dumps({**plan, "samples": sample}))
    return held


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--kernels", type=int, default=3000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        large = Path(scratch, "run")
        kernels, started = enlarge(arguments.run, large, arguments.kernels), time.monotonic()
        file = write(read_run(large), large, "html")
        print(f"{kernels} kernels: {file.stat().st_size / 1e6:.1f} MB, written in {time.monotonic() - started:.1f} s")
        flags = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        visits = []
        for _ in range(5):
            with browser.new_page(offline=True) as page:
                page.goto(file.as_uri())
                visits.append(page.evaluate(STEPS))
        for step in visits[0]:
            print(f"{step}: {statistics.median(visit[step] for visit in visits):.0f} ms (Chromium {browser.version})")


if __name__ == "__main__":
    main()
