#include "bfloat16.h"

#if defined(__AMX_BF16__) && defined(__AVX512BF16__)
#include <sys/syscall.h>
#include <unistd.h>

#define ARCH_REQ_XCOMP_PERM 0x1023
#define XFEATURE_XTILEDATA 18
#define LINE 64  // of the cache, and of a register
#define REGISTER_CODES (AMX_ROWS * AMX_DEPTH)
#define TURN_BYTES (AMX_DEPTH * AMX_COLUMNS * sizeof(int16_t))

int claim_amx(void) { return !syscall(SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA); }

void open_amx(void) {
    static const struct {
        uint8_t palette, reserved[15];
        uint16_t row_bytes[16];
        uint8_t rows[16];
    } shapes = {1, {0}, {[0 ... 7] = LINE}, {[0 ... 7] = AMX_ROWS}};
    _tile_loadconfig(&shapes);
}

void close_amx(void) { _tile_release(); }

void round_row(int16_t *codes, const float *x, Size row, Size width) {
    codes +=
        row / AMX_ROWS * pieces(width, AMX_DEPTH) * REGISTER_CODES + row % AMX_ROWS * AMX_DEPTH;
    x += row * width;
    for (Size k = 0; k < width; k += AMX_DEPTH, codes += REGISTER_CODES) {
        Floats first = load_some(x + k, width - k);
        Floats second = load_some(x + k + LANES, width - k - LANES);
        _mm512_storeu_si512(codes, (Bits)_mm512_cvtne2ps_pbh(second, first));
    }
}

// Registers 0 to 3 hold the sums, 4 and 5 the rows, and 6 and 7 the weights. The rows pass by the
// first cache, so that the panel can stay in it. Each turn fetches `lines` from `ahead`.
INLINE void tile(float *sums, const Bfloat16Product *p, int is_tall, const char *ahead,
                 Size lines) {
    const Size turns = pieces(p->depth, AMX_DEPTH);
    const int16_t *codes = p->codes;
    const char *weights = p->weights;
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    for (Size turn = 0; turn < turns; turn++, codes += REGISTER_CODES, weights += TURN_BYTES) {
        _tile_stream_loadd(4, codes, LINE);
        _tile_loadd(6, weights, 2 * LINE);
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, weights + LINE, 2 * LINE);
        _tile_dpbf16ps(1, 4, 7);
        if (is_tall) {
            _tile_stream_loadd(5, codes + turns * REGISTER_CODES, LINE);
            _tile_dpbf16ps(2, 5, 6);
            _tile_dpbf16ps(3, 5, 7);
        }
        for (Size line = 0; line < lines; line++, ahead += LINE) __builtin_prefetch(ahead, 0, 2);
    }
    _tile_stored(0, sums, 2 * LINE);
    _tile_stored(1, sums + LANES, 2 * LINE);
    _tile_stored(2, sums + AMX_ROWS * AMX_COLUMNS, 2 * LINE);
    _tile_stored(3, sums + AMX_ROWS * AMX_COLUMNS + LANES, 2 * LINE);
    __asm__ volatile("" : : "r"(sums) : "memory");  // GCC does not know what those wrote
}

// The tiles share the fetching of the next panel.
void multiply_bfloat16(Bfloat16Product p, Size rows) {
    static const float zeros[AMX_COLUMNS];
    const Size tall = 2 * AMX_ROWS, turns = pieces(p.depth, AMX_DEPTH);
    const Size lines = pieces(TURN_BYTES / LINE, pieces(rows, tall));
    const char *ahead = p.weights + p.panel_bytes;
    float sums[2 * AMX_ROWS * AMX_COLUMNS] ALIGNED;
    for (Size row = 0; row < rows; row += tall) {
        const Size height = least(tall, rows - row);
        height > AMX_ROWS ? tile(sums, &p, 1, ahead, lines) : tile(sums, &p, 0, ahead, lines);
        for (Size i = 0; i < height; i++) {
            const float *start = p.start ? p.start + (row + i) * p.stride : zeros;
            for (Size j = 0; j < AMX_COLUMNS; j += LANES) {
                Floats sum = load(sums + i * AMX_COLUMNS + j) + load_some(start + j, p.columns - j);
                store_some(p.out + (row + i) * p.stride + j, sum, p.columns - j);
            }
        }
        p.codes += 2 * turns * REGISTER_CODES;
        ahead += turns * lines * LINE;
    }
}

#else

int claim_amx(void) { return 0; }
void open_amx(void) { __builtin_trap(); }
void close_amx(void) { __builtin_trap(); }
void round_row(int16_t *codes, const float *x, Size row, Size width) { __builtin_trap(); }
void multiply_bfloat16(Bfloat16Product product, Size rows) { __builtin_trap(); }

#endif
