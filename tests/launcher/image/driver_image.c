/* driver_image MODEL: for each URL on a line of standard input, prints the image's rows and columns
 * of tokens and its pixels in hexadecimal, or "error" and why. */
#include <stdio.h>
#include <stdlib.h>

#include "launcher/image/loader.h"
#include "launcher/model.h"

static void print_image(lks_image_loader *loader, const char *url, size_t length) {
    lks_error error;
    lks_image_order order = {.url = url, .length = length, .room = INT32_MAX};
    lks_image *image = lks_image_load(loader, &order, &error);
    if (!image) {
        printf("error %s\n", error.message);
        return;
    }
    printf("%d %d ", image->rows, image->columns);
    for (size_t i = 0; i < image->bytes; i++) {
        printf("%02x", image->pixels[i]);
    }
    printf("\n");
    lks_image_release(image);
}

int main(int argc, char **argv) {
    lks_error error = {"name a model"};
    lks_model model;
    lks_model_options options = {.model = argv[1], .weights = LKS_WEIGHTS_NONE};
    if (argc != 2 || !lks_model_open(&options, &model, &error)) {
        fprintf(stderr, "%s\n", error.message);
        return 2;
    }
    lks_image_loader *loader = lks_image_loader_create(&model.architecture.tower, NULL, &error);
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, stdin)) > 0;) {
        print_image(loader, line, length - 1);
    }
    free(line);
    lks_image_loader_destroy(loader);
    lks_model_close(&model);
    return 0;
}
