#include "weights/hdf5_skeleton.h"

#include <errno.h>
#include <hdf5.h>
#include <stdlib.h>

/* The library rejects the invalid id that a failed call returns, so a chain of calls needs only its
 * last result checked. */
typedef struct {
    hid_t file;
    hid_t links, datasets; /* how they are created */
    bool failed;
    int cause; /* errno at the first failure */
} skeleton;

static void check(skeleton *self, bool ok) {
    if (!ok && !self->failed) {
        self->failed = true;
        self->cause = errno;
    }
}

static void put_attribute(skeleton *self, hid_t object, const char *name, hid_t type,
                          const void *value) {
    hid_t space = H5Screate(H5S_SCALAR);
    hid_t attribute = H5Acreate2(object, name, type, space, H5P_DEFAULT, H5P_DEFAULT);
    check(self, H5Awrite(attribute, type, value) >= 0);
    H5Aclose(attribute);
    H5Sclose(space);
}

static void put_string(skeleton *self, hid_t object, const char *name, const char *value) {
    hid_t type = H5Tcopy(H5T_C_S1);
    H5Tset_size(type, strlen(value) + 1);
    put_attribute(self, object, name, type, value);
    H5Tclose(type);
}

/* Returns the open dataset, and sets its place in the file. */
static hid_t create(skeleton *self, const char *path, hid_t type, int dimensions,
                    const hsize_t *shape, int64_t *offset) {
    hid_t space = H5Screate_simple(dimensions, shape, NULL);
    hid_t dataset =
        H5Dcreate2(self->file, path, type, space, self->links, self->datasets, H5P_DEFAULT);
    haddr_t address = H5Dget_offset(dataset);
    bool empty = H5Sget_simple_extent_npoints(space) == 0;
    check(self, dataset >= 0 && (empty || address != HADDR_UNDEF));
    *offset = empty ? 0 : (int64_t)address;
    H5Sclose(space);
    return dataset;
}

static lks_extent add_table(skeleton *self, const char *path, hid_t type, hsize_t length) {
    lks_extent extent = {.bytes = (int64_t)(length * H5Tget_size(type))};
    H5Dclose(create(self, path, type, 1, &length, &extent.offset));
    return extent;
}

/* HDF5 has no BF16, so such formats are stored as their bits. */
static hid_t stored_type(const lks_element *element) {
    if (element->bytes == 4) {
        return H5T_IEEE_F32LE;
    }
    return element->bytes == 2 ? H5T_STD_U16LE : H5T_STD_U8LE;
}

static void put_format(skeleton *self, hid_t object, lks_tensor_format format) {
    put_string(self, object, "format", lks_dtype_name(format.dtype));
    put_attribute(self, object, "group", H5T_NATIVE_INT, &format.group);
    put_string(self, object, "activations", lks_quantisation_name(format.activations));
    if (format.activations == LKS_QUANTISE_STATIC) {
        put_attribute(self, object, "input_scale", H5T_NATIVE_FLOAT, &format.input_scale);
    }
}

static void add_dataset(skeleton *self, lks_dataset *dataset) {
    hsize_t shape[] = {(hsize_t)dataset->panels, (hsize_t)dataset->rows,
                       (hsize_t)dataset->panel_columns};
    int dimensions = dataset->column_block ? 3 : dataset->is_vector ? 1 : 2;
    hid_t created = create(self, dataset->path, stored_type(dataset->element), dimensions,
                           shape + 3 - dimensions, &dataset->offset);
    put_string(self, created, "dtype", dataset->element->name);
    if (dataset->column_block) {
        put_attribute(self, created, "columns", H5T_NATIVE_INT, &dataset->columns);
    }
    if (lks_is_quantised(dataset->format.dtype)) {
        put_format(self, created, dataset->format);
    }
    if (dataset->cache_scale > 0) {
        put_attribute(self, created, "cache_scale", H5T_NATIVE_FLOAT, &dataset->cache_scale);
    }
    H5Dclose(created);
}

static skeleton begin(const char *path) {
    H5dont_atexit(); /* its handler crashes on a file that could not be closed */
    H5Eset_auto2(H5E_DEFAULT, NULL, NULL);
    skeleton self = {.links = H5Pcreate(H5P_LINK_CREATE),
                     .datasets = H5Pcreate(H5P_DATASET_CREATE)};
    H5Pset_create_intermediate_group(self.links, 1);
    H5Pset_layout(self.datasets, H5D_CONTIGUOUS);
    H5Pset_alloc_time(self.datasets, H5D_ALLOC_TIME_EARLY);
    H5Pset_fill_time(self.datasets, H5D_FILL_TIME_NEVER);
    H5Pset_obj_track_times(self.datasets, false); /* the same model gives the same bytes */

    hid_t access = H5Pcreate(H5P_FILE_ACCESS);
    H5Pset_alignment(access, LKS_MODEL_PAGE_BYTES, LKS_MODEL_PAGE_BYTES);
    H5Pset_file_locking(access, false, true); /* many cluster file systems have no locks */
    errno = 0;
    self.file = H5Fcreate(path, H5F_ACC_TRUNC, H5P_DEFAULT, access);
    check(&self, self.file >= 0);
    H5Pclose(access);
    return self;
}

bool lks_hdf5_skeleton_write(const char *path, lks_model_index *index, lks_model_header *header,
                             lks_error *error) {
    skeleton self = begin(path);
    /* The first dataset of a page or more gets the second page. */
    lks_extent placed = add_table(&self, "header", H5T_STD_U8LE, LKS_MODEL_PAGE_BYTES);
    check(&self, placed.offset == offsetof(lks_model_header, magic));
    put_string(&self, self.file, "format", LKS_MODEL_MAGIC);
    put_attribute(&self, self.file, "format_version", H5T_NATIVE_INT,
                  &(int){LKS_MODEL_FORMAT_VERSION});
    for (size_t i = 0; !self.failed && i < index->datasets.count; i++) {
        add_dataset(&self, &index->datasets.items[i]);
    }
    char *text = lks_model_index_format(index);
    header->index = add_table(&self, "index", H5T_STD_U8LE, strlen(text));
    header->checksums = add_table(&self, "checksums", H5T_STD_U64LE, (hsize_t)index->blocks);
    free(text);

    H5Pclose(self.links);
    H5Pclose(self.datasets);
    check(&self, H5Fclose(self.file) >= 0);
    return !self.failed || LKS_FAIL(error, "cannot write: %s",
                                    self.cause ? strerror(self.cause) : "the HDF5 library failed");
}
