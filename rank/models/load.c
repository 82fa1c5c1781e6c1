/* Fills a placed model. Threads read and check one half of a staging buffer while the other half
 * is copied to the device. */
#include "rank/models/weights.h"

#include <stdlib.h>

#include "base/clock.h"

enum {
    MAX_READERS = 16,
    PORTION_BYTES = 4 << 20, /* what one thread reads at a time */
};

/* Some of one plane of a piece. */
typedef struct {
    const lks_tensor_spec *spec;
    lks_plane plane;
    lks_slice slice;
    char *target;
    size_t stride; /* bytes */
} portion;

typedef LKS_ARRAY(portion) portion_list;

static portion whole_plane(const lks_piece *piece, lks_plane plane) {
    lks_planes planes = lks_matrix_planes(&piece->target);
    const size_t offsets[LKS_PLANES] = {0, planes.groups_offset, planes.row_scales_offset};
    const size_t strides[LKS_PLANES] = {planes.code_stride, planes.group_stride, sizeof(float)};
    return (portion){
        .spec = &piece->spec,
        .plane = plane,
        .slice = piece->slice,
        .target = (char *)piece->target.data + offsets[plane] + piece->first_row * strides[plane],
        .stride = strides[plane],
    };
}

static size_t row_bytes(const portion *part) {
    return lks_plane_bytes(part->spec->format, part->plane, part->slice.columns.count);
}

static int64_t portion_bytes(const portion *part) {
    return (int64_t)row_bytes(part) * part->slice.rows.count;
}

/* Cuts a plane along the direction in which the file stores it. */
static void cut_into_portions(const portion *whole, portion_list *portions) {
    int block = whole->plane == LKS_PLANE_ROW_SCALES ? 0 : whole->spec->column_block;
    lks_range lines = block ? whole->slice.columns : whole->slice.rows;
    int64_t unit = block ? block : 1;
    int64_t unit_bytes = lks_divide_up(portion_bytes(whole) * unit, lines.count);
    int step = (int)(lks_max(1, PORTION_BYTES / unit_bytes) * unit);
    for (int done = 0; done < lines.count; done += step) {
        portion part = *whole;
        lks_range *cut = block ? &part.slice.columns : &part.slice.rows;
        *cut = (lks_range){lines.first + done, (int)lks_min(step, lines.count - done)};
        part.target +=
            block ? lks_plane_bytes(part.spec->format, part.plane, done) : done * part.stride;
        LKS_PUSH(portions, part);
    }
}

static bool read_portions(const lks_model_file *file, const portion *portions, int count,
                          char *staging, size_t slot_bytes, lks_error *error) {
    lks_error errors[MAX_READERS];
    bool read[MAX_READERS];
#pragma omp parallel for num_threads(count)
    for (int i = 0; i < count; i++) {
        const portion *part = &portions[i];
        read[i] = lks_model_file_read(file, part->spec, part->plane, part->slice,
                                      staging + i * slot_bytes, row_bytes(part), &errors[i]);
    }
    for (int i = 0; i < count; i++) {
        if (!read[i]) {
            return LKS_FAIL(error, "%s", errors[i].message);
        }
    }
    return true;
}

static void upload(lks_device *device, const portion *part, const char *staged) {
    lks_copy_args copy = {.target = part->target,
                          .source = staged,
                          .bytes = row_bytes(part),
                          .rows = part->slice.rows.count,
                          .target_stride = part->stride,
                          .source_stride = row_bytes(part)};
    device->runtime->copy(device, &copy);
}

static bool stream_portions(const portion_list *portions, const lks_model_file *file,
                            lks_device *device, int readers, lks_error *error) {
    const lks_runtime *runtime = device->runtime;
    size_t slot_bytes = 1;
    for (size_t i = 0; i < portions->count; i++) {
        slot_bytes = lks_max((int64_t)slot_bytes, portion_bytes(&portions->items[i]));
    }
    char *staging = runtime->allocate_staging(device, 2 * slot_bytes * readers, error);
    lks_marker *copied[2] = {runtime->create_marker(device), runtime->create_marker(device)};
    bool ok = staging != NULL;
    for (size_t first = 0, round = 0; ok && first < portions->count; first += readers, round++) {
        char *half = staging + round % 2 * slot_bytes * readers;
        while (round >= 2 && !runtime->reached(device, copied[round % 2])) {
            lks_back_off(0);
        }
        int count = (int)lks_min(readers, (int64_t)(portions->count - first));
        ok = read_portions(file, portions->items + first, count, half, slot_bytes, error);
        for (int i = 0; ok && i < count; i++) {
            upload(device, &portions->items[first + i], half + i * slot_bytes);
        }
        runtime->mark(device, copied[round % 2]);
    }
    ok = runtime->finish(device, ok ? error : &(lks_error){{0}}) && ok;
    runtime->destroy_marker(device, copied[0]);
    runtime->destroy_marker(device, copied[1]);
    runtime->release_staging(device, staging);
    return ok;
}

static bool fill_from_file(const lks_weights *model, const lks_model_file *file, lks_device *device,
                           int threads, lks_error *error) {
    portion_list portions = {0};
    for (size_t i = 0; i < model->pieces.count; i++) {
        for (lks_plane plane = 0; plane < LKS_PLANES; plane++) {
            portion whole = whole_plane(&model->pieces.items[i], plane);
            if (row_bytes(&whole) > 0) {
                cut_into_portions(&whole, &portions);
            }
        }
    }
    bool ok = stream_portions(&portions, file, device, (int)lks_min(threads, MAX_READERS), error);
    free(portions.items);
    return ok;
}

static void fill_with_values(const lks_piece *piece, lks_device *device) {
    lks_fill_dummy_args fill = {
        .target = (lks_bf16 *)whole_plane(piece, LKS_PLANE_VALUES).target,
        .rows = piece->slice.rows.count,
        .columns = piece->slice.columns.count,
        .target_stride = piece->target.columns,
        .dummy = piece->spec.dummy,
        .first_index =
            (uint64_t)piece->slice.rows.first * piece->spec.columns + piece->slice.columns.first,
        .index_stride = piece->spec.columns,
    };
    device->ops->fill_dummy(device, &fill);
}

static void fill_with_codes(const lks_piece *piece, lks_device *device) {
    lks_fill_codes_args fill = {.target = piece->target,
                                .first_row = piece->first_row,
                                .rows = piece->slice.rows,
                                .columns = piece->slice.columns,
                                .dummy = piece->spec.dummy};
    device->ops->fill_codes(device, &fill);
}

static void fill_with_dummies(const lks_weights *model, lks_device *device) {
    for (size_t i = 0; i < model->pieces.count; i++) {
        const lks_piece *piece = &model->pieces.items[i];
        if (lks_is_quantised(piece->target.dtype)) {
            fill_with_codes(piece, device);
        } else {
            fill_with_values(piece, device);
        }
    }
}

bool lks_weights_load(const lks_weights *model, const lks_model_file *file, lks_device *device,
                      int threads, lks_error *error) {
    if (!file) {
        fill_with_dummies(model, device);
    } else if (!fill_from_file(model, file, device, threads, error)) {
        return false;
    }
    if (!lks_adapters_load(&model->adapters, device, error)) {
        return false;
    }
    for (size_t i = 0; i < model->matrices.count; i++) {
        device->ops->pack(device, &model->matrices.items[i]);
    }
    for (size_t i = 0; i < model->scales.count; i++) {
        const lks_static_scale *scale = &model->scales.items[i];
        lks_device_copy(device, scale->target, &scale->value, sizeof scale->value);
    }
    for (int kind = 0; kind < LKS_ATTENTION_KINDS; kind++) {
        const lks_rotary *rotary = &model->architecture->rotary[kind];
        if (rotary->pairs > 0) {
            lks_device_copy(device, model->frequencies[kind], rotary->frequencies,
                            sizeof(float) * rotary->pairs);
        }
    }
    return device->runtime->finish(device, error);
}
