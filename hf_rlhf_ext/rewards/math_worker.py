"""Running math-verify in a process of its own.

math-verify's time limit is a signal, which fails off the main thread and cannot stop one long operation such as
9^9^9^9. A process can always be stopped.

`MathWorker` is the trainer's side. The functions from `_forbid_evaluation` on run in the worker process, for which this
file is the script. So the file imports nothing from the package, and imports SymPy only inside those functions. The two
sides exchange lines of JSON: a pair of answers, and then true, false or null.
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
from typing import TYPE_CHECKING, Any
from unittest.mock import patch

if TYPE_CHECKING:
    from sympy import Basic

_MEMORY_LIMIT = 4 * 2**30
_NUMERAL_OR_NAME = re.compile(r"[-+]?[\d.]+(?:[eE][-+]?\d+)?|[^\W_]\w*")


class MathWorker:
    """Compares pairs of LaTeX answers in another process, which starts on first use and again after each timeout.

    Args:
        timeout: Seconds for one comparison.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        self._parent_pid = os.getpid()

    def __reduce__(self) -> tuple[type, tuple[float]]:
        """A pickled copy starts a process of its own."""
        return type(self), (self.timeout,)

    def equal(self, gold: str, answer: str) -> bool | None:
        """Whether the two answers are equal; or None if that was not settled within the limits on time and memory."""
        with self._lock:
            process = self._process
            was_forked = self._parent_pid != os.getpid()  # then the pipes belong to the process that forked this one
            if process is None or was_forked or process.poll() is not None:
                process = self._start()

            # Forget the process until it has replied. After an interruption, its late reply would be taken for the
            # next pair's.
            self._process = None
            assert process.stdin and process.stdout
            print(json.dumps([gold, answer]), file=process.stdin, flush=True)
            reply = process.stdout.readline()
            if not reply:  # the worker's watchdog has ended it
                self._kill_process()
                return None
            self._process = process
            return json.loads(reply)

    def _start(self) -> "subprocess.Popen[str]":
        process = subprocess.Popen(
            # -P keeps this folder off the module path, where its files could hide other packages.
            [sys.executable, "-P", __file__, str(self.timeout)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
        )
        self._kill_process = weakref.finalize(self, _kill, process, os.getpid())
        assert process.stdout
        if not process.stdout.readline():  # the worker says "ready"
            raise OSError("The process that runs math-verify did not start; its own error is printed above.")
        self._parent_pid = os.getpid()
        return process


def _kill(process: "subprocess.Popen[str]", parent_pid: int) -> None:
    if parent_pid == os.getpid():  # a forked child must leave its parent's worker alone
        process.kill()
        process.communicate()


def _forbid_evaluation() -> None:
    """SymPy reads a string by running it as Python, and the policy wrote the string. Allow only a numeral or a name."""
    from sympy.parsing import sympy_parser

    parse = sympy_parser.parse_expr

    def parse_atom(text: str, *args: Any, **kwargs: Any) -> "Basic":
        if not _NUMERAL_OR_NAME.fullmatch(text):
            raise ValueError(f"Not a numeral or a name: {text!r}")
        return parse(text, *args, **kwargs)

    sympy_parser.parse_expr = parse_atom


def _nearly_equal(gold: "Basic", answer: "Basic", *_precision: int) -> bool:
    """Replaces math-verify's numeric test, which rounds to six places and so finds all small numbers equal.

    Here the tolerance is relative, and allows only for a float's last digits: |gold - answer| <= |gold| / 10^12.
    """
    from sympy import Float

    if not (gold.is_number and answer.is_number and (gold - answer).has(Float)):
        return False  # exact values are left to math-verify's symbolic test
    return bool(abs(gold - answer).doit() <= abs(gold).doit() / 10**12)


def _same_relation(gold: "Basic", answer: "Basic", *_precision: int) -> bool:
    """Replaces math-verify's test of equations and inequalities, which finds any two with no real solution equal.

    Here two relations are the same if one is a multiple of the other.
    """
    from sympy import And, simplify

    if isinstance(gold, And):  # 1 < x < 2
        if len(gold.args) != len(answer.args):
            return False
        return all(any(_same_relation(wanted, given) for given in answer.args) for wanted in gold.args)

    if answer.rel_op != gold.rel_op:
        answer = answer.reversed  # 2 < x is x > 2
    if answer.rel_op != gold.rel_op:
        return False
    if any(side.is_Symbol and side not in answer.args for side in gold.args):
        return False  # where the gold answer is x > 2, the answer 2x > 4 has yet to be solved
    if not gold.free_symbols:
        return answer == gold or answer.reversed == gold  # otherwise 1 = 1 would match any true equation

    ratio = simplify((gold.lhs - gold.rhs) / (answer.lhs - answer.rhs))
    # A negative factor turns an inequality around.
    is_symmetric = gold.rel_op in ("==", "!=")
    return bool(ratio.is_number and (ratio.is_positive or (ratio.is_negative and is_symmetric)))


def _parse(latex: str) -> "Basic":
    """Use math-verify's parser, but not its `parse`: that drops possible units, and all before a "=" it cannot read."""
    from latex2sympy2_extended.latex2sympy2 import ConversionConfig, NormalizationConfig, latex2sympy
    from sympy import sympify

    normalization = NormalizationConfig(malformed_operators=True, nits=True)
    conversion = ConversionConfig(lowercase_symbols=False)
    return sympify(latex2sympy(latex, None, None, False, normalization, conversion))


def _count_atoms(expression: "Basic") -> int:
    """The numbers and names in an expression, without SymPy's -1 for a minus sign and the 1 above a fraction's line."""
    from sympy import preorder_traversal

    nodes = list(preorder_traversal(expression))
    atoms = sum(node.is_Atom and node != -1 for node in nodes)
    unit_numerators = sum(node.is_Mul and node.args[0] == 1 for node in nodes)
    return atoms - unit_numerators


def _equal(gold_latex: str, answer_latex: str) -> bool:
    """math-verify's verdict, made stricter where it would reward a wrong or an unfinished answer."""
    from math_verify import verify
    from sympy import Add, Eq, FiniteSet, Interval, Tuple

    gold = _parse(gold_latex)
    answer = _parse(answer_latex)
    if not answer.has(Eq):
        if isinstance(gold, Eq) and isinstance(gold.lhs, Add):
            return False  # 5 is not x + y = 5
        names = {equation.lhs for equation in gold.atoms(Eq)}
        if isinstance(gold, FiniteSet) and (len(names) > 1 or isinstance(answer, Tuple | Interval)):
            gold = Tuple(*gold._unsorted_args)  # the order matters: 2, 1 is not x = 1, y = 2

    if not verify(gold, answer, timeout_seconds=None):
        return False
    # An answer is unfinished if it is longer than the gold answer and can be shortened, as 3(x + 2) - x can.
    return _count_atoms(answer) <= max(_count_atoms(gold), _count_atoms(answer.doit()))


def _serve(timeout: float) -> None:
    """The worker's main loop. It ends when its input does, or when a comparison takes over `timeout` seconds."""
    # After these signals the trainer finishes its step, and still needs verdicts for that.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Whatever a library prints must not be taken for a reply.
    replies = sys.stdout
    sys.stdout = sys.stderr
    logging.disable(logging.WARNING)

    patch("math_verify.grader.sympy_numeric_eq", _nearly_equal).start()
    patch("math_verify.grader.sympy_compare_relational", _same_relation).start()
    _forbid_evaluation()
    _equal(r"\frac{(x + 1)^2}{2}", r"\sqrt{x} + 1")  # SymPy's first use is slow, and must not time out an answer
    with contextlib.suppress(ImportError, ValueError, OSError):  # not every system has this limit
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_LIMIT, _MEMORY_LIMIT))

    print("ready", file=replies, flush=True)
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin:
            # This watchdog exits the process. It needs no interpreter lock, and works even if the trainer was killed.
            faulthandler.dump_traceback_later(timeout, exit=True, file=nowhere)
            try:
                verdict: bool | None = bool(_equal(*json.loads(line)))
            except (MemoryError, RecursionError):  # like a timeout, these say nothing about the answer
                verdict = None
            except Exception:  # the answer is no valid formula; the parser's errors have no narrower class
                verdict = False
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
