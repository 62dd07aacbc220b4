"""The advice that goes with a finding."""

from gradops import linalg
from gradops._audit.report import Problem
from gradops._patch.names import OPS


def _for_each(advice: dict[str, str]) -> dict[str, str]:
    return {op: text for ops, text in advice.items() for op in ops.split()}


# What has happened. None of these is a cure that the audit could try, so none changes a value or a slope.
_OF_VALUE = _for_each(
    {
        "log log2 log10": "the input is 0 or negative",
        "sqrt": "the input is negative",
        "asin acos": "the input is outside [-1, 1]",
        "exp expm1 sinh cosh": "the result overflows; gradops.softplus, logaddexp and logsumexp stay in log space",
        "div reciprocal rsqrt": "the divisor is 0 or tiny",
        "softmax log_softmax": "a row has no finite maximum",
        "square pow mul": "the result overflows{widen}, which a length from gradops.norm would not",
        "i0 i1": "the result overflows; gradops.{op}e is scaled, and gradops.log_iv gives the logarithm",
    }
)
_OF_SLOPE = _for_each(
    {
        "abs angle": "torch's slope has a square that underflows, which that of gradops.{op} lacks",
        "eigh": "eigenvalues repeat, so the vectors have no derivative, though a function of the whole matrix may "
        "have one, as gradops.linalg.sym_sqrtm, sym_logm, sym_expm and sym_powm do",
        "svd": "singular values repeat or are 0, so the vectors have no derivative, though a function of the whole "
        "matrix may have one, as gradops.linalg.polar and nearest_rotation do",
    }
)
_NO_CURE = ". The audit knows no cure, but gradops.verify may find one on the whole loss"


def remedy(op: str, problem: Problem, is_cured_by_patch: bool, can_widen: bool) -> str:
    if problem is Problem.DROPPED and op in OPS:
        return f"torch has no derivative of {op}: use gradops.patch() or gradops.{op}"
    if problem is Problem.DROPPED:
        return f"torch has no derivative of {op}: write it in ops that have one, or detach its input if that is meant"
    if problem is Problem.KINK:
        return "square the entries and not their length; gradops.patch() does that for norm(x) ** 2"
    if problem is Problem.SINGULARITY:
        return "gradops.patch() takes the limit here if the calls that follow are elementwise; else rewrite the formula"
    ours = f"gradops.{'linalg.' * (op in vars(linalg))}{op}"
    if is_cured_by_patch and problem in (Problem.SATURATED, Problem.INACCURATE):
        return f"call {ours} at this line: its slope is exact"
    if is_cured_by_patch:
        return f"use gradops.patch() or {ours}"
    if problem is Problem.BAD_INPUT:
        return "check the data and the weights that reach this line; torch.nan_to_num fills gaps"
    if problem in (Problem.NAN_VALUE, Problem.INFINITE_VALUE):
        advice = _OF_VALUE.get(op, "the input is outside the domain of {op}, or the result overflows")
    else:
        advice = _OF_SLOPE.get(op, "the slope of {op} is not finite here")
    return advice.format(op=op, widen=", unless you widen the type" * can_widen) + _NO_CURE


def for_formula(formula: str, cure: str) -> str:
    names_op = not cure.startswith(("x ", "a ", "the "))
    return f"this is {formula}: use {'gradops.' * names_op}{cure}, or gradops.patch()"


def for_rounded_value(op: str) -> str:
    cures = {"sigmoid": "log_sigmoid or binary_cross_entropy_with_logits", "tanh": "log_cosh", "softmax": "log_softmax"}
    instead = f"gradops.{cures[op]} of its input" if op in cures else "its input"
    return f"later code divides by how far {op} is from its limit, which has been rounded: work from {instead}"


def for_hidden_call(op: str) -> str:
    if op == "CompiledFunction":
        return ". It is a compiled region: set TORCH_COMPILE_DISABLE=1 to see inside"
    return ". No Python call made it, so this is the line that uses its result. For TorchScript, PYTORCH_JIT=0 may help"


FOR_FORWARD_MODE = "audit lost sight here, since it does not follow forward mode. Run the same code in reverse mode"
FOR_LOST_SIGHT = (
    "audit lost sight here, and saw no op make this gradient. Look at the gradient that is passed in, at hooks, at "
    "what .grad held before, and at code that runs outside the audit"
)
