// Float32 matrix products on one thread. Every other kernel is made of them.
#pragma once
#include "vectors.h"

typedef struct {
    const float *at;
    Size row, column;  // the distances between neighbours
} Strided;

// out[rows, columns] = start + a[rows, depth] @ b[depth, columns].
// `start` is laid out as `out`, and may be `out` itself, or NULL for zeros.
void multiply(float *out, Size out_stride, const float *start, Strided a, const float *b,
              Size b_stride, Size rows, Size depth, Size columns);

// out[rows, columns] = a[rows, depth] @ b[columns, depth].T
void dot_rows(float *out, Size out_stride, const float *a, Size a_stride, const float *b,
              Size b_stride, Size rows, Size depth, Size columns);

// out[columns, rows] = a[rows, columns].T
void transpose(float *out, const float *a, Size rows, Size columns);

// Runs `call(n)` with `count` as a constant, so that each height of tile is compiled by itself.
#define WITH_CONSTANT_ROWS(count, call)           \
    switch (count) {                              \
        case 1: call(1); break;                   \
        case 2: call(2); break;                   \
        case 3: call(3); break;                   \
        case 4: call(4); break;                   \
        case 5: call(5); break;                   \
        case 6: call(6); break;                   \
        case 7: call(least(7, TILE_ROWS)); break; \
        default: call(TILE_ROWS);                 \
    }
