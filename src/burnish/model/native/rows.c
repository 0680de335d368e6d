// What is done to each token by itself: norms, rotations and gates, with their gradients.
#include "kernels.h"

#define EACH_VECTOR(i, width) for (Size i = 0, left = width; left > 0; i += LANES, left -= LANES)

INLINE float inverse_rms(const float *x, Size width, float epsilon) {
    Floats squares = all(0);
    EACH_VECTOR (i, width)
        squares = multiply_add(load_some(x + i, left), load_some(x + i, left), squares);
    return 1 / sqrtf(total(squares) / width + epsilon);
}

void norm(float *out, const float *xs, const float *weights, Size weight_rows, Size rows,
          Size width, float epsilon) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) {
        const float *x = xs + row * width, *weight = weights + row % weight_rows * width;
        float inverse = inverse_rms(x, width, epsilon);
        EACH_VECTOR (i, width)
            store_some(out + row * width + i,
                       load_some(x + i, left) * inverse * load_some(weight + i, left), left);
    }
}

void norm_back(float *out, const float *grads, const float *addend, const float *xs,
               const float *weights, Size weight_rows, Size rows, Size width, float epsilon) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) {
        const float *x = xs + row * width, *grad = grads + row * width;
        const float *weight = weights + row % weight_rows * width;
        float inverse = inverse_rms(x, width, epsilon);
        Floats products = all(0);
        EACH_VECTOR (i, width)
            products +=
                load_some(grad + i, left) * load_some(weight + i, left) * load_some(x + i, left);
        float along = total(products) / width * inverse * inverse;
        EACH_VECTOR (i, width) {
            Floats own = load_some(grad + i, left) * load_some(weight + i, left);
            Floats rest = addend ? load_some(addend + row * width + i, left) : all(0);
            store_some(out + row * width + i,
                       (own - load_some(x + i, left) * along) * inverse + rest, left);
        }
    }
}

void rotate(float *x, Size stride, const float *cos, const float *sin, Size rows, Size heads,
            Size half, float direction) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++)
        for (Size head = 0; head < heads; head++) {
            float *first = x + row * stride + head * 2 * half, *second = first + half;
            EACH_VECTOR (i, half) {
                Floats c = load_some(cos + row * half + i, left);
                Floats s = load_some(sin + row * half + i, left) * direction;
                Floats a = load_some(first + i, left), b = load_some(second + i, left);
                store_some(first + i, a * c - b * s, left);
                store_some(second + i, b * c + a * s, left);
            }
        }
}

INLINE Floats sigmoid(Floats x) { return 1 / (1 + exponential(-x)); }

void gate(float *out, const float *gate_up, Size rows, Size width) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) {
        const float *gates = gate_up + 2 * row * width, *ups = gates + width;
        EACH_VECTOR (i, width) {
            Floats gate = load_some(gates + i, left);
            store_some(out + row * width + i, gate * sigmoid(gate) * load_some(ups + i, left),
                       left);
        }
    }
}

// In place: `gate_up` becomes its gradient, and `grad` becomes what `gate` gave.
void gate_back(float *grad, float *gate_up, Size rows, Size width) {
#pragma omp parallel for
    for (Size row = 0; row < rows; row++) {
        float *gates = gate_up + 2 * row * width, *ups = gates + width, *grads = grad + row * width;
        EACH_VECTOR (i, width) {
            Floats gate = load_some(gates + i, left), up = load_some(ups + i, left);
            Floats open = sigmoid(gate), silu = gate * open, above = load_some(grads + i, left);
            store_some(gates + i, above * up * (open + silu * (1 - open)), left);
            store_some(ups + i, above * silu, left);
            store_some(grads + i, silu * up, left);
        }
    }
}
