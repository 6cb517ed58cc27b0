"""Each quantizer's share of the noise at the outputs, and the cheapest steps that remove enough of it."""

from __future__ import annotations

from dataclasses import dataclass

from qcore.builtin.accuracy.sensitivity import output_noise
from qcore.errors import InputError
from qcore.graph.operation import Operation
from qcore.pipeline.job import Job
from qcore.quant.config import Port, QuantConfig
from qcore.quant.quantizer import Quantizer
from qcore.quant.rules import FLOAT, Format

#: The steps, from the cheapest: the formats of weights and of activations.
STEPS = {
    "dynamic ranges": (Format(), Format(dynamic=True)),
    "dynamic ranges per row": (Format(), Format(dynamic=True, granularity="row")),
    "float arithmetic": (Format(), FLOAT),
    "16-bit weights": (Format(bits=16), FLOAT),
    "float": (FLOAT, FLOAT),
}
RANK = {step: rank for rank, step in enumerate(STEPS)}
#: A layer's input counts as noisy from this share of all the noise.
_NOTABLE = 0.005


@dataclass(frozen=True)
class _Move:
    """A step for the operations that must take it together for some quantizers' noise to go."""

    operations: tuple[Operation, ...]
    step: str
    ports: tuple[Port, ...]
    #: The noise that is left at those ports afterwards.
    left: float = 0.0


class Blame:
    """One measurement, in one forward and one backward sweep. `free` operations may change; `taken` ones have."""

    def __init__(self, job: Job, outputs: list[str], free: set[Operation], taken: dict[Operation, str]) -> None:
        self.job, self.free, self.taken = job, free, taken
        self.work, self.weights = job.work(), job.executor(quantized=False).weights
        self.sizes = {
            operation: sum(job.graph.constants[operation.inputs[w.index]].numel() for w in self.weights(operation))
            for operation in self.work
        }
        self.total_time = sum(job.target.costs.time(work, "float") for work in self.work.values()) or 1.0
        self.total_size = 4 * sum(self.sizes.values()) or 1
        trials = {step: self._trial(step) for step in STEPS if step.startswith("dynamic")}
        measures = {name: measure for name, measure in job.check().items() if name in outputs}
        self.measured = sum(10 ** (-measure.worst / 10) for measure in measures.values())
        configs = [job.config, *trials.values()]
        noises = output_noise(job.executor(quantized=False), configs, job.held_out(), measures)
        self.noise, *others = job.team.agree(noises)
        self.moves = self._removals() + [
            _Move((job.graph[port.operation],), step, (port,), left)
            for step, after in zip(trials, others, strict=True)
            for port, left in after.items()
        ]

    def noisy_inputs(self) -> list[Operation]:
        """The layers with dynamic ranges whose input adds a notable share of the noise."""
        job, least = self.job, _NOTABLE * sum(self.noise.values())
        dynamic = (op for op in self.work if op in self.free and job.config.mode(job.graph, op) == "dynamic")
        return [op for op in dynamic if self.noise.get(Port(op.name, "input", 0), 0) > least]

    def choose(self, share: float) -> list[dict[Operation, str]]:
        """The moves, best first, after which the noise is estimated at `share` of what it is now."""
        noise, moves, chosen = dict(self.noise), self.moves, []
        steps: dict[Operation, str] = {}
        # Far below 0 dB the measured noise levels off, and only the estimate still tells how much must go.
        excess = (total := sum(noise.values())) - share * min(total, 2 * self.measured)

        def gain(move: _Move) -> float:
            return sum(noise.get(port, 0.0) for port in move.ports) - move.left

        while excess > 0 and (moves := [move for move in moves if gain(move) > 0]):
            # Removing more than is needed earns nothing.
            moves.sort(key=lambda move: min(gain(move), excess) / self._cost(move, steps))
            for move in [moves.pop() for _ in range(1 + len(moves) // 256)]:  # several at a time keeps it near linear
                excess -= gain(move)
                noise |= dict.fromkeys(move.ports, move.left / len(move.ports))
                chosen.append({op: move.step for op in move.operations if self._rank(op, steps) < RANK[move.step]})
                steps |= chosen[-1]
        return list(filter(None, chosen))

    def _rank(self, operation: Operation, steps: dict[Operation, str]) -> int:
        return RANK.get(steps.get(operation) or self.taken.get(operation, ""), -1)

    def _trial(self, step: str) -> QuantConfig:
        """A config of only the inputs that could take a dynamic step, in that step's format."""
        job, trial = self.job, QuantConfig()
        for operation in self.work:
            able = operation in self.free and operation.kind in job.target.dynamic and len(self.weights(operation)) == 1
            if able and (present := job.config.input(operation)) and self._rank(operation, {}) < RANK[step]:
                spec = STEPS[step][1].spec(job.target.activations)
                trial.set_input(operation, 0, Quantizer(spec) if spec != present.spec else None)
        return trial

    def _has_wide_weights(self) -> bool:
        try:
            self.job.target.check(STEPS["16-bit weights"][0].spec(self.job.target.weights), "weights")
        except InputError:
            return False
        return True

    def _removals(self) -> list[_Move]:
        """For each quantizer, the step that takes it away."""
        graph, config, moves = self.job.graph, self.job.config, []
        heads = {member: operation for operation in self.work for member in config.fused(graph, operation)}
        quantizers, wide = config.quantizers(), self._has_wide_weights()
        for ports in quantizers.values():
            touching = (graph[port.operation] for port in ports)
            operations = tuple(dict.fromkeys(heads.get(operation, operation) for operation in touching))
            step = "float arithmetic"
            if ports[0].value(graph) in graph.constants and self.weights(layer := operations[0]):
                step = "16-bit weights" if wide and self._rank(layer, {}) < RANK["16-bit weights"] else "float"
                if (data := config.input(layer)) and len(quantizers[data]) == 1:  # it goes with the integer kernel
                    ports = list(dict.fromkeys([*ports, *quantizers[data]]))
            if self.free.issuperset(operations):
                moves.append(_Move(operations, step, tuple(ports)))
        return moves

    def _cost(self, move: _Move, steps: dict[Operation, str]) -> float:
        """The added time and size, each as a share of the float model's."""
        costs, time, size = self.job.target.costs, 0.0, 0.0
        for operation in move.operations:
            rank, work = self._rank(operation, steps), self.work[operation]
            if rank >= RANK[move.step]:
                continue
            mode = self.job.config.mode(self.job.graph, operation) if rank < RANK["float arithmetic"] else "float"
            if move.step.startswith("dynamic"):
                time += 2 * costs.conversion(work.inputs + work.outputs)
            elif mode in ("integer", "dynamic"):
                borders = costs.conversion(work.inputs + work.outputs) if mode == "integer" else 0
                time += max(costs.time(work, "float") - costs.time(work, mode), 0) + borders
            size += self.sizes[operation] * {"16-bit weights": 1, "float": 2}.get(move.step, 0)
        return time / self.total_time + size / self.total_size + 1e-6
