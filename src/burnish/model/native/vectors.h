// The few vector instructions that the kernels need, for AVX-512 and for AVX2.
#pragma once
#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

// A tile of results stays in registers: TILE_ROWS by TILE_VECTORS of them.
#if defined(__AVX512BW__) && defined(__AVX512DQ__)
#define LANES 16
#define TILE_ROWS 8
#define TILE_VECTORS 3
#define X86(name) _mm512_##name
#elif defined(__AVX2__) && defined(__FMA__)
#define LANES 8
#define TILE_ROWS 6
#define TILE_VECTORS 2
#define X86(name) _mm256_##name
#else
#error "this processor has neither AVX2 nor AVX-512"
#endif
#define TILE_COLUMNS (LANES * TILE_VECTORS)
#define FLOATS_A_LINE 16  // of the cache

#define INLINE static inline __attribute__((always_inline))
#define ALIGNED __attribute__((aligned(64)))
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

typedef int64_t Size;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef int16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef long long Bits __attribute__((vector_size(4 * LANES)));  // what integer intrinsics take

INLINE Size least(Size a, Size b) { return a < b ? a : b; }
INLINE Size most(Size a, Size b) { return a > b ? a : b; }
INLINE Size pieces(Size total, Size each) { return (total + each - 1) / each; }

INLINE Floats all(float x) { return X86(set1_ps)(x); }
INLINE Floats load(const float *from) { return X86(loadu_ps)(from); }
INLINE void store(float *to, Floats x) { X86(storeu_ps)(to, x); }
INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return X86(fmadd_ps)(a, b, c); }
// Where either is NaN, these give `b`.
INLINE Floats larger(Floats a, Floats b) { return X86(max_ps)(a, b); }
INLINE Floats smaller(Floats a, Floats b) { return X86(min_ps)(a, b); }
INLINE Floats where(Ints condition, Floats a, Floats b) {
    return (Floats)((condition & (Ints)a) | (~condition & (Ints)b));
}

INLINE Ints load_ints(const void *from) {
    Ints x;
    memcpy(&x, from, sizeof x);
    return x;
}

// `load_some` and `store_some` touch the first `count` lanes, which may be none or all.
#if LANES == 16
INLINE __mmask16 first_lanes(Size count) { return (1u << most(0, least(count, LANES))) - 1; }
INLINE Floats load_first(const float *from, Size count) {
    return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
INLINE void store_first(float *to, Floats x, Size count) {
    _mm512_mask_storeu_ps(to, first_lanes(count), x);
}
INLINE __m256 folded(Floats x) { return _mm512_castps512_ps256(x) + _mm512_extractf32x8_ps(x, 1); }
#else
INLINE Bits first_lanes(Size count) { return (Bits)((Ints){0, 1, 2, 3, 4, 5, 6, 7} < (int)count); }
INLINE Floats load_first(const float *from, Size count) {
    return _mm256_maskload_ps(from, first_lanes(count));
}
INLINE void store_first(float *to, Floats x, Size count) {
    _mm256_maskstore_ps(to, first_lanes(count), x);
}
INLINE __m256 folded(Floats x) { return x; }
#endif

INLINE Floats load_some(const float *from, Size count) {
    return __builtin_expect(count >= LANES, 1) ? load(from) : load_first(from, count);
}

INLINE void store_some(float *to, Floats x, Size count) {
    __builtin_expect(count >= LANES, 1) ? store(to, x) : store_first(to, x, count);
}

INLINE __m128 four_totals(Floats a, Floats b, Floats c, Floats d) {
    __m256 halves =
        _mm256_hadd_ps(_mm256_hadd_ps(folded(a), folded(b)), _mm256_hadd_ps(folded(c), folded(d)));
    return _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1);
}

INLINE float total(Floats x) { return four_totals(x, x, x, x)[0]; }

INLINE float largest(Floats x) {
#if LANES == 16
    return _mm512_reduce_max_ps(x);
#else
    __m128 four = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
    __m128 two = _mm_max_ps(four, _mm_movehl_ps(four, four));
    return two[0] > two[1] ? two[0] : two[1];
#endif
}

// Each lane of `a` and `b` holds two int16. Adds both of their products to that lane of `sum`.
INLINE Ints add_pair_products(Ints sum, Ints a, Ints b) {
#if LANES == 16 && defined(__AVX512VNNI__)
    // With the intrinsic, GCC copies every accumulator to another register and back.
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
    __asm__("vpaddd %1, %0, %0" : "+v"(sum) : "v"(X86(madd_epi16)((Bits)a, (Bits)b)));
#endif
    return sum;
}

// e^x as 2^n * e^r, with r small enough for seven terms of the series.
// Below e^-40 it is 0, because products that underflow are many times slower.
INLINE Floats exponential(Floats x) {
    const float ln2_high = 0.693359375f, ln2_low = (float)(M_LN2 - 0.693359375);
    Floats bounded = larger(all(-41), smaller(all(87), x));
    Ints n = (Ints)X86(cvtps_epi32)(bounded * (float)M_LOG2E);
    Floats whole = __builtin_convertvector(n, Floats);
    Floats r = multiply_add(whole, all(-ln2_low), multiply_add(whole, all(-ln2_high), bounded));
    const float terms[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
    Floats series = all(1.f / 5040);
    UNROLLED (i, 7) series = multiply_add(series, r, all(terms[i]));
    return where(x < -40, all(0), series * (Floats)((n + 127) << 23));
}
