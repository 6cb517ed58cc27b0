"""The command line. Nothing heavy is imported until a command runs."""

from __future__ import annotations

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import metadata
from typing import Any, NoReturn

from qcore.cli.allocator import collect_seldom, keep_freed_memory
from qcore.cli.heartbeat import beating
from qcore.errors import InputError, suggest
from qcore.plugin.entries import CommandEntry
from qcore.plugin.registry import CORE, Registry


class _Once(argparse.Action):
    """Stores a flag's value, where argparse would let a second one replace the first in silence."""

    given = False

    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: Any, flag: str | None = None
    ) -> None:
        if self.given and values != getattr(namespace, self.dest):
            parser.error(f"{flag} is given twice, and takes one value")
        self.given = True
        setattr(namespace, self.dest, values)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.register("action", None, _Once)

    def error(self, message: str) -> NoReturn:
        raise InputError(f'{message}; see "{self.prog} --help"')


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 the result failed a check, 2 the input was wrong."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    # By default an idle OpenMP thread spins for milliseconds. On a busy machine that makes a run several times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a layer's name may be in any script
    # As an exception, so that scratch files are removed on the way out.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except InputError as error:
        print(f"qcore: {error}", file=sys.stderr)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ConnectionAbortedError, MemoryError) as error:  # the fault is another process's, or the machine's
        print(f"qcore: {error}", file=sys.stderr)
        return 1
    except OSError as error:
        print(
            f"qcore: {error.strerror or error}" + (f': "{error.filename}"' if error.filename else ""), file=sys.stderr
        )
    except KeyboardInterrupt:
        print("qcore: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 2


def _dispatch(words: list[str]) -> int:
    registry = Registry()
    if not words or words[0].startswith("-"):
        parser = _Parser(prog="qcore", description="Turn a trained model into a smaller, faster integer one.")
        parser.add_argument("--version", action="version", version=f"qcore {metadata.version(CORE)}")
        commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
        for entry in registry.entries(CommandEntry):
            commands.add_parser(entry.name, help=entry.help.replace("%", "%%"))
        parser.parse_args(words)
    entry = registry.get(CommandEntry, words[0])
    command = entry.load()()
    parser = _Parser(prog=f"qcore {entry.name}", description=entry.help, allow_abbrev=False)
    command.configure(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="log each step to stderr")
    arguments, unknown = parser.parse_known_args(words[1:])
    if unknown:
        word, *values = [*unknown[0].split("=", 1), *unknown[1:]]
        raise InputError(f'{entry.name} does not take "{word}"{_hint(word, values, parser, registry)}')
    logging.basicConfig(format="%(message)s", level=logging.INFO if arguments.verbose else logging.WARNING)
    keep_freed_memory()
    collect_seldom()
    with beating():
        return int(command.run(arguments, registry) or 0)


def _hint(word: str, values: list[str], parser: argparse.ArgumentParser, registry: Registry) -> str:
    """The end of a sentence about a word that a command does not take, and those after it."""
    flags = parser._option_string_actions
    if not word.startswith("-"):
        return "; quote a name that has spaces, or a pattern that has *"
    if values and "--backend" in flags and registry.find_backend(values[0]):
        return f'; did you mean "--backend {values[0]}"?'
    return suggest(word, flags)
