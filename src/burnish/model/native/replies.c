// Attention while generating: each row's new token reads its prompt, and then its own reply.
#include "matrices.h"

#define KEYS_AT_ONCE 64

typedef struct {
    float *at;  // [layer, keys or values, prompt or row, head, token, width]
    Size layer, values, entry, head;
} Cache;

typedef struct {
    int64_t prompt, prompt_length, length;
} Row;

typedef struct {
    const float *queries;  // [group, width]
    float *sums, *peaks, *totals;
    Size group, width;
} Softmax;

static void read_keys(Softmax s, const float *keys, const float *values, Size first, Size stop) {
    const float scale = 1 / sqrtf(s.width);
    float scores[s.group][KEYS_AT_ONCE];
    for (; first < stop; first += KEYS_AT_ONCE) {
        Size count = least(KEYS_AT_ONCE, stop - first);
        for (Size i = 0; i < count * s.width; i += 16) __builtin_prefetch(values + first * s.width + i, 0, 2);
        dot_rows(*scores, KEYS_AT_ONCE, s.queries, s.width, keys + first * s.width, s.width, s.group,
                 s.width, count);
        for (Size query = 0; query < s.group; query++) {
            float *own = scores[query], *sums = s.sums + query * s.width;
            for (Size k = count; k % LANES; k++) own[k] = -INFINITY;
            Floats peaks = all(s.peaks[query]), sum = all(0);
            for (Size k = 0; k < count; k += LANES) peaks = larger(peaks, load(own + k));
            float peak = largest(peaks), fade = exponential(all((s.peaks[query] - peak) * scale))[0];
            for (Size k = 0; k < count; k += LANES) {
                store(own + k, exponential((load(own + k) - peak) * scale));
                sum += load(own + k);
            }
            for (Size i = 0; i < s.width; i++) sums[i] *= fade;
            s.peaks[query] = peak;
            s.totals[query] = s.totals[query] * fade + total(sum);
        }
        multiply(s.sums, s.width, s.sums, (Strided){*scores, KEYS_AT_ONCE, 1}, values + first * s.width,
                 s.width, s.group, count, s.width);
    }
}

// Appends each row's key and value to its cache. `heads` is [row, queries, keys and values, width].
void attend_replies(float *mixed, const float *heads, const Cache *prompts, const Cache *replies,
                    const Row *rows, Size count, Size kv_heads, Size group, Size width, Size layer,
                    Size window) {
    // The rows of a group come one after another, and find their prompt's keys in the cache.
#pragma omp parallel for collapse(2) schedule(guided)
    for (Size head = 0; head < kv_heads; head++)
        for (Size index = 0; index < count; index++) {
            Row row = rows[index];
            const float *fresh = heads + index * (group + 2) * kv_heads * width;
            const float *key = fresh + (group * kv_heads + head) * width;
            float *prompt = prompts->at + layer * prompts->layer + row.prompt * prompts->entry + head * prompts->head;
            float *reply = replies->at + layer * replies->layer + index * replies->entry + head * replies->head;
            memcpy(reply + row.length * width, key, width * sizeof(float));
            memcpy(reply + replies->values + row.length * width, key + kv_heads * width, width * sizeof(float));

            float peaks[group], totals[group], *sums = mixed + (index * kv_heads + head) * group * width;
            for (Size query = 0; query < group; query++) peaks[query] = -1e30f, totals[query] = 0;
            memset(sums, 0, group * width * sizeof(float));
            Softmax softmax = {fresh + head * group * width, sums, peaks, totals, group, width};
            Size oldest = window ? row.prompt_length + row.length + 1 - window : 0;
            read_keys(softmax, prompt, prompt + prompts->values, most(0, oldest), row.prompt_length);
            read_keys(softmax, reply, reply + replies->values, most(0, oldest - row.prompt_length), row.length + 1);
            for (Size query = 0; query < group; query++)
                for (Size i = 0; i < width; i++) sums[query * width + i] /= totals[query];
        }
}
