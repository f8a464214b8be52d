"""Trains a small model of each member through the gold kernels, beside the same model on the plain recurrence.

python examples/train.py                          writes runs/train/MEMBER.json and runs/train/losses.png
python examples/train.py --members gdn --no-plot  needs no matplotlib
python examples/train.py --plot-only              draws the JSON files that are there

The exit status is 1 if a loss is not finite.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import triton
from recall_model import (
    HEAD_SIZE,
    KEYS,
    MEMBERS,
    UNSCORED,
    Mixer,
    RecallModel,
    kernel_mixer,
    plain_mixer,
    recall_batches,
)

SCHEMA_VERSION = 1
LEARNING_RATE = 3e-3


def train(member: str, mixer: Mixer, options: argparse.Namespace) -> dict[str, Any]:
    """The seed alone decides the weights and the batches. A loss that is not finite is recorded as None."""
    started = time.perf_counter()
    torch.manual_seed(options.seed)
    model = RecallModel(member, mixer, options.heads).to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, betas=(0.9, 0.95), fused=True)
    batches = recall_batches(options.steps, options.batch, options.pairs, options.seed)
    losses = []
    for tokens, targets in zip(*(x.to(options.device) for x in batches), strict=True):
        with torch.autocast(options.device.type, torch.bfloat16):
            logits = model(tokens)
        loss = F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), ignore_index=UNSCORED)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.detach())
    values = [loss if math.isfinite(loss) else None for loss in torch.stack(losses).tolist()]
    return {"losses": values, "seconds": round(time.perf_counter() - started, 2)}


def compare(member: str, options: argparse.Namespace) -> dict[str, Any]:
    return {
        "schema_version": SCHEMA_VERSION,
        "member": member,
        "device": torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else "emulated",
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
        "settings": {
            **{name: getattr(options, name) for name in ("backend", "steps", "batch", "heads", "seed")},
            "tokens": 4 * options.pairs,
            "head_size": HEAD_SIZE,
            "learning_rate": LEARNING_RATE,
        },
        "kernels": train(member, kernel_mixer(member, options.backend), options),
        "reference": train(member, plain_mixer, options),
    }


def curves(record: dict[str, Any]) -> list[torch.Tensor]:
    runs = (record[name]["losses"] for name in ("kernels", "reference"))
    return [torch.tensor([math.nan if loss is None else loss for loss in losses]) for losses in runs]


def summary(record: dict[str, Any]) -> str:
    ours, plain = curves(record)
    return (
        f"{record['member']}: loss {ours[0]:.3f} at first and {ours[-10:].mean():.3f} over the last ten steps; "
        f"reference {plain[0]:.3f} and {plain[-10:].mean():.3f}; largest gap {(ours - plain).abs().max():.4f}"
    )


def plot(records: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    columns, rows = min(3, len(records)), math.ceil(len(records) / 3)
    figure = Figure(figsize=(4 * columns, 3 * rows), layout="constrained")
    for index, record in enumerate(records):
        axes = figure.add_subplot(rows, columns, index + 1)
        ours, plain = curves(record)
        steps = range(1, len(ours) + 1)
        axes.plot(steps, plain, color="0.7", linewidth=3, label="plain recurrence")
        axes.plot(steps, ours, color="C0", linewidth=1, label=f"gold kernels ({record['settings']['backend']})")
        axes.set(title=f"{record['member']} ({record['device']})", xlabel="step", ylabel="loss", ylim=(0, None))
        axes.legend()
    figure.savefig(path, dpi=100)


def load(path: Path) -> dict[str, Any]:
    try:
        record: dict[str, Any] = json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        sys.exit(f"{path} is not JSON: {error}")
    if not isinstance(record, dict) or record.get("schema_version") != SCHEMA_VERSION:
        sys.exit(f"{path} is not a training record of schema_version {SCHEMA_VERSION}")
    return record


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--members", nargs="+", choices=MEMBERS, default=list(MEMBERS))
    parser.add_argument("--backend", choices=["auto", "triton", "native"], default="auto")
    parser.add_argument("--device", default="cuda", help="cuda[:N], or cpu to emulate the kernels, very slowly")
    parser.add_argument("--out", type=Path, default=Path("runs/train"))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--heads", type=int, default=2)
    parser.add_argument("--pairs", type=int, default=25, help="to recall; a sequence has four times as many tokens")
    parser.add_argument("--seed", type=int, default=0)
    plotting = parser.add_mutually_exclusive_group()
    plotting.add_argument("--no-plot", action="store_true")
    plotting.add_argument("--plot-only", action="store_true")
    options = parser.parse_args()
    if min(options.steps, options.batch, options.heads, options.pairs) < 1 or options.pairs > KEYS:
        parser.error(f"--steps, --batch, --heads and --pairs must be positive, and --pairs at most {KEYS}")
    if not options.no_plot and not find_spec("matplotlib"):
        parser.error("the plot needs matplotlib: install kgen-guard[plot], or pass --no-plot")
    if options.plot_only:
        options.members = [member for member in options.members if (options.out / f"{member}.json").exists()]
        if not options.members:
            parser.error(f"{options.out} holds no member's JSON file")
        return options
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if (options.device if options.device != "cuda" else "cuda:0") not in devices:
        parser.error(f"--device {options.device} is not available; this machine has {', '.join(devices)}")
    options.device = torch.device(options.device)
    return options


def main() -> None:
    options = parse()
    records = []
    for member in options.members:
        path = options.out / f"{member}.json"
        if not options.plot_only:
            options.out.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(compare(member, options)) + "\n", encoding="utf-8")
        records.append(load(path))
        print(summary(records[-1]), flush=True)
    if not options.no_plot:
        plot(records, options.out / "losses.png")
        print(options.out / "losses.png")
    if failed := [record["member"] for record in records if any(curve.isnan().any() for curve in curves(record))]:
        sys.exit(f"the loss was not finite for {', '.join(failed)}")


if __name__ == "__main__":
    main()
