/* The part of the CUDA runtime that nvcc's own code calls to register kernels, and launching them.
 */
#include "tests/emulator/device_memory.hpp"
#include "tests/emulator/grid.hpp"
#include "tests/emulator/libraries/status.hpp"

using namespace emulator;

namespace {

/* Read when the first of its kernels is wanted. */
struct module {
    const char *fat_binary = nullptr;
    std::string source;
    std::optional<module_text> parsed;
    std::map<text, uint64_t> globals;

    void read() {
        constexpr size_t SIZE_OFFSET = 8;
        uint64_t bytes = 0;
        memcpy(&bytes, fat_binary + SIZE_OFFSET, sizeof bytes);
        size_t start = text(fat_binary, bytes).find(".version ");
        if (start == text::npos) {
            throw fault("the program holds no uncompressed PTX");
        }
        source = without_comments(fat_binary + start);
        for (const variable &declared : parsed.emplace(source).variables) {
            if (declared.space == "global" || declared.space == "const") {
                place(declared);
            }
        }
    }

    void place(const variable &declared) {
        uint64_t address = globals[declared.name] = allocate_on_device(declared.bytes);
        text values = declared.initialiser;
        size_t bytes = declared.type.bits / 8;
        for (text word :
             split(values.starts_with('{') ? values.substr(1, values.size() - 2) : values, ",")) {
            uint64_t value = parse_number(word);
            memcpy(reach(address, bytes), &value, bytes);
            address += bytes;
        }
    }
};

struct entry {
    module *owner;
    const char *name;
    std::optional<kernel> decoded;
};

/* Kernels are registered before main(), by the address of their stub on the host. */
std::map<const void *, entry> &entries() {
    static auto *const all = new std::map<const void *, entry>;
    return *all;
}

kernel &kernel_of(const void *stub) {
    entry &found = entries().at(stub);
    if (!found.owner->parsed) {
        found.owner->read();
    }
    if (!found.decoded) {
        found.decoded = decode_kernel(found.name, *found.owner->parsed, found.owner->globals);
    }
    return *found.decoded;
}

} // namespace

// NOLINTBEGIN(bugprone-reserved-identifier): the names are nvcc's
extern "C" {

void **__cudaRegisterFatBinary(void *wrapper) {
    auto *made = new module;
    made->fat_binary = static_cast<const char **>(wrapper)[1];
    return reinterpret_cast<void **>(made);
}

void __cudaRegisterFunction(void **handle, const char *stub, char *, const char *name) {
    entries()[stub] = {reinterpret_cast<module *>(handle), name, {}};
}

void __cudaRegisterVar() {
}

void __cudaRegisterFatBinaryEnd() {
}

void __cudaUnregisterFatBinary() {
}

char __cudaInitModule() {
    return 1;
}

/* Stubs refer to these three for <<<...>>>, which lockstep does not use. */
cudaError_t __cudaPopCallConfiguration() {
    return cudaErrorNotSupported;
}

cudaError_t __cudaGetKernel() {
    return cudaErrorNotSupported;
}

cudaError_t __cudaLaunchKernel() {
    return cudaErrorNotSupported;
}

} // extern "C"
// NOLINTEND(bugprone-reserved-identifier)

cudaError_t cudaFuncSetAttribute(const void *func, cudaFuncAttribute attr, int value) {
    return status_of([&] {
        if (attr == cudaFuncAttributeMaxDynamicSharedMemorySize) {
            kernel_of(func).most_dynamic_shared_bytes = value;
        }
    });
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *func, void **args) {
    return status_of([&] {
        const kernel &program = kernel_of(func);
        launch shape;
        shape.program = &program;
        shape.blocks = {config->gridDim.x, config->gridDim.y, config->gridDim.z};
        shape.threads = {config->blockDim.x, config->blockDim.y, config->blockDim.z};
        shape.dynamic_shared_bytes = config->dynamicSmemBytes;
        for (unsigned i = 0; i < config->numAttrs; i++) {
            const cudaLaunchAttribute &attribute = config->attrs[i];
            shape.overlaps |= attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization;
            if (attribute.id == cudaLaunchAttributeClusterDimension) {
                shape.cluster_blocks = attribute.val.clusterDim.x;
            }
        }
        shape.parameters.resize(program.parameter_bytes);
        for (auto [offset, bytes] : program.parameters) {
            memcpy(&shape.parameters[offset], *args++, bytes);
        }
        check_launch(shape);
        enqueue(std::move(shape));
    });
}
