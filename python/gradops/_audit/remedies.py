"""The advice that goes with a finding."""

from gradops import linalg
from gradops._audit.report import Problem
from gradops._patch.names import OPS


def _for_each(advice: dict[str, str]) -> dict[str, str]:
    return {op: text for ops, text in advice.items() for op in ops.split()}


_OF_VALUE = _for_each(
    {
        "log log2 log10": "keep the input positive with gradops.clip, or use log1p, log_sigmoid or logsumexp",
        "sqrt": "keep the input from going negative with gradops.clip, and use gradops.sqrt_with_gradeps",
        "asin acos": "keep the input within [-1, 1] with gradops.clip, and use gradops.{op}_with_gradeps",
        "exp expm1 sinh cosh": "stay in log space with gradops.softplus, logaddexp or logsumexp",
        "div reciprocal rsqrt": "keep the divisor away from 0 with gradops.clip; for x / |x| use gradops.normalize",
        "softmax log_softmax": "use gradops.{op}, which takes a row of -inf",
        "square pow mul": "{widen}scale the input down; for a length use gradops.norm, which does not overflow",
        "i0 i1": "use gradops.{op}e, which is scaled, or gradops.log_iv for the logarithm",
        "norm": "use gradops.patch() or gradops.norm, which does not overflow on the way",
    }
)
_OF_SLOPE = _for_each(
    {
        "sqrt asin acos acosh": "use gradops.{op}_with_gradeps, whose slope is bounded",
        "pow": "for a square root use gradops.sqrt_with_gradeps; else keep the base away from 0 with gradops.clip",
        "abs angle": "use gradops.patch() or gradops.{op}, whose slope has no square that could underflow",
        "std": "use gradops.sqrt_with_gradeps of the variance",
        "eigh": "eigenvalues repeat, so the vectors have no derivative: use a function of the whole matrix, such as "
        "gradops.linalg.sym_sqrtm, sym_logm, sym_expm or sym_powm",
        "svd": "singular values repeat or are 0, so the vectors have no derivative: use a function of the whole "
        "matrix, such as gradops.linalg.polar or nearest_rotation",
    }
)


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
        advice = _OF_VALUE.get(op, "keep the input within the domain and the range of {op}, as with gradops.clip")
    else:
        advice = _OF_SLOPE.get(op, "keep the input away from where the slope of {op} is not finite")
    return advice.format(op=op, widen="widen the type, or " * can_widen)


def for_formula(formula: str, cure: str) -> str:
    return f"this is {formula}: use {'gradops.' * (cure != 'x itself')}{cure}, or gradops.patch()"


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
