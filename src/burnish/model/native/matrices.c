#include "matrices.h"

// The tile's last vector has `lanes` columns.
INLINE void multiply_tile(float *out, Size out_stride, const float *start, Strided a,
                          const float *b, Size b_stride, Size depth, int rows, int vectors,
                          Size lanes) {
    Floats sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED (i, rows)
        UNROLLED (j, vectors)
            sums[i][j] = start ? load_some(start + i * out_stride + j * LANES, lanes) : all(0);
    for (Size k = 0; k < depth; k++, a.at += a.column, b += b_stride) {
        Floats right[TILE_VECTORS];
        UNROLLED (j, vectors) right[j] = load_some(b + j * LANES, lanes);
        UNROLLED (i, rows) {
            Floats left = all(a.at[i * a.row]);
            UNROLLED (j, vectors) sums[i][j] = multiply_add(left, right[j], sums[i][j]);
        }
    }
    UNROLLED (i, rows)
        UNROLLED (j, vectors) store_some(out + i * out_stride + j * LANES, sums[i][j], lanes);
}

void multiply(float *out, Size out_stride, const float *start, Strided a, const float *b,
              Size b_stride, Size rows, Size depth, Size columns) {
    for (Size column = 0, width; column < columns; column += width) {
        Size vectors = least((columns - column) / LANES, TILE_VECTORS);
        width = vectors ? vectors * LANES : columns - column;
        for (Size row = 0; row < rows; row += TILE_ROWS) {
            Size corner = row * out_stride + column;
            Strided left = {a.at + row * a.row, a.row, a.column};
#define TILE(...)                                                                            \
    multiply_tile(out + corner, out_stride, start ? start + corner : NULL, left, b + column, \
                  b_stride, depth, __VA_ARGS__)
#define ANY_WIDTH(height)                  \
    if (vectors == TILE_VECTORS)           \
        TILE(height, TILE_VECTORS, LANES); \
    else if (vectors == 2)                 \
        TILE(height, 2, LANES);            \
    else if (vectors == 1)                 \
        TILE(height, 1, LANES);            \
    else                                   \
        TILE(height, 1, width)
            WITH_CONSTANT_ROWS(least(rows - row, TILE_ROWS), ANY_WIDTH)
        }
    }
}

#define DOT_ROWS (LANES == 16 ? 4 : 3)

INLINE void add_products(Floats sums[DOT_ROWS][4], const float *a, Size a_stride, const float *b[4],
                         Size k, int rows, Size lanes) {
    Floats left[DOT_ROWS];
    UNROLLED (i, rows) left[i] = load_some(a + i * a_stride + k, lanes);
    UNROLLED (j, 4) {
        Floats right = load_some(b[j] + k, lanes);
        __asm__("" : "+v"(right));  // or GCC would load it again for each row
        UNROLLED (i, rows) sums[i][j] = multiply_add(left[i], right, sums[i][j]);
    }
}

INLINE void dot_strip(float *out, Size out_stride, const float *a, Size a_stride, const float *b,
                      Size b_stride, int rows, Size depth, Size columns) {
    for (Size column = 0; column < columns; column += 4) {
        const float *four[4];  // past the end, the last row stands in
        UNROLLED (j, 4) four[j] = b + least(column + j, columns - 1) * b_stride;
        Floats sums[DOT_ROWS][4];
        UNROLLED (i, rows)
            UNROLLED (j, 4) sums[i][j] = all(0);
        Size k = 0;
        for (; k + LANES <= depth; k += LANES)
            add_products(sums, a, a_stride, four, k, rows, LANES);
        if (k < depth) add_products(sums, a, a_stride, four, k, rows, depth - k);
        UNROLLED (i, rows) {
            __m128 totals = four_totals(sums[i][0], sums[i][1], sums[i][2], sums[i][3]);
            float *to = out + i * out_stride + column;
            if (columns - column >= 4)
                _mm_storeu_ps(to, totals);
            else
                for (Size j = 0; j < columns - column; j++) to[j] = totals[j];
        }
    }
}

void dot_rows(float *out, Size out_stride, const float *a, Size a_stride, const float *b,
              Size b_stride, Size rows, Size depth, Size columns) {
    for (Size row = 0; row < rows; row += DOT_ROWS) {
#define STRIP(height)                                                                        \
    dot_strip(out + row * out_stride, out_stride, a + row * a_stride, a_stride, b, b_stride, \
              height, depth, columns)
        switch (least(rows - row, DOT_ROWS)) {
            case 1: STRIP(1); break;
            case 2: STRIP(2); break;
            case 3: STRIP(3); break;
            default: STRIP(DOT_ROWS);
        }
    }
}

void transpose(float *out, const float *a, Size rows, Size columns) {
    if (rows % 4 || columns % 4) {
        for (Size i = 0; i < rows * columns; i++) out[i % columns * rows + i / columns] = a[i];
        return;
    }
    for (Size row = 0; row < rows; row += 4)
        for (Size column = 0; column < columns; column += 4) {
            __m128 four[4];
            UNROLLED (i, 4) four[i] = _mm_loadu_ps(a + (row + i) * columns + column);
            _MM_TRANSPOSE4_PS(four[0], four[1], four[2], four[3]);
            UNROLLED (i, 4) _mm_storeu_ps(out + (column + i) * rows + row, four[i]);
        }
}
