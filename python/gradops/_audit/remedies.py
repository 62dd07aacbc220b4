"""The advice that goes with a finding."""

from gradops import linalg
from gradops._audit.report import Problem


def _for_each(advice: dict[str, str]) -> dict[str, str]:
    return {op: text for ops, text in advice.items() for op in ops.split()}


_OF_VALUE = _for_each(
    {
        "log log2 log10": "keep the input positive with gradops.clip, or use log1p, log_sigmoid or logsumexp",
        "sqrt": "keep the input from going negative with gradops.clip, and use gradops.sqrt_with_gradeps",
        "asin acos": "keep the input within [-1, 1] with gradops.clip, and use gradops.{op}_with_gradeps",
        "exp expm1 sinh cosh": "stay in log space with gradops.softplus, logaddexp or logsumexp, or clip the input",
        "div reciprocal rsqrt": "keep the divisor away from 0 with gradops.clip; for x / |x| use gradops.normalize",
        "softmax log_softmax": "leave each row one entry that is not -inf, or mask with a finite number",
        "square pow mul": "widen the type or clip the input; for a length use gradops.norm, which does not overflow",
        "norm": "use gradops.patch() or gradops.norm, which does not overflow on the way",
    }
)
_OF_SLOPE = _for_each(
    {
        "sqrt asin acos acosh": "use gradops.{op}_with_gradeps, whose slope is bounded",
        "pow": "for a square root use gradops.sqrt_with_gradeps; else keep the base away from 0 with gradops.clip",
        "std": "use gradops.sqrt_with_gradeps of the variance",
    }
)


def remedy(op: str, problem: Problem, is_cured_by_patch: bool = False) -> str:
    if problem is Problem.SINGULARITY:
        return "the zero rule of gradops.patch() gives 0 here; if the true limit is not 0, rewrite the formula"
    if is_cured_by_patch:
        options = f'only="{op}"' if problem in (Problem.SATURATED, Problem.INACCURATE) else ""  # for its exact slope
        return f"use gradops.patch({options}) or gradops.{'linalg.' * (op in linalg.__all__)}{op}"
    if problem is Problem.BAD_INPUT:
        return "check the data and the weights that reach this line; torch.nan_to_num fills gaps"
    if problem in (Problem.NAN_VALUE, Problem.INFINITE_VALUE):
        advice = _OF_VALUE.get(op, "keep the input within the domain and the range of {op}, as with gradops.clip")
    else:
        advice = _OF_SLOPE.get(op, "keep the input away from where the slope of {op} is not finite, or widen its type")
    return advice.format(op=op)
