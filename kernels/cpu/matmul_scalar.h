/* matmul_scalar.h: the scalar table's matmuls, which serve every layout. */
#pragma once

#include "kernels/cpu/kernels.h"

prepare_function scalar_prepare_float, scalar_prepare_integer;
multiply_function scalar_multiply_float, scalar_multiply_integer;
