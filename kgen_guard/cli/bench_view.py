"""A benchmark's results, printed a line at a time as they come."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TextIO

from kgen_guard.evals.bench.records import Benchmark, Measurement, Passes, Plan, Speedup
from kgen_guard.evals.bench.workload import COMPARED

_LABEL_WIDTH = 24
_COLUMNS = ("backward", "GPU only", "fwd+bwd", "GPU only", "peak MiB")


@dataclass
class View:
    stream: TextIO
    _heading: str = ""

    def begin(self, plan: Plan) -> None:
        self._print(f"{plan.dtype}, K = V = {plan.head_size}, decay {plan.decay:g}. Times are medians, in ms.")
        if plan.packed or plan.group > 1:
            self._print(f"Packed: {'yes' if plan.packed else 'no'}. Value heads for each key head: {plan.group}.")
        if plan.peers:
            self._print("On its first run, a peer can take minutes to compile and tune itself.")

    def show(self, event: Measurement | Speedup | str) -> None:
        if isinstance(event, Measurement):
            sizes = ", ".join(map(str, event.shape))
            self._under(f"{event.op} at B, T, H = {sizes}; floor {event.floor_ms:.3f} ms", *_COLUMNS, " worst error")
            name, error = max(event.errors.items(), key=lambda item: item[1])
            memory = f"{event.peak_bytes / 2**20:,.0f}"
            self._row(event.contender, *_cells(event.ms, "{:.3f}"), memory, f" {error:.1e} {name}")
        elif isinstance(event, Speedup):
            if len(event.shapes) > 1:
                self._under(f"{event.op}, geometric mean over shapes", *_COLUMNS[:4])
            count = [f" of {len(event.shapes)} shapes"] if len(event.shapes) > 1 else []
            self._row(f"{event.peer} / {event.gold}", *_cells(event.ratio, "{:.2f}x"), *count)
        else:
            self._print(f"Note: {event}")

    def end(self, result: Benchmark) -> None:
        versions = ", ".join(f"{name} {version}" for name, version in result.versions.items())
        rate, (sequences, tokens) = result.copy_bytes_per_second / 1e12, COMPARED
        self._print(
            f"\n{result.device}, {versions}\n"
            "'GPU only' leaves out waits for Python to launch kernels. Above 1x, gold is faster.\n"
            f"The backward's floor moves each input and gradient once, at {rate:.2f} TB/s.\n"
            f"Errors are relative L2 from float64, over up to {tokens.stop} tokens of {sequences.stop} sequences."
        )

    def _under(self, heading: str, *columns: str) -> None:
        if heading != self._heading:
            self._heading = heading
            self._print(f"\n{heading}")
            self._row("", *columns)

    def _row(self, label: str, *cells: str) -> None:
        self._print(label.ljust(_LABEL_WIDTH) + " ".join(cell.rjust(8) for cell in cells))

    def _print(self, text: str) -> None:
        print(text, file=self.stream, flush=True)


def _cells(figures: Passes, style: str) -> list[str]:
    return [style.format(figure) for _, figure in figures]
