#include "launcher/conversion.h"

#include <stdlib.h>
#include <xxhash.h>

bool lks_conversion_begin(lks_model *model, bool dummy, lks_conversion *conversion,
                          lks_error *error) {
    *conversion = (lks_conversion){.model = model};
    lks_architecture_tensors(&model->architecture, &conversion->specs);
    if (dummy || (model->file && model->quantises)) {
        return true;
    }
    if (!model->folder) {
        return LKS_FAIL(error,
                        "%s is not a checkpoint folder; give one, or --load-format dummy for "
                        "random weights",
                        model->name);
    }
    conversion->checkpoint = lks_checkpoint_open(model->folder, error);
    return conversion->checkpoint != NULL;
}

void lks_conversion_end(lks_conversion *conversion) {
    lks_checkpoint_close(conversion->checkpoint);
    free(conversion->specs.items);
    *conversion = (lks_conversion){0};
}

uint64_t lks_conversion_state(const lks_conversion *conversion) {
    const lks_model *model = conversion->model;
    uint64_t facts[] = {LKS_MODEL_FORMAT_VERSION, lks_assets_digest(&model->assets),
                        model->quantises,
                        conversion->checkpoint ? lks_checkpoint_stamp(conversion->checkpoint)
                                               : lks_model_file_digest(model->file)};
    uint64_t state = XXH3_64bits(facts, sizeof facts);
    for (size_t i = 0; i < conversion->specs.count; i++) {
        const lks_tensor_spec *spec = &conversion->specs.items[i];
        state = XXH3_64bits_withSeed(spec->name, strlen(spec->name),
                                     state + (uint64_t)spec->column_block);
    }
    return state;
}

bool lks_conversion_plan(lks_conversion *conversion, lks_model_contents *contents,
                         lks_error *error) {
    lks_model *model = conversion->model;
    lks_tensor_specs *specs = &conversion->specs;
    *contents = (lks_model_contents){
        .assets = &model->assets,
        .specs = specs,
        .checkpoint = conversion->checkpoint,
        .file = model->file,
        .quantises = model->quantises,
    };
    if (conversion->checkpoint &&
        !lks_checkpoint_match(conversion->checkpoint, &model->scheme, specs, error)) {
        return false;
    }
    if (model->file && !lks_model_file_formats(model->file, specs, error)) {
        return false;
    }
    if (model->quantises) {
        lks_scheme scheme = lks_scheme_of_method(LKS_METHOD_FP8);
        lks_scheme_apply(&scheme, specs);
        lks_scheme_free(&scheme);
    }
    return lks_architecture_adopt_formats(&model->architecture, specs, error) ||
           LKS_FAIL_WITHIN(error, "%s", model->name);
}
