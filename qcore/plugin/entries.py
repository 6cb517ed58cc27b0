"""What the hooks return: small records that hold an object, or name it as "module:attribute" to import it late."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from importlib import import_module
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar

from qcore.errors import InputError, first_line, suggest

if TYPE_CHECKING:
    from qcore.pipeline.recipe import Recipe
    from qcore.pipeline.request import Request
    from qcore.quant.target import Target

STAGES = ("load", "prepare", "transform", "place", "calibrate", "tune", "finalize")


def resolve(reference: Any) -> Any:
    """The object that a "module:attribute" string names; anything else as it is."""
    if not isinstance(reference, str):
        return reference
    module, _, attribute = reference.partition(":")
    try:
        return attrgetter(attribute)(import_module(module))
    except (Exception, SystemExit) as error:  # a stranger's module can raise anything
        raise InputError(f'"{reference}" cannot be imported: {first_line(error)}') from error


@dataclass(frozen=True)
class Entry:
    name: str
    source: Any

    kind: ClassVar[str]

    @property
    def key(self) -> str:
        return self.name

    def load(self) -> Any:
        return resolve(self.source)


@dataclass(frozen=True)
class PassEntry(Entry):
    """A dataclass whose fields are its options, which implements `qcore.Pass`.

    Passes run stage by stage. Within a stage `after` and `before` come first, then the order they were asked for in.
    What a pass chose stays when layers are stepped back. If it has `repeat(job, operations)`, that is called with them.

    The stage "load" runs before the samples are read, and its passes are not listed in the report. With `implied`, a
    pass joins each run for which `implied(request, recipe, target)` gives its options and not None. That holds only for
    built-in entries and those of a script, as installing a plugin changes no recipe.

    A pass that `holds_limits` brings the outputs within their limits. To skip it is to accept a lossy model.
    One that only `adds_operations` is left out for a target with a `fixed_graph`.
    """

    stage: str = "transform"
    _: KW_ONLY
    after: Sequence[str] = ()
    before: Sequence[str] = ()
    implied: Callable[[Request, Recipe, Target], Mapping[str, Any] | None] | None = None
    holds_limits: bool = False
    adds_operations: bool = False

    kind = "pass"

    def __post_init__(self) -> None:
        if self.stage not in STAGES:
            raise InputError(
                f'the pass "{self.name}" has the unknown stage "{self.stage}"{suggest(self.stage, STAGES)}'
            )
        for field in ("after", "before"):
            if isinstance(name := getattr(self, field), str):
                object.__setattr__(self, field, (name,))


@dataclass(frozen=True)
class FrontendEntry(Entry):
    """A dataclass whose fields are its options, which implements `qcore.Frontend`.

    `accepts(source)` says how sure it is that a path or object is its own, from 0 or False to 1 or True; the surest
    frontend reads it. `backend` writes its models to an output whose ending chooses none.
    """

    accepts: Callable[[Any], float]
    _: KW_ONLY
    backend: str = ""

    kind = "frontend"


@dataclass(frozen=True)
class ReaderEntry(Entry):
    """A dataclass whose fields are its options, with a method `read(source, request)`. `accepts` is as a frontend's.

    It returns `Samples`, or anything that another reader takes, such as a dict of arrays or an iterable of samples.
    """

    accepts: Callable[[Any], float]

    kind = "reader"


@dataclass(frozen=True)
class BackendEntry(Entry):
    """A dataclass whose fields are its options, which implements `qcore.Backend`.

    With `accepts`, it also serves the other names for which that is true, and gets the name as its first argument.
    `endings` are those that it writes. An output with one of them chooses it, unless the `default` backend writes that
    too. With `folder` it writes a folder, not a file. `recipe` is its default, unless its target names one.
    """

    accepts: Callable[[str], bool] | None = None
    _: KW_ONLY
    endings: Sequence[str] = ()
    folder: bool = False
    recipe: str = "int8"
    default: bool = False

    kind = "backend"

    def __post_init__(self) -> None:
        if isinstance(self.endings, str):
            object.__setattr__(self, "endings", (self.endings,))


@dataclass(frozen=True)
class FormatEntry(Entry):
    """A `qcore.NumberFormat` of the same name, or its class. A recipe asks for it with `kind`."""

    kind = "format"


@dataclass(frozen=True)
class MetricEntry(Entry):
    """A dataclass whose fields are its options, which extends `qcore.Metric`."""

    kind = "metric"


@dataclass(frozen=True)
class AdviserEntry(Entry):
    """A class that implements `qcore.pipeline.Adviser`."""

    kind = "adviser"


@dataclass(frozen=True)
class ObserverEntry(Entry):
    """A dataclass whose fields are its options, which implements `qcore.Observer`."""

    kind = "observer"


@dataclass(frozen=True)
class WeightInput:
    """Which input of an operator is a weight, and how it is laid out."""

    index: int = 1
    #: The weight's axis of output channels.
    axis: int = 0
    _: KW_ONLY
    #: Into how many runs the weight's first axis is split, each with output channels of its own.
    groups: int = 1
    #: The input that holds, or may hold, one bias for each channel.
    bias: int | None = None
    #: The output's axis of channels, which bias correction needs. Without `bias`, count it from the end.
    output_axis: int | None = None
    #: The input that the weight multiplies; None for a table.
    data: int | None = 0
    #: For experts, which are the `groups`: the input that holds each token's choices of a group. The next input holds
    #: their shares of its result. The data has a row for each token, or for each choice.
    routing: int | None = None

    @property
    def channel_groups(self) -> int:
        """How many output channels an index of `axis` stands for. Along the first axis, each group has its own."""
        return self.groups if self.axis else 1


@dataclass(frozen=True)
class OperatorEntry(Entry):
    """An operator type and its torch kernel, or None to leave running it to ONNX Runtime.

    The kernel takes the inputs by position (None where omitted) and the attributes by keyword. If it has a keyword
    `opset`, `outputs` or `graph` it also gets its domain's version, the number of outputs or the graph. It must not
    change its inputs, and may raise NotImplementedError to hand a case to the runtime, which also gets opsets older
    than `since`.
    `weights` makes the operator quantizable: a list of `WeightInput`, or a function `(operation, graph)` giving one.

    The entry named "*" is the runtime itself: a class that runs whatever has no kernel.
    """

    _: KW_ONLY
    domain: str = ""
    since: int = 1
    weights: Any = ()

    kind = "operator"

    @property
    def key(self) -> str:
        return f"{self.domain}.{self.name}" if self.domain else self.name


@dataclass(frozen=True)
class RecipeEntry(Entry):
    """A recipe, as the `pathlib.Path` of its TOML file or as a dict of the same content.

    `backend` is the one that it is made for. That is used unless `--backend` or the output's ending chooses another.
    """

    _: KW_ONLY
    backend: str = ""

    kind = "recipe"


@dataclass(frozen=True)
class CommandEntry(Entry):
    """A class with methods `configure(parser)` and `run(arguments, registry) -> exit status`."""

    help: str = ""

    kind = "command"

    def __post_init__(self) -> None:
        if not isinstance(self.help, str):  # it would break "qcore --help" for every command
            raise InputError(f'the help of the command "{self.name}" must be text')
