// The formulas that take most of the time when a network is differentiated twice. The CPU has a loop for each, which
// gives the interpreter's bits sooner. They decide no result: ops/pointwise/formula.h derives every formula from the
// rules, and only then looks for its text here. test_common_formulas.py shows a text that has changed.
#pragma once

#include <string_view>

namespace gradops::kernels::pointwise {

inline constexpr std::string_view kCommonFormulas[] = {
    // tanh, second and third order
    "3; _tanh_from_output 1 $0 $2; mul 0 -2 $2; _times 0 $1 $4; _times 0 $0 $5; return $3 $6",
    "5; mul 0 -2 $4; _times 0 $3 $5; _times 1 $1 1 $6; _tanh_from_output 1 $0 $4; add 0 $7 $8 1; _times 2 $1 $2 1; "
    "_times 1 $10 1 $5; _times 2 $10 $3 1; mul 2 $12 -2 1; _times 0 $2 $5; _times 0 $0 $14; add 0 $13 $15 1; "
    "return $9 $11 $16",
    // sigmoid, second and third order
    "3; _sigmoid_from_output 1 $0 $2; mul 0 2 $2; sub 0 1 $4 1; _times 0 $1 $5; _times 0 $0 $6; return $3 $7",
    "5; mul 0 2 $4; sub 0 1 $5 1; _times 0 $3 $6; _times 1 $1 1 $7; _sigmoid_from_output 1 $0 $4; add 0 $8 $9 1; "
    "_times 2 $1 $2 1; _times 1 $11 1 $6; _times 2 $11 $3 1; sub 2 $13 1 1 1; mul 2 $14 2 1; _times 0 $2 $6; "
    "_times 0 $0 $16; add 0 $15 $17 1; return $10 $12 $18",
    // sin, second and third order
    "3; sin 1 $0 $2; sin 0 $2; neg 0 $4; _times 0 $1 $5; _times 0 $0 $6; return $3 $7",
    "5; sin 0 $4; neg 0 $5; _times 0 $3 $6; _times 1 $1 1 $7; sin 1 $0 $4; add 0 $8 $9 1; _times 2 $1 $2 1; "
    "_times 1 $11 1 $6; _times 2 $11 $3 1; neg 1 $13 1; sin 1 $14 $4; _times 0 $2 $6; _times 0 $0 $16; "
    "add 0 $15 $17 1; return $10 $12 $18",
    // silu, second order
    "3; silu 1 $0 $2; mul 0 0.5 $2; cosh 0 $4; div 0 0.5 $5; tanh 0 $4; mul 0 $2 $7; sub 0 2 $8 1; _times 0 $6 $9; "
    "mul 0 $10 $6; _times 0 $1 $11; _times 0 $0 $12; return $3 $13",
    // gelu, second order
    "3; gelu 1 $0 $2 0; mul 0 0.5 $2; erf 1 1 $4; mul 0 $2 $2; sub 0 2 $6 1; _times 0 $5 $7; "
    "mul 0 0.3133285343288751 $8; mul 0 $9 $5; _times 0 $1 $10; _times 0 $0 $11; return $3 $12",
    // mul, second order
    "5; mul 2 $1 $3 1; mul 1 $0 1 $4; add 0 $5 $6 1; _times 0 $1 $2; _times 0 $0 $2; return $7 $8 $9",
};

}  // namespace gradops::kernels::pointwise
