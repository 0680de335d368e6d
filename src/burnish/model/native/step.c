// One token of generation through every block: block.py's forward pass, without a return to Python.
#include "kernels.h"

enum { QKV, OUT, GATE_UP, DOWN, PROJECTIONS };

typedef struct {
    Weight weights[PROJECTIONS];
    const float *attention_norm, *mlp_norm, *qk_norm;
    Size window;
} Block;

typedef struct {
    const Factors (*factors)[PROJECTIONS];  // for each layer
    Span nodes;
} Adapter;

// Each adapter's factors for one projection, with the rows that they apply to.
static const Factors *gather(Factors *out, const Adapter *adapters, Size count, Size layer,
                             int projection) {
    for (Size i = 0; i < count; i++) {
        out[i] = adapters[i].factors[layer][projection];
        out[i].rows = adapters[i].nodes;
    }
    return out;
}

// `room` is four buffers, each with a row for every node that is as wide as any result. The
// last is scratch, and has its spare rows too.
void step(float *x, Size nodes, const Block *blocks, Size layers, const Adapter *adapters,
          Size count, const Batch *batch, const float *cos, const float *sin, float *room,
          Size widest, float epsilon) {
    Factors factors[count];
    float *narrow = room, *wide = narrow + nodes * widest, *low = wide + nodes * widest;
    char *scratch = (char *)(low + nodes * widest);
    const Size rotated = batch->kv_heads * (batch->group + 1);
    for (Size layer = 0; layer < layers; layer++) {
        const Block *block = blocks + layer;
        const Size width = block->weights[QKV].inputs, stride = block->weights[QKV].outputs;
#define PROJECT(name, out, in, addend)                                                             \
    product(out, low, block->weights + name, gather(factors, adapters, count, layer, name), count, \
            in, nodes, addend, scratch)
        norm(narrow, x, block->attention_norm, 1, nodes, width, epsilon);
        PROJECT(QKV, wide, narrow, NULL);
        for (float *heads = wide; block->qk_norm && heads < wide + nodes * stride; heads += stride)
            norm(heads, heads, block->qk_norm, rotated, rotated, batch->width, epsilon);
        rotate(wide, stride, cos, sin, nodes, rotated, batch->width / 2, 1);
        attend_replies(narrow, wide, batch, layer, block->window);
        PROJECT(OUT, x, narrow, x);
        norm(narrow, x, block->mlp_norm, 1, nodes, width, epsilon);
        PROJECT(GATE_UP, wide, narrow, NULL);
        gate(narrow, wide, nodes, block->weights[DOWN].inputs);
        PROJECT(DOWN, x, narrow, x);
    }
}
