// Products in int16. Every BLOCK numbers of a row, of a weight or of its input, have a step size.
#pragma once
#include "vectors.h"

#define BLOCK 192

// `codes` are [block, row, BLOCK], and `steps` are [block, row].
void quantise_row(int16_t *codes, float *steps, const float *x, Size row, Size rows, Size width);

typedef struct {
    float *out;
    const float *start;  // laid out as `out`, or NULL for zeros
    Size stride, columns, depth;
    const int16_t *codes;  // [row, BLOCK]
    const float *steps;
    const char *weights;  // [pair of inputs, TILE_COLUMNS, 2], with the next block behind it
    const float *weight_steps;
} Int16Product;

// out = start + one block of the input's rows times one block of a panel.
void multiply_int16(Int16Product product, Size rows);
