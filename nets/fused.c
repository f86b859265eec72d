/* The forward and backward passes of narrow MLPs. fused.py compiles this file, and checks the shapes.
 *
 * A block of rows goes through all layers while it is in the cache. Threads take slices of the rows
 * as they become free. Each slice has its own sum of gradients, so the result does not depend on
 * which thread took it, or on how many there are.
 */

#include <omp.h>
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
    int64_t rows, depth, parameters;
    /* Forward, this is (threads, parameters), as room for the transposed weights. Backward, it is
     * (slices, parameters), and its first row gets each layer's weight and bias gradients. */
    float *scratch;               /* NULL if those gradients are not wanted */
    const float *output_gradient; /* (rows, the last layer's outputs), or NULL in a forward pass */
    float *input_gradient;        /* (rows, the first layer's inputs), or NULL if not wanted */
    Layer layers[MAX_LAYERS];
} Mlp;

/* Entry (i, j) of a matrix is at[i * down + j * across]. */
typedef struct {
    const float *at;
    int64_t down, across;
} Matrix;

static const float ZEROS[MAX_WIDTH], ONE = 1;

static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

static inline int64_t padded(int64_t size) { return (size + TILE - 1) / TILE * TILE; }

/* Computes one tile of `product`, of `height` rows from row `top`, with its sums in registers. */
static inline __attribute__((always_inline)) void
tile(int height, int64_t top, int64_t k, Matrix start, Matrix a, const Vector *panel, float *c,
     int64_t c_down) {
    Vector sums[6][2];
    for (int i = 0; i < height; i++)
        for (int j = 0; j < 2; j++)
            sums[i][j] = ((const Vector *)(start.at + (top + i) * start.down))[j];
    for (int64_t p = 0; p < k; p++)
        for (int i = 0; i < height; i++)
            for (int j = 0; j < 2; j++)
                sums[i][j] += a.at[(top + i) * a.down + p * a.across] * panel[2 * p + j];
    for (int i = 0; i < height; i++)
        for (int j = 0; j < 2; j++) ((Vector *)(c + (top + i) * c_down))[j] = sums[i][j];
}

/* Computes c = start + a b, where a is (m, k), b is (k, n), and c and start are (m, padded(n)). */
static __attribute__((noinline)) void
product(int64_t m, int64_t n, int64_t k, Matrix start, Matrix a, const float *b, float *c) {
    _Alignas(64) Vector panel[2 * MAX_WIDTH];
    for (int64_t left = 0; left < n; left += TILE, start.at += TILE, c += TILE) {
        if (left + TILE <= n)
            for (int64_t p = 0; p < k; p++)
                for (int j = 0; j < 2; j++) panel[2 * p + j] = ((const Vector *)(b + p * n + left))[j];
        else {
            memset(panel, 0, k * TILE * sizeof *b);
            for (int64_t p = 0; p < k; p++)
                memcpy(panel + 2 * p, b + p * n + left, (n - left) * sizeof *b);
        }
        int64_t top = 0;
        for (; top + 6 <= m; top += 6) tile(6, top, k, start, a, panel, c, padded(n));
        for (; top + 4 <= m; top += 4) tile(4, top, k, start, a, panel, c, padded(n));
        for (; top + 3 <= m; top += 3) tile(3, top, k, start, a, panel, c, padded(n));
        for (; top < m; top++) tile(1, top, k, start, a, panel, c, padded(n));
    }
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

static void transpose_weights(const Mlp *mlp, float *transposed) {
    for (const Layer *layer = mlp->layers; layer < mlp->layers + mlp->depth; layer++) {
        int64_t inputs = layer->inputs, outputs = layer->outputs;
        for (int64_t left = 0; left + TILE <= outputs; left += TILE)
            for (int64_t i = 0; i < inputs; i++)
                for (int64_t j = left; j < left + TILE; j++)
                    transposed[i * outputs + j] = layer->weight[j * inputs + i];
        transposed += inputs * outputs;
    }
}

static void forward_block(const Mlp *mlp, int64_t first, int64_t rows, const float *transposed) {
    for (const Layer *layer = mlp->layers; layer < mlp->layers + mlp->depth; layer++) {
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

/* Adds a layer's weight and bias gradients to `sums`, given the gradient `g` before its activation.
 * The weight's gradient is transposed if TILE does not divide its inputs. */
static void add_gradients(const Layer *layer, const float *x, const float *g, int64_t rows,
                          float *sums) {
    int64_t inputs = layer->inputs, outputs = layer->outputs;
    float *of_bias = sums + outputs * inputs;
    if (inputs % TILE == 0)
        product(outputs, inputs, rows, (Matrix){sums, inputs, 1}, (Matrix){g, 1, outputs}, x, sums);
    else
        product(inputs, outputs, rows, (Matrix){sums, outputs, 1}, (Matrix){x, 1, inputs}, g, sums);
    if (outputs % TILE == 0)
        product(1, outputs, rows, (Matrix){of_bias, 0, 1}, (Matrix){&ONE, 0, 0}, g, of_bias);
    else
        for (int64_t j = 0; j < outputs; j++) {
            float sum = 0;
            for (int64_t i = 0; i < rows; i++) sum += g[i * outputs + j];
            of_bias[j] += sum;
        }
}

static void backward_block(const Mlp *mlp, int64_t first, int64_t rows, float *sums) {
    _Alignas(64) float g[BLOCK_ROWS * MAX_WIDTH], of_x[BLOCK_ROWS * MAX_WIDTH];
    const float *of_y = mlp->output_gradient + first * mlp->layers[mlp->depth - 1].outputs;
    int64_t place = mlp->parameters;
    for (int64_t index = mlp->depth - 1; index >= 0; index--, of_y = of_x) {
        const Layer *layer = mlp->layers + index;
        int64_t inputs = layer->inputs, outputs = layer->outputs, count = rows * outputs;
        const float *y = layer->y + first * outputs;
        if (layer->activation == RELU)
            for (int64_t i = 0; i < count; i++) g[i] = of_y[i] * (y[i] > 0);
        else if (layer->activation == TANH)
            for (int64_t i = 0; i < count; i++) g[i] = of_y[i] * (1 - y[i] * y[i]);
        else
            memcpy(g, of_y, count * sizeof *g);
        place -= outputs * (inputs + 1);
        if (sums) add_gradients(layer, layer->x + first * inputs, g, rows, sums + place);
        if (index || mlp->input_gradient)
            product(rows, inputs, outputs, (Matrix){ZEROS, 0, 1}, (Matrix){g, outputs, 1},
                    layer->weight, of_x);
    }
    int64_t inputs = mlp->layers[0].inputs;
    for (int64_t i = 0; mlp->input_gradient && i < rows; i++)
        memcpy(mlp->input_gradient + (first + i) * inputs, of_x + i * padded(inputs),
               inputs * sizeof *of_x);
}

/* Runs a forward or a backward pass of each of `count` MLPs, whose rows are cut into `slices`. */
void run(const Mlp *mlps, int count, int slices, int threads) {
    const Mlp *transposed = NULL;
#pragma omp parallel for schedule(dynamic) num_threads(threads) firstprivate(transposed)
    for (int task = 0; task < count * slices; task++) {
        const Mlp *mlp = mlps + task / slices;
        int64_t slice = task % slices, size = mlp->parameters;
        float *own = NULL;
        if (!mlp->output_gradient) {
            own = mlp->scratch + omp_get_thread_num() * size;
            if (transposed != mlp) transpose_weights(transposed = mlp, own);
        } else if (mlp->scratch)
            memset(own = mlp->scratch + slice * size, 0, size * sizeof *own);
        int64_t end = mlp->rows * (slice + 1) / slices;
        for (int64_t first = mlp->rows * slice / slices; first < end; first += BLOCK_ROWS) {
            int64_t rows = least(BLOCK_ROWS, end - first);
            mlp->output_gradient ? backward_block(mlp, first, rows, own)
                                 : forward_block(mlp, first, rows, own);
        }
    }
    for (const Mlp *mlp = mlps; mlp < mlps + count; mlp++)
        for (int slice = 1; mlp->output_gradient && mlp->scratch && slice < slices; slice++)
            for (int64_t i = 0; i < mlp->parameters; i++)
                mlp->scratch[i] += mlp->scratch[slice * mlp->parameters + i];
}
