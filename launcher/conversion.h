/* A model on its way into a model file: from a checkpoint folder, from another model file, or with
 * dummy weights. */
#pragma once

#include "launcher/model.h"
#include "weights/model_writer.h"

typedef struct {
    lks_model *model;
    lks_checkpoint *checkpoint;
    lks_tensor_specs specs;
} lks_conversion;

/* Unless `dummy`, it takes the weights of the model's folder or else of its file. It
 * reads none of them yet. The caller ends `conversion` either way. */
bool lks_conversion_begin(lks_model *model, bool dummy, lks_conversion *conversion,
                          lks_error *error);
void lks_conversion_end(lks_conversion *conversion);

/* A hash of everything that decides the new file's contents. Take it before planning. */
uint64_t lks_conversion_state(const lks_conversion *conversion);

/* Finds every tensor and its format, which the model's architecture takes on. What it accepts can
 * be written as `contents`, which lasts as long as the conversion. */
bool lks_conversion_plan(lks_conversion *conversion, lks_model_contents *contents,
                         lks_error *error);
