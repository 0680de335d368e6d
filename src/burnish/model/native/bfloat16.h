// Products in bfloat16, on Intel's matrix unit (AMX). Only their inputs are rounded.
#pragma once
#include "vectors.h"

#define AMX_ROWS 16     // of a register
#define AMX_DEPTH 32    // the inputs in one of its rows
#define AMX_COLUMNS 32  // of a panel, which is two registers wide

// Whether the processor has the unit, and the system lets this process use it.
int claim_amx(void);

// A thread's products go between these. Other libraries shape the registers in their own ways.
void open_amx(void);
void close_amx(void);

// `codes` are [rows / AMX_ROWS, width / AMX_DEPTH, AMX_ROWS, AMX_DEPTH], each rounded up.
void round_row(int16_t *codes, const float *x, Size row, Size width);

typedef struct {
    float *out;
    const float *start;  // laid out as `out`, or NULL for zeros
    Size stride, columns, depth;
    const int16_t *codes;
    const char *weights;  // [pair of inputs, AMX_COLUMNS, 2], with the next panel behind it
    Size panel_bytes;
} Bfloat16Product;

// out = start + the input's rows times a panel.
void multiply_bfloat16(Bfloat16Product product, Size rows);
