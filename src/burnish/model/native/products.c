// A frozen weight and its adapter, applied in one pass over the result.
//
// The weight is held as panels of TILE_COLUMNS outputs, each cut into blocks of BLOCK inputs.
// In int16, every block of a row, of the weight or of the input, has a step size of its own.
#include "kernels.h"
#include "matrices.h"

#define BLOCK 192
#define PAIRS (BLOCK / 2)
#define ROWS_AT_ONCE (24 * TILE_ROWS)
#define LOW_ROWS 32
#define LOW_RANKS 8
#define CACHE_LINE 64

const Size block_size = BLOCK, panel_size = TILE_COLUMNS;

// Two vectors this long have a dot product that fits in an int32, whatever their directions.
#define LONGEST 46300.f
#define NEGLIGIBLE 1e-15f  // its square is near the end of float32

INLINE float quantise_block(int16_t *codes, const float *x, Size count) {
    Floats values[BLOCK / LANES], peaks = all(NEGLIGIBLE), squares = all(0);
    UNROLLED for (int i = 0; i < BLOCK / LANES; i++) {
        values[i] = load_some(x + i * LANES, count - i * LANES);
        peaks = larger(peaks, (Floats)((Ints)values[i] & INT32_MAX));
        squares = multiply_add(values[i], values[i], squares);
    }
    float by_peak = largest(peaks) * (1.f / INT16_MAX), by_length = sqrtf(total(squares)) * (1 / LONGEST);
    float step = by_length < by_peak ? by_peak : by_length, stretch = 1 / step;  // keeps a NaN
    UNROLLED for (int i = 0; i < BLOCK / LANES; i++) {
        Shorts rounded = __builtin_convertvector((Ints)X86(cvtps_epi32)(values[i] * stretch), Shorts);
        memcpy(codes + i * LANES, &rounded, sizeof rounded);
    }
    return step;
}

// `codes` are [block, row, BLOCK], and `steps` are [block, row].
static void quantise_row(int16_t *codes, float *steps, const float *x, Size row, Size rows,
                         Size width) {
    Size place = row, left = width;
    for (x += row * width; left >= BLOCK; left -= BLOCK, x += BLOCK, place += rows)
        steps[place] = quantise_block(codes + place * BLOCK, x, BLOCK);
    if (left) steps[place] = quantise_block(codes + place * BLOCK, x, left);
}

void quantise(int16_t *codes, float *steps, const float *x, Size rows, Size width) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) quantise_row(codes, steps, x, row, rows, width);
}

#define BLOCK_BYTES (BLOCK * TILE_COLUMNS * sizeof(int16_t))
#define PAIRS_AT_ONCE 4
#define TURNS (PAIRS / PAIRS_AT_ONCE)
#define STRIPS (BLOCK_BYTES / (TURNS * CACHE_LINE))  // in each turn, a tile fetches a line of some

typedef struct {
    float *out;
    const float *start;
    Size stride, columns;
    const int16_t *codes;
    const float *steps;
    const char *block;
    const float *block_steps;
    Size turns;
} Tile;

// Meanwhile it fetches `strips` strips from `ahead`. Memory is faster read in several places.
INLINE void int16_tile(const Tile *t, int rows, Size columns, const char *ahead, int strips,
                       int spacing) {
    Ints sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) sums[i][j] = (Ints){0};
    const char *block = t->block;
    const int16_t *codes = t->codes;
    for (Size turn = t->turns; turn; turn--, ahead += CACHE_LINE) {
        UNROLLED for (int strip = 0; strip < strips; strip++)
            __builtin_prefetch(ahead + strip * spacing * TURNS * CACHE_LINE, 0, 2);
        UNROLLED for (int pair = 0; pair < PAIRS_AT_ONCE; pair++, codes += 2) {
            Ints right[TILE_VECTORS];
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++, block += sizeof(Ints)) right[j] = load_ints(block);
            UNROLLED for (int i = 0; i < rows; i++) {
                int32_t both;
                memcpy(&both, codes + i * BLOCK, sizeof both);
                UNROLLED for (int j = 0; j < TILE_VECTORS; j++)
                    sums[i][j] = add_pair_products(sums[i][j], (Ints){0} + both, right[j]);
            }
        }
    }
    static const float zeros[TILE_COLUMNS];
    const float *start = t->start ? t->start : zeros, *row_steps = t->steps, *column_steps = t->block_steps;
    const Size stride = t->stride, start_stride = t->start ? stride : 0;
    float *out = t->out;
    UNROLLED for (int i = 0; i < rows; i++, out += stride, start += start_stride) {
        Floats step = all(row_steps[i]);
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            Size lanes = columns - j * LANES;
            Floats sum = __builtin_convertvector(sums[i][j], Floats) * step;
            sum = multiply_add(sum, load(column_steps + j * LANES), load_some(start + j * LANES, lanes));
            store_some(out + j * LANES, sum, lanes);
        }
    }
}

// Sampling reads each weight from memory for only a few rows, so four tiles share the fetching
// of the next block. With fewer, it is all that the time goes to.
static void int16_block(Tile t, Size rows) {
    const char *next = t.block + BLOCK_BYTES;
    for (Size row = 0, share = 0; row < rows; row += TILE_ROWS, share = (share + 1) % 4) {
        Size height = least(rows - row, TILE_ROWS);
        if (t.start != t.out)
            for (Size i = 0; i < height; i++)
                UNROLLED for (int j = 0; j < TILE_COLUMNS; j += 16) {
                    __builtin_prefetch(t.out + i * t.stride + j, 1);
                    if (t.start) __builtin_prefetch(t.start + i * t.stride + j);
                }
#define FETCHING_ALL(height) int16_tile(&t, height, t.columns, next, STRIPS, 1)
        if (rows <= 3 * TILE_ROWS || height < TILE_ROWS || t.columns < TILE_COLUMNS) {
            WITH_CONSTANT_ROWS(height, FETCHING_ALL)
        } else {
            int16_tile(&t, TILE_ROWS, TILE_COLUMNS, next + share * TURNS * CACHE_LINE, STRIPS / 4, 4);
        }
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

void product(float *out, float *low, const Weight *weight, const Factors *factors, const float *x,
             Size rows, const float *addend, char *scratch) {
    const float *down = factors->down, *up = factors->up;
    const Part *parts = factors->parts;
    const Size part_count = factors->part_count, rank = factors->rank;
    const Size inputs = weight->inputs, outputs = weight->outputs, blocks = pieces(inputs, BLOCK);
    const Size block_bytes = BLOCK * TILE_COLUMNS * (weight->steps ? sizeof(int16_t) : sizeof(float));
    int16_t *codes = (int16_t *)scratch;
    float *steps = (float *)(codes + blocks * rows * BLOCK);
#pragma omp parallel
    {
#pragma omp for nowait
        for (Size row = 0; row < (weight->steps ? rows : 0); row++)
            quantise_row(codes, steps, x, row, rows, inputs);
#pragma omp for collapse(2)
        for (Size first = 0; first < rows; first += LOW_ROWS)
            for (Size some = 0; some < rank; some += LOW_RANKS)
                for (const Part *part = parts; part < parts + part_count; part++) {
                    Span ranks = {most(some, part->ranks.start), least(some + LOW_RANKS, part->ranks.stop)};
                    Span read = part->inputs;
                    dot_rows(low + first * rank + ranks.start, rank, x + first * inputs + read.start,
                             inputs, down + ranks.start * inputs + read.start, inputs,
                             least(LOW_ROWS, rows - first), read.stop - read.start, ranks.stop - ranks.start);
                }
#pragma omp for collapse(2) schedule(guided) nowait
        for (Size first = 0; first < rows; first += ROWS_AT_ONCE)
            for (Size panel = 0; panel < pieces(outputs, TILE_COLUMNS); panel++) {
                Size column = panel * TILE_COLUMNS, columns = least(TILE_COLUMNS, outputs - column);
                Size height = least(ROWS_AT_ONCE, rows - first);
                float *corner = out + first * outputs + column;
                const float *start = addend ? addend + first * outputs + column : NULL;
                Span ranks = ranks_that_reach(column, columns, parts, part_count);
                for (Size r = ranks.start; r < ranks.stop; r++)
                    for (Size j = 0; j < columns; j += 16) __builtin_prefetch(up + r * outputs + column + j, 0, 2);
                for (Size block = 0; block < blocks; block++, start = corner) {
                    Size depth = least(BLOCK, inputs - block * BLOCK);
                    Size in_weight = panel * blocks + block, in_x = block * rows + first;
                    const char *values = weight->panels + in_weight * block_bytes;
                    if (weight->steps)
                        int16_block((Tile){corner, start, outputs, columns, codes + in_x * BLOCK,
                                           steps + in_x, values,
                                           weight->steps + in_weight * TILE_COLUMNS, pieces(depth, 2 * PAIRS_AT_ONCE)},
                                    height);
                    else
                        multiply(corner, outputs, start,
                                 (Strided){x + first * inputs + block * BLOCK, inputs, 1},
                                 (const float *)values, TILE_COLUMNS, height, depth, columns);
                }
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

// out += low.T @ grad, within the parts.
void add_factor_gradient(float *out, const float *low, Size rank, const float *grad, Size width,
                     Size rows, const Part *parts, Size part_count) {
    const Size stripe = 4 * TILE_COLUMNS, rows_at_once = 32;  // long enough to be prefetched
#pragma omp parallel for schedule(dynamic)
    for (Size column = 0; column < width; column += stripe) {
        Size columns = least(stripe, width - column);
        Span ranks = ranks_that_reach(column, columns, parts, part_count);
        for (Size first = 0; ranks.start < ranks.stop && first < rows; first += rows_at_once) {
            float *corner = out + ranks.start * width + column;
            multiply(corner, width, corner,
                     (Strided){low + first * rank + ranks.start, 1, rank},
                     grad + first * width + column, width, ranks.stop - ranks.start,
                     least(rows_at_once, rows - first), columns);
        }
    }
}
