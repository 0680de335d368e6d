#include "int16.h"

#include "matrices.h"

// Two vectors this long have a dot product that fits in an int32, whatever their directions.
#define LONGEST 46300.f
#define NEGLIGIBLE 1e-15f  // its square is near the end of float32

INLINE float quantise_block(int16_t *codes, const float *x, Size count) {
    Floats values[BLOCK / LANES], peaks = all(NEGLIGIBLE), squares = all(0);
    UNROLLED (i, BLOCK / LANES) {
        values[i] = load_some(x + i * LANES, count - i * LANES);
        peaks = larger(peaks, (Floats)((Ints)values[i] & INT32_MAX));
        squares = multiply_add(values[i], values[i], squares);
    }
    float by_peak = largest(peaks) * (1.f / INT16_MAX),
          by_length = sqrtf(total(squares)) * (1 / LONGEST);
    float step = by_length < by_peak ? by_peak : by_length, stretch = 1 / step;  // keeps a NaN
    UNROLLED (i, BLOCK / LANES) {
        Shorts rounded =
            __builtin_convertvector((Ints)X86(cvtps_epi32)(values[i] * stretch), Shorts);
        memcpy(codes + i * LANES, &rounded, sizeof rounded);
    }
    return step;
}

void quantise_row(int16_t *codes, float *steps, const float *x, Size row, Size rows, Size width) {
    Size place = row, left = width;
    for (x += row * width; left >= BLOCK; left -= BLOCK, x += BLOCK, place += rows)
        steps[place] = quantise_block(codes + place * BLOCK, x, BLOCK);
    if (left) steps[place] = quantise_block(codes + place * BLOCK, x, left);
}

void quantise(int16_t *codes, float *steps, const float *x, Size rows, Size width) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) quantise_row(codes, steps, x, row, rows, width);
}

#define CACHE_LINE 64
#define BLOCK_BYTES (BLOCK * TILE_COLUMNS * sizeof(int16_t))
#define PAIRS_A_TURN 4
#define STRIP_BYTES (BLOCK / (2 * PAIRS_A_TURN) * CACHE_LINE)  // a line for each turn
#define STRIPS (BLOCK_BYTES / STRIP_BYTES)
#define FETCHERS 4

// Meanwhile it fetches every `spacing`th strip from `ahead`. Memory is faster read in several
// places.
INLINE void tile(const Int16Product *p, int rows, Size columns, const char *ahead, int spacing) {
    Ints sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED (i, rows)
        UNROLLED (j, TILE_VECTORS) sums[i][j] = (Ints){0};
    const Ints *weights = (const Ints *)p->weights;
    const int16_t *codes = p->codes;
    for (Size turn = pieces(p->depth, 2 * PAIRS_A_TURN); turn; turn--, ahead += CACHE_LINE) {
        UNROLLED (strip, (int)STRIPS / spacing)
            __builtin_prefetch(ahead + strip * spacing * STRIP_BYTES, 0, 2);
        UNROLLED (pair, PAIRS_A_TURN) {
            Ints right[TILE_VECTORS];
            UNROLLED (j, TILE_VECTORS) right[j] = load_ints(weights++);
            UNROLLED (i, rows) {
                int32_t both;
                memcpy(&both, codes + i * BLOCK, sizeof both);
                Ints left = (Ints){0} + both;
                UNROLLED (j, TILE_VECTORS)
                    sums[i][j] = add_pair_products(sums[i][j], left, right[j]);
            }
            codes += 2;
        }
    }
    static const float zeros[TILE_COLUMNS];
    const Int16Product own = *p;  // which no store can change
    UNROLLED (i, rows) {
        const float *start = own.start ? own.start + i * own.stride : zeros;
        Floats step = all(own.steps[i]);
        UNROLLED (j, TILE_VECTORS) {
            Size at = j * LANES;
            Floats sum = __builtin_convertvector(sums[i][j], Floats) * step;
            sum =
                multiply_add(sum, load(own.weight_steps + at), load_some(start + at, columns - at));
            store_some(own.out + i * own.stride + at, sum, columns - at);
        }
    }
}

// Sampling reads each weight from memory for only a few rows, so the tiles share the fetching of
// the next block. With too few of them, fetching is all that the time goes to.
void multiply_int16(Int16Product p, Size rows) {
    const char *next = p.weights + BLOCK_BYTES;
    const int is_shared = rows > (FETCHERS - 1) * TILE_ROWS && p.columns == TILE_COLUMNS;
    for (Size row = 0; row < rows; row += TILE_ROWS) {
        Size height = least(rows - row, TILE_ROWS);
        for (Size i = 0; p.start != p.out && i < height; i++)
            for (int j = 0; j < TILE_COLUMNS; j += FLOATS_A_LINE) {
                __builtin_prefetch(p.out + i * p.stride + j, 1);
                if (p.start) __builtin_prefetch(p.start + i * p.stride + j);
            }
        if (is_shared && height == TILE_ROWS) {
            tile(&p, TILE_ROWS, TILE_COLUMNS, next + row / TILE_ROWS % FETCHERS * STRIP_BYTES,
                 FETCHERS);
        } else {
#define FETCHING_ALL(height) tile(&p, height, p.columns, next, 1)
            WITH_CONSTANT_ROWS(height, FETCHING_ALL)
        }
        p.out += TILE_ROWS * p.stride;
        if (p.start) p.start += TILE_ROWS * p.stride;
        p.codes += TILE_ROWS * BLOCK;
        p.steps += TILE_ROWS;
    }
}
