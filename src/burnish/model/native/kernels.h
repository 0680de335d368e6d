// The kernels that a step of generation is made of. Each uses every thread.
#pragma once
#include "vectors.h"

enum { FLOAT32, INT16, BFLOAT16 };

typedef struct {
    const char *panels;  // [panel, block, input, column], or in 16 bits [.., pair, column, 2]
    const float *steps;  // [panel, block, column], for int16
    const float *bias;
    Size inputs, outputs, dtype;
} Weight;

typedef struct {
    Size start, stop;
} Span;

// One of the layers that were fused. Outside their parts, the factors are zero.
typedef struct {
    Span ranks, inputs, outputs;
} Part;

typedef struct {
    const float *down, *up;  // [rank, inputs] and [rank, outputs]
    const Part *parts;
    Size part_count, rank;
    Span rows;  // that it applies to
} Factors;

typedef struct {
    float *at;  // [layer, keys or values, head, token, width]
    Size room, length;
} Cache;

typedef struct {
    Cache prompt, reply;
    Size node, is_first;  // rows that have written the same tokens are computed as one node
} Row;

typedef struct {
    const Row *rows;
    Size count, kv_heads, group, width;
} Batch;

// low = x @ down.T, and out = addend + x @ weight.T + bias + low @ up. `addend` may be `out`.
// Each row has at most one of the `adapters`, and `low` is as wide as their highest rank.
// `scratch` has room for the codes and the steps of `x`, with AMX_ROWS rows to spare.
void product(float *out, float *low, const Weight *weight, const Factors *factors, Size adapters,
             const float *x, Size rows, const float *addend, char *scratch);

// The rows of `weights` take turns.
void norm(float *out, const float *xs, const float *weights, Size weight_rows, Size rows,
          Size width, float epsilon);

// In place. A row's heads lie side by side, and each is two halves.
void rotate(float *x, Size stride, const float *cos, const float *sin, Size rows, Size heads,
            Size half, float direction);

void gate(float *out, const float *gate_up, Size rows, Size width);

// Appends each row's key and value to its cache. `heads` is [node, queries, keys and values,
// width].
void attend_replies(float *mixed, const float *heads, const Batch *batch, Size layer, Size window);
