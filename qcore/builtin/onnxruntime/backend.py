"""ONNX Runtime on a CPU: which patterns its optimizer turns into integer kernels."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from qcore.builtin.onnxruntime.costs import RuntimeCosts
from qcore.builtin.onnxruntime.writer import RuntimeWriter, WebWriter
from qcore.errors import InputError, listing
from qcore.graph import paging
from qcore.graph.graph import Graph
from qcore.graph.operation import Operation
from qcore.graph.writing import onnx_side_files, write_onnx
from qcore.onnx.runner import OnnxRunner, float_file
from qcore.pipeline.runner import Runner, WrittenFile
from qcore.plugin.registry import Registry
from qcore.quant.config import QuantConfig
from qcore.quant.formats import STANDARD, NumberFormat
from qcore.quant.spec import PAIR_LIMIT, QuantSpec
from qcore.quant.target import Role, Target

_CLAMPS = frozenset({"Relu", "Clip", "Min"})


@dataclass(frozen=True)
class RuntimeTarget(Target):
    assume_vnni: bool = False

    def stores(self, format: NumberFormat, role: Role) -> bool:
        """A weight in any codebook is stored with its table, and looked up as the file loads."""
        is_codebook = format.levels(QuantSpec(kind=format, **format.defaults)) is not None
        return super().stores(format, role) or (role == "weights" and is_codebook)

    def check(self, spec: QuantSpec, role: Role) -> None:
        needed = RuntimeWriter.opset_for(spec, "stored" if role == "weights" else "activation")
        if self.max_opset and needed > self.max_opset:
            raise InputError(f"{role} in {spec} need opset {needed}, above the cap of {self.max_opset}")
        # With a zero point, signed codes stand for the same values as the unsigned ones that the file has.
        exact = QuantSpec(signed=spec.signed and self.activations.signed, symmetric=False, dynamic=True)
        if spec.dynamic and (replace(spec, granularity="tensor") != exact or spec.granularity not in ("tensor", "row")):
            raise InputError(f"onnxruntime takes ranges at run time only for asymmetric uint8, not for {spec}")

    def obstacle(self, graph: Graph, operation: Operation) -> str | None:
        attributes, weight = operation.attributes, graph.constant(operation, 1)
        if operation.kind in ("MatMul", "Gemm") and (weight is None or weight.ndim != 2):
            return "its integer kernels take one constant matrix, on the right"
        if operation.kind in ("Conv", "Gemm") and operation.input(2):
            bias = graph.constant(operation, 2)
            if bias is None or bias.ndim != 1 or (len(bias) == 1 and weight is not None and 1 not in weight.shape):
                return "its bias is not one constant for each channel"
        if operation.kind == "Gemm" and any(
            attributes.get(k, v) != v for k, v in {"alpha": 1, "beta": 1, "transA": 0}.items()
        ):
            return "its integer kernel takes no alpha, beta or transposed input"
        if operation.kind == "LSTM" and (attributes.get("layout") or graph.constant(operation, 2) is None):
            return "its integer kernel takes constant weights and time first"
        if operation.kind == "AveragePool" and "dilations" in attributes:
            return "its integer kernel takes no dilations"
        if operation.kind == "AveragePool" and attributes.get("ceil_mode") and attributes.get("count_include_pad"):
            return "its integer kernel averages the last windows wrongly with both ceil_mode and count_include_pad"
        if operation.kind == "MaxPool" and any(operation.outputs[1:]):
            return "its integer kernel gives no indices"
        if operation.kind == "Resize" and attributes.get("mode", "nearest") != "nearest":
            return "only nearest resizing has an integer kernel"
        return None

    def weight_spec(self, graph: Graph, operation: Operation, spec: QuantSpec) -> QuantSpec:
        """Without VNNI, x86 adds uint8 × int8 products in pairs in 16 bits. Depthwise kernels widen first."""
        if spec.granularity == "block":
            raise InputError(
                f'"{operation.name}" has weights in blocks, which onnxruntime takes only with float activations'
            )
        if self.max_opset and self.max_opset < 13:  # DequantizeLinear has no axis before
            spec = replace(spec, granularity="tensor")
        weight = graph.constants[operation.inputs[1]]
        depthwise = operation.kind == "Conv" and weight.shape[:2] == (operation.attributes.get("group", 1), 1)
        saturates = spec.kind == "int" and spec.bits == 8 and spec.signed
        if not saturates or depthwise or self.assume_vnni:
            return spec
        # The bound is on stored codes, which a zero point shifts: 7 bits keep it wherever they lie.
        return replace(spec, pair_bound=True) if spec.symmetric else replace(spec, bits=7)


@dataclass(frozen=True)
class OnnxRuntime:
    """ONNX Runtime on any CPU.

    x86 CPUs without VNNI add uint8 × int8 products two at a time in 16 bits, which saturates. So each channel's scale
    is widened until no two neighbouring codes sum past 128, and the file is exact there too.

    The file keeps the model's opset where it can. Quantizing raises it to 13, and 4-bit, 16-bit, block and FP8 formats
    raise it to 21. The option `opset` may be 11 or more; below 13, integer kernels get one scale for each weight.

    With `integer_io` the codes are uint8. Their scales and zero points are in the summary, and in the metadata as
    `qcore.input.NAME` and `qcore.output.NAME`.

    Above 1 GB the weights go to `OUT.data`. Where names would take over 2% of the file, those of inner values are
    shortened; layers, inputs and outputs keep theirs. An integer LSTM uses ONNX Runtime's own DynamicQuantizeLSTM,
    which also quantizes the hidden state. The simulation leaves that out.
    """

    #: Use the full range of weight codes, which only CPUs with VNNI, and Arm, sum without saturating.
    assume_vnni: bool = False
    #: The newest opset that the file may have.
    opset: int | None = None
    #: Make the model take and give codes in place of floats. Their scales are in its metadata.
    integer_io: bool = False
    #: Make activations signed, as the XNNPACK provider on phones needs. On x86 some layers then run in float.
    xnnpack: bool = False
    #: Use only the types that onnxruntime-web has on WebAssembly. 4-bit weights other than matrices then take a byte.
    web: bool = False

    def __post_init__(self) -> None:
        if self.opset is not None and self.opset < 11:
            raise InputError("the opset cannot be capped below 11, where the integer operators are complete")

    @property
    def target(self) -> Target:
        return RuntimeTarget(
            "onnxruntime",
            activations=QuantSpec(signed=self.xnnpack, symmetric=False),
            float_output=frozenset({"Gemm", "MatMul"}),
            dynamic=frozenset({"Gemm", "MatMul", "LSTM"}),
            fusions=dict.fromkeys(("Conv", "Gemm", "MatMul", "Add", "Mul"), _CLAMPS),
            requantizing=frozenset(
                {"Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Sigmoid", "LeakyRelu"}
            ),
            same_grid=frozenset(
                {"MaxPool", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Split", "Resize"}
            ),
            integer_io=self.integer_io,
            only_if_faster=not self.integer_io,
            costs=RuntimeCosts(),
            formats=frozenset({"int"} if self.web else STANDARD),
            max_opset=self.opset,
            assume_vnni=self.assume_vnni,
        )

    def side_files(self, graph: Graph, path: Path) -> list[Path]:
        return onnx_side_files(graph, path)

    def write(self, graph: Graph, config: QuantConfig, path: Path, registry: Registry) -> list[str]:
        writer = (WebWriter if self.web else RuntimeWriter)(graph, config, self.target, registry)
        write_onnx(writer.lower(), path)
        if exposed := [operation.name for operation in graph.walk() if self._saturates(graph, config, operation)]:
            writer.notes.append(f"The weights of {listing(exposed, 3)} may saturate on x86 CPUs without VNNI.")
        return writer.notes

    def open(self, file: WrittenFile) -> Runner:
        return OnnxRunner(file)

    def open_float(self, file: WrittenFile, scratch: Path) -> Runner:
        return OnnxRunner(float_file(file, scratch))

    def is_reproducible(self, graph: Graph, config: QuantConfig) -> bool:
        """Sums of integers are exact unless they saturate. The kernels for blocks and signed codes vary by CPU."""
        if self.assume_vnni or self.xnnpack or any(q.spec.granularity == "block" for q in config.quantizers()):
            return False
        return not any(self._saturates(graph, config, operation) for operation in graph.walk())

    def _saturates(self, graph: Graph, config: QuantConfig, operation: Operation) -> bool:
        """Whether a layer lacks the pair bound that this backend would have given it, or a pass has broken that."""
        weight, target = config.input(operation, 1), self.target
        if not (weight and config.input(operation) and operation.kind in target.layers | target.dynamic):
            return False
        values = graph.constant(operation, 1)
        if values is None or weight.spec.granularity == "block":
            return False
        if weight.spec.pair_bound:
            codes = weight.encode(values)
            paging.release(values)
            return bool(weight.spec.pair_sums(codes.short()).max() > PAIR_LIMIT)
        return target.weight_spec(graph, operation, weight.spec).pair_bound
