// A frozen weight and its adapters, applied in one pass over the result.
//
// The weight is held as panels of outputs, each cut into blocks of BLOCK inputs.
#include "bfloat16.h"
#include "int16.h"
#include "kernels.h"
#include "matrices.h"
#include "tasks.h"

#define ROWS_AT_ONCE (24 * TILE_ROWS)
#define LOW_ROWS 32
#define LOW_RANKS 8

const Size block_size = BLOCK, spare_rows = AMX_ROWS;
const Size panel_sizes[] = {
    [FLOAT32] = TILE_COLUMNS, [INT16] = TILE_COLUMNS, [BFLOAT16] = AMX_COLUMNS};

typedef struct {
    float *out, *low;
    const Weight *weight;
    const Factors *factors;
    Size adapters, rank;  // the highest
    const float *x, *addend;
    Size rows;
    int16_t *codes;
    float *steps;
} Product;

static Span ranks_that_reach(Size column, Size columns, const Part *parts, Size part_count) {
    Span ranks = {INT32_MAX, 0};
    for (const Part *part = parts; part < parts + part_count; part++)
        if (part->outputs.start < column + columns && column < part->outputs.stop)
            ranks =
                (Span){least(ranks.start, part->ranks.start), most(ranks.stop, part->ranks.stop)};
    return ranks;
}

INLINE Span rows_within(const Factors *f, Size row, Size height) {
    return (Span){most(f->rows.start, row), least(f->rows.stop, row + height)};
}

// One share of what some rows need first: their codes, and their way through the first factor.
static void prepare(const Product *p, Size row, Size share, Size shares) {
    const Size inputs = p->weight->inputs, height = least(LOW_ROWS, p->rows - row);
    for (Size i = row + height * share / shares; i < row + height * (share + 1) / shares; i++) {
        if (p->weight->dtype == INT16) quantise_row(p->codes, p->steps, p->x, i, p->rows, inputs);
        if (p->weight->dtype == BFLOAT16) round_row(p->codes, p->x, i, inputs);
    }
    for (const Factors *f = p->factors; f < p->factors + p->adapters; f++) {
        const Span own = rows_within(f, row, height);
        if (own.start >= own.stop) continue;
        for (const Part *part = f->parts; part < f->parts + f->part_count; part++) {
            Size start = most(f->rank * share / shares, part->ranks.start);
            Size stop = least(f->rank * (share + 1) / shares, part->ranks.stop);
            Span read = part->inputs;
            dot_rows(p->low + own.start * p->rank + start, p->rank,
                     p->x + own.start * inputs + read.start, inputs,
                     f->down + start * inputs + read.start, inputs, own.stop - own.start,
                     read.stop - read.start, stop - start);
        }
    }
}

static void multiply_panel(const Product *p, Size row, Size height, Size panel, Size columns) {
    const Weight *w = p->weight;
    const Size blocks = pieces(w->inputs, BLOCK);
    const Size corner = row * w->outputs + panel * panel_sizes[w->dtype];
    float *out = p->out + corner;
    const float *start = p->addend ? p->addend + corner : NULL;
    if (w->dtype == BFLOAT16) {
        const Size panel_bytes = blocks * BLOCK * AMX_COLUMNS * sizeof(int16_t);
        Bfloat16Product whole = {
            .out = out,
            .start = start,
            .stride = w->outputs,
            .columns = columns,
            .depth = w->inputs,
            .codes = p->codes + row * pieces(w->inputs, AMX_DEPTH) * AMX_DEPTH,
            .weights = w->panels + panel * panel_bytes,
            .panel_bytes = panel_bytes,
        };
        multiply_bfloat16(whole, height);
        return;
    }
    for (Size block = 0; block < blocks; block++, start = out) {
        Size depth = least(BLOCK, w->inputs - block * BLOCK);
        Size in_x = block * p->rows + row, in_weight = (panel * blocks + block) * TILE_COLUMNS;
        if (w->dtype == INT16) {
            Int16Product piece = {
                .out = out,
                .start = start,
                .stride = w->outputs,
                .columns = columns,
                .depth = depth,
                .codes = p->codes + in_x * BLOCK,
                .steps = p->steps + in_x,
                .weights = w->panels + in_weight * BLOCK * sizeof(int16_t),
                .weight_steps = w->steps + in_weight,
            };
            multiply_int16(piece, height);
        } else {
            Strided x = {p->x + row * w->inputs + block * BLOCK, w->inputs, 1};
            const float *weights = (const float *)w->panels + in_weight * BLOCK;
            multiply(out, w->outputs, start, x, weights, TILE_COLUMNS, height, depth, columns);
        }
    }
}

static void project_panel(const Product *p, Size row, Size panel) {
    const Weight *w = p->weight;
    const Size column = panel * panel_sizes[w->dtype], height = least(ROWS_AT_ONCE, p->rows - row);
    const Size columns = least(panel_sizes[w->dtype], w->outputs - column);
    for (const Factors *f = p->factors; f < p->factors + p->adapters; f++) {
        const Span own = rows_within(f, row, height);
        const Span ranks = ranks_that_reach(column, columns, f->parts, f->part_count);
        for (Size rank = ranks.start; own.start < own.stop && rank < ranks.stop; rank++)
            for (Size j = column; j < column + columns; j += FLOATS_A_LINE)
                __builtin_prefetch(f->up + rank * w->outputs + j, 0, 2);
    }
    multiply_panel(p, row, height, panel, columns);
    for (const Factors *f = p->factors; f < p->factors + p->adapters; f++) {
        const Span own = rows_within(f, row, height);
        const Span ranks = ranks_that_reach(column, columns, f->parts, f->part_count);
        if (own.start >= own.stop || ranks.start >= ranks.stop) continue;
        Strided low = {p->low + own.start * p->rank + ranks.start, p->rank, 1};
        float *sums = p->out + own.start * w->outputs + column;
        multiply(sums, w->outputs, sums, low, f->up + ranks.start * w->outputs + column, w->outputs,
                 own.stop - own.start, ranks.stop - ranks.start, columns);
    }
    if (w->bias) {
        float *out = p->out + row * w->outputs + column;
        Strided ones = {&(float){1}, 0, 0};
        multiply(out, w->outputs, out, ones, w->bias + column, 0, height, 1, columns);
    }
}

void product(float *out, float *low, const Weight *weight, const Factors *factors, Size adapters,
             const float *x, Size rows, const float *addend, char *scratch) {
    Size rank = 0;
    for (Size i = 0; i < adapters; i++) rank = most(rank, factors[i].rank);
    int16_t *codes = (int16_t *)scratch;
    float *steps = (float *)(codes + pieces(weight->inputs, BLOCK) * rows * BLOCK);
    const Product p = {out, low, weight, factors, adapters, rank, x, addend, rows, codes, steps};
    const Size panels = pieces(weight->outputs, panel_sizes[weight->dtype]);
    const Size bands = pieces(rows, ROWS_AT_ONCE);
    const Size shares = rows > 4 * LOW_ROWS ? 1 : most(2, rank / LOW_RANKS);
    Tasks preparing = {pieces(rows, LOW_ROWS) * shares}, multiplying = {bands * panels};
#pragma omp parallel
    {
        EACH_TASK (task, preparing) prepare(&p, task / shares * LOW_ROWS, task % shares, shares);
#pragma omp barrier
        if (weight->dtype == BFLOAT16) open_amx();
        EACH_TASK (task, multiplying)
            project_panel(&p, task / panels * ROWS_AT_ONCE, task % panels);
        if (weight->dtype == BFLOAT16) close_amx();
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
            multiply(corner, width, corner, (Strided){low + first * rank + ranks.start, 1, rank},
                     grad + first * width + column, width, ranks.stop - ranks.start,
                     least(rows_at_once, rows - first), columns);
        }
    }
}
