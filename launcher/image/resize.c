/* Rows are resampled and rounded to 8 bits, and then columns are. */
#include <math.h>

#include "base/memory.h"
#include "base/numbers.h"
#include "launcher/image/picture.h"

enum {
    MOST_PRECISION = 22, /* 8 bits of level and 2 of overshoot share 32 with a weight's fraction */
};

/* How one axis is resampled. */
typedef struct {
    lks_range *sources; /* for each output */
    int16_t *weights;   /* [outputs, stride] */
    int stride;
    int precision; /* bits of fraction: as many as leave the largest weight within 16 bits */
} filter;

/* Keys' cubic, with a = -1/2. */
static double cubic(double distance) {
    double x = fabs(distance);
    if (x < 1) {
        return (1.5 * x - 2.5) * x * x + 1;
    }
    return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/* Fills one output's weights, which sum to 1, and returns its sources. When shrinking, the curve is
 * widened so that it takes in every input. */
static lks_range weigh(int output, int inputs, double scale, double *weights) {
    double spread = fmax(scale, 1);
    double centre = scale * (output + 0.5);
    int first = (int)fmax(centre - 2 * spread + 0.5, 0);
    int count = (int)fmin(centre + 2 * spread + 0.5, inputs) - first;
    double total = 0;
    for (int i = 0; i < count; i++) {
        weights[i] = cubic((first + i - centre + 0.5) * (1 / spread));
        total += weights[i];
    }
    for (int i = 0; i < count; i++) {
        weights[i] /= total;
    }
    return (lks_range){first, count};
}

static filter make_filter(int inputs, int outputs) {
    double scale = (double)inputs / outputs;
    filter made = {.stride = 2 * (int)ceil(2 * fmax(scale, 1)) + 1};
    size_t count = (size_t)outputs * made.stride;
    made.sources = LKS_NEW(lks_range, outputs);
    made.weights = LKS_NEW(int16_t, count);
    double *exact = LKS_NEW(double, count);
    for (int output = 0; output < outputs; output++) {
        double *weights = exact + (size_t)output * made.stride;
        if (inputs == outputs) {
            weights[0] = 1;
            made.sources[output] = (lks_range){output, 1};
        } else {
            made.sources[output] = weigh(output, inputs, scale, weights);
        }
    }
    double largest = 0;
    for (size_t i = 0; i < count; i++) {
        largest = fmax(largest, exact[i]);
    }
    while (made.precision < MOST_PRECISION &&
           lround(ldexp(largest, made.precision + 1)) <= INT16_MAX) {
        made.precision++;
    }
    for (size_t i = 0; i < count; i++) {
        made.weights[i] = (int16_t)lround(ldexp(exact[i], made.precision));
    }
    free(exact);
    return made;
}

static void free_filter(filter *made) {
    free(made->sources);
    free(made->weights);
}

static uint8_t to_level(int32_t sum, int precision) {
    int32_t level = (sum + (1 << (precision - 1))) >> precision;
    return (uint8_t)(level < 0 ? 0 : level > 255 ? 255 : level);
}

static void resample_row(const filter *across, const uint8_t *row, ptrdiff_t step, int width,
                         uint8_t *output) {
    const int16_t *weights = across->weights;
    for (int x = 0; x < width; x++, weights += across->stride, output += 3) {
        lks_range sources = across->sources[x];
        int32_t red = 0, green = 0, blue = 0;
        for (int i = 0; i < sources.count; i++) {
            const uint8_t *pixel = row + (sources.first + i) * step;
            red += weights[i] * pixel[0];
            green += weights[i] * pixel[1];
            blue += weights[i] * pixel[2];
        }
        output[0] = to_level(red, across->precision);
        output[1] = to_level(green, across->precision);
        output[2] = to_level(blue, across->precision);
    }
}

/* Makes output row `y` from whole rows of `levels` bytes. */
static void mix_rows(const filter *down, int y, const uint8_t *rows, size_t levels, int32_t *sums,
                     uint8_t *output) {
    lks_range sources = down->sources[y];
    for (int i = 0; i < sources.count; i++) {
        const uint8_t *row = rows + (sources.first + i) * levels;
        int16_t weight = down->weights[(size_t)y * down->stride + i];
#pragma omp simd
        for (size_t x = 0; x < levels; x++) {
            sums[x] += weight * row[x];
        }
    }
    int precision = down->precision;
#pragma omp simd
    for (size_t x = 0; x < levels; x++) {
        output[x] = to_level(sums[x], precision);
        sums[x] = 0;
    }
}

uint8_t *lks_picture_resize(const lks_picture *picture, int height, int width) {
    size_t levels = 3 * (size_t)width;
    filter across = make_filter(picture->width, width);
    uint8_t *rows = lks_reallocate(NULL, picture->height, levels);
    for (int y = 0; y < picture->height; y++) {
        resample_row(&across, picture->origin + y * picture->down, picture->across, width,
                     rows + y * levels);
    }
    free_filter(&across);
    if (height == picture->height) {
        return rows;
    }
    filter down = make_filter(picture->height, height);
    uint8_t *resized = lks_reallocate(NULL, height, levels);
    int32_t *sums = LKS_NEW(int32_t, levels);
    for (int y = 0; y < height; y++) {
        mix_rows(&down, y, rows, levels, sums, resized + y * levels);
    }
    free(sums);
    free_filter(&down);
    free(rows);
    return resized;
}
