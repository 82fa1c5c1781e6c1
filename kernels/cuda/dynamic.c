#include "kernels/cuda/dynamic.h"

#include <dlfcn.h>
#include <string.h>

#include "base/array.h"
#include "base/memory.h"

bool lks_load_library(const char *name, const lks_symbol *symbols, size_t count, lks_error *error) {
    void *library = dlopen(name, RTLD_NOW);
    if (!library) {
        lks_error_set(error, "%s; add its folder to LD_LIBRARY_PATH", dlerror());
    }
    const char *toolkits[] = {getenv("CUDA_HOME"), "/usr/local/cuda"};
    for (size_t i = 0; !library && i < LKS_LENGTH(toolkits); i++) {
        if (toolkits[i]) {
            char *path = lks_format("%s/lib64/%s", toolkits[i], name);
            library = dlopen(path, RTLD_NOW);
            free(path);
        }
    }
    for (size_t i = 0; library && i < count; i++) {
        void *address = dlsym(library, symbols[i].name);
        if (!address) {
            return LKS_FAIL(error, "%s is too old: it lacks %s", name, symbols[i].name);
        }
        memcpy(symbols[i].pointer, &address, sizeof address);
    }
    return library != NULL;
}
