// Attention while generating: each row's new token reads its prompt, and then its own reply.
#include "kernels.h"
#include "matrices.h"

#define KEYS_AT_ONCE 64

typedef struct {
    const float *queries;  // [group, width]
    float *sums, *peaks, *totals;
    Size group, width;
} Softmax;

// Memory is faster read in several places at once.
static void fetch(const float *keys, const float *values, Size count) {
    for (Size i = 0, half = count / 2; i < half; i += FLOATS_A_LINE) {
        __builtin_prefetch(keys + i, 0, 2);
        __builtin_prefetch(values + i, 0, 2);
        __builtin_prefetch(keys + half + i, 0, 2);
        __builtin_prefetch(values + half + i, 0, 2);
    }
}

static void read_keys(Softmax s, const float *keys, const float *values, Size first, Size stop,
                      int is_cold) {
    const float scale = 1 / sqrtf(s.width);
    float scores[s.group][KEYS_AT_ONCE];
    for (; first < stop; first += KEYS_AT_ONCE) {
        Size count = least(KEYS_AT_ONCE, stop - first);
        if (is_cold) fetch(keys + first * s.width, values + first * s.width, count * s.width);
        dot_rows(*scores, KEYS_AT_ONCE, s.queries, s.width, keys + first * s.width, s.width,
                 s.group, s.width, count);
        for (Size query = 0; query < s.group; query++) {
            float *own = scores[query], *sums = s.sums + query * s.width;
            for (Size k = count; k % LANES; k++) own[k] = -INFINITY;
            Floats peaks = all(s.peaks[query]), sum = all(0);
            for (Size k = 0; k < count; k += LANES) peaks = larger(peaks, load(own + k));
            float peak = largest(peaks),
                  fade = exponential(all((s.peaks[query] - peak) * scale))[0];
            for (Size k = 0; k < count; k += LANES) {
                store(own + k, exponential((load(own + k) - peak) * scale));
                sum += load(own + k);
            }
            for (Size i = 0; i < s.width; i++) sums[i] *= fade;
            s.peaks[query] = peak;
            s.totals[query] = s.totals[query] * fade + total(sum);
        }
        multiply(s.sums, s.width, s.sums, (Strided){*scores, KEYS_AT_ONCE, 1},
                 values + first * s.width, s.width, s.group, count, s.width);
    }
}

INLINE float *entry(Cache cache, const Batch *batch, Size layer, int is_values, Size head) {
    const Size lane = (2 * layer + is_values) * batch->kv_heads + head;
    return cache.at + lane * cache.room * batch->width;
}

void attend_replies(float *mixed, const float *heads, const Batch *batch, Size layer, Size window) {
    const Size kv_heads = batch->kv_heads, group = batch->group, width = batch->width;
    const float *last_prompt = NULL;  // the rows of a group come together, and find it in the cache
#pragma omp parallel for collapse(2) schedule(guided) firstprivate(last_prompt)
    for (Size head = 0; head < kv_heads; head++)
        for (Size index = 0; index < batch->count; index++) {
            Row row = batch->rows[index];
            const float *fresh = heads + row.node * (group + 2) * kv_heads * width;
            const float *key = fresh + (group * kv_heads + head) * width;
            const float *prompt = entry(row.prompt, batch, layer, 0, head);
            float *keys = entry(row.reply, batch, layer, 0, head),
                  *values = entry(row.reply, batch, layer, 1, head);
            const Size before = row.prompt.length, own = row.reply.length;
            memcpy(keys + own * width, key, width * sizeof(float));
            memcpy(values + own * width, key + kv_heads * width, width * sizeof(float));
            if (!row.is_first) continue;

            float peaks[group], totals[group],
                *sums = mixed + (row.node * kv_heads + head) * group * width;
            for (Size query = 0; query < group; query++) peaks[query] = -1e30f, totals[query] = 0;
            memset(sums, 0, group * width * sizeof(float));
            Softmax softmax = {fresh + head * group * width, sums, peaks, totals, group, width};
            Size oldest = window ? before + own + 1 - window : 0;
            read_keys(softmax, prompt, entry(row.prompt, batch, layer, 1, head), most(0, oldest),
                      before, prompt != last_prompt);
            read_keys(softmax, keys, values, most(0, oldest - before), own + 1, 1);
            for (Size query = 0; query < group; query++)
                for (Size i = 0; i < width; i++) sums[query * width + i] /= totals[query];
            last_prompt = prompt;
        }
}
