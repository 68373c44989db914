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
from typing import Any
from unittest.mock import patch

_MEMORY_LIMIT = 4 * 2**30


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
        """Whether the two are equal; None if that was not settled within the limits on time and memory."""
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


def _nearly_equal(gold: Any, answer: Any, *_: int) -> bool:
    """Allows for a float's last digits. math-verify's own test is to six places, so all small numbers are equal."""
    from sympy import Float

    is_float = all(value.is_number for value in (gold, answer)) and (gold - answer).has(Float)
    return bool(is_float and abs(gold - answer).doit() <= abs(gold).doit() / 10**12)


def _same_relation(gold: Any, answer: Any, *_: int) -> bool:
    """One is a multiple of the other. math-verify's own test compares solutions, which both may lack."""
    from sympy import And, simplify

    if isinstance(gold, And):  # 1 < x < 2
        return len(gold.args) == len(answer.args) and all(
            any(_same_relation(one, other) for other in answer.args) for one in gold.args
        )
    answer = answer if answer.rel_op == gold.rel_op else answer.reversed
    if answer.rel_op != gold.rel_op or any(side.is_Symbol and side not in answer.args for side in gold.args):
        return False  # 2x > 4 has yet to be solved.
    if not gold.free_symbols:
        return answer == gold or answer.reversed == gold  # Otherwise 1 = 1 would do for any true equation.
    ratio = simplify((gold.lhs - gold.rhs) / (answer.lhs - answer.rhs))
    return bool(ratio.is_number and (ratio.is_positive or (ratio.is_negative and gold.rel_op in ("==", "!="))))


def _equal(*answers: str) -> bool:
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
    from math_verify import verify
    from sympy import Add, Eq, FiniteSet, Interval, Tuple, preorder_traversal, sympify

    def size(expression: Any) -> int:
        """Its numbers and names, but not a minus sign or the 1 above a fraction's line."""
        parts = list(preorder_traversal(expression))
        return sum(part.is_Atom and part != -1 for part in parts) - sum(x.is_Mul and x.args[0] == 1 for x in parts)

    # math-verify's parser, but not its `parse`, which drops what may be a unit and what precedes a "=" it cannot read.
    configs = NormalizationConfig(malformed_operators=True, nits=True), ConversionConfig(lowercase_symbols=False)
    gold, answer = (sympify(latex2sympy(text, None, None, False, *configs)) for text in answers)
    if isinstance(gold, Eq) and isinstance(gold.lhs, Add) and not answer.has(Eq):
        return False  # 5 is not x + y = 5.
    names = {equation.lhs for equation in gold.atoms(Eq)}
    if isinstance(gold, FiniteSet) and not answer.has(Eq) and (len(names) > 1 or isinstance(answer, Tuple | Interval)):
        gold = Tuple(*gold._unsorted_args)  # 2, 1 is not x = 1, y = 2.
    # An answer that is longer than the gold one and has work left in it, as 3(x + 2) - x has, is not finished.
    return verify(gold, answer, timeout_seconds=None) and size(answer) <= max(size(gold), size(answer.doit()))


def _serve(timeout: float) -> None:
    # On these signals a trainer finishes its step, and needs answers for it. This process ends when its input does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable(logging.WARNING)
    patch("math_verify.grader.sympy_numeric_eq", _nearly_equal).start()
    patch("math_verify.grader.sympy_compare_relational", _same_relation).start()
    _forbid_evaluation()
    _equal(r"\frac{(x + 1)^2}{2}", r"\sqrt{x} + 1")  # SymPy's slow first use is not charged to an answer.
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    print("ready", file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            # This watchdog needs no interpreter lock, and works even if the trainer has been killed.
            faulthandler.dump_traceback_later(timeout, exit=True, file=nowhere)
            try:
                result: bool | None = bool(_equal(*json.loads(line)))
            except (MemoryError, RecursionError):  # Like a timeout, these say nothing about the answer.
                result = None
            except Exception:  # The parser's own errors are of no narrower class.
                result = False
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
