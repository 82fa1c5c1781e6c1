/* The input is an image file. */
#include <stdlib.h>

#include "launcher/image/picture.h"
#include "tests/fuzz/fuzzing.h"

static bool is_small(void *self, int height, int width, lks_error *error) {
    (void)self;
    return (int64_t)height * width <= 1 << 18 || LKS_FAIL(error, "it would be slow");
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    lks_picture picture;
    lks_error error;
    if (lks_picture_decode((lks_span){data, size}, (lks_size_check){is_small, NULL}, &picture,
                           &error)) {
        free(lks_picture_resize(&picture, 32, 64));
        free(picture.memory);
    }
    return 0;
}
