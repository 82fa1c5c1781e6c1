/* The ops that only move data. */
#include "kernels/cpu/cpu.h"

void lks_cpu_gather(lks_device *device, const lks_gather_args *args) {
    size_t width = args->width;
    for (int i = 0; i < args->count; i++) {
        lks_device_copy(device, args->output + i * width, args->input + args->rows[i] * width,
                        sizeof(lks_bf16) * width);
    }
}

void lks_cpu_scatter(lks_device *device, const lks_scatter_args *args) {
    (void)device;
    for (int i = 0; i < args->count; i++) {
        lks_patch patch = args->patches[i];
        if (args->element_bytes == 2) {
            ((uint16_t *)args->target)[patch.index] = (uint16_t)patch.value;
        } else {
            ((uint32_t *)args->target)[patch.index] = patch.value;
        }
    }
}

void lks_cpu_copy_pages(lks_device *device, const lks_copy_pages_args *args) {
    char *pages = args->pages;
    for (int i = 0; i < args->count; i++) {
        lks_copy_args copy = {
            .target = pages + args->copies[i].target * args->page_bytes,
            .source = pages + args->copies[i].source * args->page_bytes,
            .bytes = args->page_bytes,
            .rows = args->layers,
            .target_stride = args->layer_bytes,
            .source_stride = args->layer_bytes,
        };
        device->runtime->copy(device, &copy);
    }
}
