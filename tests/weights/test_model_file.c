#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/memory.h"
#include "tests/testing.h"
#include "weights/model_file.h"
#include "weights/model_writer.h"
#include "weights/recode.h"

enum {
    POISON = 0xFFFF
};

/* A written file, open for reading as a model and for damaging. */
typedef struct {
    char path[64];
    lks_model_file *file;
    int descriptor;
} fixture;

static lks_tensor_spec matrix(const char *name, int rows, int columns, int column_block) {
    lks_tensor_spec spec = {
        .rows = rows,
        .columns = columns,
        .is_vector = rows == 1,
        .column_block = column_block,
        .dummy = {.key = (uint64_t)(rows + columns), .spread = 1},
    };
    snprintf(spec.name, sizeof spec.name, "%s", name);
    return spec;
}

static fixture write_fixture(lks_tensor_spec *specs, size_t count) {
    fixture made = {.path = "/tmp/lockstep-test-XXXXXX"};
    close(mkstemp(made.path));
    lks_assets assets = {0};
    lks_buffer_append_string(&assets.files[LKS_ASSET_CONFIG], "{}");
    lks_model_contents contents = {.assets = &assets,
                                   .specs = &(lks_tensor_specs){.items = specs, .count = count}};
    lks_error error;
    assert_true(lks_model_file_write(made.path, &contents, &error));
    lks_assets_free(&assets);
    made.file = lks_model_file_open(made.path, &error);
    assert_non_null(made.file);
    made.descriptor = open(made.path, O_RDWR);
    return made;
}

static void remove_fixture(fixture *made) {
    lks_model_file_close(made->file);
    close(made->descriptor);
    unlink(made->path);
}

static void flip_bit(const fixture *made, int64_t offset) {
    unsigned char byte = 0;
    assert_int_equal(pread(made->descriptor, &byte, 1, offset), 1);
    byte ^= 1 << (offset % 8);
    assert_int_equal(pwrite(made->descriptor, &byte, 1, offset), 1);
}

/* Whether the slice can be read. If so, it must hold the right values and spare the padding. */
static bool read_and_compare(const fixture *made, const lks_tensor_spec *spec, lks_slice slice) {
    size_t stride = (size_t)slice.columns.count + 3;
    size_t elements = stride * (size_t)slice.rows.count;
    lks_bf16 *target = LKS_NEW(lks_bf16, elements + 1);
    memset(target, 0xFF, elements * sizeof *target);
    bool ok = lks_model_file_read(made->file, spec, LKS_PLANE_VALUES, slice, target,
                                  stride * sizeof *target, &(lks_error){{0}});
    size_t wrong = 0;
    for (size_t i = 0; ok && i < elements; i++) {
        size_t row = (size_t)slice.rows.first + i / stride, column = i % stride;
        uint64_t index = row * (size_t)spec->columns + (size_t)slice.columns.first + column;
        bool inside = column < (size_t)slice.columns.count;
        wrong += target[i] != (inside ? lks_dummy_value(spec->dummy, index) : POISON);
    }
    free(target);
    assert_int_equal(wrong, 0);
    return ok;
}

static lks_range random_range(test_random *random, int total) {
    int first = random_below(random, total + 1);
    return (lks_range){first, random_below(random, total - first + 1)};
}

TEST(any_slice_has_its_values) {
    lks_tensor_spec specs[] = {
        matrix("vector", 1, 77, 0),           matrix("by rows", 2001, 301, 0),
        matrix("long rows", 11, 40001, 0),    matrix("by columns", 4700, 131, 64),
        matrix("one narrow panel", 9, 5, 24), matrix("two batches", 600, 20001, 64),
    };
    fixture made = write_fixture(specs, LKS_LENGTH(specs));
    test_random random = {.key = 1};
    for (size_t i = 0; i < LKS_LENGTH(specs); i++) {
        lks_slice slice = {{0, specs[i].rows}, {0, specs[i].columns}};
        for (int round = 0; round < 12; round++) {
            assert_true(read_and_compare(&made, &specs[i], slice));
            slice.rows = random_range(&random, specs[i].rows);
            slice.columns = random_range(&random, (int)lks_min(specs[i].columns, 999));
        }
    }
    remove_fixture(&made);
}

TEST(a_rank_reads_only_its_own_blocks) {
    lks_tensor_spec specs[] = {matrix("a", 1000, 512, 0), matrix("b", 1000, 512, 64)};
    fixture made = write_fixture(specs, LKS_LENGTH(specs));
    const lks_model_index *index = lks_model_file_index(made.file);
    for (size_t i = 0; i < index->datasets.count; i++) {
        const lks_dataset *dataset = &index->datasets.items[i];
        flip_bit(&made, dataset->offset + dataset->bytes - 1);
    }
    assert_true(read_and_compare(&made, &specs[0], (lks_slice){{0, 900}, {0, 512}}));
    assert_false(read_and_compare(&made, &specs[0], (lks_slice){{900, 100}, {0, 512}}));
    assert_true(read_and_compare(&made, &specs[1], (lks_slice){{0, 1000}, {0, 448}}));
    assert_false(read_and_compare(&made, &specs[1], (lks_slice){{0, 1000}, {448, 64}}));
    remove_fixture(&made);
}

static void check_plane(const fixture *made, const lks_tensor_spec *spec, lks_plane plane,
                        lks_slice slice) {
    size_t whole = lks_plane_bytes(spec->format, plane, spec->columns);
    size_t bytes = lks_plane_bytes(spec->format, plane, slice.columns.count);
    size_t skipped = plane == LKS_PLANE_ROW_SCALES
                         ? 0
                         : lks_plane_bytes(spec->format, plane, slice.columns.first);
    char *expected = lks_allocate(slice.rows.count, whole),
         *found = lks_allocate(slice.rows.count, bytes + 1);
    lks_dummy_rows(spec, plane, slice.rows, expected);
    assert_true(
        lks_model_file_read(made->file, spec, plane, slice, found, bytes + 1, &(lks_error){{0}}));
    for (size_t row = 0; row < (size_t)slice.rows.count; row++) {
        assert_memory_equal(found + row * (bytes + 1), expected + row * whole + skipped, bytes);
        assert_int_equal(found[row * (bytes + 1) + bytes], 0);
    }
    free(expected);
    free(found);
}

TEST(a_rank_reads_only_its_own_blocks_of_every_plane) {
    const lks_tensor_format formats[] = {{.dtype = LKS_FP8},
                                         {.dtype = LKS_FP8_BLOCKS, .group = 128},
                                         {.dtype = LKS_INT4, .group = 128},
                                         {.dtype = LKS_MXFP4, .group = 32},
                                         {.dtype = LKS_NVFP4, .group = 16}};
    for (size_t i = 0; i < LKS_LENGTH(formats); i++) {
        lks_tensor_spec spec = matrix("a", 1100, 417, 64);
        lks_tensor_set_format(&spec, formats[i]);
        fixture made = write_fixture(&spec, 1);
        const lks_model_index *index = lks_model_file_index(made.file);
        for (size_t j = 0; j < index->datasets.count; j++) {
            flip_bit(&made, index->datasets.items[j].offset);
        }
        for (lks_plane plane = 0; plane < LKS_PLANES; plane++) {
            if (lks_has_plane(spec.format, plane)) {
                check_plane(&made, &spec, plane, (lks_slice){{600, 499}, {128, 289}});
                assert_false(lks_model_file_read(made.file, &spec, plane,
                                                 (lks_slice){{0, 1}, {0, 128}}, NULL, 0,
                                                 &(lks_error){{0}}));
            }
        }
        remove_fixture(&made);
    }
}

static bool is_sound(const char *path) {
    lks_error error = {{0}};
    lks_model_file *file = lks_model_file_open(path, &error);
    bool sound = file && lks_model_file_verify(file, &error);
    lks_model_file_close(file);
    assert_true(sound || strstr(error.message, path));
    return sound;
}

TEST(damage_anywhere_is_found) {
    lks_tensor_spec specs[] = {matrix("a", 1, 7, 0), matrix("b", 30, 70, 64),
                               matrix("c", 50, 50, 0)};
    fixture made = write_fixture(specs, LKS_LENGTH(specs));
    int64_t bytes = lks_model_file_bytes(made.file);
    for (int64_t offset = 0; offset < bytes; offset += 7) {
        flip_bit(&made, offset);
        assert_false(is_sound(made.path));
        flip_bit(&made, offset);
    }
    assert_true(is_sound(made.path));
    for (int64_t length = bytes - 1; length >= 0; length -= 101) {
        assert_int_equal(ftruncate(made.descriptor, length), 0);
        assert_false(is_sound(made.path));
    }
    remove_fixture(&made);
}

TEST(a_missing_or_misshapen_tensor_is_named) {
    lks_tensor_spec spec = matrix("present", 3, 5, 0);
    fixture made = write_fixture(&spec, 1);
    lks_error error;
    spec = matrix("absent", 3, 5, 0);
    assert_false(
        lks_model_file_read(made.file, &spec, LKS_PLANE_VALUES, (lks_slice){0}, NULL, 0, &error));
    assert_non_null(strstr(error.message, "absent is missing"));
    spec = matrix("present", 5, 3, 0);
    assert_false(
        lks_model_file_read(made.file, &spec, LKS_PLANE_VALUES, (lks_slice){0}, NULL, 0, &error));
    assert_non_null(strstr(error.message, "present is BF16 [3, 5]"));
    remove_fixture(&made);
}

static bool parses(const char *dtype, long long rows, long long offset) {
    char *text =
        lks_format("{\"dummy\": false, \"datasets\": [{\"path\": \"a\", \"dtype\": \"%s\", "
                   "\"rows\": %lld, \"columns\": 5, \"vector\": false, "
                   "\"column_block\": 0, \"offset\": %lld}]}",
                   dtype, rows, offset);
    lks_model_index index = {0};
    bool ok = lks_model_index_parse(text, strlen(text), 100, &index);
    free(index.datasets.items);
    free(text);
    return ok;
}

TEST(an_index_must_fit_its_file) {
    assert_true(parses("BF16", 9, 10));
    assert_false(parses("BF16", 9, 11));
    assert_false(parses("BF16", 9, -1));
    assert_false(parses("BF16", -1, 10));
    assert_false(parses("BF16", (1LL << 32) + 9, 10));
    assert_false(parses("BF16", 9, INT64_MAX));
    assert_false(parses("BF17", 9, 10));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_slice_has_its_values),
        cmocka_unit_test(a_rank_reads_only_its_own_blocks),
        cmocka_unit_test(a_rank_reads_only_its_own_blocks_of_every_plane),
        cmocka_unit_test(damage_anywhere_is_found),
        cmocka_unit_test(a_missing_or_misshapen_tensor_is_named),
        cmocka_unit_test(an_index_must_fit_its_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
