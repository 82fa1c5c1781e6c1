/* The gated delta rule over long spans, in tiles of tokens on tensor cores.
 *
 * Within a tile, let g be the decay since its start, b the strengths and S the memory before it:
 *
 *   A = b_i g_i / g_j (k_i . k_j) for j < i        P = g_i / g_j (q_i . k_j) for j <= i
 *   T = (I + A)^-1 diag(b)
 *   U = T (V - g K S)        O = g Q S + P U        S' = g_last S + K^T (g_last / g U)
 *
 * `convolve` makes Q, K and V, and `solve` T and P, for all tiles at once. Only the last line
 * depends on earlier tiles, and `scan` follows it with the memory in registers. */
#include "kernels/cuda/delta.cuh"

constexpr int TILE = LKS_DELTA_TILE;
constexpr int SIDE = 16;             /* of an mma's first operand */
constexpr int LANES = HEAD / VECTOR; /* that cover a row */
constexpr int THREADS = 256;
constexpr int TOKENS_AT_ONCE = THREADS / LANES;
constexpr int PASSES = TILE / TOKENS_AT_ONCE;
static_assert(2 * TILE == HEAD, "a token's rows of T and P are copied like a head");
static_assert(THREADS / WARP * SIDE == HEAD, "in the scan, each warp has SIDE values");

/* Rows are padded so that ldmatrix finds them in different banks. */
typedef lks_bf16 shared_rows[TILE][HEAD + VECTOR];

/* Some tokens of a span. */
struct tile {
    int first, count;
    size_t row; /* of the first, in the step */

    __device__ tile(const lks_delta_span &span, int index)
        : first(index * TILE), count(min(TILE, span.tokens - first)), row(span.row + first) {
    }
};

static __device__ lks_delta_span span_of_tile(const lks_delta_span *spans, int count, int index) {
    int low = 0;
    for (int high = count - 1; low < high;) {
        int middle = (low + high + 1) / 2;
        if (spans[middle].first_tile <= index) {
            low = middle;
        } else {
            high = middle - 1;
        }
    }
    return spans[low];
}

/* ---- The convolution ---- */

static __device__ void normalise(floats &values, float squared_length) {
    float squares = 0;
#pragma unroll
    for (float value : values.at) {
        squares += value * value;
    }
    squares = reduce_lanes(squares, plus(), 1, LANES);
    float scale = rsqrtf((squares + LKS_DELTA_LENGTH_EPSILON) / squared_length);
#pragma unroll
    for (float &value : values.at) {
        value *= scale;
    }
}

/* The grid is (tiles, the heads of queries, of keys and of values). */
static __global__ void __launch_bounds__(THREADS)
    convolve(lks_delta_args args, const lks_delta_span *spans, int span_count) {
    admit_successor();
    __shared__ alignas(16) lks_bf16 taps[LKS_CUDA_MAX_DELTA_TAPS][HEAD];
    const lks_delta_shape &shape = args.shape;
    const lks_delta_span span = span_of_tile(spans, span_count, blockIdx.x);
    const tile tokens(span, blockIdx.x - span.first_tile);
    const int part = min((int)blockIdx.y / shape.key_heads, 2);
    const int own = blockIdx.y - part * shape.key_heads;
    const int head = part == 2 ? own : own * (shape.value_heads / shape.key_heads);
    const int width = part == 2 ? shape.value_dim : shape.key_dim;
    const int first_channel = lks_delta_channel(&shape, head, part * shape.key_dim);
    for (int i = threadIdx.x; i < width * shape.taps; i += THREADS) {
        taps[i % shape.taps][i / shape.taps] =
            args.weights.convolution[first_channel * shape.taps + i];
    }
    __syncthreads();
    await_predecessor();

    const int column = threadIdx.x % LANES * VECTOR;
    const span_channel channel(args, span, head,
                               part * shape.key_dim + min(column, width - VECTOR));
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        int token = threadIdx.x / LANES * PASSES + pass;
        bool inside = token < tokens.count && column < width;
        floats sums = {};
        for (int tap = 0; inside && tap < shape.taps; tap++) {
            floats inputs =
                unpack(channel.at<uint4>(tokens.first + token + tap - (shape.taps - 1)));
            floats weights = unpack(load_vector(&taps[tap][column]));
#pragma unroll
            for (int i = 0; i < VECTOR; i++) {
                sums.at[i] += inputs.at[i] * weights.at[i];
            }
        }
#pragma unroll
        for (float &sum : sums.at) {
            sum = round_to_bf16(times_sigmoid(sum, sum));
        }
        if (part < 2) {
            normalise(sums, part == 0 ? 1.0f / shape.key_dim : 1);
        }
        if (inside) {
            size_t row = (tokens.row + token) * lks_delta_channels(&shape);
            store_vector(args.scratch.convolved + row + first_channel + column, pack(sums));
        }
    }
}

/* ---- Tiles in shared memory ---- */

/* Starts copying `width` columns of a tile's rows, which begin at `first`, and zeros for the rest.
 */
static __device__ void fetch(shared_rows &target, const lks_bf16 *first, size_t stride, int count,
                             int width) {
    for (int i = threadIdx.x; i < TILE * LANES; i += blockDim.x) {
        int row = i / LANES;
        int column = i % LANES * VECTOR;
        bool inside = row < count && column < width;
        copy_async(shared_address(&target[row][column]),
                   inside ? first + row * stride + column : first, inside);
    }
}

/* Part 0 is the queries, 1 the keys and 2 the values. */
static __device__ void fetch_convolved(shared_rows &target, const lks_delta_args &args,
                                       const tile &tokens, int head, int part) {
    size_t stride = lks_delta_channels(&args.shape);
    int channel = lks_delta_channel(&args.shape, head, part * args.shape.key_dim);
    fetch(target, args.scratch.convolved + tokens.row * stride + channel, stride, tokens.count,
          part == 2 ? args.shape.value_dim : args.shape.key_dim);
}

/* For ldmatrix: a square's four quarters in the order down then across, or across then down. */

static __device__ uint32_t down_first(const shared_rows &rows, int row, int column) {
    int lane = threadIdx.x % WARP;
    return shared_address(&rows[row + lane % SIDE][column + lane / SIDE * VECTOR]);
}

static __device__ uint32_t across_first(const shared_rows &rows, int row, int column) {
    int lane = threadIdx.x % WARP;
    return shared_address(&rows[row + lane % 8 + lane / SIDE * 8][column + lane / 8 % 2 * VECTOR]);
}

/* A warp's SIDE rows of a matrix, as mma sums them. */
template <int COLUMNS>
struct strip {
    float at[COLUMNS / 8][4];

    static __device__ int row(int i) {
        return threadIdx.x % WARP / 4 + i / 2 * 8;
    }

    static __device__ int column(int n, int i) {
        return 8 * n + threadIdx.x % 4 * 2 + i % 2;
    }

    /* Its square `s`, as a first operand. */
    __device__ uint4 square(int s) const {
        return {pack_pair(at[2 * s][0], at[2 * s][1]), pack_pair(at[2 * s][2], at[2 * s][3]),
                pack_pair(at[2 * s + 1][0], at[2 * s + 1][1]),
                pack_pair(at[2 * s + 1][2], at[2 * s + 1][3])};
    }

    __device__ void add_product(int s, uint4 a, uint4 b) {
        mma(at[2 * s], a, b.x, b.y);
        mma(at[2 * s + 1], a, b.z, b.w);
    }

    /* Adds a times the transpose of SIDE of the rows' columns, to its squares from `first` on. */
    __device__ void add_transposed(uint4 a, const shared_rows &rows, int column, int first = 0) {
#pragma unroll
        for (int s = first; s < COLUMNS / SIDE; s++) {
            add_product(s, a, load_matrices(across_first(rows, SIDE * s, column)));
        }
    }

    /* Calls visit(value, row, column) for each that the lane holds. */
    template <typename Visit>
    __device__ void for_each(Visit visit) {
#pragma unroll
        for (int n = 0; n < COLUMNS / 8; n++) {
#pragma unroll
            for (int i = 0; i < 4; i++) {
                visit(at[n][i], row(i), column(n, i));
            }
        }
    }
};

/* ---- The two triangles ---- */

constexpr int SOLVERS = TILE / SIDE * WARP;

struct solver_memory {
    shared_rows keys;
    union {
        shared_rows queries;
        float lower[TILE][TILE + 4]; /* A, once the queries have been used */
    };
    float steps[TILE], decays[TILE], strengths[TILE]; /* the first two as logarithms to base 2 */
};

static __device__ void find_gates(const lks_delta_args &args, const tile &tokens, int head,
                                  solver_memory &shared) {
    int token = threadIdx.x;
    bool inside = token < tokens.count;
    if (token < TILE) {
        shared.steps[token] =
            inside ? LOG2_E * lks_delta_log_decay(&args, tokens.row + token, head) : 0;
        shared.strengths[token] = inside ? lks_delta_strength(&args, tokens.row + token, head) : 0;
    }
    __syncthreads();
    if (token < TILE) {
        float sum = 0;
        for (int earlier = 0; earlier <= token; earlier++) {
            sum += shared.steps[earlier];
        }
        shared.decays[token] = sum;
        if (inside) {
            args.scratch.decays[(tokens.row + token) * args.shape.value_heads + head] = sum;
        }
    }
}

/* A thread finds one column of T by substitution. */
static __device__ void invert(const solver_memory &shared, lks_bf16 *solved, size_t stride,
                              int count) {
    const int column = threadIdx.x;
    float inverse[TILE];
#pragma unroll
    for (int row = 0; row < TILE; row++) {
        float value = row == column ? shared.strengths[column] : 0;
#pragma unroll
        for (int earlier = 0; earlier < row; earlier++) {
            value -= shared.lower[row][earlier] * inverse[earlier];
        }
        inverse[row] = value;
        if (row < count) {
            solved[row * stride + column] = (lks_bf16)pack_pair(value, 0);
        }
    }
}

/* The grid is (tiles, value heads). */
static __global__ void __launch_bounds__(SOLVERS)
    solve(lks_delta_args args, const lks_delta_span *spans, int span_count) {
    admit_successor();
    __shared__ alignas(16) solver_memory shared;
    const lks_delta_span span = span_of_tile(spans, span_count, blockIdx.x);
    const tile tokens(span, blockIdx.x - span.first_tile);
    const int head = blockIdx.y;
    await_predecessor();
    fetch_convolved(shared.queries, args, tokens, head, 0);
    fetch_convolved(shared.keys, args, tokens, head, 1);
    commit_copies();
    find_gates(args, tokens, head, shared);
    await_copies<0>();
    __syncthreads();

    const int first = threadIdx.x / WARP * SIDE;
    strip<TILE> by_query = {};
    strip<TILE> by_key = {};
    for (int column = 0; column < args.shape.key_dim; column += SIDE) {
        by_query.add_transposed(load_matrices(down_first(shared.queries, first, column)),
                                shared.keys, column);
        by_key.add_transposed(load_matrices(down_first(shared.keys, first, column)), shared.keys,
                              column);
    }
    __syncthreads(); /* A takes the queries' place */

    const size_t stride = (size_t)args.shape.value_heads * 2 * TILE;
    lks_bf16 *solved = args.scratch.solved + tokens.row * stride + head * 2 * TILE;
    auto decay = [&](int i, int j) {
        return j <= i ? fast_exp2(shared.decays[i] - shared.decays[j]) : 0;
    };
    by_key.for_each([&](float value, int row, int j) {
        shared.lower[first + row][j] =
            value * shared.strengths[first + row] * decay(first + row, j);
    });
    by_query.for_each([&](float value, int row, int j) {
        if (first + row < tokens.count) {
            solved[(first + row) * stride + TILE + j] =
                (lks_bf16)pack_pair(value * decay(first + row, j), 0);
        }
    });
    __syncthreads();
    if (threadIdx.x < TILE) {
        invert(shared, solved, stride, tokens.count);
    }
}

/* ---- The scan. All is transposed, so that a warp's values depend on no other warp's. ---- */

struct scan_stage {
    shared_rows queries, keys, triangles;
    shared_rows values; /* and then o */
    float decays[TILE]; /* past the tile's end, that of its last token */
};

static __device__ void fetch_stage(scan_stage &stage, const lks_delta_args &args,
                                   const tile &tokens, int head) {
    const size_t heads = args.shape.value_heads;
    fetch_convolved(stage.queries, args, tokens, head, 0);
    fetch_convolved(stage.keys, args, tokens, head, 1);
    fetch_convolved(stage.values, args, tokens, head, 2);
    fetch(stage.triangles, args.scratch.solved + (tokens.row * heads + head) * 2 * TILE,
          heads * 2 * TILE, tokens.count, 2 * TILE);
    if (threadIdx.x < TILE) {
        size_t row = tokens.row + min((int)threadIdx.x, tokens.count - 1);
        copy_words_async(shared_address(&stage.decays[threadIdx.x]),
                         args.scratch.decays + row * heads + head);
    }
    commit_copies();
}

/* Returns U, and leaves g Q S in `read`. */
static __device__ strip<TILE> correct(const strip<HEAD> &memory, const scan_stage &stage, int first,
                                      strip<TILE> &read) {
    strip<TILE> error = {};
#pragma unroll
    for (int s = 0; s < HEAD / SIDE; s++) {
        uint4 square = memory.square(s);
        error.add_transposed(square, stage.keys, SIDE * s);
        read.add_transposed(square, stage.queries, SIDE * s);
    }
    read.for_each([&](float &value, int, int token) { value *= fast_exp2(stage.decays[token]); });
    error.for_each([&](float &value, int row, int token) {
        value = lks_from_bf16(stage.values[token][first + row]) -
                value * fast_exp2(stage.decays[token]);
    });
    strip<TILE> update = {};
#pragma unroll
    for (int s = 0; s < TILE / SIDE; s++) {
        update.add_transposed(error.square(s), stage.triangles, SIDE * s, s);
    }
    return update;
}

/* Takes the warp's values, from `first` on, past a tile, and leaves o in their place. */
static __device__ void advance(strip<HEAD> &memory, scan_stage &stage, int first) {
    strip<TILE> read = {};
    strip<TILE> update = correct(memory, stage, first, read);
#pragma unroll
    for (int s = 0; s < TILE / SIDE; s++) {
        read.add_transposed(update.square(s), stage.triangles, TILE + SIDE * s, s);
    }
    read.for_each([&](float value, int row, int token) {
        stage.values[token][first + row] = (lks_bf16)pack_pair(value, 0);
    });

    const float last = stage.decays[TILE - 1];
    const float decay = fast_exp2(last);
    memory.for_each([&](float &value, int, int) { value *= decay; });
    update.for_each(
        [&](float &value, int, int token) { value *= fast_exp2(last - stage.decays[token]); });
#pragma unroll
    for (int s = 0; s < TILE / SIDE; s++) {
        uint4 square = update.square(s);
#pragma unroll
        for (int n = 0; n < HEAD / SIDE; n++) {
            memory.add_product(
                n, square, load_matrices_transposed(down_first(stage.keys, SIDE * s, SIDE * n)));
        }
    }
}

static __device__ void write_outputs(const lks_delta_args &args, const scan_stage &stage,
                                     const tile &tokens, int head) {
    const int column = threadIdx.x % LANES * VECTOR;
    const bool has_column = column < args.shape.value_dim;
    const floats norm = unpack(stream_vector(args.weights.norm + column, has_column));
    uint4 z[PASSES];
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        int token = pass * TOKENS_AT_ONCE + threadIdx.x / LANES;
        z[pass] = stream_vector(z_of(args, tokens.row + token, head) + column,
                                has_column && token < tokens.count);
    }
    __syncthreads(); /* every warp's part of o is there */
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
        int token = pass * TOKENS_AT_ONCE + threadIdx.x / LANES;
        floats read = unpack(load_vector(&stage.values[token][column]));
        floats gate = unpack(z[pass]);
        float squares = 0;
#pragma unroll
        for (float value : read.at) {
            squares += value * value;
        }
        float factor =
            rsqrtf(reduce_lanes(squares, plus(), 1, LANES) / args.shape.value_dim + args.epsilon);
#pragma unroll
        for (int i = 0; i < VECTOR; i++) {
            read.at[i] *= factor * norm.at[i] * times_sigmoid(gate.at[i], gate.at[i]);
        }
        if (has_column && token < tokens.count) {
            store_vector(output_of(args, tokens.row + token, head) + column, pack(read));
        }
    }
}

/* Leaves the span's last inputs in its target. A thread moves its own channels, so the target may
 * be the source. */
static __device__ void keep_inputs(const lks_delta_args &args, const lks_delta_span &span,
                                   int head) {
    int channels = lks_delta_head_channels(&args.shape);
    int kept = args.shape.taps - 1;
    lks_bf16 *target = kept_inputs(args, span.target, head);
    for (int index = threadIdx.x; index < channels; index += blockDim.x) {
        span_channel channel(args, span, head, index);
        lks_bf16 inputs[LKS_CUDA_MAX_DELTA_TAPS - 1];
#pragma unroll
        for (int i = 0; i < LKS_CUDA_MAX_DELTA_TAPS - 1; i++) {
            inputs[i] = i < kept ? channel.at<lks_bf16>(span.tokens - kept + i) : 0;
        }
#pragma unroll
        for (int i = 0; i < LKS_CUDA_MAX_DELTA_TAPS - 1; i++) {
            if (i < kept) {
                target[i * channels + index] = inputs[i];
            }
        }
    }
}

/* The grid is (spans, value heads). With two stages, a tile arrives while the last is computed. */
static __global__ void __launch_bounds__(THREADS)
    scan(lks_delta_args args, const lks_delta_span *spans, int stage_count) {
    admit_successor();
    extern __shared__ uint4 dynamic_memory[];
    scan_stage *stages = reinterpret_cast<scan_stage *>(dynamic_memory);
    const lks_delta_span span = spans[blockIdx.x];
    const int head = blockIdx.y;
    const int first = threadIdx.x / WARP * SIDE;
    const int tiles = (span.tokens + TILE - 1) / TILE;
    auto is_inside = [&](int row, int key) {
        return first + row < args.shape.value_dim && key < args.shape.key_dim;
    };
    await_predecessor();

    strip<HEAD> memory;
    const float *source = memory_of(args, span.source, head);
    memory.for_each([&](float &value, int row, int key) {
        value =
            source && is_inside(row, key) ? source[key * args.shape.value_dim + first + row] : 0;
    });
    for (int index = 0; index < tiles; index++) {
        scan_stage &stage = stages[index % stage_count];
        if (index == 0 || stage_count == 1) {
            __syncthreads(); /* the last tile's outputs have been read */
            fetch_stage(stage, args, tile(span, index), head);
        }
        await_copies<0>();
        __syncthreads();
        if (stage_count > 1 && index + 1 < tiles) {
            fetch_stage(stages[(index + 1) % 2], args, tile(span, index + 1), head);
        }
        advance(memory, stage, first);
        write_outputs(args, stage, tile(span, index), head);
    }
    float *target = memory_of(args, span.target, head);
    memory.for_each([&](float value, int row, int key) {
        if (is_inside(row, key)) {
            target[key * args.shape.value_dim + first + row] = value;
        }
    });
    keep_inputs(args, span, head);
}

void lks_cuda_delta_tiles(lks_device *device, const lks_delta_args *args,
                          const lks_delta_wave &wave) {
    const lks_delta_shape &shape = args->shape;
    const lks_delta_span *spans = wave.spans + wave.short_count;
    dim3 parts(wave.tiles, 2 * shape.key_heads + shape.value_heads);
    launch(device, "delta_convolve", convolve, {parts, THREADS}, *args, spans, wave.long_count);
    launch(device, "delta_solve", solve, {dim3(wave.tiles, shape.value_heads), SOLVERS}, *args,
           spans, wave.long_count);
    int stages = (int)lks_min(2, lks_cuda(device)->shared_bytes / (int)sizeof(scan_stage));
    launch(device, "delta_scan", scan,
           {dim3(wave.long_count, shape.value_heads), THREADS, stages * sizeof(scan_stage)}, *args,
           spans, stages);
}
