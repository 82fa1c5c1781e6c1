/* In place of cuDNN: attention over ragged tensors, as the two products of a graph describe it.
 * $LOCKSTEP_EMULATED_CUDNN makes it `planless` or `wrong`. */
#include <cudnn.h>

#include <bit>
#include <cmath>
#include <map>
#include <string_view>

#include "tests/emulator/device_memory.hpp"
#include "tests/emulator/queue.hpp"

using namespace emulator;

namespace {

struct descriptor {
    cudnnBackendDescriptorType_t type;
    std::map<cudnnBackendAttributeName_t, std::vector<int64_t>> values; /* those of 8 bytes */

    const descriptor &link(cudnnBackendAttributeName_t name, size_t index = 0) const {
        return *std::bit_cast<const descriptor *>(values.at(name).at(index));
    }
};

bool is(std::string_view behaviour) {
    const char *chosen = getenv("LOCKSTEP_EMULATED_CUDNN");
    return chosen && behaviour == chosen;
}

template <typename T>
T *address_of(const descriptor &tensor, const descriptor &pack) {
    const auto &ids = pack.values.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
    auto found = std::ranges::find(ids, tensor.values.at(CUDNN_ATTR_TENSOR_UNIQUE_ID)[0]);
    return std::bit_cast<T *>(
        pack.values.at(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS).at(found - ids.begin()));
}

struct ragged {
    uint16_t *values;
    const int32_t *offsets;
    std::vector<int64_t> sides, strides;

    ragged(const descriptor &tensor, const descriptor &pack)
        : values(address_of<uint16_t>(tensor, pack)),
          offsets(address_of<int32_t>(tensor.link(CUDNN_ATTR_TENSOR_RAGGED_OFFSET_DESC), pack)),
          sides(tensor.values.at(CUDNN_ATTR_TENSOR_DIMENSIONS)),
          strides(tensor.values.at(CUDNN_ATTR_TENSOR_STRIDES)) {
    }

    /* One image's matrix for one head, of which `rows` by `columns` will be touched. */
    uint16_t *matrix(int image, int head, int rows, int columns) const {
        int32_t offset = reach<int32_t>(offsets, sides[0] + 1)[image];
        return reach<uint16_t>(values + offset + head * strides[1], at(rows - 1, columns - 1) + 1);
    }

    int64_t at(int row, int column) const {
        return row * strides[2] + column * strides[3];
    }
};

struct attention {
    ragged queries, keys, values, output;
    const int32_t *lengths;
    float scale;

    void run_head(int image, int head, int patches) const {
        int width = queries.sides[3];
        const uint16_t *q = queries.matrix(image, head, patches, width);
        const uint16_t *k = keys.matrix(image, head, width, patches);
        const uint16_t *v = values.matrix(image, head, patches, width);
        uint16_t *o = output.matrix(image, head, patches, width);
        for (int query = 0; query < patches; query++) {
            std::vector<double> sums(width);
            double total = 0;
            for (int key = 0; key < patches; key++) {
                float score = 0;
                for (int i = 0; i < width; i++) {
                    score += BF16.decode(q[queries.at(query, i)]) * BF16.decode(k[keys.at(i, key)]);
                }
                double weight = std::exp(double(scale * score));
                total += weight;
                for (int i = 0; i < width; i++) {
                    sums[i] += weight * BF16.decode(v[values.at(key, i)]);
                }
            }
            for (int i = 0; i < width; i++) {
                o[output.at(query, i)] = BF16.encode(float(sums[i] / total));
            }
        }
    }

    void operator()() const {
        for (int image = 0; image < queries.sides[0]; image++) {
            int64_t patches = reach<int32_t>(lengths, queries.sides[0])[image];
            for (int head = 0; patches > 0 && head < queries.sides[1]; head++) {
                run_head(image, head, std::min(patches, queries.sides[2]));
            }
        }
    }
};

} // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): cuDNN's are in its own style

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    static char only;
    *handle = reinterpret_cast<cudnnHandle_t>(&only);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t) {
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t, cudaStream_t) {
    return CUDNN_STATUS_SUCCESS;
}

const char *cudnnGetErrorString(cudnnStatus_t) {
    return "the emulator has no engine for this graph";
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *made) {
    *made = new descriptor{type, {}};
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t made) {
    delete static_cast<descriptor *>(made);
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t made,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
    if (type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR ||
        type == CUDNN_TYPE_BACKEND_DESCRIPTOR) {
        const auto *words = static_cast<const int64_t *>(values);
        static_cast<descriptor *>(made)->values[name].assign(words, words + count);
    }
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t made) {
    bool is_plan = static_cast<descriptor *>(made)->type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR;
    return is_plan && is("planless") ? CUDNN_STATUS_NOT_SUPPORTED : CUDNN_STATUS_SUCCESS;
}

/* There is one engine, which needs no workspace. */
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t made,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t, int64_t *count,
                                       void *values) {
    if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
        static_cast<descriptor **>(values)[0]->values = static_cast<descriptor *>(made)->values;
    } else {
        *static_cast<int64_t *>(values) = 0;
    }
    *count = 1;
    return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t variant) {
    const descriptor &pack = *static_cast<descriptor *>(variant);
    const descriptor &graph = static_cast<descriptor *>(plan)
                                  ->link(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)
                                  .link(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
    const auto operations = CUDNN_ATTR_OPERATIONGRAPH_OPS;
    const descriptor &first = graph.link(operations), &scaling = graph.link(operations, 1);
    const descriptor &last = graph.link(operations, graph.values.at(operations).size() - 1);
    float scale = *address_of<float>(scaling.link(CUDNN_ATTR_OPERATION_POINTWISE_BDESC), pack);
    enqueue(attention{
        {first.link(CUDNN_ATTR_OPERATION_MATMUL_ADESC), pack},
        {first.link(CUDNN_ATTR_OPERATION_MATMUL_BDESC), pack},
        {last.link(CUDNN_ATTR_OPERATION_MATMUL_BDESC), pack},
        {last.link(CUDNN_ATTR_OPERATION_MATMUL_CDESC), pack},
        address_of<int32_t>(first.link(CUDNN_ATTR_OPERATION_MATMUL_GEMM_M_OVERRIDE_DESC), pack),
        is("wrong") ? 1.1f * scale : scale});
    return CUDNN_STATUS_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
