// A frozen weight and its adapter, applied in one pass over the result.
//
// The weight is held as panels of TILE_COLUMNS outputs, each cut into blocks of BLOCK inputs.
// In int16, every block of a row, of the weight or of the input, has a step size of its own.
#include "matrices.h"

#define BLOCK 192
#define PAIRS (BLOCK / 2)
#define ROWS_AT_ONCE (24 * TILE_ROWS)
#define CACHE_LINE 64

const Size block_size = BLOCK, panel_size = TILE_COLUMNS;

typedef struct {
    const char *panels;  // [panel, block, input, column] floats, or [.., pair, column, 2] int16
    const float *steps;  // [panel, block, column]; NULL for floats
    const float *bias;
    Size inputs, outputs;
} Weight;

typedef struct {
    Size start, stop;
} Span;

// One of the layers that were fused. Outside their parts, the factors are zero.
typedef struct {
    Span ranks, inputs, outputs;
} Part;

// Two vectors this long have a dot product that fits in an int32, whatever their directions.
#define LONGEST 46300.f

static float quantise_block(int16_t *codes, const float *x, Size count) {
    Floats values[BLOCK / LANES], peaks = all(1e-30f), squares = all(0);
    UNROLLED for (int i = 0; i < BLOCK / LANES; i++) {
        values[i] = load_some(x + i * LANES, count - i * LANES);
        peaks = larger(peaks, larger(values[i], -values[i]));
    }
    float peak = largest(peaks), shrink = 1 / peak;
    UNROLLED for (int i = 0; i < BLOCK / LANES; i++) {
        values[i] *= shrink;
        squares = multiply_add(values[i], values[i], squares);
    }
    float length = sqrtf(total(squares));
    float stretch = length * INT16_MAX < LONGEST ? INT16_MAX : LONGEST / length;  // keeps a NaN
    UNROLLED for (int i = 0; i < BLOCK / LANES; i++) {
        Shorts rounded = __builtin_convertvector((Ints)X86(cvtps_epi32)(values[i] * stretch), Shorts);
        memcpy(codes + i * LANES, &rounded, sizeof rounded);
    }
    return length == 0 ? 0 : peak / stretch;
}

// `codes` are [block, row, BLOCK], and `steps` are [block, row].
static void quantise_row(int16_t *codes, float *steps, const float *x, Size row, Size rows,
                         Size width) {
    for (Size start = 0, place = row; start < width; start += BLOCK, place += rows)
        steps[place] = quantise_block(codes + place * BLOCK, x + row * width + start, width - start);
}

void quantise(int16_t *codes, float *steps, const float *x, Size rows, Size width) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) quantise_row(codes, steps, x, row, rows, width);
}

typedef struct {
    float *out;
    const float *start;
    Size stride, columns;
    const int16_t *codes;
    const float *steps;
    const char *block;
    const float *block_steps;
    Size pairs;
    const char *ahead;  // PAIRS cache lines to fetch meanwhile
} Tile;

INLINE void int16_tile(Tile t, int rows) {
    Ints sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            sums[i][j] = (Ints){0};
            __builtin_prefetch(t.out + i * t.stride + j * LANES, 1);
            if (t.start && t.start != t.out) __builtin_prefetch(t.start + i * t.stride + j * LANES);
        }
    for (Size pair = 0; pair < t.pairs; pair++) {
        Ints right[TILE_VECTORS];
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++)
            right[j] = load_ints(t.block + (pair * TILE_VECTORS + j) * sizeof(Ints));
        __builtin_prefetch(t.ahead + pair * CACHE_LINE, 0, 2);
        UNROLLED for (int i = 0; i < rows; i++) {
            int32_t both;
            memcpy(&both, t.codes + i * BLOCK + 2 * pair, sizeof both);
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++)
                sums[i][j] = add_pair_products(sums[i][j], (Ints){0} + both, right[j]);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            Size place = i * t.stride + j * LANES, lanes = t.columns - j * LANES;
            Floats sum = __builtin_convertvector(sums[i][j], Floats) * t.steps[i];
            Floats start = t.start ? load_some(t.start + place, lanes) : all(0);
            store_some(t.out + place, multiply_add(sum, load(t.block_steps + j * LANES), start), lanes);
        }
}

// Sampling reads each weight from memory for only a few rows, so the tiles share out the
// fetching of the next block.
static void int16_block(Tile t, Size rows) {
    const Size block_bytes = BLOCK * TILE_COLUMNS * sizeof(int16_t);
    for (Size row = 0, fetched = 0; row < rows; row += TILE_ROWS, fetched += PAIRS * CACHE_LINE) {
        t.ahead = fetched < block_bytes ? t.block + block_bytes + fetched : t.block;
#define TILE(height) int16_tile(t, height)
        WITH_CONSTANT_ROWS(least(rows - row, TILE_ROWS), TILE)
        t.out += TILE_ROWS * t.stride;
        if (t.start) t.start += TILE_ROWS * t.stride;
        t.codes += TILE_ROWS * BLOCK;
        t.steps += TILE_ROWS;
    }
}

static Span ranks_that_reach(Size column, Size columns, const Part *parts, Size part_count) {
    Span ranks = {INT32_MAX, 0};
    for (const Part *part = parts; part < parts + part_count; part++)
        if (part->outputs.start < column + columns && column < part->outputs.stop)
            ranks = (Span){least(ranks.start, part->ranks.start), most(ranks.stop, part->ranks.stop)};
    return ranks;
}

// low = x @ down.T, and out = addend + x @ weight.T + bias + low @ up.
// `scratch` has room for the codes and the steps of `x`.
void product(float *out, float *low, const Weight *weight, const float *x, Size rows,
             const float *addend, const float *down, const float *up, const Part *parts,
             Size part_count, Size rank, char *scratch) {
    const Size inputs = weight->inputs, outputs = weight->outputs, blocks = pieces(inputs, BLOCK);
    const Size block_bytes = BLOCK * TILE_COLUMNS * (weight->steps ? sizeof(int16_t) : sizeof(float));
    int16_t *codes = (int16_t *)scratch;
    float *steps = (float *)(codes + blocks * rows * BLOCK);
#pragma omp parallel
    {
#pragma omp for
        for (Size first = 0; first < rows; first += 4) {
            Size height = least(4, rows - first);
            for (Size row = first; weight->steps && row < first + height; row++)
                quantise_row(codes, steps, x, row, rows, inputs);
            for (const Part *part = parts; part < parts + part_count; part++) {
                Span ranks = part->ranks, read = part->inputs;
                dot_rows(low + first * rank + ranks.start, rank, x + first * inputs + read.start,
                         inputs, down + ranks.start * inputs + read.start, inputs, height,
                         read.stop - read.start, ranks.stop - ranks.start);
            }
        }
#pragma omp for collapse(2) schedule(guided) nowait
        for (Size first = 0; first < rows; first += ROWS_AT_ONCE)
            for (Size panel = 0; panel < pieces(outputs, TILE_COLUMNS); panel++) {
                Size column = panel * TILE_COLUMNS, columns = least(TILE_COLUMNS, outputs - column);
                Size height = least(ROWS_AT_ONCE, rows - first);
                float *corner = out + first * outputs + column;
                const float *start = addend ? addend + first * outputs + column : NULL;
                for (Size block = 0; block < blocks; block++, start = corner) {
                    Size depth = least(BLOCK, inputs - block * BLOCK);
                    Size in_weight = panel * blocks + block, in_x = block * rows + first;
                    const char *values = weight->panels + in_weight * block_bytes;
                    if (weight->steps)
                        int16_block((Tile){corner, start, outputs, columns, codes + in_x * BLOCK,
                                           steps + in_x, values,
                                           weight->steps + in_weight * TILE_COLUMNS, pieces(depth, 2)},
                                    height);
                    else
                        multiply(corner, outputs, start,
                                 (Strided){x + first * inputs + block * BLOCK, inputs, 1},
                                 (const float *)values, TILE_COLUMNS, height, depth, columns);
                }
                Span ranks = ranks_that_reach(column, columns, parts, part_count);
                if (ranks.start < ranks.stop)
                    multiply(corner, outputs, corner, (Strided){low + first * rank + ranks.start, rank, 1},
                             up + ranks.start * outputs + column, outputs, height,
                             ranks.stop - ranks.start, columns);
                if (weight->bias)
                    multiply(corner, outputs, corner, (Strided){&(float){1}, 0, 0},
                             weight->bias + column, 0, height, 1, columns);
            }
    }
}

// The gradient of the factor that led from `low` to the parts' outputs: low.T @ grad, within them.
void factor_gradient(float *out, const float *low, Size rank, const float *grad, Size width,
                     Size rows, const Part *parts, Size part_count) {
    const Size stripe = 4 * TILE_COLUMNS, rows_at_once = 32;  // long enough to be prefetched
#pragma omp parallel for schedule(dynamic)
    for (Size column = 0; column < width; column += stripe) {
        Size columns = least(stripe, width - column);
        Span ranks = ranks_that_reach(column, columns, parts, part_count);
        for (Size first = 0; ranks.start < ranks.stop && first < rows; first += rows_at_once) {
            float *corner = out + ranks.start * width + column;
            multiply(corner, width, first ? corner : NULL,
                     (Strided){low + first * rank + ranks.start, 1, rank},
                     grad + first * width + column, width, ranks.stop - ranks.start,
                     least(rows_at_once, rows - first), columns);
        }
    }
}
