"""Finding plugins, and keeping a broken one from harming the rest."""

from __future__ import annotations

import copy
import logging
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any, TypeVar

import pluggy

from qcore.errors import InputError, first_line, suggest
from qcore.plugin import catalog, hookspecs, options
from qcore.plugin.entries import BackendEntry, Entry, FormatEntry, FrontendEntry, ReaderEntry, resolve

E = TypeVar("E", bound=Entry)
Claimant = TypeVar("Claimant", FrontendEntry, ReaderEntry)
log = logging.getLogger(__name__)

CORE = "qcore-ptq"


@dataclass
class Plugin:
    """One plugin, and what came of loading it."""

    name: str
    package: str
    version: str = ""
    entries: list[Entry] = field(default_factory=list)
    #: Why none of it is available.
    failure: str | None = None


class Registry:
    """The built-in entries, those of installed packages (unless `discover` is false), and those of `plugins`."""

    def __init__(self, plugins: Iterable[object] = (), *, discover: bool = True) -> None:
        self.plugins: list[Plugin] = []
        self._claims: dict[tuple[str, str], list[tuple[Plugin, Entry]]] = defaultdict(list)
        self._try(Plugin("builtin", CORE, _core_version()), lambda: resolve("qcore.builtin:PLUGINS"))
        points = metadata.entry_points(group="qcore") if discover else ()
        for point in sorted(points, key=lambda point: (point.name, point.value)):
            package, version = (point.dist.name, point.dist.version) if point.dist else (point.module, "")
            self._try(Plugin(point.name, package, version), point.load)
        for plugin in plugins:
            self.register(plugin)

    def register(self, plugin: object, name: str | None = None) -> None:
        """Add a module or object that has hooks, or a single entry. A faulty one raises, and adds nothing."""
        name = name or getattr(plugin, "__name__", type(plugin).__name__)
        self._add(Plugin(str(name), f"script:{name}"), [plugin] if isinstance(plugin, Entry) else _collect(plugin))

    def copy(self) -> Registry:
        """A registry with the same entries, to which more can be added."""
        twin = copy.copy(self)
        twin.plugins = list(self.plugins)
        twin._claims = defaultdict(list, {key: list(claims) for key, claims in self._claims.items()})
        return twin

    def _try(self, plugin: Plugin, load: Callable[[], object]) -> None:
        entries = []
        try:
            with redirect_stdout(sys.stderr):  # a banner at import must not end up in the output of --json
                loaded = load()
                parts = loaded if isinstance(loaded, tuple) else [loaded]
                entries = [entry for part in parts for entry in _collect(part)]
        except (Exception, SystemExit) as error:  # a stranger's import can do anything
            kind = "" if isinstance(error, InputError) else f"{type(error).__name__}: "
            plugin.failure = kind + first_line(error)
        self._add(plugin, entries)

    def _add(self, plugin: Plugin, entries: list[Entry]) -> None:
        self.plugins.append(plugin)
        plugin.entries = entries
        for entry in entries:
            claims = self._claims[entry.kind, entry.key]
            if all(entry != other for _, other in claims):
                claims.append((plugin, entry))

    def names(self, kind: type[Entry]) -> list[str]:
        return sorted(name for claimed, name in self._claims if claimed == kind.kind)

    def entries(self, kind: type[E]) -> list[E]:
        """Every usable entry of a kind, by name. One whose name is contested is left out."""
        return [self.get(kind, name) for name in self.names(kind) if not self._is_contested(kind.kind, name)]

    def own_entries(self, kind: type[E]) -> list[E]:
        """Those that are built in, or that a script registered. Only they may act in a run that does not name them."""
        own = [plugin for plugin in self.plugins if plugin.package == CORE or plugin.package.startswith("script:")]
        return [entry for entry in self.entries(kind) if any(entry in plugin.entries for plugin in own)]

    def find(self, kind: type[E], name: str) -> E | None:
        """The entry of that name, if there is one. A built-in keeps its name; any other clash raises."""
        claims = self._claims.get((kind.kind, name))
        if not claims:
            return None
        if self._is_contested(kind.kind, name):
            packages = " and ".join(plugin.package for plugin, _ in claims)
            raise InputError(f'the {kind.kind} "{name}" is offered by both {packages}; uninstall one of them')
        entry = claims[0][1]
        assert isinstance(entry, kind)
        return entry

    def find_backend(self, name: str) -> BackendEntry | None:
        """The backend of that name, or else one that accepts it."""
        claimants = (entry for entry in self.entries(BackendEntry) if confidence(entry, name))
        return self.find(BackendEntry, name) or next(claimants, None)

    def get(self, kind: type[E], name: str) -> E:
        """As `find`, but a missing name raises, with the likely cause."""
        if entry := self.find(kind, name):
            return entry
        if package := self.not_installed(kind).get(name):
            raise InputError(
                f'the {kind.kind} "{name}" comes from the package {package}, which is not installed; '
                f"{catalog.install_hint(package)}"
            )
        failed = "".join(f" (the plugin {p.package} failed to load: {p.failure})" for p in self.plugins if p.failure)
        raise InputError(f'there is no {kind.kind} "{name}"{failed}{suggest(name, self.names(kind))}')

    def not_installed(self, kind: type[Entry]) -> dict[str, str]:
        """The names of a kind that the project's own plugins would add, each with its package."""
        installed = {plugin.package for plugin in self.plugins}
        return {name: package for name, package in catalog.offered(kind.kind).items() if package not in installed}

    def build(self, kind: type[Entry], text: str, /, **settings: Any) -> Any:
        """An instance of the dataclass that `NAME[:key=value,…]` stands for, with these options as well."""
        name, written = options.parse(text)
        return options.build(self.get(kind, name).load(), written | settings, f'the {kind.kind} "{name}"')

    def format(self, name: str) -> Any:
        """What stands for a number format in `QuantSpec.kind`: the name of one of ONNX's own, or else the object."""
        if (folded := name.strip().casefold()) in ("int", "e4m3", "e5m2"):
            return folded
        found = (self.find(FormatEntry, name) or self.get(FormatEntry, folded)).load()
        found = found() if isinstance(found, type) else found
        if str(getattr(found, "name", "")).casefold() != folded:
            raise InputError(f'the format "{name}" must be a qcore.NumberFormat whose name is "{name}"')
        return found

    def problems(self, plugin: Plugin) -> list[str]:
        """What is wrong with a plugin: its failure, and the names that it shares with others."""
        found = [plugin.failure] if plugin.failure else []
        for entry in plugin.entries if plugin.package != CORE else ():
            others = [other.package for other, rival in self._claims[entry.kind, entry.key] if rival != entry]
            if CORE in others:
                found.append(f'its {entry.kind} "{entry.key}" is ignored, as a built-in has that name')
            elif others:
                found.append(f'its {entry.kind} "{entry.key}" cannot be used, as {others[0]} has one of that name too')
        return found

    def _is_contested(self, kind: str, name: str) -> bool:
        claims = self._claims[kind, name]
        return len(claims) > 1 and claims[0][0].package != CORE


@cache
def _core_version() -> str:
    try:
        return metadata.version(CORE)
    except metadata.PackageNotFoundError:  # run from a clone that is not installed
        return ""


def _collect(plugin: object) -> list[Entry]:
    """Call a plugin's hooks through a manager of its own, so that its faults stay its own."""
    manager = pluggy.PluginManager("qcore")
    manager.add_hookspecs(hookspecs)
    manager.register(plugin, "plugin")
    hooks = [caller.name for caller in manager.get_hookcallers(plugin) or ()]
    for name in hooks:
        if name not in hookspecs.HOOKS and not getattr(manager.hook, name).get_hookimpls()[0].optionalhook:
            raise InputError(f'there is no hook "{name}"{suggest(name, hookspecs.HOOKS)}')
    for name in hookspecs.HOOKS:
        if hasattr(plugin, name) and name not in hooks:
            raise InputError(f"{name} lacks the decorator @qcore.hookimpl")
    if not hooks:
        raise InputError("it implements no hook; mark one, such as qcore_passes, with @qcore.hookimpl")
    entries: list[Entry] = []
    for name, kind in hookspecs.HOOKS.items():
        results = getattr(manager.hook, name)()
        if name in hooks and not results:  # pluggy drops a None
            raise InputError(f"{name} returned nothing; it must return a list of qcore.{kind.__name__}")
        for returned in results:
            items = list(returned) if isinstance(returned, Iterable) else [returned]
            if not all(isinstance(item, kind) and isinstance(item.name, str) for item in items):
                raise InputError(f"{name} must return a list of qcore.{kind.__name__}")
            entries += items
    return entries


def confidence(entry: FrontendEntry | ReaderEntry | BackendEntry, source: Any) -> float:
    """How sure an entry is of a model, data or a name. Every entry is asked, so a faulty one must not stop the run."""
    try:
        answer = entry.accepts(source) if entry.accepts else 0
        return answer if isinstance(answer, float) else float(bool(answer))
    except Exception as error:  # a stranger's function can do anything
        log.warning(
            'the %s "%s" is passed over, as its accepts() failed: %s', entry.kind, entry.name, first_line(error)
        )
        return 0.0


def surest(entries: Iterable[Claimant], source: Any) -> Claimant | None:
    """The frontend or reader that is surest of a source. A tie is for the user to settle."""
    answers = [(confidence(entry, source), entry) for entry in entries]
    best = max((answer for answer, _ in answers), default=0.0)
    if not best > 0:
        return None
    first, *rivals = (entry for answer, entry in answers if answer == best)
    if rivals:
        raise InputError(
            f'the {first.kind}s "{first.name}" and "{rivals[0].name}" are equally sure that they read this; '
            f"choose one with --{first.kind}"
        )
    return first
