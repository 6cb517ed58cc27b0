"""All that a GGUF file needs of a graph."""

from __future__ import annotations

from torch import Tensor

from qcore import Graph, QuantConfig
from qcore.graph import release, stored
from qcore_transformers import origin
from qcore_transformers.llama import halves
from qcore_transformers.modules import experts

USER = "the backend gguf"


class Source:
    """A model's parameters, by their names in its module. Each is read when it is asked for."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.model = graph, origin.model_of(graph, USER)
        self.published_in = origin.Origin.of(graph).published_in
        self.credit = origin.credit_of(graph)
        #: Those that reach the output. A tied one is there under each of its names.
        self.parameters = origin.parameters(graph, USER)
        self.shapes = {name: tuple(parameter.shape(graph)) for name, parameter in self.parameters.items()}
        self._latest: dict[str, tuple[Tensor, Tensor, Tensor]] = {}

    def value(self, name: str) -> Tensor:
        """As the module holds it, in any float type."""
        return stored(self.parameters[name].value(self.graph)).detach().cpu()

    def coded(self, config: QuantConfig, name: str) -> tuple[Tensor, Tensor, Tensor]:
        """The codes, scales and offsets. The latest are kept, as the next tensor may take their other half."""
        quantizer = self.parameters[name].quantizer(config)
        assert quantizer is not None
        if name not in self._latest:
            self._latest.clear()
            self._latest[name] = self.parameters[name].coded(self.graph, quantizer)
        return self._latest[name]

    def is_layer(self, name: str) -> bool:
        """Whether passes can quantize it. The model's code may also use a matrix in ways of its own."""
        return self.parameters[name].operation.kind in ("MatMul", "Gemm", "Gather", experts.KIND)

    def is_table(self, name: str) -> bool:
        """Whether rows are looked up in it, as opposed to a head with the same values."""
        return self.parameters[name].operation.kind == "Gather"

    def fits_float16(self, name: str) -> bool:
        return halves.fits_float16(self.parameters[name].value(self.graph))

    def are_equal(self, one: str, other: str) -> bool:
        """Whether two can be stored as one. A config may call them tied though the checkpoint has both."""
        first, second = (self.parameters[name].value(self.graph) for name in (one, other))
        is_equal = first.equal(second)
        release(first, second)
        return is_equal
