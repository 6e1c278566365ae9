"""Our submodules and lines on other libraries' models, against torch.profiler. Needs transformers.

The profiler runs in a second fit, since we trace nothing beside it. Hooks give it a range for each submodule, and a
backward node belongs to the range in which the operator with its sequence number ran. Lines come from ranges too.
"""

import sys
from collections import Counter

import pytorch_lightning as pl
import torch
from torch.profiler import ProfilerActivity, profile, record_function

from library_models import MODELS, build, make_trainer
from workloads import steptime

from lightning_steptime.report.render.costliest import costliest_modules  # isort: skip
from lightning_steptime.measure.tracing.module_paths import module_paths  # isort: skip

STEPS = 60


class Ranges(pl.Callback):
    """Profiles ten steps, with a range for each submodule and for each line of library_models.py."""

    def __init__(self):
        self.profile = profile(activities=[ProfilerActivity.CPU])
        self.open = []

    def begin(self, name):
        self.open.append(record_function(name).__enter__())

    def end(self):
        self.open.pop().__exit__(None, None, None)

    def trace(self, frame, event, argument):
        def on_line(frame, event, argument):
            self.end()
            if event != "return":
                self.begin(f"line {frame.f_lineno}")
            return on_line

        if frame.f_code.co_filename.endswith("library_models.py"):
            self.begin("call")
            return on_line
        return None

    def on_train_batch_start(self, trainer, model, batch, index):
        if index == 5:
            paths = module_paths(model)
            for part in model.model.modules():
                part.register_forward_pre_hook(lambda part, *args: self.begin(f"module {paths[id(part)]}"))
                part.register_forward_hook(lambda *args: self.end())
            self.profile.start()
            sys.settrace(self.trace)
        if index == 15:
            sys.settrace(None)
            self.profile.stop()
            trainer.should_stop = True

    def shares(self):
        """Return each submodule's and each line's share of the operators' time in forward and backward."""

        def ranges(event):
            names = []
            while event:
                names.append(event.name)
                event = event.cpu_parent
            return [next((name for name in names if name.startswith(kind)), None) for kind in ("module", "line")]

        times, made_in, total = Counter(), {}, 0
        for event in sorted(self.profile.events(), key=lambda event: event.time_range.start):
            is_node = event.name.startswith("autograd::engine::evaluate_function")
            is_operator = event.name.startswith("aten::") and not (
                event.cpu_parent and event.cpu_parent.name.startswith("aten::")
            )
            module, line = made_in.get(event.sequence_nr, (None, None)) if is_node else ranges(event)
            if line and event.sequence_nr >= 0 and not is_node:
                made_in[event.sequence_nr] = (module, line)
            if line and (is_node or is_operator):
                total += event.cpu_time_total
                times[line] += event.cpu_time_total
                while module:
                    times[module] += event.cpu_time_total
                    module = module.rpartition(".")[0]
        return {name: each / total for name, each in times.items()}


def main():
    torch.set_num_threads(1)
    for name in MODELS:
        timer, ranges = steptime.StepTimeCallback(summary=False), Ranges()
        make_trainer(timer, max_epochs=1).fit(*build(name, STEPS))
        make_trainer(ranges, max_epochs=1).fit(*build(name, 17))
        report, theirs = timer.report(), ranges.shares()
        compute = report.seconds["forward"] + report.seconds["backward"]
        modules = {
            f"module {path}": sum(report.modules[path].values()) / compute for _, path in costliest_modules(report)
        }
        lines = Counter()
        for bucket in ("forward", "backward"):
            for line in report.lines[bucket]:
                lines[f"line {line['location'].rpartition(':')[2]}"] += line["share"] * report.seconds[bucket] / compute
        print(f"{name}: own cost {report.own_seconds:.2f} s of {report.wall_seconds:.1f} s")
        for ours in (modules, lines):
            behind = max(theirs.get(each, 0) for each in ours) - theirs.get(max(ours, key=ours.get), 0)
            worst = max(abs(share - theirs.get(each, 0)) for each, share in ours.items())
            verdict = f"DIFFERS, {100 * behind:.1f} points behind the first" if behind else "agrees"
            print(f"  {max(ours, key=ours.get)}: {verdict}; worst share {100 * worst:.1f} points off")


if __name__ == "__main__":
    main()
