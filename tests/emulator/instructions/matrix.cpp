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

/* A word of a tile in shared memory, whose rows run along the product's depth. */
static uint32_t described_word(const warp &by, uint64_t descriptor, int row, int index) {
    if (descriptor >> 62 != 1) {
        throw fault("the emulator knows only the 128-byte swizzle");
    }
    uint32_t address = (descriptor & 0x3FFF) * 16 + row / 8 * (descriptor >> 32 & 0x3FFF) * 16 +
                       row % 8 * 128 + index * 4;
    uint32_t word = 0;
    memcpy(&word, locate_shared(by, address ^ (address >> 7 & 7) << 4, sizeof word), sizeof word);
    return word;
}

/* Each warp computes its own 16 rows. `count` is the sums of a lane, and the variant the operands
 * that the left matrix takes. */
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
            return described_word(by, right, 2 * first + column, index);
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
                 std::all_of(wanted.words.begin() + 6, wanted.words.end(),
                             [](text transposes) { return transposes == "0"; });
    return plain && wanted.emit(warpgroup_product);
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
