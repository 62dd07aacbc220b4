// The product of two matrices, for the patch on CPUs whose BLAS is slow. It suits those that fit in the caches.
#pragma once

#include <cstdint>

namespace gradops::backends::cpu {

// c = addend + a b, where a is m x k and b is k x n. No size is 0. c and the addend have contiguous rows.
template <class T> struct Product {
  struct Matrix {
    const T* data;  // null for no addend
    int64_t row_step, column_step;

    const T* at(int64_t i, int64_t j) const { return data + i * row_step + j * column_step; }
    Matrix from(int64_t i, int64_t j) const { return {data ? at(i, j) : data, row_step, column_step}; }
    Matrix transposed() const { return {data, column_step, row_step}; }
  };

  Matrix a, b, addend;
  T* c;
  int64_t c_step, m, k, n;

  Product part(int64_t i, int64_t j, int64_t rows, int64_t columns) const {
    return {a.from(i, 0), b.from(0, j), addend.from(i, j), c + i * c_step + j, c_step, rows, k, columns};
  }
};

struct Products {
  void (*of_floats)(const Product<float>&);
  void (*of_doubles)(const Product<double>&);
};

namespace portable {
extern const Products kProducts;
}
namespace avx2 {
extern const Products kProducts;
}
namespace avx512 {
extern const Products kProducts;
}

}  // namespace gradops::backends::cpu
