/* The forward and backward passes of a narrow MLP on a large batch. fused.py compiles this file.
 *
 * A block of rows goes through all layers while it is in the cache. Threads take slices of the batch
 * as they become free. Each slice has its own sum of gradients, so the result does not depend on
 * which thread took it, or on how many there are.
 */

#include <stdint.h>
#include <string.h>

enum { LANES = 8, TILE = 2 * LANES, BLOCK_ROWS = 96, MAX_WIDTH = 256, MAX_LAYERS = 8 };
enum { IDENTITY, RELU, TANH };

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Bits __attribute__((vector_size(4 * LANES)));

typedef struct {
    int64_t inputs, outputs, activation;
    const float *weight, *bias; /* (outputs, inputs) and (outputs) */
    const float *x;             /* (rows, inputs) */
    float *y;                   /* (rows, outputs), after the activation */
} Layer;

typedef struct {
    int64_t rows, slices, depth, parameters;
    const float *output_gradient; /* (rows, the last layer's outputs) */
    float *input_gradient;        /* (rows, the first layer's inputs), or NULL */
    /* Forward, this has room for the transposed weights. Backward, it is (slices, parameters), and
     * its first row gets the gradients: each layer's weight, then its bias. */
    float *scratch;
    Layer layers[MAX_LAYERS];
} Call;

/* Entry (i, j) of a matrix is at[i * down + j * across]. */
typedef struct {
    const float *at;
    int64_t down, across;
} Matrix;

static const float ZEROS[MAX_WIDTH];

/* Computes `height` rows of `product`, from row `top`, with all their sums in registers. */
static inline __attribute__((always_inline)) void
product_rows(int height, int64_t top, int64_t n, int64_t k, Matrix start, Matrix a, const float *b,
             float *c) {
    for (int64_t left = 0; left < n; left += TILE) {
        Vector sums[6][2];
        for (int i = 0; i < height; i++)
            for (int j = 0; j < 2; j++)
                sums[i][j] = ((const Vector *)(start.at + (top + i) * start.down + left))[j];
        for (int64_t p = 0; p < k; p++) {
            const Vector *row = (const Vector *)(b + p * n + left);
            for (int i = 0; i < height; i++)
                for (int j = 0; j < 2; j++)
                    sums[i][j] += a.at[(top + i) * a.down + p * a.across] * row[j];
        }
        for (int i = 0; i < height; i++)
            for (int j = 0; j < 2; j++) ((Vector *)(c + (top + i) * n + left))[j] = sums[i][j];
    }
}

/* Computes c = start + a b, where a is (m, k), b is (k, n), and TILE divides n. */
static __attribute__((noinline)) void
product(int64_t m, int64_t n, int64_t k, Matrix start, Matrix a, const float *b, float *c) {
    int64_t top = 0;
    for (; top + 6 <= m; top += 6) product_rows(6, top, n, k, start, a, b, c);
    for (; top + 4 <= m; top += 4) product_rows(4, top, n, k, start, a, b, c);
    for (; top + 3 <= m; top += 3) product_rows(3, top, n, k, start, a, b, c);
    for (; top < m; top++) product_rows(1, top, n, k, start, a, b, c);
}

/* Returns the dot product of two arrays whose length TILE divides. */
static inline float dot(const float *a, const float *b, int64_t length) {
    Vector sums = {0};
    for (int64_t i = 0; i < length; i += LANES)
        sums += *(const Vector *)(a + i) * *(const Vector *)(b + i);
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

/* Returns tanh(x) = 1 - 2 / (exp(2x) + 1) to within 3e-7, and NaN for NaN. */
static inline Vector quick_tanh(Vector x) {
    const float LN_2 = 0.69314718f, ROUNDER = 0x1.8p23f;
    Bits is_large = x * x > 100; /* tanh has reached 1 or -1, so such an x becomes 10 or -10 */
    Bits ten = (Bits)((Vector){0} + 10) | ((Bits)x & INT32_MIN);
    x = (Vector)((is_large & ten) | (~is_large & (Bits)x));
    /* exp(2x) = 2^n exp(r), with a whole n and a small r. Adding ROUNDER leaves n in the low bits. */
    Vector n = x * (2 / LN_2) + ROUNDER, r = x + x - (n - ROUNDER) * LN_2;
    Vector series = 1.f / 24 + r * (1.f / 120 + r * (1.f / 720));
    series = 1 + r * (1 + r * (0.5f + r * (1.f / 6 + r * series)));
    return 1 - 2 / ((Vector)(((Bits)n + 127) << 23) * series + 1);
}

static void transpose_weights(const Call *call) {
    float *next = call->scratch;
    for (const Layer *layer = call->layers; layer < call->layers + call->depth; layer++)
        for (int64_t i = 0; i < layer->inputs; i++)
            for (int64_t j = 0; j < layer->outputs; j++)
                *next++ = layer->weight[j * layer->inputs + i];
}

static void forward_block(const Call *call, int64_t first, int64_t rows) {
    const float *transposed = call->scratch;
    for (const Layer *layer = call->layers; layer < call->layers + call->depth; layer++) {
        int64_t inputs = layer->inputs, outputs = layer->outputs;
        const float *x = layer->x + first * inputs;
        float *y = layer->y + first * outputs;
        if (outputs % TILE == 0)
            product(rows, outputs, inputs, (Matrix){layer->bias, 0, 1}, (Matrix){x, inputs, 1},
                    transposed, y);
        else
            for (int64_t j = 0; j < outputs; j++)
                for (int64_t i = 0; i < rows; i++)
                    y[i * outputs + j] =
                        layer->bias[j] + dot(x + i * inputs, layer->weight + j * inputs, inputs);
        if (layer->activation == RELU)
            for (int64_t i = 0; i < rows * outputs; i++) y[i] = y[i] < 0 ? 0 : y[i];
        if (layer->activation == TANH)
            for (Vector *at = (Vector *)y; at < (Vector *)(y + rows * outputs); at++)
                *at = quick_tanh(*at);
        transposed += inputs * outputs;
    }
}

/* Adds a block's gradients to the sums that end at `sums`. A weight's gradient is transposed if TILE
 * does not divide its inputs. */
static void backward_block(const Call *call, int64_t first, int64_t rows, float *sums) {
    _Alignas(64) float buffers[2][BLOCK_ROWS * MAX_WIDTH], ones[BLOCK_ROWS];
    for (int i = 0; i < BLOCK_ROWS; i++) ones[i] = 1;
    const float *of_y = call->output_gradient + first * call->layers[call->depth - 1].outputs;
    for (int64_t index = call->depth - 1; index >= 0; index--) {
        const Layer *layer = call->layers + index;
        int64_t inputs = layer->inputs, outputs = layer->outputs, count = rows * outputs;
        const float *x = layer->x + first * inputs, *y = layer->y + first * outputs;
        float *g = buffers[0]; /* the gradient before the activation */
        if (layer->activation == RELU)
            for (int64_t i = 0; i < count; i++) g[i] = of_y[i] * (y[i] > 0);
        else if (layer->activation == TANH)
            for (int64_t i = 0; i < count; i++) g[i] = of_y[i] * (1 - y[i] * y[i]);
        else
            memcpy(g, of_y, count * sizeof *g);

        float *of_bias = sums - outputs, *of_weight = sums = of_bias - outputs * inputs;
        if (outputs % TILE == 0)
            product(1, outputs, rows, (Matrix){of_bias, 0, 1}, (Matrix){ones, 0, 1}, g, of_bias);
        else
            for (int64_t j = 0; j < outputs; j++) {
                float sum = 0;
                for (int64_t i = 0; i < rows; i++) sum += g[i * outputs + j];
                of_bias[j] += sum;
            }
        if (inputs % TILE == 0)
            product(outputs, inputs, rows, (Matrix){of_weight, inputs, 1}, (Matrix){g, 1, outputs},
                    x, of_weight);
        else
            product(inputs, outputs, rows, (Matrix){of_weight, outputs, 1}, (Matrix){x, 1, inputs},
                    g, of_weight);

        if (!index && !call->input_gradient) return;
        float *of_x = index ? buffers[1] : call->input_gradient + first * inputs;
        product(rows, inputs, outputs, (Matrix){ZEROS, 0, 1}, (Matrix){g, outputs, 1},
                layer->weight, of_x);
        of_y = of_x;
    }
}

/* Runs the backward pass if the call has a gradient, or else the forward pass. */
void run(const Call *call, int threads) {
    int64_t blocks = (call->rows + BLOCK_ROWS - 1) / BLOCK_ROWS, size = call->parameters;
    int is_backward = call->output_gradient != NULL;
    if (!is_backward) transpose_weights(call);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (int64_t slice = 0; slice < call->slices; slice++) {
        if (is_backward) memset(call->scratch + slice * size, 0, size * sizeof(float));
        int64_t end = blocks * (slice + 1) / call->slices;
        for (int64_t block = blocks * slice / call->slices; block < end; block++) {
            int64_t first = block * BLOCK_ROWS;
            int64_t rows = call->rows - first < BLOCK_ROWS ? call->rows - first : BLOCK_ROWS;
            if (is_backward)
                backward_block(call, first, rows, call->scratch + (slice + 1) * size);
            else
                forward_block(call, first, rows);
        }
    }
    for (int64_t slice = 1; is_backward && slice < call->slices; slice++)
        for (int64_t i = 0; i < size; i++) call->scratch[i] += call->scratch[slice * size + i];
}
