"""Runs math-verify in a process of its own.

Its own time limit is a signal: that fails in threads, and cannot stop one long operation such as 9^9^9^9. A process
can always be stopped. This file is also that process's script, so it imports nothing from the package.
"""

import contextlib
import faulthandler
import json
import logging
import os
import re
import signal
import subprocess
import sys
import threading
import weakref
from dataclasses import replace
from typing import Any

_MEMORY_LIMIT = 4 * 2**30
# math-verify would drop the end of 3t or 2ab as a unit.
_ENDS_ON_A_VARIABLE = re.compile(r"(?:^|[\d})=]|[-+] ?)(?!(?:[ckm]m|[km]g|ml|ft|lb|oz)$)[a-z]{1,2}(?:\^\{?\d\}?)?$")
# In a completion, these are taken for a unit or an ordinal.
_ENDS_ON_A_UNIT = re.compile(r"[\d}] ?(?:[cdkm]?[glm]|[hs]|hr|yr|ft|lb|oz|cc|[ap]m|st|rd|th)(?:\^\{?\d\}?)?$")


class MathWorker:
    """Compares pairs of LaTeX answers, each within `timeout` seconds. The process starts when first needed."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._owner = os.getpid()

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return type(self), (self.timeout,)

    def equal(self, gold: str, answer: str) -> bool | None:
        """Whether the two are equal; None if that was not settled in time."""
        with self._lock:
            # After a fork, the pipes still belong to the parent.
            if self._process is None or self._owner != os.getpid() or self._process.poll() is not None:
                self._process, self._owner = self._start(), os.getpid()
            process, self._process = self._process, None
            assert process.stdin and process.stdout
            print(json.dumps([gold, answer]), file=process.stdin, flush=True)
            reply = process.stdout.readline()
            if not reply:
                self._stop()
                return None
            # Kept only now: after an interruption, a late reply must not be taken for the next pair's.
            self._process = process
            return json.loads(reply)

    def _start(self) -> "subprocess.Popen[str]":
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(self.timeout)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        )
        self._stop = weakref.finalize(self, _stop, process, os.getpid())
        assert process.stdout
        if not process.stdout.readline():
            raise OSError("The process that runs math-verify did not start; its own error is printed above.")
        return process


def _stop(process: "subprocess.Popen[str]", owner: int) -> None:
    if owner == os.getpid():
        process.kill()
        process.communicate()


def _forbid_evaluation() -> None:
    """SymPy reads a string by running it as Python. Let it read a numeral or a name, and nothing else."""
    from sympy.parsing import sympy_parser

    parse = sympy_parser.parse_expr

    def atoms_only(text: str, *args: Any, **kwargs: Any) -> Any:
        if not re.fullmatch(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?|[^\W_]\w*", text):
            raise ValueError(f"Not a numeral or a name: {text!r}")
        return parse(text, *args, **kwargs)

    sympy_parser.parse_expr = atoms_only


def _has_variable(gold: str, answer: str) -> bool:
    """Whether either ends on letters that are part of its value."""
    if _ENDS_ON_A_VARIABLE.search(gold):
        return True
    return bool(_ENDS_ON_A_VARIABLE.search(answer.replace(" ", ""))) and not _ENDS_ON_A_UNIT.search(answer)


def _small_and_unequal(gold: Any, answer: Any) -> bool:
    """math-verify compares to a fixed number of places, so that all very small numbers are equal."""
    try:
        expected, given = float(gold), float(answer)
    except (TypeError, ValueError, OverflowError):
        return False
    return 0 < abs(expected) < 1e-3 and abs(expected - given) > abs(expected) / 10**5


def _is_unevaluated(gold: Any, answer: Any) -> bool:
    """Whether `answer` is longer than `gold` and has work left in it, as 3(x + 2) - x has for 2x + 6."""
    from sympy import Expr, preorder_traversal

    def size(expression: Any) -> int:
        return sum(part.is_Atom and part != -1 for part in preorder_traversal(expression))

    return isinstance(gold, Expr) and isinstance(answer, Expr) and size(answer) > max(size(gold), size(answer.doit()))


def _serve(timeout: float) -> None:
    # On these signals a trainer finishes its step, and needs answers for it. This process ends when its input does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.WARNING)
    from math_verify import LatexExtractionConfig, parse, verify

    def equal(*answers: str) -> bool:
        config = LatexExtractionConfig(boxed_match_priority=0)
        if _has_variable(*answers):
            config = replace(config, normalization_config=replace(config.normalization_config, units=False))
        gold, answer = (
            parse(f"$\\boxed{{{text}}}$", [config], extraction_mode="first_match", parsing_timeout=None)
            for text in answers
        )
        if not verify(gold, answer, timeout_seconds=None):
            return False
        return not _small_and_unequal(gold[0], answer[0]) and not _is_unevaluated(gold[0], answer[0])

    _forbid_evaluation()
    equal(r"\frac{(x + 1)^2}{2}", r"\sqrt{x} + 1")  # SymPy's slow first use is not charged to an answer.
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    print("ready", file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            # This watchdog needs no interpreter lock, and works even if the trainer has been killed.
            faulthandler.dump_traceback_later(timeout, exit=True, file=nowhere)
            result = equal(*json.loads(line))
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(bool(result)), file=replies, flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
