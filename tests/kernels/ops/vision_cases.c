#include "tests/kernels/ops/harness.h"

static double stretched(const lks_bf16 *table, int side, int hidden, lks_patch_place place, int i) {
    double y = place.rows > 1 ? (double)place.row * (side - 1) / (place.rows - 1) : 0;
    double x = place.columns > 1 ? (double)place.column * (side - 1) / (place.columns - 1) : 0;
    double sum = 0;
    for (int entry = 0; entry < side * side; entry++) {
        int row = entry / side, column = entry % side;
        sum += fmax(1 - fabs(y - row), 0) * fmax(1 - fabs(x - column), 0) *
               lks_from_bf16(table[entry * hidden + i]);
    }
    return sum;
}

static const lks_patch_place PLACES[] = {{0, 0, 2, 2}, {1, 1, 2, 2},       {3, 9, 6, 14},
                                         {0, 4, 1, 5}, {255, 77, 256, 90}, {0}};

static void check_preparing(op_test *test, int area, int hidden) {
    size_t scope = begin_case(test, "prepare_patches area=%d hidden=%d", area, hidden);
    const int patches = LKS_LENGTH(PLACES), frames = 2, side = 5;
    int levels = (patches - 1) * LKS_CHANNELS * area;
    uint8_t *pixels = HOST(test, uint8_t, levels);
    for (int i = 0; i < levels; i++) {
        pixels[i] = (uint8_t)(i * 37 + i / 256);
    }
    lks_bf16 *table = random_bf16(test, (size_t)side * side * hidden, 0, 2);
    lks_prepare_patches_args args = {
        .pixels = INPUT(test, pixels, levels),
        .places = INPUT(test, PLACES, patches),
        .mean = {120, 127.5f, 100},
        .deviation = {60, 127.5f, 70},
        .values = device_output(test, sizeof(lks_bf16) * patches * LKS_CHANNELS * frames * area),
        .table = INPUT(test, table, side * side * hidden),
        .positions = device_output(test, sizeof(lks_bf16) * patches * hidden),
        .patches = patches,
        .frames = frames,
        .area = area,
        .table_side = side,
        .hidden = hidden,
    };
    test->device->ops->prepare_patches(test->device, &args);
    const lks_bf16 *values = download(test, args.values);
    const lks_bf16 *positions = download(test, args.positions);
    for (int i = 0; i < patches * LKS_CHANNELS * frames * area; i++) {
        int plane = i / (frames * area), pixel = plane * area + i % area;
        double mean = args.mean[plane % LKS_CHANNELS];
        double level = pixel < levels ? pixels[pixel] : mean;
        expect_bf16(test, "values", plane, i % area, values[i],
                    around((level - mean) / args.deviation[plane % LKS_CHANNELS], 1e-6));
    }
    for (int i = 0; i < patches * hidden; i++) {
        expect_bf16(test, "positions", i / hidden, i % hidden, positions[i],
                    around(stretched(table, side, hidden, PLACES[i / hidden], i % hidden), 1e-5));
    }
    end_case(test, scope);
}

static void check_normal_row(op_test *test, int row, int width, const lks_bf16 *x,
                             const lks_bf16 *affine, const lks_bf16 *output) {
    double mean = 0, variance = 0;
    for (int i = 0; i < width; i++) {
        mean += (double)lks_from_bf16(x[i]) / width;
    }
    for (int i = 0; i < width; i++) {
        variance += pow(lks_from_bf16(x[i]) - mean, 2) / width;
    }
    for (int i = 0; i < width; i++) {
        double normal = (lks_from_bf16(x[i]) - mean) / sqrt(variance + 0.01);
        double value = normal * lks_from_bf16(affine[i]) + lks_from_bf16(affine[width + i]);
        expect_bf16(test, "output", row, i, output[i], around(value, 1e-4));
    }
}

static void check_layer_norm(op_test *test, int rows, int width, bool adds) {
    size_t scope = begin_case(test, "layer_norm rows=%d width=%d adds=%d", rows, width, adds);
    size_t count = (size_t)rows * width;
    lks_bf16 *input = random_bf16(test, count, 0, 1);
    lks_bf16 *residual = random_bf16(test, count, 3, 1);
    lks_bf16 *affine = random_bf16(test, 2 * (size_t)width, 0.5f, 1);
    lks_layer_norm_args args = {.input = adds ? INPUT(test, input, count) : NULL,
                                .residual = STATE(test, residual, count),
                                .output = device_output(test, 2 * count),
                                .weight = INPUT(test, affine, width),
                                .bias = INPUT(test, affine + width, width),
                                .epsilon = 0.01f,
                                .rows = rows,
                                .width = width};
    test->device->ops->layer_norm(test->device, &args);
    for (size_t i = 0; adds && i < count; i++) {
        residual[i] = lks_to_bf16(lks_from_bf16(residual[i]) + lks_from_bf16(input[i]));
    }
    expect_contents(test, "residual", args.residual, residual, 2);
    const lks_bf16 *output = download(test, args.output);
    for (size_t first = 0; first < count; first += width) {
        check_normal_row(test, (int)(first / width), width, residual + first, affine,
                         output + first);
    }
    end_case(test, scope);
}

/* Sixteenths within 2.5 of zero, so that BF16 holds the sum of two. */
static lks_bf16 *random_sixteenths(op_test *test, size_t count) {
    lks_bf16 *values = random_bf16(test, count, 0, 2.5f);
    for (size_t i = 0; i < count; i++) {
        values[i] = lks_to_bf16(roundf(16 * lks_from_bf16(values[i])) / 16);
    }
    return values;
}

/* Each row of the weight picks one input, so the product is exact. */
static void check_gelu(op_test *test, int tokens, int width, bool exact) {
    size_t scope =
        begin_case(test, "linear_gelu tokens=%d width=%d exact=%d", tokens, width, exact);
    const int columns = 72;
    lks_bf16 *input = random_sixteenths(test, (size_t)tokens * columns);
    lks_bf16 *bias = random_sixteenths(test, width);
    lks_bf16 *weight = HOST(test, lks_bf16, (size_t)width * columns);
    for (int row = 0; row < width; row++) {
        weight[row * columns + 7 * row % columns] = lks_to_bf16(1);
    }
    lks_linear_gelu_args args = {.input = INPUT(test, input, tokens * columns),
                                 .weight = device_matrix(test, weight, width, columns),
                                 .bias = INPUT(test, bias, width),
                                 .output = device_output(test, sizeof(lks_bf16) * tokens * width),
                                 .exact = exact,
                                 .tokens = tokens};
    test->device->ops->linear_gelu(test->device, &args);
    const lks_bf16 *output = download(test, args.output);
    for (int i = 0; i < tokens * width; i++) {
        int token = i / width, row = i % width;
        double x =
            lks_from_bf16(input[token * columns + 7 * row % columns]) + lks_from_bf16(bias[row]);
        double curve = exact ? erf(x / sqrt(2)) : tanh(sqrt(2 / M_PI) * (x + 0.044715 * pow(x, 3)));
        expect_bf16(test, "output", token, row, output[i], around(x * (1 + curve) / 2, 1e-5));
    }
    end_case(test, scope);
}

static void check_rotation(op_test *test, lks_image_heads shape) {
    size_t scope = begin_case(test, "rotate_patches %d of %d", shape.heads, shape.head_dim);
    const int patches = LKS_LENGTH(PLACES), half = shape.head_dim / 2, quarter = half / 2;
    int row = 3 * shape.heads * shape.head_dim;
    lks_bf16 *input = random_bf16(test, (size_t)patches * row, 0, 2);
    lks_rotate_patches_args args = {.qkv = STATE(test, input, patches * row),
                                    .places = INPUT(test, PLACES, patches),
                                    .theta = 10000,
                                    .shape = shape,
                                    .patches = patches};
    test->device->ops->rotate_patches(test->device, &args);
    const lks_bf16 *output = download(test, args.qkv);
    for (int i = 0; i < patches * row; i++) {
        int pair = i % half, line = pair < quarter ? PLACES[i / row].row : PLACES[i / row].column;
        bool is_value = i % row >= row / 3 * 2;
        double angle = is_value ? 0 : line * pow(10000, -(double)(pair % quarter) / quarter);
        double other =
            i / half % 2 ? lks_from_bf16(input[i - half]) : -lks_from_bf16(input[i + half]);
        expect_bf16(
            test, "qkv", i / row, i % row, output[i],
            around(lks_from_bf16(input[i]) * cos(angle) + other * sin(angle), 1e-6 + 2e-6 * angle));
    }
    end_case(test, scope);
}

static void check_moves(op_test *test, int width, bool adds) {
    size_t scope = begin_case(test, "move_rows width=%d adds=%d", width, adds);
    const lks_row_move moves[] = {{2, 0}, {0, 4}, {2, 3}};
    lks_bf16 *source = random_bf16(test, 3 * (size_t)width, 0, 2);
    lks_bf16 *target = random_bf16(test, 5 * (size_t)width, 0, 2);
    lks_move_rows_args args = {.source = INPUT(test, source, 3 * width),
                               .target = STATE(test, target, 5 * width),
                               .moves = INPUT(test, moves, 3),
                               .adds = adds,
                               .count = 3,
                               .width = width};
    test->device->ops->move_rows(test->device, &args);
    for (int i = 0; i < 3 * width; i++) {
        lks_bf16 *changed = &target[moves[i / width].target * width + i % width];
        lks_bf16 moved = source[moves[i / width].source * width + i % width];
        *changed = adds ? lks_to_bf16(lks_from_bf16(moved) + lks_from_bf16(*changed)) : moved;
    }
    expect_contents(test, "target", args.target, target, 2);
    end_case(test, scope);
}

void vision_cases(op_test *test) {
    static const int widths[] = {8, 37, 144, 1152, 4608};
    for (size_t i = 0; i < LKS_LENGTH(widths); i++) {
        for (int variant = 0; takes_size(test, widths[i]) && variant < 2; variant++) {
            check_layer_norm(test, i == 0 && variant ? 0 : 6, widths[i], variant);
            check_gelu(test, 3, widths[i], variant);
            check_gelu(test, 150, widths[i], variant);
            check_moves(test, widths[i], variant);
        }
    }
    check_preparing(test, 16, 40);
    check_preparing(test, 256, 144);
    check_rotation(test, (lks_image_heads){16, 72});
    check_rotation(test, (lks_image_heads){1, 8});
    check_rotation(test, (lks_image_heads){3, 128});
}

/* `head` is the query's head in the image's first patch. */
static void check_query(op_test *test, lks_image_heads shape, const lks_bf16 *head, int patches,
                        size_t query, const lks_bf16 *output) {
    size_t width = (size_t)shape.heads * shape.head_dim;
    double total = 0, sums[LKS_CUDA_MAX_IMAGE_HEAD_DIM] = {0};
    double sizes[LKS_CUDA_MAX_IMAGE_HEAD_DIM] = {0};
    for (const lks_bf16 *key = head + width; patches-- > 0; key += 3 * width) {
        double score = 0;
        for (int i = 0; i < shape.head_dim; i++) {
            score += (double)lks_from_bf16(head[query * 3 * width + i]) * lks_from_bf16(key[i]);
        }
        double weight = exp(score / sqrt(shape.head_dim));
        total += weight;
        for (int i = 0; i < shape.head_dim; i++) {
            sums[i] += weight * lks_from_bf16(key[width + i]);
            sizes[i] += weight * fabsf(lks_from_bf16(key[width + i]));
        }
    }
    /* Tensor cores take the weights in BF16. */
    double slack = test->device->kind == LKS_DEVICE_CUDA ? 0x1p-8 : 0x1p-14;
    for (int i = 0; i < shape.head_dim; i++) {
        expect_bf16(test, "output", query, i, output[i],
                    around(sums[i] / total, slack * sizes[i] / total));
    }
}

/* Each image is a third of the one before it, and a few patches more. */
static void check_attention(op_test *test, lks_image_heads shape, int images, int longest) {
    size_t scope = begin_case(test, "image_attention %d of %d, images=%d longest=%d", shape.heads,
                              shape.head_dim, images, longest);
    int32_t *starts = HOST(test, int32_t, images + 1);
    for (int i = 0, patches = longest; i < images; i++, patches = patches / 3 + 1 + i % 4) {
        starts[i + 1] = starts[i] + patches;
    }
    size_t width = (size_t)shape.heads * shape.head_dim, rows = starts[images] + 3;
    lks_bf16 *qkv = random_bf16(test, 3 * rows * width, 0, 2.5f);
    bool on_cuda = test->device->kind == LKS_DEVICE_CUDA;
    lks_image_attention_args args = {
        .qkv = INPUT(test, qkv, 3 * rows * width),
        .output = device_output(test, 2 * rows * width),
        .starts = INPUT(test, starts, images + 1),
        .scratch = on_cuda ? device_output(test, LKS_IMAGE_ATTENTION_SCRATCH_BYTES) : NULL,
        .shape = shape,
        .images = images,
        .patches = starts[images],
        .longest = longest,
    };
    test->device->ops->expect_images(test->device, shape);
    test->device->ops->image_attention(test->device, &args);
    const lks_bf16 *output = download(test, args.output);
    for (int image = 0; image < images; image++) {
        int patches = starts[image + 1] - starts[image];
        for (int query = patches - 1; query >= 0; query -= 1 + patches / 40) {
            for (size_t column = 0; column < width; column += shape.head_dim) {
                check_query(test, shape, qkv + 3 * width * starts[image] + column, patches, query,
                            output + (starts[image] + query) * width + column);
            }
        }
    }
    for (size_t i = starts[images] * width; i < rows * width; i++) {
        expect(test, output[i] == 0xFFFF, "the padding was written");
    }
    end_case(test, scope);
}

void image_attention_cases(op_test *test) {
    check_attention(test, (lks_image_heads){2, 72}, 0, 0);
    check_attention(test, (lks_image_heads){2, 72}, 1, 64);
    check_attention(test, (lks_image_heads){2, 72}, 3, 292);
    check_attention(test, (lks_image_heads){1, 72}, 70, 36);
    check_attention(test, (lks_image_heads){3, 24}, 4, 129);
    if (test->large) {
        check_attention(test, (lks_image_heads){16, 72}, 300, 4100);
        check_attention(test, (lks_image_heads){5, 128}, 17, 1024);
    }
}
