"""`gptq` needs of a block only what `qcore.Block` lists, so a module that runs its own code can be one."""

import math
from contextlib import ExitStack, nullcontext
from functools import partial

import torch
from torch import nn

import qcore
from qcore.execute import ProcessGroup
from qcore_blocktune import state
from qcore_blocktune.gptq import Gptq
from qcore_blocktune.statistics import LayerFit
from qcore_blocktune.sweep import BlockTask
from qcore_blocktune.ties import Ties


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up = nn.RMSNorm(48), nn.Linear(48, 64), nn.Linear(48, 64)
        self.down = nn.Linear(64, 48)

    def forward(self, x):
        x = self.norm(x)
        return self.down(self.gate(x).sigmoid() * self.up(x))


class ModuleBlock:
    """Its graph only lists the matrices, and is never run."""

    name, inputs, outputs = "gated", ("x",), ("y",)

    def __init__(self, module, spec):
        self.module, self.config, graph = module, qcore.QuantConfig(), qcore.Graph()
        for name, child in module.named_modules():
            if isinstance(child, nn.Linear):
                graph.add("Gemm", [f"{name}.input", child.weight.detach()], name=name, transB=1)
                self.config.set_input(name, 1, qcore.Quantizer(spec).fit(child.weight))
        self.operations, self.layers = graph.operations, qcore.Executor(graph, self.config).layers()

    def run(self, feed, outputs=None, *, quantized, watch=None):
        values = dict(feed)

        def hook(layer, _, inputs, output):
            values[layer.input] = inputs[0]
            if watch:
                watch(layer, inputs[0], output)

        weights = {f"{layer.name}.weight": layer.quantizer(layer.weight) for layer in self.layers if quantized}
        with ExitStack() as hooks, torch.no_grad():
            for layer in self.layers:
                hooks.enter_context(self.module.get_submodule(layer.name).register_forward_hook(partial(hook, layer)))
            values["y"] = torch.func.functional_call(self.module, weights, feed["x"])
        return {name: values[name] for name in outputs or self.outputs}

    def frozen(self):
        return nullcontext()


class Batches(list):
    def feed(self, stream, index, names):
        return {"x": self[index]}

    def masks(self, index):
        return {}


def test_gptq_rounds_a_module_and_a_checkpoints_state_restores_it():
    torch.manual_seed(0)
    module, spec = Gated(), qcore.QuantSpec(bits=4, granularity="channel")
    *batches, unseen = torch.randn(17, 4, 16, 12) @ torch.randn(12, 48) + 0.3 * torch.randn(17, 4, 16, 48)
    block, nearest = ModuleBlock(module, spec), ModuleBlock(module, spec)

    def error(block):
        return (block.run({"x": unseen}, quantized=True)["y"] - module(unseen)).square().mean()

    initial, generator = state.capture(block.config, block.operations), torch.Generator().manual_seed(0)
    task = BlockTask(block, Batches(batches), ProcessGroup(), len(batches), generator, 1, math.inf, lambda _: None)
    for layers in (block.layers[:2], block.layers[2:]):
        Gptq().round_block(task, [LayerFit(layer) for layer in layers], Ties(block.layers))
    assert error(block) < error(nearest) / 2

    state.apply(nearest.config, state.changes(initial, state.capture(block.config, block.operations)))
    assert error(nearest) == error(block)
