/* Tensor cores, and moving their fragments. Products are summed in FP32 in the order of their
 * columns, and a wgmma has ended by the time that it is issued. */
#include "tests/emulator/instructions/instructions.hpp"

namespace emulator {

/* Every product is 32 bytes deep, which is 8 words. */
static constexpr int MOST_DEPTH = 32;

using left_matrix = std::array<std::array<float, MOST_DEPTH>, 16>;
using right_matrix = std::array<std::array<float, 8>, MOST_DEPTH>;

static bool whole_warp(const warp &by) {
    if (by.live != ALL_LANES) {
        throw fault("it needs a whole warp, but some lanes have ended");
    }
    return by.gathered();
}

/* Calls put(k, value) for the values in word `index` of a row. */
template <typename Put>
static void unpack(uint32_t word, int index, const small_float *format, Put put) {
    if (format == &BF16) {
        put(2 * index, std::bit_cast<float>(word << 16));
        put(2 * index + 1, std::bit_cast<float>(word & 0xFFFF0000));
        return;
    }
    int bits = format->bits();
    for (int i = 0; i < 32 / bits; i++) {
        put(32 / bits * index + i, format->decode(word >> i * bits & ((1 << bits) - 1)));
    }
}

template <typename Word>
static left_matrix read_left(const instruction &now, Word word_at) {
    left_matrix a;
    for (int row = 0; row < 16; row++) {
        for (int index = 0; index < 8; index++) {
            unpack(word_at(row, index), index, now.source_type.format,
                   [&](int k, float value) { a[row][k] = value; });
        }
    }
    return a;
}

template <typename Word>
static right_matrix read_right(const instruction &now, Word word_at) {
    right_matrix b;
    for (int column = 0; column < 8; column++) {
        for (int index = 0; index < 8; index++) {
            unpack(word_at(column, index), index, now.source_type.format,
                   [&](int k, float value) { b[k][column] = value; });
        }
    }
    return b;
}

static left_matrix left_from_registers(const warp &by, const instruction &now, const operand *a) {
    return read_left(now, [&](int row, int index) {
        return by.row<uint32_t>(a[row / 8 + index / 4 * 2])[row % 8 * 4 + index % 4];
    });
}

/* `before` is null for sums that start at zero. */
static void multiply(const warp &by, const instruction &now, const left_matrix &a,
                     const right_matrix &b, const operand *before, const operand *after) {
    std::array<std::array<float, 8>, 16> sums{};
    for (int k = 0; k < 256 / now.source_type.bits; k++) {
        for (int row = 0; row < 16; row++) {
            for (int column = 0; column < 8; column++) {
                sums[row][column] = std::fma(a[row][k], b[k][column], sums[row][column]);
            }
        }
    }
    float results[4][WARP];
    for (int i = 0; i < 4; i++) {
        const float *old = before ? by.row<float>(before[i]) : nullptr;
        for (int lane = 0; lane < WARP; lane++) {
            float sum = sums[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
            results[i][lane] = old ? old[lane] + sum : sum;
        }
    }
    for (int i = 0; i < 4; i++) {
        std::copy_n(results[i], WARP, by.row<float>(after[i]));
    }
}

static bool warp_product(warp &by, const instruction &now, lane_mask) {
    if (!whole_warp(by)) {
        return false;
    }
    const operand *given = now.operands.data();
    right_matrix b = read_right(now, [&](int column, int index) {
        return by.row<uint32_t>(given[8 + index / 4])[column * 4 + index % 4];
    });
    multiply(by, now, left_from_registers(by, now, given + 4), b, given + 10, given);
    return true;
}

/* What lies so many bytes into a tile in shared memory, were it not swizzled. */
template <typename T>
static T described(const warp &by, uint64_t descriptor, uint32_t offset) {
    if (descriptor >> 62 != 1) {
        throw fault("the emulator knows only the 128-byte swizzle");
    }
    uint32_t address = (descriptor & 0x3FFF) * 16 + offset;
    T value = 0;
    memcpy(&value, locate_shared(by, address ^ (address >> 7 & 7) << 4, sizeof value),
           sizeof value);
    return value;
}

static uint32_t row_offset(uint64_t descriptor, int row) {
    return row / 8 * (descriptor >> 32 & 0x3FFF) * 16 + row % 8 * 128;
}

/* A word of a tile whose rows run along the product's depth. */
static uint32_t described_word(const warp &by, uint64_t descriptor, int row, int index) {
    return described<uint32_t>(by, descriptor, row_offset(descriptor, row) + index * 4);
}

/* The same of a transposed one, whose rows run across the depth, in panels of 64 values. */
static uint32_t transposed_word(const warp &by, uint64_t descriptor, int column, int index) {
    uint32_t start = column / 64 * (descriptor >> 16 & 0x3FFF) * 16 + column % 64 * 2;
    auto value = [&](int row) -> uint32_t {
        return described<uint16_t>(by, descriptor, start + row_offset(descriptor, row));
    };
    return value(2 * index) | value(2 * index + 1) << 16;
}

/* Each warp computes its own 16 rows. `count` is the sums of a lane, and the variant the operands
 * that the left matrix takes. */
template <bool TRANSPOSES_RIGHT>
static bool warpgroup_product(warp &by, const instruction &now, lane_mask) {
    if (!whole_warp(by)) {
        return false;
    }
    const operand *left = &now.operands[now.count];
    uint64_t right = by.get(left[now.variant], 0);
    bool adds = by.predicate(left[now.variant + 1]) & 1;
    left_matrix a =
        now.variant == 4
            ? left_from_registers(by, now, left)
            : read_left(now, [&](int row, int index) {
                  return described_word(by, by.get(*left, 0), (int)by.number % 4 * 16 + row, index);
              });
    for (int first = 0; first < now.count; first += 4) {
        right_matrix b = read_right(now, [&](int column, int index) {
            return (TRANSPOSES_RIGHT ? transposed_word : described_word)(by, right,
                                                                         2 * first + column, index);
        });
        multiply(by, now, a, b, adds ? &now.operands[first] : nullptr, &now.operands[first]);
    }
    return true;
}

using fragment = std::array<uint32_t, WARP>;

static fragment transposed(const fragment &rows) {
    auto values = std::bit_cast<std::array<uint16_t, 64>>(rows);
    for (int row = 0; row < 8; row++) {
        for (int column = 0; column < row; column++) {
            std::swap(values[8 * row + column], values[8 * column + row]);
        }
    }
    return std::bit_cast<fragment>(values);
}

/* The variant says whether they are transposed. */
static bool load_matrices(warp &by, const instruction &now, lane_mask) {
    if (!whole_warp(by)) {
        return false;
    }
    std::array<fragment, 4> matrices{};
    for (int lane = 0; lane < 8 * now.count; lane++) {
        memcpy(&matrices[lane / 8][(size_t)lane % 8 * 4],
               locate(by, lane, now.where, now.operands.back(), 16, false), 16);
    }
    for (int i = 0; i < now.count; i++) {
        *by.row<fragment>(now.operands[i]) = now.variant ? transposed(matrices[i]) : matrices[i];
    }
    return true;
}

static bool transpose(warp &by, const instruction &now, lane_mask) {
    if (!whole_warp(by)) {
        return false;
    }
    *by.row<fragment>(now.operands[0]) = transposed(*by.row<fragment>(now.operands[1]));
    return true;
}

static bool decode_warpgroup(request &wanted) {
    if (!wanted.op.has("mma_async")) {
        return true;
    }
    wanted.draft.source_type = wanted.op.type(1);
    wanted.draft.count = wanted.group_sizes[0];
    wanted.draft.variant = wanted.group_sizes[1];
    bool plain = wanted.op.has("f32") && wanted.words[4] == "1" && wanted.words[5] == "1" &&
                 (wanted.words.size() < 8 || wanted.words[6] == "0");
    bool transposes = wanted.words.size() > 6 && wanted.words.back() == "1";
    return plain && wanted.emit(transposes ? warpgroup_product<true> : warpgroup_product<false>);
}

bool decode_matrix(request &wanted) {
    const opcode &op = wanted.op;
    if (op.name() == "mma") {
        wanted.draft.source_type = op.type(1);
        return op.has("f32") && op.type(1).format && wanted.draft.operands.size() == 14 &&
               wanted.emit(warp_product);
    }
    if (op.name() == "ldmatrix") {
        wanted.draft.count = wanted.group_sizes[0];
        wanted.draft.variant = op.has("trans");
        wanted.draft.where = op.has("shared") ? space::shared : space::generic;
        return wanted.emit(load_matrices);
    }
    if (op.name() == "wgmma") {
        return decode_warpgroup(wanted);
    }
    return op.name() == "movmatrix" && wanted.emit(transpose);
}

} // namespace emulator
