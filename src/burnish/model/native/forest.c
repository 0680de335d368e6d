// Attention over a forest, and its gradient. No table of scores is ever held.
//
// A tile is TILE_COLUMNS queries that share a key head, one to a lane. It meets only the nodes
// that one of them can see, KEYS_AT_ONCE at a time.
#include "matrices.h"

#define KEYS_AT_ONCE 48
#define WIDE TILE_COLUMNS
#define EACH_VECTOR(lane) _Pragma("GCC unroll 4") for (int lane = 0; lane < WIDE; lane += LANES)

typedef struct {
    const int32_t *ends, *positions, *rows;  // of each node
    const int32_t *askers;                   // the node of each query, ascending
    Size count, window;
    const float *queries, *keys, *values;  // [token, head, width]
    Size query_stride, key_stride, value_stride;
    Size kv_heads, group, width;
} Problem;

typedef struct {
    Size head, lanes;
    Size slots[WIDE];                                     // token * heads + head
    int32_t nodes[WIDE] ALIGNED, horizons[WIDE] ALIGNED;  // a position at its horizon is too old
    Size horizon;
    Size next_node, next_lane;  // how far the search for keys has come
    int32_t keys[KEYS_AT_ONCE];
} Tile;

INLINE void copy_scaled(float *to, const float *from, Size width, float scale) {
    for (Size i = 0; i < width; i += LANES)
        store_some(to + i, load_some(from + i, width - i) * scale, width - i);
}

static Size tile_count(const Problem *p) { return pieces(p->count * p->group, WIDE); }

static Tile tile_at(const Problem *p, Size head, Size index) {
    Tile t = {.head = head,
              .lanes = least(WIDE, p->count * p->group - index * WIDE),
              .horizon = INT32_MAX};
    for (Size lane = 0; lane < WIDE; lane++) {
        Size query = index * WIDE + least(lane, t.lanes - 1), token = query / p->group;
        t.slots[lane] = (token * p->kv_heads + head) * p->group + query % p->group;
        t.nodes[lane] = p->askers[token];
        t.horizons[lane] = p->window ? p->positions[t.nodes[lane]] - p->window : -1;
        t.horizon = least(t.horizon, t.horizons[lane]);
    }
    return t;
}

// Copies out the next keys and values that the tile sees, and counts them.
static Size next_keys(const Problem *p, Tile *t, float *keys, float *values) {
    Size count = 0, width = p->width;
    while (count < KEYS_AT_ONCE && t->next_node <= t->nodes[WIDE - 1]) {
        Size node = t->next_node++;
        while (t->nodes[t->next_lane] < node) t->next_lane++;
        if (t->nodes[t->next_lane] >= p->ends[node]) {
            t->next_node = p->ends[node];  // no query lies in this subtree
        } else if (p->positions[node] > t->horizon) {
            const float *key = p->keys + p->rows[node] * p->key_stride + t->head * width;
            const float *value = p->values + p->rows[node] * p->value_stride + t->head * width;
            copy_scaled(keys + count * width, key, width, 1);
            copy_scaled(values + count * width, value, width, 1);
            t->keys[count++] = node;
        }
    }
    return count;
}

// Each lane's vector, scaled, as [lane, width] and as [width, lane]. Spare lanes are zero.
static void gather(const Problem *p, const Tile *t, const float *from, Size stride, float scale,
                   float *by_lane, float *by_width) {
    Size heads = p->kv_heads * p->group, width = p->width;
    for (Size lane = 0; lane < WIDE; lane++) {
        const float *x = from + t->slots[lane] / heads * stride + t->slots[lane] % heads * width;
        copy_scaled(by_lane + lane * width, x, width, lane < t->lanes ? scale : 0);
    }
    transpose(by_width, by_lane, WIDE, width);
}

// [key, lane], and minus infinity where the lane does not see the key.
static void score(const Problem *p, const Tile *t, float *scores, const float *keys, Size count,
                  const float *queries) {
    multiply(scores, WIDE, NULL, (Strided){keys, p->width, 1}, queries, WIDE, count, p->width,
             WIDE);
    for (Size k = 0; k < count; k++, scores += WIDE) {
        int32_t key = t->keys[k], end = p->ends[key], position = p->positions[key];
        if (!p->window && key <= t->nodes[0] && t->nodes[WIDE - 1] < end) continue;
        EACH_VECTOR (lane) {
            Ints node = load_ints(t->nodes + lane);
            Ints sees = (key <= node) & (node < end) & (load_ints(t->horizons + lane) < position);
            store(scores + lane, where(sees, load(scores + lane), all(-INFINITY)));
        }
    }
}

static void attend_tile(const Problem *p, Tile *t, float *mixed, float *log_totals) {
    const Size width = p->width;
    float by_lane[WIDE * width], queries[width * WIDE] ALIGNED, sums[width * WIDE] ALIGNED;
    float keys[KEYS_AT_ONCE * width] ALIGNED, values[KEYS_AT_ONCE * width] ALIGNED;
    float scores[KEYS_AT_ONCE * WIDE] ALIGNED, peaks[WIDE] ALIGNED, totals[WIDE] ALIGNED = {0};
    gather(p, t, p->queries, p->query_stride, 1 / sqrtf(width), by_lane, queries);
    memset(sums, 0, sizeof sums);
    EACH_VECTOR (lane) store(peaks + lane, all(-1e30f));
    for (Size count; (count = next_keys(p, t, keys, values));) {
        score(p, t, scores, keys, count, queries);
        EACH_VECTOR (lane) {
            Floats peak = load(peaks + lane);
            for (Size k = 0; k < count; k++) peak = larger(peak, load(scores + k * WIDE + lane));
            Floats fade = exponential(load(peaks + lane) - peak), sum = load(totals + lane) * fade;
            for (Size k = 0; k < count; k++) {
                Floats weight = exponential(load(scores + k * WIDE + lane) - peak);
                store(scores + k * WIDE + lane, weight);
                sum += weight;
            }
            for (Size i = lane; i < width * WIDE; i += WIDE) store(sums + i, load(sums + i) * fade);
            store(peaks + lane, peak);
            store(totals + lane, sum);
        }
        multiply(sums, WIDE, sums, (Strided){values, 1, width}, scores, WIDE, width, count, WIDE);
    }
    transpose(by_lane, sums, width, WIDE);
    for (Size lane = 0; lane < t->lanes; lane++) {
        copy_scaled(mixed + t->slots[lane] * width, by_lane + lane * width, width,
                    1 / totals[lane]);
        log_totals[t->slots[lane]] = peaks[lane] + logf(totals[lane]);
    }
}

void attend(float *mixed, float *log_totals, const Problem *p) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (Size index = 0; index < tile_count(p); index++)
        for (Size head = 0; head < p->kv_heads; head++) {
            Tile t = tile_at(p, head, index);
            attend_tile(p, &t, mixed, log_totals);
        }
}

// Adds weights[key, lane] @ by_lane[lane, width] to the rows of `table` that the keys came from.
static void scatter(const Problem *p, const Tile *t, float *table, const float *weights, Size count,
                    const float *by_lane) {
    const Size width = p->width, stride = 2 * p->kv_heads * width;
    for (Size first = 0, stop; first < count; first = stop) {
        Size row = p->rows[t->keys[first]];
        for (stop = first + 1; stop < count && p->rows[t->keys[stop]] == row + stop - first;)
            stop++;
        float *corner = table + row * stride + t->head * width;
        multiply(corner, stride, corner, (Strided){weights + first * WIDE, WIDE, 1}, by_lane, width,
                 stop - first, t->lanes, width);
    }
}

static void attend_tile_back(const Problem *p, Tile *t, float *grad_queries, float *grad_keys,
                             const float *grad, const float *mixed, const float *log_totals) {
    const Size width = p->width;
    const float scale = 1 / sqrtf(width);
    float queries[width * WIDE] ALIGNED, queries_by_lane[WIDE * width] ALIGNED;
    float grads[width * WIDE] ALIGNED, grads_by_lane[WIDE * width] ALIGNED,
        sums[width * WIDE] ALIGNED;
    float keys[KEYS_AT_ONCE * width] ALIGNED, values[KEYS_AT_ONCE * width] ALIGNED;
    float weights[KEYS_AT_ONCE * WIDE] ALIGNED, slopes[KEYS_AT_ONCE * WIDE] ALIGNED;
    float expected[WIDE] ALIGNED, logs[WIDE] ALIGNED;
    gather(p, t, p->queries, p->query_stride, scale, queries_by_lane, queries);
    gather(p, t, grad, p->kv_heads * p->group * width, 1, grads_by_lane, grads);
    for (Size lane = 0; lane < WIDE; lane++) {
        dot_rows(expected + lane, 0, grads_by_lane + lane * width, 0,
                 mixed + t->slots[lane] * width, 0, 1, width, 1);
        logs[lane] = log_totals[t->slots[lane]];
    }
    memset(sums, 0, sizeof sums);
    for (Size count; (count = next_keys(p, t, keys, values));) {
        score(p, t, weights, keys, count, queries);
        multiply(slopes, WIDE, NULL, (Strided){values, width, 1}, grads, WIDE, count, width, WIDE);
        for (Size k = 0; k < count * WIDE; k += WIDE)
            EACH_VECTOR (lane) {
                Floats weight = exponential(load(weights + k + lane) - load(logs + lane));
                store(weights + k + lane, weight);
                store(slopes + k + lane,
                      weight * (load(slopes + k + lane) - load(expected + lane)));
            }
        multiply(sums, WIDE, sums, (Strided){keys, 1, width}, slopes, WIDE, width, count, WIDE);
        scatter(p, t, grad_keys, slopes, count, queries_by_lane);
        scatter(p, t, grad_keys + p->kv_heads * width, weights, count, grads_by_lane);
    }
    transpose(grads_by_lane, sums, width, WIDE);
    for (Size lane = 0; lane < t->lanes; lane++)
        copy_scaled(grad_queries + t->slots[lane] * width, grads_by_lane + lane * width, width,
                    scale);
}

// Tiles add to the same keys, so each share of them has a table of its own, and the sum does not
// depend on timing. `tables` are [share, row, keys then values, head, width], and start as zeros.
void attend_back(float *grad_queries, float *tables, Size shares, Size rows, const Problem *p,
                 const float *grad, const float *mixed, const float *log_totals) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (Size head = 0; head < p->kv_heads; head++)
        for (Size share = 0; share < shares; share++)
            for (Size index = share; index < tile_count(p); index += shares) {
                Tile t = tile_at(p, head, index);
                float *table = tables + share * rows * 2 * p->kv_heads * p->width;
                attend_tile_back(p, &t, grad_queries, table, grad, mixed, log_totals);
            }
}
